"""Convolution and pooling, on tensors of shape [batch, channels, *space]."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilecast.errors import InputError
from tilecast.ir.expr import ONE, ZERO, Expr, Size, as_index, index, reduction
from tilecast.ir.expr.scalar import all_of, in_range, is_nan, maximum, minimum, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Compute, Tensor, stored
from tilecast.ops.core import cast, checked_shape, elementwise, require_rank, same_extent
from tilecast.ops.formulas import divide, exp, log
from tilecast.ops.reductions import mean, per_channel
from tilecast.ops.views import flatten, padded_element, reshape, squeeze, unsqueeze
from tilecast.support.dtypes import I64, INDEX


@dataclass(frozen=True)
class Window:
    """How a window slides along one spatial dimension."""

    size: Size
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0
    ceil_mode: bool = False  # Whether a last window may hang over the padding's end.

    def __post_init__(self) -> None:
        if self.stride < 1 or self.dilation < 1:
            raise InputError(f"stride and dilation must be positive, but they are {self.stride} and {self.dilation}")

    @property
    def span(self) -> Expr:
        return (as_index(self.size) - 1) * self.dilation + 1

    def count(self, extent: Expr) -> Expr:
        padded = extent + self.before + self.after
        slack = padded - self.span + (self.stride - 1 if self.ceil_mode else 0)
        require(slack >= 0, "a window of {} does not fit into a padded dimension of {}", self.span, padded)
        if self.ceil_mode:  # No window may start in the padding after the data.
            slack = minimum(slack, extent + self.before - 1)
        return maximum(slack // self.stride + 1, 0)

    def padded_to_cover(self, extent: Size) -> "Window":
        """So that one starts in each stride of `extent`. An odd element of the padding goes after."""
        total = maximum((index.ceildiv(extent, self.stride) - 1) * self.stride + self.span - extent, 0)
        return replace(self, before=total // 2, after=total - total // 2)

    def position(self, step: Expr, tap: Expr) -> Expr:
        return step * self.stride + tap * self.dilation - self.before


def window_counts(x: Tensor, windows: Sequence[Window]) -> list[Expr]:
    require_rank(x, len(windows) + 2, "the input")
    return [window.count(extent) for window, extent in zip(windows, x.shape[2:], strict=True)]


def _positions(windows: Sequence[Window], steps: Sequence[Expr], taps: Sequence[Expr]) -> list[Expr]:
    return [window.position(step, tap) for window, step, tap in zip(windows, steps, taps, strict=True)]


def _sum_over_taps(
    x: Tensor,
    shape: Sequence[Size],
    taps: Sequence[Size],
    factors: Callable[..., tuple[Expr, Expr]],
    bias: Tensor | None,
) -> Tensor:
    """Finish a convolution whose result has `shape`: [batch, groups, channels of a group, *space]."""

    def element(*outer: Expr) -> Expr:
        def term(*inner: Expr) -> Expr:
            data, weight = factors(outer, inner)
            return data.to(x.dtype.widened) * weight.to(x.dtype.widened)

        return reduction.reduce("sum", taps, term)

    total = flatten(compute(shape, element), 1, 2)
    if bias is not None:
        require_rank(bias, 1, "the bias")
        total = elementwise(lambda v, b: v + b, total, per_channel(cast(bias, total.dtype), total))
    return cast(total, x.dtype)


def per_group(channels: Expr, groups: int) -> Expr:
    require((as_index(groups) > 0) & (channels % groups).eq(0), "{} channels do not make {} groups", channels, groups)
    return channels // groups


def _evenly_spaced(x: Tensor) -> Tensor:
    """A view that reflects, repeats or shuffles is stored, since a convolution reads each element many times."""
    if not isinstance(x, Compute) or not x.is_view or len(x.reads) != 1:
        return x
    offset = x.body.tensor.offset(x.body.indices) if x.body.op == "element" else ZERO
    is_even = all(index.stride(offset, axis) is not None for axis in x.axes)
    return x if is_even else stored(x.shape, x.body, x.locations)


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int = 1) -> Tensor:
    """`weight` is [output channels, input channels of a group, *window]."""
    space = window_counts(x, windows)
    require_rank(weight, x.rank, "the weights")
    inputs = weight.shape[1]
    outputs = per_group(weight.shape[0], groups)
    same_extent(x.shape[1], inputs * groups, "the channels of the input and of the weights")
    x = _evenly_spaced(x)

    def factors(outer: Sequence[Expr], inner: Sequence[Expr]) -> tuple[Expr, Expr]:
        n, group, output, *steps = outer
        channel, *taps = inner
        data = padded_element(x, [n, group * inputs + channel, *_positions(windows, steps, taps)])
        return data, weight[[group * outputs + output, channel, *taps]]

    return _sum_over_taps(x, [x.shape[0], groups, outputs, *space], weight.shape[1:], factors, bias)


@dataclass(frozen=True)
class _Phases:
    """Of a transposed convolution along one dimension: `count` phases from `first` on, with `taps` taps each."""

    first: int
    count: int
    taps: Expr

    @classmethod
    def of(cls, window: Window) -> list["_Phases"]:
        """Where the stride does not divide the window, the first phases have one tap more than the others."""
        taps = index.ceildiv(window.span, window.stride)
        longer = (window.span % window.stride).value if window.dilation == 1 else None
        if not longer:
            return [cls(0, window.stride, taps)]
        return [cls(0, longer, taps), cls(longer, window.stride - longer, taps - 1)]


def transposed_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int = 1
) -> Tensor:
    """The adjoint of `convolution`. `weight` is [input channels, output channels of a group, *window].

    Of a window's taps only every stride-th meets an input, and which ones depends on the output's position
    modulo the stride. So each such *phase* is an ordinary convolution, and the phases are then interleaved.
    Those with equally many taps run as one. None is padded with zeros, which would spread a NaN past its window.
    """
    require_rank(x, len(windows) + 2, "the input")
    require_rank(weight, x.rank, "the weights")
    same_extent(x.shape[1], weight.shape[0], "the channels of the input and of the weights")
    inputs = per_group(x.shape[1], groups)
    outputs = weight.shape[1]
    full = [(extent - 1) * w.stride + w.span for w, extent in zip(windows, x.shape[2:], strict=True)]
    space = checked_shape([whole - w.before - w.after for w, whole in zip(windows, full, strict=True)])
    steps = [index.ceildiv(extent + w.before, w.stride) for w, extent in zip(windows, space, strict=True)]

    def convolved(phases: Sequence[_Phases]) -> Tensor:
        counts = [each.count for each in phases]

        def factors(outer: Sequence[Expr], inner: Sequence[Expr]) -> tuple[Expr, Expr]:
            n, group, column, *at = outer
            channel, *back = inner
            own = zip(back, windows, phases, index.unravel(column // outputs, counts), strict=True)
            reach = [b * w.stride + each.first + phase for b, w, each, phase in own]
            hits = all_of((r % w.dilation).eq(0) & (r < w.span) for r, w in zip(reach, windows, strict=True))
            tap = [r // w.dilation for r, w in zip(reach, windows, strict=True)]
            source = [n, group * inputs + channel, *(a - b for a, b in zip(at, back, strict=True))]
            data = x.element(source, all_of(map(in_range, source, x.shape)) & hits)
            return data, weight.element([group * inputs + channel, column % outputs, *tap], hits)

        shape: list[Size] = [x.shape[0], groups, index.product(counts) * outputs, *steps]
        taps = [inputs, *(each.taps for each in phases)]
        return _sum_over_taps(cast(x, x.dtype.widened), shape, taps, factors, None)

    parts = {phases: convolved(phases) for phases in itertools.product(*map(_Phases.of, windows))}

    def interleave(n: Expr, channel: Expr, *at: Expr) -> Expr:
        shifted = [a + w.before for a, w in zip(at, windows, strict=True)]
        step = [p // w.stride for p, w in zip(shifted, windows, strict=True)]
        total = None
        for phases, part in parts.items():
            counts = [each.count for each in phases]
            phase = [p % w.stride - each.first for p, w, each in zip(shifted, windows, phases, strict=True)]
            column = index.ravel([channel // outputs, *phase, channel % outputs], [groups, *counts, outputs])
            is_own = all_of(map(in_range, phase, counts))
            own = part.element([n, column, *step], is_own & all_of(map(in_range, step, steps)))
            total = own if total is None else select(is_own, own, total)
        assert total is not None
        return (total if bias is None else total + bias[channel].to(total.dtype)).to(x.dtype)

    return compute([x.shape[0], outputs * groups, *space], interleave)


def overlap_add(x: Tensor, shape: Sequence[Expr], windows: Sequence[Window]) -> Tensor:
    """The sum of the windows in `x`, which is [batch, channels * taps, steps], each at its place in `shape`."""
    sizes = [as_index(w.size) for w in windows]
    counts = [w.count(n) for w, n in zip(windows, shape[2:], strict=True)]
    columns = reshape(x, [*shape[:2], *sizes, *counts])

    def element(n: Expr, channel: Expr, *at: Expr) -> Expr:
        def term(*taps: Expr) -> Expr:
            starts = [a + w.before - tap * w.dilation for a, w, tap in zip(at, windows, taps, strict=True)]
            steps = [start // w.stride for start, w in zip(starts, windows, strict=True)]
            hits = all_of((start % w.stride).eq(0) for start, w in zip(starts, windows, strict=True))
            inside = hits & all_of(map(in_range, steps, counts))
            return columns.element([n, channel, *taps, *steps], inside).to(x.dtype.widened)

        return reduction.reduce("sum", sizes, term).to(x.dtype)

    return compute(shape, element)


def _pool(reducer: str, x: Tensor, windows: Sequence[Window]) -> Tensor:
    wide = x.dtype.widened
    neutral = reduction.REDUCERS[reducer].identity(x.dtype)

    def element(n: Expr, channel: Expr, *steps: Expr) -> Expr:
        def term(*taps: Expr) -> Expr:
            return padded_element(x, [n, channel, *_positions(windows, steps, taps)], neutral).to(wide)

        return reduction.reduce(reducer, [window.size for window in windows], term)

    return compute([*x.shape[:2], *window_counts(x, windows)], element)


def max_pool(x: Tensor, windows: Sequence[Window]) -> Tensor:
    return cast(_pool("max", x, windows), x.dtype)


def max_pool_positions(x: Tensor, windows: Sequence[Window], column_major: bool = False) -> Tensor:
    """Where in its channel each window's first maximum lies, or else its last NaN."""
    peaks = max_pool(x, windows)

    def element(n: Expr, channel: Expr, *steps: Expr) -> Expr:
        def term(*taps: Expr) -> Expr:
            at = _positions(windows, steps, taps)
            inside = all_of(map(in_range, at, x.shape[2:]))
            position = index.ravel(at, x.shape[2:]).to(I64)
            value = x.element([n, channel, *at], inside)
            wins = inside & value.eq(peaks[[n, channel, *steps]])
            return select(is_nan(value), -position, select(wins, position, I64.limits[1]))

        best = abs(reduction.reduce("min", [window.size for window in windows], term))
        if not column_major:
            return best
        return index.ravel(index.unravel(best.to(INDEX), x.shape[2:])[::-1], x.shape[2:][::-1]).to(I64)

    return compute(peaks.shape, element)


def average_pool(x: Tensor, windows: Sequence[Window], count_padding: bool, divisor: int | None = None) -> Tensor:
    totals = _pool("sum", x, windows)

    def taps_counted(window: Window, step: Expr, extent: Expr) -> Expr:
        low, high = (-as_index(window.before), extent + window.after) if count_padding else (as_index(0), extent)
        start = window.position(step, as_index(0))
        first = maximum(index.ceildiv(low - start, window.dilation), 0)
        return minimum(index.ceildiv(high - start, window.dilation), window.size) - first

    def element(*indices: Expr) -> Expr:
        counted = index.product(map(taps_counted, windows, indices[2:], x.shape[2:]))
        return divide(totals[indices], as_index(divisor or counted).to(totals.dtype)).to(x.dtype)

    return compute(totals.shape, element)


def local_response_norm(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    """`alpha` weighs the mean of the squares of `size` neighbouring channels."""
    windows = [Window(size, before=(size - 1) // 2, after=size // 2), *[Window(1)] * (x.rank - 2)]
    squares = unsqueeze(elementwise(lambda v: v * v, cast(x, x.dtype.widened)), 1)
    power = squeeze(average_pool(squares, windows, count_padding=True), 1)
    return elementwise(lambda v, p: v * exp(log(bias + alpha * p) * -beta), x, power)


def adaptive_average_pool(x: Tensor, space: Sequence[Size]) -> Tensor:
    """Average over the last dimensions, in windows that tile them as evenly as `space` allows."""
    first = x.rank - len(space)
    if all(as_index(extent) is ONE for extent in space):
        return mean(x, range(first, x.rank), keepdims=True)
    pairs = list(zip(x.shape[first:], map(as_index, space), strict=True))
    longest = [have // want if (have % want).value == 0 else have // want + 2 for have, want in pairs]

    def element(*indices: Expr) -> Expr:
        starts = [i * have // want for i, (have, want) in zip(indices[first:], pairs, strict=True)]
        stops = [index.ceildiv((i + 1) * have, want) for i, (have, want) in zip(indices[first:], pairs, strict=True)]
        lengths = [stop - start for start, stop in zip(starts, stops, strict=True)]

        def term(*taps: Expr) -> Expr:
            inside = all_of(tap < length for tap, length in zip(taps, lengths, strict=True))
            at = [start + tap for start, tap in zip(starts, taps, strict=True)]
            return x.element([*indices[:first], *at], inside).to(x.dtype.widened)

        return (reduction.reduce("sum", longest, term) / index.product(lengths).to(x.dtype.widened)).to(x.dtype)

    return compute([*x.shape[:first], *space], element)
