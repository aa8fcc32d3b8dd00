"""Which clients of a step run together, and on which graph.

The answer follows from the step and the info alone. The graphs are only a cache, so a worker
that has just started gives the same bits as one that has seen every shape.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

from torch import Tensor

from auxfed_client.capture.branches import OtherBranch
from auxfed_client.capture.graph import Graph
from auxfed_client.capture.rowwise import per_example_form
from auxfed_client.capture.step import capture
from auxfed_client.data.batches import Batch, Step
from auxfed_client.engines.compiled import Compiled
from auxfed_client.engines.loop import LoopEngine
from auxfed_client.model.purity import Uncapturable


@dataclass(frozen=True)
class Run:
    """Neighbouring clients that share a graph, or one client that has none."""

    clients: slice
    compiled: Compiled | None


def paddable_form(graph: Graph) -> str | None:
    """Returns the graph's `per_example_form`, or None if it draws random numbers.

    Padding would change which random numbers the real examples get.
    """
    return None if graph.random else per_example_form(graph)


class Graphs:
    """A cache of compiled graphs by shape, which also says which clients run on which.

    `give_up` is told why, if the run's main shape can't be recorded here.
    """

    def __init__(
        self, loop: LoopEngine, known: Mapping[Hashable, Graph], give_up: Callable[[str], None]
    ) -> None:
        self._loop, self._info, self._give_up = loop, loop.info, give_up
        sizes = (shape for shape in self._info.shapes if isinstance(shape, int))
        self._widths = sorted(sizes) if self._info.paddable else []
        self._compiled: dict[Hashable, Compiled | None] = {}
        self._forms: dict[Hashable, str | None] = {}
        for shape, graph in known.items():
            self._learn(shape, graph)

    def runs(self, step: Step, x: Tensor) -> Iterator[Run]:
        """Divides the step's clients into runs. `x` is any weights at which the model can run."""
        start, width = 0, 0
        chosen: list[tuple[Compiled | None, int]] = []
        for shape, alike in groupby(step.shapes):
            size, count = step.sizes[start], len(list(alike))
            if not size <= width <= 4 * size:  # or else these join the clients before them
                width = next((wider for wider in self._widths if wider >= size), 0)
            compiled = None
            if self._info.branches and shape in self._info.shapes:
                chosen += [(each, 1) for each in self._by_branch(shape, step, start, count, x)]
                start += count
                continue
            if size < width and self._pads(step, start, width, x):
                compiled = self._compiled[width]
            elif shape in self._info.shapes:
                self._see(shape, step, start, size, x)
                compiled = self._compiled[shape]
            chosen.append((compiled, count))
            start += count
        start = 0
        for compiled, parts in groupby(chosen, lambda part: part[0]):
            stop = start + sum(count for _, count in parts)
            if compiled:
                yield Run(slice(start, stop), compiled)
            else:
                yield from (Run(slice(client, client + 1), None) for client in range(start, stop))
            start = stop

    def _by_branch(
        self, shape: Hashable, step: Step, start: int, count: int, x: Tensor
    ) -> Iterator[Compiled | None]:
        """Yields the graph for each of these clients whose batch takes its branches, or None."""
        stop = start + count
        while shape not in self._forms and start < stop:
            try:
                self._see(shape, step, start, step.sizes[start], x)
            except OtherBranch:
                yield None
                start += 1
        if start < stop and (compiled := self._compiled[shape]):
            holds = compiled.conditions(step.stacked(slice(start, stop), compiled.width))
            yield from (compiled if own else None for own in holds)
        else:
            yield from [None] * (stop - start)

    def _pads(self, step: Step, client: int, width: int, x: Tensor) -> bool:
        """Returns whether the client's size and this width compute the same for each example."""
        size = step.sizes[client]
        self._see(size, step, client, size, x)
        if self._forms[size] is None:
            return False
        self._see(width, step, client, width, x)
        return self._forms[size] == self._forms[width]

    def _see(self, shape: Hashable, step: Step, client: int, width: int, x: Tensor) -> None:
        if shape not in self._forms:
            self._learn(shape, self._capture(shape, step.batch(client).padded(width), x))

    def _learn(self, shape: Hashable, graph: Graph | None) -> None:
        self._forms[shape] = paddable_form(graph) if graph and self._widths else None
        if shape in self._info.shapes:
            self._compiled[shape] = Compiled(graph, shape) if graph else None

    def _capture(self, shape: Hashable, batch: Batch, x: Tensor) -> Graph | None:
        loop, info = self._loop, self._info
        loop.network.load(x)
        try:
            return capture(
                loop.learner, batch, loop.first_buffers, info.moving_buffers, branches=info.branches
            )
        except OtherBranch:
            raise
        except Uncapturable as error:
            if shape == self._info.main_shape:
                self._give_up(f"on a worker's {x.device.type} device {error}")
            return None
