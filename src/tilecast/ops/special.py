"""Special functions of single values. They are worked out in f64."""

import math

from tilecast.ir.expr import Expr
from tilecast.ir.expr.maths import polynomial
from tilecast.ir.expr.scalar import bitcast, is_nan, select
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support import dtypes
from tilecast.support.dtypes import F64

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B₂, B₄ and so on.
_SHIFT = 10  # From here on, Stirling's series is as precise as f64.


def _is_pole(x: Expr) -> Expr:
    return (x <= 0) & x.eq(f.floor(x))


def _half_turns(x: Expr) -> Expr:
    return math.pi * (x - f.round_to_even(x))


def log_gamma(given: Expr) -> Expr:
    x = given.to(F64)
    y = select(x < 0.5, 1 - x, x)
    z = select(y < _SHIFT, y + _SHIFT, y)
    series = polynomial(1 / (z * z), [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]) / z
    value = (z - 0.5) * (f.log(z) - 1) + 0.5 * math.log(2 * math.pi) - 0.5 + series
    value -= f.log(select(y < _SHIFT, math.prod((y + n for n in range(1, _SHIFT)), start=y), 1))
    value = select(x < 0.5, f.log(math.pi / abs(f.sin(_half_turns(x)))) - value, value)
    return select(_is_pole(x) | f.is_infinite(x), math.inf, select(x.eq(1) | x.eq(2), 0, value)).to(given.dtype)


def digamma(given: Expr) -> Expr:
    x = given.to(F64)
    y = select(x < 0.5, 1 - x, x)
    z = y + _SHIFT
    series = polynomial(1 / (z * z), [0, *(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))])
    value = f.log(z) - 0.5 / z - series - sum((1 / (y + n) for n in range(1, _SHIFT)), 1 / y)
    value = select(x < 0.5, value - math.pi / f.tan(_half_turns(x)), value)
    return select(x.eq(0), -1 / x, select(_is_pole(x), math.nan, value)).to(given.dtype)


def inverse_erf(given: Expr) -> Expr:
    """Winitzki's approximation, which is good to 2e-3, and then steps of Halley's method."""
    x = abs(given).to(F64)
    a = 0.147
    logarithm = f.log1p(-x) + f.log1p(x)
    middle = 2 / (math.pi * a) + logarithm / 2
    y = select(x < 1e-3, x * (math.sqrt(math.pi) / 2), f.sqrt(f.sqrt(middle * middle - logarithm / a) - middle))
    for _ in range(3 if given.dtype is F64 else 1):
        excess = select(x < 0.5, f.erf(y) - x, 1 - x - f.erfc(y)) if given.dtype is F64 else f.erf(y) - x
        y -= excess / (2 / math.sqrt(math.pi) * f.exp(-y * y) + y * excess)
    return f.with_sign_of(select(x.eq(1), math.inf, y).to(given.dtype), given)


def next_after(x: Tensor, towards: Tensor) -> Tensor:
    word = dtypes.unsigned(x.dtype.bits)

    def element(*i: Expr) -> Expr:
        a = x[i]
        b = towards[i]
        bits = bitcast(x[i], word)
        least = bitcast(b, word) & 1 << word.bits - 1 | 1
        moved = bitcast(select(a.eq(0), least, select((a < b).eq(a > 0), bits + 1, bits - 1)), x.dtype)
        return select(is_nan(a) | is_nan(b), math.nan, select(a.eq(b), b, moved))

    return compute(x.shape, element)
