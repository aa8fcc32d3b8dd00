"""The study's new method. Edit it, and the sweep will ask to rerun this arm alone."""

import torch

from aux_opt import Algorithm, Channel


class Wary(Algorithm):
    """FedAvg, in which a client has less say the worse it fits its own labels.

    w_i = exp(−loss_i/T)
    Δ = Σ p_i·w_i·(y_i − x) / Σ p_i·w_i
    """

    channels = {"delta": Channel(), "weight": Channel("number")}

    def __init__(self, temperature):
        self.temperature = temperature

    def send(self, message, clients, steps):
        weight = torch.exp(-steps.loss / self.temperature)
        return {"delta": steps.moves.scaled(weight), "weight": weight}

    def aggregate(self, state, received):
        return state, received["delta"] / received["weight"]
