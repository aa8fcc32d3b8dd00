"""A study from Python: objects, tables, stopping, loading, sweeps and trackers."""

import pickle
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import auxfed
from aux_opt import Algorithm, Correction
from auxfed import InputError, StopRun, load, resume, sweep
from auxfed.sweeps import sweep as sweeping
from support import clients, experiment, run, same_bits, seeded

OBJECTS = {"model": seeded(lambda: nn.Linear(5, 3)), "train": clients([12, 9, 14])}


class Pulled(Algorithm):
    def __init__(self, mu):
        self.settings = {"mu": mu}

    def correct(self, message, clients):
        return Correction(proximal=self.settings["mu"])


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr(sweeping, "write_report", lambda *_: None)


def test_an_algorithm_is_an_object_and_a_changed_one_is_noticed(tmp_path):
    run("rounds=2", out=tmp_path, algorithm=Pulled(0.5), **OBJECTS)
    with pytest.raises(InputError, match="algorithm's attributes"):
        resume(tmp_path, ["rounds=3"], algorithm=Pulled(0.6), **OBJECTS)
    result = resume(tmp_path, ["rounds=3"], algorithm=Pulled(0.5), progress=False, **OBJECTS)
    assert same_bits(result.model, run("algorithm.name=fedprox algorithm.mu=0.5", **OBJECTS).model)
    assert result.experiment.algorithm.name.endswith(":Pulled")
    with pytest.raises(InputError, match="an instance"):
        run(algorithm=Pulled, **OBJECTS)


def test_a_callback_stops_a_run_that_can_go_on(tmp_path):
    def stop(record):
        if record["round"] == 2:
            raise StopRun

    seen = []
    stopped = run("rounds=5", out=tmp_path, callbacks=[stop, seen.append], **OBJECTS)
    assert stopped.status == "stopped" and stopped.history == seen and len(seen) == 2
    assert load(tmp_path, **OBJECTS).status == "stopped"
    resumed = resume(tmp_path, progress=False, **OBJECTS)
    assert same_bits(resumed.model, run("rounds=5", **OBJECTS).model)


def test_the_tables():
    result = pickle.loads(
        pickle.dumps(
            run("data.test_fraction=0.2 evaluation.every=2 model.name=linear local.steps=10")
        )
    )
    frame, table = result.frame(), result.clients()
    assert frame["round"].tolist() == [1, 2, 3] and frame["clients"][0] == [*range(10)]
    np.testing.assert_equal(
        frame["test_loss"][:2].tolist(), [np.nan, result.history[1]["test_loss"]]
    )
    assert table["name"].tolist() == [*"0123456789"] and table["examples"].sum() == 1438
    assert table["test_accuracy"].between(0.3, 1).all() and result.best_model is None


@pytest.mark.slow
def test_a_sweep_takes_objects_goes_on_and_notices_changed_ones(tmp_path):
    def swept(seeds, **changed):
        base, grid = (
            experiment("data.validation_fraction=0.3"),
            {"local.lr": np.array([1e-4, 0.02])},
        )
        return sweep(base, grid, seeds, tmp_path, progress=False, **objects | changed)

    objects = OBJECTS | {"loss": nn.CrossEntropyLoss(torch.ones(3)), "algorithm": Pulled(1)}
    swept([0])
    result = swept(range(2))
    frame, ((arm, chosen),) = result.frame(), result.best.items()
    assert frame[["local.lr", "seed"]].values.tolist() == [
        [1e-4, 0],
        [1e-4, 1],
        [0.02, 0],
        [0.02, 1],
    ]
    assert chosen == {"local.lr": frame.groupby("local.lr")["validation_accuracy"].mean().idxmax()}
    alone = run(f"data.validation_fraction=0.3 seed=1 local.lr={chosen['local.lr']}", **objects)
    assert same_bits(result.load(arm, seed=1).model, alone.model)
    others = {
        "loss": nn.CrossEntropyLoss(torch.rand(3)),
        "algorithm": Pulled(2),
        "model": nn.Linear(5, 3),
    }
    for name, other in others.items():
        with pytest.raises(InputError, match=f"Arm .*{name}.* has changed"):
            swept([0, 2], **{name: other})


@pytest.mark.slow
def test_the_selected_metric_chooses_where_accuracy_would_choose_a_constant():
    torch.manual_seed(0)
    x = torch.randn(600, 5)
    data = TensorDataset(x, (x[:, 0] + torch.randn(600) > 2.2).long())
    model = seeded(lambda: nn.Linear(5, 1))
    nn.init.constant_(model.bias, -9)  # it answers 0 until it is trained
    objects = {
        "model": model,
        "train": data,
        "loss": nn.BCEWithLogitsLoss(pos_weight=torch.tensor(15)),
    }
    base = experiment("data.validation_fraction=0.3 evaluation.metrics=[auroc] partition.clients=2")
    arms = {"usual": {}, "by auroc": {"evaluation.select": "auroc"}}
    result = sweep(base, {"local.lr": [1e-6, 0.5]}, arms=arms, progress=False, **objects)
    assert result.best == {"usual": {"local.lr": 1e-6}, "by auroc": {"local.lr": 0.5}}
    best = result.frame().query("best and arm == 'by auroc'")["validation_auroc"].item()
    assert best == result.load("by auroc").frame()["validation_auroc"].max()


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"model.name": ["mlp", "linear"]}, "takes its place"),
        ({"loss": [nn.MSELoss()]}, "not objects"),
        ({"evaluation.select": ["loss", "accuracy"]}, "judged alike"),
        ({"local.rl": [1]}, "local.rl"),
    ],
)
def test_a_grid_that_makes_no_sense_is_refused(grid, message):
    with pytest.raises(InputError, match=message):
        sweep(experiment(), grid, **OBJECTS)


@pytest.mark.ray
@pytest.mark.slow
def test_a_sweep_sends_workers_classes_that_no_module_has(running_ray):
    class Net(nn.Linear):
        pass

    base = experiment("data.validation_fraction=0.3 execution.backend=ray execution.workers=1")
    objects = OBJECTS | {"model": lambda: Net(5, 3)}
    objects["algorithm"] = type("Local", (Algorithm,), {"__module__": "__main__"})()
    result = sweep(base, {"model.personal": ["bias"]}, progress=False, **objects).load()
    inline = run("data.validation_fraction=0.3 model.personal=bias", **objects)
    assert same_bits(result.client_model(1), inline.client_model(1))


def test_a_function_or_a_layer_that_has_changed_is_noticed(tmp_path):
    def weighted(last):
        weight = torch.tensor([1, 1, last], dtype=torch.float64)
        return lambda scores, labels: cross_entropy(scores, labels, weight)

    def network(activation):
        return lambda: nn.Sequential(nn.Linear(5, 3), activation())

    objects = OBJECTS | {"model": network(nn.Tanh), "loss": weighted(2)}
    run(out=tmp_path, **objects)
    others = [
        ("loss", weighted(3)),
        ("loss", lambda scores, labels: 2 * cross_entropy(scores, labels)),
    ]
    others += [("loss", partial(cross_entropy, label_smoothing=0.1)), ("model", network(nn.ReLU))]
    for name, other in others:
        with pytest.raises(InputError, match=f"Changed since this run began: the {name}"):
            resume(tmp_path, ["rounds=4"], progress=False, **objects | {name: other})
    assert (
        len(
            resume(
                tmp_path, ["rounds=4"], progress=False, **objects | {"loss": weighted(2)}
            ).history
        )
        == 4
    )


def test_a_sweep_picks_nothing_by_a_metric_that_is_never_defined(monkeypatch):
    monkeypatch.setattr("auxfed.sweeps.sweep.write_report", lambda *_: None)
    data = [TensorDataset(each.tensors[0], 0 * each.tensors[1]) for each in OBJECTS["train"]]
    base = experiment("data.validation_fraction=0.3 evaluation.select=auroc rounds=1")
    base = base.override({"evaluation.metrics": ["auroc"]})
    assert (
        sweep(base, {"local.lr": [0.1, 0.2]}, progress=False, **OBJECTS | {"train": data}).best
        == {}
    )


@pytest.mark.parametrize(("tracker", "function"), [("mlflow", "log_metrics"), ("wandb", "log")])
def test_trackers_get_only_numbers_with_the_round_as_their_step(tracker, function, monkeypatch):
    logged = {}
    log = lambda values, step, **_: logged.update({step: values})  # noqa: E731
    monkeypatch.setitem(sys.modules, tracker, SimpleNamespace(**{function: log}))
    callbacks = [getattr(auxfed, f"log_to_{tracker}")]
    history = run("system.dropout=0.8 rounds=5", callbacks=callbacks, **OBJECTS).history
    assert [logged[r["round"]]["train_loss"] for r in history] == [r["train_loss"] for r in history]
    assert {type(value) for values in logged.values() for value in values.values()} == {float}
