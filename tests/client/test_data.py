"""Every source but tables, and what happens to examples on their way to the model."""

import gzip
import json
import os
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset, Subset

from auxfed import InputError
from auxfed_client.data import sources
from auxfed_client.data.examples import Stored
from auxfed_client.data.scaling import Scaling
from auxfed_common.settings.problem import DataSettings
from support import clients, run, same_bits

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(6, 4, 5), dtype=np.uint8)


def read(source, path=None, **settings):
    return sources.read(DataSettings(source=source, path=path, **settings), seed=0)


def everything(examples):
    return examples.take(torch.arange(len(examples)))


def write_idx(path, array):
    content = (
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    )
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.mark.parametrize(
    ("source", "parts", "suffix"),
    [
        ("mnist", ["train", "t10k"], ""),
        ("fashion_mnist", ["train", "t10k"], ".gz"),
        ("emnist", ["emnist-balanced-train", "emnist-balanced-test"], ".gz"),
    ],
)
def test_idx_folders(tmp_path, source, parts, suffix):
    for part in parts:
        write_idx(tmp_path / f"{part}-images-idx3-ubyte{suffix}", IMAGES)
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte{suffix}", np.arange(6, dtype=np.uint8))
    x, y = everything(read(source, tmp_path).test)
    assert np.array_equal(x[:, 0], IMAGES.swapaxes(1, 2) if source == "emnist" else IMAGES)
    assert y.tolist() == list(range(6))
    damaged = tmp_path / f"{parts[0]}-images-idx3-ubyte{suffix}"
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(InputError, match=damaged.name):
        read(source, tmp_path)


class RunsCode:
    def __reduce__(self):
        return os.getcwd, ()


def test_cifar_is_read_without_running_code(tmp_path):
    pixels = RNG.integers(256, size=(2, 3072), dtype=np.uint8)
    for name in ("train", "test"):
        (tmp_path / name).write_bytes(pickle.dumps({b"data": pixels, b"fine_labels": [3, 9]}, 4))
    x, y = everything(read("cifar100", tmp_path).train)
    assert np.array_equal(x, pixels.reshape(2, 3, 32, 32)) and y.tolist() == [3, 9]
    (tmp_path / "train").write_bytes(pickle.dumps(RunsCode()))
    with pytest.raises(InputError, match="getcwd"):
        read("cifar100", tmp_path)


@pytest.mark.parametrize("labels", [[1, 2, 3], [-1, 1, 7], ["ant", "bee", "cat"], [0.0, 2.0, 5.0]])
def test_labels_are_mapped_to_classes_and_recorded(tmp_path, labels):
    x, y = RNG.normal(size=(30, 4)), np.arange(30) % 3
    np.savez(tmp_path / "clean.npz", x=x, y=y)
    np.savez(tmp_path / "mine.npz", x=x, y=np.array(labels)[y])
    clean = run(f"data.source=npz data.path={tmp_path}/clean.npz")
    mine = run(f"data.source=npz data.path={tmp_path}/mine.npz", out=tmp_path / "run")
    assert same_bits(mine.model, clean.model)
    assert json.loads((tmp_path / "run/run.json").read_text())["classes"] == labels


def test_labels_keep_their_meaning_for_a_model_that_has_outputs_for_them():
    data = clients([20])
    data[0].tensors[1].fill_(4)
    result = run(model=lambda: nn.Linear(5, 6), train=data)
    assert set(result.model(data[0].tensors[0]).argmax(1).tolist()) == {4}


def test_npz_clients_are_numbered_in_sorted_order(tmp_path):
    np.savez(tmp_path / "d.npz", x=IMAGES, y=np.zeros(6), client=[10, 9, 10, 200, 9, 10])
    natural = read("npz", tmp_path / "d.npz").clients
    assert [natural.rows(i).tolist() for i in range(3)] == [[1, 4], [0, 2, 5], [3]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros(3)}, "needs arrays named x and y"),
        ({"x": np.zeros(3), "y": np.zeros(2)}, "one row for each example"),
        ({"x": [[0, 1], [2, np.nan]], "y": [0, 1]}, r"x\[1, 1\] is nan"),
        ({"x": np.array([RunsCode()]), "y": [0]}, "allow_pickle=False"),
    ],
)
def test_bad_npz_files_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read("npz", tmp_path / "d.npz")


def test_held_out_examples_are_disjoint_and_every_client_keeps_one(tmp_path):
    np.savez(
        tmp_path / "d.npz", x=np.arange(100.0), y=np.zeros(100), client=np.arange(100).clip(max=9)
    )
    settings = DataSettings(test_fraction=0.5, validation_fraction=0.2)
    data = sources.hold_out(read("npz", tmp_path / "d.npz"), settings, 0, seed=0)
    parts = [everything(split)[0].flatten() for split in data.splits().values()]
    assert [len(part) for part in parts] == [40, 10, 50]
    assert torch.cat(parts).sort().values.tolist() == list(range(100))
    assert data.clients.sizes.tolist() == [1] * 9 + [31]


def test_standardisation_is_per_column_or_channel_and_only_centres_a_constant():
    table = torch.tensor([[1e9 + 1, 0.1], [1e9 + 3, 0.1]], dtype=torch.float64)
    scaling = Scaling(torch.float64).fitted(Stored(table, table), seed=0)
    assert scaling(table).tolist() == [[-1, 0], [1, 0]]
    images = torch.from_numpy(IMAGES).view(3, 2, 4, 5)
    scaled = Scaling(torch.float64).fitted(Stored(images, images), seed=0)(images)
    assert scaled.std((0, 2, 3), correction=0).tolist() == pytest.approx([1, 1])
    assert Scaling(torch.float32)(torch.tensor([255], dtype=torch.uint8)).item() == 1


def test_libsvm(tmp_path):
    (tmp_path / "a").write_text("+1 qid:7 1:0.5 3:2\r\n-1 qid:2 2:1\r\n")
    (tmp_path / "b").write_text("+1 qid:7 4:9\n")
    data = read("libsvm", tmp_path / "a", test_path=tmp_path / "b")
    assert everything(data.train)[0].tolist() == [[0.5, 0, 2, 0], [0, 1, 0, 0]]
    assert everything(data.test)[0].tolist() == [[0, 0, 0, 9]]
    assert data.clients.owners().tolist() == [1, 0]


def test_leaf_text(tmp_path):
    users = {"romeo": {"x": ["ab", "ba"], "y": ["c", "a"]}, "juliet": {"x": ["cc"], "y": ["b"]}}
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "all.json").write_text(json.dumps({"user_data": users}), "utf-8-sig")
    data = read("leaf", tmp_path)
    assert [part.tolist() for part in everything(data.train)] == [
        [[0, 1], [1, 0], [2, 2]],
        [2, 0, 1],
    ]
    assert data.clients.owners().tolist() == data.test_owners.tolist() == [1, 1, 0]


def test_image_folders_give_the_same_weights_in_memory_and_streamed(tmp_path):
    for number, image in enumerate(IMAGES):
        folder = tmp_path / f"site{number // 3}" / ["cat", "dog"][number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.PNG")
        (folder / f"._{number}.png").write_text("not an image")
    data = read("image_folder", tmp_path, args={"grey": True})
    assert np.array_equal(everything(data.train)[0][:, 0], IMAGES[[0, 2, 1, 4, 3, 5]])
    assert (data.classes, data.clients.sizes.tolist()) == (["cat", "dog"], [3, 3])
    assert not isinstance(read("image_folder", tmp_path, memory_gb=1e-9).train, Stored)
    settings = f"data.source=image_folder data.path={tmp_path} data.test_fraction=0.2"
    assert same_bits(run(settings).model, run(settings, "data.memory_gb=1e-9").model)
    Image.new("RGB", (9, 9)).save(folder / "odd.jpg")
    with pytest.raises(InputError, match=r"odd\.jpg.*data\.args\.size"):
        read("image_folder", tmp_path)
    assert everything(read("image_folder", tmp_path, args={"size": [2, 3]}).train)[0].shape == (
        7,
        3,
        2,
        3,
    )


def test_synthetic_examples_follow_the_generators_distribution_in_any_order():
    data = read("synthetic", args={"clients": 2, "examples": 4000})
    x, y = everything(data.train)
    assert x[:4000].var(0).tolist() == pytest.approx([j**-1.2 for j in range(1, 61)], rel=0.1)
    assert (x[:4000].mean(0) - x[4000:].mean(0)).std() > 0.5
    some = torch.tensor([7000, 3, 4000])
    assert data.train.take(some)[0].equal(x[some]) and data.train.take(some)[1].equal(y[some])


def test_a_million_clients_run():
    settings = "data.source=synthetic partition.clients=1000000 cohort.size=5 model.name=linear"
    assert max(run(settings).history[-1]["clients"]) > 100_000


class Noisy(Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return np.full(5, index % 3) + self.noise(), index % 3


def test_a_datasets_own_augmentation_is_drawn_afresh_and_repeats():
    drawn = set()

    def noise():
        drawn.add(value := np.random.rand())
        return value

    first = run("partition.clients=2 local.steps=2", train=Noisy(noise)).model
    assert len(drawn) > 3 * 2 * 12
    assert same_bits(first, run("partition.clients=2 local.steps=2", train=Noisy(noise)).model)
    with pytest.raises(InputError, match="different examples under the same seed"):
        run(train=Noisy(np.random.default_rng().random))


def test_a_source_of_ones_own_equals_the_same_objects(tmp_path):
    source = "import support\ndef load(sizes): return support.clients(sizes), None\n"
    (tmp_path / "mine.py").write_text(source)
    named = run(f"code={tmp_path} data.source=mine:load data.args.sizes=[4,7]")
    given = run(train=[Subset(part, range(len(part))) for part in clients([4, 7])])
    assert same_bits(named.model, given.model)
