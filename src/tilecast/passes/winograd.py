"""Winograd's fast 3x3 convolution, as a rewrite of one dispatch into several.

An m x m tile of the result needs 9m² products for each pair of channels. In a transformed basis it needs
(m+2)², which for m = 4 is a quarter as many:

    Y = Aᵀ [ Σ over channels of (G g Gᵀ) ⊙ (Bᵀ d B) ] A

So the input's tiles `d` are transformed, a batch of (m+2)² matrix products sums over the channels, and the
result is transformed back and given the convolution's epilogue. The weights' transform is folded.
The matrices come from interpolating a product of polynomials at a few points and at infinity.

The method mixes all the pixels of a tile, so `winograd_guard` says which tiles can be trusted. The convolution itself
stays, for the others alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial, reduce

import numpy as np

from tilecast.ir.expr import ONE, ZERO, Expr, Size, index, reduction, variable
from tilecast.ir.expr.patterns import anchor_of, axes_in, factors, only_where
from tilecast.ir.expr.rewrite import estimate, find, masked, substitute
from tilecast.ir.expr.scalar import all_of, in_range, multiply_add, select
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Constant, Tensor, positions_for, stored
from tilecast.ir.nest import extents
from tilecast.passes.winograd_guard import data_factor, is_trusted, weight_factor
from tilecast.support.dtypes import F32, F64

Matrix = list[list[float]]

# Reciprocal pairs near 1 keep the error of 4x4 tiles near 1e-6, about half of what 0, ±1, ±2 give.
POINTS = {2: (0, 1, -1), 4: (0, Fraction(5, 8), Fraction(-5, 8), Fraction(3, 2), Fraction(-3, 2))}
FEWEST_CHANNELS = 48
# In the time of one multiply-add: transforming one element, and fetching one weight from memory.
TRANSFORM_COST = 24
WEIGHT_COST = 18
STREAMED_COST = 120  # Of transforming an element that then goes to memory and back.
MOST_CACHED = 2**23  # Elements.
LEAST_GAIN = 1.2
MOST_ZEROS = 0.1  # Of the weights. One tap in nine is more.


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
        pair = factors(anchor)
        summed = reduction.axes_of(anchor)
        if pair is None or len(summed) != 3 or any(read.op != "element" or read.dtype is not F32 for read in pair):
            return None
        data, weight = pair
        channel, *taps = summed
        axes = [axis for axis in tensor.axes if axis.extent is not ONE]
        outputs = tensor.axes[tensor.layout[-1]]
        if not weight.tensor.is_constant or axes_in(weight) != {outputs, *summed} or outputs in data.free:
            return None
        if index.stride(data.tensor.offset(data.indices), channel) is not ONE or channel in data.mask.free:
            return None
        # Unit strides and dilations: a step of the result is the same as a step within the window.
        space = [a for tap in taps for a in axes if a in data.free and substitute(data, {a: a + tap, tap: 0}) is data]
        if len(space) != 2 or any(tap.extent.value != 3 for tap in taps):
            return None
        batch = tuple(axis for axis in axes if axis not in (outputs, *space))
        return cls(data, weight, channel, tuple(taps), tuple(space), outputs, batch)

    def cost(self, tile: int | None) -> float:
        inputs = estimate(self.channel.extent)
        outputs = estimate(self.outputs.extent)
        images = math.prod(1 if axis.extent.value is None else axis.extent.value for axis in self.batch)
        tiles = images * math.prod(math.ceil(estimate(axis.extent) / (tile or 1)) for axis in self.space)
        products = (tile + 2) ** 2 if tile else 9
        is_cached = tiles * products * (inputs + outputs) <= MOST_CACHED
        transforms = tiles * (inputs + outputs) * (TRANSFORM_COST if is_cached else STREAMED_COST) if tile else 0
        return products * (inputs * outputs * max(tiles, WEIGHT_COST) + transforms)


def use_winograd(graph: Graph) -> Graph:
    declined: list[tuple[Compute, str]] = []

    def rule(tensor: Compute, body: Expr) -> Tensor:
        anchor = None if tensor.is_constant else anchor_of(body)
        conv = None if anchor is None else _Convolution.of(tensor, anchor)
        if anchor is None or conv is None:
            return tensor.with_body(body)
        tile = min(POINTS, key=conv.cost)
        if refusal := _why_not(conv, tile):
            declined.append((tensor, f"no Winograd: {refusal}"))
            return tensor.with_body(body)
        return _rewritten(tensor, body, anchor, conv, tile)

    return graph.rewrite(rule).declining(declined)


def _why_not(conv: _Convolution, tile: int) -> str | None:
    if conv.weight.tensor.is_encoded:
        return "the weights stay quantised"
    if min(conv.channel.extent.low, conv.outputs.extent.low) < FEWEST_CHANNELS:
        return f"there are fewer than {FEWEST_CHANNELS} channels"
    if conv.cost(tile) * LEAST_GAIN >= conv.cost(None):
        return "its transforms and its larger weights would cost what it saves"
    return "many weights are 0" if _has_many_zeros(conv.weight.tensor) else None


def _has_many_zeros(weights: Tensor) -> bool:
    """Most tiles of a masked or pruned convolution would fail the guard, and be summed twice."""
    if not isinstance(weights, Constant) or weights.names:
        return False
    return bool(np.count_nonzero(weights.array) < (1 - MOST_ZEROS) * weights.array.size)


def _row_of_product(matrix: Matrix, row: Expr, vector: Sequence[Expr]) -> Expr:
    """Element `row` of matrix @ vector. Kernels unroll `row`, and the selection then folds away."""

    def dot(coefficients: Sequence[float]) -> Expr:
        terms = sorted(((c, x) for c, x in zip(coefficients, vector, strict=True) if c), key=lambda t: t[0] != 1)
        return reduce(
            lambda total, t: multiply_add(t[1], float(t[0]), total), terms[1:], terms[0][1] * float(terms[0][0])
        )

    return reduce(lambda rest, n: select(row.eq(n), dot(matrix[n]), rest), range(1, len(matrix)), dot(matrix[0]))


def _transformed(matrix: Matrix, row: Expr, column: Expr, square: Sequence[Sequence[Expr]]) -> Expr:
    """One element of matrix @ square @ matrixᵀ."""
    return _row_of_product(matrix, column, [_row_of_product(matrix, row, line) for line in zip(*square, strict=True)])


@dataclass(frozen=True)
class _Tiling:
    """The stages of one convolution. A tile's `place` is its position in the batch, and then down and across."""

    tensor: Compute
    conv: _Convolution
    tile: int

    @property
    def places(self) -> list[Expr]:
        conv = self.conv
        return [*extents(conv.batch), *(index.ceildiv(axis.extent, self.tile) for axis in conv.space)]

    def make(self, shape: Sequence[Size], formula: Callable[..., Expr]) -> Compute:
        return stored(shape, formula(*positions_for(shape)), self.tensor.locations)

    def _taps(self, channel: Expr, output: Expr) -> list[list[Expr]]:
        conv = self.conv
        weight = substitute(conv.weight, {conv.channel: channel, conv.outputs: output})
        return [[substitute(weight, {conv.taps[0]: i, conv.taps[1]: j}) for j in range(3)] for i in range(3)]

    def at(self, place: Sequence[Expr], row: Size, column: Size) -> dict[Expr, Expr]:
        """The result's axes at one point of a tile."""
        *batch, down, across = place
        point = [*batch, self.tile * down + row, self.tile * across + column]
        return dict(zip([*self.conv.batch, *self.conv.space], point, strict=True))

    def is_result(self, place: Sequence[Expr], row: Size, column: Size) -> Expr:
        at = self.at(place, row, column)
        return all_of(at[axis] < axis.extent for axis in self.conv.space)

    def _patch(self, place: Sequence[Expr], channel: Expr) -> list[list[Expr]]:
        conv = self.conv
        source: Tensor = conv.data.tensor

        def pixel(i: int, j: int) -> Expr:
            here = self.at(place, i, j) | dict.fromkeys(conv.taps, ZERO) | {conv.channel: channel}
            *position, mask = (substitute(part, here) for part in conv.data.args)
            # The last tiles may overhang, which the convolution's own mask knows nothing of.
            return source.element(position, mask & all_of(map(in_range, position, source.shape)))

        side = range(self.tile + 2)
        return [[pixel(i, j) for j in side] for i in side]

    def products(self) -> Tensor:
        """[*place, row, column, output], in the transformed basis."""
        data_matrix, weight_matrix, _ = _matrices(self.tile)
        inputs = self.conv.channel.extent
        outputs = self.conv.outputs.extent
        square = [self.tile + 2] * 2

        def weight(row: Expr, column: Expr, channel: Expr, output: Expr) -> Expr:
            taps = [[tap.to(F64) for tap in line] for line in self._taps(channel, output)]
            return _transformed(weight_matrix, row, column, taps).to(F32)

        def datum(*indices: Expr) -> Expr:
            *place, row, column, channel = indices
            return _transformed(data_matrix, row, column, self._patch(place, channel))

        def product(*indices: Expr) -> Expr:
            *place, row, column, output = indices
            return reduction.reduce(
                "sum", [inputs], lambda k: data[[*place, row, column, k]] * weights[[row, column, k, output]]
            )

        weights = self.make([*square, inputs, outputs], weight)
        data = self.make([*self.places, *square, inputs], datum)
        return self.make([*self.places, *square, outputs], product)

    def margins(self) -> Tensor:
        """[*place, output]; see `winograd_guard`."""
        inputs = self.conv.channel.extent
        outputs = self.conv.outputs.extent

        def peak(output: Expr) -> Expr:
            size = abs(substitute(self.conv.weight, {self.conv.outputs: output}))
            return reduction.bind("max", [size], [self.conv.channel, *self.conv.taps])

        def weight(term: Expr, channel: Expr, output: Expr) -> Expr:
            return weight_factor(term, [tap for line in self._taps(channel, output) for tap in line], peaks[output])

        def datum(*indices: Expr) -> Expr:
            *place, term, channel = indices
            return data_factor(term, self._patch(place, channel), partial(self.is_result, place))

        def margin(*indices: Expr) -> Expr:
            *place, output = indices
            return reduction.reduce("sum", [2, inputs], lambda n, k: data[[*place, n, k]] * weights[[n, k, output]])

        peaks = self.make([outputs], peak)
        weights = self.make([2, inputs, outputs], weight)
        data = self.make([*self.places, 2, inputs], datum)
        return self.make([*self.places, outputs], margin)


def _rewritten(tensor: Compute, body: Expr, anchor: Expr, conv: _Convolution, tile: int) -> Tensor:
    tiling = _Tiling(tensor, conv, tile)
    products = tiling.products()
    margins = tiling.margins()
    own_margin = margins[[*conv.batch, *(axis // tile for axis in conv.space), conv.outputs]]
    direct = stored(tensor.shape, only_where(~is_trusted(own_margin), anchor), tensor.locations, tensor.layout)

    def result_element(*indices: Expr) -> Expr:
        *batch, down, row, across, column, output = indices
        place = [*batch, down, across]
        at = tiling.at(place, row, column) | {conv.outputs: output}
        inside = tiling.is_result(place, row, column)
        side = range(tile + 2)
        square = [[products[[*place, i, j, output]] for j in side] for i in side]
        trusted = is_trusted(margins[[*place, output]])
        summed_directly = direct.element([at.get(axis, ZERO) for axis in tensor.axes], ~trusted & inside)
        value = select(trusted, _transformed(_matrices(tile)[2], row, column, square), summed_directly)
        total = variable("total", F32)
        epilogue = substitute(body, {anchor: total})
        moving = [read for read in find(epilogue, "element") if read.free & {total, *conv.space}]
        guarded = {read: masked(substitute(read, at), inside) for read in moving}
        return substitute(substitute(epilogue, at | guarded), {total: value})

    *batch, down, across = tiling.places
    result = tiling.make([*batch, down, tile, across, tile, conv.outputs.extent], result_element)
    parts = [part for axis in conv.space for part in (axis // tile, axis % tile)]
    return Compute(tensor.shape, result[[*conv.batch, *parts, conv.outputs]], tensor.locations)
