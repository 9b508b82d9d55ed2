"""A library's entries for Linux. Each instance has a pool of threads of its own, and memory from the C library."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tilecast.deploy.c_library.entries import MODEL, Entries, Own, address, aligned, fill_bytes, leave_if
from tilecast.deploy.c_library.interface import Status
from tilecast.errors import InputError
from tilecast.ir.expr import ONE, ZERO, Expr, Size, const, index, variable
from tilecast.ir.expr.scalar import advance, clamp, load, maximum, minimum, select
from tilecast.ir.kernel import Builder, Function, effects, symbol
from tilecast.program.pool import dismiss, pool_functions, worker_of
from tilecast.program.run import LARGEST_TENSOR
from tilecast.runtime.abi import ALIGNMENT, FAILED, MOST_THREADS, Call, Pool, Worker
from tilecast.runtime.machine import HUGE_PAGE
from tilecast.runtime.system import cgroups
from tilecast.runtime.system.linux import ANNOUNCED_FEATURES, POOL_FUNCTIONS, TILE_REQUEST
from tilecast.support.dtypes import I32, INDEX, POINTER, U8

_MADV_HUGEPAGE = 14
_SCHED_GETAFFINITY = {"x86_64": 204, "generic": 123}
_MOST_CPUS = 8192  # That Linux can be built for.
_LONGEST_PATH = 4096


class HostedEntries(Entries):
    creation_failure = f"there is no instance: threads must be from 0 to {MOST_THREADS}, or memory has run out"

    def llvm(self) -> str:
        if clashes := set(self.exported).intersection(self.imports):
            raise InputError(f"cannot write {self.interface.path}: the C library has a {min(clashes)} of its own")
        return super().llvm()

    def _imported(self, name: str) -> Expr:
        if name not in self.imports:
            self.imports.append(name)
        return load(symbol(self.data("imports")), self.imports.index(name), POINTER)

    def _libc(self, code: Builder, name: str, *arguments: Size) -> Expr:
        """Of a result that is an `int`, only the low half counts."""
        return code.call(self._imported(name), *arguments)

    def _other_features(self, code: Builder) -> Mapping[str, Expr]:
        announced = ANNOUNCED_FEATURES[self.interface.architecture.name]
        return {
            name: (self._libc(code, "getauxval", entry) // 2**bit % 2).eq(1) for name, (entry, bit) in announced.items()
        }

    def _is_denied_tiles(self, code: Builder) -> Expr:
        return self._libc(code, "syscall", *TILE_REQUEST).ne(0)

    @contextmanager
    def _turn(self, code: Builder) -> Iterator[None]:
        self._libc(code, "pthread_mutex_lock", lock := advance(MODEL, self.own(Own.LOCK), INDEX))
        yield
        self._libc(code, "pthread_mutex_unlock", lock)

    def _choose_seed(self, code: Builder, seed: Expr) -> None:
        super()._choose_seed(code, seed)
        self._libc(code, "getentropy", seed, 8)

    def _text(self, text: str) -> Expr:
        return self.messages.template(self.messages.add(text))

    def _reserve_workspace(self, code: Builder, needed: Expr) -> None:
        words = (advance(MODEL, word, INDEX) for word in (Call.WORKSPACE, self.own(Own.WORKSPACE_BYTES)))
        with code.when(code.call(symbol("grow"), *words, needed).ne(0)):
            self.fail(code, Status.OUT_OF_MEMORY, "out of memory: {} bytes could not be allocated", needed)

    def _lifetime(self) -> Iterator[Function]:
        yield from pool_functions()
        yield from (self._allocate(), self._grow(), self._serve(), self._create(), self._destroy())
        yield from (self._scan_file(), self._cpu_quota(), self._default_threads())

    def _allocate(self) -> Function:
        """Gives an address, or 0. Large blocks are in huge pages."""
        code = Builder()
        size = variable("size", INDEX)
        leave_if(code, (size < 0) | (size >= LARGEST_TENSOR), 0)
        alignment = code.let(select(size > HUGE_PAGE, HUGE_PAGE, ALIGNMENT))
        memory = self._libc(code, "aligned_alloc", alignment, aligned(size, alignment))
        with code.when((size > HUGE_PAGE) & memory.ne(0)):
            self._libc(code, "madvise", memory, aligned(size, alignment), _MADV_HUGEPAGE)
        code.emit(effects.Return(memory))
        return Function("allocate", (size,), code.body)

    def _grow(self) -> Function:
        """Replace a block with a larger one, given the words that hold its address and its capacity."""
        code = Builder()
        size = variable("size", INDEX)
        block, capacity = (variable(name, POINTER, mutable=True) for name in ("block", "capacity"))
        self._libc(code, "free", load(block, 0, INDEX))
        code.store(block, 0, memory := code.call(symbol("allocate"), size))
        code.store(capacity, 0, select(memory.eq(0), ZERO, size))
        leave_if(code, memory.eq(0), FAILED)
        return Function("grow", (block, capacity, size), code.body)

    def _serve(self) -> Function:
        """The only request is `RESERVE`: nothing polls, and the rest are for GPUs and collectives."""
        code = Builder()
        message = load(MODEL, Call.MESSAGE, POINTER)
        growable = code.let(advance(load(MODEL, Call.LOCALS, POINTER), 2 * load(message, 1, INDEX), INDEX))
        size = maximum(load(message, 2, INDEX), load(growable, 1, INDEX) * 3 // 2)
        code.emit(effects.Return(code.call(symbol("grow"), growable, advance(growable, 1, INDEX), size)))
        return Function("serve", (MODEL,), code.body)

    def _scan_file(self) -> Function:
        """Gives the first two numbers of the file `name` in a group's folder, and leaves those that it lacks."""
        code = Builder()
        parameters = tuple(variable(name, POINTER, mutable=True) for name in ("root", "group", "name", "numbers"))
        root, group, name, numbers = parameters
        path = code.allocate(_LONGEST_PATH)
        self._libc(code, "strcpy", path, root)
        self._libc(code, "strcat", path, group)
        self._libc(code, "strcat", path, name)
        with code.when((file := self._libc(code, "fopen", path, self._text("re"))).ne(0)):
            self._libc(code, "fscanf", file, self._text("%ld %ld"), numbers, advance(numbers, 1, INDEX))
            self._libc(code, "fclose", file)
        return Function("scan_file", parameters, code.body)

    def _cpu_quota(self) -> Function:
        """As `cgroups.cpu_quota` does, but it tries each of the process's groups in both versions."""
        code = Builder()
        group = code.allocate(_LONGEST_PATH)
        numbers = code.allocate(24)
        least = code.local(const(MOST_THREADS))
        found = code.local(ONE)
        leave_if(
            code,
            (file := self._libc(code, "fopen", self._text(str(cgroups.MEMBERSHIPS)), self._text("re"))).eq(0),
            least,
        )

        def limit_by(root: Path, *names: str) -> None:
            code.store(numbers, 0, ZERO)
            code.store(numbers, 1, ZERO)
            for n, name in enumerate(names):
                texts = self._text(str(root)), group, self._text(f"/{name}")
                code.call(symbol("scan_file"), *texts, advance(numbers, n, INDEX))
            quota, period = (code.let(load(numbers, n, INDEX)) for n in range(2))
            with code.when((quota > 0) & (period > 0)):
                code.assign(least, minimum(least, index.ceildiv(quota, period)))

        line = self._text(f"%*[^/]%{_LONGEST_PATH // 2}s")
        with code.repeat_while(found.eq(1)):
            code.assign(found, self._libc(code, "fscanf", file, line, group).to(I32).to(INDEX))
            slash = code.local(found)
            with code.repeat_while(slash > 0):
                limit_by(cgroups.ROOT, "cpu.max")
                limit_by(cgroups.ROOT / "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
                code.assign(slash, self._libc(code, "strrchr", group, ord("/")))
                with code.when(slash > 0):
                    code.store(group, slash - address(code, group), const(0, U8))
        self._libc(code, "fclose", file)
        code.emit(effects.Return(least))
        return Function("cpu_quota", (), code.body)

    def _default_threads(self) -> Function:
        """As `runtime.machine.checked_threads` does."""
        code = Builder()
        number = _SCHED_GETAFFINITY.get(self.interface.architecture.name, _SCHED_GETAFFINITY["generic"])
        mask = code.allocate(_MOST_CPUS // 8)
        cores = code.local(ZERO)
        # The C library has two functions of this name, and an import without a version may get the older.
        with code.loop(8 * self._libc(code, "syscall", number, 0, _MOST_CPUS // 8, mask)) as cpu:
            code.assign(cores, cores + (load(mask, cpu // 8, U8) >> (cpu % 8).to(U8) & 1).to(INDEX))
        with code.when((setting := self._libc(code, "getenv", self._text("OMP_NUM_THREADS"))).ne(0)):
            requested = self._libc(code, "atol", setting)
            code.assign(cores, select(requested > 0, minimum(cores, requested), cores))
        code.emit(effects.Return(clamp(cores, 1, code.call(symbol("cpu_quota")))))
        return Function("default_threads", (), code.body)

    def _create(self) -> Function:
        code = Builder()
        wanted = variable("threads", I32)
        leave_if(code, (wanted < 0) | (wanted > MOST_THREADS), 0)
        count = code.local(wanted.to(INDEX))
        with code.when(count.eq(0)):
            code.assign(count, code.call(symbol("default_threads")))
        threads = code.let(count)
        pool_at = self.scratch_at + threads * self.scratch_bytes
        pool_bytes = 8 * (Pool.WORKERS + threads * Worker.WORDS)
        leave_if(code, (memory := code.call(symbol("allocate"), pool_at + pool_bytes)).eq(0), 0)
        model = code.emit(effects.PointerTo(memory))
        self.start(code, model, threads)
        fill_bytes(code, pool := advance(model, pool_at, U8), pool_bytes)
        for word, name in POOL_FUNCTIONS.items():
            code.store(pool, word, self._imported(name))
        code.store(model, Call.POOL, pool)
        code.store(model, Call.SERVICE, symbol("serve"))
        code.store(model, self.own(Own.PROCESS), self._libc(code, "getpid").to(I32).to(INDEX))
        with code.loop(threads - 1) as n:
            worker = worker_of(pool, n + 1)
            code.store(worker, Worker.POOL, pool)
            code.store(worker, Worker.NUMBER, n + 1)
            code.store(worker, Worker.SCRATCH, advance(model, self.scratch_at + (n + 1) * self.scratch_bytes, U8))
            self._libc(code, "sem_init", advance(worker, Worker.SEMAPHORE, INDEX), 0, 0)
            error = self._libc(code, "pthread_create", advance(worker, Worker.THREAD, INDEX), 0, symbol("work"), worker)
            code.store(worker, Worker.THREAD, ZERO, error.to(I32).ne(0))  # The others take over its share.
        code.emit(effects.Return(memory))
        return self.export("create", [wanted], code)

    def _destroy(self) -> Function:
        code = Builder()
        leave_if(code, address(code, MODEL).eq(0), 0)
        pool = code.let(load(MODEL, Call.POOL, POINTER))
        others = code.let(load(MODEL, Call.THREADS, INDEX) - 1)
        # A forked child has none of the threads.
        with code.when(self._libc(code, "getpid").to(I32).eq(load(MODEL, self.own(Own.PROCESS), INDEX).to(I32))):
            with code.loop(others) as n:
                dismiss(code, pool, worker_of(pool, n + 1))
            with (
                code.loop(others) as n,
                code.when((thread := load(worker_of(pool, n + 1), Worker.THREAD, INDEX)).ne(0)),
            ):
                self._libc(code, "pthread_join", thread, 0)
        for first, function in zip(self.locals_at, self.interface.functions, strict=True):
            with code.loop(function.manifest.growable_count) as growable:
                self._libc(code, "free", load(MODEL, first + 2 * growable, INDEX))
        self._libc(code, "free", load(MODEL, Call.WORKSPACE, INDEX))
        self._libc(code, "free", MODEL)
        return self.export("destroy", [MODEL], code)
