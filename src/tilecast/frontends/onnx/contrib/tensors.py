"""General operations that ONNX Runtime had before the standard did, or that the standard still lacks."""

from collections.abc import Callable, Mapping

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx import layers, operators, shapes
from tilecast.frontends.onnx.contrib.schema import Floats, Integers, shaped
from tilecast.frontends.onnx.operators import fixed, one_of
from tilecast.frontends.program import Converters
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f

CONVERTERS = Converters()
_STANDARD: Mapping[str, Callable[..., Tensor]] = layers.CONVERTERS | operators.CONVERTERS | shapes.CONVERTERS


@CONVERTERS.of("Trilu")
def _triangle(x: Tensor, k: Integers | None = None, *, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise InputError(f"the input must have 2 dimensions or more, but has {x.rank}")
    return _STANDARD["Trilu"](x, k, upper)


@CONVERTERS.of("GatherND")
def _gather(x: Tensor, indices: Integers) -> Tensor:
    return _STANDARD["GatherND"](x, indices)


@CONVERTERS.of("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    step = delta or ops.full([], 1, start.dtype)
    return _STANDARD["Range"](start, ops.cast(limit, start.dtype), ops.cast(step, start.dtype))


@CONVERTERS.of("Pad")
def _pad(x: Tensor, pads: Integers, value: Tensor | None = None, *, mode: str = "constant") -> Tensor:
    return _STANDARD["Pad"](x, pads, value, mode=mode)


@CONVERTERS.of("ExpandDims")
def _expand_dims(x: Tensor, axis: Integers) -> Tensor:
    return ops.unsqueeze(x, *fixed(ops.reshape(axis, []), "the axis"))


@CONVERTERS.of("GridSample")
def _grid_sample(
    x: Floats, grid: Floats, *, align_corners: int = 0, mode: str = "bilinear", padding_mode: str = "zeros"
) -> Tensor:
    ops.require_rank(x, 4, "the input")
    grid = shaped(grid, "the grid", x.shape[0], None, None, 2)
    return _STANDARD["GridSample"](x, grid, align_corners, mode, padding_mode)


@CONVERTERS.of("UnfoldTensor")
def _unfold(x: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    return ops.sliding_windows(x, dim, size, step)


@CONVERTERS.of("CDist")
def _distances(a: Floats, b: Floats, *, metric: str = "sqeuclidean") -> Tensor:
    depth = shaped(a, "A", None, None).shape[1]
    b = shaped(b, "B", None, depth)
    differences = ops.elementwise(lambda u, v: (u - v) * (u - v), ops.unsqueeze(a, 1), b)
    squares = ops.reduce("sum", differences, [2])
    is_squared = one_of(metric, ("sqeuclidean", "euclidean"), "metric") == "sqeuclidean"
    return squares if is_squared else ops.elementwise(f.sqrt, squares)
