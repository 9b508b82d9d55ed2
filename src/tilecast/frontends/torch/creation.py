"""ATen's ways of making tensors. Converters are called as described in `operators`.

Every result is converted to its recorded type, which is all that `to` does.
"""

from typing import Any

from torch.fx import Node

from tilecast import ops
from tilecast.frontends.program import Converter, Converters
from tilecast.frontends.torch.operators import as_operand, converted, result_type
from tilecast.ir.expr import Expr, Size, as_index
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import C128, F64, I64, INDEX

CONVERTERS = Converters()


@CONVERTERS.of(
    "alias",
    "clone",
    "contiguous",
    "detach",
    "lift_fresh_copy",
    "to",
    "_to_copy",
    "type_as",
    "prims.convert_element_type",
    "prims.copy_strided",
)
def _unchanged(x: Tensor, *_: Any, copy: bool = False) -> Tensor:
    return x


@CONVERTERS.of("arange")
def _arange(*bounds: Any, node: Node) -> Tensor:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    dtype = result_type(node)
    if not dtype.is_integer or not any(isinstance(x, float) for x in (start, stop, step)):
        return ops.arange(start, stop, step, dtype)
    # Torch's releases differ in the length, so it is the recorded one. They agree in converting the other two first.
    first, stride = (ops.as_value(x, I64).to(INDEX) for x in (start, step))
    (length,) = node.meta["val"].shape
    shape = [length] if isinstance(length, int) else ops.arange(start, stop, step, dtype).shape
    return compute(shape, lambda i: (first + i * stride).to(dtype))


def _evenly_spaced(start: Any, end: Any, count: Size, node: Node) -> Tensor:
    """The ends are first converted to the result's type. Each half counts from its own end, so both are exact."""
    dtype = result_type(node)
    wide = C128 if dtype.is_complex else F64
    first, last = (ops.reshape(converted(x, dtype), [])[()].to(wide) for x in (start, end))
    gaps = f.maximum(as_index(count) - 1, 1)
    step = (last - first) / gaps.to(wide)

    def element(i: Expr) -> Expr:
        return f.select(2 * i + 1 <= gaps, first + step * i.to(wide), last - step * (gaps - i).to(wide))

    return compute(ops.checked_shape([count]), element)


@CONVERTERS.of("linspace")
def _linspace(start: Any, end: Any, count: Size, *, node: Node) -> Tensor:
    return _evenly_spaced(start, end, count, node)


@CONVERTERS.of("logspace")
def _logspace(start: Any, end: Any, count: Size, base: float = 10, *, node: Node) -> Tensor:
    exponents = _evenly_spaced(start, end, count, node)
    return ops.elementwise(f.power, ops.full([], base, exponents.dtype), exponents)


def _filling(value: float) -> dict[str, Converter]:
    return {
        "{}": lambda shape, *, node: ops.full(shape, value, result_type(node)),
        "{}_like": lambda x, *, node: ops.full(x.shape, value, result_type(node)),
        "new_{}": lambda x, shape, *, node: ops.full(shape, value, result_type(node)),
    }


for _word, _value in (("zeros", 0), ("ones", 1), ("empty", 0)):
    CONVERTERS.update({pattern.format(_word): converter for pattern, converter in _filling(_value).items()})
CONVERTERS.update(
    full=lambda shape, value, *, node: ops.full(shape, value, result_type(node)),
    full_like=lambda x, value, *, node: ops.full(x.shape, value, result_type(node)),
    new_full=lambda x, shape, value, *, node: ops.full(shape, value, result_type(node)),
    new_empty_strided=lambda x, shape, strides, *, node: ops.full(shape, 0, result_type(node)),
    empty_permuted=lambda shape, order, *, node: ops.full(shape, 0, result_type(node)),
    empty_strided=lambda shape, strides, *, node: ops.full(shape, 0, result_type(node)),
    scalar_tensor=lambda value, *, node: ops.full([], value, result_type(node)),
    fill=lambda x, value: ops.broadcast_to(as_operand(value, x.dtype), x.shape),
    copy=lambda x, source, non_blocking=False: ops.broadcast_to(source, x.shape),
)
