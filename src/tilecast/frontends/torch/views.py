"""ATen's views and indexing. Converters are called as described in `operators`."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilecast import ops
from tilecast.frontends.program import Converters
from tilecast.frontends.torch.nodes import example_of
from tilecast.frontends.torch.operators import Dims, as_operand, dimensions, element_type, result_type
from tilecast.ir.expr import ONE, Expr, Size, as_index, index
from tilecast.ir.expr.reduction import REDUCERS
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support import dtypes
from tilecast.support.dtypes import BOOL

CONVERTERS = Converters()
_COMBINERS = {
    None: "replace",
    "add": "sum",
    "sum": "sum",
    "multiply": "product",
    "prod": "product",
    "amax": "max",
    "amin": "min",
}


@CONVERTERS.of("view", "reshape", "_unsafe_view")
def _reshape(x: Tensor, shape: Any) -> Tensor:
    if isinstance(shape, torch.dtype):
        dtype = element_type(shape)
        if dtype.bits > x.dtype.bits:
            x = ops.reshape(x, [*x.shape[:-1], x.shape[-1] * x.dtype.bits // dtype.bits, dtype.bits // x.dtype.bits])
        viewed = ops.reinterpret(x, dtype)
        return ops.flatten(viewed, -2) if dtype.bits < x.dtype.bits else viewed
    return ops.reshape(x, shape)


@CONVERTERS.of("expand")
def _expand(x: Tensor, shape: Sequence[Size], implicit: bool = False) -> Tensor:
    return ops.broadcast_to(x, [x.shape[n - len(shape)] if as_index(e).value == -1 else e for n, e in enumerate(shape)])


@CONVERTERS.of("squeeze")
def _squeeze(x: Tensor, dims: Dims = None, *, node: Node) -> Tensor:
    """The rank is the one that was traced, in which only sizes that are always 1 go."""
    if not x.rank:
        return x
    axes = {ops.normalize_axis(dim, x.rank) for dim in (range(x.rank) if dims is None else dimensions(dims) or ())}
    traced = example_of(node.args[0]).shape
    gone = {axis for axis in axes if statically_known_true(traced[axis] == 1)}
    for axis in sorted(axes - gone):
        require(x.shape[axis].ne(1), f"axis {axis} was traced with a size above 1, and a call cannot change the rank")
    return ops.squeeze(x, *gone)


@CONVERTERS.of("split")
def _split(x: Tensor, length: Any, dim: int = 0, *, node: Node) -> list[Tensor]:
    if isinstance(length, Sequence):
        return ops.split(x, dim, length)
    count = len(node.meta["val"])
    extent = x.shape[dim]
    fits = (extent <= count * length) & (
        (extent > (count - 1) * length) | extent.eq(0) & (as_index(length).eq(0) | (count == 1))
    )
    require(fits, f"it was traced with {count} parts, but a dimension of {{}} makes another number", extent)
    return ops.split_evenly(x, dim, count, length)


@CONVERTERS.of("cat")
def _cat(parts: Sequence[Tensor], dim: int = 0, *, node: Node) -> Tensor:
    real = [x for x in parts if x.rank != 1 or x.size.value != 0] or parts  # An empty vector goes with any shape.
    return ops.concatenate([ops.cast(x, result_type(node)) for x in real], dim)


@CONVERTERS.of("flip")
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.rank else ():
        x = ops.slice_axis(x, dim, None, None, -1)
    return x


@CONVERTERS.of("pad")
def _pad(x: Tensor, amounts: Sequence[Size], mode: str = "constant", value: float | None = None) -> Tensor:
    widths = [*zip(amounts[::2], amounts[1::2], strict=True)][::-1]
    how: Any = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return ops.pad(
        x, [(0, 0)] * (x.rank - len(widths)) + widths, how, 0 if value is None else value, cuts_first=how == "wrap"
    )


def _advanced(x: Tensor, indices: Sequence[Tensor | None]) -> ops.Selection:
    positions: list[Tensor | None] = []
    for tensor in indices:
        if tensor is None or tensor.dtype not in (BOOL, dtypes.U8):
            positions.append(tensor)
            continue
        for own, other in zip(tensor.shape, x.shape[len(positions) :], strict=False):
            ops.same_extent(own, other, "the dimensions of a mask and of what it selects from")
        found = ops.nonzero(tensor)
        positions += [ops.pick(found, 1, axis) for axis in range(tensor.rank)]
    return ops.advanced(x, positions)


@CONVERTERS.of("index_put")
def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype is BOOL and values.size is ONE and not accumulate:
        mask = ops.unsqueeze(mask, *range(mask.rank, x.rank))
        return ops.elementwise(f.select, mask, ops.cast(ops.reshape(values, []), x.dtype), x)
    values = ops.squeeze(values, *itertools.takewhile(lambda d: values.shape[d] is ONE, range(values.rank)))
    return ops.scatter(x, _advanced(x, indices), values, "sum" if accumulate else "replace")


@CONVERTERS.of("gather")
def _gather(x: Tensor, dim: int, ids: Tensor, sparse_grad: bool = False) -> Tensor:
    if ids.size.value == 0:
        return ops.full(ids.shape, 0, x.dtype)
    x, positions = (tensor if tensor.rank else ops.flatten(tensor) for tensor in (x, ids))
    return ops.reshape(ops.gather(x, ops.along_axis(x, positions, dim, negative_wraps=False)), ids.shape)


@CONVERTERS.of("scatter", "scatter_reduce")
def _scatter(
    x: Tensor, dim: int, ids: Tensor, source: Any, reduce: str | None = None, include_self: bool = True
) -> Tensor:
    if ids.size.value == 0:
        return x
    if not x.rank:
        return ops.reshape(_scatter(ops.flatten(x), dim, ops.flatten(ids), source, reduce, include_self), [])
    updates = as_operand(source, x.dtype)
    for axis in range(updates.rank):
        require(ids.shape[axis] <= updates.shape[axis], "the source is smaller than the indices")
        updates = ops.narrow(updates, axis, 0, ids.shape[axis])
    places = ops.along_axis(x, ids, dim, negative_wraps=False)
    if reduce == "mean":
        return ops.scatter_mean(x, places, updates, include_self)
    combine = _COMBINERS[reduce]
    if not include_self:
        x = ops.scatter(x, places, ops.full([], REDUCERS[combine].identity(x.dtype), x.dtype))
    return ops.scatter(x, places, updates, combine)


@CONVERTERS.of("index_copy")
def _index_copy(x: Tensor, dim: int, ids: Tensor, source: Tensor) -> Tensor:
    if not x.rank:
        return ops.reshape(source, [])
    axis = ops.normalize_axis(dim, x.rank)
    ids = ops.flatten(ids)
    return ops.scatter(x, ops.advanced(x, [*[None] * axis, ids]), source)


@CONVERTERS.of("narrow")
def _narrow(x: Tensor, dim: int, start: Any, length: Size) -> Tensor:
    axis = ops.normalize_axis(dim, x.rank)
    first = as_index(ops.sizes_in(start, "the start")[0] if isinstance(start, Tensor) else start)
    first = f.select(first < 0, first + x.shape[axis], first)
    extent = x.shape[axis]
    require(
        (first >= 0) & (first + length <= extent), "{} elements from {} on do not fit into {}", length, first, extent
    )
    return ops.narrow(x, axis, first, ops.checked_shape([length])[0])


@CONVERTERS.of("select_scatter")
def _select_scatter(x: Tensor, update: Tensor, dim: int, position: Size) -> Tensor:
    start = f.select(as_index(position) < 0, position + x.shape[dim], position)
    return ops.update_slice(x, ops.unsqueeze(ops.cast(update, x.dtype), dim), dim, start, start + 1)


@CONVERTERS.of("diagonal_scatter")
def _diagonal_scatter(x: Tensor, update: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    first, second = ops.normalize_axis(first, x.rank), ops.normalize_axis(second, x.rank)
    update = ops.cast(ops.broadcast_to(update, ops.diagonal(x, offset, first, second).shape), x.dtype)

    def element(*i: Expr) -> Expr:
        is_on = (i[second] - i[first]).eq(offset)
        others = [i[axis] for axis in range(x.rank) if axis not in (first, second)]
        return f.select(is_on, update.element([*others, i[first if offset >= 0 else second]], is_on), x[i])

    return compute(x.shape, element)


@CONVERTERS.of("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    chosen = ops.broadcast_to(mask, ops.broadcast_shapes(x.shape, mask.shape))
    counts = ops.reshape(ops.cumulative("sum", ops.cast(ops.flatten(chosen), dtypes.I64), 0), chosen.shape)
    # With one element in front, a count is a position, even where nothing has been chosen.
    values = ops.take(ops.pad(ops.flatten(source), [(1, 0)]), counts, 0)
    return ops.elementwise(f.select, chosen, values, x)


@CONVERTERS.of("diff")
def _diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None, *, node: Node) -> Tensor:
    x = _cat([part for part in ((prepend, x, append) if n else [x]) if part is not None], dim, node=node)
    for _ in range(n):
        step = operator.xor if x.dtype is BOOL else operator.sub
        x = ops.elementwise(step, ops.slice_axis(x, dim, 1, None), ops.slice_axis(x, dim, None, -1))
    return x


CONVERTERS.update(
    permute=ops.transpose,
    transpose=lambda x, a, b: ops.swap_axes(x, a, b),
    t=lambda x: ops.swap_axes(x, 0, -1),
    unsqueeze=lambda x, dim: ops.unsqueeze(x, dim),
    flatten=lambda x, first=0, last=-1: ops.flatten(x, first, last),
    unflatten=lambda x, dim, sizes: ops.reshape(x, ops.replaced(x.shape, dim % x.rank, *sizes)),
    reshape_as=lambda x, other: ops.reshape(x, other.shape),
    view_as=lambda x, other: ops.reshape(x, other.shape),
    expand_as=lambda x, other: ops.broadcast_to(x, other.shape),
    select=lambda x, dim, position: ops.pick(x, dim, position),
    slice=lambda x, dim=0, start=None, stop=None, step=1: ops.slice_axis(x, dim, start, stop, step),
    slice_scatter=lambda x, y, dim=0, start=None, stop=None, step=1: ops.update_slice(
        x, ops.cast(y, x.dtype), dim, start, stop, step
    ),
    split_with_sizes=lambda x, lengths, dim=0: ops.split(x, dim, lengths),
    chunk=lambda x, count, dim=0, *, node: _split(x, index.ceildiv(x.shape[dim], count), dim, node=node),
    unbind=lambda x, dim=0, *, node: [
        ops.squeeze(part, dim) for part in ops.split(x, dim, [1] * len(node.meta["val"]))
    ],
    stack=lambda parts, dim=0, *, node: ops.stack([ops.cast(x, result_type(node)) for x in parts], dim),
    repeat=lambda x, repeats: ops.tile(x, repeats),
    constant_pad_nd=lambda x, amounts, value=0: _pad(x, amounts, "constant", value),
    diagonal=lambda x, offset=0, first=0, second=1: ops.diagonal(x, offset, first, second),
    unfold=lambda x, dim, length, step: (
        ops.sliding_windows(x, dim, length, step) if x.rank else ops.narrow(ops.flatten(x), 0, 0, length)
    ),
    index=lambda x, indices: ops.gather(x, _advanced(x, indices)),
    scatter_add=lambda x, dim, ids, source: _scatter(x, dim, ids, source, "add"),
    tril=lambda x, diagonal=0: ops.triangle(x, diagonal, upper=False),
    triu=lambda x, diagonal=0: ops.triangle(x, diagonal, upper=True),
    embedding=lambda table, ids, *_: ops.take(table, ids, 0, negative_wraps=False),
    index_select=lambda x, dim, ids: (
        ops.take(x, ops.flatten(ids), dim, negative_wraps=False) if x.rank else _gather(x, dim, ops.reshape(ids, []))
    ),
)
