"""Tables of the clients' speeds and hours online, as people save them."""

import io
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from auxfed import InputError, resume
from auxfed.network.trace import Hours
from support import clients, records, run, seeded, untimed

OBJECTS = {"model": seeded(lambda: nn.Linear(5, 3)), "train": clients([4, 4, 4])}
FEDAVG = "algorithm.name=fedavg local.steps=1 rounds=4 execution.engine=loop"
HEADER = "client,latency_seconds,online_from,online_until"
CLEAN = f"{HEADER}\n0,1800,22,1.5\n1,1800.5,23,24\n2,60,9,10\n"
HOUR = 3600


def history(folder, content, *words, **more):
    (folder / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return untimed(run(FEDAVG, f"system.trace={folder}/t.csv", *words, **OBJECTS, **more).history)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return history(tmp_path_factory.mktemp("clean"), CLEAN)


@given(st.lists(st.tuples(*[st.integers(0, n) for n in (2, 7, 8)]), min_size=1), st.integers(0, 30))
def test_hours_agree_with_looking_at_every_second(rows, now):
    rows = [row for row in rows if row[1] != row[2]] or [(0, 0, 8)]
    owners, starts, ends = map(np.array, zip(*rows, strict=True))
    hours = Hours.of(8.0, owners, starts * 1.0, ends * 1.0)

    def online(client, time):
        within = (s <= time % 8 < e if s < e else not e <= time % 8 < s for _, s, e in rows)
        return any(inside for inside, row in zip(within, rows, strict=True) if row[0] == client)

    assert hours.online(now).tolist() == [c for c in range(3) if online(c, now)]
    leaves = [next((t for t in range(now, 50) if not online(c, t)), math.inf) for c in range(3)]
    assert hours.leaving(now, np.arange(3)).tolist() == leaves
    opening = hours.next_opening(now)
    assert len(hours.online(opening)) and opening > now
    for time in range(now + 1, int(opening)):
        assert not any(online(c, time) and not online(c, time - 1) for c in range(3))


def test_a_trace_gives_speeds_and_the_settings_fill_its_blanks(tmp_path):
    content = "client,examples_per_second,upload_mbps\n0,2,\n1,,0.001\n2,8,1\n"
    words = "system.examples_per_second=0.5 system.speed_spread=0"
    seconds = history(tmp_path, content, words)[0]["simulated_seconds"]
    assert seconds == pytest.approx(4 / 0.5 + 18 * 8 * 8e-6 / 0.001)


def test_the_clock_goes_on_through_hours_when_nobody_is_online(tmp_path):
    found = history(tmp_path, CLEAN, "rounds=5")
    assert [record["clients"] for record in found] == [[0], [0], [0], [2], [2]]
    assert [record["simulated_seconds"] for record in found] == [1800] * 3 + [7.5 * HOUR + 60, 60]
    assert all(record["online"] == 1 for record in found)


def test_a_client_that_goes_offline_loses_its_work(tmp_path):
    first, second = history(tmp_path, f"{HEADER}\n0,10,0,24\n1,7200,0,1\n2,20,,\n", "rounds=2")
    assert (first["clients"], first["unused"], first["simulated_seconds"]) == ([0, 2], 1, HOUR)
    assert (second["online"], second["unused"], second["simulated_seconds"]) == (2, 0, 20)


def test_visits_that_never_fit_end_the_run_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr("auxfed.network.asynchronous._PATIENCE", 50)
    content = f"{HEADER}\n" + "".join(f"{client},7200,3,4\n" for client in range(3))
    with pytest.raises(InputError, match=r"No round had an update.*the hours in system\.trace"):
        history(tmp_path, content)
    with pytest.raises(InputError, match="round 1 can't end"):
        history(tmp_path, content, "asynchrony.concurrency=2 asynchrony.buffer=1")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", ";").replace(".", ",") + ";;;\n",
        CLEAN.replace(",", "\t").replace("online_from", "Online from"),
        CLEAN.replace("22,1.5", "22:00,01:30:00"),
        CLEAN.replace(",", ", ").replace("\n2,", "\n\n2,"),
        f",{HEADER}\n0,2,60,9,10\n1,0,1800,22,24\n2,0,,0,1.5\n3,1,1800.5,23,24\n",
        CLEAN + "0,NA,5,5\n2,,24,0\n",
        CLEAN + "3,slow,0,24\nphone 7,1,2,3\n",
        CLEAN.replace("until", "until,Remarks,model").replace("9,10", "9,10,2019,Pixel 7"),
        CLEAN.replace("\n0,", "\n0.0,").replace("\n2,", "\n2.0,"),
    ],
    ids=[
        "windows",
        "european",
        "tabs",
        "times",
        "spaced",
        "from pandas",
        "no length",
        "spare devices",
        "remarks",
        "ids as floats",
    ],
)
def test_a_trace_as_it_was_saved_reads_as_a_clean_one(content, tmp_path, clean):
    assert history(tmp_path, content) == clean


def test_a_parquet_trace_reads_as_a_clean_one(tmp_path, clean):
    frame = pd.read_csv(io.StringIO(CLEAN + "2,,9,9.5\n"), dtype=float)
    frame.set_index("client").to_parquet(tmp_path / "t.parquet")
    assert untimed(run(FEDAVG, f"system.trace={tmp_path}/t.parquet", **OBJECTS).history) == clean


def test_a_client_whose_only_interval_has_no_length_is_never_online(tmp_path):
    found = history(tmp_path, f"{HEADER}\n0,1,0,24\n1,1,7,7\n2,1,,\n", "rounds=2")
    assert [(record["clients"], record["online"]) for record in found] == [([0, 2], 2)] * 2
    with pytest.raises(InputError, match="nobody is ever online"):
        history(tmp_path, f"{HEADER}\n0,1,0,0\n1,1,7,7\n2,1,24,0\n3,1,0,24\n")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("2,60", "7,60", "4.*is no client"),
        ("2,60,9,10\n", "", "client '2' has no row"),
        ("60", "-1", "4.*isn't a number from 0"),
        ("60", "slow", "4.*isn't a number"),
        ("60", "inf", "4.*isn't a number"),
        ("9,10", "9 am,10 am", "4.*isn't a number from 0 to 24"),
        ("9,10", "9,25", "4.*isn't a number from 0 to 24"),
        ("9,10", "9,", "4.*has no online_until"),
        ("9,10\n", "9,10\n02,,11,12\n", "5.*is no client. Did you mean '2'"),
        ("9,10\n", "9,10\n,,11,12\n", "5.*is blank"),
        ("online_from", "onlin_form", "'onlin_form' is unknown.*online_from"),
        ("latency_seconds", "ping", "'ping' is unknown"),
        ("until\n0,1800,22,1.5", "until,Time zone\n0,1800,22,1.5,CET", "'time zone' is unknown"),
        ("9,10\n", "9,10\n2,61,11,12\n", "5.*differs from an earlier row"),
        ("latency_seconds", "latency", "'latency' is unknown.*latency_seconds"),
    ],
)
def test_a_bad_trace_names_its_row(old, new, said, tmp_path):
    with pytest.raises(InputError, match=said):
        history(tmp_path, CLEAN.replace(old, new))


def test_hours_need_speeds_and_no_client_level_privacy(tmp_path):
    with pytest.raises(InputError, match="the clock would stand still"):
        history(tmp_path, "client,online_from,online_until\n0,1,2\n1,2,3\n2,3,4\n")
    with pytest.raises(InputError, match="decides who else takes part"):
        history(tmp_path, CLEAN, "privacy.clip=1 privacy.noise_multiplier=1")


def test_a_run_resumes_at_its_hour_unless_the_trace_has_changed(tmp_path):
    whole = history(tmp_path, CLEAN, "rounds=6")
    history(tmp_path, CLEAN, "rounds=2", out=tmp_path / "run")
    assert (
        untimed(resume(tmp_path / "run", ["rounds=6"], progress=False, **OBJECTS).history) == whole
    )
    (tmp_path / "t.csv").write_text(CLEAN.replace("60", "61"))
    with pytest.raises(InputError, match="trace"):
        resume(tmp_path / "run", ["rounds=7"], progress=False, **OBJECTS)


def test_the_generated_trace_has_nights_and_names_and_runs(cli):
    names = [f"=site {n}" for n in range(300)]
    rows = {"site": names * 2, "x": np.arange(600), "label": np.arange(600) % 2}
    pd.DataFrame(rows).to_csv("d.csv", index=False)
    Path("e.yaml").write_text("data: {source: csv, path: d.csv, client: site, test_fraction: 0}")
    words = ["e.yaml"]
    assert cli("trace", *words, "system.examples_per_second=0.01")[0] == 0
    table = pd.read_csv("trace.csv")
    assert set(table["client"]) == {f"'{name}" for name in names}

    def share(hour):
        since = (hour - table["online_from"]) % 24
        return (since < (table["online_until"] - table["online_from"]) % 24).sum() / 300

    assert share(3) > 0.9 and 0 < share(15) < 0.1
    status, output = cli("trace", *words)
    assert status == 2 and "already exists" in output
    words += ["system.trace=trace.csv", "cohort.size=2", "rounds=30", "execution.backend=inline"]
    words += ["monitor.report=false", "model.name=linear", "execution.engine=loop"]
    assert cli("run", *words, "algorithm.name=fedavg", "--out", "run")[0] == 0
    online = [record["online"] for record in records(Path("run"))]
    assert max(online) > 270 and min(online) < 100
