"""`auxfed flower` gives an app what Flower does, and records it."""

import io
import os
import re
import textwrap

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from auxfed.flower import project
from auxfed.flower.arrays import as_numpy
from auxfed.flower.wire import Packed
from flower_apps import QUICK, about, outcome, run_app, small_app, study
from support import ROOT, records, weights

SUMS = """
    from flwr.client import NumPyClient
    from flwr.server import ServerAppComponents, ServerConfig, strategy

    @client.train()
    def train(message, context):
        i, (x,) = context.node_config["partition-id"], message.content["arrays"].to_numpy_ndarrays()
        metrics = MetricRecord({"num-examples": i + 1, "loss": float(i)})
        return Message(RecordDict({"arrays": ArrayRecord([x + i]), "m": metrics}), reply_to=message)

    @server.main()
    def main(grid, context):
        FedAvg(fraction_evaluate=0).start(grid, ArrayRecord([np.zeros(1000)]), 2)

    class Older(NumPyClient):
        def __init__(self, context):
            self.i = context.node_config["partition-id"]
        def get_parameters(self, config):
            return [np.zeros(1000)]
        def fit(self, parameters, config):
            return [parameters[0] + self.i], self.i + 1, {"loss": float(self.i), "name": "text"}
"""
OLDER = """
    client = ClientApp(lambda context: Older(context).to_client())
    fedavg = strategy.FedAvg(fraction_evaluate=0)
    server = ServerApp(server_fn=lambda _: ServerAppComponents(None, ServerConfig(2), fedavg))
"""


@pytest.mark.parametrize("api", ["", OLDER], ids=["messages", "older"])
def test_fedavg_gives_the_weighted_mean_and_its_bytes_are_measured(cli, tmp_path, api):
    run_app(cli, small_app(tmp_path, SUMS + api), out := tmp_path / "run")
    mean = (0 * 1 + 1 * 2 + 2 * 3 + 3 * 4) / 10
    assert weights(out)["0"].tolist() == pytest.approx([2 * mean] * 1000)
    last = records(out)[-1]
    assert (last["round"], last["clients"], last["exchanges"]) == (2, [0, 1, 2, 3], 1)
    assert last["train/loss"] == pytest.approx(mean)
    assert 4 * 8000 < last["bytes_down"] < last["bytes_up"] < 4 * 8500
    assert about(out)["status"] == "finished" and not (out / "checkpoint").exists()


@pytest.mark.parametrize("api", ["app", "older", "secure"])
def test_the_seed_alone_decides_the_result(cli, tmp_path, api):
    app = study(tmp_path, api)
    for name, seed in {"one": 1, "again": 1, "other": 2}.items():
        run_app(cli, app, tmp_path / name, "--seed", seed, "rounds=2")
    one, again, other = (outcome(tmp_path / name) for name in ("one", "again", "other"))
    assert one[1] == again[1] != other[1]
    assert api == "secure" or one == again  # its keys' lengths vary
    assert [r["round"] for r in one[0] if {"server/loss", "evaluate/loss"} <= r.keys()] == [1, 2]
    assert about(tmp_path / "one")["initial_metrics"].keys() == {"server/loss"}


def test_mods_run_and_a_clients_state_lasts_in_memory_or_on_disk(cli, tmp_path):
    app = study(tmp_path)
    run_app(cli, app, tmp_path / "memory", "rounds=6")
    run_app(cli, app, tmp_path / "disk", "rounds=6", "execution.state_memory_gb=2e-6")
    assert outcome(tmp_path / "memory") == outcome(tmp_path / "disk")
    visits = np.zeros(4)
    for record in records(tmp_path / "disk"):
        visits[cohort := record["clients"]] += 1
        expected = np.average(visits[cohort], weights=np.add(cohort, 10))
        assert (record["train/visits"], record["train/stamp"]) == pytest.approx((expected, 7))


def test_states_beyond_the_budget_leave_memory(tmp_path):
    from auxfed.flower.store import States, Store

    states = States(store := Store(tmp_path / "store"), budget=2500)
    for client in range(10):
        states.put(client, Packed(b"h", [bytes([client]) * 1000]))
    assert store.names("state") == {str(client) for client in range(8)}
    assert [states.get(client).arrays[0][0] for client in range(10)] == [*range(10)]


def test_the_grid_copies_messages_and_keeps_their_order(cli, tmp_path):
    source = """
        SEEN = []

        @client.query("count")
        def count(message, context):
            total = context.state.get("total", {"sum": 0})["sum"] + message.content["c"]["add"]
            context.state["total"] = MetricRecord({"sum": total})
            message.content["c"]["add"] = 1000
            own = context.node_config
            assert context.node_id == message.metadata.dst_node_id and own["num-partitions"] == 4
            return answer(message, sum=total, seen=len(SEEN), client=own["partition-id"])

        @server.main()
        def main(grid, context):
            SEEN.append(1)
            nodes, config, ids = grid.get_node_ids(), ConfigRecord(), []
            for node, config["add"] in [(nodes[2], 1), (nodes[0], 2), (nodes[2], 4), (5, 8)]:
                ids += grid.push_messages([Message(RecordDict({"c": config}), node, "query.count")])
            last, rest = grid.pull_messages(ids[2:]), grid.pull_messages(ids)
            assert [r.metadata.reply_to_message_id for r in rest + last] == ids
            assert [r.metadata.src_node_id for r in rest] == [nodes[2], nodes[0]]
            print([[*reply.content["m"].values()] for reply in rest + last], config["add"])
    """
    printed = run_app(cli, small_app(tmp_path, source), tmp_path / "run")
    assert "[[1, 0, 2], [2, 0, 0], [5, 0, 2]] 8" in printed and "There is no node 5" in printed
    assert not (tmp_path / "run/model.safetensors").exists()


@pytest.mark.parametrize(
    ("exchanges", "counts"),
    [
        ("query query query", [1, 1, 1]),
        ("evaluate train evaluate train evaluate", [3, 2]),
        ("train.probe train evaluate train.probe train evaluate", [3, 3]),
        ("train:1 train:1 evaluate:1 train:2 train:2", [3, 2]),
    ],
)
def test_exchanges_are_grouped_into_rounds(cli, tmp_path, exchanges, counts):
    source = f"""
        for register in (client.query(), client.train(), client.train("probe"), client.evaluate()):
            register(lambda message, own: answer(message, i=own.node_config["partition-id"]))

        @server.main()
        def main(grid, context):
            for kind, _, group in (word.partition(":") for word in {exchanges!r}.split()):
                ask(grid, kind, group_id=group)
    """
    run_app(cli, small_app(tmp_path, source), out := tmp_path / "run")
    assert [record["exchanges"] for record in records(out)] == counts
    assert records(out)[-1][f"{exchanges.split()[-1].partition(':')[0]}/i"] == 1.5


def test_a_clients_exception_is_flowers_error_reply_and_changes_no_state(cli, tmp_path):
    source = """
        @client.query()
        def query(message, context):
            calls = context.state.setdefault("calls", MetricRecord({"n": 0}))
            calls["n"] += 1
            failure = [None, KeyError("gone"), SystemExit(3)][context.node_config["partition-id"]]
            if failure and message.metadata.group_id == "1":
                raise failure
            return answer(message, n=calls["n"])

        @server.main()
        def main(grid, context):
            errors = [reply.error for reply in ask(grid, group_id="1") if reply.has_error()]
            print([(error.code, error.reason) for error in errors])
            print([reply.content["m"]["n"] for reply in ask(grid, group_id="2")])
    """
    printed = run_app(cli, small_app(tmp_path, source), out := tmp_path / "run", clients=3)
    errors = [(2, "<class 'KeyError'>:<''gone''>"), (2, "<class 'SystemExit'>:<'3'>")]
    assert f"{errors}\n[2, 1, 1]" in printed
    assert [(r["failures"], r["clients"]) for r in records(out)] == [(2, [0]), (0, [0, 1, 2])]
    assert "raise failure" in about(out)["warnings"][0]


@pytest.mark.parametrize("api", ["app", "older"])
def test_a_strategy_goes_on_without_a_client_that_raises(cli, tmp_path, api):
    printed = run_app(cli, study(tmp_path, api), out := tmp_path / "run", "failing=1")
    assert f"{sum(r['failures'] for r in records(out))} of the clients' replies were" in printed
    assert all(
        len(r["clients"]) + r["failures"] == 3 and 1 not in r["clients"] for r in records(out)
    )


def test_a_run_in_which_nobody_trained_is_an_error(cli, tmp_path):
    source = SUMS.replace("x + i", "x + undefined")
    printed = run_app(cli, small_app(tmp_path, source), out := tmp_path / "run", status=2)
    assert re.search("error: Every client .* failed.*'undefined' is not defined", printed)
    assert about(out)["status"] == "untrained"


@pytest.mark.parametrize(
    ("api", "change"),
    [
        ("secure", ("    if client ==", "    if True or client ==")),
        ("older", ("def fit", "def fat")),
    ],
)
def test_replies_without_training_dont_count_as_training(cli, tmp_path, api, change):
    file = (app := study(tmp_path, api)) / "study/client.py"
    file.write_text(file.read_text().replace(*change))
    assert "asked to train failed" in run_app(cli, app, tmp_path / "run", "rounds=1", status=2)


def test_flowers_own_loop_decides_the_rounds(cli, tmp_path):
    source = """
        client.evaluate()(lambda message, context: answer(message, seen=1))

        class Picky(FedAvg):
            def configure_train(self, round, arrays, config, grid):
                ask(grid, "evaluate")
                return [] if round == 2 else super().configure_train(round, arrays, config, grid)

        @server.main()
        def main(grid, context):
            score = lambda round, arrays: MetricRecord({"round": round})
            Picky(fraction_evaluate=0).start(grid, ArrayRecord([np.zeros(1)]), 4, evaluate_fn=score)
            open("no/such/folder")
    """
    app = small_app(tmp_path, SUMS + textwrap.indent(textwrap.dedent(source), "    "))
    run_app(cli, app, out := tmp_path / "run", status=1)
    found = [(r["round"], r["server/round"], r["exchanges"]) for r in records(out)]
    assert found == [(1, 1, 2), (2, 2, 1), (3, 3, 2), (4, 4, 2)]
    assert weights(out)["0"].tolist() == pytest.approx([6])


def test_weights_that_an_app_has_left_behind_arent_called_its_model(cli, tmp_path):
    source = SUMS.replace(
        "1000)]), 2)",
        "1000)]), 2)\n        content = RecordDict({'arrays': ArrayRecord([np.ones(1)])})"
        "\n        grid.send_and_receive([Message(content, grid.get_node_ids()[0], 'train')])",
    )
    printed = run_app(cli, small_app(tmp_path, source), out := tmp_path / "run")
    assert [file.name for file in out.glob("*.safetensors")] == ["round-000002.safetensors"]
    assert len(records(out)) == 3 and "those of round 2" in printed


def test_weights_that_end_as_nan_are_a_divergence(cli, tmp_path):
    run_app(cli, small_app(tmp_path, SUMS.replace("x + i", "x + np.nan")), "run", status=3)
    assert about(tmp_path / "run")["status"] == "diverged"


def test_the_servers_exception_ends_the_run_with_its_traceback(cli, tmp_path):
    printed = run_app(cli, study(tmp_path), out := tmp_path / "run", "strategy=absent", status=1)
    assert "KeyError: 'absent'" in printed and "raised by the ServerApp" in printed
    assert about(out)["status"] == "failed"


CACHES = {
    "function": """
        @functools.cache
        def data(i):
            return torch.rand(1).item()
    """,
    "global": """
        DATA = None
        def data(i):
            global DATA
            if DATA is None:
                DATA = np.random.rand()
            return DATA
    """,
    "dictionary": """
        DATA = {}
        def data(i):
            if i in DATA:
                return DATA[i]
            DATA[i] = random.random()
            return DATA[i]
    """,
    "flag": """
        READY = False
        def fill():
            global DATA, READY
            DATA, READY = random.random(), True
        def data(i):
            if not READY:
                fill()
            return DATA
    """,
    "list": """
        DATA = []
        def data(i):
            if not DATA:
                DATA.extend(np.random.rand(4))
            return DATA[i]
    """,
    "slot": """
        DATA = {"all": None}
        def data(i):
            if DATA["all"] is None:
                DATA["all"] = random.random()
            return DATA["all"]
    """,
    "helper": """
        DATA = {}
        def fill(i):
            DATA[i] = random.random()
        def data(i):
            if i not in DATA:
                fill(i)
            return DATA[i]
    """,
    "attribute": """
        class Data:
            kept = None
        def data(i):
            Data.kept = Data.kept or random.random()
            return Data.kept
    """,
    "static": """
        class Data:
            @staticmethod
            @functools.cache
            def of(i):
                return random.random()
        def data(i):
            return Data.of(i)
    """,
    "none": """
        def data(i):
            return random.random()
    """,
}
DRAWING = """
        LOADED, TIMES = None, {}
        def load():
            global LOADED
            random.random()
            if LOADED is None:
                print("loading")
                LOADED = np.random.default_rng(0).random()

        @client.query()
        def query(message, context):
            load()
            cached = data(context.node_config["partition-id"])
            TIMES[len(TIMES)] = after = torch.rand(1).item() + np.random.rand() + random.random()
            return answer(message, cached=cached, after=after)

        @server.main()
        def main(grid, context):
            nodes = grid.get_node_ids()
            for order in (nodes[::ORDER], nodes):
                replies = sorted(ask(grid, nodes=order), key=lambda r: r.metadata.src_node_id)
                print("got", [reply.content["m"] for reply in replies])
"""


@pytest.mark.parametrize("cache", CACHES)
def test_what_a_client_draws_doesnt_depend_on_who_filled_a_cache(cli, tmp_path, cache):
    printed = []
    for order in (1, -1):
        (folder := tmp_path / str(order)).mkdir()
        app = small_app(folder, f"{CACHES[cache]}\n        ORDER = {order}{DRAWING}")
        printed.append(run_app(cli, app, folder / "run"))
    forwards, backwards = (re.findall("got .*", each) for each in printed)
    assert forwards == backwards and forwards[0] != forwards[1]
    assert printed[0].count("drawing from a global random generator") == (cache != "none")
    assert printed[0].count("loading") == (8 if "imported anew" in printed[0] else 1)
    assert ("imported anew" in printed[0]) == (cache in ("flag", "list", "slot", "attribute"))


def test_the_run_config_takes_overrides_of_its_own_types(cli, tmp_path):
    words = "local.lr=1e-2", 'note="x, y=1"', "verbose=true", "failing=inf", "rounds=1"
    run_app(cli, study(tmp_path), out := tmp_path / "run", *words)
    from auxfed.storage.folder import RunFolder

    assert RunFolder(out).flower_experiment().run_config == {
        "rounds": 1,
        "strategy": "fedavg",
        "failing": float("inf"),
        "note": "x, y=1",
        "verbose": True,
        "local.lr": 0.01,
    }
    read = project.Project.read(tmp_path / "app").parse
    assert read(["strategy=010", "note="])[0] == {"strategy": ["010"], "note": [""]}
    assert read(["strategy=a,'b,c'"])[0] == {"strategy": ["a", "b,c"]}


@pytest.mark.parametrize(
    ("file", "old", "new", "words", "cause"),
    [
        ("pyproject.toml", "clientapp", "other", "", 'needs clientapp = "module:attribute"'),
        ("pyproject.toml", "study.server", "study.gone", "", "no module 'study.gone'"),
        ("pyproject.toml", "client:app", "client:gone", "", "has no attribute 'gone'"),
        ("pyproject.toml", "client:app", "server:app", "", "is a ServerApp, and not a ClientApp"),
        ("pyproject.toml", "rounds = 3", "rounds = [3]", "", "rounds must be a number"),
        ("pyproject.toml", "rounds = 3", "rounds 3", "", "pyproject.toml: can't be read"),
        (
            "study/client.py",
            "import numpy",
            "import nump",
            "",
            "'nump'.*client.py.*installs nothing",
        ),
        ("study/task.py", "FEATURES = 300", "FEATURES = ", "", "task.py.*SyntaxError"),
        ("study/client.py", "flwr.client.mod", "flwr.mod", "", "another version of Flower"),
        ("study/server.py", '"fraction_train": 0.75', '"min_train_nodes": 9', "", "waits for 9"),
        ("", "", "", "local.lrr=1", "no such key. Did you mean 'local.lr'"),
        ("", "", "", "rounds=many", "rounds: expected a number"),
        ("", "", "", "note=c,d", "note: commas separate"),
        ("", "", "", "--run-config=rounds=1", "a word of its own: rounds=1"),
        ("", "", "", "seed=1", "Write --seed"),
        ("", "", "", "--seed=-1", "seed: expected greater"),
        ("", "", "", "--clients=2000000", "clients: expected less"),
        ("", "", "", "execution.engine=loop", "takes its own local steps"),
        ("", "", "", "execution.threads=1,2", "a sweep varies"),
    ],
)
def test_bad_input_exits_2_with_the_cause(cli, tmp_path, file, old, new, words, cause):
    app = study(tmp_path)
    if file:
        (app / file).write_text((app / file).read_text().replace(old, new))
    printed = run_app(cli, app, out := tmp_path / "run", *words.split(), status=2)
    assert re.search(f"error: .*{cause}", printed, re.DOTALL), printed
    assert not out.exists() or "waits" in cause


def test_the_older_api_doesnt_wait_for_clients_that_dont_exist(cli, tmp_path):
    printed = run_app(cli, study(tmp_path, "older"), tmp_path / "run", clients=1, status=2)
    assert "waits for 2 clients" in printed


def test_another_series_of_flower_or_a_folder_without_an_app_is_refused(cli, tmp_path, monkeypatch):
    assert "has no pyproject.toml" in run_app(cli, tmp_path, tmp_path / "run", status=2)
    monkeypatch.setattr(project, "version", lambda _: "1.4.2")
    assert "Flower 1.4.2 is installed" in run_app(cli, study(tmp_path), tmp_path / "run", status=2)


def test_a_pyproject_saved_on_windows_is_read(tmp_path):
    file = study(tmp_path) / "pyproject.toml"
    clean = project.Project.read(file)
    file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert project.Project.read(file.parent) == clean


def test_other_commands_say_what_a_flower_run_is(cli, tmp_path):
    run_app(cli, app := study(tmp_path), out := tmp_path / "run", "rounds=1")
    assert "already holds a run" in cli("flower", app, "--clients=4", "--out", out, *QUICK)[1]
    assert "has finished its 1 rounds" in cli("resume", out)[1]
    assert "Flower app's run" in cli("export", out, tmp_path / "export")[1]
    assert "use `auxfed flower`" in cli("sweep", app)[1]
    assert os.environ["FLWR_TELEMETRY_ENABLED"] == "0"


def test_the_manuals_app_gives_the_loss_of_the_other_programs(cli, tmp_path):
    printed = run_app(cli, ROOT / "examples/from_flower_or_pfl", tmp_path / "run", clients=5)
    stated = re.search("`test loss (.*?)`", (ROOT / "docs/move-from-flower-or-pfl.md").read_text())
    loss = re.search("test loss (.*)", printed)
    assert float(loss[1]) == pytest.approx(float(stated[1]), abs=2e-3)


_ARRAYS = arrays.arrays(
    arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.array_dtypes(),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
)


@given(_ARRAYS, st.booleans())
def test_an_array_is_read_as_numpy_reads_it(values, transposed):
    array = Array(values.T if transposed else values)
    expected, found = np.load(io.BytesIO(array.data)), as_numpy(array, memoryview(array.data))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes("A") == expected.tobytes("A") and found.flags.writeable
    assert np.isfortran(found) == np.isfortran(expected)


_NUMBERS = st.integers(-(2**63), 2**64 - 1), st.floats(allow_nan=False)


def _records(kind, *scalars):
    values = st.one_of(*scalars, *(st.lists(each, max_size=3) for each in scalars))
    return st.dictionaries(st.text(), values, max_size=3).map(kind)


@given(
    st.dictionaries(
        st.text(),
        _records(MetricRecord, *_NUMBERS)
        | _records(ConfigRecord, *_NUMBERS, st.booleans(), st.text(), st.binary())
        | st.lists(_ARRAYS, max_size=2).map(ArrayRecord),
        max_size=4,
    ).map(RecordDict)
)
def test_records_come_back_from_their_bytes_as_they_were(given):
    found = Packed.from_bytes(bytes(Packed.of(given))).records()
    assert repr([*found.items()]) == repr([*given.items()])
    assert [*map(type, found.values())] == [*map(type, given.values())]
