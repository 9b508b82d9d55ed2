"""The thread pool, in kernel IR.

A launch gives each thread a contiguous range of tasks, so that neighbouring tasks share a cache and a stream of
prefetches. A thread claims tasks from its own range, and then from the others'. The launch is over when all
*tasks* are done, not when all threads have reported, so a thread that is asleep or descheduled delays nothing.

A thread reads the kernel and its arguments only after claiming a task. The launch cannot end until that task
is counted as done, so what it reads belongs to that launch.

It reaches the operating system only through the functions in its record, so its code is the same for all.
"""

from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, Size, variable
from tilecast.ir.expr.scalar import advance, load, minimum
from tilecast.ir.kernel import Builder, Function, effects, symbol
from tilecast.runtime.abi import Call, Pool, Worker
from tilecast.support.dtypes import INDEX, POINTER

# Each spin takes 20 to 40 ns, so a worker stays awake for about half a millisecond: between calls in a loop, but
# not in an idle program. It yields now and then, in case there are more threads than cores.
SPINS_BEFORE_SLEEP = 20_000
SPINS_BEFORE_YIELD = 256

_HALF = 2**32


def _pointer(name: str) -> Expr:
    return variable(name, POINTER, mutable=True)


def _word(record: Expr, position: Size) -> Expr:
    return advance(record, position, INDEX)


def worker_of(pool: Expr, number: Expr) -> Expr:
    return _word(pool, Pool.WORKERS + number * Worker.WORDS)


def _has_tasks(tasks: Expr) -> Expr:
    return tasks % _HALF < tasks // _HALF


def _spin(code: Builder, pool: Expr, spins: Expr) -> None:
    code.emit(effects.Pause())
    code.assign(spins, spins + 1)
    with code.when((spins % SPINS_BEFORE_YIELD).eq(0)):
        code.call(load(pool, Pool.YIELD, POINTER))


def _wake(code: Builder, pool: Expr, worker: Expr) -> None:
    """A worker that woke by itself meanwhile may find the semaphore raised, and spin once more than it needs to."""
    asleep = _word(worker, Worker.ASLEEP)
    with (
        code.when(code.emit(effects.AtomicLoad(asleep)).ne(0)),
        code.when(code.emit(effects.AtomicExchange(asleep, 0)).ne(0)),
    ):
        code.call(load(pool, Pool.WAKE, POINTER), _word(worker, Worker.SEMAPHORE))


def dismiss(code: Builder, pool: Expr, worker: Expr) -> None:
    """Have a worker end when it would next sleep."""
    code.emit(effects.AtomicExchange(_word(worker, Worker.DISMISSED), 1))
    _wake(code, pool, worker)


def _drain() -> Function:
    """Run tasks until none is left to claim."""
    code = Builder()
    pool = _pointer("pool")
    number = variable("number", INDEX)
    scratch = _pointer("scratch")
    done = code.local(ZERO)
    threads = code.emit(effects.AtomicLoad(_word(pool, Pool.THREADS)))
    with code.loop(threads) as distance:
        tasks = _word(worker_of(pool, (number + distance) % threads), Worker.TASKS)
        claimed = code.local(code.emit(effects.AtomicLoad(tasks)))
        with code.repeat_while(_has_tasks(claimed)):
            code.assign(claimed, code.emit(effects.AtomicAdd(tasks, 1)))
            with code.when(_has_tasks(claimed)):
                code.call(
                    load(pool, Pool.KERNEL, POINTER), load(pool, Pool.ARGUMENTS, POINTER), claimed % _HALF, scratch
                )
                code.assign(done, done + 1)
    with code.when(done > 0):
        code.emit(effects.AtomicAdd(_word(pool, Pool.UNFINISHED), -done))
    return Function("drain", (pool, number, scratch), code.body)


def _work() -> Function:
    """A worker thread's whole life."""
    code = Builder()
    worker = _pointer("worker")
    pool = code.let(load(worker, Worker.POOL, POINTER))
    asleep = _word(worker, Worker.ASLEEP)
    spins, last = code.local(ZERO), code.local(ZERO)
    with code.repeat_while(TRUE):
        tasks = code.emit(effects.AtomicLoad(_word(worker, Worker.TASKS)))
        with code.when(_has_tasks(tasks)):
            code.call(symbol("drain"), pool, load(worker, Worker.NUMBER, INDEX), load(worker, Worker.SCRATCH, POINTER))
        with code.when(tasks.ne(last) | _has_tasks(tasks)):
            code.assign(spins, ZERO)
            code.assign(last, tasks)
        _spin(code, pool, spins)
        with code.when(spins > SPINS_BEFORE_SLEEP):
            # Announce sleep, then look again; a launch stores tasks, then looks for sleepers. One sees the other.
            code.emit(effects.AtomicExchange(asleep, 1))
            is_idle = ~_has_tasks(code.emit(effects.AtomicLoad(_word(worker, Worker.TASKS))))
            with code.when(code.emit(effects.AtomicLoad(_word(worker, Worker.DISMISSED))).ne(0)):
                code.emit(effects.Return(0))
            with code.when(is_idle):
                code.call(load(pool, Pool.WAIT, POINTER), _word(worker, Worker.SEMAPHORE))
            code.emit(effects.AtomicExchange(asleep, 0))
            code.assign(spins, ZERO)
    return Function("work", (worker,), code.body)


def _launch() -> Function:
    code = Builder()
    call = _pointer("call")
    kernel = _pointer("kernel")
    arguments = _pointer("arguments")
    dispatch, tasks, wanted = (variable(name, INDEX) for name in ("dispatch", "tasks", "threads"))
    pool, scratch = (code.let(load(call, word, POINTER)) for word in (Call.POOL, Call.SCRATCH))

    def record_time(slot: int) -> None:
        with code.when(load(call, Call.TRACE, INDEX).ne(0)):
            stamp = _word(load(call, Call.TRACE, POINTER), 4 * dispatch + 2 * slot)
            code.call(load(pool, Pool.READ_CLOCK, POINTER), load(pool, Pool.CLOCK, INDEX), stamp)

    record_time(0)
    threads = code.let(minimum(wanted, tasks))
    alone = code.local(ONE)
    with code.when((threads > 1) & (tasks < _HALF // 2)):
        code.assign(
            alone, code.emit(effects.AtomicExchange(_word(pool, Pool.BUSY), 1))
        )  # Another call may have the pool.
    with code.when(alone.ne(0)), code.loop(tasks) as task:
        code.call(kernel, arguments, task, scratch)
    with code.when(alone.eq(0)):
        for word, value in (
            (Pool.KERNEL, kernel),
            (Pool.ARGUMENTS, arguments),
            (Pool.THREADS, threads),
            (Pool.UNFINISHED, tasks),
        ):
            code.store(pool, word, value)
        with code.loop(threads) as number:
            worker = worker_of(pool, number)
            first = tasks * number // threads
            end = tasks * (number + 1) // threads
            code.emit(effects.AtomicExchange(_word(worker, Worker.TASKS), end * _HALF + first))
            _wake(code, pool, worker)
        code.call(symbol("drain"), pool, 0, scratch)
        spins = code.local(ZERO)
        unfinished = code.local(code.emit(effects.AtomicLoad(_word(pool, Pool.UNFINISHED))))
        with code.repeat_while(unfinished > 0):
            _spin(code, pool, spins)
            code.assign(unfinished, code.emit(effects.AtomicLoad(_word(pool, Pool.UNFINISHED))))
        code.emit(effects.AtomicExchange(_word(pool, Pool.BUSY), 0))
    record_time(1)
    return Function("launch", (call, dispatch, kernel, arguments, tasks, wanted), code.body)


def pool_functions() -> list[Function]:
    return [_drain(), _work(), _launch()]
