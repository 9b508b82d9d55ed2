"""A second compile of a file skips the compiler, but never misses a change."""

import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
import torch
from onnx.numpy_helper import from_array
from support import onnx_model, randn

import tilecast
from tilecast.compiler import pipeline

X = randn(3, 64).numpy()


@pytest.fixture
def without_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TILECAST_CACHE_DIR", str(tmp_path / "cache"))

    @contextmanager
    def removed():
        with monkeypatch.context() as patch:
            patch.delattr(pipeline, "Compilation")
            yield

    return removed


def write(folder, form, seed):
    """Write a model in place, with its old time of change, and return its path and its result for X."""
    weights = randn(64, 40, seed=seed).numpy()
    bias = randn(40, seed=seed).numpy()
    path = folder / ("model.pt2" if form == "pt2" else "model.onnx")
    if form == "pt2":
        net = torch.nn.Linear(64, 40)
        net.weight.data = torch.from_numpy(weights).T
        net.bias.data = torch.from_numpy(bias)
        torch.export.save(torch.export.export(net, (torch.from_numpy(X),)), path)
    else:
        (folder / "weights").write_bytes(b"")
        model = onnx_model("(float[3, 64] x) => (float[3, 40] y) { y = Gemm(x, w, b) }", w=weights, b=bias)
        if form == "external":
            (folder / "weights").write_bytes(weights.tobytes() + bias.tobytes())
            for tensor, offset in zip(model.graph.initializer, (0, weights.nbytes), strict=True):
                onnx.external_data_helper.set_external_data(tensor, "weights", offset)
                tensor.ClearField("raw_data")
        path.write_bytes(model.SerializeToString())
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    return path, X @ weights + bias


@pytest.mark.parametrize("form", ["inline", "external", "pt2"])
def test_hits_and_changes(form, tmp_path, without_the_compiler):
    for seed in range(2):
        path, expected = write(tmp_path, form, seed)
        first = tilecast.compile(path)
        with without_the_compiler():
            second = tilecast.compile(path, threads=1)
        np.testing.assert_allclose(first(X), expected, rtol=1e-4, atol=1e-5)
        np.testing.assert_array_equal(second(X), first(X))
        assert (second.dispatches, second.threads) == (first.dispatches, 1)
    (entry,) = (tmp_path / "cache" / "models").iterdir()
    assert randn(64, 40, seed=1).numpy()[0].tobytes() not in entry.read_bytes()
    entry.write_bytes(entry.read_bytes()[:-1])
    np.testing.assert_array_equal(tilecast.compile(path)(X), first(X))


@pytest.mark.parametrize("form", ["bytes", "proto", "constant node"])
def test_weights_that_lie_in_no_file_as_they_are(form, tmp_path, without_the_compiler):
    for seed in range(2):
        weights = randn(64, 5000, seed=seed).numpy()
        model = onnx_model("(float[3, 64] x) => (float[3, 5000] y) { y = MatMul(x, w) }")
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=from_array(weights)))
        onnx.save(model, tmp_path / "model.onnx")
        source = {"bytes": model.SerializeToString(), "proto": model}.get(form, tmp_path / "model.onnx")
        tilecast.compile(source)
        with without_the_compiler():
            np.testing.assert_allclose(tilecast.compile(source)(X), X @ weights, rtol=1e-4, atol=1e-4)


def test_the_weights_of_a_model_in_memory_stay_off_the_disk(tmp_path, without_the_compiler):
    path, expected = write(tmp_path, "inline", 0)
    tilecast.compile(path.read_bytes())
    with without_the_compiler():
        np.testing.assert_allclose(tilecast.compile(onnx.load(path))(X), expected, rtol=1e-4, atol=1e-5)
    (entry,) = (tmp_path / "cache" / "models").iterdir()
    assert randn(64, 40).numpy()[0, :4].tobytes() not in entry.read_bytes()


def test_a_file_that_is_written_over_during_a_compile(tmp_path, monkeypatch):
    path, _ = write(tmp_path, "inline", 0)

    def write_over(*_):
        with path.open("r+b") as file:
            file.write(contents)

    contents = path.read_bytes().replace(b"Gemm", b"Sum_")
    monkeypatch.setattr(pipeline, "verify_graph", write_over)
    with pytest.raises(tilecast.InputError, match="written to while it was being compiled"):
        tilecast.compile(path)
    with pytest.raises(tilecast.UnsupportedError, match="Sum_"):
        tilecast.compile(path)


def test_a_warm_start_imports_no_compiler(tmp_path):
    path, _ = write(tmp_path, "inline", 0)
    program = f"""
import sys, pathlib, numpy, tilecast, tilecast.onnxruntime as ort
for source in {str(path)!r}, pathlib.Path({str(path)!r}).read_bytes():
    tilecast.compile(source, outputs=["y"])(numpy.ones((3, 64), "f"))
    ort.InferenceSession(source).run(None, {{"x": numpy.ones((3, 64), "f")}})
print(*[name for name in ("llvmlite", "onnx", "onnxruntime", "tilecast.ir") if name in sys.modules])
"""
    cold, warm = (subprocess.check_output([sys.executable, "-c", program], text=True).split() for _ in range(2))
    assert "onnx" in cold
    assert warm == []


def test_options_have_entries_of_their_own(tmp_path, without_the_compiler):
    path, _ = write(tmp_path, "inline", 0)
    exact = tilecast.compile(path)
    assert tilecast.compile(path, target="x86-64-v2").target == "x86-64-v2"
    assert not np.array_equal(tilecast.compile(path, precision="bf16")(X), exact(X))
    tilecast.compile(path, dump=tmp_path / "dump")
    assert (tmp_path / "dump" / f"{exact.dispatches[0].name}.s").exists()
    path.unlink()
    with pytest.raises(tilecast.InputError, match="cannot read"):
        tilecast.compile(path)
