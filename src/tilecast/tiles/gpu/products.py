"""A wave's share of a block's matrix product, in registers.

Waves take turns along m, an instruction at a time, and each has one range of n. So four neighbouring waves hold 64
neighbouring rows, as an asynchronous instruction needs.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilecast.ir.expr import Expr, Size, const, lane
from tilecast.ir.expr.scalar import load, multiply_add
from tilecast.ir.kernel import SHARED, effects, elements, rearranged, width_of
from tilecast.support.dtypes import U32
from tilecast.targets.gpu import MOST_ORDINARY_ACCUMULATORS
from tilecast.targets.layouts import Layout, Point, along
from tilecast.targets.matrix_atoms import METADATA_DEPTH, MatrixAtom, MatrixDescriptor
from tilecast.tiles.gpu.shared import Staged, plan_reads
from tilecast.tiles.gpu.threads import Threads

Fragments = list[list[Expr]]  # By step along k, then by instruction along m.


@dataclass(frozen=True)
class Run:
    """Neighbouring sums of one row, which one lane holds."""

    row: Expr
    column: Expr
    first: int  # Its place in the accumulator.
    width: int
    i: int
    j: int


def paired(layout: Layout, atom: MatrixAtom, columns: int) -> Layout:
    """The layout in which a wave with so many columns reads B: two narrow fragments at once, where it can."""
    return layout.extended([(8, 0)]) if atom.shape[1] == 8 and columns % 16 == 0 else layout


class WaveTile:
    def __init__(self, threads: Threads, atom: MatrixAtom, shape: Point, waves_down: int) -> None:
        self.threads = threads
        self.code = threads.code
        self.atom = atom
        self.waves_down = waves_down
        self.columns = shape[1] // (threads.waves // waves_down)
        self.wave_row = threads.wave % waves_down
        self.first_column = threads.wave // waves_down * self.columns
        self.accumulators = [
            [self.code.local(const(0, atom.total), lane(atom.c.count)) for _ in range(self.columns // atom.shape[1])]
            for _ in range(shape[0] // (waves_down * atom.shape[0]))
        ]
        if atom.reads_shared:
            self._descriptor_base = self.code.emit(effects.DescriptorBase(SHARED))

    def first_row(self, i: int) -> Expr:
        return (i * self.waves_down + self.wave_row) * self.atom.shape[0]

    def group_row(self, i: int) -> Expr:
        """The first row of the waves that issue an instruction with this one."""
        return self.first_row(i) - self.wave_row % self.atom.waves * self.atom.shape[0]

    @property
    def all_accumulators(self) -> list[Expr]:
        return [total for row in self.accumulators for total in row]

    @property
    def run_width(self) -> int:
        return next(width for width in (16, 8, 4, 2, 1) if set(along(1, width)) <= set(self.atom.c.element))

    def runs(self, i: int, columns: range | None = None) -> Iterator[Run]:
        layout = self.atom.c
        step = self.atom.shape[1]
        width = self.run_width
        row, column = layout.of_lane(self.threads.lane)
        for start, first in itertools.product((columns or range(self.columns))[::step], range(0, layout.count, width)):
            down, across = layout.of_element(first)
            place = self.first_row(i) + row + down, self.first_column + start + column + across
            yield Run(*place, first, width, i, start // step)

    def value(self, run: Run) -> Expr:
        return self.code.let(rearranged([self.accumulators[run.i][run.j]], range(run.first, run.first + run.width)))

    def fragments(self, left: Staged) -> Fragments:
        return [self._left_fragments(left, step) for step in range(left.tile.shape[1] // self._left_depth)]

    @property
    def _left_depth(self) -> int:
        """The columns of A that one instruction takes. A sparse one stores half of them."""
        return self.atom.shape[2] // (2 if self.atom.metadata else 1)

    def _left_fragments(self, left: Staged, step: Size) -> list[Expr]:
        corners = ((self.first_row(i), step * self._left_depth) for i in range(len(self.accumulators)))
        return [left.fragment(self.threads, self.atom.a, corner, bool(self.atom.intrinsic)) for corner in corners]

    def multiply(
        self,
        left: Staged | Fragments,
        right: Staged,
        metadata: Staged | None = None,
        right_layout: Layout | None = None,
        adds: bool = True,
    ) -> None:
        """Add the product of two tiles to the accumulators, or replace them. If asynchronous, `wait` completes it."""
        steps = range(right.tile.shape[1] // self.atom.shape[2])
        kept = [[self._metadata(metadata, i, step) for i in range(len(self.accumulators))] for step in steps]
        if self.atom.is_awaited:
            self._multiply_async(left, right, kept, adds)
            return
        for total in () if adds else self.all_accumulators:
            self.code.assign(total, const(0, total.dtype))
        if self.atom.intrinsic:
            # Fragments that are large, or that are gathered element by element, leave no room to load ahead.
            item = self.atom.operand.bytes
            reads = plan_reads(self.threads.gpu, right.tile, self.atom.b)
            is_hungry = self.atom.b.count * item > 16 or reads.run * item < 4
            for step in steps:
                operands: Iterable[tuple[Expr, Expr, Expr, int]] = self._operands(left, right, right_layout, step)
                if len(self.all_accumulators) * self.atom.c.count > MOST_ORDINARY_ACCUMULATORS:
                    operands = list(operands)  # No other wave is there to hide a read, so they all go out together.
                    self.code.emit(effects.KeepOrder())
                for total, a, b, i in operands:
                    self.code.update([total], effects.Multiply(self.atom, step, a, b, total, tuple(kept[step][i])))
                if is_hungry:
                    self.code.emit(effects.KeepOrder())
            return
        with self.code.loop(len(steps)) as turn:  # Unrolled, all fragments would be loaded first, and would spill.
            for total, a, b, _ in self._operands(left, right, None, turn):
                self.code.assign(total, _multiply_adds(a, b, total))

    def _operands(
        self, left: Staged | Fragments, right: Staged, right_layout: Layout | None, step: Any
    ) -> Iterator[tuple[Expr, Expr, Expr, int]]:
        """For each instruction of a step: its accumulators, its fragments and its place along m."""
        lefts = self._left_fragments(left, step) if isinstance(left, Staged) else left[step]
        for j, b in enumerate(self._right_fragments(right, right_layout or self.atom.b, step)):
            yield from ((self.accumulators[i][j], a, b, i) for i, a in enumerate(lefts))

    def _metadata(self, metadata: Staged | None, i: int, step: int) -> list[Expr]:
        if metadata is None:
            return []
        words_along_k = metadata.tile.rows // (len(self.accumulators) * self.waves_down)
        row = (i * self.waves_down + self.wave_row) * words_along_k + step * self.atom.shape[2] // METADATA_DEPTH
        return [self.code.let(load(metadata.pointer, metadata.tile.offset((row, self.threads.lane)), U32))]

    def _right_fragments(self, right: Staged, layout: Layout, step: Size) -> Iterator[Expr]:
        both = paired(layout, self.atom, self.columns)
        count = both.count // layout.count
        for column in range(0, self.columns, count * self.atom.shape[1]):
            corner = self.first_column + column, step * self.atom.shape[2]
            whole = right.fragment(self.threads, both, corner, bool(self.atom.intrinsic))
            width = max(width_of(whole), 1) // count
            yield from (rearranged([whole], range(n * width, (n + 1) * width)) for n in range(count))

    def _described(self, staged: Staged, corner: Sequence[Expr | int]) -> tuple[Expr, MatrixDescriptor]:
        tile = staged.tile
        line = tile.panel * tile.dtype.bytes
        place = self._descriptor_base + (staged.start + tile.unswizzled(corner) * tile.dtype.bytes) // 16
        leading = tile.rows * line if tile.is_transposed else 16
        return self.code.let(place), MatrixDescriptor(line, leading, 8 * line, tile.is_transposed)

    def _multiply_async(
        self, left: Staged | Fragments, right: Staged, kept: list[list[list[Expr]]], adds: bool
    ) -> None:
        code = self.code
        atom = self.atom
        calls = []
        for step, i in itertools.product(range(len(kept)), range(len(self.accumulators))):
            b, right_form = self._described(right, (self.first_column, step * atom.shape[2]))
            a, left_form = (
                self._described(left, (self.group_row(i), step * self._left_depth))
                if isinstance(left, Staged)
                else (code.let(left[step][i]), None)
            )
            forms = left_form, right_form
            product = effects.MultiplyAsync(atom, step, adds or step > 0, forms, a, b, tuple(kept[step][i]))
            calls.append((self.accumulators[i], product))
        code.update(self.all_accumulators, effects.OpenProducts())
        for accumulators, product in calls:
            code.update(accumulators, product)
        code.emit(effects.CommitProducts())

    def wait(self, in_flight: int = 0) -> None:
        """Until all but the latest few products of any tile are done."""
        if self.atom.is_awaited:
            self.code.update(self.all_accumulators, effects.AwaitProducts(in_flight))


def _multiply_adds(a: Expr, b: Expr, total: Expr) -> Expr:
    lefts = elements(a)
    rights = elements(b)
    accumulators = elements(total)
    for k, row, column in itertools.product(range(4), repeat=3):
        accumulators[4 * row + column] = multiply_add(
            lefts[4 * row + k], rights[4 * column + k], accumulators[4 * row + column]
        )
    return rearranged(accumulators)
