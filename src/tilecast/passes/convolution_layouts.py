"""What a convolution wants of its layouts: lanes along its rows, or else across its channels, stored last."""

from collections.abc import Sequence

from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, fresh_axis, index
from tilecast.ir.expr.patterns import MOST_TERMS_ALONG_ROWS, anchor_of, is_attention
from tilecast.ir.expr.reduction import bind, extent_of, operands_of
from tilecast.ir.expr.rewrite import estimate, substitute
from tilecast.ir.expr.scalar import all_of, in_range
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Tensor
from tilecast.ir.nest import extents, flattened
from tilecast.passes.operands import Operands, from_padded_copy
from tilecast.support.dtypes import F32

# A convolution reads its input in place if each tap is a contiguous run of at least this many channels.
SHORTEST_RUN = 16
FEWEST_PIXELS = 128  # For lanes that run along them; fewer leave lanes and cores idle.
MOST_TAPS_ALONG_ROWS = 9  # Of a depthwise window, on a GPU or where rows are short.
SMALLEST_TRANSPOSED = 2**18  # Multiply-adds.
LONGEST_STEP = 8  # Of a window along rows.
PIXEL_PIECE = 8  # Bytes.


def is_convolution(user: Tensor | None) -> bool:
    anchor = anchor_of(user.body) if isinstance(user, Compute) else None
    return anchor is not None and not is_attention(anchor) and bool(Operands.of(anchor).sliding)


def _runs_along_rows(tensor: Compute, operands: Operands, lanes: int, is_output: bool = False) -> bool:
    """Whether lanes do better along a convolution's rows than across its channels."""
    row = tensor.axes[-1] if tensor.rank else ZERO
    if not lanes or not operands.has_weights or not operands.sliding or operands.data.dtype is not F32:
        return False
    step = index.stride(sum(operands.data.indices, ZERO), row)
    if (
        step is None
        or not 0 < (step.value or 0) <= LONGEST_STEP
        or row in operands.weight.free
        or estimate(row.extent) < lanes
    ):
        return False
    outputs = estimate(index.product(axis.extent for axis in tensor.axes if axis in operands.weight.free))
    inputs = [axis for axis in operands.summed if axis in operands.data.indices]
    is_planar = _lies_along(operands.data, row)
    terms = estimate(index.product(extents(operands.summed)))
    if step.value > 2:  # Each term takes that many loads and shuffles, against a transposition of each result.
        return is_planar and is_output and terms * step.value <= outputs
    if operands.is_depthwise(tensor):  # That covers a single channel of results.
        return (is_planar and is_output) or (outputs == 1 and bool(inputs) and estimate(inputs[0].extent) < lanes)
    return 2 * outputs <= lanes or (is_planar and is_output and terms * step.value <= MOST_TERMS_ALONG_ROWS)


def _lies_along(read: Expr, axis: Expr) -> bool:
    """Whether the dimension that the axis moves in is stored innermost."""
    return index.stride(offset_of(read), axis) is index.stride(sum(read.indices, ZERO), axis)


def planar_read(tensor: Compute, anchor: Expr, lanes: int, is_output: bool) -> dict[Expr, Expr] | None:
    """If a convolution is to run along its rows, what to put in place of the read of its data."""
    if is_attention(anchor) or not _runs_along_rows(tensor, operands := Operands.of(anchor), lanes, is_output):
        return None
    along = [d for d, position in enumerate(operands.data.indices) if tensor.axes[-1] in position.free]
    if _lies_along(operands.data, tensor.axes[-1]):
        return {}
    copied = from_padded_copy(operands.data, 0, tensor.locations[:1], along)
    return None if copied is None else {operands.data: copied}


def convolved_channels(tensor: Compute, graph: Graph, lanes: int) -> list[int]:
    """The dimensions that a convolution of the tensor wants innermost, and would otherwise copy it for."""
    for user in graph.users[tensor]:
        anchor = anchor_of(user.body) if isinstance(user, Compute) else None
        if not isinstance(user, Compute) or anchor is None or is_attention(anchor):
            continue
        operands = Operands.of(anchor)
        if operands.data.tensor is tensor and operands.has_weights and operands.sliding:
            channels = channel_dimensions(user, operands)
            is_wide = estimate(index.product(tensor.shape[d] for d in channels)) >= SHORTEST_RUN
            return channels if is_wide and not _runs_along_rows(user, operands, lanes) else []
    return []


def channel_axes(tensor: Compute, operands: Operands) -> Sequence[Expr]:
    is_depthwise = operands.is_depthwise(tensor)
    return [axis for axis in tensor.axes if axis in operands.weight.free] if is_depthwise else operands.summed


def channel_dimensions(tensor: Compute, operands: Operands) -> list[int]:
    """Of a convolution's data."""
    channels = set(channel_axes(tensor, operands))
    return [d for d, i in enumerate(operands.data.indices) if i.free & channels and d not in operands.sliding]


def wants_channels_last(output: Compute, anchor: Expr | None) -> bool:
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
    offset = substitute(offset_of(operands.data), flattened(pixels, position))
    # Dot-product instructions need neighbouring channels.
    return index.stride(offset, position) is not ONE or operands.data.dtype.bytes < 4


def reads_in_place(operands: Operands, channels: Sequence[Expr]) -> bool:
    data = operands.data
    runs = [axis for axis in channels if axis not in data.mask.free and index.stride(offset_of(data), axis) is ONE]
    return not operands.sliding or any(estimate(axis.extent) >= SHORTEST_RUN for axis in runs)


def with_padded_channels(tensor: Compute, anchor: Expr, operands: Operands) -> Expr | None:
    """The same convolution over a few more channels, of zeros, if a pixel is not a whole number of pieces."""
    data = operands.data
    weight = operands.weight
    channels = operands.summed[0]
    is_plain = data.mask in (TRUE, all_of(map(in_range, data.indices, data.tensor.shape)))
    if (
        reads_in_place(operands, operands.summed)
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


def offset_of(read: Expr) -> Expr:
    source: Tensor = read.tensor
    return source.offset(read.indices)
