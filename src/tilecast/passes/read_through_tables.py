"""Letting contractions and attention look up their operands themselves, so that nothing gathers a copy first.

That pays where one index stands for much data: a page of keys and values, or an expert's matrix. Rows of an embedding
table are still gathered, since a product reads them many times over.
"""

from tilecast.ir.expr import TRUE, Expr
from tilecast.ir.expr.patterns import anchor_of, axes_in, factors, is_attention, lookups_in, without_casts
from tilecast.ir.expr.reduction import axes_of, operands_of
from tilecast.ir.expr.rewrite import find, substitute
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Tensor
from tilecast.passes.operands import Operands
from tilecast.passes.weight_matrix import WeightMatrix
from tilecast.support.dtypes import F32


def read_through_tables(graph: Graph, rounds_operands: bool) -> Graph:
    def is_left_as_it_is(table: Tensor) -> bool:
        """Otherwise each call would round all of it, and not only what it gathers."""
        return table.is_constant or not (rounds_operands and table.dtype is F32)

    def rule(tensor: Compute, body: Expr) -> Tensor:
        anchor = anchor_of(body) if any(map(_is_gather, tensor.operands)) and not tensor.is_constant else None
        if anchor is None:
            return tensor.with_body(body)
        found = (pages_of if is_attention(anchor) else _matrices_of)(anchor)
        reads = {old: new for old, new in found.items() if is_left_as_it_is(without_casts(new).tensor)}
        if any(without_casts(read).tensor.is_encoded for read in reads.values()):
            matrix = WeightMatrix.of(tensor, Operands.of(substitute(anchor, reads)))
            if matrix is None or anchor.dtype is not F32:  # Then only a gather can decode it.
                reads = {}
        return tensor.with_body(substitute(body, reads))

    return graph.rewrite(rule)


def _is_gather(tensor: Tensor) -> bool:
    """Whether it only copies from a table, and at most widens."""
    if not isinstance(tensor, Compute) or tensor.is_constant:
        return False
    read = without_casts(tensor.body)
    return read.op == "element" and bool(lookups_in(read)) and tensor.body in (read, read.to(read.dtype.widened))


def _looked_up(factor: Expr) -> tuple[Expr, frozenset[Expr]] | None:
    """The read of the table behind a factor, and the axes that choose from it."""
    read = without_casts(factor)
    if not isinstance(read.tensor, Compute) or not _is_gather(read.tensor) or read.mask is not TRUE:
        return None
    value = read.tensor.at(read.indices)
    lookups = lookups_in(without_casts(value))
    return value, frozenset(axis for lookup in lookups for axis in axes_in(lookup))


def pages_of(attention: Expr) -> dict[Expr, Expr]:
    """The reads of keys and values that are gathered in whole rows, each with its read of the table."""
    (keys,) = axes_of(attention)
    score, value = operands_of(attention)
    dot = find(score, "reduce")[0]
    pages = {}
    for factor in (*(factors(dot) or ()), value):
        along_a_row = axes_in(factor) - axes_in(score) if factor is value else set(axes_of(dot))
        if keys in factor.free and (found := _looked_up(factor)) and found[1].isdisjoint(along_a_row):
            pages[without_casts(factor)] = found[0]
    return {old: new for old, new in pages.items() if not without_casts(new).tensor.is_encoded}


def _matrices_of(contraction: Expr) -> dict[Expr, Expr]:
    summed = set(axes_of(contraction))
    pair = factors(contraction) or ()
    matrices = {}
    for factor, other in zip(pair, pair[::-1], strict=True):
        if (found := _looked_up(factor)) is None or without_casts(other).tensor.is_constant:
            continue
        value, choosers = found
        if choosers.isdisjoint(summed) and axes_in(factor) - choosers - summed - other.free:
            matrices[without_casts(factor)] = value
    return matrices
