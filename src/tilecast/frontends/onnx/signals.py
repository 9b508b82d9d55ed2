"""ONNX's Fourier transforms and random numbers. Converters are called as described in `operators`."""

import struct
from collections.abc import Callable, Sequence

from tilecast import ops
from tilecast.frontends.onnx.operators import fixed, known, single
from tilecast.frontends.onnx.tensors import element_type
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr, Size, as_index
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import F32, F64, DType

CONVERTERS = Converters()


def _signal(x: Tensor) -> Tensor:
    """A last axis of 2 holds real and imaginary parts."""
    x = ops.cast(x, x.dtype.widened)
    return ops.squeeze(x, -1) if x.shape[-1].value == 1 else ops.as_complex(x)


@CONVERTERS.of("DFT")
def _dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    inverse: int = 0,
    onesided: int = 0,
    *,
    opset: int,
) -> Tensor:
    given = fixed(axis, "the axis")[0] if isinstance(axis, Tensor) else axis
    along = ops.normalize_axis((-2 if opset >= 20 else 1) if given is None else given, x.rank)
    points = next(iter(known(length, "the length")), None)
    if inverse and onesided:
        real = ops.inverse_real_fft(_signal(x), along, 2 * (x.shape[along] - 1) if points is None else points)
        return ops.cast(ops.unsqueeze(real, -1), x.dtype)
    return ops.cast(ops.as_real(ops.fft(_signal(x), along, points, bool(inverse), bool(onesided))), x.dtype)


@CONVERTERS.of("STFT")
def _stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, onesided: int = 1
) -> Tensor:
    x = ops.unsqueeze(x, -1) if x.rank == 2 else x  # ONNX Runtime takes it as real.
    if length:
        points = known(length, "the length")[0]
    elif window:
        points = window.shape[0]
    else:
        points = x.shape[1]
    frames = ops.sliding_windows(_signal(x), 1, points, known(step, "the step")[0])
    if window is not None:
        frames = ops.elementwise(lambda sample, weight: sample * weight.to(sample.dtype), frames, window)
    return ops.cast(ops.as_real(ops.fft(frames, -1, onesided=bool(onesided))), x.dtype)


@CONVERTERS.of("MelWeightMatrix")
def _mel_weights(
    bands: Tensor, points: Tensor, rate: Tensor, lowest: Tensor, highest: Tensor, output_datatype: int = 1
) -> Tensor:
    """Triangles between whole bins. The standard spaces their corners as if there were one band more."""
    count, length = (known(ops.reshape(x, []), "the size of the matrix")[0] for x in (bands, points))
    low, high = (f.log(1 + single(x).to(F64) / 700) for x in (lowest, highest))

    def corner(number: Expr) -> Expr:
        hertz = 700 * (f.exp(low + number.to(F64) * (high - low) / as_index(count + 2).to(F64)) - 1)
        return f.floor(as_index(length + 1).to(F64) * hertz / single(rate).to(F64))

    def weight(frequency: Expr, band: Expr) -> Expr:
        at = frequency.to(F64)
        first, peak, last = (corner(band + n) for n in range(3))
        side = f.select(at < peak, (at - first) / (peak - first), (last - at) / (last - peak))
        return f.select(at.eq(peak), 1, f.select((at > first) & (at < last), side, 0)).to(element_type(output_datatype))

    return compute(ops.checked_shape([length // 2 + 1, count]), weight)


def _drawn(
    draw: Callable[..., Tensor], shape: Sequence[Size], dtype: DType, seed: float | None, start: float, spread: float
) -> Tensor:
    bits = None if seed is None else int.from_bytes(struct.pack("<f", seed), "little")
    return ops.elementwise(lambda v: start + v * spread, draw(shape, dtype, bits))


CONVERTERS.update(
    RandomUniform=lambda shape, dtype=1, low=0.0, high=1.0, seed=None: _drawn(
        ops.uniform, shape, element_type(dtype), seed, low, high - low
    ),
    RandomNormal=lambda shape, dtype=1, mean=0.0, scale=1.0, seed=None: _drawn(
        ops.normal, shape, element_type(dtype), seed, mean, scale
    ),
    RandomUniformLike=lambda x, dtype=0, low=0.0, high=1.0, seed=None: _drawn(
        ops.uniform, x.shape, element_type(dtype) if dtype else x.dtype, seed, low, high - low
    ),
    RandomNormalLike=lambda x, dtype=0, mean=0.0, scale=1.0, seed=None: _drawn(
        ops.normal, x.shape, element_type(dtype) if dtype else x.dtype, seed, mean, scale
    ),
    Bernoulli=lambda x, dtype=0, seed=None: ops.cast(
        ops.elementwise(lambda p, v: v < p.to(F32), x, _drawn(ops.uniform, x.shape, F32, seed, 0, 1)),
        element_type(dtype) if dtype else x.dtype,
    ),
)
