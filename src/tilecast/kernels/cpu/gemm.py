"""The contraction kernel: register tiles inside cache blocks.

A task is a block of rows by one *panel* of columns, as wide as a register tile. It runs through the summed axes
in blocks that fit the cache, and each block through all of its row tiles:

    for each block of the sum:            the panel's block: packed at compile time, or else copied now
        for each tile of rows:            the left operand is read where it lies
            multiply, while prefetching a share of the next block
            after the last block, run the epilogue on the tile's rows

Weights are packed in exactly this order, so each thread reads them as one stream, a block ahead of its use.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilecast.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, as_index, axis, index, lane
from tilecast.ir.expr.patterns import stored_type, without_casts
from tilecast.ir.expr.reduction import LONGEST_RUN, bind, reduce_lanes
from tilecast.ir.expr.rewrite import cost, estimate, find, masked, substitute
from tilecast.ir.expr.scalar import advance, clamp, load, maximum, minimum, select
from tilecast.ir.kernel import ZEROS, Builder, effects
from tilecast.ir.nest import RESULT, LoopNest, is_streamed, stride_of, typical_stride
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.cpu.base import THREADS, CpuKernel
from tilecast.kernels.cpu.gemm_schedule import GemmSchedule, gemm_schedules
from tilecast.support.dtypes import I8, I32, U32
from tilecast.targets.atoms import TILE_ROWS, Atom
from tilecast.targets.cpu import Cpu
from tilecast.tiles.cpu import amx
from tilecast.tiles.cpu.products import Product, products
from tilecast.tiles.cpu.registers import RegisterTile, tile_rows, unrolled_steps
from tilecast.tiles.cpu.saturation import WHOLE, StepOrder
from tilecast.tiles.cpu.scratch import Matrix
from tilecast.tiles.cpu.transpose import for_each_vector
from tilecast.tiles.totals import carried
from tilecast.tiles.vectors import CACHE_LINE, Step, block_length, evaluate, prefetch, vector_steps

TASKS_PER_THREAD = 6  # Enough that stealing evens out a slow core.
STEPS_AHEAD = 16  # Of the prefetches for an operand that is read where it lies.
ROWS_AHEAD = 32
FAR = 256  # Elements.
LONGEST_UNROLLED_EPILOGUE = 64  # Instructions for one vector.


@dataclass(frozen=True)
class _Block:
    """Where a task is: its `tiles` row tiles, and `taps` from `first_tap` on by `depth` from `start` on."""

    batch: Expr
    panel: Expr
    tiles: Expr
    first_tap: Expr
    taps: Expr
    start: Expr
    depth: Expr
    order: StepOrder | None = None  # Of the steps, if not their own.


def _lies_as_packed(c: Contraction, panel: int) -> bool:
    """Whether weights that are laid out need no decoding, and lie in the order in which a task reads them."""
    read = without_casts(c.right)
    strides = (c.depth, panel), (c.taps, c.depth.extent * panel)
    return read.op == "load" and all(a.extent is ONE or stride_of(read, a) is as_index(step) for a, step in strides)


class GemmKernel(CpuKernel):
    schedule: GemmSchedule

    def __init__(self, nest: LoopNest, cpu: Cpu, contraction: Contraction) -> None:
        super().__init__(nest, cpu)
        self.c = c = contraction
        operands = c.left, c.right, c.depth
        found = [Product(*operands)] if nest.laid_out else products(cpu, *operands, [c.m.extent, c.n.extent])
        self._products = {product.instruction: product for product in found}
        if not nest.laid_out:
            ways = [self.is_packable(c.right)]
        elif not _lies_as_packed(c, cpu.panel):
            ways = [False]
        else:  # Bytes take two instructions to widen, which is too many to repeat for each tile.
            ways = [False, True] if stored_type(c.right).bytes == 1 else [True]
        panel = cpu.panel if nest.laid_out else None
        self.candidates = [s for x in found for is_packed in ways for s in gemm_schedules(c, x, cpu, is_packed, panel)]

    def feasible_schedules(self) -> list[GemmSchedule]:
        return [*self.candidates, *(replace(s, unroll=unroll) for s in self.candidates for unroll in (1, 2, 4))]

    def adopt(self, schedule: GemmSchedule) -> None:
        self.schedule = s = schedule
        self.product = self._products[s.instruction]
        self.is_packed = not s.copies
        self.depth = self.product.depth
        self.left = self.product.number
        self.right = self.product.vector
        self.may_saturate = FALSE if self.product.may_saturate is FALSE else TRUE
        c = self.c
        self.width = self.cpu.lanes(c.total.dtype)
        self.tile_atom = self.product.atom if self.product.in_tiles else None
        is_read_once = c.m.extent.high <= s.tile_rows and not self.tile_atom
        self.reads_in_place = not self.is_packed and is_read_once and is_streamed(self.right, c.n)
        self.panels = index.ceildiv(c.n.extent, s.tile_columns)
        self.panel = axis("panel", self.panels)
        self.tiles = index.ceildiv(c.m.extent, s.tile_rows)
        self._divide_rows()
        self.tasks = c.batch.extent * self.groups * self.panels * self.parts
        self.work = c.batch.extent * (c.m.extent + 8) * c.n.extent * c.taps.extent * self.depth.extent
        self._pack_constants()
        self.reasons = [
            f"{self.product.instruction} on tiles of {s.tile_rows} by {s.tile_columns} takes the fewest cycles",
            self._reason_for_reads(),
            f"threads take rows of their own if each gets {s.group_rows}, and otherwise share out the columns",
        ]

    def _reason_for_reads(self) -> str:
        if self.is_packed:
            return "the vector operand is constant, so it is packed at compile time"
        if self.reads_in_place:
            return "one tile takes all rows, so the vector operand is read where it lies"
        if self.nest.laid_out:
            return "the weights are encoded, so each task decodes its blocks into cache"
        return "the vector operand is not known in advance, so each task copies its blocks into cache"

    def _divide_rows(self) -> None:
        """Tasks run in the order (group of rows, panel, part of the group).

        A thread with a group of its own keeps its rows in its own cache from one dispatch to the next, but reads
        all the weights; so groups have a least size. Parts only make tasks finer.
        """
        c = self.c
        s = self.schedule
        most_tiles = s.block_rows // s.tile_rows
        batch = maximum(c.batch.extent, 1)
        sharers = clamp(c.m.extent // s.group_rows, 1, index.ceildiv(THREADS, batch))
        self.groups = index.ceildiv(self.tiles, sharers * most_tiles) * sharers
        tasks = (TASKS_PER_THREAD if self.is_packed else 1) * THREADS  # Otherwise each part repeats the copying.
        wanted = index.ceildiv(tasks, maximum(batch * self.groups * self.panels, 1))
        self.parts = clamp(self.tiles // self.groups, 1, wanted)

    def _pack_constants(self) -> None:
        c = self.c
        left = without_casts(self.left)
        right = without_casts(self.right)
        if self.is_packable(left) and stride_of(left, self.depth) is not ONE:
            axes = [a for a in (c.batch, c.m, c.taps, self.depth) if a in left.free]
            self.left = substitute(self.left, {left: self.pack(left, axes)})
        if self.is_packed:
            self.column = axis("column", self.schedule.tile_columns)
            n = self.panel * self.column.extent + self.column
            axes = [*([c.batch] if c.batch in right.free else []), self.panel, c.taps, self.depth, self.column]
            in_panels = substitute(right, {c.n: n})
            self.right = in_panels if self.nest.laid_out else self.pack(masked(in_panels, n < c.n.extent), axes)
            if self.product.may_saturate.op != "const":
                in_any_column = masked(substitute(self.product.may_saturate, {c.n: n}), n < c.n.extent)
                self.may_saturate = self.pack(bind("max", [in_any_column], [self.column]), axes[:-1])

    def values(self) -> Sequence[Expr]:
        return [self.left, self.right, self.may_saturate, self.c.epilogue, self.c.taps.extent, self.depth.extent]

    def emit(self, code: Builder, task: Expr) -> None:
        c = self.c
        s = self.schedule
        batch, group, panel, part = index.unravel(task, [c.batch.extent, self.groups, self.panels, self.parts])
        batch = code.bounded(batch, c.batch.extent)
        panel = code.bounded(panel, self.panels)
        row_block = code.let(group * self.parts + part)
        row_blocks = code.let(self.groups * self.parts)
        first_tile = code.let(self.tiles * row_block // row_blocks)
        tiles = code.let(self.tiles * (row_block + 1) // row_blocks - first_tile)
        tap_blocks = maximum(index.ceildiv(c.taps.extent, s.block_taps), 1)
        depth_blocks = maximum(index.ceildiv(self.depth.extent, s.block_depth), 1)
        is_one_block = tap_blocks is ONE and depth_blocks is ONE
        sums = self.scratch((s.tile_rows if is_one_block else s.block_rows) * s.tile_columns, c.total.dtype)
        is_long = c.total.dtype.is_float and (tap_blocks * depth_blocks).high > LONGEST_RUN
        earlier = self.scratch(s.block_rows * s.tile_columns, c.total.dtype) if is_long else None
        with code.loop(tap_blocks) as tap_block, code.loop(depth_blocks) as depth_block:
            block = _Block(
                batch,
                panel,
                tiles,
                first_tap=tap_block * s.block_taps,
                taps=block_length(c.taps.extent, tap_block, s.block_taps),
                start=depth_block * s.block_depth,
                depth=block_length(self.depth.extent, depth_block, s.block_depth),
            )
            if self.may_saturate is not FALSE:
                block = replace(block, order=self._safe_steps_first(code, block))
            is_last = tap_block.eq(tap_blocks - 1) & depth_block.eq(depth_blocks - 1)
            if self.is_packed:
                right = self._packed_block(block)
            elif self.reads_in_place:
                right = None
            else:
                right = self._copy_block(code, block)
            with code.loop(tiles) as tile:
                first_row = code.bounded(first_tile + tile, self.tiles) * s.tile_rows
                own = sums if is_one_block else advance(sums, tile * s.tile_rows * s.tile_columns, c.total.dtype)
                with code.when(self._is_wanted(code, block, first_row)):
                    with code.when(is_last):
                        self._prefetch_for_epilogue(code, block, first_row)
                    if self.tile_atom and right is not None:
                        self._multiply_tiles(code, self.tile_atom, block, tile, first_row, right, own)
                    else:
                        for rows in tile_rows(code, first_row, c.m.extent, s.tile_rows):
                            self._multiply(code, block, tile, rows, right, own)
                    if earlier is not None:
                        place = advance(earlier, tile * s.tile_rows * s.tile_columns, c.total.dtype)
                        self._carry(code, tap_block * depth_blocks + depth_block, is_last, own, place)
                    with code.when(is_last):
                        self._epilogue(code, block, first_row, own)

    def _safe_steps_first(self, code: Builder, block: _Block) -> StepOrder:
        s = self.schedule
        order = StepOrder(self.scratch(s.block_taps * (s.block_depth + 1), I32), block.depth)
        with code.loop(block.taps) as tap:
            at = {self.c.batch: block.batch, self.panel: block.panel, self.c.taps: block.first_tap + tap}
            order.fill(code, tap, lambda k: substitute(self.may_saturate, at | {self.depth: block.start + k}))
        return order

    def _is_wanted(self, code: Builder, block: _Block, first_row: Expr) -> Expr:
        """Whether any of a tile's results will be read."""
        if self.c.epilogue.op != "only_where":
            return TRUE
        wanted = code.local(FALSE, lane(self.width))
        for at, _, mask in self._results(code, block, first_row, self.schedule.tile_columns // self.width):
            code.assign(wanted, wanted | (evaluate(self.c.epilogue.args[0], at, mask) & mask))
        return reduce_lanes("max", wanted)

    def _packed_block(self, block: _Block) -> Expr:
        at = {self.c.batch: block.batch, self.panel: block.panel, self.c.taps: block.first_tap, self.depth: block.start}
        pointer, offset, _ = self.right.args
        return advance(pointer, substitute(offset, at | {self.column: ZERO}), self.right.dtype)

    def _right_at(self, block: _Block, tap: Expr, k: Expr, column: Expr) -> Expr:
        c = self.c
        n = block.panel * self.schedule.tile_columns + column
        at = {c.batch: block.batch, c.taps: block.first_tap + tap, self.depth: block.start + k, c.n: n}
        return self.within_columns(substitute(self.right, at), n < c.n.extent)

    def _copy_block(self, code: Builder, block: _Block) -> Expr:
        """Copy a block of the right operand into the form that packing would have given it."""
        s = self.schedule
        copy = self.scratch(s.block_taps * s.block_depth * s.tile_columns, self.right.dtype)
        with code.loop(block.taps) as tap:

            def sink(k: Expr, step: Step, vector: Expr) -> None:
                code.store(copy, (tap * block.depth + k) * s.tile_columns + step.position, vector)

            for_each_vector(code, self.width, block.depth, s.tile_columns, partial(self._right_at, block, tap), sink)
        return copy

    def _prefetcher(self, code: Builder, block: _Block, tile: Expr, right: Expr, words: int) -> Callable[[Expr], None]:
        """The task's tiles divide the next block between them. Each turn, which takes `words`, asks for some of it."""
        s = self.schedule
        turn_bytes = words * self.right.dtype.bytes
        turns = block.taps * block.depth * s.tile_columns // words
        lines = math.ceil(turn_bytes / CACHE_LINE / max(estimate(self.tiles), 1)) * s.prefetch
        pace = code.let(minimum(index.ceildiv(turn_bytes, block.tiles), lines * CACHE_LINE))
        ahead = advance(right, turns * (turn_bytes + tile * pace), I8)

        def ask(turn: Expr) -> None:
            for line in range(lines):
                code.emit(effects.Prefetch(advance(ahead, turn * pace + line * CACHE_LINE, I8)))

        return ask

    def _multiply_tiles(
        self, code: Builder, atom: Atom, block: _Block, tile: Expr, first_row: Expr, right: Expr, sums: Expr
    ) -> None:
        """As `_multiply` does. A copy of the rows holds one tap after another, as the right operand does."""
        c = self.c
        s = self.schedule
        length = s.block_taps * s.block_depth + TILE_ROWS  # Rows at a power of two would share a set of L1.
        left = Matrix(self.scratch(s.tile_rows * length, U32), length)
        rows = minimum(s.tile_rows, c.m.extent - first_row)

        def word(tap: Expr, row: Expr, k: Expr) -> Expr:
            at = {c.batch: block.batch, c.m: first_row + row, c.taps: block.first_tap + tap}
            return substitute(self.left, at | {self.depth: block.start + k})

        if c.taps.extent is ONE:
            left = amx.in_rows(code, partial(word, ZERO), rows, block.depth, s.tile_rows, left)
        else:
            with code.loop(block.taps) as tap:
                left.starting_at(0, tap * block.depth).fill(code, self.width, rows, block.depth, partial(word, tap))
        amx.multiply(
            code,
            atom,
            (left, Matrix(right, s.tile_columns)),
            Matrix(sums, s.tile_columns),
            (s.tile_rows, s.tile_columns, block.taps * block.depth),
            adds=block.first_tap + block.start > 0,
            at_each_step=self._prefetcher(code, block, tile, right, TILE_ROWS * amx.SIDE),
        )

    def _multiply(
        self, code: Builder, block: _Block, tile: Expr, rows: list[Expr], right: Expr | None, sums: Expr
    ) -> None:
        """Add one block's products to a tile's `sums`."""
        c = self.c
        s = self.schedule
        lanes = lane(self.width)
        columns = [first + lanes for first in range(0, s.tile_columns, self.width)]

        # Each block starts from zero, so that its terms are not rounded to the last place of all before it.
        registers = RegisterTile(code, lanes, len(rows), len(columns), c.total.dtype, self.product.atom)
        ask = None if right is None else self._prefetcher(code, block, tile, right, s.tile_columns)
        # Each step then reads another page, as of an image in planes, which the hardware does not foresee.
        read = without_casts(self.left)
        lies_across = read.op == "load" and typical_stride(read, self.depth) >= FAR
        with code.loop(block.taps) as tap:
            at = {c.batch: block.batch, c.taps: block.first_tap + tap, self.depth: block.start + self.depth}
            lefts = [self._left_run(code, at | {c.m: row}) for row in rows]
            in_order = ((k, k, WHOLE) for k in unrolled_steps(code, block.depth, s.unroll))
            for turn, k, masks in in_order if block.order is None else block.order.steps(code, tap):
                step = tap * block.depth + k
                if right is None or ask is None:
                    vectors = [self._right_at(block, tap, k, column) for column in columns]
                    prefetch(code, without_casts(self._right_at(block, tap, k + STEPS_AHEAD, c.n)), c.n, s.tile_columns)
                else:
                    vectors = [load(right, step * s.tile_columns + column, self.right.dtype) for column in columns]
                    ask(tap * block.depth + turn)
                if lies_across:
                    later = {c.m: rows[0] + ROWS_AHEAD + c.m, self.depth: block.start + k}
                    prefetch(code, substitute(read, at | later), c.m, 1)
                numbers = [substitute(left, {self.depth: k}) for left in lefts]
                if self.product.atom is None:
                    vectors = [vector.to(self.left.dtype) for vector in vectors]
                for mask in masks:
                    weights = vectors if masks is WHOLE else [x & mask for x in vectors]
                    registers.multiply_add(numbers, weights, self.product.is_swapped)
        has_sums = block.first_tap + block.start > 0
        for row, vector, total in registers:
            place = row * s.tile_columns + columns[vector]
            code.store(sums, place, total if has_sums is FALSE else total + load(sums, place, c.total.dtype, has_sums))

    def _carry(self, code: Builder, number: Expr, is_last: Expr, sums: Expr, earlier: Expr) -> None:
        """After each run of blocks, move a tile's `sums` to `earlier`, and at the end back. See `tiles.totals`."""
        s = self.schedule
        dtype = self.c.total.dtype
        has_earlier = number >= LONGEST_RUN
        with code.when((number % LONGEST_RUN).eq(LONGEST_RUN - 1) | (is_last & has_earlier)):
            for (step,) in vector_steps(code, s.tile_rows * s.tile_columns, self.width):
                before = load(earlier, step.position, dtype, has_earlier)
                whole, lost = carried(code, before, load(sums, step.position, dtype))
                code.store(earlier, step.position, whole)
                code.store(sums, step.position, select(is_last, whole, lost))

    def _left_run(self, code: Builder, at: dict[Expr, Expr]) -> Expr:
        """One row of the left operand as a function of depth. In a convolution's padding, it is a row of zeros."""
        depth = self.depth
        left = substitute(self.left, at)
        read = without_casts(left)
        if read.op != "load" or read.mask is TRUE or depth in read.mask.free or stride_of(read, depth) is not ONE:
            return left
        pointer, offset, mask = read.args
        row = code.let(select(mask, advance(pointer, offset - depth, read.dtype), ZEROS))
        return substitute(left, {read: load(row, depth, read.dtype)})

    def _prefetch_for_epilogue(self, code: Builder, block: _Block, first_row: Expr) -> None:
        """A residual, and the lines that the results go to, arrive while the tile is being multiplied."""
        c = self.c
        s = self.schedule
        reads = [read for read in find(c.epilogue, "load") if c.m in read.free]
        with code.loop(minimum(s.tile_rows, c.m.extent - first_row)) as row:
            at = {c.batch: block.batch, c.m: first_row + row, c.n: block.panel * s.tile_columns + c.n}
            for read in (*reads, load(RESULT, c.offset, c.epilogue.dtype)):
                prefetch(code, substitute(read, at), c.n, s.tile_columns)

    def _epilogue(self, code: Builder, block: _Block, first_row: Expr, sums: Expr) -> None:
        c = self.c
        s = self.schedule
        unroll = s.tile_columns // self.width if cost(c.epilogue) < LONGEST_UNROLLED_EPILOGUE else 1
        for at, place, mask in self._results(code, block, first_row, unroll):
            at[c.total] = code.let(load(sums, place, c.total.dtype))
            code.store(RESULT, substitute(c.offset, at), evaluate(c.epilogue, at, mask), mask)

    def _results(
        self, code: Builder, block: _Block, first_row: Expr, unroll: int
    ) -> Iterator[tuple[dict[Expr, Expr], Expr, Expr]]:
        """For each vector of a tile, in loops that this opens: its point, its place in the sums, and its real lanes."""
        c = self.c
        s = self.schedule
        count = block_length(c.n.extent, block.panel, s.tile_columns)
        with code.loop(minimum(s.tile_rows, c.m.extent - first_row)) as row:
            for steps in vector_steps(code, count, self.width, unroll):
                for step in steps:
                    at = {c.batch: block.batch, c.m: first_row + row, c.n: block.panel * s.tile_columns + step.position}
                    yield at, row * s.tile_columns + step.position, step.mask
