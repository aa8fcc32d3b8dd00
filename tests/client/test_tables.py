"""Tables as people really save them give the clean file's examples, or name what is wrong."""

import gzip
import io
import json
import statistics

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet as parquet_files
from torch import nn

from auxfed import InputError
from auxfed.studies.partition_view import partitioned
from auxfed_client.data import holdout, limits, sources
from auxfed_client.data.choices import Choices
from auxfed_common.settings.problem import DataSettings
from support import experiment, png, run

CLEAN = "width,height,site,label\n1.5,2,b,dog\n-0.25,4,a,cat\n3,5.5,b,cat\n"


def read(tmp_path, content, source="csv", **settings):
    (tmp_path / "t").write_bytes(content.encode() if isinstance(content, str) else content)
    settings = {"label": "label", "client": "site", **settings}
    return sources.read(DataSettings(source=source, path=tmp_path / "t", **settings), seed=0)


def assert_clean(data):
    assert data.train.inputs.tolist() == [[1.5, 2], [-0.25, 4], [3, 5.5]]
    assert (data.train.targets.tolist(), data.classes) == ([1, 0, 0], ["cat", "dog"])
    assert data.clients.owners().tolist() == [1, 0, 1]


def with_first_column(*cells):
    return "".join(f"{c},{line}\n" for c, line in zip(cells, CLEAN.splitlines(), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("label", "LABEL").replace("site", "Site"),
        "Pets, by site\n\n" + CLEAN,
        "Pets,,,\nExported,today,,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        with_first_column("ID", 1, 2, 3),
        with_first_column("", 0, 1, 2),
    ],
)
def test_ordinary_files_read_like_the_clean_one(tmp_path, content):
    assert_clean(read(tmp_path, content))


def test_parquet(tmp_path):
    assert_clean(read(tmp_path, pd.read_csv(io.StringIO(CLEAN)).to_parquet(), "parquet"))


def test_options_settle_what_a_file_cannot_say(tmp_path):
    assert_clean(read(tmp_path, CLEAN.encode("utf-16"), args={"encoding": "utf-16"}))
    headless = CLEAN.partition("\n")[2]
    assert_clean(read(tmp_path, headless, label=4, client=3, args={"header": False}))
    data = read(tmp_path, CLEAN, client=None, args={"categorical": ["site"], "ignore": ["width"]})
    assert data.train.inputs.tolist() == [[2, 0, 1], [4, 1, 0], [5.5, 0, 1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",4,", ",,"), "row 3, column 'height': '' is a missing value"),
        ("Title\n\n" + CLEAN.replace(",4,", ",4 cm,"), "row 5, column 'height': '4 cm' isn't a"),
        (CLEAN.replace(",4,", ',"4,000",'), "'4,000' isn't a number"),
        (CLEAN.replace("b,cat", "b,Cat"), "row 4, column 'label': 'Cat' is also written 'cat'"),
        (CLEAN.replace("a,cat", "a"), "row 3, column 'label'"),
        (CLEAN.replace("a,cat", "a,cat,9"), "line 3"),
        (CLEAN.replace("label", "lable"), "Did you mean 'lable'"),
        (CLEAN.replace("dog", "dög").encode("latin-1"), "data.args.encoding"),
        ("", "no table"),
    ],
)
def test_problems_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_labels_that_only_look_different_are_one_class_or_an_error(tmp_path):
    settings = DataSettings(source="csv", path=tmp_path / "t.csv")
    settings.path.write_text("x,label\n1,caf\u00e9\n2,cafe\u0301\n3,tea\n", encoding="utf-8")
    assert sources.read(settings, 0).classes == ["café", "tea"]
    settings.path.write_text("x,label\n1,tea\n2,tea.\n")
    with pytest.raises(InputError, match=r"row 3.*also written 'tea'"):
        sources.read(settings, 0)


def numbered(rows):
    return "width,site,town,label\n" + "".join(f"1,s{n % 9},t{n},{n % 2}\n" for n in range(rows))


def test_a_column_with_too_many_categories_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "usable_memory", lambda: 8 * 10**9)
    message = r"column 'town' .* 60,000 categories.* 28.8 GB, .* limit is 2 GB.* data.args.ignore"
    with pytest.raises(InputError, match=message):
        read(tmp_path, numbered(60_000), client=None, args={"categorical": ["site", "town"]})


def test_memory_gb_raises_the_limit_on_categories(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "usable_memory", lambda: 10**5)
    settings = {"content": numbered(100), "args": {"categorical": ["town"]}}
    with pytest.raises(InputError, match="column 'town'"):
        read(tmp_path, **settings)
    assert read(tmp_path, memory_gb=1e-3, **settings).train.inputs.shape == (100, 101)


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ([0, 10**9], "loss=torch.nn:CrossEntropyLoss", "the label 1,000,000,000 .* limit is 2 GB"),
        (range(6000), "model.args.hidden=[100000]", "model.args.hidden: .* 100,000 → 6,000"),
        (range(60_000), "model.args.hidden=[10000]", "→ 60,000.* limit is 2 GB.* data.label"),
    ],
)
def test_too_many_classes_are_refused(tmp_path, monkeypatch, labels, settings, message):
    monkeypatch.setattr(limits, "usable_memory", lambda: 8 * 10**9)
    (tmp_path / "t.csv").write_text("x,label\n" + "".join(f"1,{label}\n" for label in labels))
    with pytest.raises(InputError, match=message):
        run(f"data.source=csv data.path={tmp_path / 't.csv'} partition.clients=2", settings)


def inputs(data):
    return data.train.take(torch.arange(len(data.train)))[0].tolist()


def ids(tmp_path, *cells):
    data = read(tmp_path, "x,site,label\n" + "".join(f"1,{cell},0\n" for cell in cells))
    return data.names, data.clients.owners().tolist()


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["1.10", "1.1", "1.2"], ["1.1", "1.10", "1.2"]),
        (["01", "001", "1", "10", "2"], ["001", "01", "1", "2", "10"]),
        (["101", "104b", "102"], ["101", "102", "104b"]),
        (["10", "9", "-1"], ["-1", "9", "10"]),
        ([f"{10**20 + 1}", f"{10**20}"], [f"{10**20}", f"{10**20 + 1}"]),
        (["NA", "inf", "EU"], ["EU", "NA", "inf"]),
    ],
)
def test_distinct_ids_stay_distinct(tmp_path, cells, names):
    assert ids(tmp_path, *cells) == (names, [names.index(cell) for cell in cells])


def test_files_may_write_one_category_as_3_and_as_3_point_0(tmp_path):
    for name, cells in {"a": ("3.0", "7.0"), "b": ("7", "10")}.items():
        (tmp_path / name).write_text("kind,label\n" + "".join(f"{cell},0\n" for cell in cells))
    data = sources.read(DataSettings(source="csv", path=tmp_path, args={"categorical": "kind"}), 0)
    assert data.encoding.features == ["kind=3", "kind=7", "kind=10"]


def test_distinct_categories_stay_distinct(tmp_path, caplog):
    content = "code,label\n250.1,0\n250.10,1\nV45,0\n"
    data = read(tmp_path, content, client=None, args={"categorical": "code"})
    assert inputs(data) == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    assert data.encoding.features == ["code=250.1", "code=250.10", "code=V45"]
    ids(tmp_path, "1", "1.0")
    assert "'1' and '1.0', which are kept apart" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", " "),
        "  " + CLEAN.replace(",", "   ").replace("\n", " \r\n "),
        CLEAN.replace(",", " ").replace("dog", '"dog"'),
        "My pets and their sizes\n" + CLEAN,
    ],
)
def test_spaces_separate_only_where_nothing_else_does(tmp_path, content):
    assert_clean(read(tmp_path, content))


def test_a_name_may_come_twice_in_a_header(tmp_path):
    content = " a, b, a, label\n1,2,3,x\n4,5,6,y\n"
    assert inputs(read(tmp_path, content, client=None)) == [[1, 2, 3], [4, 5, 6]]
    assert inputs(read(tmp_path, content, client=None, args={"ignore": "a"})) == [[2], [5]]
    with pytest.raises(InputError, match=r"data.label: .* two columns named 'a'"):
        read(tmp_path, content, client=None, label="a")
    with pytest.raises(InputError, match="Has it a header"):
        read(tmp_path, "1,1,0\n2,3,0\n", client=None, label="0")


@pytest.mark.parametrize("separator", ";\t")
def test_a_point_that_may_group_thousands_needs_the_decimal_mark(tmp_path, separator):
    content = "n;label\n850;0\n1.250;1\n12.400;0\n".replace(";", separator)
    with pytest.raises(InputError, match=r"row 3, column 'n': '1.250' .* data.args.decimal"):
        read(tmp_path, content, client=None)
    for mark, values in {",": [850, 1250, 12400], ".": [850, 1.25, 12.4]}.items():
        data = read(tmp_path, content, client=None, args={"decimal": mark})
        assert inputs(data) == [[value] for value in values]
    settled = content + f"0.5{separator}1\n"
    assert inputs(read(tmp_path, settled, client=None))[1] == [1.25]


@pytest.mark.parametrize("title", ["", "Patients\n", "Patients,,,\n", "Exported,2024,,\n"])
@pytest.mark.parametrize("first", ["1,,,0", "1,,,"])
def test_a_first_row_with_gaps_is_no_title(tmp_path, title, first):
    content = f"{title}{first}\n2,3,4,1\n5,6,7,0\n"
    with pytest.raises(InputError, match=f"row {1 + bool(title)}, .* missing value"):
        read(tmp_path, content, label=4, client=None, args={"header": False})


GAPS = "age,town,site,label\n10,Rome,a,0\n?,,a,1\n30,Oslo,b,0\n"
GAPS += "Infinity,?,b,1\n-9,Rome,b,\nNA,Rome,a,1\n"


def test_missing_values_are_dropped_or_filled_and_counted(tmp_path, caplog):
    args = {"categorical": ["town"], "missing_values": [-9]}
    with pytest.raises(InputError, match=r"row 3, .* data.args.missing"):
        read(tmp_path, GAPS, args=args)
    data = read(tmp_path, GAPS, args=args | {"missing": "drop"})
    assert (inputs(data), data.rows.tolist()) == ([[10, 0, 1], [30, 1, 0]], [0, 2])
    assert "Dropped 4 of 6 rows, for missing values: 4 in 'age', 2 in 'town', 1 in" in caplog.text
    data = holdout.filled(read(tmp_path, GAPS, args=args | {"missing": "fill"}), Choices())
    rome, oslo, gap = [0, 1, 0], [1, 0, 0], [0, 0, 1]
    assert inputs(data) == [[10, *rome], [20, *gap], [30, *oslo], [20, *gap], [20, *rome]]
    assert (data.encoding.filled_cells, data.encoding.dropped_rows) == (5, 1)
    assert "Filled 5 missing values: 3 in 'age', 2 in 'town'" in caplog.text


def test_the_mean_that_fills_is_of_the_training_rows_alone(tmp_path):
    cells = [f"{n},{'?' if n % 3 else n * n},{n % 2}\n" for n in range(60)]
    (tmp_path / "t.csv").write_text("n,x,label\n" + "".join(cells))
    settings = f"data.source=csv data.path={tmp_path / 't.csv'} data.args.missing=fill"
    held = "data.test_fraction=0.3 data.validation_fraction=0.2 partition.clients=2"
    data, _ = partitioned(experiment(settings, held))
    mean = statistics.fmean(x for n, x in inputs(data) if n % 3 == 0)
    assert mean != statistics.fmean(n * n for n in range(0, 60, 3))
    for split in data.splits().values():
        assert all(x == pytest.approx(mean if n % 3 else n * n) for n, x in split.inputs.tolist())
    run(settings, held, out=tmp_path / "run")
    assert json.loads((tmp_path / "run/inputs.json").read_text())["filled_cells"] == 40


def test_a_column_without_any_training_value_is_named(tmp_path):
    with pytest.raises(InputError, match="column 'b' has no value"):
        holdout.filled(
            read(tmp_path, "a,b,site,label\n1,?,s,0\n", args={"missing": "fill"}), Choices()
        )


def test_a_folder_has_a_client_in_each_file(tmp_path):
    files = {
        "north.data": "id,a,b,label\n1,1.5,2,Yes\n2,3,4,No\n",
        "south.CSV": "\ufeffLabel;B;A;ID\r\nyes.;6,5;5;1\r\n",
        "west": "id a b label\n1 7 8 No\n",
    }
    for name, content in (
        files | dict.fromkeys([".DS_Store", "~$a.csv", "Thumbs.db"], "x")
    ).items():
        (tmp_path / name).write_bytes(content.encode())
    data = sources.read(DataSettings(source="csv", path=tmp_path), seed=0)
    assert inputs(data) == [[1.5, 2], [3, 4], [5, 6.5], [7, 8]]
    assert (data.names, data.clients.sizes.tolist()) == (["north", "south", "west"], [2, 1, 1])
    assert (data.classes, data.train.targets.tolist()) == (["No", "Yes"], [1, 0, 1, 0])


def test_a_column_that_one_client_left_empty_keeps_its_place(tmp_path):
    for split, files in {
        "train": {"a": "1,2,0\n", "b": "3,,1\n"},
        "test": {"b": "5,6,0\n"},
    }.items():
        (tmp_path / split).mkdir()
        for name, content in files.items():
            (tmp_path / split / f"{name}.gz").write_bytes(gzip.compress(content.encode()))
    args = {"header": False, "missing": "fill"}
    data = sources.read(DataSettings(source="csv", path=tmp_path, label="3", args=args), seed=0)
    assert (inputs(holdout.filled(data, Choices())), data.test_owners.tolist()) == (
        [[1, 2], [3, 2]],
        [1],
    )


class Ratings(nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.users, self.seen = nn.Embedding(50, 2), seen

    def forward(self, x):
        self.seen(x)
        return self.users(x[:, 0].long()) + self.users(x[:, 1].long())


@pytest.mark.parametrize("features", ["[user_id,item]", "[user_id,item,price]"])
def test_codes_reach_an_embedding_as_they_are(tmp_path, features):
    rows = [f"{40 + n % 3},{'ab'[n % 2]},{100 + n},{n % 2}\n" for n in range(12)]
    (tmp_path / "t.csv").write_text("user_id,item,price,label\n" + "".join(rows))
    seen = []
    settings = f"data.source=csv data.path={tmp_path / 't.csv'} data.args.features={features}"
    settings += " data.args.codes=[user_id,item] partition.clients=2 execution.engine=loop"
    run(settings, model=lambda: Ratings(lambda x: seen.append(x)))
    x = torch.cat(seen[-6:])
    assert (set(x[:, 0].tolist()), set(x[:, 1].tolist())) == ({40, 41, 42}, {0, 1})
    assert x.dtype == torch.int64 if x.shape[1] == 2 else x[:, 2].abs().max() < 2


def parquet(tmp_path, frame, **settings):
    return read(tmp_path, frame.to_parquet(), "parquet", **{"client": None, **settings})


def test_parquet_with_its_label_as_the_index(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN)).assign(day=[7, 7, 8])
    assert_clean(parquet(tmp_path, frame.set_index(["label", "day"]), client="site"))


def test_parquet_with_lists(tmp_path):
    grids = np.arange(12).reshape(2, 2, 3).tolist()
    data = parquet(tmp_path, pd.DataFrame({"x": grids, "label": [[0, 1], [1, 0]]}))
    assert (inputs(data), data.train.targets.tolist()) == (grids, [[0, 1], [1, 0]])
    data = parquet(tmp_path, pd.DataFrame({"x": grids, "z": [0.5, 1], "label": [0, 1]}))
    assert inputs(data)[1] == [6, 7, 8, 9, 10, 11, 1]
    data = parquet(tmp_path, pd.DataFrame({"ids": [[4, 5, 6], [7]], "label": ["b", "a"]}))
    assert (inputs(data), data.classes) == ([[4, 5, 6], [7, 0, 0]], ["a", "b"])


@pytest.mark.parametrize("cell", [bytes, lambda png: {"bytes": png, "path": None}])
def test_parquet_with_images(tmp_path, cell):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    frame = pd.DataFrame(
        {"image": [cell(png(p)) for p in pixels], "label": [1, 0], "site": [*"ba"]}
    )
    data = parquet(tmp_path, frame.assign(camera=[3, 4]), client="site")
    assert (inputs(data), data.clients.owners().tolist()) == (pixels[:, None].tolist(), [1, 0])


def test_a_long_cell_is_cut_short_in_its_error(tmp_path):
    with pytest.raises(InputError, match=r"x…' isn't a number.{,200}$"):
        parquet(tmp_path, pd.DataFrame({"note": ["x" * 5000], "label": [0]}))


def test_a_parquet_table_in_pieces_is_still_one_table(tmp_path):
    frame = pd.DataFrame({"x": range(8), "year": [1, 2] * 4, "label": [0, 0, 1, 1] * 2})
    frame.to_parquet(tmp_path / "by", partition_cols=["year"])
    assert sources.read(DataSettings(source="parquet", path=tmp_path / "by"), 0).clients is None
    assert (
        sources.read(DataSettings(source="parquet", path=tmp_path / "by/year=1"), 0).clients is None
    )
    (tmp_path / "two").mkdir()
    for number in (0, 1):
        frame.to_parquet(tmp_path / f"two/site{number}.parquet")
    settings = f"data.source=parquet data.path={tmp_path / 'two'}"
    assert len(partitioned(experiment(settings))[1]) == 2
    assert len(partitioned(experiment(settings, "partition.clients=4"))[1]) == 4


@pytest.mark.parametrize(
    ("args", "message"),
    [({"mising": "fill"}, "Did you mean 'missing'"), ({"missing": "mean"}, "'drop' or 'fill'")],
)
def test_wrong_options_are_named(tmp_path, args, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, CLEAN, args=args)


def test_among_numbers_na_is_missing_in_ids_and_labels_too(tmp_path):
    content = "code,site,label\n10,1,0\n2,2,1\nNA,10,0\n0,NA,0\n1,1,NA\n1,1,NA\n11,10,NA\n2,10,1\n"
    data = read(tmp_path, content, args={"codes": "code", "missing": "drop"})
    assert (inputs(data), data.names, data.classes) == ([[10], [2], [2]], ["1", "2", "10"], None)


def test_marks_for_one_column_leave_the_others_alone(tmp_path):
    args = {"missing": "drop", "missing_values": {"Glucose": 0}}
    data = read(tmp_path, "glucose,births,site,label\n0,1,0,1\n90,0,0,0\n", args=args)
    assert inputs(data) == [[90, 0]]


def test_another_file_or_column_doesnt_settle_a_point(tmp_path):
    doubtful = "n;day;label\n850;3.10;0\n1.250;4.10;1\n"
    for name, content in {"a": doubtful, "b": "n;day;label\n0.5;3.10;0\n"}.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=r"a: row 3, column 'n'"):
        sources.read(DataSettings(source="csv", path=tmp_path), seed=0)


def test_a_gap_between_spaces_is_refused(tmp_path):
    with pytest.raises(InputError, match="row 3 is short"):
        read(tmp_path, "label a b\n0 1 2\n1   4\n0 5 6\n", client=None, args={"missing": "fill"})


def test_long_ids_beside_a_null_stay_distinct(tmp_path):
    sites = [10**18 + 1, None, 10**18]
    parquet_files.write_table(
        pa.table({"x": [1, 2, 3], "site": sites, "label": [0, 0, 1]}), tmp_path / "p"
    )
    data = read(tmp_path, (tmp_path / "p").read_bytes(), "parquet", args={"missing": "drop"})
    assert data.names == [str(10**18), str(10**18 + 1)]


@pytest.mark.slow
def test_a_very_wide_table(tmp_path):
    content = ",".join(f"gene_{n:050}" for n in range(2500)) + ",label\n" + "1," * 2500 + "0\n"
    args = {"features": f"gene_{0:050}"}
    assert inputs(read(tmp_path, content + "1," * 2500 + "1\n", client=None, args=args)) == [
        [1],
        [1],
    ]


@pytest.mark.parametrize("separator", [" ", "\t", ";"])
@pytest.mark.parametrize("names", ["123", ["Mazda", "Fiat", "Ford"]])
def test_rs_row_names_have_no_header(tmp_path, separator, names):
    header, *rows = CLEAN.splitlines()
    lines = [header, *(f'"{name}",{row}' for name, row in zip(names, rows, strict=True))]
    assert_clean(read(tmp_path, "\n".join(lines).replace(",", separator)))


SHUFFLED = np.random.default_rng(0).permutation(40)


def features_beside(tmp_path, name, values, labels=None, **args):
    """The features of a file that is sorted by its label, unless others are given."""
    labels = np.arange(40) // 20 if labels is None else labels
    frame = pd.DataFrame({name: values, "noise": SHUFFLED / 7, "label": labels})
    return read(tmp_path, frame.to_csv(index=False), client=None, args=args).encoding.features


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, range(40)) for name in ("PatientID", "patientid", "patient_id", "Nr", "Sample")),
        ("RecordId", SHUFFLED * 977 % 1009),
        ("uuid", [f"p{n}" for n in SHUFFLED]),
        ("Unnamed: 0", np.arange(40) % 25),
    ],
)
def test_an_id_is_left_out_however_it_is_spelt(tmp_path, name, values):
    assert features_beside(tmp_path, name, values) == ["noise"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("index", 20 + SHUFFLED / 7),
        ("id", SHUFFLED / 7),
        ("NO", SHUFFLED**2),
        ("lipid", SHUFFLED**2),
        ("ward_id", SHUFFLED % 3),
        ("age", SHUFFLED),
        ("ward_id", np.arange(40) % 10),
    ],
)
def test_a_measurement_stays_whatever_its_name(tmp_path, name, values):
    assert features_beside(tmp_path, name, values) == [name.lower(), "noise"]


@pytest.mark.parametrize(
    ("name", "values", "labels"),
    [
        ("zeile", range(40), None),
        ("zeile", range(40), np.arange(40) / 3),
        ("patient_id", np.arange(40) // 2, None),
        ("subject_id", np.arange(40) // 4, None),
        ("accession", np.cumsum(SHUFFLED % 8 + 1), None),
        ("visitor", np.arange(40) // 3, None),
        ("no", [0, *range(39)], None),
        ("code", SHUFFLED + 1000 * (SHUFFLED // 20), SHUFFLED // 20),
    ],
)
def test_a_column_that_may_be_an_id_needs_the_user_to_say(tmp_path, name, values, labels):
    with pytest.raises(InputError, match=f"column '{name}' .* may be an id.*data.args.ignore"):
        features_beside(tmp_path, name, values, labels)
    assert features_beside(tmp_path, name, values, labels, ignore=name) == ["noise"]
    assert features_beside(tmp_path, name, values, labels, features=name) == [name]


def test_a_year_stays_beside_labels_that_only_change_slowly(tmp_path):
    years, labels = 2000 + np.arange(40) // 3, np.arange(40) // 8 % 2
    assert features_beside(tmp_path, "year", years, labels) == ["year", "noise"]
    trend = np.arange(40) + SHUFFLED / 7
    assert features_beside(tmp_path, "year", range(1980, 2020), trend) == ["year", "noise"]


@pytest.mark.parametrize(
    ("name", "marks"),
    [("is_test", [0, 1]), ("Is Train", [True, False]), ("set", ["train", "test"])],
)
def test_a_column_that_marks_held_out_rows_is_no_feature(tmp_path, name, marks):
    with pytest.raises(InputError, match=f"'{name}' seems to say which rows are held out"):
        features_beside(tmp_path, name, marks * 20)
    assert features_beside(tmp_path, name, marks * 20, ignore=name) == ["noise"]


def test_sites_may_be_numbers_and_words(tmp_path):
    assert ids(tmp_path, "1", "2", "north", "2") == (["1", "2", "north"], [0, 1, 2, 1])


def test_the_clients_column_is_a_feature_too_where_it_is_listed(tmp_path):
    one_hot, coded = (read(tmp_path, CLEAN, args={key: "site"}) for key in ("categorical", "codes"))
    assert inputs(one_hot) == [[1.5, 2, 0, 1], [-0.25, 4, 1, 0], [3, 5.5, 0, 1]]
    assert inputs(coded) == [[1.5, 2, 1], [-0.25, 4, 0], [3, 5.5, 1]]
    assert one_hot.names == coded.names == ["a", "b"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"features": ["width", "label"]}, "'label' is the label"),
        ({"categorical": "width", "ignore": "width"}, "'width' is in data.args.ignore"),
        ({"codes": "height", "features": "width"}, "'height' isn't in data.args.features"),
        ({"categories": {"site": ["a", "c"]}}, "row 2, column 'site': 'b' isn't one of"),
    ],
)
def test_a_named_column_that_cant_take_effect_is_refused(tmp_path, args, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, CLEAN, args=args)


def test_listed_categories_keep_their_order(tmp_path):
    data = read(tmp_path, CLEAN, args={"categories": {"Site": ["c", "b", "a"]}})
    assert [row[2:] for row in inputs(data)] == [[0, 1, 0], [0, 0, 1], [0, 1, 0]]


def test_two_label_columns_are_one_target(tmp_path):
    (tmp_path / "t.csv").write_text("Time,x,event\n30,0.5,1\n7,1.5,0\n12,2.5,1\n")
    settings = f"data.source=csv data.path={tmp_path / 't.csv'} data.label=[event,time]"
    data, _ = partitioned(experiment(settings, "partition.clients=1 loss=mse"))
    assert inputs(data) == [[0.5], [1.5], [2.5]]
    assert data.train.targets.tolist() == [[1, 30], [0, 7], [1, 12]]
    with pytest.raises(InputError, match=r"cross_entropy needs the columns of data.label to add"):
        run(settings, "partition.clients=1")
