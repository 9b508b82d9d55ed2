"""Splitting long reductions with few results in two, so that they use every core and lose fewer digits."""

from tilecast.ir import index, reduction
from tilecast.ir.expr import ONE, Expr
from tilecast.ir.graph import Compute, Graph, Tensor, positions_for, stored
from tilecast.ir.patterns import anchor_of, axes_in
from tilecast.ir.rewrite import estimate, find, masked, substitute
from tilecast.ir.scalar import select

TERMS_OF_A_PART = 2**13


def split_reductions(graph: Graph) -> Graph:
    def rule(tensor: Compute, body: Expr) -> Tensor:
        found = find(body, "reduce")
        if (
            len(found) == 1
            and anchor_of(body) is None
            and not reduction.is_scatter(body)
            and _is_long(tensor, found[0])
        ):
            body = substitute(body, {found[0]: _in_two_steps(tensor, found[0])})
        return tensor.with_body(body)

    return graph.rewrite(rule)


def _is_long(tensor: Compute, whole: Expr) -> bool:
    is_per_element = axes_in(whole) == {axis for axis in tensor.axes if axis.extent is not ONE}
    terms = estimate(reduction.extent_of(whole))
    return is_per_element and terms >= max(4 * TERMS_OF_A_PART, 64 * estimate(tensor.size))


def _in_two_steps(tensor: Compute, whole: Expr) -> Expr:
    reducer, (term,), axes = reduction.reducer_of(whole), reduction.operands_of(whole), reduction.axes_of(whole)
    cut = max(axes, key=lambda axis: estimate(axis.extent))
    others = [axis for axis in axes if axis is not cut]
    length = max(TERMS_OF_A_PART * estimate(cut.extent) // estimate(reduction.extent_of(whole)), 1)
    shape = [index.ceildiv(cut.extent, length), *tensor.shape]
    part, *rest = positions_for(shape)

    def part_term(*inner: Expr) -> Expr:
        at = dict(zip(axes, inner, strict=True))
        at[cut] += part * length
        inside = at[cut] < cut.extent
        value = masked(substitute(term, at | dict(zip(tensor.axes, rest, strict=True))), inside)
        return select(inside, value, reduction.REDUCERS[reducer].start(term.dtype))

    partial = reduction.reduce(reducer, [a.extent if a in others else length for a in axes], part_term)
    parts = stored(shape, partial, tensor.locations)
    return reduction.reduce(reducer, shape[:1], lambda n: parts[[n, *positions_for(tensor.shape)]])
