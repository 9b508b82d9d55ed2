"""Attention's two products for one block of keys, in vectors or in AMX's tiles. Lanes run across the queries."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilecast.ir.expr import Expr, const, index, lane
from tilecast.ir.expr.patterns import lookups_in, without_casts
from tilecast.ir.expr.rewrite import masked, substitute
from tilecast.ir.kernel import Builder
from tilecast.kernels.attention import Attention
from tilecast.support.dtypes import F32, U32, DType
from tilecast.targets.atoms import TILE_ROWS, Atom
from tilecast.tiles.cpu import amx
from tilecast.tiles.cpu.products import Product, side_by_side
from tilecast.tiles.cpu.registers import RegisterTile, tile_rows, unrolled_steps
from tilecast.tiles.cpu.scratch import Matrix
from tilecast.tiles.cpu.transpose import Source
from tilecast.tiles.vectors import block_length

LARGEST_GATHERED = 2**18  # Bytes of a block. A larger copy would leave the cache, and might not fit a thread's scratch.

Sums = Iterator[tuple[Expr, int, Expr]]  # A row, the number of a vector of queries, and its sums.


@dataclass(frozen=True)
class AttentionSchedule:
    tile_rows: int
    block_queries: int
    block_keys: int
    unroll: int

    def lanes(self, width: int) -> list[Expr]:
        """The queries of each of a block's vectors."""
        return [first + lane(width) for first in range(0, self.block_queries, width)]


@dataclass(frozen=True)
class BlockProducts:
    """Over `count` keys from `first` on. Each operand that a method takes has a column for each query."""

    code: Builder
    scratch: Callable[[int, DType], Expr]
    width: int
    schedule: AttentionSchedule
    attention: Attention
    at: dict[Expr, Expr]  # The batch.
    first: Expr
    count: Expr

    def find_scores(self, dot: Product, queries: Matrix, scores: Matrix) -> None:
        if dot.atom and dot.in_tiles:
            self._scores_in_tiles(dot.atom, self._rows(dot.number, dot.depth), dot.depth.extent, queries, scores)
            return
        code = self.code
        height = self.schedule.tile_rows
        key = self._near(dot.number, dot.depth)
        with code.loop(index.ceildiv(self.count, height)) as n:
            for rows in tile_rows(code, self.first + n * height, self.attention.keys.extent, height):
                own = [row - self.first for row in rows]
                for row, vector, total in self._in_vectors(dot.atom, own, key, dot.depth.extent, queries):
                    scores.put(code, n * height + row, self._lanes[vector], total)

    def weighted_values(self, atom: Atom | None, weights: Matrix) -> Sums:
        """With an `atom`, the `weights` of two keys share a word."""
        code = self.code
        a = self.attention
        if atom and atom.in_tiles:
            yield from self._values_in_tiles(atom, weights)
            return
        height = self.schedule.tile_rows
        steps = index.ceildiv(self.count, 2) if atom else self.count
        if atom:
            pairs = self._matrix(self.schedule.block_keys // 2 + 1, a.column.extent.value, U32)
            pairs.fill(code, self.width, steps, a.column.extent, self._pair_of_values)
        value = pairs.get if atom else self._near(a.value, a.column)
        with code.loop(index.ceildiv(a.column.extent, height)) as n:
            for rows in tile_rows(code, n * height, a.column.extent, height):
                for row, vector, total in self._in_vectors(atom, rows, lambda row, k: value(k, row), steps, weights):
                    yield n * height + row, vector, total

    @property
    def _lanes(self) -> list[Expr]:
        return self.schedule.lanes(self.width)

    def _matrix(self, rows: int, columns: int, dtype: DType) -> Matrix:
        stride = -(-columns // self.width) * self.width
        return Matrix(self.scratch(rows * stride, dtype), stride, dtype)

    def _rows(self, operand: Expr, along: Expr) -> Source:
        return lambda key, k: substitute(operand, self.at | {self.attention.keys: self.first + key, along: k})

    def _near(self, operand: Expr, along: Expr) -> Source:
        """Rows that a table chooses, or that are narrow, are copied into cache. Others are read where they lie."""
        read = without_casts(operand)
        is_looked_up = any(self.attention.keys in lookup.free for lookup in lookups_in(read))
        is_small = self.schedule.block_keys * along.extent.value * operand.dtype.bytes <= LARGEST_GATHERED
        if not (is_small and (is_looked_up or read is not operand)):
            return self._rows(operand, along)
        copy = self._matrix(self.schedule.block_keys, along.extent.value, operand.dtype)
        copy.fill(self.code, self.width, self.count, along.extent, self._rows(operand, along))
        return copy.get

    def _pair_of_values(self, pair: Expr, column: Expr) -> Expr:
        value = self._rows(without_casts(self.attention.value), self.attention.column)
        return side_by_side([masked(value(key, column), key < self.count) for key in (2 * pair, 2 * pair + 1)])

    def _in_vectors(
        self, atom: Atom | None, rows: list[Expr], left: Source, steps: Expr, right: Matrix
    ) -> RegisterTile:
        tile = RegisterTile(self.code, lane(self.width), len(rows), len(self._lanes), F32, atom)
        for k in unrolled_steps(self.code, steps, self.schedule.unroll):
            tile.multiply_add([left(row, k) for row in rows], [right.get(k, lanes) for lanes in self._lanes])
        return tile

    def _scores_in_tiles(self, atom: Atom, key: Source, words: Expr, queries: Matrix, scores: Matrix) -> None:
        code = self.code
        spare = self._matrix(amx.SIDE, words.value, U32)
        shape = amx.SIDE, self.schedule.block_queries, words
        with code.loop(index.ceildiv(self.count, amx.SIDE)) as n:
            rows = block_length(self.count, n, amx.SIDE)
            keys = amx.in_rows(code, lambda row, k: key(n * amx.SIDE + row, k), rows, words, amx.SIDE, spare)
            amx.multiply(code, atom, (keys, queries), scores.starting_at(n * amx.SIDE, 0), shape)

    def _values_in_tiles(self, atom: Atom, weights: Matrix) -> Sums:
        code = self.code
        s = self.schedule
        columns = self.attention.column.extent
        pairs = index.ceildiv(self.count, 2)
        words = index.ceildiv(pairs, TILE_ROWS) * TILE_ROWS
        weights.starting_at(pairs, 0).fill(code, self.width, words - pairs, s.block_queries, lambda *_: const(0, U32))
        values = self._matrix(amx.SIDE, s.block_keys // 2, U32)
        sums = self._matrix(amx.SIDE, s.block_queries, F32)
        with code.loop(index.ceildiv(columns, amx.SIDE)) as n:
            first = n * amx.SIDE
            rows = block_length(columns, n, amx.SIDE)
            values.fill(code, self.width, rows, words, lambda row, pair: self._pair_of_values(pair, first + row))
            amx.multiply(code, atom, (values, weights), sums, (amx.SIDE, s.block_queries, words))
            with code.loop(rows) as row:
                for vector, lanes in enumerate(self._lanes):
                    yield first + row, vector, sums.get(row, lanes)
