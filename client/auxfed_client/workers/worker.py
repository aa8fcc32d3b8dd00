"""A worker: a model, an engine and the data, on one device. It keeps only caches between tasks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from aux_opt import Attack, Vectors
from aux_opt.transforms import Decay
from auxfed_client.caching import cached_property
from auxfed_client.capture.convolutions import avoid_faulty_layouts
from auxfed_client.data.augment import build_augment
from auxfed_client.data.batches import Batch, ListedStep, SplitStep, Step
from auxfed_client.data.examples import Examples
from auxfed_client.data.objective import Objective
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.engines.base import Engine
from auxfed_client.engines.flat import batched_engine
from auxfed_client.engines.loop import LoopEngine
from auxfed_client.engines.native import NativeEngine
from auxfed_client.engines.outputs import CompiledOutputs
from auxfed_client.hooks.running import errors_of
from auxfed_client.model.criterion import Criterion, count_targets
from auxfed_client.model.frozen import replace_frozen
from auxfed_client.model.learner import Learner
from auxfed_client.model.losses import logits
from auxfed_client.model.metrics import load_metrics
from auxfed_client.model.metrics.base import Metric
from auxfed_client.model.metrics.predictions import THRESHOLDS
from auxfed_client.model.moves import Replay, examine_moves
from auxfed_client.model.network import Network
from auxfed_client.model.personal import ClientModels
from auxfed_client.randomness import Purpose, derive, preserved_globals, seed_globals
from auxfed_client.transfers import Uploads, sent_to
from auxfed_client.workers.feed import Feed
from auxfed_client.workers.plan import Plan
from auxfed_client.workers.problem import Problem
from auxfed_client.workers.trial import Trial

_FEW = 8


class Worker:
    """A problem's model, data and engine, on one device.

    It works for one trial at a time. `network` spares building the model, if it is on the device.
    """

    trial: Trial
    problem: Problem
    """As it is in the trial's phase."""

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        device: str,
        network: Network | None = None,
        on_step: Callable[[Tensor], None] | None = None,
    ) -> None:
        assert on_step is None or plan.engine == "loop"
        self._whole, self.plan = problem, plan
        self.device, self.on_step = torch.device(device), on_step
        self.uploads = Uploads(self.device)
        self._feeds: dict[int, Feed] = {}
        self._read(problem)
        self.network = network or self._build_network()
        self.learner = self._learner(self.network)
        self.loop = LoopEngine(self.learner, Decay(), plan.info, self.check_state)
        self.engine: Engine = batched_engine(self.loop) if plan.engine == "batched" else self.loop
        if plan.kernels:
            self.engine = NativeEngine(self.loop, plan.kernels, plan.memo)
        self.outputs = self._compiled_outputs()

    def working_for(self, trial: Trial) -> Self:
        """Makes this the trial of the tasks that follow."""
        self.trial = trial
        problem = self._whole.phases.get(trial.phase, self._whole)
        if problem is not self.problem:
            self._read(problem)
        self.loop.decay = self.engine.decay = trial.optimizer.coupled
        return self

    def with_plan(self, plan: Plan) -> "Worker":
        """Returns a worker for the same trial and the same network, with another plan."""
        return Worker(self._whole, plan, str(self.device), self.network).working_for(self.trial)

    def _read(self, problem: Problem) -> None:
        """Turns to a problem's examples. Those of another phase leave the device first."""
        self.problem, plan, augment = problem, self.plan, build_augment(problem.reading)
        read = [problem.target.examples, problem.helper.examples]
        read += [split for name, split in problem.data.splits().items() if name != "train"]
        distinct = {id(examples): examples for examples in read}
        self._feeds = {key: feed for key, feed in self._feeds.items() if key in distinct}
        reading = problem.scaling, augment, self.device, plan.kernels, plan.device_bytes / 4
        self._feeds |= {k: Feed(e, *reading) for k, e in distinct.items() if k not in self._feeds}

    @cached_property
    def lent(self) -> Learner:
        """A second model, for hooks in plain PyTorch. Nothing they do to it reaches an engine."""
        with preserved_globals():
            return self._learner(self._build_network())

    def _learner(self, network: Network) -> Learner:
        problem, info = self.problem, self.plan.info
        avoid_faulty_layouts(network.module)
        form, dtype = problem.data.train.form, problem.model.dtype
        criterion = Criterion(problem.loss, form, dtype, self.device, info)
        return Learner(network, criterion, problem.precision, info.scratch)

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        return load_metrics(self.problem.metrics)

    def _compiled_outputs(self) -> CompiledOutputs | None:
        return (
            CompiledOutputs(self.loop, self.plan.kernels, self.plan.memo)
            if self.plan.kernels and self.plan.info.scores_with_kernels
            else None
        )

    def _build_network(self) -> Network:
        problem = self.problem
        seed_globals(0)
        example, _ = problem.data.train.take(torch.zeros(2, dtype=torch.int64))
        module = problem.model.build(problem.scaling(example))
        replace_frozen(module, problem.frozen)  # the model's own copies are freed
        network = Network(module.to(self.device).train())
        network.use_frozen(network.frozen(), problem.model.widened)
        network.lay_out(problem.layout.names("personal"))
        network.load_buffers(problem.first_buffers)
        return network

    def begin(self, training: bool) -> None:
        """Starts a task, with nothing left of the one before."""
        self.network.check_frozen()
        self.refresh()
        if training:
            self.network.module.train()
        else:
            self.learner.eval(self.plan.info.scores_in_training_mode)

    def refresh(self) -> bool:
        """Returns whether a global that the model or the loss reads has changed since last time."""
        self.check_state()
        if changed := self.learner.purity.reset():
            self.engine.forget()
            self.outputs = self._compiled_outputs()
        return changed

    def check_state(self, *taken: Batch) -> None:
        """Refuses the model if its latest passes have left state that another pass depends on.

        `taken` are the batches of those passes, where they are known.
        """

        def replays() -> list[Replay]:
            own = [Replay(batch, self.network.module.training) for batch in taken]
            return [*own, *(Replay(self.few_examples, training) for training in (True, False))]

        examine_moves(self.learner, replays, self.plan.info.scores_in_training_mode)

    @cached_property
    def few_examples(self) -> Batch:
        """A small batch of the target's examples, for checks of the model."""
        examples = self.problem.target.examples
        count = max(2, self.trial.step_sampler.pass_width(_FEW))
        seed_globals(0, self.device)
        indices = torch.linspace(0, len(examples) - 1, count).long()
        return Batch(*self.feed(examples).plain(indices), self.tensor([1 / count] * count))

    def feed(self, examples: Examples) -> Feed:
        return self._feeds[id(examples)]

    def receive(self, vectors: Vectors) -> Vectors:
        """Returns private copies of a request's tensors, on the device.

        A matrix product's rounding can depend on alignment.
        """
        return {name: self.uploads(value).clone() for name, value in vectors.items()}

    def tensor(self, values: object) -> Tensor:
        return sent_to(torch.tensor(values, dtype=self.problem.model.dtype), self.device)

    def steps(
        self,
        objective: Objective,
        indices: BatchIndices,
        models: ClientModels,
        attacking: bool = False,
        each: int = 1,
    ) -> Iterator[Step]:
        """Yields the steps that take these batches.

        The `models` label the examples, if they need labels. Each model has `each` of the batches.
        """
        if indices.is_split:
            for sizes, own in indices.micro_batches():
                parts = [*self.steps(objective, own.padded(), models, attacking)]
                yield SplitStep(sizes, parts, self._shares(parts, own))
            return
        poisoned = attacking and type(self.trial.pipeline.attack).poison is not Attack.poison  # type: ignore[union-attr]
        mixing = self.problem.mixing
        for step in self.feed(objective.examples).steps(indices, objective.weights):
            if objective.predicted or poisoned or mixing:
                batches = [step.batch(client) for client in range(len(step.sizes))]
                if objective.predicted:
                    batches = [self._label(models.of(c // each), b) for c, b in enumerate(batches)]
                if poisoned:
                    batches = [self._poison(batch) for batch in batches]
                if mixing:
                    batches = [mixing(batch) for batch in batches]
                step = ListedStep(batches, objective.examples.form.stacked)
            yield step

    def _shares(self, parts: list[Step], indices: BatchIndices) -> Tensor:
        """Returns each micro-batch's share of its client's examples, or else of its targets."""
        counts, info, learner = indices.sizes.astype(float), self.plan.info, self.learner
        if not (info.per_example or info.meaning.weighs_examples):
            for number, client in zip(*counts.nonzero(), strict=True):
                batch = parts[number].batch(client)
                counts[number, client] = count_targets(
                    self.network.module, batch.targets, len(batch), learner.criterion
                )
        counts = np.where(counts.any(0), counts, indices.sizes)
        return self.tensor((counts / counts.sum(0)).tolist())

    def models(
        self, x: Tensor, buffers: Vectors, first: Tensor | None, personal: Iterable[Tensor | None]
    ) -> ClientModels:
        """Returns clients' whole models, from the shared part and each one's personal part.

        A client that has none yet gets the `first`.
        """
        if first is None:
            return ClientModels(x, buffers)
        rows = [(first if row is None else row).to(self.device) for row in personal]
        return self.problem.personal.unpack(torch.stack(rows), x, buffers)

    def _poison(self, batch: Batch) -> Batch:
        attack, classes = self.trial.pipeline.attack, len(self.problem.data.classes or ())
        assert attack is not None
        seed_globals(derive(batch.seed, Purpose.ATTACK), self.device)
        with errors_of(attack, "the attack's poison"):
            inputs, targets = attack.poison(batch.inputs, batch.targets, classes)
        return replace(batch, inputs=inputs, targets=targets)

    @torch.no_grad()
    def _label(self, model: ClientModels, batch: Batch) -> Batch:
        network, was_training = self.network, self.network.module.training
        network.load(model.weights)
        network.load_buffers(model.buffers)
        network.module.eval()
        seed_globals(batch.seed, self.device)
        with self.learner.purity.guarded():
            scores = logits(self.learner.output(batch.inputs))
        self.check_state()
        network.module.train(was_training)
        one_logit = scores.numel() == len(batch)
        threshold = THRESHOLDS[self.plan.info.meaning.outputs or "logits"]
        labels = (scores.reshape(-1) > threshold).long() if one_logit else scores.argmax(1)
        return replace(batch, targets=labels)
