"""What a sum over an encoded weight can leave until its end."""

from dataclasses import dataclass

from tilecast.encodings.words import Unpacked
from tilecast.ir.expr import Expr, const
from tilecast.support.dtypes import F32


@dataclass(frozen=True)
class Affine:
    """A weight as (code - zero) * scale + minimum, where only the code changes along an axis."""

    unscaled: Expr
    scale: Expr
    minimum: Expr | None
    packed: Unpacked | None  # The code, if that is an integer within a word.
    zero: Expr  # Of such a code.

    @classmethod
    def of(cls, weight: Expr, along: Expr) -> "Affine":
        unscaled = weight.args[0] if weight.op == "decoded" else weight
        minimum = None
        if unscaled.op == "add" and unscaled.dtype is F32:
            fixed, moving = sorted(unscaled.args, key=lambda term: along in term.free)
            if along not in fixed.free:
                minimum = fixed
                unscaled = moving
        scale = const(1, F32)
        while unscaled.op == "mul" and unscaled.dtype is F32:
            fixed, moving = sorted(unscaled.args, key=lambda factor: along in factor.free)
            if along in fixed.free:
                break
            scale *= fixed
            unscaled = moving
        code = unscaled.args[0] if unscaled.op == "cast" and unscaled.dtype is F32 else unscaled
        zero = const(-0.0, F32)
        while code.op == "sub" and code.dtype.is_integer and along not in code.args[1].free:
            zero += code.args[1].to(F32)
            code = code.args[0]
        return cls(unscaled, scale, minimum, Unpacked.of(code), zero)
