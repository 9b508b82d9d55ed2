"""Products in AMX's tiles. Without them, LLVM's own scalar lowering of the same intrinsics runs in their place."""

import random
import re
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from support import as_module, assert_same, fenced, onnx_model, randn, relative_error
from support.library import HERE
from torch import nn

import tilecast
from tilecast.codegen.llvm import workers
from tilecast.runtime import machine
from tilecast.runtime.abi import AMX
from tilecast.runtime.system import HOST_ARCHITECTURE
from tilecast.targets import TARGETS
from tilecast.targets.cpu import CPUS, OLDEST_CPU

pytestmark = pytest.mark.skipif(HOST_ARCHITECTURE != "x86_64", reason="AMX is an extension of x86")
REAL = "x86-64-v4-amx"
HAS_TILES = machine.cpu_features().issuperset(CPUS[REAL].features)


def in_scalars(text):
    """The lowering takes only functions that are not optimised, and casts in their older spelling."""
    text = re.sub(r"call (.*) @llvm\.x86\.cast\.[a-z.]+\((.*)\)", r"bitcast \2 to \1", text)
    return re.sub(r",\+amx-\w+", "", text).replace("{ nounwind", "{ optnone nounwind")


@pytest.fixture(scope="module")
def lowering():
    return workers._Worker(["-enable-x86-scalar-amx"])


def lowered(name, monkeypatch, lowering, change=lambda text: text):
    translate = workers.translate

    def without_tiles(text, *options):
        if "x86_amx" not in text:
            return translate(text, *options)
        done = Future()
        done.set_result(lowering.translate(in_scalars(change(text)), *options))
        return done

    present = machine.cpu_features().union(AMX)
    monkeypatch.setattr(workers, "translate", without_tiles)
    monkeypatch.setattr(machine, "cpu_features", lambda: present)
    monkeypatch.setitem(TARGETS, name, replace(CPUS[REAL], name=name, features=(*OLDEST_CPU.features, *AMX)))
    return name


@pytest.fixture
def target(monkeypatch, lowering):
    return REAL if HAS_TILES else lowered("scalar-tiles", monkeypatch, lowering)


def count(module, instruction):
    return sum(any(instruction in reason for reason in dispatch.reasons) for dispatch in module.dispatches)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(8))
def test_products_and_convolutions_in_bf16(seed, target):
    rng = random.Random(seed)
    m = rng.choice([9, 32, 70])
    n = rng.choice([27, 64, 75])
    k = rng.choice([18, 64, 250, 4224])
    channels = rng.choice([32, 48, 70])
    weights = randn(k, n)
    filters = randn(n, channels, 3, 3)

    def products(a, other, image, rounded=lambda x: x):
        convolved = F.conv2d(rounded(image.permute(0, 3, 1, 2)), rounded(filters), stride=1 + seed % 2, padding=1)
        return (rounded(a) @ rounded(weights)).relu(), rounded(a) @ rounded(other), convolved

    args = randn(m, k), randn(k, n), randn(2, 9, 7, channels)
    module = tilecast.compile(as_module(products), args, precision="bf16", target=target)
    assert count(module, "tdpbf16ps") == 3
    assert_same(module(*map(fenced, args)), products(*args, lambda x: x.bfloat16().float()))


@pytest.mark.parametrize("depth", [128, 100])
def test_bytes_are_exact_for_any_number_of_rows(depth, target):
    rng = np.random.default_rng(0)
    model = onnx_model(
        f"""(uint8[n, {depth}] x, uint8[1, 36, 5, 7] image) => (int32[n, 37] y, int32[1, 27, 5, 7] z) {{
            y = MatMulInteger(x, w, zero)
            z = ConvInteger<pads = [1, 1, 1, 1]>(image, filters, zero)
        }}""",
        w=rng.integers(-128, 128, (depth, 37), "i1"),
        filters=rng.integers(-128, 128, (27, 36, 3, 3), "i1"),
        zero=np.uint8(131),
    )
    module = tilecast.compile(model, target=target)
    assert count(module, "tdpbusd") == 2
    for rows in 0, 1, 32, 77:
        feed = {"x": rng.integers(0, 256, (rows, depth), "u1"), "image": rng.integers(0, 256, (1, 36, 5, 7), "u1")}
        results = module(*(fenced(torch.from_numpy(x)) for x in feed.values()))
        for ours, exact in zip(results, ReferenceEvaluator(model).run(None, feed), strict=True):
            np.testing.assert_array_equal(ours, exact)


def test_a_nan_stays_in_its_own_row(target):
    """Tiles are wider than these rows, and what fills them must not come from the next one."""
    net = nn.Linear(40, 24).bfloat16().eval()
    x = randn(35, 40).bfloat16()
    x[1] = x[33] = torch.nan
    module = tilecast.compile(net, (x,), target=target)
    assert count(module, "tdpbf16ps") == 1
    assert torch.equal(module(x).isnan(), net(x).isnan())


@pytest.mark.parametrize(("depth", "dtype"), [(64, torch.bfloat16), (40, torch.bfloat16), (32, torch.float32)])
def test_attention_at_any_length(depth, dtype, target):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def inputs(length):
        return [randn(1, 2, length, depth).bfloat16().to(dtype) for _ in range(3)]

    dynamic = ({2: torch.export.Dim("n")},) * 3
    module = tilecast.compile(as_module(attend), inputs(9), dynamic_shapes=(dynamic,), precision="bf16", target=target)
    is_rounded = dtype is torch.bfloat16
    assert count(module, f"tdpbf16ps takes {'both products' if is_rounded else 'the first'}") == 1
    for length in 1, 32, 141:
        args = inputs(length)
        exact = attend(*(x.double() for x in args))
        assert relative_error(module(*map(fenced, args)).double(), exact) < (2**-8 if is_rounded else 1e-6)


def test_a_wrong_product_is_an_error(monkeypatch, lowering):
    target = lowered("wrong-tiles", monkeypatch, lowering, lambda text: text.replace("tdpbusd", "tdpbssd"))
    with pytest.raises(tilecast.DeviceError, match="AMX gives a wrong product"):
        tilecast.compile(nn.Linear(64, 32), (randn(16, 64),), precision="int8", target=target)(randn(16, 64))


@pytest.mark.sampled
@pytest.mark.parametrize(("precision", "instruction"), [("bf16", "tdpbf16ps"), ("int8", "tdpbusd")])
def test_sums_stay_in_tiles(precision, instruction, tmp_path):
    net = nn.TransformerEncoderLayer(256, 4, 512, batch_first=True).eval()
    dynamic = ({1: torch.export.Dim("n")},)
    options = {"precision": precision, "target": "sapphirerapids", "dump": tmp_path}
    tilecast.compile(net, (randn(1, 50, 256),), dynamic_shapes=dynamic, **options)
    listings = [path.read_text() for path in tmp_path.glob("*.s")]
    assert sum(instruction in text for text in listings) >= 4
    for text in (text for text in listings if instruction in text):
        assert text.count(instruction) % 4 == 0
        assert not re.search(r"tile(load|store)d.*(Spill|Reload)", text)


def test_only_a_module_that_uses_tiles_needs_them(tmp_path):
    net = nn.Linear(64, 32).eval()
    x = randn(16, 64)
    plain, narrow = (tilecast.compile(net, (x,), precision=precision, target=REAL) for precision in (None, "bf16"))
    assert set(narrow.archive.manifest.features) - set(plain.archive.manifest.features) == set(AMX)
    with pytest.raises(tilecast.UnsupportedError, match="uses AMX"):
        tilecast.save_library(narrow, tmp_path / "model.o", freestanding=True)
    if HAS_TILES:
        assert_same(torch.from_numpy(*HERE.call(narrow, [x], [(16, 32)])), narrow(x))
    else:
        with pytest.raises(RuntimeError, match="this CPU lacks"):
            HERE.call(narrow, [x], [(16, 32)])
