"""Telling which convolutions the general kernel runs faster than the contraction kernel.

It shares each load among a window's taps, and needs no copy of the windows. But it has no blocks for the cache.
"""

from tilecast.ir.expr import Expr
from tilecast.ir.expr.patterns import MOST_TERMS_ALONG_ROWS
from tilecast.ir.expr.reduction import axes_of
from tilecast.ir.expr.rewrite import estimate, find
from tilecast.ir.nest import LoopNest, typical_stride
from tilecast.kernels.contraction import Contraction
from tilecast.support.dtypes import F32
from tilecast.targets.cpu import Cpu

SHORTEST_ROW = 16


def is_small_convolution(nest: LoopNest, c: Contraction, cpu: Cpu) -> bool:
    if any(side.op != "load" or side.dtype is not F32 for side in (c.left, c.right)) or nest.value.op == "only_where":
        return False
    (window,) = find(nest.value, "reduce")
    data = [read for read in find(window, "load") if read.pointer not in nest.constants]
    if len(data) != 1:
        return False
    rows = [a for a in nest.axes if any(_overlap(data[0], a, tap) for tap in axes_of(window))]
    if not rows or estimate(rows[-1].extent) < SHORTEST_ROW:
        return False
    lanes = cpu.lanes(F32)
    if c.left.pointer in nest.constants:  # The result is stored in planes.
        return 2 * estimate(c.m.extent) <= lanes or estimate(c.taps.extent * c.depth.extent) <= MOST_TERMS_ALONG_ROWS
    return c.n.extent.high <= lanes


def _overlap(read: Expr, along: Expr, tap: Expr) -> bool:
    """Whether neighbours along the axis read some of the same elements."""
    step, dilation = typical_stride(read, along), typical_stride(read, tap)
    return 0 < step < dilation * estimate(tap.extent) and dilation < step * estimate(along.extent)
