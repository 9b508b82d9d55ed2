"""Merging contractions that differ only in their constants, such as the projections of queries, keys and values.

One wide product fills a GPU better than several narrow ones, reads the data once, and is launched once.
"""

from collections import defaultdict
from collections.abc import Sequence

from tilecast.ir.expr import Expr, const
from tilecast.ir.expr.patterns import anchor_of, is_attention
from tilecast.ir.expr.rewrite import substitute, transform
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph import Compute, Graph, Tensor, inlined, positions_for, stored
from tilecast.ir.nest import nest_of
from tilecast.passes.operands import Operands

MOST_SIBLINGS = 4


def merge_siblings(graph: Graph) -> Graph:
    families: dict[tuple[object, ...], list[Compute]] = defaultdict(list)
    for tensor in graph.tensors:
        anchor = anchor_of(tensor.body) if isinstance(tensor, Compute) and tensor not in graph.roots else None
        if anchor is not None and not is_attention(anchor) and Operands.of(anchor).has_weights:
            assert isinstance(tensor, Compute)
            operands = (x.shape if x.is_constant else x for x in tensor.operands)
            families[nest_of(tensor), tensor.shape, *operands].append(tensor)
    place = {
        tensor: (family[first : first + MOST_SIBLINGS], n)
        for family in families.values()
        for first in range(0, len(family) - 1, MOST_SIBLINGS)
        for n, tensor in enumerate(family[first : first + MOST_SIBLINGS])
    }
    merged: dict[Tensor, Tensor] = {}

    def rule(tensor: Compute, body: Expr) -> Tensor:
        if tensor not in place:
            return tensor.with_body(body)
        family, number = place[tensor]
        if not number:
            merged[tensor] = _stacked_product(family, body)
        return inlined(tensor.shape, merged[family[0]][[number, *positions_for(tensor.shape)]])

    return graph.rewrite(rule)


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    shape = [const(len(tensors)), *tensors[0].shape]
    which, *at = positions_for(shape)
    value = tensors[0][at]
    for number, tensor in enumerate(tensors[1:], 1):
        value = select(which.eq(number), tensor[at], value)
    return stored(shape, value, ())


def _stacked_product(family: Sequence[Compute], body: Expr) -> Tensor:
    """`body` is that of the first. Its constants are still the original ones, since no sibling is constant."""
    first = family[0]
    shape = [const(len(family)), *family[0].shape]
    which, *at = positions_for(shape)
    stacks = {same[0]: _stacked(same) for same in zip(*(x.operands for x in family), strict=True) if len(set(same)) > 1}

    def from_stack(node: Expr) -> Expr:
        is_stacked = node.op == "element" and node.tensor in stacks
        return stacks[node.tensor].element([which, *node.indices], node.mask) if is_stacked else node

    body = transform(substitute(body, dict(zip(first.axes, at, strict=True))), from_stack)
    return stored(shape, body, [place for tensor in family for place in tensor.locations])
