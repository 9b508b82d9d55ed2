"""GPU kernels. One generator serves all vendors: what differs is in the atoms, the copies and the ring."""

from dataclasses import replace

from tilecast.ir.expr import ONE, Expr
from tilecast.ir.expr.patterns import anchor_of, is_attention, without_casts
from tilecast.ir.expr.reduction import is_scatter, is_top_k, is_walk
from tilecast.ir.expr.rewrite import estimate, find
from tilecast.ir.nest import LoopNest, normalized
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.gpu.attention import AttentionKernel
from tilecast.kernels.gpu.base import GpuKernel, Permissions
from tilecast.kernels.gpu.gemm import GemmKernel, atoms_for
from tilecast.kernels.gpu.loops import LoopKernel
from tilecast.kernels.gpu.scatter import ScatterKernel
from tilecast.kernels.gpu.top_k import TopKKernel
from tilecast.kernels.gpu.walks import WalkKernel
from tilecast.targets.gpu import Gpu

_SHORTEST_VECTOR_AXIS = 2
_NARROWEST_TILE = 4  # With fewer rows or columns than this, plain arithmetic gains nothing from tiles.


def contraction_in(nest: LoopNest) -> Contraction | None:
    anchor = None if is_scatter(nest.value) else anchor_of(nest.value)
    whole = nest if nest.laid_out else normalized(nest, 1)  # Splitting the sum into words would gain nothing.
    contraction = None if anchor is None or is_attention(anchor) else Contraction.of(whole)
    return contraction and contraction.with_one_sum()


def sparse_candidates(gpu: Gpu, permissions: Permissions, nest: LoopNest) -> list[tuple[Expr, list[Expr], Expr]]:
    """The reads of constants that could use a sparse instruction, each with its other axes and then that of k."""
    c = contraction_in(nest)
    if c is None or not atoms_for(gpu, permissions, c, is_sparse=True) or estimate(c.depth.extent) < 32:
        return []
    sides = [(without_casts(side), [c.batch, own], c.depth) for side, own in ((c.right, c.n), (c.left, c.m))]
    return [side for side in sides if side[0].op == "load" and side[0].pointer in nest.constants]


def match_kernel(gpu: Gpu, permissions: Permissions, nest: LoopNest, sparse: Expr | None) -> GpuKernel:
    """`sparse` is the one of `sparse_candidates` that was found to be 2:4."""
    if is_scatter(nest.value):
        return ScatterKernel(nest, gpu)
    if is_top_k(nest.value):
        return TopKKernel(nest, gpu)
    if is_walk(nest.value):
        return WalkKernel(nest, gpu)
    if (anchor := anchor_of(nest.value)) is not None and is_attention(anchor):
        return AttentionKernel(normalized(nest, 1), gpu)
    c = contraction_in(nest)
    refusal = None if c is None or sparse is not None else _why_no_tiles(gpu, permissions, nest, c)
    if c is not None and refusal is None:
        if sparse is not None:  # Even shared weights are smaller as a compressed copy for each kernel.
            nest = replace(nest, laid_out=frozenset())
        return GemmKernel(normalized(nest, 1), gpu, permissions, c, sparse)
    kernel = LoopKernel(normalized(nest, _SHORTEST_VECTOR_AXIS), gpu)
    if refusal:
        kernel.reasons.append(f"no matrix instructions: {refusal}")
    return kernel


def _why_no_tiles(gpu: Gpu, permissions: Permissions, nest: LoopNest, c: Contraction) -> str | None:
    if min(estimate(c.m.extent), estimate(c.n.extent)) >= _NARROWEST_TILE:
        return None
    streams_weights = gpu.has("async_copy") and atoms_for(gpu, permissions, c)[0].intrinsic and c.batch.extent is ONE
    if streams_weights and not find(nest.value, "decoded"):
        return None
    return f"the product has fewer than {_NARROWEST_TILE} rows or columns"
