"""Choosing which way the general kernel's lanes run.

They run either *across* an outer axis, each lane with sums of its own, or *along* the reductions and the inner
axes, whichever takes fewer instructions. That mostly means whichever reads memory in order.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilecast.ir.expr import ONE, ZERO, Expr, index
from tilecast.ir.expr.rewrite import cost, estimate, find
from tilecast.ir.nest import LoopNest, extents, is_streamed, stride_of
from tilecast.kernels.rows import Reduction, Rows

TASK_COST = 2**16  # Scalar operations: a few microseconds, against some 50 ns to claim a task.
# In vector instructions.
GATHER_COST = 16
ACROSS_LANES_COST = 8
SCAN_COST = 12
INDEPENDENT_ACCUMULATORS = 4  # Hides the latency of an addition.
LONGEST_UNROLLED = 9
MOST_UNROLLED_POINTS = 36
TRANSPOSED_BLOCK = 64


@dataclass(frozen=True)
class LoopSchedule:
    """Axes are given by their positions in the nest."""

    lanes: int
    across: int | None  # The axis that lanes run across, or None if they run along the rows.
    chunk: int = 1  # How much of that axis is one piece of work.
    transposed: int | None = None  # The axis along which one operand is read, to be transposed in registers.
    unrolled: tuple[int, ...] = ()  # Axes whose points run side by side, to share loads or to fold selections.


def is_short(axis: Expr) -> bool:
    return (axis.extent.value or math.inf) <= LONGEST_UNROLLED


@dataclass(frozen=True)
class LoopScheduler:
    nest: LoopNest
    rows: Rows
    width: int
    can_pack: Callable[[Expr], bool]  # Whether a load could be made contiguous at compile time.

    def choose(self) -> tuple[LoopSchedule, list[str]]:
        """The schedule and the reasons for it."""
        axes = self.nest.axes
        rows = self.rows
        if (transposable := self.transposable()) is not None:
            schedule = LoopSchedule(self.width, len(axes) - 1, TRANSPOSED_BLOCK, axes.index(transposable[1]))
            return schedule, ["an operand lies across the result, so it is transposed in registers"]
        along_rows = [] if rows.is_map and rows.outer else [None]
        across = min([*reversed(rows.outer), *along_rows], key=self._row_instructions)
        if across is None:
            schedule = LoopSchedule(1 if rows.is_scan and not self._scans_in_vectors() else self.width, None)
            return schedule, ["lanes run along each row, which takes the fewest instructions for these strides"]
        unrolled = self._selecting_axes(across) or self._sliding_axes(across)
        group = self.width * INDEPENDENT_ACCUMULATORS
        piece = rows.row_cost * index.product(extents(unrolled) if rows.reductions else ())
        chunk = max(TASK_COST // max(estimate(piece), 1) // group, 1) * group
        reasons = [f"lanes run across an axis of {across.extent}, which takes the fewest instructions"]
        if unrolled:
            reasons.append("neighbouring results are computed together, since they share their loads")
        return LoopSchedule(self.width, axes.index(across), chunk, None, tuple(map(axes.index, unrolled))), reasons

    def best_axis(self, reduction: Reduction) -> Expr:
        """The one of a reduction's own axes for lanes to run along."""
        return min(reversed(reduction.axes), key=lambda along: self._instructions(reduction.term, along))

    def transposable(self) -> tuple[Expr, Expr] | None:
        """A load that is strided along the stores, and the axis along which it is contiguous."""
        rows = self.rows
        if (
            not rows.is_map
            or not rows.outer
            or estimate((last := rows.outer[-1]).extent) <= 2
            or self._selecting_axes(last)
        ):
            return None
        strided = (
            x for x in find(rows.value, "load") if stride_of(x, last) not in (ZERO, ONE, None) and not self.can_pack(x)
        )
        pairs = ((x, a) for x in strided for a in rows.outer[:-1] if stride_of(x, a) is ONE and estimate(a.extent) > 2)
        return next(pairs, None)

    def _instructions(self, value: Expr, along: Expr, is_stored: bool = False) -> float:
        """For each element, when lanes run along this axis."""
        may_pack = along in self.rows.outer
        strides = [ONE if may_pack and self.can_pack(x) else stride_of(x, along) for x in find(value, "load")]
        if is_stored:
            strides.append(index.stride(self.nest.offset, along))
        instructions = cost(value) + sum(1 if stride in (ZERO, ONE) else GATHER_COST for stride in strides)
        extent = max(estimate(along.extent), 1)
        return instructions * math.ceil(extent / self.width) / extent

    def _row_instructions(self, across: Expr | None) -> float:
        rows = self.rows
        total = 0.0
        for reduction in rows.reductions:
            along = self.best_axis(reduction) if across is None else across
            total += estimate(reduction.extent) * self._instructions(reduction.term, along)
            total += ACROSS_LANES_COST * (across is None)
        if across is None and rows.is_scan and self._scans_in_vectors():
            return estimate(rows.inner[0].extent) * (
                self._instructions(rows.value, rows.inner[0]) + SCAN_COST / self.width
            )
        stored = across if across is not None or rows.is_scan else next(reversed(rows.inner), None)
        each = cost(rows.value) + 2 if stored is None else self._instructions(rows.value, stored, is_stored=True)
        return total + estimate(index.product(extents(rows.inner))) * each

    def _scans_in_vectors(self) -> bool:
        (along,) = self.rows.inner
        return (
            along is self.nest.axes[-1] and is_streamed(self.rows.value, along) and estimate(along.extent) >= self.width
        )

    def _selecting_axes(self, across: Expr) -> list[Expr]:
        """Short axes that choose between formulas, as the new axis of a stack does."""
        conditions = [node.args[0].free for node in find(self.rows.value, "select") if not node.args[0].reads_memory]
        chosen = [a for a in self.rows.outer if a is not across and {a} in conditions]
        is_few = all(map(is_short, chosen)) and index.product(extents(chosen)).value <= MOST_UNROLLED_POINTS
        return chosen if is_few and not self.rows.reductions else []

    def _sliding_axes(self, across: Expr) -> list[Expr]:
        """The axis along which a window's innermost taps slide, as in pooling and depthwise convolution."""
        rows = self.rows
        if len(rows.reductions) != 1 or rows.inner or not is_short(tap := rows.reductions[0].axes[-1]):
            return []
        steps = ((read, stride_of(read, tap)) for read in find(rows.reductions[0].term, "load"))
        moving = [(read, step) for read, step in steps if step is not None and step is not ZERO]
        others = [a for a in reversed(rows.outer) if a is not across]
        return [a for read, step in moving for a in others if stride_of(read, a) in (step, 2 * step)][:1]
