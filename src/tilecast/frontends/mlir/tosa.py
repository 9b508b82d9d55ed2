"""The `tosa` dialect, before and since 1.0, which turned attributes into operands. See `node` for converters."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilecast import ops
from tilecast.frontends.mlir import arith
from tilecast.frontends.mlir.node import Node, mapped, mapping
from tilecast.frontends.mlir.values import conformed
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr, complex_numbers
from tilecast.ir.expr.scalar import apply
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import I8, I32, I64, INDEX, DType

_FORMULAS: dict[str, f.Formula] = arith.FUNCTIONS | {
    **{
        f"{kind}_{name}": getattr(operator, f"__{name}__")
        for kind in ("bitwise", "logical")
        for name in ("and", "or", "xor")
    },
    **dict.fromkeys(("bitwise_not", "logical_not"), operator.invert),
    **dict.fromkeys(("intdiv", "int_div", "div"), f.divide),
    "add": operator.add,
    "sub": operator.sub,
    "clz": arith.FUNCTIONS["ctlz"],
    "equal": Expr.eq,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "logical_left_shift": f.shift_left,
    "logical_right_shift": arith.unsigned(f.shift_right),
    "reciprocal": f.reciprocal,
    "select": f.select,
    "sigmoid": f.sigmoid,
}
_OWN = Converters({name: mapping(formula, broadcasts=True) for name, formula in _FORMULAS.items()})
_map = partial(mapped, broadcasts=True)


def _sizes(node: Node, given: Tensor | None, *names: str) -> list[Any]:
    return node.ints(*names) if given is None else ops.sizes_in(given, f"'{names[0]}'")


def _zero_point(node: Node, given: Sequence[Tensor], position: int, name: str, dtype: DType) -> Expr:
    if given[position:]:
        return ops.reshape(given[position], [])[()].to(dtype)
    info = node.fields("quantization_info") if "quantization_info" in node.operation.attributes else {}
    return ops.as_value(node.number(name, default=info.get(name, 0)), dtype)


def _centred(x: Tensor, zero: Expr) -> Tensor:
    return x if x.dtype.is_float else compute(x.shape, lambda *i: x[i].to(zero.dtype) - zero)


def _saturated(value: Expr, dtype: DType) -> Expr:
    return value.to(dtype) if dtype.is_float else f.clamp(value, *dtype.limits).to(dtype)


def _ignores_nan(node: Node) -> bool:
    return node.word("nan_mode", default="") == "IGNORE"


def _without_nan(node: Node, x: Tensor, neutral: float) -> Tensor:
    return _map(lambda v: f.select(f.is_nan(v), neutral, v), x) if _ignores_nan(node) else x


_OWN.of("const", "const_shape")(lambda node: node.constant("values", "value"))
_OWN.update(
    identity=lambda node, x: x,
    maximum=lambda node, a, b: _map(arith.max_number if _ignores_nan(node) else f.maximum, a, b),
    minimum=lambda node, a, b: _map(arith.min_number if _ignores_nan(node) else f.minimum, a, b),
    concat=lambda node, *parts: ops.concatenate(parts, node.number("axis")),
    reshape=lambda node, x, shape=None: ops.reshape(x, _sizes(node, shape, "new_shape")),
    reverse=lambda node, x: ops.slice_axis(x, node.number("axis"), None, None, -1),
    tile=lambda node, x, repeats=None: ops.tile(x, _sizes(node, repeats, "multiples")),
    transpose=lambda node, x, order=None: ops.transpose(x, _sizes(node, order, "perms")),
    argmax=lambda node, x: ops.cast(
        ops.arg_extreme("max", _without_nan(node, x, x.dtype.limits[0]), node.number("axis")), node.dtype
    ),
    gather=lambda node, x, indices: ops.gather(x, _rows(x, indices)),
    scatter=lambda node, x, indices, updates: ops.scatter(x, _rows(x, indices), updates),
)


def _rows(x: Tensor, indices: Tensor) -> ops.Selection:
    return ops.along_axis(x, ops.broadcast_to(ops.unsqueeze(indices, -1), [*indices.shape, x.shape[2]]), 1, False)


@_OWN.of(*(f"reduce_{name}" for name in ("all", "any", "max", "min", "prod", "product", "sum")))
def _reduce(node: Node, x: Tensor) -> Tensor:
    name = node.name.removeprefix("reduce_")
    axes = [node.number("axis")]
    reducer = {"all": "min", "any": "max", "prod": "product"}.get(name, name)
    total = ops.reduce(reducer, _without_nan(node, x, x.dtype.limits[reducer == "min"]), axes, keepdims=True)
    if not _ignores_nan(node) or not x.dtype.is_float:
        return total
    return _map(
        lambda v, is_nan: f.select(is_nan, float("nan"), v), total, ops.reduce("min", _map(f.is_nan, x), axes, True)
    )


@_OWN.of("clamp")
def _clamp(node: Node, x: Tensor) -> Tensor:
    kind = "fp" if x.dtype.is_float else "int"
    low, high = (node.constant(f"{end}_val", f"{end}_{kind}", dtype=x.dtype) for end in ("min", "max"))
    limits = (
        _saturated(end[()], x.dtype).to(x.dtype.widened) if end.dtype is not x.dtype else end[()].to(x.dtype.widened)
        for end in (low, high)
    )
    least, greatest = limits
    return _map(lambda v: f.select(f.is_nan(v) & _ignores_nan(node), least, f.clamp(v, least, greatest)), x)


@_OWN.of("cast")
def _cast(node: Node, x: Tensor) -> Tensor:
    dtype = node.dtype
    if not (x.dtype.is_float and dtype.is_integer):
        return ops.cast(x, dtype)
    return ops.saturating_cast(_map(f.round_to_even, x), dtype)


@_OWN.of("negate")
def _negate(node: Node, x: Tensor, *zeros: Tensor) -> Tensor:
    if x.dtype.is_float:
        return _map(operator.neg, x)
    before, after = (_zero_point(node, zeros, n, name, I64) for n, name in enumerate(("input_zp", "output_zp")))
    return _map(lambda v: _saturated(before - v.to(I64) + after, x.dtype), x)


def _shifted(value: Expr, shift: Expr) -> Expr:
    """Rounded to the nearest, with ties going up."""
    return f.shift_right(value + f.shift_left(ops.as_value(1, value.dtype), shift - 1), shift)


@_OWN.of("mul")
def _multiply(node: Node, a: Tensor, b: Tensor, *shift: Tensor) -> Tensor:
    if a.dtype.is_float:
        return _map(operator.mul, a, b)
    return _map(
        lambda x, y: _shifted(x.to(I64) * y.to(I64), _zero_point(node, shift, 0, "shift", I64)).to(node.dtype), a, b
    )


@_OWN.of("arithmetic_right_shift")
def _right_shift(node: Node, x: Tensor, count: Tensor) -> Tensor:
    return _map(
        lambda v, by: (_shifted if node.has("round") else f.shift_right)(v.to(I64), by.to(I64)).to(x.dtype), x, count
    )


def _scaled(node: Node, value: Expr, multiplier: Expr, shift: Expr) -> Expr:
    rounds_twice = node.has("double_round") or node.word("rounding_mode", default="") == "DOUBLE_ROUND"
    nudge = f.select((shift > 31) & rounds_twice, f.select(value >= 0, ops.as_value(2**30, I64), -(2**30)), 0)
    return _shifted(value * multiplier + nudge, shift)


_OWN["apply_scale"] = lambda node, *operands: _map(
    lambda *values: _scaled(node, *(v.to(I64) for v in values)).to(I32), *operands
)


@_OWN.of("rescale")
def _rescale(node: Node, x: Tensor, *given: Tensor) -> Tensor:
    multiplier, shift = given[:2] or (ops.from_sizes(node.ints(name)) for name in ("multiplier", "shift"))
    zeros = list(given[2:])
    result = arith.without_sign(ops.full([], 0, node.dtype)).dtype if node.has("output_unsigned") else node.dtype
    for n in (n for n, side in enumerate(("input", "output")) if node.has(f"{side}_unsigned") and zeros):
        zeros[n] = arith.without_sign(zeros[n])
    x = arith.without_sign(x) if node.has("input_unsigned") else x
    before, after = (_zero_point(node, zeros, n, name, I64) for n, name in enumerate(("input_zp", "output_zp")))
    scaled = _map(
        lambda v, m, s: _saturated(_scaled(node, v.to(I64) - before, m.to(I64), s.to(I64)) + after, result),
        x,
        multiplier,
        shift,
    )
    return ops.cast(ops.reshape(scaled, x.shape), node.dtype)


@_OWN.of("table")
def _table(node: Node, x: Tensor, table: Tensor) -> Tensor:
    table = conformed(table, [256 if x.dtype is I8 else 513])

    def look_up(v: Expr) -> Expr:
        if x.dtype is I8:
            return table[v.to(INDEX) + 128]
        base, following = (table[(v.to(INDEX) + 2**15) // 128 + n].to(I32) for n in range(2))
        return base * 128 + (following - base) * (v.to(I32) & 127)

    return _map(look_up, x)


@_OWN.of("pad")
def _pad(node: Node, x: Tensor, padding: Tensor, *fill: Tensor) -> Tensor:
    widths = ops.sizes_in(padding, "the padding")
    return ops.pad(
        x, list(zip(widths[::2], widths[1::2], strict=True)), fill=_zero_point(node, fill, 0, "input_zp", x.dtype)
    )


@_OWN.of("slice")
def _slice(node: Node, x: Tensor, starts: Tensor | None = None, sizes: Tensor | None = None) -> Tensor:
    for axis, (start, size) in enumerate(zip(_sizes(node, starts, "start"), _sizes(node, sizes, "size"), strict=True)):
        x = ops.slice_axis(x, axis, start, None if size == -1 else start + size)
    return x


def _factors(node: Node, operands: Sequence[Tensor], zeros: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
    wide = node.dtype.widened
    return [ops.cast(_centred(x, _zero_point(node, zeros, n, names[n], wide)), wide) for n, x in enumerate(operands)]


@_OWN.of("matmul")
def _matmul(node: Node, a: Tensor, b: Tensor, *zeros: Tensor) -> Tensor:
    a, b = _factors(node, [a, b], zeros, ["a_zp", "b_zp"])
    return ops.cast(ops.matmul(a, b), node.dtype)


@_OWN.of("fully_connected")
def _fully_connected(node: Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x, weight = _factors(node, [x, weight], [], ["input_zp", "weight_zp"])
    return ops.cast(ops.matmul(x, ops.swap_axes(weight, 0, 1), bias), node.dtype)


def _windows(node: Node, sizes: Sequence[Any]) -> list[ops.Window]:
    pads = node.ints("pad", "out_pad")
    dilations = node.ints("dilation", default=[1] * len(sizes))
    return [
        ops.Window(*settings)
        for settings in zip(sizes, node.ints("stride"), dilations, pads[::2], pads[1::2], strict=True)
    ]


@_OWN.of("conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d")
def _convolution(node: Node, x: Tensor, weight: Tensor, bias: Tensor, *zeros: Tensor) -> Tensor:
    x, weight = _factors(node, [x, weight], zeros, ["input_zp", "weight_zp"])
    x = ops.move_axis(x, -1, 1)
    is_depthwise = "depthwise" in node.name
    weight = (
        ops.unsqueeze(ops.move_axis(ops.flatten(weight, 2), 2, 0), 1) if is_depthwise else ops.move_axis(weight, -1, 1)
    )
    windows = _windows(node, weight.shape[2:])
    bias = ops.broadcast_to(bias, weight.shape[:1])
    if "transpose" in node.name:
        cuts = [ops.Window(w.size, w.stride, w.dilation, -w.before, -w.after) for w in windows]
        y = ops.transposed_convolution(x, ops.swap_axes(weight, 0, 1), bias, cuts)
    else:
        y = ops.convolution(x, weight, bias, windows, x.shape[1].value if is_depthwise else 1)
    return ops.cast(ops.move_axis(y, 1, -1), node.dtype)


@_OWN.of("max_pool2d")
def _max_pool(node: Node, x: Tensor) -> Tensor:
    x = ops.move_axis(_without_nan(node, x, x.dtype.limits[0]), -1, 1)
    return ops.move_axis(ops.max_pool(x, _windows(node, node.ints("kernel"))), 1, -1)


@_OWN.of("avg_pool2d")
def _average_pool(node: Node, x: Tensor, *zeros: Tensor) -> Tensor:
    x = ops.move_axis(x, -1, 1)
    windows = _windows(node, node.ints("kernel"))
    if x.dtype.is_float:
        return ops.move_axis(ops.average_pool(x, windows, False), 1, -1)
    before, after = (_zero_point(node, zeros, n, name, I64) for n, name in enumerate(("input_zp", "output_zp")))
    totals, counts = (
        ops.average_pool(each, windows, False, 1) for each in (_centred(x, before), ops.full(x.shape, 1, I64))
    )

    def mean(total: Expr, count: Expr) -> Expr:
        bits = 64 - arith.FUNCTIONS["ctlz"](count - 1)
        multiplier = f.divide(apply("shl", ops.as_value(2**30 + 1, I64), bits), count)
        return _saturated(_shifted(total * multiplier, bits + 30) + after, x.dtype)

    return ops.move_axis(_map(mean, totals, counts), 1, -1)


@_OWN.of("resize")
def _resize(node: Node, x: Tensor, *given: Tensor) -> Tensor:
    names = "scale", "offset", "border"
    scale, offset, border = (_sizes(node, each, name) for each, name in zip(given or [None] * 3, names, strict=True))
    is_nearest = "NEAREST" in node.word("mode")
    x = ops.cast(x, node.dtype.widened)

    def resized(x: Tensor, axis: int) -> Tensor:
        up, down = scale[2 * axis - 2 : 2 * axis]
        last = x.shape[axis] - 1

        def element(*i: Expr) -> Expr:
            at = i[axis] * down + offset[axis - 1]
            low, high = (ops.padded_element(x, ops.replaced(i, axis, f.clamp(at // up + n, 0, last))) for n in range(2))
            share = (at % up).to(x.dtype)
            whole = ops.as_value(up, x.dtype)
            if is_nearest:
                return f.select(2 * (at % up) >= up, high, low)
            blend: Expr = low * (whole - share) + high * share
            return blend / whole if x.dtype.is_float else blend

        length = (last * up - offset[axis - 1] + border[axis - 1]) // down + 1
        return compute(ops.checked_shape(ops.replaced(x.shape, axis, length)), element)

    return ops.cast(resized(resized(x, 2), 1), node.dtype)


@_OWN.of("fft2d", "rfft2d")
def _fft(node: Node, *parts: Tensor) -> list[Tensor]:
    is_inverse = node.has("inverse")  # It is not normalised, so it is the forward one with the parts exchanged.
    x = _map(complex_numbers.pair, *parts[:: -1 if is_inverse else 1]) if parts[1:] else parts[0]
    y = ops.as_real(ops.fft(ops.fft(x, -1, onesided=not parts[1:]), -2))
    return [ops.pick(y, -1, n ^ is_inverse) for n in range(2)]


CONVERTERS = Converters({f"tosa.{name}": converter for name, converter in _OWN.items()})
