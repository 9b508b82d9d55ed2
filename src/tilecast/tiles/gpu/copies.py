"""The ways to bring a tile from global to shared memory.

Where threads copy, they write shared memory in order and the *source* takes the inverse swizzle. DMA leaves no
other choice, and for the rest it means that no write has a bank conflict.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from tilecast.ir.expr import TRUE, ZERO, Expr, Size, as_index, index
from tilecast.ir.expr.rewrite import masked, substitute
from tilecast.ir.expr.scalar import advance
from tilecast.ir.kernel import Builder, effects, lanes_for
from tilecast.tiles.gpu.shared import WIDEST_ACCESS, SharedTile, Staged
from tilecast.tiles.gpu.threads import Bindings, Threads
from tilecast.tiles.gpu.windows import TensorMap, Window

Method = Literal["registers", "async", "dma", "tma"]


@dataclass(frozen=True)
class Copy:
    window: Window
    tile: SharedTile
    start: int  # Of the first stage, in bytes.
    method: Method
    width: int  # The elements that a thread moves at once.
    is_constant: bool
    tensor_map: tuple[Expr, TensorMap] | None = None  # With the parameter that holds it.

    def staged(self, stage: Size) -> Staged:
        return Staged(self.tile, as_index(stage) * self.tile.footprint + self.start)

    def rounds(self, threads: Threads) -> int:
        return -(-self.tile.size // (threads.count * self.width))

    def _offsets(self, threads: Threads) -> Iterator[tuple[Expr, Expr]]:
        """In each round: where this wave's share starts within the whole tile, and this lane's within that."""
        for n in range(self.rounds(threads)):
            yield (n * threads.waves + threads.wave) * threads.gpu.wave * self.width, threads.lane * self.width

    def _source(self, at: Bindings, wave_base: Expr, own: Expr, lanes: Expr = ZERO) -> Expr:
        row, column = self.tile.oriented(self.tile.point_at(wave_base + own))
        return self.window.at(at, self.tile.oriented((row, column + lanes)))

    def begin(self, threads: Threads, at: Bindings, stage: Size, is_wanted: Expr = TRUE) -> Callable[[], None]:
        """Start to copy with all of `threads`. Returns what must be emitted later, before the barrier."""
        code = threads.code
        staged = self.staged(stage)
        lanes = lanes_for(self.width)
        stores = []
        for wave_base, own in self._offsets(threads):
            offset = wave_base + own
            is_inside = wave_base + own < self.tile.size
            if self.method == "registers":
                value = masked(self._source(at, wave_base, own, lanes), is_inside & is_wanted)
                stores.append((offset + lanes, code.let(value), is_inside))
                continue
            source = self._source(at, wave_base, own)
            if self.method == "dma":
                self._transfer(threads, staged.address(wave_base), source, is_wanted)
                continue
            pointer, position, mask = source.args if source.op == "load" else (*self._nothing(), ~TRUE)
            with code.when(is_inside):
                address = advance(pointer, masked(position, is_wanted), source.dtype)  # A table ends too.
                size = self.width * source.dtype.bytes
                code.emit(effects.CopyAsync(staged.address(offset), address, mask & is_wanted, size))

        def finish() -> None:
            for offset, value, mask in stores:
                code.store(staged.pointer, offset, value, mask)

        return finish

    def _nothing(self) -> tuple[Expr, Expr]:
        """Some address, for a round that lies wholly beyond the tensor's edge."""
        return self.window.value.pointer, ZERO

    def _transfer(self, threads: Threads, destination: Expr, source: Expr, is_wanted: Expr) -> None:
        """What all lanes share goes into the buffer's base, so that the lanes' own offsets stay fixed in the loop."""
        pointer, position, mask = source.args if source.op == "load" else (*self._nothing(), ~TRUE)
        moving = {threads.lane, threads.wave}
        terms = index.terms(position).items()
        common = index.from_terms({m: c for m, c in terms if m and not any(atom.free & moving for atom in m)})
        if (position - common).low < 0:
            common = ZERO
        base = advance(pointer, common, source.dtype)
        own = (position - common) * source.dtype.bytes
        threads.code.emit(effects.Transfer(destination, base, is_wanted, own, mask, self.width * source.dtype.bytes))

    def request(self, code: Builder, at: Bindings, stage: Size, mbarrier: Expr, rank: Expr) -> None:
        """Have TMA do it, from one thread. Blocks that want the same tile each fetch some rows for all."""
        assert self.tensor_map is not None
        tile = self.tile
        parameter, described = self.tensor_map
        parts = tile.rows // described.box[1]
        first_row = rank * described.box[1] if parts > 1 else ZERO
        code.emit(effects.MBarrierExpect(mbarrier, tile.size * tile.dtype.bytes))
        for column in range(0, tile.columns, tile.panel):
            corner = tile.oriented((first_row, column))
            here = {**at, **dict(zip(self.window.axes, corner, strict=True))}
            coordinates = [substitute(dimension.coordinate, here) for dimension in described.dimensions]
            destination = self.staged(stage).address(tile.unswizzled(corner))
            code.emit(effects.TmaLoad(destination, mbarrier, parameter, tuple(coordinates), parts))


def transfer_width(window: Window, tile: SharedTile, threads: int) -> int:
    """The elements of a DMA transfer: 16 bytes or 4, such that all waves make equally many. 0 if neither will do."""
    run = window.widest_run(not tile.is_transposed)
    item = tile.dtype.bytes
    widths = (size // item for size in (WIDEST_ACCESS, 4))
    return next((width for width in widths if width <= run and tile.size % (threads * width) == 0), 0)
