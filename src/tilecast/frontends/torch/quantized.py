"""ATen's fake quantisation, as quantisation-aware training leaves it. Converters are called as in `operators`."""

from typing import Any

from tilecast import ops
from tilecast.frontends.program import Converters
from tilecast.frontends.torch.operators import as_operand
from tilecast.ir.expr import Expr
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f

CONVERTERS = Converters()


def _fake_quantized(x: Tensor, scale: Any, zero_point: Any, least: int, greatest: int) -> list[Tensor]:
    """The result, and where the codes were within their range."""

    def code(value: Expr, step: Expr, zero: Expr) -> Expr:
        return f.round_to_even(value * (1 / step)) + zero

    wide = x.dtype.widened
    operands = [as_operand(each, wide) for each in (x, scale, zero_point)]
    return [
        ops.elementwise(lambda v, step, zero: (f.clamp(code(v, step, zero), least, greatest) - zero) * step, *operands),
        ops.elementwise(lambda *xs: (code(*xs) >= least) & (code(*xs) <= greatest), *operands),
    ]


@CONVERTERS.of("fake_quantize_per_channel_affine_cachemask")
def _fake_quantized_channels(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, *limits: int) -> list[Tensor]:
    trailing = range(1, x.rank - ops.normalize_axis(axis, x.rank))
    return _fake_quantized(x, ops.unsqueeze(scale, *trailing), ops.unsqueeze(zero_point, *trailing), *limits)


@CONVERTERS.of("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def _fake_quantized_if(x: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, *limits: int) -> list[Tensor]:
    scale, zero_point, enabled = (ops.reshape(each, []) for each in (scale, zero_point, enabled))
    rounded, inside = _fake_quantized(x, scale, zero_point, *limits)
    return [
        ops.elementwise(lambda on, new, old: f.select(on.ne(0), new, old), enabled, rounded, x),
        ops.elementwise(lambda on, fits: on.eq(0) | fits, enabled, inside),
    ]


CONVERTERS["fake_quantize_per_tensor_affine_cachemask"] = _fake_quantized
