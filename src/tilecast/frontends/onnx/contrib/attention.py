"""Attention with a key and a value for each head: with its projections, without them, and quantised."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx.contrib import heads
from tilecast.frontends.onnx.contrib.fused import biased
from tilecast.frontends.onnx.contrib.integers import columns_of, real
from tilecast.frontends.onnx.contrib.schema import Bytes, Floats, Integers, Ints, part_of, refuse, shaped, size_in
from tilecast.frontends.program import Converters
from tilecast.ir.expr import ZERO, Expr, Size
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import INDEX

CONVERTERS = Converters()
MASK_FILTER_VALUE = -10000.0
_LEAST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class _Cache:
    present: Tensor
    seen: Tensor  # The part of it that holds tokens.
    earlier: Expr  # How many came before this call.

    @classmethod
    def of(cls, past: Tensor | None, new: Tensor, past_length: Tensor | None) -> "_Cache":
        """With a length, the past is a buffer that has room for the new tokens."""
        if past is None:
            return cls(new, new, ZERO)
        batch, count, length, depth = new.shape
        heads.compare_with_other_layers(past)
        past = shaped(past, "the past", batch, count, None, depth)
        if past_length is None:
            present = ops.concatenate([past, new], 2)
            return cls(present, present, past.shape[2])
        earlier = size_in(past_length, "the length of the past")
        fits = (earlier >= 0) & (earlier + length <= past.shape[2])
        require(fits, "{} tokens after {} do not fit a cache of {}", length, earlier, past.shape[2])
        present = heads.written(past, new, lambda _: earlier)
        return cls(present, ops.narrow(present, 2, 0, ops.checked_shape([earlier + length])[0]), earlier)


def _kept(mask: Tensor, batch: Expr, queries: Expr, keys: Expr) -> Tensor:
    """Whether each key counts, from any form of mask. It broadcasts against the scores."""
    if mask.rank == 1:
        count = mask.shape[0]
        is_known_form = count.eq(batch) | count.eq(2 * batch) | count.eq(3 * batch + 2)
        require(is_known_form, "a mask of {} lengths does not fit a batch of {}", count, batch)

        def is_within(row: Expr, head: Expr, query: Expr, key: Expr) -> Expr:
            start = mask.element([batch + row], count.eq(2 * batch))
            return (key >= start.to(INDEX)) & (key < mask[row].to(INDEX))

        return compute([batch, 1, 1, keys], is_within)
    if mask.rank == 2:
        flags = ops.unsqueeze(ops.broadcast_to(mask, [batch, keys]), 1, 2)
    else:
        flags = ops.unsqueeze(shaped(mask, "the mask", batch, queries, keys), 1)
    return ops.elementwise(lambda flag: flag > 0, flags)


@dataclass(frozen=True)
class _Scoring:
    mask: Tensor | None
    bias: Tensor | None
    mask_filter_value: float
    scale: float
    unidirectional: int

    def attend(self, query: Tensor, keys: _Cache, values: _Cache) -> tuple[Tensor, Tensor]:
        """The result, and the scores."""
        scores = heads.with_bias(heads.scores_of(query, keys.seen, self.scale), self.bias)
        batch, _, queries, total = scores.shape
        if self.mask is not None:
            kept = _kept(self.mask, batch, queries, total)
            added = ops.elementwise(
                lambda keep: f.select(keep, ops.as_value(0, scores.dtype), self.mask_filter_value), kept
            )
            scores = ops.elementwise(operator.add, scores, added)
        if self.unidirectional:
            has_more_keys = total.ne(keys.earlier + queries)  # ONNX Runtime lets the last query see those too.
            scores = heads.hidden_unless(
                lambda _, q, k: (k <= keys.earlier + q) | (has_more_keys & q.eq(queries - 1)), scores, _LEAST
            )
        result = heads.averaged(ops.softmax(scores, -1), values.seen)
        return ops.cast(heads.merged(result), query.dtype), ops.cast(scores, query.dtype)


@CONVERTERS.of("Attention")
def _attention(
    x: Floats,
    weights: Floats,
    bias: Floats | None = None,
    mask: Integers | None = None,
    past: Floats | None = None,
    attention_bias: Floats | None = None,
    past_length: Integers | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = MASK_FILTER_VALUE,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> list[Tensor]:
    refuse(do_rotary=do_rotary)
    ops.require_rank(x, 3, "the input")
    width = shaped(weights, "the weights", None, None).shape[1]
    widths: Sequence[Size] = qkv_hidden_sizes or [part_of(width, 3, "projections")] * 3
    if len(widths) != 3:
        raise InputError(f"it needs 3 hidden sizes, but has {len(widths)}")
    if past_present_share_buffer and past_length is None:
        raise InputError("a shared buffer needs the length of the past")
    projected = ops.matmul(x, weights, shaped(bias, "the bias", width))
    query, *new = (heads.split_heads(part, num_heads) for part in ops.split(projected, 2, widths))
    past = shaped(past, "the past", 2, None, None, None, None)
    length = past_length if past_present_share_buffer else None
    caches = [_Cache.of(past and ops.pick(past, 0, n), rows, length) for n, rows in enumerate(new)]
    if outputs > 1:  # Read from the one tensor that is stored anyway.
        present = ops.stack([cache.present for cache in caches], 0)
        kept = [ops.pick(present, 0, n) for n in range(2)]
        caches = [_Cache(x, ops.narrow(x, 2, 0, c.seen.shape[2]), c.earlier) for x, c in zip(kept, caches, strict=True)]
    y, _ = _Scoring(mask, attention_bias, mask_filter_value, scale, unidirectional).attend(query, *caches)
    return [y, present] if outputs > 1 else [y]


@CONVERTERS.of("QAttention")
def _quantized_attention(
    x: Bytes,
    weights: Bytes,
    bias: Floats,
    x_scale: Floats,
    weight_scale: Floats,
    mask: Integers | None = None,
    x_zero: Bytes | None = None,
    weight_zero: Bytes | None = None,
    past: Floats | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = MASK_FILTER_VALUE,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> list[Tensor]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    results = _attention(
        real(x, x_scale, x_zero),
        columns_of(weights, weight_scale, weight_zero),
        bias,
        mask,
        past and ops.cast(past, past.dtype.widened),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
        outputs=outputs,
    )
    return [ops.cast(result, bias.dtype) for result in results]


def _unpacked(query: Tensor, key: Tensor | None, value: Tensor | None, count: int) -> list[Tensor]:
    """Each with its heads side by side, or else keys and values that are laid out as a cache is."""
    if key is not None and value is not None:
        return [query, key, value]
    parts = 3 if key is None else 2
    packed = shaped(key or query, "the packed input", None, None, count, parts, None)
    return [*([] if key is None else [query]), *(ops.flatten(ops.pick(packed, 3, n), 2) for n in range(parts))]


def _from_beams(cache: _Cache, beams: Tensor) -> _Cache:
    """Each earlier token comes from the row of the beam that made it."""
    batch, count, length, depth = cache.seen.shape
    groups, width, known = shaped(beams, "the cache's indirection", None, None, None).shape
    require((groups * width).eq(batch), "{} times {} beams do not make a batch of {}", groups, width, batch)
    require(known >= cache.earlier, "the beams of {} tokens are known, but there are {}", known, cache.earlier)

    def source(row: Expr, token: Expr) -> Expr:
        is_earlier = token < cache.earlier
        beam = beams.element([row // width, row % width, token], is_earlier)
        return f.select(is_earlier, (row // width * width).to(beam.dtype) + beam, row.to(beam.dtype))

    rows = ops.broadcast_to(ops.unsqueeze(compute([batch, length], source), 1, 3), [batch, count, length, 1])
    _, place = ops.along_axis(cache.seen, rows, 0, negative_wraps=False)
    seen = compute([batch, count, length, depth], lambda *i: cache.seen[[*place([*i[:3], ZERO])[:3], i[3]]])
    return _Cache(cache.present, seen, cache.earlier)


@CONVERTERS.of("MultiHeadAttention")
def _multi_head_attention(
    query: Floats,
    key: Floats | None = None,
    value: Floats | None = None,
    bias: Floats | None = None,
    mask: Integers | None = None,
    attention_bias: Floats | None = None,
    past_key: Floats | None = None,
    past_value: Floats | None = None,
    past_length: Integers | None = None,
    beams: Integers | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    if (past_key is None) != (past_value is None):
        raise InputError("past keys and past values must come together")
    parts = _unpacked(query, key, value, num_heads)
    ops.require_rank(parts[0], 3, "the queries")
    widths = [part.shape[2] if part.rank == 3 else parts[0].shape[2] for part in parts]
    biases = [None] * 3 if bias is None else ops.split(shaped(bias, "the bias", None), 0, widths)
    query, key, value = (
        part if part.rank == 4 else heads.split_heads(ops.cast(biased(part, own), part.dtype), num_heads)
        for part, own in zip(parts, biases, strict=True)
    )
    key = shaped(key, "the keys", query.shape[0], num_heads, None, query.shape[3])
    value = shaped(value, "the values", *key.shape[:3], None)
    keys = _Cache.of(past_key, key, past_length)
    values = _Cache.of(
        past_key and shaped(past_value, "the past values", None, None, past_key.shape[2], None), value, past_length
    )
    if beams is not None:
        keys = _from_beams(keys, beams)
        values = _from_beams(values, beams)
    y, scores = _Scoring(mask, attention_bias, mask_filter_value, scale, unidirectional).attend(query, keys, values)
    return [y, keys.present, values.present, scores]
