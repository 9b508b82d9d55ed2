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
from collections.abc import Sequence
from dataclasses import dataclass

from tilecast.dtypes import I8, POINTER
from tilecast.ir import index
from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, axis, lane, variable
from tilecast.ir.kernel import ZEROS, ZEROS_BYTES, Builder
from tilecast.ir.nest import RESULT, LoopNest, stride_of
from tilecast.ir.patterns import without_casts
from tilecast.ir.rewrite import cost, estimate, masked, substitute
from tilecast.ir.scalar import advance, clamp, load, maximum, minimum, select
from tilecast.kernels.base import THREADS, Kernel, Packed
from tilecast.kernels.contraction import Contraction
from tilecast.targets.cpu import Cpu
from tilecast.tiles.registers import RegisterTile, best_shape, tile_rows, unrolled_steps
from tilecast.tiles.transpose import for_each_vector
from tilecast.tiles.vectors import Step, block_length, evaluate, vector_steps

CACHE_LINE = 64
TASKS_PER_THREAD = 6  # Enough that stealing evens out a slow core.
MOST_ROWS = 512
import os


def T(name, default):
    return type(default)(os.environ.get(name, default))


@dataclass(frozen=True)
class GemmSchedule:
    tile_rows: int
    tile_columns: int
    block_rows: int  # At most; fewer where the threads need more tasks.
    block_taps: int
    block_depth: int
    panels_outermost: bool  # Whether threads divide the columns between them, rather than the rows.
    packed: bool


class GemmKernel(Kernel):
    def __init__(self, nest: LoopNest, cpu: Cpu, contraction: Contraction) -> None:
        super().__init__(nest, cpu)
        self.c = c = contraction
        self.width = cpu.lanes(c.total.dtype)
        self.schedule = s = self._choose_schedule()
        self.vectors = s.tile_columns // self.width
        self.panels = index.ceildiv(c.n.extent, s.tile_columns)
        self.tiles = index.ceildiv(c.m.extent, s.tile_rows)
        wanted = index.ceildiv(TASKS_PER_THREAD * THREADS, maximum(c.batch.extent * self.panels, 1))
        blocks = maximum(index.ceildiv(self.tiles, s.block_rows // s.tile_rows), wanted)
        self.block_tiles = clamp(index.ceildiv(self.tiles, blocks), 1, s.block_rows // s.tile_rows)
        self.row_blocks = index.ceildiv(self.tiles, self.block_tiles)
        self.tasks = c.batch.extent * self.panels * self.row_blocks
        self.work = c.batch.extent * (c.m.extent + 8) * c.n.extent * c.taps.extent * c.depth.extent
        self.left, self.packed = c.left, []
        if self._is_packable(c.left) and stride_of(without_casts(c.left), c.depth) is not ONE:
            self._pack_left()
        if s.packed:
            self._pack_right()
        self.reasons = [
            f"a tile of {s.tile_rows} rows by {self.vectors} vectors covers the result in the fewest cycles",
            "the vector operand is constant, so it is packed at compile time"
            if s.packed
            else "the vector operand is not known in advance, so each task copies its blocks into cache",
            f"threads share out the {'columns' if s.panels_outermost else 'rows'}, so that each reads less",
        ]

    def _is_packable(self, operand: Expr) -> bool:
        is_static = all(v.op != "size" and (v.op != "axis" or v.extent.op == "const") for v in operand.free)
        sums = all(a.extent.op == "const" for a in (self.c.taps, self.c.depth))
        return is_static and sums and all(v in self.nest.constants for v in operand.free if v.dtype is POINTER)

    def _choose_schedule(self) -> GemmSchedule:
        c, item = self.c, self.c.total.dtype.bytes
        # Rows at a fixed distance share one address register; others need one each.
        step = stride_of(without_casts(c.left), c.m)
        is_regular = step is not None and step.op == "const" and without_casts(c.left).args[2] is TRUE
        # Rows a multiple of 4 KiB apart compete for one set of the L1 cache.
        most_rows = 12 if is_regular and (step.value * item) % 4096 else 8  # type: ignore[union-attr]
        shape = best_shape(self.cpu, self.width, [c.m.extent], c.n.extent, most_rows)
        if T("TR", 0):
            shape = type(shape)(T("TR", 0), T("TV", 0))
        columns = shape.vectors * self.width
        longest = min(T("KB", self.cpu.l2_bytes // 4) // (columns * item), ZEROS_BYTES // 8)
        depth = _even_block(c.depth.extent, longest)
        taps = _even_block(c.taps.extent, longest // depth) if depth >= c.depth.extent.high else 1
        row_bytes = max(estimate(c.depth.extent), 1) * item
        rows = min(max(T("MB", self.cpu.l2_bytes // 2) // row_bytes, 256), MOST_ROWS)
        weights = estimate(c.n.extent * c.taps.extent)
        return GemmSchedule(
            tile_rows=shape.rows,
            tile_columns=columns,
            block_rows=math.ceil(rows / shape.rows) * shape.rows,
            block_taps=taps,
            block_depth=depth,
            panels_outermost=estimate(c.m.extent) <= min(weights, rows),
            packed=self._is_packable(c.right),
        )

    def _batches_of(self, operand: Expr) -> list[Expr]:
        return [self.c.batch] if self.c.batch in operand.free else []

    def _pack_left(self) -> None:
        c, read = self.c, without_casts(self.c.left)
        nest = LoopNest((*self._batches_of(read), c.m, c.taps, c.depth), read)
        self.packed.append(Packed(variable("packed_left", POINTER), nest))
        self.left = substitute(c.left, {read: load(self.packed[-1].pointer, nest.offset, read.dtype)})

    def _pack_right(self) -> None:
        c, read = self.c, without_casts(self.c.right)
        self.panel, self.column = axis("panel", self.panels), axis("column", self.schedule.tile_columns)
        n = self.panel * self.column.extent + self.column
        axes = (*self._batches_of(read), self.panel, c.taps, c.depth, self.column)
        nest = LoopNest(axes, masked(substitute(read, {c.n: n}), n < c.n.extent))
        self.packed.append(Packed(variable("packed_right", POINTER), nest))
        self.packed_read = load(self.packed[-1].pointer, nest.offset, read.dtype)
        self.right = substitute(c.right, {read: self.packed_read})

    def values(self) -> Sequence[Expr]:
        c = self.c
        return [self.left, self.right if self.schedule.packed else c.right, c.epilogue, c.taps.extent, c.depth.extent]

    def emit(self, code: Builder, task: Expr) -> None:
        c, s = self.c, self.schedule
        if s.panels_outermost:
            batch, panel, row_block = index.unravel(task, [c.batch.extent, self.panels, self.row_blocks])
        else:
            batch, row_block, panel = index.unravel(task, [c.batch.extent, self.row_blocks, self.panels])
        batch, panel = code.bounded(batch, c.batch.extent), code.bounded(panel, self.panels)
        tiles = code.let(block_length(self.tiles, row_block, self.block_tiles))
        first_tile = code.let(row_block * self.block_tiles)
        tap_blocks = maximum(index.ceildiv(c.taps.extent, s.block_taps), 1)
        depth_blocks = maximum(index.ceildiv(c.depth.extent, s.block_depth), 1)
        is_one_block = tap_blocks is ONE and depth_blocks is ONE
        sums = self.scratch((s.tile_rows if is_one_block else s.block_rows) * s.tile_columns, c.total.dtype)
        with code.loop(tap_blocks) as tap_block, code.loop(depth_blocks) as depth_block:
            block = _Block(
                batch,
                panel,
                first_tap=tap_block * s.block_taps,
                taps=block_length(c.taps.extent, tap_block, s.block_taps),
                start=depth_block * s.block_depth,
                depth=block_length(c.depth.extent, depth_block, s.block_depth),
            )
            right = self._packed_block(block) if s.packed else self._copy_block(code, block)
            with code.loop(tiles) as tile:
                first_row = code.bounded(first_tile + tile, self.tiles) * s.tile_rows
                own = sums if is_one_block else advance(sums, tile * s.tile_rows * s.tile_columns, c.total.dtype)
                for rows in tile_rows(code, first_row, c.m.extent, s.tile_rows):
                    self._multiply(code, block, rows, right, own, tap_block + depth_block > 0, (tile, tiles))
                with code.when(tap_block.eq(tap_blocks - 1) & depth_block.eq(depth_blocks - 1)):
                    self._epilogue(code, block, first_row, own)

    def _packed_block(self, block: "_Block") -> Expr:
        c = self.c
        at = {c.batch: block.batch, self.panel: block.panel, c.taps: block.first_tap, c.depth: block.start}
        start = substitute(self.packed_read.args[1], at | {self.column: ZERO})
        return advance(self.packed_read.args[0], start, self.packed_read.dtype)

    def _copy_block(self, code: Builder, block: "_Block") -> Expr:
        """Copy a block of the right operand into the form that packing would have given it."""
        c, s = self.c, self.schedule
        copy = self.scratch(s.block_taps * s.block_depth * s.tile_columns, c.total.dtype)
        with code.loop(block.taps) as tap:

            def source(k: Expr, column: Expr) -> Expr:
                n = block.panel * s.tile_columns + column
                at = {c.batch: block.batch, c.taps: block.first_tap + tap, c.depth: block.start + k, c.n: n}
                return masked(substitute(c.right, at), n < c.n.extent)

            def sink(k: Expr, step: Step, vector: Expr) -> None:
                code.store(copy, (tap * block.depth + k) * s.tile_columns + step.position, vector)

            for_each_vector(code, self.width, block.depth, s.tile_columns, source, sink)
        return copy

    def _multiply(
        self,
        code: Builder,
        block: "_Block",
        rows: list[Expr],
        right: Expr,
        sums: Expr,
        resumes: Expr,
        share: tuple[Expr, Expr],
    ) -> None:
        """Add one block's products to a tile's `sums`. The tile is number share[0] of share[1] in its task."""
        c, s, dtype = self.c, self.schedule, self.c.total.dtype
        stored_as = self.packed_read.dtype if s.packed else dtype
        columns = [vector * self.width + lane(self.width) for vector in range(self.vectors)]

        def so_far(row: int, vector: int) -> Expr:
            return load(sums, row * s.tile_columns + columns[vector], dtype, resumes)

        tile = RegisterTile(code, lane(self.width), len(rows), self.vectors, so_far)
        steps, step_bytes = block.taps * block.depth, s.tile_columns * stored_as.bytes
        lines = math.ceil(step_bytes / CACHE_LINE / max(estimate(self.tiles), 1)) if c.m.extent.value != 1 else 0
        pace = code.let(minimum(index.ceildiv(step_bytes, share[1]), lines * CACHE_LINE))
        ahead = advance(right, steps * (step_bytes + share[0] * pace), I8)
        with code.loop(block.taps) as tap:
            at = {c.batch: block.batch, c.taps: block.first_tap + tap, c.depth: block.start + c.depth}
            lefts = [self._left_run(code, at | {c.m: row}) for row in rows]
            for k in unrolled_steps(code, block.depth, T("UN", 2)):
                step = tap * block.depth + k
                vectors = [load(right, step * s.tile_columns + column, stored_as).to(dtype) for column in columns]
                for line in range(lines * s.packed * T("PF", 1)):
                    code.effect("prefetch", advance(ahead, step * pace + line * CACHE_LINE, I8))
                tile.multiply_add([substitute(left, {c.depth: k}) for left in lefts], vectors)
        for row, vector, total in tile:
            code.store(sums, row * s.tile_columns + columns[vector], total)

    def _left_run(self, code: Builder, at: dict[Expr, Expr]) -> Expr:
        """One row of the left operand as a function of `depth`. In a convolution's padding, it is a row of zeros."""
        depth, left = self.c.depth, substitute(self.left, at)
        read = without_casts(left)
        if read.op != "load" or read.args[2] is TRUE or depth in read.args[2].free or stride_of(read, depth) is not ONE:
            return left
        pointer, offset, mask = read.args
        row = code.let(select(mask, advance(pointer, offset - depth, read.dtype), ZEROS))
        return substitute(left, {read: load(row, depth, read.dtype)})

    def _epilogue(self, code: Builder, block: "_Block", first_row: Expr, sums: Expr) -> None:
        c, s = self.c, self.schedule
        count = block_length(c.n.extent, block.panel, s.tile_columns)
        unroll = self.vectors if cost(c.epilogue) < 64 else 1
        with code.loop(minimum(s.tile_rows, c.m.extent - first_row)) as row:
            for steps in vector_steps(code, count, self.width, unroll):
                for step in steps:
                    at = {c.batch: block.batch, c.m: first_row + row, c.n: block.panel * s.tile_columns + step.position}
                    at[c.total] = code.let(load(sums, row * s.tile_columns + step.position, c.total.dtype))
                    code.store(RESULT, substitute(c.offset, at), evaluate(c.epilogue, at, step.mask), step.mask)


@dataclass(frozen=True)
class _Block:
    """Where a task is in the summed axes: `taps` from `first_tap` on, by `depth` from `start` on."""

    batch: Expr
    panel: Expr
    first_tap: Expr
    taps: Expr
    start: Expr
    depth: Expr


def _even_block(extent: Expr, longest: int) -> int:
    """The length of the fewest near-equal blocks that cover `extent`. One that divides it is worth a few more."""
    if not extent.value:
        return max(longest, 1)
    fewest = math.ceil(extent.value / max(longest, 1))
    count = next((n for n in range(fewest, 2 * fewest) if extent.value % n == 0), fewest)
    return math.ceil(extent.value / count)
