"""Splitting long reductions with few results in two, so that they use every core and lose fewer digits."""

from tilecast.ir import index, reduction
from tilecast.ir.expr import ONE, Expr
from tilecast.ir.graph import Compute, Graph, Tensor, positions_for, stored
from tilecast.ir.nest import extents
from tilecast.ir.patterns import Roles, anchor_of, axes_in, factors, is_contraction
from tilecast.ir.rewrite import estimate, find, masked, substitute
from tilecast.ir.scalar import select

TERMS_OF_A_PART = 2**13
DEEPEST_WHOLE_CONTRACTION, DEPTH_OF_A_PART = 2**16, 2**10
NARROWEST_TILE = 4  # Anything thinner runs in the general kernel, which keeps its digits itself.


def split_reductions(graph: Graph, splits_contractions: bool) -> Graph:
    """`splits_contractions` is for GPUs, whose tiles have no registers to spare for a second set of sums."""

    def rule(tensor: Compute, body: Expr) -> Tensor:
        found = find(body, "reduce")
        if len(found) != 1 or reduction.is_scatter(body):
            return tensor.with_body(body)
        (whole,) = found
        if anchor_of(body) is None:
            if _is_long(tensor, whole):
                body = substitute(body, {whole: _in_two_steps(tensor, whole, TERMS_OF_A_PART)})
        elif splits_contractions and not tensor.is_constant and _is_deep(tensor, whole):
            body = substitute(body, {whole: _in_two_steps(tensor, whole, DEPTH_OF_A_PART)})
        return tensor.with_body(body)

    return graph.rewrite(rule)


def _is_deep(tensor: Compute, contraction: Expr) -> bool:
    """A dynamic depth counts if the result does not grow with it, as for a covariance over any number of samples."""
    pair, depth = factors(contraction), reduction.extent_of(contraction)
    if pair is None or not contraction.dtype.is_float or depth.high <= DEEPEST_WHOLE_CONTRACTION:
        return False
    roles = Roles.of(tensor.axes, *pair)
    is_tiled = all(estimate(index.product(extents(side))) >= NARROWEST_TILE for side in (roles.left, roles.right))
    return is_tiled and depth.free.isdisjoint(tensor.size.free)


def _is_long(tensor: Compute, whole: Expr) -> bool:
    is_per_element = axes_in(whole) == {axis for axis in tensor.axes if axis.extent is not ONE}
    terms = estimate(reduction.extent_of(whole))
    return is_per_element and terms >= max(4 * TERMS_OF_A_PART, 64 * estimate(tensor.size))


def _in_two_steps(tensor: Compute, whole: Expr, terms_of_a_part: int) -> Expr:
    reducer, (term,), axes = reduction.reducer_of(whole), reduction.operands_of(whole), reduction.axes_of(whole)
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
