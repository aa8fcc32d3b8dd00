"""Tells a cache or a log from state that a later pass depends on, and refuses the state.

A pass may change an attribute or a global for the first time in any round. The change is examined
then, by running passes with and without it. The examination can only refuse a run: every pass
starts from the model's first attributes, whatever the examination finds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from auxfed_client.data.batches import Batch
from auxfed_client.model.attributes import Snapshot
from auxfed_client.model.learner import Learner
from auxfed_client.model.purity import Move
from auxfed_client.model.unreadable import StateError, unreadable
from auxfed_client.randomness import preserved_globals, seed_globals
from auxfed_client.trees import leaves


@dataclass(frozen=True)
class Replay:
    """A pass that can be run again, at the weights and the buffers that the model now has."""

    batch: Batch
    training: bool


def examine_moves(
    learner: Learner, replays: Callable[[], Sequence[Replay]], scores_in_training_mode: bool
) -> None:
    """Examines what the latest passes have changed. It leaves the model as it finds it."""
    if not (moves := learner.purity.take_moves()):
        return
    network = learner.network
    weights, buffers = network.weights(), network.buffers()
    modes = [(part, part.training) for part in network.module.modules()]

    def run(replay: Replay) -> list[Tensor]:
        network.load(weights)
        network.load_buffers(buffers)
        return _outcome(learner, replay)

    def enter_mode(replay: Replay) -> None:
        network.module.train() if replay.training else learner.eval(scores_in_training_mode)

    with preserved_globals():
        for move in moves:
            for replay in replays():
                _examine(learner, move, replay, enter_mode, run)
    network.load(weights)
    network.load_buffers(buffers)
    for part, training in modes:
        part.training = training


def _examine(
    learner: Learner,
    move: Move,
    replay: Replay,
    enter_mode: Callable[[Replay], None],
    run: Callable[[Replay], list[Tensor]],
) -> None:
    """Refuses a move that alters the pass, or that the pass both reads and repeats, as of a count.

    Slots that the pass rewrites without reading them become notes.
    """
    purity = learner.purity

    def start_from(state: Snapshot) -> Snapshot:
        now.restore(now.changes().values())
        state.restore(move.slots.values())
        enter_mode(replay)  # a model may empty its caches here
        return purity.snapshot()

    with purity.examining() as now:
        start_from(move.before)
        expected = run(replay)
        moved = start_from(move.after)
        if not _agree(run(replay), expected, learner.precision):
            raise StateError.naming(move.slots)
        if not (rewritten := {n: s for n, s in moved.changes().items() if n in move.slots}):
            return
        again = purity.snapshot()
        run(replay)
        repeated = again.changes().keys() & rewritten.keys()
        try:
            with unreadable(rewritten, muted=True):
                run(replay)
        except StateError:
            if repeated:
                raise
            return
    purity.add_notes(rewritten)


def _outcome(learner: Learner, replay: Replay) -> list[Tensor]:
    """Returns the pass's outputs and losses and, in training, its gradient and the new buffers."""
    seed_globals(replay.batch.seed, learner.device)
    with learner.differentiating(), torch.set_grad_enabled(replay.training):
        with learner.purity.guarded():
            output, losses = learner.losses(replay.batch)
            if replay.training:
                learner.backward(learner.total(losses, replay.batch.weights))
        found = leaves((output, losses, learner.gradient(), learner.network.buffers()))
    return [each.detach().to_dense() for each in found if isinstance(each, Tensor)]


def _agree(found: list[Tensor], expected: list[Tensor], precision: str) -> bool:
    """Allows for rounding, as between a slice of a long table and a short table computed anew."""

    def close(a: Tensor, b: Tensor) -> bool:
        if not a.is_floating_point():
            return a.equal(b)
        tolerance = 1e-2 if precision != "full" else min(1e-2, 100 * torch.finfo(a.dtype).eps)
        a, b = (each.nan_to_num(0, 0, 0).double() for each in (a, b))
        return not (a - b).norm() > tolerance * b.norm()

    shapes = [[each.shape for each in side] for side in (found, expected)]
    return shapes[0] == shapes[1] and all(map(close, found, expected))
