"""When tiles come by DMA from global memory to LDS. It is the default, so each function gives a reason against."""

import math
from collections.abc import Sequence

from tilecast.ir.expr import ONE, TRUE, Expr, axis
from tilecast.ir.expr.patterns import without_casts
from tilecast.ir.expr.rewrite import estimate
from tilecast.ir.nest import stride_of
from tilecast.kernels.gpu.base import LARGEST_NARROW_INDEX
from tilecast.targets.gpu import Gpu
from tilecast.tiles.gpu.windows import Window


def why_no_dma(
    gpu: Gpu,
    is_allowed: bool,
    has_16_bit_floats: bool,
    operands: Sequence[tuple[Expr, Expr]],
    depth: Expr,
    has_narrow_indices: bool,
) -> str | None:
    """`operands` are those that are not packed at compile time, each with its own axis."""
    if not is_allowed:
        return "it was turned off"
    if not gpu.has("dma"):
        return "this chip has no 16-byte transfers to LDS"
    reads = [(without_casts(value), own) for value, own in operands]
    if any(read.op != "load" or read.mask is not TRUE or stride_of(read, depth) is None for read, _ in reads):
        return "this is not a plain matrix product"
    if not has_16_bit_floats:
        return "the operands are not both f16 or both bf16"
    if not has_narrow_indices and any(read.offset.high > LARGEST_NARROW_INDEX for read, _ in reads):
        return "an operand may be larger than the 4 GiB that a transfer can address"
    if len(reads) == 2 and all(
        stride_of(read, depth) is not ONE and stride_of(read, own) is ONE for read, own in reads
    ):
        return "the left operand is transposed and the right one is not"
    for read, own in reads:
        window = Window.onto(read, *((a, axis(f"{a.attr}_start", a.extent + 1) * 16, 16) for a in (own, depth)))
        if max(window.widest_run(0), window.widest_run(1)) < 2:
            return "an operand's rows are not whole dwords"
    return None


def would_cost_occupancy(
    gpu: Gpu, threads: int, blocks: Expr, with_dma: tuple[int, int], without: tuple[int, int]
) -> str | None:
    """Each way has the registers of a thread and the LDS of a block. DMA has more stages, and fewer registers."""
    useful = math.ceil(estimate(blocks) / gpu.units)
    direct, plain = (min(gpu.resident_blocks(threads, *way), useful) for way in (with_dma, without))
    return "its stages would leave room for one workgroup where two fit" if direct < 2 <= plain else None
