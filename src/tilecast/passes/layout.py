"""Choosing the order in which each intermediate tensor stores its dimensions.

A contraction writes the dimensions of its weights innermost, since its lanes run along them; that makes
convolutions channels-last. Everything else follows the order of its largest operand. The graph's inputs
and outputs are row-major, and so is what a top-k searches.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from tilecast.ir.expr import ZERO, Expr, index
from tilecast.ir.expr.patterns import anchor_of, axes_in, is_attention, lookups_in
from tilecast.ir.expr.reduction import is_sealed, is_top_k, operands_of
from tilecast.ir.expr.rewrite import estimate, find, substitute
from tilecast.ir.graph import Graph
from tilecast.ir.graph.steps import Assignment, Collective
from tilecast.ir.graph.tensors import Compute, Tensor, positions_for, stored
from tilecast.ir.nest import extents
from tilecast.passes.convolution_layouts import (
    SHORTEST_RUN,
    channel_axes,
    channel_dimensions,
    convolved_channels,
    is_convolution,
    offset_of,
    planar_read,
    reads_in_place,
    wants_channels_last,
    with_padded_channels,
)
from tilecast.passes.operands import Operands, from_padded_copy


def choose_layouts(graph: Graph, pads_channels: bool, lanes: int = 0) -> Graph:
    """`pads_channels` is for targets that copy a convolution's input a pixel at a time, in aligned pieces.

    With `lanes`, those of a CPU's vectors, a convolution with too few channels to fill them runs along its rows.
    """
    handed_over = (x for step in graph.steps if isinstance(step, Assignment | Collective) for x in step.values)
    searched = (x for y in graph.tensors if isinstance(y, Compute) and is_top_k(y.body) for x in y.operands)
    outputs = {*graph.outputs, *handed_over, *searched}

    shared: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}

    def copied(tensor: Compute, data: Expr, channels: Sequence[int]) -> Expr | None:
        """On a CPU, convolutions of one tensor share one copy, which then has no padding."""
        source = data.tensor
        is_wide = estimate(index.product(source.shape[d] for d in channels)) >= SHORTEST_RUN
        if not (lanes and is_wide and sum(map(is_convolution, graph.users.get(source, ()))) > 1):
            return from_padded_copy(data, 0, tensor.locations[:1], channels)
        if (key := (source, tuple(channels))) not in shared:
            layout = sorted(range(source.rank), key=channels.__contains__)
            shared[key] = stored(source.shape, source[positions_for(source.shape)], tensor.locations[:1], layout)
        return shared[key].element(data.indices, data.mask)

    def rule(tensor: Compute, body: Expr) -> Tensor:
        anchor = anchor_of(body)
        if tensor.is_constant or is_sealed(body):
            return tensor.with_body(body)
        if anchor is not None and (planar := planar_read(tensor, anchor, lanes, tensor in outputs)) is not None:
            return stored(tensor.shape, substitute(body, planar), tensor.locations)
        if tensor in outputs and not wants_channels_last(tensor, anchor):
            return tensor.with_body(body)
        is_pointwise = anchor is not None and not is_attention(anchor) and not Operands.of(anchor).sliding
        if lanes and is_pointwise and all(_interleaves(user, tensor, outputs) for user in graph.users[tensor]):
            return tensor.with_body(body)
        if anchor is None:
            layout = _order_of(tensor, _largest_read(body))
            if lanes and not tensor.reductions:
                channels = convolved_channels(tensor, graph, lanes)
                layout.sort(key=channels.__contains__)
        elif is_attention(anchor):
            layout = _attention_order(tensor, anchor)
        else:
            layout = list(range(tensor.rank))
            operands = Operands.of(anchor)
            if operands.has_weights:
                if pads_channels and (padded := with_padded_channels(tensor, anchor, operands)) is not None:
                    body = substitute(body, {anchor: padded})
                    operands = Operands.of(padded)
                layout, data = _weights_innermost(tensor, operands, partial(copied, tensor))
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


def _largest_read(body: Expr) -> Expr | None:
    reads = [read for read in find(body, "element") if not read.tensor.is_constant]
    return max(reads, key=lambda read: (estimate(read.tensor.size), read.tensor.layout), default=None)


def _average_stride(read: Expr, axis: Expr) -> float:
    offset = offset_of(read)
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


def _weights_innermost(
    tensor: Compute, operands: Operands, copy: Callable[[Expr, Sequence[int]], Expr | None]
) -> tuple[list[int], Expr]:
    """The layout of a contraction with constant weights, and how it should read its data."""
    data = operands.data
    own = [axis for axis in tensor.axes if axis in operands.weight.free]
    is_depthwise = operands.is_depthwise(tensor)
    if is_depthwise and estimate(index.product(extents(own))) < SHORTEST_RUN:
        return _order_of(tensor, data), data
    shared = [axis for axis in own if axis in data.free]  # Groups, and the pixels of a transposed convolution.
    layout = sorted(range(tensor.rank), key=lambda d: (tensor.axes[d] in own) * (2 - (tensor.axes[d] in shared)))
    if reads_in_place(operands, channel_axes(tensor, operands)):
        return layout, data
    copied = copy(data, channel_dimensions(tensor, operands))
    return layout, data if copied is None else copied
