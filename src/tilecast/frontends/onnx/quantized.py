"""ONNX's quantised operations. They are spelled out, and `passes.integer_products` finds the integer sums again."""

import operator
from typing import Any

from tilecast import ops
from tilecast.frontends.onnx.layers import convolve
from tilecast.frontends.onnx.tensors import element_type
from tilecast.frontends.program import Converters
from tilecast.ir.expr import ONE, index
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import F32, I32, U8, DType

CONVERTERS = Converters()


def _along(x: Tensor, values: Tensor | None, axis: int, block_size: int = 0, dtype: DType = I32) -> Tensor:
    """Scales or zero points, shaped to broadcast against `x`. Absent ones are zero."""
    if values is None:
        return ops.full([], 0, dtype)
    if values.size is ONE:
        return ops.reshape(values, [])
    axis = ops.normalize_axis(axis, x.rank)
    if not block_size:
        return ops.unsqueeze(values, *range(1, x.rank - axis)) if values.rank == 1 else values
    ops.require_rank(values, x.rank, "blocked scales")
    blocks = index.ceildiv(x.shape[axis], block_size)
    require(values.shape[axis].eq(blocks), "{} scales cannot serve {} blocks", values.shape[axis], blocks)
    shape = ops.replaced(values.shape, axis, x.shape[axis])
    return compute(shape, lambda *i: values[ops.replaced(i, axis, i[axis] // block_size)])


@CONVERTERS.of("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else U8
    return ops.quantize(x, _along(x, scale, axis, block_size), _along(x, zero, axis, block_size, dtype), bool(saturate))


@CONVERTERS.of("DequantizeLinear")
def dequantize_linear(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    scale = ops.cast(scale, F32) if dtype is not scale.dtype else scale
    real = ops.dequantize(x, _along(x, scale, axis, block_size), _along(x, zero, axis, block_size))
    return ops.cast(real, dtype)


@CONVERTERS.of("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> list[Tensor]:
    """Bytes, their scale and their zero point. As in ONNX Runtime, a tensor of zeros has the scale 1."""
    least = ops.elementwise(lambda v: f.minimum(v, 0), ops.reduce("min", x))
    greatest = ops.elementwise(f.relu, ops.reduce("max", x))
    scale = ops.elementwise(lambda low, high: f.select(high.eq(low), 1, (high - low) / 255), least, greatest)
    zero = ops.quantize(ops.elementwise(operator.neg, least), scale, ops.full([], 0, U8))
    return [ops.quantize(x, scale, zero), scale, zero]


@CONVERTERS.of("MatMulInteger")
def _matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return ops.matmul(ops.centre(a, _along(a, a_zero, -min(a.rank, 2))), ops.centre(b, _along(b, b_zero, -1)))


@CONVERTERS.of("ConvInteger")
def _conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **options: Any
) -> Tensor:
    return convolve(ops.centre(x, _along(x, x_zero, 1)), ops.centre(w, _along(w, w_zero, 0)), **options)


def _wide(x: Tensor, scale: Tensor, zero: Tensor, axis: int) -> Tensor:
    return dequantize_linear(x, ops.cast(scale, scale.dtype.widened), zero, axis)


@CONVERTERS.of("QLinearMatMul")
def _quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    return quantize_linear(
        ops.matmul(_wide(a, a_scale, a_zero, -min(a.rank, 2)), _wide(b, b_scale, b_zero, -1)), scale, zero, -2
    )


@CONVERTERS.of("QLinearConv")
def _quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    if bias is not None:
        bias = dequantize_linear(bias, ops.elementwise(lambda a, b: a * b, x_scale, w_scale), axis=0)
    return quantize_linear(
        convolve(_wide(x, x_scale, x_zero, 1), _wide(w, w_scale, w_zero, 0), bias, **options), scale, zero
    )
