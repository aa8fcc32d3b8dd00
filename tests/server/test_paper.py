"""Tables and figures for a paper."""

import csv
import html
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image
from scipy import stats
from torch import nn

from auxfed import load_sweep
from auxfed.reports.layout import Block, Layout
from auxfed.reports.leads import is_ahead
from auxfed.reports.markdown import markdown
from auxfed.sweeps import sweep as sweeping
from studies import TINY, rewrite, swept
from support import clients, run

NAMES = [
    *("a_b & 50%", "=1+1", "$x$", "[a]", "*", "a|b", "<b>"),
    *(r"\input{x}", "~^#{}", "_hidden", "η é", "(a) b--c"),
]
SCENARIO = "$y_1$ & <i>"


def quietly(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweeping, "write_report", lambda *_: None)
        return swept(*arguments, **options)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    arms = {name: {"local.lr": 0.1 + index} for index, name in enumerate("ABC")}
    return quietly(tmp_path_factory.mktemp("study"), arms=arms, seeds=range(3)).out


@pytest.fixture
def scored(stored, tmp_path):
    """Gives a sweep of three arms and three seeds, with these test accuracies."""

    def score(**arms):
        folder = shutil.copytree(stored, tmp_path / "s", dirs_exist_ok=True)
        for arm, values in arms.items():
            for seed, value in enumerate(values):
                rewrite(folder / f"{arm},seed={seed}", test_accuracy=value, test_loss=value)
        return folder

    return score


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """A folder of runs with awkward names, in a sweep that has two scenarios."""
    scenarios = {SCENARIO: {}, "timed": {"system.latency_seconds": 1}}
    out = tmp_path_factory.mktemp("named")
    return quietly(out, arms={name: {} for name in NAMES}, scenarios=scenarios)


def rows(file):
    return [*csv.DictReader(Path(file).read_text("utf-8-sig").splitlines())]


def cells(text):
    page = MarkdownIt().enable("table").render(text)
    return [html.unescape(cell) for cell in re.findall(r"<t[dh][^>]*>(.*?)</t[dh]>", page)]


def texts(file):
    return ["".join(node.itertext()) for node in ElementTree.parse(file).findall(".//{*}text")]


AHEAD = {"A": [0.52, 0.73, 0.92], "B": [0.5, 0.7, 0.9], "C": [0.4, 0.6, 0.81]}
"""The seeds differ far more than the arms do, so only paired seeds show A's lead."""


@given(st.integers(0, 10**6), st.integers(2, 12))
def test_a_lead_is_scipys_paired_interval(seed, count):
    rng = np.random.default_rng(seed)
    theirs = rng.normal(size=count)
    ours = theirs + rng.normal(rng.uniform(0, 3), size=count)
    assert is_ahead(ours, theirs) == (stats.ttest_rel(ours, theirs).confidence_interval().low > 0)


def test_rounding_is_no_lead():
    assert not is_ahead(np.full(3, 0.1 + 0.2), np.full(3, 0.3))


def test_a_lead_must_hold_against_every_row_in_the_metrics_direction(scored, tmp_path):
    assert stats.ttest_ind(AHEAD["A"], AHEAD["B"]).pvalue > 0.5
    study = load_sweep(scored(**AHEAD))
    assert study.table()["lead"].tolist() == [True, False, False]
    assert study.table("test_loss")["lead"].tolist() == [False, False, True]
    study.report(tmp_path / "t.md", tmp_path / "t.tex")
    assert re.findall(r"\*\*(.*)\*\*", (tmp_path / "t.md").read_text()) == ["72.33 ± 20.01"]
    tex = (tmp_path / "t.tex").read_text()
    assert tex.count(r"\textbf") == 1 and "over 3 seeds" in tex and r"95\% t interval" in tex
    noisy = AHEAD | {"C": [0.1, 0.72, 0.3]}  # its mean is the lowest, but not beyond the noise
    assert not load_sweep(scored(**noisy)).table()["lead"].any()


@pytest.mark.parametrize(
    ("status", "shown"), [("diverged", "1 of 3 diverged"), ("stopped", "1 of 3 unfinished")]
)
def test_a_seed_that_didnt_finish_is_shown_and_not_averaged(scored, tmp_path, status, shown):
    rewrite((folder := scored(**AHEAD)) / "A,seed=1", status)
    load_sweep(folder).report(*(tmp_path / f"t.{kind}" for kind in ("csv", "md", "svg")))
    table = rows(tmp_path / "t.csv")
    assert (table[0]["mean"], table[0]["seeds"], table[0]["status"]) == ("", "3", shown)
    assert {row["lead"] for row in table} == {"False"}
    assert shown in cells((tmp_path / "t.md").read_text())
    assert f"A: {shown}" in texts(tmp_path / "t.svg")


@pytest.mark.parametrize(
    ("kept", "reason"),
    [
        ("A0 B0", "only one seed"),
        ("A0 A1 B1 B2", "seeds aren't the same"),
        ("A0 A1 A2 B0 B1", "seeds aren't the same"),
    ],
)
def test_no_lead_is_marked_without_pairs(cli, scored, kept, reason):
    folder = scored(A=[0.9] * 3, B=[0.1] * 3)
    assert (
        cli("report", *(folder / f"{a},seed={s}" for a, s in kept.split()), "--out", "t.md")[0] == 0
    )
    assert reason in Path("t.md").read_text() and "**" not in Path("t.md").read_text()


def test_no_lead_is_marked_on_other_data(tmp_path):
    arms = {"A": {}, "B": {"partition.shift.label_noise": 0.5}}
    quietly(tmp_path, arms=arms, seeds=[0, 1])
    for seed in (0, 1):
        rewrite(tmp_path / f"A,seed={seed}", test_accuracy=0.9)
        rewrite(tmp_path / f"B,seed={seed}", test_accuracy=0.1)
    table = load_sweep(tmp_path).table()
    assert not table["lead"].any() and "the rows differ in " in table.attrs["note"]


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"rounds": 2}, "rounds"),
        ({"attack": {"kind": "sign_flip", "fraction": 0.5}}, "attack.kind"),
    ],
)
def test_no_lead_is_marked_over_a_row_that_had_a_harder_task(tmp_path, changes, key):
    swept(tmp_path, arms={"A": {}, "B": changes}, seeds=[0, 1])
    for seed in (0, 1):
        rewrite(tmp_path / f"A,seed={seed}", test_accuracy=0.9)
        rewrite(tmp_path / f"B,seed={seed}", test_accuracy=0.1)
    table = load_sweep(tmp_path).table()
    assert not table["lead"].any() and f"the rows differ in {key}" in table.attrs["note"]


def test_a_cost_is_shown_as_the_runs_total(tmp_path):
    study = swept(tmp_path, "rounds=3")
    assert study.table("bytes_up")["mean"].item() == 3 * 2 * 650 * 8


def test_no_lead_is_marked_between_versions_of_shared_code(cli):
    for name, accuracy in {"old": 0.125, "new": 0.9}.items():
        layers = f"nn.Flatten(), nn.Linear(64, 10), nn.Dropout({accuracy})"
        Path("net.py").write_text(f"from torch import nn\nmake = lambda: nn.Sequential({layers})")
        for seed in (0, 1):
            run(TINY, f"model.name=net:make seed={seed} monitor.name={name}", out=f"r/{name}{seed}")
            rewrite(Path(f"r/{name}{seed}"), test_accuracy=accuracy)
    assert cli("report", "r", "--out", "t.md")[0] == 0
    assert "versions of code" in Path("t.md").read_text() and "**" not in Path("t.md").read_text()


def test_two_folders_pool_their_seeds_unless_the_data_has_changed(cli):
    def swept_on(first, out, seed):
        np.savez("d.npz", x=np.arange(first, first + 80.0).reshape(40, 2), y=np.arange(40) % 2)
        quietly(out, "data.source=npz data.path=d.npz", seeds=[seed])

    for arguments in [(0, "a", 0), (0, "b", 1), (1, "c", 2)]:
        swept_on(*arguments)
    assert cli("report", "a", "b", "c", "--out", "t.csv")[0] == 0
    assert [row["seeds"] for row in rows("t.csv")] == ["2", "1"]


@pytest.mark.parametrize(
    "other",
    [
        {"train": clients([20, 20], seed=1)},
        {"model": lambda: nn.Sequential(nn.Linear(5, 3), nn.Tanh())},
        {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)},
    ],
)
def test_runs_that_were_given_other_objects_are_not_pooled(cli, other):
    objects = {"train": clients([20, 20]), "loss": nn.CrossEntropyLoss()}
    objects["model"] = lambda: nn.Sequential(nn.Linear(5, 3))
    for seed, changed in enumerate([{}, {}, other]):
        run(TINY, f"seed={seed}", out=f"runs/{seed}", **objects | changed)
    assert cli("report", "runs", "--out", "t.csv")[0] == 0
    assert [row["seeds"] for row in rows("t.csv")] == ["2", "1"]


def test_folders_of_other_problems_become_columns(cli):
    for kind in ("iid", "shards"):
        quietly(kind, f"partition.kind={kind}", grid={"algorithm.name": ["fedavg", "scaffold"]})
    assert cli("report", "iid", "shards", "--out", "t.md")[0] == 0
    found = cells(Path("t.md").read_text())
    assert found[:4] == ["", "partition.kind=iid", "partition.kind=shards", "fedavg"]
    assert len(found) == 9


@pytest.mark.slow
def test_names_stay_text(named, tmp_path):
    named.report(*(tmp_path / f"t.{kind}" for kind in ("md", "csv", "svg")), x="seconds")
    assert {*NAMES, SCENARIO} <= {*cells((tmp_path / "t.md").read_text())}
    expected = {"'=1+1" if name == "=1+1" else name for name in NAMES}
    assert {row["arm"] for row in rows(tmp_path / "t.csv")} == expected
    drawn = texts(tmp_path / "t.svg")
    assert {*NAMES, SCENARIO} <= {*drawn}
    assert [text for text in drawn if "time (s)" in text] == ["Wall time (s)", "Simulated time (s)"]


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=1).map(str.strip))
def test_any_name_stays_text_in_markdown(name):
    layout = Layout("Caption", ["", name], [Block("", [[name, "1"]])], "Note")
    assert cells(markdown(layout)) == ["", name, name, "1"]


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no LaTeX")
@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_latex_compiles_fits_and_prints_the_names(named, tmp_path, columns):
    named.report(tmp_path / "names.tex")
    arms = {"A method with a long name, and 中": {"local": [{"lr": 0.1}, {"momentum": 0.5}]}}
    grid = {"partition.min_examples": [*range(1, 6)]}
    wide = quietly(None, arms=arms, grid=grid)
    wide.report(tmp_path / "wide.tex", metric=["test_accuracy", "test_loss"])
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs}}"
        r"\begin{document}Text.\input{names}\input{wide}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert log.returncode == 0 and "Overfull" not in log.stdout, log.stdout
    printed = subprocess.check_output(
        ["pdftotext", "-layout", tmp_path / "paper.pdf", "-"]
    ).decode()
    for name in ("& 50%", "=1+1", "$x$", "[a]", "a|b", "<b>", r"\input{x}", "#{}", "η", "b--c"):
        assert name in printed  # LaTeX draws an underscore as a rule, and an accent apart


@pytest.mark.slow
def test_a_figure_is_one_column_wide_and_always_the_same(stored, tmp_path, monkeypatch):
    def drawn(name):
        files = [tmp_path / f"{name}.{kind}" for kind in ("pdf", "png", "svg")]
        load_sweep(stored).report(*files, metric=["test_accuracy", "test_loss"])
        return [file.read_bytes() for file in files]

    pdf, _, svg = first = drawn("a")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1")
    with mpl.rc_context({"font.size": 3, "savefig.bbox": "tight", "pdf.fonttype": 3}):
        assert drawn("b") == first
    assert re.search(rb"/MediaBox \[ 0 0 226.8 ", pdf) and b"/Type3" not in pdf
    assert Image.open(tmp_path / "a.png").width == 945
    assert min(map(float, re.findall(rb"font(?:-size)?:[^;]*?([\d.]+)px", svg))) >= 7
    legend = ElementTree.fromstring(svg).find(".//{*}g[@id='legend_1']")
    dashes = {re.sub(r"#\w+", "", p.get("style")) for p in legend.findall("{*}g/{*}path")}
    assert len(dashes) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "--out t.tex --metric f1",
            "--metric: these runs have no f1 to show. They have test_accuracy, ",
        ),
        ("--out t.html --metric f1", "these runs have no f1"),
        ("--out t.md --out f.pdf --x epsilon", "no epsilon. They have rounds, bytes, seconds"),
        ("--out t.md --out t.docx", "must end in .html"),
        ("--out gone/t.md", "no such folder"),
        ("--x furlongs", "furlongs"),
    ],
)
def test_what_cant_be_written_is_refused_and_nothing_is_written(cli, stored, words, message):
    status, output = cli("report", stored, *words.split())
    assert status == 2 and message in output and not [*Path().iterdir()]


@pytest.mark.slow
def test_epsilon_is_an_axis_for_the_arms_that_spend_it(tmp_path):
    arms = {"open": {}, "private": {"privacy": {"clip": 1, "noise_multiplier": 2}}}
    quietly(None, arms=arms).report(tmp_path / "f.svg", x="epsilon")
    assert {"Privacy spent, ε", "open: no epsilon"} <= {*texts(tmp_path / "f.svg")}


@pytest.mark.slow
def test_the_page_compares_by_the_metric_and_draws_each_scenario_apart(tmp_path):
    scenarios = {"<i>": {}, "skewed": {"partition.kind": "shards"}}
    study = quietly(None, arms={"A": {}, "B": {"local.lr": 1}}, scenarios=scenarios)
    study.report(tmp_path / "page.html", tmp_path / "t.md", metric="test_loss")
    page = (tmp_path / "page.html").read_text()
    titles = [*map(html.unescape, re.findall("<h2>(.*)</h2>", page))]
    assert titles[:3] == ["Comparison", "Results in <i>", "Test loss in <i>"]
    assert "Test loss in skewed" in titles and "<i>" not in page
    shown = re.findall(r"<t[dh](?: [^>]*)?>(.*?)</t[dh]>", page.partition("</table>")[0])
    assert [*map(html.unescape, shown)] == cells((tmp_path / "t.md").read_text())
