"""CPU kernels: for each kind of loop nest, a schedule and the code that follows it."""

from tilecast.ir.expr.patterns import FEWEST_QUERIES, anchor_of, is_attention, stored_type, without_casts
from tilecast.ir.expr.reduction import is_fourier, is_scatter, is_sort, is_top_k, is_walk
from tilecast.ir.expr.rewrite import estimate
from tilecast.ir.nest import LoopNest, normalized
from tilecast.kernels.attention import Attention
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.cpu.any_queries import AnyQueriesKernel, may_be_a_step
from tilecast.kernels.cpu.any_rows import AnyRowsKernel
from tilecast.kernels.cpu.attention import AttentionKernel
from tilecast.kernels.cpu.base import CpuKernel
from tilecast.kernels.cpu.dots import DotKernel, suits_dots
from tilecast.kernels.cpu.fourier import FourierKernel
from tilecast.kernels.cpu.gemm import GemmKernel
from tilecast.kernels.cpu.loops import LoopKernel
from tilecast.kernels.cpu.matvec import MatvecKernel, most_rows
from tilecast.kernels.cpu.scatter import ScatterKernel
from tilecast.kernels.cpu.single_queries import SingleQueryKernel
from tilecast.kernels.cpu.small_convolutions import is_small_convolution
from tilecast.kernels.cpu.sort import SortKernel
from tilecast.kernels.cpu.top_k import TopKKernel
from tilecast.kernels.cpu.walks import WalkKernel
from tilecast.targets.cpu import Cpu

# A loop nest's innermost axis is split to undo a reshape only if that leaves about a vector.
_SHORTEST_VECTOR_AXIS = 8


def match_kernel(nest: LoopNest, cpu: Cpu, is_lossy: bool = False) -> CpuKernel:
    """`is_lossy` says that the user has asked for rounded weights, which dwarfs any other error."""
    if is_scatter(nest.value):
        return ScatterKernel(nest, cpu)
    if is_fourier(nest.value):
        return FourierKernel(nest, cpu)
    if is_sort(nest.value):
        return SortKernel(nest, cpu)
    if is_top_k(nest.value):
        return TopKKernel(nest, cpu)
    if is_walk(nest.value):
        return WalkKernel(nest, cpu)
    if (anchor := anchor_of(nest.value)) is not None:
        split = normalized(nest, 1)
        # Weights in panels divide the axes, which must stay whole all the same.
        if nest.laid_out and (in_panels := Contraction.of(nest)) is not None:
            return _over_panels(nest, cpu, in_panels, is_lossy)
        if is_attention(anchor):
            attention = Attention.of(split)
            if estimate(attention.queries.extent) < FEWEST_QUERIES:
                return SingleQueryKernel(split, cpu, attention)
            return (AnyQueriesKernel if may_be_a_step(attention) else AttentionKernel)(split, cpu, attention)
        if (contraction := Contraction.of(split)) is not None and not is_small_convolution(split, contraction, cpu):
            is_constant = without_casts(contraction.right).pointer in nest.constants
            if not is_constant and suits_dots(contraction, cpu):
                return DotKernel(split, cpu, contraction)
            return GemmKernel(split, cpu, contraction)
    return LoopKernel(normalized(nest, _SHORTEST_VECTOR_AXIS), cpu)


def _over_panels(nest: LoopNest, cpu: Cpu, c: Contraction, is_lossy: bool) -> CpuKernel:
    """Lanes run across the panels, even if the result does not."""
    if not nest.laid_out.isdisjoint(c.left.free):
        c = c.swapped()
    if 0 < c.m.extent.high <= most_rows(c):
        return MatvecKernel(nest, cpu, c, is_lossy)
    may_be_few = c.m.extent.low <= most_rows(c) > 0 and stored_type(c.right).bytes == 1
    return AnyRowsKernel(nest, cpu, c, is_lossy) if may_be_few else GemmKernel(nest, cpu, c)
