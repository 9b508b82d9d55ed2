"""Layers of decoders that carry a state of fixed size from call to call: short convolutions and linear attention."""

import operator

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx import layers
from tilecast.frontends.onnx.contrib import heads
from tilecast.frontends.onnx.contrib.fused import biased
from tilecast.frontends.onnx.contrib.schema import Floats, Scales, last_extent, refuse, shaped
from tilecast.frontends.onnx.operators import one_of
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr
from tilecast.ir.graph.recording import require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.linalg import share_heads
from tilecast.ops.reductions import widened

CONVERTERS = Converters()


@CONVERTERS.of("CausalConvWithState")
def _causal_conv(
    x: Floats,
    weight: Floats,
    bias: Floats | None = None,
    past: Floats | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> list[Tensor]:
    refuse(state_window=state_window, **{f"ndim={ndim}": ndim != 1})
    is_plain = one_of(activation, ("none", "silu", "swish"), "activation") == "none"
    time = 1 if channels_last else 2
    batch, channels, length = ops.swap_axes(shaped(x, "the input", None, None, None), time, 2).shape
    taps = shaped(weight, "the weights", channels, 1, None).shape[2]
    (kept,) = ops.checked_shape([(taps - 1) * dilation])
    shape = ops.replaced(x.shape, time, kept)
    whole = ops.concatenate([shaped(past, "the state", *shape) or ops.full(shape, 0, x.dtype), x], time)
    if channels.value is None:
        raise InputError("the number of channels must be static")
    y = layers.convolve(ops.swap_axes(whole, time, 2), weight, bias, dilations=[dilation], group=channels.value)
    y = shaped(y if is_plain else ops.elementwise(f.silu, y), "the result", batch, channels, length)
    return [ops.swap_axes(y, time, 2), ops.narrow(whole, time, length, kept)]


@CONVERTERS.of("LinearAttention")
def _linear_attention(
    query: Floats,
    key: Floats,
    value: Floats,
    past: Scales | None = None,
    decay: Floats | None = None,
    beta: Floats | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> list[Tensor]:
    """Token by token, each head's matrix decays, learns a key's value or its error, and answers a query."""
    refuse(state_window=state_window)
    one_of(update_rule, ("linear", "gated", "delta", "gated_delta"), "update rule")
    if ("gated" in update_rule and decay is None) or ("delta" in update_rule and beta is None):
        raise InputError(f"the rule '{update_rule}' lacks its decay or its beta")
    queries = heads.split_heads(widened(query), q_num_heads)
    batch, _, length, depth = queries.shape
    values = heads.split_heads(widened(shaped(value, "the values", batch, length, None)), kv_num_heads)
    key_heads = (last_extent(key, "the keys") // depth).value or kv_num_heads
    keys = heads.split_heads(widened(shaped(key, "the keys", batch, length, key_heads * depth)), key_heads)
    keys = share_heads(keys, values.shape[1])
    count = f.maximum(queries.shape[1], values.shape[1])
    queries = share_heads(queries, count)
    shape = batch, kv_num_heads, depth, values.shape[3]
    first = (
        ops.full(shape, 0, values.dtype) if past is None else ops.cast(shaped(past, "the state", *shape), values.dtype)
    )
    factors = rates = None
    if decay is not None and "gated" in update_rule:
        logs = heads.split_heads(widened(shaped(decay, "the decay", batch, length, None)), kv_num_heads)
        require(logs.shape[3].eq(1) | logs.shape[3].eq(depth), "{} decays cannot serve {} keys", logs.shape[3], depth)
        factors = ops.elementwise(f.exp, logs)
    if beta is not None and "delta" in update_rule:
        rates = heads.split_heads(ops.broadcast_to(widened(beta), [batch, length, kv_num_heads]), kv_num_heads)

    def answer(matrices: Tensor, question: Tensor) -> Tensor:
        return ops.reduce("sum", ops.elementwise(operator.mul, matrices, ops.unsqueeze(question, 3)), [2])

    def step(time: Expr, state: Tensor) -> list[Tensor]:
        q, k, v = (ops.pick(x, 2, time) for x in (queries, keys, values))
        if factors is not None:
            state = ops.elementwise(operator.mul, state, ops.unsqueeze(ops.pick(factors, 2, time), 3))
        if rates is not None:
            v = ops.elementwise(
                lambda rate, new, old: rate * (new - old), ops.pick(rates, 2, time), v, answer(state, k)
            )
        state = ops.elementwise(lambda old, a, b: old + a * b, state, ops.unsqueeze(k, 3), ops.unsqueeze(v, 2))
        return [state, answer(share_heads(state, count), q)]

    last, rows = ops.scan(length, [first], step)
    factor = scale or f.rsqrt(depth.to(rows.dtype))
    y = ops.elementwise(lambda v: v * factor, ops.flatten(ops.swap_axes(rows, 0, 1), 2))
    return [ops.cast(y, query.dtype), ops.cast(last, (past or query).dtype)]


@CONVERTERS.of("LinearAttentionGate")
def _linear_attention_gate(a: Floats, bias: Scales, decay_scale: Scales, b: Floats | None = None) -> list[Tensor]:
    scales = ops.cast(shaped(decay_scale, "the decay's scale", last_extent(a, "the input")), a.dtype.widened)
    decay = ops.cast(ops.elementwise(lambda v, scale: f.softplus(v) * scale, biased(a, bias), scales), a.dtype)
    return [decay] if b is None else [decay, ops.elementwise(f.sigmoid, b)]
