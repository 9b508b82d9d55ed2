"""The `tensor` dialect. Converters are called as described in `node`."""

from collections.abc import Sequence
from typing import Any

from tilecast import ops
from tilecast.frontends.mlir.arith import index_in
from tilecast.frontends.mlir.node import Node
from tilecast.frontends.mlir.syntax import DYNAMIC
from tilecast.frontends.mlir.values import scalar
from tilecast.frontends.program import Converters
from tilecast.ir.expr import ONE, Expr, as_index, index
from tilecast.ir.expr.scalar import in_range
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.support.dtypes import I64

_SIMPLE = Converters(
    empty=lambda node, *sizes: ops.full(node.shape(sizes), 0, node.dtype),
    splat=lambda node, value, *sizes: ops.broadcast_to(value, node.shape(sizes)),
    cast=lambda node, x: x,
    bitcast=lambda node, x: ops.reinterpret(x, node.dtype),
    rank=lambda node, x: scalar(x.rank),
    dim=lambda node, x, axis: scalar(x.shape[ops.known_values(axis, "the axis")[0]]),
    from_elements=lambda node, *values: ops.reshape(ops.stack(values, 0), node.shape()),
    concat=lambda node, *parts: ops.concatenate(parts, node.number("dim")),
    reshape=lambda node, x, shape: ops.reshape(x, ops.sizes_in(shape, "the shape")),
    generate=lambda node, *sizes: compute(node.shape(sizes), lambda *i: _generated(node, i)),
)
CONVERTERS = Converters({f"tensor.{name}": converter for name, converter in _SIMPLE.items()})


def _generated(node: Node, indices: Sequence[Expr]) -> Expr:
    return node.formulas()(*(i.to(I64) for i in indices))[0]


@CONVERTERS.of("tensor.extract")
def _extract(node: Node, x: Tensor, *indices: Tensor) -> Tensor:
    """Out of bounds the result is not defined, and it is 0."""
    return compute([], lambda: ops.padded_element(x, list(map(index_in, indices))))


@CONVERTERS.of("tensor.insert")
def _insert(node: Node, value: Tensor, x: Tensor, *indices: Tensor) -> Tensor:
    return ops.overwrite(x, ops.reshape(value, [1] * x.rank), list(map(index_in, indices)))


def _slice(node: Node, x: Tensor, operands: Sequence[Tensor]) -> list[list[Any]]:
    """The offsets, the sizes and the strides."""
    lists = node.unnamed(list) or [node.raw(f"static_{name}") for name in ("offsets", "sizes", "strides")]
    dynamic = iter(operands)
    starts, sizes, strides = [list(map(as_index, node.mixed(each, dynamic))) for each in lists]
    for start, size, stride, extent in zip(starts, sizes, strides, x.shape, strict=True):
        fits = size.eq(0) | ((size > 0) & in_range(start, extent) & in_range(start + (size - 1) * stride, extent))
        require(
            fits, "{} elements from {} on, in steps of {}, do not lie in a dimension of {}", size, start, stride, extent
        )
    return [starts, list(ops.checked_shape(sizes)), strides]


@CONVERTERS.of("tensor.extract_slice")
def _extract_slice(node: Node, x: Tensor, *operands: Tensor) -> Tensor:
    for axis, bounds in enumerate(zip(*_slice(node, x, operands), strict=True)):
        x = ops.narrow(x, axis, *bounds)
    wanted = node.type().shape
    axis = 0
    while x.rank > len(wanted):  # Dimensions of 1 may be left out.
        if x.shape[axis] is ONE and wanted[axis : axis + 1] != (1,):
            x = ops.squeeze(x, axis)
        else:
            axis += 1
    return x


@CONVERTERS.of("tensor.insert_slice")
def _insert_slice(node: Node, update: Tensor, x: Tensor, *operands: Tensor) -> Tensor:
    starts, sizes, strides = _slice(node, x, operands)
    return ops.overwrite(x, ops.reshape(update, sizes), starts, strides)


def _groups(node: Node) -> list[list[int]]:
    groups: list[list[int]] = node.get("reassociation", default=next(iter(node.unnamed(list)), None))
    return groups


@CONVERTERS.of("tensor.collapse_shape")
def _collapse(node: Node, x: Tensor) -> Tensor:
    return ops.reshape(x, [index.product(x.shape[axis] for axis in group) for group in _groups(node)])


@CONVERTERS.of("tensor.expand_shape")
def _expand(node: Node, x: Tensor, *sizes: Tensor) -> Tensor:
    if sizes:
        return ops.reshape(x, node.mixed(node.raw("output_shape", "static_output_shape"), iter(sizes)))
    shape: list[Any] = list(node.type().shape)
    for group, extent in zip(_groups(node), x.shape, strict=True):
        for axis in (axis for axis in group if shape[axis] is None):
            shape[axis] = extent // index.product(shape[other] for other in group if other != axis)
    return ops.reshape(x, shape)


@CONVERTERS.of("tensor.pad")
def _pad(node: Node, x: Tensor, *operands: Tensor) -> Tensor:
    dynamic = iter(operands)
    low, high = [node.mixed(node.raw(side, f"static_{side}"), dynamic) for side in ("low", "high")]
    shape = ops.checked_shape([a + extent + b for a, extent, b in zip(low, x.shape, high, strict=True)])
    return compute(
        shape, lambda *i: ops.padded_element(x, [a - b for a, b in zip(i, low, strict=True)], _generated(node, i))
    )


def _tiling(node: Node, rank: int, operands: Sequence[Tensor]) -> tuple[list[int], dict[int, Any]]:
    """The order of the outer dimensions, and the tile of each dimension that has one."""
    tiles = node.mixed(node.raw("inner_tiles", "static_inner_tiles"), iter(operands))
    for tile in tiles:
        require(as_index(tile) > 0, "a tile cannot have {} elements", tile)
    return node.ints("outer_dims_perm", default=[]) or list(range(rank)), dict(
        zip(node.ints("inner_dims_pos"), ops.checked_shape(tiles), strict=True)
    )


@CONVERTERS.of("linalg.pack", "tensor.pack")
def _pack(node: Node, x: Tensor, *operands: Tensor) -> Tensor:
    (like,) = [y for y in operands if y.rank]
    scalars = [y for y in operands if not y.rank]
    fills = len(scalars) - node.ints("inner_tiles", "static_inner_tiles").count(DYNAMIC)
    order, tiles = _tiling(node, x.rank, scalars[fills:])

    def element(*i: Expr) -> Expr:
        inner = dict(zip(tiles, i[x.rank :], strict=True))
        at = [i[order.index(axis)] * tiles.get(axis, 1) + inner.get(axis, 0) for axis in range(x.rank)]
        return ops.padded_element(x, at, scalars[0][()] if fills else 0)

    return compute(like.shape, element)


@CONVERTERS.of("linalg.unpack", "tensor.unpack")
def _unpack(node: Node, x: Tensor, *operands: Tensor) -> Tensor:
    (like,) = (y for y in operands if y.rank)
    order, tiles = _tiling(node, like.rank, [y for y in operands if not y.rank])
    return compute(
        like.shape,
        lambda *i: ops.padded_element(
            x, [*(i[axis] // tiles.get(axis, 1) for axis in order), *(i[axis] % tile for axis, tile in tiles.items())]
        ),
    )
