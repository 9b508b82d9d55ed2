"""The two operands of a register tile, in the form that a multiply instruction takes.

With an atom, a step covers several terms of the sum, and each operand is a word that holds them. For AMX, zeros fill
the sum up to whole tiles.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from tilecast.ir.expr import FALSE, ONE, TRUE, Expr, axis, const, index
from tilecast.ir.expr.patterns import without_casts
from tilecast.ir.expr.rewrite import masked, substitute
from tilecast.ir.expr.scalar import bitcast, load
from tilecast.ir.nest import stride_of
from tilecast.support.dtypes import I32, unsigned
from tilecast.targets.atoms import TILE_ROWS, Atom, cpu_atoms
from tilecast.targets.cpu import Cpu


@dataclass(frozen=True)
class Product:
    number: Expr  # Broadcast.
    vector: Expr
    depth: Expr  # The axis of the steps.
    atom: Atom | None = None
    is_swapped: bool = False  # Whether the instruction takes the vector first.
    may_saturate: Expr = FALSE  # Whether any numbers could make this step of the vector overflow.

    @property
    def instruction(self) -> str:
        return self.atom.name if self.atom else "multiply-add"

    @property
    def rows(self) -> int:
        """Those that one instruction takes."""
        return self.atom.shape[0] if self.atom else 1

    @property
    def in_tiles(self) -> bool:
        return self.atom is not None and self.atom.in_tiles


def products(cpu: Cpu, number: Expr, vector: Expr, depth: Expr, sizes: Sequence[Expr]) -> list[Product]:
    """The ways to multiply, the best first. The result has these `sizes`."""
    return list(_with_atoms(cpu, number, vector, depth, sizes)) or [Product(number, vector, depth)]


def fills_tiles(sizes: Sequence[Expr]) -> bool:
    """Whether rows, columns and words along the sum all fill enough of a tile for it to beat vectors."""
    return all(size.high >= TILE_ROWS // 2 for size in sizes)


def side_by_side(terms: Sequence[Expr]) -> Expr:
    bits = terms[0].dtype.bits
    word = unsigned(len(terms) * bits)
    return reduce(operator.or_, (bitcast(x, unsigned(bits)).to(word) << n * bits for n, x in enumerate(terms)))


def _with_atoms(cpu: Cpu, number: Expr, vector: Expr, depth: Expr, sizes: Sequence[Expr]) -> Iterator[Product]:
    """An atom applies if the broadcast operand lies in whole words along `depth`."""
    left, right = without_casts(number), without_casts(vector)
    if left.op != "load" or stride_of(left, depth) is not ONE or depth in left.mask.free:
        return
    for atom in cpu_atoms(cpu, left.dtype, right.dtype, number.dtype):
        steps, start = (index.exact_quotient(x, const(atom.group)) for x in (depth.extent, left.offset - depth))
        if steps is None or start is None or (atom.in_tiles and not fills_tiles([*sizes, steps])):
            continue
        step = axis(depth.attr, index.ceildiv(steps, TILE_ROWS) * TILE_ROWS if atom.in_tiles else steps)
        is_real = step < steps
        terms = [masked(substitute(right, {depth: step * atom.group + n}), is_real) for n in range(atom.group)]
        is_swapped = left.dtype is not atom.operands[0]
        words = load(left.pointer, start + step, unsigned(atom.group * left.dtype.bits), left.mask & is_real)
        may_saturate = _may_saturate(terms, is_swapped) if atom.then else FALSE
        yield Product(words, side_by_side(terms), step, atom, is_swapped, may_saturate)


def _may_saturate(terms: Sequence[Expr], are_unsigned: bool) -> Expr:
    """Times 255, a pair of signed bytes fits 16 bits if its sum is at most 128 in size. Few pairs of weights fail."""
    if are_unsigned:
        return TRUE
    return reduce(
        operator.or_, (abs(a.to(I32) + b.to(I32)) > 128 for a, b in zip(terms[::2], terms[1::2], strict=True))
    )
