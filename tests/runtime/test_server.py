"""What a long-lived process needs: overlapping calls, forks, Ctrl-C, running out of memory, and no growth."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import onnx_model, randn

import tilecast
from tilecast.codegen.llvm import workers
from tilecast.runtime import memory
from tilecast.runtime.system import cgroups, linux
from tilecast.runtime.system.linux import libc

TURN = np.roll(np.eye(320, dtype="f"), 1, 0)
FOR_EVER = np.array(2**62)
# Each turn is too small a piece of work to be worth a look for Ctrl-C, but far from nothing.
ROTATING = """(int64 count, float[256, 320] x) => (float[256, 320] y) {
    y = Loop(count, , x) <body = turn (int64 i, bool go, float[256, 320] v) => (bool on, float[256, 320] next) {
        on = Identity(go)  next = MatMul(v, w) }> }"""
STACKING = """(int64 count, float[n] x) => (float[m, n] rows, int64[1, k] places) {
    yes = Constant<value = bool {1}>()  places = NonZero(x)
    last, rows = Loop(count, yes, x) <
        body = turn (int64 i, bool go, float[n] v) => (bool on, float[n] next, float[n] row) {
        zero = Constant<value = int64 {0}>()  on = GreaterOrEqual(i, zero)  next = Neg(v)  row = Identity(v) }> }"""
IDLING = """(bool start) => (bool y) {
    y = Loop(, start, start) <body = turn (int64 i, bool go, bool v) => (bool on, bool next) {
        on = Identity(go)  next = Identity(v) }> }"""


class Tally(torch.nn.Module):
    def __init__(self, total, adds):
        super().__init__()
        self.adds = adds
        self.register_buffer("total", total)

    def forward(self, x):
        if self.adds:
            self.total += x
        return self.total * x


@pytest.fixture(scope="module")
def stacking():
    return tilecast.compile(onnx_model(STACKING))


@pytest.fixture(scope="module")
def tally(tmp_path_factory):
    """The path of a module whose functions `read` and `add` share a state, which starts at 5."""
    total = torch.full((50_000,), 5.0)
    path = tmp_path_factory.mktemp("tally") / "tally.tcm"
    programs = {name: torch.export.export(Tally(total, name == "add"), (torch.ones(()),)) for name in ("read", "add")}
    tilecast.compile(programs).save(path)
    return path


def assert_stacks(module, count, x):
    rows, places = module(np.array(count), x)
    np.testing.assert_array_equal(rows, (-1) ** np.arange(count)[:, None] * x)
    np.testing.assert_array_equal(places, np.nonzero(x))


@contextmanager
def eager_thread_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def test_loops_and_sizes_from_data_in_many_threads(stacking):
    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(40):
            assert_stacks(stacking, rng.integers(1, 100), rng.integers(-1, 2, rng.integers(1, 2000)).astype("f"))

    with eager_thread_switches(), ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_threads_that_race_to_a_first_call_share_one_state_and_take_turns(tally):
    one = np.ones((), "f")
    start = threading.Barrier(4)

    def add(module):
        start.wait()
        return [int(np.unique(module.function("add")(one)).item()) for _ in range(3)]

    with eager_thread_switches(), ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            module = tilecast.load(tally)
            assert sorted(n for totals in pool.map(add, [module] * 4) for n in totals) == list(range(6, 18))
            assert (module(one) == 17).all()


def test_compiles_in_many_threads():
    def work(width):
        x = randn(3, 8).numpy()
        w = randn(8, width).numpy()
        module = tilecast.compile(onnx_model(f"(float[3, 8] x) => (float[3, {width}] y) {{ y = MatMul(x, w) }}", w=w))
        np.testing.assert_allclose(module(x), x @ w, rtol=1e-4, atol=1e-5)

    with eager_thread_switches(), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [5, 6, 5, 6]))
    assert gc.isenabled()


def test_forks_while_other_threads_are_in_calls(stacking, tally):
    module = tilecast.load(tally, threads=2)
    one = np.ones((), "f")
    stop = threading.Event()
    rotating = tilecast.compile(onnx_model(ROTATING, w=TURN), threads=2)
    x = randn(256, 320).numpy()

    def keep_busy(call):
        while not stop.is_set():
            call()

    def in_child():
        module.reset_state()
        assert (module.function("add")(one) == 6).all() and (tilecast.load(tally)(one) == 5).all()
        np.testing.assert_array_equal(rotating(np.array(3), x), np.roll(x, -3, 1))
        assert_stacks(stacking, 5, x[0])

    calls = lambda: module.function("add")(one), lambda: rotating(np.array(5), x), lambda: tilecast.load(tally)(one)
    with ThreadPoolExecutor(3) as pool:
        busy = [pool.submit(keep_busy, call) for call in calls]
        statuses = []
        for _ in range(8):
            if (child := os.fork()) == 0:
                status = 1
                try:
                    signal.alarm(30)
                    in_child()
                    status = 0
                finally:
                    os._exit(status)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
    assert [each.result() for each in busy] == [None] * 3
    assert statuses == [0] * 8


def python(code, *args):
    """A process whose main thread takes signals, and which is killed if it hangs."""
    prelude = "import os, resource, signal, sys, threading, numpy as np, tilecast\n"
    command = [sys.executable, "-c", f"{prelude}if True:{code}", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=40)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    ("text", "options"),
    [(ROTATING, {}), (IDLING, {}), (IDLING, {"target": "sm_80", "device": "emulator"})],
    ids=["products", "no work", "emulator"],
)
def test_ctrl_c_stops_a_loop_that_never_ends(text, options, tmp_path):
    tilecast.compile(onnx_model(text, w=TURN), **options).save(tmp_path / "model.tcm")
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        module, x = tilecast.load(sys.argv[1], threads=1, device=sys.argv[2]), np.eye(256, 320, dtype="f")
        endless, brief = ([np.array(n), x] if module.inputs[1:] else [np.array(n > 0)] for n in (2**62, 0))
        for _ in range(2):
            expected = module(*brief)
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                module(*endless)
            except KeyboardInterrupt:
                print("stopped", np.array_equal(module(*brief), expected))"""
    assert python(code, tmp_path / "model.tcm", options.get("device", "cpu")) == "stopped True\n" * 2


def test_ctrl_c_stops_a_long_chain_of_dispatches(tmp_path):
    chain = " ".join(f"x{n + 1} = MatMul(x{n}, x0)" for n in range(400))
    tilecast.compile(onnx_model(f"(float[n, n] x0) => (float[n, n] x400) {{ {chain} }}")).save(tmp_path / "model.tcm")
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        module, x = tilecast.load(sys.argv[1], threads=1), np.eye(2560, dtype="f")  # A minute or more of work.
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            module(x)
        except KeyboardInterrupt:
            print("stopped", module(x[:2, :2]).tolist())"""
    assert python(code, tmp_path / "model.tcm") == "stopped [[1.0, 0.0], [0.0, 1.0]]\n"


def test_ctrl_c_in_a_compile_drops_the_work_that_is_queued(tmp_path, monkeypatch):
    monkeypatch.setenv("TILECAST_CACHE_DIR", str(tmp_path))
    model = onnx_model("(float[7] x) => (float[7] y) { a = Softmax(x)  b = CumSum(a, zero)  y = Softmax(b) }", zero=0)
    threads = ThreadPoolExecutor(1)
    release = threading.Event()
    queued = []

    def translate(*_):
        if len(queued) == 2:
            raise KeyboardInterrupt
        queued.append(threads.submit(release.wait, 30))
        return queued[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers, "translate", translate)
        tilecast.compile(model)
    was_cancelled = queued[1].cancelled()
    release.set()
    assert was_cancelled and gc.isenabled()
    assert tilecast.compile(model)(np.zeros(7, "f")).sum() == pytest.approx(1)


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_stopped_compile_leaves_the_earlier_module(how, status, tmp_path):
    layers = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(60))
    weights = {f"w{n}": np.ones((20 + n, 21 + n), "f") for n in range(60)}
    onnx.save(onnx_model(f"(float[n, 20] x0) => (float[n, 80] x60) {{ {layers} }}", **weights), tmp_path / "model.onnx")
    (tmp_path / "model.tcm").write_bytes(b"earlier")
    # It stops itself as LLVM delivers the first object, with all its workers, as a terminal would.
    code = f"""if True:
        import os, signal, tilecast.cli, tilecast.codegen.llvm.workers as workers
        signal.signal(signal.SIGINT, signal.default_int_handler)
        translate = workers.translate
        def first(*args):
            workers.translate = translate
            (pending := translate(*args)).add_done_callback(lambda _: os.killpg(0, {how}))
            return pending
        workers.translate = first
        tilecast.cli.main()"""
    done = subprocess.run(
        [sys.executable, "-c", code, "compile", "model.onnx"],
        cwd=tmp_path,
        env=os.environ | {"TILECAST_CACHE_DIR": str(tmp_path / "cache")},
        capture_output=True,
        start_new_session=True,
        timeout=60,
    )
    assert (done.returncode, done.stderr.strip()) == (status, b"")
    assert (tmp_path / "model.tcm").read_bytes() == b"earlier"
    assert not list(tmp_path.rglob(".*"))


def test_ctrl_c_within_a_finalizer_stops_a_command():
    code = """if True:
        import signal, time, weakref, tilecast.cli
        signal.signal(signal.SIGINT, signal.default_int_handler)
        @tilecast.cli.app.command()
        def work():
            weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
            for _ in range(1000):
                time.sleep(0.01)
        tilecast.cli.main()"""
    done = subprocess.run([sys.executable, "-c", code, "work"], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr.strip()) == (130, b"")


def test_memory_that_the_machine_lacks_is_refused_before_it_is_touched(stacking, monkeypatch):
    outer = "(float[n, 1] a, float[1, n] b) => (float[n, n] y) { y = Mul(a, b) }"
    inner = "(float[n, 1] a, float[1, n] b) => (float[n, 1] y) { p = MatMul(a, b)  q = Relu(p)  y = MatMul(q, a) }"
    modules = [tilecast.compile(onnx_model(text)) for text in (outer, inner)]
    monkeypatch.setattr(memory, "SMALLEST_CHECKED", 2**20)
    monkeypatch.setattr(linux, "available_bytes", lambda: 2**24)
    a = np.ones((4096, 1), "f")
    big = np.broadcast_to(np.float32(1), (2**23,))
    for action in (
        *(lambda module=module: module(a, a.T) for module in modules),
        lambda: stacking(FOR_EVER, a[:, 0]),
        lambda: stacking(np.array(1), big),
        lambda: stacking.example_inputs({"n": 2**30}),
        lambda: tilecast.compile(onnx_model("(float[1] x) => (float[n] y) { y = Add(x, w) }", w=big)),
    ):
        with pytest.raises(tilecast.DeviceError, match=r"out of memory: [\d,]+ bytes are needed, and 16,777,216 are"):
            action()
    assert [module(a[:2], a[:2].T).sum() for module in modules] == [4, 4]
    assert_stacks(stacking, 3, a[:, 0])


def test_a_container_has_less_memory_than_its_machine(tmp_path, monkeypatch):
    assert 0 < linux.available_bytes() < 2**50
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    for name, text in {
        "max": "1000\n",
        "current": "900\n",
        "stat": "anon 8\nactive_file 30\ninactive_file 4\n",
    }.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert linux.available_bytes() == 134
    (tmp_path / "memory.max").write_text("max\n")
    assert linux.available_bytes() > 2**20


def test_a_limit_on_address_space_gives_an_error(stacking, tmp_path):
    stacking.save(tmp_path / "model.tcm")
    code = """
        module, x = tilecast.load(sys.argv[1]), np.ones(4096, "f")
        module(np.array(1), x)
        limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 2**26
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for _ in range(2):
            try:
                module(np.array(2**62), x)
            except tilecast.DeviceError as error:
                print(str(error)[:13], module(np.array(500), x)[0].shape)"""
    assert python(code, tmp_path / "model.tcm") == "out of memory (500, 4096)\n" * 2


def footprint():
    """Resident bytes, mappings, open files and threads."""
    gc.collect()
    libc().malloc_trim(ctypes.c_size_t(0))
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    counts = (len(os.listdir(f"/proc/self/{folder}")) for folder in ("fd", "task"))
    return np.array([resident, Path("/proc/self/maps").read_text().count("\n"), *counts])


def assert_no_growth(action, times):
    for n in range(times // 10):
        action(n)
    before = footprint()
    for n in range(times):
        action(n)
    assert all(footprint() - before <= [2**20, 8, 0, 0])


def test_no_growth_over_100_000_calls(stacking):
    module = tilecast.compile(onnx_model("(float[n] x) => (float[n] y) { y = Softmax(x) }"))
    x = np.ones(700, "f")

    def call(n):
        module(x[: n // 50 % 700])  # More shapes than there are plans kept.
        if n % 10 == 0:
            stacking(np.array(n % 7), x[: n % 30])
        if n % 100 == 0:
            with pytest.raises(tilecast.InputError):
                module(x[None])

    assert_no_growth(call, 100_000)


def test_no_growth_over_1000_loads_even_without_the_cycle_collector(tally, tmp_path):
    model = onnx_model("(float[1, 320] x) => (float[1, 320] y) { y = MatMul(x, w) }", w=TURN)
    tilecast.compile(model, external_parameters=True).save(tmp_path / "model.tcm", tmp_path / "w.safetensors")

    def load(n):
        tilecast.load(tally).function("add")(np.ones((), "f"))
        if n % 4 == 0:
            tilecast.load(tmp_path / "model.tcm", parameters=tmp_path / "w.safetensors")(TURN[:1])
        assert n % 100 or str(tally) not in Path("/proc/self/maps").read_text()

    gc.collect()
    gc.disable()
    try:
        assert_no_growth(load, 1000)
    finally:
        gc.enable()


def test_state_takes_memory_only_where_it_is_written():
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(64, 2**13, 64))

        def forward(self, position, x):
            return self.rows.index_copy_(1, position, x)[:, :2].sum()

    inputs = torch.tensor([1]), torch.ones(64, 1, 64)
    module = tilecast.compile(Cache(), inputs)
    before = footprint()[0]
    assert module(*inputs) == 64 * 64
    assert footprint()[0] - before < 2**25
