"""Algorithms for tests to name, in a module that workers can import."""

import numpy as np
import torch

from aux_opt import Algorithm, Attack, Channel, Compressor, Correction, Probe, Rule


class Noisy(Algorithm):
    """Moves the weights by nothing but the noise that one of its hooks draws."""

    probe = Probe()

    def __init__(self, hook):
        self.hook = hook

    def _noise(self, hook, like):
        return torch.randn_like(like) if hook == self.hook else torch.zeros_like(like)

    def probe_at(self, state, x):
        return {"x": x, "moved": x + self._noise("probe_at", x)}

    def broadcast(self, state, x, target):
        return state, {"noise": self._noise("broadcast", x) + target["moved"] - target["x"]}

    def correct(self, message, clients):
        noise = message["noise"] + self._noise("correct", message["noise"])
        return Correction(scale=0, offset=noise)

    def send(self, message, clients, steps):
        return {"delta": steps.delta() + self._noise("send", steps.delta())}

    def aggregate(self, state, received):
        return state, received["delta"] + self._noise("aggregate", received["delta"])


class Masked(Algorithm):
    def __init__(self):
        self.mask = torch.rand(18) < 0.5

    def aggregate(self, state, received):
        return state, received["delta"] * self.mask


class Queue(Algorithm):
    """Applies the oldest of the last twelve updates."""

    def __init__(self, keys="text"):
        self.keys, self.step, self.cost = keys, 1, 0  # ordinary names, close to some of ours

    def _key(self, number):
        kinds = {"text": str(number), "numpy": np.int64(number), "pair": ("round", (number, 0))}
        return kinds[self.keys]

    def start(self, x):
        return {self._key(number): x * number / 100 for number in range(20, 8, -1)}

    def aggregate(self, state, received):
        state, oldest = dict(state), next(iter(state))
        assert oldest in map(self._key, range(21))
        delta = state.pop(oldest)
        return state | {oldest: received["delta"]}, delta


class Fibonacci(Algorithm):
    """Each round moves every weight by prev, and then prev, cur ← cur, prev + cur + 1."""

    def __init__(self, names):
        self.client_state = tuple(names)

    def send(self, message, clients, steps):
        state = clients.state
        delta, new = state["prev"].clone(), state["prev"] + state["cur"] + 1
        state["prev"] = state["cur"]
        state["cur"] = new
        return {"delta": delta}


class Wrong(Algorithm):
    """Has one hook return something that can't be used."""

    def __init__(self, hook):
        wrong = {
            "broadcast": lambda state, x, target: (state, {"lr": 0.1}),
            "correct": lambda message, clients: Correction(offset=torch.zeros(7)),
            "send": lambda message, clients, steps: steps.delta(),
            "aggregate": lambda state, received: (state, received["delta"].expand(2, -1)),
        }
        setattr(self, hook, wrong[hook])


class Clocked(Algorithm):
    """Moves every weight by the round times its η, after writing over `delta()`."""

    def send(self, message, clients, steps):
        moves = steps.delta().clone()
        steps.delta().add_(1)
        return {"delta": steps.delta() - moves + clients.round * clients.lr}


class Pulled(Algorithm):
    def __init__(self, mu=0.0):
        self.mu = mu

    def correct(self, message, clients):
        return Correction(proximal=self.mu)


class TellsClients(Algorithm):
    """Passes a value to the clients through `self`, which they share only in one process."""

    def __init__(self):
        self.pull = 0.0

    def broadcast(self, state, x, target):
        self.pull = 0.5
        return state, {}

    def correct(self, message, clients):
        return Correction(proximal=self.pull)


class ThreeChannels(Algorithm):
    channels = {"delta": Channel(), "probe": Channel("probe"), "head": Channel(size=4)}

    def send(self, message, clients, steps):
        return {"delta": steps.moves, "probe": steps.delta(), "head": steps.delta()[:, :4]}


class Mistyped(Attack):
    def corupt(self, own, honest, attackers):
        return -own


class SendsASum(Algorithm):
    channels = {"delta": Channel()}

    def send(self, message, clients, steps):
        return {"delta": steps.moves.weighted_sum(clients.weight)}


class SendsTooMuch(Algorithm):
    channels = {"delta": Channel(size=3)}


class Halves(Algorithm):
    channels = {"delta": Channel()}

    def send(self, message, clients, steps):
        return {"delta": steps.moves.scaled(0.25).scaled(2 + clients.last_seen)}


class Smooths(Rule, Attack, Compressor):
    """Mixes in its last result, which it keeps on `self`, or with no `weight` only logs it."""

    def __init__(self, weight):
        self.weight, self.last = weight, 0

    def _mixed(self, vector):
        self.last = vector + self.weight * self.last + 1e-3 * torch.rand(())
        return self.last

    def combine(self, rows, f, previous):
        return self._mixed(rows.mean(0))

    def corrupt(self, own, honest, attackers):
        return self._mixed(own)

    def compress(self, v, generator):
        return self._mixed(v + torch.rand((), generator=generator))

    def encoded_bits(self, size, word):
        return size * word


class SendsNaN(Attack):
    def corrupt(self, own, honest, attackers):
        return own * torch.nan


class Uploads(Algorithm):
    def upload(self, message, clients, steps):
        return {"delta": steps.moves.weighted_sum(clients.weight)}
