"""Operations that only move elements. Most are index arithmetic, and never run."""

import itertools
from collections.abc import Sequence
from typing import Literal

from tilecast.errors import InputError
from tilecast.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Expr,
    Operand,
    Size,
    as_index,
    complex_numbers,
    const,
    index,
    is_data_dependent,
)
from tilecast.ir.expr.printing import show_shape
from tilecast.ir.expr.scalar import all_of, clamp, in_range, maximum, minimum, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import MOST_ELEMENTS, Tensor, check_rank, stored_formula
from tilecast.ops.core import as_value, broadcast_to, checked_shape, normalize_axis, require_rank, same_extent, settled
from tilecast.support.dtypes import I64, INDEX

_PARTS_JOINED = 16
_LONGEST_PLAIN_STEP = 2**20


def replaced[Item](items: Sequence[Item], position: int, *new: Item) -> list[Item]:
    return [*items[:position], *new, *items[position + 1 :]]


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """One extent may be -1, for whatever is left."""
    check_rank(len(shape))
    extents = list(map(as_index, shape))
    unknown = [position for position, extent in enumerate(extents) if extent.value == -1]
    if len(unknown) == 1:
        rest = index.product(replaced(extents, unknown[0]))
        extents[unknown[0]] = x.size // rest
    elif any((is_data_dependent(extent) or extent.op == "select") and extent.low < 0 for extent in extents):
        rest = index.product(select(extent.eq(-1), 1, extent) for extent in extents)
        extents = [select(extent.eq(-1), x.size // maximum(rest, 1), extent) for extent in extents]
    target = tuple(extent if extent in x.shape else checked_shape([extent])[0] for extent in extents)
    blanks = [show_shape(["{}"] * rank) for rank in (x.rank, len(target))]
    fits = x.size.eq(index.product(target))
    require(fits, f"shape {blanks[0]} cannot be reshaped to {blanks[1]}", *x.shape, *map(as_index, shape))
    if target == x.shape:
        return x
    return compute(target, lambda *indices: x[_reshaped_indices(indices, target, x.shape)])


def _reshaped_indices(indices: Sequence[Expr], shape: Sequence[Expr], source: Sequence[Expr]) -> list[Expr]:
    """Dimensions that both shapes begin or end with keep their index, which dynamic sizes would obscure."""
    limit = min(len(shape), len(source))
    head = next((n for n in range(limit) if shape[n] is not source[n]), limit)
    tail = next((n for n in range(limit - head) if shape[-1 - n] is not source[-1 - n]), limit - head)
    middle = slice(head, len(shape) - tail)
    moved = index.unravel(index.ravel(indices[middle], shape[middle]), source[head : len(source) - tail])
    return [*indices[:head], *moved, *indices[middle.stop :]]


def flatten(x: Tensor, first: int = 0, last: int = -1) -> Tensor:
    first, last = normalize_axis(first, x.rank), normalize_axis(last, x.rank)
    return reshape(x, [*x.shape[:first], index.product(x.shape[first : last + 1]), *x.shape[last + 1 :]])


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [normalize_axis(axis, x.rank) for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise InputError(f"{order} is no permutation of {x.rank} dimensions")
    return compute([x.shape[axis] for axis in order], lambda *i: x[[i[order.index(axis)] for axis in range(x.rank)]])


def swap_axes(x: Tensor, a: int, b: int) -> Tensor:
    a, b = normalize_axis(a, x.rank), normalize_axis(b, x.rank)
    if a == b:
        return x
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(normalize_axis(target, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    rank = x.rank + len(axes)
    new = {normalize_axis(axis, rank) for axis in axes}
    kept = [axis for axis in range(rank) if axis not in new]
    if len(new) != len(axes):
        raise InputError(f"the axes {list(axes)} repeat")
    shape = [ONE if axis in new else x.shape[kept.index(axis)] for axis in range(rank)]
    return compute(shape, lambda *indices: x[[indices[axis] for axis in kept]])


def squeeze(x: Tensor, *axes: int) -> Tensor:
    for axis in sorted({normalize_axis(axis, x.rank) for axis in axes}, reverse=True):
        require(x.shape[axis].eq(1), f"axis {axis} cannot be squeezed, since its size is {{}}", x.shape[axis])
        x = pick(x, axis, 0)
    return x


def _from_end(position: Size, extent: Expr) -> Expr:
    position = as_index(position)
    return select(position < 0, position + extent, position)


def pick(x: Tensor, axis: int, position: Size) -> Tensor:
    """The slice at one position, without that axis."""
    axis = normalize_axis(axis, x.rank)
    extent = x.shape[axis]
    at = _from_end(position, extent)
    require(in_range(at, extent), "index {} is out of range for a dimension of {}", position, extent)
    return compute(replaced(x.shape, axis), lambda *i: x[[*i[:axis], at, *i[axis:]]])


def narrow(x: Tensor, axis: int, start: Size, length: Size, step: Size = 1) -> Tensor:
    """`length` elements from `start` on. The caller vouches for the bounds."""
    shape = replaced(x.shape, axis, as_index(length))
    return compute(shape, lambda *i: x[replaced(i, axis, start + step * i[axis])])


def _tamed(step: Size, extent: Expr) -> Expr:
    """A step that takes the same elements, and whose multiples cannot overflow."""
    step = as_index(step)
    if max(-step.low, step.high) <= _LONGEST_PLAIN_STEP:
        return step
    return settled(clamp(step, -maximum(extent, 1), maximum(extent, 1)))


def slice_range(extent: Expr, start: Size | None, stop: Size | None, step: Size) -> tuple[Expr, Expr]:
    """The first position and the length of a slice, by Python's rules."""
    stride = _tamed(step, extent)
    require(stride.ne(0), "a slice's step cannot be 0")
    forwards = stride > 0
    low, high = select(forwards, 0, -1), select(forwards, extent, extent - 1)

    def bound(position: Size | None, default: Expr) -> Expr:
        if position is None:
            return default
        value = as_index(position).value or 0
        if abs(value) > MOST_ELEMENTS:  # How exporters spell "to the end".
            return high if value > 0 else low
        return clamp(_from_end(position, extent), low, high)

    first, last = bound(start, select(forwards, low, high)), bound(stop, select(forwards, high, low))
    skipped = 0 if start is None else as_index(start).value or 0
    if forwards is TRUE and extent.value is None and 0 < skipped <= _LONGEST_PLAIN_STEP:
        first = const(skipped)  # Past the end nothing is read. So x[1:] is known to be as long as x[:-1].
    length = index.ceildiv(select(forwards, last - first, first - last), abs(stride))
    return settled(first), settled(maximum(length, 0))


def slice_axis(x: Tensor, axis: int, start: Size | None, stop: Size | None, step: Size = 1) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    return narrow(x, axis, *slice_range(x.shape[axis], start, stop, step), _tamed(step, x.shape[axis]))


def update_slice(x: Tensor, update: Tensor, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Tensor:
    """`x` with `update` in place of a slice."""
    axis = normalize_axis(axis, x.rank)
    first, length = slice_range(x.shape[axis], start, stop, step)
    update = broadcast_to(update, replaced(x.shape, axis, length))
    stride = _tamed(step, x.shape[axis])

    def element(*indices: Expr) -> Expr:
        distance = indices[axis] - first
        inside = in_range(distance // stride, length) & (distance % stride).eq(0)
        return select(inside, update.element(replaced(indices, axis, distance // stride), inside), x[indices])

    return compute(x.shape, element)


def split(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    axis = normalize_axis(axis, x.rank)
    extents = checked_shape(lengths)
    *starts, total = itertools.accumulate(extents, initial=const(0))
    require(total.eq(x.shape[axis]), "parts that add up to {} cannot split a dimension of {}", total, x.shape[axis])
    return [narrow(x, axis, start, length) for start, length in zip(starts, extents, strict=True)]


def split_evenly(x: Tensor, axis: int, count: int, length: Size) -> list[Tensor]:
    """`count` parts of `length`, but for the last, which takes what is left."""
    return split(x, axis, [length] * (count - 1) + [x.shape[normalize_axis(axis, x.rank)] - (count - 1) * length])


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    while len(parts) > _PARTS_JOINED:  # In groups, since each element of the result asks every part.
        parts = [concatenate(parts[n : n + _PARTS_JOINED], axis) for n in range(0, len(parts), _PARTS_JOINED)]
    axis = normalize_axis(axis, parts[0].rank)
    shape = list(parts[0].shape)
    for part in parts[1:]:
        require_rank(part, len(shape), "each tensor to concatenate")
        pairs = enumerate(zip(shape, part.shape, strict=True))
        shape = [a + b if n == axis else same_extent(a, b, f"the sizes along axis {n}") for n, (a, b) in pairs]
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=const(0)))

    def element(*indices: Expr) -> Expr:
        value = None
        for part, start in zip(parts, starts, strict=False):
            position = indices[axis] - start
            own = part.element(replaced(indices, axis, position), in_range(position, part.shape[axis]))
            value = own if value is None else select(position < 0, value, own)
        assert value is not None
        return value

    return compute(shape, element)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concatenate([unsqueeze(x, axis) for x in parts], axis)


def tile(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    x = unsqueeze(x, *range(len(repeats) - x.rank))
    require_rank(x, len(repeats), "a tensor with this many repeats")
    shape = checked_shape([extent * count for extent, count in zip(x.shape, repeats, strict=True)])
    return compute(shape, lambda *indices: x[[i % extent for i, extent in zip(indices, x.shape, strict=True)]])


def padded_element(x: Tensor, indices: Sequence[Expr], fill: Operand = 0) -> Expr:
    """The element at `indices`, or `fill` where they lie outside `x`."""
    inside = all_of(in_range(i, extent) for i, extent in zip(indices, x.shape, strict=True))
    element = x.element(indices, inside)
    filler = as_value(fill, x.dtype)
    return element if filler is const(0, x.dtype) else select(inside, element, filler)


def pad(
    x: Tensor,
    widths: Sequence[tuple[Size, Size]],
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    fill: Operand = 0,
    cuts_first: bool = False,
) -> Tensor:
    """Add (before, after) elements to each dimension. Negative widths cut; if first, what they cut is not repeated."""
    shape = checked_shape([extent + before + after for extent, (before, after) in zip(x.shape, widths, strict=True)])
    if cuts_first:
        for axis, (before, after) in enumerate(widths):
            kept = x.shape[axis] + minimum(before, 0) + minimum(after, 0)
            x = narrow(x, axis, maximum(-before, 0), maximum(kept, 0))
        widths = [(maximum(before, 0), after) for before, after in widths]

    def repeated(position: Expr, extent: Expr) -> Expr:
        if mode == "wrap":
            return position % extent
        if mode == "symmetric":
            return clamp(minimum(position % (2 * extent), 2 * extent - 1 - position % (2 * extent)), 0, extent - 1)
        period = maximum(2 * extent - 2, 1)
        return clamp(minimum(position % period, period - position % period), 0, extent - 1)

    def source(i: Expr, before: Size, extent: Expr, length: Expr) -> Expr:
        position = i - before
        if mode == "constant" or length is ZERO or index.within(position, extent):
            return position
        require((extent > 0) | length.eq(0), f"an empty dimension cannot be padded in mode '{mode}'")
        if mode == "edge":
            return clamp(position, 0, extent - 1)
        outside = repeated(position, extent)
        if extent.value is None:  # Vectors cannot divide by a size, so that is done once, for a table.
            outside = stored_formula([length], lambda j: repeated(j - before, extent).to(I64))[i].to(INDEX)
        # The test adds nothing to the meaning, but lets a kernel copy the inside plainly.
        return select(in_range(position, extent), position, outside)

    def element(*indices: Expr) -> Expr:
        sources = list(map(source, indices, (before for before, _ in widths), x.shape, shape))
        return padded_element(x, sources, fill) if mode == "constant" else x[sources]

    return compute(shape, element)


def triangle(x: Tensor, diagonal: Size, upper: bool) -> Tensor:
    def element(*indices: Expr) -> Expr:
        above = indices[-1] - indices[-2]
        return select(above >= diagonal if upper else above <= diagonal, x[indices], 0)

    return compute(x.shape, element)


def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    """The two axes are replaced by a last one, along x[i, i + offset]."""
    first, second = normalize_axis(first, x.rank), normalize_axis(second, x.rank)
    starts = {first: max(-offset, 0), second: max(offset, 0)}
    kept = [axis for axis in range(x.rank) if axis not in starts]
    length = maximum(minimum(*(x.shape[axis] - start for axis, start in starts.items())), 0)

    def element(*i: Expr) -> Expr:
        return x[[i[-1] + starts[axis] if axis in starts else i[kept.index(axis)] for axis in range(x.rank)]]

    return compute([*(x.shape[axis] for axis in kept), length], element)


def sliding_windows(x: Tensor, axis: int, length: Size, step: Size) -> Tensor:
    """The axis counts windows, and a new last axis runs within each. A scalar has one window, and no such axis."""
    if not x.rank:
        return pick(sliding_windows(unsqueeze(x, 0), 0, length, step), 0, 0)
    require((as_index(step) > 0) & (as_index(length) >= 0), "windows of {} cannot advance by {}", length, step)
    axis = normalize_axis(axis, x.rank)
    require(x.shape[axis] >= length, "a window of {} does not fit into a dimension of {}", length, x.shape[axis])
    shape = checked_shape([*replaced(x.shape, axis, (x.shape[axis] - length) // step + 1), length])
    return compute(shape, lambda *i: x[replaced(i[:-1], axis, i[axis] * step + i[-1])])


def as_complex(x: Tensor) -> Tensor:
    """From real and imaginary parts along a last axis of 2."""
    same_extent(x.shape[-1], const(2), "the last dimension and the two parts of a complex number")
    return compute(x.shape[:-1], lambda *i: complex_numbers.pair(x[[*i, 0]], x[[*i, 1]]))


def as_real(z: Tensor) -> Tensor:
    return compute([*z.shape, 2], lambda *i: select(i[-1].eq(0), *complex_numbers.parts(z[i[:-1]])))
