"""The exchange that scores clients one by one, each with its own model and on its own examples."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch

from aux_opt import Correction, HookError, Vectors
from aux_opt.interface.algorithm import overrides
from aux_opt.interface.checks import shaped
from auxfed_client.engines.base import LocalTraining
from auxfed_client.evaluation.scores import ModelState, Scores, Slice, evaluate
from auxfed_client.exchange.groups import Group, groups
from auxfed_client.exchange.local import LocalSteps, Trained
from auxfed_client.exchange.messages import Chunk, Request
from auxfed_client.exchange.plain import PlainClient
from auxfed_client.hooks.memory import MemoryCheck
from auxfed_client.model.personal import ClientModels
from auxfed_client.model.purity import untouched
from auxfed_client.randomness import Purpose
from auxfed_client.workers.states import OWN_MODEL, Changes
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import attributed_errors


@dataclass(frozen=True)
class Scoring:
    """What is to be measured on one client."""

    trained: list[Slice]
    """For the model that its steps start from: the shared weights, and its personal ones."""
    own: list[Slice]
    """For the model that it would use."""
    can_train: bool
    fine_tune_steps: int


@dataclass(frozen=True)
class ScoredChunk(Chunk):
    scorings: list[Scoring]


@dataclass(frozen=True)
class ClientValues:
    """Some clients' pooled statistics, and the values on each one's own examples."""

    pooled: Scores = field(default_factory=Scores)
    values: dict[int, dict[str, float]] = field(default_factory=dict)
    changed_attributes: frozenset[str] = frozenset()

    def __add__(self, other: "ClientValues") -> "ClientValues":
        changed = self.changed_attributes | other.changed_attributes
        return ClientValues(self.pooled + other.pooled, self.values | other.values, changed)


class _CopiedWhenRead(MutableMapping[Any, Any]):
    """The coordinator's state, for one client. It may have a model for each of the others too."""

    def __init__(self, group: Group) -> None:
        self._device, sent = group.worker.device, dict(group.request.messages[0].values)
        self._copies = group.worker.trial.stateful.taken(sent) if sent else {}
        for value in self._copies.values():
            if isinstance(value, torch.nn.Module):
                value.to(self._device)
        self._all = self._copies | sent

    def __getitem__(self, name: Any) -> Any:
        if name not in self._copies:
            self._copies[name] = self._all[name].to(self._device, copy=True)
        return self._copies[name]

    def __setitem__(self, name: Any, value: Any) -> None:
        self._copies[name] = self._all[name] = value

    def __delitem__(self, name: Any) -> None:
        del self._all[name]
        self._copies.pop(name, None)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)


def score_clients(
    worker: Worker, request: Request, chunk: ScoredChunk, stored: Sequence[Vectors]
) -> tuple[ClientValues, list[Changes]]:
    """Scores a chunk's clients. Their states stay as they are."""
    trial, run = worker.trial, partial(_scored, worker, request, chunk, stored)
    if overrides(trial.algorithm, "personalise", "predict"):
        memory = MemoryCheck(trial.algorithm, trial.attributes)
        found = memory.run(run, elsewhere=request.changed_attributes)
        return replace(found, changed_attributes=frozenset(memory.changed)), [{} for _ in stored]
    return run(), [{} for _ in stored]


def _scored(
    worker: Worker, request: Request, chunk: ScoredChunk, stored: Sequence[Vectors]
) -> ClientValues:
    found, algorithm = ClientValues(), worker.trial.algorithm

    def measure(model: ClientModels, parts: list[Slice], predict: Any = None) -> Scores:
        state = ModelState(request.round, model.weights, model.buffers, predict)
        return sum((evaluate(worker, state, part) for part in parts), Scores())

    each = zip(groups(worker, request, chunk, stored, alone=True), chunk.scorings, strict=True)
    for group, scoring in each:
        local, model = LocalSteps(group), group.models.of(0)
        state: Any = _CopiedWhenRead(group)
        found += ClientValues(measure(model, scoring.trained))
        if not scoring.own:
            continue
        if (row := group.states.read(OWN_MODEL)[0]) is not None:
            row = row.to(worker.device)[None]
            model = worker.problem.whole_model.unpack(row, row[0, :0], group.buffers).of(0)
        if scoring.can_train and overrides(algorithm, "personalise"):
            client = _client(local)
            with group.hooks.running("personalise"), client.holding(model) as module:
                returned = algorithm.personalise(module, client, client, state)  # type: ignore[func-returns-value]
                if returned is not None and returned is not module:
                    raise HookError("it must change the model that it is given, and return nothing")
                model = client.model()
        if scoring.can_train and scoring.fine_tune_steps:
            model = _fine_tuned(local, model, scoring.fine_tune_steps)
        predicts = overrides(algorithm, "predict")
        with _predictor(local, model, state) if predicts else nullcontext() as predict:
            scores = measure(model, scoring.own, predict)
        found += ClientValues(scores, {group.ids[0]: scores.values(worker.metrics)})
    return found


def client_loss(message: Vectors, group: Group, local: LocalSteps) -> Vectors:
    """The task of a selector's query: returns each client's mean loss on its examples of f."""
    held = [group.worker.problem.target.partition.indices(client) for client in group.ids]
    return {"loss": torch.stack([own.loss(local.x) for own in group.examples("train", held)])}


def _client(local: LocalSteps) -> PlainClient:
    return PlainClient(local.group, 0, Purpose.FINE_TUNING, local.optimizers.next(), Correction())


@contextmanager
def _predictor(
    local: LocalSteps, model: ClientModels, state: Vectors
) -> Iterator[Callable[[Any], Any]]:
    """Gives a function from inputs to what the algorithm's `predict` makes of them."""
    group, client, calls = local.group, _client(local), count()

    def predict(inputs: Any) -> Any:
        with group.hooks.running("predict"), untouched(module), torch.no_grad():
            outputs = group.worker.trial.algorithm.predict(module, inputs, client, state)
            if not next(calls) and isinstance(like := client.forward(inputs), torch.Tensor):
                shaped("like the model, it must return", outputs, like.shape)
            return outputs

    with client.holding(model) as module:
        module.eval()
        yield predict


def _fine_tuned(local: LocalSteps, model: ClientModels, steps: int) -> ClientModels:
    """Returns the model after uncorrected steps on all its weights."""
    group, worker, helper = local.group, local.group.worker, local.group.worker.problem.helper
    worker.begin(training=True)
    sampler = replace(worker.trial.step_sampler.taking(steps), poisson=False)
    indices = group.draw(sampler, helper, Purpose.FINE_TUNING)
    trained = Trained(model.weights[: worker.problem.size], model, model.client_buffers(1))
    task = LocalTraining(
        model.weights,
        trained.buffers,
        worker.steps(helper, indices, model),
        count=worker.tensor(indices.counts),
        examples=int(np.sum(indices.sizes)),
        correction=Correction(),
        optimizer=local.optimizers.next(),
        is_split=indices.is_split,
    )
    with attributed_errors(f"while fine-tuning {group.hooks.place}"):
        trained.steps = worker.engine.train(task)[0]
    trained.steps.origin = trained.x
    return trained.now().of(0)
