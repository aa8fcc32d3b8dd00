"""Streaming DiLoCo (Douillard et al., 2025, "Streaming DiLoCo with overlapping communication")."""

import re
from typing import Any

import torch
from torch import Tensor

from aux_opt import Algorithm, Channel, Clients, Layout, Local, Network, State, Vectors


class StreamingDiLoCo(Algorithm):
    """Synchronises each of P fragments of the model once in a round of K steps.

    The model's layers are dealt in turn to P = `sync.fragments` fragments. A layer is a numbered
    block such as `model.layers.3`, or a module outside any. One fragment is due after each K/P
    steps. τ = `sync.overlap_steps` steps before that, the clients send y_p − x_p and go on. When it
    is due, x_p takes its outer step, and

        y_p ← a·y_p + (1 − a)·x_p

    where a is `sync.mix`. On the simulated clock, the time of τ steps is taken off the time that
    the messages need. A client that missed the last fragment, as all have in round 1, is sent the
    whole model and starts from it, and that exchange isn't overlapped.
    """

    client_state = ("y", "x")
    splits_steps = True

    def __init__(self, fragments: int, overlap_steps: int, mix: float, local_steps: int) -> None:
        if local_steps % fragments:
            raise ValueError(f"sync.fragments: {fragments} must divide local.steps, {local_steps}")
        if overlap_steps >= local_steps // fragments:
            raise ValueError(
                f"sync.overlap_steps: it must be below {local_steps // fragments}, the steps "
                "between one fragment and the next"
            )
        self.fragments, self.overlap_steps, self.mix = fragments, overlap_steps, mix
        self.local_steps, self.period = local_steps, local_steps // fragments

    def start(self, x: Tensor) -> Vectors:
        self.parts = fragments_of(self.context.layout, self.fragments)
        sizes = {p: sum(part.stop - part.start for part in own) for p, own in enumerate(self.parts)}
        self.channels = {"delta": Channel(keys=sizes)}
        return {"current": torch.zeros(0, dtype=torch.int64)}

    def round(self, state: State, net: Network) -> State:
        cohort, nothing = net.sample(), state.x[:0]
        for p in range(self.fragments):
            current, last = {*state["current"].tolist()}, self._fragment(state.x, p - 1)
            replies = net.exchange(
                self.train,
                cohort,
                fragment={i: last if i in current else nothing for i in cohort},
                whole={i: nothing if i in current else state.x for i in cohort},
                steps=range(p * self.period, (p + 1) * self.period),
                overlap=self.overlap_steps if current.issuperset(cohort) else 0,
            )
            state[f"x{p}"] = self._fragment(state.x, p)
            state.step(replies.mean("delta")[p], f"x{p}")
            state.x = self._put(state.x.clone(), p, state.pop(f"x{p}"))
            state["current"] = torch.tensor(cohort := replies.clients)
        return state

    def train(self, message: Vectors, clients: Clients, local: Local) -> dict[str, Any]:
        y, x, steps = clients.state["y"], clients.state["x"], local.steps
        p, due = steps.start // self.period, steps.stop - self.overlap_steps
        if len(message["whole"]):
            y.copy_(x.copy_(message["whole"]))
        else:
            self._put(x, p - 1, message["fragment"])
            self._put(y, p - 1, message["fragment"].lerp(self._fragment(y, p - 1), self.mix))
        y += local.descend(x=y, steps=range(steps.start, due)).delta()
        delta = self._fragment(y, p) - self._fragment(x, p)
        if self.overlap_steps:
            y += local.descend(x=y, steps=range(due, steps.stop)).delta()
        return {"delta": [{p: row} for row in delta]}

    def _fragment(self, weights: Tensor, p: int) -> Tensor:
        return torch.cat([weights[..., part] for part in self.parts[p]], -1)

    def _put(self, weights: Tensor, p: int, fragment: Tensor) -> Tensor:
        sizes = [part.stop - part.start for part in self.parts[p]]
        for part, own in zip(self.parts[p], fragment.split(sizes, -1), strict=True):
            weights[..., part] = own
        return weights


def fragments_of(layout: Layout, count: int) -> list[list[slice]]:
    """Deals the model's layers to `count` fragments in turn, and returns where each one's lie.

    A layer is a numbered block such as `model.layers.3`, or a module outside any. If there are too
    few of those, each module is one.
    """
    parts = [part for part in layout.parts if part.role == "shared"]
    modules = [part.name.rpartition(".")[0] for part in parts]
    blocks = [re.sub(r"((^|\.)\d+)\..*", r"\1", module) for module in modules]
    names = blocks if len({*blocks}) >= count else modules
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    if len(numbers) < count:
        raise ValueError(f"sync.fragments: the model has only {len(numbers)} layers to deal out")
    fragments: list[list[slice]] = [[] for _ in range(count)]
    for part, name in zip(parts, names, strict=True):
        fragments[numbers[name] % count].append(part.slice)
    return fragments
