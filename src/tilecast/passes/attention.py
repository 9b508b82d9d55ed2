"""Recognising attention, so that its scores are never stored.

After fusion, any spelling of attention is three tensors: a contraction with an epilogue (scale, mask, bias), a
softmax, and a second contraction. They become one reduction over the keys, which a kernel can stream.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from tilecast.ir.expr import ONE, TRUE, Expr, const, index
from tilecast.ir.expr.patterns import AttentionParts, anchor_of, factors, is_attention, without_casts
from tilecast.ir.expr.reduction import (
    SOFTMAX,
    SOFTMAX_ZERO_IF_MASKED,
    SOFTMAX_ZERO_IF_NAN,
    axes_of,
    bind,
    extent_of,
    reduces,
)
from tilecast.ir.expr.rewrite import estimate, find, substitute
from tilecast.ir.expr.scalar import apply
from tilecast.ir.graph import Compute, Graph, Location, Tensor, stored
from tilecast.ir.nest import extents, split_axes
from tilecast.support.dtypes import F32, DType

# The kernel's lanes run across queries. With fewer than this, the scores are a few rows, and cheaper to store.
FEWEST_QUERIES = 4

HeadLimit = Callable[[Collection[DType]], int]  # From the types of the queries, keys and values.


def fuse_attention(graph: Graph, deepest_head: HeadLimit) -> Graph:
    private: set[Tensor] = set()  # Read by one tensor only.
    declined = list(graph.declined)

    def rule(tensor: Compute, body: Expr) -> Tensor:
        for fused, locations in _as_attention(tensor, body, private):
            if (refusal := _why_no_kernel(tensor, fused, deepest_head)) is None:
                result = stored(tensor.shape, fused, locations)
                break
            declined.extend((place, f"no attention kernel: {refusal}") for place in tensor.locations[:1])
        else:
            result = tensor.with_body(body)
        if len(graph.users[tensor]) == 1:
            private.add(result)
        return result

    rewritten = graph.rewrite(rule)
    return replace(rewritten, declined=tuple(declined))


def _inlined(read: Expr, private: set[Tensor]) -> Expr | None:
    if read.op == "element" and isinstance(read.tensor, Compute) and read.tensor in private and read.mask is TRUE:
        return None if read.tensor.is_constant else read.tensor.at(read.indices)
    return None


def _as_attention(tensor: Compute, body: Expr, private: set[Tensor]) -> Iterator[tuple[Expr, list[Location]]]:
    """Each way to read it as attention, with the sources of the parts."""
    anchor = anchor_of(body) if tensor.reductions else None
    pair = None if anchor is None else factors(anchor)
    if anchor is None or pair is None or anchor.dtype is not F32 or len(axes_of(anchor)) != 1:
        return
    (keys,) = axes_of(anchor)
    for weight, value in (pair, pair[::-1]):
        shares = _inlined(without_casts(weight), private)
        softmax = None if shares is None else _match_softmax(without_casts(shares), keys)
        if softmax is None:
            continue
        reducer, score = softmax
        for read in find(score, "element"):
            formula = _inlined(read, private)
            dot = None if formula is None else anchor_of(formula)
            if formula is None or dot is None or is_attention(dot):
                continue
            fused = substitute(body, {anchor: bind(reducer, [substitute(score, {read: formula}), value], [keys])})
            parts = (read.tensor, without_casts(weight).tensor, tensor)
            yield fused, list(dict.fromkeys(place for part in parts for place in part.locations))


def _match_softmax(shares: Expr, keys: Expr) -> tuple[str, Expr] | None:
    """The reducer and the score, if `shares` is a softmax along `keys`."""
    reducer = SOFTMAX
    guard: Expr | None = None
    match shares:
        case Expr("select", (Expr("eq", (a, b)), kept, zero)) if a is b and zero.value == 0:
            reducer = SOFTMAX_ZERO_IF_NAN
            shares = without_casts(kept)
            if without_casts(a) is not shares:
                return None
        case Expr("select", (condition, zero, kept)) if zero.value == 0:
            reducer = SOFTMAX_ZERO_IF_MASKED
            shares = kept
            guard = condition
    match shares:
        case Expr("div", (Expr("exp", (Expr("sub", (score, peak)),)), total)) if score.dtype is F32:
            is_softmax = reduces(peak, "max", score, keys) and reduces(total, "sum", apply("exp", score - peak), keys)
            if is_softmax and guard in (None, peak.eq(const(-math.inf, F32))):
                return reducer, score
    return None


def _why_no_kernel(tensor: Compute, body: Expr, deepest_head: HeadLimit) -> str | None:
    axes, value = split_axes([axis for axis in tensor.axes if axis.extent is not ONE], body)
    attention = anchor_of(value)
    parts = None if attention is None else AttentionParts.of(axes, attention)
    if parts is None or parts.dot.dtype is not F32:
        return "its scores are not a sum in f32 over queries and keys"
    if max(map(estimate, extents(parts.queries))) < FEWEST_QUERIES:
        return f"it has fewer than {FEWEST_QUERIES} queries"
    deepest = deepest_head([without_casts(x).dtype for x in (parts.query, parts.key, parts.value)])
    if not all(
        0 < (depth.value or 0) <= deepest for depth in (extent_of(parts.dot), index.product(extents(parts.depth)))
    ):
        return f"its heads must have a static depth of at most {deepest}"
    return None
