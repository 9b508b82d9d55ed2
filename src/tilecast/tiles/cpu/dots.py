"""Dot products with lanes along the sum: as many at once as a vector has lanes, added up by one tree of shuffles."""

from collections.abc import Sequence

from tilecast.ir.expr import Expr, const, lane
from tilecast.ir.expr.scalar import multiply_add
from tilecast.ir.kernel import Builder, shuffle
from tilecast.tiles.totals import Span
from tilecast.tiles.vectors import evaluate, vector_steps


def dots(code: Builder, left: Expr, rights: Sequence[Expr], depth: Expr, span: Span) -> Expr:
    """Lane n is the sum of `left * rights[n]` over a span of `depth`."""
    width = len(rights)
    accumulators = [code.local(const(0, left.dtype), lane(width)) for _ in rights]
    for (step,) in vector_steps(code, span.length, width, start=span.start):
        here = {depth: step.position}
        shared = code.let(evaluate(left, here, step.mask))
        for total, right in zip(accumulators, rights, strict=True):
            code.assign(total, multiply_add(shared, evaluate(right, here, step.mask), total))
    evens, odds = (range(first, 2 * width, 2) for first in range(2))
    while len(accumulators) > 1:
        pairs = zip(accumulators[::2], accumulators[1::2], strict=True)
        accumulators = [code.let(shuffle(a, b, evens) + shuffle(a, b, odds)) for a, b in pairs]
    return accumulators[0]
