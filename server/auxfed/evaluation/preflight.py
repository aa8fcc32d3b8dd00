"""Tries a run's metrics on a few held-out examples, so that none records a wrong number."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from math import isclose

import numpy as np
import torch
from torch import Tensor

from auxfed.evaluation.alignment import misread_classes, misread_numbers
from auxfed.evaluation.outputs import meaning_of
from auxfed.evaluation.tried_batch import TriedBatch
from auxfed_client.data.batches import Batch
from auxfed_client.data.examples import Examples
from auxfed_client.data.partition import Indices
from auxfed_client.evaluation.scores import ModelState, Scores, Slice, evaluate
from auxfed_client.model.built_in import BuiltIn
from auxfed_client.model.info import Meaning
from auxfed_client.model.metrics import load_metrics, record_name
from auxfed_client.model.metrics.base import reads_tokens
from auxfed_client.model.metrics.means import ratio
from auxfed_client.model.metrics.predictions import OWN_METRIC, UnknownOutputs
from auxfed_client.randomness import seed_globals
from auxfed_client.workers.plan import Plan
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError, UserCodeError, attributed_errors

_FEWEST, _MOST = 4, 128
"""How many examples are tried. It depends on the cost of a pass."""
_MOST_BATCHES = 4


class MetricPreflight:
    """The first model on a sample of one split. Leaving it puts the network back as it was."""

    def __init__(self, worker: Worker, plan: Plan, split: str) -> None:
        problem, network = self._problem, self._network = worker.problem, worker.network
        self._plan, self._trial = replace(plan, engine="loop"), worker.trial
        self._device, self._split = worker.device, split
        self._model = ModelState(0, network.weights(), network.buffers())
        self._examples = problem.data.splits()[split]
        affordable = min(2**24 // plan.info.activations, 2 * 10**9 // max(1, plan.info.work))
        self._indices = _sample(self._examples, int(np.clip(affordable, _FEWEST, _MOST)))
        self._batches = torch.from_numpy(self._indices).split(plan.scoring_size)[:_MOST_BATCHES]
        self._base = self._worker(())
        self._criterion = self._base.learner.criterion

    def __enter__(self) -> "MetricPreflight":
        self._reset()
        return self

    def __exit__(self, *_: object) -> None:
        self._reset().begin(training=True)

    def meaning(self) -> Meaning:
        """Finds how the metrics are to read the outputs, and has the later checks read them so."""
        problem, plan, meaning = self._problem, self._plan, Meaning()
        if problem.loss.outputs or self._needs_meaning():
            built_in = isinstance(problem.model.factory, BuiltIn)
            meaning = meaning_of(self._first, problem.loss.outputs, built_in)
        meaning = replace(meaning, weighs_examples=self._weighs_examples())
        self._plan = replace(plan, info=replace(plan.info, meaning=meaning))
        self._criterion.meaning = meaning
        return meaning

    def check_masks(self) -> None:
        """Refuses floats in a mask that the loss takes as class numbers, unless they are whole."""
        if not self._criterion.takes_classes:
            return
        scores, targets = self._first.scores, self._first.batch.targets
        if scores is None or not targets.is_floating_point() or scores.shape == targets.shape:
            return
        for name, split in self._problem.data.splits().items():
            values = split.target_values()
            if values is not None and len(fractions := values[values != values.round()]):
                raise InputError(
                    f"loss: cross-entropy needs a class number for each position, and the {name} "
                    f"masks have {fractions[0]:g}. Don't scale a mask, or interpolate it"
                )

    def check(self, name: str) -> None:
        """Refuses an entry of `evaluation.metrics` that doesn't fit the model or the loss."""
        metrics = load_metrics([name])
        try:
            self._evaluate((name,), self._indices).values(metrics)
        except UnknownOutputs as error:
            if ending := self._ending():
                error.args = (f"{error}. The model's last function gives {ending}",)
            raise
        if reason := self._misread(metrics[record_name(name)].reads):
            raise InputError(
                f"evaluation.metrics: {record_name(name)} doesn't fit this run: {reason}. "
                f"{OWN_METRIC}"
            )

    @cached_property
    def _first(self) -> TriedBatch:
        return self._try(self._batches[0])

    @cached_property
    def _all(self) -> list[TriedBatch]:
        return [self._first, *map(self._try, self._batches[1:])]

    def _try(self, indices: Tensor) -> TriedBatch:
        worker = self._reset()
        with attributed_errors(f"on the {self._split} examples, in the preflight"):
            inputs, targets = worker.feed(self._examples).plain(indices)
            return TriedBatch(
                worker.learner,
                Batch(inputs, targets, torch.ones(len(indices), device=self._device)),
            )

    def _ending(self) -> str | None:
        scores = self._first.scores
        return None if scores is None else self._first.ending(scores)

    def _reads_tokens(self) -> bool:
        first = self._first
        return reads_tokens(self._criterion, first.output, first.batch.targets, first.calls)

    def _needs_meaning(self) -> bool:
        """Spares a language model the passes: what it gives to cross-entropy is logits."""
        read = {metric.reads for metric in load_metrics(self._problem.metrics).values()}
        if "classes" in read and not self._reads_tokens():
            return True
        return bool(read & {"classes", "tokens"} and self._ending())

    def _misread(self, reads: str | None) -> str | None:
        plain = self._criterion.takes_classes or self._criterion.is_binary
        if reads == "numbers":
            find = misread_numbers
        elif reads == "classes" and not plain and not self._reads_tokens():
            find = misread_classes
        else:
            return None
        reasons = (find(tried, tried.scores) for tried in self._all if tried.scores is not None)
        return next(filter(None, reasons), None)

    def _weighs_examples(self) -> bool:
        """Returns whether the mean of two parts' losses is the whole's only if examples weigh."""
        indices = self._batches[0].numpy()
        if self._plan.info.per_example or self._criterion.takes_classes or len(indices) < _FEWEST:
            return False
        calls, targets = self._first.calls, self._first.batch.targets
        one_each = self._examples.form.labelled and getattr(targets, "ndim", 0) == 1
        if one_each or (len(calls) == 1 and calls[0].reduced):
            return False
        parts = np.array_split(indices, 2)
        with suppress(UserCodeError):  # the loss may need larger batches
            whole, *each = (
                self._evaluate((), part).statistics[self._split, "loss"]
                for part in (indices, *parts)
            )
            by_examples = np.average([*map(ratio, each)], weights=[*map(len, parts)])
            off = abs(by_examples - ratio(whole))
            closer = 10 * off < abs(ratio(each[0] + each[1]) - ratio(whole))
            return bool(closer) and isclose(by_examples, ratio(whole), rel_tol=1e-5)
        return False

    def _worker(self, metrics: tuple[str, ...]) -> Worker:
        return Worker(
            replace(self._problem, metrics=metrics), self._plan, str(self._device), self._network
        ).working_for(self._trial)

    def _reset(self) -> Worker:
        """Returns a worker whose model is the first one, in evaluation mode."""
        self._base.begin(training=False)
        self._network.load(self._model.x)
        self._network.load_buffers(self._model.buffers)
        seed_globals(0, self._device)
        return self._base

    def _evaluate(self, metrics: tuple[str, ...], indices: Indices) -> Scores:
        part = Slice(self._split, indices, np.ones(len(indices)))
        return evaluate(self._worker(metrics), self._model, part)


def _sample(examples: Examples, count: int) -> Indices:
    """Picks examples from all over the split, after some for each least and greatest label."""
    picked = [np.linspace(0, len(examples) - 1, count).astype(np.int64)]
    if examples.form.labelled:
        rows = examples.all_targets().reshape(len(examples), -1)
        for ends in (rows.amin(1), rows.amax(1)):
            firsts = np.unique(ends.double().numpy(), return_index=True)[1]
            picked.insert(0, firsts[np.linspace(0, len(firsts) - 1, count // 2).astype(np.int64)])
    indices = np.concatenate(picked)
    return indices[np.sort(np.unique(indices, return_index=True)[1])][:count]
