"""A group of clients' descents in one round: their batches, their optimizers and their models."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from aux_opt import Correction, Oracle, Vectors
from auxfed_client.data.batches import Step
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.engines.base import LocalTraining, Moves, Subset, Summary
from auxfed_client.engines.optimizers import LocalOptimizer, state_widths
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.model.personal import ClientModels
from auxfed_client.randomness import Purpose
from auxfed_client.workers.hook_draws import engines_turn, hooks_turn
from auxfed_client.workers.hooks import describe_place, errors_of, shaped
from auxfed_client.workers.job import descent_name
from auxfed_client.workers.messages import Broadcast, Visit, clients_of, visit_seeds
from auxfed_client.workers.oracle import StepOracle, checked_weights
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError, attributed_errors, suggestion


@dataclass
class Trained:
    """One model of each of a group's clients, as the descents so far have left it."""

    x: Tensor
    """[P], or [C, P] if they began in different rounds."""
    first: ClientModels
    buffers: ClientBuffers
    steps: Moves | None = None
    """Of the last descent."""

    def now(self) -> ClientModels:
        """Returns the models as they stand."""
        if self.steps is None:
            return self.first
        personal = [] if self.steps.personal is None else [self.steps.personal]
        weights = torch.cat([self.x + self.steps.delta(), *personal], 1)
        return ClientModels(weights, self.buffers.start, self.buffers.own)

    def personal(self) -> ClientModels:
        """Returns the same, with only the personal weights."""
        weights = self.first.weights[..., self.x.shape[-1] :]
        if self.steps is not None and self.steps.personal is not None:
            weights = self.steps.personal
        return ClientModels(weights, self.buffers.start, self.buffers.own)


@dataclass
class Descents:
    """An `aux_opt.Local`. `stored` has the clients' states, of which it changes the optimizers'."""

    _worker: Worker
    _broadcast: Broadcast
    _visits: list[Visit]
    _stored: Vectors
    _correction: Correction
    sent: Trained
    """The model whose moves are sent."""
    own: Trained | None = None
    _summary: Summary | None = None
    _count: int = 0

    @property
    def x(self) -> Tensor:
        return self.sent.x

    @property
    def _ids(self) -> list[int]:
        return clients_of(self._visits)

    @engines_turn()
    def descend(
        self,
        correction: Correction | None = None,
        *,
        gradient: Callable[[Tensor, Tensor, Oracle], Tensor] | None = None,
        penalty: Callable[[Tensor, Oracle], Tensor] | None = None,
        start: Tensor | None = None,
        only: Collection[str] | None = None,
        passes: int = 1,
        draw: int = 0,
        own_model: bool = False,
    ) -> Moves:
        worker, clients = self._worker, len(self._ids)
        if (trained := self.own if own_model else self.sent) is None:
            raise ValueError("own_model needs the algorithm to set keeps_own_model")
        models = trained.now()
        at_x = replace(models, weights=models.with_shared(self.x))
        if start is not None:
            start = models.with_shared(checked_weights(worker, start.detach(), clients, clients))
        elif (own_model or trained.steps) and not models.weights.equal(at_x.weights):
            start = models.weights
        if correction is not None:
            correction = checked_correction(correction, clients, worker.job.size)
        indices, oracle = self._draw(draw, passes), partial(StepOracle, worker, at_x)
        redirect = partial(self._redirect, gradient, penalty, partial(oracle, trained.buffers))
        task = LocalTraining(
            at_x.weights,
            trained.buffers,
            worker.steps(worker.job.helper, indices, self.sent.first, self._broadcast.attacking),
            count=worker.tensor(indices.counts),
            examples=int(indices.sizes.max(axis=1).sum()),
            correction=correction or self._correction,
            optimizer=self.optimizer(),
            needs_mean_gradient=worker.job.algorithm.needs_mean_gradient,
            summary=self._summary,
            on_step=worker.on_step,
            start=start,
            only=None if only is None else self._subset(only),
            redirect=redirect if gradient or penalty else None,
            apart=self.x.ndim == 2,
        )
        with attributed_errors(
            describe_place(self._ids, self._broadcast.round, self._worker.job.data.names)
        ):
            steps, losses = worker.engine.train(task)
        trained.steps, steps.known_loss = steps, losses
        return steps

    def batches(self, draw: int = 0) -> Iterator[Oracle]:
        worker, sent, attacking = self._worker, self.sent, self._broadcast.attacking
        steps = worker.steps(worker.job.helper, self._draw(draw, 1), sent.first, attacking)
        for number in count():
            with engines_turn():
                step = next(steps, None)
            if step is None:
                return
            yield StepOracle(worker, sent.now(), sent.buffers, step, number)

    def optimizer(self) -> LocalOptimizer:
        """Returns the next descent's optimizer."""
        job, number, self._count = self._worker.job, self._count, self._count + 1
        if job.local.state != "keep":
            return fresh_optimizer(self._worker, self._broadcast.lr, len(self._ids))
        names = state_widths(job.local, 0)
        if names and number >= job.algorithm.descents:
            raise InputError(
                "local.state: keep stores an optimizer for each descent, and the algorithm takes "
                f"more than its `descents`, {job.algorithm.descents}"
            )
        state = {name: self._stored[descent_name(name, number)] for name in names}
        return LocalOptimizer(job.local, self._broadcast.lr, state)

    def _draw(self, draw: int, passes: int) -> BatchIndices:
        job, sampler = self._worker.job, self._worker.job.step_sampler
        if passes < 1:
            raise ValueError("passes must be 1 or more")
        steps, epochs = (n and n * passes for n in (sampler.steps, sampler.epochs))
        seeds = visit_seeds(job.seed, Purpose.STEPS, self._visits, *([draw] if draw else []))
        sampler = replace(sampler, steps=steps, epochs=epochs)
        return BatchIndices.seeded(sampler, job.helper.partition, self._ids, seeds)

    def _subset(self, names: Collection[str]) -> Subset:
        network = self._worker.network
        if isinstance(names, str) or not names:
            raise ValueError("only must be a list of one or more parameters' names")
        for name in sorted(set(names) - set(network.names)):
            raise ValueError(f"{name!r} isn't trained. {suggestion(name, network.names)}")
        places = frozenset(map(network.names.index, names))
        still = torch.ones(network.size, dtype=torch.bool, device=self._worker.device)
        views = network.views(still)
        for place in places:
            views[place].fill_(False)
        return Subset(places, still)

    @hooks_turn()
    def _redirect(
        self,
        gradient: Callable[[Tensor, Tensor, Oracle], Tensor] | None,
        penalty: Callable[[Tensor, Oracle], Tensor] | None,
        oracle: Callable[[Step, int], Oracle],
        y: Tensor,
        g: Tensor,
        step: Step,
        number: int,
    ) -> Tensor:
        place = describe_place(self._ids, self._broadcast.round, self._worker.job.data.names)
        with errors_of(self._worker.job.algorithm, f"in one of the algorithm's steps, {place}"):
            batch = oracle(step, number)
            if gradient:
                g = shaped("gradient must return", gradient(y.clone(), g, batch), y.shape).detach()
                g = g.to(y, memory_format=torch.contiguous_format, copy=True)
            if penalty:
                with torch.enable_grad():
                    y = y.clone().requires_grad_()
                    total = shaped("penalty must return", penalty(y, batch), y.shape[:1]).sum()
                g += torch.autograd.grad(total, y)[0]
        return g


def fresh_optimizer(worker: Worker, lr: float, clients: int) -> LocalOptimizer:
    """Returns the local optimizer, as it is before its first step."""
    job = worker.job
    state = {
        name: torch.zeros(clients, width, dtype=job.model.dtype, device=worker.device)
        for name, width in state_widths(job.local, job.layout.size).items()
    }
    return LocalOptimizer(job.local, lr, state)


def checked_correction(correction: Correction, clients: int, size: int) -> Correction:
    """Returns a hook's correction, in a form that every engine can use, or raises."""
    if not isinstance(correction, Correction):
        raise TypeError(f"correct must return a Correction, not {type(correction).__name__}")
    offset, first = correction.offset, correction.first
    if offset is not None:
        shapes = dict.fromkeys([(size,), (clients, size), (1, size)])
        offset = shaped("a Correction's offset must be", offset, *shapes)
        offset = offset[0] if offset.ndim == 2 and len(offset) != clients else offset
    if first is not None:
        shaped("a Correction's first must be", first, (size,), (clients, size), (1, size))
    factors: Any = {n: float(getattr(correction, n)) for n in ("scale", "anchor", "proximal")}
    return replace(correction, offset=offset, first=first, **factors)
