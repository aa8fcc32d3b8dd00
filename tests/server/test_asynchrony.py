"""Rounds that don't wait. test_exactness.py holds their arithmetic to an event loop."""

import copy
import re

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors import safe_open
from torch import nn

from aux_opt import Algorithm, Correction
from auxfed import InputError, resume
from support import clients, fetch, flat, free_port, run, same_bits, seeded, untimed, write_trace

DATA = clients([6, 9, 4, 8, 7, 12, 5, 10])
OBJECTS = {"model": seeded(lambda: nn.Linear(5, 3)), "train": DATA}
FEDBUFF = "algorithm.name=fedavg asynchrony.concurrency=6 asynchrony.buffer=2 rounds=9"
FEDBUFF += " system.examples_per_second=10 system.speed_spread=1 local.batch_size=4 local.steps=2"
VECTOR = 18 * 8


def batch_norm():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))


def two_clients(folder):
    """Client 0 arrives at 2, 4 and 6 seconds, and client 1 at 5, two rounds late."""
    rows = [{"client": 0, "latency_seconds": 2}, {"client": 1, "latency_seconds": 5}]
    words = "algorithm.name=fedavg asynchrony.concurrency=2 asynchrony.buffer=1 local.steps=1"
    return f"{words} local.batch_size=full system.trace={write_trace(folder, rows)}"


@pytest.mark.parametrize("algorithm", ["scaffold", "feddyn"])
def test_like_devices_with_a_buffer_for_all_take_synchronous_rounds(algorithm):
    words = f"algorithm.name={algorithm} local.batch_size=4 local.steps=2 system.latency_seconds=1"
    objects = {"model": batch_norm, "train": DATA}
    waiting = run(words, "system.link_spread=0", **objects)
    buffered = run(
        words, "system.link_spread=0 asynchrony.concurrency=8 asynchrony.buffer=8", **objects
    )
    torch.testing.assert_close(
        buffered.model.state_dict(), waiting.model.state_dict(), rtol=0, atol=1e-12
    )
    for ours, theirs in zip(untimed(buffered.history), untimed(waiting.history), strict=True):
        assert ours["clients"] == theirs.pop("clients")
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs)


def test_a_late_clients_statistics_are_discounted_towards_the_current_ones(tmp_path):
    objects = {"model": seeded(lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3)))}
    objects["train"], words = DATA[:2], two_clients(tmp_path)
    before, after = (run(words, f"rounds={n}", **objects) for n in (2, 3))
    assert (after.history[-1]["clients"], after.history[-1]["staleness"]) == ([1], 2)
    late = copy.deepcopy(objects["model"])
    late(DATA[1].tensors[0])
    expected = before.model[0].running_mean.lerp(late[0].running_mean, 3**-0.5)
    torch.testing.assert_close(after.model[0].running_mean, expected, rtol=0, atol=1e-12)


def test_a_users_algorithm_gets_the_message_that_its_client_started_with(tmp_path):
    class Stamped(Algorithm):
        def broadcast(self, state, x, target):
            return state, {"sent": x.new_tensor(self.context.round)}

        def correct(self, message, clients):
            self.context.record("began", message["sent"].expand(len(clients.ids)))
            self.context.record("late", clients.staleness[:, 0])
            return Correction()

    objects, words = OBJECTS | {"train": DATA[:2]}, (two_clients(tmp_path), "rounds=4")
    result = run(*words, algorithm=Stamped(), **objects)
    assert [(r["began"], r["late"]) for r in result.history] == [(1, 0), (2, 0), (1, 2), (3, 1)]
    plain = flat(run(*words, **objects).model)
    torch.testing.assert_close(flat(result.model), plain, rtol=0, atol=1e-12)


def test_an_update_that_is_too_stale_is_paid_for_and_not_used(tmp_path):
    words = two_clients(tmp_path), "asynchrony.max_staleness=1 rounds=3"
    result = run(*words, **OBJECTS | {"train": DATA[:2]})
    last = result.history[-1]
    assert (last["clients"], last["unused"], last["bytes_up"]) == ([0], 1, 2 * VECTOR)
    alone = run(FEDBUFF.split()[0], "local.steps=1", **OBJECTS | {"train": DATA[:1]})
    torch.testing.assert_close(flat(result.model), flat(alone.model), rtol=0, atol=1e-12)


def test_only_the_weights_that_someone_is_working_from_are_kept(tmp_path):
    rows = [{"client": i, "latency_seconds": s} for i, s in enumerate([1, 1000, 2000])]
    words = (
        f"asynchrony.concurrency=3 asynchrony.buffer=1 system.trace={write_trace(tmp_path, rows)}"
    )
    objects = OBJECTS | {"train": DATA[:3]}
    run("algorithm.name=fedavg rounds=40", words, out=tmp_path / "run", **objects)
    with safe_open(max((tmp_path / "run/checkpoint").glob("round-*")), "pt") as file:
        shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
    assert shapes.count([18]) == 2  # x, and round 1's for both of the slow clients


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.name=auxmom algorithm.form=shared system.dropout=0.3 system.late_dropout=0.2",
        "algorithm.name=scaffold asynchrony.max_staleness=2 system.deadline_seconds=2 "
        "outer.optimizer=nesterov local.schedule.kind=step local.schedule.rate=0.9",
        pytest.param(
            "model.personal=1.* cohort.sampling=by_size asynchrony.buffer=5 "
            "aggregation.rule=median",
            marks=pytest.mark.slow,
        ),
        "compression.update.kind=sign compression.update.error_feedback=true "
        "compression.broadcast=sign",
    ],
)
@pytest.mark.slow
def test_a_run_that_is_resumed_twice_has_the_same_bits(settings, tmp_path):
    objects = {"model": batch_norm, "train": DATA}
    whole = run(FEDBUFF, settings, "rounds=6", **objects)
    run(FEDBUFF, settings, "rounds=1", out=tmp_path, **objects)
    for rounds in (3, 6):
        resumed = resume(tmp_path, {"rounds": rounds}, progress=False, **objects)
    assert max(record["most_staleness"] for record in whole.history) > 0
    assert same_bits(resumed.model, whole.model)
    assert untimed(resumed.history) == untimed(whole.history)


@pytest.mark.ray
@pytest.mark.slow
def test_two_workers_of_which_one_dies_give_the_same_bits(running_ray, tmp_path):
    def wide():  # so that its versions stay in the object store
        return nn.Sequential(nn.Linear(5, 3000), nn.Dropout(), nn.Linear(3000, 3))

    words = FEDBUFF, "asynchrony.buffer=4 execution.chunk_size=1 algorithm.name=faults:Unprobed"
    objects = {"model": wide, "train": DATA}
    ray = f"execution.backend=ray execution.workers=2 algorithm.args.once={tmp_path}/once"
    result, expected = run(*words, ray, **objects), run(*words, **objects)
    assert (tmp_path / "once").exists() and same_bits(result.model, expected.model)
    assert untimed(result.history) == untimed(expected.history)


@pytest.mark.slow
def test_staleness_and_participation_reach_prometheus_and_the_report(tmp_path):
    port, scrapes = free_port(), []
    words = f"monitor.metrics_port={port} monitor.linger_seconds=0 monitor.report=true"
    scrape = [lambda _: scrapes.append(fetch(f"http://127.0.0.1:{port}/metrics"))]
    words += " asynchrony.max_staleness=3"
    history = run(FEDBUFF, words, out=tmp_path, callbacks=scrape, **OBJECTS).history
    families = text_string_to_metric_families(scrapes[-1])
    values = {sample.name: sample.value for family in families for sample in family.samples}
    took_part = len({client for record in history for client in record["clients"]})
    assert values["auxfed_staleness"] == history[-1]["staleness"]
    assert values["auxfed_participants"] == took_part < 8
    assert values["auxfed_unused_updates_total"] == sum(record["unused"] for record in history) > 0
    section = (tmp_path / "report.html").read_text().partition("Who took part")[2]
    cells = re.findall(r"<td[^>]*>([^<]*)<", section.partition("</table>")[0])
    assert float(cells[-5].strip("%")) == pytest.approx(100 * took_part / 8)
    assert float(cells[-1]) == max(record["most_staleness"] for record in history)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("asynchrony.buffer=null", "go together"),
        ("asynchrony.concurrency=9", "only 8 clients"),
        ("algorithm.name=auxmom", r"a probe that is a barrier \(auxmom\)"),
        ("algorithm.name=mime", r"a probe that is a barrier \(mime\)"),
        ("algorithm.name=auxmom algorithm.form=shared target.kind=client", "target.kind"),
        ("cohort.size=3", "cohort.size"),
        ("cohort.extra=1", "cohort.extra"),
        ("cohort.sampling=poisson", "can't go with poisson"),
        ("cohort.sampling=power_of_choice", "aren't chosen by the weights.*power_of_choice"),
        ("cohort.sampling=choosers:worst_served", "can't depend on the weights"),
        ("system.dropout=1", "never fill"),
        ("privacy.clip=1 privacy.noise_multiplier=1", "privacy"),
        ("privacy.clip=1 privacy.epsilon=1 privacy.level=example", "privacy.epsilon"),
    ],
)
def test_what_has_no_meaning_is_refused(settings, said):
    with pytest.raises(InputError, match=said):
        run(FEDBUFF, settings, **OBJECTS)
