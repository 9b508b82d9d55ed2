"""bf16 and int8 products, with and without the instructions for them."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from support import as_module, assert_same, fenced, onnx_model, randn, relative_error
from torch import nn

import tilecast
from tilecast.runtime.machine import cpu_features
from tilecast.targets.cpu import CPUS


@pytest.fixture(params=["x86-64-v2", "cpu"])
def target(request):
    return request.param


def uses(module, instruction):
    return any(instruction in reason for dispatch in module.dispatches for reason in dispatch.reasons)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
@pytest.mark.sampled
def test_operands_are_rounded_and_sums_are_not(seed, precision, dtype, target):
    rng = random.Random(seed)
    m = rng.choice([1, 37, 200])
    n = rng.choice([5, 64, 300])
    k = rng.choice([7, 64, 2500])
    a = randn(m, k)
    b = randn(k, n)
    image = randn(2, 2 + k % 31, 9, 10)
    filters = randn(n, 2 + k % 31, 3, 3)

    def products(a, other, image, rounded=lambda x: x):
        shifted = rounded(a + 3)
        return (
            shifted @ rounded(b),
            rounded(a) @ rounded(other),
            F.conv2d(rounded(image), rounded(filters), padding=1),
            a + 3,
        )

    args = a, b.clone(), image
    module = tilecast.compile(as_module(products), args, precision=precision, target=target)
    assert_same(module(*map(fenced, args)), products(*args, lambda x: x.to(dtype).float()))


def test_the_dot_product_instructions_are_used(tmp_path):
    net = nn.Sequential(nn.Conv2d(16, 32, 3), nn.Flatten(2), nn.Linear(36, 64)).eval()
    x = randn(2, 16, 8, 8)
    cases = ("bf16", "znver4", "vdpbf16ps"), ("int8", "znver4", "vpdpbusd"), ("int8", "alderlake", "{vex}\tvpdpbusd")
    for precision, chip, instruction in cases:
        module = tilecast.compile(net, (x,), precision=precision, target=chip, dump=tmp_path)
        conv = next(dispatch.name for dispatch in module.dispatches if "_conv_" in dispatch.name)
        assert instruction in (tmp_path / f"{conv}.s").read_text()


@pytest.mark.parametrize(("precision", "limit"), [("bf16", 1e-2), ("int8", 3e-2)])
@pytest.mark.sampled
def test_whole_models_stay_close(precision, limit, target):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    cnn = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1, groups=2), nn.Conv2d(32, 32, 3, groups=32)
    )
    for net, shape in ((encoder.eval(), (300, 64)), (cnn.eval(), (3, 20, 20))):
        dynamic = ({0: torch.export.Dim.DYNAMIC},)
        module = tilecast.compile(net, (randn(2, *shape),), dynamic_shapes=dynamic, precision=precision, target=target)
        x = randn(3, *shape)
        assert 1e-5 < relative_error(module(fenced(x)), net(x).detach()) < limit


def test_int8_gives_the_same_numbers_with_and_without_its_instruction():
    net = nn.Linear(96, 50).eval()
    x = randn(9, 96) * torch.logspace(-3, 3, 9)[:, None]
    x[4] = 0
    results = [tilecast.compile(net, (x,), precision="int8", target=target)(x) for target in ("x86-64-v2", "cpu")]
    assert_same(*results)
    assert all(relative_error(row, exact) < 2e-2 for row, exact in zip(results[0], net(x).detach(), strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_quantised_graphs_against_the_reference_evaluator(seed, target):
    """Scales are powers of two, so that floats and integers must agree to the bit."""
    rng = np.random.default_rng(seed)
    data_type, weight_type = rng.choice(["uint8", "int8"], 2)

    def integers(dtype, *shape):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)

    is_conv = seed % 2
    shape, weights = ((2, 16, 7, 9), (24, 16, 3, 3)) if is_conv else ((2, 3, 5, 40), (40, 24))
    constants = {
        "w": integers(weight_type, *weights),
        "w_scale": 2.0 ** rng.integers(-9, -7, 24).astype("f"),
        "w_zero": integers(weight_type, 24)
        if seed % 3 == 0
        else np.full(24, 128 * (weight_type == "uint8"), weight_type),
        "scale": np.float32(1 / 32),
        "zero": integers(data_type) if seed % 4 < 3 else np.zeros((), data_type),
    }
    model = onnx_model(
        f"""(float{list(shape)} x) => (float[?, ?, ?, ?] y) {{
            q = QuantizeLinear(x, scale, zero)
            a = DequantizeLinear(q, scale, zero)
            b = DequantizeLinear<axis = {1 - is_conv}>(w, w_scale, w_zero)
            y = {"Conv<pads = [1, 2, 1, 0]>" if is_conv else "MatMul"}(a, b)
        }}""",
        opset=21,
        **constants,
    )
    module = tilecast.compile(model, target=target)
    x = 2 * rng.standard_normal(shape, np.float32)
    np.testing.assert_array_equal(module(x), *ReferenceEvaluator(model).run(None, {"x": x}))
    assert uses(module, "dpbusd") == (target == "cpu" and "avx512vnni" in cpu_features())


@pytest.mark.sampled
@pytest.mark.parametrize("extremes", [0, 0.002, 0.5, 1])
@pytest.mark.parametrize("chip", ["haswell", "znver2", "skylake-avx512"])
def test_bytes_never_saturate(chip, extremes):
    """Two products of 255 and -128 are past 16 bits. Few such weights take the one instruction, and many the other."""
    if not cpu_features().issuperset(CPUS[chip].features):
        pytest.skip(f"this CPU cannot run code for {chip}")
    rng = np.random.default_rng(0)

    def weights(*shape):
        pairs = np.repeat(rng.random((shape[0], shape[1] // 2, *shape[2:])) < extremes / 2, 2, 1)
        return np.where(pairs, rng.choice([-128, 127], shape), rng.integers(-20, 20, shape)).astype("i1")

    model = onnx_model(
        """(uint8[n, 2200] x, uint8[1, 16, 6, 7] image) => (int32[n, 37] y, int32[1, 21, 6, 7] z) {
            y = MatMulInteger(x, w)
            z = ConvInteger<pads = [1, 1, 1, 1]>(image, filters)
        }""",
        w=weights(37, 2200).T,
        filters=weights(21, 16, 3, 3),
    )
    feed = {"x": rng.choice(np.uint8([255, 255, 3]), (11, 2200)), "image": np.full((1, 16, 6, 7), 255, "u1")}
    module = tilecast.compile(model, target=chip)
    for ours, exact in zip(module(**feed), ReferenceEvaluator(model).run(None, feed), strict=True):
        np.testing.assert_array_equal(ours, exact)
    assert uses(module, "vpmaddubsw") == (chip == "skylake-avx512" or (chip == "haswell" and extremes < 0.5))


@pytest.mark.parametrize("depth", [384, 1024])
def test_int8_copes_with_a_few_large_channels(depth):
    """As a transformer has. With a plain scale for each row the error is over 10%."""
    torch.manual_seed(0)
    net = nn.Linear(depth, 64, bias=False).eval()
    x = randn(20, depth)
    x[:, 5] *= 60
    net.weight.data[:, 5] /= 60
    assert relative_error(tilecast.compile(net, (x,), precision="int8")(x), net(x).detach()) < 0.08


def test_int8_where_whole_sums_lie_in_the_padding():
    torch.manual_seed(0)
    pointwise = nn.Conv2d(64, 32, 1, padding=1)
    flat = nn.Conv2d(64, 32, (1, 3), padding=1)
    linear = nn.Linear(64, 32)

    def function(x):
        return pointwise(x), flat(x), linear(F.pad(x.permute(0, 2, 3, 1), (0, 0, 4, 5)))

    x = randn(3, 64, 11, 11)
    results = tilecast.compile(as_module(function), (x,), precision="int8")(fenced(x))
    assert all(relative_error(y, exact.detach()) < 2e-2 for y, exact in zip(results, function(x), strict=True))


def test_dynamic_quantisation_as_onnx_runtime_writes_it(target):
    weights = np.random.default_rng(0).integers(-127, 128, (64, 40)).astype("i1")
    text = """(float[n, 64] x) => (int32[n, 40] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(q, w, zero)
    }"""
    model = onnx_model(text, w=weights)
    x = randn(13, 64).numpy()
    np.testing.assert_array_equal(
        tilecast.compile(model, target=target)(x), *ReferenceEvaluator(model).run(None, {"x": x})
    )
