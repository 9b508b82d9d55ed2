"""Splitting long reductions with few results in two, so that they use every core and lose fewer digits."""

from tilecast.ir.expr import ONE, Expr, index, reduction
from tilecast.ir.expr.patterns import Roles, anchor_of, axes_in, factors, is_contraction
from tilecast.ir.expr.rewrite import estimate, find, masked, substitute
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Tensor, positions_for, stored
from tilecast.ir.nest import extents
from tilecast.passes.operands import Operands

TERMS_OF_A_PART = 2**13
DEEPEST_WHOLE_CONTRACTION = 2**16
FEW_RESULTS = 2**16
SHALLOW_PART = 2**10  # As deep as a CPU's block.
NARROWEST_TILE = 4  # Anything thinner runs in the general kernel, which keeps its digits itself.


def split_reductions(graph: Graph, splits_contractions: bool) -> Graph:
    """`splits_contractions` is for GPUs, whose tiles have no registers to spare for a second set of sums."""

    def rule(tensor: Compute, body: Expr) -> Tensor:
        found = find(body, "reduce")
        if len(found) != 1 or reduction.is_sealed(body):
            return tensor.with_body(body)
        (whole,) = found
        if anchor_of(body) is None:
            if _is_long(tensor, whole):
                body = substitute(body, {whole: _in_two_steps(tensor, whole, TERMS_OF_A_PART)})
        elif splits_contractions and (depth := _depth_of_a_part(tensor, whole)):
            body = substitute(body, {whole: _in_two_steps(tensor, whole, depth)})
        return tensor.with_body(body)

    return graph.rewrite(rule)


def _depth_of_a_part(tensor: Compute, contraction: Expr) -> int | None:
    """None if a GPU's contraction stays whole. Each part stores a set of results, so many results get few parts."""
    pair = factors(contraction)
    depth = reduction.extent_of(contraction)
    if pair is None or tensor.is_constant or not contraction.dtype.is_float:
        return None
    roles = Roles.of(tensor.axes, *pair)
    if any(estimate(index.product(extents(side))) < NARROWEST_TILE for side in (roles.left, roles.right)):
        return None
    # As for a covariance over any number of samples. Attention's results, in contrast, grow with its depth.
    is_statistic = depth.free.isdisjoint(tensor.size.free) and not Operands.of(contraction).has_weights
    if is_statistic and estimate(tensor.size) <= FEW_RESULTS and depth.high > TERMS_OF_A_PART:
        return SHALLOW_PART
    return TERMS_OF_A_PART if depth.low > DEEPEST_WHOLE_CONTRACTION else None


def _is_long(tensor: Compute, whole: Expr) -> bool:
    is_per_element = axes_in(whole) == {axis for axis in tensor.axes if axis.extent is not ONE}
    terms = estimate(reduction.extent_of(whole))
    return is_per_element and terms >= max(4 * TERMS_OF_A_PART, 64 * estimate(tensor.size))


def _in_two_steps(tensor: Compute, whole: Expr, terms_of_a_part: int) -> Expr:
    reducer = reduction.reducer_of(whole)
    (term,) = reduction.operands_of(whole)
    axes = reduction.axes_of(whole)
    cut = max(axes, key=lambda axis: estimate(axis.extent))
    others = [axis for axis in axes if axis is not cut]
    length = max(terms_of_a_part * estimate(cut.extent) // estimate(reduction.extent_of(whole)), 1)
    shape = [index.ceildiv(cut.extent, length), *tensor.shape]
    part, *rest = positions_for(shape)

    def part_term(*inner: Expr) -> Expr:
        at = dict(zip(axes, inner, strict=True))
        at[cut] += part * length
        inside = at[cut] < cut.extent
        value = masked(substitute(term, at | dict(zip(tensor.axes, rest, strict=True))), inside)
        if is_contraction(whole):  # Masked operands are zeros, and the part is still a contraction.
            return value
        return select(inside, value, reduction.REDUCERS[reducer].start(term.dtype))

    partial = reduction.reduce(reducer, [a.extent if a in others else length for a in axes], part_term)
    parts = stored(shape, partial, tensor.locations)
    return reduction.reduce(reducer, shape[:1], lambda n: parts[[n, *positions_for(tensor.shape)]])
