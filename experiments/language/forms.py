"""Other places for AuxMOM's correction d_i = g_f − g_i under a local Adam that keeps its state."""

from torch.nn.functional import cosine_similarity

from aux_opt import Correction
from aux_opt.algorithms.auxmom import PerClientAuxMOM, difference

PROBE, BETA1, BETA2 = 32, 0.9, 0.95


def spread(local):
    """Returns the root mean square of each weight's recent gradients, as Adam holds it."""
    state = local.optimizer_state
    return (state["square"] / (1 - BETA2 ** state["steps"].clamp(min=1))).sqrt() + 1e-8


class Form(PerClientAuxMOM):
    def __init__(self):
        super().__init__(probe_batch_size=PROBE)


class FirstMomentOnly(Form):
    """Adam's first moment follows ∇h_i + d_i, and its second moment follows ∇h_i alone."""

    def take_steps(self, message, clients, local):
        d, mean = local.correction.offset, local.optimizer_state["mean"]
        self.context.record("outweighed", (d.abs() > spread(local)).float().mean(1))

        def gradient(y, g, batch):
            mean.add_(d, alpha=(1 - BETA1) / BETA1)
            return g

        return local.descend(Correction(), gradient=gradient)


class Preconditioned(Form):
    """Each step also follows d_i, scaled as Adam would have scaled it when the round began."""

    def take_steps(self, message, clients, local):
        shift = local.correction.offset / spread(local) if clients.round > 1 else None
        return local.descend(Correction(shift=shift))


class Shrunk(Form):
    """d_i is scaled by its cosine with the last round's, which estimates its lasting share."""

    def start(self, x):
        self.client_state = ("d",)
        return {}

    def correct(self, message, clients):
        d = difference(message, clients, "x")
        share = cosine_similarity(d, clients.state["d"])
        self.context.record("cosine", share)
        clients.state["d"] = d
        return Correction(offset=share.clamp(min=0)[:, None] * d)
