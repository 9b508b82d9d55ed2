"""The staged ring: tiles arrive in shared memory some steps before they are multiplied.

A kernel says what its jobs are and what each step needs. It then only acquires and releases stages, which hides
who copies, by what means, and how they are waited for.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilecast.ir.expr import TRUE, ZERO, Expr, const, index
from tilecast.ir.expr.scalar import advance, select
from tilecast.ir.kernel import SHARED, Builder, effects
from tilecast.support.dtypes import U64
from tilecast.tiles.gpu.copies import Copy
from tilecast.tiles.gpu.shared import Staged
from tilecast.tiles.gpu.threads import WAVES_OF_A_GROUP, Bindings, Threads, await_grid_dependency


@dataclass(frozen=True, eq=False)
class Channel:
    """Tiles that arrive together: at every step, or once in each job."""

    copies: Sequence[Copy]
    stages: int
    is_per_job: bool = False

    def tiles(self, stage: Expr) -> list[Staged]:
        return [copy.staged(stage) for copy in self.copies]


@dataclass(frozen=True)
class Jobs:
    count: Expr
    step: Expr  # The axis of a job's steps.
    place: Callable[[Builder, Expr, Expr], Bindings]  # From a job's number, and the block's rank in its cluster.
    steps: Callable[[Bindings], Expr]  # At least 1.
    together: int = 1  # How many neighbouring jobs one block takes.


Work = Callable[[Threads, Bindings], None]


class Ring(ABC):
    def __init__(self, threads: Threads, channels: Sequence[Channel], jobs: Jobs) -> None:
        self.threads = threads
        self.code = threads.code
        self.channels = channels
        self.jobs = jobs

    @abstractmethod
    def run(self, block: Expr, work: Work) -> None: ...

    @abstractmethod
    def acquire(self, channel: Channel, step: Expr = ZERO) -> Expr:
        """Wait for the channel's next stage, and return its number."""

    @abstractmethod
    def release(self, channel: Channel, stage: Expr) -> None: ...


class BarrierRing(Ring):
    """All waves both copy and multiply, and meet at one barrier in each step. A block does one job.

    Past the barrier nobody reads the previous step's stage any more, so the copy furthest ahead may go there.
    """

    def run(self, block: Expr, work: Work) -> None:
        code = self.code
        self._streams = [channel for channel in self.channels if not channel.is_per_job]
        self._at = self.jobs.place(code, block, ZERO)
        self._stages = self._streams[0].stages
        self._methods = {copy.method for channel in self.channels for copy in channel.copies}
        await_grid_dependency(code, self.threads.gpu)
        once = [channel for channel in self.channels if channel.is_per_job]
        unfinished = self._begin(once, ZERO, ZERO) if once else []
        for step in range(max(self._stages - 1, 1)):
            unfinished += self._begin(self._streams, const(step), const(step))
        for finish in unfinished:
            finish()
        self._stage = code.local(ZERO)
        self._vacant = code.local(const(self._stages - 1))
        work(self.threads, self._at)
        self._await(0)  # Those past the last step are still on their way to memory that the block is about to give up.

    def _begin(self, channels: Sequence[Channel], step: Expr, stage: Expr) -> list[Callable[[], None]]:
        """Steps past the last copy zeros, so that every wait counts the same."""
        steps = self.jobs.steps(self._at)
        at = self._at | {self.jobs.step: self.code.bounded(step, self.jobs.step.extent)}
        copies = (copy for channel in channels for copy in channel.copies)
        unfinished = [copy.begin(self.threads, at, stage, step < steps) for copy in copies]
        if "async" in self._methods:
            self.code.emit(effects.CommitCopies())
        return unfinished

    def _await(self, steps_in_flight: int) -> None:
        """Each wave waits for its own copies. The barrier then makes them everyone's."""
        if "async" in self._methods:
            self.code.emit(effects.AwaitCopies(steps_in_flight))
        if "dma" in self._methods:
            transfers = sum(copy.rounds(self.threads) for channel in self._streams for copy in channel.copies)
            self.code.emit(effects.AwaitTransfers(steps_in_flight * transfers))

    def acquire(self, channel: Channel, step: Expr = ZERO) -> Expr:
        code = self.code
        stages = self._stages
        if channel.is_per_job or channel is self._streams[0]:
            self._await(max(stages - 2, 0) + channel.is_per_job)
            code.emit(effects.Barrier())
        if channel.is_per_job:
            return ZERO
        if channel is self._streams[0]:
            self._current = code.bounded(self._stage, stages)
            vacant = code.bounded(self._vacant, stages)
            self._unfinished = self._begin(self._streams, step + (stages - 1), vacant) if stages > 1 else []
        return self._current

    def release(self, channel: Channel, stage: Expr) -> None:
        if channel is self._streams[-1]:
            for finish in self._unfinished:
                finish()
            self.code.assign(self._vacant, stage)
            self.code.assign(self._stage, _following(stage, self._stages))


def _following(stage: Expr, stages: int) -> Expr:
    return select(stage.eq(stages - 1), ZERO, stage + 1)


class _Cursor:
    """A place in a channel: the stage, and the parity of the lap."""

    def __init__(self, code: Builder, stages: int, parity: int) -> None:
        self.code = code
        self.stages = stages
        self.stage = code.local(ZERO)
        self.parity = code.local(const(parity))

    def wait(self, mbarriers: Expr) -> Expr:
        code = self.code
        stage = code.bounded(self.stage, self.stages)
        code.emit(effects.MBarrierWait(advance(mbarriers, stage, U64), self.parity))
        code.assign(self.parity, select(stage.eq(self.stages - 1), 1 - self.parity, self.parity))
        code.assign(self.stage, _following(stage, self.stages))
        return stage


def mbarrier_bytes(channels: Sequence[Channel]) -> int:
    return sum(2 * U64.bytes * channel.stages for channel in channels)


class MBarrierRing(Ring):
    """The first group of waves copies and the others multiply. Each stage has two mbarriers: full, and empty.

    Blocks take jobs in turn until none is left, so one job's tiles arrive while the results of the last are stored.
    """

    def __init__(
        self,
        threads: Threads,
        channels: Sequence[Channel],
        jobs: Jobs,
        start: int,
        cluster: int,
        registers: tuple[int, int] | None,
    ) -> None:
        super().__init__(threads, channels, jobs)
        self.cluster = cluster
        self.registers = registers  # Those of a producer and of a consumer.
        self.full = {}
        self.empty = {}
        for n, channel in enumerate(channels):
            self.full[channel] = advance(SHARED, (start + mbarrier_bytes(channels[:n])) // U64.bytes, U64)
            self.empty[channel] = advance(self.full[channel], channel.stages, U64)

    def run(self, block: Expr, work: Work) -> None:
        code = self.code
        threads = self.threads
        self._first = block // self.cluster
        self._rank = block % self.cluster
        self._stride = code.emit(effects.BlockCount()) // self.cluster
        self._open_mbarriers()
        with code.when(threads.wave < WAVES_OF_A_GROUP):
            if self.registers:
                code.emit(effects.ShrinkRegisters(self.registers[0]))
            self._produce(threads.part(0, WAVES_OF_A_GROUP))
            self._leave()
        with code.when(threads.wave >= WAVES_OF_A_GROUP):
            if self.registers:
                code.emit(effects.GrowRegisters(self.registers[1]))
            consumers = threads.part(WAVES_OF_A_GROUP, threads.waves - WAVES_OF_A_GROUP)
            self._cursors = {channel: _Cursor(code, channel.stages, 0) for channel in self.channels}
            await_grid_dependency(code, threads.gpu)
            self._for_each_job(lambda at: work(consumers, at))
            code.emit(effects.AwaitStoreReads(0))
            self._leave()

    def _open_mbarriers(self) -> None:
        code = self.code
        threads = self.threads
        with code.when(threads.number.eq(0)):
            for channel in self.channels:
                by_tma = [copy.tensor_map[0] for copy in channel.copies if copy.tensor_map]
                by_threads = WAVES_OF_A_GROUP * threads.gpu.wave * (len(by_tma) < len(channel.copies))
                for parameter in by_tma:
                    code.emit(effects.PrefetchTensorMap(parameter))
                for stage in range(channel.stages):
                    readers = (threads.waves - WAVES_OF_A_GROUP) * self.cluster
                    code.emit(effects.MBarrierInit(advance(self.empty[channel], stage, U64), readers))
                    writers = len(by_tma) + by_threads
                    code.emit(effects.MBarrierInit(advance(self.full[channel], stage, U64), writers))
            code.emit(effects.FenceMBarrierInit())
        code.emit(effects.Barrier())
        self._leave()

    def _leave(self) -> None:
        """No block may signal a partner that has not begun, or that has ended."""
        if self.cluster > 1:
            self.code.emit(effects.WaveBarrier())
            self.code.emit(effects.ClusterArrive())
            self.code.emit(effects.ClusterWait())

    def _for_each_job(self, body: Callable[[Bindings], None]) -> None:
        code = self.code
        number = self.code.local(self._first * self.jobs.together)
        with code.repeat_while(number < self.jobs.count):
            body(self.jobs.place(code, code.bounded(number, self.jobs.count), self._rank))
            others = (self._stride - 1) * self.jobs.together
            code.assign(number, number + 1 + select(((number + 1) % self.jobs.together).eq(0), others, ZERO))

    def _produce(self, producers: Threads) -> None:
        code = self.code
        pairs = [(channel, copy) for channel in self.channels for copy in channel.copies]
        if any(copy.tensor_map is None for _, copy in pairs):
            self._feed(producers, pairs, producers.number.eq(0))
            return
        # With a wave of their own, weights fill the ring while the kernel before this one is still running.
        for number, pair in enumerate(pairs):
            with code.when(producers.wave.eq(number)), code.when(producers.lane.eq(0)):
                self._feed(producers, [pair], TRUE)

    def _feed(self, producers: Threads, pairs: Sequence[tuple[Channel, Copy]], is_leader: Expr) -> None:
        code = self.code
        cursors = {channel: _Cursor(self.code, channel.stages, 1) for channel, _ in pairs}
        if not all(copy.is_constant for _, copy in pairs):
            await_grid_dependency(code, producers.gpu)

        def fill(at: Bindings, is_per_job: bool) -> None:
            for channel in (channel for channel in cursors if channel.is_per_job == is_per_job):
                stage = cursors[channel].wait(self.empty[channel])
                mbarrier = advance(self.full[channel], stage, U64)
                copies = [c for own, c in pairs if own is channel]
                for copy in copies:
                    if copy.tensor_map is None:
                        copy.begin(producers, at, stage)
                    else:
                        with code.when(is_leader):
                            copy.request(code, at, stage, mbarrier, self._rank)
                if any(copy.tensor_map is None for copy in copies):
                    code.emit(effects.MBarrierArriveAfterCopies(mbarrier))

        def job(at: Bindings) -> None:
            if not all(channel.is_per_job for channel in cursors):
                with code.loop(self.jobs.steps(at)) as step:
                    fill(at | {self.jobs.step: code.bounded(step, self.jobs.step.extent)}, False)
            fill(at, True)

        self._for_each_job(job)
        if any(copy.tensor_map is None for _, copy in pairs):
            code.emit(effects.CommitCopies())
            code.emit(effects.AwaitCopies(0))

    def acquire(self, channel: Channel, step: Expr = ZERO) -> Expr:
        stage = self._cursors[channel].wait(self.full[channel])
        if any(copy.tensor_map is None for copy in channel.copies):
            self.code.emit(effects.ProxyFence())  # Threads wrote what the tensor cores are about to read.
        return stage

    def release(self, channel: Channel, stage: Expr) -> None:
        lane = self.threads.lane
        mbarrier = advance(self.empty[channel], stage, U64)
        with self.code.when(lane < self.cluster):
            if self.cluster > 1:
                self.code.emit(effects.MBarrierArriveIn(mbarrier, lane))
            else:
                self.code.emit(effects.MBarrierArrive(mbarrier))


def steps_over(extent: Expr, length: int) -> Expr:
    """Even an empty sum takes one step, of zeros."""
    return index.maximum(index.ceildiv(extent, length), const(1))
