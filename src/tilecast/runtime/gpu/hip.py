"""AMD's GPUs, through ROCm's HIP library."""

import ctypes
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from ctypes.util import find_library
from pathlib import Path
from typing import Any

from tilecast.errors import DeviceError
from tilecast.runtime.arrays import Array
from tilecast.runtime.gpu.device import Device, KernelCode, Launch, Measurement, Owned, Parameters
from tilecast.runtime.gpu.symbol_table import with_symbol_table
from tilecast.runtime.machine import address_of, bytes_at

_OUT = POINTER(c_void_p)
_SIGNATURES = {
    "hipInit": [c_uint],
    "hipGetDeviceCount": [POINTER(c_int)],
    "hipGetDevice": [POINTER(c_int)],
    "hipSetDevice": [c_int],
    "hipDeviceGetName": [c_char_p, c_int, c_int],
    "hipDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "hipGetDeviceProperties": [c_char_p, c_int],
    "hipMalloc": [_OUT, c_size_t],
    "hipFree": [c_void_p],
    "hipHostMalloc": [_OUT, c_size_t, c_uint],
    "hipHostFree": [c_void_p],
    "hipMemcpyWithStream": [c_void_p, c_void_p, c_size_t, c_int, c_void_p],
    "hipModuleLoadData": [_OUT, c_char_p],
    "hipModuleGetFunction": [_OUT, c_void_p, c_char_p],
    "hipModuleUnload": [c_void_p],
    "hipModuleLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "hipStreamSynchronize": [c_void_p],
    "hipStreamQuery": [c_void_p],
    "hipStreamIsCapturing": [c_void_p, POINTER(c_int)],
    "hipDeviceSynchronize": [],
    "hipEventCreate": [_OUT],
    "hipEventDestroy": [c_void_p],
    "hipEventRecord": [c_void_p, c_void_p],
    "hipEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
}
_NOT_READY = 600
_ADVICE = {2: "the GPU is out of memory", 100: "there is no AMD GPU"}
_TO_DEVICE = 1
_TO_HOST = 2
_COMPUTE_UNITS = 63
_MAPPED_AND_COHERENT = 0x40000002
_PROPERTIES_BYTES = 8192  # Several times what any version of the record takes.


class _Library:
    def __init__(self) -> None:
        installed = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", "libamdhip64.so")
        # If PyTorch has loaded a copy, that one holds its tensors.
        loaded = re.search(r"/\S*libamdhip64\.so\S*", Path("/proc/self/maps").read_text())
        if loaded:
            path: str | None = loaded[0]
        elif installed.exists():
            path = str(installed)
        else:
            path = find_library("amdhip64")
        try:
            self.raw = ctypes.CDLL(path or installed.name)
            for name, parameters in _SIGNATURES.items():
                getattr(self.raw, name).argtypes = parameters
        except (OSError, AttributeError) as error:
            advice = "set ROCM_PATH if it is installed, or use device='emulator'"
            raise DeviceError(
                f"there is no AMD GPU that can be used, since HIP is missing ({error}); {advice}"
            ) from None
        self.raw.hipGetErrorName.restype = c_char_p

    def call(self, name: str, *args: Any) -> None:
        if status := getattr(self.raw, name)(*args):
            cause = self.raw.hipGetErrorName(status).decode()
            raise DeviceError(f"{_ADVICE.get(status, 'the GPU failed')}: {name} gave {cause}")

    def result(self, kind: Any, name: str, *args: Any) -> Any:
        """Of a function whose first parameter is for that."""
        value = kind()
        self.call(name, byref(value), *args)
        return value.value


def open_device(number: int) -> Device:
    library = _Library()
    library.call("hipInit", 0)
    if number >= (count := library.result(c_int, "hipGetDeviceCount")):
        raise DeviceError(f"there is no device hip:{number}; this machine has {count} AMD GPUs")
    return HipDevice(library, number)


class HipDevice(Device):
    def __init__(self, library: _Library, number: int) -> None:
        self._hip = library
        self.number = number
        name, properties = (ctypes.create_string_buffer(_PROPERTIES_BYTES) for _ in range(2))
        library.call("hipDeviceGetName", name, len(name), number)
        library.call("hipGetDeviceProperties", properties, number)
        # The record's layout differs between versions of ROCm, but one of its strings is always the chip.
        chip = re.search(rb"gfx[0-9a-f]{3,}(?=[:\0])", properties.raw)
        self.name = name.value.decode()
        self.chip = chip[0].decode() if chip else "chip that HIP does not name"
        self.units = library.result(c_int, "hipDeviceGetAttribute", _COMPUTE_UNITS, number)
        if re.fullmatch(r"gfx\w{4}", self.chip):  # From gfx10 on HIP counts workgroup processors, of two units each.
            self.units *= 2

    @contextmanager
    def current(self) -> Iterator[None]:
        before = self._hip.result(c_int, "hipGetDevice")
        self._hip.call("hipSetDevice", self.number)
        try:
            yield
        finally:
            self._hip.call("hipSetDevice", before)

    def _own(self, release: Callable[[Any], object], name: str, *args: Any) -> Owned:
        return Owned(self._hip.result(c_void_p, name, *args), release)

    def allocate(self, size: int) -> Owned:
        return self._own(self._hip.raw.hipFree, "hipMalloc", max(size, 16))

    def allocate_mapped(self, size: int) -> tuple[Owned, Array]:
        owned = self._own(self._hip.raw.hipHostFree, "hipHostMalloc", size, _MAPPED_AND_COHERENT)
        return owned, bytes_at(owned.handle, size)

    def upload(self, address: int, array: Array, stream: int) -> None:
        self._hip.call("hipMemcpyWithStream", address, address_of(array), array.nbytes, _TO_DEVICE, stream)

    def download(self, array: Array, address: int, stream: int) -> None:
        self._hip.call("hipMemcpyWithStream", address_of(array), address, array.nbytes, _TO_HOST, stream)

    def load(self, code: KernelCode) -> tuple[int, Owned]:
        module = self._own(self._unload, "hipModuleLoadData", with_symbol_table(code.binary))
        return self._hip.result(c_void_p, "hipModuleGetFunction", module.handle, code.name.encode()), module

    def _unload(self, module: int) -> None:
        self._hip.raw.hipDeviceSynchronize()  # Its kernels may still be running.
        self._hip.raw.hipModuleUnload(module)

    def launch(self, launch: Launch, stream: int) -> None:
        geometry = (launch.blocks, 1, 1, launch.code.threads, 1, 1)
        parameters = Parameters(launch.words)
        self._hip.call("hipModuleLaunchKernel", launch.loaded[0], *geometry, 0, stream, parameters.address, None)

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        if stream:
            self._hip.call("hipStreamIsCapturing", stream, byref(status))
        return bool(status.value)

    def synchronize(self, stream: int) -> None:
        self._hip.call("hipStreamSynchronize", stream)

    def is_idle(self, stream: int) -> bool:
        if self._hip.raw.hipStreamQuery(stream) == _NOT_READY:
            return False
        self.synchronize(stream)
        return True

    def measure(self, launch: Launch, stream: int) -> Measurement:
        start, end = (self._own(self._hip.raw.hipEventDestroy, "hipEventCreate") for _ in range(2))
        self._hip.call("hipEventRecord", start.handle, stream)
        self.launch(launch, stream)
        self._hip.call("hipEventRecord", end.handle, stream)
        self.synchronize(stream)
        return Measurement(self._hip.result(c_float, "hipEventElapsedTime", start.handle, end.handle) / 1e3)
