"""Affine quantisation: a real number is (integer - zero) * scale. `scale` and `zero` broadcast against the data."""

from tilecast.ir.expr import Expr
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.core import elementwise
from tilecast.support.dtypes import F32, I32, DType


def quantize(x: Tensor, scale: Tensor, zero: Tensor, saturates: bool = True) -> Tensor:
    """Round to the nearest, ties to even, and saturate to the type of `zero`. Only floats can do without that."""
    dtype: DType = zero.dtype

    def formula(value: Expr, step: Expr, origin: Expr) -> Expr:
        steps = value.to(step.dtype) / step
        offset = origin.to(step.dtype)
        if dtype.kind != "coded float":
            return f.clamp(f.round_to_even(steps) + offset, *dtype.limits).to(dtype)
        return (f.clamp(steps + offset, *dtype.limits) if saturates else steps + offset).to(dtype)

    return elementwise(formula, x, scale, zero)


def _centred(value: Expr, origin: Expr) -> Expr:
    wide = F32 if value.dtype.kind == "coded float" else I32
    return value.to(wide) - origin.to(wide)


def centre(x: Tensor, zero: Tensor) -> Tensor:
    return elementwise(_centred, x, zero)


def dequantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return elementwise(lambda value, step, origin: _centred(value, origin).to(step.dtype) * step, x, scale, zero)
