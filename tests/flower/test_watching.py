"""A Flower app's sweeps, its report and its endpoints."""

import csv
import html

import numpy as np
import pytest

from auxfed import load_sweep
from auxfed.reports import figures
from auxfed.reports.runs import Run
from flower_apps import about, outcome, run_app, small_app, study
from support import free_port, records


def test_a_sweep_runs_each_combination_once_and_pools_the_seeds(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "curves", lambda *_: "<svg/>")
    app, out = study(tmp_path), tmp_path / "sweep"
    assert "2 runs to do" in run_app(cli, app, out, "--seed=0,1", "local.lr=0.1")
    assert "2 runs to do; 2 are done" in run_app(cli, app, out, "--seed=0,1", "local.lr=0.1,0.5")
    run_app(cli, app, tmp_path / "alone", "--seed=1", "local.lr=0.5")
    assert outcome(out / "clients=4,local.lr=0.5,seed=1") == outcome(tmp_path / "alone")
    rows = [*csv.DictReader((out / "summary.csv").read_text("utf-8-sig").splitlines())]
    assert [(row[""], row["seeds"]) for row in rows] == [
        (f"study, config.local.lr={lr}", "2") for lr in (0.1, 0.5)
    ]
    finals = [records(run)[-1]["server/loss"] for run in out.glob("*lr=0.5*")]
    assert float(rows[1]["server/loss"]) == pytest.approx(np.mean(finals))
    stored = load_sweep(out)
    assert stored.best == {} and stored.frame()["config.local.lr"].tolist() == [0.1, 0.1, 0.5, 0.5]
    table = stored.table("server/loss")
    assert table["mean"]["study, config.local.lr=0.5"] == pytest.approx(np.mean(finals))
    assert stored.curves()["server/loss"].iloc[-1] in finals

    (app / "study/task.py").write_text((app / "study/task.py").read_text().replace("0.5 *", "0 *"))
    assert "another study/task.py" in run_app(cli, app, out, "local.lr=1", status=2)
    assert "1 runs to do" in run_app(cli, app, out, "local.lr=0.1", "--allow-changes")
    assert len([*out.glob("replaced-*/*/run.json")]) == 4
    assert (out / "summary.csv").read_text().count("finished") == 1


def test_a_sweep_goes_on_after_a_run_that_raises_but_not_after_an_edit(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "curves", lambda *_: "<svg/>")
    app, out = study(tmp_path), tmp_path / "sweep"
    printed = run_app(cli, app, out, "strategy=absent,fedavg", "rounds=1", status=1)
    assert "raised in 1 runs" in printed and "fedavg" in printed and (out / "report.html").exists()

    file = app / "study/server.py"
    file.write_text(file.read_text().replace("    config, shares", _EDIT + "    config, shares"))
    printed = run_app(cli, app, tmp_path / "edited", "--seed=0,1", "rounds=1", status=2)
    assert "task.py was edited" in printed and len([*tmp_path.glob("edited/*/run.json")]) == 1


_EDIT = "    print('# edited', file=open(task.__file__, 'a'), flush=True)\n"


@pytest.mark.parametrize(
    ("name", "rises"),
    [("eval_acc", True), ("mIoU", True), ("dice_loss", False), ("accumulated", False)],
)
def test_a_metrics_name_says_which_way_it_improves(cli, tmp_path, name, rises):
    source = f"""
        client.evaluate()(lambda message, context: answer(message, {name}=1))
        server.main()(lambda grid, context: ask(grid, "evaluate"))
    """
    run_app(cli, small_app(tmp_path, source), tmp_path / "run")
    assert Run.read(tmp_path / "run").rises(f"evaluate/{name}") == rises


def test_the_report_shows_the_apps_metrics_and_errors_as_text(cli, tmp_path):
    source = """
        @client.evaluate()
        def evaluate(message, context):
            assert context.node_config["partition-id"], "<b>bold</b>"
            return answer(message, **{"top_accuracy": 85.0, "$a_b$ <i>": float("nan")})

        server.main()(lambda grid, context: [ask(grid, "evaluate") for _ in range(2)])
    """
    run_app(cli, small_app(tmp_path, source), out := tmp_path / "run", "monitor.report=true")
    page = (out / "report.html").read_text()
    assert "<td>85</td>" in page and "evaluate/top_accuracy" in page
    assert "<b>" not in page and "<i>" not in page
    assert html.escape("<b>bold</b>") in page and html.escape("evaluate/$a_b$ <i>") in page


def test_prometheus_and_the_control_service_follow_the_run(cli, tmp_path):
    metrics, control = free_port(), free_port()
    source = f"""
        import threading, time
        from auxfed.control import remote
        from support import fetch

        client.train()(lambda message, context: answer(message, loss=0.25))

        @server.main()
        def main(grid, context):
            for round in range(3):
                ask(grid, "train")
            print(fetch("http://127.0.0.1:{metrics}/metrics"))
            threading.Thread(target=remote.stop, args=("127.0.0.1:{control}", None)).start()
            for round in range(10_000):
                ask(grid, "train")
                time.sleep(0.01)
    """
    ports = f"monitor.metrics_port={metrics}", f"monitor.control_port={control}"
    printed = run_app(cli, small_app(tmp_path, source), out := tmp_path / "run", *ports)
    up = 2.0 * records(out)[0]["bytes_up"]
    assert 'auxfed_rounds_total{run="run"} 2.0' in printed
    assert 'auxfed_score{name="train/loss",run="run"} 0.25' in printed
    assert f'auxfed_transferred_bytes_total{{direction="up",run="run"}} {up}' in printed
    assert about(out)["status"] == "stopped"
