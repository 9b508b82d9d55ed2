"""GPU kernels. One generator serves all vendors: what differs is in the atoms, the copies and the ring."""

from tilecast.ir.expr import ONE, Expr
from tilecast.ir.expr.patterns import anchor_of, is_attention, without_casts
from tilecast.ir.expr.reduction import is_scatter
from tilecast.ir.expr.rewrite import estimate, find
from tilecast.ir.nest import LoopNest, normalized
from tilecast.kernels.base import Chooser
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.gpu.attention import AttentionKernel
from tilecast.kernels.gpu.base import GpuKernel
from tilecast.kernels.gpu.gemm import GemmKernel, atoms_for
from tilecast.kernels.gpu.loops import LoopKernel
from tilecast.kernels.gpu.scatter import ScatterKernel
from tilecast.targets.gpu import Gpu

_SHORTEST_VECTOR_AXIS = 2
_NARROWEST_TILE = 4  # With fewer rows or columns than this, plain arithmetic gains nothing from tiles.


def contraction_in(nest: LoopNest) -> Contraction | None:
    anchor = None if is_scatter(nest.value) else anchor_of(nest.value)
    whole = nest if nest.laid_out else normalized(nest, 1)  # Splitting the sum into words would gain nothing.
    contraction = None if anchor is None or is_attention(anchor) else Contraction.of(whole)
    return contraction and contraction.with_one_sum()


def sparse_candidates(nest: LoopNest, gpu: Gpu) -> list[tuple[Expr, list[Expr], Expr]]:
    """The reads of constants that could use a sparse instruction, each with its other axes and then that of k."""
    c = contraction_in(nest)
    if c is None or nest.laid_out or not atoms_for(gpu, c, is_sparse=True) or estimate(c.depth.extent) < 32:
        return []
    sides = [(without_casts(side), [c.batch, own], c.depth) for side, own in ((c.right, c.n), (c.left, c.m))]
    return [side for side in sides if side[0].args[0] in nest.constants]


def choose_kernel(nest: LoopNest, gpu: Gpu, choose: Chooser, sparse: Expr | None = None) -> GpuKernel:
    """`sparse` is the one of `sparse_candidates` that was found to be 2:4."""
    if is_scatter(nest.value):
        return ScatterKernel(nest, gpu)
    if (anchor := anchor_of(nest.value)) is not None and is_attention(anchor):
        return AttentionKernel(normalized(nest, 1), gpu, choose)
    if (c := contraction_in(nest)) is not None:
        is_thin = min(estimate(c.m.extent), estimate(c.n.extent)) < _NARROWEST_TILE
        streams_weights = gpu.has("async_copy") and atoms_for(gpu, c)[0].intrinsic and c.batch.extent is ONE
        if sparse is not None or not is_thin or (streams_weights and not find(nest.value, "decoded")):
            return GemmKernel(normalized(nest, 1), gpu, c, choose, sparse)
    return LoopKernel(normalized(nest, _SHORTEST_VECTOR_AXIS), gpu)
