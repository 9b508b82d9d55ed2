"""Affine quantisation: a real number is (integer - zero) * scale. `scale` and `zero` broadcast against the data."""

from tilecast.dtypes import I32, DType
from tilecast.ir.expr import Expr
from tilecast.ir.graph import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.core import elementwise


def quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Round to the nearest, ties to even, and saturate to the type of `zero`."""
    dtype: DType = zero.dtype

    def formula(value: Expr, step: Expr, origin: Expr) -> Expr:
        return f.clamp(f.round_to_even(value.to(step.dtype) / step) + origin.to(step.dtype), *dtype.limits).to(dtype)

    return elementwise(formula, x, scale, zero)


def _centred(value: Expr, origin: Expr) -> Expr:
    return value.to(I32) - origin.to(I32)


def centre(x: Tensor, zero: Tensor) -> Tensor:
    return elementwise(_centred, x, zero)


def dequantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return elementwise(lambda value, step, origin: _centred(value, origin).to(step.dtype) * step, x, scale, zero)
