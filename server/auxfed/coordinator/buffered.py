"""Rounds that don't wait (FedBuff: Nguyen et al., 2022), as events on the virtual clock.

Nothing here reads the weights' values, so no client need train until its update is to be used.
"""

import heapq
from collections import defaultdict
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from auxfed.coordinator.costs import COSTS, NOBODY, RECEIVED, CostModel, duration
from auxfed.coordinator.participation import Cohort, Participation
from auxfed.coordinator.population import Roles
from auxfed.coordinator.state import Record, State
from auxfed.coordinator.system import System
from auxfed_client.data.partition import Indices
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Broadcast, Version
from auxfed_common.errors import InputError
from auxfed_common.settings.training import AsynchronySettings

_PATIENCE = 10_000
"""How many more visits than are at work may fail in a row."""


class _Visit(NamedTuple):
    """A client at work. Those that end at one instant are handled in the order of their ids."""

    ends: float
    client: int
    number: int
    began: int
    """The round whose weights it took."""
    answers: int


class _Visitors:
    """For each client that has been at work: how often, and the last round that it began in."""

    def __init__(self, table: Tensor | None) -> None:
        self._table = np.zeros((3, 0), np.int64) if table is None else table.numpy()
        self.changed: dict[int, tuple[int, int]] = {}

    def of(self, client: int) -> tuple[int, int]:
        ids, visits, rounds = self._table
        if (
            client in self.changed
            or (at := ids.searchsorted(client)) == len(ids)
            or ids[at] != client
        ):
            return self.changed.get(client, (0, -1))
        return int(visits[at]), int(rounds[at])

    def table(self) -> Tensor:
        rows = [(client, *values) for client, values in sorted(self.changed.items())]
        new = np.array(rows, np.int64).reshape(-1, 3).T
        places = self._table[0].searchsorted(new[0])
        known = np.append(self._table[0], -1)[places] == new[0]
        table = self._table.copy()
        table[:, places[known]] = new[:, known]
        return torch.from_numpy(np.insert(table, places[~known], new[:, ~known], 1))


class Buffered(Participation):
    """A round that lasts until enough updates have arrived, while other clients work on."""

    def __init__(
        self, job: Job, roles: Roles, system: System, state: State, settings: AsynchronySettings
    ) -> None:
        super().__init__(job, roles, system, state)
        before, self._concurrency = self._before, settings.concurrency or 0
        self._limit = np.inf if settings.max_staleness is None else settings.max_staleness
        each = zip(
            *(before[name].tolist() for name in _Visit._fields if name in before), strict=True
        )
        self._at_work = [_Visit(*visit) for visit in each]
        """A heap."""
        self._visitors, self._versions = _Visitors(before.get("visitors")), _versions(before)
        self._staleness, self._failures = NOBODY, 0
        self._totals.update(unused=0)

    def train(self, broadcast: Broadcast) -> tuple[Cohort, Indices]:
        self._versions[self._round] = broadcast.version()
        prices, used, senders = CostModel(self._job, broadcast, self.moving), list[_Visit](), []
        while len(used) < self._roles.cohort_size:
            if not self._at_work or self._at_work[0].ends > self._now:
                self._start_idle(prices)
                self._wait_until(self._next_event())
                continue
            visit = heapq.heappop(self._at_work)
            if visit.answers:
                senders.append(visit.client)
                cost = prices.visit(visit.client, current=False)
                self._totals.update({n: getattr(cost, n) for n in COSTS if n not in RECEIVED})
            if visit.answers and self._round - visit.began <= self._limit:
                used.append(visit)
                self._failures = 0
            else:
                self._totals["unused"] += 1
                self._fail()
        self._used = len(used)
        self._totals["exchanges"] = int(
            bool(self._totals["bytes_down"] or self._totals["bytes_up"])
        )
        _, ids, numbers, began, _ = map(np.array, zip(*used, strict=True))
        self.trained, self._staleness = np.array(senders), self._round - began
        self.probed = self.trained if self._job.probes_with_steps else NOBODY
        earlier = {
            late: self._versions[self._round - late] for late in self._staleness.tolist() if late
        }
        return Cohort(ids, numbers, self._staleness, earlier), ids

    def kept(self) -> dict[Any, Tensor]:
        kept = super().kept() | {"visitors": self._visitors.table()}
        for name, values in zip(_Visit._fields, zip(*self._at_work, strict=True), strict=False):
            kept[name] = torch.tensor(
                values, dtype=torch.float64 if name == "ends" else torch.int64
            )
        for began in sorted({visit.began for visit in self._at_work if visit.answers}):
            if self._round + 1 - began <= self._limit:
                x, buffers, message, lr = self._versions[began]
                kept |= {(began, "x"): x, (began, "lr"): torch.tensor(lr, dtype=torch.float64)}
                kept |= {(began, "buffers", name): value for name, value in buffers.items()}
                kept |= {(began, "message", name): value for name, value in message.items()}
        return kept

    def record(self) -> Record:
        late, system, ids = self._staleness, self._system, self._roles.population.ids
        record = {"staleness": float(late.mean()), "most_staleness": int(late.max())}
        record |= {"online": len(system.online(self._now, ids))} if system.hours else {}
        return super().record() | record

    def _start_idle(self, prices: CostModel) -> None:
        """Fills the free places, from the round's weights."""
        system, now, deadline = self._system, self._now, self._system.settings.deadline_seconds
        clients = self._draw_idle(self._concurrency - len(self._at_work))
        if not len(clients):
            return
        visits, last = np.array([self._visitors.of(client) for client in clients.tolist()]).T
        each = zip(clients.tolist(), (last >= self._round - 1).tolist(), strict=True)
        costs = [prices.visit(client, current) for client, current in each]
        down, examples, up = np.array(
            [(cost.bytes_down, cost.f_examples + cost.h_examples, cost.bytes_up) for cost in costs]
        ).T
        present, staying = system.attendance(visits + 1, clients)
        seconds = duration(system, clients, down, examples, up)
        leaves = system.leaving(now, clients)
        answers = staying & (now + seconds <= leaves) & (seconds <= (deadline or np.inf))
        lost = now + deadline if deadline else np.minimum(now + seconds * present, leaves)
        ends, took = np.where(answers, now + seconds, lost), np.where(present, self._round, last)
        for name in RECEIVED:
            self._totals[name] += sum(getattr(cost, name) for cost in compress(costs, present))
        columns = (column.tolist() for column in (ends, clients, visits + 1, took, answers))
        for end, client, number, round, answer in zip(*columns, strict=True):
            heapq.heappush(self._at_work, _Visit(end, client, number, self._round, answer))
            self._visitors.changed[client] = number, round

    def _draw_idle(self, count: int) -> Indices:
        online = self._system.online(self._now, self._roles.population.ids)
        busy = np.sort([visit.client for visit in self._at_work])
        places = online.searchsorted(busy)
        places = places[places < len(online)]
        places = places[online[places] == busy[: len(places)]]
        if not (count := min(count, len(online) - len(places))):
            return NOBODY
        if self._roles.selector:
            clients = self._selected(np.delete(online, places), count, _refuse_losses)
            if not (len(clients) or self._at_work):
                self._fail()
            return clients
        ranks = self._generator.choice(len(online) - len(places), count, replace=False)
        skipped = (places - np.arange(len(places))).searchsorted(ranks, "right")
        return np.asarray(online[ranks + skipped])

    def _next_event(self) -> float:
        """Returns when a visit next ends or, if there is a free place, someone comes online."""
        times, hours = [visit.ends for visit in self._at_work[:1]], self._system.hours
        if hours and len(self._at_work) < self._concurrency:
            times.append(hours.next_opening(self._now))
        return min(times, default=self._now)

    def _fail(self) -> None:
        self._failures += 1
        if self._failures > _PATIENCE + self._concurrency:
            raise InputError(
                f"asynchrony: round {self._round} can't end, since {self._failures:,} tries in a "
                "row brought no update. Can a visit fit within system.deadline_seconds and a "
                "client's hours online? Do system.dropout, system.late_dropout and "
                "cohort.sampling leave anyone?"
            )


def _refuse_losses(clients: Indices) -> NoReturn:
    raise InputError(
        "cohort.sampling: it asks for clients' losses, and under asynchrony who trains when can't "
        "depend on the weights"
    )


def _versions(kept: dict[Any, Tensor]) -> dict[int, Version]:
    """Returns the versions that `Buffered.kept` laid out, by their rounds."""
    parts: dict[tuple[int, str], dict[Any, Tensor]] = defaultdict(dict)
    for key, value in kept.items():
        if isinstance(key, tuple) and len(key) == 3:
            parts[key[:2]][key[2]] = value
    rounds = (key[0] for key in kept if isinstance(key, tuple) and key[1] == "x")
    return {
        n: Version(kept[n, "x"], parts[n, "buffers"], parts[n, "message"], kept[n, "lr"].item())
        for n in rounds
    }
