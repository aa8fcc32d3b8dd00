"""DiLoCo's inner recipe and its variants, held to plain PyTorch, and their accounts."""

import json
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import own_optimizers
import plain
import plain_diloco
from aux_opt.algorithms.data_parallel import DataParallel
from aux_opt.layout import Part
from aux_opt.muon import Muon
from aux_opt.transforms import Step
from auxfed import InputError, resume
from paths import traced_run
from support import ROOT, clients, flat, run, same_bits, seeded, untimed

DATA = clients([13, 9, 7], shape=(70,))
MODEL = seeded(
    lambda: nn.Sequential(
        nn.Linear(70, 66), nn.Tanh(), nn.Linear(66, 5), nn.Tanh(), nn.Linear(5, 3)
    )
)
TORCHFT = json.loads((ROOT / "tests/fixtures/torchft.json").read_text())
BYTES = flat(MODEL).nbytes
PLAIN = "algorithm.name=fedavg local.sampling=stream local.steps=4 local.batch_size=3 local.lr=0.01"
PLAIN += " execution.chunk_size=2 local.schedule.kind=cosine local.schedule.unit=step"
PLAIN += " local.schedule.warmup=3 local.state=keep"
DECAY = "local.weight_decay=0.1 local.no_decay=*.bias"
ADAMW = f"{PLAIN} {DECAY} local.optimizer=adamw local.eps=1e-4 local.clip=1"
NESTEROV = "outer.optimizer=nesterov outer.alpha=0.7"
FEEDBACK = "compression.update.bits=2 compression.update.error_feedback=true"
FEEDBACK += " compression.update.feedback_decay=0.95"
STREAMING = "sync.fragments=2 sync.overlap_steps=1 sync.mix=0.5"
METHODS = {
    "diloco": f"{ADAMW} {NESTEROV}",
    "data_parallel": f"{ADAMW} algorithm.name=data_parallel",
    "streaming": f"{ADAMW} {NESTEROV} {STREAMING}",
    "streaming without state": f"{ADAMW} sync.fragments=2 local.state=reset",
    "muloco": f"{ADAMW} {NESTEROV} {FEEDBACK} local.optimizer=muon local.adamw_factor=0.5 "
    "compression.update.kind=quantize",
    "desloc": f"{ADAMW} algorithm.name=desloc algorithm.periods=[1,2]",
    "sparseloco": f"{ADAMW} {FEEDBACK} compression.update.kind=block_topk "
    "compression.update.fraction=0.03",
    "auxmom": f"{ADAMW} {NESTEROV} algorithm.name=auxmom",
    "sgd": PLAIN,
    "coupled decay": f"{PLAIN} {DECAY} local.schedule=constant",
    "accumulated": f"{ADAMW} local.batch_size=2 local.accumulate=4",
    "own": f"{PLAIN} local.optimizer=own_optimizers:rmsprop local.clip=1",
    "own, streaming": f"{PLAIN} {STREAMING} local.optimizer=own_optimizers:two local.lr=0.02",
    "own, data_parallel": f"{PLAIN} algorithm.name=data_parallel "
    "local.optimizer=own_optimizers:rmsprop",
}
ENGINES = {
    "loop": "execution.engine=loop",
    "graph": "execution.engine=batched execution.kernels=pytorch",
    "kernels": "execution.engine=batched execution.kernels=256-bit",
}


def expected(experiment):
    return plain_diloco.train(
        experiment,
        MODEL,
        DATA,
        plain.usual(functional.cross_entropy),
        hidden=lambda name: name in ("0.weight", "2.weight"),
        own=getattr(own_optimizers, experiment.local.optimizer.partition(":")[2], None),
        fragment=lambda name: int(name[0]) // 2 % experiment.sync.fragments,
    )


def trained(*words, out=None):
    return run(*words, out=out, model=MODEL, train=DATA)


@pytest.mark.parametrize(
    "method, engine",
    [
        pytest.param(m, e, marks=[] if quick else pytest.mark.slow)
        for m in METHODS
        for e in ENGINES
        for quick in [e == "graph" or (e, m) in (("kernels", "auxmom"), ("loop", "accumulated"))]
    ],
)
def test_each_method_is_what_plain_pytorch_gives(method, engine):
    result, taken = traced_run(METHODS[method], ENGINES[engine], model=MODEL, train=DATA)
    assert taken[engine] or (engine == "kernels" and taken["joined steps"])
    assert (flat(result.model) - flat(MODEL)).abs().max() > 1e-3
    torch.testing.assert_close(flat(result.model), expected(result.experiment), rtol=0, atol=1e-9)


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_is_near_torchs_own(shape):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros(shape))
    torchs = torch.optim.Muon([weight], 1.0, weight_decay=0)
    ours = Muon((Part("weight", shape, "shared", slice(0, 960)),), (), 0.95, None)
    y, state = torch.zeros(1, 960), {}
    for number in range(3):
        weight.grad = torch.randn(shape)
        y -= ours(weight.grad.view(1, -1).clone(), Step(number, y, y, state))
        torchs.step()
    assert (y.view(shape) - weight).norm() < 0.03 * weight.norm()


@pytest.mark.parametrize(
    "method", ["data_parallel", "streaming", "desloc", "auxmom", "own, streaming", "muloco"]
)
def test_a_resumed_run_has_the_same_bits(method, tmp_path):
    words = METHODS[method], "local.schedule.rounds=4", ENGINES["loop"]
    words += ("cohort.size=2 system.late_dropout=0.2",)
    trained(*words, "rounds=2", out=tmp_path)
    resumed = resume(tmp_path, ["rounds=4"], model=MODEL, train=DATA, progress=False)
    straight = trained(*words, "rounds=4")
    assert same_bits(resumed.model, straight.model)
    assert untimed(resumed.history) == untimed(straight.history)


CLOCK = "system.examples_per_second=3 system.speed_spread=0 system.link_spread=0"
CLOCK += " system.latency_seconds=0.25 execution.engine=loop"


def test_data_parallel_pays_for_each_step():
    mbps = f"system.upload_mbps={BYTES * 8e-6}"  # so that a model takes a second
    record = trained(METHODS["data_parallel"], CLOCK, mbps, "rounds=1").history[0]
    assert (record["bytes_up"], record["bytes_down"]) == (4 * 3 * BYTES, 4 * 3 * BYTES)
    assert (record["exchanges"], record["h_examples"]) == (4, 4 * 3 * 3)
    assert record["simulated_seconds"] == pytest.approx(4 * (0.25 + 1 + 1))


def test_data_parallel_keeps_no_earlier_steps_weights(monkeypatch):
    seen, round = [], DataParallel.round

    def watched(self, state, net):
        step = state._local_step

        def noted(moments, x, gradient, number):
            seen.append(weakref.ref(y := step(moments, x, gradient, number)))
            assert sum(each() is not None for each in seen) <= 2
            return y

        state._local_step = noted
        return round(self, state, net)

    monkeypatch.setattr(DataParallel, "round", watched)
    trained(METHODS["data_parallel"], ENGINES["loop"], "rounds=1 local.steps=6")
    assert len(seen) == 6


@pytest.mark.parametrize("overlap, latency, waited", [(0, 0.25, 0.25), (1, 0.25, 0), (1, 1.5, 0.5)])
def test_streaming_sends_each_weight_once_and_hides_what_it_overlaps(overlap, latency, waited):
    words = f"rounds=2 sync.overlap_steps={overlap} system.latency_seconds={latency}"
    record = trained(METHODS["streaming"], CLOCK, words).history[1]
    assert (record["bytes_up"], record["bytes_down"]) == (3 * BYTES, 3 * BYTES)
    assert record["simulated_seconds"] == pytest.approx(4 + 2 * waited)


def test_desloc_pays_for_each_moment_after_its_period():
    history = trained(
        METHODS["desloc"], "rounds=5 algorithm.periods=[2,4]", ENGINES["loop"]
    ).history
    assert [r["bytes_up"] / (3 * BYTES) for r in history] == [1, 2, 1, 3, 1]
    assert [r["bytes_down"] / (3 * BYTES) for r in history] == [1, 1, 2, 1, 3]


def test_the_users_optimizer_gives_its_own_step_size():
    words = "local.optimizer=own_optimizers:rmsprop rounds=1"
    result = run(
        words, settings={"local": {"optimizer": "own_optimizers:two"}}, model=MODEL, train=DATA
    )
    given = {"optimizer": "own_optimizers:two", "lr": 0.02}
    assert same_bits(
        result.model, run(words, settings={"local": given}, model=MODEL, train=DATA).model
    )


def test_auxmom_corrects_the_gradient_only_where_that_is_safe_or_asked_for():
    def form(words):
        return trained(words, "rounds=1 execution.engine=loop").experiment.algorithm.form

    assert form("local.optimizer=adamw") == "moves"
    assert form("local.momentum=0.9") == "per_client"
    assert form("local.optimizer=adam target.kind=client") == "per_client"
    assert form("local.optimizer=adam algorithm.form=shared") == "shared"


@pytest.mark.parametrize(
    "words, message",
    [
        ("sync.fragments=2", "needs algorithm.name: fedavg"),
        (f"{PLAIN} sync.fragments=3", "3 must divide local.steps, 4"),
        (f"{PLAIN} sync.fragments=4", "only 3 layers"),
        (f"{PLAIN} sync.fragments=2 sync.overlap_steps=2", "must be below 2"),
        (f"{PLAIN} {STREAMING} compression.broadcast=sign", "in one exchange"),
        ("algorithm.name=data_parallel privacy.clip=1 privacy.epsilon=1", "in one exchange"),
        ("algorithm.name=data_parallel local.epochs=1", "Set local.steps"),
        ("algorithm.name=desloc", "adam or adamw"),
        ("local.schedule.unit=step local.epochs=1", "needs local.steps"),
        ("local.schedule.unit=step local.schedule.warmup=10", "10 are more than the run's 9"),
        ("local.weight_decay=0.1 local.no_decay=*.bais", "matches no trainable weight"),
        ("local.no_decay=*.bias", "unless you set local.weight_decay"),
        ("local.accumulate=2 local.batch_size=full", "needs a number"),
        ("local.accumulate=2 local.batch_size=2 algorithm.name=moon", "whole batch"),
        ("local.optimizer=own_optimizers:incomplete", "2.weight is in 0 of its groups"),
        ("local.optimizer=own_optimizers:lbfgs", "train_client"),
        ("local.optimizer=own_optimizers:nothing", "not NoneType"),
        ("local.optimizer=own_optimizers:two local.weight_decay=0.1", "give it to the optimizer"),
    ],
)
def test_what_cant_work_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        trained(words, "execution.engine=loop")


@pytest.mark.parametrize("case", TORCHFT["cases"], ids=lambda case: f"{[*case['sync'].values()]}")
def test_streaming_gives_what_torchft_does(case):
    """experiments/language/torchft_oracle.py made the values."""
    layers = nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 2)
    model = nn.Sequential(*layers).double()
    first, xs, weights = (
        torch.tensor(v, dtype=torch.float64)
        for v in (TORCHFT["first"], TORCHFT["x"], case["weights"])
    )
    nn.utils.vector_to_parameters(first, model.parameters())
    data = [*map(TensorDataset, xs, torch.tensor(TORCHFT["y"]))]
    words = (
        f"algorithm.name=fedavg local.steps=6 local.batch_size=full {NESTEROV} {ENGINES['loop']}"
    )
    words += " local.optimizer=adamw local.weight_decay=0.1 local.state=keep"
    result = run(words, settings={"sync": case["sync"]}, model=model, train=data)
    torch.testing.assert_close(flat(result.model), weights, rtol=0, atol=1e-12)


def test_desloc_gives_a_newcomer_steps_of_the_usual_size():
    words = "cohort.size=2 local.optimizer=adam local.state=keep local.lr=0.001 local.steps=10"
    words += " algorithm.name=desloc algorithm.periods=[1,100] evaluation.metrics=[drift] rounds=4"
    history = run(words, ENGINES["loop"], model=MODEL, train=clients([6] * 60, (70,))).history
    assert max(record["drift"] for record in history) < 2 * history[0]["drift"]


def test_an_absent_worker_doesnt_cost_the_others_their_overlap():
    history = trained(METHODS["streaming"], CLOCK, "rounds=8 system.dropout=0.3").history
    assert {len(record["clients"]) for record in history} > {2}
    assert all(record["simulated_seconds"] <= 4 + 0.25 for record in history)


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.parametrize("method", ["data_parallel", "own, streaming", "muloco", "desloc"])
def test_rays_workers_give_the_same_bits(method, running_ray):
    words = METHODS[method], f"code={ROOT / 'tests'} execution.chunk_size=1"
    on_ray = trained(*words, "execution.backend=ray execution.workers=2")
    assert same_bits(on_ray.model, trained(*words).model)
