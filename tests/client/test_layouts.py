"""A folder's names give the clients and what is held out, or else an error that names the key."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from auxfed import InputError
from auxfed.studies.partition_view import partitioned
from support import clients, experiment, run


def write(file, number):
    """Two examples, whose input is this number, in the format that the file's name says."""
    file.parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame({"x": [number] * 2, "label": [0, 1]})
    match file.suffix:
        case ".npz":
            np.savez(file, x=frame[["x"]], y=frame["label"])
        case ".parquet":
            frame.to_parquet(file)
        case ".svm":
            file.write_text(f"0 1:{number}\n1 1:{number}\n")
        case ".json":
            file.write_text(json.dumps({"user_data": {"u": {"x": [[number]] * 2, "y": [0, 1]}}}))
        case ".png":
            Image.new("L", (1, 1), number).save(file)
        case _:
            frame.to_csv(file, index=False)


def found(folder, files, source="csv", settings=""):
    """For each of the files, in their order, its split and its client, or None if it is unread."""
    for number, name in enumerate(files.split(), 1):
        write(folder / name, number)
    settings += "" if "clients=" in settings else " partition.kind=natural"
    data, partition = partitioned(experiment(f"data.source={source} data.path={folder}", settings))
    owners = {"train": partition.owners(), "test": data.test_owners}
    places = {}
    for split in {"train", "test", "validation"} & data.splits().keys():
        examples, own = data.splits()[split], owners.get(split, data.validation_owners)
        for row, x in enumerate(examples.take(torch.arange(len(examples)))[0]):
            owned = data.names and own is not None and own[row] >= 0
            places[int(x.max())] = f"{split}:{data.names[own[row]]}" if owned else split
    return " ".join(places.get(n, "-") for n in range(1, len(files.split()) + 1))


SITES = "train:north test:north train:south test:south"


@pytest.mark.parametrize(
    "files",
    [
        "north.csv north_test.csv south.csv south_test.csv",
        "north-train.csv north-test.csv south-train.csv south-test.csv",
        "train_north.csv test_north.csv train_south.csv TEST_South.csv",
        "northTrain.csv northTest.csv southTrain.csv southTest.csv",
        "northtrain.csv northtest.csv southtrain.csv southtest.csv",
        "north.csv TESTNORTH.csv south.csv SOUTHTEST.csv",
        "north.tra north.tes south south.t",
        "north.data north.test south.data south.test",
        "north.csv north.val.csv south.csv south.val.csv",
        "north/train.csv north/test.csv south/train.csv south/test.csv",
        "north/train/data.csv north/test/data.csv south/train/data.csv south/test/data.csv",
        "train/north.csv test/north_test.csv train/south.csv test/South.csv",
        "Training/north_train.csv Testing/north_test.csv Training/south.csv Testing/south.csv",
        "north.csv test/north.csv south.csv test/south.csv",
    ],
)
def test_a_sites_test_file_is_its_test_set(tmp_path, files):
    assert found(tmp_path, files) == SITES


@pytest.mark.parametrize(
    ("source", "suffix"),
    [("parquet", "parquet"), ("npz", "npz"), ("libsvm", "svm"), ("huggingface", "csv")],
)
def test_every_source_of_files_reads_names_alike(tmp_path, monkeypatch, source, suffix):
    if source == "huggingface":
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / ".cache")
        monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    files = "north.* north_test.* south.* south_test.*".replace("*", suffix)
    assert found(tmp_path / "sites", files, source) == SITES
    pooled = "partition.kind=iid partition.clients=1"
    assert found(tmp_path / "one", f"all.{suffix} holdout.{suffix}", source, pooled) == "train test"


@pytest.mark.parametrize(
    ("source", "files", "expected"),
    [
        ("csv", "train.csv test.csv", "train test"),
        ("csv", "mnist_train.csv mnist_test.csv mnist_val.csv", "train test validation"),
        ("csv", "train.csv dev.csv", "train test"),
        ("npz", "train.npz test.npz valid.npz", "train test validation"),
        ("libsvm", "a.svm a.test.svm a.val.svm", "train test validation"),
        ("leaf", "all_0_train_9.json all_0_test_9.json", "train test"),
        ("leaf", "mytrain.json mytest.json", "train test"),
        ("leaf", "train/a.json test/b.json val/c.json raw/d.json", "train test validation -"),
        ("parquet", "train-00000-of-00001.parquet test-00000-of-00001.parquet", "train test"),
        (
            "parquet",
            "train/part-0.parquet train/part-1.parquet test/part-0.parquet",
            "train train test",
        ),
        ("parquet", "split=train/part-0.parquet split=test/part-0.parquet", "train test"),
        ("image_folder", "train/a/1.png test/a/2.png valid/a/3.png", "train test validation"),
        ("image_folder", "seg_train/a/1.png seg_test/a/2.png", "train test"),
        ("image_folder", "a/train/1.png a/test/2.png b/train/3.png", "train test train"),
        ("image_folder", "car/1.png train/2.png test_tube/3.png", "train train train"),
    ],
)
def test_splits_that_are_no_clients(tmp_path, source, files, expected):
    assert found(tmp_path, files, source, "partition.kind=iid partition.clients=1") == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("north.csv south.csv test.csv", "train:north train:south test"),
        ("north.csv south.csv global_test.csv", "train:north train:south test"),
        ("train/a.csv train/b.csv test/all.csv", "train:a train:b test"),
        ("a.csv b.csv a_test.csv a_val.csv", "train:a train:b test:a validation:a"),
        (
            "train/a.csv train/b.csv test/a.csv test/b.csv test/c.csv",
            "train:a train:b test:a test:b test",
        ),
        (
            "contest.csv train_station.csv VALENCIA.csv",
            "train:contest train:train_station train:VALENCIA",
        ),
        ("train/a.csv train/b.csv test_a/1.csv", "train:a train:b test:a"),
        ("north/data.csv south/data.csv", "train:north train:south"),
    ],
)
def test_folders_with_one_reading(tmp_path, files, expected):
    assert found(tmp_path, files) == expected


@pytest.mark.parametrize(
    ("files", "layout", "expected"),
    [
        ("a.csv b.csv test_lab.csv", "clients", "train:a train:b train:test_lab"),
        ("a.csv b.csv test_lab.csv", "splits", "train:a train:b test"),
        ("north_tr.csv north_te.csv south_tr.csv south_ts.csv", "splits", SITES),
        ("ann.csv bob.csv val.csv", "clients", "train:ann train:bob train:val"),
        ("train/a.csv train/b.csv test/x.csv test/y.csv", "splits", "train:a train:b test test"),
        ("train/a.csv train/a_test.csv", "clients", "train:a train:a_test"),
        ("a/1.csv a/2.csv b/1.csv", "clients", "train:a train:a train:b"),
        ("a.csv old/a.csv", "clients", "train:a train:old"),
        ("a.csv train.csv test.csv", "clients", "train:a train:train train:test"),
    ],
)
def test_a_folder_with_two_readings_needs_the_key(tmp_path, files, layout, expected):
    with pytest.raises(InputError, match=f"data.layout: {layout}"):
        found(tmp_path, files)
    assert found(tmp_path, files, settings=f"data.layout={layout}") == expected


def test_a_test_file_inside_the_folder_isnt_trained_on(tmp_path):
    settings = f"data.test_path={tmp_path / 'later.csv'}"
    assert found(tmp_path, "a.csv b.csv later.csv", settings=settings) == "train:a train:b test"


@pytest.mark.parametrize(
    "form",
    [
        "{site}/{split}/{kind}",
        "{split}/{site}/{kind}",
        "{site}_{split}/{kind}",
        "{site}/{kind}/{split}",
    ],
)
def test_images_by_site_and_split(tmp_path, form):
    places = [(site, split) for site in ("north", "south") for split in ("train", "test")]
    files = [
        form.format(site=site, split=split, kind=k) + "/1.png"
        for k in "ab"
        for site, split in places
    ]
    assert found(tmp_path, " ".join(files), "image_folder") == f"{SITES} {SITES}"


def test_folders_of_images_that_may_be_classes_need_the_key(tmp_path):
    files = "ill/ann/1.png ill/bob/1.png well/eve/1.png"
    with pytest.raises(InputError, match=r"'ill' may be a client or a class.*data.layout"):
        found(tmp_path, files, "image_folder")
    for layout, classes in {"classes": ["ill", "well"], "clients": ["ann", "bob", "eve"]}.items():
        settings = f"data.source=image_folder data.path={tmp_path} data.layout={layout}"
        assert partitioned(experiment(settings, "partition.clients=2"))[0].classes == classes


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train/a train/b test", "in no class's folder"),
        ("train/a train/b test/unknown", "the class 'unknown'"),
        ("train/a train/b test/a test/B", "the class 'B'"),
        ("north/images north/masks south/images south/masks", "the images' masks"),
    ],
)
def test_folders_of_images_that_are_no_classes_are_refused(tmp_path, folders, message):
    with pytest.raises(InputError, match=message):
        found(tmp_path, " ".join(f"{name}/1.png" for name in folders.split()), "image_folder")


def test_an_npz_files_held_out_arrays_are_read_with_their_clients(tmp_path):
    arrays = {"x": [1.0, 2], "X_test": [3.0, 4], "x_val": [5.0, 6], "client": ["a", "b"]}
    arrays |= dict.fromkeys(("y", "y_test", "y_val"), (0, 1))
    np.savez(tmp_path / "d.npz", **arrays, client_test=["b", "a"], client_val=["a", "a"])
    data, _ = partitioned(experiment(f"data.source=npz data.path={tmp_path / 'd.npz'}"))
    assert data.test.inputs.tolist() == [[3], [4]] and data.test_owners.tolist() == [1, 0]
    assert data.validation.inputs.tolist() == [[5], [6]]
    assert data.validation_owners.tolist() == [0, 0]


def by_site(folder, settings="", **sites):
    for name, each in sites.items():
        rows = "".join(f"{n / 3},{site},{n % 2}\n" for n, site in enumerate(each))
        (folder / f"{name}.csv").write_text("x,site,label\n" + rows)
    source = f"data.source=csv data.path={folder} data.client=site data.test_fraction=0"
    return partitioned(experiment(source, settings))[0]


@pytest.mark.parametrize("name", ["test", "a_test"])
def test_a_site_that_may_be_a_test_set_needs_the_key(tmp_path, name):
    with pytest.raises(InputError, match=f"'{name}' may mark rows that are held out"):
        by_site(tmp_path, rows=["a", "b", name])
    assert name in by_site(tmp_path, "data.layout=clients", rows=["a", "b", name]).names


def test_a_test_rows_site_matches_in_any_case_and_others_are_counted(tmp_path, caplog):
    assert by_site(tmp_path, train="abab", test="BAzz").test_owners.tolist() == [1, 0, -1, -1]
    assert "2 held-out rows belong to no training client, as those of 'z'" in caplog.text


def test_a_mapping_with_a_test_set_among_its_clients_is_refused():
    given = dict(zip(["north", "north_test"], clients([8, 8]), strict=True))
    with pytest.raises(InputError, match=r"'north_test' may be held out.*data.layout: clients"):
        run(train=given)
    assert run("rounds=1 data.layout=clients", train=given).clients()["name"].tolist() == [*given]


@pytest.mark.parametrize("by_client", [False, True])
def test_a_test_row_from_an_unknown_site_leaves_the_others_theirs(tmp_path, by_client):
    for name, sites in {"train": "ab" * 4, "test": "aabz"}.items():
        rows = "".join(f"{n / 3},{site},{n // 2 % 2}\n" for n, site in enumerate(sites))
        (tmp_path / f"{name}.csv").write_text("x,site,label\n" + rows)
    settings = f"data.source=csv data.path={tmp_path} data.client=site data.normalize=false"
    result = run(settings, f"rounds=1 evaluation.by_client={by_client}")
    right = result.model(torch.arange(4.0).double()[:, None] / 3).argmax(1) == torch.arange(4) // 2
    table = result.clients()
    assert table["test_examples"].tolist() == [2, 1]
    assert table.filter(like="accuracy").iloc[:, 0].tolist() == [
        right[:2].double().mean(),
        right[2],
    ]
    assert result.history[-1]["test_accuracy"] == right.double().mean()
