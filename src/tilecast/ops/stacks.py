"""Lists of tensors of one rank, whose length only a call settles. They lie in one tensor, padded to a common shape."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tilecast.errors import InputError, UnsupportedError
from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, Size, as_index, index
from tilecast.ir.expr.scalar import all_of, clamp, maximum, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Compute, Input, Tensor, positions_for
from tilecast.ops.control import branch, opaque
from tilecast.ops.core import arange, from_sizes, full, normalize_axis, read_size, require_all, settled
from tilecast.ops.indexing import overwrite
from tilecast.ops.reductions import cumulative, reduce
from tilecast.ops.searching import search_sorted
from tilecast.ops.views import flatten, move_axis, narrow, padded_element, replaced, stack, unsqueeze
from tilecast.support.dtypes import I64, INDEX, DType

_FIRST_CAPACITY = 4


@dataclass(frozen=True)
class Stack:
    rows: Tensor  # [capacity, *a shape that holds each tensor]
    length: Tensor  # An i64 scalar.
    # For each dimension in which the tensors may differ, their extents. In any other they fill the rows.
    extents: tuple[Tensor | None, ...]

    @property
    def dtype(self) -> DType:
        return self.rows.dtype

    @property
    def count(self) -> Expr:
        return _size(self.length[()], self.rows.shape[0])

    @property
    def common_shape(self) -> tuple[Expr | None, ...]:
        """None where it is ragged."""
        return tuple(None if own else extent for own, extent in zip(self.extents, self.rows.shape[1:], strict=True))

    @property
    def tensors(self) -> list[Tensor]:
        return [self.rows, self.length, *filter(None, self.extents)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Stack":
        rows, length, *extents = tensors
        return Stack(rows, length, tuple(own and extents.pop(0) for own in self.extents))

    def ragged(self, dimensions: Sequence[bool]) -> "Stack":
        """The same list, with extents for these dimensions too."""
        capacity, *shape = self.rows.shape
        each = zip(self.extents, shape, dimensions, strict=True)
        extents = [full([capacity], extent, I64) if wanted and not own else own for own, extent, wanted in each]
        return replace(self, extents=tuple(extents))


def require_one_rank(ranks: Iterable[int]) -> None:
    if len(set(ranks)) > 1:
        raise UnsupportedError("the tensors of a sequence must have one rank, if its length or a position is dynamic")


def _size(value: Expr, most: Expr) -> Expr:
    return read_size(clamp(value.to(INDEX), 0, most))


def _resized(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return x if x.shape == tuple(shape) else compute(shape, lambda *i: padded_element(x, i))


def _widest(extents: Sequence[Expr]) -> Expr:
    widest, *others = dict.fromkeys(extents)
    for extent in others:
        widest = maximum(widest, extent)
    return settled(widest)


def empty(shape: Sequence[Expr | None], dtype: DType) -> Stack:
    rows = full([0, *(ZERO if extent is None else extent for extent in shape)], 0, dtype)
    return Stack(rows, full([], 0, I64), (None,) * len(shape)).ragged([extent is None for extent in shape])


def of(tensors: Sequence[Tensor]) -> Stack:
    """There must be at least one."""
    require_one_rank(x.rank for x in tensors)
    by_dimension = list(zip(*(x.shape for x in tensors), strict=True))
    shape = list(map(_widest, by_dimension))
    extents = tuple(from_sizes(own) if len(set(own)) > 1 else None for own in by_dimension)
    return Stack(stack([_resized(x, shape) for x in tensors], 0), full([], len(tensors), I64), extents)


def of_slices(x: Tensor, axis: int) -> Stack:
    """The slices at each position of an axis, without that axis."""
    return Stack(move_axis(x, axis, 0), full([], x.shape[axis], I64), (None,) * (x.rank - 1))


def of_chunks(x: Tensor, axis: int, width: Expr) -> Stack:
    """Parts of equal width, but for the last."""
    extent = x.shape[axis]
    count = settled(index.ceildiv(extent, width))
    is_even = (extent % width).eq(0) is TRUE
    lengths = compute([count], lambda n: clamp(extent - n * width, 0, width).to(I64))
    shape = [count, *replaced(x.shape, axis, width if is_even else settled(clamp(width, 0, extent)))]
    rows = compute(shape, lambda n, *i: padded_element(x, replaced(i, axis, n * width + i[axis])))
    return Stack(rows, full([], count, I64), tuple(replaced([None] * x.rank, axis, None if is_even else lengths)))


def of_parts(x: Tensor, axis: int, lengths: Tensor) -> Stack:
    """Parts of these lengths, which must add up."""
    extent = x.shape[axis]
    require_all(compute(lengths.shape, lambda n: lengths[n] >= 0), "the length of a part cannot be negative")
    total = reduce("sum", lengths)[()].to(INDEX)
    require(total.eq(extent), "parts that add up to {} cannot split a dimension of {}", total, extent)
    if width := lengths[positions_for(lengths.shape)].value:  # Exporters spell a dynamic count as a vector of ones.
        return of_chunks(narrow(x, axis, 0, lengths.size * width), axis, as_index(width))
    ends = cumulative("sum", lengths, 0)

    def element(n: Expr, *i: Expr) -> Expr:
        return padded_element(x, replaced(i, axis, (ends[n] - lengths[n]).to(INDEX) + i[axis]))

    rows = compute([*lengths.shape, *replaced(x.shape, axis, _size(reduce("max", lengths)[()], extent))], element)
    return Stack(rows, full([], lengths.size, I64), tuple(replaced([None] * x.rank, axis, lengths)))


def _shape_at(tensors: Stack, position: Expr) -> list[Expr]:
    each = zip(tensors.extents, tensors.rows.shape[1:], strict=True)
    return [_size(padded_element(own, [position]), extent) if own else extent for own, extent in each]


def at(tensors: Stack, position: Expr) -> Tensor:
    """The caller vouches for the position, as for the functions below."""
    rows = tensors.rows
    x = compute(_shape_at(tensors, position), lambda *i: rows[[position, *i]])
    if isinstance(rows, Input) or (isinstance(rows, Compute) and rows.is_view):
        return x
    return opaque(x, [False] * x.rank)  # A view would need the rows as they are now, and so bar appending in place.


def appended(tensors: Stack, x: Tensor) -> Stack:
    """In place where it can be. Doubling keeps the copying linear."""
    require_one_rank([x.rank, len(tensors.extents)])
    tensors = tensors.ragged([own is not common for own, common in zip(x.shape, tensors.common_shape, strict=True)])
    count = tensors.count
    needed = [count + 1, *x.shape]
    rows, _, *extents = tensors.tensors

    def enlarged() -> list[Tensor]:
        pairs = zip(rows.shape, [maximum(count + 1, _FIRST_CAPACITY), *x.shape], strict=True)
        shape = [settled(select(want > have, maximum(want, 2 * have), have)) for have, want in pairs]
        return [_resized(rows, shape), *(_resized(own, shape[:1]) for own in extents)]

    fits = all_of(want <= have for have, want in zip(rows.shape, needed, strict=True))
    rows, *extents = branch(~fits, enlarged, lambda: [rows, *extents])
    sizes = [extent for extent, own in zip(x.shape, tensors.extents, strict=True) if own]
    rows = overwrite(rows, unsqueeze(x, 0), [count, *[ZERO] * x.rank])
    extents = [overwrite(own, from_sizes([size]), [count]) for own, size in zip(extents, sizes, strict=True)]
    return tensors.with_tensors([rows, full([], count + 1, I64), *extents])


def _reordered(tensors: Stack, count: Expr, sources: Tensor) -> Stack:
    def moved(x: Tensor) -> Tensor:
        return compute([count, *x.shape[1:]], lambda n, *i: padded_element(x, [sources[n].to(INDEX), *i]))

    rows, _, *extents = tensors.tensors
    return tensors.with_tensors([moved(rows), full([], count, I64), *map(moved, extents)])


def inserted(tensors: Stack, position: Expr, x: Tensor) -> Stack:
    last = tensors.count
    count = settled(last + 1)
    sources = compute([count], lambda n: select(n.eq(position), last, n - (n > position).to(INDEX)).to(I64))
    return _reordered(appended(tensors, x), count, sources)


def erased(tensors: Stack, position: Expr) -> Stack:
    count = settled(maximum(tensors.count - 1, 0))
    if position is tensors.count - 1:
        return replace(tensors, length=full([], count, I64))
    return _reordered(tensors, count, compute([count], lambda n: (n + (n >= position).to(INDEX)).to(I64)))


def trimmed(tensors: Stack) -> Stack:
    """With no spare capacity."""
    rows, length, *extents = tensors.tensors
    count = tensors.count
    return tensors.with_tensors([narrow(rows, 0, 0, count), length, *(_resized(x, [count]) for x in extents)])


def _alike(tensors: Stack, but_for: int | None = None) -> Stack:
    """Require that the tensors agree in their dimensions, and cut off the padding."""
    require(tensors.count > 0, "an empty sequence cannot be joined")
    tensors = trimmed(tensors)
    rows = tensors.rows
    for axis, own in enumerate(tensors.extents):
        if own and axis != but_for:
            extent = _size(padded_element(own, [ZERO]), rows.shape[axis + 1])
            agree = compute(own.shape, lambda n, own=own, extent=extent: own[n].eq(extent.to(I64)))
            require_all(agree, f"the tensors to join must have one size along axis {axis}")
            rows = narrow(rows, axis + 1, 0, extent)
    return replace(tensors, rows=rows)


def stacked(tensors: Stack, axis: int) -> Tensor:
    return move_axis(_alike(tensors).rows, 0, axis)


def concatenated(tensors: Stack, axis: int) -> Tensor:
    if not tensors.extents:
        raise InputError("scalars have no axis to be joined along")
    axis = normalize_axis(axis, len(tensors.extents))
    tensors = _alike(tensors, but_for=axis)
    rows = tensors.rows
    if (lengths := tensors.extents[axis]) is None:
        return flatten(move_axis(rows, 0, axis), axis, axis + 1)
    count, *shape = rows.shape
    ends = cumulative("sum", lengths, 0)
    total = _size(padded_element(ends, [count - ONE]), count * shape[axis])
    owners = search_sorted(ends, arange(0, total, 1, I64), right=True)

    def element(*i: Expr) -> Expr:
        owner = clamp(owners[i[axis]].to(INDEX), 0, count - 1)
        within = i[axis] - (ends[owner] - lengths[owner]).to(INDEX)
        return rows[[owner, *replaced(i, axis, clamp(within, 0, shape[axis] - 1))]]

    return compute(replaced(shape, axis, as_index(total)), element)
