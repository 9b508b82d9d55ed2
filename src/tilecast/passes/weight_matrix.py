"""Seeing a contraction's weights as matrices, [*slices, row, depth], however it reads them.

A slice is chosen by a batch axis, by a data-dependent size such as a layer's number, or by an index from a table.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilecast.ir.expr import ONE, TRUE, Expr, axis, index, is_data_dependent
from tilecast.ir.expr.patterns import axes_in, lookups_in
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.graph.tensors import Compute
from tilecast.ir.nest import extents, flattened
from tilecast.passes.operands import FEWEST_WEIGHTS, Operands


@dataclass(frozen=True)
class WeightMatrix:
    read: Expr  # In terms of `axes`.
    axes: Sequence[Expr]
    places: Sequence[Expr]  # What each of `axes` is in the contraction.
    is_plain: bool  # Whether there is one summed axis and no window, and the results lie along the rows.

    @classmethod
    def of(cls, tensor: Compute, operands: Operands) -> "WeightMatrix | None":
        if not operands.has_weights or operands.weight.mask is not TRUE:
            return None
        lookups = lookups_in(operands.weight)
        slices = {lookup: _slice_axis(n, lookup) for n, lookup in enumerate(lookups) if _is_bounded(lookup)}
        read = substitute(operands.weight, slices)
        result_axes = [tensor.axes[d] for d in tensor.layout if tensor.shape[d] is not ONE]
        shared = [a for a in result_axes if a in read.free and a in operands.data.free]
        summed = _whole_sum(read, operands, shared)
        own = [a for a in result_axes if a in read.free and a not in shared]
        choosers = [*sorted(read.free - axes_in(read), key=str), *(a for a in shared if a not in summed)]
        if not own or len(slices) < len(lookups) or any(not x.free.isdisjoint([*own, *summed]) for x in lookups):
            return None
        if not all(_is_bounded(x) and (x in shared or is_data_dependent(x)) for x in choosers):
            return None
        slices |= {x: _slice_axis(len(slices) + n, x) for n, x in enumerate(choosers)}
        row = axis("row", index.product(extents(own)))
        depth = axis("depth", index.product(extents(summed)))
        axes = [*slices.values(), row, depth]
        if not FEWEST_WEIGHTS <= (index.product(extents(axes)).value or 0) <= read.tensor.size.value:
            return None
        read = substitute(read, {x: slices[x] for x in choosers} | flattened(own, row) | flattened(summed, depth))
        places = [*slices, index.ravel(own, extents(own)), index.ravel(summed, extents(summed))]
        is_trailing = [a for a in result_axes if a not in shared][-len(own) :] == own
        return cls(read, axes, places, is_trailing and len(operands.summed) == 1 and not operands.sliding)

    @property
    def row(self) -> Expr:
        return self.axes[-2]

    @property
    def depth(self) -> Expr:
        return self.axes[-1]

    @property
    def shape(self) -> list[Expr]:
        return extents(self.axes)

    def placed(self, value: Expr) -> Expr:
        """`value` in the contraction's own axes."""
        return substitute(value, dict(zip(self.axes, self.places, strict=True)))


def _is_bounded(chooser: Expr) -> bool:
    return chooser.low >= 0 and chooser.high < 2**31


def _slice_axis(number: int, chooser: Expr) -> Expr:
    return axis(f"slice{number}", int(chooser.high) + 1)


def _whole_sum(read: Expr, operands: Operands, shared: Sequence[Expr]) -> list[Expr]:
    """The summed axes, with a convolution's channels last, and with the parts of a split sum before what they cut."""
    first, *others = operands.summed
    summed = [*others, first] if operands.sliding else [first, *others]
    for part in shared:
        for cut in operands.summed:
            if substitute(read, {cut: cut + part * cut.extent, part: 0}) is read:
                summed.insert(summed.index(cut), part)
                break
    return summed
