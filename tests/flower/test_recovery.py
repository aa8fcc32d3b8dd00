"""A Flower app's run gives the same result on any workers, and after any crash."""

import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest

from auxfed.flower.code import read
from auxfed.flower.project import Project
from auxfed_common.usercode import unbundle
from flower_apps import QUICK, about, outcome, run_app, small_app, study
from support import AUXFED, records

ALWAYS = "checkpoint.every_seconds=0"


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """The folder in which the app notes its calls, and finds the signals that it is to raise."""
    (folder := tmp_path / "notes").mkdir()
    monkeypatch.setenv("STUDY_NOTES", str(folder))
    return folder


def trained(notes):
    """The clients' calls since this was last asked."""
    calls = (notes / "calls").read_text().split()
    (notes / "calls").unlink()
    return [call for call in calls if call.startswith("client")]


def stored(folder):
    """How many things are on each of the checkpoint's shelves."""
    with closing(sqlite3.connect(folder / "checkpoint/replay.sqlite")) as database:
        return dict(database.execute("SELECT shelf, count(*) FROM parts GROUP BY shelf"))


def interrupted(cli, app, out, notes, place, *words):
    (notes / place).write_text("SIGINT")
    code, printed = cli("flower", app, "--clients=4", "--out", out, *QUICK, *words)
    assert code == 130 and about(out)["status"] == "stopped", printed
    return printed


CASES = [
    ("app", "fedavg"),
    ("app", "late"),
    ("older", "fedavg"),
    pytest.param("app", "momentum", marks=pytest.mark.slow),
    pytest.param("app", "median", marks=pytest.mark.slow),
    pytest.param("older", "median", marks=pytest.mark.slow),
    pytest.param("secure", "fedavg", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("api", "strategy"), CASES)
def test_a_crash_anywhere_changes_nothing(cli, tmp_path, notes, monkeypatch, api, strategy):
    monkeypatch.setenv("STUDY_COPY", str(whole := tmp_path / "whole"))
    run_app(cli, study(tmp_path, api), whole, f"strategy={strategy}", ALWAYS)
    monkeypatch.delenv("STUDY_COPY")
    calls, repeated = trained(notes), []
    for crash in sorted(notes.glob("crash-*")):
        code, printed = cli("resume", crash)
        assert code == 0, printed
        assert outcome(crash)[1] == outcome(whole)[1]
        assert api == "secure" or outcome(crash) == outcome(whole)
        repeated.append(len(again := trained(notes)))
        assert again == calls[len(calls) - len(again) :]
    assert len(repeated) == 13 and repeated[0] == 9 and repeated[-1] == 0


@pytest.mark.parametrize("place", ["client-2-2", "server-2"])
@pytest.mark.parametrize("strategy", ["late", "median"])
def test_ctrl_c_saves_the_run_and_so_does_a_second_one(cli, tmp_path, notes, strategy, place):
    app, words = study(tmp_path), [f"strategy={strategy}", "rounds=5"]
    run_app(cli, app, tmp_path / "whole", *words)
    calls = trained(notes)
    assert "auxfed resume" in interrupted(cli, app, out := tmp_path / "run", notes, place, *words)
    for later in ("server-1", "server-4"):  # in the replay, and after it
        (notes / later).write_text("SIGINT")
        assert cli("resume", out)[0] == 130
    trained(notes)
    assert cli("resume", out)[0] == 0
    assert outcome(out) == outcome(tmp_path / "whole") and trained(notes) == calls[-3:]


@pytest.mark.parametrize("api", ["app", "older"])
@pytest.mark.parametrize(("strategy", "means", "arrays"), [("fedavg", 5, 0), ("median", 0, 15)])
def test_fedavg_stores_a_model_a_round(cli, tmp_path, notes, api, strategy, means, arrays):
    out, words = tmp_path / "run", [f"strategy={strategy}", "rounds=9"]
    interrupted(cli, study(tmp_path, api), out, notes, "server-5", *words)
    shelves, first = stored(out), api == "older"  # a client gives it the first weights
    assert (shelves.get("mean", 0), shelves.get("arrays", 0)) == (means, arrays + first)
    assert shelves.get("unread", 0) <= 6


def test_past_the_limit_nothing_more_is_stored_and_the_rest_is_computed(cli, tmp_path, notes):
    app, words = study(tmp_path), ["strategy=median", "rounds=6"]
    run_app(cli, app, tmp_path / "whole", *words)
    words += ["checkpoint.replies_gb=12e-6", ALWAYS]
    printed = interrupted(cli, app, out := tmp_path / "run", notes, "server-5", *words)
    assert "reached checkpoint.replies_gb" in printed and 3 <= stored(out)["arrays"] <= 8
    trained(notes)
    assert cli("resume", out)[0] == 0
    assert outcome(out) == outcome(tmp_path / "whole") and 6 < len(trained(notes)) < 18


def test_replies_that_are_held_unread_count_towards_the_limit(cli, tmp_path, notes):
    words = "rounds=2", "checkpoint.replies_gb=5e-6"
    printed = interrupted(cli, study(tmp_path), tmp_path / "run", notes, "server-2", *words)
    assert "reached checkpoint.replies_gb" in printed and not stored(tmp_path / "run")
    assert cli("resume", tmp_path / "run")[0] == 0


def test_an_apps_code_is_what_it_imports_at_any_time(tmp_path):
    app = small_app(tmp_path, "def later():\n    from tools.deep import thing")
    (app / "tools").mkdir()
    for name, text in {"tools/deep.py": "import helper", "helper.py": "", "plot.py": ""}.items():
        (app / name).write_text(text)
    (app / "tools/table.csv").write_text("1,2")
    bundle = read(Project.read(app))
    assert [*bundle.files] == ["helper.py", "small_app.py", "tools/deep.py"]

    (app / "tools/deep.py").write_text("edited")
    unbundle(bundle, copy := tmp_path / "worker")
    assert (copy / "tools/deep.py").read_text() == "import helper"
    assert (copy / "tools/table.csv").read_text() == "1,2"


def test_a_resume_refuses_other_settings_and_edited_code(cli, tmp_path, notes):
    interrupted(cli, app := study(tmp_path), out := tmp_path / "run", notes, "server-2")
    assert "can't change it" in cli("resume", out, "rounds=9")[1]
    assert "alters how sums round" in cli("resume", out, "execution.threads=2")[1]
    moved = app.rename(tmp_path / "moved")
    (moved / "study/client.py").write_text((moved / "study/client.py").read_text() + "# edited\n")
    code, printed = cli("resume", out, f"app={moved}")
    assert code == 2 and "study/client.py" in printed
    assert cli("resume", out, f"app={moved}", "--allow-changes")[0] == 0
    assert len(records(out)) == 3 and "study/client.py" in about(out)["warnings"][0]


def test_a_server_that_doesnt_repeat_is_refused_and_loses_nothing(cli, tmp_path):
    source = """
        import os, signal
        client.query()(lambda message, context: answer(message, one=1))

        @server.main()
        def main(grid, context):
            for round in range(3):
                content = RecordDict({"c": ConfigRecord({"salt": os.urandom(8)})})
                try:
                    grid.send_and_receive([Message(content, grid.get_node_ids()[0], "query")])
                except Exception:
                    pass
            if not os.path.exists("stopped"):
                open("stopped", "w").close()
                os.kill(os.getpid(), signal.SIGINT)
    """
    run_app(cli, small_app(tmp_path, source), out := tmp_path / "run", status=130)
    before = about(out), records(out), stored(out)
    code, printed = cli("resume", out)
    assert code == 2 and "isn't the one that it sent before" in printed
    assert (about(out), records(out), stored(out)) == before
    assert cli("resume", out, "--allow-changes")[0] == 0 and len(records(out)) == 3


@pytest.mark.ray
@pytest.mark.parametrize("api", ["app", pytest.param("older", marks=pytest.mark.slow)])
def test_on_ray_a_killed_worker_is_replaced_and_changes_nothing(cli, tmp_path, notes, api):
    run_app(cli, app := study(tmp_path, api), tmp_path / "inline", "strategy=median", clients=8)
    (notes / f"client-{records(tmp_path / 'inline')[0]['clients'][0]}-1").write_text("SIGKILL")
    words = "strategy=median", "execution.backend=auto", "execution.workers=2"
    assert "being replaced" in run_app(cli, app, tmp_path / "ray", *words, clients=8)
    assert outcome(tmp_path / "ray") == outcome(tmp_path / "inline")


@pytest.mark.ray
@pytest.mark.slow
def test_a_killed_coordinator_is_resumed_with_other_workers(cli, tmp_path, notes, processes):
    run_app(cli, app := study(tmp_path), tmp_path / "whole", "rounds=5")
    (notes / "server-3").write_text("SIGKILL")
    words = ["--clients=4", "--out", out := tmp_path / "run", "rounds=5", ALWAYS]
    assert processes.start([*AUXFED, "flower", app, *words]).wait() == -signal.SIGKILL
    trained(notes)
    assert processes.start([*AUXFED, "resume", out, "execution.workers=3"]).wait() == 0
    assert outcome(out) == outcome(tmp_path / "whole") and len(trained(notes)) == 6
    assert (out / "report.html").exists()


@pytest.mark.slow
def test_a_set_of_strings_has_one_order_in_every_run(tmp_path, monkeypatch):
    app = small_app(tmp_path, "server.main()(lambda *_: print('order', set(map(str, range(30)))))")
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    command = [*AUXFED, "flower", app, "--clients=2", *QUICK]
    printed = [subprocess.check_output(command, cwd=tmp_path, text=True) for _ in range(2)]
    assert len({line for each in printed for line in each.splitlines() if "order {" in line}) == 1
