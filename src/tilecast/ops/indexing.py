"""Reading at positions that are themselves data. Each index is checked once, and clamped where it is used."""

from collections.abc import Callable, Sequence

from tilecast.dtypes import I64, INDEX
from tilecast.errors import InputError
from tilecast.ir import reduction
from tilecast.ir.expr import Expr
from tilecast.ir.graph import Constant, Tensor, compute, positions_for, require
from tilecast.ir.scalar import clamp, in_range, select
from tilecast.ops.core import broadcast_indices, broadcast_shapes, known_values, normalize_axis, require_rank
from tilecast.ops.views import pick, replaced

Lookup = Callable[[Sequence[Expr]], Expr]


def _checked(indices: Tensor, extent: Expr, negative_wraps: bool) -> Lookup:
    """Require that all `indices` fit `extent`, and return a way to read them as positions."""
    if not indices.dtype.is_integer:
        raise InputError(f"indices must be integers, but they are {indices.dtype}")

    def unclamped(at: Sequence[Expr]) -> Expr:
        position = indices[at].to(INDEX)
        return select(position < 0, position + extent, position) if negative_wraps else position

    def fits(at: Sequence[Expr]) -> Expr:
        return in_range(unclamped(at), extent)

    def offender(*at: Expr) -> Expr:
        return select(fits(at), I64.limits[0], indices[at].to(I64))

    if fits(positions_for(indices.shape)).value is not True:
        all_fit = reduction.reduce("min", indices.shape, lambda *at: fits(at))
        culprit = reduction.reduce("max", indices.shape, offender).to(INDEX)
        require(all_fit, "index {} is out of range for a dimension of {}", culprit, extent)
    return lambda at: clamp(unclamped(at), 0, extent - 1)


def take(x: Tensor, indices: Tensor, axis: int, negative_wraps: bool = True) -> Tensor:
    """Whole slices of `x`: the axis is replaced by the shape of `indices`."""
    axis = normalize_axis(axis, x.rank)
    if isinstance(indices, Constant) and indices.rank == 0 and negative_wraps:
        return pick(x, axis, *known_values(indices, "the index"))
    position, end = _checked(indices, x.shape[axis], negative_wraps), axis + indices.rank
    return compute(replaced(x.shape, axis, *indices.shape), lambda *i: x[[*i[:axis], position(i[axis:end]), *i[end:]]])


def take_along_axis(x: Tensor, indices: Tensor, axis: int, negative_wraps: bool = True) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    require_rank(indices, x.rank, "the indices")
    for have, want in zip(replaced(x.shape, axis), replaced(indices.shape, axis), strict=True):
        require(want <= have, "the indices have a dimension of {} where the data has {}", want, have)
    position = _checked(indices, x.shape[axis], negative_wraps)
    return compute(indices.shape, lambda *i: x[replaced(i, axis, position(i))])


def advanced_index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """NumPy's x[a, :, b], with None for a colon."""
    given = {axis: tensor for axis, tensor in enumerate(indices) if tensor is not None}
    lookups = {axis: _checked(tensor, x.shape[axis], True) for axis, tensor in given.items()}
    common = broadcast_shapes(*(tensor.shape for tensor in given.values()))
    kept = [axis for axis in range(x.rank) if axis not in given]
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0
    shape = [x.shape[axis] for axis in kept]
    shape[first:first] = common

    def element(*at: Expr) -> Expr:
        picked, others = at[first : first + len(common)], at[:first] + at[first + len(common) :]
        positions = dict(zip(kept, others, strict=True))
        positions |= {axis: lookups[axis](broadcast_indices(given[axis].shape, picked)) for axis in given}
        return x[[positions[axis] for axis in range(x.rank)]]

    return compute(shape, element)
