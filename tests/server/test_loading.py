"""A stored run's records and weights need neither its data nor its objects."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from auxfed import InputError, load
from paths import covering
from support import clients, run, same_bits

DATA = clients([12, 9, 14])
SELECTED = "data.validation_fraction=0.3 evaluation.select=loss local.lr=2 local.steps=2 rounds=4"


class Varied(nn.Module):
    """Has tied, frozen and lazy weights, and buffers of two types, of which one isn't saved."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.LazyLinear(4), nn.BatchNorm1d(4)
        self.mix, self.again = nn.Linear(4, 4), nn.Linear(4, 4)
        self.again.weight = self.mix.weight
        self.fixed, self.head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3)
        self.register_buffer("passes", torch.zeros(()), persistent=False)

    def forward(self, x):
        if self.training:
            self.passes += 1
        return self.head(self.fixed(self.again(self.mix(self.norm(self.first(x))).tanh())))


@pytest.mark.parametrize("checkpoints", ["kept", "deleted"])
def test_a_run_is_loaded_without_its_data_and_left_as_it_is(checkpoints, tmp_path):
    rng, folder = np.random.default_rng(0), tmp_path / "a"
    np.savez(tmp_path / "d.npz", x=rng.normal(3, 2, (60, 1, 2, 2)), y=np.arange(60) % 3)
    words = f"data.source=npz data.path={tmp_path}/d.npz data.test_fraction=0.2 model.name=linear"
    result = run(words, SELECTED, "partition.clients=2", out=folder)
    (tmp_path / "d.npz").unlink()
    if checkpoints == "deleted":
        shutil.rmtree(folder / "checkpoint")
    before = {file: file.stat().st_mtime_ns for file in folder.rglob("*")}
    loaded, images = pickle.loads(pickle.dumps(load(folder))), torch.rand(2, 1, 2, 2)
    assert same_bits(loaded.model, result.model) and same_bits(loaded.best_model, result.best_model)
    for name in ("history", "experiment", "status", "classes", "best_round"):
        assert getattr(loaded, name) == getattr(result, name)
    assert loaded.preprocess(images).equal(result.preprocess(images))
    assert loaded.clients().equals(result.clients())
    assert before == {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


@pytest.mark.parametrize(
    ("kind", "save"),
    covering(["model.personal=[head.*,norm.*]", "algorithm.name=ditto"], ["all", "trainable"]),
)
def test_every_model_of_a_run_is_given_without_its_objects(kind, save, cli):
    words = f"{SELECTED} {kind} model.save={save} cohort.size=1 local.lr=0.5"
    result = run(words, out="a", model=Varied, train=DATA)
    bare, with_model = load("a"), load("a", model=Varied)
    assert bare.history == result.history and cli("export", "a", "e", "--best")[0] == 0
    for client, best in np.ndindex(3, 2):
        expected = result.client_model(client, best)
        found = with_model.client_model(client, best)
        assert same_bits(found, expected) and found.passes == expected.passes
        tensors = bare.weights(client, best)
        assert same_bits(tensors, {name: expected.state_dict()[name] for name in tensors})
        assert tensors.keys() >= result.weights(client, best).keys()
        assert ("fixed.weight" in tensors) == (save == "all")
    assert same_bits(load_file("e/client-2.safetensors"), bare.weights(2, best=True))
    with pytest.raises(InputError, match=r"given as model: pass that to auxfed\.load"):
        _ = bare.model
    with pytest.raises(InputError, match="parameters aren't those"):
        _ = load("a", model=nn.Linear(5, 3)).model


def test_a_killed_run_is_given_as_of_its_last_checkpoint(tmp_path):
    def copy(record):
        if record["round"] == 2:
            shutil.copytree(tmp_path / "a", tmp_path / "killed")

    objects = {"model": Varied, "train": DATA}
    run("checkpoint.every_seconds=0", out=tmp_path / "a", callbacks=[copy], **objects)
    killed, expected = load(tmp_path / "killed", model=Varied), run("rounds=2", **objects).model
    assert killed.status == "running" and same_bits(killed.model, expected)
    assert killed.weights()["head.bias"].equal(expected.head.bias)


def test_clients_models_need_the_checkpoint_and_a_shared_one_is_exported_alone(cli):
    run("model.personal=*.bias", out="a", train=DATA)
    shutil.rmtree("a/checkpoint")
    with pytest.raises(InputError, match="checkpoint"):
        load("a").client_model(0)
    run(out="b", train=DATA, model=lambda: nn.Linear(5, 3))
    assert cli("export", "b", "e")[0] == 0
    assert Path("e/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()
