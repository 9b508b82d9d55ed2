"""ATen's complex numbers and Fourier transforms. Converters are called as described in `operators`."""

import operator
from collections.abc import Sequence

from tilecast import ops
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Size, complex_numbers, index
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import complex_formulas as c
from tilecast.ops import formulas as f
from tilecast.support.dtypes import F64

CONVERTERS = Converters(
    _neg_view=lambda x: ops.elementwise(operator.neg, x),
    view_as_real=ops.as_real,
    view_as_complex=ops.as_complex,
    resolve_conj=lambda x: x,
    resolve_neg=lambda x: x,
)
_FORMULAS: dict[str, f.Formula] = {
    "real": c.real,
    "imag": c.imaginary,
    "complex": complex_numbers.pair,
    "polar": lambda length, turn: complex_numbers.pair(length * f.cos(turn), length * f.sin(turn)),
    "angle": lambda z: c.angle(z if z.dtype.is_complex else f.as_float(z)),
    **dict.fromkeys(("conj", "_conj", "conj_physical", "_conj_physical"), c.conjugate),
}
CONVERTERS.update(
    {name: lambda *xs, formula=formula: ops.elementwise(formula, *xs) for name, formula in _FORMULAS.items()}
)


def _normalized(y: Tensor, lengths: Sequence[Size], normalization: int, is_inverse: bool) -> Tensor:
    """`normalization` is the power of the root of the length to divide by. An inverse has had two of them."""
    power = (2 * is_inverse - normalization) / 2
    scale = f.power(index.product(lengths).to(F64), ops.as_value(power, F64)).to(y.dtype.real)
    return (
        ops.elementwise(lambda v: complex_numbers.partwise(lambda part: part * scale, v).to(y.dtype), y) if power else y
    )


def _along(x: Tensor, axes: Sequence[int], is_inverse: bool) -> Tensor:
    for axis in axes:
        x = ops.fft(x, axis, inverse=is_inverse)
    return x


@CONVERTERS.of("_fft_c2c")
def _complex_to_complex(x: Tensor, axes: Sequence[int], normalization: int, forward: bool) -> Tensor:
    return _normalized(_along(x, axes, not forward), [x.shape[n] for n in axes], normalization, not forward)


@CONVERTERS.of("_fft_r2c")
def _real_to_complex(x: Tensor, axes: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    y = _along(ops.fft(x, axes[-1], onesided=onesided), axes[:-1], False)
    return _normalized(y, [x.shape[n] for n in axes], normalization, False)


@CONVERTERS.of("_fft_c2r")
def _complex_to_real(x: Tensor, axes: Sequence[int], normalization: int, length: Size) -> Tensor:
    y = ops.inverse_real_fft(_along(x, axes[:-1], True), axes[-1], length)
    return _normalized(y, [y.shape[n] for n in axes], normalization, True)
