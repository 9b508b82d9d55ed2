"""A top-k nest, taken apart for any kernel that runs it."""

from typing import NamedTuple

from tilecast.ir.expr import Expr, index
from tilecast.ir.expr.reduction import axes_of, operands_of
from tilecast.ir.nest import LoopNest


class TopK(NamedTuple):
    key: Expr
    along: Expr  # The axis of a row's keys.
    outer: list[Expr]  # The axes of the rows.
    results: int  # Of each row.

    @classmethod
    def of(cls, nest: LoopNest) -> "TopK":
        key, place, *_ = operands_of(nest.value)
        (along,) = axes_of(nest.value)
        outer = [a for a in nest.axes if a not in place.free]
        return cls(key, along, outer, index.product(a.extent for a in nest.axes if a in place.free).value)
