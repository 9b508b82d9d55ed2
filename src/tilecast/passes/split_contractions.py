"""Split-K: cutting a contraction with few results and long sums into parts that run side by side on a GPU.

It comes before fusion, so that adding up the parts can join whatever reads them, which is often a norm.
"""

import math

from tilecast.ir.expr import Expr, const, index, reduction
from tilecast.ir.expr.patterns import is_contraction
from tilecast.ir.expr.rewrite import estimate, substitute
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Tensor, positions_for, stored
from tilecast.passes.operands import Operands
from tilecast.targets.gpu import Gpu

TILE = 64
MOST_PARTS = 8
# Bytes a cycle: into one compute unit from the cache, and from memory for each unit that the chip has.
FROM_CACHE = 56
FROM_MEMORY = 14
LAUNCH_CYCLES = 2500


def split_contractions(graph: Graph, gpu: Gpu, rounds_operands: bool) -> Graph:
    declined: list[tuple[Compute, str]] = []

    def rule(tensor: Compute, body: Expr) -> Tensor:
        if tensor.is_constant or not is_contraction(body):
            return tensor.with_body(body)
        cut = max(reduction.axes_of(body), key=lambda axis: axis.extent.value or 0)
        wanted = _parts_wanted(tensor, Operands.of(body), gpu, rounds_operands)
        parts = next((n for n in range(wanted, 1, -1) if (cut.extent % (n * TILE)).value == 0), 1)
        is_static = all(extent.value is not None for extent in tensor.shape)
        if parts > 1 and is_static:
            return tensor.with_body(_in_parts(tensor, body, cut, parts))
        if wanted > 1:
            reason = f"the sum has no equal parts that are multiples of {TILE}" if is_static else "the shape is dynamic"
            declined.append((tensor, f"no split-K: {reason}"))
        return tensor.with_body(body)

    return graph.rewrite(rule).declining(declined)


def _parts_wanted(tensor: Compute, operands: Operands, gpu: Gpu, rounds_operands: bool) -> int:
    depth = estimate(index.product(axis.extent for axis in operands.summed))
    columns = estimate(index.product(axis.extent for axis in tensor.axes if axis not in operands.data.free))
    rows = estimate(tensor.size) // max(columns, 1)
    if not rows or (not operands.has_weights and depth < 4096):  # That leaves attention whole.
        return 1
    item = 2 if rounds_operands else operands.data.dtype.bytes
    tiles = math.ceil(rows / TILE) * math.ceil(columns / TILE)
    alone = depth * (TILE + min(rows, columns, TILE / 2)) * item / FROM_CACHE * (4 if item >= 4 else 1)
    floor = depth * (rows + columns) * item / (FROM_MEMORY * gpu.units)
    return min(gpu.units // tiles, depth // 256, MOST_PARTS) if alone > floor + LAUNCH_CYCLES else 1


def _in_parts(tensor: Compute, whole: Expr, cut: Expr, parts: int) -> Expr:
    axes = reduction.axes_of(whole)
    length = cut.extent // parts
    shape = [const(parts), *tensor.shape]
    part, *rest = positions_for(shape)

    def term(*inner: Expr) -> Expr:
        at = dict(zip([*axes, *tensor.axes], [*inner, *rest], strict=True))
        return substitute(reduction.operands_of(whole)[0], at | {cut: at[cut] + part * length})

    partial = reduction.reduce("sum", [length if axis is cut else axis.extent for axis in axes], term)
    sums = stored(shape, partial, tensor.locations)
    first, *others = (sums[[n, *positions_for(tensor.shape)]] for n in range(parts))
    return sum(others, first)
