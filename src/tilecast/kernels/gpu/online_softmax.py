"""The work of an attention block: an online softmax over blocks of keys, between two matrix products."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tilecast.ir.expr import FALSE, TRUE, ZERO, Expr, axis, const
from tilecast.ir.expr.reduction import SOFTMAX_ZERO_IF_MASKED, SOFTMAX_ZERO_IF_NAN
from tilecast.ir.expr.rewrite import masked, substitute
from tilecast.ir.expr.scalar import all_of, apply, multiply_add, select
from tilecast.ir.kernel import effects, elements, lanes_for, rearranged, words
from tilecast.kernels.attention import DOT, LOG_SUM_EXP, Attention, log_sum_exp
from tilecast.kernels.gpu.scores import Score
from tilecast.support.dtypes import F16, F32
from tilecast.targets.layouts import Layout
from tilecast.targets.matrix_atoms import MatrixAtom
from tilecast.tiles.gpu.products import Fragments, Run, WaveTile
from tilecast.tiles.gpu.results import FIRST_BARRIER
from tilecast.tiles.gpu.ring import Channel, Ring
from tilecast.tiles.gpu.shared import Staged
from tilecast.tiles.gpu.threads import WAVES_OF_A_GROUP, Bindings, Threads, across_lanes

MOST_QUERY_REGISTERS = 32
_FIRST_TURN = FIRST_BARRIER + 4  # The named barriers by which groups of waves take turns.
_F16_SUBNORMAL_BITS = 10
_COARSE_EXPONENT = 2**25  # Past this, neighbouring f32 numbers give weights that are a factor of 16 apart.
_larger = partial(apply, "max_number")  # A NaN reaches the total regardless.


@dataclass(frozen=True)
class AttentionSchedule:
    instruction: str
    block_queries: int
    block_keys: int
    waves: int
    stages: int
    resident: int
    takes_turns: bool = False  # Whether one group's products are made to run during another's softmax.


@dataclass(frozen=True)
class Plan:
    schedule: AttentionSchedule
    atom: MatrixAtom
    score: Score
    attention: Attention
    columns: int  # Of the values, padded.
    channels: Sequence[Channel]  # Of the queries, the keys and the values.
    value_layout: Layout | None  # If the values are read with k in an order of their own.
    weights: Staged | None  # If the weights must pass through shared memory.

    @property
    def queries(self) -> Expr:
        return self.attention.queries

    @property
    def keys(self) -> Expr:
        return self.attention.keys


def _in_two_chains(step: Callable[[Expr, Expr], Expr], terms: Sequence[Expr]) -> Expr:
    return step(reduce(step, terms[::2]), reduce(step, terms[1::2]))


class OnlineSoftmax:
    """One block of queries against all of its keys."""

    def __init__(self, plan: Plan, ring: Ring, threads: Threads, at: Bindings, first_query: Expr, steps: Expr) -> None:
        self.plan = plan
        self.ring = ring
        self.threads = threads
        self.at = at
        self.code = threads.code
        s = plan.schedule
        atom = plan.atom
        self.query_channel, self.key_channel, self.value_channel = plan.channels
        self.first_query = first_query
        self.steps = steps
        self.scores = WaveTile(threads, atom, (s.block_queries, s.block_keys), s.waves)
        self.results = WaveTile(threads, atom, (s.block_queries, plan.columns), s.waves)
        self.rows = sorted({atom.c.of_element(n)[0] for n in range(atom.c.count)})  # Those of one lane.
        self.peaks, self.totals, self.decays = (
            [self.code.local(const(start, F32)) for _ in self.rows] for start in (-math.inf, 0, 0)
        )
        self.neighbours = [1 << bit for bit, (row, _) in enumerate(atom.c.lane) if not row]
        self.query_stage = ring.acquire(self.query_channel)
        (staged,) = self.query_channel.tiles(self.query_stage)
        registers = staged.tile.shape[1] // atom.shape[2] * atom.a.count * atom.operand.bytes // 4
        stays_in_registers = atom.intrinsic and not atom.reads_shared and registers <= MOST_QUERY_REGISTERS
        self.queries = self.scores.fragments(staged) if stays_in_registers else staged

    def run(self) -> WaveTile:
        """Returns the weighted averages of the values."""
        if self.plan.atom.is_awaited:
            self._overlapped()
        else:
            self._in_order()
        self._normalise()
        return self.results

    def _in_order(self) -> None:
        with self.code.loop(self.steps) as step:
            self.ring.release(self.key_channel, self._multiply_keys(self.ring.acquire(self.key_channel, step)))
            self._softmax(step)
            self._rescale(self.decays)
            stage = self.ring.acquire(self.value_channel)
            self.ring.release(self.value_channel, self._multiply_values(self._weights(), stage))

    def _overlapped(self) -> None:
        """The tensor cores apply one block's weights while the next block's softmax is worked out.

        The wait for those products stands at the top of the loop, or the assembler would move it before the softmax.
        """
        code = self.code
        ring = self.ring
        s = self.plan.schedule
        group = self.threads.wave // WAVES_OF_A_GROUP
        groups = s.waves // WAVES_OF_A_GROUP
        pair = 2 * WAVES_OF_A_GROUP * self.threads.gpu.wave
        takes_turns = TRUE if s.takes_turns else FALSE
        value_stage = code.local(ZERO)

        def finish_scores(key_stage: Expr, step: Expr, in_flight: int) -> None:
            self.scores.wait(in_flight)
            ring.release(self.key_channel, key_stage)
            self._softmax(step)

        def finish_values(has_begun: Expr) -> None:
            self.results.wait()
            with code.when(has_begun):
                ring.release(self.value_channel, value_stage)

        finish_scores(self._multiply_keys(ring.acquire(self.key_channel)), ZERO, 0)
        with code.when(takes_turns & group.eq(groups - 1) & (self.steps > 1)):
            code.emit(effects.NamedArrive(_FIRST_TURN, pair))
        with code.loop(self.steps - 1) as previous:
            stages = ring.acquire(self.key_channel), ring.acquire(self.value_channel)
            finish_values(previous > 0)
            weights = self._weights()
            with code.when(takes_turns):
                code.emit(effects.NamedBarrier(_FIRST_TURN + group, pair))
            key_stage = self._multiply_keys(stages[0])
            self._rescale(self.decays)
            code.assign(value_stage, self._multiply_values(weights, stages[1]))
            with code.when(takes_turns & (group.ne(groups - 1) | (previous + 2 < self.steps))):
                code.emit(effects.NamedArrive(_FIRST_TURN + (group + 1) % groups, pair))
            finish_scores(key_stage, previous + 1, 1)
        ring.release(self.query_channel, self.query_stage)
        finish_values(self.steps > 1)
        self._rescale(self.decays)
        code.assign(value_stage, self._multiply_values(self._weights(), ring.acquire(self.value_channel)))
        finish_values(TRUE)

    def _multiply_keys(self, stage: Expr) -> Expr:
        self.scores.multiply(self.queries, self.key_channel.tiles(stage)[0], adds=False)
        return stage

    def _multiply_values(self, weights: Staged | Fragments, stage: Expr) -> Expr:
        self.results.multiply(weights, self.value_channel.tiles(stage)[0], right_layout=self.plan.value_layout)
        return stage

    def _row_of(self, element: int) -> int:
        return self.rows.index(self.plan.atom.c.of_element(element)[0])

    def _change_scores(self, formula: Expr, step: Expr, *aliases: Expr) -> None:
        """Replace each score by a formula of it and its place. Nothing is read beyond the edges."""
        plan = self.plan
        changed = []
        for run in self.scores.runs(0):
            query = self.first_query + run.row
            key = step * plan.schedule.block_keys + run.column + lanes_for(run.width)
            at = self.at | dict.fromkeys([plan.keys, *aliases], key) | {plan.queries: query}
            value = substitute(formula, at | {DOT: self.scores.value(run)})
            changed.append(self._spread(masked(value, (query < plan.queries.extent) & (key < plan.keys.extent)), run))
        count = len(changed) // len(self.scores.all_accumulators)
        for n, total in enumerate(self.scores.all_accumulators):
            self.code.assign(total, rearranged(changed[n * count : (n + 1) * count]))

    def _spread(self, value: Expr, run: Run) -> Expr:
        parts = elements(self.code.let(value))
        return rearranged(parts * (run.width // len(parts)))

    def _mask(self, step: Expr) -> None:
        plan = self.plan
        score = self.plan.score
        s = self.plan.schedule
        if score.value is not DOT:
            self._change_scores(score.value, step)
        starts = {plan.queries: (self.first_query, s.block_queries), plan.keys: (step * s.block_keys, s.block_keys)}
        spans = {a: (start, start + length - 1) for a, (start, length) in starts.items()}
        is_ragged = (
            FALSE
            if (plan.keys.extent % s.block_keys).value == 0 and plan.keys.extent.low
            else spans[plan.keys][1] >= plan.keys.extent
        )
        # An axis with room to spare, or the comparison with the extent would be known to hold.
        key = axis("any_key", plan.keys.extent + s.block_keys)
        visible = all_of(~condition for condition in score.hidden) & (key < plan.keys.extent)
        with self.code.when(is_ragged | substitute(score.hides_any(spans), self.at)):
            self._change_scores(select(visible, DOT, -math.inf), step, key)

    def _softmax(self, step: Expr) -> None:
        """Turn the scores into weights, and note by how much earlier ones have decayed."""
        code = self.code
        factor = self.plan.score.scale * math.log2(math.e)
        self._mask(step)
        scores = [elements(code.let(total)) for total in self.scores.all_accumulators]
        by_row = [
            [(part, n) for part in scores for n in range(len(part)) if self._row_of(n) == row]
            for row in range(len(self.rows))
        ]
        own_peaks = rearranged([_in_two_chains(_larger, [part[n] for part, n in own]) for own in by_row])
        new_peaks = elements(across_lanes(code, own_peaks, _larger, self.neighbours))
        for own, new, peak, total, decay in zip(by_row, new_peaks, self.peaks, self.totals, self.decays, strict=True):
            earlier = code.let(peak)
            code.assign(peak, _larger(earlier, new))
            # While a row is all -inf, shifting by 0 keeps its weights 0 rather than NaN.
            shift = code.let(select(peak.eq(-math.inf), 0, peak))
            code.assign(decay, apply("exp2", (earlier - shift) * factor))
            exponent = self._exponent(shift, factor)
            for part, n in own:
                part[n] = apply("exp2", exponent(part[n]))
            code.assign(total, multiply_add(total, decay, _in_two_chains(Expr.__add__, [part[n] for part, n in own])))
        for total, part in zip(self.scores.all_accumulators, scores, strict=True):
            self.code.assign(total, rearranged(part))

    @property
    def _lift(self) -> int:
        """Where the product would flush small weights, all are larger by so many bits. That cancels with the total."""
        flushes = self.plan.atom.operand is F16 and self.threads.gpu.has("mfma_flushes_subnormals")
        return _F16_SUBNORMAL_BITS if flushes else 0

    def _store_statistics(self, totals: Sequence[Expr]) -> None:
        plan = self.plan
        row, column = plan.atom.c.of_lane(self.threads.lane)
        for output in plan.attention.statistics:
            for down, peak, total in zip(self.rows, self.peaks, totals, strict=True):
                query = self.first_query + self.scores.first_row(0) + row + down
                at = self.at | {
                    plan.queries: query,
                    LOG_SUM_EXP: log_sum_exp(peak * plan.score.scale, total / 2**self._lift),
                }
                is_wanted = (query < plan.queries.extent) & column.eq(0)
                self.code.store(output.pointer, substitute(output.offset, at), substitute(output.value, at), is_wanted)

    def _exponent(self, shift: Expr, factor: float) -> Callable[[Expr], Expr]:
        """(score - shift) * factor, for the scores of one row."""
        if self._lift:
            return lambda score: multiply_add(score - shift, factor, self._lift)
        if self.plan.score.value is not DOT:  # A mask of the least float must not overflow before it cancels.
            return lambda score: (score - shift) * factor
        # As one multiply-add, the peak's exponent is the rounding error of shift * factor, which could overflow a
        # weight. A power of two has no such error, and it is as good where the scores' own rounding is this coarse.
        is_coarse = abs(shift) > _COARSE_EXPONENT / factor
        slope = self.code.let(select(is_coarse, const(2.0 ** math.ceil(math.log2(factor)), F32), factor))
        return lambda score: multiply_add(score, slope, -shift * slope)

    def _by_element(self, by_row: Sequence[Expr]) -> Expr:
        return rearranged([by_row[self._row_of(n)] for n in range(self.plan.atom.c.count)])

    def _rescale(self, factors: Sequence[Expr]) -> None:
        for total in self.results.all_accumulators:
            self.code.assign(total, total * self._by_element(factors))

    def _weights(self) -> Staged | Fragments:
        code = self.code
        atom = self.plan.atom
        accumulators = self.scores.all_accumulators
        if (staged := self.plan.weights) is None:
            count = atom.a.count // atom.c.count
            rounded = [words(total.to(atom.operand)) for total in accumulators]
            return [[code.let(rearranged(rounded[n : n + count]))] for n in range(0, len(accumulators), count)]
        for run in self.scores.runs(0):
            offset = staged.tile.offset((run.row, run.column)) + lanes_for(run.width)
            code.store(staged.pointer, offset, self.scores.value(run).to(atom.operand))
        code.emit(effects.WaveBarrier())  # A wave reads only the rows that it wrote.
        return staged

    def _normalise(self) -> None:
        code = self.code
        plan = self.plan
        totals = elements(across_lanes(code, rearranged(self.totals), Expr.__add__, self.neighbours))
        self._store_statistics(totals)
        is_empty = plan.keys.extent.eq(0)
        zeroing = [total.eq(0) if plan.attention.reducer == SOFTMAX_ZERO_IF_MASKED else is_empty for total in totals]
        self._rescale(
            [code.let(select(z, 0, apply("moderate_div", 1, x))) for z, x in zip(zeroing, totals, strict=True)]
        )
        if plan.attention.reducer == SOFTMAX_ZERO_IF_NAN:
            for result in self.results.all_accumulators:
                code.assign(result, select(self._by_element(totals) > 0, result, 0))
