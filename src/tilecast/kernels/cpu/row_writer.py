"""The general kernel's code for a few rows: their reductions, and then their results."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tilecast.ir.expr import TRUE, Expr, const, index, lane
from tilecast.ir.expr.patterns import axes_in
from tilecast.ir.expr.reduction import LONGEST_RUN, REDUCERS, reduce_lanes
from tilecast.ir.expr.results import Output
from tilecast.ir.expr.rewrite import cost, estimate, find, substitute, walk
from tilecast.ir.expr.scalar import advance, all_of, conjuncts, load, select
from tilecast.ir.kernel import Builder, effects, lane_stride, shuffle, width_of
from tilecast.ir.nest import RESULT, extents, flattened
from tilecast.kernels.cpu.base import result_so_far
from tilecast.kernels.cpu.loop_schedule import HEAVY, INDEPENDENT_ACCUMULATORS, LIGHT, WIDEST_INTERLEAVED, is_short
from tilecast.kernels.cpu.pieces import Piece, pieces_of
from tilecast.kernels.rows import Reduction, Rows
from tilecast.tiles.cpu.transpose import store_interleaved
from tilecast.tiles.totals import Span, Total, runs, span_loops
from tilecast.tiles.vectors import CACHE_LINE, Step, evaluate, in_first_lane, nested_loops, vector_steps

ROWS_AHEAD = 8
BYTES_AHEAD = 2048
MOST_STREAMS = 16
SHORTEST_CUT_ANEW = 1024  # Of a reduction whose pieces differ from row to row.

Bindings = dict[Expr, Expr]
Point = tuple[Bindings, Expr]  # With the mask of its real lanes.


@dataclass(frozen=True)
class RowWriter:
    """The last of a reduction's axes is the one that lanes run along, or that is unrolled."""

    code: Builder
    rows: Rows
    offset: Expr  # Of the result.
    constants: Collection[Expr]  # The pointers to them.
    width: int
    is_large: bool  # Whether its tensors may be too large for the near caches.

    def within(self, piece: Piece) -> "RowWriter":
        return replace(self, rows=self.rows.map(piece.simplified))

    def _outputs(self, value: Expr) -> list[Output]:
        return [*self.rows.per_point, Output(RESULT, self.offset, value)]

    def store(self, value: Expr, at: Bindings, mask: Expr) -> None:
        _store_all(self.code, self._outputs(value), at, mask)

    def read_ahead(self, formula: Expr, points: Sequence[Point], with_results: bool = True) -> None:
        """Ask for what streams will reach soon. The hardware's own prefetchers stop at the end of each page."""
        reads = [read for read in find(formula, "load") if read.pointer not in self.constants]
        reads += [load(x.pointer, x.offset, x.value.dtype) for x in self._outputs(self.rows.value) if with_results]
        if not self.is_large or len(reads) * len(points) > 2 * MOST_STREAMS:
            return
        lines: dict[tuple[Expr, Expr, int], Expr] = {}
        for read, (at, mask) in itertools.product(reads, points):
            offset = substitute(read.offset, at)
            step = lane_stride(offset) or 0
            if mask is not TRUE or offset.reads_memory or axes_in(read) - at.keys() or step > WIDEST_INTERLEAVED:
                continue
            each = CACHE_LINE // read.dtype.bytes
            for place in (in_first_lane(offset) + n for n in range(0, self.width * step, each)):
                fixed = index.terms(place).get((), 0)
                ahead = advance(read.pointer, place + BYTES_AHEAD // read.dtype.bytes, read.dtype)
                lines.setdefault((read.pointer, place - fixed, fixed // each), ahead)
        for ahead in lines.values() if len(lines) <= MOST_STREAMS else ():
            self.code.emit(effects.PrefetchNear(ahead))

    def store_interleaved(self, points: Sequence[Point]) -> None:
        """The points of a map along all of a short innermost axis, with lanes across the axis before it."""
        first, mask = points[0]
        self.read_ahead(self.rows.value, points)
        for at, _ in points:
            _store_all(self.code, self.rows.per_point, at, mask)
        vectors = [evaluate(self.rows.value, at, mask) for at, _ in points]
        start = in_first_lane(substitute(self.offset, first))
        store_interleaved(self.code, self.width, start, vectors, mask)

    def across(self, points: Sequence[Point]) -> None:
        """Run several vectors of outer points side by side."""
        code = self.code
        lanes = lane(self.width)
        if self.rows.is_map:
            self.read_ahead(self.rows.value, points)
        for reduction in self.rows.reductions:
            reducer = REDUCERS[reduction.reducer]
            totals = [Total(code, reducer, reduction.term.dtype, lanes, reduction.extent.high) for _ in points]
            with runs(code, totals, extents(reduction.axes), LONGEST_RUN) as spans:
                for term in self._terms(reduction, spans, _shared(points)):
                    for total, (at, mask) in zip(totals, points, strict=True):
                        total.add(evaluate(term, at, mask))
            for total, (at, _) in zip(totals, points, strict=True):
                at[reduction.result] = code.let(total.value())
        self._inner_loops(points, lanes)

    def _terms(self, reduction: Reduction, spans: Sequence[Span], shared: Bindings) -> Iterator[Expr]:
        """In loops that this opens. A short last axis is unrolled, and what lies wholly in the padding is skipped."""
        short = [a for a in reduction.axes[-1:] if is_short(a)]
        looped = reduction.axes[: len(reduction.axes) - len(short)]
        known = {*looped, *(a for a, at in shared.items() if not width_of(at))}
        tests = [test for test in self._padding_tests(reduction) if axes_in(test) <= known and not test.reads_memory]
        term = substitute(reduction.term, dict.fromkeys(tests, TRUE))
        with (
            span_loops(self.code, looped, spans[: len(looped)]) as outer,
            self.code.when(substitute(all_of(tests), shared | outer)),
        ):
            for n in range(index.product(extents(short)).value):
                yield substitute(term, outer | flattened(short, const(n)))

    def _padding_tests(self, reduction: Reduction) -> list[Expr]:
        """Those without which a term adds nothing. Data could be NaN, and so 0 times it is not nothing."""
        match reduction.reducer, reduction.term:
            case "sum", Expr("load") as read:
                return conjuncts(read.mask)
            case "sum", Expr("mul", (Expr("load") as read, Expr("load") as weight)):
                return conjuncts(read.mask) if weight.pointer in self.constants else []
            case reducer, Expr("select", (condition, _, filler)) if filler is REDUCERS[reducer].start(filler.dtype):
                return conjuncts(condition)
        return []

    def _inner_loops(self, points: Sequence[Point], lanes: Expr | None) -> None:
        if self.rows.is_scan:
            self._scan_across(points, lanes)
            return
        for at, mask in points:
            _store_all(self.code, self.rows.per_row, at, mask)
        with nested_loops(self.code, self.rows.inner) as inner:
            # What the points have in common is put in only once, which spares much of the compiler's time.
            value = substitute(self.rows.value, _shared(points) | inner)
            for at, mask in points:
                self.store(value, at | inner, mask)

    def _scan_across(self, points: Sequence[Point], lanes: Expr | None) -> None:
        code = self.code
        term, along = self.rows.value.args
        totals = [Total(code, REDUCERS[self.rows.value.attr], term.dtype, lanes, along.extent.high) for _ in points]
        with runs(code, totals, [along.extent], LONGEST_RUN) as spans, span_loops(code, [along], spans) as inner:
            for total, (at, mask) in zip(totals, points, strict=True):
                total.add(evaluate(term, at | inner, mask))
                self.store(total.value(), at | inner, mask)
                # Each step is in another row, which the hardware's prefetchers do not foresee.
                for read in (*find(term, "load"), load(RESULT, self.offset, term.dtype)):
                    if lanes is not None and not read.offset.reads_memory:
                        ahead = substitute(read.offset, at | {along: inner[along] + ROWS_AHEAD})
                        code.emit(effects.PrefetchNear(advance(read.pointer, in_first_lane(ahead), read.dtype)))

    def along(self, at: Bindings, has_lanes: bool) -> None:
        """Run one row."""
        code = self.code
        value = self.rows.value
        inner = self.rows.inner
        for reduction in self.rows.reductions:
            kept = self._term_worth_keeping(reduction) if value is self.rows.value else None
            at[reduction.result] = self._reduce_along(reduction, at, keeps_terms=kept is not None)
            if kept is not None:
                value = substitute(value, {kept: load(result_so_far(code), self.offset, value.dtype)})
        if self.rows.is_scan and has_lanes:
            self._scan_along(at)
            return
        if self.rows.is_scan or not inner:
            self._inner_loops([(at, TRUE)], None)
            return
        _store_all(code, self.rows.per_row, at, TRUE)
        last = inner[-1]
        with nested_loops(code, inner[:-1]) as others:
            for piece in pieces_of([value], last, in_addresses=True):
                own = piece.simplified(value)
                for steps in self.steps(piece, Span(const(0), last.extent), 2 if cost(own) < HEAVY else 1):
                    points = [(at | others | {last: step.position}, step.mask) for step in steps]
                    self.read_ahead(own, points)
                    for point, mask in points:
                        self.store(own, point, mask)

    def steps(self, piece: Piece, span: Span, unroll: int, at: Bindings | None = None) -> Iterator[list[Step]]:
        """As `vector_steps`, over what a piece and a span have in common."""
        part = piece.part_of(span, at)
        return vector_steps(self.code, part.length, self.width, unroll, part.start)

    def _scan_along(self, at: Bindings) -> None:
        """Within a vector, each shift doubles the span that a lane covers."""
        code = self.code
        term, along = self.rows.value.args
        reducer = REDUCERS[self.rows.value.attr]
        width = self.width
        start = reducer.start(term.dtype)
        total = Total(code, reducer, term.dtype, lane(width), along.extent.high / width)
        with runs(code, [total], [along.extent], LONGEST_RUN * width) as (run,):
            for (step,) in vector_steps(code, run.length, width, start=run.start):
                point = at | {along: step.position}
                self.read_ahead(term, [(point, step.mask)])
                terms = code.local(select(step.mask, evaluate(term, point, step.mask), start), lane(width))
                prefixes = code.let(terms)
                for distance in (1 << bit for bit in range(width.bit_length() - 1)):
                    shifted = shuffle(start, prefixes, range(width - distance, 2 * width - distance))
                    prefixes = code.let(reducer.step(prefixes, shifted))
                self.store(code.let(total.value(prefixes)), point, step.mask)
                total.add(shuffle(prefixes, prefixes, [width - 1] * width))

    def _term_worth_keeping(self, reduction: Reduction) -> Expr | None:
        """A softmax's weights wait in the result for their sum, rather than being computed twice."""
        rows = self.rows
        if extents(reduction.axes) != extents(rows.inner) or reduction.term.dtype is not rows.value.dtype:
            return None
        term = substitute(reduction.term, dict(zip(reduction.axes, rows.inner, strict=True)))
        return term if cost(term) > LIGHT and term in walk(rows.value) else None

    def _reduce_along(self, reduction: Reduction, at: Bindings, keeps_terms: bool) -> Expr:
        reducer = REDUCERS[reduction.reducer]
        code = self.code
        *others, along = reduction.axes
        start = reducer.start(reduction.term.dtype)
        wanted = INDEPENDENT_ACCUMULATORS if cost(reduction.term) < HEAVY else 2
        count = int(min(wanted, max(along.extent.high / self.width, 1)))
        sizes = [*extents(others), along.extent]
        terms = index.product([*extents(others), index.ceildiv(along.extent, count * self.width)]).high
        totals = [Total(code, reducer, start.dtype, lane(self.width), terms) for _ in range(count)]
        longest = LONGEST_RUN * int(max(min(count * self.width, along.extent.high), 1))
        fixed = self.rows.outer if estimate(along.extent) >= SHORTEST_CUT_ANEW else ()
        with runs(code, totals, sizes, longest) as (*spans, run), span_loops(code, others, spans) as outer:
            for piece in pieces_of([reduction.term], along, in_addresses=True, fixed=fixed):
                if (own := piece.simplified(reduction.term)) is start and not keeps_terms:
                    continue
                for steps in self.steps(piece, run, count, at):
                    points = [(at | outer | {along: step.position}, step.mask) for step in steps]
                    if reduction is self.rows.reductions[0]:
                        self.read_ahead(own, points, with_results=False)
                    for total, step in zip(totals, steps, strict=False):
                        point = at | outer | {along: step.position}
                        term = evaluate(own, point, step.mask)
                        if keeps_terms:
                            term = code.let(term)
                            place = {a: point[k] for a, k in zip(self.rows.inner, reduction.axes, strict=True)}
                            code.store(RESULT, substitute(self.offset, at | place), term, step.mask)
                        total.add(select(step.mask, term, start))
        return code.let(reduce_lanes(reduction.reducer, reduce(reducer.step, (total.value() for total in totals))))


def _store_all(code: Builder, outputs: Sequence[Output], at: Bindings, mask: Expr) -> None:
    for output in outputs:
        code.store(output.pointer, substitute(output.offset, at), evaluate(output.value, at, mask), mask)


def _shared(points: Sequence[Point]) -> Bindings:
    return {old: new for old, new in points[0][0].items() if all(at[old] is new for at, _ in points)}
