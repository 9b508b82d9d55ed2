"""Whatever must happen exactly where it stands: calls, atomic accesses, barriers, copies and matrix instructions.

Each is declared here once. Its fields of type `Expr` or `Size`, and tuples of them, are its operands; the others are
known at compile time. Its base class says which chips have it. Names follow the makers' manuals.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Self

from msgspec import Struct, structs

from tilecast.ir.expr import Expr, Size, as_index
from tilecast.support.dtypes import INDEX, POINTER, U32, DType

if TYPE_CHECKING:
    from tilecast.targets.atoms import Atom
    from tilecast.targets.matrix_atoms import MatrixAtom, MatrixDescriptor

TILE_WORDS = 256  # A tile of AMX is a vector of so many lanes.
_OPERAND_TYPES = ("Expr", "Size", "tuple[Expr, ...]", "tuple[Size, ...]")


class Effect(Struct, frozen=True, eq=False):
    gives: ClassVar[DType | None] = None  # The type of its one new result, if that is always the same.

    @property
    def result(self) -> tuple[DType, int] | None:
        """The type and the lanes of its new result."""
        return (self.gives, 1) if self.gives else None

    @property
    def operands(self) -> list[Expr]:
        values = (getattr(self, name) for name, kind in type(self).__annotations__.items() if kind in _OPERAND_TYPES)
        return [as_index(x) for value in values for x in (value if isinstance(value, tuple) else [value])]

    def map(self, change: Callable[[Expr], Expr]) -> Self:
        """The same effect on other operands."""
        changed = {}
        for name, kind in type(self).__annotations__.items():
            if kind in _OPERAND_TYPES:
                value = getattr(self, name)
                is_several = isinstance(value, tuple)
                changed[name] = tuple(change(as_index(x)) for x in value) if is_several else change(as_index(value))
        return structs.replace(self, **changed)


class OnCpus(Effect, frozen=True): ...


class OnGpus(Effect, frozen=True): ...


class OnNvidia(Effect, frozen=True): ...


class OnAmd(Effect, frozen=True): ...


class Return(OnCpus, frozen=True):
    value: Size


class Call(OnCpus, frozen=True):
    gives = INDEX
    function: Expr
    arguments: tuple[Size, ...]


class Allocate(OnCpus, frozen=True):
    """Memory on the stack."""

    gives = POINTER
    size_bytes: int


class PointerTo(OnCpus, frozen=True):
    gives = POINTER
    address: Expr


class AddressOf(OnCpus, frozen=True):
    gives = INDEX
    pointer: Expr


class Prefetch(OnCpus, frozen=True):
    """Into the second cache."""

    pointer: Expr


class PrefetchNear(OnCpus, frozen=True):
    """Into the first."""

    pointer: Expr


class Pause(OnCpus, frozen=True):
    """A turn of a spin loop."""


class AtomicLoad(OnCpus, frozen=True):
    gives = INDEX
    pointer: Expr


class AtomicAdd(OnCpus, frozen=True):
    gives = INDEX
    pointer: Expr
    value: Size


class AtomicExchange(OnCpus, frozen=True):
    gives = INDEX
    pointer: Expr
    value: Size


class Instruction(OnCpus, frozen=True):
    """One that LLVM has no intrinsic for."""

    spelling: str
    constraints: str
    inputs: tuple[Expr, ...]


class LoadTile(OnCpus, frozen=True):
    pointer: Expr
    stride_bytes: Size

    @property
    def result(self) -> tuple[DType, int]:
        return U32, TILE_WORDS


class StoreTile(OnCpus, frozen=True):
    pointer: Expr
    stride_bytes: Size
    tile: Expr


class MultiplyTiles(OnCpus, frozen=True):
    atom: Atom
    c: Expr
    a: Expr
    b: Expr


class ThreadId(OnGpus, frozen=True):
    gives = INDEX


class BlockId(OnGpus, frozen=True):
    gives = INDEX


class Barrier(OnGpus, frozen=True): ...


class WaveBarrier(OnGpus, frozen=True): ...


class KeepOrder(OnGpus, frozen=True):
    """Keeps the scheduler from gathering loads from both sides, for which there are too few registers."""


class Uniform(OnGpus, frozen=True):
    """A value that is the same in all lanes, as one that the chip knows to be so."""

    gives = INDEX
    value: Expr


class Exchange(OnGpus, frozen=True):
    """The value of the lane whose number differs by an XOR with `distance`."""

    value: Expr
    distance: int

    @property
    def result(self) -> tuple[DType, int]:
        return self.value.dtype, 1


class Multiply(OnGpus, frozen=True):
    """`step` is along k, and chooses the part of the `metadata` that a sparse instruction reads."""

    atom: MatrixAtom
    step: int
    a: Expr
    b: Expr
    c: Expr
    metadata: tuple[Expr, ...]


class BlockCount(OnNvidia, frozen=True):
    gives = INDEX


class LaunchDependents(OnNvidia, frozen=True):
    """The next kernel may start."""


class GridDependencyWait(OnNvidia, frozen=True):
    """Until the kernel before this one has ended."""


class NamedBarrier(OnNvidia, frozen=True):
    number: Size
    threads: int


class NamedArrive(OnNvidia, frozen=True):
    number: Size
    threads: int


class ClusterArrive(OnNvidia, frozen=True): ...


class ClusterWait(OnNvidia, frozen=True): ...


class GrowRegisters(OnNvidia, frozen=True):
    count: int


class ShrinkRegisters(OnNvidia, frozen=True):
    count: int


class CopyAsync(OnNvidia, frozen=True):
    """Unless it `is_real`, it writes zeros."""

    destination: Expr
    source: Expr
    is_real: Expr
    size_bytes: int


class CommitCopies(OnNvidia, frozen=True): ...


class AwaitCopies(OnNvidia, frozen=True):
    in_flight: int


class MBarrierInit(OnNvidia, frozen=True):
    mbarrier: Expr
    arrivals: int


class FenceMBarrierInit(OnNvidia, frozen=True): ...


class MBarrierArrive(OnNvidia, frozen=True):
    mbarrier: Expr


class MBarrierArriveIn(OnNvidia, frozen=True):
    """At the mbarrier of another block of the cluster."""

    mbarrier: Expr
    block: Expr


class MBarrierArriveAfterCopies(OnNvidia, frozen=True):
    mbarrier: Expr


class MBarrierExpect(OnNvidia, frozen=True):
    mbarrier: Expr
    size_bytes: int


class MBarrierWait(OnNvidia, frozen=True):
    mbarrier: Expr
    parity: Expr


class ProxyFence(OnNvidia, frozen=True): ...


class PrefetchTensorMap(OnNvidia, frozen=True):
    tensor_map: Expr


class TmaLoad(OnNvidia, frozen=True):
    destination: Expr
    mbarrier: Expr
    tensor_map: Expr
    coordinates: tuple[Size, ...]
    receivers: int  # Blocks of the cluster.


class TmaStore(OnNvidia, frozen=True):
    source: Expr
    tensor_map: Expr
    coordinates: tuple[Size, ...]


class CommitStores(OnNvidia, frozen=True): ...


class AwaitStoreReads(OnNvidia, frozen=True):
    in_flight: int


class LoadMatrices(OnNvidia, frozen=True):
    address: Expr
    count: int
    is_transposed: bool

    @property
    def result(self) -> tuple[DType, int]:
        return U32, self.count


class StoreMatrices(OnNvidia, frozen=True):
    address: Expr
    words: Expr
    is_transposed: bool


class DescriptorBase(OnNvidia, frozen=True):
    """An address in shared memory as a matrix descriptor has it."""

    gives = INDEX
    address: Expr


class OpenProducts(OnNvidia, frozen=True): ...


class MultiplyAsync(OnNvidia, frozen=True):
    """An operand with a descriptor is its place in shared memory, in units of 16 bytes. A may be registers instead."""

    atom: MatrixAtom
    step: int
    adds: bool
    descriptors: tuple[MatrixDescriptor | None, MatrixDescriptor | None]
    a: Expr
    b: Expr
    metadata: tuple[Expr, ...]


class CommitProducts(OnNvidia, frozen=True): ...


class AwaitProducts(OnNvidia, frozen=True):
    in_flight: int


class Transfer(OnAmd, frozen=True):
    """DMA to LDS. Only `offset`, in bytes from `base`, and `is_real` may differ between lanes."""

    destination: Expr
    base: Expr
    is_wanted: Expr
    offset: Size
    is_real: Expr
    size_bytes: int


class AwaitTransfers(OnAmd, frozen=True):
    in_flight: int


class LoadTransposed(OnAmd, frozen=True):
    address: Expr

    @property
    def result(self) -> tuple[DType, int]:
        return U32, 2
