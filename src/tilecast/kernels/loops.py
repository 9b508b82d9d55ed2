"""The general kernel: maps, reductions, row operations and scans.

The axes that the reductions depend on are *outer*, and run in parallel. At each outer point the kernel runs the
reductions one after another, and then a loop over the remaining, *inner* axes that stores the results. For a
softmax over [rows, n], that is: for each row, the maximum, the sum, and n stores.

Lanes run either *across* an outer axis, each lane with sums of its own, or *along* the reductions and the
inner axes, whichever reads memory in order.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tilecast.dtypes import F32
from tilecast.ir import index
from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, const, lane, variable
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import RESULT, LoopNest, extents, flattened, stride_of
from tilecast.ir.patterns import axes_in
from tilecast.ir.reduction import REDUCERS, axes_of, extent_of, operands_of, reduce_lanes, reducer_of, reduces
from tilecast.ir.rewrite import cost, estimate, find, substitute, transform, walk
from tilecast.ir.scalar import apply, load, maximum, select
from tilecast.kernels.base import Kernel
from tilecast.targets.cpu import Cpu
from tilecast.tiles.transpose import for_each_vector
from tilecast.tiles.vectors import Step, block_length, evaluate, nested_loops, vector_steps

TASK_COST = 2**16  # Scalar operations: a few microseconds, against some 50 ns to claim a task.
GATHER_COST = 16  # In vector instructions.
INDEPENDENT_SUMS = 4  # Hides the latency of an addition.
LONGEST_UNROLLED = 9
TRANSPOSED_BLOCK = 64
MOST_UNROLLED_POINTS = 36
WHOLE = 2**62  # As a block's length.

Bindings = dict[Expr, Expr]


@dataclass(frozen=True)
class LoopSchedule:
    lanes: int
    across: int | None  # The position of the axis that lanes run across, or None if they run along the rows.
    chunk: int = 1  # How much of that axis is one piece of work.
    transposed: int | None = None  # The axis along which one operand is read, to be transposed in registers.
    unrolled: tuple[int, ...] = ()  # Axes whose points run side by side, to share loads or to fold selections.


@dataclass(frozen=True)
class _Reduction:
    reducer: str
    axes: tuple[Expr, ...]
    term: Expr  # In terms of earlier reductions' results.
    result: Expr


class LoopKernel(Kernel):
    def __init__(self, nest: LoopNest, cpu: Cpu) -> None:
        super().__init__(nest, cpu)
        self.width = cpu.lanes(F32)
        self.reductions: list[_Reduction] = []
        results: Bindings = {}
        value = transform(nest.value, _with_cheaper_softmax)
        found = find(value, "reduce")
        for n, node in enumerate(found):
            term = substitute(operands_of(node)[0], results)
            results[node] = variable(f"total{n}", node.dtype)
            self.reductions.append(_Reduction(reducer_of(node), axes_of(node), term, results[node]))
        self.value = substitute(value, results)
        self.is_scan = nest.value.op == "scan"
        if self.is_scan:
            self.outer = [a for a in nest.axes if a is not nest.value.args[1]]
        else:
            self.outer = [a for a in nest.axes if not found or any(a in node.free for node in found)]
        self.inner = [a for a in nest.axes if a not in self.outer]
        self.point_cost = index.product(extents(self.inner)) * (cost(self.value) + 4)
        for node, reduction in zip(found, self.reductions, strict=True):
            self.point_cost += extent_of(node) * (cost(reduction.term) + 2)
        self._choose_schedule()
        if self.schedule.across is not None:
            across = nest.axes[self.schedule.across]
            self.value = self.with_packed_constants(self.value, across)
            self.reductions = [replace(r, term=self.with_packed_constants(r.term, across)) for r in self.reductions]

        self.blocks = dict.fromkeys(self.outer, 1)
        for position in (self.schedule.across, self.schedule.transposed):
            if position is not None:
                self.blocks[nest.axes[position]] = self.schedule.chunk
        self.unrolled = [nest.axes[position] for position in self.schedule.unrolled]
        self.blocks |= dict.fromkeys(self.unrolled, WHOLE)
        self.counts = [ONE if block == WHOLE else index.ceildiv(a.extent, block) for a, block in self.blocks.items()]
        piece = self.point_cost * math.prod(min(block, estimate(a.extent)) for a, block in self.blocks.items())
        self.grain = index.ceildiv(TASK_COST, maximum(piece, 1))
        self.tasks = index.ceildiv(index.product(self.counts), self.grain)
        self.work = self.point_cost * index.product(extents(self.outer))

    def values(self) -> Sequence[Expr]:
        return [self.value, *(part for r in self.reductions for part in (r.term, *extents(r.axes)))]

    def _vector_cost(self, value: Expr, along: Expr, stored: bool = False) -> float:
        """Instructions for each element, when lanes run along this axis."""
        loads, may_pack = find(value, "load"), along in self.outer
        strides = [ONE if may_pack and self.is_worth_packing(node) else stride_of(node, along) for node in loads]
        strides += [index.stride(self.nest.offset, along)] * stored
        instructions = cost(value) + sum(1 if stride in (ZERO, ONE) else GATHER_COST for stride in strides)
        extent = max(estimate(along.extent), 1)
        return instructions * math.ceil(extent / self.width) / extent

    def _best_axis(self, reduction: _Reduction) -> Expr:
        return min(reversed(reduction.axes), key=lambda a: self._vector_cost(reduction.term, a))

    def _cost_of(self, across: Expr | None) -> float:
        total = 0.0
        for reduction in self.reductions:
            terms = estimate(index.product(extents(reduction.axes)))
            lanes = self._best_axis(reduction) if across is None else across
            total += terms * self._vector_cost(reduction.term, lanes) + 8 * (across is None)
        along = across if across is not None or self.is_scan else next(reversed(self.inner), None)
        each = cost(self.value) + 2 if along is None else self._vector_cost(self.value, along, stored=True)
        return total + estimate(index.product(extents(self.inner))) * each

    def _transposable(self) -> tuple[Expr, Expr] | None:
        """A load that is strided along the stores, and the axis along which it is contiguous."""
        is_map = self.outer and not self.reductions and not self.is_scan
        for node in find(self.value, "load") if is_map and not self._selecting_axes(self.outer[-1]) else ():
            if (
                stride_of(node, self.outer[-1]) not in (ZERO, ONE, None)
                and not self.is_worth_packing(node)
                and estimate(self.outer[-1].extent) > 2
            ):
                for a in self.outer[:-1]:
                    if stride_of(node, a) is ONE and estimate(a.extent) > 2:
                        return node, a
        return None

    def _choose_schedule(self) -> None:
        axes = self.nest.axes
        self.transposable = transposable = self._transposable()
        if transposable is not None:
            self.schedule = LoopSchedule(self.width, len(axes) - 1, TRANSPOSED_BLOCK, axes.index(transposable[1]))
            self.reasons = ["an operand lies across the result, so it is transposed in registers"]
            return
        along_rows = [None] if self.inner or self.reductions or not self.outer else []
        across = min([*reversed(self.outer), *along_rows], key=self._cost_of)
        if across is None:
            self.schedule = LoopSchedule(1 if self.is_scan else self.width, None)
            self.reasons = ["lanes run along each row, which costs the fewest instructions for these strides"]
            return
        unrolled = self._selecting_axes(across) or self._sliding_axes(across)
        group = self.width * INDEPENDENT_SUMS
        piece = self.point_cost * index.product(extents(unrolled) if self.reductions else ())
        chunk = max(TASK_COST // max(estimate(piece), 1) // group, 1) * group
        self.schedule = LoopSchedule(self.width, axes.index(across), chunk, unrolled=tuple(map(axes.index, unrolled)))
        self.reasons = [f"lanes run across an axis of {across.extent}, which costs the fewest instructions"]
        if unrolled:
            self.reasons.append("neighbouring results are computed together, since they share their loads")

    def _selecting_axes(self, across: Expr) -> list[Expr]:
        """Short axes that choose between formulas, as the new axis of a stack does."""
        conditions = [node.args[0] for node in find(self.value, "select") if not node.args[0].reads_memory]
        chosen = [a for a in self.outer if a is not across and any(condition.free == {a} for condition in conditions)]
        is_short = (index.product(extents(chosen)).value or math.inf) <= MOST_UNROLLED_POINTS
        return chosen if is_short and all(map(_is_short, chosen)) and not self.reductions else []

    def _sliding_axes(self, across: Expr) -> list[Expr]:
        """The axis along which a window's innermost taps slide, as in pooling and depthwise convolution."""
        if len(self.reductions) != 1 or self.inner or not _is_short(tap := self.reductions[0].axes[-1]):
            return []
        for read in find(self.reductions[0].term, "load"):
            step = stride_of(read, tap)
            for a in reversed(self.outer):
                hop = stride_of(read, a)
                if a is not across and step is not None and hop in (step, 2 * step) and step is not ZERO:
                    return [a]
        return []

    def emit(self, code: Builder, task: Expr) -> None:
        with code.loop(block_length(index.product(self.counts), task, self.grain)) as n:
            pieces = dict(zip(self.outer, index.unravel(task * self.grain + n, self.counts), strict=True))
            starts = {a: piece * self.blocks[a] for a, piece in pieces.items()}
            lengths = {a: block_length(a.extent, piece, self.blocks[a]) for a, piece in pieces.items()}
            if self.schedule.transposed is not None:
                self._emit_transposing(code, starts, lengths)
            elif self.schedule.across is None:
                self._emit_along(code, starts)
            else:
                across = self.nest.axes[self.schedule.across]
                is_light = self.reductions or self.is_scan or cost(self.value) < 8
                unroll = INDEPENDENT_SUMS if is_light and not self.unrolled else 1
                for together in self._unrolled_points(code):
                    for steps in vector_steps(code, lengths[across], self.width, unroll, starts[across]):
                        self._emit_across(
                            code, [(starts | at | {across: s.position}, s.mask) for at in together for s in steps]
                        )

    def _unrolled_points(self, code: Builder) -> Iterator[list[Bindings]]:
        """Groups of points along the unrolled axes. A sliding window's borders come apart, so that masks fold."""
        if not self.reductions or not self.unrolled:
            points = index.product(extents(self.unrolled)).value
            yield [flattened(self.unrolled, const(n)) for n in range(points)]
            return
        (along,), most = self.unrolled, self.cpu.registers // 4
        if along.extent.value is None:
            for length, count, first in (
                (most, along.extent // most, ZERO),
                (1, along.extent % most, along.extent // most * most),
            ):
                with code.loop(count) as group:
                    yield [{along: first + group * length + n} for n in range(length)]
            return
        groups = math.ceil(along.extent.value / most)
        length = math.ceil(along.extent.value / max(groups, 1))
        last = (groups - 1) * length
        for first, count, points in (
            (0, int(groups > 1), length),
            (length, groups - 2, length),
            (last, 1, along.extent.value - last),
        ):
            if count > 0 and points > 0:
                with code.loop(count) as group:
                    yield [{along: first + group * length + n} for n in range(points)]

    def _store(self, code: Builder, value: Expr, at: Bindings, mask: Expr) -> None:
        code.store(RESULT, substitute(self.nest.offset, at), evaluate(value, at, mask), mask)

    def _emit_transposing(self, code: Builder, starts: Bindings, lengths: Bindings) -> None:
        assert self.transposable is not None
        (strided, down), across = self.transposable, self.outer[-1]

        def at(row: Expr, column: Expr) -> Bindings:
            return starts | {down: starts[down] + row, across: starts[across] + column}

        def sink(row: Expr, step: Step, vector: Expr) -> None:
            self._store(code, self.value, at(row, step.position) | {strided: vector}, step.mask)

        for_each_vector(
            code, self.width, lengths[down], lengths[across], lambda r, c: substitute(strided, at(r, c)), sink
        )

    def _emit_across(self, code: Builder, points: Sequence[tuple[Bindings, Expr]]) -> None:
        """Run several vectors of outer points side by side."""
        lanes = lane(self.width)
        for reduction in self.reductions:
            reducer = REDUCERS[reduction.reducer]
            for at, _ in points:
                at[reduction.result] = code.local(reducer.start(reduction.term.dtype), lanes)
            for inner in _unrolled_loops(code, reduction.axes):
                for at, mask in points:
                    total = at[reduction.result]
                    code.assign(total, reducer.step(total, evaluate(reduction.term, at | inner, mask)))
        self._emit_inner_loops(code, points, lanes)

    def _emit_inner_loops(self, code: Builder, points: Sequence[tuple[Bindings, Expr]], lanes: Expr | None) -> None:
        if not self.is_scan:
            with nested_loops(code, self.inner) as inner:
                for at, mask in points:
                    self._store(code, self.value, at | inner, mask)
            return
        reducer = REDUCERS[self.value.attr]
        totals = [code.local(reducer.start(self.value.dtype), lanes) for _ in points]
        with nested_loops(code, self.inner) as inner:
            for total, (at, mask) in zip(totals, points, strict=True):
                code.assign(total, reducer.step(total, evaluate(self.value.args[0], at | inner, mask)))
                self._store(code, total, at | inner, mask)

    def _emit_along(self, code: Builder, at: Bindings) -> None:
        value = self.value
        for reduction in self.reductions:
            # A softmax's weights wait in the result for their sum, rather than being computed twice.
            renamed = dict(zip(reduction.axes, self.inner, strict=False))
            fits = extents(reduction.axes) == extents(self.inner) and reduction.term.dtype is value.dtype
            kept = substitute(reduction.term, renamed) if fits and cost(reduction.term) > 8 else None
            keep = kept in walk(value) and value is self.value
            at[reduction.result] = self._reduce_along(code, reduction, at, renamed if keep else None)
            if kept is not None and keep:
                value = substitute(value, {kept: load(self.result_so_far(code), self.nest.offset, value.dtype)})
        if self.is_scan or not self.inner:
            self._emit_inner_loops(code, [(at, TRUE)], None)
            return
        with nested_loops(code, self.inner[:-1]) as inner:
            for steps in vector_steps(code, self.inner[-1].extent, self.width, 2 if cost(value) < 16 else 1):
                for step in steps:
                    self._store(code, value, at | inner | {self.inner[-1]: step.position}, step.mask)

    def _reduce_along(self, code: Builder, reduction: _Reduction, at: Bindings, keep_at: Bindings | None) -> Expr:
        reducer, along = REDUCERS[reduction.reducer], self._best_axis(reduction)
        start = reducer.start(reduction.term.dtype)
        count = int(min(INDEPENDENT_SUMS if cost(reduction.term) < 16 else 2, max(along.extent.high / self.width, 1)))
        totals = [code.local(start, lane(self.width)) for _ in range(count)]
        with nested_loops(code, [a for a in reduction.axes if a is not along]) as inner:
            for steps in vector_steps(code, along.extent, self.width, count):
                for total, step in zip(totals, steps, strict=False):
                    point = at | inner | {along: step.position}
                    term = evaluate(reduction.term, point, step.mask)
                    if keep_at is not None:
                        term = code.let(term)
                        self._store(code, term, at | {keep_at[a]: point[a] for a in reduction.axes}, step.mask)
                    code.assign(total, reducer.step(total, select(step.mask, term, start)))
        return code.let(reduce_lanes(reduction.reducer, reduce(reducer.step, totals)))


def _with_cheaper_softmax(node: Expr) -> Expr:
    """Within a softmax, exp's argument is at most 0, and the sum is at least 1, so that its reciprocal is safe."""
    match node:
        case Expr("exp", (Expr("sub", (x, peak)),)):
            if any(reduces(peak, "max", x, along) for along in axes_in(x)):
                return apply("exp_of_nonpositive", x - peak)
        case Expr("div", (Expr("exp_of_nonpositive") as weight, total)):
            if any(reduces(total, "sum", weight, along) for along in axes_in(weight)):
                return weight * (1 / total)
    return node


def _is_short(axis: Expr) -> bool:
    return (axis.extent.value or math.inf) <= LONGEST_UNROLLED


def _unrolled_loops(code: Builder, axes: Sequence[Expr]) -> Iterator[Bindings]:
    """Loops over `axes`, of which the innermost is written out if it is short."""
    short = [a for a in axes[-1:] if _is_short(a)]
    with nested_loops(code, axes[: len(axes) - len(short)]) as outer:
        for n in range(index.product(extents(short)).value):
            yield outer | flattened(short, const(n))
