"""Telling where Winograd's method is as accurate as the direct sum.

The error of a direct sum is in proportion to S = Σ |weight|·|pixel| over the result's own window. Winograd's method
mixes every tap with every pixel of a tile's patch. The channels' errors are independent, so its error follows E, and
for all the windows of a tile S is at least L:

    E² = Σ over channels of (the largest tap · the patch's largest pixel)²
    L² = Σ over channels of (the smallest tap · the least sum of a window's pixels)²

A tile of an output channel is trusted if its *margin*, (SLACK·L)² - E², is finite and not negative. That is one more
matrix product, as large as two of the method's 36. It fails beside a lone bright pixel, a NaN or a window of zeros,
for taps that are masked, and long before a transform could overflow. Each channel counts as it does in the result, so
their scales do not matter.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from tilecast.ir.expr import Expr
from tilecast.ir.expr.scalar import bitcast, clamp, maximum, minimum, select
from tilecast.support.dtypes import F32, I32

# The smallest of nine taps is usually far below the rest, so it gets much slack, but never more than a few times the
# mean tap. A trained ResNet-50 then trusts 99% of its tiles for noise, and 92% for an image with saturated areas.
SLACK = 64
SLACK_OF_THE_MEAN = 8
LEAST_SQUARE = 2.0**-62  # The product of two does not underflow.
LEAST_NORMAL = 2.0**-126


def weight_factor(term: Expr, taps: Sequence[Expr], peak: Expr) -> Expr:
    """What a pair of channels gives to the first term of the margin, or to the second.

    `peak` is the output's largest weight. A faint filter is scaled up by it, to keep its squares in range.
    """
    sizes = [abs(tap / clamp(peak, LEAST_NORMAL, 1)) for tap in taps]
    mean = sum(sizes[1:], sizes[0]) / len(sizes)
    allowed = minimum(SLACK * _extreme(minimum, sizes), SLACK_OF_THE_MEAN * mean)
    return select(term.eq(0), allowed * allowed, -_square_rounded_up(_extreme(maximum, sizes)))


def data_factor(term: Expr, patch: Sequence[Sequence[Expr]], is_result: Callable[[int, int], Expr]) -> Expr:
    """The same for one channel of a patch. A tile that overhangs has windows that are no result's."""
    sizes = [[abs(pixel) for pixel in row] for row in patch]
    tile = range(len(patch) - 2)
    across = [[row[j] + row[j + 1] + row[j + 2] for j in tile] for row in sizes]
    windows = [
        select(is_result(i, j), across[i][j] + across[i + 1][j] + across[i + 2][j], math.inf)
        for i in tile
        for j in tile
    ]
    least = _extreme(minimum, windows)
    largest = _extreme(maximum, [size for row in sizes for size in row])
    return select(term.eq(0), least * least, _square_rounded_up(largest))


def is_trusted(margin: Expr) -> Expr:
    return (margin >= 0) & (margin < math.inf)


def _square_rounded_up(size: Expr) -> Expr:
    return select(size.eq(0), 0, maximum(size * size, LEAST_SQUARE))


def _extreme(choose: Callable[[Expr, Expr], Expr], sizes: Sequence[Expr]) -> Expr:
    """Floats without a sign are ordered as their bits are, with NaN last. That takes one instruction, not three."""
    return bitcast(reduce(choose, (bitcast(size, I32) for size in sizes)), F32)
