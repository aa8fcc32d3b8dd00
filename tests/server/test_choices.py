"""A setting takes effect, or the run is refused."""

import pytest

from auxfed import Experiment, InputError, resume, simulate
from support import clients, run, same_bits

DATA = clients([6, 9, 4])


@pytest.mark.parametrize(
    ("setting", "needs"),
    [
        ("helper.noise=0.5", "helper.kind"),
        ("target.client=1", "target.kind"),
        ("partition.concentration=0.1", "partition.kind"),
        ("cohort.candidates=2", "cohort.sampling"),
        ("cohort.args.share=2", "cohort.sampling"),
        ("asynchrony.staleness_exponent=1", "asynchrony.buffer"),
        ("asynchrony.max_staleness=0", "asynchrony.buffer"),
        ("algorithm.mu=0.1", "algorithm.name"),
        ("algorithm.rho=0.1", "algorithm.name"),
        ("local.eps=0.1", "local.optimizer"),
        ("local.schedule.rate=0.5", "local.schedule.kind"),
        ("outer.beta=0.5", "outer.optimizer"),
        ("privacy.delta=1e-6", "privacy.clip"),
        ("aggregation.tolerate=1", "aggregation.rule"),
        ("attack.fraction=0.5", "attack.kind"),
        ("system.speed_spread=1", "system.examples_per_second"),
        ("monitor.host=0.0.0.0", "monitor.metrics_port"),
    ],
)
def test_a_key_of_a_feature_that_was_never_chosen_is_refused(setting, needs):
    key = setting.partition("=")[0].removesuffix(".share")
    with pytest.raises(InputError, match=f"^{key}: it has no effect unless you set {needs}"):
        run(setting, train=DATA)


def test_a_key_may_go_unused_where_another_kind_was_chosen():
    unused = "helper.kind=own helper.noise=0.3 attack.kind=null attack.fraction=0.5 algorithm.mu=9"
    plain = "algorithm.name=fedavg"
    assert same_bits(run(plain, unused, train=DATA).model, run(plain, train=DATA).model)


def test_the_kind_may_be_chosen_after_its_key():
    base = Experiment(rounds=1, helper={"noise": 0.3}, execution={"backend": "inline"})
    chosen = base.override({"helper.kind": "noisy_labels"})
    assert simulate(chosen, train=DATA, progress=False).experiment.helper.noise == 0.3


def test_a_warm_up_longer_than_the_run_needs_the_runs_full_length(tmp_path):
    with pytest.raises(InputError, match=r"^local\.schedule\.warmup: .* 1,000 are more"):
        run("local.schedule.warmup=1000", train=DATA)
    run("local.schedule.warmup=5 local.schedule.rounds=6", out=tmp_path, train=DATA)
    extended = resume(tmp_path, ["rounds=6"], train=DATA, progress=False)
    assert same_bits(extended.model, run("local.schedule.warmup=5 rounds=6", train=DATA).model)
