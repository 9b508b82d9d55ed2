"""NVIDIA's sparse matrix instructions, `mma.sp`: every variant, derived from the rules of the PTX manual.

All are m16n8kK, with A by rows and B by columns, and C has the type of D.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

_EIGHT_BIT_FLOATS = ("e4m3", "e5m2")
_NARROW_FLOATS = (*_EIGHT_BIT_FLOATS, "e3m2", "e2m3", "e2m1")
# In a register. The 6-bit and 4-bit floats take a byte each.
BITS = {"tf32": 32, "f16": 16, "bf16": 16, "s4": 4, "u4": 4} | dict.fromkeys(("s8", "u8", *_NARROW_FLOATS), 8)


@dataclass(frozen=True)
class SparseMma:
    k: int
    a: str
    b: str
    total: str
    is_ordered: bool  # Whether the metadata promises to name its two positions in rising order.
    saturates: bool = False
    kind: str = ""

    @property
    def operand_registers(self) -> int:
        """Of A, and of B."""
        return self.k * BITS[self.a] // 128

    @property
    def total_registers(self) -> int:
        return 2 if self.total == "f16" else 4

    @property
    def operand_type(self) -> str:
        """Of a register, in LLVM."""
        return "<2 x half>" if self.a == "f16" else "i32"

    @property
    def total_type(self) -> str:
        return {"f16": "<2 x half>", "f32": "float", "s32": "i32"}[self.total]

    @property
    def selectors(self) -> range:
        """Which lanes of each four may hold the metadata: the less there is of it, the more choices."""
        chunk_columns = {32: 2, 4: 8}.get(BITS[self.a], 4)
        return range(16 * chunk_columns // self.k)

    @property
    def least_chip(self) -> str:
        if self.kind:
            return "sm_120a"
        if self.a in _EIGHT_BIT_FLOATS:
            return "sm_89"
        return "sm_80"

    @property
    def least_ptx(self) -> str:
        if self.kind:
            return "8.7"
        if self.is_ordered:
            return "8.5"
        if self.a in _EIGHT_BIT_FLOATS:
            return "8.4"
        return "7.1"

    def runs_on(self, chip: str) -> bool:
        if self.kind:
            return chip == self.least_chip
        return int(chip[3:].removesuffix("a")) >= int(self.least_chip[3:])

    @property
    def intrinsic(self) -> str:
        if self.a == "f16":
            types = [self.total, self.total]
        elif self.a in _NARROW_FLOATS:
            types = [self.total, self.a, self.b, self.total]
        else:
            types = list(dict.fromkeys([self.a, self.b]))
        return ".".join([f"llvm.nvvm.mma.sp{'.ordered.metadata' * self.is_ordered}", *self._modifiers("."), *types])

    @property
    def opcode(self) -> str:
        head = f"mma.sp{'::ordered_metadata' * self.is_ordered}.sync.aligned"
        return ".".join([head, *self._modifiers("::"), self.total, self.a, self.b, self.total])

    def _modifiers(self, separator: str) -> list[str]:
        kind = [f"kind{separator}{self.kind}"] if self.kind else []
        return [f"m16n8k{self.k}.row.col", *kind, *["satfinite"] * self.saturates]


def _variants() -> Iterator[SparseMma]:
    # The types that may be mixed, the depths, and the types of the sums.
    families = (
        (("f16",), (16, 32), ("f16", "f32")),
        (("bf16",), (16, 32), ("f32",)),
        (("tf32",), (8, 16), ("f32",)),
        (("s8", "u8"), (32, 64), ("s32",)),
        (("s4", "u4"), (64, 128), ("s32",)),
        (_EIGHT_BIT_FLOATS, (64,), ("f32",)),
    )
    for types, depths, totals in families:
        for k, a, b, total, is_ordered in itertools.product(depths, types, types, totals, (False, True)):
            for saturates in (False, True) if total == "s32" else (False,):
                yield SparseMma(k, a, b, total, is_ordered, saturates)
    for a, b, total in itertools.product(_NARROW_FLOATS, _NARROW_FLOATS, ("f16", "f32")):
        yield SparseMma(64, a, b, total, True, kind="f8f6f4")


VARIANTS = tuple(_variants())
