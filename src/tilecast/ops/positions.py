"""Rearrangements that several formats have an operation for."""

from functools import partial

import ml_dtypes

from tilecast.errors import InputError, UnsupportedError
from tilecast.ir.expr import Expr, Size, reduction
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops.core import checked_shape, normalize_axis, require_rank, same_extent
from tilecast.ops.indexing import Selection, advanced, along_axis, gather
from tilecast.ops.reductions import cumulative
from tilecast.ops.views import pad, pick, replaced, reshape, slice_axis, transpose
from tilecast.support.dtypes import I64, DType


def finite_limits(dtype: DType) -> tuple[float, float]:
    if not dtype.is_float:
        return dtype.limits
    greatest = float(ml_dtypes.finfo(dtype.numpy).max)
    return -greatest, greatest


def one_hot(indices: Tensor, classes: Size, axis: int, on: Expr, off: Expr, negative_wraps: bool = True) -> Tensor:
    axis = normalize_axis(axis, indices.rank + 1)

    def element(*i: Expr) -> Expr:
        chosen = indices[replaced(i, axis)].to(I64)
        is_from_end = chosen.eq((i[axis] - classes).to(I64)) & negative_wraps
        return select(chosen.eq(i[axis].to(I64)) | is_from_end, on, off)

    return compute(checked_shape([*indices.shape[:axis], classes, *indices.shape[axis:]]), element)


def reversed_sequences(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    """What lies past a sequence's length stays."""
    require_rank(lengths, 1, "the lengths")
    same_extent(lengths.shape[0], x.shape[normalize_axis(batch_axis, x.rank)], "the batch and its lengths")

    def source(*i: Expr) -> Expr:
        length = lengths[i[batch_axis]].to(I64)
        time = i[time_axis].to(I64)
        return select(time < length, length - 1 - time, time)

    return gather(x, along_axis(x, compute(x.shape, source), time_axis))


def _coordinate(axis: int, *indices: Expr) -> Expr:
    return indices[axis].to(I64)


def by_tuples(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Selection:
    """The last axis of `indices` holds positions along the first axes of `x`, after those of the batch."""
    if not indices.rank:
        raise InputError("the indices must have a dimension")
    depth = indices.shape[-1].value
    if depth is None:
        raise UnsupportedError("the last dimension of the indices must be static")
    if not 0 <= batch_dims <= x.rank - depth:
        raise InputError(f"{batch_dims} batch dimensions and {depth} indices do not fit a tensor of rank {x.rank}")
    batch = [compute(indices.shape[:-1], partial(_coordinate, axis)) for axis in range(batch_dims)]
    return advanced(x, [*batch, *(pick(indices, -1, n) for n in range(depth))])


def directed_cumulative(reducer: str, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    along = normalize_axis(axis, x.rank)
    step = -1 if reverse else 1
    shift = [(int(exclusive), -int(exclusive)) if n == along else (0, 0) for n in range(x.rank)]
    terms = pad(slice_axis(x, along, None, None, step), shift, fill=reduction.REDUCERS[reducer].identity(x.dtype))
    return slice_axis(cumulative(reducer, terms, along), along, None, None, step)


def depth_to_space(x: Tensor, block: int, channels_first: bool = False) -> Tensor:
    """`x` is [batch, channels, height, width]. With `channels_first`, a block's pixels are neighbouring channels."""
    require_rank(x, 4, "the input")
    n, channels, height, width = x.shape
    split = [-1, block, block] if channels_first else [block, block, -1]
    order = [0, 1, 4, 2, 5, 3] if channels_first else [0, 3, 4, 1, 5, 2]
    blocks = transpose(reshape(x, [n, *split, height, width]), order)
    return reshape(blocks, [n, channels // (block * block), height * block, width * block])


def space_to_depth(x: Tensor, block: int, channels_first: bool = False) -> Tensor:
    """The inverse of `depth_to_space`."""
    require_rank(x, 4, "the input")
    n, channels, height, width = x.shape
    blocks = reshape(x, [n, channels, height // block, block, width // block, block])
    order = [0, 1, 3, 5, 2, 4] if channels_first else [0, 3, 5, 1, 2, 4]
    return reshape(transpose(blocks, order), [n, channels * block * block, height // block, width // block])
