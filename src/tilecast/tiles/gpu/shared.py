"""Tiles in shared memory: how they are laid out, and which reads bring a wave its fragments.

A tile's rows are cut into panels of at most 128 bytes, stored one after another, and then swizzled. The swizzle is
the one that the hardware demands, or else is derived: XOR swizzles are added while they remove bank conflicts from
the reads that the kernel really makes.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from tilecast.ir.expr import Expr
from tilecast.ir.expr.scalar import advance, load
from tilecast.ir.kernel import SHARED, effects, lanes_for, rearranged, words
from tilecast.support.dtypes import U8, DType
from tilecast.targets.gpu import Gpu
from tilecast.targets.layouts import Layout, Point, Swizzle, XorSwizzle, along, combine, repeated
from tilecast.tiles.gpu.threads import Threads

# Bytes.
WIDEST_PANEL = 128
WIDEST_ACCESS = 16
TILE_ALIGNMENT = 1024  # The period of the hardware's widest swizzle.


@dataclass(frozen=True)
class SharedTile:
    """Part of an operand, indexed by (m or n, k). If it `is_transposed`, its rows run along m or n and not along k."""

    shape: Point
    dtype: DType
    is_transposed: bool = False
    swizzles: tuple[Swizzle, ...] = ()

    def oriented(self, pair: Sequence[Any]) -> tuple[Any, Any]:
        """From the operand's indices to a row and a column, or back."""
        return (pair[1], pair[0]) if self.is_transposed else (pair[0], pair[1])

    @property
    def rows(self) -> int:
        return self.shape[self.is_transposed]

    @property
    def columns(self) -> int:
        return self.shape[not self.is_transposed]

    @property
    def panel(self) -> int:
        """In columns."""
        return math.gcd(self.columns, WIDEST_PANEL // self.dtype.bytes)

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def footprint(self) -> int:
        return -(-self.size * self.dtype.bytes // TILE_ALIGNMENT) * TILE_ALIGNMENT

    def unswizzled(self, point: Sequence[Any]) -> Any:
        row, column = self.oriented(point)
        return (column // self.panel * self.rows + row) * self.panel + column % self.panel

    def offset(self, point: Sequence[Any]) -> Any:
        offset = self.unswizzled(point)
        for swizzle in self.swizzles:
            offset = swizzle.apply(offset)
        return offset

    def point_at(self, offset: Any) -> tuple[Any, Any]:
        """Which element belongs at `offset`, counted from the start of the whole tile."""
        for swizzle in reversed(self.swizzles):
            offset = swizzle.invert(offset)
        line = offset // self.panel
        return self.oriented((line % self.rows, line // self.rows * self.panel + offset % self.panel))

    def with_hardware_swizzle(self) -> "SharedTile":
        """As TMA writes a tile, and as `wgmma` reads it."""
        access, stride = WIDEST_ACCESS // self.dtype.bytes, WIDEST_PANEL // self.dtype.bytes
        return replace(self, swizzles=(XorSwizzle(self.panel, access, stride),))


@dataclass(frozen=True)
class Reads:
    """The instructions that load one fragment. Each lane addresses `run` elements that lie side by side."""

    kind: Literal["plain", "matrices", "transposing"]
    lane: tuple[Point, ...]  # What each bit of a lane's number adds to the element that it addresses.
    run: int
    delivered: tuple[int, ...]  # The bits of an element's number that vary within one instruction's result.

    def origins(self, layout: Layout) -> list[Point]:
        others = [basis for bit, basis in enumerate(layout.element) if bit not in self.delivered]
        return [combine(others, n) for n in range(1 << len(others))]


def plan_reads(gpu: Gpu, tile: SharedTile, layout: Layout) -> Reads:
    item = tile.dtype.bytes
    contiguous = int(not tile.is_transposed)
    word = along(1, max(4 // item, 1))
    is_8x8 = layout.element[: len(word)] == word and layout.lane == (*along(1, 4, 4 // item), *along(0, 8))
    if gpu.has("ldmatrix") and is_8x8 and (item == 2 or not tile.is_transposed):
        matrices = layout.element[len(word) :][:2]  # Eight lanes address the rows of each.
        lanes = (*along(1 - contiguous, 8), *matrices, *repeated(4 >> len(matrices)))
        return Reads("matrices", lanes, 16 // item, tuple(range(len(word) + len(matrices))))
    is_16x4 = layout.element[:2] == along(1, 4) and layout.lane[:4] == along(0, 16)
    if gpu.has("transposing_read") and tile.is_transposed and item == 2 and is_16x4:
        return Reads("transposing", (*along(0, 4, 4), *along(1, 4), *layout.lane[4:]), 4, (0, 1))
    run = itertools.takewhile(layout.element.__contains__, along(contiguous, WIDEST_ACCESS // item))
    bits = tuple(map(layout.element.index, run))
    return Reads("plain", layout.lane, 1 << len(bits), bits)


def conflicts(gpu: Gpu, tile: SharedTile, layout: Layout) -> int:
    """The cycles that bank conflicts add to reading all of a tile in fragments."""
    reads = plan_reads(gpu, tile, layout)
    span = [end + 1 for end in combine((*layout.element, *layout.lane), -1)]
    corners = itertools.product(*(range(0, min(end, 64), step) for end, step in zip(tile.shape, span, strict=True)))
    origins = np.array([np.add(corner, origin) for corner in corners for origin in reads.origins(layout)])
    own = combine(reads.lane, np.arange(gpu.wave))
    offsets = tile.offset([origins[:, d, None] + own[d] for d in (0, 1)])
    return gpu.banks.conflicts(offsets * tile.dtype.bytes, reads.run * tile.dtype.bytes)


@lru_cache(1024)
def with_derived_swizzle(gpu: Gpu, tile: SharedTile, layout: Layout) -> SharedTile:
    """No group is narrower than a copy's widest access, which must stay in one piece."""
    least = WIDEST_ACCESS // tile.dtype.bytes
    powers = [1 << n for n in range(5)]
    family = [
        XorSwizzle(least * access * groups, least * access, per_phase=phase)
        for groups, access, phase in itertools.product(powers[:0:-1], powers[:4], powers)
        if access * groups <= 16 and tile.size % (least * access * groups) == 0
    ]
    while lost := conflicts(gpu, tile, layout):
        trials = [replace(tile, swizzles=(*tile.swizzles, swizzle)) for swizzle in family]
        scores = [conflicts(gpu, trial, layout) for trial in trials]
        if min(scores, default=lost) >= lost:
            break
        tile = trials[scores.index(min(scores))]
    return tile


@dataclass(frozen=True)
class Staged:
    """A tile at a place in shared memory."""

    tile: SharedTile
    start: Expr  # In bytes.

    @property
    def pointer(self) -> Expr:
        return advance(SHARED, self.start, U8)

    def address(self, offset: Expr) -> Expr:
        return advance(self.pointer, offset, self.tile.dtype)

    def offsets(self, threads: Threads, layout: Layout, corner: Sequence[Any]) -> tuple[Reads, list[Expr]]:
        """What this lane addresses in each instruction, for the fragment at `corner`."""
        reads = plan_reads(threads.gpu, self.tile, layout)
        own = combine(reads.lane, threads.lane)
        points = ([own[d] + corner[d] + origin[d] for d in (0, 1)] for origin in reads.origins(layout))
        return reads, list(map(self.tile.offset, points))

    def fragment(self, threads: Threads, layout: Layout, corner: Sequence[Any], as_words: bool) -> Expr:
        code = threads.code
        dtype = self.tile.dtype
        reads, offsets = self.offsets(threads, layout, corner)
        if reads.kind == "transposing":
            return rearranged([code.emit(effects.LoadTransposed(self.address(at))) for at in offsets])
        if reads.kind == "matrices":
            count = (1 << len(reads.delivered)) * dtype.bytes // 4
            loads = (effects.LoadMatrices(self.address(at), count, self.tile.is_transposed) for at in offsets)
            return rearranged(list(map(code.emit, loads)))
        runs = [code.let(load(self.pointer, at + lanes_for(reads.run), dtype)) for at in offsets]
        order = [*reads.delivered, *(bit for bit in range(len(layout.element)) if bit not in reads.delivered)]
        if as_words and order == sorted(order) and reads.run * dtype.bytes >= 4:
            return rearranged(list(map(words, runs)))
        pattern = [sum((n >> bit & 1) << place for place, bit in enumerate(order)) for n in range(layout.count)]
        return words(rearranged(runs, pattern)) if as_words else rearranged(runs, pattern)
