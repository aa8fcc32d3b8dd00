"""The batched engine on auxfed's own kernels, which take a CPU's clients one after another.

A client's whole step is one run of machine code, so its tensors stay in the core's cache.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice

import torch
from torch import Tensor

from auxfed_client.capture.identity import identity
from auxfed_client.capture.program import ShapeChanged
from auxfed_client.data.batches import Step
from auxfed_client.engines.base import DenseSteps, LocalTraining, Moves
from auxfed_client.engines.batched import BatchedEngine
from auxfed_client.engines.compiled import Compiled
from auxfed_client.engines.fused import FusedPass
from auxfed_client.engines.graphs import Run
from auxfed_client.engines.in_turn import train_in_turn
from auxfed_client.engines.loop import LoopEngine
from auxfed_client.engines.updates import Affine, AffineForm, Form, OptimizerStep, Update
from auxfed_client.kernels import vectors
from auxfed_client.kernels.memo import Memo
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.kernels.routine import Workspace, aligned_rows
from auxfed_client.model.buffers import ClientBuffers

_MOST_INPUTS = 2**22
"""The steps that one call takes have at most this many numbers in their batches."""


@dataclass
class _NativeSteps(Moves):
    """Moves that are kept as each client's y, and summed by kernels."""

    count: Tensor
    mean_gradient: Tensor | None
    _y: Tensor
    _x: Tensor
    _unit: VectorUnit

    def dense(self) -> Tensor:
        return self._y - self._x

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return vectors.weighted_moves(self._y, self._x, weights, self._unit)

    def norms(self) -> Tensor:
        return vectors.move_norms(self._y, self._x, self._unit)


class NativeEngine(BatchedEngine):
    """The batched engine, with its graphs compiled into auxfed's own kernels."""

    def __init__(self, loop: LoopEngine, unit: VectorUnit, memo: Memo) -> None:
        super().__init__(loop)
        self._unit, self._memo, self._scratch = unit, memo, memo.get(Workspace, Workspace)
        self._passes: dict[tuple[Compiled, Form], FusedPass] = {}
        self._zeros = self.network.weights().zero_()

    def forget(self) -> None:
        super().forget()
        self._passes.clear()

    def data_gradient(
        self, weights: Tensor, step: Step, buffers: ClientBuffers, keep: bool
    ) -> tuple[Tensor, Tensor]:
        clients = len(step.sizes)
        out, at = weights.new_empty(clients, self.network.size), _rows(weights, clients)
        update = Affine(out, _rows(self._zeros, clients), self._factors(clients, (1, 1, 0)))
        return self._update(at, step, buffers, keep, update), out

    def weighted_probe(
        self, x: Tensor, step: Step, buffers: ClientBuffers, weights: Tensor
    ) -> Tensor:
        total, clients = self.decay.gradient(x).mul_(weights.sum()), len(weights)
        update = Affine(_rows(total, clients), _rows(total, clients), weights[:, None].repeat(1, 3))
        self._update(_rows(x, clients), step, buffers, False, update)
        return total

    def train(self, task: LocalTraining) -> tuple[Moves, Tensor]:
        if not (OptimizerStep.fits(task) and self._decays_alike):
            return super().train(task)
        y = aligned_rows(len(task.count), self.network.size, task.x.dtype)
        update = OptimizerStep(task, y.copy_(task.first_weights()), self.decay.rate, self.shared)
        losses = y.new_zeros(len(y))
        for loss in self._take_steps(task.steps, task.buffers, update):
            losses[: len(loss)] += loss
        update.finish()
        return self._moves(task, y), losses / task.count

    def _train_affine(
        self, task: LocalTraining, lr: float, shrink: float, offset: Tensor | None
    ) -> tuple[Moves, Tensor]:
        x, clients, correction = task.x, len(task.count), task.correction
        shift, gamma = offset, -lr
        own_shrink = lr * self.decay.rate if self.shared < self.network.size else 0
        if shrink or own_shrink:
            towards_x, gamma = shrink * x, 1
            towards_x[..., self.shared :] = own_shrink * x[..., self.shared :]
            shift = towards_x if offset is None else torch.add(towards_x, offset, alpha=-lr)
        shift = None if shift is None else _rows(shift.to(x.dtype), clients)
        steps = iter(task.steps)
        if task.summary and (clients > 1 or correction.anchor):
            seen, fused = self._few_alike(steps, task, shift is not None)
            if fused:
                at_anchor = [[lr * correction.anchor, 1, 0]] if correction.anchor else []
                factors = x.new_tensor([[-lr * correction.scale, 1 - shrink, gamma], *at_anchor])
                with suppress(ShapeChanged, RuntimeError, IndexError):  # left to the way below
                    if outcome := train_in_turn(fused, task, seen, factors, shift, self._unit):
                        self._count(clients * len(seen) * len(factors), fused.batched_share)
                        return outcome
            steps = chain(seen, steps)
        y, at_x, anchor = aligned_rows(clients, x.shape[-1], x.dtype), _rows(x, clients), None
        if correction.anchor:  # its term is added to the shift, anew for each step
            factors = self._factors(clients, (lr * correction.anchor, 0, gamma), (0, 0, gamma))
            anchor = Affine(torch.empty_like(y), _rows(self._zeros, clients), factors, shift)
            shift, gamma = anchor.out, 1
        rates = (-lr * correction.scale, 1 - shrink, gamma), (-lr, 1 - own_shrink, gamma)
        update = Affine(y, y, self._factors(clients, *rates), shift, task.only)
        first = y.copy_(task.first_weights()) if task.only else _rows(task.first_weights(), clients)
        losses = x.new_zeros(clients)
        for number, step in enumerate(steps if anchor else islice(steps, 1)):
            if anchor:
                self._update(at_x, step, task.buffers, False, anchor)
            own = update if number else replace(update, start=first)  # y may have no values yet
            losses[: len(step.sizes)] += self._update(own.start, step, task.buffers, True, own)
        for loss in self._take_steps(steps, task.buffers, update):
            losses[: len(loss)] += loss
        return self._moves(task, y), losses

    def _moves(self, task: LocalTraining, y: Tensor) -> Moves:
        if self.shared < self.network.size:
            return DenseSteps.of(task.count, None, y, task.x, self.shared)
        return _NativeSteps(task.count, None, y, task.x, self._unit)

    def _factors(
        self, clients: int, shared: tuple[float, ...], personal: tuple[float, ...] | None = None
    ) -> Tensor:
        """Returns an update's factors, from α, β and γ for the shared and the personal weights."""
        own = () if self.shared == self.network.size else personal or shared
        return self._zeros.new_tensor([*shared, *own]).expand(clients, -1)

    def _few_alike(
        self, steps: Iterator[Step], task: LocalTraining, shifted: bool
    ) -> tuple[list[Step], FusedPass | None]:
        """Takes some of the steps. If they are all, and one call can run them, returns its pass."""
        seen, form = [next(steps)], AffineForm(shifted, self.network.shared_parameters)
        if not (fused := self._whole(seen[0], task.any_x, task.buffers, form)):
            return seen, None
        seen += islice(steps, most := _steps_per_call(fused, seen[0]))
        alike = len(seen) <= most and all(step.shapes == seen[0].shapes for step in seen)
        return seen, fused if alike else None

    def _whole(self, step: Step, x: Tensor, buffers: ClientBuffers, form: Form) -> FusedPass | None:
        """Returns the pass that takes all the step's clients with no help from PyTorch, if any."""
        if self.info.branches:  # the next step may take others
            return None
        first, *others = self._runs(step, x, buffers)
        fused = self._fused(first, form)
        return fused if fused and fused.is_self_contained and not others else None

    def _take_steps(
        self, steps: Iterable[Step], buffers: ClientBuffers, update: Update
    ) -> Iterator[Tensor]:
        """Takes steps of one shape in one call, where nothing between them needs PyTorch."""
        y, form = update.out, update.form(self.network.shared_parameters)

        def one_by_one(numbered: Iterable[tuple[int, Step]]) -> Iterator[Tensor]:
            return (self._update(y, step, buffers, True, update, n) for n, step in numbered)

        for _, alike in groupby(enumerate(steps), lambda numbered: numbered[1].shapes):
            _, step = first = next(remaining := iter(alike))
            remaining = chain([first], remaining)
            if not (fused := self._whole(step, y[0], buffers, form)):
                yield from one_by_one(remaining)
                continue
            while some := list(islice(remaining, _steps_per_call(fused, step))):
                try:
                    yield fused.take_steps([each for _, each in some], update, some[0][0])
                    self._count(len(step.sizes) * len(some), fused.batched_share)
                except ShapeChanged:  # PyTorch's operations all come before the first step
                    yield from one_by_one(some)
                except (RuntimeError, IndexError):
                    everyone = slice(0, len(step.sizes))
                    for _, each in some:  # so that plain PyTorch names the fault
                        self._pass_alone(self._at(y, len(y)), each, everyone, buffers, False)
                    raise

    def _fused(self, run: Run, form: Form) -> FusedPass | None:
        if not (run.compiled and run.compiled.shape in self.info.compiled_shapes):
            return None
        if (key := (run.compiled, form)) not in self._passes:
            graph, unit = run.compiled.graph, self._unit
            translate = partial(FusedPass, graph, form, unit, self._scratch)
            self._passes[key] = self._memo.get((identity(graph), form, unit), translate)
        return self._passes[key]

    def _update(
        self,
        weights: Tensor,
        step: Step,
        buffers: ClientBuffers,
        keep: bool,
        update: Update,
        number: int = 0,
    ) -> Tensor:
        """Applies the update for each client's gradient at its weights, and returns the losses."""
        runs = self._runs(step, weights[0], buffers)
        losses = [
            self._update_run(weights, step, run, buffers, keep, update, number) for run in runs
        ]
        return torch.cat(losses) if len(losses) > 1 else losses[0]

    def _update_run(
        self,
        weights: Tensor,
        step: Step,
        run: Run,
        buffers: ClientBuffers,
        keep: bool,
        update: Update,
        number: int,
    ) -> Tensor:
        if fused := self._fused(run, update.form(self.network.shared_parameters)):
            try:
                loss, changed = fused(weights, step, run.clients, buffers, update, number)
            except ShapeChanged:  # PyTorch's operations all come before the update
                run = replace(run, compiled=None)
            except (RuntimeError, IndexError):
                self._pass_alone(self._at(weights, len(weights)), step, run.clients, buffers, False)
                raise
            else:
                self._count(len(loss), fused.batched_share)
                if keep:
                    buffers.store(changed, run.clients)
                return loss
        if keep and update.start is weights and weights is not update.out:
            assert isinstance(update, Affine)
            update.out[run.clients] = weights[run.clients]  # the pass may rewrite its weights
            weights, update = update.out, replace(update, start=update.out)
        loss, gradients = self._pass(self._at(weights, len(weights)), step, run, buffers, keep)
        self._flatten(gradients, flat := weights.new_empty(len(loss), self.network.size))
        update.apply(run.clients, flat, self.shared, number)
        return loss


def _steps_per_call(fused: FusedPass, step: Step) -> int:
    return max(1, _MOST_INPUTS // (fused.imported * len(step.sizes)))


def _rows(vectors: Tensor, clients: int) -> Tensor:
    packed = vectors if vectors.stride(-1) == 1 else vectors.contiguous()
    return packed.expand(clients, -1)
