"""`OrtValue`: a tensor in the host's memory or a GPU's, which runs read and write where it lies."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tilecast.errors import DeviceError
from tilecast.onnxruntime.providers import DRIVERS, get_available_providers
from tilecast.runtime.arrays import Array
from tilecast.runtime.device_arrays import DeviceArray
from tilecast.runtime.dlpack import from_dlpack
from tilecast.runtime.gpu import open_device
from tilecast.runtime.gpu.device import Device
from tilecast.runtime.machine import address_of, bytes_at
from tilecast.support.dtypes import BF16

# By their codes in onnx.proto. onnx has this table too, but takes longer to import than a warm start does.
_ELEMENTS: dict[int, tuple[str, np.dtype[Any]]] = {
    code: (name, np.dtype(dtype))
    for code, name, dtype in (
        (1, "float", np.float32),
        (2, "uint8", np.uint8),
        (3, "int8", np.int8),
        (4, "uint16", np.uint16),
        (5, "int16", np.int16),
        (6, "int32", np.int32),
        (7, "int64", np.int64),
        (8, "string", object),
        (9, "bool", np.bool_),
        (10, "float16", np.float16),
        (11, "double", np.float64),
        (12, "uint32", np.uint32),
        (13, "uint64", np.uint64),
        (14, "complex64", np.complex64),
        (15, "complex128", np.complex128),
        (16, "bfloat16", BF16.numpy),
    )
}
_CODES = {dtype: code for code, (_, dtype) in _ELEMENTS.items()}


def _dtype(element_type: Any) -> np.dtype[Any]:
    """From NumPy's type or ONNX's code."""
    code = element_type if isinstance(element_type, int) else _CODES.get(np.dtype(element_type))
    if code not in _ELEMENTS or _ELEMENTS[code][0] == "string":
        raise RuntimeError(f"an OrtValue cannot be made with elements of type {element_type}")
    return _ELEMENTS[code][1]


def spelled(dtype: np.dtype[Any]) -> str:
    return f"tensor({_ELEMENTS[_CODES[dtype]][0] if dtype in _CODES else dtype.name})"


def _gpu(device_type: str, device_id: int) -> Device | None:
    """ONNX Runtime calls AMD's GPUs "cuda" too."""
    if device_type.lower() == "cpu":
        return None
    drivers = [DRIVERS[name] for name in get_available_providers() if name in DRIVERS]
    if not drivers or device_type.lower() not in ("cuda", "gpu"):
        raise RuntimeError(f"this machine has no device of type '{device_type}' that Tilecast can use")
    try:
        return open_device(drivers[0], f"{drivers[0]}:{device_id}")
    except DeviceError as error:
        raise RuntimeError(error) from None


def at_address(device_type: str, device_id: int, element_type: Any, shape: Sequence[int], address: int) -> "OrtValue":
    """Memory that the caller owns."""
    dtype = _dtype(element_type)
    extents = tuple(map(int, shape))
    size = math.prod(extents) * dtype.itemsize
    if min(extents, default=0) < 0 or (size and not address):
        raise RuntimeError(f"no tensor of shape {list(extents)} can lie at the address {address}")
    if (gpu := _gpu(device_type, device_id)) is not None:
        return OrtValue(DeviceArray(gpu, address, extents, dtype))
    return OrtValue(np.ndarray(extents, dtype, bytes_at(address, size) if size else None))


class OrtValue:
    """`contents` is an array, a `DeviceArray`, or whatever else a run gave."""

    def __init__(self, contents: Any) -> None:
        self.contents = contents

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """On the CPU it shares the array's memory, if that is contiguous."""
        dense = np.require(array, _dtype(array.dtype.newbyteorder("=")), ["C", "A"])
        gpu = _gpu(device_type, device_id)
        return cls(dense if gpu is None else DeviceArray.copy_of(dense, gpu))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        return cls.ortvalue_from_numpy(data.view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        try:
            return cls.ortvalue_from_numpy(from_dlpack(data, may_copy=False))
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            raise RuntimeError(f"from_dlpack takes tensors on the CPU; bind others by their address: {error}") from None

    def has_value(self) -> bool:
        return self.contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self.contents, np.ndarray | DeviceArray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.contents, list) and all(isinstance(each, np.ndarray) for each in self.contents)

    def is_sparse_tensor(self) -> bool:
        return False

    @property
    def _tensor(self) -> Array | DeviceArray:
        if not isinstance(self.contents, np.ndarray | DeviceArray):
            raise RuntimeError("this OrtValue holds no tensor")
        return self.contents

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        return spelled(self._tensor.dtype)

    def element_type(self) -> int:
        return _CODES[self._tensor.dtype]

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.nbytes

    def device_name(self) -> str:
        return "cuda" if isinstance(self.contents, DeviceArray) else "cpu"

    def data_ptr(self) -> int:
        tensor = self._tensor
        return tensor.address if isinstance(tensor, DeviceArray) else address_of(tensor)

    def numpy(self) -> Array:
        return np.asarray(self._tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def update_inplace(self, data: "Array | OrtValue") -> None:
        tensor = self._tensor
        new = np.asarray(data)
        if new.size != tensor.size or new.dtype != tensor.dtype:
            raise RuntimeError(f"{new.size} values of {new.dtype} cannot replace {tensor.size} of {tensor.dtype}")
        tensor[...] = new.reshape(tensor.shape)
