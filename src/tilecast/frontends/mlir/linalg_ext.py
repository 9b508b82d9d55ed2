"""The `iree_linalg_ext` dialect. Converters are called as described in `node`."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.mlir.affine import affine_map, arity
from tilecast.frontends.mlir.hlo_indexing import scattered, sorted_by
from tilecast.frontends.mlir.linalg import ins_and_outs
from tilecast.frontends.mlir.node import Node, mapped, reducer_in
from tilecast.frontends.mlir.values import conformed, dtype_of
from tilecast.frontends.program import Converters
from tilecast.ir.expr import ZERO, Expr, size
from tilecast.ir.expr.scalar import all_of, in_range, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import BOOL, I64, INDEX

_OWN = Converters()


def _positions(x: Tensor, axis: int, like: Tensor) -> Tensor:
    return compute(x.shape, lambda *i: i[axis].to(like.dtype))


@_OWN.of("sort")
def _sort(node: Node, *operands: Tensor) -> list[Tensor]:
    return sorted_by(node, operands, node.number("dimension"))


@_OWN.of("topk", "topk_v2")
def _top(node: Node, *operands: Tensor) -> list[Tensor]:
    ins, outs = ins_and_outs(node, operands)
    axis = node.number("dimension")
    precedes = node.formulas()
    columns = [*ins, *(_positions(ins[0], axis, like) for like in outs[len(ins) :])]
    if node.name == "topk":  # What the results hold already competes too.
        columns = [ops.concatenate(pair, axis) for pair in zip(columns, outs, strict=True)]
    rows = [ops.swap_axes(x, axis, -1) for x in columns]
    count = f.minimum(outs[0].shape[axis], rows[0].shape[-1])
    order = ops.order(rows[:1], lambda a, b: precedes(a[0], b[0])[0], count)
    return [ops.swap_axes(ops.permuted(x, order), axis, -1) for x in rows]


@_OWN.of("arg_compare")
def _arg_compare(node: Node, x: Tensor, *operands: Tensor) -> list[Tensor]:
    axis = node.number("dimension")
    wins = node.formulas()
    base = None
    if "index_base" in node.operation.attributes or node.ints("operandSegmentSizes", default=[0])[-1]:
        *rest, base = operands
        operands = tuple(rest)
    *given, best, place = operands
    positions = given[0] if given else _positions(x, axis, place)
    positions = positions if base is None else mapped(operator.add, positions, ops.cast(base, place.dtype))

    def combine(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        takes_later = b[2] & (~a[2] | wins(b[0], a[0])[0])
        return [select(takes_later, new, old) for old, new in zip(a, b, strict=True)]

    columns = [
        ops.concatenate([ops.unsqueeze(start, axis), each], axis) for start, each in ((best, x), (place, positions))
    ]
    columns.append(ops.full(columns[0].shape, True, BOOL))
    return ops.fold(combine, columns, [ops.as_value(0, each.dtype) for each in columns], [axis])[:2]


@_OWN.of("scan")
def _scan(node: Node, x: Tensor, like: Tensor, start: Tensor) -> list[Tensor]:
    axis = node.number("dimension")
    combine = node.formulas()
    if not node.has("inclusive"):
        x = ops.concatenate([ops.unsqueeze(start, axis), ops.slice_axis(x, axis, None, -1)], axis)
    reducer = reducer_in(combine, x.dtype)
    totals = (
        ops.cumulative(reducer, x, axis)
        if reducer and reducer != "replace"
        else ops.running(lambda a, b: combine(*a, *b), [x], axis)[0]
    )
    return [totals, ops.pick(totals, axis, -1)]


def _slice_places(node: Node, x: Tensor, indices: Tensor, slices: Tensor) -> ops.Selection:
    """A batch of indices says where slices start. Leading dimensions of 1 may be left out of the slices."""
    mapped_axes = node.ints("dimension_map")
    has_vector = len(mapped_axes) > 1 or (
        indices.shape[-1].value == 1 and (indices.rank > 1 or slices.shape[:1] != indices.shape)
    )
    indices = indices if has_vector else ops.unsqueeze(indices, -1)
    batch = indices.rank - 1

    def place(at: Sequence[Expr]) -> list[Expr]:
        offsets = [*[ZERO] * (x.rank - len(at) + batch), *at[batch:]]
        starts = {axis: indices[[*at[:batch], n]].to(INDEX) for n, axis in enumerate(mapped_axes)}
        return [
            f.clamp(starts[axis] + offset, 0, x.shape[axis] - 1) if axis in starts else offset
            for axis, offset in enumerate(offsets)
        ]

    for extent, whole in zip(slices.shape[batch:][::-1], x.shape[::-1], strict=False):
        require(extent <= whole, "a slice of {} does not fit a dimension of {}", extent, whole)
    conformed(indices, [*slices.shape[:batch], None])
    return slices.shape, place


@_OWN.of("gather")
def _gather(node: Node, x: Tensor, indices: Tensor, *others: Tensor) -> Tensor:
    *masks, like = others
    slices = ops.gather(x, _slice_places(node, x, indices, like))
    return compute(like.shape, lambda *i: select(_is_chosen(masks, i), slices[i], like[i]))


def _is_chosen(masks: Sequence[Tensor], at: Sequence[Expr]) -> Expr:
    return all_of(ops.padded_element(mask, at[: mask.rank]).to(BOOL) for mask in masks)


@_OWN.of("scatter")
def _scatter(node: Node, updates: Tensor, indices: Tensor, *others: Tensor) -> list[Tensor]:
    *masks, x = others
    shape, place = _slice_places(node, x, indices, updates)

    def masked_place(at: Sequence[Expr]) -> list[Expr]:
        first, *rest = place(at)
        return [select(_is_chosen(masks, at), first, -1), *rest]

    return scattered([x], (shape, masked_place), [updates], lambda old, new: node.formulas()(new, old))


def _mapped_indices(node: Node, indices: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    *positions, last = node.formulas()(*(i.to(I64) for i in indices))
    return [position.to(INDEX) for position in positions], last


@_OWN.of("map_load", "map_gather")
def _map_load(node: Node, x: Tensor, like: Tensor) -> Tensor:
    return compute(like.shape, lambda *i: ops.padded_element(x, *_mapped_indices(node, i)))


@_OWN.of("map_store", "map_scatter")
def _map_store(node: Node, values: Tensor, x: Tensor) -> Tensor:
    def place(at: Sequence[Expr]) -> list[Expr]:
        positions, is_stored = _mapped_indices(node, at)
        is_stored &= all_of(map(in_range, positions, x.shape))
        return [select(is_stored, position, -1) for position in positions]

    return ops.scatter(x, (values.shape, place), values)


@_OWN.of("attention", "online_attention")
def _attention(node: Node, *operands: Tensor) -> list[Tensor]:
    ins, outs = ins_and_outs(node, operands)
    maps = node.raw("indexing_maps")
    loops = [size(str(n)) for n in range(arity(maps[0]))]
    labels = [affine_map(each)(loops) for each in maps]
    query, key, value, scale, *mask = ins
    results = labels[len(ins) :]
    rows = [loop for loop in results[0] if loop in labels[0]]
    keys = [loop for loop in labels[1] if loop not in labels[0]]
    dots = ops.contract([query, key], labels[:2], rows + keys)
    scores: Tensor = compute(dots.shape, lambda *i: dots[i] * scale[()].to(dots.dtype))
    if node.operation.regions:
        kind = dtype_of(node.operation.regions[0][0].arguments[0].type)
        scores = compute(dots.shape, lambda *i, x=scores: node.formulas()(x[i].to(kind))[0].to(dots.dtype))
    for given in mask:
        bias = compute(
            dots.shape, lambda *i, x=given: ops.padded_element(x, [i[(rows + keys).index(loop)] for loop in labels[4]])
        )
        scores = mapped(
            lambda s, m: s + m.to(s.dtype) if m.dtype.is_float else select(m.ne(0), s, -math.inf),
            scores,
            ops.cast(bias, bias.dtype.widened),
        )
    flat = ops.flatten(scores, len(rows))

    def weighted(weights: Tensor) -> Tensor:
        return ops.contract([ops.reshape(weights, dots.shape), value], [rows + keys, labels[2]], results[0])

    if node.name == "attention":
        return [ops.cast(weighted(ops.softmax(flat, -1, zero_if_masked=True)), outs[0].dtype)]
    total, old_peak, old_sum = (ops.cast(x, dots.dtype) for x in outs)
    if results[1] != rows or results[2] != rows or results[0][: len(rows)] != rows:
        raise UnsupportedError("its three results must have their rows first, and in one order")
    peak = mapped(f.maximum, old_peak, ops.reduce("max", flat, [-1]))
    weights, fade = (
        ops.elementwise(lambda s, top: select(s.eq(-math.inf), 0, f.exp(s - top)), *pair)
        for pair in ((flat, ops.unsqueeze(peak, -1)), (old_peak, peak))
    )
    total = ops.elementwise(
        lambda old, by, new: old * by + new,
        total,
        ops.unsqueeze(fade, *range(fade.rank, total.rank)),
        weighted(weights),
    )
    sums = mapped(lambda old, by, new: old * by + new, old_sum, fade, ops.reduce("sum", weights, [-1]))
    return [ops.cast(y, like.dtype) for y, like in zip((total, peak, sums), outs, strict=True)]


_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # With infinity, those of F(6, 3).


def _winograd_axes(node: Node) -> list[int]:
    """Those that turn the image into [batch, height, width, channels]."""
    if (node.number("output_tile_size"), node.number("kernel_size")) != (6, 3):
        raise UnsupportedError("only tiles of 6 and kernels of 3 are implemented")
    return [0, 1, 2, 3] if node.ints("image_dimensions") == [1, 2] else [0, 2, 3, 1]


@_OWN.of("winograd.input_transform")
def _winograd_input(node: Node, x: Tensor, like: Tensor) -> Tensor:
    rows = [np.polynomial.polynomial.polyfromroots([q for q in _POINTS if q != p]) for p in (*_POINTS, None)]
    matrix = Constant(
        np.array([np.pad(row, (0, 8 - len(row))) * (1 if n else -1) for n, row in enumerate(rows)], x.dtype.numpy)
    )
    image = ops.transpose(x, _winograd_axes(node))
    tiles = compute(like.shape, lambda i, j, n, h, w, c: ops.padded_element(image, [n, 6 * h + i, 6 * w + j, c]))
    return ops.einsum("ai,ijnhwc,bj->abnhwc", [matrix, tiles, matrix])


@_OWN.of("winograd.output_transform")
def _winograd_output(node: Node, x: Tensor, like: Tensor) -> Tensor:
    matrix = Constant(np.array([[*(p**n for p in _POINTS), n == 5] for n in range(6)], x.dtype.numpy))
    image = ops.flatten(ops.flatten(ops.einsum("ai,ijnhwc,bj->nhawbc", [matrix, x, matrix]), 3, 4), 1, 2)
    return ops.transpose(image, np.argsort(_winograd_axes(node)).tolist())


CONVERTERS = Converters({f"iree_linalg_ext.{name}": converter for name, converter in _OWN.items()})
