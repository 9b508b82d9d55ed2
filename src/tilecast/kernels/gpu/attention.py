"""The attention kernel: an online softmax over blocks of keys, between two matrix products.

Each wave holds whole rows of scores. Where the instruction's layouts allow, the weights go from the accumulators of
the first product straight into the second; the order of k does not matter there, as long as the values follow it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tilecast.dtypes import F32
from tilecast.ir import index
from tilecast.ir.expr import FALSE, TRUE, ZERO, Expr, axis, const, variable
from tilecast.ir.kernel import Builder, elements, lanes_for, rearranged, words
from tilecast.ir.nest import LoopNest, extents, flattened
from tilecast.ir.patterns import AttentionParts, anchor_of, without_casts
from tilecast.ir.reduction import SOFTMAX_ZERO_IF_MASKED, SOFTMAX_ZERO_IF_NAN, axes_of, extent_of, reducer_of
from tilecast.ir.rewrite import estimate, masked, substitute
from tilecast.ir.scalar import all_of, apply, clamp, multiply_add, select
from tilecast.kernels.base import Chooser
from tilecast.kernels.gpu.scores import Score
from tilecast.kernels.gpu.staged import StagedKernel, method_for, outbox_bytes, shared_room, tile_for
from tilecast.targets.gpu import Gpu
from tilecast.targets.layouts import Layout, along
from tilecast.targets.matrix_atoms import MatrixAtom, matrix_atoms, multiply_adds
from tilecast.tiles.gpu.products import Fragments, Run, WaveTile, paired
from tilecast.tiles.gpu.results import FIRST_BARRIER, Epilogue, Results
from tilecast.tiles.gpu.ring import Channel, Jobs, Ring, steps_over
from tilecast.tiles.gpu.shared import SharedTile, Staged, with_derived_swizzle
from tilecast.tiles.gpu.threads import WAVES_OF_A_GROUP, Bindings, Threads, across_lanes
from tilecast.tiles.gpu.windows import Window

_DOT, _TOTAL = variable("dot", F32), variable("total", F32)
_FIRST_TURN = FIRST_BARRIER + 4  # The named barriers by which groups of waves take turns.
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


def _value_layout(atom: MatrixAtom) -> Layout | None:
    """B's layout with k in the order in which accumulators hold it, or None if they cannot serve as A."""
    weights = atom.c.extended(along(1, max(atom.shape[2] // atom.shape[1], 1), atom.shape[1]))
    ours, theirs = (*weights.element, *weights.lane), (*atom.a.element, *atom.a.lane)
    if not atom.intrinsic or len(ours) != len(theirs) or any(a[0] != b[0] for a, b in zip(ours, theirs, strict=True)):
        return None
    order = dict(zip(theirs, ours, strict=True))
    return Layout(
        *(tuple(order[basis] if basis[1] else basis for basis in part) for part in (atom.b.element, atom.b.lane))
    )


def _in_two_chains(step: Callable[[Expr, Expr], Expr], terms: Sequence[Expr]) -> Expr:
    return step(reduce(step, terms[::2]), reduce(step, terms[1::2]))


def _padded(length: int) -> int:
    return -(-length // 32) * 32


class AttentionKernel(StagedKernel):
    schedule: AttentionSchedule

    def __init__(self, nest: LoopNest, gpu: Gpu, choose: Chooser) -> None:
        super().__init__(nest, gpu)
        attention = anchor_of(nest.value)
        parts = None if attention is None else AttentionParts.of(nest.axes, attention)
        assert attention is not None and parts is not None
        self.reducer, self.keys = reducer_of(attention), parts.keys
        self.queries = max(parts.queries, key=lambda a: estimate(a.extent))
        self.batch = [a for a in nest.axes if a is not self.queries and a not in parts.depth]
        self.depth, self.column = (
            axis("depth", extent_of(parts.dot)),
            axis("column", index.product(extents(parts.depth))),
        )
        summed, columns = flattened(axes_of(parts.dot), self.depth), flattened(parts.depth, self.column)
        self.operands = [substitute(x, summed | columns) for x in (parts.query, parts.key, parts.value)]
        self.score = Score.of(substitute(parts.score, {parts.dot: _DOT}), _DOT)
        value, offset = (substitute(x, {**columns, attention: _TOTAL}) for x in (nest.value, nest.offset))
        self.epilogue = Epilogue(value, _TOTAL, offset, self.queries, self.column)

        types = {without_casts(x).dtype for x in self.operands}
        direct = matrix_atoms(gpu, *types, F32) if len(types) == 1 else []
        self._atoms = {atom.name: atom for atom in (*direct, *matrix_atoms(gpu, F32, F32), multiply_adds(gpu, F32))}
        self.candidates = next(found for atom in self._atoms.values() if (found := self._schedules(atom)))
        self.schedule = s = choose(self)
        self.atom, self.resident = self._atoms[s.instruction], s.resident
        self.set_waves(s.waves)
        self.block, self.step, windows = self._windows(s)
        self.counts = [*extents(self.batch), self.block.extent]
        self.tasks = index.product(self.counts)
        self.jobs = Jobs(self.tasks, self.step, self._place, self._steps)
        self.skips = self._steps({self.block: self.block}) is not self.step.extent
        self.is_persistent = self.atom.is_async and not self.skips
        self._stage_operands(windows)
        self.reasons = [
            f"scores exist only for {s.block_queries} queries by {s.block_keys} keys at a time, in registers"
        ]
        self.reasons += ["blocks that the mask hides altogether are skipped"] * self.skips
        self.reasons += ["no DMA: this is not a plain matrix product"] * gpu.has("dma")

    def _windows(self, s: AttentionSchedule) -> tuple[Expr, Expr, list[Window]]:
        block = axis("block", index.ceildiv(self.queries.extent, s.block_queries))
        step = axis("step", steps_over(self.keys.extent, s.block_keys))
        atom = self._atoms[s.instruction]
        query, key, value = (x if atom.operand is F32 else without_casts(x) for x in self.operands)
        depth, column = ((a, 0, _padded(a.extent.value)) for a in (self.depth, self.column))
        keys = self.keys, step * s.block_keys, s.block_keys
        queries = self.queries, block * s.block_queries, s.block_queries
        return (
            block,
            step,
            [Window.onto(query, queries, depth), Window.onto(key, keys, depth), Window.onto(value, column, keys)],
        )

    def _schedules(self, atom: MatrixAtom) -> list[AttentionSchedule]:
        gpu, item = self.gpu, atom.operand.bytes
        depth, columns = _padded(self.depth.extent.value), _padded(self.column.extent.value)
        queries, keys = (max(estimate(a.extent), 1) for a in (self.queries, self.keys))
        heads = estimate(index.product(extents(self.batch)))
        scored = []
        for s in self._shapes(atom, keys, columns):
            weights = s.block_queries * s.block_keys * (_value_layout(atom) is None)
            size = (s.block_queries * depth + s.stages * s.block_keys * (depth + columns) + weights) * item
            if size + outbox_bytes(s.waves // WAVES_OF_A_GROUP, 1) * atom.is_async > shared_room(gpu, s.resident):
                continue
            rounds = math.ceil(heads * math.ceil(queries / s.block_queries) / gpu.units)
            # A lone group of waves cannot hide its softmax, and each step and each job have their overheads.
            alone = 1.4 if s.waves * s.resident <= WAVES_OF_A_GROUP else 1
            step = (max(s.block_queries, 64) * alone + 24) * (s.block_keys + 16)
            scored.append((rounds * (math.ceil(keys / s.block_keys) + 1) * step, len(scored), s))
        ranked = [entry[-1] for entry in sorted(scored)]
        if atom.is_async and ranked:
            windows = self._windows(ranked[0])[2]
            return ranked * all(method_for(gpu, atom, w, tile_for(w, atom)) == "tma" for w in windows)
        return ranked

    def _shapes(self, atom: MatrixAtom, keys: int, columns: int) -> Iterator[AttentionSchedule]:
        if not atom.is_async:
            is_narrow = columns * atom.operand.bytes <= 256 and self.gpu.has("async_copy")
            for waves, block_keys in ((4, 64), (4, 32), (2, 32), (4, 16), (1, 32))[not is_narrow :]:
                if block_keys >= max(atom.shape[1:]):
                    yield AttentionSchedule(atom.name, waves * atom.shape[0], block_keys, waves, 2, 1)
            return
        for groups, resident in ((3, 1), (2, 1), (1, 2), (1, 1)):
            longest = min(((128 if groups == 3 else 176) - columns // 2) * 4 // 3, 128) // 16 * 16
            for most in sorted({longest, 64} if longest >= 64 else (), reverse=True):
                block_keys = math.ceil(keys / math.ceil(keys / most) / 16) * 16 if self.keys.extent.value else most
                for takes_turns in (True, False)[groups == 1 :]:
                    yield AttentionSchedule(atom.name, 64 * groups, block_keys, 4 * groups, 2, resident, takes_turns)

    def _stage_operands(self, windows: Sequence[Window]) -> None:
        s, atom, (query, key, value) = self.schedule, self.atom, windows
        self.value_layout = _value_layout(atom)
        layouts = paired(atom.b, atom, s.block_keys), paired(self.value_layout or atom.b, atom, value.shape[0])
        self.channels = [
            Channel([self.stage(query, atom.a, 1)], 1, is_per_job=True),
            *(
                Channel([self.stage(w, layout, s.stages)], s.stages)
                for w, layout in zip((key, value), layouts, strict=True)
            ),
        ]
        if self.value_layout is None:
            tile = with_derived_swizzle(self.gpu, SharedTile((s.block_queries, s.block_keys), atom.operand), atom.a)
            self.weights = Staged(tile, const(self.reserve(tile.footprint)))
        self.finish_layout(self.epilogue, value.shape[0], 1, value.shape[0] // 2 + s.block_keys * 3 // 4 + 48)

    def values(self) -> Sequence[Expr]:
        return [self.epilogue.value, *self.operands, self.score.value, *self.score.hidden, self.keys.extent]

    def _place(self, code: Builder, job: Expr, rank: Expr) -> Bindings:
        """The last queries come first, since under a causal mask they have the most to do."""
        *batch, block = map(code.bounded, index.unravel(job, self.counts), self.counts)
        last_first = code.bounded(self.block.extent - 1 - block, self.block.extent)
        return dict(zip(self.batch, batch, strict=True)) | {self.block: last_first}

    def _steps(self, at: Bindings) -> Expr:
        s, steps = self.schedule, self.step.extent
        for visible in self.score.visible_keys(self.queries, self.keys, (at[self.block] + 1) * s.block_queries - 1):
            steps = clamp(index.ceildiv(substitute(visible, at), s.block_keys), 1, steps)
        return steps

    def work(self, ring: Ring, threads: Threads, at: Bindings) -> None:
        job = _Job(self, ring, threads, at)
        job.overlapped() if self.atom.is_async else job.in_order()
        job.finish()


class _Job:
    """One block of queries against all of its keys."""

    def __init__(self, kernel: AttentionKernel, ring: Ring, threads: Threads, at: Bindings) -> None:
        self.kernel, self.ring, self.threads, self.at, self.code = kernel, ring, threads, at, threads.code
        s, atom = kernel.schedule, kernel.atom
        self.query_channel, self.key_channel, self.value_channel = kernel.channels
        self.first_query, self.steps = at[kernel.block] * s.block_queries, kernel._steps(at)
        self.scores = WaveTile(threads, atom, (s.block_queries, s.block_keys), s.waves)
        self.results = WaveTile(threads, atom, (s.block_queries, _padded(kernel.column.extent.value)), s.waves)
        self.rows = sorted({atom.c.of_element(n)[0] for n in range(atom.c.count)})  # Those of one lane.
        self.peaks, self.totals, self.decays = (
            [self.code.local(const(start, F32)) for _ in self.rows] for start in (-math.inf, 0, 0)
        )
        self.neighbours = [1 << bit for bit, (row, _) in enumerate(atom.c.lane) if not row]
        self.query_stage = ring.acquire(self.query_channel)
        (staged,) = self.query_channel.tiles(self.query_stage)
        stays_in_registers = (
            not atom.is_async and staged.tile.shape[1] * atom.a.count * atom.operand.bytes <= 128 * atom.shape[2]
        )
        self.queries = self.scores.fragments(staged) if stays_in_registers else staged

    def in_order(self) -> None:
        with self.code.loop(self.steps) as step:
            self.ring.release(self.key_channel, self._multiply_keys(self.ring.acquire(self.key_channel, step)))
            self._softmax(step)
            self._rescale(self.decays)
            stage = self.ring.acquire(self.value_channel)
            self.ring.release(self.value_channel, self._multiply_values(self._weights(), stage))

    def overlapped(self) -> None:
        """The tensor cores apply one block's weights while the next block's softmax is worked out.

        The wait for those products stands at the top of the loop, or the assembler would move it before the softmax.
        """
        code, ring, s = self.code, self.ring, self.kernel.schedule
        group, groups = self.threads.wave // WAVES_OF_A_GROUP, s.waves // WAVES_OF_A_GROUP
        pair, takes_turns = 2 * WAVES_OF_A_GROUP * self.threads.gpu.wave, TRUE if s.takes_turns else FALSE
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
            code.effect("named_arrive", _FIRST_TURN, detail=pair)
        with code.loop(self.steps - 1) as previous:
            stages = ring.acquire(self.key_channel), ring.acquire(self.value_channel)
            finish_values(previous > 0)
            weights = self._weights()
            with code.when(takes_turns):
                code.effect("named_barrier", _FIRST_TURN + group, detail=pair)
            key_stage = self._multiply_keys(stages[0])
            self._rescale(self.decays)
            code.assign(value_stage, self._multiply_values(weights, stages[1]))
            with code.when(takes_turns & (group.ne(groups - 1) | (previous + 2 < self.steps))):
                code.effect("named_arrive", _FIRST_TURN + (group + 1) % groups, detail=pair)
            finish_scores(key_stage, previous + 1, 1)
        ring.release(self.query_channel, self.query_stage)
        finish_values(self.steps > 1)
        self._rescale(self.decays)
        code.assign(value_stage, self._multiply_values(self._weights(), ring.acquire(self.value_channel)))
        finish_values(TRUE)

    def _multiply_keys(self, stage: Expr) -> Expr:
        self.scores.multiply(self.queries, *self.key_channel.tiles(stage), adds=False)
        return stage

    def _multiply_values(self, weights: Staged | Fragments, stage: Expr) -> Expr:
        self.results.multiply(weights, *self.value_channel.tiles(stage), right_layout=self.kernel.value_layout)
        return stage

    def _row_of(self, element: int) -> int:
        return self.rows.index(self.kernel.atom.c.of_element(element)[0])

    def _change_scores(self, formula: Expr, step: Expr, *aliases: Expr) -> None:
        """Replace each score by a formula of it and its place. Nothing is read beyond the edges."""
        kernel, changed = self.kernel, []
        for run in self.scores.runs(0):
            query = self.first_query + run.row
            key = step * kernel.schedule.block_keys + run.column + lanes_for(run.width)
            at = self.at | dict.fromkeys([kernel.keys, *aliases], key) | {kernel.queries: query}
            value = substitute(formula, at | {_DOT: self.scores.value(run)})
            changed.append(
                self._spread(masked(value, (query < kernel.queries.extent) & (key < kernel.keys.extent)), run)
            )
        count = len(changed) // len(self.scores.accumulators)
        for n, total in enumerate(self.scores.accumulators):
            self.code.assign(total, rearranged(changed[n * count : (n + 1) * count]))

    def _spread(self, value: Expr, run: Run) -> Expr:
        parts = elements(self.code.let(value))
        return rearranged(parts * (run.width // len(parts)))

    def _mask(self, step: Expr) -> None:
        kernel, score, s = self.kernel, self.kernel.score, self.kernel.schedule
        if score.value is not _DOT:
            self._change_scores(score.value, step)
        starts = {kernel.queries: (self.first_query, s.block_queries), kernel.keys: (step * s.block_keys, s.block_keys)}
        spans = {a: (start, start + length - 1) for a, (start, length) in starts.items()}
        is_ragged = (
            FALSE
            if (kernel.keys.extent % s.block_keys).value == 0 and kernel.keys.extent.low
            else spans[kernel.keys][1] >= kernel.keys.extent
        )
        # An axis with room to spare, or the comparison with the extent would be known to hold.
        key = axis("any_key", self.kernel.step.extent * s.block_keys)
        visible = all_of(~condition for condition in score.hidden) & (key < kernel.keys.extent)
        with self.code.when(is_ragged | substitute(score.hides_any(spans), self.at)):
            self._change_scores(select(visible, _DOT, -math.inf), step, key)

    def _softmax(self, step: Expr) -> None:
        """Turn the scores into weights, and note by how much earlier ones have decayed."""
        code, factor = self.code, self.kernel.score.scale * math.log2(math.e)
        self._mask(step)
        scores = [elements(code.let(total)) for total in self.scores.accumulators]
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
            for part, n in own:
                if self.kernel.score.value is _DOT:
                    part[n] = apply("exp2", multiply_add(part[n], factor, shift * -factor))
                else:  # A mask of the least float must not overflow before it cancels.
                    part[n] = apply("exp2", (part[n] - shift) * factor)
            code.assign(total, multiply_add(total, decay, _in_two_chains(Expr.__add__, [part[n] for part, n in own])))
        for total, part in zip(self.scores.accumulators, scores, strict=True):
            self.code.assign(total, rearranged(part))

    def _by_element(self, by_row: Sequence[Expr]) -> Expr:
        return rearranged([by_row[self._row_of(n)] for n in range(self.kernel.atom.c.count)])

    def _rescale(self, factors: Sequence[Expr]) -> None:
        for total in self.results.accumulators:
            self.code.assign(total, total * self._by_element(factors))

    def _weights(self) -> Staged | Fragments:
        code, atom, sums = self.code, self.kernel.atom, self.scores.accumulators
        if self.kernel.value_layout is not None:
            count = atom.a.count // atom.c.count
            rounded = [words(total.to(atom.operand)) for total in sums]
            return [[code.let(rearranged(rounded[n : n + count]))] for n in range(0, len(sums), count)]
        staged = self.kernel.weights
        for run in self.scores.runs(0):
            offset = staged.tile.offset((run.row, run.column)) + lanes_for(run.width)
            code.store(staged.pointer, offset, self.scores.value(run).to(atom.operand))
        code.effect("wave_barrier")  # A wave reads only the rows that it wrote.
        return staged

    def finish(self) -> None:
        code, kernel = self.code, self.kernel
        totals = elements(across_lanes(code, rearranged(self.totals), Expr.__add__, self.neighbours))
        is_empty = kernel.keys.extent.eq(0)
        zeroing = [total.eq(0) if kernel.reducer == SOFTMAX_ZERO_IF_MASKED else is_empty for total in totals]
        self._rescale(
            [code.let(select(z, 0, apply("moderate_div", 1, x))) for z, x in zip(zeroing, totals, strict=True)]
        )
        if kernel.reducer == SOFTMAX_ZERO_IF_NAN:
            for result in self.results.accumulators:
                code.assign(result, select(self._by_element(totals) > 0, result, 0))
        Results(self.results, kernel.epilogue, self.at, (self.first_query, ZERO), kernel.outbox, 32).store()
