"""Arrays in a GPU's memory, for callers that have no PyTorch. All copies wait for the default stream."""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

if TYPE_CHECKING:
    from tilecast.runtime.arrays import Array
    from tilecast.runtime.gpu.device import Device, Owned


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """It is dense and row-major."""

    device: Device
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: Owned | None = None  # None if the memory is the caller's.

    @classmethod
    def empty(cls, device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Self:
        with device.current():
            memory = device.allocate(max(math.prod(shape) * dtype.itemsize, 1))
        return cls(device, memory.handle, shape, dtype, memory)

    @classmethod
    def copy_of(cls, array: Array, device: Device) -> Self:
        copy = cls.empty(device, array.shape, array.dtype)
        copy[...] = array
        return copy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def tobytes(self) -> bytes:
        return np.asarray(self).tobytes()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.empty(self.shape, self.dtype)
        if self.size:
            with self.device.current():
                self.device.download(array, self.address, 0)
                self.device.synchronize(0)
        return np.asarray(array, dtype)

    def __setitem__(self, whole: EllipsisType, values: Any) -> None:
        array = np.asarray(values, order="C")
        assert (array.shape, array.dtype) == (self.shape, self.dtype)
        if self.size:
            with self.device.current():
                self.device.upload(self.address, array, 0)
                self.device.synchronize(0)
