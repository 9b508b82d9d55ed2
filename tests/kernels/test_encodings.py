"""Weights in few bits stay that small, and every kernel decodes them."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from support import as_module, categories, check, onnx_model, randint, randn, relative_error
from support.gpu import BF16, assert_fits_the_chip, linear
from torch import nn

import tilecast
from tilecast.encodings import ENCODINGS, Encoding
from tilecast.encodings.scales import from_codebook, nearest_code, over_block, scale_of_peak
from tilecast.ir.expr.scalar import clamp
from tilecast.ir.graph.tensors import stored_formula
from tilecast.support.dtypes import BY_NAME, F32

CPU = {}
H100 = {"target": "sm_90a", "device": "emulator"}
MI300 = {"target": "gfx942", "device": "emulator"}


def codes_of(dtype, shape, rng):
    if "float" in np.dtype(dtype).name:
        return rng.uniform(-6, 6, shape).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def quantized(name, shape, dtype, axis=None, block=0, has_zero=False, scale_type=np.float32, seed=0):
    """A DequantizeLinear node and its initialisers."""
    rng = np.random.default_rng(seed)
    scales = [] if axis is None else [shape[axis]]
    if block:
        scales = [-(-extent // block) if d == axis else extent for d, extent in enumerate(shape)]
    arrays = {f"{name}q": codes_of(dtype, shape, rng), f"{name}s": rng.uniform(0.01, 0.1, scales).astype(scale_type)}
    if has_zero:
        arrays[f"{name}z"] = codes_of(dtype, scales, rng)
    return f"{name} = DequantizeLinear<axis = {axis or 0}, block_size = {block}>({', '.join(arrays)})", arrays


def check_model(signature, body, weights, feeds, options, tolerance=2e-6):
    text = " ".join(node for node, _ in weights)
    arrays = {name: array for _, each in weights for name, array in each.items()}
    model = onnx_model(f"{signature} {{ {text} {body} }}", 25, **arrays)
    module = tilecast.compile(model, **options)
    for feed in feeds:
        (expected,) = ReferenceEvaluator(model).run(None, {"x": feed})
        assert relative_error(module(feed), expected) < tolerance
    stored = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    assert module.weight_bytes <= 1.1 * stored
    if options:
        assert_fits_the_chip(module)
    return module


def data(*shape, dtype=np.float32):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


FORMATS = {
    "int8": {"dtype": np.int8},
    "uint8 by column": {"dtype": np.uint8, "axis": 1, "has_zero": True},
    "int8 along the sum": {"dtype": np.int8, "axis": 0},
    "int8 in blocks": {"dtype": np.int8, "axis": 0, "block": 64},
    "fp8": {"dtype": ml_dtypes.float8_e4m3fn, "axis": 1},
    "int4 in blocks": {"dtype": ml_dtypes.int4, "axis": 0, "block": 32},
    "uint4 in blocks": {"dtype": ml_dtypes.uint4, "axis": 0, "block": 16, "has_zero": True},
    "int4 in ragged blocks": {"dtype": ml_dtypes.int4, "axis": 0, "block": 60, "has_zero": True},
    "uint4 in blocks of columns": {"dtype": ml_dtypes.uint4, "axis": 1, "block": 16, "has_zero": True},
    "uint2 by column": {"dtype": ml_dtypes.uint2, "axis": 1, "has_zero": True},
    "fp4 in blocks": {"dtype": ml_dtypes.float4_e2m1fn, "axis": 0, "block": 32},
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("rows", "options"), [(2, CPU), ("n", CPU), (1, H100), (20, MI300)], ids=str)
def test_dequantized_weights_keep_their_size(name, rows, options):
    weights = [quantized("w", (256, 216), **FORMATS[name])]
    feeds = [data(count, 256) for count in ([1, 5, 37] if rows == "n" else [rows])]
    check_model(f"(float[{rows}, 256] x) => (float[{rows}, 216] y)", "y = MatMul(x, w)", weights, feeds, options)


LAYERS = {
    "transposed": ([3, 100], "y = Gemm<transB = 1>(x, w)", (128, 100)),
    "on the left": ([96, 9], "y = MatMul(w, x)", (64, 96)),
    "batched": ([3, 2, 128], "y = MatMul(x, w)", (3, 128, 64)),
    "convolution": ([1, 64, 9, 9], "y = Conv<pads = [1, 1, 1, 1]>(x, w)", (64, 64, 3, 3)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
@pytest.mark.parametrize("options", [CPU, H100], ids=str)
def test_any_contraction_reads_them(name, dtype, options):
    shape, body, weight_shape = LAYERS[name]
    weights = [quantized("w", weight_shape, dtype, axis=0)]
    check_model(f"(float{shape} x) => (float y)", body, weights, [data(*shape)], options)


def test_a_scaled_operand_leaves_the_weight_encoded():
    weights = [quantized("w", (256, 128), ml_dtypes.int4, 0, 32)]
    body = "half = Constant<value_float = 0.5>() h = Mul(x, half) y = MatMul(h, w)"
    check_model("(float[5, 256] x) => (float[5, 128] y)", body, weights, [data(5, 256)], CPU)


@pytest.mark.parametrize("has_zero", [False, True])
def test_a_weight_of_zero_hides_a_huge_datum(has_zero):
    node, arrays = quantized("w", (128, 64), ml_dtypes.int4, 0, 32, has_zero)
    arrays["wq"][5] = arrays["wz"][0] if has_zero else 0
    x = data(2, 128)
    x[:, 5] = 1.2345e7
    check_model("(float[2, 128] x) => (float[2, 64] y)", "y = MatMul(x, w)", [(node, arrays)], [x], CPU)


def test_a_sum_within_one_word():
    weights = [quantized("w", (8, 256), ml_dtypes.int4)]
    model = onnx_model(
        f"(float[2, 8] x) => (float[2, 256] y) {{ {weights[0][0]} y = MatMul(x, w) }}", 25, **weights[0][1]
    )
    (expected,) = ReferenceEvaluator(model).run(None, {"x": data(2, 8)})
    assert relative_error(tilecast.compile(model)(data(2, 8)), expected) < 1e-6


def test_rows_of_an_encoded_table_meet_in_attention_and_products():
    codes = randint(-128, 128, 100, 4, 16, dtype=torch.int8)
    scales = randn(100, 1, 1) / 100

    def function(q, ids):
        rows = (codes.float() * scales)[ids]
        keys = rows.flatten(2)
        return (q @ keys.mT).softmax(-1) @ keys, rows[0] @ rows[1].mT

    check(function, randn(2, 8, 64), randint(0, 100, 2, 20))


def test_narrow_data_does_not_round_the_weights():
    weights = [quantized("w", (256, 128), ml_dtypes.int4, 0, 32)]
    body = "wide = Cast<to = 1>(x) y = MatMul(wide, w)"
    check_model("(float16[40, 256] x) => (float[40, 128] y)", body, weights, [data(40, 256, dtype=np.float16)], H100)


def test_half_precision(two_gpus):
    weights = [quantized("w", (256, 128), ml_dtypes.int4, 0, 32, scale_type=np.float16)]
    for options in CPU, two_gpus:
        feeds = [data(40, 256, dtype=np.float16)]
        check_model("(float16[40, 256] x) => (float16[40, 128] y)", "y = MatMul(x, w)", weights, feeds, options, 1e-3)


@pytest.mark.parametrize("options", [CPU, H100], ids=str)
def test_an_embedding_table_stays_encoded(options):
    weights = [quantized("w", (50, 100), ml_dtypes.int4, 1, 32, has_zero=True)]
    check_model("(int64[4] x) => (float[4, 100] y)", "y = Gather(w, x)", weights, [np.array([3, 49, -1, 0])], options)


@pytest.mark.parametrize("name", ["int8", "uint4 in blocks"])
def test_encoded_siblings_are_merged_and_split(name):
    weights = [quantized(each, (1024, 64), **FORMATS[name], seed=n) for n, each in enumerate("uv")]
    body = "a = MatMul(x, u) b = MatMul(x, v) y = Mul(a, b)"
    module = check_model("(float[16, 1024] x) => (float[16, 64] y)", body, weights, [data(16, 1024)], H100)
    assert categories(module) == ["batch_matmul", "elementwise"]


def test_weights_that_pytorch_scales_stay_narrow():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Buffer((20 * randn(256, 512)).to(torch.int8))
            self.scales = nn.Buffer(randn(256, 1))

        def forward(self, x):
            return nn.functional.linear(x, self.codes.float() * self.scales)

    assert check(Scaled(), randn(5, 512)).weight_bytes < 1.1 * 256 * 512


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (linear(256, 1024, seed=seed) for seed in range(2))
        self.down = linear(1024, 256, is_sparse=True)

    def forward(self, x):
        return self.down(self.gate(x).relu() * self.up(x))


def kinds(function):
    return [dispatch.name.split("_", 3)[3] for dispatch in function.dispatches]


@pytest.mark.parametrize("precision", [None, "int4-weights"])
@pytest.mark.parametrize("options", [CPU, H100], ids=str)
@pytest.mark.sampled
def test_two_functions_get_the_dispatches_that_one_gets(precision, options):
    inputs = {"prompt": randn(40, 256, dtype=BF16), "step": randn(1, 256, dtype=BF16)}
    net = Gated()
    programs = {name: torch.export.export(net, (x,)) for name, x in inputs.items()}
    both = tilecast.compile(programs, precision=precision, **options)
    for name, x in inputs.items():
        alone = tilecast.compile(programs[name], precision=precision, **options)
        assert kinds(both.function(name)) == kinds(alone)
        assert relative_error(both.function(name)(x).float(), alone(x).float()) < 1e-2
    assert both.weight_bytes < 1.1 * 3 * 256 * 1024 * (4.5 / 8 if precision else 2)
    if options:
        assert categories(alone)[0] == "matvec"
        assert ("sparse_matmul" in categories(alone)) == (precision is None)


def range_of(blocks):
    def extreme(reducer, *at):
        return over_block(reducer, blocks, at, lambda w: w)

    shape = blocks.shape[:-1]
    scales = stored_formula(shape, lambda *at: (extreme("max", *at) - extreme("min", *at)) / 15)
    return scales, stored_formula(shape, partial(extreme, "min"))


def by_range(blocks):
    least = blocks.min(2, keepdims=True)
    scales = (blocks.max(2, keepdims=True) - least) / 15
    return np.round((blocks - least) * (1 / scales)) * scales + least


def by_fp4(blocks):
    scales = np.abs(blocks).max(2, keepdims=True) / 6
    return (blocks / scales).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales


def by_codebook(blocks):
    peaks = np.abs(blocks).max(2, keepdims=True)
    return np.float32(CODEBOOK)[np.digitize(blocks / peaks, [-0.5, 0, 0.5], right=True)] * peaks


CODEBOOK = -0.8, -0.2, 0.25, 0.75
# Each with the same in NumPy, and its bits for each weight.
NEW_FORMATS = {
    "fp4": (
        Encoding(BY_NAME["f4e2m1fn"], 16, partial(scale_of_peak, greatest=6), lambda w, s: clamp(w / s, -6, 6)),
        by_fp4,
        6,
    ),
    "ranged": (
        Encoding(
            BY_NAME["ui4"],
            16,
            range_of,
            lambda w, scale, least: nearest_code(w - least, scale, 0, 15),
            lambda code, scale, least: code.to(F32) * scale + least,
        ),
        by_range,
        8,
    ),
    "codebook": (
        Encoding(
            BY_NAME["ui2"],
            16,
            partial(scale_of_peak, greatest=1),
            lambda w, peak: sum((w / peak > edge).to(F32) for edge in (-0.5, 0, 0.5)),
            lambda code, peak: from_codebook(code, CODEBOOK) * peak,
        ),
        by_codebook,
        4,
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", NEW_FORMATS)
@pytest.mark.parametrize(("rows", "options"), [(1, CPU), (30, CPU), (1, MI300), (30, H100)], ids=str)
def test_a_new_format_is_one_row(monkeypatch, name, rows, options):
    row, rounded, bits = NEW_FORMATS[name]
    monkeypatch.setitem(ENCODINGS, name, row)
    layer = nn.Linear(128, 64, bias=False)
    layer.weight.data = randn(64, 128)
    x = randn(rows, 128)
    module = tilecast.compile(as_module(layer), (x,), precision=f"{name}-weights", **options)
    weights = rounded(layer.weight.detach().numpy().reshape(64, 8, 16)).reshape(64, 128)
    assert relative_error(module(x), x.numpy() @ weights.T) < 1e-6
    assert module.weight_bytes == 64 * 128 * bits // 8
    assert categories(module) == ["matvec" if rows == 1 else "matmul"]


def test_codes_that_index_a_table_are_folded_and_checked_once():
    table = randn(16)
    codes = randint(0, 16, 96, 256, dtype=torch.uint8)
    assert check(lambda x: x @ table[codes.long()].T, randn(5, 256)).weight_bytes < 1.01 * 4 * codes.numel()
