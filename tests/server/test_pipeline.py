"""Compression, rules and attacks in whole runs. test_exactness.py has their weights."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import zoo
from auxfed import Experiment, InputError, load, resume, simulate
from auxfed_client.data import limits
from support import ROOT, clients, flat, run, same_bits, seeded, untimed

MODEL = seeded(lambda: nn.Linear(5, 3))
VECTOR, SIGNS = 18 * 8, math.ceil((18 + 64) / 8)
OBJECTS = {"model": MODEL, "train": clients([10] * 7)}
OWN = f"code={ROOT}/tests algorithm.a=null algorithm.name=hooks"
ALL_SIGNS = "compression.update=sign compression.probe=sign compression.broadcast=sign"


@pytest.mark.parametrize(
    "settings, down, up",
    [
        ("algorithm.name=fedavg compression.probe=sign", VECTOR, VECTOR),
        ("algorithm.name=fednova compression.update=sign", VECTOR, SIGNS + 8),
        ("compression.probe=sign", VECTOR + SIGNS, VECTOR + SIGNS),
        ("algorithm.name=scaffold compression.probe=sign", VECTOR + SIGNS, VECTOR + SIGNS),
        (ALL_SIGNS, 2 * SIGNS, 2 * SIGNS),
        (f"{ALL_SIGNS} algorithm.name=target_only", SIGNS, SIGNS),
        (f"{OWN}:ThreeChannels", VECTOR, 2 * VECTOR + 4 * 8),
        (f"{OWN}:ThreeChannels compression.update=sign", VECTOR, SIGNS + VECTOR + 9),
        ("algorithm.name=auxmvr algorithm.form=shared", 3 * VECTOR, 3 * VECTOR),
        (f"{ALL_SIGNS} algorithm.name=auxmvr algorithm.form=shared", 2 * SIGNS, 3 * SIGNS),
    ],
)
def test_bytes_and_time_follow_the_encoded_size(settings, down, up):
    links = "system.upload_mbps=8 system.download_mbps=16 system.link_spread=0"
    record = run("rounds=2 local.steps=1", links, settings, **OBJECTS).history[1]
    assert (record["bytes_down"], record["bytes_up"]) == (7 * down, 7 * up)
    assert record["simulated_seconds"] == pytest.approx((up + down / 2) / 1e6)


def test_a_client_that_was_absent_needs_the_whole_model():
    settings = "algorithm.name=fedavg compression.broadcast=sign cohort.size=4 system.dropout=0.3"
    before = set()
    for record in run(settings, "rounds=8", **OBJECTS).history:
        now = set(record["clients"])
        assert record["bytes_down"] == SIGNS * len(now & before) + VECTOR * len(now - before)
        before = now


def test_a_newcomer_gets_auxmvrs_last_weights_whole_and_their_change_compressed():
    words = "algorithm.name=auxmvr algorithm.form=shared compression.broadcast=sign cohort.size=4"
    first, second = run(words, "rounds=2", **OBJECTS).history
    newcomers = len(set(second["clients"]) - set(first["clients"]))
    assert 0 < newcomers < 4
    assert second["bytes_down"] == 4 * (SIGNS + VECTOR) + newcomers * VECTOR  # with m


@pytest.mark.parametrize(
    "settings",
    [
        " ".join(
            f"compression.{message}.{word}"
            for message, kind in {"update": "qsgd", "probe": "eden", "broadcast": "randk"}.items()
            for word in (f"kind={kind}", "bits=4", "fraction=0.5", "error_feedback=true")
        )
        + " algorithm.name=auxmvr algorithm.probe_clients=6 system.late_dropout=0.5",
        "aggregation.rule=centered_clip aggregation.before=bucketing attack.kind=backdoor"
        " attack.fraction=0.3 cohort.sampling=poisson",
        "privacy.clip=1 privacy.probe_clip=1 privacy.noise_multiplier=0 privacy.clip_quantile=0.5",
    ],
)
def test_an_extended_run_equals_a_longer_one(settings, tmp_path):
    whole = run(settings, "cohort.size=3 local.steps=2 rounds=7", **OBJECTS)
    run(settings, "cohort.size=3 local.steps=2", out=tmp_path, **OBJECTS)
    extended = resume(tmp_path, ["rounds=7"], progress=False, **OBJECTS)
    assert same_bits(extended.model, whole.model)
    assert untimed(extended.history) == untimed(whole.history)


@pytest.mark.parametrize(
    "defence",
    ["privacy.clip=0.03 privacy.noise_multiplier=0", "aggregation.rule=trimmed_mean"],
)
def test_kernels_agree_with_the_loop_engine_while_a_client_diverges(defence):
    data = clients([8] * 5, (2, 8, 8))
    data[2] = TensorDataset(data[2].tensors[0] * 1e200, data[2].tensors[1])
    settings = f"algorithm.name=fedavg rounds=2 local.steps=3 execution.chunk_size=5 {defence}"
    objects = {"model": seeded(zoo.tutorial_cnn), "train": data}
    engines = "execution.kernels=256-bit", "execution.kernels=pytorch", "execution.engine=loop"
    *fast, loop = (run(settings, engine, **objects) for engine in engines)
    assert loop.history[-1]["local_loss"] < 2 and not same_bits(loop.model, objects["model"])
    for result in fast:
        torch.testing.assert_close(flat(result.model), flat(loop.model), rtol=0, atol=1e-12)


@pytest.mark.parametrize(("rule", "scale"), [("krum", "1e308"), ("median", "0")])
def test_a_rule_protects_batch_norms_statistics(rule, scale):
    model = seeded(lambda: nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)))
    data = [OBJECTS["train"][0]] * 5
    settings = "local.batch_size=full algorithm.probe_batch_size=full local.steps=4"
    attack = f"attack.kind=sign_flip attack.clients=[0] attack.scale={scale}"
    attacked = run(settings, attack, f"aggregation.rule={rule}", model=model, train=data)
    honest = run(settings, model=model, train=data)
    torch.testing.assert_close(attacked.model.state_dict(), honest.model.state_dict())


def test_an_attack_reaches_batch_norms_statistics():
    objects = {"model": seeded(lambda: nn.Sequential(nn.BatchNorm1d(5), MODEL))}
    objects["train"] = OBJECTS["train"][:1]
    attack = "attack.kind=sign_flip attack.fraction=1 attack.scale=0.1"
    honest, attacked = (run("rounds=1", words, **objects).model[0] for words in ("", attack))
    torch.testing.assert_close(attacked.running_mean, -0.1 * honest.running_mean)
    assert attacked.num_batches_tracked == honest.num_batches_tracked


def test_a_round_with_too_few_rows_changes_nothing_and_says_so(caplog, tmp_path):
    for settings in (
        "system.dropout=0.9",
        "attack.kind=ipm attack.fraction=0.7 attack.scale=1e308",
    ):
        words = "aggregation.rule=krum algorithm.name=scaffold local.lr=1e3", settings
        with pytest.raises(InputError, match="No round had an update"):
            run(*words, out=tmp_path / settings[:6], **OBJECTS)
        result = load(tmp_path / settings[:6], **OBJECTS)
        assert [(r["skipped"], r["clients"]) for r in result.history] == [(True, [])] * 3
        assert same_bits(result.model, MODEL) and not list(tmp_path.glob("*/checkpoint/clients-*"))
    assert "too few clients for its rule" in caplog.text


def test_a_backdoor_is_scored_on_triggered_examples_of_the_other_classes():
    inputs, labels = (test := clients([200], seed=1)[0]).tensors
    attack = "attack.kind=backdoor attack.args.label=1 attack.args.size=2 attack.args.value=9"
    results = [
        run("local.steps=10", attack, f"attack.fraction={f}", test=test, **OBJECTS) for f in (0, 1)
    ]
    inputs = torch.cat([inputs[:, :3], torch.full((200, 2), 9)], 1)[labels != 1]
    found = [(result.model(inputs).argmax(1) == 1).double().mean().item() for result in results]
    assert [result.history[-1]["attack_success"] for result in results] == pytest.approx(found)
    assert found[1] > max(0.95, found[0])


def test_the_example_of_a_compressor_a_rule_and_an_attack():
    folder = ROOT / "examples/own_pipeline"
    own = Experiment.from_file(folder / "experiment.yaml", ["rounds=8", "execution.backend=inline"])
    record = simulate(own, progress=False).history[-1]
    assert record["test_accuracy"] > 0.8 and record["bytes_up"] == 10 * 2 * 4810 * 2
    undefended = own.override({"aggregation": None, "rounds": 1})
    assert simulate(undefended, progress=False).history[-1]["test_accuracy"] < 0.3


@pytest.mark.parametrize(
    "settings, message",
    [
        ("aggregation.rule=krum aggregation.tolerate=3", "krum needs 9 clients .* cohort is 7"),
        ("aggregation.rule=median aggregation.tolerate=2 aggregation.before=bucketing", "needs 9"),
        ("aggregation.rule=centered_clip aggregation.args.radius=wide", "must be a number"),
        ("aggregation.rule=median aggregation.args.radius=1", "unexpected keyword"),
        ("aggregation.rule=hooks:ThreeChannels", "must subclass aux_opt.Rule"),
        ("compression.update=topk", "compression.update.fraction: topk needs it"),
        ("compression.update.kind=qsgd compression.update.bits=1", "2 to 16 bits"),
        ("compression.update.bits=4", "without a kind"),
        ("attack.kind=ipm", "set one of attack.clients and attack.fraction"),
        ("attack.kind=ipm attack.clients=[7]", "7 isn't one of the clients 0 to 6"),
        ("attack.kind=ipm attack.clients=[1] target.kind=client target.client=1", "takes steps"),
        ("attack.kind=ipm attack.fraction=0.01", "is nobody"),
        ("attack.kind=backdoor attack.fraction=1 attack.args.label=3", "0 to 2"),
        (f"{OWN}:Uploads", "hooks:Uploads has upload, which is never called"),
        ("attack.kind=hooks:Mistyped attack.fraction=1", "has corupt.*Did you mean corrupt"),
    ],
)
def test_settings_that_make_no_sense_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        run(f"code={ROOT}/tests", settings, **OBJECTS)


@pytest.mark.parametrize("key", ["aggregation.rule=median", "attack.kind=alie attack.clients=[0]"])
def test_memory_for_every_row_is_checked_first(key, monkeypatch):
    monkeypatch.setattr(limits, "usable_memory", lambda: 4 * 6 * VECTOR)
    with pytest.raises(InputError, match="every client's message at once, and 7 of them"):
        run(key, **OBJECTS)


@pytest.mark.parametrize("name", ["SendsASum", "SendsTooMuch"])
def test_rows_of_the_wrong_shape_are_refused(name):
    with pytest.raises(InputError, match=r"'delta' must have a row for each client"):
        run(f"{OWN}:{name}", **OBJECTS)


@pytest.mark.parametrize("key", ["aggregation.rule", "attack.kind", "compression.update.kind"])
def test_a_part_may_log_on_self_and_may_not_depend_on_it(key):
    section = key.rpartition(".")[0]
    words = f"algorithm.name=fedavg local.steps=1 {key}=hooks:Smooths"
    words += " attack.clients=[0]" * (section == "attack")
    assert run(words, f"{section}.args.weight=0", **OBJECTS).status == "finished"
    with pytest.raises(InputError, match=rf"{key}: its result depends on .* self\.last"):
        run(words, f"{section}.args.weight=0.5", **OBJECTS)


def test_moves_can_be_scaled_without_forming_them():
    names = f"{OWN}:Halves", "algorithm.name=fedavg outer.alpha=0.5"
    halved, fedavg = (run(name, "compression.update=sign", **OBJECTS).model for name in names)
    torch.testing.assert_close(flat(halved), flat(fedavg))
