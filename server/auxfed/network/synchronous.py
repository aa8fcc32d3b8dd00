"""Rounds that wait: who is asked, and who answers each exchange in time."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from auxfed.network.base import Call, Network
from auxfed.network.bill import NOBODY, RECEIVED, duration, no_costs, travels
from auxfed.network.replies import Received
from auxfed.network.system import Mask
from auxfed.network.trace import Numbers
from auxfed_client.aggregators.base import Collected
from auxfed_client.aggregators.pipeline import Route
from auxfed_client.data.partition import Indices
from auxfed_client.exchange.messages import Answers, Cost, Costs, Seat, Task
from auxfed_client.exchange.scoring import client_loss
from auxfed_client.hooks.running import is_built_in
from auxfed_client.randomness import Purpose, generator
from auxfed_common.errors import InputError

_CURRENT = "current"
_LOSS = Task(client_loss, {"loss": Route((), "number", Collected())})


class _Timing(NamedTuple):
    present: Mask
    """Who is there to be sent to."""
    answered: Mask
    seconds: float


class Synchronous(Network):
    """A round whose exchanges each last until their answers are in."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.lost = NOBODY
        """Who has missed one of the algorithm's exchanges, and so is absent from the rest."""
        self._reached = NOBODY
        self._last_trip = self._now, NOBODY, no_costs(0)

    def _current(self) -> Indices:
        return self._before[_CURRENT].numpy() if _CURRENT in self._before else NOBODY

    def draw(self) -> None:
        roles, hours = self._roles, self._system.hours
        while not len(online := self._system.online(self._now, roles.population.ids)):
            assert hours
            self._wait_until(hours.next_opening(self._now))
        if roles.selector:
            self.cohort = self._selected(online, roles.asked, self._losses)
        else:
            self.cohort = roles.cohort(self.round, online if hours else None)
        if self._trial.algorithm.probe:
            self.probing = roles.probing(self.round, self.cohort)
        if hours:
            self._totals["online"] = len(online)
        if hours or roles.extra or self._system.settings.loses_updates:
            self._totals["unused"] = len(self.cohort)

    def _deliver(self, call: Call) -> Received:
        task, probe = call.request.task, self._trial.algorithm.probe
        calls = [call]
        if task.function == "train" and probe and probe.with_update:
            first = call.request.messages[0]
            calls.append(self._call(Task("gradient"), self.probing, {}, first.x, first.points))
        calls = [self._without_lost(each) for each in calls]
        answers = self._trip(calls, racing=self.cohort, late_dropouts=not task.probes)
        for each, own in zip(calls, answers, strict=True):
            if not (each.request.task.probes and self._roles.target == "server"):
                answered = senders(own)
                self.lost = np.union1d(self.lost, np.setdiff1d(each.clients, answered, True))
                name = "probed" if each.request.task.probes else "trained"
                setattr(self, name, np.union1d(getattr(self, name), answered))
        if "unused" in self._totals:
            self._totals["unused"] = len(np.setdiff1d(self.cohort, self.trained, True))
        self.used = self.trained.tolist()
        gradients = answers[-1] if calls[-1].request.task.probes else None
        return Received(self.decoder, call.request, answers[0], gradients)

    def ask(
        self, task: Task, clients: Indices, values: Mapping[str, Tensor], joins: bool = False
    ) -> Received:
        """Runs an exchange of auxfed's own. Those who miss it keep their places in the round.

        One that `joins` is part of the last exchange, unless a longer one could lose a client.
        """
        call, (began, earlier, costs) = self._call(task, clients, values, self.x), self._last_trip
        if not joins or self._time_matters:
            (answers,) = self._trip([call], racing=NOBODY, late_dropouts=False)
        else:
            answers = self._run(call, clients)
            own = self._downloaded(call) + _in_order(answers)
            self._costs += own.sum(0)
            seconds = duration(self._system, clients, own + costs[earlier.searchsorted(clients)])
            self._wait_until(max(self._now, began + seconds.max()))
        return Received(self.decoder, call.request, answers, None)

    def kept(self) -> dict[Any, Tensor]:
        current = {_CURRENT: torch.tensor(self._reached)} if self._trial.pipeline.broadcast else {}
        return super().kept() | current

    def _losses(self, clients: Indices) -> Numbers:
        """Returns each client's loss at x, or NaN if it doesn't answer."""
        if self._trial.pipeline.is_private:
            raise InputError("privacy: cohort.sampling asks for losses, which no noise covers")
        if self._roles.target == "server":
            raise InputError("cohort.sampling: it asks for losses of f, which only the server has")
        replies = self.ask(_LOSS, np.sort(clients), {})
        self._totals["loss_queries"] += len(answered := replies.clients)
        losses = replies.rows("loss").nan_to_num(np.inf, np.inf).tolist() if answered else []
        found = dict(zip(answered, losses, strict=True))
        return np.array([found.get(client, np.nan) for client in clients.tolist()])

    def _without_lost(self, call: Call) -> Call:
        if not len(self.lost) or self._is_local(call):
            return call
        stays = ~np.isin(call.clients, self.lost)
        return replace(call, clients=call.clients[stays], messages=call.messages[stays])

    def _is_local(self, call: Call) -> bool:
        """Returns whether it is a probe of the coordinator's own examples."""
        return call.request.task.probes and self._roles.target == "server"

    @property
    def _time_matters(self) -> bool:
        """Whether the time that a client takes can decide if it answers."""
        system = self._system
        return bool(self._roles.extra or system.hours or system.settings.deadline_seconds)

    def _trip(self, calls: list[Call], racing: Indices, late_dropouts: bool) -> list[Answers]:
        """Runs calls that share one trip to their clients and back.

        Costs are measured, and yet they may decide who answers. So those who would by the forecast
        are run, and if their true costs change who does, the tasks run again for the others.
        """
        answers = {n: self._run_here(call) for n, call in enumerate(calls) if self._is_free(call)}
        sent = {n: call for n, call in enumerate(calls) if n not in answers}
        clients = reduce(np.union1d, (call.clients for call in sent.values()), NOBODY)
        known, work = no_costs(len(clients)), no_costs(len(clients))
        for call in sent.values():
            places = clients.searchsorted(call.clients)
            known[places] += self._downloaded(call) + self._helper_gradients(call, calls)
            work[places] += self._forecast_of(call) if self._time_matters else 0
        measured, ran = np.zeros(len(clients), bool), None
        while True:
            timing = self._timing(clients, known + work, racing, late_dropouts, calls[0].overlap)
            if ran is not None and (timing.answered == ran).all():
                break
            if ran is not None:
                self.dispatcher.store.discard(only_exchange=True)
                answers |= {n: self._run(calls[n], calls[n].clients) for n in answers.keys() - sent}
            ran, found = timing.answered, no_costs(len(clients))
            for n, call in sent.items():
                some = call.clients[ran[clients.searchsorted(call.clients)]]
                answers[n] = self._run(call, some)
                found[clients.searchsorted(some)] += self._measured(answers[n])
            work[ran & ~measured], measured = found[ran & ~measured], measured | ran
        self._settle(clients, known + work, timing)
        self._after_trip([*sent.values()], clients[timing.present], [answers[n] for n in sent])
        return [answers[n] for n in range(len(calls))]

    def _measured(self, answers: Answers) -> Costs:
        """Returns what the answers have cost, with their buffers, in the order of the ids."""
        costs, trained = _in_order(answers), [each.visit[0] for each in answers.training]
        costs[np.isin(senders(answers), trained), Cost.bytes_up] += self._buffer_bytes
        return costs

    def _after_trip(self, calls: list[Call], present: Indices, answers: list[Answers]) -> None:
        """Adds whatever else these calls need, before anything reads their answers."""

    def _settle(self, clients: Indices, costs: Costs, timing: _Timing) -> None:
        """Adds a trip to the bill and the clock. All who are present have been sent to."""
        self._last_trip = self._now, clients, costs.copy()
        self._totals["exchanges"] += travels(costs)
        self._now, self._waited = self._now + timing.seconds, self._waited + timing.seconds
        self._costs[RECEIVED] += costs[timing.present][:, RECEIVED].sum(0)
        costs[:, RECEIVED] = 0
        self._costs += costs[timing.answered].sum(0)
        if self._trial.pipeline.broadcast:
            have_x = np.intersect1d(clients[timing.present], [*self._downloads.have_x])
            self._reached = np.union1d(self._reached, have_x.astype(np.int64))
        self._arrears.settle(clients[timing.answered])
        self._downloads.forget(clients[~timing.answered])

    def _is_free(self, call: Call) -> bool:
        """Returns whether the coordinator could run it alone, so that nothing travels."""
        unsent = call.request.task.function == "train" and self._trial.steps_need_no_data
        return unsent or self._is_local(call)

    def _run_here(self, call: Call) -> Answers:
        answers = self._run(call, call.clients)
        if answers.costs[:, [Cost.h_calls, Cost.loss_examples]].any():
            raise InputError("algorithm: its costs say that its steps need no data, and they do")
        taken = [Cost.f_calls, Cost.f_examples]
        self._costs[taken] += answers.costs[:, taken].sum(0)
        return answers

    def _run(self, call: Call, clients: Indices) -> Answers:
        numbers = call.messages[call.clients.searchsorted(clients)].tolist()
        each = zip(clients.tolist(), numbers, strict=True)
        return self._run_seats(call.request, [Seat(c, self.round, n) for c, n in each])

    def _helper_gradients(self, call: Call, calls: list[Call]) -> Costs | int:
        if call.request.task.function != "train":
            return 0
        probed = np.union1d(self.probed, calls[-1].clients) if len(calls) > 1 else self.probed
        return self._forecast.helper_gradients(call.clients, call.points, probed)

    def _forecast_of(self, call: Call) -> Costs | int:
        """Returns no more than it will cost, since a client that is late by this is never run."""
        if not is_built_in(self._trial.algorithm) or self._trial.takes_own_steps:
            return 0
        if call.request.task.probes:
            return self._forecast.probe(call.clients, call.points)
        if call.request.task.function != "train" or call.request.steps:
            return 0
        costs = self._forecast.steps(call.clients)
        costs[:, Cost.bytes_up] += self._buffer_bytes
        return costs

    def _timing(
        self, clients: Indices, costs: Costs, racing: Indices, late_dropouts: bool, overlap: float
    ) -> _Timing:
        """Returns who answers in time, at these costs.

        The coordinator waits out the deadline for a missing answer. With no deadline it knows when
        a client leaves.
        """
        system, deadline = self._system, self._system.settings.deadline_seconds
        seconds = duration(system, clients, costs, overlap)
        online_for = system.leaving(self._now, clients) - self._now
        present, staying = system.attendance(self.round, clients)
        present = present & (online_for > 0)
        cut_off = present & (seconds > online_for)
        answered = present & ~cut_off & (seconds <= (deadline or np.inf))
        answered &= staying | (not late_dropouts)
        awaited = self._awaited(clients, racing, seconds, answered)
        answered &= awaited
        waited = float(np.minimum(seconds, online_for)[answered | awaited & cut_off].max(initial=0))
        if deadline and (awaited & ~answered).any():
            longest = deadline if travels(costs) else float(seconds[present].max(initial=0))
            waited = min(deadline, longest)
        return _Timing(present, answered, waited)

    def _awaited(self, clients: Indices, cohort: Indices, seconds: Numbers, answered: Mask) -> Mask:
        """Returns who is waited for: of an over-selected cohort, only the first to answer."""
        size = self._roles.cohort_size
        if not self._roles.extra or ((racing := np.isin(clients, cohort)) & answered).sum() < size:
            return np.ones(len(clients), bool)
        ties = generator(self._trial.seed, Purpose.TIES, self.round).permutation(len(clients))
        order = np.lexsort((ties, seconds))
        racing[order[(racing & answered)[order]][:size]] = False
        return ~racing


def senders(answers: Answers) -> Indices:
    """Returns who has answered, sorted."""
    return np.sort([client for client, _ in answers.visits]).astype(np.int64)


def _in_order(answers: Answers) -> Costs:
    """Returns what was measured, in the order of the clients' ids."""
    return answers.costs[np.argsort([client for client, _ in answers.visits]).astype(np.int64)]
