"""Dot-product instructions. Each multiplies the narrow numbers in a 32-bit word by another's, and adds them up."""

from dataclasses import dataclass

from tilecast.support.dtypes import BF16, F32, I8, I32, U8, DType
from tilecast.targets.cpu import Cpu


@dataclass(frozen=True)
class Atom:
    name: str
    operands: tuple[DType, DType]
    total: DType
    feature: str
    intrinsic: str  # Takes the sums, then the operands.

    @property
    def group(self) -> int:
        """How many steps of a sum one instruction takes."""
        return 4 // self.operands[0].bytes


ATOMS = (
    Atom("vdpbf16ps", (BF16, BF16), F32, "avx512bf16", "x86.avx512bf16.dpbf16ps.512"),
    Atom("vpdpbusd", (U8, I8), I32, "avx512vnni", "x86.avx512.vpdpbusd.512"),
    Atom("bfdot", (BF16, BF16), F32, "bf16", "aarch64.neon.bfdot"),
    Atom("sdot", (I8, I8), I32, "dotprod", "aarch64.neon.sdot"),
)


def find_atom(cpu: Cpu, a: DType, b: DType, total: DType) -> Atom | None:
    """The instruction for operands of these types, in either order."""
    fitting = (atom for atom in ATOMS if set(atom.operands) == {a, b} and atom.total is total)
    return next((atom for atom in fitting if atom.feature in cpu.features), None)
