"""TFLite's pooling and resizing, on real numbers. Converters are called as described in `node`."""

from collections.abc import Callable, Sequence

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.program import Converter, Converters
from tilecast.ir.expr import Size
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.windows import local_response_norm
from tilecast.support.dtypes import F32

SAME, VALID = range(2)  # Of `Padding`.
Pool = Callable[[Tensor, list[ops.Window]], Tensor]


def planar(x: Tensor) -> Tensor:
    """With the channels where `ops` has them. It is only a view, and kernels keep them last."""
    return ops.move_axis(x, -1, 1)


def interleaved(x: Tensor) -> Tensor:
    return ops.move_axis(x, 1, -1)


def windows_over(
    space: Sequence[Size], padding: int, sizes: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]
) -> list[ops.Window]:
    if padding not in (SAME, VALID):
        raise InputError(f"{padding} is no kind of padding")
    windows = [ops.Window(*settings) for settings in zip(sizes, strides, dilations, strict=True)]
    return [w.padded_to_cover(n) if padding == SAME else w for w, n in zip(windows, space, strict=True)]


def pooling(pool: Pool) -> Converter:
    def convert(
        x: Tensor, *, padding: int, stride_h: int, stride_w: int, filter_height: int, filter_width: int
    ) -> Tensor:
        sizes = ops.checked_shape([filter_height, filter_width])
        return interleaved(pool(planar(x), windows_over(x.shape[1:-1], padding, sizes, [stride_h, stride_w], [1, 1])))

    return convert


def _average(x: Tensor, windows: list[ops.Window]) -> Tensor:
    return ops.average_pool(x, windows, count_padding=False)


def _root_mean_square(x: Tensor, windows: list[ops.Window]) -> Tensor:
    return ops.elementwise(f.sqrt, _average(ops.elementwise(lambda v: v * v, x), windows))


def _resized(x: Tensor, size: Tensor, sampling: ops.Sampling) -> Tensor:
    ops.require_rank(x, 4, "the input")
    height, width = ops.sizes_in(size, "the new size")
    return ops.resize_axis(ops.resize_axis(x, 2, width, sampling), 1, height, sampling)


def _resize_bilinear(
    x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    plain = "half_pixel" if half_pixel_centers else "asymmetric"
    return _resized(x, size, ops.Sampling("linear", "align_corners" if align_corners else plain, precision=F32))


def _resize_nearest(
    x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    if align_corners:
        return _resized(x, size, ops.Sampling("nearest", "reciprocal_corners", "round_prefer_ceil"))
    return _resized(x, size, ops.Sampling("nearest", "reciprocal_centres" if half_pixel_centers else "reciprocal"))


CONVERTERS = Converters(
    AVERAGE_POOL_2D=pooling(_average),
    L2_POOL_2D=pooling(_root_mean_square),
    MAX_POOL_2D=pooling(ops.max_pool),
    RESIZE_BILINEAR=_resize_bilinear,
    RESIZE_NEAREST_NEIGHBOR=_resize_nearest,
)


@CONVERTERS.of("LOCAL_RESPONSE_NORMALIZATION")
def _local_response_norm(x: Tensor, *, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    size = 2 * radius + 1
    return interleaved(local_response_norm(planar(x), size, alpha * size, beta, bias))
