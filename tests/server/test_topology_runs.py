"""Graphs and hierarchies as whole runs: their files, bills, scores, resumes and refusals."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from aux_opt import Algorithm
from auxfed import InputError, load, resume
from paths import thinned
from support import clients, experiment, flat, run, same_bits, seeded, untimed, weights

DATA = clients([8, 3, 5, 9, 4, 7])
OBJECTS = {"model": seeded(lambda: nn.Linear(5, 3)), "train": DATA}
MODEL = 18 * 8
"""In bytes."""
TIERS = "topology=hierarchy topology.groups=2 topology.every=2"
RING = "source,target\n0,1\n1,2\n2,3\n3,4\n4,5\n5,0\n"


def edge_file(folder, text):
    (folder / "edges.csv").write_bytes(text.encode())
    return f"topology=file topology.path={folder / 'edges.csv'}"


def column(result, name):
    return [record[name] for record in result.history]


@pytest.mark.parametrize(
    "settings, links, vectors, exchanges",
    [
        ("algorithm.name=fedavg topology=ring", 12, 1, 1),
        ("algorithm.name=fedavg topology=exponential", 6, 1, 1),
        ("algorithm.name=auxmom topology=torus", 18, 2, 2),
        ("algorithm.name=gradient_tracking topology=complete", 30, 2, 1),
        ("algorithm.name=fedavg topology=random outer.optimizer=nesterov", 24, 2, 1),
    ],
)
def test_each_link_is_billed(settings, links, vectors, exchanges):
    (record,) = run(settings, "rounds=1", **OBJECTS).history
    assert (record["links"], record["bytes_peer"]) == (links, links * vectors * MODEL)
    assert (record["bytes_up"], record["bytes_down"], record["exchanges"]) == (0, 0, exchanges)


def test_a_link_that_was_down_catches_up_with_the_compressed_changes():
    words = "algorithm.name=fedavg topology=ring compression.update=sign system.dropout=0.4"
    missed, change = np.zeros((6, 2)), 3 + 8  # 18 signs and a scale
    for record in run(words, "rounds=12", **OBJECTS).history:
        here = np.isin(np.arange(6), record["clients"])[:, None]
        used = here & np.hstack([np.roll(here, 1), np.roll(here, -1)])
        missed += here
        assert record["bytes_peer"] == (change * missed[used]).sum()
        assert record["bytes_saved"] == MODEL * used.sum() - record["bytes_peer"]
        missed[used] = 0


def test_a_round_waits_for_the_slowest_work_and_link(tmp_path):
    words = "algorithm.name=fedavg rounds=1 local.batch_size=full system.examples_per_second=1"
    words += " system.speed_spread=0 system.link_spread=0 system.upload_mbps=0.001"
    rows = "".join(f"0,{client},,\n" for client in (1, 2, 3, 4))
    hub = f"source,target,mbps,latency_seconds\n{rows}"
    shared = 3 * 8 + 4 * MODEL * 8e-6 / 0.001  # client 0's steps, and a quarter of its upload
    own = 3 * 7 + 9 + MODEL * 8e-6 / 0.0001  # client 5's steps, and its link
    for last, seconds in [("4,5,,", shared), ("4,5,0.0001,9", own)]:
        result = run(words, edge_file(tmp_path, hub + last), **OBJECTS)
        assert column(result, "simulated_seconds") == [pytest.approx(seconds)]


def test_the_backhaul_is_billed_when_the_edge_servers_meet():
    words = f"{TIERS} rounds=2 topology.backhaul_mbps=0.001 topology.backhaul_latency_seconds=2"
    plain = run(words, "algorithm.name=fedavg", **OBJECTS)
    assert column(plain, "bytes_backhaul") == [0, 2 * 2 * MODEL]
    assert column(plain, "bytes_up") == column(plain, "bytes_down") == [6 * MODEL] * 2
    assert column(plain, "simulated_seconds") == [0, pytest.approx(2 + 2 * MODEL * 8e-6 / 0.001)]
    assert column(run(words, **OBJECTS), "bytes_backhaul") == [0, 2 * 2 * 2 * MODEL]
    mtgc = run(words, "algorithm.name=mtgc rounds=9 system.budget_seconds=1", **OBJECTS)
    assert column(mtgc, "exchanges") == [1, 2]
    assert column(mtgc, "bytes_down") == [2 * 6 * MODEL, 6 * MODEL]


def with_batch_norm():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))


RESUMED = [
    "topology=ring algorithm.name=gradient_tracking compression.update=qsgd"
    " compression.update.bits=4 outer.optimizer=adam execution.state_memory_gb=1e-6",
    f"{TIERS} algorithm.name=mtgc outer.optimizer=nesterov compression.update=sign"
    " compression.update.error_feedback=true",
    "topology=exponential algorithm.form=shared compression.probe=sign cohort.size=4",
    "topology=random topology.degree=3 local.momentum=0.5 local.state=keep",
    f"{TIERS} algorithm.name=fedcm model.personal=3.* cohort.size=2",
]


@pytest.mark.parametrize("settings", [*RESUMED[:2], *thinned(RESUMED[2:], every=9)])
def test_it_resumes_exactly(settings, tmp_path):
    objects = {"model": seeded(with_batch_norm), "train": DATA, "test": clients([20])[0]}
    settings += " system.dropout=0.3 system.late_dropout=0.1 system.upload_mbps=1"
    whole = run(settings, "rounds=7", **objects)
    run(settings, "rounds=1", out=tmp_path, **objects)
    resume(tmp_path, ["rounds=3"], progress=False, **objects)
    resumed = resume(tmp_path, ["rounds=7"], progress=False, **objects)
    assert untimed(resumed.history) == untimed(whole.history)
    for client in range(6):
        assert same_bits(resumed.weights(client), whole.weights(client))
        assert same_bits(load(tmp_path).weights(client), whole.weights(client))


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.parametrize("settings", [*RESUMED[:2], "aggregation.secure=true"])
def test_rays_workers_give_the_same_bits(settings, running_ray):
    model = seeded(lambda: nn.Sequential(nn.Linear(5, 40000), nn.Tanh(), nn.Linear(40000, 3)))
    words, objects = f"{settings} execution.chunk_size=3", {"model": model, "train": DATA}
    on_ray = run(words, "execution.backend=ray execution.workers=2", **objects)
    assert same_bits(on_ray.model, run(words, **objects).model)


def test_each_node_is_scored_with_its_own_model():
    tests = clients([9] * 6, seed=1)
    result = run("topology=ring algorithm.name=fedavg", **OBJECTS, test=tests)
    losses = [
        nn.functional.cross_entropy(result.client_model(i)(own.tensors[0]), own.tensors[1]).item()
        for i, own in enumerate(tests)
    ]
    np.testing.assert_allclose(result.clients()["test_loss"], losses, rtol=1e-9)
    assert result.history[-1]["personal_loss"] == pytest.approx(np.mean(losses))
    assert result.history[-1]["personal_loss"] != pytest.approx(result.history[-1]["test_loss"])


def test_nodes_without_tests_of_their_own_share_the_test_set():
    inputs, label = DATA[0][0]
    test = TensorDataset(inputs.expand(12, -1), label.expand(12))
    result = run("topology=ring", **OBJECTS, test=test)
    losses = [nn.functional.cross_entropy(result.client_model(i)(inputs), label) for i in range(6)]
    np.testing.assert_allclose(result.clients()["test_loss"], torch.stack(losses).detach(), 1e-9)


def test_a_node_that_never_took_part_has_the_first_model_even_in_the_best_round():
    words = "topology=ring cohort.size=2 rounds=2 data.validation_fraction=0.3 local.lr=9"
    result = run(words, "evaluation.select=loss algorithm.name=fedavg", **OBJECTS)
    idle = min({*range(6)}.difference(*column(result, "clients")))
    assert result.best_round == 1
    for best in (False, True):
        assert flat(result.client_model(idle, best=best)).equal(flat(OBJECTS["model"]))


def test_example_level_privacy_goes_with_a_graph():
    words = "privacy.level=example privacy.clip=0.5 privacy.probe_clip=1 local.batch_size=full"
    quiet = f"{words} privacy.noise_multiplier=0 algorithm.probe_batch_size=full"
    peers, star = (run(quiet, each, **OBJECTS) for each in ("topology=complete", ""))
    torch.testing.assert_close(flat(peers.model), flat(star.model), rtol=0, atol=1e-9)
    noisy = f"{words} privacy.noise_multiplier=2"
    peers, star = (run(noisy, each, **OBJECTS) for each in ("topology=ring", ""))
    assert column(peers, "epsilon") == column(star, "epsilon")


@pytest.mark.parametrize(
    "text",
    [
        RING,
        "\ufeffTarget;Source;Note\r\n1;0;a\r\n2;1;\r\n\r\n2;3;b\r\n4;3;\r\n5;4;\r\n0;5;\r\n",
        RING.replace(",", " ") + "1 0\n3 3\n",  # an edge again, and one from a node to itself
    ],
)
def test_a_file_of_a_rings_edges_is_the_ring(text, tmp_path):
    listed = run(edge_file(tmp_path, text), **OBJECTS)
    assert same_bits(listed.model, run("topology=ring", **OBJECTS).model)


def test_clients_go_by_name_in_edges_and_in_groups(tmp_path):
    objects = OBJECTS | {"train": dict(zip("abcdef", DATA, strict=True))}
    named = RING.translate(str.maketrans("012345", "abcdef"))
    listed = run(edge_file(tmp_path, named), **objects)
    assert same_bits(listed.model, run("topology=ring", **objects).model)
    listed = run(TIERS, "topology.groups=[[a,b,c],[f,e,3]]", **objects)
    assert same_bits(listed.model, run(TIERS, **objects).model)


@pytest.mark.parametrize(
    "text, message",
    [
        ("source,target\n0,1\n1,2\n3,4\n4,5\n", "in 2 pieces.* from client 0 to client 3"),
        (RING + "5,6\n", "row 8, column 'target': '6' is no client"),
        (RING + "5,\n", "row 8, column 'target': '' is no client"),
        (RING.removeprefix("source,target\n"), "names the columns source and target"),
        ("source,target,weight\n0,1,0.5\n", "a column 'weight'"),
        ("source,target,mbps\n0,1,5\n1,0,6\n", "row 3, column 'mbps'.* differs"),
        ("source,target,mbps\n0,1,0\n", "row 2, column 'mbps'.* isn't a number from"),
    ],
)
def test_a_wrong_file_of_edges_is_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run(edge_file(tmp_path, text), out=tmp_path / "run", **OBJECTS)
    assert not (tmp_path / "run").exists()


def test_a_run_cannot_go_on_with_other_edges(tmp_path):
    run(edge_file(tmp_path, RING), out=tmp_path / "run", **OBJECTS)
    edge_file(tmp_path, RING + "0,3\n")
    with pytest.raises(InputError, match=r"topology\.path has changed"):
        resume(tmp_path / "run", ["rounds=4"], progress=False, **OBJECTS)


@pytest.mark.parametrize(
    "settings, message",
    [
        ("topology=file", "topology.path"),
        ("topology=hierarchy", "topology.groups"),
        ("topology.every=2", "no effect unless you set topology.kind"),
        ("topology=random topology.degree=6", "can't each have 6 neighbours"),
        ("topology=torus partition.min_examples=4", "5 clients can train, which is a prime"),
        (f"{TIERS} topology.groups=7", "only 6 clients can train"),
        (f"{TIERS} topology.groups=[[0,1,2],[3,4]]", "client 5 is in no group"),
        (f"{TIERS} topology.groups=[[0,1,2],[2,3,4,5]]", "it has 2 twice"),
        (f"{TIERS} topology.groups=[[0,1,2],[3,4,5,6]]", "6 isn't one of the clients"),
        ("algorithm.name=gradient_tracking", "needs a graph"),
        ("algorithm.name=mtgc topology=ring", "needs topology.kind: hierarchy"),
        ("topology=ring algorithm.name=gradient_tracking local.epochs=1", "Set local.steps"),
        ("topology=ring algorithm.name=ditto", "a second model on each client"),
        ("topology=ring algorithm.name=feddyn", "a running sum over all the clients"),
        (f"{TIERS} algorithm.name=scaffold", "Use gradient_tracking on a graph, mtgc"),
        ("topology=ring system.budget_seconds=9", "needs a clock"),
        ("topology=ring algorithm.name=auxmvr", "at other points"),
        ("topology=ring aggregation.rule=median", "a robust rule"),
        ("topology=ring compression.broadcast=sign", "a compressed broadcast .* a graph"),
        (f"{TIERS} algorithm.name=ifca", "the usual round"),
        (f"{TIERS} privacy.clip=1 privacy.epsilon=1", "client-level privacy"),
    ],
)
def test_what_has_no_meaning_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        run(settings, **OBJECTS)


@pytest.mark.parametrize(
    "settings, warning",
    [(f"{TIERS} topology.every=4", "never meet"), ("topology=ring cohort.size=2", "train alone")],
)
def test_nodes_that_hardly_talk_are_warned_of(settings, warning):
    assert warning in run(settings, **OBJECTS).warnings[0]


def test_a_bare_kind_leaves_the_other_keys():
    assert experiment("topology.degree=2 topology=random").topology.degree == 2
    assert experiment("topology=random topology.degree=2").topology.kind == "random"


def test_a_graph_exports_its_mean_model_or_a_nodes(cli, tmp_path):
    result = run("topology=ring", out=tmp_path / "run", **OBJECTS)
    assert cli("export", "run", "mean")[0] == cli("export", "run", "node", "--client", "2")[0] == 0
    assert same_bits(weights(tmp_path / "mean"), result.weights())
    assert same_bits(load_file(tmp_path / "node/client-2.safetensors"), result.weights(2))


class Sums(Algorithm):
    def aggregate(self, state, received):
        return state, received["share"] * received["delta"]


class ReadsLosses(Algorithm):
    def aggregate(self, state, received):
        return state, received["delta"] * max(self.context.losses.values())


@pytest.mark.parametrize(
    "algorithm, message", [(Sums(), "would drift"), (ReadsLosses(), "has no context.losses")]
)
def test_what_a_node_cannot_know_is_refused(algorithm, message):
    with pytest.raises(InputError, match=message):
        run(TIERS, algorithm=algorithm, **OBJECTS)


class Remembers(Algorithm):
    def aggregate(self, state, received):
        self.last = getattr(self, "last", 0) + received["delta"]
        return state, self.last


def test_one_node_cannot_leave_anything_on_self_for_another():
    with pytest.raises(InputError, match=r"left in self\.last"):
        run("topology=ring", algorithm=Remembers(), **OBJECTS)
