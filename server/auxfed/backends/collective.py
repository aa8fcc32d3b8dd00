"""Workers add up their sums among themselves, through torch.distributed.

An all-reduce would add in an order of its own. So each worker is sent one slice of every sum, and
adds those along the exchange's tree. The group isn't torch's default one, which a user's model or
metric would take for its own.
"""

import os
import time
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from ray.experimental import internal_kv
from torch import Tensor
from torch._C._distributed_c10d import Store

Order = int | tuple["Order", "Order"]
"""A worker's rank, or two parts that are added."""

JOINING_SECONDS, _REDUCING_SECONDS = 30, 600


@dataclass(frozen=True)
class Held:
    """Stands for a sum whose terms have stayed on the workers. Adding two notes only the order."""

    shape: torch.Size
    dtype: torch.dtype
    order: Order

    def __add__(self, other: "Held") -> "Held":
        return replace(self, order=(self.order, other.order))


class Membership(NamedTuple):
    """One worker's place in a group."""

    group: str
    rank: int
    size: int
    nccl: bool
    """Whether each has a GPU to itself, as NCCL requires. Otherwise gloo adds on the hosts."""
    loopback: bool


class _RayStore(Store):
    """Lets the workers find each other through Ray. torch's own store listens on all interfaces."""

    def __init__(self, group: str) -> None:
        super().__init__()
        self._group = group.encode()

    def set(self, key: str, value: Any) -> None:
        internal_kv._internal_kv_put(self._group + key.encode(), value)

    def get(self, key: str) -> bytes:
        until = time.monotonic() + JOINING_SECONDS
        while (value := internal_kv._internal_kv_get(self._group + key.encode())) is None:
            if time.monotonic() > until:
                raise RuntimeError("a worker didn't join")
            time.sleep(0.005)
        return value

    def check(self, keys: list[str]) -> bool:
        return all(internal_kv._internal_kv_exists(self._group + key.encode()) for key in keys)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)


def forget(group: str) -> None:
    """Removes the addresses of a group's workers from Ray."""
    internal_kv._internal_kv_del(group.encode(), del_by_prefix=True)


class Collective:
    """One worker's end of a group. Making it waits for the others. `address` is its node's."""

    def __init__(self, member: Membership, address: str) -> None:
        self._member, self._store = member, _RayStore(member.group)
        self._device = torch.device("cuda" if member.nccl else "cpu")
        kind: Any = dist.ProcessGroupNCCL if member.nccl else dist.ProcessGroupGloo
        options = kind.Options() if member.nccl else kind._Options()
        # NCCL has this one limit for all its calls, and ends the process when one fails.
        options._timeout = timedelta(seconds=_REDUCING_SECONDS if member.nccl else JOINING_SECONDS)
        if not member.nccl:
            options._devices = [kind.create_device("127.0.0.1" if member.loopback else address)]
        elif member.loopback:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        self._group = kind(self._store, member.rank, member.size, options)
        one = torch.ones(member.size, device=self._device)
        self._exchange(torch.empty_like(one), one, [], [], JOINING_SECONDS)  # NCCL connects lazily

    def abandon(self) -> None:
        """Ends NCCL's part, which would otherwise wait for workers that may be gone."""
        if self._member.nccl:
            self._group.abort()

    def slice_of(self, total: Held, own: Tensor | None) -> Tensor:
        """Returns this worker's slice of the sum. `own` is its term, if it has one."""
        size, ranks = self._member.size, sorted(_ranks(total.order))
        whole, rest = divmod(total.shape.numel(), size)
        widths = [whole + (rank < rest) for rank in range(size)]
        width = widths[self._member.rank]
        received = torch.empty(len(ranks), width, dtype=total.dtype, device=self._device)
        sent = received.new_empty(0) if own is None else own.to(self._device).reshape(-1)
        coming = [width * (rank in ranks) for rank in range(size)]
        going = [0] * size if own is None else widths
        self._exchange(received.view(-1), sent.contiguous(), coming, going, _REDUCING_SECONDS)
        terms = dict(zip(ranks, received, strict=True))

        def added(order: Order) -> Tensor:
            return terms[order] if isinstance(order, int) else added(order[0]).add_(added(order[1]))

        return added(total.order)

    def _exchange(
        self, received: Tensor, sent: Tensor, coming: list[int], going: list[int], seconds: float
    ) -> None:
        options = dist.AllToAllOptions()
        options.timeout = timedelta(seconds=seconds)
        self._group.alltoall_base(received, sent, coming, going, options).wait()


def _ranks(order: Order) -> list[int]:
    return [order] if isinstance(order, int) else [*_ranks(order[0]), *_ranks(order[1])]
