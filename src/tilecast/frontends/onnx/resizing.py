"""ONNX's `Resize` and `Upsample`. Converters are called as described in `operators`.

Lengths and nearest pixels are worked out in f32, as ONNX Runtime does: 10 * 0.7 is 7 there, but 6.99… in f64.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx.operators import Values, known, numbers, one_of
from tilecast.frontends.program import Converters
from tilecast.ir.expr import FALSE, Expr, Operand, as_index
from tilecast.ir.expr.scalar import all_of
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import F32, F64, INDEX

CONVERTERS = Converters()
_COORDINATES = (
    *("asymmetric", "align_corners", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")


@CONVERTERS.of("Upsample")
def _upsample(x: Tensor, scales: Values, mode: str = "nearest") -> Tensor:
    how = one_of(mode.removeprefix("bi"), ("nearest", "linear", "cubic"), "mode")
    sampling = ops.Sampling(how, "asymmetric", "up_if_shrinking")
    return _resampled(x, range(x.rank), numbers(scales, "the scales"), [], sampling)


@CONVERTERS.of("Resize")
def _resize(
    x: Tensor,
    roi: Values = None,
    scales: Values = None,
    sizes: Values = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:
        return _upsample(x, roi, mode)
    sampling = ops.Sampling(
        one_of(mode, ("nearest", "linear", "cubic"), "mode"),
        one_of(coordinate_transformation_mode, _COORDINATES, "coordinate mode"),
        one_of(nearest_mode, _ROUNDINGS, "nearest mode"),
        cubic_coeff_a,
        bool(antialias),
        bool(exclude_outside),
    )
    along = [ops.normalize_axis(axis, x.rank) for axis in axes or range(x.rank)]
    factors = numbers(scales, "the scales")
    lengths = known(sizes, "the sizes")
    policy = one_of(keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller"), "policy")
    if len(lengths) == len(along) and policy != "stretch":
        ratios = (ops.as_value(new, F32) / x.shape[axis].to(F32) for new, axis in zip(lengths, along, strict=True))
        common = reduce(f.minimum if policy == "not_larger" else f.maximum, ratios)
        factors = [common] * len(along)
        lengths = [ops.read_size(f.round_away(x.shape[axis].to(F32) * common).to(INDEX)) for axis in along]
    if sampling.coordinates != "tf_crop_and_resize":
        return _resampled(x, along, factors, lengths, sampling)
    ends = [ops.as_value(end, F32) for end in numbers(roi, "the region")]
    if len(ends) != 2 * len(along):
        raise InputError(f"its region needs {2 * len(along)} numbers, but has {len(ends)}")
    regions = {axis: (ends[n], ends[len(along) + n]) for n, axis in enumerate(along)}
    return _cropped(x, regions, factors, lengths, sampling, extrapolation_value)


def _scaled_length(extent: Expr, scale: Operand) -> Expr:
    factor = ops.as_value(scale, F32)
    require((factor > 0) & (factor < 2**31), "a scale must be positive and finite")
    if factor.value is not None and factor.value.is_integer():
        return extent * int(factor.value)
    return ops.read_size((extent.to(F32) * factor).to(INDEX))


def _lengths(x: Tensor, axes: Sequence[int], scales: Sequence[Operand], sizes: Sequence[Expr]) -> list[Expr]:
    if len(scales or sizes) != len(axes):
        raise InputError(f"it needs a scale or a size for each of {len(axes)} axes")
    return list(map(as_index, sizes)) or [_scaled_length(x.shape[n], s) for n, s in zip(axes, scales, strict=True)]


def _resampled(
    x: Tensor,
    axes: Sequence[int],
    scales: Sequence[Operand],
    sizes: Sequence[Expr],
    sampling: ops.Sampling,
    regions: Sequence[tuple[Expr, Expr]] = (),
) -> Tensor:
    """Values are rounded once, after the last axis."""
    lengths = _lengths(x, axes, scales, sizes)
    keeps_shape = all_of(new.eq(x.shape[axis]) for new, axis in zip(lengths, axes, strict=True))
    if not all(1 <= (ops.as_value(scale, F32).value or 1) < 2 for scale in scales):  # Then only an empty tensor does.
        keeps_shape = FALSE
    is_nearest = sampling.mode == "nearest"
    wide = F64 if x.dtype.is_integer and x.dtype.bits > 16 else F32
    y = x if is_nearest or x.dtype is F64 else ops.cast(x, wide)
    for n, axis in enumerate(axes):
        own = replace(sampling, precision=F32 if is_nearest else F64, region=regions[n] if regions else None)
        # ONNX Runtime copies a tensor whose shape stays, whatever its scales are; with antialiasing, an axis too.
        is_copied = lengths[n].eq(x.shape[axis]) if sampling.antialias else keeps_shape
        if scales and (ops.as_value(scales[n], F32).value or 1) >= 1.5:  # Then it is one pixel, and stays anyway.
            is_copied = FALSE
        scale = f.select(is_copied, 1, ops.as_value(scales[n], F32)) if scales else None
        y = ops.resize_axis(y, axis, lengths[n], own, scale)
    if is_nearest or x.dtype.is_float:
        return ops.cast(y, x.dtype)
    truncates = sampling.mode == "linear" and not sampling.antialias
    return ops.saturating_cast(ops.elementwise(_truncated if truncates else f.round_away, y), x.dtype)


def _truncated(x: Expr) -> Expr:
    """Weights that add up to a little under 1 must not turn a flat 255 into 254."""
    return f.trunc(x * (1 + (2.0**-21 if x.dtype is F32 else 2.0**-50)))


def _cropped(
    x: Tensor,
    regions: dict[int, tuple[Expr, Expr]],
    scales: Sequence[Operand],
    sizes: Sequence[Expr],
    sampling: ops.Sampling,
    outside: float,
) -> Tensor:
    y = _resampled(x, list(regions), scales, sizes, sampling, list(regions.values()))

    def is_inside(axis: int, position: Expr) -> Expr:
        source = replace(sampling, precision=F32, region=regions[axis]).source(position, x.shape[axis], y.shape[axis])
        return (source >= 0) & (source <= (x.shape[axis] - 1).to(F32))

    return compute(y.shape, lambda *i: f.select(all_of(is_inside(axis, i[axis]) for axis in regions), y[i], outside))
