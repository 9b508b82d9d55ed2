"""Register tiles: the innermost part of every matrix product.

A tile keeps rows x vectors sums in registers. Each step loads one vector for each column of vectors, broadcasts
one number for each row, and does a multiply-add for every pair. An atom of several rows takes that many numbers in
one register, and as many times fewer columns; its sums are put in order at the end.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilecast.ir.expr import Expr, Size, as_index, const, intern
from tilecast.ir.expr.rewrite import estimate
from tilecast.ir.expr.scalar import minimum, multiply_add
from tilecast.ir.kernel import Builder, rearranged, width_of, words
from tilecast.support.dtypes import DType
from tilecast.targets.atoms import Atom
from tilecast.targets.cpu import Cpu

UNROLL = 2

# What recent x86 cores sustain in a cycle, and how long a multiply-add takes.
MULTIPLY_ADDS = 2
LOADS = 2
L2_BYTES = 24
LATENCY = 4


@dataclass(frozen=True)
class TileShape:
    rows: int
    vectors: int
    atom_rows: int = 1

    @property
    def registers(self) -> int:
        """For the accumulators, and for one step's vectors and number."""
        return (self.rows + self.atom_rows) * self.vectors + 1

    def unroll_from_scratch(self, cpu: Cpu) -> int:
        """From scratch memory, LLVM loads an unrolled step's vectors early, and spills unless there is room."""
        return UNROLL if self.registers + self.vectors <= cpu.registers else 1


def _cycles(rows: int, vectors: int, cpu: Cpu, row_cycles: float) -> float:
    """The time of one step. The last term prefers, among equals, the tile that loads less."""
    limits = (rows * vectors / MULTIPLY_ADDS, (rows + vectors) / LOADS, vectors * cpu.vector_bytes / L2_BYTES, LATENCY)
    return max(limits) + 0.05 * vectors + row_cycles * rows if rows else 0


def ranked_shapes(
    cpu: Cpu,
    width: int,
    heights: Sequence[Size],
    columns: Size,
    most_rows: int,
    atom: Atom | None = None,
    row_cycles: float = 0.05,
) -> list[TileShape]:
    """Shapes, by the cycles in which they cover products of each of these `heights` by `columns`.

    Each row adds `row_cycles` to a step, for reading its number.
    """
    atom_rows = atom.shape[0] if atom else 1
    is_pair = atom is not None and not atom.adds  # Each vector is then widened, or may make a step saturate.

    def fits(shape: TileShape) -> bool:
        """A pair takes a register for its product. For a listed step, LLVM loads all numbers at once."""
        return shape.registers + is_pair + (shape.rows if atom and atom.then else 0) <= cpu.registers

    def total(shape: TileShape) -> float:
        panels: float = math.ceil(estimate(columns) / (shape.vectors * width))
        if as_index(columns).value is None:  # On average, half of the last panel is wasted.
            panels = estimate(columns) / (shape.vectors * width) + 0.5
        full = _cycles(shape.rows, shape.vectors, cpu, row_cycles) + is_pair * shape.vectors / (2 * MULTIPLY_ADDS)
        cycles = 0.0
        for height in heights:
            tiles, rest = divmod(estimate(height), shape.rows)
            is_static = as_index(height).value is not None
            cycles += tiles * full + (
                _cycles(rest, shape.vectors, cpu, row_cycles) if is_static else rest / shape.rows * full
            )
        is_one_task = panels == 1 and all(estimate(height) <= shape.rows for height in heights)
        return panels * cycles * (1.5 if is_one_task else 1)  # One tile alone would leave other cores idle.

    tallest = int(min(most_rows, max(as_index(height).high for height in heights)))
    row_counts = range(atom_rows, max(tallest, 1) + atom_rows, atom_rows)
    shapes = [TileShape(rows, vectors, atom_rows) for vectors in range(1, 9) for rows in row_counts]
    return sorted(filter(fits, shapes), key=total)


def tile_rows(code: Builder, first: Expr, extent: Expr, height: int) -> Iterator[list[Expr]]:
    """The rows of the tile at `first`, once for each branch that it opens: a whole tile, and a short last one."""
    left = extent - first
    if extent.high >= height:
        with code.when(left >= height):
            yield [first + n for n in range(height)]
    if (rest := (extent % height).value) is not None:
        if rest:
            with code.when(left < height):
                yield [extent - rest + n for n in range(rest)]
        return
    # Any number of rows may be left. A few sizes serve, with the spare rows repeating the last real one.
    fewest = 1
    for rows in sorted({1, height // 2, height - 1} - {0}):
        with code.when((left >= fewest) & (left <= rows)):
            yield [first + n if n < fewest else minimum(first + n, extent - 1) for n in range(rows)]
        fewest = rows + 1


class RegisterTile:
    def __init__(
        self, code: Builder, lanes: Expr, rows: int, vectors: int, dtype: DType, atom: Atom | None = None
    ) -> None:
        self._code = code
        self._rows = rows
        self._atom = atom
        self._height = height = atom.shape[0] if atom else 1
        self._columns = width_of(lanes) // height  # Of one atom.
        self._accumulators = [
            [code.local(const(0, dtype), lanes) for _ in range(vectors * height)] for _ in range(0, rows, height)
        ]

    def multiply_add(self, numbers: Sequence[Expr], vectors: Sequence[Expr], is_swapped: bool = False) -> None:
        code = self._code
        height = self._height
        spans = [range(n * self._columns, (n + 1) * self._columns) for n in range(height)]
        rights = [code.let(rearranged([x], span) if height > 1 else x) for x in vectors for span in spans]
        numbers = [*numbers, *[numbers[-1]] * (-len(numbers) % height)]
        for accumulators, group in zip(self._accumulators, itertools.batched(numbers, height), strict=True):
            left = code.let(rearranged(group))
            for total, right in zip(accumulators, rights, strict=True):
                code.assign(total, self._step(*((right, left) if is_swapped else (left, right)), total))

    def _step(self, left: Expr, right: Expr, total: Expr) -> Expr:
        if self._atom is None:
            return multiply_add(left, right, total)
        in_words = [words(x) if self._height > 1 else x for x in (left, right)]
        return intern("dot", total.dtype, (total, *in_words), self._atom)

    def __iter__(self) -> Iterator[tuple[int, int, Expr]]:
        """(row, vector, sums) for each vector of the tile."""
        height = self._height
        columns = self._columns
        for row in range(self._rows):
            pattern = [(n * height + row % height) * columns + j for n in range(height) for j in range(columns)]
            for vector, parts in enumerate(itertools.batched(self._accumulators[row // height], height)):
                yield row, vector, rearranged(parts, pattern)


def unrolled_steps(code: Builder, count: Expr, unroll: int) -> Iterator[Expr]:
    """Open a loop of `count` steps, and yield the step once for each copy of the body."""
    copies = 1 if count.value is None else math.gcd(count.value, unroll)
    with code.loop(count // copies) as group:
        yield from (group * copies + n for n in range(copies))
