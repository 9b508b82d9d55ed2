"""Asking an x86 CPU for its features. The bits are those of CPUID in Intel's manual, volume 2."""

from typing import NamedTuple

from tilecast.ir.expr import Expr, const
from tilecast.ir.kernel import Builder, effects
from tilecast.support.dtypes import U32

_EAX, _EBX, _ECX, _EDX = range(4)
# The bits of XCR0 that say that the operating system saves these registers.
_YMM = 0x06
_ZMM = 0xE6
_TILES = 0x60000
_CPUID = ("cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}")
_XGETBV = ("xgetbv", "={ax},={dx},{cx}")


class _Bit(NamedTuple):
    leaf: int
    subleaf: int
    register: int
    bit: int
    saved: int = 0


_HAS_XGETBV = _Bit(1, 0, _ECX, 27)
_FEATURES = {
    "sse4.2": _Bit(1, 0, _ECX, 20),
    "popcnt": _Bit(1, 0, _ECX, 23),
    "fma": _Bit(1, 0, _ECX, 12, _YMM),
    "f16c": _Bit(1, 0, _ECX, 29, _YMM),
    "bmi": _Bit(7, 0, _EBX, 3),
    "avx2": _Bit(7, 0, _EBX, 5, _YMM),
    "bmi2": _Bit(7, 0, _EBX, 8),
    "avx512f": _Bit(7, 0, _EBX, 16, _ZMM),
    "avx512dq": _Bit(7, 0, _EBX, 17, _ZMM),
    "avx512bw": _Bit(7, 0, _EBX, 30, _ZMM),
    "avx512vl": _Bit(7, 0, _EBX, 31, _ZMM),
    "avx512vnni": _Bit(7, 0, _ECX, 11, _ZMM),
    "avx512fp16": _Bit(7, 0, _EDX, 23, _ZMM),
    "amx-bf16": _Bit(7, 0, _EDX, 22, _TILES),
    "amx-tile": _Bit(7, 0, _EDX, 24, _TILES),
    "amx-int8": _Bit(7, 0, _EDX, 25, _TILES),
    "avxvnni": _Bit(7, 1, _EAX, 4, _YMM),
    "avx512bf16": _Bit(7, 1, _EAX, 5, _ZMM),
}


def _instruction(code: Builder, detail: tuple[str, str], *operands: int) -> list[Expr]:
    registers = [code.local(const(0, U32)) for _ in range(detail[1].count("="))]
    code.update(registers, effects.Instruction(*detail, tuple(const(operand, U32) for operand in operands)))
    return registers


def x86_features(code: Builder) -> dict[str, Expr]:
    """For each feature, whether both the CPU and the operating system support it."""
    leaves = dict.fromkeys([(0, 0), *(where[:2] for where in _FEATURES.values())])
    answers = {leaf: _instruction(code, _CPUID, *leaf) for leaf in leaves}

    def is_set(where: _Bit) -> Expr:
        return (answers[0, 0][_EAX] >= where.leaf) & (answers[where[:2]][where.register] >> where.bit & 1).eq(1)

    saved = code.local(const(0, U32))
    with code.when(is_set(_HAS_XGETBV)):
        code.assign(saved, _instruction(code, _XGETBV, 0)[0])
    return {name: is_set(where) & (saved & where.saved).eq(where.saved) for name, where in _FEATURES.items()}
