"""Checking a run's inputs as ONNX Runtime does, and with its exceptions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilecast.frontends.description import Declared, Description
from tilecast.onnxruntime.errors import InvalidArgument
from tilecast.onnxruntime.values import OrtValue, spelled
from tilecast.runtime.arrays import dense
from tilecast.runtime.device_arrays import DeviceArray


def checked_feeds(description: Description, feed: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors become arrays, and an optional input that is absent becomes None."""
    if missing := [each.name for each in description.inputs if each.name not in feed and not each.is_optional]:
        raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")
    declared = {each.name: each for each in (*description.inputs, *description.overridable)}
    feeds: dict[str, Any] = dict.fromkeys(each.name for each in description.inputs)
    for name, given in feed.items():
        value = given.contents if isinstance(given, OrtValue) else given
        if value is None:
            continue
        if name not in declared:
            raise InvalidArgument(f"Invalid input name: {name}. The model takes {list(declared)}")
        feeds[name] = _checked_tensor(declared[name], value) if declared[name].is_tensor else value
    if absent := [name for name, value in feeds.items() if value is None and not declared[name].is_optional]:
        raise InvalidArgument(f"input '{absent[0]}' is None, but it is not optional")
    return feeds


def _checked_tensor(declared: Declared, value: Any) -> Any:
    x = value if isinstance(value, DeviceArray) else _as_array(declared, value)
    if x.dtype.name != declared.dtype:
        raise InvalidArgument(
            f"Unexpected input data type. Actual: ({spelled(x.dtype)}) , expected: ({declared.type}) "
            f"for input: {declared.name}"
        )
    if not declared.shape:  # Even where a scalar is declared, any shape will do.
        return x
    if x.ndim != len(declared.shape):
        raise InvalidArgument(f"Invalid rank for input: {declared.name} Got: {x.ndim} Expected: {len(declared.shape)}")
    for axis, (got, expected) in enumerate(zip(x.shape, declared.shape, strict=True)):
        if isinstance(expected, int) and got != expected:
            raise InvalidArgument(
                f"Got invalid dimensions for input: {declared.name} at index: {axis} Got: {got} Expected: {expected}"
            )
    return x


def _as_array(declared: Declared, value: Any) -> Any:
    """A list takes the declared type."""
    try:
        array = np.asarray(value, declared.dtype if isinstance(value, list | tuple | int | float) else None)
    except (OverflowError, TypeError, ValueError) as error:
        raise RuntimeError(f"input '{declared.name}' cannot be made a {declared.type}: {error}") from None
    return array.astype(object) if array.dtype.kind in "STU" else dense(array)
