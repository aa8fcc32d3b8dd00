"""A group's local steps in one task: its models, its descents and their optimizers."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from aux_opt import Correction, HookError, Oracle, Rows, Vectors
from aux_opt.interface.algorithm import overrides
from aux_opt.interface.checks import shaped, steps_within
from auxfed_client.aggregators.base import Mean, Sent
from auxfed_client.aggregators.privacy import WITHIN, Private
from auxfed_client.caching import cached_property
from auxfed_client.data.batches import Step
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.engines.base import LocalTraining, Moves, Subset, Summary
from auxfed_client.engines.optimizers import LocalOptimizer
from auxfed_client.exchange.groups import Group
from auxfed_client.exchange.messages import Cost
from auxfed_client.exchange.optimizers import Optimizers
from auxfed_client.exchange.oracle import StepOracle, checked_weights
from auxfed_client.exchange.plain_steps import train_each
from auxfed_client.exchange.probing import ProbeRows
from auxfed_client.hooks.draws import engines_turn, hooks_turn
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.model.personal import ClientModels
from auxfed_client.privacy.batches import private_batches
from auxfed_client.workers.states import OWN_MODEL, PERSONAL
from auxfed_common.errors import attributed_errors, suggestion


@dataclass
class Trained:
    """One model of each of a group's clients, as the descents so far have left it."""

    x: Tensor
    """What its moves are measured from: [P], or [C, P]."""
    first: ClientModels
    buffers: ClientBuffers
    steps: Moves | None = None
    """Of the last descent."""

    def now(self, only_personal: bool = False) -> ClientModels:
        """Returns the models as they stand, perhaps without the shared weights."""
        weights, steps = self.first.weights, self.steps
        if only_personal:
            weights = weights if steps is None or steps.personal is None else steps.personal
        elif steps is not None:
            weights = steps.weights()
        return ClientModels(weights, self.buffers.start, self.buffers.own)


class LocalSteps:
    """An `aux_opt.Local`."""

    def __init__(self, group: Group) -> None:
        self.group, self._worker, self._trial = group, group.worker, group.worker.trial
        self._clients, self.optimizers = len(group.ids), Optimizers(group)
        self.latest: Moves | None = None
        """The descent that the record describes: the last of the sent model, or else the last."""
        self.losses: Tensor | None = None
        self.taken: Tensor | None = None
        """How many steps those are the mean over."""
        self.counts = Sent()
        """How often DP-SGD clipped."""

    @property
    def x(self) -> Tensor:
        return self.group.sent_x()

    @property
    def points(self) -> Vectors:
        return self.group.points

    @property
    def steps(self) -> range:
        if not (count := self._trial.step_sampler.common_steps):
            raise HookError("local.steps needs the setting local.steps to be one number")
        return self.group.request.steps or range(count)

    @property
    def optimizer_state(self) -> Mapping[str, Tensor]:
        return MappingProxyType(self.optimizers.upcoming().state)

    @cached_property
    def correction(self) -> Correction:
        with self.group.hooks.running("correct"):
            correction = self._checked(
                self._trial.algorithm.correct(self.group.message, self.group)
            )
            self.group.check_state()
        return correction

    @cached_property
    def sent(self) -> Trained:
        """The model whose moves are sent."""
        group = self.group
        return Trained(group.x, group.models, group.models.client_buffers(self._clients))

    @cached_property
    def own(self) -> Trained:
        """The clients' whole second model, which starts as the first that they receive."""
        self._check_keeps_own_model()
        group, packing = self.group, self._worker.problem.whole_model
        stored = group.states.read(OWN_MODEL)
        if any(kept is None for kept in stored):
            group.sent_x("a client's own model starts, on its first visit, as x")
        each = zip(stored, packing.pack(group.models, self._clients), strict=True)
        rows = torch.stack([first if kept is None else kept.to(first) for kept, first in each])
        models = packing.unpack(rows, group.x[..., :0], group.buffers)
        return Trained(group.x, models, models.client_buffers(self._clients))

    @property
    def own_model(self) -> Tensor:
        return self.own.now().weights.clone()

    def keep(self, weights: Tensor) -> None:
        rows = checked_weights(self._worker, weights, self._clients, self._clients).detach()
        self._check_keeps_own_model()
        first = replace(sent := self.sent.now(), weights=sent.with_shared(rows).clone())
        self.own = Trained(self.sent.x, first, first.client_buffers(self._clients))

    @engines_turn()
    def descend(
        self,
        correction: Correction | None = None,
        *,
        gradient: Callable[[Tensor, Tensor, Oracle], Tensor] | None = None,
        penalty: Callable[[Tensor, Oracle], Tensor] | None = None,
        x: Tensor | None = None,
        start: Tensor | None = None,
        only: Collection[str] | None = None,
        lr: float | Tensor | None = None,
        passes: int = 1,
        draw: int = 0,
        own_model: bool = False,
        steps: range | None = None,
    ) -> Moves:
        worker, group, clients = self._worker, self.group, self._clients
        trained = self.own if own_model else self.sent
        correction = self.correction if correction is None else self._checked(correction)
        if (part := steps or group.request.steps) and isinstance(part, range) and part.start:
            correction = replace(correction, first=None)
        models = trained.now()
        if x is not None:
            size = worker.problem.size
            x = shaped("descend's x must be", x, [size], [clients, size]).detach()
            trained.x = x.to(group.x, memory_format=torch.contiguous_format, copy=True)
        elif trained.x is group.x and self.x._version != group.x_writes:
            raise HookError("it wrote to local.x. To start elsewhere, give descend a `start`")
        at_x = replace(models, weights=models.with_shared(trained.x))
        if start is not None:
            start = models.with_shared(checked_weights(worker, start, clients, clients).detach())
        elif x is None and (own_model or trained.steps) and not models.weights.equal(at_x.weights):
            start = models.weights
        indices = self._draw(draw, passes)
        count, indices = len(indices.sizes), self._part(indices, steps, passes)
        rates = (
            self._scheduled(count, indices) if lr is None else self._rates(lr, len(indices.sizes))
        )
        oracle = partial(StepOracle, worker, group.costs, at_x, trained.buffers)
        redirect = partial(self._redirect, gradient, penalty, oracle)
        task = LocalTraining(
            at_x.weights,
            trained.buffers,
            group.steps(worker.problem.helper, indices),
            count=worker.tensor(indices.counts),
            examples=int(indices.sizes.max(axis=1).sum()),
            correction=correction,
            optimizer=self.optimizers.next(rates),
            needs_mean_gradient=self._trial.algorithm.needs_mean_gradient,
            summary=self._summary(),
            on_step=worker.on_step,
            start=start,
            only=None if only is None else self._subset(only),
            redirect=redirect if gradient or penalty else None,
            x_differs=trained.x.ndim == 2,
            is_split=indices.is_split,
        )
        return self._train(trained, task, indices)

    @engines_turn()
    def gradient(self) -> Tensor:
        worker, trained, indices = self._worker, self.sent, self._part(self._draw(0, 1))
        task = LocalTraining(
            trained.first.with_shared(self.x),
            trained.buffers,
            self.group.steps(worker.problem.helper, indices),
            count=worker.tensor(indices.counts),
            examples=int(indices.sizes.max(axis=1).sum()),
            correction=Correction(),
            optimizer=LocalOptimizer((), 0.0, {}),
            needs_mean_gradient=True,
            is_split=indices.is_split,
        )
        gradient = self._train(trained, task, indices).mean_gradient
        assert gradient is not None
        return gradient

    def _train(self, trained: Trained, task: LocalTraining, indices: BatchIndices) -> Moves:
        worker = self._worker
        self._count(indices, task.correction)
        with attributed_errors(self.group.hooks.place):
            steps, losses = (
                self._private(task) if self._trial.pipeline.examples else worker.engine.train(task)
            )
        steps.known_loss = None if self._trial.pipeline.examples else losses
        return self._note(trained, steps, losses)

    @engines_turn()
    def train_each(self) -> Moves:
        sent = self.sent
        steps = train_each(
            self.group, sent.now(), sent.buffers, self.correction, self.optimizers.next()
        )
        sent.x = self.group.x
        return self._note(sent, steps, steps.loss)

    def batches(self, draw: int = 0) -> Iterator[Oracle]:
        group, sent = self.group, self.sent
        steps = group.steps(self._worker.problem.helper, self._part(self._draw(draw, 1)))
        for number in count():
            with engines_turn():
                step = next(steps, None)
            if step is None:
                return
            parts = group.costs, sent.now(), sent.buffers, step, number
            yield StepOracle(self._worker, *parts, _in_descent=False)

    def probe(self, weights: Tensor) -> Rows:
        return ProbeRows(self.group, weights)

    def store_models(self) -> Tensor | None:
        """Stores what the clients keep of their models. Returns whose weights are still finite."""
        problem, finite, kept = self._worker.problem, [], []
        self.optimizers.store()
        if problem.personal.width and self.latest is not None:
            kept.append((PERSONAL, problem.personal, self.sent.now(only_personal=True)))
        if "own" in vars(self) or (self._trial.algorithm.keeps_own_model and self.latest):
            kept.append((OWN_MODEL, problem.whole_model, self.own.now()))
        for name, packing, models in kept:
            self.group.states.write(name, rows := packing.pack(models, self._clients))
            finite.append(rows[:, : packing.weights].isfinite().all(1))
        return torch.stack(finite).all(0) if finite else None

    def _check_keeps_own_model(self) -> None:
        if not self._trial.algorithm.keeps_own_model:
            raise HookError("a client has its own model only if the algorithm sets keeps_own_model")

    def _note(self, trained: Trained, steps: Moves, losses: Tensor) -> Moves:
        trained.steps, steps.origin = steps, trained.x
        if trained is self.sent or self.sent.steps is None:
            count = steps.count
            if self.group.request.steps and self.losses is not None and self.taken is not None:
                count = self.taken + steps.count  # they are parts of one descent
                losses = self.losses.lerp(losses, steps.count / count)
            self.latest, self.losses, self.taken = steps, losses, count
        return steps

    def _private(self, task: LocalTraining) -> tuple[Moves, Tensor]:
        """Takes DP-SGD's steps."""
        worker, group, models = self._worker, self.group, self.sent.first
        visits, attacking = group.visits, group.request.attacking
        noised, batches = private_batches(worker, worker.problem.helper, models, visits, attacking)
        steps, _ = worker.engine.train(noised.source_of(replace(task, steps=batches)))
        self.counts = Sent({WITHIN: torch.tensor([int(noised.within), int(noised.examples.sum())])})
        return steps, noised.losses / worker.tensor(noised.examples.tolist())  # NaN if it drew none

    def _count(self, indices: BatchIndices, correction: Correction) -> None:
        """Counts a descent's gradients. A first step that is given takes none."""
        free = correction.first is not None and not self._worker.problem.personal.weights
        sizes, calls = indices.sizes[int(free) :], 2 if correction.anchor else 1
        self.group.costs[:, Cost.h_calls] += calls * (sizes > 0).sum(0)
        self.group.costs[:, Cost.h_examples] += calls * sizes.sum(0)

    def _summary(self) -> Summary | None:
        """Returns a request for the sum of the moves, if nothing will look at any client's own."""
        trial, group, request = self._trial, self.group, self.group.request
        if request.task.function != "train" or trial.takes_own_steps or request.attacking:
            return None
        if overrides(trial.algorithm, "send", "after_send") or trial.algorithm.needs_mean_gradient:
            return None
        route, problem = trial.pipeline.channels.get("delta"), self._worker.problem
        if not (route and route.linear and route.kind == "update") or problem.personal.weights:
            return None
        if route.keys or route.shape != (problem.size,) or route.aggregator.find(Mean) != Mean():
            return None
        weights = group.p if group.discounts is None else group.p * group.discounts
        private = route.aggregator.find(Private)
        return Summary(weights, request.measure, private.bound(request.clip) if private else None)

    def _draw(self, draw: int, passes: int) -> BatchIndices:
        if passes < 1:
            raise HookError("passes must be 1 or more")
        return self.group.draw_steps(self._trial.step_sampler.repeated(passes), draw)

    def _part(
        self, whole: BatchIndices, steps: range | None = None, passes: int = 1
    ) -> BatchIndices:
        """Returns the batches of these steps, or of the task's."""
        asked = self.group.request.steps
        if steps is None and asked is None:
            return whole
        if asked is None or passes > 1:
            raise HookError("descend's steps need an exchange with steps, and a single pass")
        return whole.only(asked if steps is None else steps_within("descend's", steps, asked))

    def _scheduled(self, count: int, part: BatchIndices) -> Tensor | None:
        """Returns η for each client in a part of `count` steps, unless it is always the round's."""
        if (rates := self.group.schedule(count)) is None:
            return None
        return self._worker.tensor([own[part.first :][: len(part.sizes)] for own in rates])

    def _rates(self, lr: float | Tensor, steps: int) -> float | Tensor:
        if not isinstance(lr, Tensor) or not lr.ndim:
            return float(lr)
        clients = self._clients
        shaped("descend's lr must be a number, or", lr, [clients], [clients, 1], [clients, steps])
        return lr.detach().to(self.group.p).reshape(clients, -1).expand(clients, steps)

    def _subset(self, names: Collection[str]) -> Subset:
        network = self._worker.network
        if isinstance(names, str) or not names:
            raise HookError("only must be a list of one or more parameters' names")
        for name in sorted(set(names) - set(network.names)):
            raise HookError(f"{name!r} isn't trained. {suggestion(name, network.names)}")
        places = frozenset(map(network.names.index, names))
        still = torch.ones(network.size, dtype=torch.bool, device=self._worker.device)
        views = network.views(still)
        for place in places:
            views[place].fill_(False)
        return Subset(places, still)

    def _checked(self, correction: Correction) -> Correction:
        """Returns a hook's correction, in a form that every engine can use."""
        if not isinstance(correction, Correction):
            raise HookError(f"it must give a Correction, not {type(correction).__name__}")
        first, size, added = correction.first, self._worker.problem.size, dict[str, Any]()
        shapes = (size,), (self._clients, size), (1, size)
        for name in ("offset", "shift"):
            if (rows := getattr(correction, name)) is not None:
                rows = shaped(f"a Correction's {name} must be", rows, *shapes).detach()
                added[name] = rows[0] if rows.ndim == 2 and len(rows) != self._clients else rows
        recipe = self._trial.optimizer
        if first is not None:
            shaped("a Correction's first must be", first, *shapes)
        elif [*added] == ["shift"] and not (recipe.transforms or recipe.own):
            added = {"offset": added["shift"], "shift": None}  # which plain SGD can fuse
        factors: Any = {name: getattr(correction, name) for name in ("scale", "anchor", "proximal")}
        for name, factor in factors.items():
            if isinstance(factor, Tensor) and factor.numel() != 1:
                raise HookError(f"a Correction's {name} must be one number")
            factors[name] = float(factor)
        return replace(correction, **added, **factors)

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
        batch = oracle(step, number)
        if gradient:
            with self.group.hooks.errors("`gradient` for descend"):
                g = shaped("it must return", gradient(y.clone(), g, batch), y.shape).detach()
                g = g.to(y, memory_format=torch.contiguous_format, copy=True)
        if penalty:
            with self.group.hooks.errors("`penalty` for descend"), torch.enable_grad():
                y = y.clone().requires_grad_()
                total = shaped("it must return", penalty(y, batch), y.shape[:1]).sum()
                g += torch.autograd.grad(total, y)[0]
        return g
