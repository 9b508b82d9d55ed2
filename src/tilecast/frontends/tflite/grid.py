"""What the integers of a quantised tensor stand for: (code - zero) * scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.tflite.flatbuffer import Declaration, item_at
from tilecast.frontends.tflite.tensors import element_type, stored_tensor
from tilecast.ir.expr import Expr
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops import formulas as f
from tilecast.runtime.arrays import Array
from tilecast.support.dtypes import F32, I32, DType

_FLOATS_AND_OTHERS = ("FLOAT16", "FLOAT32", "FLOAT64", "BFLOAT16", "BOOL", "STRING", "RESOURCE", "VARIANT")


@dataclass(frozen=True)
class Grid:
    """Scales and zero points are single numbers, or else vectors along `axis`."""

    dtype: DType
    scales: Array
    zeros: Array
    axis: int

    @property
    def scale(self) -> np.float32:
        if self.scales.ndim:
            raise UnsupportedError("it takes one scale for the whole tensor, but has one for each channel")
        return np.float32(float(self.scales))

    @property
    def zero(self) -> int:
        return int(self.zeros)

    def equals(self, other: "Grid") -> bool:
        has_same_steps = np.array_equal(self.scales, other.scales) and np.array_equal(self.zeros, other.zeros)
        return self.dtype is other.dtype and has_same_steps

    def _along(self, values: Array, x: Tensor) -> Tensor:
        if not values.ndim or x.rank == 1:
            return Constant(values)
        return ops.unsqueeze(Constant(values), *range(1, x.rank - ops.normalize_axis(self.axis, x.rank)))

    def centred(self, x: Tensor, dtype: DType = F32) -> Tensor:
        """In one formula, which is how `passes.integer_products` knows the operands of an integer sum."""
        return ops.elementwise(lambda code, zero: (code.to(I32) - zero).to(dtype), x, self._along(self.zeros, x))

    def real(self, x: Tensor) -> Tensor:
        return ops.dequantize(x, self._along(self.scales, x), self._along(self.zeros, x))

    def codes(self, x: Tensor) -> Tensor:
        """As in XNNPACK, it multiplies by the scale's reciprocal."""
        factors = self._along(np.asarray(1 / self.scales), x)
        return ops.elementwise(
            lambda v, by, zero: self.saturated(f.round_to_even(v * by) + zero.to(F32)),
            x,
            factors,
            self._along(self.zeros, x),
        )

    def code_range(self, low: float, high: float) -> tuple[int, int]:
        """The codes that lie between two real numbers."""
        steps = np.array([low, high], np.float32) / self.scale
        least, greatest = np.clip(np.trunc(steps + np.copysign(0.5, steps)) + self.zero, *self.dtype.limits)
        return int(least), int(greatest)

    def saturated(self, code: Expr) -> Expr:
        return f.clamp(code, *self.dtype.limits).to(self.dtype)


@dataclass(frozen=True)
class BlockGrid:
    """For weights that have a scale for each run of `size` along their last axis."""

    scales: Tensor
    zeros: Tensor | None
    size: int

    def real(self, x: Tensor) -> Tensor:
        def spread(values: Tensor, dtype: DType) -> Tensor:
            rows = ops.reshape(values, [*x.shape[:-1], x.shape[-1] // self.size])
            return ops.cast(compute(x.shape, lambda *i: rows[[*i[:-1], i[-1] // self.size]]), dtype)

        zeros = spread(self.zeros, I32) if self.zeros else ops.full([], 0, I32)
        return ops.dequantize(x, spread(self.scales, F32), zeros)


def grid_of(declared: Declaration | None, tensors: Sequence[Declaration]) -> Grid | BlockGrid | None:
    """None if it is not quantised. Old converters leave scales on floats, and scales of 0 on plain integers."""
    if declared is None or declared.type in _FLOATS_AND_OTHERS:
        return None
    if blocks := declared.blocks:
        if blocks.size < 1 or declared.shape[-1] % blocks.size:
            raise InputError(f"tensor '{declared.name}' cannot be cut into blocks of {blocks.size}")
        scales = stored_tensor(item_at(tensors, blocks.scales, "tensor"))
        zeros = stored_tensor(item_at(tensors, blocks.zero_points, "tensor")) if blocks.zero_points >= 0 else None
        return BlockGrid(scales, zeros, blocks.size)
    if not declared.scales.any():
        return None
    zero_points = declared.zero_points if len(declared.zero_points) else np.zeros(1)
    return Grid(
        element_type(declared),
        _collapsed(declared.scales),
        _collapsed(zero_points.astype(np.int32)),
        declared.quantized_dimension,
    )


def _collapsed(values: Array) -> Array:
    return values[:1].reshape([]) if (values == values[0]).all() else values
