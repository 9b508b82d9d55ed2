"""CPU kernels: for each kind of loop nest, a schedule and the code that follows it."""

from tilecast.ir.nest import LoopNest, normalized
from tilecast.ir.patterns import anchor_of, is_attention
from tilecast.ir.reduction import is_scatter
from tilecast.kernels.base import Chooser
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.cpu.attention import AttentionKernel
from tilecast.kernels.cpu.base import CpuKernel
from tilecast.kernels.cpu.gemm import GemmKernel
from tilecast.kernels.cpu.loops import LoopKernel
from tilecast.kernels.cpu.scatter import ScatterKernel
from tilecast.targets.cpu import Cpu

# A loop nest's innermost axis is split to undo a reshape only if that leaves about a vector.
_SHORTEST_VECTOR_AXIS = 8


def choose_kernel(nest: LoopNest, cpu: Cpu, choose: Chooser) -> CpuKernel:
    if is_scatter(nest.value):
        return ScatterKernel(nest, cpu)
    if (anchor := anchor_of(nest.value)) is not None:
        split = normalized(nest, 1)
        if is_attention(anchor):
            return AttentionKernel(split, cpu, choose)
        if (contraction := Contraction.of(split)) is not None:
            return GemmKernel(split, cpu, contraction, choose)
    return LoopKernel(normalized(nest, _SHORTEST_VECTOR_AXIS), cpu)
