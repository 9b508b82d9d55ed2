"""CPU kernels: for each kind of loop nest, a schedule and the code that follows it."""

from tilecast.ir.expr.patterns import anchor_of, is_attention, without_casts
from tilecast.ir.expr.reduction import is_scatter
from tilecast.ir.nest import LoopNest, normalized
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.cpu.attention import AttentionKernel
from tilecast.kernels.cpu.base import CpuKernel
from tilecast.kernels.cpu.dots import DotKernel, suits_dots
from tilecast.kernels.cpu.gemm import GemmKernel
from tilecast.kernels.cpu.loops import LoopKernel
from tilecast.kernels.cpu.matvec import MatvecKernel, suits_matvec
from tilecast.kernels.cpu.scatter import ScatterKernel
from tilecast.targets.cpu import Cpu

# A loop nest's innermost axis is split to undo a reshape only if that leaves about a vector.
_SHORTEST_VECTOR_AXIS = 8


def match_kernel(nest: LoopNest, cpu: Cpu) -> CpuKernel:
    if is_scatter(nest.value):
        return ScatterKernel(nest, cpu)
    if (anchor := anchor_of(nest.value)) is not None:
        split = normalized(nest, 1)
        # Weights in panels divide the axes, which must stay whole all the same.
        if nest.laid_out and (in_panels := Contraction.of(nest)) is not None:
            return MatvecKernel(nest, cpu, in_panels) if suits_matvec(in_panels) else GemmKernel(nest, cpu, in_panels)
        if is_attention(anchor):
            return AttentionKernel(split, cpu)
        if (contraction := Contraction.of(split)) is not None:
            is_constant = without_casts(contraction.right).pointer in nest.constants
            if not is_constant and suits_dots(contraction, cpu):
                return DotKernel(split, cpu, contraction)
            return GemmKernel(split, cpu, contraction)
    return LoopKernel(normalized(nest, _SHORTEST_VECTOR_AXIS), cpu)
