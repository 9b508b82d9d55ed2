"""An ONNX initializer that is also an input is a default, which a call may replace."""

import os
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from support import onnx_model

import tilecast

X, W, B = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((3, 4), (4, 4), (4,)))
TEXT = "(float[3, 4] x, float[4, 4] w, float[4] b) => (float[3, 4] y) { y = Gemm(x, w, b) }"


@pytest.fixture
def path(tmp_path):
    onnx.save(onnx_model(TEXT, w=W, b=B), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("given", [{}, {"b": -B}, {"w": W.T.copy(), "b": 2 * B}], ids=len)
def test_a_call_replaces_any_defaults(path, given):
    (want,) = onnxruntime.InferenceSession(path).run(None, {"x": X, **given})
    modules = [tilecast.compile(path), tilecast.compile(path), tilecast.compile(proto := onnx.load(path))]
    proto.Clear()
    for module in *modules, pickle.loads(pickle.dumps(modules[0])):
        assert [x.name for x in module.inputs] == ["x"]
        np.testing.assert_allclose(module(X, **given), want, atol=1e-5)


def test_a_saved_module_takes_the_inputs_that_it_was_saved_with(path, tmp_path):
    module = tilecast.compile(path)
    module.save(tmp_path / "plain.tcm")
    module.overriding("b").save(tmp_path / "open.tcm")
    np.testing.assert_allclose(tilecast.load(tmp_path / "open.tcm")(X, -B), X @ W - B, atol=1e-5)
    with pytest.raises(tilecast.InputError, match="default of input 'b' is built into this module"):
        tilecast.load(tmp_path / "plain.tcm")(X, b=B)
    with pytest.raises(tilecast.InputError, match="no input 'x' with a default"):
        module.overriding("x")


def test_a_seed_reaches_the_calls_that_replace_a_default():
    text = "(float[4] x, float[4] b) => (float[4] y) { r = RandomUniformLike(x)  y = Add(r, b) }"
    module = tilecast.compile(onnx_model(text, b=B))
    results = []
    for given in {}, {"b": B}, {"b": B}:
        module.seed(1)
        results.append(module(B, **given).tobytes())
    assert len(set(results)) == 1


def test_a_changed_file_lends_no_weights(path):
    module = tilecast.compile(path)
    onnx.save(onnx_model(TEXT, w=-W, b=B), path)
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**8))  # File times come from a coarser clock.
    with pytest.raises(tilecast.InputError, match="has changed since"):
        module(X, b=B)
