"""Lists of arrays and dicts, as the flat tensors that generated code takes and gives."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilecast.errors import InputError
from tilecast.runtime.arrays import Array, to_numpy
from tilecast.runtime.memory import require_memory
from tilecast.support import dtypes

if TYPE_CHECKING:
    from tilecast.runtime.manifest import Input

_FEWEST_ROWS_BY_COLUMN = 8


def _least_shape(entry: "Input") -> list[int]:
    return [extent if isinstance(extent, int) else 0 for extent in entry.shape]


def blank(entry: "Input") -> Array:
    """What stands in for an absent input."""
    return np.zeros(_least_shape(entry), dtypes.BY_NAME[entry.dtype].numpy)


def in_shape(codes: Array, entry: "Input") -> Array:
    """The later check of shapes would speak of integers, where the caller gave strings."""
    pairs = zip(entry.shape, codes.shape, strict=True)
    if codes.ndim != len(entry.shape) or any(isinstance(want, int) and want != have for want, have in pairs):
        wanted = ", ".join(str(extent if isinstance(extent, int) else extent.formula) for extent in entry.shape)
        raise InputError(f"input '{entry.name}' must be string[{wanted}], but is string{list(codes.shape)}")
    return codes


def as_list(value: Any, place: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise InputError(f"input '{place}' must be a list of arrays, but is of type {type(value).__name__}")
    return value


def padded(value: Any, entry: "Input", ragged: Sequence[int], place: str) -> list[Array]:
    """The arrays as the rows of one, and then their extents in each of the `ragged` dimensions."""
    arrays = [to_numpy(x, place, may_copy=True) for x in as_list(value, place)]
    dtype = dtypes.BY_NAME[entry.dtype].numpy
    shape = _least_shape(entry)[1:]
    for position, x in enumerate(arrays):
        fits = x.ndim == len(shape) and all(n in ragged or x.shape[n] == shape[n] for n in range(x.ndim))
        if not fits or x.dtype.name != dtype.name:
            wanted = ", ".join("?" if n in ragged else str(extent) for n, extent in enumerate(shape))
            raise InputError(f"input '{place}[{position}]' must be {dtype}[{wanted}], but is {x.dtype}{list(x.shape)}")
    extents = [np.array([x.shape[n] for x in arrays], np.int64) for n in ragged]
    for n, own in zip(ragged, extents, strict=True):
        shape[n] = int(own.max(initial=0))
    require_memory(int(np.prod([len(arrays), *shape, dtype.itemsize], dtype=object)))
    rows = np.zeros([len(arrays), *shape], dtype)
    for position, x in enumerate(arrays):
        rows[position, ...][tuple(map(slice, x.shape))] = x
    return [rows, *extents]


def unpadded(tensors: Sequence[Any], ragged: Sequence[int]) -> list[Any]:
    """The inverse, from the first of these tensors."""
    rows = tensors[0]
    window = [slice(None)] * (rows.ndim - 1)
    extents = [x.tolist() for x in tensors[1 : 1 + len(ragged)]]
    arrays = []
    for position in range(len(rows)):
        for n, own in zip(ragged, extents, strict=True):
            window[n] = slice(own[position])
        x = rows[position, *window, ...]
        arrays.append(x.copy() if ragged and isinstance(x, np.ndarray) else x)
    return arrays


def columns(value: Any, place: str) -> tuple[list[Any], list[Any]]:
    """A dict's keys in order, and their values. As in ONNX Runtime, it may come in a list of one."""
    if isinstance(value, list | tuple) and len(value) == 1:
        (value,) = value
    if not isinstance(value, Mapping):
        raise InputError(f"input '{place}' must be a dict, but is of type {type(value).__name__}")
    try:
        keys = sorted(value)
    except TypeError:
        raise InputError(f"the keys of input '{place}' must be of one type") from None
    return keys, [value[key] for key in keys]


def vector(numbers: list[Any], entry: "Input", place: str) -> Array:
    dtype = dtypes.BY_NAME[entry.dtype]
    try:
        return np.array(numbers or np.empty(0, dtype.numpy)).astype(dtype.numpy, casting="same_kind")
    except (TypeError, ValueError):
        raise InputError(f"input '{place}' must hold numbers of type {dtype.numpy_name}") from None


def zipper(keys: Sequence[Any], position: int) -> Callable[..., list[dict[Any, float]]]:
    """Makes a dict of each row of a result. As in ONNX Runtime, its keys are in order."""
    template: dict[Any, Any] = dict.fromkeys(sorted(keys))
    is_ordered = list(template) == keys

    def zipped(tensors: Sequence[Any], _: object) -> list[dict[Any, float]]:
        rows = tensors[position]
        if is_ordered and len(rows) < _FEWEST_ROWS_BY_COLUMN:
            return [dict(zip(keys, row)) for row in rows.tolist()]  # noqa: B905
        maps = list(map(dict.copy, [template] * len(rows)))  # This way is twice as fast.
        for key, column in zip(keys, rows.T.tolist(), strict=True):
            for each, value in zip(maps, column, strict=True):
                each[key] = value
        return maps

    return zipped
