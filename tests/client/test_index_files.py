"""Published partitions, exported ones, and clients' names."""

import json

import numpy as np
import pytest
from torch import nn

from auxfed import InputError, UserCodeError, resume, simulate
from auxfed.studies.partition_view import holdings, partitioned
from support import clients, experiment, run, same_bits, untimed, weights


def assigned(folder, name, content, *settings):
    """Each client's rows of six, by its name."""
    np.savez(folder / "d.npz", x=np.arange(6.0), y=np.arange(6) % 2)
    if name.endswith(".npz"):
        np.savez(folder / name, **content)
    elif name.endswith(".npy"):
        np.save(folder / name, content)
    else:
        (folder / name).write_bytes(content.encode())
    source = f"data.source=npz data.path={folder / 'd.npz'} partition.path={folder / name}"
    data, partition = partitioned(experiment(source, *settings))
    rows = data.train.inputs.flatten().long()
    return {name: rows[partition.indices(n)].tolist() for n, name in enumerate(data.names)}


LISTS, NAMED = {"0": [4, 0, 2], "1": [1, 3, 5]}, {"a": [0, 2, 4], "b": [1, 3, 5]}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.json", "[[4, 0, 2], [1, 3, 5]]", LISTS),
        ("p.json", '\ufeff{"0": [4.0, 0, 2],\r\n"1": [1, 3, 5]}', LISTS),
        ("p.json", '["a", "b", "a", "b", "a", "b"]', NAMED),
        ("p.json", "[10, 9, 10, -1, null, 9]", {"9": [1, 5], "10": [0, 2]}),
        ("p.txt", "4 0 2\r\n1 3 5\r\n\r\n", LISTS),
        ("p.csv", "4;0;2;;\n1;3;5;;\n", LISTS),
        ("p.txt", "a\nb\n" * 3, NAMED),
        ("p.csv", "Client\n" + "a\nb\n" * 3, NAMED),
        ("p.csv", ",client\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(6)), NAMED),
        ("p.csv", "index,client\n5,b\n0,a\n3,b\n", {"a": [0], "b": [5, 3]}),
        ("p.npy", [*LISTS.values()], LISTS),
        ("p.npy", [*"ababab"], NAMED),
        ("p.npz", NAMED, NAMED),
    ],
)
def test_each_form_of_file(tmp_path, name, content, expected):
    assert assigned(tmp_path, name, content, "partition.clients=7") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": [0, 1], "b": [2, 1]}', r"row 1 is listed for clients 0 \('a'\) and 1 \('b'\)"),
        ("[[0, 1, 0]]", "row 0 is listed twice for client 0"),
        ("[[1, 2], [6]]", "client 1 has row 6, .* 0 to 5.* numbered from 1"),
        ("[[-1]]", "has row -1"),
        ("[[0.5]]", "'0.5', which is no row number"),
        ("[[true]]", "'True', which is no row number"),
        ('{"a": [0], "a": [1]}', "two clients named 'a'"),
        ('{"a": {"train": [0]}}', "client 'a' must have a list"),
        ("[0, 1, 0]", "a client for 3 examples, and the data has 6"),
        ("[[]]", "no rows"),
        ("sample,client\n5,a\n4,a\n3,a\n2,b\n1,b\n0,b\n", "'sample' may number the rows"),
        ("[[0, 1]", "can't be read"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        assigned(tmp_path, "p.json", content)


def test_rows_keep_their_numbers_when_some_are_dropped(tmp_path, caplog):
    (tmp_path / "t.csv").write_text("x,label\n0,0\n?,1\n2,0\n3,1\n4,0\n")
    table = f"data.source=csv data.path={tmp_path / 't.csv'} data.args.missing=drop"
    assert assigned(tmp_path, "p.json", "[[3, 1], [4, 0]]", table) == {"0": [3], "1": [4, 0]}
    assert "1 training rows aren't in" in caplog.text


def test_test_examples_come_from_the_clients_if_the_file_lists_every_row(tmp_path):
    held = assigned(tmp_path, "p.json", "[[0], [1, 2, 3, 4, 5]]", "data.test_fraction=0.5")
    assert (held["0"], len(held["1"])) == ([0], 2)


@pytest.mark.parametrize(
    "settings",
    [
        "partition.kind=iid data.validation_fraction=0.1 target.kind=server",
        "partition.test_fraction=0.2 data.validation_fraction=0.1",
    ],
)
def test_an_exported_partition_gives_the_same_run(cli, tmp_path, settings):
    base = f"rounds=2 execution.backend=inline monitor.report=false {settings}".split()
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
    ["target.kind=server target.examples=9", "target.kind=client", "partition.kind=dirichlet"],
)
def test_so_does_one_of_data_that_has_clients(tmp_path, settings):
    rng = np.random.default_rng(0)
    arrays = {"x": rng.normal(size=(90, 2)), "y": rng.integers(2, size=90)}
    np.savez(tmp_path / "d.npz", **arrays, client=np.arange(90) % 15)
    base = f"data.source=npz data.path={tmp_path / 'd.npz'} {settings} rounds=1"
    base += " data.test_fraction=0.3 data.validation_fraction=0.2"
    holdings(experiment(base), 1, tmp_path / "p.json")
    first, again = run(base), run(base, f"partition.kind=file partition.path={tmp_path / 'p.json'}")
    assert same_bits(first.model, again.model) and untimed(first.history) == untimed(again.history)


def test_generated_data_resumes_under_another_number_of_clients(cli):
    base = "rounds=1 data.source=synthetic data.args.examples=9 partition=null partition.kind=iid"
    for rounds in (1, 2):
        words = f"{base} rounds={rounds} execution.backend=inline monitor.report=false".split()
        assert cli("run", *words, "--out", "a", "--resume")[0] == 0


BY_NAME = dict(zip(map(str, range(12)), clients([8] * 12), strict=True))


def test_a_target_is_a_number_or_a_name(tmp_path, caplog):
    def targeting(client, out=None):
        settings = experiment("target.kind=client").override({"target.client": client})
        return simulate(settings, out, train=BY_NAME, progress=False).model

    assert same_bits(targeting("10", tmp_path), targeting(2))
    assert "that is client 2 ('10'). For the one named 2" in caplog.text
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
        run(f"attack.kind=sign_flip attack.clients=[{c}]", train=train) for c in ("south", 1)
    ]
    assert same_bits(*(result.model for result in attacked))
