"""`aux_opt.flower` follows AuxMOM's equations, in the simulator and in a real deployment."""

import runpy
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from flwr.app import ArrayRecord, Context, Message, RecordDict
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from aux_opt.flower import AuxMOM, correction, probe_reply
from auxfed import Experiment, simulate
from auxfed.flower import nodes
from flower_apps import run_app, small_app
from support import ROOT, free_port, records, require, weights

EXAMPLE = ROOT / "examples/flower_auxmom"


def by_auxfed(rounds, a, alpha):
    """The weights that auxfed's own AuxMOM gives on the example's task."""
    task = runpy.run_path(EXAMPLE / "digits_task.py")
    experiment = Experiment(
        rounds=rounds,
        algorithm={"name": "auxmom", "a": a, "probe_batch_size": "full"},
        partition={"kind": "natural"},
        data={"test_fraction": 0},
        local={"steps": 20, "batch_size": "full", "lr": 0.2},
        outer={"alpha": alpha},
        execution={"backend": "inline", "engine": "loop"},
    )
    train = [TensorDataset(*task["examples"](client, 3)) for client in range(3)]
    return simulate(experiment, model=task["make_model"](), train=train, progress=False).weights()


@pytest.mark.parametrize(("a", "alpha"), [(1, 1), (0.7, 0.5)])
def test_the_example_matches_auxfeds_own_auxmom(cli, tmp_path, a, alpha):
    run_app(cli, EXAMPLE, tmp_path / "run", "rounds=4", f"a={a}", f"alpha={alpha}", clients=3)
    torch.testing.assert_close(weights(tmp_path / "run"), by_auxfed(4, a, alpha), rtol=0, atol=2e-6)


ABSENCES = {(1, 0): "train", (2, 1): "train", (2, 2): "probe", (4, 0): "train"}
ABSENCES |= {(3, client): "probe" for client in range(3)}
QUADRATICS = f"""
    from aux_opt.flower import AuxMOM, correction, probe_reply

    def receive(message, context, phase):
        i, round = context.node_config["partition-id"], int(message.metadata.group_id)
        assert {ABSENCES}.get((round, i)) != phase
        model = torch.nn.Linear(1, 1, bias=False).double()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        return model, i + 1, lambda: ((i + 1) * (model.weight - i) ** 2 / 2).sum().backward()

    @client.train("probe")
    def probe(message, context):
        model, examples, backward = receive(message, context, "probe")
        backward()
        return probe_reply(message, context, model, examples)

    @client.train()
    def train(message, context):
        model, examples, backward = receive(message, context, "train")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        correct = correction(message, context, model)
        for _ in range(3):
            optimizer.zero_grad()
            backward()
            correct()
            optimizer.step()
        reply = answer(message, **{{"num-examples": examples}})
        reply.content["arrays"] = ArrayRecord(model.state_dict())
        return reply

    @server.main()
    def main(grid, context):
        first = ArrayRecord({{"weight": torch.full((1, 1), 5.0).double()}})
        AuxMOM(a=0.6, alpha=0.8, fraction_evaluate=0).start(grid, first, 5)
"""


def test_clients_may_miss_the_probe_or_the_steps(cli, tmp_path):
    run_app(cli, small_app(tmp_path, QUADRATICS), out := tmp_path / "run", clients=3)

    def mean(values):
        return sum((i + 1) * v for i, v in values.items()) / sum(i + 1 for i in values)

    x, m = 5.0, {}
    for round in (1, 2, 4, 5):  # nobody answers in round 3
        g = {i: (i + 1) * (x - i) for i in range(3) if ABSENCES.get((round, i)) != "probe"}
        y = {i: x for i in g if (round, i) not in ABSENCES}
        for i in y:
            d = mean(g) - g[i]
            m[i] = 0.4 * m.get(i, d) + 0.6 * d
            for _ in range(3):
                y[i] -= 0.1 * ((i + 1) * (y[i] - i) + m[i])
        x += 0.8 * (mean(y) - x)
    assert weights(out)["weight"].item() == pytest.approx(x, abs=1e-12)
    assert [record["failures"] for record in records(out)] == [1, 2, 3, 1, 0]


@pytest.mark.parametrize(
    ("steps", "warning"),
    [
        ("correct(); optimizer.step()", None),
        ("optimizer.step()", "corrected no step"),
        ("optimizer.step(); correct()", "moved before the first correction"),
    ],
)
def test_a_correction_that_is_missing_or_late_is_pointed_out(cli, tmp_path, caplog, steps, warning):
    source = QUADRATICS.replace("correct()\n            optimizer.step()", steps)
    run_app(cli, small_app(tmp_path, source.replace(str(ABSENCES), "{}")), "run", clients=2)
    warned = [each for each in caplog.messages if each.startswith("AuxMOM")]
    assert {warning in each for each in warned} == ({True} if warning else set())


class Odd(nn.Module):
    """It has tied, frozen, unused and sparse weights."""

    def __init__(self):
        super().__init__()
        self.embed, self.unused = nn.Embedding(4, 3, sparse=True), nn.Linear(1, 1)
        self.first, self.frozen = nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)
        self.again = self.first

    def forward(self, x):
        return self.again(self.frozen(self.first(self.embed(x))))


def test_the_corrected_gradient_at_x_is_the_cohorts_for_any_parameters():
    from flwr.app import ConfigRecord

    nodes.enter_run()
    model, context = Odd(), Context(1, 2, {}, RecordDict(), {})

    def backward():
        model.zero_grad()
        cross_entropy(model(torch.tensor([0, 2])), torch.tensor([1, 0])).backward()

    def message(round, **records):
        settings = {"auxmom.round": ConfigRecord({"round": round, "a": 1.0})}
        return Message(RecordDict(settings | records), 2, "train")

    with pytest.raises(ValueError, match="backward"):
        probe_reply(message(1), context, model, 2)
    backward()
    g_i = probe_reply(message(1), context, model, 2).content["auxmom.gradient"]
    g_f = ArrayRecord({name: torch.full(array.shape, 0.5) for name, array in g_i.items()})
    with pytest.raises(ValueError, match="no probe of round 2"):
        correction(message(2, **{"auxmom.gradient": g_f}), context, model)
    correct = correction(message(1, **{"auxmom.gradient": g_f}), context, model)
    backward()
    correct()
    for parameter in model.parameters():
        expected = torch.full_like(parameter, 0.5) if parameter.requires_grad else None
        torch.testing.assert_close(parameter.grad, expected)
    with pytest.raises(ValueError, match="a must be above 0"):
        AuxMOM(a=0)


@pytest.mark.slow
def test_it_imports_neither_ray_nor_the_coordinator():
    code = "import sys, aux_opt.flower; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "flwr" in loaded and not {"ray", "auxfed", "auxfed_client"} & {*loaded}


@pytest.mark.slow
def test_a_superlink_and_three_supernodes_reach_auxfeds_weights(processes, tmp_path):
    links = [name for name, link in psutil.net_if_stats().items() if link.isup]
    require(links == ["lo"], "a network with only loopback, as .ci/run makes")
    address = f"127.0.0.1:{(port := free_port())}"

    def start(*words):
        (home := tmp_path / f"home-{len([*tmp_path.glob('home-*')])}").mkdir()
        (home / "config.toml").write_text(
            f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "{address}"\n'
            "insecure = true\n"
        )
        return processes.start(words, {"FLWR_HOME": str(home), "OMP_NUM_THREADS": "1"})

    def server(program, port, *words):
        return start(program, "--insecure", "--host=127.0.0.1", f"--port={port}", *words)

    link = server("flower-superlink", port, "--disable-runtime-dependency-installation")
    processes.await_output(link, "Uvicorn running")
    for client in range(3):
        config = f"--node-config=partition-id={client} num-partitions=3"
        server("flower-supernode", free_port(), f"--superlink={address}", config)
    app, saved = shutil.copytree(EXAMPLE, tmp_path / "app"), tmp_path / "weights.pt"
    config = f'rounds=2 alpha=0.5 save-to="{saved}"'
    assert start("flwr", "run", app, "here", "--stream", "--run-config", config).wait(400) == 0
    found, expected = dict(torch.load(saved)), by_auxfed(2, 0.7, 0.5)
    print("difference", max((found[name] - expected[name]).abs().max() for name in expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-6)
