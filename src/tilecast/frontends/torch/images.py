"""ATen's resampling of images. Converters are called as described in `operators`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from tilecast import ops
from tilecast.frontends.program import Converter, Converters
from tilecast.frontends.torch.nodes import example_of
from tilecast.frontends.torch.strided import hints, memory_order
from tilecast.ir.expr import FALSE, TRUE, Expr, Size, as_index
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops.resize import scaled_length
from tilecast.support.dtypes import F64

CONVERTERS = Converters()


def _factors(scales: Sequence[Any]) -> Sequence[Any]:
    """`scales` holds either one list for all spatial dimensions, or a number for each."""
    return (scales[0] if scales and isinstance(scales[0], Sequence) else scales) or ()


def _upsample(
    x: Tensor, lengths: Sequence[Size] | None, scales: Sequence[Any], sampling: ops.Sampling, aligns: bool = False
) -> Tensor:
    factors = _factors(scales)
    if sampling.mode != "nearest":
        x = ops.cast(x, x.dtype.widened)
        sampling = replace(sampling, is_fixed_point=x.dtype.is_integer)
    copies_unchanged_axes = sampling.mode == "linear" or sampling.antialias or sampling.is_fixed_point
    for n, axis in reversed(list(enumerate(range(2, x.rank)))):  # The order matters for bytes, which each pass rounds.
        factor = factors[n] if n < len(factors) else None
        length = lengths[n] if lengths else scaled_length(x.shape[axis], factors[n])
        old, new = x.shape[axis], as_index(length)
        if aligns and sampling.antialias:  # torch then takes only its scale from the corners.
            factor = select(new > 1, (new - 1).to(F64) / (old - 1).to(F64), math.inf)
        elif factor is not None and copies_unchanged_axes:
            factor = select(new.eq(old), 1, ops.as_value(factor, F64))
        x = ops.resize_axis(x, axis, length, sampling, factor)
    return x


@CONVERTERS.of("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
def _upsample_nearest(x: Tensor, lengths: Sequence[Size] | None, *scales: Any, node: Node) -> Tensor:
    """Some of torch's kernels ignore the scale of an axis whose length stays or doubles."""
    factors = list(_factors(scales))
    lengths = lengths or list(map(scaled_length, x.shape[2:], factors))
    takes_short_cuts = _takes_short_cuts(example_of(node.args[0]), list(map(as_index, lengths)))
    for n, (old, new) in enumerate(zip(x.shape[2:], map(as_index, lengths), strict=True)):
        if n < len(factors) and factors[n] is not None and factors[n] not in (1, 2, 4, 8):
            factor = ops.as_value(factors[n], F64)
            factors[n] = select(takes_short_cuts, select(new.eq(old), 1, select(new.eq(2 * old), 2, factor)), factor)
    return _upsample(x, lengths, factors, ops.Sampling("nearest", "reciprocal"))


def _takes_short_cuts(example: torch.Tensor, lengths: Sequence[Expr]) -> Expr:
    """On a CPU, the kernel for channels-last tensors does. It also gets small images."""
    if not example.is_cpu or example.ndim == 3:
        return FALSE
    if memory_order(example)[-1] == 1 and hints(example.shape)[1] > 3:
        return TRUE
    return lengths[0] + lengths[1] <= 128 if example.ndim == 4 else FALSE


def _interpolating(mode: Any, **filtering: Any) -> Converter:
    def convert(x: Tensor, lengths: Sequence[Size] | None, align_corners: bool, *scales: Any) -> Tensor:
        coordinates = "align_corners" if align_corners and not filtering.get("antialias") else "half_pixel"
        return _upsample(x, lengths, scales, ops.Sampling(mode, coordinates, **filtering), align_corners)

    return convert


CONVERTERS.of("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")(_interpolating("linear"))
CONVERTERS.of("upsample_bicubic2d")(_interpolating("cubic"))
CONVERTERS.of("_upsample_bilinear2d_aa")(_interpolating("linear", antialias=True, excludes_outside=True))
CONVERTERS.of("_upsample_bicubic2d_aa")(
    _interpolating("cubic", cubic_slope=-0.5, antialias=True, excludes_outside=True)
)


@CONVERTERS.of("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    how: Any = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return ops.grid_sample(x, grid, how[0], how[1], align_corners)
