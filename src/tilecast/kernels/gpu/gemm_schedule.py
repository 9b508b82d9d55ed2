"""Choosing the instruction, the tiles and the ring for the contraction kernel."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilecast.ir.expr import ONE, index
from tilecast.ir.expr.rewrite import cost, estimate
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.gpu.staged import shared_room, staging_bytes
from tilecast.targets.gpu import Gpu
from tilecast.targets.matrix_atoms import METADATA_DEPTH, MatrixAtom
from tilecast.tiles.gpu.results import Epilogue
from tilecast.tiles.gpu.threads import WAVES_OF_A_GROUP

WIDTHS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256)  # Of an instruction that a group of waves issues.
DEEPEST_RING = 12
# Where all waves copy: for tiles that bypass the registers, and for the others.
DIRECT_STAGES = 3
PLAIN_STAGES = 2
# Bytes a cycle into one compute unit: at most, and when all of them read at once.
UNIT_BANDWIDTH = 56
SHARED_BANDWIDTH = 38
LATENCY = 1100  # Cycles from asking for a tile to having it.
UNALIGNED_STORE = 12  # Instructions for each element.
JOB_CYCLES = 1200  # To fill the ring and to drain it.


@dataclass(frozen=True)
class GemmSchedule:
    instruction: str
    is_swapped: bool  # Whether the result's innermost axis is the instruction's m.
    tile_m: int
    tile_n: int
    tile_k: int
    waves_m: int
    waves_n: int
    stages: int
    resident: int  # Blocks on one compute unit.
    cluster_m: int = 1
    cluster_n: int = 1
    dma: bool = False
    addend_stages: int = 0  # If not 0, the epilogue's largest operand comes through the ring too.
    producers: bool = False  # Whether a further group of waves only copies, by TMA if it can, and blocks persist.

    @property
    def waves(self) -> int:
        return self.waves_m * self.waves_n


def epilogue_of(c: Contraction) -> Epilogue:
    return Epilogue(c.epilogue, c.total, c.offset, c.m, c.n)


def stage_bytes(atom: MatrixAtom, m: int, n: int, k: int) -> int:
    left = m * k * atom.operand.bytes
    parts = [left // 2, m * k // 8] if atom.metadata else [left]
    return sum(-(-size // 1024) * 1024 for size in (*parts, n * k * atom.operand.bytes))


def accumulators(gpu: Gpu, atom: MatrixAtom, s: GemmSchedule) -> int:
    """The registers that a thread's sums take."""
    return s.tile_m * s.tile_n * max(atom.total.bytes // 4, 1) // (s.waves * gpu.wave)


def _depths(atom: MatrixAtom, depth: int, *sizes: int) -> list[int]:
    least = max(atom.shape[2], METADATA_DEPTH if atom.metadata else 32 // atom.operand.bytes)
    fitting = (min(size // atom.operand.bytes, 1 << max(depth - 1, 0).bit_length()) for size in sizes)
    return list(dict.fromkeys(max(k, least) for k in fitting))


def _for_groups(gpu: Gpu, atom: MatrixAtom, c: Contraction, is_swapped: bool) -> Iterator[GemmSchedule]:
    depth = estimate(c.depth.extent)
    addend = epilogue_of(c).addend
    for m, n, resident in itertools.product((64, 128, 192, 256), WIDTHS, (1, 2)):
        is_large = m * n >= 128 * 128
        clusters = [(1, 1), (2, 1), (1, 2)] if is_large and depth > 256 else [(1, 1)]
        step_bytes = (128, 256) if m + n <= 112 or atom.metadata else (128,)
        addend_bytes = m * n * addend.dtype.bytes if addend is not None and n % 16 == 0 else 0
        for groups, k, addends in itertools.product(
            {3} if m == 192 else {min(m // 64, 2), 1 if resident == 2 else min(m // 64, 2)},
            _depths(atom, depth, *step_bytes),
            (2, 1, 0) if addend_bytes else (0,),
        ):
            room = (
                shared_room(gpu, resident)
                - staging_bytes(groups, 1 + (n >= 128 and not addends and k < 128))
                - addends * addend_bytes
            )
            stages = min(room // stage_bytes(atom, m, n, k), DEEPEST_RING, 2 * math.ceil(depth / k) + 2)
            has_registers = m * n // (128 * groups) <= {1: 128, 2: 128, 3: 96, 4: 32, 6: 0}[resident * groups]
            for cluster in clusters if has_registers and stages >= (2 if depth <= 2 * k else 3) else ():
                waves = WAVES_OF_A_GROUP * groups
                shape = GemmSchedule(atom.name, is_swapped, m, n, k, waves, 1, stages, resident, *cluster)
                yield replace(shape, addend_stages=addends, producers=True)


def _for_waves(gpu: Gpu, atom: MatrixAtom, c: Contraction, is_swapped: bool, stages: int) -> Iterator[GemmSchedule]:
    depth = estimate(c.depth.extent)
    sides = (8, 16, 32, 64, 128, 256)
    for m, n in itertools.product(sides, sides):
        most = min(m // atom.shape[0] * (n // atom.shape[1]), 8 if gpu.wave == 32 and m * n >= 128 * 128 else 4)
        splits = [(w, most // w) for w in (1, 2, 4, 8) if w <= most]
        splits = [
            (down, across) for down, across in splits if m >= down * atom.shape[0] and n >= across * atom.shape[1]
        ]
        for k in _depths(atom, depth, 64, 128) if splits else ():
            waves_m, waves_n = min(splits, key=lambda split: m / split[0] + n / split[1])
            steps = math.ceil(c.depth.extent.high / k) if c.depth.extent.high < math.inf else math.inf
            count = 1 if steps <= 1 else int(min(stages, steps + 1))
            if count * stage_bytes(atom, m, n, k) <= shared_room(gpu, 1):
                yield GemmSchedule(atom.name, is_swapped, m, n, k, waves_m, waves_n, count, 1)


def with_producers(gpu: Gpu, atom: MatrixAtom, s: GemmSchedule) -> GemmSchedule:
    """The same tiles for waves that leave the copying to TMA. Two small blocks hide each other's epilogues."""
    stage = stage_bytes(atom, s.tile_m, s.tile_n, s.tile_k)
    is_small = s.waves <= WAVES_OF_A_GROUP and accumulators(gpu, atom, s) <= 64
    resident = 2 if is_small and DIRECT_STAGES * stage <= shared_room(gpu, 2) else 1
    stages = min(shared_room(gpu, resident) // stage, 2 * s.stages)
    return replace(s, stages=stages, resident=resident, producers=True)


class _Problem(NamedTuple):
    m: int
    n: int
    depth: int
    batch: int
    epilogue_cost: int
    has_addend: bool

    @classmethod
    def of(cls, c: Contraction) -> "_Problem":
        m, n, depth, batch = (max(estimate(a.extent), 1) for a in (c.m, c.n, c.depth, c.batch))
        is_aligned = any(
            (a.extent * c.epilogue.dtype.bytes % 16).value == 0 for a in (c.m, c.n) if index.stride(c.offset, a) is ONE
        )
        return cls(
            m, n, depth, batch, cost(c.epilogue) + UNALIGNED_STORE * (not is_aligned), epilogue_of(c).addend is not None
        )


def _cycles(gpu: Gpu, atom: MatrixAtom, problem: _Problem, s: GemmSchedule) -> float:
    """An estimate for the whole contraction."""
    m, n, depth, batch, epilogue_cost, has_addend = problem
    tiles = (
        math.ceil(m / (s.tile_m * s.cluster_m)) * s.cluster_m * math.ceil(n / (s.tile_n * s.cluster_n)) * s.cluster_n
    )
    rounds = math.ceil(batch * tiles / gpu.units)
    busy = min(batch * tiles / gpu.units, 1)
    item = atom.operand.bytes
    sparsity = 2 if atom.metadata else 1
    rate = gpu.products_per_cycle * 2 / item * sparsity if atom.intrinsic else 128 / max(item // 4, 1)
    arithmetic = s.tile_m * s.tile_n * s.tile_k / rate * max(4 / s.waves, 1)
    left, right = s.tile_m * s.tile_k * item / sparsity, s.tile_n * s.tile_k * item
    fragments = (left * s.waves_n + right * s.waves_m) / (gpu.wave / 32)
    reads = left + right * s.tile_m / 64 if atom.reads_shared else fragments
    fetched = left / s.cluster_n + right / s.cluster_m
    loads = max((left + right) / UNIT_BANDWIDTH, fetched * busy / SHARED_BANDWIDTH)
    together = min(s.resident, rounds) if s.producers else min(rounds, 2)
    waiting = LATENCY / max(s.stages - 1, 1) / together if depth > s.stages * s.tile_k or rounds > 1 else 0
    # Shared memory is written as well as read, and a lone group of waves leaves gaps between its steps.
    busiest = max(arithmetic, (reads + left + right) / 150, loads, waiting)
    step = busiest + 0.1 * (arithmetic + loads) + (40 if atom.is_awaited else 80)
    epilogue = s.tile_m * s.tile_n * (epilogue_cost + 6) / (128 if s.waves > 4 else 96)
    if has_addend and not s.addend_stages:
        epilogue += s.tile_m * s.tile_n / 8
    elif s.addend_stages == 1 and rounds > 1:  # It can be asked for only when the last job is done.
        epilogue += max(2 * LATENCY - math.ceil(depth / s.tile_k) * step, 0)
    overlapped = 0.3 if s.resident > 1 and rounds > 1 else 1
    job = math.ceil(depth / s.tile_k) * step + epilogue * overlapped
    return rounds * (job + JOB_CYCLES * (not s.producers)) + 400 * (s.cluster_m * s.cluster_n > 1)


def ranked_schedules(
    gpu: Gpu, atom: MatrixAtom, c: Contraction, may_transfer: bool, is_left_sparse: bool
) -> list[GemmSchedule]:
    """All that fit the chip, the fastest first. A sparse operand must be the instruction's A."""
    stages = DIRECT_STAGES if gpu.has("async_copy") or may_transfer else PLAIN_STAGES
    scored: list[tuple[float, int, int, GemmSchedule]] = []
    for is_swapped in (False, True):
        oriented = c.swapped() if is_swapped else c
        if atom.metadata and is_swapped == is_left_sparse:
            continue
        if is_swapped and not atom.metadata and not (atom.shape[0] > atom.shape[1] and estimate(c.m.extent) < 64):
            continue
        schedules = (
            _for_groups(gpu, atom, oriented, is_swapped)
            if atom.waves > 1
            else _for_waves(gpu, atom, oriented, is_swapped, stages)
        )
        problem = _Problem.of(oriented)
        scored += [(_cycles(gpu, atom, problem, s), -s.resident, len(scored) + n, s) for n, s in enumerate(schedules)]
    return [entry[-1] for entry in sorted(scored)]
