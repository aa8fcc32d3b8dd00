"""The engine that advances a whole chunk of clients in each tensor operation.

It replays the graph of one client's pass. A batch that has no graph goes to the loop engine.
"""

import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from aux_opt import Rows
from aux_opt.transforms import WHOLE
from auxfed_client.capture.graph import Graph
from auxfed_client.capture.program import ShapeChanged
from auxfed_client.data.batches import Step
from auxfed_client.engines.base import DenseSteps, Engine, LocalTraining, Moves
from auxfed_client.engines.graphs import Graphs, Run
from auxfed_client.engines.loop import LoopEngine
from auxfed_client.engines.passes import Passes
from auxfed_client.engines.weights import Dense, FastWeights, Gradient, LowRank, Terms
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.model.network import Network
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")


@dataclass
class _FusedSteps(Moves):
    """Moves that stay in the form of each parameter's local weights."""

    count: Tensor
    mean_gradient: Tensor | None
    _weights: Sequence[FastWeights]
    personal: Tensor | None

    def dense(self) -> Tensor:
        return torch.cat([w.delta().reshape(len(self.count), -1) for w in self._weights], dim=1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return torch.cat([w.weighted_delta(weights) for w in self._weights])

    def norms(self) -> Tensor:
        return torch.stack([w.squared_norms() for w in self._weights]).sum(0).sqrt()

    def cancelling(self) -> Tensor | float:
        return sum(w.cancelling() for w in self._weights)


@dataclass
class _Gradients(Rows):
    """Gradients that stay in the form of each parameter's, so a linear layer's is never formed."""

    _parts: Sequence[Gradient]
    _losses: Tensor
    _network: Network

    def dense(self) -> Tensor:
        flat = self._losses.new_empty(len(self._losses), self._network.size)
        for part, out in zip(self._parts, self._network.views(flat), strict=True):
            part.write_to(out)
        return flat

    def weighted_sum(self, weights: Tensor) -> Tensor:
        self.add_to(total := weights.new_zeros(self._network.size), weights)
        return total

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        for part, out in zip(self._parts, self._network.views(total), strict=True):
            part.add_weighted_sum(out, weights)

    def norms(self) -> Tensor:
        squares = (part.squared_norms() for part in self._parts)
        return reduce(Tensor.add, squares, torch.zeros_like(self._losses)).sqrt()

    def cancelling(self) -> Tensor | float:
        return sum(part.cancelling() for part in self._parts)


class BatchedEngine(Engine):
    """The engine that replays one client's graph for a whole chunk.

    `known` has graphs that needn't be captured again, by shape.
    """

    def __init__(self, loop: LoopEngine, known: Mapping[Hashable, Graph] | None = None) -> None:
        super().__init__(loop.learner, loop.decay, loop.info)
        self._loop, self._graphs = loop, Graphs(loop, known or {}, self._give_up)
        self._fallback: str | None = None

    def groups(self, clients: int) -> list[slice]:
        return [slice(0, clients)]

    def forget(self) -> None:
        self._loop.forget()
        self._graphs = Graphs(self._loop, {}, self._give_up)

    def _give_up(self, reason: str) -> None:
        """Refuses to leave a run to the loop engine or, if the engine wasn't named, says so."""
        if self.info.must_be_batched:
            raise InputError(
                f"execution.engine: batched can't run this model, because {reason}. "
                "Use auto or loop"
            )
        if not self._fallback:
            log.warning("The loop engine takes over from the batched one, because %s.", reason)
            self._fallback = reason

    def take_passes(self) -> Passes:
        return super().take_passes() + self._loop.take_passes() + Passes(fallback=self._fallback)

    def _count(self, passes: int, batched_share: float) -> None:
        self.passes += Passes(passes, passes * batched_share)

    def data_gradient(
        self, weights: Tensor, step: Step, buffers: ClientBuffers, keep: bool
    ) -> tuple[Tensor, Tensor]:
        clients = len(step.sizes)
        losses, flat = weights.new_empty(clients), weights.new_empty(clients, self.network.size)
        runs = self._runs(step, weights.view(-1, self.network.size)[0], buffers)
        at = self._parameters(weights, runs)
        for run in runs:
            losses[run.clients], gradients = self._pass(at, step, run, buffers, keep)
            self._flatten(gradients, flat[run.clients])
        return losses, flat

    def _parameters(self, weights: Tensor, runs: list[Run]) -> list[FastWeights]:
        """Returns each parameter's part of the weights, for these runs' passes."""
        return self._at(weights, runs[-1].clients.stop)

    def _flatten(self, gradients: Sequence[Gradient], flat: Tensor) -> None:
        """Writes each parameter's gradients into their place in [C, P]."""
        for gradient, out in zip(gradients, self.network.views(flat), strict=True):
            gradient.write_to(out)

    def gradient_rows(
        self, points: Sequence[tuple[float, Tensor]], step: Step, buffers: ClientBuffers
    ) -> Iterator[tuple[Tensor, Rows]]:
        coefficients, at = zip(*((c, self._at(x, len(step.sizes))) for c, x in points), strict=True)
        for run in self._runs(step, points[0][1], buffers):
            losses, each = zip(*(self._pass(x, step, run, buffers, False) for x in at), strict=True)
            parts = [
                Gradient.of([*zip(coefficients, own, strict=True)])
                for own in zip(*each, strict=True)
            ]
            yield losses[0], _Gradients(parts, losses[0], self.network)

    def weighted_probe(
        self, x: Tensor, step: Step, buffers: ClientBuffers, weights: Tensor
    ) -> Tensor:
        """Returns Σ weights_i·∇h_i(x), without forming any client's gradient of a linear layer."""
        total, at_x = self.decay.gradient(x).mul_(weights.sum()), self._at(x, len(weights))
        for run in self._runs(step, x, buffers):
            gradients = self._pass(at_x, step, run, buffers, keep=False)[1]
            for gradient, out in zip(gradients, self.network.views(total), strict=True):
                gradient.add_weighted_sum(out, weights[run.clients])
        return total

    def train(self, task: LocalTraining) -> tuple[Moves, Tensor]:
        correction, lr = task.correction, task.affine_lr
        only_offset = (correction.scale, correction.anchor, correction.proximal) == (1, 0, 0)
        only_offset = only_offset and task.start is None and not task.only
        hidden = task.needs_mean_gradient and not (only_offset and lr)
        if hidden or lr is None or not self._decays_alike:
            return super().train(task)
        shrink = lr * (correction.scale * self.decay.rate + correction.proximal)
        steps, losses = self._train_affine(task, lr, shrink, self._offset(task))
        if task.needs_mean_gradient:  # the move is −η·K·(mean gradient + offset)
            mean = steps.delta() / (-lr * task.count[:, None])
            steps.mean_gradient = mean if correction.offset is None else mean - correction.offset
        return steps, losses / task.count

    @property
    def _decays_alike(self) -> bool:
        return not self.decay.rate or self.decay.spans == WHOLE

    def _offset(self, task: LocalTraining) -> Tensor | None:
        """Returns the part of G that is the same in every step, for all the weights.

        Decay splits into λ·(y − x), which shrinks towards x, and λ·x, which is part of this.
        """
        offset, x, shared = task.correction.offset, task.x, self.shared
        if decay := self.decay.rate * (task.correction.scale - task.correction.anchor):
            common = (x if task.x_differs else task.any_x)[..., :shared]
            offset = decay * common if offset is None else offset.add(common, alpha=decay)
        if x.shape[-1] == shared or (offset is None and not self.decay.rate):
            return offset
        rows = x.shape[:-1] if offset is None else offset.shape[:-1]
        whole = self.decay.rate * x if self.decay.rate else x.new_zeros(*rows, x.shape[-1])
        whole[..., :shared] = 0 if offset is None else offset
        return whole

    def _train_affine(
        self, task: LocalTraining, lr: float, shrink: float, offset: Tensor | None
    ) -> tuple[Moves, Tensor]:
        """Takes steps of y ← y + shrink·(x − y) − η·(offset + scale·∇(y) − anchor·∇(x)).

        For personal weights, the shrink is η·λ, the scale 1 and the anchor 0. Returns the steps'
        outcome, and the sum of each client's losses.
        """
        correction, shared = task.correction, self.network.shared_parameters
        moved = sorted(task.only.places) if task.only else range(len(self.network.parameters))
        weights: list[FastWeights] = []
        at_x = self._at(task.x, len(task.count)) if correction.anchor else []
        losses = task.x.new_zeros(len(task.count))
        for step in task.steps:
            for run in self._runs(step, task.any_x, task.buffers):
                weights = weights or self._fast_weights(task, offset, step, run)
                anchors = self._pass(at_x, step, run, task.buffers, keep=False)[1] if at_x else []
                loss, gradients = self._pass(weights, step, run, task.buffers, keep=True)
                losses[run.clients] += loss
                for place in moved:
                    terms: Terms = [(-lr, gradients[place])]
                    if place < shared:
                        terms = [(-lr * correction.scale, gradients[place])]
                        terms += [(lr * correction.anchor, anchors[place])] if anchors else []
                    own_shrink = shrink if place < shared else lr * self.decay.rate
                    weights[place] = weights[place].step(run.clients, own_shrink, lr, terms)
        own = [w.dense().values.reshape(len(losses), -1) for w in weights[shared:]]
        personal = torch.cat(own, 1) if own else None
        if not shared:
            return DenseSteps(task.count, None, losses.new_zeros(len(losses), 0), personal), losses
        return _FusedSteps(task.count, None, weights[:shared], personal), losses

    def _runs(self, step: Step, x: Tensor, buffers: ClientBuffers) -> list[Run]:
        if self._loop.fixed_buffers_hold(buffers):
            return list(self._graphs.runs(step, x))
        self._give_up("a buffer has changed that stayed the same in the preflight")
        return [Run(slice(client, client + 1), None) for client in range(len(step.sizes))]

    def _at(self, weights: Tensor, clients: int) -> list[FastWeights]:
        views = self.network.views(weights.view(-1, self.network.size))
        return [Dense(view.expand(clients, *view.shape[1:])) for view in views]

    def _fast_weights(
        self, task: LocalTraining, offset: Tensor | None, step: Step, first: Run
    ) -> list[FastWeights]:
        """Returns every client at its start."""
        network, clients = self.network, len(task.count)
        xs = network.views(task.x if task.x_differs else task.any_x)[: network.shared_parameters]
        xs += network.views(task.x)[network.shared_parameters :]
        offsets = [None] * len(xs) if offset is None else network.views(offset)
        starts = network.views(task.first_weights())
        passes = -(-task.examples // step.sizes[0]) * (2 if task.correction.anchor else 1)
        together = task.start is None and not task.x_differs
        linear_rows = first.compiled.linear_rows if first.compiled and together else {}
        weights: list[FastWeights] = []
        for place, (x, own_offset, start) in enumerate(zip(xs, offsets, starts, strict=True)):
            rank = passes * linear_rows.get(place, 0) if place < network.shared_parameters else 0
            if rank and rank * sum(x.shape) <= x.numel():  # the factors are the smaller form
                weights.append(LowRank(clients, rank, x, own_offset))
            else:
                weights.append(Dense(start.repeat(*[1] * start.ndim), x, own_offset))
        return weights

    def _pass(
        self, weights: list[FastWeights], step: Step, run: Run, buffers: ClientBuffers, keep: bool
    ) -> tuple[Tensor, list[Gradient]]:
        """Returns the run's losses, and each parameter's gradient."""
        if run.compiled is None:
            return self._pass_alone(weights, step, run.clients, buffers, keep)
        try:
            loss, gradients, changed = run.compiled(weights, step, run.clients, buffers)
        except ShapeChanged:
            return self._pass_alone(weights, step, run.clients, buffers, keep)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError):
            # If the fault is in the data, plain PyTorch raises it with the user's own traceback.
            self._pass_alone(weights, step, run.clients, buffers, keep=False)
            raise
        self._count(len(loss), run.compiled.batched_share)
        if keep:
            buffers.store(changed, run.clients)
        return loss, gradients

    def _pass_alone(
        self,
        weights: list[FastWeights],
        step: Step,
        clients: slice,
        buffers: ClientBuffers,
        keep: bool,
    ) -> tuple[Tensor, list[Gradient]]:
        weights[:] = dense = [own.dense() for own in weights]
        count = clients.stop - clients.start
        flat = torch.cat([own.rows(clients).reshape(count, -1) for own in dense], dim=1)
        each = [
            self._loop.client_gradient(own, step, client, buffers, keep)
            for client, own in enumerate(flat, clients.start)
        ]
        for own, rewritten in zip(dense if keep else (), self.network.views(flat), strict=False):
            own.rows(clients).copy_(rewritten)
        losses, gradients = (torch.stack(parts) for parts in zip(*each, strict=True))
        return losses, [Gradient(part) for part in self.network.views(gradients)]
