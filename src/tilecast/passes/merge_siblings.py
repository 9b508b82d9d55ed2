"""Merging contractions that differ only in their constants, such as the projections of queries, keys and values.

One wide product fills a GPU better than several narrow ones, reads the data once, and is launched once.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from tilecast.ir.expr import Expr, const
from tilecast.ir.expr.patterns import anchor_of, is_attention
from tilecast.ir.expr.rewrite import rebuild, substitute, transform
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Tensor, inlined, positions_for, stored
from tilecast.ir.nest import nest_of
from tilecast.passes.operands import Operands
from tilecast.support.dtypes import INDEX

MOST_SIBLINGS = 4


def merge_siblings(graph: Graph) -> Graph:
    families: dict[tuple[object, ...], list[Compute]] = defaultdict(list)
    for tensor in graph.tensors:
        anchor = anchor_of(tensor.body) if isinstance(tensor, Compute) and tensor not in graph.roots else None
        if anchor is not None and not is_attention(anchor) and Operands.of(anchor).has_weights:
            assert isinstance(tensor, Compute)
            operands = (_form(x) if x.is_constant else x for x in tensor.operands)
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


def _form(constant: Tensor) -> Hashable:
    """What constants must agree in to be stacked. Encoded ones need one formula, but for its numbers."""

    def outline(node: Expr) -> Hashable:
        if node.dtype is INDEX and not node.reads_memory:
            return node
        if node.op == "const":
            return node.dtype
        return node.op, node.dtype, node.tensor.shape if node.op == "element" else node.attr, *map(outline, node.args)

    return constant.shape, isinstance(constant, Compute) and constant.is_encoded and outline(constant.body)


def _chosen(which: Expr, values: Sequence[Expr]) -> Expr:
    chosen = values[0]
    for number, value in enumerate(values[1:], 1):
        chosen = select(which.eq(number), value, chosen)
    return chosen


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    shape = [const(len(tensors)), *tensors[0].shape]
    which, *at = positions_for(shape)
    formulas = [x.at(at) for x in tensors if isinstance(x, Compute) and x.is_encoded]
    body = _over_stacked_fields(which, formulas) if formulas else _chosen(which, [x[at] for x in tensors])
    return stored(shape, body, ())


def _over_stacked_fields(which: Expr, formulas: Sequence[Expr]) -> Expr:
    done: dict[tuple[Expr, ...], Expr] = {}

    def joined(*nodes: Expr) -> Expr:
        first = nodes[0]
        if len(set(nodes)) == 1 or first.op == "const":
            return _chosen(which, nodes)
        if nodes not in done:
            args = list(map(joined, *(node.args for node in nodes)))
            is_read = first.op == "element"
            done[nodes] = _stacked([x.tensor for x in nodes])[[which, *args[:-1]]] if is_read else rebuild(first, args)
        return done[nodes]

    return joined(*formulas)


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
