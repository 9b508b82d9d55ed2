"""The attention kernel: an online softmax over blocks of keys, with lanes across the queries.

Working on the transposed scores, Sᵀ = K·Qᵀ and Oᵀ = Vᵀ·Pᵀ, has two merits. Keys and values are the broadcast
operands, so they are read where they lie, at any strides. And the softmax runs down the rows of Sᵀ, so it needs
no reduction across lanes. Only a task's own queries, and its results, are transposed.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tilecast.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, const, index, lane
from tilecast.ir.expr.maths import attention_weight
from tilecast.ir.expr.patterns import is_attention, without_casts
from tilecast.ir.expr.reduction import operands_of, reduce_lanes
from tilecast.ir.expr.rewrite import find, masked, substitute
from tilecast.ir.expr.scalar import all_of, bitcast, load, maximum, multiply_add, select
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import RESULT, LoopNest, extents, stride_of
from tilecast.kernels.attention import AVERAGE, DOT, LOG_SUM_EXP, Attention, log_sum_exp
from tilecast.kernels.cpu.attention_products import AttentionSchedule, BlockProducts
from tilecast.kernels.cpu.base import CpuKernel
from tilecast.support.dtypes import BF16, F32, U32, DType
from tilecast.targets.cpu import Cpu
from tilecast.tiles.cpu import amx
from tilecast.tiles.cpu.products import products
from tilecast.tiles.cpu.registers import TileShape, ranked_shapes
from tilecast.tiles.cpu.scratch import Matrix
from tilecast.tiles.cpu.transpose import for_each_vector
from tilecast.tiles.vectors import Step, block_length, evaluate, prefetch, vector_steps

Bindings = dict[Expr, Expr]

# Masks add -inf or the least float. A score below the first number has no weight beside one above the second.
MASKED_SCORE = -1e30
LIVE_SCORE = -1e29
ROW_CYCLES = 0.4  # Keys and values come from afar for each block of queries, so wide blocks pay.


@dataclass(frozen=True)
class _Block:
    """A task's queries against `count` keys from `first` on."""

    at: Bindings  # The batch.
    first_query: Expr
    first: Expr
    count: Expr
    scores: Matrix
    staged: dict[Expr, Matrix]  # Masks and biases, transposed.


def _is_masked(score: Expr) -> Expr:
    """Whether a score is hugely negative whatever its dot product is."""
    if DOT not in score.free:
        return score <= MASKED_SCORE
    match score:
        case Expr("select", (condition, a, b)) if DOT not in condition.free:
            return (condition & _is_masked(a)) | (~condition & _is_masked(b))
        case Expr("add", (a, b)):
            return _is_masked(a) | _is_masked(b)
    return FALSE


def _in_bf16(low: Expr, high: Expr) -> Expr:
    """Two weights in one word. Ties go up, and a NaN may be lost: it is in the row's total as well."""
    low, high = (bitcast(x, U32) + 0x8000 for x in (low, high))
    return low >> 16 | high & 0xFFFF0000


class AttentionKernel(CpuKernel):
    schedule: AttentionSchedule

    def __init__(self, nest: LoopNest, cpu: Cpu, attention: Attention) -> None:
        super().__init__(nest, cpu)
        self.attention = attention
        self.batch = attention.batch
        self.queries = attention.queries
        self.keys = attention.keys
        self.column = attention.column
        self.value = attention.value
        self.width = cpu.lanes(F32)
        self.key_row = attention.key, attention.depth
        sizes = self.keys.extent, self.queries.extent
        self.dot = products(cpu, attention.key, attention.query, attention.depth, sizes)[0]
        self.tile_atom = self.dot.atom if self.dot.in_tiles else None
        # Weights are rounded as the values are, where an instruction takes them so and the result is rounded too.
        is_narrow = without_casts(self.value).dtype is nest.value.dtype is BF16
        self.weighing = self.dot.atom if is_narrow else None
        self.score = self.with_packed_constants(attention.score, self.queries)
        self.is_masked = _is_masked(self.score)

        heights = self.keys.extent, self.column.extent
        shapes = ranked_shapes(cpu, self.width, heights, self.queries.extent, 8, row_cycles=ROW_CYCLES)
        self._shapes = [shape for shape in shapes if not self.tile_atom or shape.vectors * self.width % amx.SIDE == 0]
        self.candidates = self._schedules(self._shapes[:3])

    def _schedules(self, shapes: Sequence[TileShape]) -> list[AttentionSchedule]:
        l1 = self.cpu.l1_bytes
        return [self._blocked(shape, size) for size in (l1 // 3, l1 // 6, l1) for shape in shapes]

    def feasible_schedules(self) -> list[AttentionSchedule]:
        return self._schedules(self._shapes)

    def adopt(self, schedule: AttentionSchedule) -> None:
        self.schedule = s = schedule
        self.lanes = s.lanes(self.width)
        self.counts = [*extents(self.batch), index.ceildiv(self.queries.extent, s.block_queries)]
        self.tasks = index.product(self.counts)
        self.work = self.tasks * s.block_queries * self.keys.extent * (self.key_row[1].extent + self.column.extent)
        self.skips = self.is_masked is not FALSE and self.keys.extent.high > s.block_keys
        self.reasons = [f"scores exist only for {s.block_keys} keys by {s.block_queries} queries at a time, in L1"]
        if self.dot.atom:
            self.reasons.append(f"{self.dot.atom} takes {'both products' if self.weighing else 'the first product'}")
        if self.skips:
            self.reasons.append("blocks that the mask hides altogether are skipped")

    def _blocked(self, shape: TileShape, score_bytes: int) -> AttentionSchedule:
        queries = shape.vectors * self.width
        rows = amx.SIDE if self.tile_atom else shape.rows
        keys = max(score_bytes // (queries * F32.bytes * rows), 1) * rows
        return AttentionSchedule(shape.rows, queries, keys, shape.unroll_from_scratch(self.cpu))

    @property
    def tuned_value(self) -> Expr:
        """Where an instruction takes bf16, one entry serves values in either type."""
        (attention, *_) = filter(is_attention, find(self.nest.value, "reduce"))
        value = operands_of(attention)[1]
        if self.dot.atom is None or (read := without_casts(value)).op != "load":
            return self.nest.value
        return substitute(self.nest.value, {value: load(read.pointer, read.offset, F32, read.mask)})

    def values(self) -> Sequence[Expr]:
        epilogue = self.attention.epilogue
        return [epilogue, self.score, self.dot.number, self.dot.vector, self.value, self.keys.extent]

    def _array(self, rows: int, dtype: DType = F32) -> Matrix:
        return Matrix(self.scratch(rows * self.schedule.block_queries, dtype), self.schedule.block_queries, dtype)

    def _for_query(self, value: Expr, at: Bindings, query: Expr) -> Expr:
        """`value` for a query that may lie past the last one."""
        return masked(substitute(value, at | {self.queries: query}), query < self.queries.extent)

    def _prefetch_key(self, code: Builder, at: Bindings, key: Expr) -> None:
        read = substitute(without_casts(self.dot.number), at | {self.keys: key})
        prefetch(code, read, self.dot.depth, self.dot.depth.extent.value)

    def _prefetch_start(self, code: Builder, at: Bindings, query_block: Expr) -> None:
        """Rows lie too far apart for the hardware to guess: ask for the queries, the first keys and the result."""
        s = self.schedule
        depth = self.dot.depth
        result = load(RESULT, self.attention.offset, self.nest.value.dtype)
        with code.loop(block_length(self.queries.extent, query_block, s.block_queries)) as query:
            here = at | {self.queries: query_block * s.block_queries + query}
            prefetch(code, substitute(without_casts(self.dot.vector), here), depth, depth.extent.value)
            prefetch(code, substitute(result, here), self.column, self.column.extent.value)
        with code.loop(block_length(self.keys.extent, ZERO, s.block_keys)) as key:
            self._prefetch_key(code, at, key)

    def emit(self, code: Builder, task: Expr) -> None:
        s = self.schedule
        depth = self.dot.depth
        *batch, query_block = map(code.bounded, index.unravel(task, self.counts), self.counts)
        at = dict(zip(self.batch, batch, strict=True))
        first_query = query_block * s.block_queries
        queries = self._array(depth.extent.value, self.dot.vector.dtype)
        scores = self._array(s.block_keys + s.tile_rows)
        results = self._array(self.column.extent.value)
        self._prefetch_start(code, at, query_block)
        weights = self._array(s.block_keys // 2 + 1, U32) if self.weighing else scores
        queries.fill(
            code,
            self.width,
            depth.extent,
            s.block_queries,
            lambda k, n: self._for_query(self.dot.vector, at | {depth: k}, first_query + n),
        )
        results.fill(code, self.width, self.column.extent, s.block_queries, lambda *_: const(0, F32))
        peaks = [code.local(const(-math.inf, F32), lane(self.width)) for _ in self.lanes]
        totals = [code.local(const(0, F32), lane(self.width)) for _ in self.lanes]
        with code.loop(maximum(index.ceildiv(self.keys.extent, s.block_keys), 1)) as key_block:
            count = block_length(self.keys.extent, key_block, s.block_keys)
            block = _Block(at, first_query, key_block * s.block_keys, count, scores, {})
            self._stage_masks(code, block)
            with code.when(~self._is_hidden(code, block, peaks) if self.skips else TRUE):
                earlier = [code.let(peak) for peak in peaks]
                both = BlockProducts(code, self.scratch, self.width, s, self.attention, at, block.first, count)
                both.find_scores(self.dot, queries, scores)
                self._finish_scores(code, block, peaks)
                # While a row is all -inf, shifting by 0 keeps its weights 0 rather than NaN.
                shifts = [code.let(select(peak.eq(-math.inf), 0, peak)) for peak in peaks]
                decays = [code.let(attention_weight(old - shift)) for old, shift in zip(earlier, shifts, strict=True)]
                sums = self._exponentiate(code, block, shifts, weights)
                for total, decay, own in zip(totals, decays, sums, strict=True):
                    code.assign(total, multiply_add(total, decay, own))
                for row, vector, own in both.weighted_values(self.weighing, weights):
                    place = row, self.lanes[vector]
                    results.put(code, *place, multiply_add(results.get(*place), decays[vector], own))
        self._store_results(code, at, query_block, results, totals)
        for output, (lanes, peak, total) in itertools.product(
            self.attention.statistics, zip(self.lanes, peaks, totals, strict=True)
        ):
            here = at | {self.queries: first_query + lanes, LOG_SUM_EXP: log_sum_exp(peak, total)}
            is_real = first_query + lanes < self.queries.extent
            code.store(output.pointer, substitute(output.offset, here), substitute(output.value, here), is_real)

    def _stage_masks(self, code: Builder, block: _Block) -> None:
        """A mask or a bias lies along the keys, so it is transposed first."""
        for read in find(self.score, "load"):
            if stride_of(read, self.queries) not in (ZERO, ONE) and stride_of(read, self.keys) is ONE:

                def source(key: Expr, column: Expr, read: Expr = read) -> Expr:
                    return self._for_query(read, block.at | {self.keys: block.first + key}, block.first_query + column)

                block.staged[read] = self._array(self.schedule.block_keys, read.dtype)
                block.staged[read].fill(code, self.width, block.count, self.schedule.block_queries, source)

    def _at_score(self, code: Builder, value: Expr, block: _Block, key: Expr, lanes: Expr) -> Expr:
        """Evaluate part of the score's formula for one key and a vector of queries."""
        at = block.at | {self.keys: block.first + key, self.queries: block.first_query + lanes}
        at |= {old: code.let(rows.get(key, lanes)) for old, rows in (block.staged | {DOT: block.scores}).items()}
        return code.let(evaluate(value, at, block.first_query + lanes < self.queries.extent))

    def _is_hidden(self, code: Builder, block: _Block, peaks: list[Expr]) -> Expr:
        """Whether every query has met a real key already, and has all of this block's masked."""

        def for_all_queries(conditions: Sequence[Expr]) -> Expr:
            spare = (block.first_query + lanes >= self.queries.extent for lanes in self.lanes)
            vector = all_of(condition | is_spare for condition, is_spare in zip(conditions, spare, strict=True))
            return reduce_lanes("min", code.local(vector, lane(self.width)))

        hidden = code.local(for_all_queries([peak > LIVE_SCORE for peak in peaks]) & (block.first > 0))
        key = code.local(ZERO)
        with code.repeat_while(hidden & (key < block.count)):
            code.assign(
                hidden,
                for_all_queries([self._at_score(code, self.is_masked, block, key, lanes) for lanes in self.lanes]),
            )
            code.assign(key, key + 1)
        with code.when(hidden):
            code.assign(hidden, self._is_finite(code, block))
        return hidden

    def _is_finite(self, code: Builder, block: _Block) -> Expr:
        """Whether a block's keys and values are. A weight of 0 hides no NaN or infinity, so those are never skipped."""
        finite = code.local(TRUE, lane(self.width))
        rows = [(self.value, self.column)]
        if any(DOT in node.free for node in find(self.score, "add")):  # A mask that selects does hide its keys.
            rows.append(self.key_row)
        with code.loop(block.count) as key:
            for row, along in rows:
                for steps in vector_steps(code, along.extent, self.width, 4):
                    at = block.at | {self.keys: block.first + key}
                    parts = (evaluate(row, at | {along: step.position}, step.mask) for step in steps)
                    code.assign(finite, finite & (abs(reduce(Expr.__add__, parts)) < math.inf))
        return reduce_lanes("min", finite)

    def _finish_scores(self, code: Builder, block: _Block, peaks: list[Expr]) -> None:
        """Apply the scale, mask and bias to the dot products, and find their maxima."""
        with code.loop(block.count) as key:
            value = substitute(without_casts(self.value), block.at | {self.keys: block.first + key})
            prefetch(code, value, self.column, self.column.extent.value)
            for lanes, peak in zip(self.lanes, peaks, strict=True):
                score = self._at_score(code, self.score, block, key, lanes)
                block.scores.put(code, key, lanes, score)
                code.assign(peak, select(score > peak, score, peak))  # A NaN reaches the total regardless.

    def _exponentiate(self, code: Builder, block: _Block, shifts: list[Expr], weights: Matrix) -> list[Expr]:
        """Gives the weights' sums. These start from zero, as the values' do, so that a long row loses few digits."""
        sums = [code.local(const(0, F32), lane(self.width)) for _ in shifts]
        group = 2 if self.weighing else 1
        with code.loop(index.ceildiv(block.count, group)) as step:
            keys = [step * group + n for n in range(group)]
            for key in keys if self.keys.extent.high > self.schedule.block_keys else ():
                self._prefetch_key(code, block.at, block.first + self.schedule.block_keys + key)
            for lanes, shift, total in zip(self.lanes, shifts, sums, strict=True):
                first, *second = (attention_weight(block.scores.get(key, lanes) - shift) for key in keys)
                own = [code.let(first), *(code.let(select(keys[1] < block.count, x, 0)) for x in second)]
                weights.put(code, step, lanes, _in_bf16(*own) if self.weighing else own[0])
                code.assign(total, total + reduce(Expr.__add__, own))
        return sums

    def _store_results(
        self, code: Builder, at: Bindings, query_block: Expr, results: Matrix, totals: list[Expr]
    ) -> None:
        block = self.schedule.block_queries
        inverses = [code.let(1 / total) for total in totals]
        with code.loop(self.column.extent) as row:
            for lanes, total, inverse in zip(self.lanes, totals, inverses, strict=True):
                is_zero = self.attention.gives_zeros(total)
                results.put(code, row, lanes, select(is_zero, 0, results.get(row, lanes) * inverse))

        def sink(query: Expr, step: Step, vector: Expr) -> None:
            here = at | {self.column: step.position, self.queries: query_block * block + query}
            value = evaluate(self.attention.epilogue, here | {AVERAGE: vector}, step.mask)
            code.store(RESULT, substitute(self.attention.offset, here), value, step.mask)

        count = block_length(self.queries.extent, query_block, block)
        for_each_vector(code, self.width, count, self.column.extent, lambda query, row: results.get(row, query), sink)
