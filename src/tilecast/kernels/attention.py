"""The attention kernel: an online softmax over blocks of keys, with lanes across the queries.

Working on the transposed scores, Sᵀ = K·Qᵀ and Oᵀ = Vᵀ·Pᵀ, has two merits. Keys and values are the broadcast
operands, so they are read where they lie, at any strides. And the softmax runs down the rows of Sᵀ, so it needs
no reduction across lanes. Only a task's own queries, and its results, are transposed.
"""

import math
import os
from dataclasses import dataclass

from tilecast.dtypes import F32, DType
from tilecast.ir import index
from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, const, lane, variable
from tilecast.ir.kernel import Builder
from tilecast.ir.maths import exp_of_nonpositive
from tilecast.ir.nest import RESULT, LoopNest, extents, flattened, stride_of
from tilecast.ir.patterns import AttentionParts, anchor_of
from tilecast.ir.reduction import SOFTMAX_ZERO_IF_MASKED, SOFTMAX_ZERO_IF_NAN, axes_of, extent_of, reducer_of
from tilecast.ir.rewrite import estimate, find, masked, substitute
from tilecast.ir.scalar import load, maximum, select
from tilecast.kernels.base import Kernel
from tilecast.targets.cpu import Cpu
from tilecast.tiles.registers import RegisterTile, best_shape, tile_rows, unrolled_steps
from tilecast.tiles.transpose import Source, for_each_vector
from tilecast.tiles.vectors import Step, block_length, evaluate


def T(name, default):
    return type(default)(os.environ.get(name, default))


Bindings = dict[Expr, Expr]


@dataclass(frozen=True)
class AttentionSchedule:
    tile_rows: int
    block_queries: int
    block_keys: int


class AttentionKernel(Kernel):
    def __init__(self, nest: LoopNest, cpu: Cpu) -> None:
        super().__init__(nest, cpu)
        attention = anchor_of(nest.value)
        parts = None if attention is None else AttentionParts.of(nest.axes, attention)
        assert attention is not None and parts is not None
        self.attention, self.parts = attention, parts
        self.queries = max(parts.queries, key=lambda a: estimate(a.extent))
        self.batch = [a for a in nest.axes if a is not self.queries and a not in parts.depth]
        self.key_depth, self.value_depth = extent_of(parts.dot), index.product(extents(parts.depth))
        self.width = cpu.lanes(F32)

        shape = best_shape(cpu, self.width, [parts.keys.extent, self.value_depth], self.queries.extent, most_rows=8)
        if T("AR", 0):
            shape = type(shape)(T("AR", 0), T("AV", 0))
        queries = shape.vectors * self.width
        keys = max(T("AK", cpu.l1_bytes // 3) // (queries * F32.bytes) // shape.rows, 1) * shape.rows
        self.schedule = AttentionSchedule(shape.rows, queries, keys)
        self.columns = [vector * self.width + lane(self.width) for vector in range(shape.vectors)]
        self.counts = [*extents(self.batch), index.ceildiv(self.queries.extent, queries)]
        self.tasks = index.product(self.counts)
        self.work = self.tasks * queries * parts.keys.extent * (self.key_depth + self.value_depth)
        self.reasons = [f"scores exist only for {keys} keys by {queries} queries at a time, in the L1 cache"]

    def _array(self, rows: int, dtype: DType = F32) -> "_Rows":
        return _Rows(self.scratch(rows * self.schedule.block_queries, dtype), self.schedule.block_queries, dtype)

    def emit(self, code: Builder, task: Expr) -> None:
        s, parts, lanes = self.schedule, self.parts, lane(self.width)
        *batch, query_block = map(code.bounded, index.unravel(task, self.counts), self.counts)
        at = dict(zip(self.batch, batch, strict=True))
        first_query = query_block * s.block_queries
        queries, results = self._array(self.key_depth.value), self._array(self.value_depth.value + s.tile_rows)
        scores = self._array(s.block_keys)

        def query(k: Expr, column: Expr) -> Expr:
            return self._for_query(parts.query, at | flattened(axes_of(parts.dot), k), first_query + column)

        queries.fill(code, self.width, self.key_depth, query)
        peaks = [code.local(const(-math.inf, F32), lanes) for _ in self.columns]
        totals = [code.local(const(0, F32), lanes) for _ in self.columns]
        with code.loop(maximum(index.ceildiv(parts.keys.extent, s.block_keys), 1)) as key_block:
            first_key, keys = key_block * s.block_keys, block_length(parts.keys.extent, key_block, s.block_keys)
            earlier = [code.let(peak) for peak in peaks]
            self._multiply_keys(code, at, first_key, keys, queries, scores)
            self._finish_scores(code, at, first_query, first_key, keys, scores, peaks)
            # While a row is all -inf, shifting by 0 keeps its weights 0 rather than NaN.
            shifts = [code.let(select(peak.eq(-math.inf), 0, peak)) for peak in peaks]
            decays = [code.let(exp_of_nonpositive(old - shift)) for old, shift in zip(earlier, shifts, strict=True)]
            self._exponentiate(code, keys, scores, shifts, decays, totals)
            self._multiply_values(code, at, first_key, keys, scores, results, decays, key_block > 0)
        self._store_results(code, at, query_block, results, totals)

    def _for_query(self, value: Expr, at: Bindings, query: Expr) -> Expr:
        """`value` for a query that may lie past the last one."""
        return masked(substitute(value, at | {self.queries: query}), query < self.queries.extent)

    def _multiply_keys(
        self, code: Builder, at: Bindings, first: Expr, count: Expr, queries: "_Rows", scores: "_Rows"
    ) -> None:
        parts, height = self.parts, self.schedule.tile_rows
        with code.loop(index.ceildiv(count, height)) as n:
            for rows in tile_rows(code, first + n * height, parts.keys.extent, height):
                tile = RegisterTile(code, lane(self.width), len(rows), len(self.columns), lambda *_: const(0, F32))
                for k in unrolled_steps(code, self.key_depth, 2):
                    here = at | flattened(axes_of(parts.dot), k)
                    numbers = [substitute(parts.key, here | {parts.keys: row}) for row in rows]
                    tile.multiply_add(numbers, [queries.get(k, column) for column in self.columns])
                for row, vector, dot in tile:
                    scores.put(code, n * height + row, self.columns[vector], dot)

    def _finish_scores(
        self,
        code: Builder,
        at: Bindings,
        first_query: Expr,
        first: Expr,
        count: Expr,
        scores: "_Rows",
        peaks: list[Expr],
    ) -> None:
        """Apply the scale, mask and bias to the dot products, and find their maxima."""
        parts = self.parts
        dot = variable("dot", F32)
        score = substitute(parts.score, {parts.dot: dot})
        # A mask or a bias lies along the keys, so it is transposed first.
        staged = {}
        for read in find(score, "load"):
            if stride_of(read, self.queries) not in (ZERO, ONE) and stride_of(read, parts.keys) is ONE:

                def source(key: Expr, column: Expr, read: Expr = read) -> Expr:
                    return self._for_query(read, at | {parts.keys: first + key}, first_query + column)

                staged[read] = self._array(self.schedule.block_keys, read.dtype)
                staged[read].fill(code, self.width, count, source)
        with code.loop(count) as key:
            for column, peak in zip(self.columns, peaks, strict=True):
                here = at | {parts.keys: first + key, self.queries: first_query + column}
                here |= {old: code.let(rows.get(key, column)) for old, rows in (staged | {dot: scores}).items()}
                finished = code.let(evaluate(score, here, first_query + column < self.queries.extent))
                scores.put(code, key, column, finished)
                code.assign(peak, select(finished > peak, finished, peak))  # A NaN reaches the total regardless.

    def _exponentiate(
        self, code: Builder, count: Expr, scores: "_Rows", shifts: list[Expr], decays: list[Expr], totals: list[Expr]
    ) -> None:
        for total, decay in zip(totals, decays, strict=True):
            code.assign(total, total * decay)
        with code.loop(count) as key:
            for column, shift, total in zip(self.columns, shifts, totals, strict=True):
                weight = code.let(exp_of_nonpositive(scores.get(key, column) - shift))
                scores.put(code, key, column, weight)
                code.assign(total, total + weight)

    def _multiply_values(
        self,
        code: Builder,
        at: Bindings,
        first: Expr,
        count: Expr,
        weights: "_Rows",
        results: "_Rows",
        decays: list[Expr],
        resumes: Expr,
    ) -> None:
        parts, height = self.parts, self.schedule.tile_rows
        with code.loop(index.ceildiv(self.value_depth, height)) as n:
            for rows in tile_rows(code, n * height, self.value_depth, height):

                def so_far(row: int, vector: int) -> Expr:
                    return results.get(n * height + row, self.columns[vector], resumes) * decays[vector]

                tile = RegisterTile(code, lane(self.width), len(rows), len(self.columns), so_far)
                for key in unrolled_steps(code, count, 2):
                    here = at | {parts.keys: first + key}
                    numbers = [substitute(parts.value, here | flattened(parts.depth, row)) for row in rows]
                    tile.multiply_add(numbers, [weights.get(key, column) for column in self.columns])
                for row, vector, total in tile:
                    results.put(code, n * height + row, self.columns[vector], total)

    def _store_results(
        self, code: Builder, at: Bindings, query_block: Expr, results: "_Rows", totals: list[Expr]
    ) -> None:
        reducer, block = reducer_of(self.attention), self.schedule.block_queries
        inverses = [code.let(1 / total) for total in totals]
        with code.loop(self.value_depth) as row:
            for column, total, inverse in zip(self.columns, totals, inverses, strict=True):
                average = results.get(row, column) * inverse
                if reducer == SOFTMAX_ZERO_IF_NAN:
                    average = select(total > 0, average, 0)
                else:
                    is_zero = total.eq(0) if reducer == SOFTMAX_ZERO_IF_MASKED else self.parts.keys.extent.eq(0)
                    average = select(is_zero, 0, average)
                results.put(code, row, column, average)

        def sink(query: Expr, step: Step, vector: Expr) -> None:
            here = at | flattened(self.parts.depth, step.position) | {self.queries: query_block * block + query}
            value = evaluate(self.nest.value, here | {self.attention: vector}, step.mask)
            code.store(RESULT, substitute(self.nest.offset, here), value, step.mask)

        count = block_length(self.queries.extent, query_block, block)
        for_each_vector(code, self.width, count, self.value_depth, lambda query, row: results.get(row, query), sink)


@dataclass(frozen=True)
class _Rows:
    """A scratch array with a column for each of the task's queries."""

    pointer: Expr
    length: int
    dtype: DType

    def get(self, row: Expr, column: Expr, mask: Expr = TRUE) -> Expr:
        return load(self.pointer, row * self.length + column, self.dtype, mask)

    def put(self, code: Builder, row: Expr, column: Expr, value: Expr) -> None:
        code.store(self.pointer, row * self.length + column, value)

    def fill(self, code: Builder, width: int, rows: Expr, source: Source) -> None:
        for_each_vector(
            code, width, rows, self.length, source, lambda row, step, v: self.put(code, row, step.position, v)
        )
