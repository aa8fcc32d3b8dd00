"""Rounds that don't wait (FedBuff: Nguyen et al., 2022), as events on the virtual clock.

M clients are always at work. When one arrives, a seeded idle client starts from the current
weights. A round ends after B arrivals, with

    Δ = Σ p_i·(1 + τ_i)^−e·(y_i − x_i)

where x_i is what client i started from, τ_i counts the outer steps since then, and p_i sums to one
over the buffer. With M = B and identical devices this is FedAvg.

Nothing here reads the weights' values, so no client need train until its update is to be used. A
buffer's clients train together when it is full, each from its own old weights. Old weights are kept
only while a client is working from them, so there are at most M versions.

- Clients that arrive at one instant are all handled, in the order of their ids, before any other
  starts.
- A client that is twice in one buffer takes its visits in order. Its kth visit has the batches of
  its kth synchronous round.
- An update that is later than `asynchrony.max_staleness` is paid for and discarded, and counts as
  `unused`.
- The visit of a client that drops out, goes offline or misses `system.deadline_seconds` is `unused`
  too, and its place is filled. After 10,000 + M of those in a row, the run ends with the reason.

**With other features:**

- A client gets the algorithm's message and the η of the round in which it started. Each channel of
  the kind update is discounted.
- The discount follows compression, so error feedback sees the whole update.
- Robust rules see rows that are already discounted, with one for each visit. One fast attacker can
  therefore fill a buffer, whatever `aggregation.tolerate` says.
- Personal weights and clients' states are as in synchronous rounds, with no discount. A late
  client's float buffers are drawn towards the current ones by its discount.
- `by_size` and a selector of your own choose among the idle clients, whenever places are free.
- Example-level privacy needs `privacy.noise_multiplier`, and counts every visit that sent
  something. Who arrives when follows from the clients' speeds and sizes, which count as public at
  that level.
- A probe ahead of the steps is refused, as in `per_client` AuxMOM, AuxMVR and Mime. So are a
  selector that reads losses, and a round of more than one exchange.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from auxfed.network.base import Call, Network
from auxfed.network.bill import NOBODY, RECEIVED, duration, travels
from auxfed.network.replies import Received
from auxfed.state.run_state import Record
from auxfed_client.data.partition import Indices
from auxfed_client.exchange.messages import Cost, Costs, Message, Seat
from auxfed_client.hooks.memory import copied
from auxfed_client.hooks.running import is_built_in
from auxfed_common.errors import InputError
from auxfed_common.settings.training import AsynchronySettings

ONE_EXCHANGE = (
    "asynchrony: a round is one exchange of `train` with net.sample(), in which all are sent x and "
    "the same message"
)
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


class Asynchronous(Network):
    """A round that lasts until enough updates have arrived, while other clients work on.

    A visit is timed when it begins, and so by the forecast of its costs.
    """

    def __init__(self, *arguments: Any, settings: AsynchronySettings) -> None:
        super().__init__(*arguments)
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

    def draw(self) -> None:
        """Leaves the cohort open, since it is whoever arrives."""

    def _current(self) -> Indices:
        return np.array([1])  # the two clients that are priced stand for the two kinds

    def _deliver(self, call: Call) -> Received:
        request, trial, message = call.request, self._trial, call.request.messages[0]
        if request.task.function != "train" or self.answers or message.x is None or message.points:
            raise InputError(ONE_EXCHANGE)
        downloads = self._downloaded(call, np.arange(2))
        if not is_built_in(trial.algorithm):  # its hooks may go on to write to what they sent
            message = message._replace(x=message.x.clone(), values=copied(message.values))
        self._versions[self.round] = message
        used = self._arrivals(downloads)
        seats = [
            Seat(v.client, v.number, late := self.round - v.began, staleness=late) for v in used
        ]
        self.used = [seat.client for seat in seats]
        self._staleness = np.array([seat.staleness for seat in seats])
        self.probed = self.trained if trial.probes_with_steps else NOBODY
        messages = {
            late: self._versions[self.round - late] for late in {0, *self._staleness.tolist()}
        }
        if len(messages) > 1:
            for version in messages.values():
                self.dispatcher.backend.will_resend(version._replace(buffers={}).tensors())
        request = replace(request, messages=messages)
        answers = self.dispatcher.run(request, seats)
        return Received(
            self.decoder, request, answers, answers if trial.probes_with_steps else None
        )

    def _arrivals(self, downloads: Costs) -> list[_Visit]:
        """Advances the clock until the buffer is full, and returns the visits in it."""
        used, senders, sizes = list[_Visit](), [], self._problem.helper.partition.sizes
        alike: dict[Hashable, int] = {}
        priced, sampler = cache(self._work), self._trial.step_sampler

        def work(client: int) -> Costs:
            held = sizes[client], self._problem.partition.sizes[client], sampler.of(client)
            return priced(alike.setdefault(held, client))

        while len(used) < self._roles.cohort_size:
            if not self._at_work or self._at_work[0].ends > self._now:
                self._start_idle(downloads, work)
                self._wait_until(self._next_event())
                continue
            visit = heapq.heappop(self._at_work)
            if visit.answers:
                senders.append(visit.client)
                self._costs += work(visit.client)
            if visit.answers and self.round - visit.began <= self._limit:
                used.append(visit)
                self._failures = 0
            else:
                self._totals["unused"] += 1
                self._fail()
        self._totals["exchanges"], self.trained = int(travels(self._costs)), np.array(senders)
        return used

    def _work(self, client: int) -> Costs:
        """Returns what a visit costs, besides its download."""
        one, forecast = np.array([client]), self._forecast
        costs = forecast.steps(one) + forecast.helper_gradients(one, 1, probed=one)
        costs[:, Cost.bytes_up] += self._buffer_bytes
        return (costs + forecast.probe(one, int(self._trial.probes_with_steps)))[0]  # type: ignore[no-any-return]

    def kept(self) -> dict[Any, Tensor]:
        kept = super().kept() | {"visitors": self._visitors.table()}
        for name, values in zip(_Visit._fields, zip(*self._at_work, strict=True), strict=False):
            kept[name] = torch.tensor(
                values, dtype=torch.float64 if name == "ends" else torch.int64
            )
        for began in sorted({visit.began for visit in self._at_work if visit.answers}):
            if self.round + 1 - began <= self._limit:
                x, buffers, message, lr, _ = self._versions[began]
                assert x is not None
                kept |= {(began, "x"): x, (began, "lr"): torch.tensor(lr, dtype=torch.float64)}
                kept |= {(began, "buffers", name): value for name, value in buffers.items()}
                kept |= {(began, "message", name): value for name, value in message.items()}
        return kept

    def record(self) -> Record:
        if not len(self._staleness):
            raise InputError(ONE_EXCHANGE)
        late, system, ids = self._staleness, self._system, self._roles.population.ids
        record = {"staleness": float(late.mean()), "most_staleness": int(late.max())}
        record |= {"online": len(system.online(self._now, ids))} if system.hours else {}
        return super().record() | record

    def _start_idle(self, downloads: Costs, work: Callable[[int], Costs]) -> None:
        """Fills the free places, from the round's weights."""
        system, now, deadline = self._system, self._now, self._system.settings.deadline_seconds
        clients = self._draw_idle(self._concurrency - len(self._at_work))
        if not len(clients):
            return
        visits, last = np.array([self._visitors.of(client) for client in clients.tolist()]).T
        costs = downloads[(last >= self.round - 1).astype(int)] + [*map(work, clients.tolist())]
        present, staying = system.attendance(visits + 1, clients)
        seconds = duration(system, clients, costs)
        leaves = system.leaving(now, clients)
        answers = staying & (now + seconds <= leaves) & (seconds <= (deadline or np.inf))
        lost = now + deadline if deadline else np.minimum(now + seconds * present, leaves)
        ends, took = np.where(answers, now + seconds, lost), np.where(present, self.round, last)
        self._costs[RECEIVED] += costs[present][:, RECEIVED].sum(0)
        columns = (column.tolist() for column in (ends, clients, visits + 1, took, answers))
        for end, client, number, round, answer in zip(*columns, strict=True):
            heapq.heappush(self._at_work, _Visit(end, client, number, self.round, answer))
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
                f"asynchrony: round {self.round} can't end, since {self._failures:,} tries in a "
                "row brought no update. Can a visit fit within system.deadline_seconds and a "
                "client's hours online? Do system.dropout, system.late_dropout and "
                "cohort.sampling leave anyone?"
            )


def _refuse_losses(clients: Indices) -> NoReturn:
    raise InputError(
        "cohort.sampling: it asks for clients' losses, and under asynchrony who trains when can't "
        "depend on the weights"
    )


def _versions(kept: dict[Any, Tensor]) -> dict[int, Message]:
    """Returns the versions that `Asynchronous.kept` laid out, by their rounds."""
    parts: dict[tuple[int, str], dict[Any, Tensor]] = defaultdict(dict)
    for key, value in kept.items():
        if isinstance(key, tuple) and len(key) == 3:
            parts[key[:2]][key[2]] = value
    rounds = (key[0] for key in kept if isinstance(key, tuple) and key[1] == "x")
    return {
        n: Message(kept[n, "x"], parts[n, "buffers"], parts[n, "message"], kept[n, "lr"].item())
        for n in rounds
    }
