"""TFLite's element types and stored tensors, dense or sparse."""

import math

import numpy as np

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.program import constant_of
from tilecast.frontends.tflite.flatbuffer import Declaration, Sparsity
from tilecast.ir.graph.tensors import Constant, Tensor, check_rank
from tilecast.runtime.arrays import Array
from tilecast.support import dtypes
from tilecast.support.dtypes import BOOL, DType


def element_type(declared: Declaration) -> DType:
    return dtypes.from_numpy_name(declared.type.lower())


def stored_shape(declared: Declaration) -> list[int]:
    check_rank(len(declared.shape))
    if min(declared.shape, default=0) < 0:
        raise InputError(f"tensor '{declared.name}' has a negative dimension")
    return declared.shape


def stored_tensor(declared: Declaration) -> Tensor:
    """It is read where it lies in the file, unless it is sparse."""
    if declared.refusal:
        raise UnsupportedError(declared.refusal)
    dtype = element_type(declared)
    shape = stored_shape(declared)
    count = math.prod(shape)
    if declared.sparsity and dtype.width == dtype.bits:
        return constant_of(_densified(declared.data.view(dtype.numpy), shape, declared.sparsity))
    if declared.sparsity:
        raise UnsupportedError(f"a sparse tensor of {dtype} is not implemented")
    needed = count if dtype is BOOL else -(-count * dtype.width // 8)
    if len(declared.data) < needed:
        raise InputError(f"tensor '{declared.name}' needs {needed} bytes, but has {len(declared.data)}")
    data = declared.data[:needed]
    if dtype is BOOL:
        return Constant(data.reshape(shape) != 0)
    if dtype.width == dtype.bits:
        return constant_of(data.view(dtype.numpy).reshape(shape))
    codes = ops.flatten(ops.reinterpret(Constant(data), dtype))
    return ops.reshape(ops.narrow(codes, 0, 0, count), shape)


def _densified(values: Array, shape: list[int], sparsity: Sparsity) -> Array:
    """The values are the leaves of a tree, with a level for each axis of the blocks' grid and then of a block."""
    order = sparsity.traversal_order
    block = {axis: sparsity.levels[order.index(len(shape) + n)].size for n, axis in enumerate(sparsity.block_map)}
    count = 1
    paths: dict[int, Array] = {}  # For each node of the present level, its position along each axis so far.
    for axis, level in zip(order, sparsity.levels, strict=True):
        if level.segments is None or level.indices is None:
            if not 0 <= count * level.size <= math.prod(shape):
                raise InputError("a sparse tensor has more elements than its shape")
            children = np.full(count, level.size)
            positions = np.tile(np.arange(level.size), count)
        else:
            children = np.diff(level.segments[: count + 1].astype(np.int64))
            positions = level.indices.astype(np.int64)
        if children.sum() != len(positions):
            raise InputError("the segments of a sparse tensor do not cover its indices")
        paths = {earlier: np.repeat(path, children) for earlier, path in paths.items()} | {axis: positions}
        count = len(positions)
    for n, axis in enumerate(sparsity.block_map):
        paths[axis] = paths[axis] * block[axis] + paths[len(shape) + n]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(paths[axis] for axis in range(len(shape)))] = values
    return dense
