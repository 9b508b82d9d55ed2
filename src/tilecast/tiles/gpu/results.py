"""Applying the epilogue to a wave's sums, and storing the results.

That goes piece by piece. What the epilogue reads for one piece is fetched while the piece before is finished. A
piece leaves straight from registers, or else by way of shared memory. From there TMA takes it, which
frees the waves for their next job at once, unless its rows are not aligned.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilecast.ir.expr import FALSE, ONE, ZERO, Expr, axis
from tilecast.ir.expr.rewrite import masked, postorder, substitute
from tilecast.ir.expr.scalar import load
from tilecast.ir.kernel import effects, lanes_for, rearranged, width_of, words
from tilecast.ir.nest import RESULT, stride_of
from tilecast.tiles.gpu.products import Run, WaveTile
from tilecast.tiles.gpu.shared import SharedTile, Staged
from tilecast.tiles.gpu.threads import WAVES_OF_A_GROUP, Bindings
from tilecast.tiles.gpu.windows import TensorMap, Window

PIECE = 64  # Columns, and the rows of a group of waves.
STORES_AT_ONCE = 8
FIRST_BARRIER = 1  # Each group of waves has a named barrier. Number 0 is the block's.


@dataclass(frozen=True)
class Epilogue:
    value: Expr
    total: Expr  # Stands for the sum in `value`.
    offset: Expr
    m: Expr
    n: Expr

    @property
    def reads(self) -> list[Expr]:
        """The loads that can be made before the sum is known."""
        nodes = postorder([self.value], lambda node: () if node.op == "load" else node.args)
        return [node for node in nodes if node.op == "load" and self.total not in node.free]

    @property
    def addend(self) -> Expr | None:
        """A read of as many elements as the result has, such as a residual, whose rows lie as the sums' do."""
        return next((read for read in self.reads if self.m in read.free and stride_of(read, self.n) is ONE), None)

    def window(self, columns: int) -> Window:
        """Onto the result, for any piece."""
        spans = ((self.m, PIECE), (self.n, columns))
        return Window.onto(
            load(RESULT, self.offset, self.value.dtype),
            *((a, piece_number(a, length) * length, length) for a, length in spans),
        )


def piece_number(along: Expr, length: int) -> Expr:
    """It has room to spare, since whole pieces can lie beyond the result's edge."""
    return axis(f"{along.attr}_piece", along.extent + 1024 // length)


def piece_columns(columns: int) -> int:
    return math.gcd(columns, PIECE)


@dataclass(frozen=True)
class OutputStaging:
    """Slots in shared memory, from which pieces are stored. Each group of waves has its own."""

    window: Window
    tile: SharedTile
    start: int
    slots: int
    tensor_map: tuple[Expr, TensorMap] | None  # With its parameter. Without one, threads store a row at a time.


class Results:
    def __init__(
        self,
        wave_tile: WaveTile,
        epilogue: Epilogue,
        at: Bindings,
        corner: Sequence[Expr],
        staging: OutputStaging | None,
        spare: int,
        addend: Expr | None = None,
    ) -> None:
        """`spare` is how many registers may hold what is fetched ahead. `addend` is a read that comes by the ring."""
        self.wave_tile = wave_tile
        self.code = wave_tile.code
        self.epilogue = epilogue
        self.staging = staging
        self.at = at
        self.corner = corner
        self.addend = addend
        width = (
            piece_columns(wave_tile.columns)
            if staging
            else max(wave_tile.atom.shape[1], PIECE * wave_tile.run_width // 8)
        )
        self.pieces = [
            (i, range(first, min(first + width, wave_tile.columns)))
            for first in range(0, wave_tile.columns, width)
            for i in range(len(wave_tile.accumulators))
        ]
        self._reads = [read for read in epilogue.reads if read is not addend]
        self._fetched: dict[Expr, Expr] = {}
        self._early: list[Expr] = []
        self._ahead: set[Expr] = set()
        for read in sorted(self._reads, key=lambda read: epilogue.m not in read.free):  # Streams before biases.
            spare -= 2 * self._registers_for(read)
            if spare >= 0:
                self._early.append(read)

    def _registers_for(self, read: Expr) -> int:
        """In one piece."""
        values = {substitute(read, self._point(run)[0]) for run in self.wave_tile.runs(*self.pieces[0])}
        is_packed = stride_of(read, self.epilogue.n) is ONE
        return sum(max(width_of(value) * (read.dtype.bytes if is_packed else 4) // 4, 1) for value in values)

    def _point(self, run: Run) -> tuple[Bindings, tuple[Expr, Expr]]:
        m, n = self.epilogue.m, self.epilogue.n
        row, column = self.corner[0] + run.row, self.corner[1] + run.column + lanes_for(run.width)
        return self.at | {m: row, n: column}, (row < m.extent, column < n.extent)

    def _read(self, read: Expr, run: Run) -> Expr:
        """Masked only along the axes that it has, so that a bias is read once for all rows."""
        at, insides = self._point(run)
        value = substitute(read, at)
        for along, inside in zip((self.epilogue.m, self.epilogue.n), insides, strict=True):
            value = masked(value, inside) if along in read.free else value
        if value not in self._fetched:
            self._fetched[value] = self.code.let(value)
        return self._fetched[value]

    def fetch(self, piece: int = 0) -> None:
        for i, columns in self.pieces[piece : piece + 1]:
            for run in self.wave_tile.runs(i, columns):
                self._ahead.update(self._read(read, run) for read in self._early)

    def store(self, staged: Staged | None = None) -> None:
        self.fetch()
        for number, (i, columns) in enumerate(self.pieces):
            self.fetch(number + 1)
            self._fetched = {value: held for value, held in self._fetched.items() if held in self._ahead}
            values = []
            for run in self.wave_tile.runs(i, columns):
                at, (row_inside, column_inside) = self._point(run)
                known = {read: self._read(read, run) for read in self._reads}
                if staged is not None and self.addend is not None:
                    offset = staged.tile.offset((run.row, run.column)) + lanes_for(run.width)
                    known[self.addend] = self.code.let(load(staged.pointer, offset, self.addend.dtype))
                value = substitute(self.epilogue.value, at | known | {self.epilogue.total: self.wave_tile.value(run)})
                values.append(masked(value, row_inside & column_inside))
                if self.staging is None:
                    self.code.store(
                        RESULT, substitute(self.epilogue.offset, at), values[-1], row_inside & column_inside
                    )
            self.code.emit(effects.KeepOrder())
            if self.staging:
                self._send(self.staging, number, values)

    def _send(self, staging: OutputStaging, number: int, values: Sequence[Expr]) -> None:
        code = self.code
        wave_tile = self.wave_tile
        threads = self.wave_tile.threads
        i, columns = self.pieces[number]
        group = threads.wave // WAVES_OF_A_GROUP
        wave = threads.wave % WAVES_OF_A_GROUP
        slot = Staged(
            staging.tile, (group * staging.slots + number % staging.slots) * staging.tile.footprint + staging.start
        )
        is_leader = (wave + threads.lane).eq(0)
        members = WAVES_OF_A_GROUP * threads.gpu.wave
        pairs = [code.let(words(value)) for value in values]
        with code.when(is_leader if staging.tensor_map else FALSE):
            code.emit(effects.AwaitStoreReads(staging.slots - 1))
        code.emit(effects.NamedBarrier(FIRST_BARRIER + group, members))
        for first in range(0, len(pairs), 4):
            _, (offset,) = slot.offsets(threads, wave_tile.atom.c.extended([(0, 8)]), (16 * wave, 4 * first))
            four = rearranged(pairs[first : first + 4])
            code.emit(effects.StoreMatrices(slot.address(offset), four, staging.tile.is_transposed))
        if staging.tensor_map:
            code.emit(effects.ProxyFence())
        code.emit(effects.NamedBarrier(FIRST_BARRIER + group, members))
        starts = self.corner[0] + wave_tile.group_row(i), self.corner[1] + wave_tile.first_column + columns.start
        spans = zip((self.epilogue.m, self.epilogue.n), starts, staging.tile.shape, strict=True)
        at = self.at | {piece_number(along, length): start // length for along, start, length in spans}
        if staging.tensor_map is None:
            self._store_rows(staging.window, slot, at, wave * threads.gpu.wave + threads.lane, members)
            return
        parameter, described = staging.tensor_map
        at = at | dict.fromkeys(staging.window.axes, ZERO)
        with code.when(is_leader):
            coordinates = [substitute(dimension.coordinate, at) for dimension in described.dimensions]
            code.emit(effects.TmaStore(slot.pointer, parameter, tuple(coordinates)))
            code.emit(effects.CommitStores())

    def _store_rows(self, window: Window, slot: Staged, at: Bindings, member: Expr, members: int) -> None:
        """Neighbouring threads store neighbouring elements, so that few sectors are written in part."""
        code = self.code
        tile = slot.tile
        with code.loop(tile.size // (members * STORES_AT_ONCE)) as turn:
            numbers = ((turn * STORES_AT_ONCE + n) * members + member for n in range(STORES_AT_ONCE))
            points = [tile.oriented((number // tile.columns, number % tile.columns)) for number in numbers]
            values = [code.let(load(slot.pointer, tile.offset(point), tile.dtype)) for point in points]
            for point, value in zip(points, values, strict=True):
                if (place := window.at(at, point)).op == "load":
                    code.store(RESULT, place.offset, value, place.mask)
