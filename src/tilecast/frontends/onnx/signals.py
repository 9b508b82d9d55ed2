"""ONNX's Fourier transforms, as products with a table. A last axis of 2 holds real and imaginary parts."""

import math

from tilecast import ops
from tilecast.dtypes import F64
from tilecast.errors import UnsupportedError
from tilecast.frontends.onnx.operators import fixed
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr
from tilecast.ir.graph import Tensor, compute
from tilecast.ops import formulas as f

CONVERTERS = Converters()
LONGEST_TRANSFORM = 4096  # The table grows with the square of the length.


def _transform(x: Tensor, length: int | None, is_inverse: bool, is_onesided: bool) -> Tensor:
    """Along the last axis but one."""
    if length is None or not 0 < length <= LONGEST_TRANSFORM:
        raise UnsupportedError(f"a Fourier transform needs a fixed length of 1 to {LONGEST_TRANSFORM}")
    half, is_real = length // 2 + 1, is_inverse and is_onesided
    x = ops.slice_axis(x, -2, 0, half if is_real else length)

    def entry(source: Expr, source_part: Expr, target: Expr, target_part: Expr) -> Expr:
        quarters = (1 if is_inverse else -1) * 4 * (source * target % length) + (source_part - target_part) * length
        # Multiples of a right angle are exact, so that what should be 0 is.
        weight = f.select(
            ((quarters + length) % (2 * length)).eq(0), 0, f.cos(quarters.to(F64) * (math.pi / 2 / length))
        )
        if is_real:  # A frequency stands for its mirror image too.
            weight = f.select((2 * source % length).eq(0), weight, 2 * weight)
        return (weight / length if is_inverse else weight).to(x.dtype.widened)

    table = compute([*x.shape[-2:], half if is_onesided and not is_inverse else length, 1 if is_real else 2], entry)
    return ops.cast(ops.einsum("...ab,abcd->...cd", [ops.cast(x, table.dtype), table]), x.dtype)


@CONVERTERS.of("DFT")
def _dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    inverse: int = 0,
    onesided: int = 0,
    *,
    opset: int,
) -> Tensor:
    along = (
        fixed(axis, "the axis")[0] if isinstance(axis, Tensor) else (-2 if opset >= 20 else 1) if axis is None else axis
    )
    x = ops.swap_axes(x, along, -2)
    natural = 2 * (x.shape[-2] - 1) if inverse and onesided else x.shape[-2]
    points = fixed(length, "the length")[0] if length else natural.value
    return ops.swap_axes(_transform(x, points, bool(inverse), bool(onesided)), along, -2)


@CONVERTERS.of("STFT")
def _stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, onesided: int = 1
) -> Tensor:
    points = fixed(length, "the length")[0] if length else (window.shape[0] if window else x.shape[1]).value
    frames = ops.sliding_windows(x, 1, points or 0, fixed(step, "the step")[0])
    if window is not None:
        frames = ops.elementwise(lambda sample, weight: sample * weight, frames, window)
    return _transform(ops.swap_axes(frames, -1, -2), points, False, bool(onesided))
