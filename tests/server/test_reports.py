import base64
import csv
import html
import io
import os
import re
import subprocess
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from auxfed import load, resume, simulate, sweep
from auxfed.reports.figures import _draw, frame
from auxfed.reports.page import write_report
from auxfed.reports.study import Study
from auxfed.reports.table import Estimate, Table
from support import clients, experiment, records, run, tool

NAME = '=1+1 <script>document.title="run"</script> $x^$ é'


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    base = experiment("data.test_fraction=0.2 model.name=linear rounds=6 system.upload_mbps=1")
    for number, (name, seed) in enumerate([("auxmom", 0), ("auxmom", 1), ("fedavg", 0)]):
        settings = {"algorithm.name": name, "seed": seed, "partition.kind": "shards"}
        settings["monitor.name"] = NAME if name == "fedavg" else None
        simulate(base.override(settings), folder / str(number), progress=False)
    write_report(Study.read([folder]), folder / "report.html", target=0.5)
    return folder


def exports(page):
    found = re.findall(r'download="([^"]+)" href="data:[^,]+,([^"]+)"', page.read_text())
    return {name: base64.b64decode(html.unescape(data)).decode("utf-8-sig") for name, data in found}


def table(runs, start):
    (text,) = (t for n, t in exports(runs / "report.html").items() if re.match(f"{start}.*csv", n))
    return list(csv.DictReader(io.StringIO(text)))


def test_seeds_are_grouped_and_the_numbers_are_the_records(runs):
    histories = [records(runs / name) for name in "01"]
    finals = [history[-1]["test_accuracy"] for history in histories]
    row = table(runs, "results")[0]
    assert float(row["test accuracy"]) == pytest.approx(np.mean(finals))
    assert float(row["test accuracy sd"]) == pytest.approx(np.std(finals, ddof=1))
    rounds = np.mean([next(r["round"] for r in h if r["test_accuracy"] >= 0.5) for h in histories])
    cost = table(runs, "the-cost")[0]
    assert (float(cost["rounds"]), float(cost["exchanges"])) == (rounds, 2 * rounds)
    assert float(cost["MB, both ways"]) == pytest.approx(rounds * 4 * 10 * 650 * 8 / 1e6)
    assert [row[""] for row in table(runs, "settings")] == ["algorithm.name", "algorithm.a"]


def test_the_worst_tenth_and_the_holdings(runs):
    worst = load(runs / "2").clients()["test_accuracy"].min()
    assert float(table(runs, "accuracy-across")[1]["worst tenth"]) == worst
    for seed in "01":
        held = table(runs, f"who-holds.*seed-{seed}")
        assert sum(int(n) for row in held for n in [*row.values()][1:]) == 1438


def test_each_seeds_clients_are_shown_under_its_name(runs):
    shown = {row["client"]: float(row["auxmom"]) for row in table(runs, "each-client")}
    scores = {seed: load(runs / seed).clients()["test_accuracy"] for seed in "01"}
    assert shown == {f"seed {s}: {c}": v for s in scores for c, v in enumerate(scores[s])}


@pytest.mark.slow
def test_a_sweeps_results_show_the_settings_that_were_chosen(tmp_path):
    base = experiment("data.validation_fraction=0.3 rounds=1 local.steps=1 model.name=linear")
    sweep(base, {"local.lr": [1e-9, 0.3]}, out=tmp_path, progress=False)
    assert [row["chosen settings"] for row in table(tmp_path, "results")] == ["local.lr=0.3"]


def test_names_stay_text_in_tables_and_figures(runs):
    assert table(runs, "results")[1][""] == f"'{NAME}"
    figure = ElementTree.fromstring(exports(runs / "report.html")["test-accuracy.svg"])
    texts = ["".join(node.itertext()) for node in figure.findall(".//{*}text")]
    assert {NAME, "rounds", "MB, both ways", "simulated seconds", "wall seconds"} <= set(texts)


def test_a_poor_start_is_cut_from_a_figure_and_a_poor_end_is_not():
    good, late, stuck = np.linspace(0.8, 0.9, 40), np.linspace(0.1, 0.9, 40), np.full(40, 0.1)
    panel = Figure().subplots()
    frame(panel, [good, good, late], score=True)
    assert 0.6 < panel.get_ylim()[0] < 0.8
    frame(panel, [good, good, stuck], score=True)
    assert panel.get_ylim()[0] < 0.1
    frame(panel, [1 - good, 1 - good, 1 - late], score=False)
    assert 0.2 < panel.get_ylim()[1] < 0.4


@pytest.mark.slow
def test_the_page_draws_in_chromium_and_runs_nothing(runs, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom window-size=1200,900"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [tool("chromium"), *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={tmp_path}", f"--screenshot={tmp_path}/page.png"]
    page = subprocess.check_output([*command, (runs / "report.html").as_uri()], text=True)
    assert "<script" not in page and html.escape(NAME, quote=False) in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB")).astype(int)
    assert (np.abs(pixels - [0xD5, 0x5E, 0]).sum(-1) < 60).sum() > 300  # the second curve


@pytest.mark.parametrize("words", ["local.lr=1e9", "loss=mse model.args.outputs=1 rounds=2"])
@pytest.mark.slow
def test_every_run_gets_a_report_even_with_no_round_or_no_accuracy(cli, tmp_path, words):
    status, _ = cli(
        "run", "execution.backend=inline", "local.lr=0.001", *words.split(), "--out", "a"
    )
    assert status == (3 if "1e9" in words else 0)
    assert "results.csv" in exports(tmp_path / "a/report.html")


def test_the_command(cli, runs, tmp_path):
    assert cli("report", runs / "0", runs / "2", "--out", "figure.svg")[0] == 0
    assert ElementTree.parse(tmp_path / "figure.svg").getroot().tag.endswith("svg")
    status, output = cli("report", ".")
    assert status == 2 and "not a run folder" in output


def test_tensorboard_has_each_round_once_after_a_resume(tmp_path):
    run("monitor.tensorboard=true", out=tmp_path, train=clients([4]))
    history = resume(tmp_path, ["rounds=5"], train=clients([4]), progress=False).history
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.value for event in logged] == pytest.approx([r["train_loss"] for r in history])


@pytest.mark.slow
def test_a_study_shows_every_metric_and_its_few_clients_by_name(tmp_path):
    sites = dict(zip([NAME, "east", "west"], clients([40, 30, 20]), strict=True))
    words = "partition.test_fraction=0.4 data.validation_fraction=0.2 model.personal=*.bias"
    words += " evaluation.metrics=[f1,own_metrics:margin,drift] evaluation.select=f1"
    result = run(words, "monitor.report=true monitor.tensorboard=true", out=tmp_path, train=sites)
    page, best = exports(tmp_path / "report.html"), result.history[result.best_round - 1]
    drawn = "".join(text for name, text in page.items() if name.endswith(".svg"))
    for metric in ("personal F1", "personal margin", "personal validation F1", "drift", "west"):
        assert f">{metric}<" in drawn
    assert float(table(tmp_path, "results")[0]["personal f1"]) == best["personal_f1"]
    by_name = {row["client"]: float(row["auxmom"]) for row in table(tmp_path, "each-client.*f1")}
    expected = result.clients(result.best_round)["test_f1"]
    assert by_name == dict(zip([f"'{NAME}", "east", "west"], expected, strict=True))
    assert "A call is one minibatch gradient" in (tmp_path / "report.html").read_text()
    tags = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()["scalars"]
    assert {"personal_f1", "personal_margin"} <= set(tags)


def test_a_wide_table_is_split_and_loses_no_column():
    wide = Table(
        ["", *(f"metric {n}" for n in range(20))], [["a name", *[Estimate(1 / 3, 1 / 7)] * 20]]
    )
    blocks = wide.blocks()
    assert [name for block in blocks for name in block.header[1:]] == wide.header[1:]
    assert all(
        len("   ".join(block.shown()[0])) < 128 and block.header[0] == "" for block in blocks
    )


def test_a_band_stays_in_its_frame_and_a_wide_one_gives_way_to_its_seeds():
    def drawn(*ends):
        seeds = np.array([np.linspace(0.5, end, 20) for end in ends])
        group = SimpleNamespace(
            has=lambda _: True, curve=lambda *_: (np.arange(20), seeds), runs=[], settings={}
        )
        _draw(panel := Figure().subplots(), [group], "round", "test_loss")
        low, high = panel.get_ylim()
        assert low < min(ends) and max(ends) < high
        return len(panel.collections), len(panel.lines)

    assert drawn(0.1, 0.11, 0.13) == (1, 1)
    assert drawn(0.1, 0.11, 2) == (0, 4)


@pytest.mark.slow
def test_epsilon_is_shown_as_it_is_spent_and_is_an_axis(cli, tmp_path):
    (tmp_path / "e.yaml").write_text("privacy: {clip: 1, probe_clip: 1, noise_multiplier: 2}")
    status, output = cli("run", "e.yaml", "rounds=20", "local.steps=1", "model.name=linear",
                         "execution.backend=inline", "--out", "a")  # fmt: skip
    epsilon = records(tmp_path / "a")[-1]["epsilon"]
    assert status == 0 and f"ε {epsilon:.4g}" in output
    assert float(table(tmp_path / "a", "results")[0]["epsilon"]) == epsilon
    assert any(
        "privacy spent, ε" in text
        for n, text in exports(tmp_path / "a/report.html").items()
        if n.endswith("svg")
    )


def test_other_networks_show_their_traffic_and_their_own_curves(tmp_path):
    kinds = {
        "ring": "topology=ring",
        "tiers": "topology=hierarchy topology.groups=2",
        "masked": "aggregation.secure.threshold=4 system.late_dropout=0.2",
        "banded": "privacy.clip=1 privacy.epsilon=9 privacy.noise=banded privacy.bands=1",
    }
    for name, settings in kinds.items():
        words = f"rounds=5 model.name=linear data.classes=[0,1,2] monitor.name={name}"
        run(settings, words, out=tmp_path / name, train=clients([5, 6, 4, 7]))
    write_report(Study.read([tmp_path / name for name in kinds]), tmp_path / "report.html")
    rows = {row[""]: row for row in table(tmp_path, "traffic")}
    for name, key, heading, unit in [
        ("ring", "bytes_peer", "MB between clients", 1e6),
        ("tiers", "bytes_backhaul", "MB on the backhaul", 1e6),
        ("masked", "skipped", "rounds lost", 1),
    ]:
        total = sum(record.get(key, 0) for record in records(tmp_path / name))
        assert float(rows[name][heading]) == total / unit > 0
    drawn = "".join(t for n, t in exports(tmp_path / "report.html").items() if n.endswith("svg"))
    for title in ("consensus distance", "values beyond the secure range", "noise on the sum"):
        assert title in drawn
