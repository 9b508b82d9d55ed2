"""Questions about a contraction's operands that several passes ask."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilecast.ir.expr import ONE, TRUE, Expr, Operand, index
from tilecast.ir.expr.patterns import Roles, axes_in, factors, without_casts
from tilecast.ir.expr.reduction import axes_of
from tilecast.ir.expr.scalar import all_of, in_range
from tilecast.ir.graph.tensors import Compute, Location, Tensor, positions_for, stored
from tilecast.ir.nest import split_axes
from tilecast.ops.views import padded_element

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
    if len(spans) < source.rank or mask not in (TRUE, all_of(map(in_range, indices, source.shape))):
        return None
    shape = [length for _, length in spans]
    positions = [i + low for i, (low, _) in zip(positions_for(shape), spans, strict=True)]
    layout = sorted(range(source.rank), key=innermost.__contains__)
    copy = stored(shape, padded_element(source, positions, fill), locations, layout)
    return copy[[i - low for i, (low, _) in zip(indices, spans, strict=True)]]
