"""Attention for so few queries that each is a task: an online softmax with lanes along the rows of keys and values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilecast.ir.expr import ZERO, Expr, const, index, lane
from tilecast.ir.expr.maths import attention_weight
from tilecast.ir.expr.reduction import reduce_lanes
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import load, maximum, minimum, multiply_add, select
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import RESULT, LoopNest, extents
from tilecast.kernels.attention import AVERAGE, DOT, LOG_SUM_EXP, Attention, log_sum_exp
from tilecast.kernels.cpu.base import CpuKernel
from tilecast.support.dtypes import F32
from tilecast.targets.cpu import Cpu
from tilecast.tiles.cpu.dots import dots
from tilecast.tiles.totals import Span
from tilecast.tiles.vectors import block_length, evaluate, vector_steps

BLOCK_KEYS = 128

Bindings = dict[Expr, Expr]


@dataclass(frozen=True)
class SingleQuerySchedule:
    lanes: int
    block_keys: int


class SingleQueryKernel(CpuKernel):
    def __init__(self, nest: LoopNest, cpu: Cpu, attention: Attention) -> None:
        super().__init__(nest, cpu)
        self.a = a = attention
        self.width = cpu.lanes(F32)
        self.schedule = SingleQuerySchedule(self.width, BLOCK_KEYS)
        self.outer = [*a.batch, a.queries]
        self.tasks = index.product(extents(self.outer))
        self.work = 4 * self.tasks * a.keys.extent * (a.depth.extent + a.column.extent)
        self.reasons = ["there are few queries, so lanes run along the keys' and values' rows, as they lie"]

    def values(self) -> Sequence[Expr]:
        return [self.nest.value, self.a.keys.extent]

    def emit(self, code: Builder, task: Expr) -> None:
        a = self.a
        counts = extents(self.outer)
        at = dict(zip(self.outer, map(code.bounded, index.unravel(task, counts), counts), strict=True))
        scores = self.scratch(BLOCK_KEYS, F32)
        sums = self.scratch(a.column.extent.value + self.width, F32)
        peak = code.local(const(-math.inf, F32))
        total = code.local(const(0, F32))
        with code.loop(maximum(index.ceildiv(a.keys.extent, BLOCK_KEYS), 1)) as number:
            block = Span(number * BLOCK_KEYS, block_length(a.keys.extent, number, BLOCK_KEYS))
            earlier = code.let(peak)
            code.assign(peak, maximum(earlier, self._score(code, at, block, scores)))
            # While all scores are -inf, shifting by 0 keeps their weights 0 rather than NaN.
            shift = code.let(select(peak.eq(-math.inf), 0, peak))
            decay = code.let(attention_weight(earlier - shift))
            code.assign(total, multiply_add(total, decay, self._exponentiate(code, block, scores, shift)))
            self._add_values(code, at, block, scores, sums, decay)
        inverse = code.let(1 / total)
        for (step,) in vector_steps(code, a.column.extent, self.width):
            average = select(a.gives_zeros(total), 0, load(sums, step.position, F32) * inverse)
            here = at | {a.column: step.position, AVERAGE: code.let(average)}
            code.store(RESULT, substitute(a.offset, here), evaluate(a.epilogue, here, step.mask), step.mask)
        for output in a.statistics:
            here = at | {LOG_SUM_EXP: log_sum_exp(peak, total)}
            code.store(output.pointer, substitute(output.offset, here), substitute(output.value, here))

    def _score(self, code: Builder, at: Bindings, block: Span, scores: Expr) -> Expr:
        """Store a block's scores, padded with -inf, and return the greatest."""
        a = self.a
        lanes = lane(self.width)
        peaks = code.local(const(-math.inf, F32), lanes)
        with code.loop(index.ceildiv(block.length, self.width)) as vector:
            first = block.start + vector * self.width
            rows = (code.bounded(minimum(first + n, a.keys.extent - 1), a.keys.extent) for n in range(self.width))
            keys = [substitute(a.key, at | {a.keys: row}) for row in rows]
            dot = dots(code, substitute(a.query, at), keys, a.depth, Span(ZERO, a.depth.extent))
            is_real = first + lanes < a.keys.extent
            score = code.let(
                select(is_real, evaluate(a.score, at | {a.keys: first + lanes, DOT: dot}, is_real), -math.inf)
            )
            code.store(scores, vector * self.width + lanes, score)
            code.assign(peaks, maximum(peaks, score))
        return reduce_lanes("max", peaks)

    def _exponentiate(self, code: Builder, block: Span, scores: Expr, shift: Expr) -> Expr:
        """Turn the scores into weights, and return their sum."""
        lanes = lane(self.width)
        totals = code.local(const(0, F32), lanes)
        with code.loop(index.ceildiv(block.length, self.width)) as vector:
            weights = code.let(attention_weight(load(scores, vector * self.width + lanes, F32) - shift))
            code.store(scores, vector * self.width + lanes, weights)
            code.assign(totals, totals + weights)
        return reduce_lanes("sum", totals)

    def _add_values(self, code: Builder, at: Bindings, block: Span, weights: Expr, sums: Expr, decay: Expr) -> None:
        a = self.a
        for steps in vector_steps(code, a.column.extent, self.width, self.cpu.registers // 2):
            accumulators = [code.local(const(0, F32), lane(self.width)) for _ in steps]
            with code.loop(block.length) as key:
                for total, step in zip(accumulators, steps, strict=True):
                    value = evaluate(a.value, at | {a.keys: block.start + key, a.column: step.position}, step.mask)
                    code.assign(total, multiply_add(load(weights, key, F32), value, total))
            for total, step in zip(accumulators, steps, strict=True):
                code.store(
                    sums, step.position, multiply_add(load(sums, step.position, F32, block.start > 0), decay, total)
                )
