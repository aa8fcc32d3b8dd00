"""Every algorithm, step and stage of the pipeline, held to the independent implementation."""

import numpy as np
import pytest
import torch
from torch import nn

from auxfed.preparation.data import Objects
from auxfed.preparation.setup import prepare
from auxfed_client.data.sampling import Sampler
from auxfed_client.randomness import PrivacySeeds, Purpose, derive, generator, torch_generator
from event_loop import EventLoop
from paths import covering, traced_run
from reference import Reference, mlp_contrast, mlp_gradient
from support import clients, flat, seeded, write_trace

ALGORITHMS = [
    "algorithm.name=fedavg",
    "algorithm.name=auxmom algorithm.a=0.3",
    "algorithm.name=auxmom algorithm.a=1",
    "algorithm.name=auxmom algorithm.a=0.3 algorithm.form=shared",
    "algorithm.name=auxmvr algorithm.a=0.3",
    "algorithm.name=auxmvr algorithm.a=0.3 algorithm.form=shared",
    "algorithm.name=fedprox algorithm.mu=0.5",
    "algorithm.name=scaffold",
    "algorithm.name=fednova",
    "algorithm.name=feddyn algorithm.mu=0.5",
    "algorithm.name=mime algorithm.beta=0.6",
    "algorithm.name=mimelite algorithm.beta=0.6",
    "algorithm.name=naive",
    "algorithm.name=target_only",
]
OWN_STEPS = [
    "algorithm.name=fedsam algorithm.rho=0.3",
    "algorithm.name=moon algorithm.mu=2",
    "algorithm.name=ditto algorithm.mu=0.5",
]
HEAD = "model.personal=2.*"
FEDREP = f"algorithm.name=fedrep algorithm.head_passes=2 {HEAD}"
ENGINES = ["execution.engine=loop", "execution.engine=batched"]
KERNELS = "execution.engine=batched execution.kernels=256-bit"
FULL = "local.steps=3 local.batch_size=full algorithm.probe_batch_size=full"
# The first layer is wide enough for the batched engine to keep it in low rank; the second isn't.
DATA = clients([2, 7, 4, 5, 1, 3], shape=(100,))
MODEL = seeded(lambda: nn.Sequential(nn.Linear(100, 80), nn.Tanh(), nn.Linear(80, 3)))


class Draws:
    """The random numbers of a run with a seed of 0."""

    size = len(flat(MODEL))

    def __init__(self, shared, noise_seed):
        self.shared, self.noise_seed = shared, noise_seed

    def noise(self, round, channel):
        return generator(self.noise_seed, Purpose.NOISE, round, channel).standard_normal(
            self.shared
        )

    def example_noise(self, round, client, kind, point):
        seeds = PrivacySeeds.plain(self.noise_seed)
        rng = seeds.noise_generator(round, client, kind, f"{point}", True)
        while True:
            yield torch.randn(self.size, generator=rng, dtype=torch.float64).numpy()

    def buckets(self, round, rows):
        return torch.randperm(rows, generator=torch_generator(derive(0, Purpose.RULE, round)))

    def starters(self, round):
        return generator(0, Purpose.COHORT, round)


def reference_for(result):
    local, probe_size = result.experiment.local, result.experiment.algorithm.probe_batch_size

    seeds = PrivacySeeds.plain(0)
    if result.experiment.privacy.protects:
        seeds = prepare(result.experiment, Objects(MODEL, DATA)).trial.privacy_seeds

    sampled = seeds.samples if result.experiment.privacy.level == "example" else 0

    def batches(purpose, round, client):
        passes, draw = (2, [1]) if purpose == "head" else (1, [])
        counts = (count and count * passes for count in (local.steps, local.epochs))
        sampler = Sampler(probe_size) if purpose == "probe" else Sampler(local.batch_size, *counts)
        seed = derive(
            sampled,
            Purpose.PROBE if purpose == "probe" else Purpose.STEPS,
            round,
            *draw,
            client,
        )
        if result.experiment.privacy.level == "example":
            return sampler.draw_poisson(len(DATA[client]), seed)
        rows, sizes = sampler.draw(len(DATA[client]), seed)
        return np.split(rows, np.cumsum(sizes)[:-1])

    size, shapes = len(flat(MODEL)), [p.shape for p in MODEL.parameters()]
    personal = len(flat(MODEL[2])) if result.experiment.model.personal else 0
    personal = size if result.experiment.algorithm.name == "local" else personal
    return Reference(
        result.experiment,
        flat(MODEL).numpy(),
        [[column.numpy() for column in dataset.tensors] for dataset in DATA],
        mlp_gradient(shapes),
        None if local.batch_size == "full" else batches,
        Draws(size - personal, seeds.noise),
        personal,
        mlp_contrast(shapes),
    )


def run_as_asked(*words, path=None):
    """Runs, and checks that the rounds took the engine and the kernels that the words name."""
    result, taken = traced_run(*words, model=MODEL, train=DATA)
    asked = " ".join(words)
    assert path is None or taken[path]
    if KERNELS in asked:
        assert taken["kernels"] or taken["in turn"]
    elif "execution.engine=batched" in asked and "backend=ray" not in asked:
        assert taken["graph"] and not taken["loop"]
    return result


def assert_exact(*overrides):
    result = run_as_asked("rounds=3 cohort.size=4 execution.chunk_size=3", *overrides)
    assert not any(record.get("skipped") for record in result.history)
    reference = reference_for(result)
    for record in result.history:
        reference.play(record["round"], record["clients"])
    assert_same_models(result, reference)


def assert_same_models(result, reference):
    shared = flat(result.model)[: len(reference.x)]
    np.testing.assert_allclose(shared, reference.x, rtol=0, atol=1e-9)
    own = [reference.own.get(i, reference.whole(reference.x, i)) for i in range(len(DATA))]
    assert np.abs(own - flat(MODEL).numpy()).max() > 1e-3
    for client, weights in enumerate(own):
        np.testing.assert_allclose(flat(result.client_model(client)), weights, rtol=0, atol=1e-9)


LOCAL_STEPS = [
    FULL,
    f"{FULL} local.weight_decay=0.1 cohort.weighting=uniform algorithm.probe_clients=all",
    "local.epochs=2 local.batch_size=2 algorithm.probe_batch_size=3 local.weight_decay=0.1",
    "local.epochs=2 local.batch_size=2 local.momentum=0.8 local.clip=2 local.weight_decay=0.1",
]


@pytest.mark.parametrize(
    "algorithm, engine, setting",
    covering([*ALGORITHMS, *OWN_STEPS, FEDREP, "algorithm.name=local"], ENGINES, LOCAL_STEPS),
)
def test_algorithms(algorithm, engine, setting):
    assert_exact(algorithm, engine, setting)


@pytest.mark.parametrize(
    "algorithm, engine", covering([*ALGORITHMS[:-1], *OWN_STEPS, FEDREP], [KERNELS, *ENGINES])
)
@pytest.mark.slow
def test_every_algorithm_with_a_personal_head(algorithm, engine):
    steps = "rounds=3 local.epochs=2 local.batch_size=2 algorithm.probe_batch_size=2"
    assert_exact(algorithm, engine, HEAD, steps, "local.weight_decay=0.1")


@pytest.mark.parametrize(
    "algorithm, engine, personal",
    covering(
        [ALGORITHMS[0], ALGORITHMS[2], OWN_STEPS[2], FEDREP], [ENGINES[1], KERNELS], ["", HEAD]
    ),
)
def test_personal_models_without_decay(algorithm, engine, personal):
    assert_exact(algorithm, engine, personal, "rounds=3 local.steps=3 local.batch_size=2")


@pytest.mark.parametrize("algorithm", [f"{OWN_STEPS[2]} {HEAD}", FEDREP])
def test_each_descent_keeps_an_optimizer_of_its_own(algorithm):
    adamw = "local.optimizer=adamw local.weight_decay=0.1 local.lr=0.01 local.eps=1e-4"
    assert_exact(algorithm, adamw, "local.state=keep local.epochs=1 local.batch_size=2")


@pytest.mark.parametrize("name", ["lookahead", "momentum", "nesterov", "adam", "yogi", "adagrad"])
def test_outer_steps(name):
    assert_exact(FULL, f"outer.optimizer={name} outer.alpha=0.05 outer.beta=0.7")


@pytest.mark.parametrize(
    "optimizer, state, engine",
    covering(["sgd local.momentum=0.9", "adam", "adamw"], ["keep", "reset"], ENGINES),
)
def test_local_optimizers(optimizer, state, engine):
    settings = (
        "local.epochs=1 local.batch_size=2 local.weight_decay=0.1 local.lr=0.01 local.eps=1e-4"
    )
    settings += " algorithm.form=per_client"
    assert_exact(settings, f"local.optimizer={optimizer} local.state={state}", engine)


CLIPS = "privacy.clip=0.5 privacy.probe_clip=5 privacy.noise_multiplier=0.02"
CLIPS += " privacy.probe_noise_multiplier=0.01 local.steps=2 local.batch_size=2"
FEEDBACK = " ".join(
    f"compression.{message}.{setting}"
    for message in ("update", "probe", "broadcast")
    for setting in ("kind=topk", "fraction=0.3", "error_feedback=true")
)
PIPELINES = {
    "clients": f"{CLIPS} privacy.clip_quantile=0.4 privacy.noise_cohort=5",
    "examples": f"{CLIPS} privacy.level=example algorithm.probe_batch_size=3 local.weight_decay=1",
    "feedback": f"{FULL} {FEEDBACK}",
    "defended": f"{FULL} attack.kind=alie attack.scale=2 attack.clients=[1] compression.update=sign"
    " aggregation.rule=trimmed_mean aggregation.tolerate=1",
}


@pytest.mark.parametrize(
    "algorithm, pipeline",
    [c for c in covering(ALGORITHMS, [*PIPELINES]) if c.values != (ALGORITHMS[8], "clients")],
)
def test_every_algorithm_through_the_pipeline(algorithm, pipeline):
    engine = ENGINES[ALGORITHMS.index(algorithm) % 4 > 0]
    assert_exact(algorithm, engine, PIPELINES[pipeline], "rounds=3")


@pytest.mark.parametrize(
    "setting, engine",
    covering(
        [
            "algorithm.a=1",
            "local.momentum=0.5 local.clip=2 privacy.probe_share=0.4",
            "local.steps=null local.epochs=2 privacy.probe_clip=9",
            "algorithm.form=per_client privacy.probe_clip=5",
        ],
        [KERNELS, *ENGINES],
    ),
)
def test_auxmom_under_client_level_privacy(setting, engine):
    private = "privacy.clip=0.5 privacy.noise_multiplier=0.02 local.steps=2 local.batch_size=2"
    assert_exact(private, setting, engine)


@pytest.mark.parametrize(
    "algorithm, pipeline",
    [
        *((f"{ALGORITHMS[1]} {HEAD}", pipeline) for pipeline in PIPELINES),
        *zip([*OWN_STEPS, FEDREP], ["clients", "feedback", "defended", "feedback"], strict=True),
    ],
)
def test_personal_weights_and_open_steps_through_the_pipeline(algorithm, pipeline):
    assert_exact(algorithm, PIPELINES[pipeline], "rounds=3")


@pytest.mark.parametrize(
    "setting",
    [
        f"{CLIPS} {FEEDBACK} algorithm.probe_clients=all",
        f"{CLIPS} compression.update=sign attack.kind=sign_flip attack.clients=[0]",
        f"{CLIPS} algorithm.name=fedavg cohort.size=1 rounds=8",  # some cohorts are empty
        f"{CLIPS} privacy.level=example local.momentum=0.5 attack.kind=label_flip"
        " attack.clients=[1]",
    ],
)
def test_stages_together(setting):
    assert_exact(setting)


@pytest.mark.parametrize(
    "rule, attack",
    [
        ("mean", "sign_flip attack.scale=0.5"),
        ("mean aggregation.before=nnm", "label_flip"),
        ("median", "ipm attack.scale=3"),
        ("median aggregation.before=bucketing", "mimic"),
        ("trimmed_mean aggregation.before=nnm", "alie"),
        ("krum", "alie attack.scale=0.5"),
        ("multi_krum", "sign_flip"),
        ("geometric_median", "label_flip attack.scale=4"),
        ("centered_clip aggregation.args.radius=0.2", "ipm"),
    ],
)
def test_rules_and_attacks(rule, attack):
    common = "cohort.size=all rounds=3 aggregation.tolerate=1 attack.clients=[2]"
    assert_exact(FULL, common, f"aggregation.rule={rule} attack.kind={attack}")


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.parametrize(
    "setting",
    [
        f"algorithm.form=shared {ENGINES[0]}",
        f"{HEAD} {FEEDBACK}",
        f"{ENGINES[1]} {FEEDBACK} attack.kind=ipm attack.clients=[1] aggregation.rule=median"
        " aggregation.tolerate=1",
    ],
)
def test_on_ray(running_ray, setting):
    assert_exact(FULL, "execution.backend=ray execution.workers=1", setting)


SECONDS = [1, 3, 4.5, 7, 9, 16]
"""The first client often comes twice in a buffer, and some arrive together."""
ASYNCHRONOUS = [*(ALGORITHMS[n] for n in (0, 3, 6, 7, 8, 9, 11)), *OWN_STEPS, FEDREP]


def assert_exact_without_waiting(folder, *overrides, hours=None, path=None):
    rows = [{"client": i, "latency_seconds": seconds} for i, seconds in enumerate(SECONDS)]
    if hours:
        rows = [
            row | {"online_from": start / 3600, "online_until": end / 3600}
            for row, stretches in zip(rows, hours, strict=True)
            for start, end in stretches
        ]
    words = "rounds=7 asynchrony.concurrency=5 asynchrony.buffer=4 execution.chunk_size=3"
    words += " local.epochs=1 local.batch_size=2 algorithm.probe_batch_size=3"
    words += f" system.trace={write_trace(folder, rows)} system.trace_hours=0.01"
    result = run_as_asked(words, *overrides, path=path)
    reference = reference_for(result)
    loop = EventLoop(reference, reference.draws, SECONDS, hours, 36 if hours else np.inf)
    for record in result.history:
        began, (arrived, staleness) = loop.now, loop.play()
        assert (record["clients"], record["staleness"]) == (arrived, np.mean(staleness))
        assert record["simulated_seconds"] == loop.now - began
    assert_same_models(result, reference)
    return result.history


@pytest.mark.parametrize(
    "algorithm, engine, setting",
    covering(ASYNCHRONOUS, [*ENGINES, KERNELS], ["", f"{HEAD} local.weight_decay=0.1"]),
)
def test_asynchronous_rounds(tmp_path, algorithm, engine, setting):
    history = assert_exact_without_waiting(tmp_path, algorithm, engine, setting)
    assert any(len(set(record["clients"])) < 4 for record in history)
    assert max(record["most_staleness"] for record in history) > 1


def test_clients_of_different_versions_take_turns_in_one_vector(tmp_path):
    words = f"{KERNELS} local.epochs=null local.steps=2 local.batch_size=1 local.weight_decay=0.1"
    assert_exact_without_waiting(tmp_path, ALGORITHMS[3], words, path="in turn")


WITHOUT_WAITING = [
    f"{HEAD} asynchrony.max_staleness=1 local.momentum=0.5 local.state=keep",
    "local.schedule=cosine outer.optimizer=nesterov asynchrony.staleness_exponent=2",
    "asynchrony.concurrency=2 asynchrony.buffer=7 asynchrony.staleness_exponent=0",
    "compression.update.kind=sign compression.update.error_feedback=true "
    "compression.broadcast=sign",
    "aggregation.rule=trimmed_mean aggregation.tolerate=1 attack.kind=sign_flip attack.clients=[0]",
    f"{CLIPS} privacy.level=example local.epochs=null",
]


@pytest.mark.parametrize(
    "algorithm, setting", covering([ALGORITHMS[3], ALGORITHMS[0]], WITHOUT_WAITING)
)
def test_asynchronous_settings(tmp_path, algorithm, setting):
    assert_exact_without_waiting(tmp_path, algorithm, setting)


def test_an_asynchronous_probe_keeps_its_residual(tmp_path):
    assert_exact_without_waiting(tmp_path, ALGORITHMS[11], "algorithm.beta=0", FEEDBACK)


def test_asynchronous_clients_that_come_and_go(tmp_path):
    hours = [[(2, 5), (20, 22)], [(3, 11)], [(4, 12)], [(10, 26)], [(1, 26)], [(5, 25)]]
    history = assert_exact_without_waiting(tmp_path, ALGORITHMS[7], hours=hours)
    assert sum(record["unused"] for record in history) > 3
    assert sum(record["simulated_seconds"] for record in history) > 72  # through two empty nights


@pytest.mark.slow
@pytest.mark.ray
def test_asynchronous_rounds_on_ray(running_ray, tmp_path):
    assert_exact_without_waiting(
        tmp_path, ALGORITHMS[7], "execution.backend=ray execution.workers=1"
    )
