"""Choosing tiles and cache blocks for the contraction kernel."""

import math
from dataclasses import dataclass, replace

from tilecast.ir.expr import ONE, TRUE, Expr
from tilecast.ir.expr.patterns import without_casts
from tilecast.ir.expr.rewrite import estimate
from tilecast.ir.kernel import ZEROS_BYTES
from tilecast.ir.nest import stride_of
from tilecast.kernels.contraction import Contraction
from tilecast.targets.atoms import TILE_ROWS
from tilecast.targets.cpu import Cpu
from tilecast.tiles.cpu.amx import SIDE, row_stride
from tilecast.tiles.cpu.products import Product
from tilecast.tiles.cpu.registers import UNROLL, TileShape, ranked_shapes

FEWEST_BLOCK_ROWS = 256
MOST_BLOCK_ROWS = 512
GROUP_ROWS = 48
LONGEST_RUN = ZEROS_BYTES // 8  # A run of the left operand may have to be read from the zeros.


@dataclass(frozen=True)
class GemmSchedule:
    tile_rows: int
    tile_columns: int
    block_rows: int  # At most; fewer where the threads need more tasks.
    block_taps: int
    block_depth: int
    group_rows: int  # The fewest rows for which a thread will read all the weights.
    prefetch: bool
    unroll: int
    instruction: str
    copies: bool  # Whether a task copies each block of the vector operand into cache, and decodes it on the way.


def gemm_schedules(
    c: Contraction, product: Product, cpu: Cpu, is_packed: bool, panel: int | None
) -> list[GemmSchedule]:
    """The schedule that should be best, and then others that a tuner may try. A `panel` fixes the tiles' width."""
    read = without_casts(product.number)
    width = cpu.lanes(c.total.dtype)
    step = stride_of(read, c.m)
    # Rows at a fixed distance share one address register, unless at a multiple of 4 KiB they would share a set of L1.
    is_regular = step is not None and read.mask is TRUE and (step.value or 0) * read.dtype.bytes % 4096
    if product.in_tiles:
        shapes = _shapes_in_tiles(c, product)
    else:
        shapes = ranked_shapes(cpu, width, [c.m.extent], c.n.extent, 12 if is_regular else 8, product.atom)
    best, *others = (shape for shape in shapes if panel in (None, shape.vectors * width))
    # A block, the next one as it is prefetched, and the rows that pass through, all share the L2 cache.
    first = _blocked(c, product, cpu, is_packed, best, cpu.l2_bytes // 4)
    variants = [
        *(_blocked(c, product, cpu, is_packed, shape, cpu.l2_bytes // 4) for shape in others[:3]),
        *(_blocked(c, product, cpu, is_packed, best, size) for size in (cpu.l2_bytes // 8, cpu.l1_bytes // 2)),
        *(replace(first, group_rows=rows) for rows in (GROUP_ROWS // 2, MOST_BLOCK_ROWS)),
        replace(first, prefetch=is_packed and not first.prefetch),
        replace(first, block_rows=first.block_rows // first.tile_rows // 3 * first.tile_rows),
        replace(first, unroll=2 * first.unroll),
    ]
    return list(dict.fromkeys([first, *variants]))


def _shapes_in_tiles(c: Contraction, product: Product) -> list[TileShape]:
    """Rows that must be copied first serve a wider panel."""
    rows = SIDE if c.m.extent.high > TILE_ROWS else TILE_ROWS
    is_in_place = c.taps.extent is ONE and row_stride(product.number, c.m, product.depth) is not None
    counts = (2, 4) if is_in_place or estimate(c.n.extent) <= SIDE else (4, 2)
    return [TileShape(rows, vectors) for vectors in counts]


def _blocked(
    c: Contraction, product: Product, cpu: Cpu, is_packed: bool, shape: TileShape, block_bytes: int
) -> GemmSchedule:
    item = c.total.dtype.bytes
    run = product.depth.extent
    columns = shape.vectors * cpu.lanes(c.total.dtype)
    step = TILE_ROWS if product.in_tiles else 1  # Words of the sum.
    longest = min(block_bytes // (columns * item * product.rows // step), LONGEST_RUN)
    depth = _even_block(run // step, longest // step) * step
    rows = min(max(cpu.l2_bytes // 2 // (max(estimate(run), 1) * item), FEWEST_BLOCK_ROWS), MOST_BLOCK_ROWS)
    weights = estimate(c.batch.extent * c.n.extent * c.taps.extent * run) * item
    # A single row tile streams its weights once, which the hardware's own prefetcher follows best.
    prefetches = is_packed and c.m.extent.high > shape.rows and weights > cpu.l1_bytes
    return GemmSchedule(
        tile_rows=shape.rows,
        tile_columns=columns,
        block_rows=math.ceil(rows / shape.rows) * shape.rows,
        block_taps=_even_block(c.taps.extent, longest // depth) if depth >= run.high else 1,
        block_depth=depth,
        group_rows=GROUP_ROWS if is_packed else FEWEST_BLOCK_ROWS,  # Each group repeats any copying.
        prefetch=prefetches,
        unroll=UNROLL if prefetches else shape.unroll_from_scratch(cpu),
        instruction=product.instruction,
        copies=not is_packed,
    )


def _even_block(extent: Expr, longest: int) -> int:
    """The length of the fewest near-equal blocks that cover `extent`. One that divides it is worth a few more."""
    longest = max(longest, 1)
    whole = int(extent.value or 0)
    if not whole:
        return longest
    fewest = math.ceil(whole / longest)
    return math.ceil(whole / next((n for n in range(fewest, 2 * fewest) if whole % n == 0), fewest))
