"""Conversions between f32 and the 16-bit floats in integer arithmetic, for targets that have no instruction."""

import math
from collections.abc import Callable

from tilecast.ir.expr import Expr, const
from tilecast.ir.expr.scalar import bitcast, is_nan, select
from tilecast.support.dtypes import BF16, F16, F32, U16, U32, DType


def _from_bf16(x: Expr) -> Expr:
    return bitcast(bitcast(x, U16).to(U32) << 16, F32)


def _rounded_shift(bits: Expr, shift: int) -> Expr:
    """Drop the low bits, rounding to the nearest and ties to even."""
    return (bits + ((1 << shift - 1) - 1) + ((bits >> shift) & 1)) >> shift


def _to_bf16(x: Expr) -> Expr:
    return bitcast(select(is_nan(x), 0x7FC0, _rounded_shift(bitcast(x, U32), 16)).to(U16), BF16)


def _from_f16(x: Expr) -> Expr:
    bits = bitcast(x, U16).to(U32)
    magnitude = bits & 0x7FFF
    scaled = bitcast(bitcast(magnitude << 13, F32) * 2.0**112, U32)  # The product moves the exponent's bias.
    return bitcast(select(magnitude >= 0x7C00, scaled | 0x7F800000, scaled) | ((bits & 0x8000) << 16), F32)


def _to_f16(x: Expr) -> Expr:
    normal = _rounded_shift(bitcast(abs(x), U32) - (112 << 23), 13)
    denormal = bitcast(abs(x) + 0.5, U32) - 0x3F000000  # Next to 0.5, an f32's last place is an f16 denormal's.
    special = select(is_nan(x), const(0x7E00, U32), 0x7C00)
    magnitude = select(abs(x) < 2.0**-14, denormal, select(abs(x) < 2.0**16, normal, special))
    return bitcast((magnitude | ((bitcast(x, U32) >> 16) & 0x8000)).to(U16), F16)


def rounded_to_tf32(x: Expr) -> Expr:
    return select(is_nan(x), math.nan, bitcast(_rounded_shift(bitcast(x, U32), 13) << 13, F32))


CONVERSIONS: dict[tuple[DType, DType], Callable[[Expr], Expr]] = {
    (BF16, F32): _from_bf16,
    (F32, BF16): _to_bf16,
    (F16, F32): _from_f16,
    (F32, F16): _to_f16,
}
