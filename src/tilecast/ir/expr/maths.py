"""Transcendental functions in plain arithmetic, so that they vectorise on every target and need no library.

The f32 coefficients are weighted least-squares fits, iterated towards equal relative error; each function is
within a few units in the last place. f64 uses Taylor series, which are slower but need no tables.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial

import numpy as np

from tilecast.ir.expr import Expr, const, intern
from tilecast.ir.expr.scalar import apply, bitcast, clamp, is_nan, maximum, minimum, multiply_add, select
from tilecast.support.dtypes import F32, F64, I32, I64, DType

# ln 2 in two parts, the first so short that its product with an exponent is exact.
_LN2 = {F32: (0.693359375, -2.1219444005e-4), F64: (0.6931471803691238, 1.9082149292705877e-10)}
_EXP = {
    F32: (1.0, 0.999999707, 0.499991493, 0.166676365, 0.0418979662, 0.00829030827),  # |x| <= ln(2)/2
    F64: tuple(1 / math.factorial(n) for n in range(14)),
}
# x * P(x²) / Q(x²), and the |x| from which the function rounds to ±1.
_ERF = (
    (1.12837915, 0.189667643, 0.0526681926, 0.00373838167, 0.000285063083, 2.06646806e-06),
    (1.0, 0.501421353, 0.113819298, 0.0149143482, 0.00115738496, 3.82700132e-05),
    3.9,
)
_TANH = (
    (0.999999979, 0.133810265, 0.00349558908, 2.0609097e-05, 1.33546799e-08),
    (1.0, 0.46714342, 0.0258769859, 0.000328563633, 7.77656625e-07),
    9.0,
)
# log2(Φ(-x)), and the x at which that is -127. Φ is then right to 5e-7, and down to -9 to a thousandth of its value.
_LOG_NORMAL_TAIL = (
    *(-1, -1.15114386, -0.45887469, -0.0534068682),
    *(0.00817881722, -0.00083803528, 4.96576459e-05, -1.26376941e-06),
)
_NORMAL_END = 12.9488
_MODERATE = {F32: (14, 4), F64: (24, 3)}  # Below 2 to this power, so many short pieces of pi reduce an angle.
_INVERSE_PI = (  # The hexadecimal digits of 1/pi.
    "517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28B1D5EF5DE2B0DB92371D2126E9700324977504E8C9"
    "0E7F0EF58E5894D39F74411AFA975DA24274CE38135A2FBF209CC8EB1CC1A99CFA4E422FC5DEFC941D8FFC4BFFEF02"
    "CC07F79788C5AD05368FB69B3F6793E584DBA7A31FB34F2FF516BA93DD63F5F2F8BD9E839CFBC529497535FDAFD8"
)
_INVERSE_PI_PIECES = [int(_INVERSE_PI[n : n + 7], 16) for n in range(0, len(_INVERSE_PI), 7)]  # Of 28 bits.


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def _format(dtype: DType) -> tuple[DType, int, int]:
    """The integer type of the same width, the mantissa's bits and the exponent's bias."""
    info = np.finfo(dtype.numpy)
    return I32 if dtype is F32 else I64, info.nmant, info.maxexp - 1


def _power_of_two(exponent: Expr, dtype: DType) -> Expr:
    _, mantissa_bits, bias = _format(dtype)
    return bitcast((exponent + bias) << mantissa_bits, dtype)


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """p near 1 and an integer n with exp(x) = p * 2**n."""
    integer, mantissa_bits, _ = _format(x.dtype)
    rounder = const(1.5 * 2**mantissa_bits, x.dtype)  # Adding this leaves the nearest integer in the low bits.
    shifted = multiply_add(x, math.log2(math.e), rounder)
    for part in _LN2[x.dtype]:
        x = multiply_add(shifted - rounder, -part, x)
    return polynomial(x, _EXP[x.dtype]), bitcast(shifted, integer) - bitcast(rounder, integer)


def exp(x: Expr) -> Expr:
    _, mantissa_bits, bias = _format(x.dtype)
    near_one, n = _split_exp(clamp(x, -(bias + mantissa_bits + 2) * math.log(2), (bias + 2) * math.log(2)))
    # Two steps reach the denormals and infinity, which no single power of two does.
    return near_one * _power_of_two(n >> 1, x.dtype) * _power_of_two(n - (n >> 1), x.dtype)


def exp_of_nonpositive(x: Expr) -> Expr:
    """A cheaper exp for a softmax. A masked score makes no denormal on its way to 0, which some CPUs are slow at."""
    _, mantissa_bits, bias = _format(x.dtype)
    lift = mantissa_bits + 2
    near_one, n = _split_exp(maximum(x, -(bias + lift) * math.log(2)))
    return near_one * _power_of_two(n + lift, x.dtype) * 2.0**-lift


def attention_weight(x: Expr) -> Expr:
    """Cheaper still, for f32. Its relative error grows with -x, and it gives 0 in place of most denormals: such
    weights are nothing beside the row's weight of 1.
    """
    _, mantissa_bits, bias = _format(F32)
    x = maximum(x, -bias * math.log(2))
    rounder = const(1.5 * 2**mantissa_bits + bias, F32)
    shifted = multiply_add(x, math.log2(math.e), rounder)
    near_one = polynomial(multiply_add(shifted - rounder, -math.log(2), x), _EXP[F32])
    return near_one * bitcast(bitcast(shifted, I32) << mantissa_bits, F32)


def log(x: Expr) -> Expr:
    integer, mantissa_bits, _ = _format(x.dtype)
    denormal = x < float(np.finfo(x.dtype.numpy).tiny)
    bits = bitcast(select(denormal, x * 2.0**mantissa_bits, x), integer)
    # x = m * 2**n with m between √½ and √2, and log(m) = 2 atanh(s).
    n = (bits - bitcast(const(math.sqrt(0.5), x.dtype), integer)) >> mantissa_bits
    m = bitcast(bits - (n << mantissa_bits), x.dtype)
    s = (m - 1) / (m + 1)
    total = s * polynomial(s * s, [2 / (2 * k + 1) for k in range(5 if x.dtype is F32 else 11)])
    exponent = (n.to(I32) - select(denormal, const(mantissa_bits, I32), 0)).to(x.dtype)
    for part in reversed(_LN2[x.dtype]):
        total = multiply_add(exponent, part, total)
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), total, special)


def _saturating_rational(x: Expr, numerator: Sequence[float], denominator: Sequence[float], limit: float) -> Expr:
    square = x * x
    ratio = apply("moderate_div", x * polynomial(square, numerator), polynomial(square, denominator))
    return clamp(select(square > limit * limit, x, ratio), -1, 1)


def tanh(x: Expr) -> Expr:
    if x.dtype is F32:
        return _saturating_rational(x, *_TANH)
    twice = 2 * clamp(x, -20, 20)
    grown = select(abs(twice) < 0.3, twice * polynomial(twice, _EXP[F64][1:]), exp(twice) - 1)
    return grown / (grown + 2)


def erf(x: Expr) -> Expr:
    if x.dtype is F32:
        return _saturating_rational(x, *_ERF)
    # 2/√π · x · exp(-x²) · Σ (2x²)ⁿ / (2n+1)!!, whose terms are all positive.
    square = minimum(x * x, 36)
    series = polynomial(square, [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(100)])
    return clamp(2 / math.sqrt(math.pi) * x * exp(-square) * series, -1, 1)


def normal_cdf(x: Expr) -> Expr:
    """Φ(x). In f32, (1 + erf) / 2 would lose all digits of the lower tail."""
    if x.dtype is not F32:
        return multiply_add(erf(x * math.sqrt(0.5)), 0.5, 0.5)
    size = minimum(abs(x), _NORMAL_END)
    slope = polynomial(size, _LOG_NORMAL_TAIL[1:])
    rounder = 1.5 * 2**23 + 127 + _LOG_NORMAL_TAIL[0]  # Adding this leaves the biased exponent in the low bits.
    shifted = multiply_add(size, slope, rounder)
    fraction = multiply_add(size, slope, rounder - shifted)
    near_one = polynomial(fraction, [c * math.log(2) ** n for n, c in enumerate(_EXP[F32])])
    tail = near_one * bitcast(bitcast(shifted, I32) << 23, F32)
    return select(x < 0, tail, 1 - tail)


def _with_inverse_pi(x: Expr) -> tuple[Expr, list[Expr]]:
    """An f64 and some factors whose products add up to x/pi, but for whole turns.

    The leading pieces of 1/pi give a huge x only whole turns, so it is scaled down and meets later ones.
    """

    def factors_from(first: int, count: int) -> list[Expr]:
        return [const(math.ldexp(_INVERSE_PI_PIECES[first + n], -28 * (n + 1)), F64) for n in range(count)]

    if x.dtype is not F64:
        return x.to(F64), factors_from(0, 7)
    scale = const(1, F64)
    factors = factors_from(0, 8)
    for first in range(4, len(_INVERSE_PI_PIECES) - 7, 4):
        is_past = abs(x) >= 2.0 ** (28 * first + 53)
        scale = select(is_past, 2.0 ** (-28 * first), scale)
        factors = [select(is_past, later, own) for later, own in zip(factors_from(first, 8), factors, strict=True)]
    return x * scale, factors


def _acute(x: Expr, phase: float) -> Expr:
    """The acute angle with the sine of x + phase*pi.

    Products with 28-bit pieces of 1/pi are exact, so whole turns drop out.
    """
    wide, factors = _with_inverse_pi(x)
    pieces = [wide]
    if x.dtype is F64:
        head = bitcast(bitcast(wide, I64) & -(2**29), F64)
        middle = bitcast(bitcast(wide - head, I64) & -(2**29), F64)
        pieces = [head, middle, wide - head - middle]

    def wrapped(half_turns: Expr) -> Expr:
        return half_turns - 2 * apply("round", half_turns * 0.5)

    total = const(phase, F64)
    for factor in factors:
        for piece in pieces:
            total = total + wrapped(piece * factor)
    total = wrapped(total)
    return (select(abs(total) > 0.5, select(total > 0, 1 - total, -1 - total), total) * math.pi).to(x.dtype)


def _sine_of_acute(angle: Expr) -> Expr:
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7 if angle.dtype is F32 else 12)]
    return clamp(angle * polynomial(angle * angle, terms), -1, 1)


def _pieces_of_pi(bits: int, count: int) -> Iterator[float]:
    """So many of so many bits, and then the rest."""
    rest = Fraction(16 ** len(_INVERSE_PI), int(_INVERSE_PI, 16))
    for n in range(1, count + 1):
        unit = Fraction(4, 2 ** (n * bits))
        yield float(rest // unit * unit)
        rest %= unit
    yield float(rest)


def _acute_if_moderate(x: Expr, phase: float) -> Expr:
    """As `_acute`, for angles whose turns times short pieces of pi are exact."""
    integer, mantissa_bits, _ = _format(x.dtype)
    range_bits, count = _MODERATE[x.dtype]
    rounder = 1.5 * 2**mantissa_bits
    shifted = multiply_add(x, 1 / math.pi, phase) + rounder
    for piece in _pieces_of_pi(mantissa_bits + 1 - range_bits, count):
        x = multiply_add(shifted - rounder - phase, -piece, x)
    sign = bitcast(shifted, integer) << integer.bits - 1
    return bitcast(bitcast(x, integer) ^ sign, x.dtype)


def sine(op: str, x: Expr, has_shortcuts: bool = False) -> Expr:
    """`op` is sin or cos."""
    phase = 0.5 if op == "cos" else 0
    angle = _acute(x, phase)
    for dtype in dict.fromkeys([F64, x.dtype]) if has_shortcuts else ():
        is_large = ~(abs(x) < 2 ** _MODERATE[dtype][0])
        angle = intern("rarely", x.dtype, (is_large, angle, _acute_if_moderate(x.to(dtype), phase).to(x.dtype)))
    result = _sine_of_acute(angle)
    return result if phase else select(x.eq(0), x, result)  # A zero keeps its sign.


def power(x: Expr, y: Expr) -> Expr:
    # In f64, since exp magnifies the error of its argument.
    magnitude = exp(y.to(F64) * log(abs(x).to(F64))).to(x.dtype)
    whole = apply("floor", y).eq(y)
    if x.dtype is F64:  # Whole powers of whole numbers are often converted to integers, where 4.99… would give 4.
        magnitude = select(whole & (y > 0) & apply("floor", x).eq(x), apply("round", magnitude), magnitude)
    odd = whole & apply("floor", y * 0.5).ne(y * 0.5)
    negative = bitcast(x, _format(x.dtype)[0]) < 0
    signed = select((x < 0) & (x > -math.inf) & ~whole, math.nan, select(negative & odd, -magnitude, magnitude))
    is_one = y.eq(0) | x.eq(1) | (x.eq(-1) & ~is_nan(y) & abs(y).eq(math.inf))
    return select(is_one, 1, signed)


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "in_order": lambda precedes: precedes,
    "only_where": lambda condition, value: value,
    "decoded": lambda formula: formula,
    "exp": exp,
    "exp_of_nonpositive": exp_of_nonpositive,
    "log": log,
    "tanh": tanh,
    "erf": erf,
    "normal_cdf": normal_cdf,
    "sin": partial(sine, "sin"),
    "cos": partial(sine, "cos"),
    "pow": power,
}
