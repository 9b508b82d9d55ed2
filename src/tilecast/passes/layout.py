"""Choosing the order in which each intermediate tensor stores its dimensions.

A contraction writes the dimensions of its weights innermost, since its lanes run along them; that makes
convolutions channels-last. Everything else follows the order of its largest operand. The graph's inputs
and outputs are row-major.
"""

from collections.abc import Sequence

from tilecast.ir import index
from tilecast.ir.expr import ONE, TRUE, ZERO, Expr
from tilecast.ir.graph import Compute, Graph, Tensor, positions_for, stored
from tilecast.ir.nest import split_axes
from tilecast.ir.patterns import Roles, anchor_of, axes_in, factors, is_attention, without_casts
from tilecast.ir.reduction import axes_of, is_scatter, operands_of
from tilecast.ir.rewrite import estimate, find, substitute
from tilecast.ir.scalar import all_of, in_range

# A convolution reads its input in place if each tap is a contiguous run of at least this many channels.
SHORTEST_RUN = 16


def choose_layouts(graph: Graph) -> Graph:
    outputs = set(graph.outputs)

    def rule(tensor: Compute, body: Expr) -> Tensor:
        if tensor in outputs or tensor.is_constant or is_scatter(body):
            return tensor.with_body(body)
        anchor = anchor_of(body)
        if anchor is None:
            layout = _order_of(tensor, _largest_read(body))
        elif is_attention(anchor):
            layout = _attention_order(tensor, anchor)
        else:
            data, weight = sorted(map(without_casts, factors(anchor) or ()), key=lambda read: read.attr.is_constant)
            layout = _contraction_order(tensor, data, weight)
            if weight.attr.is_constant and tensor.rank and tensor.axes[layout[-1]] in weight.free:
                body = substitute(body, {data: _channels_last(tensor, data, axes_of(anchor))})
        return stored(tensor.shape, body, tensor.locations, layout)

    return graph.rewrite(rule)


def _largest_read(body: Expr) -> Expr | None:
    reads = [read for read in find(body, "element") if not read.attr.is_constant]
    return max(reads, key=lambda read: (estimate(read.attr.size), read.attr.layout), default=None)


def _average_stride(read: Expr, axis: Expr) -> float:
    offset = read.attr.offset(read.args[:-1])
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


def _contraction_order(tensor: Compute, data: Expr, weight: Expr) -> list[int]:
    if not weight.attr.is_constant:
        return list(range(tensor.rank))
    axes, product = split_axes([axis for axis in tensor.axes if axis.extent is not ONE], data * weight.to(data.dtype))
    if product.op == "mul" and not Roles.of(axes, *product.args).right:  # Depthwise: the lanes follow the data.
        return _order_of(tensor, data)
    return sorted(range(tensor.rank), key=lambda d: tensor.axes[d] in weight.free)


def _channels_last(tensor: Compute, data: Expr, summed: Sequence[Expr]) -> Expr:
    """A convolution's read of its input, from a padded channels-last copy if in place its runs would be short."""
    source: Tensor = data.attr
    *indices, mask = data.args
    sliding = [d for d, i in enumerate(indices) if axes_in(i) & set(summed) and axes_in(i) - set(summed)]
    runs = [axis for axis in summed if axis not in mask.free and index.stride(source.offset(indices), axis) is ONE]
    if not sliding or any(estimate(axis.extent) >= SHORTEST_RUN for axis in runs):
        return data
    ends = [(index.extreme(i, -1), index.extreme(i, 1)) for i in indices]
    spans = [(low, high - low + 1) for low, high in ends if low is not None and high is not None]
    if len(spans) < source.rank or mask not in (TRUE, all_of(map(in_range, indices, source.shape))):
        return data
    shape = [length for _, length in spans]
    positions = [i + low for i, (low, _) in zip(positions_for(shape), spans, strict=True)]
    channels = [d for d, i in enumerate(indices) if axes_in(i) & set(summed) and d not in sliding]
    layout = sorted(range(source.rank), key=lambda d: d in channels)
    padded = source.element(positions, all_of(map(in_range, positions, source.shape)))
    copy = stored(shape, padded, tensor.locations[:1], layout)
    return copy[[i - low for i, (low, _) in zip(indices, spans, strict=True)]]
