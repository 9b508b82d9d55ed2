"""Conversions of the types of 8 bits or fewer that machines do not compute in. Back ends see only their bytes."""

import math

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilecast.ir.expr import Expr, const
from tilecast.ir.expr.scalar import apply, bitcast, is_nan, maximum, select
from tilecast.support.dtypes import F16, F32, I16, I32, U8, DType

# Of f32.
_MANTISSA = 23
_BIAS = 127
_F16_EXPONENT = 5
_F16_MANTISSA = 10


def _code(value: float, dtype: DType) -> int:
    return int(const(value, dtype).attr)


def decode(x: Expr) -> Expr:
    """As an f32 or an i32."""
    dtype = x.dtype
    values = np.arange(256, dtype=np.uint8).view(x.dtype.numpy).astype(np.float32)
    if x.op == "const":
        return const(values[x.attr], F32 if dtype.kind == "coded float" else I32)
    code = bitcast(x, U8).to(I32)
    if dtype.kind == "coded integer":
        least, greatest = map(int, dtype.limits)
        return ((code - least) & (greatest - least)) + least
    form = ml_dtypes.finfo(dtype.numpy)
    if not form.nmant:  # Only an exponent, as f32 has it.
        return select(code.eq(255), math.nan, select(code.eq(0), float(form.tiny), bitcast(code << _MANTISSA, F32)))
    return _by_way_of_f16(bitcast(x, U8), form.nexp, form.nmant, values)


def _by_way_of_f16(code: Expr, exponent_bits: int, mantissa_bits: int, values: NDArray[np.float32]) -> Expr:
    """With its fields moved to those of an f16, a code is off by a power of two, even if it is subnormal."""
    bits = 1 + exponent_bits + mantissa_bits
    kept = -(2**15) | 2 ** (bits - 1) - 1 << _F16_MANTISSA - mantissa_bits
    down = _F16_EXPONENT - exponent_bits
    value = bitcast(code.to(I16) << 16 - bits >> down & kept, F16).to(F32)
    moved = (np.arange(2**bits, dtype=np.int16) << 16 - bits >> down & kept).view(np.float16).astype(np.float32)
    factor = float(values[1] / moved[1])
    sign = 2 ** (bits - 1)
    nans = np.isnan(values[: 2**bits])
    is_right = (moved == values[: 2**bits] / factor) | (nans & np.isnan(moved))
    for special in map(int, np.flatnonzero(~is_right)):
        has_twin = nans[special] and nans[special ^ sign]
        if not has_twin or special < sign:
            is_special = (code.to(I32) & sign - 1 if has_twin else code.to(I32)).eq(special)
            value = select(is_special, float(values[special]) / factor, value)
    return value * factor


def encode(x: Expr, dtype: DType) -> Expr:
    """Integers wrap. Floats go to the nearest, ties to even, and overflow as the type's own rules have it."""
    if dtype.kind == "coded integer":
        if x.dtype.is_float:  # Out of range, the result is not defined. This is that of ml_dtypes.
            x = select((x > dtype.limits[0] - 1) & (x < dtype.limits[1] + 1), x, 0)
        return bitcast((x.to(I32) & int(dtype.limits[1] - dtype.limits[0])).to(U8), dtype)
    form = ml_dtypes.finfo(dtype.numpy)
    wide = x.to(F32)
    bits = bitcast(abs(wide), I32)
    dropped = _MANTISSA - form.nmant
    if not form.nmant:  # Ties go up, and what is not a positive number within range is NaN.
        exponent = select(wide < 1.5 * float(form.tiny), 0, maximum(bits + (1 << dropped - 1) >> dropped, 1))
        return bitcast(select((wide > 0) & (exponent < 255), exponent, 255).to(U8), dtype)
    rounded = bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped
    subnormal = apply("round", abs(wide) / float(form.smallest_subnormal)).to(I32)
    size = select(abs(wide) < float(form.tiny), subnormal, rounded - (_BIAS + form.minexp - 1 << form.nmant))
    is_negative = bitcast(wide, I32) < 0

    def signed(value: float) -> Expr:
        return select(is_negative, const(_code(-value, dtype), I32), _code(value, dtype))

    code = select(size.eq(0), signed(0.0), select(is_negative, size | 1 << form.nexp + form.nmant, size))
    code = select(size > _code(float(form.max), dtype), signed(math.inf), code)
    return bitcast(select(is_nan(wide), signed(math.nan), code).to(U8), dtype)
