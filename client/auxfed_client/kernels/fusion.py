"""Drops the statements that nothing needs, and joins others so that an array is never stored."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from auxfed_client.kernels.arrays import Array, Buffer, Formula, NeedsCopy, View, parts_of
from auxfed_client.kernels.nests import REDUCTIONS, Nest, Statement, VectorUnit
from auxfed_client.kernels.schedules import schedule


def needed(statements: Sequence[Statement], wanted: set[Buffer]) -> list[Statement]:
    """Keeps the statements behind the `wanted` buffers, and adds to those the ones they read."""
    kept = []
    for statement in reversed(statements):
        if any(view.buffer in wanted for view in statement.destinations):
            kept.append(statement)
            wanted.update(view.buffer for view in statement.reads)
    return kept[::-1]


def fused(
    statements: Sequence[Statement], kept: Collection[Buffer], unit: VectorUnit
) -> list[Statement]:
    """Joins each sum to the elementwise statement that alone reads it, such as a ReLU.

    The `kept` buffers are read elsewhere, or may share their memory with another.
    """
    uses = Counter(view.buffer for statement in statements for view in statement.views)
    done: list[Statement | None] = []
    sums: dict[Buffer, int] = {}
    for statement in statements:
        for view in statement.reads if _is_elementwise(statement) else ():
            place = sums.get(view.buffer)
            if place is not None and (joined := _joined(done, place, statement, view, unit)):
                done[place], statement = None, joined
                break
        (first, *others) = statement.destinations
        written = {view.buffer for view in statement.destinations}
        if not written.isdisjoint(kept):
            sums = {b: at for b, at in sums.items() if not _reads(done[at], kept)}
        if (
            statement.reduced
            and not others
            and uses[first.buffer] == 2
            and first.buffer not in kept
        ):
            sums[first.buffer] = len(done)
        done.append(statement)
    return [statement for statement in done if statement]


def _is_elementwise(statement: Statement) -> bool:
    """Returns whether it has no sum. A product over a batch of one has a sum along no axis."""
    parts = (part for _, array in statement.writes for part in parts_of(array))
    return not any(isinstance(part, Formula) and part.op in REDUCTIONS for part in parts)


def _reads(statement: Statement | None, buffers: Collection[Buffer]) -> bool:
    return statement is None or any(view.buffer in buffers for view in statement.reads)


def _joined(
    done: list[Statement | None], place: int, reader: Statement, read: View, unit: VectorUnit
) -> Statement | None:
    """Returns one statement that does the work of both, if there is one and it is no slower."""
    source = done[place]
    assert source is not None
    ((written, total),) = source.writes
    later = {
        view.buffer for each in (*done[place + 1 :], reader) if each for view in each.destinations
    }
    own = written.restrided(
        [1 if axis in source.reduced else n for axis, n in enumerate(source.shape)], written.strides
    )
    if _reads(source, later) or not (_fills(read) and _fills(own)):
        return None

    def onto_source(view: View) -> View:
        in_order = view.permute(read.order).reshape(own.permute(own.order).shape)
        return in_order.permute([own.order.index(a) for a in range(own.ndim)]).expand(source.shape)

    try:
        moved = [(onto_source(view), array.viewed(onto_source)) for view, array in reader.writes]
    except NeedsCopy:
        return None
    writes = tuple((view, _replaced(array, read.buffer, total)) for view, array in moved)
    joined = Statement(writes, source.reduced)
    together, *apart = (schedule(Nest.of(each, unit)).cycles for each in (joined, source, reader))
    return joined if together <= sum(apart) else None


def _fills(view: View) -> bool:
    """Returns whether it has each element of its buffer exactly once."""
    packed = View.fresh(view.shape, view.order)
    alike = (
        n == 1 or a == b for n, a, b in zip(view.shape, view.strides, packed.strides, strict=True)
    )
    return view.offset == 0 and packed.buffer.size == view.buffer.size and all(alike)


def _replaced(array: Array, buffer: Buffer, new: Array) -> Array:
    done: dict[Array, Array] = {}
    for part in parts_of(array):
        if isinstance(part, Formula):
            done[part] = replace(part, args=tuple(done[arg] for arg in part.args))
        else:
            done[part] = new if isinstance(part, View) and part.buffer is buffer else part
    return done[array]
