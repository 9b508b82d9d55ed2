"""The custom operators of MediaPipe's models. Converters are called as described in `node`."""

import struct
from collections.abc import Sequence

import numpy as np

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.program import Converters
from tilecast.frontends.tflite.layers import interleaved, planar, windows_over
from tilecast.frontends.tflite.node import Node, flexible
from tilecast.frontends.tflite.products import transposed
from tilecast.ir.expr import Expr, const, index
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops import formulas as f
from tilecast.ops.sampling import bilinear_pixel
from tilecast.support.dtypes import F32, I32, INDEX

CONVERTERS = Converters()
_SAME = 1  # Of `TfLitePadding`, which counts from 1. Some options are the bytes of a C struct.


@CONVERTERS.of("Convolution2DTransposeBias")
def _convolve_transposed(x: Tensor, weight: Tensor, bias: Tensor, *, node: Node) -> Tensor:
    padding, stride_w, stride_h = struct.unpack_from("<3i", node.operator.custom_options)
    windows = []
    space = []
    for extent, size, stride in zip(x.shape[1:3], weight.shape[1:3], (stride_h, stride_w), strict=True):
        cut = f.relu(size - (extent - 1) % stride - 1) if padding == _SAME else const(0)
        windows.append(ops.Window(size, stride, before=cut // 2))
        space.append((extent - 1) * stride + size - cut)
    return ops.elementwise(lambda v, b: v + b, transposed(x, ops.move_axis(weight, -1, 0), space, windows), bias)


def _pool_settings(node: Node) -> tuple[int, list[int], list[int]]:
    padding, stride_w, stride_h, width, height = struct.unpack_from("<5i", node.operator.custom_options)
    if (stride_h, stride_w) != (height, width):
        raise UnsupportedError("the strides must equal the window's size")
    return padding - _SAME, [height, width], [stride_h, stride_w]


@CONVERTERS.of("MaxPoolingWithArgmax2D")
def _max_pool(x: Tensor, *, node: Node) -> list[Tensor]:
    """The second result is each maximum's position in its window, as a float."""
    padding, sizes, strides = _pool_settings(node)
    windows = windows_over(x.shape[1:3], padding, sizes, strides, [1, 1])

    def within_window(position: Expr) -> Expr:
        at = index.unravel(f.clamp(position.to(INDEX), 0, x.shape[1] * x.shape[2]), x.shape[1:3])
        taps = [(i + window.before) % window.stride for i, window in zip(at, windows, strict=True)]
        return index.ravel(taps, sizes).to(F32) + 0.1

    places = ops.elementwise(within_window, ops.max_pool_positions(planar(x), windows))
    return [interleaved(ops.max_pool(planar(x), windows)), interleaved(places)]


@CONVERTERS.of("MaxUnpooling2D")
def _unpool(x: Tensor, places: Tensor, *, node: Node) -> Tensor:
    _, (height, width), _ = _pool_settings(node)
    places = ops.broadcast_to(places, x.shape)

    def element(n: Expr, row: Expr, column: Expr, channel: Expr) -> Expr:
        at = n, row // height, column // width, channel
        return f.select(places[at].to(I32).eq((row % height * width + column % width).to(I32)), x[at], 0)

    return compute(ops.checked_shape([x.shape[0], x.shape[1] * height, x.shape[2] * width, x.shape[3]]), element)


@CONVERTERS.of("Resampler")
def _resample(x: Tensor, warp: Tensor) -> Tensor:
    """`warp` has a column and a row for each pixel of the result."""
    warp = ops.broadcast_to(warp, [x.shape[0], *warp.shape[1:3], 2])
    image = planar(x)

    def element(n: Expr, row: Expr, column: Expr, channel: Expr) -> Expr:
        return bilinear_pixel(image, [n, channel], [warp[n, row, column, 1], warp[n, row, column, 0]])

    return compute([*warp.shape[:3], x.shape[3]], element)


def _require_second_version(node: Node) -> None:
    if node.operator.version != 2:
        raise UnsupportedError(f"its version {node.operator.version} is not implemented")


@CONVERTERS.of("Landmarks2TransformMatrix")
@flexible
def _matrix_of_crop(
    landmarks: Tensor,
    *,
    subset_idxs: Sequence[int],
    left_rotation_idx: int,
    right_rotation_idx: int,
    target_rotation_radians: float,
    output_height: int,
    output_width: int,
    scale_x: float = 1,
    scale_y: float = 1,
    node: Node,
) -> Tensor:
    """From the pixels of a crop to the image's. The crop is turned, and lies around a subset of the landmarks."""
    _require_second_version(node)
    points = ops.reshape(landmarks, [-1, 3])
    left, right = (ops.pick(points, 0, n) for n in (left_rotation_idx, right_rotation_idx))
    angle = compute([], lambda: target_rotation_radians - f.atan2(right[1] - left[1], right[0] - left[0]))
    cos, sin = (ops.elementwise(formula, angle)[()] for formula in (f.cos, f.sin))
    subset = ops.take(points, Constant(np.array(subset_idxs, np.int64)), 0)
    turned = [
        compute(subset.shape[:1], lambda n: cos * subset[n, 0] - sin * subset[n, 1]),
        compute(subset.shape[:1], lambda n: sin * subset[n, 0] + cos * subset[n, 1]),
    ]
    (low_x, high_x), (low_y, high_y) = ([ops.reduce(end, each)[()] for end in ("min", "max")] for each in turned)
    step_x = scale_x * (high_x - low_x) / output_width
    step_y = scale_y * (high_y - low_y) / output_height
    start_x = (low_x + high_x - step_x * output_width) / 2
    start_y = (low_y + high_y - step_y * output_height) / 2
    entries = {
        (0, 0): cos * step_x,
        (0, 1): sin * step_y,
        (0, 3): cos * start_x + sin * start_y,
        (1, 0): -sin * step_x,
        (1, 1): cos * step_y,
        (1, 3): cos * start_y - sin * start_x,
    }

    def element(_: Expr, row: Expr, column: Expr) -> Expr:
        value = row.eq(column).to(F32)
        for (i, j), entry in entries.items():
            value = f.select(row.eq(i) & column.eq(j), entry, value)
        return value

    return compute([1, 4, 4], element)


def _transformed(matrix: Tensor, row: Expr | int, x: Expr, y: Expr) -> Expr:
    rows = ops.reshape(matrix, [4, 4])
    return rows[row, 0] * x + rows[row, 1] * y + rows[row, 3]


@CONVERTERS.of("TransformLandmarks")
def _transform_landmarks(points: Tensor, matrix: Tensor, *, node: Node) -> Tensor:
    """A third coordinate stays as it is."""
    _require_second_version(node)
    plane = ops.broadcast_to(ops.slice_axis(points, 2, 0, 2), [*points.shape[:2], 2])
    moved = compute(plane.shape, lambda n, i, axis: _transformed(matrix, axis, plane[n, i, 0], plane[n, i, 1]))
    return ops.concatenate([moved, ops.slice_axis(points, 2, 2, None)], 2)


@CONVERTERS.of("TransformTensorBilinear")
@flexible
def _crop(x: Tensor, matrix: Tensor, *, output_height: int, output_width: int, node: Node) -> Tensor:
    _require_second_version(node)
    image = planar(x)

    def element(n: Expr, row: Expr, column: Expr, channel: Expr) -> Expr:
        at = [_transformed(matrix, axis, column.to(F32) + 0.5, row.to(F32) + 0.5) - 0.5 for axis in (1, 0)]
        is_inside = (
            (at[0] >= 0) & (at[0] <= (x.shape[1] - 1).to(F32)) & (at[1] >= 0) & (at[1] <= (x.shape[2] - 1).to(F32))
        )
        return f.select(is_inside, bilinear_pixel(image, [n, channel], at), 0)

    return compute(ops.checked_shape([x.shape[0], output_height, output_width, x.shape[3]]), element)
