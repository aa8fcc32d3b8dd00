"""What a user's algorithm keeps, on the coordinator and on clients, and what it may not."""

import runpy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from aux_opt import Algorithm, Probe
from auxfed import InputError, resume
from support import ROOT, clients, flat, run, same_bits, seeded, untimed

MODEL, DATA = seeded(lambda: nn.Linear(5, 3)), clients([6, 9, 4])
OBJECTS = {"model": MODEL, "train": DATA, "test": DATA}
Hypernetwork = runpy.run_path(ROOT / "examples/own_algorithm/rounds.py")["Hypernetwork"]


def algorithm(**members):
    return type("Own", (Algorithm,), members)()


def test_a_network_and_its_optimizer_on_the_coordinator_match_plain_pytorch():
    first = run("rounds=1", algorithm=algorithm(start=Hypernetwork.start), **OBJECTS).state
    maker = nn.Sequential(nn.Embedding(3, 8), nn.Linear(8, 18)).double()
    maker.load_state_dict({name: first[f"maker.{name}"] for name in maker.state_dict()})
    adam = torch.optim.Adam(maker.parameters(), 0.003)
    result = run("local.steps=1 local.batch_size=full", algorithm=Hypernetwork(), **OBJECTS)
    for _ in result.history:
        adam.zero_grad()
        for client, (inputs, targets) in enumerate(each.tensors for each in DATA):
            w = maker(torch.tensor(client))
            logits = inputs @ w[:15].view(3, 5).T + w[15:]
            (0.05 * nn.functional.cross_entropy(logits, targets)).backward()
        adam.step()
    for name, value in maker.state_dict().items():
        torch.testing.assert_close(result.state[f"maker.{name}"], value, rtol=0, atol=1e-11)
    assert result.history[0]["bytes_down"] == result.history[0]["bytes_up"] == 3 * 18 * 8


@pytest.mark.parametrize(
    "backend", ["inline", pytest.param("ray", marks=[pytest.mark.ray, pytest.mark.slow])]
)
def test_they_resume_exactly_on_any_backend(backend, tmp_path):
    words = f"code={ROOT}/examples/own_algorithm algorithm.name=rounds:Hypernetwork cohort.size=2"
    whole = run(words, "rounds=4", **OBJECTS)
    run(words, f"rounds=2 execution.backend={backend}", out=tmp_path, **OBJECTS)
    again = resume(tmp_path, ["rounds=4"], progress=False, **OBJECTS)
    assert same_bits(whole.state, again.state)
    assert untimed(whole.history)[-1] == untimed(again.history)[-1]


@pytest.mark.filterwarnings("ignore:Seems like")  # a copied optimizer lacks its schedule's mark
def test_hooks_keep_a_module_with_an_optimizer_and_its_schedule():
    def start(self, x):
        scale = nn.Linear(1, 1, bias=False).double()
        nn.init.zeros_(scale.weight)
        sgd = torch.optim.SGD(scale.parameters(), 1)
        return {"scale": scale, "sgd": sgd, "halve": torch.optim.lr_scheduler.StepLR(sgd, 2, 0.5)}

    def aggregate(self, state, received):
        state["scale"].weight.sum().backward()
        state["sgd"].step()
        state["halve"].step()
        return state, received["delta"]

    own = algorithm(start=start, aggregate=aggregate, probe=Probe())
    assert run("rounds=5", algorithm=own, **OBJECTS).state["scale.weight"] == -3.25


class OnSelf(Algorithm):
    def start(self, x):
        self.part, self.box = nn.Linear(1, 1).double(), SimpleNamespace(round=0)
        return {}


def stepped(self, state, received):
    self.part.weight.data += 1
    return state, received["delta"] * self.part.weight.item()


def changed(self, state, received):
    self.part.weight.data.fill_(self.context.round)
    self.box.round = self.count = self.context.round
    return state, received["delta"]


def scaling_by(read):
    return lambda self, model, inputs, client, state: model(inputs) * read(self)


@pytest.mark.parametrize(
    ("members", "name"),
    [
        ({"aggregate": stepped}, "part"),
        ({"aggregate": changed, "predict": scaling_by(lambda s: s.part.weight)}, "part"),
        ({"aggregate": changed, "predict": scaling_by(lambda s: s.box.round)}, "box"),
        ({"aggregate": changed, "predict": scaling_by(lambda s: s.count)}, "count"),
    ],
)
def test_what_is_left_inside_an_attribute_reaches_no_result_and_no_score(members, name):
    with pytest.raises(InputError, match=rf"depends on what a hook left in .*self\.{name}\b"):
        run(algorithm=type("Own", (OnSelf,), members)(), **OBJECTS)


def test_a_scratch_module_and_a_log_in_a_scoring_hook_are_harmless():
    class Scratch(OnSelf):
        aggregate = changed

        def __init__(self):
            self.seen = []

        def predict(self, model, inputs, client, state):
            self.seen.append(client.id)
            return model(inputs)

    found, plain = (run(algorithm=each, **OBJECTS) for each in (Scratch(), Algorithm()))
    assert same_bits(found.model, plain.model)


def keeping(**values):
    return algorithm(aggregate=lambda self, state, received: (values["state"], received["delta"]))


@pytest.mark.parametrize(
    ("own", "said"),
    [
        (keeping(state={1: torch.ones(1), "1": torch.ones(1)}), "print alike"),
        (keeping(state={frozenset([1]): torch.ones(1)}), "can't have the key frozenset"),
        (keeping(state={"z": torch.ones(1, dtype=torch.complex128)}), "view_as_real"),
        (keeping(state={"z": torch.eye(2).to_sparse()}), "Make it dense"),
        (algorithm(round=lambda s, state, net: state.update(m=MODEL) or state), "`start` returns"),
        (algorithm(round=lambda s, state, net: setattr(state, "m", 1)), "outlast the round"),
        (algorithm(personalise=lambda s, model, *_: nn.Linear(5, 3)), "personalise.* nothing"),
        (
            algorithm(
                client_state={"n": torch.tensor(0)},
                train_client=lambda s, m, b, client, _: client.state.update(n=torch.tensor(0.5)),
            ),
            "train_client.* can't hold torch.float32",
        ),
    ],
)
def test_state_that_would_be_lost_is_refused(own, said):
    with pytest.raises(InputError, match=said):
        run(algorithm=own, **OBJECTS)


def test_the_state_is_laid_out_as_a_checkpoint_would_give_it_back():
    result = run("rounds=1", algorithm=keeping(state={"m": torch.ones(3, 2).T}), **OBJECTS)
    assert result.state["m"].is_contiguous()


def test_a_probe_of_ones_own_shares_the_clients_state_and_reading_it_is_no_visit():
    class Counting(Algorithm):
        probe, client_state = Probe(), {"visits": 0.0}

        def gradient(self, message, clients, local):
            self.context.record("probe_saw", clients.state["visits"])
            return super().gradient(message, clients, local)

        def send(self, message, clients, steps):
            clients.state["visits"] += 1
            self.context.record("since", clients.last_seen)
            return {"delta": steps.moves}

    history = run(algorithm=Counting(), **OBJECTS).history
    assert [record["probe_saw"] for record in history] == pytest.approx([0, 1, 2])
    assert [record["since"] for record in history] == pytest.approx([0, 1, 1])


def test_no_update_leaves_x_under_momentum_and_a_model_that_never_moved_is_warned_of():
    def aggregate(self, state, received):
        return state, received["delta"] if self.context.round == self.moving else None

    one, three, none = (
        run("outer.optimizer=nesterov", words, algorithm=algorithm(**own), **OBJECTS)
        for words, moving in (("rounds=1", 1), ("rounds=3", 1), ("rounds=1", 0))
        for own in [{"aggregate": aggregate, "moving": moving}]
    )
    assert same_bits(one.model, three.model) and not three.warnings
    assert flat(none.model).equal(flat(MODEL)) and "never moved" in none.warnings[0]
