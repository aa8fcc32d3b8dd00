"""Giving an exchange to the workers: its chunks, and its attackers after its honest clients."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from aux_opt.interface.algorithm import overrides
from aux_opt.pipeline.rules import finite_rows
from auxfed.backends.base import LARGE_BYTES, Backend, TrialTask
from auxfed.backends.sums import Tree, halved
from auxfed.network.chunks import chunk_count, client_costs
from auxfed.network.population import Roles
from auxfed.state.store import ClientStore, Tables
from auxfed_client.aggregators.base import Attackers
from auxfed_client.aggregators.robustness import SEEN
from auxfed_client.engines.passes import Passes
from auxfed_client.exchange.answering import answer, calls_users_hooks
from auxfed_client.exchange.groups import family
from auxfed_client.exchange.messages import Answers, Chunk, Request, Seat
from auxfed_client.workers.plan import Plan
from auxfed_client.workers.problem import Problem
from auxfed_client.workers.states import ALGORITHM, OWN_MODEL, PERSONAL, PROBE_RESIDUALS, STREAM
from auxfed_client.workers.trial import Trial

_OF_STEPS = PERSONAL, ALGORITHM, STREAM, "optimizer/", "residual/"


@dataclass
class Usage:
    """What the workers' engines have done for a run so far."""

    passes: Passes = field(default_factory=Passes)


@dataclass(frozen=True)
class Dispatcher:
    """Runs one trial's tasks on a backend. The changes to clients' states are staged in `store`."""

    problem: Problem
    plan: Plan
    trial: Trial
    roles: Roles
    store: ClientStore
    backend: Backend
    usage: Usage = field(default_factory=Usage)

    @cached_property
    def shared_trial(self) -> Any:
        return self.backend.share(self.trial)

    def task(self, function: Callable[..., Any], kind: Hashable = None) -> TrialTask:
        """Returns a function of a worker as a task of this trial."""
        return TrialTask(function, self.shared_trial, kind, calls_users_hooks(self.trial, kind))

    def will_resend_x(self, x: Tensor) -> None:
        """Lets GPUs know these global weights again, in each exchange that has them."""
        if self.backend.device != "cpu":
            self.backend.will_resend([x])

    def run(self, request: Request, seats: list[Seat]) -> Answers:
        """Returns these clients' answers. The attackers go last, and may see what others sent."""
        if not seats:
            return Answers()
        seats, task = self._weighed(request, seats), request.task
        honest = task.routes or (task.probes and self.roles.target != "average")
        if honest or not len(attackers := self.trial.pipeline.attackers):
            return self._in_turns(request, seats)
        attacks = np.isin([seat.client for seat in seats], attackers)
        request = replace(request, attackers=Attackers(int(attacks.sum())))
        answers = self._in_turns(
            request, [s for s, bad in zip(seats, attacks, strict=True) if not bad]
        )
        names = [name for name in answers.sent.rows if name.startswith(SEEN)]
        seen = {name.removeprefix(SEEN): finite_rows(answers.sent.stacked(name)) for name in names}
        request = replace(request, attackers=request.attackers._replace(honest=seen))
        return answers + self._in_turns(
            request, [s for s, bad in zip(seats, attacks, strict=True) if bad]
        )

    def _weighed(self, request: Request, seats: list[Seat]) -> list[Seat]:
        """Returns the seats with p_i and q_i, in the order of the chunks."""
        roles, pipeline, probes = self.roles, self.trial.pipeline, request.task.probes
        population = roles.target_clients if probes else roles.population
        ids = np.array([seat.client for seat in seats])
        weights, shares = population.weights(ids, ids), population.shares(ids)
        if pipeline.protects_clients:  # so that no client's part depends on who else came
            weights = np.full(len(ids), 1 / (roles.probe_size if probes else roles.cohort_size))
        families: dict[Hashable, int] = {}
        family_of = cache(partial(family, self.trial, request))
        order = {
            n: families.setdefault(family_of(n), len(families)) for n in sorted(request.messages)
        }
        partition = (self.problem.target if probes else self.problem.helper).partition
        steps = sizes = partition.sizes[ids]  # an engine needs those with the most steps first
        if self.trial.local.differs_by_client and not probes:
            steps = self.trial.step_sampler.exact_totals(partition, ids)[:, 0]
        places = np.lexsort(np.stack([-sizes, -steps, [order[seat.message] for seat in seats]]))
        each = zip(places.tolist(), weights[places].tolist(), shares[places].tolist(), strict=True)
        return [seats[place]._replace(weight=p, share=q) for place, p, q in each]

    def _in_turns(self, request: Request, seats: list[Seat]) -> Answers:
        """Runs the seats. The later visits of a client that may have state take later turns."""
        trial, store, turns = self.trial, self.store, [seats]
        if trial.staleness_exponent is not None and (store.declared or trial.takes_own_steps):
            earlier, turn_of = Counter[int](), {}
            for seat in sorted(seats, key=lambda seat: seat.number):
                turn_of[seat] = earlier[seat.client]
                earlier[seat.client] += 1
            turns = [
                [seat for seat in seats if turn_of[seat] == turn]
                for turn in range(max(earlier.values(), default=0))
            ]
        answers, task = Answers(), self.task(answer, request.task.function)
        for number, turn in enumerate(filter(None, turns)):
            if number:
                store.settle()
            answers += self.backend.total(
                task, request, self._chunks(request, turn), self._tables(request)
            )
        self.usage.passes += answers.passes
        return answers

    def _sees_state(self, request: Request) -> bool:
        return not request.task.probes or overrides(self.trial.algorithm, "gradient")

    @cached_property
    def _homes(self) -> float:
        """Chunks keep their clients only if every round has them all."""
        if self.problem.layout.size * self.problem.model.dtype.itemsize < LARGE_BYTES:
            return math.inf
        clients = len(self.roles.population)
        everyone = self.roles.cohort_size >= clients
        return chunk_count(clients, self.plan.chunk_size) if everyone else clients

    def _tables(self, request: Request) -> Tables:
        if request.task.routes:
            return Tables(self.store, PERSONAL, writes=False, homes=self._homes)
        if not self._sees_state(request):
            feedback = self.trial.pipeline.probe.keeps_residual
            return Tables(
                self.store, (PERSONAL, PROBE_RESIDUALS), writes=feedback, homes=self._homes
            )
        residuals = [PROBE_RESIDUALS] if self.trial.probes_with_steps or request.task.probes else []
        own = [OWN_MODEL] if self.trial.algorithm.keeps_own_model else []
        return Tables(self.store, (*_OF_STEPS, *own, *residuals), writes=True, homes=self._homes)

    def _chunks(self, request: Request, seats: list[Seat]) -> Tree[Chunk]:
        trial = self.trial
        store = self.store
        probes = request.task.probes
        most = self.plan.chunk_size
        if store.state_bytes and self._sees_state(request):
            seats = [s._replace(last_seen=store.last_seen(s.client, request.round)) for s in seats]
        if request.task.routes:  # they are few, and two workers can still share them
            most = min(most, (len(seats) + 1) // 2)
        objective = self.problem.target if probes else self.problem.helper
        ids = np.array([seat.client for seat in seats])
        sampler = trial.probe_sampler if probes else trial.step_sampler
        costs = client_costs(self.plan, sampler, objective.partition.sizes[ids], ids)
        return halved(costs, most, lambda start, stop: Chunk(seats[start:stop]))
