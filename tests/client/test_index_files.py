"""Published partitions, exported ones, and clients' names."""

import json
import os
import pickle
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from auxfed import InputError, UserCodeError, resume, simulate
from auxfed.studies.partition_view import holdings, partitioned
from support import clients, experiment, run, same_bits, untimed, weights


def save(path, content):
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif path.suffix == ".npz":
        np.savez(path, **content)
    elif path.suffix == ".npy":
        np.save(path, content)
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(content))
    elif path.suffix == ".pt":
        torch.save(content, path)
    elif path.suffix == ".parquet":
        pd.DataFrame(content).to_parquet(path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(content))
    else:
        path.mkdir()
        for name, each in content.items():
            save(path / name, each)


def source(folder, name, content, rows=6, tests=0):
    """Settings for data in which each example's input is its row. Test rows count from 100."""
    arrays = {"x": np.arange(rows) * 1.0, "y": np.arange(rows) % 2}
    if tests:
        arrays |= {"x_test": 100.0 + np.arange(tests), "y_test": np.arange(tests) % 2}
    np.savez(folder / "d.npz", **arrays)
    save(folder / name, content)
    return f"data.source=npz data.path={folder / 'd.npz'} partition.path={folder / name}"


def splits(*settings):
    """Each split's rows, by their client's name. Under None are all of a held-out split's."""
    data, partition = partitioned(experiment(*settings))
    rows = {name: split.inputs.flatten().long() for name, split in data.splits().items()}
    names = [*enumerate(data.names)]
    found = {"train": {name: rows["train"][partition.indices(n)].tolist() for n, name in names}}
    found |= {kind: {None: rows[kind].tolist()} for kind in data.held_out()}
    for kind, (split, owners) in data.own_held_out().items():
        found[kind] |= {name: rows[split][owners == n].tolist() for n, name in names}
    return found


def assigned(folder, name, content, *settings):
    return splits(source(folder, name, content), *settings)["train"]


def table(header, *columns):
    return "\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))])


LISTS, NAMED = {"0": [4, 0, 2], "1": [1, 3, 5]}, {"a": [0, 2, 4], "b": [1, 3, 5]}
ARRAYS = {0: np.array([4, 0, 2]), 1: [np.int64(1), np.int32(3), 5]}
OWNERS, ROWS, IDS = "ababab", range(6), [f"FeTS2022_0{n}" for n in (7, 3, 9, 1, 2, 8)]
FEDSCALE = "client_id,sample_path,label_name,label_id"

FORMS = {
    "lists": ("p.json", "[[4, 0, 2], [1, 3, 5]]", LISTS),
    "from Windows": ("p.json", '\ufeff{"0": [4.0, 0, 2],\r\n"1": [1, 3, 5]}', LISTS),
    "owners": ("p.json", [*OWNERS], NAMED),
    "unowned rows": ("p.json", "[10, 9, 10, -1, null, 9]", {"9": [1, 5], "10": [0, 2]}),
    "beside its seed": ("p.json", {"seed": 1, "clients": NAMED}, NAMED),
    "records": ("p.json", [{"client": c, "index": n} for n, c in enumerate(OWNERS)], NAMED),
    "columns": ("p.json", {"index": [*ROWS], "client": [*OWNERS]}, NAMED),
    "literal names": ("p.json", [{"client": "test", "rows": [1, 0]}], {"test": [1, 0]}),
    "lines": ("p.txt", "4 0 2\r\n1 3 5\r\n\r\n", LISTS),
    "padded lines": ("p.csv", "4;0;2;;\n1;3;5;;\n", LISTS),
    "savetxt": ("p.txt", "4.000e+00 0.000e+00 2.000e+00\n1 3 5", LISTS),
    "a column": ("p.txt", "a\ncenter\n" * 3, {"a": [0, 2, 4], "center": [1, 3, 5]}),
    "a header": ("p.csv", "Client\n" + "a\nSt b\n" * 3, {"St b": [1, 3, 5], "a": [0, 2, 4]}),
    "from pandas": ("p.csv", table(",client", ROWS, OWNERS), NAMED),
    "wide digits": ("p.csv", "index,client\n1,0\n2,\uff10", {"0": [1, 2]}),
    "titled": ("p.csv", "Sites,2024\n\nrow,site\n1,Val d'Oise", {"Val d'Oise": [1]}),
    "indexed": ("p.csv", "index,client\n5,b\n0,a\n3,b\n", {"a": [0], "b": [5, 3]}),
    "ids beside rows": ("p.csv", table("Partition_ID,Subject_ID,index", OWNERS, IDS, ROWS), NAMED),
    "ids that count": ("p.csv", table("Partition_ID,Subject_ID", OWNERS, ROWS), NAMED),
    "Parquet": ("p.parquet", {"client": [*OWNERS], "row": ROWS}, NAMED),
    "matrix": ("p.npy", [*LISTS.values()], LISTS),
    "vector": ("p.npy", [*OWNERS], NAMED),
    "arrays": ("p.npz", NAMED, NAMED),
    "a saved dictionary": ("p.npy", ARRAYS, LISTS),
    "ragged": ("p.npy", np.array([np.array([4, 0]), [1]], object), {"0": [4, 0], "1": [1]}),
    "tensors": ("p.pt", [torch.tensor(rows) for rows in LISTS.values()], LISTS),
    "FedLab": ("p.pkl", ARRAYS, LISTS),
    "an old pickle": ("p.pkl", pickle.dumps(defaultdict(list, ARRAYS), 2), LISTS),
    "sets": ("p.pkl", {name: set(rows) for name, rows in NAMED.items()}, NAMED),
    "FedML": ("net_dataidx_map.txt", "{\n0: [\n4, 0, 2\n]\n1: [\n1, 3, 5\n]\n}\n", LISTS),
    "FedScale": ("train.csv", table(FEDSCALE, OWNERS, IDS, "xyxyxy", "010101"), NAMED),
    "FLARE": (
        "split",
        {"site-10.npy": [1, 3], "site-2.npy": [4], "summary.txt": "Number of clients: 2"},
        {"site-2": [4], "site-10": [1, 3]},
    ),
    "shared rows": ("p.txt", "0 1 2 3\n2 3 4 5", {"0": [0, 1, 2, 3], "1": [2, 3, 4, 5]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_file(tmp_path, form):
    name, content, expected = FORMS[form]
    found = assigned(tmp_path, name, content, "partition.clients=7")
    assert [*found.items()] == [*expected.items()]


WORDS = ["train", "train", "Train", "val", "TEST", "test"]
OWN = {
    "a": {"train": [0, 2], "val": [], "test": [4]},
    "b": {"train": [1], "val": [3], "test": [5]},
}
HELD_OUT = {
    "a column": ("p.csv", table("client,split", OWNERS, WORDS)),
    "any header": ("p.csv", table("partition,index,site", WORDS, ROWS, OWNERS)),
    "flags": ("p.csv", table("client,is_test,val", OWNERS, "000011", [*"000", True, *"00"])),
    "FLamby": ("p.csv", table("fold,fold2", WORDS, map("{}_{}".format, WORDS, OWNERS))),
    "by client": ("p.json", OWN),
    "by split": ("p.json", {f"{s}_idx": {c: OWN[c][s] for c in OWN} for s in OWN["a"]}),
    "by name": ("p.npz", {"a": [0, 2], "b": [1], "b_val": [3], "a_test": [4], "test_b": [5]}),
    "FL-bench": ("p.pkl", {"separation": {"train": ["a", "b"]}, "data_indices": OWN}),
}


@pytest.mark.parametrize("form", HELD_OUT)
def test_the_rows_that_a_file_holds_out_are_their_clients_own(tmp_path, form):
    assert splits(source(tmp_path, *HELD_OUT[form]), "data.test_fraction=0.2") == {
        "train": {"a": [0, 2], "b": [1]},
        "validation": {None: [3], "a": [], "b": [3]},
        "test": {None: [4, 5], "a": [4], "b": [5]},
    }


def test_held_out_rows_may_be_no_clients(tmp_path):
    ranges = {"valid": (0, 2), "site-1": (2, 3), "site-2": (3, 6)}
    index = {name: {"start": start, "end": end} for name, (start, end) in ranges.items()}
    assert splits(source(tmp_path, "p.json", {"data_path": "d.csv", "data_index": index})) == {
        "train": {"site-1": [2], "site-2": [3, 4, 5]},
        "validation": {None: [0, 1]},
    }
    found = splits(source(tmp_path, "p.csv", table("client", ["a"] * 4 + ["test"] * 2)))
    assert found == {"train": {"a": [0, 1, 2, 3]}, "test": {None: [4, 5]}}


@pytest.mark.parametrize(
    ("tests", "expected"),
    [([[4], [5]], {"0": [4], "1": [5]}), ([[2], [0, 1]], {"0": [102], "1": [100, 101]})],
    ids=["of the training rows", "of the test set"],
)
def test_a_source_keeps_its_test_set_beside_the_clients_own(tmp_path, tests, expected):
    settings = source(tmp_path, "p.json", {"train": [[0, 1], [2, 3]], "test": tests}, tests=3)
    assert splits(settings)["test"] == {None: [100, 101, 102], **expected}


def test_a_file_may_divide_the_training_and_test_examples_anew(tmp_path):
    content = {"data_indices": [{"train": [0, 7], "test": [1]}, {"train": [6, 2], "test": [8]}]}
    assert splits(source(tmp_path, "p.pkl", content, tests=3)) == {
        "train": {"0": [0, 101], "1": [100, 2]},
        "test": {None: [1, 102], "0": [1], "1": [102]},
    }
    with pytest.raises(InputError, match="If they run on through the test examples"):
        splits(source(tmp_path, "p.json", [[0, 7], [6, 2]], tests=3))


def test_a_run_trains_as_if_the_held_out_rows_werent_there(tmp_path):
    base = "rounds=1 model.name=linear"
    held = run(base, source(tmp_path, "p.json", OWN))
    alone = run(base, source(tmp_path, "p.json", {"a": [0, 2], "b": [1]}, rows=3))
    assert same_bits(held.model, alone.model)
    assert {"test_loss", "validation_loss", "personal_loss"} <= held.history[-1].keys()


@pytest.mark.parametrize("key", ["data.validation_fraction", "partition.test_fraction"])
def test_a_fraction_cant_replace_the_files_held_out_rows(tmp_path, key):
    with pytest.raises(InputError, match=key):
        splits(source(tmp_path, "p.json", OWN), f"{key}=0.5")


SHARED = [[*range(30)], [*range(10, 40)], [*range(0, 36, 2)]]


@pytest.mark.parametrize("key", ["data.test_fraction", "partition.test_fraction"])
def test_a_shared_row_that_is_held_out_leaves_every_client(tmp_path, key):
    settings = source(tmp_path, "p.json", SHARED, rows=42)
    found = splits(settings, f"{key}=0.3 data.validation_fraction=0.2")
    tests, validation = set(found["test"][None]), set(found["validation"][None])
    assert not tests & validation and tests & set(range(10, 30))
    assert [*found["train"].values()] == [sorted(set(own) - tests - validation) for own in SHARED]


@pytest.mark.parametrize(
    "settings",
    ["privacy.clip=1 privacy.noise_multiplier=1", "helper.kind=coreset helper.method=kmeans"],
)
def test_what_needs_one_client_for_each_example_refuses_shared_rows(tmp_path, settings):
    with pytest.raises(InputError, match=r"share (training )?examples"):
        run(source(tmp_path, "p.json", SHARED, rows=40), "model.name=linear", settings)


def test_a_run_with_shared_and_held_out_rows_resumes(tmp_path):
    content = {"train": [[0, 1, 7], [1, 2, 6]], "val": [[3], [4]], "test": [[5], [8]]}
    settings = source(tmp_path, "p.json", content, tests=3), "model.name=linear", QUIET
    run(*settings, "rounds=1", out=tmp_path / "run")
    resumed = resume(tmp_path / "run", ["rounds=2"], progress=False)
    assert same_bits(resumed.model, run(*settings, "rounds=2").model)


def test_an_exported_partition_keeps_its_files_held_out_rows(tmp_path):
    settings = source(tmp_path, "p.json", OWN | {"test": [6]}, rows=7)
    holdings(experiment(settings), 1, tmp_path / "again.json")
    assert splits(settings, f"partition.path={tmp_path / 'again.json'}") == splits(settings)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("name", ["p.pkl", "p.npy", "p.pt"])
def test_a_pickle_of_other_objects_is_refused_unrun(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"could run code.*json\.dump"):
        assigned(tmp_path, name, {0: RunsCode()})
    assert not (tmp_path / "ran").exists()


REFUSALS = [
    ("[[0, 1, 0]]", "row 0 is listed twice for client 0"),
    ("[[1, 2], [6]]", "client 1 has row 6, .* 0 to 5.* numbered from 1"),
    ("[[-1]]", "has row -1"),
    ("[[0.5]]", "'0.5', which is no row number"),
    ("[[true]]", "'True', which is no row number"),
    ('{"a": ["case_1"]}', "'case_1', which is no row number.*not as an id"),
    ('{"a": [0], "a": [1]}', "two clients named 'a'"),
    ('{"a": {"rows": [0], "weight": 2}}', "client 'a' has the key 'weight'"),
    ('{"a": [1], "first_row": 1}', "'first_row' must have a list"),
    ('{"a": {"start": 0, "end": 1000000000000}}', "up to 1,000,000,000,000"),
    ('{"train": [0, 1], "test": [2]}', "no client for them"),
    ('{"a": {"train": [0, 1]}, "b": {"test": [1]}}', "row 1 is listed under both train and test"),
    ('{"a": [0], "b_test": [1]}', "may be a client, or the test rows of 'b'"),
    ('{"separation": {"train": [0]}, "data_indices": [[0], [1]]}', "holds client 1 out"),
    ('{"Size of samples for labels in clients": [[[0, 3]]]}', "PFLlib.*lists no rows"),
    ("[[0, 1, 2, 3], [0, 1]]", "places among its own examples"),
    ("[0, 1, 0]", "a client for 3 examples, and the data has 6"),
    ("[[]]", "no rows"),
    ("[[0, 1]", "can't be read"),
    ("2,0\n3,0\n4,1\n5,1", "or a row and its client"),
    ("0 1 4 5\n1 0 2 3", "may begin with its client's number"),
    ("0,a\n1,b", "'a' is no row number, and no header"),
    (table("owner,sample", OWNERS, ROWS), "'owner', 'sample', is named client"),
    (table("sample,client", ROWS[::-1], OWNERS), "'sample' may number the rows"),
    (table("Partition_ID,Subject_ID", "112233", IDS), "'subject_id' names the examples by ids"),
    (table("client,index,file", OWNERS, "001122", IDS), "same row number differ in column 'file'"),
    (table("client,fold", OWNERS, "001122"), "'fold' is unknown"),
    (table("client,site", OWNERS, "001122"), "may each give the clients"),
    (table("client,split", OWNERS, [*WORDS[:5], ""]), "row 7.*isn't train, validation or test"),
    (table("client,split,is_test", OWNERS, WORDS, "100011"), "row 2.*contradicts"),
    ("client,index,path\na,0,train/1.png\na,1,test/1.png", "row 3.*may mark an example"),
    (table(FEDSCALE, OWNERS, IDS, "xxxyyy", "000111"), "in another order"),
]


@pytest.mark.parametrize(("content", "message"), REFUSALS, ids=[said for _, said in REFUSALS])
def test_what_is_wrong_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        assigned(tmp_path, "p.txt", content)


def test_rows_keep_their_numbers_when_some_are_dropped(tmp_path, caplog):
    (tmp_path / "t.csv").write_text("x,label\n0,0\n?,1\n2,0\n3,1\n4,0\n")
    table = f"data.source=csv data.path={tmp_path / 't.csv'} data.args.missing=drop"
    assert assigned(tmp_path, "p.json", "[[3, 1], [4, 0]]", table) == {"0": [3], "1": [4, 0]}
    assert "1 training rows aren't in" in caplog.text


def test_test_examples_come_from_the_clients_if_the_file_lists_every_row(tmp_path):
    held = assigned(tmp_path, "p.json", "[[0], [1, 2, 3, 4, 5]]", "data.test_fraction=0.5")
    assert (held["0"], len(held["1"])) == ([0], 2)


QUIET = "execution.backend=inline execution.engine=loop monitor.report=false"


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            "partition.kind=iid data.validation_fraction=0.1 target.kind=server",
            marks=pytest.mark.slow,
        ),
        "partition.test_fraction=0.2 data.validation_fraction=0.1",
    ],
)
def test_an_exported_partition_gives_the_same_run(cli, tmp_path, settings):
    base = f"rounds=1 local.steps=1 {QUIET} {settings}".split()
    assert cli("run", *base, "--out", "first")[0] == 0
    assert cli("partition", "first", "--out", "p.json")[0] == 0
    assert cli("partition", "first", "--out", "p.json")[0] == 2
    assert (
        cli("run", *base, "partition.kind=file", "partition.path=p.json", "--out", "again")[0] == 0
    )
    assert same_bits(weights(tmp_path / "first"), weights(tmp_path / "again"))
    (tmp_path / "p.json").write_text(
        json.dumps(json.loads((tmp_path / "p.json").read_text())[::-1])
    )
    status, output = cli("resume", "again", "rounds=3")
    assert status == 2 and "data has changed" in output


@pytest.mark.parametrize(
    "settings",
    [
        "target.kind=server target.examples=9",
        pytest.param("target.kind=client", marks=pytest.mark.slow),
        "partition.kind=dirichlet",
    ],
)
def test_so_does_one_of_data_that_has_clients(tmp_path, settings):
    rng = np.random.default_rng(0)
    arrays = {"x": rng.normal(size=(90, 2)), "y": rng.integers(2, size=90)}
    np.savez(tmp_path / "d.npz", **arrays, client=np.arange(90) % 15)
    base = f"data.source=npz data.path={tmp_path / 'd.npz'} {settings} rounds=1"
    base += " local.steps=1 model.name=linear execution.engine=loop"
    base += " data.test_fraction=0.3 data.validation_fraction=0.2"
    holdings(experiment(base), 1, tmp_path / "p.json")
    first, again = run(base), run(base, f"partition.kind=file partition.path={tmp_path / 'p.json'}")
    assert same_bits(first.model, again.model) and untimed(first.history) == untimed(again.history)


def test_generated_data_resumes_under_another_number_of_clients(cli):
    base = "rounds=1 data.source=synthetic data.args.examples=9 partition=null partition.kind=iid"
    for rounds in (1, 2):
        words = f"{base} rounds={rounds} local.steps=1 {QUIET}".split()
        assert cli("run", *words, "--out", "a", "--resume")[0] == 0


BY_NAME = dict(zip(map(str, range(12)), clients([8] * 12), strict=True))


def test_a_target_is_a_number_or_a_name(tmp_path):
    def targeting(client, out=None):
        settings = experiment("target.kind=client model.name=linear local.steps=1", QUIET).override(
            {"target.client": client}
        )
        return simulate(settings, out, train=BY_NAME, progress=False).model

    targeting("10", tmp_path)
    with pytest.raises(InputError, match="2 is the number of the client named '10'"):
        targeting(2)
    assert json.loads((tmp_path / "clients.json").read_text())["names"][:3] == ["0", "1", "10"]
    assert (
        resume(tmp_path, ["rounds=4"], train=BY_NAME, progress=False).experiment.target.client
        == "10"
    )
    with pytest.raises(InputError, match=r"target\.client: no client is named 'x10'.*'10'"):
        targeting("x10")
    with pytest.raises(InputError, match="name in quotes"):
        targeting(1.10)


def test_names_are_shown_as_text(cli, tmp_path):
    (tmp_path / "t.csv").write_text("x,site,label\n1,[red]St Mary,0\n2,\x1b[2Jb,1\n")
    table = "data.source=csv data.path=t.csv data.client=site data.test_fraction=0"
    status, output = cli("partition", *table.split(), "partition=null", "--out", "p.json")
    assert status == 0 and "[red]St Mary" in output and "\x1b" not in output
    assert json.loads((tmp_path / "p.json").read_text()) == {"\x1b[2Jb": [1], "[red]St Mary": [0]}


class Fussy(nn.Linear):
    def forward(self, x):
        assert not (self.training and len(x) == 7)
        return super().forward(x)


def test_an_error_names_the_client():
    train = dict(zip(["north", "south"], clients([9, 7]), strict=True))
    with pytest.raises(UserCodeError, match=r"on client 1 \('south'\)"):
        run("execution.engine=loop execution.chunk_size=1", train=train, model=lambda: Fussy(5, 3))
    attacked = [
        run(f"attack.kind=sign_flip attack.clients=[{c}] rounds=1 model.name=linear", train=train)
        for c in ("south", 1)
    ]
    assert same_bits(*(result.model for result in attacked))


@pytest.mark.parametrize("index", [False, True])
def test_the_column_numbers_that_pandas_writes_are_no_client(tmp_path, index):
    text = pd.DataFrame(np.arange(6)[::-1].reshape(2, 3)).to_csv(index=index)
    with pytest.raises(InputError, match="may number the columns as pandas does"):
        assigned(tmp_path, "p.csv", text)
