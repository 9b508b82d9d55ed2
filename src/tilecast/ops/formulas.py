"""Functions of single values. `ops.elementwise` maps them over tensors."""

import math
from collections.abc import Callable
from functools import partial

from tilecast.ir.expr import FALSE, Expr, Operand, const
from tilecast.ir.expr.scalar import apply, bitcast, clamp, is_nan, maximum, minimum, multiply_add, select
from tilecast.support.dtypes import F32, F64, I32, I64

__all__ = ["clamp", "is_nan", "maximum", "minimum", "select"]

Formula = Callable[..., Expr]
# By the bits of a float. Each step is exact, and removes 50 bits of the quotient or more.
_REMAINDER_STEPS = {16: 6, 32: 6, 64: 43}
_HUGE = 2.0**28  # Beside its square, 1 is lost in rounding.

exp, log, sqrt, tanh, erf, sin, cos = (partial(apply, op) for op in ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos"))


def _rounding(op: str) -> Formula:
    return lambda x: apply(op, x) if x.dtype.is_float else x


floor, ceil, trunc, round_to_even = map(_rounding, ("floor", "ceil", "trunc", "round"))


def reciprocal(x: Expr) -> Expr:
    return 1 / x


def rsqrt(x: Expr) -> Expr:
    return 1 / sqrt(x)


def cube_root(x: Expr) -> Expr:
    return with_sign_of(apply("pow", abs(x).to(F64), 1 / 3).to(x.dtype), x)


def log2(x: Expr) -> Expr:
    return (log(x.to(F64)) / math.log(2)).to(x.dtype)


def log10(x: Expr) -> Expr:
    return log(x) / math.log(10)


def erfc(given: Expr) -> Expr:
    """In the tail, where 1 - erf cancels, by its continued fraction."""
    x = given.to(F64)
    fraction = x
    for n in reversed(range(1, 60 if given.dtype is F64 else 8)):
        fraction = x + (n / 2) / fraction
    return select(x > (2 if given.dtype is F64 else 4), exp(-x * x) / math.sqrt(math.pi) / fraction, 1 - erf(x)).to(
        given.dtype
    )


def round_away(x: Expr) -> Expr:
    """Ties go away from zero."""
    return select(abs(x - trunc(x)) >= 0.5, trunc(x) + sign(x), trunc(x))


def count_ones(x: Expr) -> Expr:
    """`x` is unsigned, as it is for the next."""
    ones: int = 2**x.dtype.bits - 1
    x -= x >> 1 & ones // 3
    x = (x & ones // 5) + (x >> 2 & ones // 5)
    return (x + (x >> 4) & ones // 17) * (ones // 255) >> x.dtype.bits - 8


def leading_zeros(x: Expr) -> Expr:
    for step in range(x.dtype.bits.bit_length() - 1):
        x |= x >> 2**step
    return count_ones(~x)


def sign(x: Expr) -> Expr:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def is_infinite(x: Expr) -> Expr:
    return abs(x).eq(math.inf) if x.dtype.is_float else FALSE


def truncated_divide(a: Expr, b: Expr) -> Expr:
    return trunc(a / b) if a.dtype.is_float else apply("quotient", a, b)


def divide(a: Expr, b: Expr) -> Expr:
    """As in C: integers are rounded towards zero."""
    return a / b if a.dtype.is_float else truncated_divide(a, b)


def truncated_remainder(a: Expr, b: Expr) -> Expr:
    """The remainder with the sign of `a`."""
    if not a.dtype.is_float:
        return a - truncated_divide(a, b) * b
    x, y = abs(a).to(F64), abs(b).to(F64)
    for _ in range(_REMAINDER_STEPS[a.dtype.bits]):
        step = y
        for _ in range(2 if a.dtype is F64 else 0):  # A multiple of the divisor does as well, and cannot overflow.
            step = select(abs(x) * 2.0**-1000 > step, step * 2.0**1000, step)
        x = select(abs(x) < y, x, multiply_add(-trunc(x / step), step, x))
    return with_sign_of(select(x < 0, x + y, x).to(a.dtype), a)


def _overshoots(remainder: Expr, b: Expr) -> Expr:
    return remainder.ne(0) & ((remainder < 0) ^ (b < 0))


def floored_remainder(a: Expr, b: Expr) -> Expr:
    """The remainder with the sign of `b`."""
    remainder = truncated_remainder(a, b)
    return select(_overshoots(remainder, b), remainder + b, remainder)


def floored_divide(a: Expr, b: Expr) -> Expr:
    remainder = truncated_remainder(a, b)
    correction = _overshoots(remainder, b).to(a.dtype)
    if not a.dtype.is_float:
        return truncated_divide(a, b) - correction
    return select(b.eq(0), a / b, round_to_even((a - remainder) / b) - correction)


def power(x: Expr, y: Expr) -> Expr:
    if y.value is not None and x.dtype.is_float and abs(y.value) == 0.5:
        return sqrt(x) if y.value > 0 else rsqrt(x)
    if y.value in range(-4 if x.dtype.is_float else 0, 5):
        repeated = math.prod([x] * abs(int(y.value)), start=const(1, x.dtype))
        return repeated if y.value >= 0 else 1 / repeated
    if x.dtype.is_float:
        return apply("pow", x, y.to(x.dtype))
    if y.dtype.is_float:
        return apply("pow", x.to(F64), y.to(F64)).to(x.dtype)
    total = const(1, x.dtype)
    square = x
    for bit in range(y.dtype.bits - 1):
        total = select(((y >> bit) & 1).ne(0), total * square, total)
        square = square * square
    return select((y < 0) & abs(x).ne(1), 0, total)


def log1p(x: Expr) -> Expr:
    rounded = 1 + x
    # The ratio cancels what was lost in rounding 1 + x.
    return select(rounded.eq(1) | x.eq(math.inf), x, log(rounded) * (x / (rounded - 1)))


def expm1(x: Expr) -> Expr:
    half = tanh(x * 0.5)
    return select(abs(x) < 1, 2 * half / (1 - half), exp(x) - 1)


def tan(x: Expr) -> Expr:
    return sin(x) / cos(x)


def is_negative(x: Expr) -> Expr:
    """True of -0 too."""
    return bitcast(x, I64 if x.dtype is F64 else I32) < 0 if x.dtype.is_float else x < 0


def with_sign_of(magnitude: Expr, x: Expr) -> Expr:
    return select(is_negative(x), -abs(magnitude), abs(magnitude))


def sinh(x: Expr) -> Expr:
    return tanh(x) * cosh(x)


def cosh(x: Expr) -> Expr:
    root = exp(abs(x) * 0.5)  # exp(x) would overflow before the result does.
    return root * 0.5 * root + 0.5 / root / root


def asinh(x: Expr) -> Expr:
    size = abs(x)
    near = log1p(size + x * x / (1 + sqrt(1 + x * x)))
    return with_sign_of(select(size > _HUGE, log(size) + math.log(2), near), x)


def acosh(x: Expr) -> Expr:
    near = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return select(x > _HUGE, log(x) + math.log(2), near)


def atanh(x: Expr) -> Expr:
    return with_sign_of(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


def atan2(y: Expr, x: Expr) -> Expr:
    small = minimum(abs(x), abs(y))
    large = maximum(abs(x), abs(y))
    ratio = select(large.eq(0), 0, select(small.eq(large), 1, small / large))
    halved = ratio / (1 + sqrt(1 + ratio * ratio))  # The tangent of half the angle, where the series is quick.
    series = const(0, x.dtype)
    for n in reversed(range(21 if x.dtype is F64 else 9)):
        series = multiply_add(series, halved * halved, 2 * (-1) ** n / (2 * n + 1))
    angle = select(abs(y) > abs(x), math.pi / 2 - series * halved, series * halved)
    return with_sign_of(select(is_negative(x), math.pi - angle, angle), y)


def atan(x: Expr) -> Expr:
    return atan2(x, const(1, x.dtype))


def asin(x: Expr) -> Expr:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Expr) -> Expr:
    return atan2(sqrt((1 - x) * (1 + x)), x)


def shift_left(x: Expr, count: Expr) -> Expr:
    return select((count >= 0) & (count < x.dtype.bits), apply("shl", x, count & (x.dtype.bits - 1)), 0)


def shift_right(x: Expr, count: Expr) -> Expr:
    shifted = apply("shr", x, count & (x.dtype.bits - 1))
    return select((count >= 0) & (count < x.dtype.bits), shifted, -(x < 0).to(x.dtype))


def relu(x: Expr) -> Expr:
    return maximum(x, 0)


def leaky_relu(x: Expr, slope: Operand) -> Expr:
    return select(x < 0, x * slope, x)


def elu(x: Expr, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Expr:
    return select(x > 0, x, alpha * expm1(x * input_scale)) * scale


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def silu(x: Expr) -> Expr:
    return x / (1 + exp(-x))


def hard_sigmoid(x: Expr, slope: float = 1 / 6, offset: float = 0.5) -> Expr:
    return clamp(multiply_add(x, slope, offset), 0, 1)


def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x)


def softplus(x: Expr) -> Expr:
    return relu(x) + log1p(exp(-abs(x)))


def mish(x: Expr) -> Expr:
    return x * tanh(softplus(x))


def gelu(x: Expr, approximate: str = "none") -> Expr:
    """Neither form adds 1 to a value near -1, which would cancel far below 0."""
    if approximate == "tanh":
        slope = -2 * math.sqrt(2 / math.pi)
        return x / (1 + exp(x * multiply_add(x * x, slope * 0.044715, slope)))
    return x * apply("normal_cdf", x)


def as_float(x: Expr) -> Expr:
    return x if x.dtype.is_float else x.to(F32)
