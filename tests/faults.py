"""AuxMOM that fails once, at a named client and round, so that fault tests repeat exactly.

Its hooks draw noise on both sides, which must be the same on any backend and in any retry.
"""

import os
import signal
import time
from pathlib import Path

import torch

from aux_opt.algorithms.auxmom import PerClientAuxMOM
from aux_opt.algorithms.scaffold import Scaffold


class Faulty(PerClientAuxMOM):
    """`once` is a file that records that the fault has happened. Without it, it always does."""

    def __init__(self, fault="none", round=2, client=1, once=None, wait=0.0):
        super().__init__(a=0.5, probe_batch_size=8)
        self.fault, self.when, self.client, self.once, self.wait = fault, round, client, once, wait

    def broadcast(self, state, x, target):
        state = {"round": state.get("round", torch.zeros(())) + 1}
        return state, state | {"x": target["x"] + 0.01 * torch.randn_like(x)}

    def correct(self, message, clients):
        time.sleep(self.wait * (clients.ids[0] % 2))
        due = message["round"] == self.when and self.client in clients.ids
        if due and not (self.once and Path(self.once).exists()):
            if self.once:
                Path(self.once).touch()
            if self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "hang":
                os.kill(os.getpid(), signal.SIGSTOP)
            if self.fault == "raise":
                raise ZeroDivisionError("the user's own mistake")
        noise = 0.01 * torch.randn_like(message["x"])
        return super().correct(message | {"x": message["x"] + noise}, clients)


class Unprobed(Scaffold):
    """SCAFFOLD, whose worker dies in round 4 if it can record that in the file `once`."""

    def __init__(self, once=None):
        super().__init__()
        self.once = once

    def correct(self, message, clients):
        if self.once and clients.round == 4 and not Path(self.once).exists():
            Path(self.once).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().correct(message, clients)
