"""Operations on 8-bit data. As in `quantized`, each is spelled as dequantising, the real operation, and quantising."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx import layers, quantized, recurrent
from tilecast.frontends.onnx.contrib.fused import biased, channels_moved
from tilecast.frontends.onnx.contrib.norms import EPSILON, embed_layer_norm
from tilecast.frontends.onnx.contrib.schema import Bytes, Codes, Flags, Floats, Integers, Ints, Scales, part_of, shaped
from tilecast.frontends.onnx.quantized import dequantize_linear, quantize_dynamically, quantize_linear
from tilecast.frontends.program import Converter, Converters
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import F32, I8, I32, U8, U32, DType

CONVERTERS = Converters()


def real(x: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    """In f32, from one scale and one zero point."""
    return dequantize_linear(x, _scale(scale), zero and ops.reshape(zero, []))


def columns_of(weights: Tensor, scale: Tensor, zero: Tensor | None, axis: int = -1) -> Tensor:
    """In f32, from a scale and a zero point for all weights or for each column."""
    return ops.broadcast_to(dequantize_linear(weights, ops.cast(scale, F32), zero, axis), weights.shape)


def _scale(scale: Tensor | None) -> Tensor:
    if scale is None or not scale.dtype.is_float:
        raise InputError("a scale is missing, or is no float")
    return ops.cast(ops.reshape(scale, []), F32)


def _rounded(y: Tensor, scale: Tensor | None, zero: Tensor | None, dtype: DType) -> Tensor:
    """`dtype` is that of the result if it has no zero point."""
    return ops.quantize(y, _scale(scale), ops.full([], 0, dtype) if zero is None else ops.reshape(zero, []))


def _rounded_to_bytes(x: Tensor) -> Tensor:
    return real(*quantize_dynamically(ops.cast(x, F32)))


@CONVERTERS.of("QuantizeLinear")
def _quantize(x: Floats, scale: Floats, zero: Codes | None = None, *, axis: int = 1) -> Tensor:
    return quantize_linear(x, scale, zero, axis)


@CONVERTERS.of("DequantizeLinear")
def _dequantize(x: Codes, scale: Floats, zero: Codes | None = None, *, axis: int = 1) -> Tensor:
    return dequantize_linear(x, scale, zero, axis)


@CONVERTERS.of("DynamicQuantizeMatMul")
def _dynamic_matmul(
    a: Floats, b: Bytes, b_scale: Floats, b_zero: Bytes | None = None, bias: Floats | None = None
) -> Tensor:
    return ops.cast(biased(ops.matmul(_rounded_to_bytes(a), columns_of(b, b_scale, b_zero)), bias), a.dtype)


@CONVERTERS.of("MatMulIntegerToFloat")
def _integer_matmul(
    a: Bytes,
    b: Bytes,
    a_scale: Floats,
    b_scale: Floats,
    a_zero: Bytes | None = None,
    b_zero: Bytes | None = None,
    bias: Floats | None = None,
) -> Tensor:
    """The scales only broadcast against the product, since ONNX Runtime's optimiser may swap them."""
    one = ops.full([], 1, F32)
    sums = ops.matmul(dequantize_linear(a, one, a_zero, -min(a.rank, 2)), columns_of(b, one, b_zero))
    scale = ops.elementwise(operator.mul, ops.cast(a_scale, F32), ops.cast(b_scale, F32))
    scale = ops.reshape(scale, []) if scale.size.value == 1 else scale
    return ops.cast(biased(ops.elementwise(operator.mul, sums, scale), bias), a_scale.dtype)


@CONVERTERS.of("QGemm")
def _gemm(
    a: Bytes,
    a_scale: Scales,
    a_zero: Bytes,
    b: Bytes,
    b_scale: Scales,
    b_zero: Bytes | None = None,
    c: Integers | None = None,
    y_scale: Scales | None = None,
    y_zero: Bytes | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    ops.require_rank(a, 2, "A")
    if c is not None:
        c = ops.elementwise(lambda v, x, w: v.to(F32) * (x * w), c, _scale(a_scale), ops.cast(b_scale, F32))
    weights = columns_of(b, b_scale, b_zero, 0 if transB else 1)
    y = layers.CONVERTERS["Gemm"](real(a, a_scale, a_zero), weights, c, alpha, alpha, transA, transB)
    return _rounded(y, y_scale, y_zero, a.dtype) if y_scale else y


@CONVERTERS.of("QLinearConv")
def _conv(
    x: Bytes,
    x_scale: Scales,
    x_zero: Bytes,
    w: Bytes,
    w_scale: Scales,
    w_zero: Bytes,
    y_scale: Scales,
    y_zero: Bytes,
    bias: Integers | None = None,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    others = x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias
    options = {"auto_pad": auto_pad, "dilations": dilations, "group": group, "pads": pads, "strides": strides}
    return channels_moved(x, channels_last, lambda x: quantized.CONVERTERS["QLinearConv"](x, *others, **options))


def _binary(formula: f.Formula) -> Converter:
    def convert(
        a: Bytes,
        a_scale: Scales,
        a_zero: Bytes | None = None,
        b: Bytes | None = None,
        b_scale: Scales | None = None,
        b_zero: Bytes | None = None,
        y_scale: Scales | None = None,
        y_zero: Bytes | None = None,
    ) -> Tensor:
        if b is None:
            raise InputError("its input B is missing")
        y = ops.elementwise(formula, real(a, a_scale, a_zero), real(b, b_scale, b_zero))
        return _rounded(y, y_scale, y_zero, a.dtype)

    return convert


CONVERTERS.update(QLinearAdd=_binary(operator.add), QLinearMul=_binary(operator.mul))


@CONVERTERS.of("QLinearLeakyRelu")
def _leaky_relu(
    x: Bytes,
    x_scale: Scales,
    x_zero: Bytes | None = None,
    y_scale: Scales | None = None,
    y_zero: Bytes | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    y = ops.elementwise(lambda v: f.leaky_relu(v, alpha), real(x, x_scale, x_zero))
    return _rounded(y, y_scale, y_zero, x.dtype)


@CONVERTERS.of("QLinearSigmoid")
def _sigmoid(
    x: Bytes, x_scale: Scales, x_zero: Bytes | None = None, y_scale: Scales | None = None, y_zero: Bytes | None = None
) -> Tensor:
    return _rounded(ops.elementwise(f.sigmoid, real(x, x_scale, x_zero)), y_scale, y_zero, x.dtype)


@CONVERTERS.of("QLinearSoftmax")
def _softmax(
    x: Bytes,
    x_scale: Scales,
    x_zero: Bytes | None = None,
    y_scale: Scales | None = None,
    y_zero: Bytes | None = None,
    *,
    axis: int = -1,
    **options: Any,
) -> Tensor:
    """Its attribute `opset` comes among the options, since a parameter of that name would get the domain's version."""
    if not isinstance(opset := options.get("opset"), int):
        raise InputError("the attribute 'opset' must be given, as an integer")
    y = layers.CONVERTERS["Softmax"](real(x, x_scale, x_zero), axis, opset=opset)
    return _rounded(y, y_scale, y_zero, x.dtype)


@CONVERTERS.of("QLinearGlobalAveragePool")
def _global_average_pool(
    x: Bytes, x_scale: Scales, x_zero: Bytes, y_scale: Scales, y_zero: Bytes, *, channels_last: int = 0
) -> Tensor:
    y = channels_moved(real(x, x_scale, x_zero), channels_last, layers.CONVERTERS["GlobalAveragePool"])
    return _rounded(y, y_scale, y_zero, x.dtype)


@CONVERTERS.of("QLinearAveragePool")
def _average_pool(
    x: Bytes,
    x_scale: Scales,
    x_zero: Bytes | None = None,
    y_scale: Scales | None = None,
    y_zero: Bytes | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    options = kernel_shape, auto_pad, ceil_mode, count_include_pad, None, pads, strides
    y = channels_moved(real(x, x_scale, x_zero), channels_last, lambda x: layers.CONVERTERS["AveragePool"](x, *options))
    return _rounded(y, y_scale, y_zero, x.dtype)


@CONVERTERS.of("NhwcMaxPool")
def _max_pool(
    x: Bytes,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    options = kernel_shape, auto_pad, ceil_mode, dilations, pads, 0, strides
    return channels_moved(x, True, lambda x: layers.CONVERTERS["MaxPool"](x, *options, outputs=1)[0])


@CONVERTERS.of("QLinearReduceMean")
def _mean(
    x: Bytes,
    x_scale: Scales,
    x_zero: Bytes | None = None,
    y_scale: Scales | None = None,
    y_zero: Bytes | None = None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Tensor:
    return _rounded(ops.mean(real(x, x_scale, x_zero), axes, bool(keepdims)), y_scale, y_zero, x.dtype)


@CONVERTERS.of("QLinearWhere")
def _where(
    condition: Flags,
    a: Bytes,
    a_scale: Scales,
    a_zero: Bytes,
    b: Bytes,
    b_scale: Scales,
    b_zero: Bytes,
    y_scale: Scales,
    y_zero: Bytes,
) -> Tensor:
    y = ops.elementwise(f.select, condition, real(a, a_scale, a_zero), real(b, b_scale, b_zero))
    return _rounded(y, y_scale, y_zero, a.dtype)


@CONVERTERS.of("QLinearConcat")
def _concat(y_scale: Scales, y_zero: Bytes, *inputs: Tensor | None, axis: int) -> Tensor:
    parts = []
    for x, *parameters in itertools.batched(inputs, 3):
        if x is None or x.dtype not in (I8, U8) or not x.rank or len(parameters) < 2:
            raise InputError("each tensor must hold integers of 8 bits, and be followed by a scale and a zero point")
        parts.append(_rounded(real(x, *parameters), y_scale, y_zero, x.dtype))
    if not parts:
        raise InputError("there is nothing to concatenate")
    return ops.concatenate(parts, axis)


@CONVERTERS.of("MatMulInteger16")
def _wide_integer_matmul(a: Codes, b: Codes) -> Tensor:
    y = ops.matmul(ops.cast(a, I32), ops.cast(b, I32))
    return ops.cast(y, U32) if a.dtype.kind == b.dtype.kind == "unsigned" else y


@CONVERTERS.of("QEmbedLayerNormalization")
def _embed_layer_norm(
    ids: Integers,
    segment_ids: Integers | None = None,
    words: Bytes | None = None,
    positions: Bytes | None = None,
    segments: Bytes | None = None,
    gamma: Bytes | None = None,
    beta: Bytes | None = None,
    mask: Integers | None = None,
    *parameters: Tensor | None,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,
) -> list[Tensor]:
    if len(parameters) != 10:
        raise InputError("it needs 5 scales and 5 zero points after its mask")
    given = zip((words, positions, segments, gamma, beta), parameters[:5], parameters[5:], strict=True)
    words, positions, segments, gamma, beta = (x and real(x, scale, zero) for x, scale, zero in given)
    return embed_layer_norm(ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon)[:2]


@CONVERTERS.of("DynamicQuantizeLSTM")
def _lstm(
    x: Floats,
    w: Bytes,
    r: Bytes,
    bias: Floats | None = None,
    lengths: Integers | None = None,
    hidden: Floats | None = None,
    memory: Floats | None = None,
    peepholes: Floats | None = None,
    w_scale: Floats | None = None,
    w_zero: Bytes | None = None,
    r_scale: Floats | None = None,
    r_zero: Bytes | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
) -> list[Tensor]:
    """The whole input is quantised at once, and the hidden state at each step."""
    _, batch, width = shaped(x, "the input", None, None, None).shape
    ways = 2 if direction == "bidirectional" else 1
    gates = shaped(r, "R", ways, None, None).shape[2]
    size = part_of(gates, 4, "gates")

    def weights(codes: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
        if scale is None or zero is None:
            raise InputError("its weights need scales and zero points")
        scale, zero = (ops.reshape(each, [ways, 1, -1]) for each in (scale, zero))
        return ops.swap_axes(columns_of(codes, scale, zero), 1, 2)

    results: list[Tensor] = recurrent.lstm(_rounded_to_bytes)(
        ops.cast(x, F32),
        weights(shaped(w, "W", ways, width, gates), w_scale, w_zero),
        weights(shaped(r, "R", ways, size, gates), r_scale, r_zero),
        shaped(bias, "the bias", ways, 2 * gates),
        shaped(lengths, "the lengths", batch),
        shaped(hidden, "the hidden state", ways, batch, size),
        shaped(memory, "the cell's state", ways, batch, size),
        shaped(peepholes, "the peepholes", ways, 3 * size),
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        input_forget=input_forget,
    )
    return results
