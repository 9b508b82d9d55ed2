"""The emulator as a device. Everything happens at once, so streams mean nothing."""

import time

import numpy as np

from tilecast import emulator
from tilecast.emulator.memory import GlobalMemory
from tilecast.runtime.arrays import Array
from tilecast.runtime.gpu.device import Device, KernelCode, Launch, Measurement, Owned


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


class EmulatedDevice(Device):
    name = "emulator"
    units = 12  # Few enough that blocks loop over their tasks, as they do on large problems.

    def __init__(self, chip: str) -> None:
        self.chip = chip
        self.memory = GlobalMemory()

    def allocate(self, size: int) -> Owned:
        return Owned(self.memory.allocate(size), self.memory.free)

    def allocate_mapped(self, size: int) -> tuple[Owned, Array]:
        owned = self.allocate(size)
        return owned, self.memory.view(owned.handle, size)

    def upload(self, address: int, array: Array, stream: int) -> None:
        self.memory.view(address, array.nbytes)[:] = _bytes_of(array)

    def download(self, array: Array, address: int, stream: int) -> None:
        _bytes_of(array)[:] = self.memory.view(address, array.nbytes)

    def load(self, code: KernelCode) -> emulator.Kernel:
        return emulator.read_kernel(code.assembly.decode(), code.name)

    def launch(self, launch: Launch, stream: int) -> None:
        self._run(launch, counts_conflicts=False)

    def synchronize(self, stream: int) -> None:
        pass

    def is_idle(self, stream: int) -> bool:
        return True

    def measure(self, launch: Launch, stream: int) -> Measurement:
        start = time.perf_counter()
        conflicts = self._run(launch, counts_conflicts=True)
        return Measurement(time.perf_counter() - start, conflicts)

    def _run(self, launch: Launch, counts_conflicts: bool) -> int:
        further = 0 if launch.loaded.shared_bytes else launch.code.shared_bytes
        grid = emulator.Grid((launch.blocks, 1, 1), (launch.code.threads, 1, 1), further)
        return emulator.run(launch.loaded, grid, [*launch.words, *launch.maps], self.memory, counts_conflicts)
