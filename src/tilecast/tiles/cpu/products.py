"""The two operands of a register tile, in the form that the best multiply instruction takes.

With a dot-product instruction, a step covers several terms of the sum, and each operand is a 32-bit word that
holds them. Nothing else in a kernel changes.
"""

import operator
from dataclasses import dataclass
from functools import reduce

from tilecast.ir.expr import ONE, Expr, axis, const, index, intern
from tilecast.ir.expr.patterns import without_casts
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import bitcast, load, multiply_add
from tilecast.ir.nest import stride_of
from tilecast.support.dtypes import U8, U16, U32
from tilecast.targets.atoms import Atom, find_atom
from tilecast.targets.cpu import Cpu


@dataclass(frozen=True)
class Product:
    number: Expr  # Broadcast.
    vector: Expr
    depth: Expr  # The axis of the steps.
    atom: Atom | None = None
    is_swapped: bool = False  # Whether the instruction takes the vector first.

    @classmethod
    def of(cls, cpu: Cpu, number: Expr, vector: Expr, depth: Expr) -> "Product":
        """An instruction applies if the broadcast operand lies in whole words along `depth`."""
        reads = [without_casts(number), without_casts(vector)]
        atom = find_atom(cpu, reads[0].dtype, reads[1].dtype, number.dtype)
        if atom is None or stride_of(reads[0], depth) is not ONE or depth in reads[0].mask.free:
            return cls(number, vector, depth)
        pointer, offset, mask = reads[0].args
        group = const(atom.group)
        steps, start = (index.exact_quotient(x, group) for x in (depth.extent, offset - depth))
        if steps is None or start is None:
            return cls(number, vector, depth)
        step = axis(depth.attr, steps)
        parts = (substitute(reads[1], {depth: step * group + n}) for n in range(atom.group))
        bits = (bitcast(part, U8 if part.dtype.bytes == 1 else U16).to(U32) for part in parts)
        word = reduce(operator.or_, (part << (n * reads[1].dtype.bits) for n, part in enumerate(bits)))
        return cls(load(pointer, start + step, U32, mask), word, step, atom, reads[0].dtype is not atom.operands[0])

    @property
    def instruction(self) -> str:
        return self.atom.name if self.atom else "multiply-add"

    def step(self, number: Expr, vector: Expr, total: Expr) -> Expr:
        if self.atom is None:
            return multiply_add(number, vector, total)
        return intern(
            "dot", total.dtype, (total, vector, number) if self.is_swapped else (total, number, vector), self.atom
        )
