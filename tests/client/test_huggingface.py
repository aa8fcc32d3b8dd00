"""Hugging Face's datasets give what the same examples would as tensors."""

from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from auxfed import Experiment, InputError, resume
from auxfed.preparation.data import Objects, read
from auxfed.sweeps.spec import read_sweep
from support import experiment, run, same_bits

PIXELS = np.random.default_rng(0).integers(256, size=(24, 4, 4), dtype=np.uint8)
LABELS = np.arange(24) % 3
PARTS = [slice(0, 7), slice(7, 18), slice(18, 24)]
TEXTS = ["good", "bad bad", "good good film", "bad film"] * 3


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def pictures(part=slice(None)):
    columns = {"img": [*map(Image.fromarray, PIXELS[part])], "kind": LABELS[part]}
    writers = np.repeat(["w1", "w2", "w3"], [7, 11, 6])[part]
    kinds = {"img": datasets.Image(), "kind": ClassLabel(names=["z", "y", "x"])}
    features = datasets.Features(kinds | {"writer": datasets.Value("string")})
    return Dataset.from_dict(columns | {"writer": writers}, features)


def tensors(part=slice(None)):
    return TensorDataset(torch.tensor(PIXELS[part, None]), torch.tensor(LABELS[part]))


def assert_same(found, expected):
    assert same_bits(found.model, expected.model)
    for key in ("train_loss", "test_loss"):
        assert found.history[-1].get(key) == expected.history[-1].get(key)


class Partitioner:
    """What Flower's partitioners offer."""

    num_partitions = 3
    partition_id_to_natural_id = {0: "w1", 1: "w2", 2: "w3"}

    def load_partition(self, number):
        return pictures(PARTS[number])


def test_images_as_objects():
    expected = run(train=[*map(tensors, PARTS)], test=tensors())
    for settings, train, test in [
        ("data.client=writer", DatasetDict(train=pictures(), test=pictures()), None),
        ("", [*map(pictures, PARTS)], pictures()),
        ("", [pictures(part).with_format("torch") for part in PARTS], pictures()),
        ("", Partitioner(), pictures()),
    ]:
        assert_same(result := run(settings, train=train, test=test), expected)
    assert result.clients()["name"].tolist() == ["w1", "w2", "w3"]


def test_each_client_may_have_its_own_splits():
    splits = [DatasetDict(train=pictures(part), test=pictures(slice(4))) for part in PARTS]
    expected = run(train=[*map(tensors, PARTS)], test=[tensors(slice(4))] * 3)
    result = run(train=splits)
    assert_same(result, expected)
    assert result.clients()["test_examples"].tolist() == [4, 4, 4]


def test_a_transform_is_applied():
    def shrink(batch):
        return batch | {
            "img": [torch.tensor(np.array(image))[None] / 256 for image in batch["img"]]
        }

    expected = run(train=TensorDataset(tensors().tensors[0] / 256, tensors().tensors[1]))
    assert_same(run(train=pictures().with_transform(shrink)), expected)
    with pytest.raises(InputError, match="only some of the datasets have a transform"):
        run(train=pictures().with_transform(shrink), test=pictures())


def test_from_disk_and_from_files(tmp_path):
    DatasetDict(train=pictures(), validation=pictures(PARTS[0])).save_to_disk(tmp_path / "saved")
    for split, part in {"train": slice(None), "test": PARTS[0]}.items():
        pictures(part).to_parquet(tmp_path / f"files/{split}.parquet")
    settings = "partition.kind=shards partition.clients=3 data.normalize=true"
    expected = run(settings, train=tensors(), test=tensors(PARTS[0]))
    for name in ("saved", "files"):
        source = f"data.source=huggingface data.path={tmp_path / name}"
        assert_same(run(settings, source, out=tmp_path / f"run-{name}"), expected)
    assert '"z",' in (tmp_path / "run-saved/run.json").read_text()


def test_a_name_goes_to_the_hub_as_it_is(tmp_path, monkeypatch):
    asked = []

    def load_dataset(*args, **kwargs):
        asked.append((*args, kwargs))
        return DatasetDict(train=pictures())

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    (tmp_path / "e.yaml").write_text("data: {source: huggingface, path: lab/faces}")
    assert str(Experiment.from_file(tmp_path / "e.yaml").data.path) == "lab/faces"
    run("data.source=huggingface data.path=lab/faces data.args.subset=small", out=tmp_path / "r")
    resume(tmp_path / "r", ["rounds=4"], progress=False)
    assert asked == [("lab/faces", "small", {"revision": None})] * 2


def test_a_sweeps_grid_tells_names_on_the_hub_from_folders(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "e.yaml").write_text(
        "data: {source: huggingface}\n"
        "sweep:\n"
        "  grid: {data.path: [lab/faces, own]}\n"
        "  arms: {hub: {}, table: {data.source: csv}}"
    )
    paths = [each.experiment.data.path for each in read_sweep(tmp_path / "e.yaml", []).candidates]
    assert paths == [Path("lab/faces"), tmp_path / "own", tmp_path / "lab/faces", tmp_path / "own"]


def test_scalar_columns_are_a_table():
    columns = {"age": [1.0, None, 3, 4], "town": [*"abab"], "label": ["no", "yes", "yes", "no"]}
    parts = [Dataset.from_dict(columns).select(rows) for rows in ([0, 1], [2, 3])]
    x, y = torch.tensor([[1.0, 1, 0], [3, 1, 0], [4, 0, 1]]), torch.tensor([0, 1, 0])
    expected = run(train=[TensorDataset(x[:1], y[:1]), TensorDataset(x[1:], y[1:])])
    assert_same(run("data.args.categorical=town data.args.missing=drop", train=parts), expected)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(4, 2)

    def forward(self, input_ids, attention_mask):
        return (self.words(input_ids) * attention_mask[..., None]).sum(1)


def test_text_with_a_tokenizer_or_tokenized_or_collated(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "good": 1, "bad": 2, "film": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="?", model_input_names=names
    )
    tokenizer.save_pretrained(tmp_path)
    labels = [int("good" in text) for text in TEXTS]
    texts = Dataset.from_dict({"text": TEXTS, "idx": range(12), "label": labels})
    by_hand = [{**tokenizer(text), "label": y} for text, y in zip(TEXTS, labels, strict=True)]

    def collate(rows):
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return dict(batch), torch.tensor([row["label"] for row in rows])

    def trained(train, *settings, **objects):
        return run(
            "partition.clients=2 execution.engine=loop",
            *settings,
            train=train,
            model=Bag,
            **objects,
        )

    expected = trained(by_hand)
    assert_same(trained(texts, f"data.args.tokenizer={tmp_path}"), expected)
    assert_same(trained(texts.map(lambda row: tokenizer(row["text"]))), expected)
    assert same_bits(trained(texts, collate=collate).model, expected.model)
    with pytest.raises(InputError, match="tokenizer"):
        trained(texts)


def test_labels_that_would_mislead_are_refused():
    unlabelled = pictures().map(lambda row: {"kind": -1})
    with pytest.raises(InputError, match=r"test examples have no 'kind'.*test_split"):
        run(train=pictures(), test=unlabelled)
    with pytest.raises(InputError, match="numbers the classes"):
        run(train=pictures(), test=pictures().cast_column("kind", ClassLabel(names=[*"xyz"])))


def features_of(train, *settings):
    return read(experiment(*settings), Objects(train=train))


def test_hidden_columns_and_row_numbers_are_no_features():
    frame = pd.DataFrame({"a": [1.0, 2, 3], "leak": [0, 1, 1], "label": [0, 1, 1]}, [2, 0, 1])
    dataset = Dataset.from_pandas(frame)
    assert features_of(dataset).encoding.features == ["a", "leak"]
    assert features_of(dataset.with_format("torch", ["a", "label"])).encoding.features == ["a"]


def test_a_second_column_of_text_is_tokenized_only_if_it_is_listed():
    texts = Dataset.from_dict({"text": ["a"], "label_text": ["good"], "label": [1]})
    with pytest.raises(InputError, match=r"data\.args\.features: the columns"):
        features_of(texts, "data.args.tokenizer=any")


def test_categories_go_by_their_names_whatever_each_dataset_numbers_them():
    parts = [Dataset.from_dict({"s": each, "label": [0, 1]}) for each in ([*"fm"], [*"mx"])]
    data = features_of([part.class_encode_column("s") for part in parts], "data.args.categorical=s")
    assert data.train.inputs.argmax(1).tolist() == [0, 1, 1, 2]
