"""Which of a chunk's clients take their steps together, and what each of them starts from."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby

import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.workers.hooks import is_built_in, overrides
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Broadcast, Chunk, Visit, clients_of
from auxfed_client.workers.worker import Worker


@dataclass(frozen=True)
class Group:
    """Clients that an engine advances together."""

    place: slice
    """In their chunk."""
    visits: list[Visit]
    sent: Broadcast
    """On the device. If they began in different rounds, x and the message have a row for each."""
    stale_buffers: Vectors
    """[C, ...], for the buffers that have changed since one of them began."""
    staleness: Tensor | None
    """[C], if any of them is late."""
    discounts: Tensor | None

    @property
    def ids(self) -> list[int]:
        return clients_of(self.visits)


def kinship(job: Job, broadcast: Broadcast, staleness: int) -> Hashable:
    """Returns what clients must share to be in one group.

    A hook that could tell two rounds' weights or messages apart is shown one round's at a time.
    The built-in ones work on a message row by row.
    """
    version, algorithm = broadcast.version(staleness), job.algorithm
    if overrides(algorithm, "take_steps") or (version.message and not is_built_in(algorithm)):
        return staleness
    return version.lr, *version.message


def groups(worker: Worker, broadcast: Broadcast, chunk: Chunk, alone: bool) -> Iterator[Group]:
    """Splits a chunk into groups that can train in one engine call, or into single clients.

    Clients with the same learning rate and message must be adjacent.
    """
    job, visits, start = worker.job, chunk.visits(broadcast.round), 0
    engine = worker.loop if alone or job.pipeline.examples else worker.engine
    staleness = chunk.staleness or [0] * len(visits)
    received = cache(partial(_received, worker, broadcast))
    for _, kin in groupby(staleness, cache(partial(kinship, job, broadcast))):
        for part in engine.groups(count := len([*kin])):
            place = slice(start + part.start, start + part.stop)
            late = staleness[place]
            sent, buffers = received(*late[: len(late) if len(set(late)) > 1 else 1])
            buffers = {name: b.expand(len(late), *b.shape[1:]) for name, b in buffers.items()}
            taus = worker.tensor(late) if any(late) else None
            exponent = job.staleness_exponent
            discounts = (1 + taus) ** -exponent if taus is not None and exponent else None
            yield Group(place, visits[place], sent, buffers, taus, discounts)
        start += count


def _received(worker: Worker, broadcast: Broadcast, *staleness: int) -> tuple[Broadcast, Vectors]:
    """Returns what one client began with, or each of several, and their stale buffers."""
    versions, now = [*map(broadcast.version, staleness)], broadcast.buffers

    def joined(values: Sequence[Tensor]) -> Tensor:
        if len(values) == 1:
            return values[0].to(worker.device, copy=True)
        return torch.stack([*values]).to(worker.device)

    x = joined([version.x for version in versions])
    message = {name: joined([v.message[name] for v in versions]) for name in versions[0].message}
    stale = {
        name: torch.stack([version.buffers[name] for version in versions]).to(worker.device)
        for name in (now if any(staleness) else ())
        if not all(version.buffers[name].equal(now[name]) for version in versions)
    }
    points = {"x": x} if worker.job.probes_with_steps else broadcast.points
    parts = {"x": x, "buffers": worker.receive(now), "message": message, "points": points}
    return replace(broadcast, lr=versions[0].lr, **parts), stale  # type: ignore[arg-type]
