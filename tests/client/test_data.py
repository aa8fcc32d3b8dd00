"""Every source but tables, and what happens to examples on their way to the model."""

import gzip
import json
import lzma
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset

from auxfed import InputError, UserCodeError, simulate
from auxfed.studies.partition_view import partitioned
from auxfed_client.data import holdout, limits, partition, sources
from auxfed_client.data.choices import Choices
from auxfed_client.data.examples import Stored
from auxfed_client.data.gathering import Reading, gather
from auxfed_client.data.scaling import Scaling
from auxfed_common.settings.problem import DataSettings, PartitionSettings
from support import clients, experiment, flat, run, same_bits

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
    clean = run(f"rounds=1 data.source=npz data.path={tmp_path}/clean.npz")
    mine = run(f"rounds=1 data.source=npz data.path={tmp_path}/mine.npz", out=tmp_path / "run")
    assert same_bits(mine.model, clean.model)
    assert json.loads((tmp_path / "run/run.json").read_text())["classes"] == labels


def test_labels_keep_their_meaning_for_a_model_that_has_outputs_for_them():
    data = clients([20])
    data[0].tensors[1].fill_(4)
    result = run("local.steps=10", model=lambda: nn.Linear(5, 6), train=data)
    assert set(result.model(data[0].tensors[0]).argmax(1).tolist()) == {4}


def test_npz_clients_are_numbered_in_sorted_order(tmp_path):
    np.savez(tmp_path / "d.npz", x=IMAGES, y=np.zeros(6), client=[10, 9, 10, 200, 9, 10])
    natural = read("npz", tmp_path / "d.npz").clients
    assert [natural.indices(i).tolist() for i in range(3)] == [[1, 4], [0, 2, 5], [3]]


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
    data = holdout.hold_out(read("npz", tmp_path / "d.npz"), settings, 0, 0, Choices())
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


@pytest.mark.parametrize(("name", "pack"), [("a", bytes), ("a.xz", lzma.compress)])
def test_libsvm_with_a_byte_order_mark(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack("+1 1:0.5\n-1 2:1\n".encode("utf-8-sig")))
    assert everything(read("libsvm", tmp_path / name).train)[0].tolist() == [[0.5, 0], [0, 1]]


def test_a_folder_of_npz_files(tmp_path):
    np.savez(tmp_path / "b.npz", x=IMAGES[:2], y=["dog", "cat"], x_test=IMAGES[5:], y_test=["eel"])
    np.savez(tmp_path / "a.npz", x=IMAGES[2:5], y=["dog"] * 3)
    data = read("npz", tmp_path)
    assert (data.names, data.classes) == (["a", "b"], ["cat", "dog", "eel"])
    assert everything(data.train)[0][:, 0].tolist() == IMAGES[[2, 3, 4, 0, 1]].tolist()
    assert (data.clients.sizes.tolist(), data.test_owners.tolist()) == ([3, 2], [1])
    np.savez(tmp_path / "c.npz", x=IMAGES / 255, y=["dog"] * 6)
    with pytest.raises(InputError, match=r"c\.npz: it has x as numbers .* a\.npz x as bytes"):
        read("npz", tmp_path)


def leaf(folder, users, **args):
    (folder / "train").mkdir(exist_ok=True)
    (folder / "train/all.json").write_text(json.dumps({"user_data": users}))
    return read("leaf", folder, args=args)


def test_leafs_celeba_gives_the_images(tmp_path):
    users = {"7": {"x": ["000002.png"], "y": [1]}, "10": {"x": ["000001.png"], "y": [0]}}
    with pytest.raises(InputError, match=r"'000002.png' isn't in .* data.args.images"):
        leaf(tmp_path, users)
    (raw := tmp_path / "raw/img_align_celeba").mkdir(parents=True)
    for number in (1, 2):
        Image.fromarray(IMAGES[number]).save(raw / f"00000{number}.png")
    data = leaf(tmp_path, users)
    assert everything(data.train)[0][:, 0].tolist() == IMAGES[[2, 1]].tolist()
    assert (data.names, data.clients.owners().tolist()) == (["10", "7"], [1, 0])
    raw.rename(tmp_path / "faces")
    assert everything(leaf(tmp_path, users, images="faces", size=2).train)[0].shape[2:] == (2, 2)


def test_leafs_sent140_gives_the_text(tmp_path):
    tweets = [
        ["1", "Mon Apr 06", "NO_QUERY", "u", text, "training"] for text in ("ba", "abba", "é")
    ]
    data = leaf(tmp_path, {"u": {"x": tweets, "y": [0, 1, 0]}}, length=3)
    assert everything(data.train)[0].tolist() == [[2, 1, 0], [1, 2, 2], [3, 0, 0]]
    assert data.encoding.codes == {"characters": ["\0", "a", "b", "é"]}
    seen = set()

    def collate(rows):
        seen.update(text for text, _ in rows)
        return torch.tensor([[len(text) / 1] for text, _ in rows]), torch.tensor(
            [y for _, y in rows]
        )

    run(f"data.source=leaf data.path={tmp_path}", collate=collate, model=lambda: nn.Linear(1, 2))
    assert seen == {"ba", "abba", "é"}


def test_leafs_reddit_gives_the_next_words(tmp_path):
    x = [["<BOS>", "a", "a"], ["b", "<PAD>", "<PAD>"]]
    y = {"subreddit": "r", "target_tokens": [["a", "a", "b"], ["<EOS>", "<PAD>", "<PAD>"]]}
    data = leaf(tmp_path, {"u": {"x": [x], "y": [y]}})
    words = data.encoding.codes["words"]
    inputs, targets = (part.tolist() for part in everything(data.train))
    assert [[words[code] for code in row] for row in inputs] == x
    assert [[words[c] for c in row if c != -100] for row in targets] == [["a", "a", "b"], ["<EOS>"]]


def test_pairs_of_arrays_are_clients_only_when_that_is_asked():
    given = clients([20, 30, 25])
    pairs = [tuple(part.numpy() for part in each.tensors) for each in given]
    expected = run(train=given, test=given[0])
    for result in (
        run("partition.kind=natural", train=pairs, test=pairs[0]),
        run(train=dict(zip("abc", pairs, strict=True)), test=pairs[0]),
    ):
        assert same_bits(result.model, expected.model)
        assert result.history[-1]["test_loss"] == expected.history[-1]["test_loss"]
    for train in (pairs, [pairs[0]] * 3):
        with pytest.raises(InputError, match=r"partition\.kind: natural"):
            run(train=train)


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


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr(limits, "usable_memory", lambda: 8 * 10**9)


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("data.args.features=100000000", "data.args.features"),
        ("data.args.classes=100000000", "data.args.classes"),
        ("data.args.features=10000 data.args.classes=10000", "10,000 features and 10,000 classes"),
        ("data.args.clients=100000000", "data.args.clients"),
        ("data.args.examples=100000000", "data.args.examples"),
        ("data.args.clients=100000 data.args.examples=100000 partition.kind=iid", "partition.kind"),
        ("data.args.clients=100000 data.args.examples=100000 loss=mse", "data.args"),
        (
            "data.args.clients=100000 data.args.examples=100000 data.validation_fraction=0.1",
            "data.validation_fraction",
        ),
        ("model.args.hidden=[1000000000]", "model.args.hidden"),
        ("model.args.hidden=[30000,30000]", "model.args.hidden"),
        ("model.args.outputs=1000000000", "model.args.outputs"),
        ("model.name=linear model.args.outputs=1000000000", "model.args.outputs"),
        ("model.name=resnet18 model.args.outputs=1000000000", "model.args.outputs"),
    ],
)
def test_sizes_that_cant_fit_in_memory_are_refused(settings, named):
    with pytest.raises(InputError, match=f"{named}.* would take .* the limit is 2 GB"):
        run("data.source=synthetic data.normalize=false", settings)


@pytest.mark.usefixtures("small_machine")
def test_too_many_clients_and_classes_for_a_table_of_counts_are_refused():
    settings = PartitionSettings(kind="dirichlet", over="classes", clients=20_000, seed=0)
    with pytest.raises(InputError, match=r"partition.over: .* 28.8 GB, and the limit is 2 GB"):
        partition.split(settings, 60_000, lambda: np.arange(60_000))


@pytest.mark.usefixtures("small_machine")
def test_a_wide_synthetic_problem_with_few_examples_is_made():
    data = read("synthetic", args={"clients": 2, "examples": 2, "features": 10**6, "classes": 2})
    assert everything(data.train)[0].shape == (4, 10**6)


def test_synthetic_examples_that_are_made_in_pieces_are_the_same():
    examples = read("synthetic", args={"clients": 2, "examples": 150, "classes": 1200}).train
    some = torch.tensor([0, 255, 256, 299])
    for whole, part in zip(everything(examples), examples.take(some), strict=True):
        assert len(whole) == 300 and whole[some].equal(part)


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize(
    ("index", "test_examples", "memory_gb", "message"),
    [
        (10**9, 0, 1, r"a: 2 examples .* 1,000,000,000 would take 16 GB, and the limit is 1 GB"),
        (10**6, 1000, 1, r"b: 1,000 examples .* would take 8 GB, and the limit is 2 GB"),
        (10**6, 1000, 3, r"b: 1,000 examples .* the limit is 3 GB \(data.memory_gb\)"),
        (10**12, 0, 1, "a feature index exceeds 2,147,483,647"),
    ],
)
def test_a_huge_libsvm_index_is_refused(tmp_path, index, test_examples, memory_gb, message):
    (tmp_path / "a").write_text(f"1 1:1\n0 {index}:1\n")
    (tmp_path / "b").write_text("1 1:1\n" * test_examples)
    test_path = tmp_path / "b" if test_examples else None
    with pytest.raises(InputError, match=message):
        read("libsvm", tmp_path / "a", test_path=test_path, memory_gb=memory_gb)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_limit_on_the_address_space_counts_as_the_memory():
    code = (
        "import resource; from auxfed_client.data.limits import usable_memory; "
        "resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9)); print(usable_memory())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code])) == 10**9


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


def test_an_unknown_source_offers_a_function_of_ones_own():
    with pytest.raises(InputError, match=r"data.source: 'mine' is unknown.* module:function"):
        run("data.source=mine")


@pytest.mark.parametrize("key", ["data.label", "data.client"])
def test_a_column_of_data_that_has_none_is_refused(key):
    for objects in ({}, {"train": clients([4])[0]}):
        with pytest.raises(InputError, match=key):
            run(f"{key}=site", **objects)


def test_an_npz_files_arrays_may_be_named(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.zeros(3), y=[0, 0, 0], grade=[2, 1, 2], site=[*"bab"])
    data = read("npz", tmp_path / "d.npz", label="grade", client="site")
    assert (data.train.targets.tolist(), data.clients.owners().tolist()) == ([2, 1, 2], [1, 0, 1])


def test_a_loss_may_have_no_label_to_ignore():
    class Loss(nn.Module):
        ignore_index = None

        def forward(self, scores, labels):
            return nn.functional.cross_entropy(scores, labels)

    given = {"train": clients([6, 7]), "model": lambda: nn.Linear(5, 3)}
    found, expected = run("rounds=1", loss=Loss(), **given), run("rounds=1", **given)
    torch.testing.assert_close(flat(found.model), flat(expected.model))


def test_given_moments_standardise_each_column():
    (given,) = clients([9], shape=(2,))
    x, y = given.tensors
    ready = TensorDataset((x - torch.tensor([1, -2])) / 4, y)
    found = run("rounds=1 data.normalize.mean=[1,-2] data.normalize.std=4", train=[given])
    assert flat(found.model).equal(flat(run("rounds=1", train=[ready]).model))
    for wrong, message in {
        "{mean:[1,2,3],std:1}": "lists 3 numbers, and the inputs have 2 features",
        "{mean:0,std:0}": "std must be above 0",
        "{mean:0}": "must be true, false or",
    }.items():
        with pytest.raises(InputError, match=f"data.normalize: .*{message}"):
            simulate(
                experiment().override([f"data.normalize={wrong.replace(':', ': ')}"]), train=[given]
            )


def test_listed_classes_are_numbered_in_their_order(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.zeros(3), y=["low", "high", "low"])
    settings = f"data.source=npz data.path={tmp_path / 'd.npz'} partition.clients=1"
    data, _ = partitioned(experiment(settings, "data.classes=[low,middle,high]"))
    assert (data.train.targets.tolist(), len(data.classes)) == ([0, 2, 0], 3)
    with pytest.raises(InputError, match=r"data.classes: .* the label 'high'"):
        partitioned(experiment(settings, "data.classes=[low,middle]"))


class Shifted(Dataset):
    everywhere = 0

    def __init__(self, size=8):
        self.shift, (self.x, self.y) = 0, clients([size])[0].tensors

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + self.shift + self.everywhere, self.y[index]


def test_a_dataset_that_a_callback_changes_gives_the_same_whatever_the_memory(monkeypatch):
    def trained(*settings, change=lambda dataset: None):
        dataset = Shifted()
        callbacks = [lambda record: change(dataset)]
        return run("rounds=2", *settings, train=[dataset], callbacks=callbacks).model

    def change(dataset):
        dataset.shift += 1
        dataset.x.mul_(2)

    expected = trained()
    assert same_bits(trained(change=change), expected)
    assert same_bits(trained("data.memory_gb=1e-9", change=change), expected)
    with pytest.raises((InputError, UserCodeError), match="has changed since the run began"):
        trained(
            "data.memory_gb=1e-9", change=lambda _: monkeypatch.setattr(Shifted, "everywhere", 1)
        )


@pytest.mark.slow
def test_standardisation_doesnt_depend_on_the_memory():
    dataset = Shifted(10_050)
    streamed = gather(dataset, "train", Reading(budget=0))
    assert not isinstance(streamed, Stored)
    torch.testing.assert_close(Scaling(torch.float64).fitted(streamed, 0).mean, dataset.x.mean(0))
