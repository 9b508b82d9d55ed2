"""What AMD's arithmetic instructions compute, by the word in their names. Scalar and vector forms share them."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from tilecast.emulator.amd.state import U32, U64
from tilecast.emulator.memory import Array
from tilecast.emulator.numbers import bit_field, flushed, fused_multiply_add, high_product, leading_zeros


def _count(x: Array, count: Array) -> Array:
    return (count.view(f"u{count.itemsize}") % (8 * x.itemsize)).astype(x.dtype)


def _left(x: Array, count: Array) -> Array:
    return np.asarray(x << _count(x, count))


def _right(x: Array, count: Array) -> Array:
    return np.asarray(x >> _count(x, count))


def _permuted(a: Array, b: Array, control: Array) -> Array:
    both = a.astype(U64) << 32 | b
    result = np.zeros((1, 1), U32)
    for n in range(4):
        choice = (control >> 8 * n & 255).astype(U64)
        sign = (both >> 16 * (choice & 3) + 15 & 1) * 255
        byte = np.where(
            choice < 8, both >> 8 * (choice & 7) & 255, np.where(choice < 12, sign, (choice > 12) * U64.type(255))
        )
        result = result | byte.astype(U32) << 8 * n
    return result


def _reversed(x: Array) -> Array:
    return np.packbits(np.unpackbits(x.byteswap()[..., None].view(np.uint8), -1), -1, "little").view(x.dtype)[..., 0]


def _first_bit_from_the_top(x: Array) -> Array:
    """For a signed number, the first that differs from its sign."""
    differing = np.where(x < 0, ~x, x)
    return np.where(differing == 0, 2**32 - 1, leading_zeros(differing)).astype(U32)


def _first_bit_from_the_bottom(x: Array) -> Array:
    return np.where(x == 0, U32.type(2**32 - 1), np.bitwise_count(~x & (x - 1)))


def _approximation(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: flushed(function(flushed(x))) if x.itemsize == 4 else function(x)


def _fold(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda *values: reduce(function, values)


OPERATIONS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("mov", "movk", "accvgpr_read", "accvgpr_write", "accvgpr_mov"), lambda x: x),
    **dict.fromkeys(("add", "add3", "addk"), _fold(np.add)),
    "sub": np.subtract,
    "subrev": lambda a, b: b - a,
    **dict.fromkeys(("mul", "mul_lo", "mulk"), np.multiply),
    "mul_hi": high_product,
    **dict.fromkeys(("mad", "mad_legacy", "mac", "madak"), lambda a, b, c: a * b + c),
    **dict.fromkeys(("fma", "fmac", "fmaak", "fmamk", "div_fmas"), fused_multiply_add),
    "madmk": lambda a, b, c: a * b + c,
    **dict.fromkeys(("min", "min3"), _fold(np.fmin)),
    **dict.fromkeys(("max", "max3"), _fold(np.fmax)),
    **dict.fromkeys(("minimum", "minimum3"), _fold(np.minimum)),
    **dict.fromkeys(("maximum", "maximum3"), _fold(np.maximum)),
    "minmax": lambda a, b, c: np.fmax(np.fmin(a, b), c),
    "maxmin": lambda a, b, c: np.fmin(np.fmax(a, b), c),
    "minimummaximum": lambda a, b, c: np.maximum(np.minimum(a, b), c),
    "maximumminimum": lambda a, b, c: np.minimum(np.maximum(a, b), c),
    "med3": lambda a, b, c: np.where(
        np.isnan(a) | np.isnan(b) | np.isnan(c), np.fmin(np.fmin(a, b), c), np.clip(c, np.fmin(a, b), np.fmax(a, b))
    ),
    "abs": np.abs,
    "absdiff": lambda a, b: np.abs(a - b),
    "sad": lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
    "and": np.bitwise_and,
    **dict.fromkeys(("or", "or3"), _fold(np.bitwise_or)),
    **dict.fromkeys(("xor", "xor3"), _fold(np.bitwise_xor)),
    "not": np.invert,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "and_or": lambda a, b, c: a & b | c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "lshl": _left,
    **dict.fromkeys(("lshr", "ashr"), _right),
    "lshlrev": lambda count, x: _left(x, count),
    **dict.fromkeys(("lshrrev", "ashrrev"), lambda count, x: _right(x, count)),
    "lshl_add": lambda a, count, c: _left(a, count) + c,
    "add_lshl": lambda a, b, count: _left(a + b, count),
    "lshl_or": lambda a, count, c: _left(a, count) | c,
    **{f"lshl{n}_add": lambda a, b, n=n: (a << n) + b for n in (1, 2, 3, 4)},
    "bfe": lambda x, start, length: bit_field(x, start & 31, length & 31),
    "bfi": lambda mask, a, b: mask & a | ~mask & b,
    "bfm": lambda length, start: _left(_left(np.ones_like(length), length) - 1, start),
    **dict.fromkeys(("bfrev", "brev"), _reversed),
    "ffbh": _first_bit_from_the_top,
    "ffbl": _first_bit_from_the_bottom,
    "bcnt": lambda x, before: np.bitwise_count(x) + before,
    "bcnt0": lambda x: np.bitwise_count(~x).astype(U32),
    "bcnt1": lambda x: np.bitwise_count(x).astype(U32),
    "perm": _permuted,
    "alignbit": lambda a, b, count: ((a.astype(U64) << 32 | b) >> (count & 31)).astype(U32),
    "alignbyte": lambda a, b, count: ((a.astype(U64) << 32 | b) >> 8 * (count & 3)).astype(U32),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rndne": np.rint,
    "fract": lambda x: np.minimum(x - np.floor(x), np.nextafter(x.dtype.type(1), x.dtype.type(0))),
    "ldexp": lambda x, n: np.ldexp(x, n.view(f"i{n.itemsize}")),
    **dict.fromkeys(("rcp", "rcp_iflag"), _approximation(np.reciprocal)),
    "rsq": _approximation(lambda x: 1 / np.sqrt(x)),
    "sqrt": _approximation(np.sqrt),
    "exp": _approximation(np.exp2),
    "log": _approximation(np.log2),
    # The last step of a division. It gives the rounded quotient whatever came before, so those steps need not scale.
    "div_fixup": lambda estimate, divisor, dividend: dividend / divisor,
}
# The operands of each that are 32 bits wide, when the others are 64.
NARROW_OPERANDS = {"lshlrev": 0, "lshrrev": 0, "ashrrev": 0, "lshl": 1, "lshr": 1, "ashr": 1, "lshl_add": 1, "ldexp": 1}

_ORDERED: dict[str, Callable[[Array, Array], Array]] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
}
COMPARISONS: dict[str, Callable[..., Array]] = {
    **_ORDERED,
    **{f"n{name}": lambda a, b, holds=holds: ~holds(a, b) for name, holds in _ORDERED.items()},
    "ne": np.not_equal,
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}
