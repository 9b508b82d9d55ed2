"""Atoms: instructions that add A[m, k] times B[n, k] to C[m, n]. These are the CPUs'; `matrix_atoms` has the GPUs'."""

from dataclasses import dataclass, field

from tilecast.support.dtypes import BF16, F32, I8, I16, I32, U8, DType
from tilecast.targets.cpu import Cpu

TILE_ROWS = 16  # Each has as many words of 32 bits.


@dataclass(frozen=True, repr=False)
class Atom:
    name: str
    feature: str  # What a chip needs to have it.
    shape: tuple[int, int, int]  # m, n and k.
    operands: tuple[DType, DType]
    total: DType
    intrinsic: str
    adds: bool = field(default=True, kw_only=True)  # If not, it takes no C, and a second instruction adds to that.
    # If so, it sums pairs of terms in 16 bits that saturate, and this intrinsic then sums those pairs.
    then: str = field(default="", kw_only=True)
    in_tiles: bool = field(default=False, kw_only=True)  # Whether its operands are AMX's tiles, and not vectors.

    @property
    def depth(self) -> int:
        return self.shape[2]

    @property
    def group(self) -> int:
        """The terms of a sum that lie side by side in B."""
        return self.depth // TILE_ROWS if self.in_tiles else self.depth

    def __repr__(self) -> str:
        return self.name


_BYTES_512 = "x86.avx512.pmaddubs.w.512"
# An intrinsic takes C, A and B, each row-major in one register. Where m is 1, A's row fills its register in copies.
# Of those that fit, the first is the default.
CPU_ATOMS = (
    Atom("tdpbf16ps", "amx-bf16", (16, 16, 32), (BF16, BF16), F32, "x86.tdpbf16ps.internal", in_tiles=True),
    Atom("tdpbusd", "amx-int8", (16, 16, 64), (U8, I8), I32, "x86.tdpbusd.internal", in_tiles=True),
    Atom("tdpbsud", "amx-int8", (16, 16, 64), (I8, U8), I32, "x86.tdpbsud.internal", in_tiles=True),
    Atom("vdpbf16ps", "avx512bf16", (1, 16, 2), (BF16, BF16), F32, "x86.avx512bf16.dpbf16ps.512"),
    Atom("vpdpbusd", "avx512vnni", (1, 16, 4), (U8, I8), I32, "x86.avx512.vpdpbusd.512"),
    Atom("vpdpbusd", "avxvnni", (1, 8, 4), (U8, I8), I32, "x86.avx512.vpdpbusd.256"),
    Atom("vpmaddubsw", "avx512bw", (1, 16, 4), (U8, I8), I32, _BYTES_512, adds=False, then="x86.avx512.pmaddw.d.512"),
    Atom("vpmaddubsw", "avx2", (1, 8, 4), (U8, I8), I32, "x86.avx2.pmadd.ub.sw", adds=False, then="x86.avx2.pmadd.wd"),
    # Bytes are widened to 16 bits for these.
    Atom("vpmaddwd", "avx2", (1, 8, 2), (I16, I8), I32, "x86.avx2.pmadd.wd", adds=False),
    Atom("pmaddwd", "sse4.2", (1, 4, 2), (I16, I8), I32, "x86.sse2.pmadd.wd", adds=False),
    Atom("bfdot", "bf16", (1, 4, 2), (BF16, BF16), F32, "aarch64.neon.bfdot"),
    Atom("smmla", "i8mm", (2, 2, 8), (I8, I8), I32, "aarch64.neon.smmla"),
    Atom("sdot", "dotprod", (1, 4, 4), (I8, I8), I32, "aarch64.neon.sdot"),
)


def cpu_atoms(cpu: Cpu, a: DType, b: DType, total: DType) -> list[Atom]:
    """The instructions for operands of these types. Two vectors can change places, but a tile of A is not like B's."""

    def fits(atom: Atom) -> bool:
        if atom.in_tiles:
            return atom.operands == (a, b)
        return set(atom.operands) == {a, b} and atom.shape[0] * atom.shape[1] == cpu.lanes(total)

    present = (atom for atom in CPU_ATOMS if atom.feature in cpu.features and atom.name not in cpu.slow_atoms)
    return [atom for atom in present if atom.total is total and fits(atom)]
