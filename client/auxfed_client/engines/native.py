"""The batched engine on auxfed's own kernels, which take a CPU's clients one after another.

A client's whole step is one stretch of machine code, so its tensors stay in the core's cache.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice

import torch
from torch import Tensor

from auxfed_client.capture.program import ShapeChanged
from auxfed_client.data.batches import Step
from auxfed_client.engines.base import DenseSteps, LocalTraining, Moves, Subset
from auxfed_client.engines.batched import BatchedEngine
from auxfed_client.engines.compiled import Compiled
from auxfed_client.engines.fused import Blend, FusedPass
from auxfed_client.engines.graphs import Run
from auxfed_client.engines.in_turn import train_in_turn
from auxfed_client.engines.loop import LoopEngine
from auxfed_client.kernels import vectors
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.kernels.routine import Workspace, aligned_rows
from auxfed_client.model.buffers import ClientBuffers

_STRETCH = 2**20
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
        return vectors.squared_moves(self._y, self._x, self._unit).sum(1).sqrt()


class NativeEngine(BatchedEngine):
    """The batched engine, with its graphs compiled into auxfed's own kernels."""

    def __init__(self, loop: LoopEngine, unit: VectorUnit) -> None:
        super().__init__(loop)
        self._unit, self._scratch = unit, Workspace()
        self._passes: dict[tuple[Compiled, bool, frozenset[int] | None], FusedPass] = {}
        self._zeros = self.network.weights().zero_()

    def forget(self) -> None:
        super().forget()
        self._passes.clear()

    def data_gradient(
        self, weights: Tensor, step: Step, buffers: ClientBuffers, keep: bool
    ) -> tuple[Tensor, Tensor]:
        clients = len(step.sizes)
        out, at = weights.new_empty(clients, self.network.size), _rows(weights, clients)
        blend = Blend(out, _rows(self._zeros, clients), self._factors(clients, (1, 1, 0)))
        return self._blend(at, step, buffers, keep, blend), out

    def weighted_probe(
        self, x: Tensor, step: Step, buffers: ClientBuffers, weights: Tensor
    ) -> Tensor:
        total, clients = x * (self.decay * weights.sum()), len(weights)
        blend = Blend(_rows(total, clients), _rows(total, clients), weights[:, None].repeat(1, 3))
        self._blend(_rows(x, clients), step, buffers, False, blend)
        return total

    def _train_plainly(
        self, task: LocalTraining, pull: float, push: Tensor | None
    ) -> tuple[Moves, Tensor]:
        x, clients, lr, correction = task.x, len(task.count), task.optimizer.lr, task.correction
        shift, reach = push, -lr
        own_pull = lr * self.decay if self.shared < self.network.size else 0
        if pull or own_pull:
            pulled, reach = pull * x, 1
            pulled[..., self.shared :] = own_pull * x[..., self.shared :]
            shift = pulled if push is None else torch.add(pulled, push, alpha=-lr)
        shift = None if shift is None else _rows(shift.to(x.dtype), clients)
        steps = iter(task.steps)
        if task.summary and (clients > 1 or correction.anchor):
            seen, fused = self._few_alike(steps, task, shift is not None)
            if fused:
                at_anchor = [[lr * correction.anchor, 1, 0]] if correction.anchor else []
                factors = x.new_tensor([[-lr * correction.scale, 1 - pull, reach], *at_anchor])
                with suppress(ShapeChanged, RuntimeError, IndexError):  # left to the way below
                    return train_in_turn(fused, task, seen, factors, shift, self._unit)
            steps = chain(seen, steps)
        y, at_x, anchor = aligned_rows(clients, x.shape[-1], x.dtype), _rows(x, clients), None
        if correction.anchor:  # its term is added to the shift, anew for each step
            factors = self._factors(clients, (lr * correction.anchor, 0, reach), (0, 0, reach))
            anchor = Blend(torch.empty_like(y), _rows(self._zeros, clients), factors, shift)
            shift, reach = anchor.out, 1
        rates = (-lr * correction.scale, 1 - pull, reach), (-lr, 1 - own_pull, reach)
        blend = Blend(y, y, self._factors(clients, *rates), shift, task.only)
        first = y.copy_(task.first_weights()) if task.only else _rows(task.first_weights(), clients)
        losses = x.new_zeros(clients)
        for number, step in enumerate(steps if anchor else islice(steps, 1)):
            if anchor:
                self._blend(at_x, step, task.buffers, False, anchor)
            own = blend if number else replace(blend, start=first)  # y may have no values yet
            losses[: len(step.sizes)] += self._blend(own.start, step, task.buffers, True, own)
        for loss in self._later_steps(steps, task.buffers, blend):
            losses[: len(loss)] += loss
        if self.shared < self.network.size:
            return DenseSteps.of(task.count, None, y, x, self.shared), losses
        return _NativeSteps(task.count, None, y, x, self._unit), losses

    def _factors(
        self, clients: int, shared: tuple[float, ...], personal: tuple[float, ...] | None = None
    ) -> Tensor:
        """Returns a blend's factors, from α, β and γ for the shared and the personal weights."""
        own = () if self.shared == self.network.size else personal or shared
        return self._zeros.new_tensor([*shared, *own]).expand(clients, -1)

    def _few_alike(
        self, steps: Iterator[Step], task: LocalTraining, shifted: bool
    ) -> tuple[list[Step], FusedPass | None]:
        """Takes some of the steps. If they are all, and one call can run them, returns its pass."""
        seen = [next(steps)]
        if not (fused := self._whole(seen[0], task.any_x, task.buffers, shifted)):
            return seen, None
        seen += islice(steps, most := _stretch(fused, seen[0]))
        alike = len(seen) <= most and all(step.shapes == seen[0].shapes for step in seen)
        return seen, fused if alike else None

    def _whole(
        self,
        step: Step,
        x: Tensor,
        buffers: ClientBuffers,
        shifted: bool,
        only: Subset | None = None,
    ) -> FusedPass | None:
        """Returns the pass that takes all the step's clients with no help from PyTorch, if any."""
        first, *others = self._runs(step, x, buffers)
        fused = self._fused(first, shifted, only)
        return fused if fused and fused.is_self_contained and not others else None

    def _later_steps(
        self, steps: Iterable[Step], buffers: ClientBuffers, blend: Blend
    ) -> Iterator[Tensor]:
        """Takes steps of one shape in one call, where nothing between them needs PyTorch."""
        y = blend.out
        for _, alike in groupby(steps, lambda step: step.shapes):
            step = next(remaining := iter(alike))
            fused = self._whole(step, y[0], buffers, blend.shift is not None, blend.only)
            remaining = chain([step], remaining)
            if not fused:
                yield from (self._blend(y, step, buffers, True, blend) for step in remaining)
                continue
            while stretch := list(islice(remaining, _stretch(fused, step))):
                try:
                    yield fused.take_steps(stretch, blend)
                except ShapeChanged:  # PyTorch's operations all come before the first step
                    yield from (self._blend(y, each, buffers, True, blend) for each in stretch)
                except (RuntimeError, IndexError):
                    everyone = slice(0, len(step.sizes))
                    for each in stretch:  # so that plain PyTorch names the fault
                        self._pass_alone(self._at(y, len(y)), each, everyone, buffers, False)
                    raise

    def _fused(self, run: Run, shifted: bool, only: Subset | None) -> FusedPass | None:
        if not (run.compiled and run.compiled.shape in self.traits.compiled_shapes):
            return None
        moved = only.places if only else None
        if (key := (run.compiled, shifted, moved)) not in self._passes:
            kind = shifted, self.network.shared_parameters, moved
            self._passes[key] = FusedPass(run.compiled.graph, *kind, self._unit, self._scratch)
        return self._passes[key]

    def _blend(
        self, weights: Tensor, step: Step, buffers: ClientBuffers, keep: bool, blend: Blend
    ) -> Tensor:
        """Blends each client's gradient at its row of the weights, and returns the losses."""
        runs = self._runs(step, weights[0], buffers)
        losses = [self._blend_run(weights, step, run, buffers, keep, blend) for run in runs]
        return torch.cat(losses) if len(losses) > 1 else losses[0]

    def _blend_run(
        self,
        weights: Tensor,
        step: Step,
        run: Run,
        buffers: ClientBuffers,
        keep: bool,
        blend: Blend,
    ) -> Tensor:
        if fused := self._fused(run, blend.shift is not None, blend.only):
            try:
                loss, changed = fused(weights, step, run.clients, buffers, blend)
            except ShapeChanged:  # PyTorch's operations all come before the blend
                run = replace(run, compiled=None)
            except (RuntimeError, IndexError):
                self._pass_alone(self._at(weights, len(weights)), step, run.clients, buffers, False)
                raise
            else:
                for name, values in changed.items() if keep else ():
                    buffers.store(name, run.clients, values)
                return loss
        if keep and blend.start is weights and weights is not blend.out:
            blend.out[run.clients] = weights[run.clients]  # the pass may rewrite its weights
            weights, blend = blend.out, replace(blend, start=blend.out)
        loss, gradients = self._pass(self._at(weights, len(weights)), step, run, buffers, keep)
        flat = weights.new_empty(len(loss), self.network.size)
        for gradient, out in zip(gradients, self.network.views(flat), strict=True):
            gradient.write_to(out)
        blend.apply(run.clients, flat, self.shared)
        return loss


def _stretch(fused: FusedPass, step: Step) -> int:
    return max(1, _STRETCH // (fused.imported * len(step.sizes)))


def _rows(vectors: Tensor, clients: int) -> Tensor:
    packed = vectors if vectors.stride(-1) == 1 else vectors.contiguous()
    return packed.expand(clients, -1)
