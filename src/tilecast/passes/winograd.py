"""Winograd's fast 3x3 convolution, as a rewrite of one dispatch into three.

An m x m tile of the result needs 9m² products for each pair of channels. In a transformed basis it needs
(m+2)², which for m = 4 is a quarter as many:

    Y = Aᵀ [ Σ over channels of (G g Gᵀ) ⊙ (Bᵀ d B) ] A

So the input's tiles `d` are transformed, a batch of (m+2)² matrix products sums over the channels, and the
result is transformed back and given the convolution's epilogue. The weights' transform is folded.
The matrices come from interpolating a product of polynomials at a few points and at infinity.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, reduce

import numpy as np

from tilecast.dtypes import F32, F64
from tilecast.ir import index, reduction
from tilecast.ir.expr import ONE, ZERO, Expr, Size, variable
from tilecast.ir.graph import Compute, Graph, Tensor, positions_for, stored
from tilecast.ir.patterns import anchor_of, axes_in, factors
from tilecast.ir.rewrite import estimate, masked, substitute, transform
from tilecast.ir.scalar import all_of, in_range, multiply_add, select

Matrix = list[list[float]]

# Reciprocal pairs near 1 keep the error of 4x4 tiles near 1e-6, about half of what 0, ±1, ±2 give.
POINTS = {2: (0, 1, -1), 4: (0, Fraction(5, 8), Fraction(-5, 8), Fraction(3, 2), Fraction(-3, 2))}
FEWEST_CHANNELS = 48
# In the time of one multiply-add: transforming one element, and fetching one weight from memory.
TRANSFORM_COST, WEIGHT_COST = 24, 18
LEAST_GAIN = 1.2


@cache
def _matrices(tile: int) -> tuple[Matrix, Matrix, Matrix]:
    """Bᵀ, G and Aᵀ."""
    points = [float(point) for point in POINTS[tile]]
    others = [[q for q in points if q != p] for p in points]
    data = [[*np.poly(roots)[::-1], 0] for roots in others] + [[*np.poly(points)[::-1]]]
    scales = [math.prod(p - q for q in roots) for p, roots in zip(points, others, strict=True)]
    weights = [[p**n / scale for n in range(3)] for p, scale in zip(points, scales, strict=True)] + [[0, 0, 1]]
    results = [[*(p**n for p in points), float(n == tile - 1)] for n in range(tile)]
    return data, weights, results


@dataclass(frozen=True)
class _Convolution:
    data: Expr
    weight: Expr
    channel: Expr  # Summed over.
    taps: tuple[Expr, ...]
    space: tuple[Expr, ...]  # The result's axes that `taps` slide along.
    outputs: Expr
    batch: tuple[Expr, ...]

    @classmethod
    def of(cls, tensor: Compute, anchor: Expr) -> "_Convolution | None":
        pair, summed = factors(anchor), reduction.axes_of(anchor)
        if pair is None or len(summed) != 3 or any(read.op != "element" or read.dtype is not F32 for read in pair):
            return None
        (data, weight), (channel, *taps) = pair, summed
        axes = [axis for axis in tensor.axes if axis.extent is not ONE]
        outputs = tensor.axes[tensor.layout[-1]]
        if not weight.attr.is_constant or axes_in(weight) != {outputs, *summed} or outputs in data.free:
            return None
        if index.stride(data.attr.offset(data.args[:-1]), channel) is not ONE or channel in data.args[-1].free:
            return None
        # Unit strides and dilations: a step of the result is the same as a step within the window.
        space = [a for tap in taps for a in axes if a in data.free and substitute(data, {a: a + tap, tap: 0}) is data]
        if len(space) != 2 or any(tap.extent.value != 3 for tap in taps):
            return None
        batch = tuple(axis for axis in axes if axis not in (outputs, *space))
        return cls(data, weight, channel, tuple(taps), tuple(space), outputs, batch)

    def cost(self, tile: int | None) -> float:
        inputs, outputs = estimate(self.channel.extent), estimate(self.outputs.extent)
        images = math.prod(1 if axis.extent.value is None else axis.extent.value for axis in self.batch)
        tiles = images * math.prod(math.ceil(estimate(axis.extent) / (tile or 1)) for axis in self.space)
        products = (tile + 2) ** 2 if tile else 9
        transforms = tiles * (inputs + outputs) * TRANSFORM_COST if tile else 0
        return products * (inputs * outputs * max(tiles, WEIGHT_COST) + transforms)


def use_winograd(graph: Graph) -> Graph:
    def rule(tensor: Compute, body: Expr) -> Tensor:
        anchor = None if tensor.is_constant else anchor_of(body)
        conv = None if anchor is None else _Convolution.of(tensor, anchor)
        if anchor is not None and conv is not None:
            tile = min(POINTS, key=conv.cost)
            is_wide = min(conv.channel.extent.low, conv.outputs.extent.low) >= FEWEST_CHANNELS
            if is_wide and conv.cost(tile) * LEAST_GAIN < conv.cost(None):
                return _rewritten(tensor, body, anchor, conv, tile)
        return tensor.with_body(body)

    return graph.rewrite(rule)


def _row_of_product(matrix: Matrix, row: Expr, vector: Sequence[Expr]) -> Expr:
    """Element `row` of matrix @ vector. Kernels unroll `row`, and the selection then folds away."""

    def dot(coefficients: Sequence[float]) -> Expr:
        terms = sorted(((c, x) for c, x in zip(coefficients, vector, strict=True) if c), key=lambda t: t[0] != 1)
        return reduce(
            lambda total, t: multiply_add(t[1], float(t[0]), total), terms[1:], terms[0][1] * float(terms[0][0])
        )

    return reduce(lambda rest, n: select(row.eq(n), dot(matrix[n]), rest), range(1, len(matrix)), dot(matrix[0]))


def _transformed(matrix: Matrix, row: Expr, column: Expr, element: Callable[[int, int], Expr]) -> Expr:
    """One element of matrix @ X @ matrixᵀ."""
    side = range(len(matrix[0]))
    return _row_of_product(matrix, column, [_row_of_product(matrix, row, [element(i, j) for i in side]) for j in side])


def _rewritten(tensor: Compute, body: Expr, anchor: Expr, conv: _Convolution, tile: int) -> Tensor:
    data_matrix, weight_matrix, result_matrix = _matrices(tile)
    side, inputs, outputs = tile + 2, conv.channel.extent, conv.outputs.extent
    tiles = [*(axis.extent for axis in conv.batch), *(index.ceildiv(axis.extent, tile) for axis in conv.space)]

    source: Tensor = conv.data.attr

    def make(shape: Sequence[Size], formula: Callable[..., Expr]) -> Compute:
        return stored(shape, formula(*positions_for(shape)), tensor.locations)

    def weights_element(row: Expr, column: Expr, channel: Expr, output: Expr) -> Expr:
        def tap(i: int, j: int) -> Expr:
            at: dict[Expr, Size] = {conv.channel: channel, conv.outputs: output, conv.taps[0]: i, conv.taps[1]: j}
            return substitute(conv.weight, at).to(F64)

        return _transformed(weight_matrix, row, column, tap).to(F32)

    def data_element(*indices: Expr) -> Expr:
        *batch, down, across, row, column, channel = indices

        places = [*batch, tile * down, tile * across, channel]
        at = dict(zip([*conv.batch, *conv.space, conv.channel], places, strict=True))

        def pixel(i: int, j: int) -> Expr:
            # The last tiles may overhang, which the convolution's own mask knows nothing of.
            shifted = {axis: at[axis] + step for axis, step in zip(conv.space, (i, j), strict=True)}
            here = {**at, **shifted, **dict.fromkeys(conv.taps, ZERO)}
            *position, mask = (substitute(part, here) for part in conv.data.args)
            return source.element(position, mask & all_of(map(in_range, position, source.shape)))

        return _transformed(data_matrix, row, column, pixel)

    weights = make([side, side, inputs, outputs], weights_element)
    data = make([*tiles, side, side, inputs], data_element)
    products = make(
        [*tiles, side, side, outputs],
        lambda *i: reduction.reduce("sum", [inputs], lambda k: data[[*i[:-1], k]] * weights[[*i[-3:-1], k, i[-1]]]),
    )

    def result_element(*indices: Expr) -> Expr:
        *batch, down, row, across, column, output = indices
        places = [tile * down + row, tile * across + column]
        at = dict(zip([*conv.batch, *conv.space, conv.outputs], [*batch, *places, output], strict=True))
        inside = all_of(place < axis.extent for place, axis in zip(places, conv.space, strict=True))
        total = variable("total", F32)
        epilogue = transform(
            substitute(body, at | {anchor: total}),
            lambda node: (
                masked(node, inside)
                if node.op == "element" and node.free & {*places[0].free, *places[1].free}
                else node
            ),
        )
        value = _transformed(result_matrix, row, column, lambda i, j: products[[*batch, down, across, i, j, output]])
        return substitute(epilogue, {total: value})

    result = make([*tiles[:-1], tile, tiles[-1], tile, outputs], result_element)
    places = [part for axis in conv.space for part in (axis // tile, axis % tile)]
    return Compute(tensor.shape, result[[*conv.batch, *places, conv.outputs]], tensor.locations)
