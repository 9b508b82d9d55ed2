"""Choosing the order in which each intermediate tensor stores its dimensions.

A contraction writes the dimensions of its weights innermost, since its lanes run along them; that makes
convolutions channels-last. Everything else follows the order of its largest operand. The graph's inputs
and outputs are row-major, and so is what a top-k searches.
"""

from collections.abc import Sequence

from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, fresh_axis, index
from tilecast.ir.expr.patterns import anchor_of, axes_in, is_attention
from tilecast.ir.expr.reduction import bind, extent_of, is_sealed, is_top_k, operands_of
from tilecast.ir.expr.rewrite import estimate, find, substitute
from tilecast.ir.expr.scalar import all_of, in_range
from tilecast.ir.graph import Graph
from tilecast.ir.graph.steps import Assignment, Collective
from tilecast.ir.graph.tensors import Compute, Tensor, stored
from tilecast.ir.nest import extents, flattened
from tilecast.passes.operands import Operands, from_padded_copy

# A convolution reads its input in place if each tap is a contiguous run of at least this many channels.
SHORTEST_RUN = 16
FEWEST_PIXELS = 128  # For lanes that run along them; fewer leave lanes and cores idle.
MOST_TAPS_ALONG_ROWS = 9  # Each tap of a depthwise window is then a masked, unaligned load.
SMALLEST_TRANSPOSED = 2**18  # Multiply-adds.
PIXEL_PIECE = 8  # Bytes.


def choose_layouts(graph: Graph, pads_channels: bool) -> Graph:
    """`pads_channels` is for targets that copy a convolution's input a pixel at a time, in aligned pieces."""
    handed_over = (x for step in graph.steps if isinstance(step, Assignment | Collective) for x in step.values)
    searched = (x for y in graph.tensors if isinstance(y, Compute) and is_top_k(y.body) for x in y.operands)
    outputs = {*graph.outputs, *handed_over, *searched}

    def rule(tensor: Compute, body: Expr) -> Tensor:
        anchor = anchor_of(body)
        if tensor.is_constant or is_sealed(body) or (tensor in outputs and not _wants_channels_last(tensor, anchor)):
            return tensor.with_body(body)
        if anchor is None:
            layout = _order_of(tensor, _largest_read(body))
        elif is_attention(anchor):
            layout = _attention_order(tensor, anchor)
        else:
            layout = list(range(tensor.rank))
            operands = Operands.of(anchor)
            if operands.has_weights:
                if pads_channels and (padded := _with_padded_channels(tensor, anchor, operands)) is not None:
                    body = substitute(body, {anchor: padded})
                    operands = Operands.of(padded)
                layout, data = _weights_innermost(tensor, operands)
                body = substitute(body, {operands.data: data})
        return stored(tensor.shape, body, tensor.locations, layout)

    return graph.rewrite(rule)


def _wants_channels_last(output: Compute, anchor: Expr | None) -> bool:
    """Whether a convolution is worth a transposition afterwards, because lanes along its rows would do badly."""
    if anchor is None or is_attention(anchor) or estimate(output.size * extent_of(anchor)) < SMALLEST_TRANSPOSED:
        return False
    operands = Operands.of(anchor)
    channels = estimate(index.product(axis.extent for axis in output.axes if axis in operands.weight.free))
    if not operands.has_weights or not operands.sliding or channels < SHORTEST_RUN:
        return False
    pixels = [axis for axis in output.axes[2:] if axis.extent is not ONE]
    position = fresh_axis(index.product(extents(pixels)))
    is_wide_depthwise = operands.is_depthwise(output) and estimate(extent_of(anchor)) > MOST_TAPS_ALONG_ROWS
    if is_wide_depthwise or estimate(position.extent) < min(channels, FEWEST_PIXELS):
        return True
    offset = substitute(_offset(operands.data), flattened(pixels, position))
    # Dot-product instructions need neighbouring channels.
    return index.stride(offset, position) is not ONE or operands.data.dtype.bytes < 4


def _reads_in_place(operands: Operands, channels: Sequence[Expr]) -> bool:
    data = operands.data
    runs = [axis for axis in channels if axis not in data.mask.free and index.stride(_offset(data), axis) is ONE]
    return not operands.sliding or any(estimate(axis.extent) >= SHORTEST_RUN for axis in runs)


def _with_padded_channels(tensor: Compute, anchor: Expr, operands: Operands) -> Expr | None:
    """The same convolution over a few more channels, of zeros, if a pixel is not a whole number of pieces."""
    data = operands.data
    weight = operands.weight
    channels = operands.summed[0]
    is_plain = data.mask in (TRUE, all_of(map(in_range, data.indices, data.tensor.shape)))
    if (
        _reads_in_place(operands, operands.summed)
        or not is_plain
        or channels not in data.indices
        or not channels.extent.value
    ):
        return None
    piece = PIXEL_PIECE // data.dtype.bytes
    is_whole = data.tensor.shape[data.args.index(channels)] is channels.extent
    if channels.extent.value % max(piece, 1) == 0 or not is_whole or operands.is_depthwise(tensor):
        return None
    more = fresh_axis(index.ceildiv(channels.extent, piece) * piece)
    indices, weight_indices = ([substitute(i, {channels: more}) for i in read.indices] for read in (data, weight))
    padded = {
        data: data.tensor.element(indices, all_of(map(in_range, indices, data.tensor.shape))),
        weight: weight.tensor.element(
            weight_indices, substitute(weight.mask, {channels: more}) & (more < channels.extent)
        ),
    }
    return bind("sum", [substitute(operands_of(anchor)[0], padded)], [more, *operands.summed[1:]])


def _offset(read: Expr) -> Expr:
    source: Tensor = read.tensor
    return source.offset(read.indices)


def _largest_read(body: Expr) -> Expr | None:
    reads = [read for read in find(body, "element") if not read.tensor.is_constant]
    return max(reads, key=lambda read: (estimate(read.tensor.size), read.tensor.layout), default=None)


def _average_stride(read: Expr, axis: Expr) -> float:
    offset = _offset(read)
    origin: dict[Expr, Expr] = dict.fromkeys(axes_in(offset), ZERO)
    travelled = substitute(offset, origin | {axis: axis.extent - 1}) - substitute(offset, origin)
    return abs(estimate(travelled)) / max(estimate(axis.extent) - 1, 1)


def _order_of(tensor: Compute, read: Expr | None) -> list[int]:
    """The dimensions of `tensor` in the order in which `read` finds them. Those that it lacks stay in place."""
    order = list(range(tensor.rank))
    if read is None or any(position.reads_memory for position in read.args):
        return order
    moving = [d for d in order if tensor.axes[d] in read.free]
    for place, d in zip(moving, sorted(moving, key=lambda d: -_average_stride(read, tensor.axes[d])), strict=True):
        order[place] = d
    return order


def _attention_order(tensor: Compute, attention: Expr) -> list[int]:
    """Heads go inside positions, as the projection that follows wants them."""
    value = operands_of(attention)[1]
    heads = [d for d in range(tensor.rank) if tensor.axes[d] in value.free and d > 0]
    return [d for d in range(tensor.rank) if d not in heads] + heads


def _weights_innermost(tensor: Compute, operands: Operands) -> tuple[list[int], Expr]:
    """The layout of a contraction with constant weights, and how it should read its data."""
    data = operands.data
    own = [axis for axis in tensor.axes if axis in operands.weight.free]
    is_depthwise = operands.is_depthwise(tensor)
    if is_depthwise and estimate(index.product(extents(own))) < SHORTEST_RUN:
        return _order_of(tensor, data), data
    layout = sorted(range(tensor.rank), key=lambda d: tensor.axes[d] in own)
    channels = own if is_depthwise else operands.summed
    if _reads_in_place(operands, channels):
        return layout, data
    innermost = [d for d, i in enumerate(data.indices) if i.free & set(channels) and d not in operands.sliding]
    copied = from_padded_copy(data, 0, tensor.locations[:1], innermost)
    return layout, data if copied is None else copied
