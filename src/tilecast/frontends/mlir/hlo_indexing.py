"""StableHLO's gathers, scatters, sorts and reductions. Converters are called as described in `node`."""

import math
from collections.abc import Sequence
from typing import Any

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.mlir.hlo import spread
from tilecast.frontends.mlir.node import Formulas, Node, mapped, reducer_in
from tilecast.frontends.mlir.values import conformed, dtype_of
from tilecast.frontends.program import Converters
from tilecast.ir.expr import ONE, ZERO, Expr, Size, as_index, index, reduction
from tilecast.ir.expr.scalar import all_of, clamp, in_range, maximum, minimum, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.support.dtypes import I64, INDEX, U64

_OWN = Converters()
SMALLEST_SLICE_CHOSEN = 2**12  # Elements. The host picks such a slice of a constant, so that it can be packed.


def _position(value: Expr) -> Expr:
    return (minimum(value, 2**62) if value.dtype is U64 else value).to(INDEX)


def _fitting(lengths: Sequence[Size], x: Tensor) -> list[Expr]:
    """How far a slice of these lengths may start."""
    for length, extent in zip(lengths, x.shape, strict=True):
        require(in_range(as_index(length), extent + 1), "a slice of {} does not fit a dimension of {}", length, extent)
    return [extent - length for length, extent in zip(lengths, x.shape, strict=True)]


@_OWN.of("dynamic_slice")
def _dynamic_slice(node: Node, x: Tensor, *starts: Tensor) -> Tensor:
    lengths = node.ints("slice_sizes", "sizes")
    firsts = [
        clamp(_position(ops.evaluated(start[()])), 0, last)
        for start, last in zip(starts, _fitting(lengths, x), strict=True)
    ]
    if x.is_constant and math.prod(lengths) >= SMALLEST_SLICE_CHOSEN:
        firsts = list(map(ops.read_size, firsts))
    return compute(lengths, lambda *i: x[[first + own for first, own in zip(firsts, i, strict=True)]])


@_OWN.of("dynamic_update_slice")
def _dynamic_update_slice(node: Node, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    return ops.overwrite(x, update, [_position(ops.evaluated(start[()])) for start in starts])


def _windows_at(
    x: Tensor, indices: Tensor, numbers: Sequence[list[int]], at: Sequence[Expr]
) -> list[tuple[Expr, Expr]]:
    """For an element of a gather's result or a scatter's updates: its window's start in `x`, and its place within."""
    window_axes, dropped, batch_axes, index_batch_axes, mapped_axes, (vector_axis,) = numbers
    outer = [i for n, i in enumerate(at) if n not in window_axes]
    own = [*outer[:vector_axis], ZERO, *outer[vector_axis:]]
    conformed(indices, [None] * vector_axis + [len(mapped_axes)] + [None] * (len(outer) - vector_axis))
    starts = {
        axis: _position(indices[ops.replaced(own, vector_axis, as_index(n))]) for n, axis in enumerate(mapped_axes)
    }
    offsets = dict(
        zip(
            (axis for axis in range(x.rank) if axis not in dropped + batch_axes),
            (at[n] for n in window_axes),
            strict=True,
        )
    )
    for axis, other in zip(batch_axes, index_batch_axes, strict=True):
        ops.same_extent(x.shape[axis], indices.shape[other], "the batches of the operand and of the indices")
        offsets[axis] = own[other]
    return [(starts.get(axis, ZERO), offsets.get(axis, ZERO)) for axis in range(x.rank)]


def _numbers(node: Node, attribute: str, names: str, indices: Tensor) -> tuple[list[list[int]], Tensor]:
    fields = node.fields(attribute)
    numbers = [*(fields.get(name, []) for name in names.split()), fields.get("index_vector_dim", [0])]
    return numbers, ops.unsqueeze(indices, -1) if numbers[-1] == [indices.rank] else indices


@_OWN.of("gather", "dynamic_gather")
def _gather(node: Node, x: Tensor, indices: Tensor, given: Tensor | None = None) -> Tensor:
    names = "offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims start_index_map"
    numbers, indices = _numbers(node, "dimension_numbers", names, indices)
    lengths = ops.sizes_in(given, "the slice's sizes") if given else node.ints("slice_sizes")
    shape = list[Expr](ops.replaced(indices.shape, numbers[-1][0]))
    lasts = _fitting([1 if axis in numbers[1] else n for axis, n in enumerate(lengths)], x)
    kept = [length for axis, length in enumerate(lengths) if axis not in numbers[1] + numbers[2]]
    for axis, length in zip(numbers[0], ops.checked_shape(kept), strict=True):
        shape.insert(axis, length)
    return compute(
        shape,
        lambda *i: x[
            [
                clamp(start, 0, last) + offset
                for (start, offset), last in zip(_windows_at(x, indices, numbers, i), lasts, strict=True)
            ]
        ],
    )


@_OWN.of("torch_index_select")
def _index_select(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = ops.normalize_axis(node.number("dim"), x.rank)
    batch = ops.normalize_axis(node.number("batch_dims"), indices.rank)
    end = axis + indices.rank - batch
    indices = conformed(indices, [*x.shape[:batch], *indices.shape[batch:]])
    return compute(
        ops.replaced(x.shape, axis, *indices.shape[batch:]),
        lambda *i: ops.padded_element(x, [*i[:axis], _position(indices[[*i[:batch], *i[axis:end]]]), *i[end:]]),
    )


def scattered(
    xs: Sequence[Tensor], selection: ops.Selection, updates: Sequence[Tensor], combine: Formulas
) -> list[Tensor]:
    """`combine` takes the old values and then the updates. One that is no plain reducer runs an update at a time."""
    shape, place = selection
    if len(xs) == 1 and (reducer := reducer_in(combine, xs[0].dtype)):
        return [ops.scatter(xs[0], selection, updates[0], reducer)]

    def turn(step: Expr, *current: Tensor) -> list[Tensor]:
        at = index.unravel(step, shape)
        olds = (ops.padded_element(x, place(at)) for x in current)
        news = (conformed(x, shape)[at] for x in updates)
        values = combine(*olds, *news)
        return [
            ops.scatter(x, ((), lambda _: place(at)), compute([], lambda value=value: value))
            for x, value in zip(current, values, strict=True)
        ]

    return ops.scan(index.product(shape), xs, turn)


@_OWN.of("scatter")
def _scatter(node: Node, *operands: Tensor) -> list[Tensor]:
    count = len(operands) // 2
    xs = operands[:count]
    updates = operands[count + 1 :]
    x = operands[0]
    names = "update_window_dims inserted_window_dims input_batching_dims scatter_indices_batching_dims"
    names += " scatter_dims_to_operand_dims"
    numbers, indices = _numbers(node, "scatter_dimension_numbers", names, operands[count])
    shape = updates[0].shape
    window = iter(updates[0].shape[axis] for axis in numbers[0])
    outer = [extent for axis, extent in enumerate(shape) if axis not in numbers[0]]
    indices = conformed(indices, [*outer[: numbers[-1][0]], None, *outer[numbers[-1][0] :]])
    lengths = [
        minimum(extent, 1) if axis in numbers[1] + numbers[2] else next(window) for axis, extent in enumerate(x.shape)
    ]
    lasts = _fitting(lengths, x)

    def place(at: Sequence[Expr]) -> list[Expr]:
        """As in XLA, a window that does not fit is dropped whole: it goes before the first element."""
        windows = _windows_at(x, indices, numbers, at)
        fits = all_of(in_range(start, last + 1) for (start, _), last in zip(windows, lasts, strict=True))
        starts = [clamp(start, 0, last) for (start, _), last in zip(windows, lasts, strict=True)]
        starts[:1] = [select(fits, start, -x.shape[0]) for start in starts[:1]]
        return [start + offset for start, (_, offset) in zip(starts, windows, strict=True)]

    return scattered([conformed(each, x.shape) for each in xs], (shape, place), updates, node.formulas())


def sorted_by(node: Node, operands: Sequence[Tensor], axis: int) -> list[Tensor]:
    rows = [ops.swap_axes(conformed(x, operands[0].shape), axis, -1) for x in operands]
    precedes = node.formulas()
    order = ops.order(rows, lambda a, b: precedes(*(value for pair in zip(a, b, strict=True) for value in pair))[0])
    return [ops.swap_axes(ops.permuted(x, order), axis, -1) for x in rows]


_OWN["sort"] = lambda node, *operands: sorted_by(node, operands, node.number("dimension", default=-1))


def _reduced(
    node: Node, combine: Formulas, xs: Sequence[Tensor], starts: Sequence[Tensor], axes: Sequence[int]
) -> list[Tensor]:
    xs = [ops.cast(conformed(x, xs[0].shape), dtype_of(node.type(n))) for n, x in enumerate(xs)]
    firsts = [ops.cast(start, x.dtype) for start, x in zip(starts, xs, strict=True)]
    reducer = reducer_in(combine, xs[0].dtype) if len(xs) == 1 else None
    if reducer is None or reducer == "replace":
        return ops.fold(
            lambda a, b: combine(*a, *b),
            xs,
            [first[()] for first in firsts],
            [ops.normalize_axis(axis, xs[0].rank) for axis in axes],
        )
    return [_started(reducer, firsts[0], ops.reduce(reducer, xs[0], axes))]


def _started(reducer: str, start: Tensor, total: Tensor) -> Tensor:
    step = reduction.REDUCERS[reducer]
    return total if _is_neutral(reducer, start) else mapped(step.step, start, total)


def _is_neutral(reducer: str, start: Tensor) -> bool:
    return ops.evaluated(start[()]) is reduction.REDUCERS[reducer].start(start.dtype)


@_OWN.of("reduce")
def _reduce(node: Node, *operands: Tensor) -> list[Tensor]:
    count = len(operands) // 2
    return _reduced(node, node.formulas(), operands[:count], operands[count:], node.ints("dimensions"))


def _window_settings(node: Node, rank: int, given: Sequence[Tensor] = ()) -> list[list[Any]]:
    """The sizes, the strides, the dilations of the operand and of the window, and the padding, as a flat list."""
    names = "window_dimensions", "window_strides", "base_dilations", "window_dilations"
    own = [*(node.ints(name, default=[1] * rank) for name in names), node.ints("padding", default=[0] * 2 * rank)]
    return [ops.sizes_in(x, "a window's settings") for x in given] or own


def _windows(x: Tensor, fill: Expr, settings: Sequence[list[Any]]) -> Tensor:
    """The first axes count windows, and as many further ones run within each."""
    sizes, strides, gaps, dilations, padding = settings
    if any(as_index(n).high < 1 for n in (*sizes, *strides, *dilations)):
        raise InputError("a window's sizes, strides and dilations must be positive")
    padded = spread(x, fill, padding[::2], padding[1::2], [gap - 1 for gap in gaps])
    slacks = (extent - (n - 1) * d - 1 for extent, n, d in zip(padded.shape, sizes, dilations, strict=True))
    counts = [maximum(slack // stride + 1, 0) for slack, stride in zip(slacks, strides, strict=True)]
    return compute(
        ops.checked_shape([*counts, *sizes]),
        lambda *i: padded[[i[n] * strides[n] + i[x.rank + n] * dilations[n] for n in range(x.rank)]],
    )


@_OWN.of("reduce_window", "dynamic_reduce_window")
def _reduce_window(node: Node, *operands: Tensor) -> list[Tensor]:
    count = len(node.operation.results)
    x = operands[0]
    starts = operands[count : 2 * count]
    settings = _window_settings(node, x.rank, operands[2 * count :])
    combine = node.formulas() if node.operation.regions else node.formulas_of(node.raw("called_computations")[0].body)
    reducer = reducer_in(combine, x.dtype) if count == 1 else None
    sizes, *steps, padding = (list(map(as_index, each)) for each in settings)
    wide = [
        axis for axis in range(x.rank) if (sizes[axis], padding[2 * axis], padding[2 * axis + 1]) != (ONE, ZERO, ZERO)
    ]
    if (
        reducer
        and reducer != "replace"
        and len(wide) == 1
        and {ONE} == {n for each in steps for n in each}
        and _is_neutral(reducer, starts[0])
    ):
        (axis,) = wide  # JAX spells a cumulative sum as windows that reach back to the start.
        for step, ends in (1, [sizes[axis] - 1, ZERO]), (-1, [ZERO, sizes[axis] - 1]):
            if sizes[axis] is x.shape[axis] and padding[2 * axis : 2 * axis + 2] == ends:
                return [
                    ops.slice_axis(
                        ops.cumulative(reducer, ops.slice_axis(x, axis, None, None, step), axis), axis, None, None, step
                    )
                ]
    windows = [_windows(each, start[()], settings) for each, start in zip(operands, starts, strict=False)]
    return _reduced(node, combine, windows, starts, range(x.rank, 2 * x.rank))


@_OWN.of("select_and_scatter")
def _select_and_scatter(node: Node, x: Tensor, source: Tensor, start: Tensor) -> list[Tensor]:
    keeps = node.formulas(0)
    settings = _window_settings(node, x.rank)
    positions = compute(x.shape, lambda *i: index.ravel(i, x.shape).to(I64))
    fills = [ops.as_value(0, x.dtype), ops.as_value(-1, I64)]

    def choose(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        stays = (b[1] < 0) | ((a[1] >= 0) & keeps(a[0], b[0])[0])
        return [select(stays, old, new) for old, new in zip(a, b, strict=True)]

    windows = [_windows(each, fill, settings) for each, fill in zip((x, positions), fills, strict=True)]
    chosen = conformed(ops.fold(choose, windows, fills, range(x.rank, 2 * x.rank))[1], source.shape)
    (flat,) = scattered(
        [ops.broadcast_to(start, [x.size])],
        (source.shape, lambda at: [clamp(chosen[at].to(INDEX), -1, x.size - 1)]),
        [source],
        node.formulas(1),
    )
    return [ops.reshape(flat, x.shape)]


CONVERTERS = Converters({f"stablehlo.{name}": converter for name, converter in _OWN.items()})
