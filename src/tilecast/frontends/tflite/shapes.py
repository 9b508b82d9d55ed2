"""TFLite's operators that reshape, cut and pad. Converters are called as described in `node`."""

from collections.abc import Sequence
from typing import Any

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.program import Converters
from tilecast.frontends.tflite.integer import rescaled_part
from tilecast.frontends.tflite.layers import interleaved, planar
from tilecast.frontends.tflite.node import Node, single
from tilecast.ir.expr import ONE, Expr, as_index, index
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import positions
from tilecast.support.dtypes import BOOL, I32

_SYMMETRIC = 1  # Of `MirrorPadMode`.


def _sizes(x: Tensor) -> list[Any]:
    return ops.sizes_in(x, "a list of sizes")


def _axes(x: Tensor) -> list[int]:
    return ops.known_values(x, "the axes")


def _pairs(x: Tensor) -> list[tuple[Any, Any]]:
    sizes = _sizes(x)
    return list(zip(sizes[::2], sizes[1::2], strict=True))


CONVERTERS = Converters(
    BITCAST=lambda x, *, node: ops.reinterpret(x, node.dtype()),
    BROADCAST_ARGS=lambda *shapes: ops.cast(
        ops.from_sizes(ops.broadcast_shapes(*(list(map(as_index, _sizes(x))) for x in shapes))), shapes[0].dtype
    ),
    BROADCAST_TO=lambda x, shape: ops.broadcast_to(x, _sizes(shape)),
    CAST=lambda x, *, node: ops.cast(x, node.dtype()),
    DENSIFY=lambda x: x,
    DEPTH_TO_SPACE=lambda x, block_size: interleaved(positions.depth_to_space(planar(x), block_size)),
    EXPAND_DIMS=lambda x, axis: ops.unsqueeze(x, *_axes(axis)),
    FILL=lambda shape, value: ops.full(_sizes(shape), single(value), value.dtype),
    PACK=lambda *parts, axis=0: ops.stack(parts, axis),
    RANK=lambda x: ops.full([], x.rank, I32),
    SHAPE=lambda x, *, node: ops.cast(ops.from_sizes(x.shape), node.dtype()),
    SPACE_TO_DEPTH=lambda x, block_size: interleaved(positions.space_to_depth(planar(x), block_size)),
    TILE=lambda x, repeats: ops.tile(x, _sizes(repeats)),
    TRANSPOSE=lambda x, order: ops.transpose(x, _axes(order)),
    ZEROS_LIKE=lambda x: ops.full(x.shape, 0, x.dtype),
)


@CONVERTERS.of("RANGE")
def _range(*bounds: Tensor) -> Tensor:
    dtype = bounds[0].dtype
    values = [ops.elements_of(x, "a range's bounds")[0] if dtype.is_float else _sizes(x)[0] for x in bounds]
    start, limit, delta = (v.value if isinstance(v, Expr) and v.op == "const" else v for v in values)
    return ops.arange(start, limit, delta, dtype)


@CONVERTERS.of("RESHAPE")
def _reshape(x: Tensor, shape: Tensor | None = None, *, new_shape: Sequence[int] = ()) -> Tensor:
    """Old files have the shape among the options, where [0] stands for a scalar's."""
    if shape is not None and shape.rank == 1 and shape.dtype is I32:
        return ops.reshape(x, _sizes(shape))
    return ops.reshape(x, [] if new_shape == [0] else new_shape)


@CONVERTERS.of("SQUEEZE")
def _squeeze(x: Tensor, *, squeeze_dims: Sequence[int] = ()) -> Tensor:
    return ops.squeeze(x, *(squeeze_dims or [axis for axis, extent in enumerate(x.shape) if extent is ONE]))


@CONVERTERS.of("CONCATENATION")
def _concatenate(*parts: Tensor, axis: int = 0, node: Node) -> Tensor:
    if node.is_quantized():
        parts = tuple(rescaled_part(x, node.input_grid(n), node.output_grid()) for n, x in enumerate(parts))
    return ops.concatenate(parts, axis)


@CONVERTERS.of("UNPACK")
def _unpack(x: Tensor, *, axis: int = 0, node: Node) -> list[Tensor]:
    count = len(node.operator.outputs)
    ops.same_extent(x.shape[axis], as_index(count), "the dimension and the number of results")
    return [ops.pick(x, axis, n) for n in range(count)]


@CONVERTERS.of("SPLIT")
def _split(axis: Tensor, x: Tensor, *, node: Node) -> list[Tensor]:
    (along,) = _axes(axis)
    count = len(node.operator.outputs)
    return ops.split(x, along, [x.shape[along] // count] * count)


@CONVERTERS.of("SPLIT_V")
def _split_unevenly(x: Tensor, lengths: Tensor, axis: Tensor) -> list[Tensor]:
    (along,) = _axes(axis)
    given = list(map(as_index, _sizes(lengths)))
    rest = x.shape[along] - sum(length for length in given if length.value != -1)
    return ops.split(x, along, [rest if length.value == -1 else length for length in given])


@CONVERTERS.of("SLICE")
def _slice(x: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
    """A length of -1 goes to the end."""
    for axis, (extent, start, given) in enumerate(zip(x.shape, _sizes(starts), _sizes(lengths), strict=True)):
        (length,) = ops.checked_shape([select(as_index(given).eq(-1), extent - start, given)])
        fits = (as_index(start) >= 0) & (start + length <= extent)
        require(fits, "a slice of {} from {} on does not fit a dimension of {}", length, start, extent)
        x = ops.narrow(x, axis, start, length)
    return x


@CONVERTERS.of("STRIDED_SLICE")
def _strided_slice(
    x: Tensor,
    starts: Tensor,
    stops: Tensor,
    steps: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Tensor:
    """Python's indexing: bit n of a mask tells what the nth item is. With `offset`, stops count from the starts."""
    items = list(zip(_sizes(starts), _sizes(stops), _sizes(steps), strict=True))
    axis = 0
    for n, (start, stop, step) in enumerate(items):
        if ellipsis_mask >> n & 1:
            axis = x.rank - sum(not new_axis_mask >> later & 1 for later in range(n + 1, len(items)))
        elif new_axis_mask >> n & 1:
            x = ops.unsqueeze(x, axis)
            axis += 1
        elif shrink_axis_mask >> n & 1:
            x = ops.pick(x, axis, 0 if begin_mask >> n & 1 else start)
        else:
            first = None if begin_mask >> n & 1 else start
            last = None if end_mask >> n & 1 else stop + (start if offset else 0)
            x = ops.slice_axis(x, axis, first, last, step)
            axis += 1
    return x


@CONVERTERS.of("REVERSE_V2")
def _reverse(x: Tensor, axes: Tensor) -> Tensor:
    for axis in _axes(axes):
        x = ops.slice_axis(x, axis, None, None, -1)
    return x


def _nothing(node: Node) -> int:
    """What stands for 0 in the result."""
    return node.output_grid().zero if node.is_quantized() else 0


@CONVERTERS.of("PAD", "PADV2")
def _pad(x: Tensor, widths: Tensor, fill: Tensor | None = None, *, node: Node) -> Tensor:
    return ops.pad(x, _pairs(widths), fill=single(fill) if fill else _nothing(node))


@CONVERTERS.of("MIRROR_PAD")
def _mirror_pad(x: Tensor, widths: Tensor, *, mode: int = 0) -> Tensor:
    return ops.pad(x, _pairs(widths), "symmetric" if mode == _SYMMETRIC else "reflect")


@CONVERTERS.of("DILATE")
def _dilate(x: Tensor, dilations: Tensor, fill: Tensor) -> Tensor:
    steps = _axes(dilations)
    shape = [(extent - 1) * step + 1 for extent, step in zip(x.shape, steps, strict=True)]

    def element(*i: Expr) -> Expr:
        is_own = sum((position % step for position, step in zip(i, steps, strict=True)), as_index(0)).eq(0)
        return select(is_own, x[[position // step for position, step in zip(i, steps, strict=True)]], single(fill))

    return compute(ops.checked_shape(shape), element)


def _block_sizes(block: Tensor) -> list[int]:
    sizes = ops.known_values(block, "the block's shape")
    if min(sizes) < 1:
        raise InputError(f"a block cannot have the shape {sizes}")
    return sizes


@CONVERTERS.of("SPACE_TO_BATCH_ND")
def _space_to_batch(x: Tensor, block: Tensor, widths: Tensor, *, node: Node) -> Tensor:
    sizes = _block_sizes(block)
    count = len(sizes)
    x = ops.pad(x, [(0, 0), *_pairs(widths), *[(0, 0)] * (x.rank - 1 - count)], fill=_nothing(node))
    for extent, size in zip(x.shape[1:], sizes, strict=False):
        require((extent % size).eq(0), "a dimension of {} does not make blocks of {}", extent, size)
    space = [extent // size for extent, size in zip(x.shape[1:], sizes, strict=False)]

    def element(batch: Expr, *i: Expr) -> Expr:
        *within, image = index.unravel(batch, [*sizes, x.shape[0]])
        return x[[image, *(i[n] * sizes[n] + within[n] for n in range(count)), *i[count:]]]

    return compute([x.shape[0] * index.product(sizes), *space, *x.shape[1 + count :]], element)


@CONVERTERS.of("BATCH_TO_SPACE_ND")
def _batch_to_space(x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
    sizes = _block_sizes(block)
    count = len(sizes)
    cuts = _pairs(crops)
    images = x.shape[0] // index.product(sizes)
    ops.same_extent(x.shape[0], images * index.product(sizes), "the batch and its whole blocks")
    ops.checked_shape([cut for pair in cuts for cut in pair])
    space = [x.shape[1 + n] * sizes[n] - sum(cuts[n]) for n in range(count)]

    def element(image: Expr, *i: Expr) -> Expr:
        at = [i[n] + cuts[n][0] for n in range(count)]
        batch = index.ravel([*(at[n] % sizes[n] for n in range(count)), image], [*sizes, images])
        return x[[batch, *(at[n] // sizes[n] for n in range(count)), *i[count:]]]

    return compute(ops.checked_shape([images, *space, *x.shape[1 + count :]]), element)


@CONVERTERS.of("SELECT", "SELECT_V2")
def _select(condition: Tensor, a: Tensor, b: Tensor, *, node: Node) -> Tensor:
    """In the older form, a vector chooses whole rows."""
    if condition.dtype is not BOOL:
        raise InputError(f"the condition must be of truth values, but is of {condition.dtype}")
    if node.operator.name == "SELECT" and condition.rank == 1:
        condition = ops.unsqueeze(condition, *range(1, a.rank))
    return ops.elementwise(select, condition, a, b)


@CONVERTERS.of("MATRIX_DIAG")
def _diagonal_matrix(diagonal: Tensor) -> Tensor:
    return _set_diagonal(ops.full([*diagonal.shape, diagonal.shape[-1]], 0, diagonal.dtype), diagonal)


@CONVERTERS.of("MATRIX_SET_DIAG")
def _set_diagonal(x: Tensor, diagonal: Tensor) -> Tensor:
    return compute(x.shape, lambda *i: select(i[-1].eq(i[-2]), ops.padded_element(diagonal, i[:-1]), x[i]))
