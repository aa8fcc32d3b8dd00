"""The best weights, and stopping early."""

import json
import shutil

import pytest
from safetensors.torch import load_file
from torch import nn

from auxfed import InputError, load, resume
from paths import covering
from support import clients, run, same_bits, seeded, untimed

OBJECTS = {"model": seeded(lambda: nn.Linear(5, 3)), "train": clients([30, 24, 40])}
NOISY = "data.validation_fraction=0.3 cohort.size=2 local.lr=0.5 local.steps=2 local.batch_size=4"
KINDS = ["algorithm.name=auxmom", "model.personal=bias", "algorithm.name=ditto"]


def same_best(first, second):
    pairs = ([each.client_model(c, best=True) for each in (first, second)] for c in range(3))
    return same_bits(first.best_model, second.best_model) and all(same_bits(*p) for p in pairs)


@pytest.mark.parametrize(("kind", "metric"), covering(KINDS, ["loss", "validation_accuracy"]))
def test_the_best_round_is_kept_and_patience_ends_the_run(kind, metric, tmp_path):
    best_of = min if metric == "loss" else max
    words = f"{NOISY} {kind} rounds=90 evaluation.select={metric} evaluation.patience=4"
    result = run(words, out=tmp_path, **OBJECTS)
    name = metric if "_" in metric else f"validation_{metric}"
    personal = "personal" in kind or ("ditto" in kind and metric == "loss")
    values = [record[f"personal_{name}" if personal else name] for record in result.history]
    assert result.best_round == values.index(best_of(values)) + 1 == len(values) - 4
    assert result.status == "finished"
    assert json.loads((tmp_path / "run.json").read_text())["best_round"] == result.best_round
    then = run(NOISY, kind, f"rounds={result.best_round}", **OBJECTS)
    assert same_bits(load_file(tmp_path / "best.safetensors"), then.model)
    assert all(same_bits(result.client_model(c, best=True), then.client_model(c)) for c in range(3))
    again = resume(tmp_path, ["rounds=99"], progress=False, **OBJECTS)
    assert again.history == result.history and same_best(again, result)
    assert same_best(load(tmp_path, **OBJECTS), result)
    longer = resume(tmp_path, ["evaluation.patience=6"], progress=False, **OBJECTS)
    assert len(longer.history) >= len(values) + 2


@pytest.mark.parametrize(
    ("kind", "lost"),
    covering(KINDS[:2], ["nothing", "the last checkpoint", "everything since round 2"]),
)
@pytest.mark.slow
def test_the_best_is_the_same_after_a_crash(kind, lost, tmp_path):
    words = f"{NOISY} {kind} evaluation.select=loss evaluation.patience=5 seed=1"
    straight, folder = run(words, "rounds=90", **OBJECTS), tmp_path / "a"
    assert straight.best_round > 2
    run(words, "rounds=2", out=folder, **OBJECTS)
    shutil.copytree(folder, tmp_path / "early")
    resume(folder, [f"rounds={straight.best_round + 2}"], progress=False, **OBJECTS)
    if lost == "the last checkpoint":
        max(folder.glob("checkpoint/round-*")).unlink()
    elif lost != "nothing":  # as after kill -9: only the records have gone on
        shutil.rmtree(folder / "checkpoint")
        shutil.copytree(tmp_path / "early/checkpoint", folder / "checkpoint")
        shutil.copy(tmp_path / "early/run.json", folder)
    resumed = resume(folder, ["rounds=90"], progress=False, **OBJECTS)
    assert untimed(resumed.history) == untimed(straight.history) and same_best(resumed, straight)
    if "personal" in kind:
        assert len((folder / "clients.jsonl").read_text().splitlines()) == len(straight.history)


def test_a_round_that_is_evaluated_late_can_be_the_best(tmp_path):
    def stop(record):
        raise KeyboardInterrupt

    words = f"{NOISY} model.personal=bias evaluation.select=loss evaluation.every=5"
    with pytest.raises(KeyboardInterrupt):
        run(words, out=tmp_path, callbacks=[stop], **OBJECTS)
    late = resume(tmp_path, ["rounds=1"], progress=False, **OBJECTS)
    assert late.best_round == 1 and same_best(late, run(words, "rounds=1", **OBJECTS))
    assert same_best(late, load(tmp_path, **OBJECTS))


@pytest.mark.parametrize(("kind", "first"), covering(KINDS[:2], [2, 4, 5]))
@pytest.mark.slow
def test_a_last_evaluation_off_the_schedule_stops_counting_when_the_run_goes_on(
    kind, first, tmp_path
):
    words = f"{NOISY} {kind} evaluation.every=3 evaluation.select=loss evaluation.patience=1"
    straight = run(words, "rounds=30", **OBJECTS)
    short = run(words, f"rounds={first}", out=tmp_path, **OBJECTS)
    name = "personal_validation_loss" if "personal" in kind else "validation_loss"
    scored = {record[name]: record["round"] for record in short.history if name in record}
    assert short.best_round == scored[min(scored)] and same_best(load(tmp_path, **OBJECTS), short)
    extended = resume(tmp_path, ["rounds=30"], progress=False, **OBJECTS)
    assert len(extended.history) == len(straight.history) < 30
    assert extended.best_round == straight.best_round and same_best(extended, straight)
    assert same_bits(load_file(tmp_path / "best.safetensors"), straight.best_model)


def test_a_function_of_the_users_selects_in_the_direction_that_is_given():
    words = f"{NOISY} evaluation.metrics=[own_metrics:margin] evaluation.select=margin"
    for better, best_of in {"higher": max, "lower": min}.items():
        result = run(words, f"evaluation.better={better}", **OBJECTS)
        best = best_of(result.history, key=lambda record: record["validation_margin"])
        assert result.best_round == best["round"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("evaluation.select=test_accuracy", "validation examples"),
        ("evaluation.select=personal_accuracy", "validation examples"),
        ("evaluation.select=validation_auroc", "isn't among evaluation.metrics"),
        ("evaluation.patience=2 data.validation_fraction=0", "needs data.validation_fraction"),
        ("evaluation.metrics=[own_metrics:margin] evaluation.select=margin", "evaluation.better"),
    ],
)
def test_nothing_but_a_validation_record_selects(words, message):
    with pytest.raises(InputError, match=message):
        run(NOISY, words, **OBJECTS)
