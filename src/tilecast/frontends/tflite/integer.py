"""Operators on codes, where rounding the real result would depart from LiteRT.

Each follows XNNPACK, which LiteRT runs by default, or else LiteRT's own kernel. They are called as described in `node`.
"""

import math
from collections.abc import Callable

import numpy as np

from tilecast import ops
from tilecast.frontends.program import Converter, Converters
from tilecast.frontends.tflite import layers
from tilecast.frontends.tflite.fixed_point import halves_away, halves_up, mean_of, short, short_factor, times
from tilecast.frontends.tflite.grid import Grid
from tilecast.frontends.tflite.node import Node, activation_range
from tilecast.ir.expr import Expr, Size, const
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.reductions import count
from tilecast.support.dtypes import F32, I16, I32, I64, INDEX

CONVERTERS = Converters()


def _mapped(
    node: Node, steps: Callable[..., Expr], *inputs: Tensor, limits: tuple[float, float] | None = None
) -> Tensor:
    """`steps` takes the inputs' codes and gives the result's, each less its zero point."""
    result = node.output_grid()
    zeros = [node.input_grid(n).zero for n in range(len(inputs))]
    kind = node.operator.options.get("fused_activation_function", 0)
    low, high = result.code_range(*limits or activation_range(kind))

    def formula(*codes: Expr) -> Expr:
        centred = (code.to(I32) - zero for code, zero in zip(codes, zeros, strict=True))
        return f.clamp(steps(*centred) + result.zero, low, high).to(result.dtype)

    return ops.elementwise(formula, *inputs)


def _ratio(node: Node, position: int = 0) -> float:
    return float(node.input_grid(position).scale) / float(node.output_grid().scale)


def _adding(sign: int) -> Converter:
    def convert(a: Tensor, b: Tensor, *, fused_activation_function: int = 0, node: Node) -> Tensor:
        ratios = [float(np.float32(_ratio(node, n))) for n in range(2)]
        shift = 21 - math.frexp(max(ratios))[1]
        if a.dtype is I16 or not 12 <= shift <= 30:
            return _mapped(node, _finely_added(node, sign, 15 if a.dtype is I16 else 20), a, b)
        first, second = (round(ratio * 2**shift) for ratio in ratios)
        return _mapped(node, lambda x, y: x * first + y * (sign * second) + 2 ** (shift - 1) >> shift, a, b)

    return convert


def _finely_added(node: Node, sign: int, spare_bits: int, power: int = 1) -> f.Formula:
    """Both terms are first brought to one finer grid."""
    scales = [float(node.input_grid(n).scale) for n in range(2)]
    common = 2 * max(scales)
    factor = (common / 2**spare_bits) ** power / float(node.output_grid().scale)

    def formula(*centred: Expr) -> Expr:
        first, second = (times(x << spare_bits, scale / common) for x, scale in zip(centred, scales, strict=True))
        return times(f.power(first + sign * second, const(power, I32)), factor)

    return formula


CONVERTERS.update(
    ADD=_adding(1),
    SUB=_adding(-1),
    SQUARED_DIFFERENCE=lambda a, b, *, node: _mapped(
        node, _finely_added(node, -1, 0 if a.dtype is I16 else 7, 2), a, b
    ),
)


@CONVERTERS.of("MUL")
def _multiply(a: Tensor, b: Tensor, *, fused_activation_function: int = 0, node: Node) -> Tensor:
    if a.dtype is I16:
        return _mapped(node, lambda x, y: times(x * y, _ratio(node) * float(node.input_grid(1).scale)), a, b)
    factor = float(node.input_grid(0).scale * node.input_grid(1).scale / node.output_grid().scale)
    return _mapped(node, lambda x, y: f.round_to_even((x * y).to(F32) * factor), a, b)


def _limiting(low: float, high: float) -> Converter:
    return lambda x, *, node: _mapped(node, lambda v: times(v, _ratio(node)), x, limits=(low, high))


CONVERTERS.update(
    QUANTIZE=_limiting(-math.inf, math.inf),
    RELU=_limiting(0, math.inf),
    RELU6=_limiting(0, 6),
    RELU_0_TO_1=_limiting(0, 1),
    RELU_N1_TO_1=_limiting(-1, 1),
    ABS=lambda x, *, node: _mapped(node, lambda v: times(abs(v), _ratio(node)), x),
)


@CONVERTERS.of("LEAKY_RELU")
def _leaky_relu(x: Tensor, *, alpha: float = 0, node: Node) -> Tensor:
    above, below = _ratio(node), _ratio(node) * alpha
    return _mapped(node, lambda v: f.select(v < 0, times(v, below), times(v, above)), x)


@CONVERTERS.of("PRELU")
def _parametric_relu(x: Tensor, slopes: Tensor, *, node: Node) -> Tensor:
    above, below = _ratio(node), _ratio(node) * float(node.input_grid(1).scale)
    return _mapped(node, lambda v, slope: f.select(v < 0, times(v * slope, below), times(v, above)), x, slopes)


@CONVERTERS.of("HARD_SWISH")
def _hard_swish(x: Tensor, *, node: Node) -> Tensor:
    """In 16 bits: the input on a finer grid, times a gate that runs from -1 to 1 as the input does from -3 to 3."""
    if x.dtype is I16:
        return node.output_grid().codes(ops.elementwise(f.hard_swish, node.real(0, x)))
    fine_scale = node.input_grid().scale / 128
    to_result, result_shift = short_factor(float(fine_scale / node.output_grid().scale))
    to_gate, gate_shift = short_factor(float(fine_scale / np.float32(3 / 2**15)))

    def steps(centred: Expr) -> Expr:
        fine = centred * 128
        gate = halves_up(short(fine << min(max(gate_shift - 1, 0), 15)) * to_gate, 15)
        gate = short(gate * 2) if gate_shift > 0 else halves_away(gate, -gate_shift)
        product = (gate + 2**15 >> 1) * halves_up(fine * to_result, 15)
        return halves_away(f.divide(product, const(2**15, I32)), max(-result_shift, 0)) << max(result_shift, 0)

    return _mapped(node, steps, x)


@CONVERTERS.of("LOGISTIC")
def _logistic(x: Tensor, *, node: Node) -> Tensor:
    """No code changes beyond the clamp, and there `exp` would give subnormal numbers, which are slow."""
    return node.output_grid().codes(ops.elementwise(lambda v: f.sigmoid(f.clamp(v, -20, 20)), node.real(0, x)))


@CONVERTERS.of("AVERAGE_POOL_2D")
def _average_pool(x: Tensor, *, fused_activation_function: int = 0, node: Node) -> Tensor:
    """LiteRT takes the result's grid to be the input's, here and in resizing."""
    options = node.operator.options | {"fused_activation_function": 0}
    (means,) = node.run(layers.CONVERTERS["AVERAGE_POOL_2D"], [ops.cast(x, F32)], options)
    low, high = node.output_grid().code_range(*activation_range(fused_activation_function))
    return ops.elementwise(lambda v: f.clamp(f.round_away(v), low, high).to(x.dtype), means)


@CONVERTERS.of("MEAN")
def _mean(x: Tensor, axes: Tensor, *, keep_dims: bool = False, node: Node) -> Tensor:
    along = ops.known_values(axes, "the axes")
    result = node.output_grid()
    totals = ops.reduce("sum", node.input_grid().centred(x, I32), along, keep_dims)
    terms = count(x, along)
    if x.dtype is I16 and terms.value:
        return ops.elementwise(lambda v: result.saturated(mean_of(v, _ratio(node), terms.value)), totals)
    factor = 1 / terms.to(F32) * float(np.float32(_ratio(node)))
    low, high = (limit - result.zero for limit in result.dtype.limits)
    # The clamp keeps the product out of a fused multiply-add, which would break ties in another way.
    steps = ops.elementwise(lambda v: f.clamp(v.to(F32) * factor, low, high), totals)
    return ops.elementwise(lambda v: f.round_to_even(v + result.zero).to(result.dtype), steps)


@CONVERTERS.of("RESIZE_BILINEAR")
def _resize(x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Tensor:
    """Positions have 11 bits of fraction. For 16-bit codes they have 10, and so has the step between them."""
    ops.require_rank(x, 4, "the input")
    is_wide = x.dtype is I16
    one = 2**10 if is_wide else 2**11

    def position(i: Expr, old: Expr, new: Expr) -> Expr:
        if align_corners:
            old, new = (f.select(new > 1, extent - 1, extent) for extent in (old, new))
        if is_wide:
            step = (one * old + new // 2) // f.maximum(new, 1)
            return i * step + (step // 2 - one // 2 if half_pixel_centers else 0)
        step = old.to(F32) / new.to(F32)
        return f.round_to_even((i.to(F32) * step + (0.5 * step - 0.5 if half_pixel_centers else 0)) * one).to(INDEX)

    def blended(codes: Tensor, axis: int, length: Size) -> Tensor:
        old = codes.shape[axis]
        require(old > 0, "an empty dimension cannot be resized")
        shape = ops.checked_shape(ops.replaced(codes.shape, axis, length))

        def element(*i: Expr) -> Expr:
            at = position(i[axis], old, shape[axis])
            low, high = (codes[ops.replaced(i, axis, f.clamp(at // one + n, 0, old - 1))] for n in range(2))
            return low * one + (high - low) * (at % one).to(low.dtype)

        return compute(shape, element)

    height, width = ops.sizes_in(size, "the new size")
    totals = blended(blended(ops.cast(x, I64 if is_wide else I32), 2, width), 1, height)
    return ops.elementwise(lambda v: (halves_away(v, 20) if is_wide else halves_up(v, 22)).to(x.dtype), totals)


def rescaled_part(x: Tensor, own: Grid, common: Grid) -> Tensor:
    """Of a concatenation."""
    if own.equals(common):
        return x
    ratio = own.scale * (1 / common.scale)
    offset = float(np.float32(-own.zero) * ratio)
    return ops.elementwise(lambda v: common.saturated(f.round_away(v.to(F32) * float(ratio) + offset) + common.zero), x)
