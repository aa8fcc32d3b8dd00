"""The coordinator's side of states that stay on workers, and of the group in which those add up.

Clients' states usually come and go with each task. They stay on the workers' devices if the model
has 1 MiB or more and there is a worker for each client, or for each chunk when every round has all
the clients. CPU actors do the same. The run says when they do, and the weights are the same either
way.

- The workers add up their updates through `torch.distributed`, with NCCL if each has a GPU to
  itself and otherwise with gloo. If they can't connect, the run warns and the sums go through Ray.
- They listen on loopback on one machine, and on their nodes' addresses in a cluster. Ray's token
  doesn't cover these connections.
- Each writes its clients' part of a checkpoint if it can see the run folder. If not, the
  coordinator fetches one state at a time.
- A worker holds each state twice during a round, so that the round can be undone. One that dies
  takes its clients' states with it, and the run replays the rounds since the last checkpoint.

The coordinator's memory then doesn't depend on the number of clients, unless they have personal
models, which it fetches for the result and for `evaluation.select`. After a resume or a replay, it
sends each state from the checkpoint's files through Ray once.
"""

import logging
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import torch
from ray.exceptions import ObjectLostError
from torch import Tensor

from aux_opt import Vectors
from auxfed.backends import collective
from auxfed.backends.actor import SAVING_SECONDS, SumLost
from auxfed.backends.base import Place, RemoteState, StateLost
from auxfed.backends.collective import Held, Membership
from auxfed.backends.payloads import pack, unpack
from auxfed.backends.scheduler import Call, Done, Scheduler, Slot, WorkerLost
from auxfed.backends.shelf import Key

log = logging.getLogger("auxfed")


@dataclass(eq=False)
class ResidentState(RemoteState):
    """A tensor on a worker's device. It is lost with that worker."""

    residence: "Residence"
    slot: Slot
    key: Key

    in_worker = True

    def __post_init__(self) -> None:
        self.node, self.nbytes = self.slot.node, self.key.nbytes

    def exported(self) -> Any:
        """Returns the handle of a copy, for another worker."""
        return self.slot.worker.export.remote(self.key)[1]

    def fetch(self) -> Tensor:
        self.residence.await_idle([self.slot])
        call = Call("export", lambda actor: actor.export.remote(self.key), home=self.slot)
        try:
            (done,) = self.residence.run([call])
            return unpack(ray.get(done.results[0]))[self.key.name]  # type: ignore[no-any-return]
        except (WorkerLost, ObjectLostError):
            raise StateLost from None


class Residence:
    """Knows which states lie on which workers. `nccl` and `loopback` are a `Membership`'s."""

    def __init__(self, scheduler: Scheduler, nccl: bool, loopback: bool) -> None:
        self._scheduler, self._nccl, self._loopback = scheduler, nccl, loopback
        self.exchanges = self._losses = 0
        self._states: weakref.WeakSet[ResidentState] = weakref.WeakSet()
        self._group: list[Slot] | None = []
        """By rank. It is None if the workers can't reach each other."""

    def note(self, slot: Slot, key: Key) -> ResidentState:
        self._states.add(state := ResidentState(self, slot, key))
        return state

    def tidy(self) -> None:
        """Has the workers drop what nothing refers to any more.

        After the loss of one it waits for them all, since others may have gone with it.
        """
        if not self.exchanges:
            return
        scheduler = self._scheduler
        kept: dict[Slot, list[Key]] = {slot: [] for slot in scheduler.ready()}
        for state in self._states:
            kept.get(state.slot, []).append(state.key)
        if self._losses == scheduler.losses:
            for slot, keys in kept.items():
                _keep(keys, slot.worker)
            return
        for slot, keys in kept.items():
            scheduler.submit(Call("keep", partial(_keep, keys), home=slot, forgotten=True))
        scheduler.await_idle([*kept])
        self._losses = scheduler.losses

    @property
    def reduction(self) -> str:
        return "Ray" if not self._group else "NCCL" if self._nccl else "gloo"

    def homes(self, each: Sequence[Iterable[Place]]) -> list[Slot]:
        """Gives each of some tasks a worker of its own: that with most of its states, if it can."""
        held = Counter(state.slot for state in self._states)
        free = dict.fromkeys(sorted(self._scheduler.ready(), key=held.__getitem__))
        homes: list[Slot | None] = []
        for places in each:
            home = next((slot for slot in holders(places) if slot in free), None)
            homes.append(home)
            if home:
                del free[home]
        others = iter(free)
        return [home or next(others) for home in homes]

    def ranks(self, slots: Sequence[Slot]) -> list[int] | None:
        """Returns their ranks in a group, which is formed if need be, unless none can be."""
        if self._group is None:
            return None
        if any(slot.lost for slot in self._group) or not {*slots} <= {*self._group}:
            self._group = []
            self._group = self._form(self._scheduler.ready())
        return [*map(self._group.index, slots)] if self._group else None

    def _form(self, slots: list[Slot]) -> list[Slot] | None:
        name = f"auxfed/{uuid.uuid4().hex}/"

        def joining(rank: int) -> Call:
            member = Membership(name, rank, len(slots), self._nccl, self._loopback)
            return Call("join", lambda actor: [actor.join.remote(member)], home=slots[rank])

        self._scheduler.await_idle(slots)
        try:
            joined = self.run([*map(joining, range(len(slots)))])
        finally:
            collective.forget(name)
        for failure in filter(None, (done.reply for done in joined)):
            log.warning("The workers' sums go through Ray, as they can't connect: %s", failure)
            return None
        return slots

    def reduce(self, totals: Mapping[str, Held]) -> Vectors:
        """Returns the sums whose terms the workers hold."""
        group, payload, self._group = self._group, pack(totals), []  # until it is known to be whole
        assert group
        send: Callable[[Any], Any] = lambda actor: actor.reduce.remote(payload)  # noqa: E731
        handles = [d.results[0] for d in self.run([Call("reduce", send, home=s) for s in group])]
        self._group = group
        sums = {name: torch.empty(total.shape, dtype=total.dtype) for name, total in totals.items()}
        for rank in range(len(group)):
            try:
                slices = unpack(ray.get(handles.pop(0)))
            except ObjectLostError:
                raise SumLost from None
            for name, total in sums.items():
                total.view(-1).tensor_split(len(group))[rank].copy_(slices[name])
        return sums

    def run(self, calls: Sequence[Call]) -> list[Done]:
        """Runs calls while no others are running. Raises `WorkerLost` if the home of one is."""
        try:
            for call in calls:
                self._scheduler.submit(call)
            finished = {done.call: done for done in (self._scheduler.next() for _ in calls)}
        finally:
            self._scheduler.end_exchange()
        return [finished[call] for call in calls]

    def await_idle(self, slots: Sequence[Slot]) -> None:
        """Raises `StateLost` for a worker that is still at an exchange which was given up."""
        if not self._scheduler.await_idle(slots, SAVING_SECONDS):
            raise StateLost


def _keep(keys: list[Key], actor: Any) -> list[Any]:
    return [actor.keep.remote(keys)]


def holders(places: Iterable[Place]) -> list[Slot]:
    """Returns the workers that hold any of these tensors, those with the most bytes first."""
    held = Counter[Slot]()
    for place in places:
        if isinstance(place, ResidentState):
            if place.slot.lost:
                raise StateLost
            held[place.slot] += place.nbytes
    return [slot for slot, _ in held.most_common()]
