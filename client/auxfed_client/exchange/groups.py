"""A group: clients that an engine advances together. It is what a hook gets as `clients`."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from aux_opt import HookError, Vectors
from aux_opt.interface.algorithm import overrides
from aux_opt.interface.checks import check_type, shaped
from auxfed_client.caching import cached_property
from auxfed_client.data.batches import Step
from auxfed_client.data.objective import Objective
from auxfed_client.data.sampling import BatchIndices, Cursor, Sampler
from auxfed_client.exchange.examples import ExampleSet
from auxfed_client.exchange.messages import Chunk, Cost, Message, Request, Seat, visit_seeds
from auxfed_client.hooks.draws import DrawWatch, engines_turn
from auxfed_client.hooks.running import Hooks, is_built_in
from auxfed_client.model.personal import ClientModels
from auxfed_client.privacy.batches import private_batches
from auxfed_client.randomness import Purpose, derive
from auxfed_client.workers.states import ALGORITHM, PERSONAL, STREAM, ClientStates, algorithm_state
from auxfed_client.workers.trial import Trial
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError


class Group:
    """An `aux_opt.Clients`, with all that its clients have been sent and have stored.

    If they were sent different messages, x and the message have a row for each.
    """

    def __init__(
        self,
        worker: Worker,
        request: Request,
        seats: Sequence[Seat],
        stored: Sequence[Vectors],
        draws: DrawWatch | None = None,
    ) -> None:
        self.worker, self.request, self.seats = worker, request, seats
        self.ids, self.round = [seat.client for seat in seats], request.round
        self.visits = [(seat.client, seat.number) for seat in seats]
        self.p = worker.tensor([seat.weight for seat in seats])
        self.weight = self.p.clone()  # a hook may write to it
        self.states = ClientStates(stored, worker.device)
        self._streamed: dict[int, int] = {}
        self.costs = np.zeros((len(seats), len(Cost)))
        numbers = [seat.message for seat in seats]
        self._sent = [
            request.messages[n] for n in (numbers if len({*numbers}) > 1 else numbers[:1])
        ]
        self.lr = self._sent[0].lr
        self.hooks = Hooks(
            worker.trial.algorithm,
            worker.problem.layout,
            request.seed,
            request.round,
            clients=self.ids,
            device=worker.device,
            visit=seats[0].number,
            names=worker.problem.data.names,
            draws=draws,
        )

    @cached_property
    def x(self) -> Tensor:
        """The shared weights that they were sent, or NaN if there were none."""
        sent = [message.x for message in self._sent if message.x is not None]
        x = self._received(sent or [self.worker.tensor(torch.nan).expand(self.worker.problem.size)])
        self.x_writes = x._version
        return x

    @property
    def has_x(self) -> bool:
        return self._sent[0].x is not None

    def sent_x(self, why: str = "it needs x") -> Tensor:
        if not self.has_x and self.worker.problem.size:
            raise HookError(f"{why}, which the exchange didn't send. Pass x=state.x")
        return self.x

    @cached_property
    def message(self) -> Vectors:
        names = self._sent[0].values
        return {name: self._received([each.values[name] for each in self._sent]) for name in names}

    @cached_property
    def points(self) -> Vectors:
        points = self._sent[0].points
        return {"x": self.sent_x()} if points is None else self.worker.receive(points)

    @cached_property
    def buffers(self) -> Vectors:
        """The round's shared buffers."""
        first = self.worker.problem.shared_buffers
        return self.worker.receive(first | self.request.messages[0].buffers)

    @cached_property
    def models(self) -> ClientModels:
        """Their whole models, as the task finds them."""
        personal = self.states.read(PERSONAL)
        models = self.worker.models(self.x, self.buffers, self.request.first_personal, personal)
        return replace(models, own_buffers=models.own_buffers | self._stale_buffers())

    def _stale_buffers(self) -> Vectors:
        """Returns [C, ...] for each buffer that isn't the round's: a late client's, or a node's."""
        first, now, stale = self.worker.problem.shared_buffers, self.request.messages[0].buffers, {}
        if all(message.buffers is now for message in self._sent):
            return {}
        for name in first:
            each = [message.buffers.get(name, first[name]) for message in self._sent]
            if not all(buffer.equal(now.get(name, first[name])) for buffer in each):
                rows = torch.stack(each).to(self.worker.device)
                stale[name] = rows.expand(len(self.ids), *rows.shape[1:])
        return stale

    def _received(self, values: list[Tensor]) -> Tensor:
        """Returns a private copy on the device. A product's rounding can depend on alignment."""
        if len(values) == 1:
            return self.worker.uploads(values[0]).clone(memory_format=torch.contiguous_format)
        return torch.stack([*map(self.worker.uploads, values)])

    @cached_property
    def share(self) -> Tensor:
        return self.worker.tensor([seat.share for seat in self.seats])

    @cached_property
    def last_seen(self) -> Tensor:
        return torch.tensor([[seat.last_seen] for seat in self.seats]).to(self.worker.device)

    @cached_property
    def staleness(self) -> Tensor:
        return self.worker.tensor([[seat.staleness] for seat in self.seats])

    @cached_property
    def discount(self) -> Tensor:
        return (1 + self.staleness) ** -(self.worker.trial.staleness_exponent or 0)

    @property
    def is_late(self) -> bool:
        return any(seat.staleness for seat in self.seats)

    @property
    def discounts(self) -> Tensor | None:
        """[C], unless all are 1."""
        if not (self.is_late and (exponent := self.worker.trial.staleness_exponent)):
            return None
        return self.worker.tensor([1 + seat.staleness for seat in self.seats]) ** -exponent

    @cached_property
    def seeds(self) -> list[int]:
        return visit_seeds(self.request.seed, Purpose.ALGORITHM, self.visits)

    @cached_property
    def generators(self) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(seed) for seed in self.seeds]

    @cached_property
    def _stored_state(self) -> Vectors:
        problem = self.worker.problem
        if self.request.task.probes and problem.target.examples is problem.data.server:
            raise HookError(
                "under target.kind: server the coordinator probes, and has no such state"
            )
        first = algorithm_state(problem, self.worker.trial)
        return {name: self.states.rows(ALGORITHM + name, value) for name, value in first.items()}

    @cached_property
    def state(self) -> Vectors:
        return dict(self._stored_state)

    def check_state(self) -> None:
        """Refuses what a hook has assigned to `state`, unless it is as declared."""
        for name, value in vars(self).get("state", {}).items():
            if (stored := self._stored_state.get(name)) is None:
                raise HookError(f"{name!r} isn't one of the algorithm's client_state")
            shaped(f"clients.state[{name!r}] must be", value, stored.shape, stored.shape[1:])
            check_type(f"clients.state[{name!r}]", value, stored)
            if value.shape != stored.shape:
                self.state[name] = value.expand_as(stored).clone()

    def keep_state(self) -> None:
        """Stores the tensors that hooks assigned. Each is read before any is overwritten."""
        self.check_state()
        stored = self._stored_state
        changed = {name: value for name, value in self.state.items() if value is not stored[name]}
        if len(changed) > 1:  # one may be what another is to replace
            changed = {name: value.clone() for name, value in changed.items()}
        for name, value in changed.items():
            self.state[name] = stored[name].copy_(value.detach())

    @cached_property
    def train(self) -> list[ExampleSet]:
        helper = self.worker.problem.helper
        if helper.predicted:
            raise HookError("under helper.labels: predicted, clients have no targets of their own")
        return self.examples("helper", [helper.partition.indices(client) for client in self.ids])

    @cached_property
    def validation(self) -> list[ExampleSet]:
        if (partition := self.worker.problem.validation_partition) is None:
            raise HookError(
                "it reads the clients' validation examples. To give them some, set "
                "data.validation_fraction, and evaluation.by_client to true"
            )
        return self.examples("validation", [partition.indices(client) for client in self.ids])

    def examples(self, split: str, held: list[np.ndarray]) -> list[ExampleSet]:
        if self.worker.trial.pipeline.examples and self.request.task.function != "personalise":
            raise InputError("privacy.level: example doesn't cover a hook that reads the examples")
        return [
            ExampleSet(self.worker, split, indices, self.models.of(place), self.costs[place])
            for place, indices in enumerate(held)
        ]

    def draw(
        self, sampler: Sampler, objective: Objective, purpose: Purpose, *keys: int
    ) -> BatchIndices:
        """Draws each client's batches, which follow from the seed, the purpose and its visit."""
        seeds = visit_seeds(self.request.seed, purpose, self.visits, *keys)
        return BatchIndices.seeded(sampler, objective.partition, self.ids, seeds)

    def draw_steps(self, sampler: Sampler, draw: int, places: slice = slice(None)) -> BatchIndices:
        """Draws the batches of some clients' local steps in this round.

        Draw 0 is from their streams, if they have any. Once the round's last steps have been
        drawn, those go on from there in the next.
        """
        request, trial, ids = self.request, self.worker.trial, self.ids[places]
        seed = request.seed if request.steps is None else trial.seed  # its parts are one draw
        seeds = visit_seeds(seed, Purpose.STEPS, self.visits[places], *([draw] if draw else []))
        partition, cursors = self.worker.problem.helper.partition, []
        if sampler.stream and not draw:
            for client, taken in zip(ids, self.states.read(STREAM)[places], strict=True):
                key = derive(trial.seed, Purpose.STREAM, client)
                cursors.append(Cursor(key, 0 if taken is None else int(taken)))
        indices = BatchIndices.seeded(sampler, partition, ids, seeds, cursors)
        if request.steps is None or request.steps.stop == sampler.steps:
            each = zip(range(len(self.ids))[places], cursors, indices.sizes.sum(0), strict=False)
            for place, cursor, count in each:
                self._streamed[place] = max(self._streamed.get(place, 0), cursor.position + count)
                self.states.assign(place, {STREAM: torch.tensor(self._streamed[place])})
        return indices

    def schedule(self, steps: int) -> list[list[float]] | None:
        """Returns each client's η in each of these many steps, if that differs between them."""
        if self.worker.trial.local.schedule.unit == "round":
            return None
        shapes = {}
        for late in {seat.staleness for seat in self.seats}:
            factors = self.worker.trial.local.factors(self.round - late)
            if len({*factors}) == 1:
                shapes[late] = [self.lr] * steps
            else:
                scale = self.lr / (fmean(factors) or 1)
                shapes[late] = [scale * factors[k * len(factors) // steps] for k in range(steps)]
        if all(shape == [self.lr] * steps for shape in shapes.values()):
            return None
        return [shapes[seat.staleness] for seat in self.seats]

    def steps(self, objective: Objective, indices: BatchIndices) -> Iterator[Step]:
        return self.worker.steps(objective, indices, self.models, self.request.attacking)

    @cached_property
    def gradients(self) -> Vectors:
        """Each g_i. It is taken anew, since keeping the probe's would tie a chunk to a worker."""
        probe = self.worker.trial.algorithm.probe
        if not (probe and probe.helpers):
            return {}
        with engines_turn():
            helper = self.worker.problem.helper
            return {name: self.probe(helper, name, point) for name, point in self.points.items()}

    def probe_batch(self, objective: Objective) -> Step:
        indices = self.draw(self.worker.trial.probe_sampler, objective, Purpose.PROBE)
        return next(self.steps(objective, indices))

    def probe(self, objective: Objective, name: str, point: Tensor) -> Tensor:
        """Returns each client's gradient of the objective, [C, P], on the probe's batch."""
        worker, models = self.worker, self.models
        if self.protects(objective):
            visits, attacking = self.visits, self.request.attacking
            noised, (batch,) = private_batches(worker, objective, models, visits, attacking, name)
            rows = noised([(1, models.with_shared(point))], batch)
        else:
            step, buffers = self.probe_batch(objective), models.client_buffers(len(self.ids))
            rows = worker.engine.gradient(models.with_shared(point), step, buffers)[1]
        return rows[:, : worker.problem.size].contiguous()

    def protects(self, objective: Objective) -> bool:
        """Returns whether each example is private. The coordinator's own aren't."""
        worker = self.worker
        own = objective.examples is worker.problem.data.server
        return bool(worker.trial.pipeline.examples) and not own


def family(trial: Trial, request: Request, number: int) -> Hashable:
    """Returns what clients must have in common to be in one group, from their message's number.

    A hook that could tell two messages apart is shown one at a time. The built-in algorithms' hooks
    work on a message row by row.
    """
    message: Message = request.messages[number]
    is_plain = request.task.function == "train" and not trial.takes_own_steps
    is_plain |= request.task.probes and not overrides(trial.algorithm, "gradient")
    if not is_plain or message.points:
        return number
    if message.values and not is_built_in(trial.algorithm):
        return number
    return message.lr, *((name, value.shape) for name, value in message.values.items())


def groups(
    worker: Worker,
    request: Request,
    chunk: Chunk,
    stored: Sequence[Vectors],
    alone: bool = False,
    draws: DrawWatch | None = None,
) -> Iterator[Group]:
    """Splits a chunk into groups that can train in one engine call, or into single clients.

    Clients of one family must be adjacent.
    """
    alone |= bool(worker.trial.pipeline.examples) and worker.device.type == "cpu"
    sampler = worker.trial.step_sampler
    alone |= bool(sampler.epochs and sampler.micro)  # their last steps have unequal parts
    engine = worker.loop if alone else worker.engine
    # Messages that differ by client would fill a GPU, if they outlasted their chunk.
    worker.uploads.begin(request if len(request.messages) == 1 else chunk, request.global_x)
    family_of, start = cache(partial(family, worker.trial, request)), 0
    for _, alike in groupby(chunk.seats, lambda seat: family_of(seat.message)):
        for part in engine.groups(count := len([*alike])):
            place = slice(start + part.start, start + part.stop)
            yield Group(worker, request, chunk.seats[place], stored[place], draws)
        start += count
