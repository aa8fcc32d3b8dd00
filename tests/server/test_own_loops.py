"""`train_client`, `personalise` and `predict`: hooks in plain PyTorch, on one client."""

import copy
import runpy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from aux_opt import Algorithm, Channel
from aux_opt.algorithms.scaffold import Scaffold
from auxfed import InputError, load, resume
from paths import thinned
from support import ROOT, clients, flat, run, same_bits, seeded, untimed

MODEL = seeded(lambda: nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)))
DATA, SHARES = clients([6, 9, 4]), torch.tensor([6, 9, 4]).double() / 19
OBJECTS = {"model": MODEL, "train": DATA}
Balanced = runpy.run_path(ROOT / "examples/own_algorithm/plain.py")["Balanced"]


def algorithm(base=Algorithm, **members):
    return type("Own", (base,), members)()


def with_sgd(self, model, loader, client, message):
    optimizer = torch.optim.SGD(model.parameters(), client.lr)
    for inputs, targets in loader:
        optimizer.zero_grad()
        client.loss(inputs, targets).backward()
        optimizer.step()


def with_client_step(self, model, loader, client, message):
    for inputs, targets in loader:
        client.step(client.loss(inputs, targets))


def assert_alike(a, b):
    for client in range(len(DATA)):
        models = (each.client_model(client).state_dict() for each in (a, b))
        torch.testing.assert_close(*models, rtol=0, atol=1e-12)
    for first, second in zip(untimed(a.history), untimed(b.history), strict=True):
        assert first.pop("clients") == second.pop("clients")
        assert first == pytest.approx(second, abs=1e-12)


FEATURES = [
    "model.personal=1.* cohort.size=2",
    "compression.update.kind=topk compression.update.fraction=0.3",
    "aggregation.rule=median attack.kind=sign_flip attack.clients=[1]",
    "asynchrony.concurrency=2 asynchrony.buffer=3 system.examples_per_second=9",
    "system.examples_per_second=9 system.deadline_seconds=1.2",
]


@pytest.mark.parametrize("words", thinned(FEATURES, every=2))
def test_a_loop_of_sgd_is_fedavg_with_any_feature(words):
    layers = nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 3)
    objects = {"model": nn.Sequential(*layers).double(), "train": DATA}
    words += " local.batch_size=3 local.sampling=replacement"
    own = run(words, algorithm=algorithm(train_client=with_sgd), **objects)
    assert_alike(own, run(words, "algorithm.name=fedavg", **objects))


def test_a_loop_is_clipped_under_client_level_privacy():
    words = "privacy.clip=0.01 privacy.noise_multiplier=0 cohort.size=3"
    own = run(words, algorithm=algorithm(train_client=with_sgd), **OBJECTS)
    assert_alike(own, run(words, "algorithm.name=fedavg", **OBJECTS))
    assert own.history[0]["clipped_fraction"] == 1


def test_client_step_has_the_local_optimizer_and_the_correction():
    words = "local.momentum=0.5 local.state=keep local.clip=0.5 local.weight_decay=0.1"
    own = run(words, algorithm=algorithm(Scaffold, train_client=with_client_step), **OBJECTS)
    assert_alike(own, run(words, "algorithm.name=scaffold", **OBJECTS))


def test_the_example_keeps_a_state_that_it_never_declared(tmp_path):
    words = "local.steps=2 local.batch_size=full local.lr=0.01"
    run(words, "rounds=1", algorithm=Balanced(), out=tmp_path, **OBJECTS)
    found = resume(tmp_path, ["rounds=2"], algorithm=Balanced(), progress=False, **OBJECTS)
    x = flat(MODEL)
    for earlier in (0, 2):
        trained = []
        for inputs, targets in (each.tensors for each in DATA):
            model = copy.deepcopy(MODEL)
            nn.utils.vector_to_parameters(x.clone(), model.parameters())
            optimizer = torch.optim.RMSprop(model.parameters(), 0.01)
            for step in (1, 2):
                seen = 1 + (earlier + step) * targets.bincount(minlength=3)
                optimizer.zero_grad()
                cross_entropy(model(inputs) + (seen / seen.sum()).log(), targets).backward()
                optimizer.step()
            trained.append(flat(model))
        x = SHARES @ torch.stack(trained)
    torch.testing.assert_close(flat(found.model), x, rtol=0, atol=1e-9)


class Grows(Algorithm):
    """Keeps a state that changes its shape and its names, and sends how long it has become."""

    channels = {"delta": Channel(), "length": Channel("number")}

    def train_client(self, model, loader, client, message):
        past = client.state.pop(f"visit {client.round - client.last_seen}", torch.zeros(0).bool())
        client.state[f"visit {client.round}"] = now = torch.cat([past, torch.ones(1).bool()])
        assert len(client.state) == 1 and now.dtype == torch.bool
        return {"length": now.sum()}

    def aggregate(self, state, received):
        return {"length": received["length"]}, None


@pytest.mark.parametrize(
    "words",
    [
        "execution.state_memory_gb=1e-9",
        pytest.param("execution.backend=ray", marks=[pytest.mark.ray, pytest.mark.slow]),
    ],
)
def test_a_clients_state_may_change_its_shape_and_names(words, tmp_path):
    words += " cohort.size=2 cohort.weighting=uniform"
    run(words, algorithm=Grows(), out=tmp_path, **OBJECTS)
    result = resume(tmp_path, ["rounds=6"], algorithm=Grows(), progress=False, **OBJECTS)
    visits = [client for record in result.history for client in record["clients"]]
    expected = sum(map(visits.count, result.history[-1]["clients"])) / 2
    assert result.state["length"] == load(tmp_path).state["length"] == expected


def test_what_a_loop_does_to_its_model_reaches_no_other_client():
    def train_client(self, model, loader, client, message):
        if client.id == 1:
            model[0].requires_grad_(False)
            model[2].register_forward_hook(lambda _, __, output: 0 * output)
            model[2].bias.register_hook(torch.zeros_like)
        with_sgd(self, model, loader, client, message)

    def send(self, message, clients, steps):
        return {"delta": steps.moves.scaled((torch.tensor(clients.ids) != 1).double())}

    own = run(algorithm=algorithm(train_client=train_client), **OBJECTS)
    expected = run(algorithm=algorithm(send=send), **OBJECTS)
    torch.testing.assert_close(flat(own.model), flat(expected.model), rtol=0, atol=1e-12)


def test_a_client_is_scored_on_what_personalise_and_predict_make():
    def personalise(self, model, loader, client, state):
        client.load(client.weights() * client.id)

    def predict(self, model, inputs, client, state):
        return model(inputs).flip(1)

    test, own = clients([2, 3, 4], seed=1), algorithm(personalise=personalise, predict=predict)
    result = run(algorithm=own, test=test, **OBJECTS)
    assert same_bits(result.model, run("algorithm.name=fedavg", **OBJECTS).model)
    for client, loss in enumerate(result.clients()["test_loss"]):
        model, (inputs, targets) = copy.deepcopy(result.model), test[client].tensors
        nn.utils.vector_to_parameters(client * flat(model), model.parameters())
        assert loss == pytest.approx(cross_entropy(model(inputs).flip(1), targets).item())


def test_first_values_from_other_first_weights_are_refused_on_resuming(tmp_path):
    class Anchored(Algorithm):
        def start(self, x):
            self.client_state = {"anchor": x}
            return {}

    run(algorithm=Anchored(), out=tmp_path, **OBJECTS)
    other = copy.deepcopy(MODEL)
    other[0].reset_parameters()
    with pytest.raises(InputError, match="start makes tensors from the first weights"):
        resume(tmp_path, algorithm=Anchored(), model=other, train=DATA)


SLIPS = {
    "train_client": [
        ("return {'other': client.x}", "gives 'other', and the channels are"),
        ("return {'delta': client.x[1:]}", r"shape [39], not [38]"),
        ("return {'delta': 1.0}", "not float"),
        ("return 0.3", "must be a dictionary"),
        ("client.state['n'] = 3", "'n' is a int"),
    ],
    "personalise": [("client.load(client.x[1:])", "client.load takes")],
    "predict": [("return model(loader).argmax(1)", "like the model")],
}


@pytest.mark.parametrize(
    ("hook", "line", "said"), [(hook, *each) for hook in SLIPS for each in SLIPS[hook]]
)
def test_a_slip_exits_2_and_names_the_hook(hook, line, said, cli, tmp_path):
    source = f"class Own(Algorithm):\n  def {hook}(self, model, loader, client, message): {line}"
    (tmp_path / "slip.py").write_text(f"from aux_opt import Algorithm\n{source}")
    words = f"code={tmp_path} algorithm.name=slip:Own rounds=1 local.steps=1 model.name=linear"
    words += " data.source=synthetic data.args.clients=2 data.args.features=12"
    words += " data.args.classes=3 execution.backend=inline execution.engine=loop"
    status, output = cli("run", *words.split())
    assert status == 2 and f"In the algorithm's {hook}," in output and said in output
