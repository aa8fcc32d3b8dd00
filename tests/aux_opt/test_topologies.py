"""Rounds on graphs and in hierarchies, held to the independent implementation and to the star."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from torch import nn

from aux_opt import Algorithm, Channel, Correction
from auxfed.network.topology import graphs
from auxfed.network.topology.mixing import Mixing
from paths import covering, thinned, traced_run
from reference import mlp_gradient
from reference_topologies import InHierarchy, OnGraph, metropolis
from support import clients, flat, run, seeded

FULL = "local.batch_size=full algorithm.probe_batch_size=full algorithm.a=1"
DATA = clients([2, 7, 4, 5, 3, 3, 6, 2, 8, 4, 3, 5])
MODEL = seeded(lambda: nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)))
ENGINES = {
    "in turn kernels": "execution.engine=batched execution.kernels=256-bit",
    "graph": "execution.engine=batched execution.kernels=pytorch",
    "loop": "execution.engine=loop",
}


def replayed(kind, engine, *words):
    result, taken = traced_run(FULL, ENGINES[engine], *words, model=MODEL, train=DATA)
    assert taken[engine.split()[-1]]
    data = [[column.numpy() for column in each.tensors] for each in DATA]
    gradient = mlp_gradient([p.shape for p in MODEL.parameters()])
    reference = kind(result.experiment, flat(MODEL).numpy(), data, gradient)
    for record in result.history:
        reference.play(record["round"], record["clients"])
    np.testing.assert_allclose(flat(result.model), reference.mean(), rtol=0, atol=1e-9)
    weights = reference.q if kind is OnGraph else reference.shares
    consensus = weights @ np.square(reference.x - reference.mean()).sum(1)
    recorded = [r["consensus"] for r in result.history if r["consensus"] is not None]
    assert recorded[-1] == pytest.approx(consensus, rel=1e-9)
    return result, reference


@pytest.mark.parametrize(
    "algorithm, topology, engine",
    covering(
        [
            "algorithm.name=fedavg outer.alpha=0.8",
            "algorithm.name=auxmom",
            "algorithm.name=gradient_tracking outer.alpha=0.8",
            "algorithm.name=fedavg outer.optimizer=momentum topology.gossip_rate=0.6",
            "algorithm.name=auxmom compression.update=topk compression.update.fraction=0.2",
            "algorithm.name=gradient_tracking compression.update=topk"
            " compression.update.fraction=0.2",
        ],
        [
            "ring system.dropout=0.3",
            "torus cohort.weighting=uniform",
            "exponential",
            "complete cohort.size=5",
        ],
        [*ENGINES],
    ),
)
def test_every_node_of_a_graph(algorithm, topology, engine):
    words = algorithm, f"topology={topology} rounds=5 execution.chunk_size=5"
    result, reference = replayed(OnGraph, engine, *words)
    found = [flat(result.client_model(client)) for client in range(len(DATA))]
    np.testing.assert_allclose(found, reference.x, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "algorithm, cohort, engine",
    covering(
        ["fedavg outer.optimizer=momentum", "auxmom", "mtgc", "mtgc outer.alpha=0.7"],
        ["all", "all system.dropout=0.3", "3", "2 system.dropout=0.6"],
        [*ENGINES],
    ),
)
def test_a_hierarchy(algorithm, cohort, engine):
    words = "topology=hierarchy topology.groups=3 topology.every=4 rounds=11 execution.chunk_size=5"
    replayed(InHierarchy, engine, f"algorithm.name={algorithm} cohort.size={cohort}", words)


def test_edge_servers_meet_though_no_client_answers():
    words = "topology=hierarchy topology.groups=3 topology.every=2 rounds=12 cohort.size=2"
    history = run(words, "system.dropout=0.6", model=MODEL, train=DATA).history
    pairs = zip(history[::2], history[1::2], strict=True)
    quiet = [meeting for before, meeting in pairs if before["clients"] and not meeting["clients"]]
    assert quiet and all(r["consensus"] == 0 < r["bytes_backhaul"] for r in quiet)


def test_a_rate_means_the_same_whether_or_not_the_update_travels_with_the_model():
    words, objects = "topology=ring topology.gossip_rate=0.2", {"model": MODEL, "train": DATA}
    one, two = (run(words, w, **objects) for w in ("", "outer.optimizer=momentum outer.beta=0"))
    torch.testing.assert_close(one.weights(3), two.weights(3), rtol=0, atol=1e-12)


def with_batch_norm():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))


@pytest.mark.parametrize(
    "algorithm, topology",
    covering(
        [
            *("fedavg", "auxmom", "auxmom algorithm.form=shared", "auxmom algorithm.form=moves"),
            *("fedavg outer.optimizer=yogi", "fedprox", "mime", "fedsam", "moon"),
            *("fednova local.steps=null local.epochs=1 local.batch_size=2", "fedcm", "target_only"),
            "fedavg local.optimizer=adam local.eps=1e-3 local.state=keep",
            "fedavg attack.kind=ipm attack.clients=[2]",
        ],
        ["complete", "hierarchy topology.groups=5", "hierarchy topology.groups=5 cohort.size=4"],
    ),
)
def test_a_complete_graph_and_a_hierarchy_that_always_meets_are_the_star(algorithm, topology):
    words, model = f"algorithm.name={algorithm} topology={topology}", seeded(with_batch_norm)
    found, star = (run(words, each, model=model, train=DATA) for each in ("", "topology=star"))
    torch.testing.assert_close(found.weights(), star.weights(), rtol=0, atol=1e-9)
    assert all(record["consensus"] < 1e-28 for record in found.history)


def test_each_node_keeps_its_own_statistics():
    model = seeded(lambda: nn.Sequential(nn.BatchNorm1d(5, momentum=0.5), nn.Linear(5, 3)))
    result = run(FULL, "algorithm.name=fedavg topology=ring local.steps=1", model=model, train=DATA)
    means, q = np.array([each.tensors[0].mean(0) for each in DATA]), np.array([*map(len, DATA)])
    ring = np.roll(np.eye(12, dtype=bool), 1, 0)
    w, expected = metropolis(ring | ring.T, q, range(12)), 0
    for _ in range(3):
        expected = w @ ((expected + means) / 2)
    found = [result.client_model(client)[0].running_mean for client in range(12)]
    np.testing.assert_allclose(found, expected, atol=1e-12)
    np.testing.assert_allclose(result.model[0].running_mean, q @ expected / q.sum(), atol=1e-12)


class Scatters(Algorithm):
    """The nodes move apart in round 1, and then only mix."""

    def send(self, message, clients, steps):
        return {"delta": steps.delta() * (clients.round == 1)}


def disagreement(words, nodes):
    objects = {"algorithm": Scatters(), "model": MODEL, "train": clients([3] * nodes)}
    history = run("local.steps=1 evaluation.every=99", words, **objects).history
    return np.array([record["consensus"] for record in history])


def test_a_rings_disagreement_falls_at_its_known_rate():
    before, after = disagreement("topology=ring rounds=30", 9)[-2:]
    assert (after / before) ** 0.5 == pytest.approx((1 + 2 * np.cos(2 * np.pi / 9)) / 3, rel=1e-9)


def test_the_exponential_graph_agrees_in_log_n_rounds():
    *_, before, after = disagreement("topology=exponential rounds=4", 16)
    assert before > 1e-5 and after < 1e-30


def final_gradients(algorithm, settings):
    """Returns ‖∇f‖ after a run of the algorithm on a strongly convex loss, and after FedAvg's."""
    objects = {"model": seeded(lambda: nn.Linear(5, 3)), "train": DATA[:6]}
    words = FULL, "local.weight_decay=2 local.lr=0.02 rounds=120 evaluation.every=120"
    words += ("evaluation.metrics=[grad_norm]", settings)
    runs = (run(*words, f"algorithm.name={name}", **objects) for name in (algorithm, "fedavg"))
    return [each.history[-1]["grad_norm"] for each in runs]


@pytest.mark.parametrize("settings", thinned(["", "system.dropout=0.2"], every=2))
def test_gradient_tracking_reaches_the_optimum_that_fedavg_misses(settings):
    tracked, plain = final_gradients("gradient_tracking", f"topology=ring {settings}")
    assert tracked < plain / 100


@pytest.mark.slow
def test_mtgc_ends_nearer_the_optimum_than_fedavg():
    corrected, plain = final_gradients(
        "mtgc", "topology=hierarchy topology.groups=2 topology.every=6"
    )
    assert corrected < plain / 2


@given(st.integers(2, 24), st.integers(0, 99))
def test_mixing_is_stochastic_and_keeps_the_mean_whoever_is_absent(n, seed):
    rng = np.random.default_rng(seed)
    edges = graphs.complete(n)
    graph = graphs.Graph.of(edges[rng.random(len(edges)) < rng.choice([0.2, 0.6, 1])])
    present = np.union1d(np.flatnonzero(rng.random(n) < 0.7), [0])
    q, links = np.exp(3 * rng.standard_normal(len(present))), graph.links(1, present)
    mixing = Mixing(present, q, graph.sources[links], graph.targets[links])
    units = dict(zip(present.tolist(), torch.eye(len(present)).double(), strict=True))
    w = torch.stack([*mixing(units.get)]).numpy()
    assert w.min() >= -1e-15
    np.testing.assert_allclose(w.sum(1), 1, atol=1e-12)
    np.testing.assert_allclose(q @ w, q, atol=1e-12 * q.max())


@given(st.integers(3, 30), st.integers(2, 29), st.integers(0, 9))
def test_a_random_graph_is_regular_and_connected(n, degree, seed):
    degree = min(degree, n - 1)
    degree -= n * degree % 2
    linked = np.zeros((n, n), int)
    edges = graphs.random_regular(n, degree, np.random.default_rng(seed))
    np.add.at(linked, tuple(np.concatenate([edges, edges[:, ::-1]]).T), 1)
    assert linked.max() == 1 and not linked.trace() and (linked.sum(1) == degree).all()
    assert connected_components(linked)[0] == 1


def test_a_random_graph_mixes_as_an_expander_does():
    linked = np.zeros((200, 200))
    linked[tuple(graphs.random_regular(200, 4, np.random.default_rng(0)).T)] = 1
    assert np.linalg.eigvalsh(linked + linked.T)[-2] < 2 * 3**0.5 + 0.1  # Friedman's bound


class Tracks(Algorithm):
    """Gradient tracking as a user would write it, with a channel of its own."""

    channels = {"delta": Channel(), "z": Channel("probe")}

    def start(self, x):
        return {("c", 0): torch.zeros_like(x)}

    def broadcast(self, state, x, target):
        return state, {"c": state["c", 0]}

    def correct(self, message, clients):
        return Correction(offset=message["c"])

    def send(self, message, clients, steps):
        return {"delta": steps.moves, "z": steps.delta() / (-clients.lr * steps.count[:, None])}

    def aggregate(self, state, received):
        self.context.record("node", self.context.node)
        state["c", 0] += received["z"] - received["own"]["z"]
        return state, received["delta"]


def test_a_users_hooks_run_on_each_node():
    words, objects = "topology=ring system.late_dropout=0.2", {"model": MODEL, "train": DATA}
    own = run(words, algorithm=Tracks(), **objects)
    built_in = run(words, "algorithm.name=gradient_tracking", **objects)
    torch.testing.assert_close(flat(own.model), flat(built_in.model), rtol=0, atol=1e-12)
    assert (
        own.history[0]["node"] == pytest.approx(np.mean(own.history[0]["clients"]))
        and not own.state
    )
