"""Running totals that keep their digits however many terms they take.

Added one by one, a million tenths come to 100,958 in f32: each term is rounded to the last place of a total that
dwarfs it. So a long sum goes in *runs*. Between two runs, what has been gathered is carried into a second register,
and the rounding error of that one addition starts the next run, as in Kahan's summation. The error is then that of
a single run. A sum that turns out to be short, as a dynamic one may, never carries.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tilecast.ir.expr import ONE, ZERO, Expr, index
from tilecast.ir.expr.reduction import LONGEST_RUN, Reducer
from tilecast.ir.expr.scalar import select
from tilecast.ir.kernel import Builder
from tilecast.support.dtypes import DType
from tilecast.tiles.vectors import block_length


@dataclass(frozen=True)
class Span:
    """The part of an axis that one run covers."""

    start: Expr
    length: Expr


def carried(code: Builder, earlier: Expr, recent: Expr) -> tuple[Expr, Expr]:
    """The rounded sum of the two, and what the rounding lost."""
    whole = code.let(earlier + recent)
    return whole, code.let(select(abs(whole) < math.inf, recent - (whole - earlier), 0))


class Total:
    def __init__(self, code: Builder, reducer: Reducer, dtype: DType, lanes: Expr | None, terms: float) -> None:
        """`terms` is the most that one lane may take."""
        self._code = code
        self._reducer = reducer
        self.is_long = reducer.op == "add" and dtype.is_float and terms > LONGEST_RUN
        self._recent = code.local(reducer.start(dtype), lanes)
        self._earlier = code.local(reducer.start(dtype), lanes) if self.is_long else None

    def add(self, *terms: Expr) -> None:
        self._code.assign(self._recent, self._recent_with(terms))

    def value(self, *terms: Expr) -> Expr:
        """The total so far, or what it would be with these terms too."""
        recent = self._recent_with(terms)
        return recent if self._earlier is None else self._earlier + recent

    def carry(self) -> None:
        if self._earlier is not None:
            whole, lost = carried(self._code, self._earlier, self._recent)
            self._code.assign(self._earlier, whole)
            self._code.assign(self._recent, lost)

    def _recent_with(self, terms: Sequence[Expr]) -> Expr:
        recent = self._recent
        for term in terms:
            recent = self._reducer.step(recent, term)
        return recent


@contextmanager
def runs(code: Builder, totals: Sequence[Total], extents: Sequence[Expr], longest: int) -> Iterator[list[Span]]:
    """Open the loops that cut nested axes into runs of at most `longest` points, and yield a run's span of each."""
    if not any(total.is_long for total in totals):
        yield [Span(ZERO, extent) for extent in extents]
        return
    lengths = _run_lengths(extents, longest)
    with ExitStack() as loops:
        spans = []
        counters = []
        for extent, length in zip(extents, lengths, strict=True):
            if length >= extent.high:
                spans.append(Span(ZERO, extent))
                continue
            counter = loops.enter_context(code.loop(index.ceildiv(extent, length)))
            counters.append(counter)
            spans.append(Span(counter * length, ONE if length == 1 else block_length(extent, counter, length)))
        with code.when(sum(counters, ZERO) > 0):
            for total in totals:
                total.carry()
        yield spans


def _run_lengths(extents: Sequence[Expr], longest: int) -> list[int]:
    """The innermost axes stay whole while they fit."""
    lengths = []
    for extent in reversed(extents):
        lengths.append(int(max(min(extent.high, longest), 1)))
        longest //= lengths[-1]
    return lengths[::-1]


@contextmanager
def span_loops(code: Builder, axes: Sequence[Expr], spans: Sequence[Span]) -> Iterator[dict[Expr, Expr]]:
    """Open a loop over the span of each axis, and yield what to put in their places."""
    with ExitStack() as loops:
        yield {
            axis: span.start + loops.enter_context(code.loop(span.length))
            for axis, span in zip(axes, spans, strict=True)
        }
