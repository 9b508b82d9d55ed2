"""onnx has no schemas for these operations, so a converter's signature is one.

Inputs come by position, and are annotated with the element types that they may have. Attributes are keyword-only.
`checked` holds each node to those annotations, and a converter states the shapes that it expects with `shaped`.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, overload

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.program import Converter
from tilecast.ir.expr import Expr, Size, as_index
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.support.dtypes import BOOL, F32, I8, I32, I64, U8, DType


@dataclass(frozen=True)
class _Types:
    name: str
    include: Callable[[DType], bool]


_FLOATS = _Types("floats", lambda dtype: dtype.is_float)

Floats = Annotated[Tensor, _FLOATS]  # All of a node's are of one type.
Scales = Annotated[Tensor, _Types("floats of at most 32 bits", lambda dtype: dtype.widened is F32)]
Integers = Annotated[Tensor, _Types("integers of 32 or 64 bits", (I32, I64).__contains__)]
Bytes = Annotated[Tensor, _Types("integers of 8 bits", (I8, U8).__contains__)]
Packed = Annotated[Tensor, _Types("unsigned bytes", (U8,).__contains__)]
Codes = Annotated[Tensor, _Types("quantised numbers", lambda dtype: dtype.is_integer or dtype.is_coded)]
Flags = Annotated[Tensor, _Types("booleans", (BOOL,).__contains__)]
Ints = Sequence[int] | None

_ATTRIBUTE_TYPES = {int: "an integer", float: "a float", str: "a string", bytes: "a string"}


def checked(converter: Converter) -> Converter:
    @wraps(converter)
    def convert(*inputs: Tensor | None, **attributes: Any) -> Any:
        signature = inspect.signature(converter)
        floats: dict[DType, None] = {}
        for name, value in signature.bind(*inputs, **attributes).arguments.items():
            parameter = signature.parameters[name]
            expected = _without_none(parameter.annotation)
            if value is None or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if parameter.kind is parameter.KEYWORD_ONLY:
                _check_attribute(name, value, expected)
            else:
                _check_input(name, value, expected)
            if expected == Floats:
                floats[value.dtype] = None
        if len(floats) > 1:
            raise InputError(f"its inputs must be of one type, but they are {' and '.join(map(str, floats))}")
        return converter(*inputs, **attributes)

    return convert


def _without_none(annotation: Any) -> Any:
    if get_origin(annotation) not in (Union, UnionType):
        return annotation
    return next(choice for choice in get_args(annotation) if choice is not NoneType)


def _check_attribute(name: str, value: Any, expected: Any) -> None:
    if get_origin(expected) is Sequence:
        (item,) = get_args(expected)
        if not isinstance(value, list) or not all(isinstance(each, item) for each in value):
            raise InputError(f"the attribute '{name}' must be a list, of which each is {_ATTRIBUTE_TYPES[item]}")
    elif not isinstance(value, expected):
        raise InputError(f"the attribute '{name}' must be {_ATTRIBUTE_TYPES[expected]}")


def _check_input(name: str, value: Any, expected: Any) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"its input {name} must be a tensor")
    for types in get_args(expected)[1:]:
        if not types.include(value.dtype):
            raise InputError(f"its input {name} must hold {types.name}, but its type is {value.dtype}")


@overload
def shaped(x: Tensor, role: str, *extents: Size | None) -> Tensor: ...
@overload
def shaped(x: None, role: str, *extents: Size | None) -> None: ...
def shaped(x: Tensor | None, role: str, *extents: Size | None) -> Tensor | None:
    """`x`, which must have these extents. None stands for any. Where either is static, the result's is."""
    if x is None:
        return None
    ops.require_rank(x, len(extents), role)
    shape = [
        have
        if want is None
        else ops.same_extent(as_index(want), have, f"the expected and the actual axis {n} of {role}")
        for n, (have, want) in enumerate(zip(x.shape, extents, strict=True))
    ]
    return x if tuple(shape) == x.shape else compute(shape, lambda *i: x[i])


def last_extent(x: Tensor, role: str) -> Expr:
    if not x.rank:
        raise InputError(f"{role} cannot be a scalar")
    return x.shape[-1]


def part_of(whole: Expr, count: int, role: str) -> Expr:
    """The extent of one of `count` equal parts."""
    if count <= 0:
        raise InputError(f"there cannot be {count} {role}")
    require((whole % count).eq(0), f"a dimension of {{}} cannot be divided among {count} {role}", whole)
    return whole // count


def size_in(x: Tensor, role: str) -> Expr:
    """The one number that a tensor holds."""
    require(x.size.eq(1), role + " must be one number, but has {}", x.size)
    return as_index(ops.sizes_in(ops.reshape(x, []), role)[0])


def refuse(**settings: object) -> None:
    """Inputs that must be absent, and attributes that must be off."""
    for name, value in settings.items():
        if value:
            raise UnsupportedError(f"it is not implemented with {name}")
