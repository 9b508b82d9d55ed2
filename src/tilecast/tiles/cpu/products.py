"""The two operands of a register tile, in the form that a multiply instruction takes.

With an atom, a step covers several terms of the sum, and each operand is a word that holds them. Nothing else in a
kernel changes.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from tilecast.ir.expr import FALSE, ONE, TRUE, Expr, axis, const, index
from tilecast.ir.expr.patterns import without_casts
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import bitcast, load
from tilecast.ir.nest import stride_of
from tilecast.support.dtypes import I32, unsigned
from tilecast.targets.atoms import Atom, cpu_atoms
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


def products(cpu: Cpu, number: Expr, vector: Expr, depth: Expr) -> list[Product]:
    """The ways to multiply, the best first."""
    return list(_with_atoms(cpu, number, vector, depth)) or [Product(number, vector, depth)]


def _with_atoms(cpu: Cpu, number: Expr, vector: Expr, depth: Expr) -> Iterator[Product]:
    """An atom applies if the broadcast operand lies in whole words along `depth`."""
    left, right = without_casts(number), without_casts(vector)
    if left.op != "load" or stride_of(left, depth) is not ONE or depth in left.mask.free:
        return
    for atom in cpu_atoms(cpu, left.dtype, right.dtype, number.dtype):
        steps, start = (index.exact_quotient(x, const(atom.depth)) for x in (depth.extent, left.offset - depth))
        if steps is None or start is None:
            continue
        step = axis(depth.attr, steps)
        bits = right.dtype.bits
        word = unsigned(atom.depth * bits)
        terms = [substitute(right, {depth: step * atom.depth + n}) for n in range(atom.depth)]
        packed = reduce(operator.or_, (bitcast(x, unsigned(bits)).to(word) << n * bits for n, x in enumerate(terms)))
        is_swapped = left.dtype is not atom.operands[0]
        words = load(left.pointer, start + step, unsigned(atom.depth * left.dtype.bits), left.mask)
        yield Product(words, packed, step, atom, is_swapped, _may_saturate(terms, is_swapped) if atom.then else FALSE)


def _may_saturate(terms: Sequence[Expr], are_unsigned: bool) -> Expr:
    """Times 255, a pair of signed bytes fits 16 bits if its sum is at most 128 in size. Few pairs of weights fail."""
    if are_unsigned:
        return TRUE
    return reduce(
        operator.or_, (abs(a.to(I32) + b.to(I32)) > 128 for a, b in zip(terms[::2], terms[1::2], strict=True))
    )
