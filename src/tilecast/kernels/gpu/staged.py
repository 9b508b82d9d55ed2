"""What the kernels that multiply tiles have in common: their copies, their ring and the way out for results."""

from abc import abstractmethod

from tilecast.ir.expr import ZERO, Expr
from tilecast.ir.expr.rewrite import find
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import LoopNest
from tilecast.kernels.gpu.base import GpuKernel
from tilecast.targets.gpu import Gpu
from tilecast.targets.layouts import Layout
from tilecast.targets.matrix_atoms import MatrixAtom
from tilecast.tiles.gpu.copies import Copy, Method, transfer_width
from tilecast.tiles.gpu.results import PIECE, Epilogue, OutputStaging, piece_columns
from tilecast.tiles.gpu.ring import BarrierRing, Channel, Jobs, MBarrierRing, Ring, mbarrier_bytes
from tilecast.tiles.gpu.shared import WIDEST_ACCESS, SharedTile, with_derived_swizzle
from tilecast.tiles.gpu.threads import WAVES_OF_A_GROUP, Bindings, Threads
from tilecast.tiles.gpu.windows import Window

MBARRIER_ROOM = 512  # Bytes, enough for the deepest ring.
# Registers of a producer that only drives TMA, and of one that works out addresses.
_PRODUCER_REGISTERS = 40, 72
_MOST_REGISTERS = 240


def tile_for(window: Window, atom: MatrixAtom) -> SharedTile:
    """It lies as the tensor does, unless the instruction could then not read it well."""
    can_transpose = atom.operand.bytes == 2 or (not atom.reads_shared and atom.operand.bytes >= 4)
    is_transposed = can_transpose and window.widest_run(0) > window.widest_run(1)
    return SharedTile(window.shape, window.value.dtype, is_transposed)


def run_bytes(window: Window, tile: SharedTile) -> int:
    """What one access can copy without looking at it: nothing, if values are converted on the way."""
    return window.widest_run(not tile.is_transposed) * tile.dtype.bytes * (window.value.op == "load")


def method_for(gpu: Gpu, has_producers: bool, window: Window, tile: SharedTile) -> Method:
    if has_producers and gpu.has("tma") and window.tensor_map(tile) is not None:
        return "tma"
    return "async" if gpu.has("async_copy") and run_bytes(window, tile) >= 4 else "registers"


def consumer_registers(gpu: Gpu, groups: int, resident: int, by_threads: bool) -> tuple[int, int]:
    """How a block's registers are shared out between a thread that copies and one that multiplies."""
    group = WAVES_OF_A_GROUP * gpu.wave
    at_launch = min(gpu.unit_registers // (resident * (groups + 1) * group) // 8 * 8, gpu.thread_registers)
    producer = _PRODUCER_REGISTERS[by_threads] - 8 * (groups > 2)
    consumer = min(((groups + 1) * at_launch - producer) // groups // 8 * 8, _MOST_REGISTERS)
    return min(((groups + 1) * at_launch - groups * consumer) // 8 * 8, at_launch // 8 * 8), consumer


class StagedKernel(GpuKernel):
    atom: MatrixAtom
    channels: list[Channel]
    jobs: Jobs
    staging: OutputStaging | None = None

    def __init__(self, nest: LoopNest, gpu: Gpu) -> None:
        super().__init__(nest, gpu)
        self._registers: tuple[int, int] | None = None

    @abstractmethod
    def work(self, ring: Ring, threads: Threads, at: Bindings) -> None:
        """One job of the threads that multiply."""

    def set_waves(self, waves: int, has_producers: bool) -> None:
        """`waves` multiply. Producers are a further group that only copies."""
        self.has_producers = has_producers
        self.threads = (waves + WAVES_OF_A_GROUP * has_producers) * self.gpu.wave

    def stage_addend(self, window: Window, stages: int) -> Copy:
        """A tile of something that the epilogue reads."""
        tile = SharedTile(window.shape, window.value.dtype).with_hardware_swizzle()
        described = window.tensor_map(tile)
        assert described is not None
        start = self.reserve(stages * tile.footprint)
        is_constant = described.pointer in self.nest.constants
        return Copy(window, tile, start, "tma", 0, is_constant, (self.describe(described), described))

    def stage(
        self, window: Window, layout: Layout | None, stages: int, parts: int = 1, method: Method | None = None
    ) -> Copy:
        """Make room for a tile that is read in fragments of this layout, and decide how it gets there."""
        tile = tile_for(window, self.atom)
        method = method or method_for(self.gpu, self.has_producers, window, tile)
        if layout is not None:
            is_fixed = self.atom.reads_shared or method == "tma"
            tile = tile.with_hardware_swizzle() if is_fixed else with_derived_swizzle(self.gpu, tile, layout)
        widest = min(WIDEST_ACCESS // tile.dtype.bytes, tile.panel)
        if method == "registers":
            width = min(widest, max(tile.size // self.threads, 4 // tile.dtype.bytes, 1))
            width = 1 << width.bit_length() - 1
        elif method == "dma":
            width = transfer_width(window, tile, self.threads)
        else:
            width = min(widest, window.widest_run(not tile.is_transposed))
        described = window.tensor_map(tile, parts) if method == "tma" else None
        constants = self.nest.constants.union(part.pointer for part in self.packed)
        is_constant = all(read.pointer in constants for read in find(window.value, "load"))
        start = self.reserve(stages * tile.footprint)
        return Copy(
            window,
            tile,
            start,
            method,
            width,
            is_constant,
            (self.describe(described), described) if described else None,
        )

    def finish_layout(self, epilogue: Epilogue, columns: int, pieces_down: int, live_registers: int) -> None:
        """Give what shared memory is left to results on their way out. `columns` are one wave's."""
        self.thread_registers = min(
            self.gpu.unit_registers // (self.resident * self.threads), self.gpu.thread_registers
        )
        if not self.has_producers:
            return
        groups = self.threads // (WAVES_OF_A_GROUP * self.gpu.wave) - 1
        by_threads = any(copy.method != "tma" for channel in self.channels for copy in channel.copies)
        if live_registers > self.thread_registers < _MOST_REGISTERS:
            self._registers = consumer_registers(self.gpu, groups, self.resident, by_threads)
            self.thread_registers = self._registers[1]
        window = epilogue.window(piece_columns(columns))
        if self.atom.waves == WAVES_OF_A_GROUP and window.value.dtype.bytes == 2 and window.shape[1] >= 16:
            tile = SharedTile(window.shape, window.value.dtype, window.widest_run(0) > window.widest_run(1))
            room = shared_room(self.gpu, self.resident) - self.shared_bytes
            pieces = pieces_down * columns // window.shape[1]
            tile = tile.with_hardware_swizzle()
            slots = [n for n in range(1, pieces + 1) if pieces % n == 0 and groups * n * tile.footprint <= room]
            if slots:
                described = window.tensor_map(tile)
                # TMA stores whole chunks, so a row must not end within one.
                is_whole = described is not None and described.dimensions[0].extent * 2 % WIDEST_ACCESS is ZERO
                tma, count = ((self.describe(described), described), slots[-1]) if described and is_whole else (None, 1)
                self.staging = OutputStaging(window, tile, self.reserve(groups * count * tile.footprint), count, tma)
        self._mbarriers = self.reserve(mbarrier_bytes(self.channels))

    def emit(self, code: Builder, block: Expr, thread: Expr) -> None:
        threads = Threads.of_block(code, self.gpu, thread, self.threads)
        ring: Ring = (
            MBarrierRing(threads, self.channels, self.jobs, self._mbarriers, self.cluster, self._registers)
            if self.has_producers
            else BarrierRing(threads, self.channels, self.jobs)
        )
        ring.run(block, lambda consumers, at: self.work(ring, consumers, at))


def shared_room(gpu: Gpu, resident: int) -> int:
    """The shared memory that a block may give to tiles."""
    reserved = gpu.reserved_shared_bytes
    return (gpu.shared_bytes + reserved) // resident - reserved - MBARRIER_ROOM * gpu.has("tma")


def staging_bytes(groups: int, slots: int) -> int:
    return groups * slots * PIECE * PIECE * 2
