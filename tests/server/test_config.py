import subprocess
import sys

import pytest

from auxfed import Experiment, InputError
from auxfed.config.grid import parse_grid
from support import ROOT


def load(tmp_path, content, *overrides):
    (tmp_path / "e.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return Experiment.from_file(tmp_path / "e.yaml", overrides)


def test_a_file_is_read_as_it_was_meant(tmp_path):
    text = "\ufeffseed: 010\r\nrounds: 1e2\r\nlocal: {lr: 1e-3}\r\n"
    text += "cohort:\r\npartition: {kind: IID}\r\n"
    expected = Experiment(seed=10, rounds=100, local={"lr": 0.001}, partition={"kind": "iid"})
    assert load(tmp_path, text).model_dump() == expected.override({"code": tmp_path}).model_dump()


def test_paths_start_from_the_file_but_overrides_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    experiment = load(tmp_path, "data: {source: npz, path: a.npz}", "model.weights=run #1/w")
    assert experiment.data.path == tmp_path / "a.npz"
    assert experiment.model.weights == tmp_path / "here" / "run #1/w"


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("local: {step: 3}", r"local\.step: there is no such key\. Did you mean 'steps'"),
        ("lr: 0.1", r"Did you mean local\.lr"),
        ("outer: {alpha: 0}", r"outer\.alpha: expected greater than 0"),
        ("local: {lr: .nan}", r"local\.lr: expected a finite number"),
        ("local: {batch_size: most}", r"local\.batch_size: expected a valid integer or 'full'"),
        ("rounds: yes", "rounds: can't be true"),
        ("local: {steps: 1, epochs: 1}", r"local\.steps and local\.epochs are both set"),
        ("{cohort: {size: 11}, partition: {clients: 10}}", r"cohort\.size: 11 is more than"),
        ("algorithm: {name: fedavgg}", "Did you mean 'fedavg'"),
        ("algorithm: fedavg", "algorithm: expected a section"),
        ("partition: {clients: 999999999999}", r"partition\.clients: expected less than"),
        ("execution: {workers: 99999}", r"execution\.workers: expected less than"),
        ("seed: 1\nseed: 2", "line 2 sets seed again"),
        ("seed: [1", "line 1"),
        ("- 1", "expected lines of `key: value`"),
        ("seed: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        pytest.param("seed: " + "[" * 5000, "nested more than 20 deep", id="deep"),
        ("seed: &a [*a]", "nested more than 20 deep"),
        pytest.param(BOMB, "more than 50,000 values", id="aliases"),
        pytest.param("#" * 300_000, "at most 256 KiB", id="large"),
    ],
)
def test_mistakes_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.name)
def test_shipped_configs_are_valid(path):
    assert Experiment.from_file(path).code == path.parent.resolve()


def test_reading_a_config_imports_neither_torch_nor_ray():
    script = (
        "import sys, auxfed.cli; from auxfed import Experiment; Experiment(); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "ray", "numpy"} & set(loaded)


@pytest.mark.parametrize("key, mark", [("decimal", ","), ("separator", "|"), ("separator", " ")])
def test_a_csvs_marks_need_no_quotes_on_the_command_line(key, mark):
    override = f"data.args.{key}={mark}"
    assert Experiment().override(["data.source=csv", "data.path=t", override]).data.args == {
        key: mark
    }
    assert parse_grid([override]) == {f"data.args.{key}": [mark]}
