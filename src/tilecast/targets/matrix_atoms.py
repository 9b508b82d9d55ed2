"""The matrix instructions of GPUs. With each, a wave adds A[m, k] times B[n, k] to C[m, n].

AMD's instructions are described with their operands swapped, which transposes C. On every chip a lane then holds
runs of C along n, as results are stored and as attention's second product wants them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tilecast.support.dtypes import BF16, F16, F32, I8, I32, TF32, DType
from tilecast.targets.atoms import Atom
from tilecast.targets.gpu import Gpu
from tilecast.targets.layouts import Layout, along, repeated
from tilecast.targets.sparse_mma import BITS, VARIANTS

ROWS = 0
COLUMNS = 1
METADATA_DEPTH = 64  # One word of each lane says which elements of 16 rows are kept, over this much of k.


@dataclass(frozen=True, repr=False)
class MatrixAtom(Atom):
    """Without an intrinsic, lanes do their own multiply-adds."""

    a: Layout
    b: Layout
    c: Layout
    repeats: int = 1  # Of the intrinsic, each time on the next part of every lane's operands.
    metadata: Layout | None = None  # For a 2:4 sparse A: the row, and the group of four, of each nibble.
    waves: int = 1  # How many issue it together. Several lie along m, and take all of their n at once.
    memory: Literal["registers", "shared"] = "registers"  # Where it reads B, and A unless that is in registers.
    is_awaited: bool = False  # Whether it runs on after it is issued, until a wait for it.

    @property
    def operand(self) -> DType:
        return self.operands[0]

    @property
    def reads_shared(self) -> bool:
        return self.memory == "shared"


@dataclass(frozen=True)
class MatrixDescriptor:
    """How `wgmma` finds an operand in shared memory, apart from its address. Distances are in bytes."""

    swizzle: int
    leading: int
    stride: int
    is_transposed: bool


_PTX_TYPES = {F16: "f16", BF16: "bf16", TF32: "tf32", I8: "s8"}
_QUADS = along(ROWS, 8)  # Lane 4g + t holds part of row g.
_NVIDIA_C = Layout(((0, 1), (8, 0)), (*along(COLUMNS, 4, 2), *_QUADS))
_NVIDIA_METADATA = {
    16: Layout((*along(COLUMNS, 4), (8, 0)), (*along(COLUMNS, 4, 4), *_QUADS)),
    8: Layout(along(COLUMNS, 8), ((8, 0), (0, 8), *_QUADS)),
}


def _nvidia() -> Iterator[MatrixAtom]:
    for dtype, ptx in _PTX_TYPES.items():
        packed = 32 // dtype.bits
        total = I32 if dtype is I8 else F32
        k = 8 * packed
        word = along(COLUMNS, packed)
        lanes = (*along(COLUMNS, 4, packed), *_QUADS)
        a, b = Layout((*word, (8, 0), (0, k // 2)), lanes), Layout((*word, (0, k // 2)), lanes)
        intrinsic = f"llvm.nvvm.mma.m16n8k{k}.row.col.{'f32.f32' if dtype is F16 else ptx}"
        name = f"mma.m16n8k{k}.{ptx}"
        atoms = [MatrixAtom(name, "mma", (16, 8, k), (dtype, dtype), total, intrinsic, a, b, _NVIDIA_C)]
        if dtype is not TF32:
            wanted = 2 * k, ptx, ptx, "s32" if dtype is I8 else "f32", True, False
            variant = next(v for v in VARIANTS if (v.k, v.a, v.b, v.total, v.is_ordered, v.saturates) == wanted)
            atoms.append(
                replace(
                    atoms[0],
                    name=f"mma.sp.m16n8k{variant.k}.{ptx}",
                    shape=(16, 8, variant.k),
                    b=b.extended([(0, k)]),
                    intrinsic=variant.intrinsic,
                    metadata=_NVIDIA_METADATA[BITS[ptx]],
                )
            )
        for atom in atoms:
            types = f"{'s32' if dtype is I8 else 'f32'}.{ptx}.{ptx}"
            name = "wg" + atom.name.replace("m16n8", "")
            yield replace(atom, name=name, feature="wgmma", intrinsic=types, waves=4, memory="shared", is_awaited=True)
            yield atom


def _mfma(feature: str, spelling: str, side: int, k: int, dtype: DType) -> MatrixAtom:
    """One that takes less than 16 bytes of a lane is repeated, so that reads of LDS are wide and free of conflicts."""
    groups = 64 // side
    run = 16 // dtype.bytes
    operand = Layout(along(COLUMNS, run), (*along(ROWS, side), *along(COLUMNS, groups, run)))
    runs = (*along(COLUMNS, 4), *along(COLUMNS, side // (4 * groups), 4 * groups))
    c = Layout(runs, (*along(ROWS, side), *along(COLUMNS, groups, 4)))
    name = f"mfma.{side}x{side}x{k}.{dtype}"
    shape = (side, side, groups * run)
    total = I32 if dtype is I8 else F32
    intrinsic = f"llvm.amdgcn.mfma.{spelling}"
    return MatrixAtom(name, feature, shape, (dtype, dtype), total, intrinsic, operand, operand, c, groups * run // k)


def _wmma(feature: str, dtype: DType, is_replicated: bool) -> MatrixAtom:
    if is_replicated:  # Both halves of the wave hold all of k.
        operand = Layout(along(COLUMNS, 16), (*along(ROWS, 16), *repeated(2)))
        c = Layout(along(COLUMNS, 8, 2), (*along(ROWS, 16), (0, 1)))
    else:
        operand = c = Layout(along(COLUMNS, 8), (*along(ROWS, 16), (0, 8)))
    total = I32 if dtype is I8 else F32
    intrinsic = f"llvm.amdgcn.wmma.{total}.16x16x16.{'iu8' if dtype is I8 else dtype}"
    return MatrixAtom(
        f"wmma.16x16x16.{dtype}", feature, (16, 16, 16), (dtype, dtype), total, intrinsic, operand, operand, c
    )


# Of those that fit, the first is the default.
MATRIX_ATOMS = (
    *_nvidia(),
    _mfma("mfma_deep", "f32.16x16x32.f16", 16, 32, F16),
    _mfma("mfma_deep", "f32.16x16x32.bf16", 16, 32, BF16),
    _mfma("mfma_deep", "f32.32x32x16.f16", 32, 16, F16),
    _mfma("mfma_deep", "f32.32x32x16.bf16", 32, 16, BF16),
    _mfma("mfma_deep", "i32.16x16x64.i8", 16, 64, I8),
    _mfma("mfma", "f32.16x16x16f16", 16, 16, F16),
    _mfma("mfma", "f32.16x16x16bf16.1k", 16, 16, BF16),
    _mfma("mfma", "f32.16x16x4f32", 16, 4, F32),
    _mfma("mfma_int8_k32", "i32.16x16x32.i8", 16, 32, I8),
    _mfma("mfma_int8_k16", "i32.16x16x16i8", 16, 16, I8),
    *(_wmma("wmma_replicated", dtype, is_replicated=True) for dtype in (F16, BF16, I8)),
    *(_wmma("wmma", dtype, is_replicated=False) for dtype in (F16, BF16, I8)),
)


def matrix_atoms(gpu: Gpu, operand: DType, total: DType, is_sparse: bool = False) -> list[MatrixAtom]:
    fitting = (atom for atom in MATRIX_ATOMS if gpu.has(atom.feature))
    return [x for x in fitting if (x.operand, x.total, x.metadata is not None) == (operand, total, is_sparse)]


def multiply_adds(gpu: Gpu, dtype: DType) -> MatrixAtom:
    """Plain arithmetic, for any type, in the form of an instruction: each lane does 4 by 4 by 4."""
    down = gpu.wave // 8
    block = (*along(COLUMNS, 4), *along(ROWS, 4))
    a = Layout(block, (*repeated(8), *along(ROWS, down, 4)))
    b = Layout(block, (*along(ROWS, 8, 4), *repeated(down)))
    c = Layout(block, (*along(COLUMNS, 8, 4), *along(ROWS, down, 4)))
    return MatrixAtom(f"multiply-add.{dtype}", "", (4 * down, 32, 4), (dtype, dtype), dtype, "", a, b, c)
