"""A whole round on a stand-in for a GPU, which refuses what a real one refuses."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partialmethod

import pytest
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import zoo
from auxfed import InputError, UserCodeError
from auxfed.backends.inline import InlineBackend
from auxfed.evaluation.evaluator import Evaluator
from auxfed.network.chunks import chunk_count, client_bytes
from auxfed.preparation.data import Objects
from auxfed.preparation.setup import prepare
from auxfed.state.store import ClientStore
from auxfed_client.engines.base import Engine
from auxfed_client.engines.batched import BatchedEngine
from auxfed_client.workers.worker import Worker
from paths import covering
from support import clients, experiment, seeded

aten = torch.ops.aten
UNEVEN = "local.epochs=2 local.batch_size=3 algorithm.probe_batch_size=4 data.normalize=true"


class StrictDevice(TorchDispatchMode):
    """Meta tensors mix with host tensors in most operations. Here, as on a GPU, they may not.

    Reading a value gives zero, and is counted, since a GPU would have to finish its work first.
    """

    def __init__(self):
        super().__init__()
        self.waits = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            return op(*args, **kwargs)
        if op is aten._local_scalar_dense.default or op is aten.equal.default:
            self.waits += 1
            return True if op is aten.equal.default else 0
        if op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            self.waits += 1
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        copies = op in (aten.copy_.default, aten._foreach_copy_.default) and tensors[0].is_meta
        if not copies and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            raise RuntimeError(f"{op} got tensors on two devices")
        return op(*args, **kwargs)


def normalised():
    return nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(108, 3)
    )


def run_rounds(settings, make, monkeypatch):
    """Returns what the coordinator then holds, and the most waits for the device in a descent."""
    objects = Objects(seeded(make), clients([8, 4, 2], (2, 8, 8)))
    words = "execution.chunk_size=3 evaluation.metrics=[grad_norm]"
    setup = prepare(experiment(UNEVEN, words, settings), objects).with_chunk_size("cpu")
    state, store, device, waits = setup.first_state, ClientStore(1e9), StrictDevice(), []

    def counted(engine, task, train):
        def steps(seen):
            for step in task.steps:  # the first may record a graph
                yield step
                seen.add(device.waits)

        waits.append(set())
        return train(engine, replace(task, steps=steps(waits[-1])))

    for kind in (Engine, BatchedEngine):
        monkeypatch.setattr(kind, "train", partialmethod(counted, train=kind.train))
    with device, ExitStack() as stack:
        backend = InlineBackend(setup.experiment.execution, stack)
        backend.start(lambda _: Worker(setup.problem, setup.plan, "meta"), None, 1)
        coordinator = setup.coordinator(store, backend, ["drift"])
        for round in (1, 2):
            state = coordinator.round(state)[0]
            store.commit(round)
        Evaluator(coordinator.dispatcher, setup.experiment.evaluation, setup.held_out)(state)
    held = state.x, state.buffers, state.algorithm, [*map(store.state, range(3))]
    return tree_leaves(held), max(map(len, waits)) - 1


OPEN = "fedcm scafcom pfedme per_fedavg apfl fedbabu ifca"
ROUNDS = [
    ("algorithm.form=per_client local.weight_decay=0.1", normalised),
    ("algorithm.name=auxmvr algorithm.form=shared", zoo.tutorial_cnn),
    ("algorithm.name=scaffold local.optimizer=adam local.clip=1 local.state=keep", normalised),
    ("model.personal=[1.*,4.*] local.weight_decay=0.1", normalised),
    ("algorithm.name=fedrep algorithm.head_passes=1 model.personal=4.*", normalised),
    ("algorithm.name=ditto", normalised),
    ("algorithm.name=fedsam", normalised),
    ("algorithm.name=feddyn", zoo.tutorial_cnn),
    *((f"algorithm.name={name}", zoo.tutorial_cnn) for name in OPEN.split()),
    ("algorithm.name=fednova helper.kind=unlabeled helper.labels=predicted", zoo.tutorial_cnn),
]


@pytest.mark.parametrize(("case", "engine"), covering(ROUNDS, ["batched", "loop"]))
def test_a_round_keeps_to_the_device_and_sends_host_tensors(case, engine, monkeypatch):
    settings, make = case
    sent, waits = run_rounds(f"{settings} execution.engine={engine}", make, monkeypatch)
    assert sent and all(tensor.is_cpu for tensor in sent)
    assert engine == "loop" or waits == 0


def test_a_tensor_left_on_the_host_is_caught(monkeypatch):
    monkeypatch.setattr(Worker, "tensor", lambda _, values: torch.tensor(values).double())
    with pytest.raises(UserCodeError, match="two devices"):
        run_rounds("algorithm.name=fedavg", zoo.tutorial_cnn, monkeypatch)


def unrecordable_on_the_device():
    def forward(m, x):
        return m.net(x) * (1 if x.is_cpu else 1 + x.sum().item())

    return zoo.Lambda(forward, net=zoo.tutorial_cnn())


def test_a_device_that_cant_batch_is_refused_if_the_engine_was_named(monkeypatch, caplog):
    run_rounds("algorithm.name=fedavg", unrecordable_on_the_device, monkeypatch)
    assert caplog.text.count("The loop engine takes over") == 1
    with pytest.raises(InputError, match=r"batched can't run this model.*meta device"):
        words = "algorithm.name=fedavg execution.engine=batched"
        run_rounds(words, unrecordable_on_the_device, monkeypatch)


def on_gpus(*words):
    many = "data.source=synthetic data.args.clients=10000 data.args.examples=200 dtype=float32"
    return prepare(experiment(many, "data.normalize=false", *words), Objects()).with_chunk_size(
        "cuda"
    )


@pytest.mark.slow
def test_a_gpus_chunks_make_room_for_the_probe_and_the_optimizers_state():
    wide = "model.args.hidden=[2000,2000] local.steps=1 local.batch_size=2 algorithm.a=1"
    extras = "algorithm.name=fedavg", "algorithm.probe_batch_size=2", "", "local.optimizer=adam"
    setups = [on_gpus(wide, extra) for extra in extras]
    needs = [client_bytes(setup.problem, setup.plan, setup.trial) for setup in setups]
    assert needs == sorted(set(needs)) and needs[3] > 6 * 4 * setups[3].problem.size
    assert all(
        s.experiment.execution.chunk_size * n < 2e9 for s, n in zip(setups, needs, strict=True)
    )


def test_a_large_cohort_makes_chunks_for_many_gpus():
    def chunks(cohort):
        setup = on_gpus(f"model.name=linear cohort.size={cohort}")
        return chunk_count(cohort, setup.experiment.execution.chunk_size)

    assert chunks(10000) >= 100 and chunks(100) == 1
