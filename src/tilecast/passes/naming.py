"""Describing a dispatch from its indexing: its category, ranges and types, and the arithmetic it does."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tilecast.ir.expr import ONE, ZERO, Expr, index
from tilecast.ir.expr.patterns import (
    AttentionParts,
    Roles,
    anchor_of,
    axes_in,
    factors,
    is_attention,
    stored_type,
    without_casts,
)
from tilecast.ir.expr.reduction import (
    axes_of,
    extent_of,
    is_fourier,
    is_scatter,
    is_top_k,
    is_walk,
    operands_of,
    reducer_of,
)
from tilecast.ir.expr.rewrite import cost, estimate, find, postorder, walk
from tilecast.ir.graph.tensors import Compute
from tilecast.ir.nest import extents, nest_of, split_axes, stride_of
from tilecast.support.dtypes import DType


@dataclass(frozen=True)
class Description:
    category: str
    ranges: Sequence[Expr]
    types: Sequence[DType]
    flops: Expr

    def __str__(self) -> str:
        ranges = "x".join("D" if extent.value is None else str(extent.value) for extent in self.ranges) or "1"
        types = self.types[:1] if len(set(self.types)) == 1 else self.types
        return f"{self.category}_{ranges}_{'x'.join(dtype.name for dtype in types)}"


def describe(tensor: Compute) -> Description:
    axes = [axis for axis in tensor.axes if axis.extent is not ONE]
    anchor = anchor_of(tensor.body)
    if anchor is not None:
        return (_describe_attention if is_attention(anchor) else _describe_contraction)(tensor, axes, anchor)
    types = [*dict.fromkeys(operand.dtype for operand in tensor.operands), tensor.dtype]
    if is_scatter(tensor.body):
        return Description("scatter", extents(axes), types, ZERO)
    if is_walk(tensor.body):
        walks = axes_of(tensor.body)[0].extent
        return Description("forest", [*extents(axes), walks], [tensor.dtype], tensor.size * walks)
    reductions = find(tensor.body, "reduce")
    category = _category(tensor, axes, reductions)
    summed = extents(axes_of(reductions[-1])) if category == "reduction" else []
    return Description(category, extents(axes) + summed, types, _arithmetic(tensor.body))


def _arithmetic(value: Expr) -> Expr:
    """The floating-point operations. Each counts once for every place on the axes that it varies along, exp as one."""
    counts: Counter[frozenset[Expr]] = Counter()
    for node in postorder([value], lambda node: () if node.op == "element" else node.args):
        if node.op == "reduce":
            counts[frozenset([*axes_in(node), *axes_of(node)])] += 1
        elif node.dtype.is_float and node.op not in ("element", "const", "cast", "select", "also"):
            counts[frozenset(axes_in(node))] += 1 + (node.op == "fma")
    return sum((count * index.product(axis.extent for axis in axes) for axes, count in counts.items()), ZERO)


def _category(tensor: Compute, axes: Sequence[Expr], reductions: Sequence[Expr]) -> str:
    if tensor.body.op == "scan":
        return "scan"
    if is_fourier(tensor.body):
        return "fourier"
    if is_top_k(tensor.body) or find(tensor.body, "in_order"):
        return "sort"
    if any(axes_in(reduction) == set(axes) or not tensor.dtype.is_float for reduction in reductions):
        return "reduction"
    if reductions:
        sums = (operands_of(reduction)[0] for reduction in reductions if reducer_of(reduction) == "sum")
        return "softmax" if any(term.op == "exp" for term in sums) else "norm"
    if any(position.reads_memory for read in tensor.reads for position in read.indices):
        return "gather"
    nest = nest_of(tensor)
    nest_axes, value = split_axes(nest.axes, nest.value)
    strides = [[stride_of(load, axis) for axis in nest_axes] for load in find(value, "load")]
    moving = [[abs(estimate(s)) for s in row if s is not None and s is not ZERO] for row in strides]
    if any(row != sorted(row, reverse=True) for row in moving):
        return "transpose"
    if any(ZERO in row for row in strides):
        return "broadcast"
    moves_only = all(
        node.op in ("element", "select", "const") for node in walk(tensor.body) if node.dtype is tensor.dtype
    )
    is_identity = all(load.offset is nest.offset for load in find(nest.value, "load"))
    return "copy" if moves_only and (cost(tensor.body) == 0 or not is_identity) else "elementwise"


def _describe_contraction(tensor: Compute, axes: Sequence[Expr], anchor: Expr) -> Description:
    reads = [without_casts(factor) for factor in factors(anchor) or ()]
    types = [*map(stored_type, reads), tensor.dtype]
    flops = 2 * tensor.size * extent_of(anchor)
    summed = set(axes_of(anchor))
    if tensor.body.op == "only_where":  # As a rule it has nothing to do.
        return Description("fallback", extents([*axes, *axes_of(anchor)]), types, ZERO)
    positions = ([i for element in find(read, "element") for i in element.indices] for read in reads)
    left, right = ({a for i in side if axes_in(i) & summed for a in axes_in(i) - summed} for side in positions)
    if left ^ right:  # What moves along the sum in both operands is no window, but the part of a split sum.
        return Description("conv", extents([*axes, *axes_of(anchor)]), types, flops)
    has_panels = any(operand.is_laid_out for operand in tensor.operands)
    split, product = (axes, operands_of(anchor)[0]) if has_panels else split_axes(axes, operands_of(anchor)[0])
    roles = Roles.of(split, *product.args)
    if len(summed) > 1 or min(len(roles.left), len(roles.right)) > 1:
        return Description("contract", extents([*axes, *axes_of(anchor)]), types, flops)
    sides = sorted(filter(None, (roles.left, roles.right)), key=lambda side: split.index(side[0]))
    ranges = [index.product(extents(group)) for group in filter(None, (roles.batch, *sides))]
    if len(sides) < 2:
        category = "matvec"
    elif roles.batch:
        category = "batch_matmul"
    else:
        category = "matmul"
    return Description(category, [*ranges, extent_of(anchor)], types, flops)


def _describe_attention(tensor: Compute, axes: Sequence[Expr], anchor: Expr) -> Description:
    split, attention = split_axes(axes, anchor)
    parts = AttentionParts.of(split, attention)
    assert parts is not None
    depth = index.product(extents(parts.depth))
    rows = index.product(a.extent for a in split if a not in parts.depth)
    types = [*(without_casts(operand).dtype for operand in (parts.query, parts.key, parts.value)), tensor.dtype]
    flops = 2 * rows * parts.keys.extent * (depth + extent_of(parts.dot))
    return Description("attention", [*extents(split), parts.keys.extent, extent_of(parts.dot)], types, flops)
