"""Selectors as people write them, and with their slips."""

import numpy as np
import torch


def least_seen(candidates, clients=6):
    visits = candidates.state.setdefault("visits", torch.zeros(clients))
    jitter = candidates.generator.random(len(candidates.clients)) / 2
    order = np.argsort(visits.numpy()[candidates.clients] + jitter)
    chosen = candidates.clients[order[: candidates.size]]
    visits[chosen] += 1
    return chosen


def fastest(candidates):
    order = np.argsort(-candidates.speeds(candidates.clients))
    return candidates.clients[order[: candidates.size]].tolist()


def worst_served(candidates):
    return [candidates.clients[candidates.losses(candidates.clients).argmax()]]


def always(candidates, clients):
    return clients


def forgetful(candidates):
    candidates.state["count"] = 1
    return []
