"""Models as C libraries: built into real programs, and called through ctypes."""

import ctypes
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import as_module, onnx_model, randn
from support.library import EMULATED, HERE, STRICT, Machine
from support.paths import TESTS
from torch.distributed._functional_collectives import all_reduce
from torch.testing._internal.distributed.fake_pg import FakeStore

import tilecast
from tilecast.codegen.link.linker import link
from tilecast.codegen.llvm import workers
from tilecast.codegen.llvm.cpu import machine, to_llvm
from tilecast.deploy.c_library.features import _FEATURES
from tilecast.deploy.c_library.messages import Messages, message_functions
from tilecast.ir.expr import variable
from tilecast.ir.kernel import Builder, Function
from tilecast.runtime.elf import Elf
from tilecast.runtime.machine import address_of, available_cores, map_code
from tilecast.runtime.system.linux import ANNOUNCED_FEATURES
from tilecast.support.dtypes import POINTER
from tilecast.targets.cpu import CPUS, OLDEST_CPU

ROOT = TESTS.parent
BAD_INPUT = 1
OUT_OF_MEMORY = 2
UNSUPPORTED_CPU = 3
MATMUL = "(float[2, 2] a, float[2, 2] b) => (float[2, 2] y) { y = MatMul(a, b) }"
TABLE = np.random.default_rng(0).standard_normal((50, 96), np.float32)


class Library:
    """A shared library and one instance of it. Arrays go as pointers, and numbers as int64_t."""

    def __init__(self, module, folder, threads=2):
        tilecast.save_library(module, folder / "model.so")
        self.header = (folder / "model.h").read_text()
        self.c = ctypes.CDLL(folder / "model.so")
        self.c.model_create.restype = ctypes.c_void_p
        self.c.model_error.restype = ctypes.c_char_p
        self.instance = self.create(threads)

    def create(self, threads):
        return ctypes.c_void_p(self.c.model_create(threads))

    def __call__(self, name, *arguments, instance=None):
        words = (ctypes.c_int64(x.ctypes.data if isinstance(x, np.ndarray) else x) for x in arguments)
        return getattr(self.c, f"model_{name}")(self.instance if instance is None else instance, *words)

    @property
    def error(self):
        return self("error").decode()


@pytest.fixture
def library(tmp_path):
    made = []
    yield lambda module, **options: made.append(Library(module, tmp_path, **options)) or made[-1]
    for each in made:
        each("destroy")


@pytest.fixture(scope="module")
def lookup():
    text = """(int64[n] ids) => (float[n, 50] y) {
        rows = Gather(table, ids)
        products = MatMul(rows, weights)
        y = Tanh(products)
    }"""
    return tilecast.compile(onnx_model(text, table=TABLE, weights=TABLE.T / 96))


def looked_up(ids):
    return np.tanh(TABLE[ids].astype("d") @ TABLE.T / 96)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    subprocess.run([sys.executable, ROOT / "examples" / "make_model.py", folder], check=True)
    return folder / "model.onnx", np.load(folder / "input.npy"), np.load(folder / "expected.npy")


def assert_classified(output, expected):
    found = np.array(re.findall(r"class (\d+) with probability (\S+)", output.decode()), float)
    np.testing.assert_array_equal(found[:, 0], expected.argmax(1))
    np.testing.assert_allclose(found[:, 1], expected.max(1), atol=1e-5)


def program(folder, text, *inputs):
    """Build and run a C program, and give what it prints."""
    (folder / "main.c").write_text(f"#include <stdio.h>\n#include <string.h>\n{text}")
    done = HERE.run(HERE.build(folder / "main", folder / "main.c", *inputs))
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode()


def test_the_commands_of_the_manual(example, tmp_path):
    (commands,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "deployment.md").read_text(), re.DOTALL)[:1]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert_classified(subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, env=environment), example[2])


@pytest.mark.parametrize("target", ["cpu", "aarch64", "riscv64"])
@pytest.mark.sampled
def test_the_examples_with_objects(target, example, tmp_path):
    source, images, expected = example
    computer = EMULATED.get(target, HERE)
    module = tilecast.compile(source, target=target)
    files = [f"-I{tmp_path}", tmp_path / "model.o"]
    tilecast.save_library(module, tmp_path / "model.o")
    hosted = computer.build(tmp_path / "hosted", "-static", ROOT / "examples/c/classify.c", *files, "-pthread")
    assert_classified(computer.run(hosted, input=images[:1].tobytes()).stdout, expected[:1])

    tilecast.save_library(module, tmp_path / "model.o", freestanding=True)
    elf = Elf((tmp_path / "model.o").read_bytes())
    assert [symbol.name for symbol in elf.symbols if symbol.name and not symbol.section] == []
    assert not any(section.flags & 1 for section in elf.sections)  # Nothing is writable.
    # With no C library at all, the class can only leave as the status of a bare system call.
    leave = {
        "x86_64": 'asm("syscall" :: "a"(60), "D"(best))',
        "aarch64": 'register long a asm("x0") = best, n asm("x8") = 93; asm("svc 0" :: "r"(a), "r"(n))',
        "riscv64": 'register long a asm("a0") = best, n asm("a7") = 93; asm("ecall" :: "r"(a), "r"(n))',
    }[computer.architecture]
    (tmp_path / "start.c").write_text(
        f"int classify(const float *); const float image[] = {{{', '.join(map(str, images[1].flat))}}};\n"
        f"void _start(void) {{ long best = 100 + classify(image); {leave}; }}"
    )
    quirks = {"x86_64": ["-mincoming-stack-boundary=3"], "riscv64": ["-mno-relax"]}.get(computer.architecture, [])
    sources = tmp_path / "start.c", ROOT / "examples/c/classify_freestanding.c"
    bare = computer.build(tmp_path / "bare", "-static", "-nostdlib", "-ffreestanding", *quirks, *sources, *files)
    assert computer.run(bare).returncode == 100 + expected[1].argmax()


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["cpu", "aarch64", "riscv64"])
def test_a_small_model_is_a_small_and_well_formed_library(target, tmp_path):
    module = tilecast.compile(onnx_model(MATMUL), target=target)
    for path in (tmp_path / "model.so", tmp_path / "model.o"):
        tilecast.save_library(module, path)
        assert path.stat().st_size < 30_000
        assert subprocess.run(["readelf", "--all", path], capture_output=True, check=True).stderr == b""
    exported = {s.name for s in Elf((tmp_path / "model.so").read_bytes()).symbols if s.section}
    assert exported == {"model_create", "model_run", "model_error", "model_destroy"}
    assert module.dispatches[0].name in subprocess.check_output(["readelf", "-sW", tmp_path / "model.so"], text=True)
    a = np.float32([[1, 2], [3, 4]])
    np.testing.assert_array_equal(*EMULATED.get(target, HERE).call(module, [a, a.T], [(2, 2)]), a @ a.T)


def test_dynamic_dimensions_and_refusals(lookup, library):
    model = library(lookup)
    shape = np.zeros(2, np.int64)
    for count in (1, 700, 0, 33):
        ids = np.arange(count) * 7 % 50
        y = np.empty((count, 50), "f")
        assert (model("shapes", shape, count), list(shape)) == (0, [count, 50])
        assert (model("run", ids, y, count), model.error) == (0, "")
        np.testing.assert_allclose(y, looked_up(ids), atol=1e-6)
    ids[5] = -(2**63)
    with pytest.raises(tilecast.InputError) as refusal:
        lookup(ids)
    assert (model("run", ids, y, 33), model.error) == (BAD_INPUT, str(refusal.value))
    for count in (-1, 2**62, -(2**63)):
        assert (model("run", ids, y, count), model.error) == (BAD_INPUT, f"n must be from 0 to {2**48}, but is {count}")
    assert (model("run", ids, 0, 33), model.error) == (BAD_INPUT, "y is NULL")
    assert model("run", ids, y, 2**46) == OUT_OF_MEMORY
    assert model.error.startswith("out of memory: ")
    assert (model("run", ids, y, 5), model.error) == (0, "")
    for nothing in (model.create(-1), model.create(1025)):
        assert nothing.value is None
        assert model("run", ids, y, 5, instance=nothing) == BAD_INPUT
        assert b"threads must be from 0 to 1024" in model("error", instance=nothing)
        model("destroy", instance=nothing)


def test_threads_come_and_go_with_an_instance(lookup, library):
    def threads():
        return set(os.listdir("/proc/self/task"))

    model = library(lookup, threads=1)
    before = threads()
    for wanted, count in ((5, 5), (0, available_cores())):
        instance = model.create(wanted)
        workers = threads() - before
        assert len(workers) == count - 1
        model("destroy", instance=instance)
        while workers & threads():  # The kernel lists a joined thread for a moment longer.
            os.sched_yield()


def test_overlapping_calls_on_one_instance_and_on_several(lookup, library):
    model = library(lookup, threads=3)

    def calls(seed):
        rng = np.random.default_rng(seed)
        own = model.create(2)
        for turn in range(30):
            ids = rng.integers(50, size=rng.integers(1, 400))
            y = np.empty((len(ids), 50), "f")
            assert model("run", ids, y, len(ids), instance=own if turn % 2 else None) == 0
            np.testing.assert_allclose(y, looked_up(ids), atol=1e-6)
        model("destroy", instance=own)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(calls, range(4)))


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(21.0))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.total += x
        self.calls += 1
        return self.total * self.calls


class Reader(Counter):
    def forward(self, x):
        return self.total.sum() * x


def test_functions_share_the_state_of_an_instance(library):
    x, y = randn(21), np.empty(21, "f")
    programs = {"add": torch.export.export(Counter(), (x,)), "read it": torch.export.export(Reader(), (x,))}
    model = library(tilecast.compile(programs))
    for _ in range(2):
        net = Counter()
        for name in ("run", "run_add", "run"):
            assert model(name, x.numpy(), y) == 0
            np.testing.assert_allclose(y, net(x), rtol=1e-6)
        other = model.create(1)
        for instance, total in ((None, net.total.sum()), (other, 210)):
            assert model("run_read_it", x.numpy(), y, instance=instance) == 0
            np.testing.assert_allclose(y, total * x, rtol=1e-5)
        model("destroy", instance=other)
        model("reset")


def test_an_input_that_is_updated_in_place(library):
    x = randn(37)
    step = randn(37, seed=1)
    y = np.empty((), "f")
    model = library(tilecast.compile(as_module(lambda x, step: x.add_(step).sum()), (x.clone(), step)))
    assert re.search(r"model_run\(model_t \*model, float \*\w+, const float \*\w+, float \*\w+\)", model.header)
    updated = x.numpy().copy()
    assert model("run", updated, step.numpy(), y) == 0
    np.testing.assert_array_equal(updated, x + step)
    np.testing.assert_allclose(y, (x + step).sum(), rtol=1e-5)


def halved_until_small(x):
    (x,) = torch.while_loop(lambda x: x.abs().max() > 1, lambda x: (x / 2,), (x,))
    return x + x[x > 0].sum()


def test_loops_and_sizes_from_data_use_the_allocator_and_leak_nothing(tmp_path):
    dynamic = ({0: torch.export.Dim("n")},)
    module = tilecast.compile(as_module(halved_until_small), (randn(9),), dynamic_shapes=(dynamic,))
    tilecast.save_library(module, tmp_path / "model.o")
    text = """#include <stdlib.h>
    #include <sys/wait.h>
    #include <unistd.h>
    #include "model.h"
    int main(void) {
        static float x[3000], y[3000];
        model_t *model = model_create(2);
        for (int n = 0; n < 3000; n++) x[n] = n - 7;
        for (int n = 10; n < 3000; n *= 4) printf("%f ", model_run(model, x, y, n) ? 0 : y[1]);
        fflush(stdout);
        int status = 1;
        if (fork() == 0) {
            status = model_run(model, x, y, 3000);
            model_destroy(model);
            _exit(status);
        }
        wait(&status);
        model_destroy(model);
        return status != 0;
    }"""
    printed = program(tmp_path, text, tmp_path / "model.o", "-fsanitize=leak", "-pthread")
    expected = [halved_until_small(torch.arange(n) - 7.0)[1] for n in (10, 40, 160, 640, 2560)]
    np.testing.assert_allclose(np.array(printed.split(), float), expected, rtol=1e-5, atol=1e-6)
    with pytest.raises(tilecast.UnsupportedError, match="need an allocator"):
        tilecast.save_library(module, tmp_path / "bare.o", freestanding=True)


def test_freestanding_objects_link_together_and_keep_to_their_memory(lookup, tmp_path):
    tilecast.save_library(lookup, tmp_path / "lookup.o", freestanding=True)
    tilecast.save_library(tilecast.compile(Counter(), (randn(21),)), tmp_path / "2 counters.o", freestanding=True)
    text = """#include "lookup.h"
    #include "2 counters.h"
    static char memory[1 << 20], own[MODEL_2_COUNTERS_MEMORY_BYTES];
    static float x[21], y[400 * 50];
    static int64_t ids[400] = {[299] = 7};
    int main(void) {
        size_t needed = lookup_memory_bytes(300);
        for (int start = 0; start < 64; start++) {
            memset(memory, 0xff, sizeof memory);
            lookup_t *model = lookup_init(memory + start, needed);
            if (lookup_run(model, ids, y, 300) || lookup_run(model, ids, y, 400) != LOOKUP_OUT_OF_MEMORY) return 1;
            for (size_t n = 0; n < sizeof memory; n++) if (n - start >= needed && memory[n] != (char)0xff) return 2;
        }
        if (lookup_init(memory, 100) || lookup_init(NULL, needed) || lookup_memory_bytes(-1)) return 3;
        printf("%f ", y[299 * 50 + 3]);
        memset(own, 0xff, sizeof own);
        model_2_counters_t *counter = model_2_counters_init(own, sizeof own);
        for (int n = 0; n < 2; n++) printf("%f ", model_2_counters_run(counter, x, y) ? 0 : y[20]);
    }"""
    printed = program(tmp_path, text, tmp_path / "lookup.o", tmp_path / "2 counters.o")
    np.testing.assert_allclose(np.array(printed.split(), float), [looked_up(7)[3], 20, 40], atol=1e-6)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("target", "architecture", "cpu", "lacking"),
    [
        ("x86-64-v2", "x86_64", "core2duo", "sse4.2"),
        ("x86-64-v3", "x86_64", "Nehalem", "avx2"),
        ("x86-64-v3", "x86_64", "max,-xsave", "avx2"),
        ("x86-64-v4", "x86_64", "max,-avx512f", "avx512f"),
        ("aarch64-dotprod", "aarch64", "cortex-a72", "dotprod"),
        ("aarch64-bf16", "aarch64", "neoverse-n1", "bf16"),
        ("riscv64", "riscv64", "rv64,v=false", "v"),
    ],
)
def test_a_cpu_that_lacks_a_feature_is_told_so(target, architecture, cpu, lacking):
    module = tilecast.compile(onnx_model(MATMUL), target=target)
    a = np.ones((2, 2), "f")
    with pytest.raises(
        RuntimeError, match=f"(?s)^{UNSUPPORTED_CPU}: .*compiled for {target}, and this CPU lacks {lacking}$"
    ):
        Machine(architecture, cpu).call(module, [a, a], [(2, 2)])


def test_every_feature_of_every_cpu_can_be_checked():
    for cpu in CPUS.values():
        assert set(cpu.features) <= ANNOUNCED_FEATURES.get(cpu.architecture.name, _FEATURES).keys()


def test_a_stored_module_of_version_1_becomes_a_library(library):
    model = library(tilecast.load(ROOT / "tests/version_1.tcm"))
    table = np.arange(40.0).reshape(5, 8) / 40
    ids = np.arange(3000) % 5
    y = np.empty((3000, 5), "f")
    assert model("run", ids, y, len(ids)) == 0
    np.testing.assert_allclose(y, torch.tensor(table[ids] @ table.T).softmax(1), rtol=1e-5)


def test_any_names_stay_text(tmp_path):
    rng = random.Random(0)
    pieces = ["*/", "/*", "??/", "\\", "\n", "int", "class", "model", "size_t", "I", "é", "%s", "{}", "\x01", '"', "7"]
    names = [*pieces, *dict.fromkeys("".join(rng.choices(pieces, k=3)) for _ in range(12))]
    vectors = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["*/ n"]) for name in names]
    ids, y = (onnx.helper.make_tensor_value_info(name, kind, [1]) for name, kind in (("ids", 7), ("#y", 1)))
    nodes = [
        onnx.helper.make_node("Sum", names, ["sum"]),
        onnx.helper.make_node("Gather", ["sum", "ids"], ["#y"], name="%n {0} é\x01"),
    ]
    graph = onnx.helper.make_graph(nodes, "*/", [*vectors, ids], [y])
    module = tilecast.compile(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)]))
    tilecast.save_library(module, tmp_path / "model.so")
    text = f"""#include <complex.h>
    #include "model.h"
    int main(void) {{
        model_t *model = model_create(1);
        float x[] = {{1, 2}}, y;
        for (int64_t id = 1; id < 3; id++)
            model_run(model, {"x, " * len(names)} &id, &y, 2) ? printf("%s", model_error(model)) : printf("%g ", y);
    }}"""
    printed = program(tmp_path, text, tmp_path / "model.so", "-std=c99", "-pedantic")
    assert printed == f"{2 * len(names)} Gather '%n {{0}} é ': index 2 is out of range for a dimension of 2"
    subprocess.run(["c++", *STRICT, "-fsyntax-only", "-x", "c++", tmp_path / "model.h"], check=True)


def test_numbers_in_messages_read_back():
    messages = Messages()
    code = Builder()
    text, values = (variable(name, POINTER, mutable=True) for name in ("text", "values"))
    messages.fill(code, text, messages.add("{} {{and}} {:float}"), values)
    functions = [*message_functions(), Function("write", (text, values), code.body)]
    llvm = to_llvm(functions, OLDEST_CPU, {Messages.SYMBOL: messages.contents})
    image = link([(workers.translate(llvm, machine(OLDEST_CPU.architecture)).result(), {})], {})
    mapped = map_code(np.frombuffer(image.code, np.uint8))
    rng = np.random.default_rng(0)
    write = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)(address_of(mapped) + image.symbols["write"])
    special = np.float64([0, -0.0, 1, 9.9999999999, 0.1, np.inf, -np.inf, np.nan, 5e-324]).view(np.int64)
    for word in (*special, 9, 10, -1, 2**63 - 1, *rng.integers(-(2**63), 2**63, 500)):
        written = ctypes.create_string_buffer(messages.longest)
        words = np.int64([word, word])
        write(written, address_of(words))
        integer, literal, real = written.value.decode().split()
        assert (integer, literal) == (str(word), "{and}")
        np.testing.assert_allclose(float(real), words.view("d")[0], rtol=1e-8)


def test_what_a_library_cannot_hold_is_refused(tmp_path):
    small = onnx_model(MATMUL)
    x = randn(4)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        summed = tilecast.compile(as_module(lambda x: all_reduce(x, "sum", torch.distributed.group.WORLD)), (x,))
    finally:
        torch.distributed.destroy_process_group()
    cases = [
        (summed, "model.so", "has collectives"),
        (tilecast.compile(as_module(torch.nonzero), (x,)), "model.so", "only running function 'main' tells the shape"),
        (tilecast.compile(small, target="sm_80", device="emulator"), "model.so", "is for the GPU sm_80"),
        (tilecast.compile(small), "model.dll", r"must end in \.so or \.o"),
        (tilecast.compile(small), "pthread.so", "has a pthread_create of its own"),
        (tilecast.compile(small), "absent/model.so", "cannot write"),
    ]
    for module, name, message in cases:
        with pytest.raises(tilecast.TilecastError, match=message):
            tilecast.save_library(module, tmp_path / name)
    with pytest.raises(tilecast.InputError, match=r"freestanding library must end in \.o"):
        tilecast.save_library(module, tmp_path / "model.so", freestanding=True)
    assert list(tmp_path.iterdir()) == []
    tilecast.compile(torch.nn.Linear(4, 4), (x,), external_parameters=True).save(tmp_path / "model.tcm")
    with pytest.raises(tilecast.UnsupportedError, match="parameters are external"):
        tilecast.save_library(tilecast.load(tmp_path / "model.tcm"), tmp_path / "model.so")


@pytest.mark.parametrize("name", ["model.so", "model.o"])
def test_the_table_of_imports_is_as_aligned_as_llvm_was_told(name, tmp_path):
    tilecast.save_library(tilecast.load(TESTS / "version_5.tcm"), tmp_path / name)
    binary = Elf((tmp_path / name).read_bytes())
    table = binary.sections[binary.names.index(".data.rel.ro")]
    assert (table.alignment, table.address % 64) == (64, 0)
