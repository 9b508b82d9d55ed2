"""Choosing which way the general kernel's lanes run.

They run either *across* an outer axis, each lane with sums of its own, or *along* the reductions and the inner
axes, whichever takes fewer instructions. That mostly means whichever reads memory in order.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilecast.ir.expr import ONE, ZERO, Expr, axis, index, lane
from tilecast.ir.expr.patterns import axes_in, lookups_in
from tilecast.ir.expr.rewrite import cost, estimate, find, substitute
from tilecast.ir.kernel.runs import runs_of
from tilecast.ir.nest import LoopNest, extents, is_streamed, stride_of, typical_stride
from tilecast.kernels.cpu.pieces import pieces_of
from tilecast.kernels.rows import Reduction, Rows
from tilecast.support.dtypes import F32
from tilecast.targets.cpu import Cpu

TASK_COST = 2**16  # Scalar operations: a few microseconds, against some 50 ns to claim a task.
# In vector instructions.
GATHER_COST = 16
ACROSS_LANES_COST = 8
SCATTER_COST = 64
SCAN_COST = 12
SCALAR_GATHER_GAIN = 3  # For each element.
SHARED_GATHERS = 4
RUN_COST = 2  # A load and a shuffle.
LIGHT = 8  # Below this, a loop's own overhead shows.
HEAVY = 16  # From this on, latency hides behind the work.
INDEPENDENT_ACCUMULATORS = 4  # Hides the latency of an addition.
LONGEST_UNROLLED = 9
MOST_UNROLLED_POINTS = 36
LARGEST_GROUP = 12
USUAL_VECTORS = 3  # Of a register tile.
TRANSPOSED_BLOCK = 128
WIDEST_INTERLEAVED = 4  # Up to this stride, shuffles beat a transposition.
SAMPLE_COST = 2**10  # Scalar operations. A dynamic first axis with more at each point may well be a batch of one.


@dataclass(frozen=True)
class LoopSchedule:
    """Axes are given by their positions in the nest."""

    lanes: int
    across: int | None  # The axis that lanes run across, or None if they run along the rows.
    chunk: int = 1  # How much of that axis is one piece of work.
    transposed: int | None = None  # The axis along which one operand is read, to be transposed in registers.
    unrolled: tuple[int, ...] = ()  # Axes whose points run side by side, to fold selections or to share loads.
    interleaves: bool = False  # Whether the one unrolled axis is the result's innermost, and lanes run across the next.
    grouped: int | None = None  # An axis of which `group` points run side by side, since they share loads.
    group: int = 1
    vectors: int = 1  # Those that run side by side.

    @property
    def blocks(self) -> dict[int, int]:
        """How much of each axis is one piece of work, if not one point."""
        lengths = {self.across: self.chunk, self.transposed: self.chunk, self.grouped: self.group}
        return {position: length for position, length in lengths.items() if position is not None}


def is_short(axis: Expr) -> bool:
    return (axis.extent.value or math.inf) <= LONGEST_UNROLLED


@dataclass(frozen=True)
class LoopScheduler:
    nest: LoopNest
    rows: Rows
    cpu: Cpu
    can_pack: Callable[[Expr], bool]  # Whether a load could be made contiguous at compile time.

    @property
    def width(self) -> int:
        return self.cpu.lanes(F32)

    def choose(self) -> tuple[LoopSchedule, list[str]]:
        """The schedule and the reasons for it."""
        axes = self.nest.axes
        rows = self.rows
        if (down := self._transposed_axis()) is not None:
            schedule = LoopSchedule(self.width, len(axes) - 1, TRANSPOSED_BLOCK, axes.index(down))
            return schedule, ["an operand lies across the result, so it is transposed in registers"]
        along_rows = [] if rows.is_map and rows.outer else [None]
        across = min([*reversed(rows.outer), *along_rows], key=self._row_instructions)
        if across is None:
            schedule = LoopSchedule(1 if rows.is_scan and not self._scans_in_vectors() else self.width, None)
            return schedule, ["lanes run along each row, which takes the fewest instructions for these strides"]
        reasons = [f"lanes run across an axis of {across.extent}, which takes the fewest instructions"]
        schedule = self._for_map(across) if rows.is_map else self._for_reductions(across)
        if schedule.unrolled or schedule.grouped is not None:
            reasons.append("neighbouring results are computed together, since they share their loads")
        step = self.width * math.lcm(INDEPENDENT_ACCUMULATORS, schedule.vectors)
        chunk = max(TASK_COST // max(estimate(rows.row_cost) * schedule.group, 1) // step, 1) * step
        return replace(schedule, chunk=chunk), reasons

    def _for_map(self, across: Expr) -> LoopSchedule:
        axes = self.nest.axes
        interleaves = self._can_interleave(across)
        unrolled = axes[-1:] if interleaves else self._selecting_axes(across) or self._interleaved_operand_axes(across)
        is_light = cost(self.rows.value) < LIGHT and not unrolled
        longest = max(pieces_of([self.rows.value], across, in_addresses=True), key=lambda x: estimate(x.stop - x.start))
        usual = longest.simplified(self.rows.value)
        gathers = [read for read in find(usual, "load") if any(across in x.free for x in lookups_in(read))]
        if gathers and not unrolled:
            return self._for_gathers(across, gathers, cost(usual))
        return LoopSchedule(
            self.width,
            axes.index(across),
            unrolled=tuple(map(axes.index, unrolled)),
            interleaves=interleaves,
            vectors=INDEPENDENT_ACCUMULATORS if is_light else 1,
        )

    def _for_gathers(self, across: Expr, gathers: Sequence[Expr], instructions: int) -> LoopSchedule:
        """Few CPUs gather faster than they load one by one. Rows or channels that share positions find them once."""
        axes = self.nest.axes
        lanes = 1 if instructions < SCALAR_GATHER_GAIN * len(gathers) else self.width
        positions = {a for read in gathers for lookup in lookups_in(read) for a in axes_in(lookup)}
        sharing = [a for a in self.rows.outer if a not in positions and all(a in read.free for read in gathers)]
        if not sharing:
            return LoopSchedule(lanes, axes.index(across), vectors=INDEPENDENT_ACCUMULATORS if lanes == 1 else 1)
        grouped = max(reversed(sharing), key=lambda a: min(estimate(a.extent), SHARED_GATHERS))
        group = _even_group(grouped.extent, SHARED_GATHERS)
        return LoopSchedule(lanes, axes.index(across), grouped=axes.index(grouped), group=group)

    def _for_reductions(self, across: Expr) -> LoopSchedule:
        axes = self.nest.axes
        plain = LoopSchedule(self.width, axes.index(across), vectors=INDEPENDENT_ACCUMULATORS)
        if self.rows.is_scan:  # Each pass over the rows misses the TLB for every one, so passes are few.
            return replace(plain, vectors=self.cpu.registers // 2)
        if (channels := self._channels(across)) is not None:
            group, vectors = self._register_tile(channels, across)
            return replace(plain, grouped=axes.index(channels), group=group, vectors=vectors)
        if (sliding := self._sliding(across)) is not None:
            # Loads that take shuffles are much code, and the windows of neighbours then overlap little.
            is_plain = all(self._load_cost(read, across) == 1 for read in find(self.rows.reductions[0].term, "load"))
            group = _even_group(sliding[0].extent, self.cpu.registers // 4 if is_plain else INDEPENDENT_ACCUMULATORS)
            return replace(plain, grouped=axes.index(sliding[0]), group=group, vectors=1)
        return plain

    def _register_tile(self, grouped: Expr, across: Expr) -> tuple[int, int]:
        """Its points and its vectors. Beside the sums, a step holds its vectors and a number."""
        registers = self.cpu.registers
        needed = math.ceil(across.extent.value / self.width) if across.extent.value else USUAL_VECTORS
        fewest = min(needed, USUAL_VECTORS if registers > 16 else 2)
        group = _even_group(grouped.extent, min((registers - 2) // fewest - 2, LARGEST_GROUP))
        return group, max(fewest, min((registers - 1) // (group + 1), needed, INDEPENDENT_ACCUMULATORS))

    def arranged(self, schedule: LoopSchedule, packed: Callable[[Expr, Expr], Expr]) -> Rows:
        """The rows, with their constants `packed` along the lanes, and their reductions' axes in the best order."""
        rows = self.rows
        if schedule.across is None:
            own = ((r, self.best_axis(r)) for r in rows.reductions)
            return replace(rows, reductions=[replace(r.ending_in(a), term=packed(r.term, a)) for r, a in own])
        across = self.nest.axes[schedule.across]
        if (window := self._window()) is not None:
            data = [read for read in find(window.term, "load") if read.pointer not in self.nest.constants][:1]
            order = sorted(window.axes, key=lambda a: [-typical_stride(read, a) for read in data])
            window = replace(window, axes=tuple(order))
            sliding = self._sliding(across)
            if sliding is not None and schedule.vectors == 1 and schedule.grouped == self.nest.axes.index(sliding[0]):
                window = window.ending_in(sliding[1])
            rows = replace(rows, reductions=[window])
        return rows.map(lambda formula: packed(formula, across))

    def best_axis(self, reduction: Reduction) -> Expr:
        """The one of a reduction's own axes for lanes to run along."""
        return min(reversed(reduction.axes), key=partial(self._instructions, reduction.term))

    def is_short_gather(self, rows: Rows, along: Expr, length: Expr) -> bool:
        """Whether a piece of a map, such as a padded edge, is quicker element by element."""
        is_short = rows.is_map and estimate(length) <= self.width // 4
        return is_short and any(self._load_cost(read, along) == GATHER_COST for read in find(rows.value, "load"))

    def _transposed_axis(self) -> Expr | None:
        rows = self.rows
        if not rows.is_map or not rows.outer or self._selecting_axes(rows.outer[-1]):
            return None
        if estimate(rows.outer[-1].extent) <= WIDEST_INTERLEAVED:
            return None
        wide = (a for a in rows.outer[:-1] if estimate(a.extent) > 2)
        return next((a for a in wide if self.lying_across(rows.value, a) is not None), None)

    def lying_across(self, value: Expr, down: Expr) -> Expr | None:
        """A load that is contiguous along this axis, and far from it along the stores."""

        def is_far(step: Expr | None) -> bool:
            return step is not None and (step.value is None or abs(step.value) > WIDEST_INTERLEAVED)

        reads = (x for x in find(value, "load") if stride_of(x, down) is ONE and not self.can_pack(x))
        return next((x for x in reads if is_far(stride_of(x, self.rows.outer[-1]))), None)

    def _load_cost(self, read: Expr, along: Expr) -> int:
        if stride_of(read, along) in (ZERO, ONE) or self.can_pack(read):
            return 1
        vector = axis("vector", along.extent) * self.width + lane(self.width)
        runs = None if read.offset.reads_memory else runs_of(substitute(read.offset, {along: vector}))
        return GATHER_COST if runs is None else RUN_COST * len(runs)

    def _instructions(self, value: Expr, along: Expr, is_stored: bool = False) -> float:
        """For each element, when lanes run along this axis."""
        costs: list[float] = [self._load_cost(read, along) for read in find(value, "load")]
        if not is_stored and along in self.rows.outer and (channels := self._channels(along)) is not None:
            costs = [each / min(estimate(channels.extent), self.cpu.registers // 4) for each in costs]
        if is_stored and index.stride(self.nest.offset, along) is not ONE:
            costs.append(RUN_COST * self.nest.axes[-1].extent.value if self._can_interleave(along) else SCATTER_COST)
        extent = 1 if max(costs, default=0) > 1 and self._may_be_one_sample(along) else max(estimate(along.extent), 1)
        return (cost(value) + sum(costs) + is_stored) * math.ceil(extent / self.width) / extent

    def _may_be_one_sample(self, along: Expr) -> bool:
        if along not in self.rows.outer or along is not self.nest.axes[0] or along.extent.op != "size":
            return False
        return estimate(self.rows.row_cost * index.product(extents(self.rows.outer[1:]))) >= SAMPLE_COST

    def _can_interleave(self, across: Expr) -> bool:
        axes = self.nest.axes
        is_second_last = len(axes) > 1 and across is axes[-2]
        return self.rows.is_map and is_second_last and (axes[-1].extent.value or math.inf) <= WIDEST_INTERLEAVED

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

    def _interleaved_operand_axes(self, across: Expr) -> list[Expr]:
        """A short axis that is an operand's innermost, such as the colours of a photograph."""
        reads = find(self.rows.value, "load")
        short = (a for a in self.rows.outer if a is not across and (a.extent.value or math.inf) <= WIDEST_INTERLEAVED)
        return [a for a in short if any(stride_of(x, a) is ONE and stride_of(x, across) is a.extent for x in reads)][:1]

    def _window(self) -> Reduction | None:
        rows = self.rows
        return rows.reductions[0] if len(rows.reductions) == 1 and not rows.inner else None

    def _channels(self, across: Expr) -> Expr | None:
        """An axis whose points share all their vector loads, as the channels of a convolution over planes do."""
        if (window := self._window()) is None:
            return None
        vectors = [read for read in find(window.term, "load") if across in read.free]
        others = (a for a in reversed(self.rows.outer) if a in window.term.free)
        return next((a for a in others if vectors and all(a not in read.free for read in vectors)), None)

    def _sliding(self, across: Expr) -> tuple[Expr, Expr] | None:
        """An axis along which a window slides, as in pooling and depthwise convolution, and its taps along that."""
        if (window := self._window()) is None:
            return None
        others = [a for a in reversed(self.rows.outer) if a is not across]
        for tap in filter(is_short, reversed(window.axes)):
            for read in find(window.term, "load"):
                for along in others:
                    if _is_multiple(stride_of(read, along), stride_of(read, tap)):
                        return along, tap
        return None


def _is_multiple(stride: Expr | None, dilation: Expr | None) -> bool:
    """Whether one is the other, or a few times it."""
    if stride is None or dilation is None or stride is ZERO:
        return False
    return any(stride is n * dilation or dilation is n * stride for n in range(1, WIDEST_INTERLEAVED + 1))


def _even_group(extent: Expr, longest: int) -> int:
    """The length of the fewest near-equal groups that cover an axis."""
    return longest if not extent.value else math.ceil(extent.value / math.ceil(extent.value / longest))
