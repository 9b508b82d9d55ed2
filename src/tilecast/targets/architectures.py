"""The instruction sets of CPUs: what LLVM needs to know of each, whatever the chip."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Architecture:
    name: str  # As `uname -m` and LLVM spell it.
    base_cpu: str  # LLVM's name for a CPU with no optional features.
    assumed: tuple[str, ...]  # The features that every Linux system has, so that nothing checks for them.
    pause: str  # The LLVM instruction for a turn of a spin loop.
    code_alignment: int = 64  # Linked code may move by any multiple of this.

    def __repr__(self) -> str:
        return self.name


X86_64 = Architecture("x86_64", "x86-64", (), "call void @llvm.x86.sse2.pause()")
# `yield` takes no time on most cores, and `isb` about as long as x86's `pause`. `adrp` counts in pages of 4 KiB.
AARCH64 = Architecture("aarch64", "generic", (), "call void @llvm.aarch64.isb(i32 15)", 4096)
# Its `pause` is spelled as a fence, so cores without the extension run it too.
RISCV64 = Architecture(
    "riscv64", "generic-rv64", ("m", "a", "f", "d", "c", "zihintpause"), "call void @llvm.riscv.pause()"
)
ARCHITECTURES = {architecture.name: architecture for architecture in (X86_64, AARCH64, RISCV64)}
