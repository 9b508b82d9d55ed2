"""The fixed-point arithmetic of LiteRT's own kernels. A real factor is a 31-bit multiplier and a shift."""

import numpy as np

from tilecast import ops
from tilecast.ir.expr import Expr, const
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops import formulas as f
from tilecast.runtime.arrays import Array
from tilecast.support.dtypes import I16, I64


def _split(factors: Array | float) -> tuple[Array, Array]:
    """Each is multiplier * 2^(shift - 31)."""
    fractions, shifts = np.frexp(np.asarray(factors, np.float64))
    multipliers = np.trunc(fractions * 2**31 + np.copysign(0.5, fractions)).astype(np.int64)
    carries = multipliers == 2**31
    is_tiny = shifts < -31
    return np.where(is_tiny, 0, multipliers >> carries), np.where(is_tiny, 0, shifts + carries).astype(np.int64)


def halves_up(x: Expr, bits: Expr | int) -> Expr:
    """x / 2^bits, to the nearest."""
    return x + (const(1, x.dtype) << bits >> 1) >> bits


def halves_away(x: Expr, bits: Expr | int) -> Expr:
    return halves_up(x - ((x < 0) & (ops.as_value(bits, x.dtype) > 0)).to(x.dtype), bits)


def _twice_rounded(x: Expr, multiplier: Expr, shift: Expr) -> Expr:
    return halves_away(halves_up((x << f.relu(shift)) * multiplier, 31), f.relu(-shift))


def short(x: Expr) -> Expr:
    return f.clamp(x, *I16.limits)


def short_factor(factor: float) -> tuple[int, int]:
    """The multiplier cut to 15 bits, and the shift."""
    multiplier, shift = (part.item() for part in _split(factor))
    return min(multiplier + 2**15 >> 16, 2**15 - 1), shift


def _in_16_bits(x: Expr, multiplier: Expr, shift: Expr) -> Expr:
    return halves_up(x * f.minimum(halves_up(multiplier, 16), 2**15 - 1), 15 - shift)


def times(x: Expr, factor: float) -> Expr:
    """The result has the type of `x`, and must fit it."""
    if factor == 1:
        return x
    return _twice_rounded(x.to(I64), *(const(part.item(), I64) for part in _split(factor))).to(x.dtype)


def mean_of(total: Expr, factor: float, terms: int) -> Expr:
    """The multiplier is divided by the number of terms, and truncated."""
    multiplier, shift = (part.item() for part in _split(factor))
    spare = min(terms.bit_length() - 1, 32, 31 + shift)
    return _twice_rounded(total.to(I64), const((multiplier << spare) // terms, I64), const(shift - spare, I64))


def scaled(x: Tensor, factors: Array, is_wide: bool = False) -> Tensor:
    """`x` is of i64. Where LiteRT's is too, it `is_wide`, and the multipliers are cut to 16 bits."""
    return ops.elementwise(_in_16_bits if is_wide else _twice_rounded, x, *map(Constant, _split(factors)))
