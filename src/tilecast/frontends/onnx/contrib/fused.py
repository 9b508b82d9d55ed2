"""Activations, and the products and convolutions that ONNX Runtime has fused them into."""

import operator
from collections.abc import Callable, Sequence

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx import layers
from tilecast.frontends.onnx.activations import activation_named
from tilecast.frontends.onnx.contrib.schema import Floats, Ints, Scales, last_extent, part_of, refuse, shaped
from tilecast.frontends.onnx.operators import single
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.reductions import widened

CONVERTERS = Converters()


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    """In the widened type, with a bias for the last axis."""
    if bias is None:
        return widened(x)
    bias = shaped(bias, "the bias", last_extent(x, "the input"))
    return ops.elementwise(operator.add, widened(x), ops.cast(bias, x.dtype.widened))


def halves(x: Tensor) -> list[Tensor]:
    return ops.split(x, -1, [part_of(last_extent(x, "the input"), 2, "halves")] * 2)


def channels_moved(x: Tensor, are_last: int, layer: Callable[[Tensor], Tensor]) -> Tensor:
    """Run a layer that takes [batch, channels, *space]."""
    if x.rank < 3:
        raise InputError(f"the input must have 3 dimensions or more, but has {x.rank}")
    return ops.move_axis(layer(ops.move_axis(x, -1, 1)), 1, -1) if are_last else layer(x)


def swiglu(gate: Expr, up: Expr, alpha: float, beta: float, limit: float | None) -> Expr:
    if limit is not None:
        gate = f.minimum(gate, limit)
        up = f.clamp(up, -limit, limit)
    return gate * f.sigmoid(gate * alpha) * (up + beta)


@CONVERTERS.of("Gelu", "BiasGelu")
def _gelu(x: Floats, bias: Floats | None = None) -> Tensor:
    return ops.cast(ops.elementwise(f.gelu, biased(x, bias)), x.dtype)


@CONVERTERS.of("FastGelu")
def _fast_gelu(x: Floats, bias: Floats | None = None) -> Tensor:
    return ops.cast(ops.elementwise(lambda v: f.gelu(v, "tanh"), biased(x, bias)), x.dtype)


@CONVERTERS.of("QuickGelu")
def _quick_gelu(x: Floats, *, alpha: float = 1.702) -> Tensor:
    return ops.elementwise(lambda v: v * f.sigmoid(v * alpha), x)


@CONVERTERS.of("ScaledSiLU")
def _scaled_silu(x: Floats, scale: Scales | None = None, *, alpha: float = 1.0) -> Tensor:
    factor = alpha if scale is None else single(scale).to(x.dtype.widened)
    return ops.elementwise(f.silu, ops.elementwise(lambda v: v * factor, x))


@CONVERTERS.of("BiasSplitGelu")
def _bias_split_gelu(x: Floats, bias: Floats) -> Tensor:
    return ops.cast(ops.elementwise(lambda up, gate: up * f.gelu(gate), *halves(biased(x, bias))), x.dtype)


@CONVERTERS.of("SwiGLU")
def _swiglu(
    gate: Floats,
    up: Floats | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    limit: float = 0.0,
    round_activation: int = 0,
) -> Tensor:
    """It is rounded once, whatever `round_activation` says."""
    pair = halves(gate) if up is None else [gate, shaped(up, "up", *gate.shape)]
    return ops.elementwise(lambda a, b: swiglu(a, b, activation_alpha, activation_beta, max(limit, 0) or None), *pair)


@CONVERTERS.of("BiasAdd")
def _bias_add(x: Floats, bias: Floats, skip: Floats) -> Tensor:
    return ops.elementwise(operator.add, biased(x, bias), shaped(skip, "the skip", *x.shape))


@CONVERTERS.of("GatedAdd")
def _gated_add(x: Floats, y: Floats, gate: Floats, gate_weight: Floats | None = None) -> Tensor:
    refuse(gate_weight=gate_weight)
    gated = ops.elementwise(operator.mul, shaped(y, "Y", *x.shape), shaped(gate, "the gate", *x.shape[:-1], 1))
    return ops.elementwise(operator.add, x, gated)


@CONVERTERS.of("BiasSoftmax")
def _bias_softmax(x: Floats, bias: Floats, *, is_inner_broadcast: int, axis: int = 1) -> Tensor:
    """The rows of the bias take turns, or else each serves a run of rows."""
    rows = ops.flatten(ops.unsqueeze(x, 0), ops.normalize_axis(axis, x.rank) + 1)
    biases = ops.reshape(bias, [-1, last_extent(rows, "the input")])
    count, length = biases.shape
    groups = ops.reshape(rows, [count, -1, length] if is_inner_broadcast else [-1, count, length])
    scores = ops.elementwise(
        operator.add, widened(groups), widened(ops.unsqueeze(biases, int(bool(is_inner_broadcast))))
    )
    return ops.reshape(ops.cast(ops.softmax(scores, -1), x.dtype), x.shape)


def _activated(x: Tensor, name: str, parameters: Sequence[float | None]) -> Tensor:
    given = (number for number in parameters if number is not None)
    return ops.elementwise(activation_named(name, given, given), x) if name else x


def _transposed(x: Tensor, matrices: int, batch: int) -> Tensor:
    if x.rank < 2:
        return x
    x = ops.move_axis(x, 0, -2) if batch else x
    return ops.swap_axes(x, -2, -1) if matrices else x


@CONVERTERS.of("FusedMatMul", "TransposeMatMul")
def _fused_matmul(
    a: Floats,
    b: Floats,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    return ops.matmul(_transposed(a, transA, transBatchA), _transposed(b, transB, transBatchB), alpha=alpha)


@CONVERTERS.of("FusedGemm")
def _fused_gemm(
    a: Floats,
    b: Floats,
    c: Floats | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = layers.CONVERTERS["Gemm"](a, b, c, alpha, beta, transA, transB)
    return _activated(product, activation, [activation_alpha, activation_beta, activation_gamma])


@CONVERTERS.of("GemmFastGelu")
def _gemm_fast_gelu(x: Floats, weight: Floats, bias: Floats | None = None) -> Tensor:
    return _fast_gelu(ops.matmul(x, weight), bias)


@CONVERTERS.of("FusedConv")
def _fused_conv(
    x: Floats,
    weight: Floats,
    bias: Floats | None = None,
    addend: Floats | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    y = layers.convolve(x, weight, bias, auto_pad, dilations, group, kernel_shape, pads, strides)
    if addend is not None:
        y = ops.elementwise(operator.add, y, shaped(addend, "Z", *y.shape))
    return _activated(y, activation, activation_params)


@CONVERTERS.of("NhwcConv")
def _channels_last_conv(
    x: Floats,
    weight: Floats,
    bias: Floats | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    filters = ops.move_axis(weight, -1, 1)
    options = auto_pad, dilations, group, kernel_shape, pads, strides
    return channels_moved(x, True, lambda image: layers.convolve(image, filters, bias, *options))
