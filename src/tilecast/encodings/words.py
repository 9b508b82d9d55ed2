"""Fields of under 8 bits, side by side in 32-bit words with the first lowest. Integers count up from their least."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from tilecast.ir.expr import Expr
from tilecast.ir.expr.scalar import bitcast
from tilecast.support.dtypes import I32, U8, U32, DType


def per_word(dtype: DType) -> int:
    """1 for a type that stays as it is."""
    return U32.bits // dtype.width if dtype.is_coded and dtype.width in (2, 4) else 1


def word_of(dtype: DType, value: Callable[[int], Expr]) -> Expr:
    """The word that holds `value(0)`, `value(1)` and so on."""

    def bits(x: Expr) -> Expr:
        return x.to(I32) - dtype.limits[0] if dtype.kind == "coded integer" else bitcast(x, U8) & 2**dtype.width - 1

    return reduce(operator.or_, (bits(value(n)).to(U32) << n * dtype.width for n in range(per_word(dtype))))


def from_word(read: Expr, word: Expr, position: Expr) -> dict[Expr, Expr]:
    """What to substitute so that a formula takes a `read` from the word that holds this position."""
    dtype = read.dtype
    bits = word >> (position % per_word(dtype) * dtype.width).to(U32) & 2**dtype.width - 1
    if dtype.kind != "coded integer":
        return {read: bitcast(bits.to(U8), dtype)}
    value = bits.to(I32) - abs(dtype.limits[0])
    return {read.to(I32): value, read: value.to(dtype)}


@dataclass(frozen=True)
class Unpacked:
    """An integer that is `width` bits of a word, from bit `shift` on."""

    word: Expr
    shift: Expr
    width: int

    @classmethod
    def of(cls, code: Expr) -> "Unpacked | None":
        match code:
            case Expr("cast", (Expr("and", (Expr("shr", (word, Expr("cast", (shift,)))), mask)),)) if mask.value:
                return cls(word, shift, mask.value.bit_length())
        return None
