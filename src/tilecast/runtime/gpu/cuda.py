"""NVIDIA's GPUs, through the driver's own bindings."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from tilecast.errors import DeviceError
from tilecast.runtime.arrays import Array
from tilecast.runtime.gpu.device import Device, KernelCode, Launch, Measurement, Owned, Parameters, Replay
from tilecast.runtime.machine import address_of, bytes_at
from tilecast.support.launch import TensorMap

_Result = driver.CUresult
_Attribute = driver.CUdevice_attribute
_SUCCESS = _Result.CUDA_SUCCESS
_NOT_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
_ADVICE = {
    _Result.CUDA_ERROR_NO_DEVICE: "there is no NVIDIA GPU",
    _Result.CUDA_ERROR_OUT_OF_MEMORY: "the GPU is out of memory",
    _Result.CUDA_ERROR_UNSUPPORTED_PTX_VERSION: "NVIDIA's driver is too old for this module",
}
_TIMED_REPEATS = 10
_ERROR_LOG_BYTES = 4096


def _checked(function: Callable[..., Any], *args: Any) -> Any:
    """Call the driver, and return its first result."""
    status, *results = function(*args)
    if status != _SUCCESS:
        raise DeviceError(f"{_ADVICE.get(status, 'the GPU failed')}: {function.__name__} gave {status.name}")
    return results[0] if results else None


def open_device(number: int) -> Device:
    try:
        _checked(driver.cuInit, 0)
    except (RuntimeError, OSError):  # The bindings could not load the library.
        raise DeviceError("there is no NVIDIA driver on this machine; device='emulator' runs without one") from None
    if number >= (count := _checked(driver.cuDeviceGetCount)):
        raise DeviceError(f"there is no device cuda:{number}; this machine has {count} NVIDIA GPUs")
    return CudaDevice(number)


def encoded(described: TensorMap) -> bytes:
    line = described.box[0] * described.item_bytes
    tensor_map = _checked(
        driver.cuTensorMapEncodeTiled,
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * described.item_bytes}"),
        len(described.extents),
        described.address,
        *([driver.cuuint64_t(x) for x in part] for part in (described.extents, described.strides)),
        *([driver.cuuint32_t(x) for x in part] for part in (described.box, [1] * len(described.box))),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{line}B' if described.is_swizzled else 'NONE'}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(tensor_map.getPtr(), TensorMap.BYTES)


def _parameters(launch: Launch) -> Parameters:
    return Parameters(launch.words, list(map(encoded, launch.maps)))


def _with_geometry(record: Any, launch: Launch) -> Any:
    record.gridDimX = launch.blocks
    record.gridDimY = 1
    record.gridDimZ = 1
    record.blockDimX = launch.code.threads
    record.blockDimY = 1
    record.blockDimZ = 1
    record.sharedMemBytes = launch.code.shared_bytes
    return record


class CudaDevice(Device):
    def __init__(self, number: int) -> None:
        device = _checked(driver.cuDeviceGet, number)
        major, minor, self.units = (
            _checked(driver.cuDeviceGetAttribute, getattr(_Attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        self.number = number
        self.chip = f"sm_{major}{minor}"
        most_shared = _Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        self._shared_bytes = _checked(driver.cuDeviceGetAttribute, most_shared, device)
        self.name = _checked(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        self._context = _checked(driver.cuDevicePrimaryCtxRetain, device)  # The one that PyTorch uses too.

    def can_run(self, chip: str) -> bool:
        """A chip takes the PTX of any earlier one, unless that has a suffix."""
        return (
            chip[:-1] == self.chip if chip.endswith("a") else chip[:3] == "sm_" and int(chip[3:]) <= int(self.chip[3:])
        )

    @contextmanager
    def current(self) -> Iterator[None]:
        _checked(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def own(self, handle: Any, release: Callable[[Any], object]) -> Owned:
        def release_here(handle: Any) -> None:
            driver.cuCtxPushCurrent(self._context)  # Unchecked: after a failure nothing can be given back.
            release(handle)
            driver.cuCtxPopCurrent()

        return Owned(handle, release_here)

    def allocate(self, size: int) -> Owned:
        return self.own(int(_checked(driver.cuMemAlloc, max(size, 16))), driver.cuMemFree)

    def allocate_mapped(self, size: int) -> tuple[Owned, Array]:
        address = _checked(driver.cuMemHostAlloc, size, driver.CU_MEMHOSTALLOC_DEVICEMAP)
        return self.own(address, driver.cuMemFreeHost), bytes_at(address, size)

    def upload(self, address: int, array: Array, stream: int) -> None:
        if array.nbytes:
            _checked(driver.cuMemcpyHtoDAsync, address, address_of(array), array.nbytes, stream)

    def download(self, array: Array, address: int, stream: int) -> None:
        if array.nbytes:
            _checked(driver.cuMemcpyDtoHAsync, address_of(array), address, array.nbytes, stream)

    def load(self, code: KernelCode) -> tuple[Any, Owned]:
        if code.shared_bytes > self._shared_bytes:
            raise DeviceError(
                f"{code.name} needs {code.shared_bytes} bytes of shared memory, but this {self.chip} has "
                f"{self._shared_bytes}; compile the model for it, with target='cuda'"
            )
        log = bytearray(_ERROR_LOG_BYTES)
        option = driver.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            handle = _checked(driver.cuModuleLoadDataEx, code.assembly + b"\0", 2, options, [log, len(log)])
        except DeviceError as error:
            raise DeviceError(f"{code.name}: {error} {log.rstrip(bytes(1)).decode()}") from None
        module = self.own(handle, self._unload)
        function = _checked(driver.cuModuleGetFunction, handle, code.name.encode())
        # Kernels that all want the same split between L1 and shared memory can overlap.
        for name, value in (
            ("MAX_DYNAMIC_SHARED_SIZE_BYTES", code.shared_bytes),
            ("PREFERRED_SHARED_MEMORY_CARVEOUT", 100),
        ):
            attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            _checked(driver.cuFuncSetAttribute, function, attribute, value)
        return function, module

    @staticmethod
    def _unload(module: Any) -> None:
        driver.cuCtxSynchronize()  # Its kernels may still be running.
        driver.cuModuleUnload(module)

    def launch(self, launch: Launch, stream: int) -> None:
        config = _with_geometry(driver.CUlaunchConfig(), launch)
        parameters = _parameters(launch)
        config.hStream = stream
        if launch.code.is_dependent_launch:
            early = driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs = [early]
            config.numAttrs = 1
        _checked(driver.cuLaunchKernelEx, config, launch.loaded[0], parameters.address, 0)

    def replay(self, launches: list[Launch]) -> Replay:
        return _GraphReplay(self, launches)

    def is_capturing(self, stream: int) -> bool:
        return bool(stream) and bool(_checked(driver.cuStreamIsCapturing, stream) != _NOT_CAPTURING)

    def synchronize(self, stream: int) -> None:
        _checked(driver.cuStreamSynchronize, stream)

    def is_idle(self, stream: int) -> bool:
        if driver.cuStreamQuery(stream)[0] == _Result.CUDA_ERROR_NOT_READY:
            return False
        self.synchronize(stream)
        return True

    def measure(self, launch: Launch, stream: int) -> Measurement:
        """In a graph, since most kernels take less time than Python takes to launch them."""
        graph = _Graph(self, [launch] * _TIMED_REPEATS)
        start, end = (self.own(_checked(driver.cuEventCreate, 0), driver.cuEventDestroy) for _ in range(2))
        for event in (start, end):
            graph.run(stream)
            _checked(driver.cuEventRecord, event.handle, stream)
        self.synchronize(stream)
        return Measurement(_checked(driver.cuEventElapsedTime, start.handle, end.handle) / 1e3 / _TIMED_REPEATS)


class _Graph:
    def __init__(self, device: CudaDevice, launches: Iterable[Launch]) -> None:
        stream = _checked(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        _checked(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        self._nodes = []
        try:
            for launch in launches:
                device.launch(launch, int(stream))
                self._nodes.append(int(driver.cuStreamGetCaptureInfo(stream)[4][0]))
        finally:
            graph = driver.cuStreamEndCapture(stream)[1]
            driver.cuStreamDestroy(stream)
        self._graph = device.own(graph, driver.cuGraphDestroy)
        self._runnable = device.own(_checked(driver.cuGraphInstantiate, graph, 0), driver.cuGraphExecDestroy)

    def update(self, number: int, launch: Launch) -> None:
        node = _with_geometry(driver.CUDA_KERNEL_NODE_PARAMS(), launch)
        parameters = _parameters(launch)
        node.func = launch.loaded[0]
        node.kernelParams = parameters.address
        _checked(driver.cuGraphExecKernelNodeSetParams, self._runnable.handle, self._nodes[number], node)

    def run(self, stream: int) -> None:
        _checked(driver.cuGraphLaunch, self._runnable.handle, stream)


class _GraphReplay(Replay):
    """A shape that comes only once is not worth a graph, so that is made at the second run."""

    device: CudaDevice
    _graph: _Graph | None = None
    _has_run = False

    def update(self, changed: Iterable[tuple[int, Launch]]) -> None:
        for number, launch in changed:
            self.launches[number] = launch
            if self._graph:
                self._graph.update(number, launch)

    def run(self, stream: int) -> None:
        if self._graph is None and self._has_run and len(self.launches) > 0:
            self._graph = _Graph(self.device, self.launches)
        self._has_run = True
        if self._graph is None:
            super().run(stream)
        else:
            self._graph.run(stream)
