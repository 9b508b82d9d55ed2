"""Reading and writing at positions that are themselves data. Indices are checked once, and clamped where used."""

from collections.abc import Callable, Sequence

from tilecast.errors import InputError
from tilecast.ir.expr import ONE, ZERO, Expr, Size, as_index, fresh_axis, index, reduction
from tilecast.ir.expr.scalar import clamp, in_range, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Constant, Shape, Tensor, positions_for
from tilecast.ops import formulas
from tilecast.ops.core import (
    broadcast_indices,
    broadcast_shapes,
    broadcast_to,
    cast,
    elementwise,
    full,
    known_values,
    normalize_axis,
    require_rank,
)
from tilecast.ops.views import pick, replaced
from tilecast.support.dtypes import F64, I64, INDEX, U64

Selection = tuple[Shape, Callable[[Sequence[Expr]], Sequence[Expr]]]  # A shape, and where each element is in x.
Lookup = Callable[[Sequence[Expr]], Expr]


def _zigzag(x: Expr) -> Expr:
    """Numbers 0, -1, 1, -2 and so on from 0 up, so that those from -n to n - 1 are those below 2n."""
    return (x << 1 ^ x >> 63).to(U64)


def _from_zigzag(code: Expr) -> Expr:
    return (code >> 1).to(I64) ^ -(code & 1).to(I64)


def _checked(indices: Tensor, extent: Expr, negative_wraps: bool) -> Lookup:
    """Require that all `indices` fit `extent`, and return a way to read them as positions."""
    if not indices.dtype.is_integer:
        raise InputError(f"indices must be integers, but they are {indices.dtype}")

    def unclamped(at: Sequence[Expr]) -> Expr:
        position = indices[at].to(INDEX)
        return select(position < 0, position + extent, position) if negative_wraps else position

    def distance(*at: Expr) -> Expr:
        given = indices[at].to(I64)
        return _zigzag(given) if negative_wraps else given.to(U64)

    if in_range(unclamped(positions_for(indices.shape)), extent).value is not True:
        farthest = reduction.reduce("max", indices.shape, distance)
        culprit = _from_zigzag(farthest) if negative_wraps else farthest.to(I64)
        all_fit = indices.size.eq(0) | (farthest < ((1 + negative_wraps) * extent).to(U64))
        require(all_fit, "index {} is out of range for a dimension of {}", culprit.to(INDEX), extent)
    return lambda at: clamp(unclamped(at), 0, extent - 1)


def _existing_axis(x: Tensor, axis: int) -> int:
    if not x.rank:
        raise InputError("a scalar cannot be indexed")
    return normalize_axis(axis, x.rank)


def take(x: Tensor, indices: Tensor, axis: int, negative_wraps: bool = True) -> Tensor:
    """Whole slices of `x`: the axis is replaced by the shape of `indices`."""
    axis = _existing_axis(x, axis)
    if isinstance(indices, Constant) and indices.rank == 0 and negative_wraps:
        return pick(x, axis, *known_values(indices, "the index"))
    position = _checked(indices, x.shape[axis], negative_wraps)
    end = axis + indices.rank
    return compute(replaced(x.shape, axis, *indices.shape), lambda *i: x[[*i[:axis], position(i[axis:end]), *i[end:]]])


def along_axis(x: Tensor, indices: Tensor, axis: int, negative_wraps: bool = True) -> Selection:
    """One element for each index, which replaces its own position along the axis."""
    axis = _existing_axis(x, axis)
    require_rank(indices, x.rank, "the indices")
    for have, want in zip(replaced(x.shape, axis), replaced(indices.shape, axis), strict=True):
        require(want <= have, "the indices have a dimension of {} where the data has {}", want, have)
    position = _checked(indices, x.shape[axis], negative_wraps)
    return indices.shape, lambda at: replaced(at, axis, position(at))


def advanced(x: Tensor, indices: Sequence[Tensor | None]) -> Selection:
    """NumPy's x[a, :, b], with None for a colon."""
    given = {axis: tensor for axis, tensor in enumerate(indices) if tensor is not None}
    if not given or len(indices) > x.rank:
        raise InputError(f"{len(given)} indices cannot select from a tensor of rank {x.rank}")
    lookups = {axis: _checked(tensor, x.shape[axis], True) for axis, tensor in given.items()}
    common = broadcast_shapes(*(tensor.shape for tensor in given.values()))
    kept = [axis for axis in range(x.rank) if axis not in given]
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0
    shape = [x.shape[axis] for axis in kept]
    shape[first:first] = common

    def place(at: Sequence[Expr]) -> list[Expr]:
        picked = at[first : first + len(common)]
        others = [*at[:first], *at[first + len(common) :]]
        positions = dict(zip(kept, others, strict=True))
        positions |= {axis: lookups[axis](broadcast_indices(given[axis].shape, picked)) for axis in given}
        return [positions[axis] for axis in range(x.rank)]

    return tuple(shape), place


def gather(x: Tensor, selection: Selection) -> Tensor:
    shape, place = selection
    return compute(shape, lambda *at: x[place(at)])


def scatter(x: Tensor, selection: Selection, updates: Tensor, combine: str = "replace") -> Tensor:
    """`x` with `updates` at the selected places, in row-major order. `combine` may also name a reducer."""
    shape, place = selection
    at = [ZERO if extent is ONE else fresh_axis(extent) for extent in shape]
    position = index.ravel(place(at), x.shape)
    update = broadcast_to(updates, shape)[at].to(x.dtype)
    axes = [axis for axis in at if axis is not ZERO]
    return compute(x.shape, lambda *i: reduction.bind(f"scatter_{combine}", [position, x[i], update], axes))


def scatter_mean(x: Tensor, selection: Selection, updates: Tensor, counts_own: bool = True) -> Tensor:
    """Each place that is updated gets the mean of its updates, with its own value if that counts."""
    wide = cast(x, F64 if x.dtype.is_float else I64)
    start = wide if counts_own else scatter(wide, selection, full([], 0, wide.dtype))
    counts = scatter(full(x.shape, counts_own, wide.dtype), selection, full([], 1, wide.dtype), "sum")
    divide = formulas.divide if x.dtype.is_float else formulas.floored_divide
    totals = scatter(start, selection, updates, "sum")
    return cast(elementwise(lambda total, count: divide(total, formulas.maximum(count, 1)), totals, counts), x.dtype)


def overwrite(
    x: Tensor, update: Tensor, starts: Sequence[Expr], steps: Sequence[Size] = (), is_whole: bool = False
) -> Tensor:
    """`x` with `update` from `starts` on, which are moved so that it fits. It happens in place where it can.

    With `is_whole`, the update must fill all dimensions but the first.
    """
    require_rank(update, x.rank, "the update")
    strides = [*steps, *[1] * x.rank]
    firsts = []
    for axis, (start, have, want) in enumerate(zip(starts, x.shape, update.shape, strict=True)):
        span = (want - 1) * strides[axis] + 1
        fits = want.eq(have) if is_whole and axis else span <= have
        require(fits & (as_index(strides[axis]) > 0), "an update of {} does not fit a dimension of {}", want, have)
        firsts.append(clamp(start, 0, have - span))
    return scatter(
        x, (update.shape, lambda at: [a + i * s for a, i, s in zip(firsts, at, strides, strict=False)]), update
    )
