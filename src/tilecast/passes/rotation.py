"""Turning both operands of a product by the same orthogonal matrix, so that they lose less when they are rounded.

A few channels of a transformer are many times the others, and with one scale for a row they leave the others few codes.
The matrix spreads each over up to 32 channels. It is a Kronecker product of small ones, so it takes a few additions for
each element. The channels that it mixes lie far apart, which keeps vectors whole.
"""

import math
from collections.abc import Sequence
from functools import reduce

from tilecast.ir.expr import TRUE, Expr, Size, index
from tilecast.ir.expr.patterns import axes_in
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph.tensors import Compute, positions_for, stored
from tilecast.ir.nest import extents
from tilecast.passes.operands import Operands
from tilecast.support.dtypes import F32

LANES = 16
MOST_MIXED = 32


def rotated(product: Compute, operands: Operands) -> Operands:
    """As they are, unless it is a plain matrix product whose depth has factors of 2 or 3 to spare."""
    reads = operands.data, operands.weight
    depth = operands.summed[0].extent.value
    if len(operands.summed) > 1 or operands.sliding or any(read.mask is not TRUE for read in reads) or not depth:
        return operands
    factors: list[int] = []
    for prime in 2, 3:
        while depth % (LANES * math.prod(factors) * prime) == 0 and math.prod(factors) * prime <= MOST_MIXED:
            factors.append(prime)
    if not factors:
        return operands
    # Each factor of 2 leaves out its 1/√2, and the weights make up for both sides.
    scales = 1, 0.5 ** factors.count(2)
    data, weight = (_turned(product, *pair, operands.summed[0], factors) for pair in zip(reads, scales, strict=True))
    return Operands(data, weight, operands.summed)


def _turned(product: Compute, read: Expr, scale: float, along: Expr, factors: Sequence[int]) -> Expr:
    others = [axis for axis in product.axes if axis in axes_in(read)]
    parts: list[Size] = [*factors, along.extent // math.prod(factors)]
    shape = [*extents(others), *parts]
    *positions, rest = positions_for(shape)
    row = dict(zip(others, positions, strict=False))
    targets = positions[len(others) :]

    def mixed(sources: Sequence[int]) -> Expr:
        if len(sources) == len(factors):
            value = substitute(read, row | {along: index.ravel([*sources, rest], parts)}).to(F32)
            # Without these signs, the mean of a row would gather in one channel.
            return -value if sum(a * b for a, b in zip(sources[::2], sources[1::2], strict=False)) % 2 else value
        terms = [mixed([*sources, n]) for n in range(factors[len(sources)])]
        results = _small_rotation(terms)
        return reduce(lambda x, n: select(targets[len(sources)].eq(n), results[n], x), range(1, len(terms)), results[0])

    turned = stored(shape, mixed([]) * scale, product.locations)
    # Weights keep the order of their dimensions, which a tuning file's keys show.
    axes = [along, *others] if read.tensor.is_constant and along is read.indices[0] else [*others, along]
    at = dict(zip(axes, positions_for(extents(axes)), strict=True))
    element = turned[[*map(at.__getitem__, others), *index.unravel(at[along], parts)]]
    return stored(extents(axes), element, product.locations)[axes]


def _small_rotation(x: Sequence[Expr]) -> list[Expr]:
    """Hadamard's for two elements, and for three a reflection."""
    if len(x) == 2:
        return [x[0] + x[1], x[0] - x[1]]
    twice_the_mean = (x[0] + x[1] + x[2]) * (2 / 3)
    return [each - twice_the_mean for each in x]
