"""A small exact product in AMX's tiles, which a module checks against a plain loop before it trusts them."""

from collections.abc import Iterable

from tilecast.ir.expr import Expr, const
from tilecast.ir.expr.scalar import load
from tilecast.ir.kernel import Builder, Function, effects
from tilecast.runtime.abi import TILE_CHECK
from tilecast.support.dtypes import F32, I32, U8, U32, DType
from tilecast.targets.atoms import Atom
from tilecast.tiles.cpu.amx import SIDE, multiply
from tilecast.tiles.cpu.products import side_by_side
from tilecast.tiles.cpu.scratch import Matrix


def _number(line: Expr, k: Expr, stride: int, dtype: DType) -> Expr:
    """Whole numbers of all of a byte's range, which differ along both axes."""
    byte = ((line * stride + k * (k + 3)) % 256).to(I32)
    return byte.to(U8) if dtype is U8 else (byte - 128).to(F32 if dtype.is_float else I32).to(dtype)


def _check(code: Builder, atom: Atom) -> None:
    left, right, sums = (Matrix(code.allocate(SIDE * SIDE * U32.bytes), SIDE) for _ in range(3))
    strides = 37, 101

    def numbers(line: Expr, k: Expr, side: int) -> Expr:
        return _number(line, k, strides[side], atom.operands[side])

    with code.loop(SIDE) as line, code.loop(SIDE) as word:
        a, b = (
            side_by_side([numbers(line, word * atom.group + n, side) for n in range(atom.group)]) for side in range(2)
        )
        left.put(code, line, word, a)
        right.put(code, word, line, b)
    multiply(code, atom, (left, right), sums, (SIDE, SIDE, const(SIDE)))
    with code.loop(SIDE) as row, code.loop(SIDE) as column:
        total = code.local(const(0, atom.total))
        with code.loop(SIDE * atom.group) as k:
            code.assign(total, total + numbers(row, k, 0).to(atom.total) * numbers(column, k, 1).to(atom.total))
        with code.when(load(sums.pointer, row * SIDE + column, atom.total).ne(total)):
            code.emit(effects.Return(1))


def tile_check(atoms: Iterable[Atom]) -> Function:
    """Returns 1 if any of the instructions errs."""
    code = Builder()
    for atom in atoms:
        _check(code, atom)
    return Function(TILE_CHECK, (), code.body)
