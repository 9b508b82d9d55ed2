"""Norms, with the sums and lookups before them."""

import operator
from collections.abc import Sequence
from functools import reduce

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx.contrib.fused import biased, channels_moved
from tilecast.frontends.onnx.contrib.schema import Floats, Integers, Scales, last_extent, part_of, shaped
from tilecast.frontends.onnx.operators import one_of
from tilecast.frontends.program import Converters
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.reductions import widened
from tilecast.support.dtypes import F32, I32

CONVERTERS = Converters()
EPSILON = 1e-12


def _sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    """In the widened type. The skip may lack the batch."""
    if skip.rank == x.rank == 3 and skip.shape[0].value == 1:
        skip = ops.squeeze(skip, 0)
    skip = shaped(skip, "the skip", *x.shape[-skip.rank :])
    return biased(ops.elementwise(operator.add, widened(x), widened(skip)), bias)


@CONVERTERS.of("SkipLayerNormalization")
def _skip_layer_norm(
    x: Floats,
    skip: Floats,
    gamma: Floats,
    beta: Floats | None = None,
    bias: Floats | None = None,
    *,
    epsilon: float = EPSILON,
) -> list[Tensor]:
    width = last_extent(x, "the input")
    total = _sum(x, skip, bias)
    y = ops.layer_norm(total, [-1], shaped(gamma, "gamma", width), shaped(beta, "beta", width), epsilon)
    statistics = [ops.cast(each, F32) for each in ops.moments(total, [-1], epsilon)]
    return [ops.cast(y, x.dtype), *statistics, ops.cast(total, x.dtype)]


@CONVERTERS.of("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Floats, skip: Floats, gamma: Floats, bias: Floats | None = None, *, epsilon: float = EPSILON
) -> list[Tensor]:
    gamma = shaped(gamma, "gamma", last_extent(x, "the input"))
    total = _sum(x, skip, bias)
    power = ops.mean(ops.elementwise(lambda v: v * v, total), [-1], keepdims=True)
    inverse = ops.elementwise(lambda v: f.rsqrt(v + epsilon).to(F32), power)
    y = ops.rms_norm(total, [-1], gamma, epsilon)
    return [ops.cast(y, x.dtype), ops.full(inverse.shape, 0, F32), inverse, ops.cast(total, x.dtype)]


@CONVERTERS.of("GatedRMSNorm")
def _gated_rms_norm(
    x: Floats, scale: Floats, gate: Floats, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    gating = f.sigmoid if one_of(activation, ("silu", "swish", "sigmoid"), "activation") == "sigmoid" else f.silu
    (width,) = shaped(scale, "the scale", None).shape
    heads = ops.reshape(widened(x), [*x.shape[:-1], last_extent(x, "the input") // width, width])
    normal = ops.reshape(ops.rms_norm(heads, [-1], scale, epsilon), x.shape)
    return ops.elementwise(lambda v, z: v * gating(z), normal, shaped(gate, "the gate", *x.shape))


@CONVERTERS.of("EmbedLayerNormalization")
def embed_layer_norm(
    ids: Integers,
    segment_ids: Integers | None = None,
    words: Floats | None = None,
    positions: Floats | None = None,
    segments: Floats | None = None,
    gamma: Floats | None = None,
    beta: Floats | None = None,
    mask: Integers | None = None,
    position_ids: Integers | None = None,
    *,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,
) -> list[Tensor]:
    if words is None or positions is None or gamma is None or (segments is None) != (segment_ids is None):
        raise InputError("it needs tables of words and positions, gamma, and segments only together with their table")
    batch, length = shaped(ids, "the ids", None, None).shape
    width = shaped(words, "the table of words", None, None).shape[1]
    if position_ids is None:
        position_ids = ops.arange(0, length, 1, I32)
    lookups = [(words, ids), (positions, ops.broadcast_to(position_ids, ids.shape))]
    if segments is not None and segment_ids is not None:
        lookups.append((segments, shaped(segment_ids, "the segments", batch, length)))
    rows = [ops.take(shaped(table, "a table", None, width), at, 0, negative_wraps=False) for table, at in lookups]
    total = _added(rows)
    y = ops.layer_norm(total, [-1], shaped(gamma, "gamma", width), shaped(beta, "beta", width), epsilon)
    mask = shaped(mask, "the mask", batch, length) or ops.full(ids.shape, 0, I32)
    counts = ops.reduce("sum", ops.elementwise(lambda v: v.eq(1).to(I32), mask), [1])
    return [ops.cast(y, words.dtype), counts, ops.cast(total, words.dtype)]


def _added(terms: Sequence[Tensor]) -> Tensor:
    return ops.elementwise(lambda *values: reduce(operator.add, values), *map(widened, terms))


@CONVERTERS.of("GroupNorm")
def _group_norm(
    x: Floats,
    gamma: Scales,
    beta: Scales,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    def layer(image: Tensor) -> Tensor:
        channels = image.shape[1]
        part_of(channels, groups, "groups")
        return ops.group_norm(image, groups, shaped(gamma, "gamma", channels), shaped(beta, "beta", channels), epsilon)

    y = channels_moved(widened(x), channels_last, layer)
    return ops.cast(ops.elementwise(f.silu, y) if activation else y, x.dtype)


@CONVERTERS.of("SkipGroupNorm")
def _skip_group_norm(
    x: Floats,
    gamma: Scales,
    beta: Scales,
    skip: Floats,
    bias: Floats | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Tensor]:
    ops.require_rank(x, 4, "the input")
    space = (1, 2) if channels_last else (2, 3)
    terms = [skip] if bias is None else [skip, ops.unsqueeze(shaped(bias, "the bias", None), 0)]
    spread = [ops.broadcast_to(ops.unsqueeze(term, *space) if term.rank == 2 else term, x.shape) for term in terms]
    total = _added([x, *spread])
    y = _group_norm(
        total, gamma, beta, activation=activation, groups=groups, channels_last=channels_last, epsilon=epsilon
    )
    return [ops.cast(y, x.dtype), ops.cast(total, x.dtype)]
