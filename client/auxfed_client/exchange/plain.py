"""One client and its model, for hooks that are written in plain PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from aux_opt import Correction, HookError, Vectors
from aux_opt.interface.checks import check_type, shaped, storable
from aux_opt.transforms import Corrected, Step
from auxfed_client.caching import cached_property
from auxfed_client.data.batches import Batch
from auxfed_client.engines.optimizers import LocalOptimizer
from auxfed_client.exchange.examples import ExampleSet
from auxfed_client.exchange.groups import Group
from auxfed_client.exchange.messages import Cost
from auxfed_client.model.personal import ClientModels
from auxfed_client.model.purity import untouched
from auxfed_client.randomness import Purpose, seed_globals
from auxfed_client.trees import leaves
from auxfed_client.workers.states import ALGORITHM, Changes


class PlainClient:
    """An `aux_opt.Client` and its `Loader`: the client at one place in a group."""

    def __init__(
        self,
        group: Group,
        place: int,
        purpose: Purpose,
        optimizer: LocalOptimizer,
        correction: Correction,
    ) -> None:
        self._group, self._place, self._purpose = group, place, purpose
        self._worker, self._learner = group.worker, group.worker.lent
        self._optimizer, self._correction = optimizer, correction
        self.id, self.round, self.lr = group.ids[place], group.round, group.lr
        self.last_seen, self.generator = group.seats[place].last_seen, group.generators[place]
        self._declared = {name: rows[place] for name, rows in group.state.items()}
        self._stored = group.states.current(place, ALGORITHM)
        own = {name.removeprefix(ALGORITHM): value for name, value in self._stored.items()}
        self.state: Vectors = own | self._declared
        self.batch: Batch | None = None
        """The latest that the loader gave."""
        self.batches = self.steps = self._passes = 0
        self.loaded = False
        self.losses: list[Tensor] = []
        self.gradient_sum: Tensor | int = 0

    @contextmanager
    def holding(self, model: ClientModels) -> Iterator[nn.Module]:
        """Lends the model with these weights, and afterwards undoes whatever was done to it."""
        network = self._learner.network
        parameters = [*network.module.parameters()]
        before = [(p.data, p.requires_grad, dict(p._backward_hooks or {})) for p in parameters]
        network.load(model.weights)
        network.load_buffers(model.buffers)
        self._first = model
        try:
            with untouched(network.module, self._learner.criterion.function), torch.enable_grad():
                yield network.module.train()
                network.check_frozen()
        finally:
            for parameter, (data, trained, hooks) in zip(parameters, before, strict=True):
                parameter.data, parameter.grad, parameter.requires_grad = data, None, trained
                for key in (added := parameter._backward_hooks or {}).keys() - hooks.keys():
                    del added[key]

    def model(self) -> ClientModels:
        """Returns a copy of the model as it stands."""
        return ClientModels(self.weights(), self._learner.network.buffers())

    def keep_state(self) -> None:
        """Stores `state` as the hook has left it."""
        state, changes = storable("client.state", self.state), Changes.fromkeys(self._stored)
        for name, value in state.items():
            if not isinstance(name, str):
                raise HookError(f"client.state's keys must be strings, and one is {name!r}")
            changes[ALGORITHM + name] = value.clone()
        for name, row in self._declared.items():
            value = shaped(f"client.state[{name!r}] must be", state.get(name), row.shape)
            check_type(f"client.state[{name!r}]", value, row)
            row.copy_(changes[ALGORITHM + name])  # type: ignore[arg-type]
        self._group.states.assign(self._place, changes)

    def __len__(self) -> int:
        return len(self._group.request.steps or range(self._round_steps))

    @cached_property
    def _round_steps(self) -> int:
        held = self._worker.problem.helper.partition.sizes[self.id]
        return len(self._worker.trial.step_sampler.of(self.id).sizes(int(held)))

    @cached_property
    def _rates(self) -> list[float]:
        """η in each of the loader's steps. Any further steps have the last."""
        group = self._group
        rates = group.schedule(self._round_steps) if self._purpose == Purpose.STEPS else None
        first = group.request.steps.start if group.request.steps else 0
        return rates[self._place][first:] if rates else [self.lr]

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        worker, group, helper = self._worker, self._group, self._worker.problem.helper
        draw, self._passes = self._passes, self._passes + 1
        sampler = replace(worker.trial.step_sampler, micro=None)
        if self._purpose == Purpose.STEPS:
            indices = group.draw_steps(sampler, draw, slice(self._place, self._place + 1))
            indices = indices.only(group.request.steps) if group.request.steps else indices
        else:
            indices = group.draw(sampler, helper, self._purpose, *([draw] if draw else []))
        model, calls = group.models.of(self._place), worker.trial.algorithm.costs.gradients_per_step
        for step in worker.steps(helper, indices, model, group.request.attacking):
            self.batch, self.batches = step.batch(0), self.batches + 1
            group.costs[self._place, Cost.h_calls] += calls
            group.costs[self._place, Cost.h_examples] += calls * len(self.batch)
            seed_globals(self.batch.seed, worker.device)  # for the masks that the engines draw
            yield self.batch.inputs, self.batch.targets

    @property
    def x(self) -> Tensor:
        return self._group.sent_x().clone()

    @property
    def train(self) -> ExampleSet:
        return self._group.train[self._place]

    @property
    def validation(self) -> ExampleSet:
        return self._group.validation[self._place]

    def weights(self) -> Tensor:
        network = self._learner.network
        return torch.cat(
            [network.module.get_parameter(n).detach().flatten() for n in network.names]
        )

    def load(self, weights: Tensor) -> None:
        layout = self._worker.problem.layout
        shaped("client.load takes", weights, [layout.shared_size], [layout.size])
        now = self.weights()
        now[: len(weights)] = weights.detach()
        self._learner.network.load(now)
        self.loaded = True
        if not self.steps:  # if no x was sent, a correction measures from here
            self._first = replace(self._first, weights=now)

    def forward(self, inputs: Any) -> Any:
        return self._learner.output(inputs)

    def loss(self, inputs: Any, targets: Any) -> Tensor:
        batch, learner = self.batch, self._learner
        if batch is None or targets is not batch.targets:
            count = _count(inputs, targets)
            batch = Batch(inputs, targets, self._worker.tensor([1 / count] * count))
        losses = learner.losses(replace(batch, inputs=inputs, targets=targets))[1]
        loss = learner.total(losses, batch.weights)
        self.losses.append(learner.recorded(losses, loss))
        return loss

    def step(self, loss: Tensor, lr: float | None = None) -> None:
        learner, trial, correction = self._learner, self._worker.trial, self._correction
        if correction.anchor:
            raise HookError("a Correction's anchor needs the engine's steps, and not client.step")
        network, y = learner.network, self.weights()[None]
        network.module.zero_grad()
        learner.backward(shaped("client.step takes", loss, []))
        direction = learner.gradient()[None]
        network.module.zero_grad()
        trial.optimizer.coupled.add_to(direction, y)
        if trial.algorithm.needs_mean_gradient:
            self.gradient_sum = self.gradient_sum + direction[0]
        optimizer, now = self._optimizer, Step(self.steps, y, self._first.weights, {})
        if self._group.has_x:
            now = now._replace(x=self._group.x)
        correct = Corrected(correction, self._worker.problem.size)
        if lr is None:
            scheduled = self._rates[min(self.steps, len(self._rates) - 1)]
            lr = scheduled if self.lr == self._group.lr else self.lr  # the hook may have set it
        optimizer = replace(optimizer, lr=float(lr))
        optimizer.step(direction, now, correct, self._frozen_by_hook())
        network.load(y[0])
        self.steps += 1

    def _frozen_by_hook(self) -> Tensor | None:
        parameters = self._learner.network.parameters
        if all(parameter.requires_grad for parameter in parameters):
            return None
        flags = (torch.full_like(p, not p.requires_grad, dtype=torch.bool) for p in parameters)
        return torch.cat([each.flatten() for each in flags])


def _count(inputs: Any, targets: Any) -> int:
    """Returns how many examples a batch of the hook's own making has."""
    for leaf in leaves((targets, inputs)):
        if isinstance(leaf, Tensor) and leaf.ndim and len(leaf):
            return len(leaf)
    raise HookError("client.loss needs a batch with at least one example")
