"""The contraction kernel: a block multiplies tiles that pass through the staged ring."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilecast.ir.expr import ONE, ZERO, Expr, axis, index
from tilecast.ir.expr.patterns import stored_type, without_casts
from tilecast.ir.expr.scalar import minimum
from tilecast.ir.kernel import Builder, effects
from tilecast.ir.nest import LoopNest, extents
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.gpu import sparsity
from tilecast.kernels.gpu.base import Permissions, limits_of
from tilecast.kernels.gpu.gemm_schedule import (
    DIRECT_STAGES,
    PLAIN_STAGES,
    GemmSchedule,
    accumulators,
    epilogue_of,
    ranked_schedules,
    stage_bytes,
    with_producers,
)
from tilecast.kernels.gpu.staged import StagedKernel, method_for, run_bytes, tile_for
from tilecast.kernels.gpu.transfers import why_no_dma, would_cost_occupancy
from tilecast.support.dtypes import BF16, F16, F32, TF32
from tilecast.targets.gpu import MOST_ORDINARY_ACCUMULATORS, Gpu
from tilecast.targets.matrix_atoms import MatrixAtom, matrix_atoms, multiply_adds
from tilecast.tiles.gpu.products import WaveTile, paired
from tilecast.tiles.gpu.results import Results
from tilecast.tiles.gpu.ring import Channel, Jobs, Ring, steps_over
from tilecast.tiles.gpu.shared import SharedTile
from tilecast.tiles.gpu.threads import WAVES_OF_A_GROUP, Bindings, Threads
from tilecast.tiles.gpu.windows import Window

CANDIDATES = 12
BAND_ROWS = 2048  # Jobs cover a band of this many rows column by column, so that what they read stays in L2.
SPARE_REGISTERS = 56  # For addresses and the epilogue.
EPILOGUE_REGISTERS = 52  # Those of them that are not for fetching ahead.
_HOW = {
    "tma": "by TMA",
    "async": "by cp.async",
    "dma": "by DMA from global memory to LDS",
    "registers": "through registers",
}


def atoms_for(gpu: Gpu, permissions: Permissions, c: Contraction, is_sparse: bool = False) -> list[MatrixAtom]:
    """The instructions that take the operands as they are stored, and then those for which they are widened."""
    left, right = (without_casts(side).dtype for side in (c.left, c.right))
    total = c.total.dtype
    stored = TF32 if left is F32 and permissions.tf32 else left
    direct = matrix_atoms(gpu, stored, total, is_sparse) if left is right else []
    return direct if is_sparse else [*direct, *matrix_atoms(gpu, total, total), multiply_adds(gpu, total)]


@dataclass(frozen=True)
class _Tiling:
    """A contraction as one schedule cuts it up."""

    c: Contraction
    atom: MatrixAtom
    tiles: tuple[Expr, Expr]  # Axes, along m and n.
    step: Expr
    windows: list[Window]


class GemmKernel(StagedKernel):
    schedule: GemmSchedule

    def __init__(
        self, nest: LoopNest, gpu: Gpu, permissions: Permissions, contraction: Contraction, sparse: Expr | None
    ) -> None:
        """`sparse` is the operand that is known to be 2:4, if one is."""
        super().__init__(nest, gpu)
        self._permissions = permissions
        self._contraction = contraction
        self.is_sparse = sparse is not None
        self._atoms = {atom.name: atom for atom in atoms_for(gpu, permissions, contraction, self.is_sparse)}
        self._is_left_sparse = sparse is without_casts(contraction.left)
        self._facts: dict[tuple[object, ...], tuple[str, int]] = {}
        self.candidates = list(itertools.islice(self.feasible_schedules(), CANDIDATES))

    def adopt(self, schedule: GemmSchedule) -> None:
        self.schedule = s = schedule
        self.tiling = tiling = self._tile(s)
        self.atom = tiling.atom
        self.c = tiling.c
        self.set_waves(s.waves, s.producers)
        self.cluster = s.cluster_m * s.cluster_n
        self.resident = s.resident
        self.is_persistent = s.producers
        self._stage_operands()
        counts = extents([self.c.batch, *tiling.tiles])
        self.tasks = index.product(counts)
        self.jobs = Jobs(self.tasks // self.cluster, tiling.step, self._place, lambda at: tiling.step.extent)
        self.epilogue = epilogue_of(self.c)
        if s.addend_stages and (addend := self._addend_window(tiling, s)) is not None:
            self.channels.append(
                Channel([self.stage_addend(addend, s.addend_stages)], s.addend_stages, is_per_job=True)
            )
        pieces_down = s.tile_m // (s.waves_m * self.atom.shape[0])
        self.accumulators = accumulators(self.gpu, self.atom, s)
        live = self.accumulators + SPARE_REGISTERS
        self.finish_layout(self.epilogue, s.tile_n // s.waves_n, pieces_down, live)

    def feasible_schedules(self) -> Iterator[GemmSchedule]:
        """Those of the best instruction that can run this contraction, the fastest first."""
        for atom in self._atoms.values():
            may_transfer = self._dma_refusal(atom) is None
            ranked = ranked_schedules(self.gpu, atom, self._contraction, may_transfer, self._is_left_sparse)
            fitting: Iterator[GemmSchedule] = filter(
                self._is_feasible, map(self._with_dma, ranked) if may_transfer else ranked
            )
            if self.gpu.has("tma") and atom.intrinsic and atom.waves == 1:
                leading = list(itertools.islice(fitting, CANDIDATES // 2))
                by_tma = (with_producers(self.gpu, atom, s) for s in leading)
                fitting = itertools.chain(filter(self._suits_tma, by_tma), leading, fitting)
            if (best := next(fitting, None)) is not None:
                yield from itertools.chain([best], fitting)
                return

    def _suits_tma(self, s: GemmSchedule) -> bool:
        """For waves that read their own fragments. Under TMA's swizzles, only `ldmatrix` does so without conflicts."""
        tiles = [tile_for(window, self._atoms[s.instruction]) for window in self._tile(s).windows]
        is_readable = all(t.panel * t.dtype.bytes >= 32 and (t.dtype.bytes == 2 or not t.is_transposed) for t in tiles)
        return is_readable and all(self._copy_facts(s, side)[0] == "tma" for side in range(2))

    def _with_dma(self, s: GemmSchedule) -> GemmSchedule:
        return replace(s, stages=min(s.stages, PLAIN_STAGES)) if self._occupancy_refusal(s) else replace(s, dma=True)

    def _tile(self, s: GemmSchedule) -> _Tiling:
        c = self._contraction.swapped() if s.is_swapped else self._contraction
        atom = self._atoms[s.instruction]
        step = axis("step", steps_over(c.depth.extent, s.tile_k))
        tiles = []
        windows = []
        for value, own, length, cluster in (
            (c.left, c.m, s.tile_m, s.cluster_m),
            (c.right, c.n, s.tile_n, s.cluster_n),
        ):
            tiles.append(axis(f"{own.attr}_tile", index.ceildiv(own.extent, length * cluster) * cluster))
            value = value if atom.operand is atom.total else without_casts(value)
            windows.append(Window.onto(value, (own, tiles[-1] * length, length), (c.depth, step * s.tile_k, s.tile_k)))
        return _Tiling(c, atom, (tiles[0], tiles[1]), step, windows)

    def _addend_window(self, tiling: _Tiling, s: GemmSchedule) -> Window | None:
        """None unless TMA can bring it."""
        c = tiling.c
        m_tile, n_tile = tiling.tiles
        addend = epilogue_of(tiling.c).addend
        assert addend is not None
        window = Window.onto(addend, (c.m, m_tile * s.tile_m, s.tile_m), (c.n, n_tile * s.tile_n, s.tile_n))
        return window if window.tensor_map(SharedTile(window.shape, addend.dtype)) else None

    def _copy_facts(self, s: GemmSchedule, side: int) -> tuple[str, int]:
        """How an operand would be copied, and how many bytes one access would take."""
        key = s.instruction, s.producers, s.is_swapped, side, (s.tile_m, s.tile_n)[side], s.tile_k
        if key not in self._facts:
            tiling = self._tile(s)
            window = tiling.windows[side]
            if self.is_packable(window.value):
                self._facts[key] = "tma" if s.producers else "async", 16
            else:
                tile = tile_for(window, tiling.atom)
                self._facts[key] = method_for(self.gpu, s.producers, window, tile), run_bytes(window, tile)
        return self._facts[key]

    def _registers_needed(self, s: GemmSchedule, is_direct: bool) -> int:
        """Without producers. `is_direct` says that tiles which can bypass the registers do."""
        atom = self._atoms[s.instruction]
        threads = s.waves * self.gpu.wave
        words = max(atom.operand.bytes / 4, 0.25 if atom.intrinsic else 1)
        fragments = s.tile_m // s.waves_m // atom.shape[0] * atom.a.count + 2 * atom.b.count
        needed = accumulators(self.gpu, atom, s) + 2 * fragments * words + SPARE_REGISTERS - 16
        for side, length in enumerate((s.tile_m, s.tile_n)):
            _, run = self._copy_facts(s, side)
            count = length * s.tile_k / threads
            accesses = count * atom.operand.bytes / max(run, atom.operand.bytes)
            needed += 2 * accesses + (0 if is_direct and run >= 4 else max(count * words, accesses) + 8)
        return int(needed)

    def _is_feasible(self, s: GemmSchedule) -> bool:
        gpu = self.gpu
        atom = self._atoms[s.instruction]
        if not s.producers:
            is_direct = gpu.has("async_copy") or s.dma
            budget = min(gpu.thread_registers if s.dma else 256, gpu.unit_registers // (s.waves * gpu.wave))
            is_small = s.tile_m * s.tile_n <= 32 * 32 and s.tile_k * atom.operand.bytes <= 64
            return is_small or self._registers_needed(s, is_direct) <= budget
        for side, length in enumerate((s.tile_m, s.tile_n)):
            method, run = self._copy_facts(s, side)
            # A producer keeps the addresses of its accesses in registers, of which it has few.
            accesses = length * s.tile_k * atom.operand.bytes / (WAVES_OF_A_GROUP * gpu.wave * max(run, 1))
            is_light = s.cluster_m * s.cluster_n == 1 and accesses <= (8 if s.resident * s.waves <= 8 else 0)
            is_light &= s.resident == 1 or accumulators(gpu, atom, s) <= 64
            if method != "tma" and not (method == "async" and is_light):
                return False
            if (
                length % 16
                and not self.is_packable((window := self._tile(s).windows[side]).value)
                and tile_for(window, atom).is_transposed
            ):
                return False
        return not s.addend_stages or self._addend_window(self._tile(s), s) is not None

    def _dma_refusal(self, atom: MatrixAtom) -> str | None:
        c = self._contraction
        types = {stored_type(c.left), stored_type(c.right)}
        operands = [(side, own) for side, own in ((c.left, c.m), (c.right, c.n)) if not self.is_packable(side)]
        has_16_bit_floats = types <= {F16, BF16} and atom.operand in types
        is_narrow = limits_of(self.nest.value) is not None
        return why_no_dma(self.gpu, self._permissions.dma, has_16_bit_floats, operands, c.depth, is_narrow)

    def _packed(self, window: Window, tile: Expr) -> Window:
        """Constants are stored tile after tile, padded with zeros, in the order in which a block reads them."""
        batch = [self.c.batch] if self.c.batch in window.element.free else []
        axes = [a for a in (*batch, tile, self.tiling.step, *window.axes) if a.extent is not ONE]
        return Window(self.pack(window.element, axes), window.axes, {})

    def _stage_operands(self) -> None:
        s = self.schedule
        atom = self.atom
        left, right = self.tiling.windows
        tiles = self.tiling.tiles
        operands = [(right, paired(atom.b, atom, s.tile_n // s.waves_n), 1)]
        if self.is_sparse:
            operands += [(sparsity.compressed(left), atom.a, 0), (sparsity.metadata(left, atom), None, 0)]  # type: ignore[list-item]
        else:
            operands += [(left, atom.a, 0)]
        is_constant = [self.is_packable(window.value) for window in (left, right)]
        refusal = None if s.dma else self._dma_refusal(atom) or self._occupancy_refusal(s)
        copies = [
            self.stage(
                self._packed(window, tiles[side]) if is_constant[side] else window,
                layout,
                s.stages,
                (s.cluster_n, s.cluster_m)[side],
                "dma" if s.dma else None,
            )
            for window, layout, side in operands
        ]
        self.channels = [Channel(copies, s.stages)]
        self.reasons = [f"{atom.name} on tiles of {s.tile_m} by {s.tile_n} takes the fewest cycles"]
        if self.is_sparse:
            self.reasons.append("the weights are 2:4 along k, so half of them are stored")
        self.reasons += [f"tiles come {' and '.join(dict.fromkeys(_HOW[copy.method] for copy in copies))}"]
        if refusal and not self.gpu.has("async_copy"):  # That leaves nothing to explain.
            self.reasons.append(f"no DMA: {refusal}")
        if any(is_constant):
            self.reasons.append("a constant operand is packed at compile time")

    def _occupancy_refusal(self, s: GemmSchedule) -> str | None:
        c = self._contraction.swapped() if s.is_swapped else self._contraction
        blocks = c.batch.extent * index.ceildiv(c.m.extent, s.tile_m) * index.ceildiv(c.n.extent, s.tile_n)
        stage = stage_bytes(self._atoms[s.instruction], s.tile_m, s.tile_n, s.tile_k)
        with_dma = self._registers_needed(s, True), (DIRECT_STAGES if s.stages > 1 else 1) * stage
        without = self._registers_needed(s, False), min(s.stages, PLAIN_STAGES) * stage
        return would_cost_occupancy(self.gpu, s.waves * self.gpu.wave, blocks, with_dma, without)

    def values(self) -> Sequence[Expr]:
        windows = (copy.window.element for channel in self.channels for copy in channel.copies)
        return [self.c.epilogue, self.c.depth.extent, *windows]

    def _place(self, code: Builder, job: Expr, rank: Expr) -> Bindings:
        s = self.schedule
        m_tile, n_tile = self.tiling.tiles
        down, across = m_tile.extent // s.cluster_m, n_tile.extent // s.cluster_n
        band = max(BAND_ROWS // (s.tile_m * s.cluster_m), 1)
        batch, within = map(
            code.bounded, index.unravel(job, [self.c.batch.extent, down * across]), (self.c.batch.extent, down * across)
        )
        first = within // (band * across) * band
        rest = within % (band * across)
        height = minimum(down - first, band)
        row, column = first + rest % height, rest // height
        return {
            self.c.batch: batch,
            m_tile: code.bounded(row * s.cluster_m + rank % s.cluster_m, m_tile.extent),
            n_tile: code.bounded(column * s.cluster_n + rank % s.cluster_n, n_tile.extent),
        }

    def _steps(self, code: Builder) -> Iterator[Expr]:
        """Each step, in loops that this opens."""
        steps = self.tiling.step.extent
        lap = self.schedule.stages
        if self.accumulators <= MOST_ORDINARY_ACCUMULATORS:
            with code.loop(steps) as step:
                yield step
            return
        # With one wave on each SIMD every instruction counts, and in a whole lap of the ring the stages are constants.
        with code.loop((steps - 1) // lap) as laps:
            yield from (laps * lap + n for n in range(lap))
        with code.loop((steps - 1) % lap) as n:
            yield (steps - 1) // lap * lap + n
        yield steps - 1  # The sums must leave a loop for more products, or LLVM copies them out in every step.

    def work(self, ring: Ring, threads: Threads, at: Bindings) -> None:
        s = self.schedule
        code = threads.code
        channel, *addends = self.channels
        wave_tile = WaveTile(threads, self.atom, (s.tile_m, s.tile_n), s.waves_m)
        corner = [at[tile] * length for tile, length in zip(self.tiling.tiles, (s.tile_m, s.tile_n), strict=True)]
        spare = self.thread_registers - self.accumulators - EPILOGUE_REGISTERS
        results = Results(
            wave_tile, self.epilogue, at, corner, self.staging, spare, self.epilogue.addend if addends else None
        )
        if self.atom.is_awaited:
            results.fetch()
        # One step's products run while the next step's are issued, unless those need a register for metadata.
        lags = self.atom.is_awaited and not self.is_sparse
        previous = code.local(ZERO)

        def multiply(step: Expr) -> None:
            stage = ring.acquire(channel, step)
            right, left, *metadata = channel.tiles(stage)
            wave_tile.multiply(left, right, metadata[0] if metadata else None)
            wave_tile.wait(int(lags))
            if self.has_producers and not self.atom.reads_shared:
                code.emit(effects.WaveBarrier())  # One lane answers for the reads of all.
            with code.when(step >= int(lags)):
                ring.release(channel, previous if lags else stage)
            code.assign(previous, stage)

        for step in self._steps(code):
            multiply(step)
        if lags:
            wave_tile.wait()
            ring.release(channel, previous)
        if not addends:
            results.store()
            return
        stage = ring.acquire(addends[0])
        results.store(addends[0].tiles(stage)[0])
        code.emit(effects.WaveBarrier())
        ring.release(addends[0], stage)
