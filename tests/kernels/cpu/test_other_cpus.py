"""Code for Arm and RISC-V, run under QEMU and compared with eager PyTorch."""

import random
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from models import MAIN
from onnx.reference import ReferenceEvaluator
from support import as_module, assert_same, onnx_model, randint, randn, relative_error
from support.library import EMULATED
from torch import nn

import tilecast
from tilecast.codegen.link.linker import Linker
from tilecast.codegen.llvm import workers
from tilecast.codegen.llvm.cpu import machine
from tilecast.runtime.elf import Elf
from tilecast.targets.architectures import ARCHITECTURES
from tilecast.targets.cpu import CPUS, OLDEST_CPU

both = pytest.mark.parametrize("target", ["aarch64", "riscv64"])
FOREIGN = next(name for name in EMULATED if CPUS[name].architecture != OLDEST_CPU.architecture)


def emulated(module, args, expected, sizes=()):
    results = EMULATED[module.target].call(module, args, [y.shape for y in expected], sizes)
    return list(map(torch.from_numpy, results))


@both
def test_arithmetic_conversions_and_indexing(target):
    def function(x, ids):
        wide = x.double() * 1e6
        small = x.clamp(-100, 100)
        return [
            *(f(x) for f in (torch.floor, torch.trunc, torch.round, torch.tanh)),
            torch.maximum(x, x.flip(0)),
            small.nan_to_num().to(torch.int8),
            wide.nan_to_num(0, 0, 0).long(),
            x.half().float() + x.bfloat16(),
            ids.float() / 3,
            x[ids] > x[:1],
            small.nan_to_num()[::3].cumsum(0),
        ]

    x = torch.cat([9 * randn(30), torch.tensor([-0.0, 2.5, -3.5, 1e-7, 7e4, torch.inf, torch.nan])])
    args = (x, ids := randint(-37, 37, 23))
    expected = function(x, ids)
    assert_same(emulated(tilecast.compile(as_module(function), args, target=target), args, expected), expected)


@both
def test_a_transformer_layer_at_any_length(target):
    torch.manual_seed(0)
    net = nn.TransformerEncoderLayer(48, 3, 70, activation="gelu", batch_first=True).eval()
    module = tilecast.compile(net, (randn(2, 9, 48),), dynamic_shapes=({1: torch.export.Dim("n")},), target=target)
    for length in (1, *random.Random(0).sample(range(2, 90), 2)):
        expected = [net(x := randn(2, length, 48)).detach()]
        assert_same(emulated(module, [x], expected, [length]), expected)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        ("aarch64", None, r"fmla\s+v"),
        ("aarch64-dotprod", "int8", r"sdot\s+v"),
        ("aarch64-i8mm", "int8", r"smmla\s+v"),
        ("aarch64-bf16", "bf16", r"bfdot\s+v"),
        ("riscv64", None, r"vfmacc\.vf"),
    ],
)
def test_products_use_their_instruction_and_keep_their_sums_in_registers(target, precision, instruction, tmp_path):
    torch.manual_seed(0)
    net = nn.Linear(96, 384).eval()
    x = randn(32, 96)
    module = tilecast.compile(net, (x,), target=target, precision=precision, dump=tmp_path)
    # Plain multiply-adds on this machine take the same rounded operands.
    expected = [tilecast.compile(net, (x,), target=OLDEST_CPU.name, precision=precision)(x)]
    assert_same(results := emulated(module, [x], expected), expected)
    assert relative_error(*results, net(x).detach()) < (2e-2 if precision else 1e-6)
    assembly = (tmp_path / f"{module.dispatches[-1].name}.s").read_text()
    loops = (loop[0] for loop in re.finditer(r"(?m)^(\.LBB\w+):\n(?:\t.*\n)*?\tb.*\1\n", assembly))
    innermost = max(loops, key=lambda loop: len(re.findall(instruction, loop)))
    assert len(re.findall(instruction, innermost)) >= 24
    assert not re.search(r"\bq\d+, \[(sp|x29)|\bvl1r", innermost)


def test_attention_takes_both_products_in_bf16():
    def attend(q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def inputs(length):
        return [randn(1, 2, length, 20).bfloat16() for _ in range(3)]

    dynamic = [{2: torch.export.Dim("n")}] * 3
    module = tilecast.compile(as_module(attend), inputs(9), dynamic_shapes=(tuple(dynamic),), target="aarch64-bf16")
    assert "bfdot takes both products" in module.dispatches[-1].reasons
    for length in 1, 8, 301:
        args = inputs(length)
        exact = attend(*(x.double() for x in args))
        (result,) = EMULATED[module.target].call(module, [x.view(torch.int16) for x in args], [exact.shape], [length])
        assert relative_error(result.astype("d"), exact) < 2**-8


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("target", "rows", "depth", "instruction"),
    [
        ("aarch64-dotprod", 13, 40, "sdot"),
        ("aarch64-i8mm", 13, 40, "smmla"),
        ("aarch64-i8mm", 1, 2056, "smmla"),
        ("aarch64-i8mm", "n", 72, "smmla"),
        ("aarch64-i8mm", 13, 36, "sdot"),
    ],
)
def test_unsigned_data_agrees_to_the_bit_with_signed_products(target, rows, depth, instruction):
    rng = np.random.default_rng(0)
    text = f"(uint8[{rows}, {depth}] x) => (int32[{rows}, 23] y) {{ y = MatMulInteger(x, w, zero) }}"
    model = onnx_model(text, w=rng.integers(-128, 128, (depth, 23), "i1"), zero=np.uint8(37))
    module = tilecast.compile(model, target=target)
    for count in (1, 6, 19) if rows == "n" else [rows]:
        x = rng.integers(0, 256, (count, depth), "u1")
        expected = ReferenceEvaluator(model).run(None, {"x": x})
        np.testing.assert_array_equal(*emulated(module, [x], expected, [count] if rows == "n" else []), *expected)
    assert instruction in [dispatch.schedule.get("instruction") for dispatch in module.dispatches]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_relocations_agree_with_lld(name, tmp_path):
    """Data of every width at random distances, before and after the code, with calls and tail calls."""
    rng = random.Random(0)
    lines = []
    types = ["i8", "i16", "i32", "i64", "<4 x float>", "double"] * 8
    for n, kind in enumerate(types):
        lines += [
            f"@d{n} = external hidden global {kind}, align 16\ndeclare hidden void @f{n}(ptr)",
            f"define hidden void @g{n}(ptr %p) nounwind {{\n%x = load {kind}, ptr @d{n}\nstore {kind} %x, ptr %p",
            f"call void @f{n}(ptr @d{n})\ntail call void @f{n}(ptr %p)\nret void\n}}",
        ]
    relocatable = workers.translate("\n".join(lines), machine(ARCHITECTURES[name])).result()
    (tmp_path / "code.o").write_bytes(relocatable)
    linker = Linker()
    base = 2**28
    linker.add(Elf(relocatable), {})
    outside = {f"{kind}{n}": 16 * rng.randrange(-(2**22), 2**22) for kind in "df" for n in range(len(types))}
    linker.symbols |= outside
    (lld,) = Path(*find_spec("iree.compiler").submodule_search_locations).glob("*/iree-lld")
    places = (f"--defsym={symbol}={base + offset}" for symbol, offset in outside.items())
    command = [lld, "-flavor", "gnu", "--no-relax", "-e", "g0", f"-Ttext={base:#x}", *places, "code.o", "-o", "linked"]
    subprocess.run(command, cwd=tmp_path, check=True)
    linked = Elf((tmp_path / "linked").read_bytes())
    assert linker.finish().code == linked.bodies[linked.names.index(".text")]


def test_a_module_for_another_architecture_is_stored_and_cached_but_not_run(tmp_path):
    w, x = randn(40, 24).numpy(), randn(3, 40).numpy()
    onnx.save(onnx_model("(float[3, 40] x) => (float[3, 24] y) { y = MatMul(x, w) }", w=w), tmp_path / "model.onnx")
    fresh, cached = (tilecast.compile(tmp_path / "model.onnx", target=FOREIGN) for _ in range(2))
    cached.save(tmp_path / "model.tcm")
    module = tilecast.load(tmp_path / "model.tcm")
    for section in ("code", "pool", "weights"):
        np.testing.assert_array_equal(getattr(module.archive, section), getattr(fresh.archive, section))
    assert relative_error(*emulated(module, [x], [x @ w]), x @ w) < 1e-6
    with pytest.raises(tilecast.DeviceError, match=f"has code for {CPUS[FOREIGN].architecture} CPUs"):
        module(x)
    with pytest.raises(tilecast.UnsupportedError, match="external parameters must be compiled on"):
        tilecast.compile(tmp_path / "model.onnx", target=FOREIGN, external_parameters=True)


@pytest.mark.parametrize(("system", "processor"), [("darwin", "arm64"), ("win32", "AMD64"), ("linux", "ppc64le")])
def test_other_hosts_get_a_clear_message(system, processor):
    code = f"""if True:
        import numpy, os, platform, sys, typer
        sys.platform, platform.machine = {system!r}, lambda: {processor!r}
        del os.sched_getaffinity
        from tilecast.__main__ import main
        main()"""
    done = subprocess.run([sys.executable, "-c", code, "targets"], capture_output=True, text=True)
    assert done.stderr.startswith(f"error: Tilecast runs on x86-64 and AArch64 Linux, but this is {processor}")


@pytest.mark.pretrained
@both
def test_minilm(target):
    net = MAIN["minilm"].build()
    x = MAIN["minilm"].example((1, 16))
    with torch.no_grad():
        module = tilecast.compile(net, (x,), target=target)
        expected = net(x)
    assert relative_error(*emulated(module, [x], [expected]), expected) < 1e-4
