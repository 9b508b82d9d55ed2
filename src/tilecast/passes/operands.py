"""Questions about a contraction's operands that several passes ask."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilecast.ir.expr import ONE, Expr, Operand, const, index
from tilecast.ir.expr.patterns import Roles, axes_in, factors, without_casts
from tilecast.ir.expr.reduction import axes_of
from tilecast.ir.expr.scalar import all_of, conjuncts, in_range, select
from tilecast.ir.graph.tensors import Compute, Location, Tensor, positions_for, stored
from tilecast.ir.nest import split_axes
from tilecast.ops.core import as_value
from tilecast.support.dtypes import INDEX

FEWEST_WEIGHTS = 2**10  # Of a matrix that is worth a form of its own.


@dataclass(frozen=True)
class Operands:
    """The two reads of a contraction. If either is of a constant, `weight` is."""

    data: Expr
    weight: Expr
    summed: tuple[Expr, ...]

    @classmethod
    def of(cls, contraction: Expr) -> "Operands":
        data, weight = sorted(map(without_casts, factors(contraction) or ()), key=lambda read: read.tensor.is_constant)
        return cls(data, weight, axes_of(contraction))

    @property
    def has_weights(self) -> bool:
        return self.weight.tensor.is_constant and not self.data.tensor.is_constant

    def summed_dimensions(self, read: Expr) -> list[int]:
        return [d for d, position in enumerate(read.indices) if not position.free.isdisjoint(self.summed)]

    @property
    def sliding(self) -> list[int]:
        """The dimensions of the data along which a window slides."""
        others = axes_in(self.data) - set(self.summed) - self.weight.free
        return [d for d in self.summed_dimensions(self.data) if not self.data.args[d].free.isdisjoint(others)]

    def is_depthwise(self, tensor: Compute) -> bool:
        """Whether no axis of the result is the weight's alone, so that no element of the data is reused across it."""
        axes = [axis for axis in tensor.axes if axis.extent is not ONE]
        axes, product = split_axes(axes, self.data * self.weight.to(self.data.dtype))
        return not Roles.of(axes, *without_casts(product).args).right

    def sums_in_groups(self, tensor: Compute, group: int) -> bool:
        """Whether a dot-product instruction could take the sum `group` terms at a time: channels come first."""
        return (self.summed[0].extent % group).value == 0 and not self.is_depthwise(tensor)


def from_padded_copy(
    read: Expr, fill: Operand, locations: Sequence[Location], innermost: Sequence[int] = ()
) -> Expr | None:
    """The same read from a copy that holds its padding, with the `innermost` dimensions stored last."""
    source: Tensor = read.tensor
    *indices, mask = read.args
    ends = [(index.extreme(i, -1), index.extreme(i, 1)) for i in indices]
    spans = [(low, high - low + 1) for low, high in ends if low is not None and high is not None]
    if len(spans) < source.rank:
        return None
    shape = [length for _, length in spans]
    positions = [i + low for i, (low, _) in zip(positions_for(shape), spans, strict=True)]
    tests = [_in_terms_of(test, indices, positions) for test in conjuncts(mask)]
    if any(test is None for test in tests):
        return None
    inside = all_of(test for test in tests if test is not None)
    element = source.element(positions, inside & all_of(map(in_range, positions, source.shape)))
    filler = as_value(fill, source.dtype)
    layout = sorted(range(source.rank), key=innermost.__contains__)
    copy = stored(
        shape, element if filler is const(0, source.dtype) else select(inside, element, filler), locations, layout
    )
    return copy[[i - low for i, (low, _) in zip(indices, spans, strict=True)]]


def _in_terms_of(test: Expr, indices: Sequence[Expr], positions: Sequence[Expr]) -> Expr | None:
    """The same test of `positions`, if it compares one of the `indices` with a size."""
    if test.op == "lt" and test.args[0].dtype is INDEX:
        for old, new in zip(indices, positions, strict=True):
            for sign in (1, -1):
                if index.is_size(rest := test.args[0] - sign * old):
                    return sign * new + rest < 0
    return None
