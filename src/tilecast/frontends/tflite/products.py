"""TFLite's convolutions and matrix products. Converters are called as described in `node`.

Quantised ones multiply codes less their zero points. Those are floats here, in which they are exact, and
`passes.integer_products` gives them to the chip's instruction for bytes, if it has one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.program import Converters
from tilecast.frontends.tflite import fixed_point
from tilecast.frontends.tflite.grid import Grid
from tilecast.frontends.tflite.layers import interleaved, planar, windows_over
from tilecast.frontends.tflite.node import Node, activation, activation_range
from tilecast.ir.expr import ONE, Expr, Size, as_index
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import F32, F64, I8, I16, I64, U8

CONVERTERS = Converters()
Multiply = Callable[[Tensor, Tensor], Tensor]  # From the data and the weights to a result with its channels last.


def quantized_on_the_fly(x: Tensor, axes: Sequence[int], is_asymmetric: bool = True) -> Tensor:
    """As the data of a dynamic-range product: rounded to 8 bits over its own range along `axes`."""
    if not is_asymmetric:
        peak = ops.reduce("max", ops.elementwise(abs, x), axes, keepdims=True)
        low, high = ops.elementwise(lambda v: -v, peak), peak
    else:
        low = ops.elementwise(lambda v: f.minimum(v, 0), ops.reduce("min", x, axes, keepdims=True))
        high = ops.elementwise(f.relu, ops.reduce("max", x, axes, keepdims=True))
    steps = 255 if is_asymmetric else 254
    scale = ops.elementwise(lambda a, b: f.select(a.eq(b), 1, (b - a) / steps), low, high)
    zero = ops.full([], 0, I8)
    if is_asymmetric:
        zero = ops.elementwise(lambda a, step: f.clamp(f.round_to_even(-128 - a / step), -128, 127).to(I8), low, scale)
    return ops.dequantize(ops.quantize(x, scale, zero), scale, zero)


def _product(
    node: Node,
    multiply: Multiply,
    operands: tuple[Tensor, Tensor, Tensor | None],
    data_position: int = 0,
    channel_axis: int = 0,
    row_axes: Sequence[int] = (1, 2, 3),
) -> Tensor:
    """`channel_axis` is where the weights have the result's channels. Along `row_axes` the data shares a range."""
    x, weight, bias = operands
    if node.grid(data_position):
        return _integer_product(node, multiply, operands, node.input_grid(data_position), channel_axis)
    if node.grid(1):
        x = quantized_on_the_fly(x, row_axes)
    total = multiply(x, ops.cast(node.real(1, weight), x.dtype))
    if bias is not None:
        total = ops.elementwise(lambda v, b: v + b, total, ops.cast(ops.flatten(bias), total.dtype))
    kind = node.operator.options.get("fused_activation_function")
    return ops.elementwise(activation(kind), total) if kind else total


def _sums(multiply: Multiply, data: Grid, x: Tensor, weights: Grid, weight: Tensor) -> Tensor:
    """Of the codes less their zero points. They are in f64 for 16-bit data, which goes a byte at a time if it can."""
    if data.dtype is I16 and (weights.dtype is I16 or data.zero):
        return multiply(data.centred(x, F64), weights.centred(weight, F64))
    filters = weights.centred(weight)

    def of_bytes(codes: Tensor) -> Tensor:
        totals = multiply(data.centred(codes), filters)
        may_be_winograds = weight.rank == 4 and weight.shape[1].value == 3  # That leaves the sums not quite whole.
        return ops.elementwise(f.round_to_even, totals) if may_be_winograds else totals

    if data.dtype is not I16:
        return of_bytes(x)
    high = of_bytes(ops.elementwise(lambda code: (code >> 8).to(I8), x))
    return ops.elementwise(lambda a, b: a.to(F64) * 256 + b.to(F64), high, of_bytes(ops.cast(x, U8)))


def _integer_product(
    node: Node, multiply: Multiply, operands: tuple[Tensor, Tensor, Tensor | None], data: Grid, channel_axis: int
) -> Tensor:
    x, weight, bias = operands
    weights = node.input_grid(1)
    if weights.scales.ndim and weights.axis % weight.rank != channel_axis % weight.rank:
        raise UnsupportedError(f"the weights must have their scales along axis {channel_axis}")
    exact = F64 if data.dtype is I16 else F32
    totals = _sums(multiply, data, x, weights, weight)
    if bias is not None:
        totals = ops.elementwise(lambda v, b: v + b, totals, ops.cast(ops.flatten(bias), exact))
    if not node.is_quantized():  # It gives the sums themselves.
        return ops.cast(totals, node.dtype())
    result = node.output_grid()
    low, high = result.code_range(*activation_range(node.operator.options.get("fused_activation_function", 0)))
    wide = exact.numpy.type
    factors = np.asarray(wide(data.scale) * weights.scales.astype(wide) / wide(result.scale))
    is_wide = exact is F64 and (bias is None or bias.dtype is I64)
    is_for_xnnpack = exact is F32 and weight.is_constant
    # LiteRT's own kernels scale in fixed point, but for one that is exact.
    if not is_for_xnnpack and not (is_wide and node.operator.name == "FULLY_CONNECTED"):
        scaled = fixed_point.scaled(ops.cast(totals, I64), factors, is_wide)
        return ops.elementwise(lambda v: f.clamp(v + result.zero, low, high).to(result.dtype), scaled)

    def requantized(total: Expr, factor: Expr) -> Expr:
        steps = f.round_to_even(f.clamp(total * factor, low - result.zero, high - result.zero))
        return (steps + result.zero).to(result.dtype)

    return ops.elementwise(requantized, totals, Constant(factors))


def _convolved(x: Tensor, weight: Tensor, padding: int, strides: Sequence[int], dilations: Sequence[int]) -> Tensor:
    """`weight` is as `ops.convolution` takes it."""
    usual = weight.shape[0].value if weight.shape[1] is ONE else 1  # For a number of channels that is dynamic.
    groups = (x.shape[-1] // weight.shape[1]).value or usual
    windows = windows_over(x.shape[1:-1], padding, weight.shape[2:], strides, dilations)
    return interleaved(ops.convolution(planar(x), weight, None, windows, groups))


@CONVERTERS.of("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
    node: Node,
) -> Tensor:
    is_depthwise = node.operator.name == "DEPTHWISE_CONV_2D"

    def multiply(data: Tensor, filters: Tensor) -> Tensor:
        ordered = ops.transpose(filters, [3, 0, 1, 2] if is_depthwise else [0, 3, 1, 2])
        return _convolved(data, ordered, padding, [stride_h, stride_w], [dilation_h_factor, dilation_w_factor])

    return _product(node, multiply, (x, weight, bias), channel_axis=3 if is_depthwise else 0)


def _triples(node: Node) -> tuple[list[int], list[int]]:
    options = node.operator.options
    return [options[f"stride_{axis}"] for axis in "dhw"], [options[f"dilation_{axis}_factor"] for axis in "dhw"]


@CONVERTERS.of("CONV_3D")
def _convolve_volume(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding: int, fused_activation_function: int, node: Node
) -> Tensor:
    def multiply(data: Tensor, filters: Tensor) -> Tensor:
        return _convolved(data, ops.transpose(filters, [4, 3, 0, 1, 2]), padding, *_triples(node))

    return _product(node, multiply, (x, weight, bias), channel_axis=4)


def transposed(x: Tensor, weight: Tensor, space: Sequence[Size], windows: Sequence[ops.Window]) -> Tensor:
    """The adjoint of the convolution of `space` by `windows`. `weight` is as `ops.transposed_convolution` takes it."""
    fitted = [
        replace(w, after=(extent - 1) * w.stride + w.span - w.before - as_index(wanted))
        for w, extent, wanted in zip(windows, x.shape[1:-1], space, strict=True)
    ]
    return interleaved(ops.transposed_convolution(planar(x), weight, None, fitted))


@CONVERTERS.of("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def _convolve_transposed(
    shape: Tensor,
    weight: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    fused_activation_function: int,
    node: Node,
) -> Tensor:
    space = ops.sizes_in(shape, "the result's shape")[1:-1]
    is_volume = node.operator.name == "CONV_3D_TRANSPOSE"
    strides, dilations = _triples(node) if is_volume else ([stride_h, stride_w], [1, 1])

    def multiply(data: Tensor, filters: Tensor) -> Tensor:
        ordered = ops.transpose(filters, [4, 3, 0, 1, 2] if is_volume else [3, 0, 1, 2])
        return transposed(data, ordered, space, windows_over(space, padding, ordered.shape[2:], strides, dilations))

    return _product(node, multiply, (x, weight, bias), data_position=2)


def by_rows(x: Tensor, weight: Tensor) -> Tensor:
    """`weight` has a row for each column of the result."""
    ops.require_rank(weight, 2, "the weights")
    return ops.matmul(x, ops.swap_axes(weight, 0, 1))


@CONVERTERS.of("FULLY_CONNECTED")
def _fully_connected(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    keep_num_dims: bool = False,
    weights_format: int = 0,
    fused_activation_function: int = 0,
    node: Node,
) -> Tensor:
    if weights_format:
        raise UnsupportedError("shuffled weights are not implemented")
    rows = x if keep_num_dims else ops.reshape(x, [-1, weight.shape[-1]])
    return _product(node, by_rows, (rows, weight, bias), row_axes=[-1])


@CONVERTERS.of("BATCH_MATMUL")
def _batch_matmul(a: Tensor, b: Tensor, *, adj_x: bool = False, adj_y: bool = False, node: Node) -> Tensor:
    def multiply(left: Tensor, right: Tensor) -> Tensor:
        return ops.matmul(left, ops.swap_axes(right, -1, -2) if adj_y else right)

    rows = ops.swap_axes(a, -1, -2) if adj_x else a
    if not node.grid(0) and a.dtype.is_integer:
        return multiply(ops.cast(rows, node.dtype()), ops.cast(b, node.dtype()))
    return _product(node, multiply, (rows, b, None), channel_axis=-2 if adj_y else -1, row_axes=[-1])
