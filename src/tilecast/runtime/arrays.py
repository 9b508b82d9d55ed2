"""Callers' arrays, of whatever library, as NumPy arrays and back."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilecast.errors import InputError
from tilecast.runtime.abi import ALIGNMENT
from tilecast.runtime.device_arrays import DeviceArray
from tilecast.runtime.dlpack import from_dlpack
from tilecast.runtime.memory import require_memory
from tilecast.support.dtypes import BF16

Array = NDArray[Any]

_SMALLEST_ALIGNED = 2**16  # Elements.
_USER_DEFINED = 2  # What `isbuiltin` is for the types of ml_dtypes.


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")  # Whoever holds a tensor has imported it.
    return torch is not None and isinstance(value, torch.Tensor)


def torch_to_numpy(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    tensor = tensor.detach().resolve_neg().resolve_conj()
    array: Array = (
        tensor.view(torch.int16).numpy().view(BF16.numpy) if tensor.dtype is torch.bfloat16 else tensor.numpy()
    )
    return array


def numpy_to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.isbuiltin != _USER_DEFINED:
        return torch.from_numpy(array)
    if not hasattr(torch, array.dtype.name):
        raise InputError(f"a result is of type {array.dtype}, which torch lacks; pass NumPy arrays")
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def to_numpy(value: Any, name: str, may_copy: bool = False) -> Array:
    """With `may_copy`, an array on another device is brought over."""
    if isinstance(value, np.ndarray | np.generic | DeviceArray):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise InputError(f"input '{name}' must be an array or a tensor, but is of type {type(value).__name__}")
    try:
        return torch_to_numpy(value) if is_torch(value) else from_dlpack(value, may_copy)
    except (TypeError, RuntimeError, BufferError) as error:
        raise InputError(f"input '{name}' cannot be read from the CPU: {error}") from None


def dense(array: Array) -> Array:
    """The array as generated code reads it: row-major, aligned and in this machine's byte order. It may be a copy."""
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        require_memory(array.nbytes)
    return np.require(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), ["C", "A"])


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    require_memory(size := math.prod(shape) * dtype.itemsize)
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def allocator_for(shape: tuple[int, ...]) -> Callable[..., Array]:
    """Aligning a result takes two microseconds, which a large one wins back in stores that split no cache lines."""
    return _aligned_empty if math.prod(shape) >= _SMALLEST_ALIGNED else np.empty


def converter_to_kind_of(value: Any) -> Callable[[Array], Any] | None:
    """How to make results of the same library as `value`, if that is not NumPy."""
    if is_torch(value):
        return numpy_to_torch
    if isinstance(value, np.ndarray | np.generic) or not hasattr(value, "__array_namespace__"):
        return None
    convert: Callable[[Array], Any] = value.__array_namespace__().asarray
    return convert
