"""Choosing the scale of each block of weights, and the code of each weight. Rows of `ENCODINGS` are made of these."""

import itertools
from collections.abc import Callable, Sequence

from tilecast.ir.expr import ZERO, Expr, const, reduction
from tilecast.ir.expr.scalar import apply, clamp, minimum, select
from tilecast.ir.graph.tensors import Tensor, stored_formula
from tilecast.support.dtypes import BF16, F32, I32

# A block's largest weight is tried as each of these codes. Those past -8 give it up for the sake of the others.
_CODES_OF_THE_PEAK = tuple(-6.5 - n / 4 for n in range(12))


def nearest_code(weight: Expr, scale: Expr, least: int, greatest: int) -> Expr:
    """A scale that is 0, infinite or NaN gives 0, and speaks for itself in the product."""
    ratio = apply("round", weight * (1 / scale.to(F32)))
    return select(ratio.eq(ratio), clamp(ratio, least, greatest), 0)


def from_codebook(code: Expr, values: Sequence[float]) -> Expr:
    """`values[code]`, in registers. Their number is a power of two."""
    choices = [const(value, F32) for value in values]
    for bit in range(len(values).bit_length() - 1):
        is_set = (code.to(I32) & 1 << bit).ne(0)
        choices = [select(is_set, odd, even) for even, odd in itertools.batched(choices, 2)]
    return choices[0]


def over_block(reducer: str, blocks: Tensor, at: Sequence[Expr], term: Callable[[Expr], Expr]) -> Expr:
    """Reduce `term(weight)` over the block at `at`."""
    return reduction.reduce(reducer, blocks.shape[-1:], lambda k: term(blocks[[*at, k]]))


def scale_of_peak(blocks: Tensor, greatest: int) -> list[Tensor]:
    return [stored_formula(blocks.shape[:-1], lambda *at: over_block("max", blocks, at, abs) / greatest)]


def scale_of_least_error(blocks: Tensor) -> list[Tensor]:
    """In bf16, for codes from -8 to 7. Its sign gives the largest weight the longer side."""
    shape = blocks.shape[:-1]

    def peak(*at: Expr) -> Expr:
        low, high = (over_block(reducer, blocks, at, lambda w: w) for reducer in ("min", "max"))
        return select(high > -low, high, low)

    def trial(at: Sequence[Expr], number: Expr) -> Expr:
        first, second = _CODES_OF_THE_PEAK[:2]
        return (peaks[at] / (first + number.to(F32) * (second - first))).to(BF16)

    def loss(number: Expr, *at: Expr) -> Expr:
        scale = trial(at, number).to(F32)

        def squared_miss(weight: Expr) -> Expr:
            miss = weight - nearest_code(weight, scale, -8, 7) * scale
            return miss * miss

        return over_block("sum", blocks, at, squared_miss)

    def best(*at: Expr) -> Expr:
        chosen = ZERO
        least = losses[[0, *at]]
        for n in range(1, len(_CODES_OF_THE_PEAK)):
            chosen = select(losses[[n, *at]] < least, n, chosen)
            least = minimum(least, losses[[n, *at]])
        return trial(at, chosen)

    peaks = stored_formula(shape, peak)
    losses = stored_formula([len(_CODES_OF_THE_PEAK), *shape], loss)
    return [stored_formula(shape, best)]
