"""Letting nests share a kernel although they differ in the names of their sizes, or in the lengths of their tables.

A recommender may have a thousand inputs, each with a size or a table of its own, and each kernel takes time to compile.
"""

import math
from dataclasses import replace

from tilecast.ir.expr import Expr, axis, const, index, size
from tilecast.ir.expr.patterns import anchor_of, lookups_in
from tilecast.ir.expr.reduction import stands_alone
from tilecast.ir.expr.rewrite import find, substitute, transform, walk
from tilecast.ir.expr.scalar import load
from tilecast.ir.nest import LoopNest, extents
from tilecast.support.dtypes import INDEX


def generalised(nest: LoopNest) -> tuple[LoopNest, dict[Expr, Expr]]:
    """The same nest in sizes with canonical names, and what each of those stands for."""
    if stands_alone(nest.value) or anchor_of(nest.value) is not None:
        return nest, {}
    meanings: dict[Expr, Expr] = {}

    def named(value: Expr, least: float, greatest: float) -> Expr:
        own = size(f"#{len(meanings)}", least, greatest)
        meanings[own] = value
        return own

    axes = list(dict.fromkeys([*nest.axes, *find(nest.value, "axis")]))
    sizes = (node for node in walk(*extents(axes), nest.value) if node.op == "size")
    renamed = {old: named(old, old.low, old.high) for old in sizes}
    renamed |= {old: axis(old.attr, substitute(old.extent, renamed)) for old in axes}
    value = transform(nest.value, lambda node: renamed.get(node, node))

    def without_numbers(node: Expr) -> Expr:
        """Those that are added to a looked-up position or bound it, and those that say where it is looked up."""
        if node.op == "load" and not node.dtype.is_float and (first := index.terms(node.offset).get((), 0)) > 0:
            return load(node.pointer, node.offset - first + named(const(first), 0, math.inf), node.dtype, node.mask)
        if node.dtype is not INDEX or not node.reads_memory:
            return node
        if node.op == "poly" and (addend := index.terms(node).get((), 0)) > 0:
            return node - addend + named(const(addend), 0, math.inf)
        if node.op == "min" and (bound := next((x for x in node.args if (x.value or 0) > 0), None)) is not None:
            return index.minimum(next(x for x in node.args if x is not bound), named(bound, 0, math.inf))
        return node

    if not nest.axes or (not find(value, "reduce") and any(map(lookups_in, find(value, "load")))):
        value = transform(value, without_numbers)
    return replace(nest, axes=tuple(renamed[a] for a in nest.axes), value=value), meanings
