"""Reductions and scans with any associative function, of several tensors at once."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tilecast.ir.expr import ONE, Expr, const, index
from tilecast.ir.expr.scalar import maximum, select
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops.control import loop
from tilecast.ops.views import padded_element, replaced, reshape, transpose

Combiner = Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]
_RADIX = 4  # Loads with a longer stride would be gathers.


def computed_together(shape: Sequence[Expr], formulas: Callable[..., Sequence[Expr]]) -> list[Tensor]:
    values: list[Expr] = []

    def first(*i: Expr) -> Expr:
        values.extend(formulas(*i))
        return values[0]

    return [compute(shape, first), *(compute(shape, lambda *_, value=value: value) for value in values[1:])]


def _repeated(count: Any, values: Sequence[Any], goes_on: Callable[..., Expr], body: Callable[..., Any]) -> Any:
    """A loop that is unrolled if the `count` is static."""
    if count.value is None:
        return loop(values, goes_on, body)
    while goes_on(*values).value:
        values = body(*values)
    return values


def fold(combine: Combiner, operands: Sequence[Tensor], starts: Sequence[Expr], axes: Sequence[int]) -> list[Tensor]:
    """As a tree, which keeps the elements in their order. The `starts` fill its gaps."""
    kept = [axis for axis in range(operands[0].rank) if axis not in axes]
    outer = [operands[0].shape[axis] for axis in kept]
    count = index.product(operands[0].shape[axis] for axis in axes)
    rows = [reshape(transpose(x, [*kept, *sorted(axes)]), [*outer, count]) for x in operands]

    def elements(current: Sequence[Tensor], at: Sequence[Expr]) -> Sequence[Expr]:
        return [padded_element(x, at, start) for x, start in zip(current, starts, strict=True)]

    def shorten(*current: Tensor) -> list[Tensor]:
        def merged(*i: Expr) -> Sequence[Expr]:
            return reduce(combine, (elements(current, [*i[:-1], _RADIX * i[-1] + n]) for n in range(_RADIX)))

        return computed_together([*outer, index.ceildiv(current[0].shape[-1], _RADIX)], merged)

    rows = _repeated(count, rows, lambda *current: current[0].shape[-1] > 1, shorten)
    return computed_together(outer, lambda *i: combine(starts, elements(rows, [*i, const(0)])))


def running(combine: Combiner, operands: Sequence[Tensor], axis: int) -> list[Tensor]:
    """Each pass doubles the span that an element covers."""
    shape = operands[0].shape

    def widen(span: Expr, *current: Tensor) -> list[Expr | Tensor]:
        def merged(*i: Expr) -> list[Expr]:
            own = [x[i] for x in current]
            before = [x[replaced(i, axis, maximum(i[axis] - span, 0))] for x in current]
            return [select(i[axis] < span, old, new) for old, new in zip(own, combine(before, own), strict=True)]

        return [2 * span, *computed_together(shape, merged)]

    return list(_repeated(shape[axis], [ONE, *operands], lambda span, *_: span < shape[axis], widen)[1:])
