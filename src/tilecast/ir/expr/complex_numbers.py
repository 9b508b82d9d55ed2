"""Arithmetic on complex values. Each is a pair of real expressions, so nothing past the front ends sees one."""

from collections.abc import Callable

from tilecast.errors import UnsupportedError
from tilecast.ir.expr import Expr, const, intern, scalar
from tilecast.support.dtypes import C64, C128, F64


def pair(real: Expr, imaginary: Expr) -> Expr:
    return intern("complex", C128 if real.dtype is F64 else C64, (real, imaginary))


def parts(z: Expr) -> tuple[Expr, ...]:
    return z.args if z.dtype.is_complex else (z, const(0, z.dtype))


def partwise(change: Callable[..., Expr], *values: Expr) -> Expr:
    return pair(*map(change, *map(parts, values)))


def hypotenuse(a: Expr, b: Expr) -> Expr:
    small = scalar.minimum(abs(a), abs(b))
    large = scalar.maximum(abs(a), abs(b))
    ratio = scalar.select(small.eq(large), 1, small / large)  # Squares of the parts themselves could overflow.
    return large * scalar.apply("sqrt", 1 + ratio * ratio)


def _quotient(a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
    scale = scalar.maximum(abs(c), abs(d))
    x, y = c / scale, d / scale
    size = c * x + d * y
    quotient = pair((a * x + b * y) / size, (b * x - a * y) / size)
    return scalar.select(scale.eq(0), pair(a / scale, b / scale), quotient)


def apply(op: str, *values: Expr) -> Expr:
    a, b = parts(values[0])
    c, d = parts(values[-1])
    match op:
        case "add" | "sub" | "neg":
            return partwise(lambda *reals: scalar.apply(op, *reals), *values)
        case "mul":
            return pair(a * c - b * d, a * d + b * c)
        case "div":
            return _quotient(a, b, c, d)
        case "abs":
            return hypotenuse(a, b)
        case "eq":
            return a.eq(c) & b.eq(d)
        case "lt" | "le":
            return (a < c) | (a.eq(c) & scalar.apply(op, b, d))
        case "min" | "max":
            return scalar.select((values[0] < values[1]).eq(op == "min"), *values)
    raise UnsupportedError("not implemented for complex numbers")
