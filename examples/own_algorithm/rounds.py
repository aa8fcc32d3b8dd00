"""Rounds of other shapes."""

import torch
from torch import nn

from aux_opt import Algorithm, Channel


class Voted(Algorithm):
    """Tries three lengths of the update, and takes the one of least loss on validation examples."""

    channels = {"delta": Channel(), "losses": Channel(size=3)}
    lengths = 0.5, 1.0, 2.0

    def round(self, state, net):
        cohort = net.sample()
        delta = net.exchange(self.train, cohort, x=state.x).mean("delta")
        losses = net.exchange(self.vote, cohort, x=state.x, delta=delta).mean("losses")
        return state.step(self.lengths[losses.argmin()] * delta)

    def vote(self, message, clients, local):
        tried = [local.x + length * message["delta"] for length in self.lengths]
        losses = [torch.stack([own.loss(y) for y in tried]) for own in clients.validation]
        return {"losses": torch.stack(losses)}


class Ring(Algorithm):
    """Each client averages its model with its two neighbours', and takes steps from there."""

    channels, collected, keeps_own_model = {"model": Channel()}, ("model",), True

    def start(self, x):
        self.client_state = {"y": x}
        return dict.fromkeys(range(self.context.population), x)

    def round(self, state, net):
        cohort, n = net.sample(), len(state)
        left, right = ({i: state[(i + side) % n] for i in cohort} for side in (-1, 1))
        replies = net.exchange(self.train, cohort, left=left, right=right)
        state.update(zip(replies.clients, replies.rows("model"), strict=True))
        state.x = torch.stack([*state.values()]).mean(0)
        return state

    def train(self, message, clients, local):
        mixed = (message["left"] + clients.state["y"] + message["right"]) / 3
        y = clients.state["y"] = local.descend(x=mixed).weights()
        local.keep(y)  # it is scored on this
        return {"model": y}


class Hypernetwork(Algorithm):
    """A network on the coordinator makes each client's weights, and learns from their moves."""

    collected = ("delta",)

    def start(self, x):
        maker = nn.Sequential(nn.Embedding(self.context.population, 8), nn.Linear(8, len(x))).to(x)
        maker[1].weight.data *= 0.01
        maker[1].bias.data = x
        return {"maker": maker, "adam": torch.optim.Adam(maker.parameters(), 0.003)}

    def round(self, state, net):
        maker = state["maker"]
        made = {i: maker(torch.tensor(i)) for i in net.sample()}
        replies = net.exchange(self.train, list(made), x=made)
        for i, move in zip(replies.clients, replies.rows("delta"), strict=True):
            made[i].backward(-move)
        state["adam"].step()
        state.x = maker[1].bias
        return state

    def personalise(self, model, loader, client, state):
        client.load(state["maker"].forward(torch.tensor(client.id)))
