"""Running along an axis a vector at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, Size, as_index, index, lane, lane_of
from tilecast.ir.expr.rewrite import masked, substitute
from tilecast.ir.expr.scalar import advance, minimum
from tilecast.ir.kernel import Builder, effects

CACHE_LINE = 64


@dataclass(frozen=True)
class Step:
    """One vector's positions, and which of its lanes are real."""

    position: Expr
    mask: Expr = TRUE


def evaluate(value: Expr, bindings: Mapping[Expr, Size], mask: Expr = TRUE) -> Expr:
    """`value` at a point, reading nothing in the lanes that `mask` turns off."""
    return masked(substitute(value, bindings), mask, lane_of(mask))


def in_first_lane(position: Expr) -> Expr:
    return substitute(position, {v: ZERO for v in position.free if v.op == "lane"})


def block_length(extent: Size, block: Expr, length: Size) -> Expr:
    """The length of one of the blocks that cover `extent`: only the last can be short."""
    return minimum(length, extent - block * length)


@contextmanager
def nested_loops(
    code: Builder, axes: Sequence[Expr], count: Callable[[Expr], Expr] = as_index
) -> Iterator[dict[Expr, Expr]]:
    """Open a loop for each axis, and yield what to put in their places."""
    with ExitStack() as stack:
        yield {axis: stack.enter_context(code.loop(count(axis.extent))) for axis in axes}


def vector_steps(code: Builder, count: Size, width: int, unroll: int = 1, start: Size = 0) -> Iterator[list[Step]]:
    """Cover `count` positions from `start`. Yields a few vectors in each loop that it opens: body, then tail."""
    count = as_index(count)
    lanes = lane(width) if width > 1 else ZERO
    groups = count // (width * unroll)
    rest = count % (width * unroll)
    if groups.high > 0:
        with code.loop(groups) as group:
            yield [Step(start + (group * unroll + n) * width + lanes) for n in range(unroll)]
    tail = start + count - rest if rest.value is not None else start + groups * (width * unroll)
    if rest.value:
        yield [Step(tail + first + lanes, first + lanes < rest) for first in range(0, rest.value, width)]
    elif rest.value is None:
        if unroll > 1:
            with code.loop(rest // width) as n:
                yield [Step(tail + n * width + lanes)]
        if width > 1:  # As a branch, its mask can be worked out once for many rows.
            with code.when(count % width > 0):
                yield [Step(start + count // width * width + lanes, lanes < count % width)]


def prefetch(code: Builder, read: Expr, along: Expr, count: int) -> None:
    """Ask for the memory that a load will read over the first `count` steps of an axis, if that is one run."""
    if read.op == "load" and not read.offset.reads_memory and index.stride(read.offset, along) is ONE:
        for step in range(0, count, CACHE_LINE // read.dtype.bytes):
            code.emit(effects.PrefetchNear(advance(read.pointer, substitute(read.offset, {along: step}), read.dtype)))
