"""An emulator of the assembly that is emitted for GPUs: PTX, and that of AMD's chips.

It runs many blocks side by side in NumPy, and is stricter than hardware. Memory starts poisoned, a transfer lands
only when it is waited for, and two waves may touch the same shared memory only if something orders them.
Instructions have the meaning that the manuals give them; nothing here uses the compiler's tables.
"""

from collections.abc import Sequence

from tilecast.emulator.machine import Kernel
from tilecast.emulator.memory import GlobalMemory
from tilecast.support.launch import Grid, TensorMap

__all__ = ["Grid", "Kernel", "read_kernel", "run"]

_LANES_AT_ONCE = 2**15
_SHARED_BYTES_AT_ONCE = 2**22


def read_kernel(assembly: str, name: str) -> Kernel:
    if ".amdgcn_target" in assembly:
        from tilecast.emulator.amd import read_amd

        return read_amd(assembly, name)
    from tilecast.emulator.ptx import read_ptx

    return read_ptx(assembly, name)


def run(
    kernel: Kernel,
    grid: Grid,
    arguments: Sequence[int | TensorMap] | bytes,
    memory: GlobalMemory,
    counts_conflicts: bool = False,
) -> int:
    """Returns the cycles that bank conflicts cost, if they are counted."""
    shared_bytes = grid.shared_bytes + kernel.shared_bytes
    at_once = min(_LANES_AT_ONCE // grid.thread_count, _SHARED_BYTES_AT_ONCE // max(shared_bytes, 1))
    at_once = max(at_once // kernel.cluster, 1) * kernel.cluster
    conflicts = 0
    for first in range(0, grid.block_count, at_once):
        machine = kernel.machine(kernel, grid, range(first, min(first + at_once, grid.block_count)), memory)
        machine.counts_conflicts = counts_conflicts
        machine.start(arguments)
        machine.run()
        conflicts += machine.conflicts
    return conflicts
