"""Choosing the order in which each intermediate tensor stores its dimensions.

A contraction writes the dimensions of its weights innermost, since its lanes run along them; that makes
convolutions channels-last. Everything else follows the order of its largest operand. The graph's inputs
and outputs are row-major, and so is what a top-k searches.
"""

from collections.abc import Collection, Sequence

from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, fresh_axis, index
from tilecast.ir.expr.patterns import anchor_of, axes_in, is_attention, lookups_in
from tilecast.ir.expr.reduction import bind, extent_of, is_sealed, is_top_k, operands_of
from tilecast.ir.expr.rewrite import estimate, find, substitute
from tilecast.ir.expr.scalar import all_of, in_range
from tilecast.ir.graph import Graph
from tilecast.ir.graph.steps import Assignment, Collective
from tilecast.ir.graph.tensors import Compute, Tensor, stored
from tilecast.ir.nest import extents, flattened
from tilecast.passes.operands import Operands, from_padded_copy
from tilecast.support.dtypes import F32

# A convolution reads its input in place if each tap is a contiguous run of at least this many channels.
SHORTEST_RUN = 16
FEWEST_PIXELS = 128  # For lanes that run along them; fewer leave lanes and cores idle.
MOST_TERMS_ALONG_ROWS = 160  # Of a convolution that would otherwise be transposed, before and after.
MOST_TAPS_ALONG_ROWS = 9  # Of a depthwise window, on a GPU or where rows are short.
SMALLEST_TRANSPOSED = 2**18  # Multiply-adds.
PIXEL_PIECE = 8  # Bytes.


def choose_layouts(graph: Graph, pads_channels: bool, lanes: int = 0) -> Graph:
    """`pads_channels` is for targets that copy a convolution's input a pixel at a time, in aligned pieces.

    With `lanes`, those of a CPU's vectors, a convolution with too few channels to fill them runs along its rows.
    """
    handed_over = (x for step in graph.steps if isinstance(step, Assignment | Collective) for x in step.values)
    searched = (x for y in graph.tensors if isinstance(y, Compute) and is_top_k(y.body) for x in y.operands)
    outputs = {*graph.outputs, *handed_over, *searched}

    def rule(tensor: Compute, body: Expr) -> Tensor:
        anchor = anchor_of(body)
        if tensor.is_constant or is_sealed(body):
            return tensor.with_body(body)
        if anchor is not None and (planar := _planar(tensor, anchor, lanes, tensor in outputs)) is not None:
            return stored(tensor.shape, substitute(body, planar), tensor.locations)
        if tensor in outputs and not _wants_channels_last(tensor, anchor):
            return tensor.with_body(body)
        is_pointwise = anchor is not None and not is_attention(anchor) and not Operands.of(anchor).sliding
        if lanes and is_pointwise and all(_interleaves(user, tensor, outputs) for user in graph.users[tensor]):
            return tensor.with_body(body)
        if anchor is None:
            layout = _order_of(tensor, _largest_read(body))
            if lanes and not tensor.reductions:
                channels = _convolved_channels(tensor, graph, lanes)
                layout.sort(key=channels.__contains__)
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


def _interleaves(user: Tensor | None, tensor: Tensor, outputs: Collection[Tensor]) -> bool:
    """Whether it is a result whose rows are woven from the tensor's alone, which had better lie in planes too."""
    if not isinstance(user, Compute) or user not in outputs or user.reductions or not user.rank:
        return False
    if any(operand is not tensor and not operand.is_constant for operand in user.operands):
        return False
    ends = (read.indices[-1] for read in user.reads if read.tensor is tensor and read.indices)
    return any(axes_in(end) == {user.axes[-1]} and index.stride(end, user.axes[-1]) is None for end in ends)


def _runs_along_rows(tensor: Compute, operands: Operands, lanes: int, is_output: bool = False) -> bool:
    """Whether lanes do better along a convolution's rows than across its channels."""
    row = tensor.axes[-1] if tensor.rank else ZERO
    if not lanes or not operands.has_weights or not operands.sliding or operands.data.dtype is not F32:
        return False
    step = index.stride(sum(operands.data.indices, ZERO), row)
    if step is None or step.value not in (1, 2) or row in operands.weight.free or estimate(row.extent) < lanes:
        return False
    outputs = estimate(index.product(axis.extent for axis in tensor.axes if axis in operands.weight.free))
    inputs = [axis for axis in operands.summed if axis in operands.data.indices]
    is_planar = _lies_along(operands.data, row)
    if operands.is_depthwise(tensor):  # That covers a single channel of results.
        return (is_planar and is_output) or (outputs == 1 and bool(inputs) and estimate(inputs[0].extent) < lanes)
    terms = estimate(index.product(extents(operands.summed)))
    return 2 * outputs <= lanes or (is_planar and is_output and terms <= MOST_TERMS_ALONG_ROWS)


def _lies_along(read: Expr, axis: Expr) -> bool:
    """Whether the dimension that the axis moves in is stored innermost."""
    return index.stride(_offset(read), axis) is index.stride(sum(read.indices, ZERO), axis)


def _planar(tensor: Compute, anchor: Expr, lanes: int, is_output: bool) -> dict[Expr, Expr] | None:
    """If a convolution is to run along its rows, what to put in place of the read of its data."""
    if is_attention(anchor) or not _runs_along_rows(tensor, operands := Operands.of(anchor), lanes, is_output):
        return None
    along = [d for d, position in enumerate(operands.data.indices) if tensor.axes[-1] in position.free]
    if _lies_along(operands.data, tensor.axes[-1]):
        return {}
    copied = from_padded_copy(operands.data, 0, tensor.locations[:1], along)
    return None if copied is None else {operands.data: copied}


def _convolved_channels(tensor: Compute, graph: Graph, lanes: int) -> list[int]:
    """The dimensions that a convolution of the tensor wants innermost, and would otherwise copy it for."""
    for user in graph.users[tensor]:
        anchor = anchor_of(user.body) if isinstance(user, Compute) else None
        if not isinstance(user, Compute) or anchor is None or is_attention(anchor):
            continue
        operands = Operands.of(anchor)
        if operands.data.tensor is tensor and operands.has_weights and operands.sliding:
            channels = _channel_dimensions(user, operands)
            is_wide = estimate(index.product(tensor.shape[d] for d in channels)) >= SHORTEST_RUN
            return channels if is_wide and not _runs_along_rows(user, operands, lanes) else []
    return []


def _channel_axes(tensor: Compute, operands: Operands) -> Sequence[Expr]:
    is_depthwise = operands.is_depthwise(tensor)
    return [axis for axis in tensor.axes if axis in operands.weight.free] if is_depthwise else operands.summed


def _channel_dimensions(tensor: Compute, operands: Operands) -> list[int]:
    """Of a convolution's data."""
    channels = set(_channel_axes(tensor, operands))
    return [d for d, i in enumerate(operands.data.indices) if i.free & channels and d not in operands.sliding]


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
    lookups = [] if read is None else lookups_in(read)
    if read is None or read.mask.reads_memory or any(len(axes_in(lookup)) != 1 for lookup in lookups):
        return order
    # A table of positions along one axis, as resizing has, counts as that axis.
    read = substitute(read, {lookup: next(iter(axes_in(lookup))) for lookup in lookups})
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
    shared = [axis for axis in own if axis in data.free]  # Groups, and the pixels of a transposed convolution.
    layout = sorted(range(tensor.rank), key=lambda d: (tensor.axes[d] in own) * (2 - (tensor.axes[d] in shared)))
    if _reads_in_place(operands, _channel_axes(tensor, operands)):
        return layout, data
    copied = from_padded_copy(data, 0, tensor.locations[:1], _channel_dimensions(tensor, operands))
    return layout, data if copied is None else copied
