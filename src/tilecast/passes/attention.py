"""Recognising attention, so that its scores are never stored.

After fusion, any spelling of attention is three tensors: a contraction with an epilogue (scale, mask, bias), a
softmax, and a second contraction. They become one reduction over the keys, which a kernel can stream. The scores
of a few queries are cheaper to store, unless that would mean gathering pages of keys and values.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, const, index
from tilecast.ir.expr.patterns import (
    FEWEST_QUERIES,
    AttentionParts,
    anchor_of,
    factors,
    is_attention,
    without_casts,
)
from tilecast.ir.expr.reduction import (
    SOFTMAX,
    SOFTMAX_ZERO_IF_MASKED,
    SOFTMAX_ZERO_IF_NAN,
    axes_of,
    bind,
    extent_of,
    reduces,
)
from tilecast.ir.expr.results import also, log_sum_exp_of
from tilecast.ir.expr.rewrite import estimate, find, postorder, substitute
from tilecast.ir.expr.scalar import apply
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Location, Tensor, further, positions_for, stored
from tilecast.ir.nest import extents, split_axes, with_canonical_reductions
from tilecast.ops.reductions import log_sum_exp_formula
from tilecast.passes.read_through_tables import pages_of
from tilecast.support.dtypes import F32, DType

HeadLimit = Callable[[Collection[DType]], int]  # From the types of the queries, keys and values.


def fuse_attention(graph: Graph, deepest_head: HeadLimit) -> Graph:
    if any(map(_needs_own_statistics, graph.tensors)):
        graph = graph.rewrite(_with_epilogue_apart)
    replacements: dict[Tensor, Tensor] = {}
    declined: list[tuple[Tensor, str]] = []
    for tensor in graph.tensors:
        for found in _as_attention(tensor, graph, replacements) if isinstance(tensor, Compute) else ():
            if (refusal := _why_no_kernel(found.tensor, found.body, deepest_head)) is None:
                owner = stored(tensor.shape, found.body, found.locations)
                replacements[tensor] = owner
                replacements |= {x: further(owner, number, x) for number, x in enumerate(found.sums, 1)}
                break
            declined.append((tensor, f"no attention kernel: {refusal}"))
    rewritten = graph.rewrite(Compute.with_body, replacements) if replacements else graph
    return rewritten.declining(declined)


def _needs_own_statistics(tensor: Tensor) -> bool:
    """Whether a product's epilogue reads a reduction of the scores behind one of its operands, as with a sink."""
    anchor = anchor_of(tensor.body) if isinstance(tensor, Compute) and tensor.reductions else None
    if anchor is None:
        return False
    operands = {read.tensor for read in find(anchor, "element")}
    reductions = [x for x in tensor.operands if isinstance(x, Compute) and x.reductions and len(x.operands) == 1]
    softmaxes = {x.operands for x in reductions if x in operands}
    return any(x.operands in softmaxes for x in reductions if x not in operands)


def _with_epilogue_apart(tensor: Compute, body: Expr) -> Tensor:
    """An attention stores its log-sum-exps last, so only a later dispatch can read them."""
    if not _needs_own_statistics(tensor) or (anchor := anchor_of(body)) is None:
        return tensor.with_body(body)
    averages = stored(tensor.shape, anchor, tensor.locations)
    return tensor.with_body(substitute(body, {anchor: averages[positions_for(tensor.shape)]}))


@dataclass(frozen=True)
class _Found:
    tensor: Compute
    body: Expr
    locations: list[Location]
    sums: list[Compute]  # The log-sum-exps of its scores, which it stores too.


def _inlined(read: Expr) -> Expr | None:
    if read.op == "element" and isinstance(read.tensor, Compute) and read.mask is TRUE:
        return None if read.tensor.is_constant else read.tensor.at(read.indices)
    return None


def _as_attention(tensor: Compute, graph: Graph, fused: Mapping[Tensor, Tensor]) -> Iterator[_Found]:
    """Each way to read it as attention."""
    anchor = anchor_of(tensor.body) if tensor.reductions else None
    pair = None if anchor is None else factors(anchor)
    if anchor is None or pair is None or anchor.dtype is not F32 or len(axes_of(anchor)) != 1:
        return
    (keys,) = axes_of(anchor)
    for factor, value in (pair, pair[::-1]):
        weight = without_casts(factor)
        shares = _inlined(weight) if len(graph.users[weight.tensor]) == 1 else None
        softmax = None if shares is None else _match_softmax(without_casts(shares), keys)
        if softmax is None:
            continue
        reducer, score = softmax
        for read in find(score, "element"):
            formula = _inlined(read)
            dot = None if formula is None else anchor_of(formula)
            if formula is None or dot is None or is_attention(dot):
                continue
            attention = bind(reducer, [substitute(score, {read: formula}), value], [keys])
            body = substitute(tensor.body, {anchor: attention})
            others = [x for x in graph.users[read.tensor] if x is not weight.tensor]
            sums = [x for x in others if isinstance(x, Compute) and _may_be_stored_by(tensor, x, graph, fused)]
            outputs = [output for x in sums if (output := _as_log_sum_exp(tensor, x, read, score, attention))]
            if len(outputs) < len(others):
                continue
            for number, output in enumerate(outputs, 1):
                body = also(body, number, *output)
            parts = (read.tensor, weight.tensor, *sums, tensor)
            yield _Found(tensor, body, list(dict.fromkeys(place for x in parts for place in x.locations)), sums)


def _may_be_stored_by(owner: Compute, tensor: Compute, graph: Graph, fused: Mapping[Tensor, Tensor]) -> bool:
    if len(tensor.operands) > 1 or graph.first_step[tensor] != graph.first_step[owner]:
        return False
    return tensor not in postorder(owner.operands, lambda x: fused.get(x, x).operands)


def _as_log_sum_exp(
    owner: Compute, tensor: Compute, scores: Expr, score: Expr, attention: Expr
) -> tuple[Expr, Expr] | None:
    """The offset and the value that an attention would store for a tensor. `scores` is its read of that's operand."""
    (keys,) = axes_of(attention)
    places = dict(zip(tensor.reads[0].indices, scores.indices, strict=True))
    if any(axis not in places for axis in tensor.axes if axis.extent is not ONE):
        return None
    at = [places.get(axis, ZERO) for axis in tensor.axes]
    body = tensor.at(at)
    wanted = with_canonical_reductions(log_sum_exp_formula([keys.extent], lambda k: substitute(score, {keys: k})))
    found = [node for node in find(body, "add") if with_canonical_reductions(node) is wanted]
    rest = substitute(body, dict.fromkeys(found, const(0, F32)))
    if rest.reads_memory or any(keys in place.free for place in at):
        return None
    if tensor.size * keys.extent is not scores.tensor.size or not _reads_all_once(scores, [*owner.axes, keys]):
        return None
    return tensor.offset(at), substitute(body, dict.fromkeys(found, log_sum_exp_of(attention)))


def _reads_all_once(read: Expr, axes: Sequence[Expr]) -> bool:
    axes, read = split_axes([axis for axis in axes if axis in read.free], read)
    groups = [[axis for axis in axes if axis in position.free] for position in read.indices]
    is_in_order = (
        position is index.ravel(own, extents(own)) for position, own in zip(read.indices, groups, strict=True)
    )
    has_each_axis_once = len({axis for own in groups for axis in own}) == sum(map(len, groups))
    return (
        all(is_in_order)
        and has_each_axis_once
        and [index.product(extents(own)) for own in groups] == list(read.tensor.shape)
    )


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
    if attention is None or parts is None or parts.dot.dtype is not F32:
        return "its scores are not a sum in f32 over queries and keys"
    if estimate(parts.queries_and_batch(axes)[0].extent) < FEWEST_QUERIES and not pages_of(attention):
        return f"it has fewer than {FEWEST_QUERIES} queries"
    deepest = deepest_head([without_casts(x).dtype for x in (parts.query, parts.key, parts.value)])
    if not all(
        0 < (depth.value or 0) <= deepest for depth in (extent_of(parts.dot), index.product(extents(parts.depth)))
    ):
        return f"its heads must have a static depth of at most {deepest}"
    return None
