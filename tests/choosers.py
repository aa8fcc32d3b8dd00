"""Selectors as people write them, and with their slips."""

import numpy as np


def fastest(candidates):
    order = np.argsort(-candidates.speeds(candidates.clients))
    return candidates.clients[order[: candidates.size]].tolist()


def worst_served(candidates):
    return [candidates.clients[candidates.losses(candidates.clients).argmax()]]


def in_turn(candidates):
    return np.roll(candidates.clients, -candidates.size * (candidates.round - 1))[: candidates.size]


def once(candidates):
    return [0] if candidates.round == 1 else []


def always(candidates, clients):
    return clients


def forgetful(candidates):
    candidates.state["count"] = 1
    return []
