"""8-bit floats and smaller types, beside ml_dtypes and ONNX's reference."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from support import onnx_model

import tilecast
from tilecast import ops
from tilecast.frontends.program import Boundary
from tilecast.ir.graph.recording import recording
from tilecast.support.dtypes import BY_NAME, CODED, from_numpy_name


def cast(x, dtype, **options):
    with recording():
        boundary = Boundary()
        given = boundary.input("x", x.shape, from_numpy_name(x.dtype.name))
        program = boundary.program([ops.cast(given, from_numpy_name(np.dtype(dtype).name))], ["y"])
    return tilecast.compile(program, **options)(x)


def check_conversions(dtype, **options):
    every = np.arange(2**dtype.width, dtype=np.uint8).view(dtype.numpy)
    values = every.astype(np.float32)
    np.testing.assert_array_equal(cast(every, np.float32, **options), values)
    if dtype.kind == "coded float":
        steps = np.unique(values[np.isfinite(values)])
        ties = np.r_[(steps[1:] + steps[:-1]) / 2, steps[-1] * np.arange(64, 129) / 64].astype(np.float32)
        values = np.r_[values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, 0), [np.inf, 3e38, 1e-40]]
        values = np.r_[values, -values].astype(np.float32)
    expected = values.astype(dtype.numpy).astype(np.float32)
    np.testing.assert_array_equal(cast(values, dtype.numpy, **options).astype(np.float32), expected)


@pytest.mark.parametrize("dtype", CODED, ids=str)
def test_every_value_and_every_tie(dtype):
    check_conversions(dtype)


def test_on_gpus(gpu):
    check_conversions(BY_NAME["f8e4m3fn"], **gpu)


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("name", ["int4", "uint4", "float8_e4m3fn"])
def test_quantised_weights(name, is_external, tmp_path):
    rng = np.random.default_rng(0)
    weights = rng.integers(0, 8, (64, 33)).astype(name)
    scales = rng.random((2, 33), np.float32)
    body = "d = DequantizeLinear<axis = 0, block_size = 32>(w, s) y = MatMul(x, d)"
    model = onnx_model(f"(float[3, 64] x) => (float[3, 33] y) {{ {body} }}", 21, w=weights, s=scales)
    x = rng.random((3, 64), np.float32)
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=is_external, size_threshold=0)
    for _ in "cold", "cached":
        np.testing.assert_allclose(tilecast.compile(tmp_path / "model.onnx")(x), expected, rtol=1e-5)


def test_a_result_for_torch_has_its_type():
    model = onnx_model("(float[3] x) => (float8e5m2[3] y) { y = Cast<to = 19>(x) }")
    y = tilecast.compile(model)(torch.tensor([1.0, -3.1, 1e9]))
    assert (y.dtype, y.float().tolist()) == (torch.float8_e5m2, [1, -3, 57344])
