"""Whole runs on the stand-in for a GPU: their results, their transfers and their memory."""

import json

import pytest
import torch
from torch import nn

import zoo
from aux_opt import Algorithm, algorithms
from auxfed import InputError, RunError, UserCodeError, resume
from auxfed.network.chunks import chunk_count
from auxfed_client.engines.compiled import Compiled
from auxfed_client.engines.loop import LoopEngine
from auxfed_client.transfers import Uploads
from auxfed_client.workers.worker import Worker
from paths import slow, thinned
from support import clients, run, same_bits, seeded, untimed

CUDA = "execution.device=cuda"
UNEVEN = "rounds=2 local.epochs=1 local.batch_size=4 data.normalize=true execution.chunk_size=2"
IMAGES = clients([8, 4, 4], (2, 8, 8))


def normalised():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(108, 3))


CROP = {"RandomCrop": {"size": 8, "padding": 2}}
OWN_SETTINGS = {
    "fedrep": "model.personal=head.*",
    "data_parallel": "local.epochs=null local.steps=2 local.sampling=stream",
    "desloc": "local.optimizer=adam local.eps=1e-3 local.state=keep algorithm.periods=[1,1]",
    "feddf": "algorithm.public_fraction=0.2",
    "gradient_tracking": "local.epochs=null topology=ring",
    "mtgc": "local.epochs=null topology=hierarchy topology.groups=2 topology.every=2",
    "ditto": "partition.test_fraction=0.3 evaluation.fine_tune_steps=2",
}
PRIVATE = "data.normalize=false privacy.clip=0.1 privacy.probe_clip=1"
BY_EXAMPLE = f"{PRIVATE} privacy.level=example privacy.noise_multiplier=0"
STREAMING = "algorithm.name=fedavg local.epochs=null local.steps=4 sync.fragments=2"
STREAMING += " sync.overlap_steps=1"
FEATURES = [
    *(
        (f"algorithm.name={n} {OWN_SETTINGS.get(n, '')}", zoo.tutorial_cnn)
        for n in algorithms.NAMES
    ),
    ("algorithm.form=per_client local.weight_decay=0.1", normalised),
    ("algorithm.name=auxmvr algorithm.form=shared", normalised),
    ("local.optimizer=adamw local.eps=1e-3 local.clip=1 local.state=keep", normalised),
    ("local.momentum=0.9 model.personal=[1.*,3.*] local.weight_decay=0.1", normalised),
    ("local.optimizer=muon local.eps=1e-3 local.batch_size=2 local.accumulate=2", normalised),
    ("local.optimizer=own_optimizers:rmsprop local.state=keep", zoo.tutorial_cnn),
    (f"{STREAMING} local.schedule.unit=step local.schedule.warmup=3", normalised),
    (
        "compression.update.kind=block_topk compression.update.fraction=0.2"
        " compression.update.bits=2",
        zoo.tutorial_cnn,
    ),
    ("local.lr=auto algorithm.a=1", zoo.tutorial_cnn),
    ("topology=exponential data.test_fraction=0.3", normalised),
    ("topology=hierarchy topology.groups=2 topology.every=2", normalised),
    ("aggregation.secure.bits=32", normalised),
    (f"{PRIVATE} privacy.epsilon=9 privacy.noise=blt privacy.separation=1", zoo.tutorial_cnn),
    (f"{PRIVATE} privacy.noise_multiplier=0 aggregation.secure.bits=32", zoo.tutorial_cnn),
    ("outer.optimizer=adam target.kind=server target.examples=5", zoo.tutorial_cnn),
    ("helper.kind=unlabeled helper.labels=predicted", zoo.tutorial_cnn),
    ("data.test_fraction=0.3 evaluation.metrics=[grad_norm,drift,auroc,f1,perplexity]", normalised),
    ("data.validation_fraction=0.3 evaluation.select=loss evaluation.by_client=true", normalised),
    ("", zoo.tutorial_cnn, ("data.augment", [CROP, "RandomHorizontalFlip"])),
    ("data.augment=[RandomVerticalFlip,RandomInvert]", zoo.tutorial_cnn),
    (f"{PRIVATE} privacy.noise_multiplier=1 compression.update=sign", zoo.tutorial_cnn),
    (f"{BY_EXAMPLE} local.weight_decay=0.1", zoo.tutorial_cnn),
    (f"{BY_EXAMPLE} algorithm.name=mime", zoo.tutorial_cnn),
    (f"{BY_EXAMPLE} model.personal=head.* algorithm.name=fedavg", zoo.tutorial_cnn),
    (f"{BY_EXAMPLE} helper.kind=unlabeled helper.labels=predicted", zoo.tutorial_cnn),
    ("compression.update.kind=topk compression.update.fraction=0.2", zoo.tutorial_cnn),
    ("compression.probe.kind=eden compression.probe.bits=4 compression.broadcast=sign", normalised),
    ("aggregation.rule=median attack.kind=alie attack.clients=[1] attack.scale=1", normalised),
    ("attack.kind=label_flip attack.clients=[1]", zoo.tutorial_cnn),
    ("asynchrony.buffer=2 asynchrony.concurrency=3 algorithm.form=shared rounds=4", normalised),
    ("cohort.size=2 cohort.sampling=power_of_choice algorithm.name=fedavg", zoo.tutorial_cnn),
]


@pytest.mark.parametrize("case", thinned(FEATURES, every=5))
def test_both_engines_give_what_a_cpu_does(any_gpu, case):
    words, close = (UNEVEN, case[0]), {"rtol": 0, "atol": 1e-9}
    objects = {"model": seeded(case[1]), "train": IMAGES, "settings": dict(case[2:])}
    expected = run(*words, "execution.engine=loop", **objects)
    for engine in ("batched", "loop"):
        with any_gpu():
            found = run(*words, CUDA, f"execution.engine={engine}", **objects)
        torch.testing.assert_close(found.weights(), expected.weights(), **close)
        torch.testing.assert_close(found.weights(1), expected.weights(1), **close)
        for record, own in zip(untimed(found.history), untimed(expected.history), strict=True):
            assert record.pop("clients") == own.pop("clients") and record == pytest.approx(own)


@pytest.mark.parametrize("engine", ["batched", "loop"])
def test_bfloat16_stays_near_a_cpus(any_gpu, engine):
    words = UNEVEN, f"execution.engine={engine} execution.precision=bfloat16 dtype=float32"
    objects = {"model": seeded(normalised), "train": IMAGES}
    with any_gpu():
        found = run(*words, CUDA, **objects).weights()
    torch.testing.assert_close(found, run(*words, **objects).weights(), rtol=0, atol=0.03)


@pytest.mark.parametrize("words", ["", slow(f"{BY_EXAMPLE} privacy.noise_multiplier=1")])
def test_masks_and_noise_repeat_through_a_resume_and_in_any_chunks(any_gpu, tmp_path, words):
    objects = {"model": seeded(zoo.dropout), "train": clients([9, 9])}
    words += " rounds=2 local.steps=2"
    with any_gpu():
        run(CUDA, words, "rounds=1", out=tmp_path, **objects)
        resumed = resume(tmp_path, ["rounds=2"], progress=False, **objects).weights()
        whole = run(CUDA, words, **objects).weights()
        apart = run(CUDA, words, "execution.chunk_size=1", **objects).weights()
    assert same_bits(resumed, whole)
    torch.testing.assert_close(apart, whole, rtol=0, atol=1e-12)


def test_a_tensor_left_on_the_host_is_caught(gpu, monkeypatch):
    monkeypatch.setattr(Worker, "tensor", lambda _, values: torch.tensor(values).double())
    with gpu(), pytest.raises(UserCodeError, match="same device"):
        run(CUDA, train=clients([4, 4]))


def test_a_models_tensor_on_the_host_is_caught_before_anything_is_written(gpu, tmp_path):
    model = zoo.Lambda(lambda m, x: m.head(x) + torch.ones(3), head=nn.Linear(5, 3))
    with gpu(), pytest.raises(UserCodeError, match=r"(?s)same device.*in the preflight"):
        run(CUDA, model=model, train=clients([4, 4]), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def about(folder):
    return json.loads((folder / "run.json").read_text())


def unrecordable_on_a_gpu():
    def forward(m, x):
        return m.head(x) * (1 if x.is_cpu else 1 + 0 * x.sum().item())

    return zoo.Lambda(forward, head=nn.Linear(5, 3))


def test_the_preflight_chooses_the_engine_for_the_workers_device(any_gpu, tmp_path):
    objects = {"model": unrecordable_on_a_gpu, "train": clients([4, 4])}
    run("algorithm.name=fedavg", out=tmp_path / "cpu", **objects)
    with any_gpu():
        run("algorithm.name=fedavg", CUDA, out=tmp_path / "gpu", **objects)
        with pytest.raises(InputError, match=r"batched can't run this model.*a tensor's values"):
            run(CUDA, "execution.engine=batched", **objects)
    keys = "engine", "passes", "batched_share"
    assert [about(tmp_path / "cpu")[key] for key in keys] == ["batched", 18, 1]
    assert [about(tmp_path / "gpu")[key] for key in keys] == ["loop", 18, 0]


def test_a_fall_to_the_loop_engine_is_recorded_and_outlasts_a_resume(tmp_path, monkeypatch):
    def after(record):
        monkeypatch.setattr(LoopEngine, "fixed_buffers_hold", lambda *_: False)

    objects = {"model": zoo.frozen_and_unused, "train": clients([4, 4])}
    run("algorithm.name=fedavg rounds=4", out=tmp_path, callbacks=[after], **objects)
    fallen = about(tmp_path)
    assert (fallen["engine"], fallen["batched_share"]) == ("loop", 0.25)
    assert "a buffer has changed" in fallen["engine_reason"]
    resume(tmp_path, progress=False, **objects)
    assert about(tmp_path)["engine"] == "loop"
    resume(tmp_path, ["rounds=5"], progress=False, **objects)
    assert about(tmp_path)["batched_share"] == 0.2


def test_an_operation_without_a_rule_lowers_the_batched_share(gpu, tmp_path):
    model = zoo.Lambda(lambda m, x: m.head(x + torch.randn_like(x)), head=nn.Linear(5, 3))
    with gpu():
        run(CUDA, model=model, train=clients([4, 4]), out=tmp_path)
    assert 0.5 < about(tmp_path)["batched_share"] < 1


class TwoExchanges(Algorithm):
    def round(self, state, net):
        for _ in range(2):
            delta = net.exchange(self.train, net.sample(), x=state.x).mean("delta")
        return state.step(delta)


@pytest.mark.parametrize(
    ("given", "down", "up"),
    [("algorithm.name=fedavg", 1, 1), ("algorithm.a=1", 2, 2), (TwoExchanges(), 1, 2)],
)
def test_x_goes_to_the_device_once_a_round_and_each_sum_leaves_once(gpu, given, down, up):
    """AuxMOM also sends g_f, and its probe has a sum too."""
    words, own = (given, {}) if isinstance(given, str) else ("", {"algorithm": given})
    model, crossings = nn.Linear(5, 200), []

    def note(record):
        crossings.append([each.count(1200) for each in (counts.to_device, counts.to_host)])
        counts.__init__()

    with gpu() as counts:
        words += " rounds=4 evaluation.every=1 execution.chunk_size=2"
        run(words, CUDA, model=model, train=clients([4] * 6), callbacks=[note], **own)
    assert crossings[1:] == [[down, up]] * 3


class WritesBetweenExchanges(Algorithm):
    def round(self, state, net):
        for _ in range(2):
            state.x.data += net.exchange(self.train, net.sample(), x=state.x).mean("delta")
        return state


def test_weights_that_a_hook_has_written_to_are_sent_again(any_gpu):
    objects = {"algorithm": WritesBetweenExchanges(), "train": clients([4, 4])}
    with any_gpu():
        found = run(CUDA, **objects).weights()
    torch.testing.assert_close(found, run(**objects).weights(), rtol=0, atol=1e-12)


class DrawsAndSendsEachItsOwn(Algorithm):
    def round(self, state, net):
        each = {client: state.x + client / 100 for client in net.sample()}
        return state.step(net.exchange(self.train, net.sample(), x=each).mean("delta"))

    def take_steps(self, message, clients, local):
        def gradient(y, g, batch):
            first = len(batch.inputs) * torch.rand(()).item()
            return g * (first + 2 * len(batch.inputs) * torch.rand(()).item())

        return local.descend(gradient=gradient)


def test_a_hook_keeps_its_draws_and_a_clients_message_doesnt_outlast_its_chunk(gpu, monkeypatch):
    def noted(uploads, tensor):
        held.append(len(uploads._copies))
        return upload(uploads, tensor)

    words, upload, held = "data.augment=[RandomHorizontalFlip] rounds=1", Uploads.__call__, []
    words += " execution.chunk_size=1"
    objects = {"algorithm": DrawsAndSendsEachItsOwn(), "model": zoo.tutorial_cnn, "train": IMAGES}
    expected = run(words, **objects).weights()
    monkeypatch.setattr(Uploads, "__call__", noted)
    with gpu():
        found = run(words, CUDA, **objects).weights()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
    assert max(held) <= 1


def chunk_size(gpu, *words, memory=4e8, cohort=64):
    model = nn.Sequential(nn.Linear(5, 1000), nn.Linear(1000, 3))
    words = CUDA, "rounds=1 local.steps=1 local.batch_size=2 algorithm.name=fedavg", *words
    with gpu(memory):
        return run(*words, model=model, train=clients([4] * cohort)).experiment.execution.chunk_size


def test_chunks_follow_the_workers_share_of_the_device(gpu):
    whole = chunk_size(gpu, memory=1e8)
    assert 8 < whole < 64
    assert chunk_size(gpu, "execution.gpus_per_worker=0.25") == whole
    assert chunk_size(gpu, "execution.gpus_per_worker=0.5", memory=1e8) == whole // 2


@pytest.mark.parametrize("more", ["local.optimizer=adam", BY_EXAMPLE])
def test_chunks_make_room_for_what_else_a_client_holds(gpu, more):
    assert chunk_size(gpu, more, memory=1e8) < 0.7 * chunk_size(gpu, memory=1e8)


def test_a_large_cohort_makes_chunks_for_many_gpus(gpu):
    assert chunk_count(600, chunk_size(gpu, memory=8e10, cohort=600)) == 8


@pytest.mark.parametrize(
    ("size", "advice"),
    [(4, "Set execution.chunk_size=2$"), (1, "local.batch_size, or a larger execution.gpus_per")],
)
def test_running_out_of_memory_names_the_key_and_runs_nothing_again(gpu, monkeypatch, size, advice):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def after(record):
        monkeypatch.setattr(Compiled, "__call__", out_of_memory)
        monkeypatch.setattr(LoopEngine, "client_gradient", None)

    words = CUDA, f"algorithm.name=fedavg execution.chunk_size={size}"
    with gpu(), pytest.raises(RunError, match=f"(?s)^Memory ran out.*2.00 GiB.*{advice}"):
        run(*words, train=clients([4] * 4), callbacks=[after])


@pytest.mark.parametrize(
    ("words", "precision"), [("", "tf32"), (f"{PRIVATE} privacy.noise_multiplier=1", "ieee")]
)
def test_a_clip_is_never_taken_in_tf32(gpu, monkeypatch, words, precision):
    def noted(*arguments):
        seen.append(torch.backends.cuda.matmul.fp32_precision)
        return call(*arguments)

    call, seen = Compiled.__call__, []
    monkeypatch.setattr(Compiled, "__call__", noted)
    with gpu():
        run(CUDA, words, "execution.deterministic=false", train=clients([4, 4]))
    assert seen[-1] == precision
