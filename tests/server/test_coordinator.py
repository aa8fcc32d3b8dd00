import itertools
import random

import numpy as np
import pytest
import torch

from auxfed import InputError, resume
from auxfed.backends.base import StateLost
from auxfed.network.population import Population
from auxfed.state.store import ClientStore
from auxfed_client.data.partition import Partition
from support import clients, run, same_bits, untimed

LINEAR = "model.name=linear local.steps=1"


def test_every_algorithm_sees_the_same_cohorts():
    first, second = (
        [
            r["clients"]
            for r in run(
                f"{LINEAR} cohort.size=3 algorithm.name={name}", train=clients([4] * 9)
            ).history
        ]
        for name in ("auxmom", "fedavg")
    )
    assert first == second
    assert first[0] != first[1] and all(len(set(cohort)) == 3 for cohort in first)


def test_probed_clients_include_the_cohort():
    population = Population(Partition.of_sizes([1] * 20), np.arange(20), "examples", seed=0)
    for round in range(50):
        cohort = population.cohort(round, 5)
        probed = population.probed(round, cohort, 5, 12)
        assert len(set(probed)) == 12 and set(cohort) < set(probed)


def test_uniform_weighting_reaches_the_train_loss():
    data = clients([2, 30])
    result = run(LINEAR, "cohort.weighting=uniform", train=data)
    each = [
        torch.nn.functional.cross_entropy(result.model(d.tensors[0]), d.tensors[1]) for d in data
    ]
    assert result.history[-1]["train_loss"] == pytest.approx(sum(each).item() / 2)


@pytest.mark.parametrize("budget", [0, 40, 1000])
def test_the_store_is_three_layers_of_dictionaries_whatever_spills(budget):
    rng, store = random.Random(budget), ClientStore(budget)
    committed, settled, staged = {}, {}, {}
    for round in range(1, 400):
        action = rng.choice([*["stage"] * 4, "settle", "commit", "undo", "undo the exchange"])
        if action == "stage":
            kind = rng.choice([torch.float64, torch.bfloat16, torch.int32, torch.bool])
            value = torch.rand(rng.choice([(), (0,), (3,), (2, 2)])).mul(9).to(kind)
            client, name = key = rng.randrange(3), rng.choice("ab")
            staged[key] = rng.choice([value, value, None])
            store.stage(client, {name: staged[key]})
        elif action == "settle":
            store.settle()
            settled, staged = settled | staged, {}
        elif action == "commit":
            store.commit(round)
            committed, settled, staged = committed | settled | staged, {}, {}
        else:
            store.discard(only_exchange=action != "undo")
            settled, staged = ({} if action == "undo" else settled), {}
        found = {(c, name): value for c in range(3) for name, value in store.state(c).items()}
        expected = {k: value for k, value in (committed | settled).items() if value is not None}
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert 0 <= store.memory_bytes <= budget
    store.close()


def test_spilled_state_gives_the_same_weights():
    settings, data = "rounds=6 cohort.size=4 local.steps=1 model.args.hidden=[50]", clients([5] * 9)
    in_memory = run(settings, train=data).model
    assert same_bits(run(settings, "execution.state_memory_gb=1e-5", train=data).model, in_memory)


@pytest.mark.parametrize(("every", "losses"), [(None, [19]), (0, [19, 23]), (999, [13])])
def test_lost_rows_are_replayed_and_each_round_is_seen_once(
    every, losses, tmp_path, monkeypatch, caplog
):
    def losing(store, *arguments):
        if next(reads) in losses:
            raise StateLost
        return place(store, *arguments)

    settings, data, seen = "rounds=6 cohort.size=4 local.steps=1", clients([5] * 6), []
    settings += " model.args.hidden=[4]"
    expected, place, reads = run(settings, train=data), ClientStore.places, itertools.count()
    monkeypatch.setattr(ClientStore, "places", losing)
    out, saving = (None, "") if every is None else (tmp_path, f"checkpoint.every_seconds={every}")
    result = run(settings, saving, out=out, train=data, callbacks=[seen.append])
    assert "Replaying" in caplog.text
    assert same_bits(result.model, expected.model)
    assert untimed(seen) == untimed(result.history) == untimed(expected.history)
    if out:
        longer = resume(out, ["rounds=8"], train=data, progress=False)
        assert same_bits(longer.model, run(settings, "rounds=8", train=data).model)


@pytest.mark.slow
def test_state_that_cannot_fit_the_disk_is_refused():
    huge = "data.source=synthetic data.args.clients=1000000 model.args.hidden=[3000,3000]"
    with pytest.raises(InputError, match=r"GB of disk.*form: shared"):
        run(huge, "rounds=10000 cohort.size=100 data.normalize=false")


def test_a_run_leaves_the_callers_generators_and_threads_alone():
    def observe():
        return torch.rand(1).item(), np.random.rand(), random.random(), torch.get_num_threads()

    def seed():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    seed()
    expected = observe()
    seed()
    run("execution.threads=2 rounds=1 local.steps=1 model.name=linear", train=clients([4]))
    assert observe() == expected


def test_two_experiments_may_each_have_a_module_of_the_same_name(tmp_path):
    for width in (3, 4):
        (tmp_path / str(width)).mkdir()
        source = f"import torch\ndef make(): return torch.nn.Linear(5, {width})\n"
        (tmp_path / str(width) / "net.py").write_text(source)
        result = run(f"code={tmp_path / str(width)} model.name=net:make", train=clients([5]))
        assert result.model.out_features == width
