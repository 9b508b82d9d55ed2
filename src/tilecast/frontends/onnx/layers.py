"""ONNX's neural-network layers. Converters are called as described in `operators`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.onnx.operators import Values, fixed, known, one_of
from tilecast.frontends.onnx.tensors import element_type
from tilecast.frontends.program import Converter, Converters
from tilecast.ir.expr import Expr, Size, as_index, const, index
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.positions import depth_to_space, space_to_depth
from tilecast.ops.windows import local_response_norm
from tilecast.support.dtypes import I64

CONVERTERS = Converters(
    MatMul=lambda a, b: ops.matmul(a, b),
    Einsum=lambda *operands, equation: ops.einsum(equation, operands),
    DepthToSpace=lambda x, blocksize, mode="DCR": depth_to_space(x, blocksize, channels_first=mode != "DCR"),
    SpaceToDepth=lambda x, blocksize, mode="DCR": space_to_depth(x, blocksize, channels_first=mode != "DCR"),
    LRN=lambda x, size, alpha=1e-4, beta=0.75, bias=1.0: local_response_norm(x, size, alpha, beta, bias),
    GlobalAveragePool=lambda x: ops.mean(x, range(2, x.rank), keepdims=True),
    GlobalLpPool=lambda x, p=2: ops.vector_norm(x, p, range(2, x.rank), keepdims=True),
    GlobalMaxPool=lambda x: ops.reduce("max", x, range(2, x.rank), keepdims=True),
    InstanceNormalization=lambda x, scale, bias, epsilon=1e-5: ops.group_norm(x, x.shape[1], scale, bias, epsilon),
)
Ints = Sequence[int] | None


@CONVERTERS.of("Gemm")
def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    ops.require_rank(b, 2, "B")
    return ops.matmul(
        ops.swap_axes(a, -2, -1) if transA else a, ops.swap_axes(b, 0, 1) if transB else b, c, alpha, beta
    )


def _windows(x: Tensor, sizes: Sequence[Size], strides: Ints, dilations: Ints, pads: Ints) -> list[ops.Window]:
    count = x.rank - 2
    strides = strides or [1] * count
    dilations = dilations or [1] * count
    pads = pads or [0] * 2 * count
    if not count == len(sizes) == len(strides) == len(dilations) == len(pads) / 2:
        raise InputError(f"the kernel, strides, dilations and pads must each cover {count} spatial dimensions")
    return [ops.Window(sizes[n], strides[n], dilations[n], pads[n], pads[count + n]) for n in range(count)]


def _padded_by(window: ops.Window, total: Expr, auto_pad: str) -> ops.Window:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(window, before=before, after=total - before)


def _auto_padded(x: Tensor, windows: Sequence[ops.Window], auto_pad: str, ceil_mode: int = 0) -> list[ops.Window]:
    if one_of(auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "auto_pad") == "VALID":
        windows = [replace(window, before=0, after=0) for window in windows]
    if not auto_pad.startswith("SAME"):
        return [replace(window, ceil_mode=bool(ceil_mode)) for window in windows]
    covering = map(ops.Window.padded_to_cover, windows, x.shape[2:])
    return [_padded_by(window, as_index(window.before + window.after), auto_pad) for window in covering]


@CONVERTERS.of("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows = _auto_padded(x, _windows(x, weight.shape[2:], strides, dilations, pads), auto_pad)
    return ops.convolution(x, weight, bias, windows, group)


@CONVERTERS.of("DeformConv")
def _deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows = _windows(x, weight.shape[2:], strides, dilations, pads)
    return ops.deformable_convolution(x, weight, offsets, bias, mask, windows, group, offset_group)


@CONVERTERS.of("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows = _windows(x, weight.shape[2:], strides, dilations, pads)
    for n, (window, extent) in enumerate(zip(windows, x.shape[2:], strict=True)):
        extra = output_padding[n] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[n - len(windows)] if output_shape else extent * window.stride
            excess = (extent - 1) * window.stride + window.span + extra - wanted
            window = _padded_by(window, f.relu(excess), auto_pad)
            extra -= f.minimum(excess, 0)  # type: ignore[assignment]
        windows[n] = replace(window, after=window.after - extra)
    return ops.transposed_convolution(x, weight, bias, windows, group)


@CONVERTERS.of("MaxPool")
def _max_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    *,
    outputs: int,
) -> list[Tensor]:
    windows = _auto_padded(x, _windows(x, kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    if outputs == 1:
        return [ops.max_pool(x, windows)]
    within = ops.max_pool_positions(x, windows, bool(storage_order))
    area = index.product(x.shape[2:])
    positions = compute(within.shape, lambda *i: within[i] + (index.ravel(i[:2], x.shape[:2]) * area).to(I64))
    return [ops.max_pool(x, windows), positions]


@CONVERTERS.of("MaxUnpool")
def _max_unpool(
    x: Tensor,
    positions: Tensor,
    output_shape: Values = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows = _windows(x, kernel_shape, strides, None, pads)
    space = [(n - 1) * w.stride + w.span - w.before - w.after for w, n in zip(windows, x.shape[2:], strict=True)]
    shape = known(output_shape, "the shape") or [*x.shape[:2], *space]
    zeros = ops.flatten(ops.full(shape, 0, x.dtype))
    return ops.reshape(ops.scatter(zeros, ops.advanced(zeros, [positions]), x), shape)


@CONVERTERS.of("LpPool")
def _lp_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows = _auto_padded(x, _windows(x, kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    powers = ops.elementwise(lambda v: f.power(abs(v), const(p, v.dtype)), ops.cast(x, x.dtype.widened))
    totals = ops.average_pool(powers, windows, count_padding=True, divisor=1)
    return ops.cast(ops.elementwise(lambda v: f.power(v, const(1 / p, v.dtype)), totals), x.dtype)


@CONVERTERS.of("Col2Im")
def _columns_to_image(
    x: Tensor, image: Tensor, block: Tensor, dilations: Ints = None, pads: Ints = None, strides: Ints = None
) -> Tensor:
    ops.require_rank(x, 3, "the input")
    space = known(image, "the image's shape")
    sizes = fixed(block, "the block's shape")
    like = ops.full([x.shape[0], x.shape[1] // math.prod(sizes), *space], 0, x.dtype)
    return ops.overlap_add(x, like.shape, _windows(like, sizes, strides, dilations, pads))


@CONVERTERS.of("GridSample")
def _grid_sample(
    x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    how = one_of(mode.removeprefix("bi"), ("nearest", "linear", "cubic"), "mode")
    padding = one_of(padding_mode, ("zeros", "border", "reflection"), "padding mode")
    return ops.grid_sample(x, grid, how, padding, bool(align_corners))


@CONVERTERS.of("AffineGrid")
def _affine_grid(theta: Tensor, size: Values, align_corners: int = 0) -> Tensor:
    """The standard's own definition squeezes a batch of 1 away."""
    return ops.affine_grid(theta, known(size, "the size")[2:], bool(align_corners))


@CONVERTERS.of("AveragePool")
def _average_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows = _auto_padded(x, _windows(x, kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    return ops.average_pool(x, windows, bool(count_include_pad))


def _softmax(operation: Callable[[Tensor, int], Tensor]) -> Converter:
    def convert(x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
        if opset >= 13:
            return operation(x, -1 if axis is None else axis)
        return ops.reshape(operation(ops.flatten(x, min(1, x.rank - 1) if axis is None else axis), -1), x.shape)

    return convert


def _hardmax(x: Tensor, axis: int) -> Tensor:
    along = ops.normalize_axis(axis, x.rank)
    never_empty = ops.pad(x, [(0, int(n == along)) for n in range(x.rank)], fill=-math.inf)
    best = ops.arg_extreme("max", never_empty, along, keepdims=True)
    return compute(x.shape, lambda *i: best[i].eq(i[axis].to(I64)).to(x.dtype))


CONVERTERS.update(Hardmax=_softmax(_hardmax), Softmax=_softmax(ops.softmax), LogSoftmax=_softmax(ops.log_softmax))


def _from_axis(x: Tensor, axis: int) -> range:
    return range(ops.normalize_axis(axis, x.rank), x.rank)


@CONVERTERS.of("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    *,
    outputs: int,
) -> list[Tensor]:
    axes = _from_axis(x, axis)
    statistics = ops.moments(x, axes, epsilon) if outputs > 1 else ()
    return [ops.layer_norm(x, axes, scale, bias, epsilon), *(ops.cast(s, element_type(stash_type)) for s in statistics)]


@CONVERTERS.of("RMSNormalization")
def _rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return ops.cast(ops.rms_norm(x, _from_axis(x, axis), scale, epsilon), scale.dtype)


@CONVERTERS.of("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Tensor]:
    if not spatial:
        raise UnsupportedError("only statistics for each channel are implemented")
    if not training_mode:
        return [ops.batch_norm(x, mean, variance, scale, bias, epsilon)]
    others = [axis for axis in range(x.rank) if axis != 1]
    wide = ops.cast(x, x.dtype.widened)
    own = [ops.mean(wide, others), ops.variance(wide, others)]
    running = [
        ops.elementwise(lambda old, new: old * momentum + (new * (1 - momentum)).to(old.dtype), *pair)
        for pair in zip((mean, variance), own, strict=True)
    ]
    return [ops.batch_norm(x, own[0], own[1], scale, bias, epsilon), *running]


@CONVERTERS.of("LpNormalization")
def _lp_norm(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    return ops.elementwise(lambda v, norm: f.select(norm.eq(0), 0, v / norm), x, ops.vector_norm(x, p, [axis], True))
