"""An example of each kind of hook."""

import torch

from aux_opt import Algorithm, Channel, Correction, Costs, Probe


class Guided(Algorithm):
    """Probes a little ahead of x, and adds a part of that gradient to every local step."""

    probe = Probe(batch_size=64)

    def start(self, x):
        return {"move": torch.zeros_like(x)}

    def probe_at(self, state, x):
        return {"ahead": x + state["move"]}

    def broadcast(self, state, x, target):
        return state, {"g": target["ahead"]}

    def correct(self, message, clients):
        return Correction(scale=0.5, offset=0.5 * message["g"])

    def aggregate(self, state, received):
        return {"move": received["delta"]}, received["delta"]


class Fair(Algorithm):
    """Gives more say to clients with a high loss, and records how unequal the losses are."""

    channels = {"delta": Channel(), "loss": Channel("number")}

    def send(self, message, clients, steps):
        self.context.record("move_length", steps.moves.norms())
        return {"delta": steps.moves.scaled(steps.loss), "loss": steps.loss}

    def aggregate(self, state, received):
        self.context.record("worst_loss", max(self.context.losses.values()))
        return state, received["delta"] / received["loss"]


class Shaken(Algorithm):
    """Trains the biases, then all the weights from a seeded start nearby, with an L1 penalty."""

    descents, costs = 2, Costs(gradients_per_step=2)

    def take_steps(self, message, clients, local):
        biases = [name for name in self.context.layout.names("shared") if name.endswith("bias")]
        moved = local.x + local.descend(only=biases, draw=1).delta()
        noise = torch.stack([torch.randn(len(local.x), generator=g) for g in clients.generators])
        start = moved + 1e-3 * noise.to(moved)
        return local.descend(start=start, penalty=lambda y, batch: 1e-4 * y.abs().sum(1))
