"""Tables as people really save them give the clean file's examples, or name what is wrong."""

import io

import pandas as pd
import pytest

from auxfed import InputError
from auxfed_client.data import limits, sources
from auxfed_common.settings.problem import DataSettings
from support import run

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
        (range(60_000), "model.args.hidden=[10000]", "→ 60,000 .* limit is 2 GB.* data.label"),
    ],
)
def test_too_many_classes_are_refused(tmp_path, monkeypatch, labels, settings, message):
    monkeypatch.setattr(limits, "usable_memory", lambda: 8 * 10**9)
    (tmp_path / "t.csv").write_text("x,label\n" + "".join(f"1,{label}\n" for label in labels))
    with pytest.raises(InputError, match=message):
        run(f"data.source=csv data.path={tmp_path / 't.csv'} partition.clients=2", settings)
