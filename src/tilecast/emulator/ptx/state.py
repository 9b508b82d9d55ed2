"""The state of PTX threads: registers by name, with an array across all lanes for each."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tilecast.emulator.machine import ENDED, Instruction, Machine
from tilecast.emulator.memory import POISON, Access, Array, Fault
from tilecast.emulator.numbers import BF16
from tilecast.emulator.shared import InFlight
from tilecast.support.launch import TensorMap

TYPES: dict[str, np.dtype[Any]] = {
    **{f"{ptx}{8 * size}": np.dtype(f"{kind}{size}") for ptx, kind in ("bu", "uu", "si") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": BF16,
    "pred": np.dtype(bool),
}
U32 = TYPES["u32"]
U64 = TYPES["u64"]

# As on the hardware, a shared address holds its block's rank in the cluster, and starts past a reserved part.
RANK_SHIFT = 24
RESERVED_SHARED = 1024


@dataclass(frozen=True)
class Statement:
    text: str
    name: str
    modifiers: list[str]
    operands: list[str]

    @property
    def types(self) -> list[np.dtype[Any]]:
        return [TYPES[modifier] for modifier in self.modifiers if modifier in TYPES]

    def has(self, prefix: str) -> bool:
        return any(modifier.startswith(prefix) for modifier in self.modifiers)

    def does(self, execute: Callable[["PtxMachine"], object], ends_run: bool = False) -> Instruction:
        return Instruction(self.text, execute, ends_run=ends_run)

    def together(self, execute: Callable[["PtxMachine"], object], ends_run: bool = False) -> Instruction:
        """An instruction that all lanes of a wave must reach before any goes on."""
        return Instruction(self.text, execute, PtxMachine.is_converged, ends_run)


Decoder = Callable[[Statement], Instruction]


def parts(operand: str) -> list[str]:
    """The registers of a vector, or the pieces of an address."""
    return re.findall(r"[^\s,{}\[\]]+", operand)


@lru_cache(4096)
def _immediate(text: str, dtype: np.dtype[Any]) -> Array | None:
    if not re.fullmatch(r"-?\d\w*", text):
        return None
    bits = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    if dtype.kind == "b":
        return np.array([[bits != 0]])
    return np.array([[bits % 256**dtype.itemsize]], f"u{dtype.itemsize}").view(dtype)


class PtxMachine(Machine):
    lanes_diverge = True

    def start(self, arguments: Sequence[int | TensorMap] | bytes) -> None:
        self.arguments: Sequence[Any] = arguments
        self.mbarriers: dict[int, Any] = {}
        self.stores, self.products = (InFlight(self.waves, self._read_again) for _ in range(2))
        self.product_of: dict[str, Array] = {}  # For each accumulator and wave, the group that last wrote it.
        self._guard: Array | None = None
        self.rank = (self.blocks.start + self.block_of[:, None]) % self.kernel.cluster
        known: dict[str, Array | int] = {
            "shared": (self.rank << RANK_SHIFT) + RESERVED_SHARED,
            "%laneid": self.thread % self.width,
        }
        for n, letter in enumerate("xyz"):
            known |= {f"%tid.{letter}": self.coordinates(False)[n], f"%ctaid.{letter}": self.coordinates(True)[n]}
            known |= {f"%ntid.{letter}": self.grid.threads[n], f"%nctaid.{letter}": self.grid.blocks[n]}
        known |= {name: number for number, name in enumerate(self.kernel.facts["parameters"])}
        self.registers: dict[str, Array] = {
            name: np.broadcast_to(x, self.thread.shape).astype(U64) for name, x in known.items()
        }

    def _read_again(self, access: Access, data: Array) -> None:
        """An asynchronous read lasts until it is waited for, so nothing may have overwritten its source by then."""
        self.shared.read(access, data.shape[1])

    @property
    def active(self) -> Array | None:
        if self._guard is not None:
            return self._guard & self.present
        return None if self.is_whole else self.present

    def guarded(self, guard: str, execute: Callable[["PtxMachine"], object]) -> None:
        self._guard = self.get(guard, TYPES["pred"])
        if (self._guard & self.present).any():
            execute(self)
        self._guard = None

    def is_converged(self) -> Array:
        return np.asarray((self.present | (self.places[self.rows] == ENDED)).all(1))

    def _register(self, name: str) -> Array:
        if name not in self.registers:
            widths = self.kernel.facts["widths"]
            size = widths.get(name, widths.get(name.rstrip("0123456789")))
            if size is None:
                raise Fault(f"the operand {name} is unknown")
            poisoned = np.full((self.waves, self.width * max(size, 1)), POISON if size else 0, np.uint8)
            self.registers[name] = poisoned.view(f"u{size}" if size else bool)
        return self.registers[name]

    def raw(self, operand: str, dtype: np.dtype[Any]) -> Array:
        """An operand for the selected waves. A constant has just one element."""
        if operand[0] == "!":
            return ~self.raw(operand[1:], dtype)
        if operand[0] != "%" and (constant := _immediate(operand, dtype)) is not None:
            return constant
        bits = self._register(operand)[self.rows]
        return (bits if bits.itemsize == dtype.itemsize else bits.astype(f"u{dtype.itemsize}")).view(dtype)

    def get(self, operand: str, dtype: np.dtype[Any]) -> Array:
        if operand in self.product_of and (self.product_of[operand][self.rows] >= self.products.done[self.rows]).any():
            raise Fault(f"a wait is missing: it reads {operand}, which a matrix instruction has yet to write")
        return self.raw(operand, dtype)

    def whole(self, operand: str, dtype: np.dtype[Any]) -> Array:
        return np.broadcast_to(self.get(operand, dtype), (len(self.selected), self.width))

    def vector(self, operand: str, dtype: np.dtype[Any]) -> Array:
        return np.stack([self.whole(part, dtype) for part in parts(operand)], -1)

    def set(self, name: str, value: Array) -> None:
        """A narrow value is extended as its type says."""
        if name == "_":
            return
        register = self._register(name)
        active = self.active
        if value.itemsize != register.itemsize and value.dtype.kind not in "iu":
            value = value.view(f"u{value.itemsize}")
        bits = value.view(register.dtype) if value.itemsize == register.itemsize else value.astype(register.dtype)
        register[self.rows] = bits if active is None else np.where(active, bits, register[self.rows])

    def set_vector(self, operand: str, values: Array) -> None:
        for n, name in enumerate(parts(operand)):
            self.set(name, values[..., n])

    def address(self, operand: str) -> Array:
        base, _, offset = parts(operand)[0].partition("+")
        is_narrow = base[0] == "%" and self._register(base).itemsize == 4
        start = self.get(base, U32 if is_narrow else U64).astype(np.int64) + int(offset or 0)
        return start % 2**32 if is_narrow else start

    def aligned(self, addresses: Array, size: int, active: Array | None) -> Access:
        access = self.access(addresses, active)
        access.refuse(access.addresses % size != 0, f"the address {{address:#x}} is not a multiple of {size}")
        return access

    def in_cluster(self, access: Access, size: int) -> Access:
        """From addresses of shared memory, which may be another block's."""
        ranks, offsets = np.divmod(access.addresses, 2**RANK_SHIFT)
        access.refuse(ranks >= self.kernel.cluster, "shared memory is accessed out of bounds, at {address:#x}")
        blocks = self.block_of[access.waves] - self.rank[access.waves, 0] + ranks
        return self.in_shared(access._replace(addresses=offsets - RESERVED_SHARED), size, blocks)
