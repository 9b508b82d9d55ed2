"""The attention kernel: its schedule, and the tiles that it passes through the ring. `online_softmax` does the rest.

Each wave holds whole rows of scores. Where the instruction's layouts allow, the weights go from the accumulators of
the first product straight into the second; the order of k does not matter there, as long as the values follow it.
"""

import math
from collections.abc import Iterator, Sequence

from tilecast.ir.expr import ZERO, Expr, axis, const, index
from tilecast.ir.expr.patterns import without_casts
from tilecast.ir.expr.rewrite import estimate, substitute
from tilecast.ir.expr.scalar import clamp, select
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import LoopNest, extents
from tilecast.kernels.attention import AVERAGE, Attention
from tilecast.kernels.gpu.online_softmax import AttentionSchedule, OnlineSoftmax, Plan
from tilecast.kernels.gpu.scores import Score
from tilecast.kernels.gpu.staged import StagedKernel, shared_room, staging_bytes, tile_for
from tilecast.support.dtypes import F32
from tilecast.targets.gpu import Gpu
from tilecast.targets.layouts import Layout, along
from tilecast.targets.matrix_atoms import MatrixAtom, matrix_atoms, multiply_adds
from tilecast.tiles.gpu.products import paired
from tilecast.tiles.gpu.results import Epilogue, Results
from tilecast.tiles.gpu.ring import Channel, Jobs, Ring, steps_over
from tilecast.tiles.gpu.shared import SharedTile, Staged, with_derived_swizzle
from tilecast.tiles.gpu.threads import WAVES_OF_A_GROUP, Bindings, Threads
from tilecast.tiles.gpu.windows import Window

FEWEST_PAIRED = 4  # Jobs of a block.
EPILOGUE_REGISTERS = 32  # For what it fetches ahead.


def _value_layout(atom: MatrixAtom) -> Layout | None:
    """B's layout with k in the order in which accumulators hold it, or None if they cannot serve as A."""
    weights = atom.c.extended(along(1, max(atom.shape[2] // atom.shape[1], 1), atom.shape[1]))
    ours = (*weights.element, *weights.lane)
    theirs = (*atom.a.element, *atom.a.lane)
    if not atom.intrinsic or len(ours) != len(theirs) or any(a[0] != b[0] for a, b in zip(ours, theirs, strict=True)):
        return None
    order = dict(zip(theirs, ours, strict=True))
    return Layout(
        *(tuple(order[basis] if basis[1] else basis for basis in part) for part in (atom.b.element, atom.b.lane))
    )


def _padded(length: int) -> int:
    return -(-length // 32) * 32


class AttentionKernel(StagedKernel):
    schedule: AttentionSchedule

    def __init__(self, nest: LoopNest, gpu: Gpu) -> None:
        super().__init__(nest, gpu)
        self.attention = a = Attention.of(nest)
        self.batch = a.batch
        self.queries = a.queries
        self.keys = a.keys
        self.depth = a.depth
        self.column = a.column
        self.operands = [a.query, a.key, a.value]
        self.score = Score.of(a.score)
        self.epilogue = Epilogue(a.epilogue, AVERAGE, a.offset, a.queries, a.column)

        types = {without_casts(x).dtype for x in self.operands}
        direct = matrix_atoms(gpu, types.pop(), F32) if len(types) == 1 else []
        self._atoms = {atom.name: atom for atom in (*direct, *matrix_atoms(gpu, F32, F32), multiply_adds(gpu, F32))}
        self.candidates = next(found for atom in self._atoms.values() if (found := self._schedules(atom)))

    def adopt(self, schedule: AttentionSchedule) -> None:
        self.schedule = s = schedule
        gpu = self.gpu
        self.atom = self._atoms[s.instruction]
        self.resident = s.resident
        self.set_waves(s.waves, has_producers=self.atom.is_awaited)
        self.block, self.step, windows = self._windows(s)
        self.counts = [*extents(self.batch), self.block.extent]
        count = index.product(self.counts)
        self.skips = self.steps({self.block: self.block}) is not self.step.extent
        # Under a causal mask a long job and a short one make a pair, and pairs are all alike.
        self.pairs = self.skips and self.has_producers and estimate(count) >= FEWEST_PAIRED * gpu.units * s.resident
        self.jobs = Jobs(count, self.step, self._place, self.steps, 1 + self.pairs)
        self.tasks = index.ceildiv(count, self.jobs.together)
        self.is_persistent = self.has_producers and self.pairs == self.skips
        self._stage_operands(windows)
        self.reasons = [
            f"scores exist only for {s.block_queries} queries by {s.block_keys} keys at a time, in registers"
        ]
        if self.skips:
            self.reasons.append("blocks that the mask hides altogether are skipped")
        if gpu.has("dma"):
            self.reasons.append("no DMA: this is not a plain matrix product")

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
        gpu = self.gpu
        item = atom.operand.bytes
        depth = _padded(self.depth.extent.value)
        columns = _padded(self.column.extent.value)
        queries, keys = (max(estimate(a.extent), 1) for a in (self.queries, self.keys))
        heads = estimate(index.product(extents(self.batch)))
        is_causal = any(True for _ in self.score.visible_keys(self.queries, self.keys, ZERO))
        scored: list[tuple[float, int, AttentionSchedule]] = []
        for s in self._shapes(atom, keys, columns):
            weights = s.block_queries * s.block_keys * (_value_layout(atom) is None)
            size = (s.block_queries * depth + s.stages * s.block_keys * (depth + columns) + weights) * item
            staging = staging_bytes(s.waves // atom.waves, 1) if atom.waves > 1 else 0
            if size + staging > shared_room(gpu, s.resident):
                continue
            rounds = math.ceil(heads * math.ceil(queries / s.block_queries) / gpu.units)
            # A lone group of waves cannot hide its softmax, and each step and each job have their overheads.
            alone = 1.4 if s.waves * s.resident <= WAVES_OF_A_GROUP else 1
            step = (max(s.block_queries, 64) * alone + 24) * (s.block_keys + 16)
            seen = min((keys + s.block_queries) / 2 + s.block_keys / 2, keys) if is_causal else keys
            steps = seen / s.block_keys if is_causal else math.ceil(keys / s.block_keys)
            scored.append((rounds * (steps + 1) * step, len(scored), s))
        ranked = [entry[-1] for entry in sorted(scored)]
        if atom.reads_shared and ranked:
            windows = self._windows(ranked[0])[2]
            return ranked if all(w.tensor_map(tile_for(w, atom)) for w in windows) else []
        return ranked

    def _shapes(self, atom: MatrixAtom, keys: int, columns: int) -> Iterator[AttentionSchedule]:
        if atom.waves == 1:
            is_narrow = columns * atom.operand.bytes <= 256 and self.gpu.has("async_copy")
            for waves, block_keys in ((4, 64), (4, 32), (2, 32), (4, 16), (1, 32))[not is_narrow :]:
                if block_keys >= max(atom.shape[1:]):
                    yield AttentionSchedule(atom.name, waves * atom.shape[0], block_keys, waves, 2, 1)
            return
        # Three groups have just the registers for plain scores at places that are known in advance.
        is_light = not any(part.reads_memory for part in (self.score.value, *self.score.hidden))
        is_light &= all(a.extent.op == "const" for a in (*self.batch, self.queries, self.keys))
        for groups, resident in ((3, 1), (2, 1), (1, 2), (1, 1))[not is_light :]:
            longest = min(((128 if groups == 3 else 176) - columns // 2) * 4 // 3, 128) // 16 * 16
            for most in sorted({most for most in (longest, 96, 64) if 64 <= most <= longest}, reverse=True):
                block_keys = math.ceil(keys / math.ceil(keys / most) / 16) * 16 if self.keys.extent.value else most
                for takes_turns in (True, False)[groups == 1 :]:
                    yield AttentionSchedule(atom.name, 64 * groups, block_keys, 4 * groups, 2, resident, takes_turns)

    def _stage_operands(self, windows: Sequence[Window]) -> None:
        s = self.schedule
        atom = self.atom
        query, key, value = windows
        value_layout = _value_layout(atom)
        layouts = paired(atom.b, atom, s.block_keys), paired(value_layout or atom.b, atom, value.shape[0])
        self.channels = [
            Channel([self.stage(query, atom.a, 1)], 1, is_per_job=True),
            *(
                Channel([self.stage(w, layout, s.stages)], s.stages)
                for w, layout in zip((key, value), layouts, strict=True)
            ),
        ]
        weights = None
        if value_layout is None:
            tile = with_derived_swizzle(self.gpu, SharedTile((s.block_queries, s.block_keys), atom.operand), atom.a)
            weights = Staged(tile, const(self.reserve(tile.footprint)))
        self.plan = Plan(s, atom, self.score, self.attention, value.shape[0], self.channels, value_layout, weights)
        self.finish_layout(self.epilogue, value.shape[0], 1, self.gpu.thread_registers)

    def values(self) -> Sequence[Expr]:
        return [self.epilogue.value, *self.operands, self.score.value, *self.score.hidden, self.keys.extent]

    def _place(self, code: Builder, job: Expr, rank: Expr) -> Bindings:
        """The last queries come first, since under a causal mask they have the most to do."""
        *batch, block = map(code.bounded, index.unravel(job, self.counts), self.counts)
        from_last = self.block.extent - 1 - block
        order = select((block % 2).eq(0), from_last + block // 2, block // 2) if self.pairs else from_last
        last_first = code.bounded(order, self.block.extent)
        return dict(zip(self.batch, batch, strict=True)) | {self.block: last_first}

    def steps(self, at: Bindings) -> Expr:
        s = self.schedule
        steps = self.step.extent
        for visible in self.score.visible_keys(self.queries, self.keys, (at[self.block] + 1) * s.block_queries - 1):
            steps = clamp(index.ceildiv(substitute(visible, at), s.block_keys), 1, steps)
        return steps

    def work(self, ring: Ring, threads: Threads, at: Bindings) -> None:
        first_query = at[self.block] * self.schedule.block_queries
        job = OnlineSoftmax(self.plan, ring, threads, at, first_query, self.steps(at))
        Results(job.run(), self.epilogue, at, (first_query, ZERO), self.staging, EPILOGUE_REGISTERS).store()
