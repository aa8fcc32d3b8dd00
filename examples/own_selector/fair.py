"""A selector that gives every client its turn, however seldom it is online."""

import numpy as np
import torch


def least_seen(candidates, clients):
    visits = candidates.state.setdefault("visits", torch.zeros(clients))
    ties = candidates.generator.random(len(candidates.clients))
    order = np.lexsort((ties, visits.numpy()[candidates.clients]))
    chosen = candidates.clients[order[: candidates.size]]
    visits[chosen] += 1
    return chosen
