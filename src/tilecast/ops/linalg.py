"""Products of tensors, and attention."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import reduce

from tilecast.errors import InputError
from tilecast.ir.expr import FALSE, ZERO, Expr, Operand, reduction
from tilecast.ir.expr.scalar import clamp, maximum, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas
from tilecast.ops.control import scan
from tilecast.ops.core import (
    as_value,
    broadcast_indices,
    broadcast_shapes,
    cast,
    elementwise,
    full,
    read_size,
    require_rank,
    same_extent,
)
from tilecast.ops.indexing import overwrite
from tilecast.ops.reductions import softmax
from tilecast.ops.views import narrow, padded_element, pick, replaced, swap_axes
from tilecast.support.dtypes import BOOL, INDEX

Labels = Sequence[Hashable]


def contract(operands: Sequence[Tensor], labels: Sequence[Labels], result: Labels) -> Tensor:
    """The sum of products over every label that `result` lacks, in the widened type."""
    extents: dict[Hashable, Expr] = {}
    for x, names in zip(operands, labels, strict=True):
        require_rank(x, len(names), "the operand")
        for name, extent in zip(names, x.shape, strict=True):
            (extents[name],) = broadcast_shapes([extents.get(name, extent)], [extent])
    summed = [name for name in extents if name not in result]

    def element(*outer: Expr) -> Expr:
        def term(*inner: Expr) -> Expr:
            at = dict(zip([*result, *summed], outer + inner, strict=True))
            factors = (
                x[broadcast_indices(x.shape, [at[n] for n in names])] for x, names in zip(operands, labels, strict=True)
            )
            return reduce(operator.mul, (factor.to(factor.dtype.widened) for factor in factors))

        return reduction.reduce("sum", [extents[name] for name in summed], term)

    return compute([extents[name] for name in result], element)


def _wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    if not a.rank or not b.rank:
        raise InputError("a matrix product needs operands of one dimension or more")
    depth = same_extent(a.shape[-1], b.shape[-min(b.rank, 2)], "the inner dimensions of a matrix product")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def element(*indices: Expr) -> Expr:
        outer = indices[: len(batch)]
        own = indices[len(batch) :]

        def term(k: Expr) -> Expr:
            left = a[[*broadcast_indices(a.shape[:-2], outer), *own[: len(rows)], k]]
            right = b[[*broadcast_indices(b.shape[:-2], outer), k, *own[len(rows) :]]]
            return left.to(a.dtype.widened) * right.to(b.dtype.widened)

        return reduction.reduce("sum", [depth], term)

    return compute([*batch, *rows, *columns], element)


def matmul(a: Tensor, b: Tensor, addend: Tensor | None = None, alpha: float = 1, beta: float = 1) -> Tensor:
    """alpha * (a @ b) + beta * addend, rounded once."""
    total = _wide_matmul(a, b)
    if alpha != 1:
        total = elementwise(lambda v: v * alpha, total)
    if addend is not None and beta != 0:
        total = elementwise(lambda v, c: v + c * beta, total, cast(addend, total.dtype))
    return cast(total, a.dtype)


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(operands):
        raise InputError(f"the equation '{equation}' names {len(terms)} operands, but there are {len(operands)}")

    def expand(term: str, dots: int) -> list[Hashable]:
        before, ellipsis, after = term.partition("...")
        return [*before, *(range(-dots, 0) if ellipsis else ()), *after]

    dots = [x.rank - len(term) + 3 if "..." in term else 0 for x, term in zip(operands, terms, strict=True)]
    labels = [expand(term, count) for term, count in zip(terms, dots, strict=True)]
    once = "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    result = expand(wanted if arrow else "..." + once, max(dots))
    if any(all(name not in names for names in labels) for name in result):
        raise InputError(f"the result of '{equation}' has a label that no operand has")
    total, names = operands[0], labels[0]
    for position in range(1, len(operands) - 1):  # Pair by pair, so that each step is a matrix product.
        needed = {*result, *(name for later in labels[position + 1 :] for name in later)}
        kept = [name for name in dict.fromkeys([*names, *labels[position]]) if name in needed]
        total = contract([total, operands[position]], [names, labels[position]], kept)
        names = kept
    last = slice(max(len(operands) - 1, 1), None)
    return cast(contract([total, *operands[last]], [names, *labels[last]], result), operands[0].dtype)


def grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows, up to its end, times its own matrix. Rows past the last end give zeros."""
    require_rank(x, 2, "the rows")
    require_rank(weights, 3, "the weights")
    groups = same_extent(weights.shape[0], ends.shape[0], "the counts of matrices and of groups")

    def add_group(step: Expr, result: Tensor) -> list[Tensor]:
        start, end = (read_size(clamp(padded_element(ends, [n]).to(INDEX), 0, x.shape[0])) for n in (step - 1, step))
        rows = narrow(x, 0, start, read_size(maximum(end - start, 0)))
        product = matmul(rows, pick(weights, 0, read_size(clamp(step, 0, groups - 1))))
        return [overwrite(result, product, [start, ZERO])]

    return scan(groups, [full([x.shape[0], weights.shape[2]], 0, x.dtype)], add_group)[0]


def share_heads(x: Tensor, heads: Expr) -> Tensor:
    """Give each query head the key or value head of its group."""
    require((heads % x.shape[-3]).eq(0), "{} query heads cannot share {} key heads", heads, x.shape[-3])
    axis = x.rank - 3
    group = heads // x.shape[-3]
    return compute(replaced(x.shape, axis, heads), lambda *i: x[replaced(i, axis, i[axis] // group)])


def attention_scores(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: Operand | None = None,
    grouped: bool = False,
) -> Tensor:
    """scale * q·k + mask. A boolean mask keeps where it is true."""
    if grouped:
        key = share_heads(key, query.shape[-3])
    dots = _wide_matmul(query, swap_axes(key, -1, -2))
    factor = formulas.rsqrt(query.shape[-1].to(dots.dtype)) if scale is None else as_value(scale, dots.dtype)
    scores: Tensor = compute(
        dots.shape, lambda *i: select(i[-1] > i[-2] if causal else FALSE, -math.inf, dots[i] * factor)
    )
    if mask is not None and mask.dtype is BOOL:
        scores = elementwise(lambda score, keep: select(keep, score, -math.inf), scores, mask)
    elif mask is not None:
        scores = elementwise(operator.add, scores, cast(mask, dots.dtype))
    return scores


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: Operand | None = None,
    grouped: bool = False,
    on_weights: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """softmax(scores) · v. A query with no keys gives zeros."""
    scores = attention_scores(query, key, mask, causal, scale, grouped)
    if grouped:
        value = share_heads(value, query.shape[-3])
    weights = softmax(scores, -1, zero_if_masked=True)
    return cast(_wide_matmul(on_weights(weights) if on_weights else weights, value), query.dtype)
