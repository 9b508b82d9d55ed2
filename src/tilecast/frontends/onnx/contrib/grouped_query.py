"""GroupQueryAttention: rotation, the update of a cache, and causal attention, for rows of different lengths.

`present` is as long as `past` or as the longest row, whichever is more. That covers a cache that grows with each call
and a buffer of full length. It is one scatter into `past`, and attention reads only `present`, so it can be in place.
Tokens past a row's end get no weight, but within the total length their values must be finite.
"""

import math
import operator
from dataclasses import dataclass

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx.contrib import heads
from tilecast.frontends.onnx.contrib.rotary import angles_at, counted_from, rotated
from tilecast.frontends.onnx.contrib.schema import Floats, Integers, part_of, refuse, shaped, size_in
from tilecast.frontends.program import Converters
from tilecast.ir.expr import TRUE, Expr, index
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import I64, INDEX

CONVERTERS = Converters()


def _in_heads(query: Tensor, key: Tensor | None, value: Tensor | None, count: int, shared: int) -> list[Tensor]:
    if min(count, shared) <= 0 or count % shared:
        raise InputError(f"{count} query heads cannot share {shared} key heads")
    if key is None and value is None:
        return ops.split(heads.split_heads(query, count + 2 * shared), 1, [count, shared, shared])
    if key is None or value is None:
        raise InputError("keys and values must come together")
    batch, length, width = shaped(query, "the queries", None, None, None).shape
    narrow = shared * part_of(width, count, "heads")
    pair = shaped(key, "the keys", batch, length, narrow), shaped(value, "the values", batch, length, narrow)
    return [heads.split_heads(query, count), *(heads.split_heads(x, shared) for x in pair)]


@dataclass(frozen=True)
class _Rows:
    """Where each row of the batch stands. These are vectors of i64."""

    starts: Tensor  # The position of its first new token.
    ends: Tensor  # That after its last token that is not padding.

    @classmethod
    def of(cls, lasts: Tensor, counts: Tensor, total: Expr) -> "_Rows":
        ends = ops.elementwise(lambda last: last.to(I64) + 1, lasts)
        ops.require_all(
            ops.elementwise(lambda end: (end > 0) & (end <= total.to(I64)), ends),
            "seqlens_k must be from 0 to the total length less 1",
        )
        return cls(ops.elementwise(lambda end, count: f.relu(end - count.to(I64)), ends, counts), ends)

    def without(self, evicted: Tensor) -> "_Rows":
        return _Rows(*(ops.elementwise(operator.sub, each, evicted) for each in (self.starts, self.ends)))

    def positions(self, given: Tensor | None, length: Expr, is_prompt: Expr) -> Tensor:
        """Of a prompt's positions, ONNX Runtime reads only the very first."""
        if given is None:
            return counted_from(self.starts, length)
        own = ops.cast(shaped(given, "the positions", self.starts.shape[0], length), I64)
        return compute(own.shape, lambda row, token: f.select(is_prompt, own[0, 0] + token.to(I64), own[row, token]))

    def appended(self, past: Tensor, new: Tensor, length: Expr) -> Tensor:
        padded = compute(ops.replaced(new.shape, 2, length), lambda *i: ops.padded_element(past, i))
        return heads.written(padded, new, lambda row: self.starts[row].to(INDEX))

    def masked(self, scores: Tensor, is_causal: int, window: int, fill: float) -> Tensor:
        def is_seen(row: Expr, query: Expr, key: Expr) -> Expr:
            distance = self.starts[row].to(INDEX) + query - key
            is_near = distance < window if window >= 0 else TRUE
            return (key < self.ends[row].to(INDEX)) & ((distance >= 0) & is_near if is_causal else TRUE)

        return heads.hidden_unless(is_seen, scores, fill)


def _evicted(counts: Tensor, capacity: Expr, window: int) -> Tensor:
    """How many of so many tokens a cache of fixed capacity has lost. They go in bunches that leave a whole window."""
    require((capacity >= window) & (window > 0), f"a cache of {{}} cannot hold a window of {window}", capacity)
    bunch = f.maximum(capacity - window + 1, 1)
    return ops.elementwise(lambda n: (index.ceildiv(f.relu(n.to(INDEX) - capacity), bunch) * bunch).to(I64), counts)


def _from_each(firsts: Tensor, x: Tensor, axis: int, length: Expr) -> Tensor:
    """A slice that begins at a place of its own for each row of the batch. Past the end the last element repeats."""

    def element(*i: Expr) -> Expr:
        return x[ops.replaced(i, axis, f.clamp(firsts[i[0]].to(INDEX) + i[axis], 0, x.shape[axis] - 1))]

    return compute(ops.replaced(x.shape, axis, length), element)


def _pasts(key: Tensor | None, value: Tensor | None, new: Tensor) -> list[Tensor]:
    batch, count, _, depth = new.shape
    if key is None and value is None:
        return [ops.full([batch, count, 0, depth], 0, new.dtype)] * 2
    if key is None or value is None or not key.dtype is value.dtype is new.dtype:
        raise InputError(f"past keys and past values must come together, and be of type {new.dtype}")
    shaped(value, "the past values", *shaped(key, "the past keys", batch, count, None, depth).shape)
    for past in key, value:
        heads.compare_with_other_layers(past)
    return [key, value]


def _normalised(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return x if weight is None else ops.rms_norm(x, [3], shaped(weight, "a norm's weight", x.shape[3]), epsilon)


def _beside_sinks(x: Tensor, scores: Tensor, sinks: Tensor) -> Tensor:
    """A sink is a further score in each softmax of its head, with no value."""
    sinks = ops.cast(ops.unsqueeze(shaped(sinks, "head_sink", x.shape[1]), 1, 2), x.dtype)
    sums = ops.log_sum_exp(scores, [3], keepdims=True)
    return ops.elementwise(lambda v, own, sink: v * f.sigmoid(own - sink), x, sums, sinks)


@CONVERTERS.of("GroupQueryAttention")
def _group_query_attention(
    query: Floats,
    key: Floats | None = None,
    value: Floats | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    seqlens_k: Integers | None = None,
    total_sequence_length: Integers | None = None,
    cosines: Floats | None = None,
    sines: Floats | None = None,
    position_ids: Integers | None = None,
    attention_bias: Floats | None = None,
    head_sink: Floats | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Floats | None = None,
    k_norm_weight: Floats | None = None,
    query_seqlens: Integers | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Tensor]:
    refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    if seqlens_k is None or total_sequence_length is None:
        raise InputError("it needs the inputs seqlens_k and total_sequence_length")
    query, key, value = _in_heads(query, key, value, num_heads, kv_num_heads)
    batch, _, length, _ = query.shape
    pasts = _pasts(past_key, past_value, key)
    capacity = pasts[0].shape[2]
    (total,) = ops.checked_shape([size_in(total_sequence_length, "the total length")])
    counts = shaped(query_seqlens, "query_seqlens", batch) or ops.full([], length, I64)
    rows = _Rows.of(ops.reshape(seqlens_k, [batch]), counts, total)
    bias = shaped(attention_bias, "the attention bias", None, None, length, None)
    if bias is not None:
        require(bias.shape[3] >= total, "a bias for {} keys cannot serve {}", bias.shape[3], total)

    query = _normalised(query, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    key = _normalised(key, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cosines is None or sines is None:
            raise InputError("do_rotary needs the tables of cosines and sines")
        angles = angles_at(rows.positions(position_ids, length, length.eq(total)), cosines, sines)
        query, key = (rotated(x, angles, rotary_interleaved) for x in (query, key))

    if sliding_window_cache:  # Attention reads a longer copy, of which the last part is kept.
        before, after = (_evicted(each, capacity, local_window_size) for each in (rows.starts, rows.ends))
        rows = rows.without(before)
        caches = [rows.appended(past, new, capacity + length) for past, new in zip(pasts, (key, value), strict=True)]
        presents = [_from_each(ops.elementwise(operator.sub, after, before), cache, 2, capacity) for cache in caches]
        (seen,) = ops.checked_shape([f.minimum(total, capacity + length)])
        bias = bias and _from_each(before, ops.broadcast_to(bias, [batch, *bias.shape[1:]]), 3, seen)
    else:
        is_held = ops.elementwise(lambda start: start <= capacity.to(I64), rows.starts)
        ops.require_all(is_held, "seqlens_k must not count more earlier tokens than the past holds")
        (longest,) = ops.checked_shape([f.maximum(capacity, total)])
        presents = caches = [rows.appended(past, new, longest) for past, new in zip(pasts, (key, value), strict=True)]
        seen = total
    keys, values = (ops.narrow(cache, 2, 0, seen) for cache in caches)

    scores = heads.scores_of(query, keys, scale)
    if softcap > 0:
        scores = ops.elementwise(lambda v: softcap * f.tanh(v * (1 / softcap)), scores)
    scores = heads.with_bias(scores, bias and ops.narrow(bias, 3, 0, seen))
    masked = rows.masked(scores, causal, local_window_size, -math.inf)
    weights = ops.softmax(masked, -1, zero_if_masked=True)
    y = heads.averaged(weights, values)
    if head_sink is not None or smooth_softmax == 1:
        sinks = head_sink or ops.full([num_heads], 0, y.dtype)
        y, weights = (_beside_sinks(x, masked, sinks) for x in (y, weights))
    shown = {1: [rows.masked(scores, causal, local_window_size, 0)], 2: [weights]}.get(qk_output, [])
    return [ops.cast(x, query.dtype) for x in (heads.merged(y), *presents, *shown)]
