"""Functions of single complex values, as `formulas` has them for real ones."""

import math
from collections.abc import Callable

from tilecast.errors import UnsupportedError
from tilecast.ir.expr import Expr
from tilecast.ir.expr.complex_numbers import hypotenuse, pair, parts, partwise
from tilecast.ir.expr.scalar import select
from tilecast.ops import formulas as f
from tilecast.ops import special


def real(z: Expr) -> Expr:
    return parts(z)[0]


def imaginary(z: Expr) -> Expr:
    return parts(z)[1]


def conjugate(z: Expr) -> Expr:
    return pair(real(z), -imaginary(z)) if z.dtype.is_complex else z


def angle(z: Expr) -> Expr:
    return f.atan2(imaginary(z), real(z))


def polar(length: Expr, turn: Expr) -> Expr:
    return pair(length * f.cos(turn), select(turn.eq(0), turn, length * f.sin(turn)))


def exp(z: Expr) -> Expr:
    return polar(f.exp(real(z)), imaginary(z))


def expm1(z: Expr) -> Expr:
    x, y = parts(z)
    half = f.sin(imaginary(z) * 0.5)
    return pair(f.expm1(x) * f.cos(y) - 2 * half * half, imaginary(exp(z)))


def log(z: Expr) -> Expr:
    return pair(f.log(abs(z)), angle(z))


def log1p(z: Expr) -> Expr:
    x, y = parts(z)
    return pair(select(abs(z) < 0.5, 0.5 * f.log1p(x * (2 + x) + y * y), f.log(abs(z + 1))), angle(z + 1))


def sqrt(z: Expr) -> Expr:
    x, y = parts(z)
    large = f.sqrt(0.5 * abs(x) + 0.5 * hypotenuse(x, y))
    small = select(large.eq(0), 0, abs(y) / (2 * large))
    return pair(select(x < 0, small, large), f.with_sign_of(select(x < 0, large, small), y))


def sin(z: Expr) -> Expr:
    x, y = parts(z)
    return pair(f.sin(x) * f.cosh(y), f.cos(x) * f.sinh(y))


def cos(z: Expr) -> Expr:
    x, y = parts(z)
    return pair(f.cos(x) * f.cosh(y), -f.sin(x) * f.sinh(y))


def tanh(z: Expr) -> Expr:
    a, b = f.tanh(real(z)), f.tan(imaginary(z))
    return pair(a, b) / pair(a * 0 + 1, a * b)


def _times_i(z: Expr, sign: int = 1) -> Expr:
    return pair(imaginary(z) * -sign, real(z) * sign)


def power(z: Expr, exponent: Expr) -> Expr:
    if real(exponent).value in (1, 2, 3) and imaginary(exponent).value == 0:
        return math.prod([z] * int(real(exponent).value - 1), start=z)
    is_plain = z.eq(0) & (exponent.eq(0) | (real(exponent) > 0))  # The logarithm of 0 would make these NaN.
    return select(is_plain, exponent.eq(0).to(z.dtype), exp(exponent.to(z.dtype) * log(z)))


def acos(z: Expr) -> Expr:
    """This and the next three are from Kahan, "Branch cuts for complex elementary functions" (1987)."""
    left, right = sqrt(_from_one(z)), sqrt(_plus(z, 1))
    return pair(2 * f.atan2(real(left), real(right)), f.asinh(imaginary(conjugate(right) * left)))


def asin(z: Expr) -> Expr:
    left, right = sqrt(_from_one(z)), sqrt(_plus(z, 1))
    return pair(f.atan2(real(z), real(left * right)), f.asinh(imaginary(conjugate(left) * right)))


def acosh(z: Expr) -> Expr:
    left, right = sqrt(_plus(z, -1)), sqrt(_plus(z, 1))
    return pair(f.asinh(real(conjugate(left) * right)), 2 * f.atan2(imaginary(left), real(right)))


def atanh(z: Expr) -> Expr:
    x, y = parts(z)
    size = abs(x)
    magnitude = f.log1p(4 * size / ((1 - size) * (1 - size) + y * y)) / 4
    return pair(f.with_sign_of(magnitude, x), f.atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2)


def _plus(z: Expr, number: int) -> Expr:
    """Unlike a complex sum, it keeps the sign of a zero imaginary part, which picks the side of a branch cut."""
    return pair(real(z) + number, imaginary(z))


def _from_one(z: Expr) -> Expr:
    return _plus(-z, 1)


def _logarithm_to(base: float) -> f.Formula:
    return lambda z: partwise(lambda part: part / math.log(base), log(z))


_COUNTERPARTS: dict[f.Formula, Callable[..., Expr]] = {
    f.exp: exp,
    f.expm1: expm1,
    f.log: log,
    f.log1p: log1p,
    f.log2: _logarithm_to(2),
    f.log10: _logarithm_to(10),
    f.acos: acos,
    f.asin: asin,
    f.atan: lambda z: _times_i(atanh(_times_i(z)), -1),
    f.acosh: acosh,
    f.asinh: lambda z: _times_i(asin(_times_i(z)), -1),
    f.atanh: atanh,
    f.reciprocal: f.reciprocal,
    f.silu: lambda z: z / (1 + exp(-z)),
    f.sqrt: sqrt,
    f.rsqrt: lambda z: 1 / sqrt(z),
    f.sin: sin,
    f.cos: cos,
    f.tan: lambda z: _times_i(tanh(_times_i(z)), -1),
    f.sinh: lambda z: _times_i(sin(_times_i(z)), -1),
    f.cosh: lambda z: cos(_times_i(z)),
    f.tanh: tanh,
    f.sigmoid: lambda z: 1 / (1 + exp(-z)),
    f.power: power,
    f.divide: lambda a, b: a / b,
    f.sign: lambda z: select(z.eq(0), z, partwise(lambda part: part / abs(z), z)),
    f.atan2: lambda y, x: _times_i(log((x + _times_i(y)) / sqrt(x * x + y * y)), -1),
    f.cube_root: lambda z: polar(f.cube_root(abs(z)), angle(z) / 3),
    f.is_infinite: lambda z: abs(real(z)).eq(math.inf) | abs(imaginary(z)).eq(math.inf),
}


def counterpart(formula: f.Formula) -> f.Formula:
    """Plain arithmetic is its own. A named function is written for real numbers, so it needs one."""
    if formula in _COUNTERPARTS:
        return _COUNTERPARTS[formula]
    if getattr(formula, "__module__", None) in (f.__name__, special.__name__):
        raise UnsupportedError("not implemented for complex numbers")
    return formula
