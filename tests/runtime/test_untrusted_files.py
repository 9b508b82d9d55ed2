"""Damaged files are refused by name, and so is whatever passes a limit. See `corruption` for the damage."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import onnx_model
from support.command_line import command
from support.paths import TESTS

import tilecast
from tilecast import InputError, UnsupportedError
from tilecast.frontends.torch import archive

# The cases of a quick run, and of a long one.
CASES = {
    "modules": (2000, 20_000),
    "cache_entries": (5, 2000),
    "onnx_bytes": (100, 5000),
    "onnx_fields": (100, 5000),
    "onnx_node_tests": (0, 5000),
    "external_data": (50, 3000),
    "tflite_bytes": (0, 1500),
    "tflite_fields": (0, 1500),
    "pt2_bytes": (0, 3000),
    "pt2_members": (60, 3000),
    "safetensors": (300, 10_000),
    "numpy_files": (1000, 10_000),
}


@pytest.mark.parametrize(
    ("kind", "count"),
    [
        *((kind, quick) for kind, (quick, _) in CASES.items() if quick),
        *(pytest.param(kind, long, marks=pytest.mark.slow) for kind, (_, long) in CASES.items()),
    ],
)
@pytest.mark.sampled
def test_seeded_corruptions(kind, count, tmp_path):
    script = TESTS / "support" / "corruption.py"
    done = subprocess.run([sys.executable, script, kind, tmp_path, "0", str(count)], capture_output=True, text=True)
    last = done.stdout.splitlines()[-1:]
    assert done.returncode == 0, f"seed {last}: {done.stderr[-3000:]}"
    outcomes = json.loads(*last)
    assert outcomes.keys() <= {"refused", "accepted"} and sum(outcomes.values()) == count
    assert "Traceback" not in done.stderr
    assert ("refused" in outcomes) == (kind != "cache_entries")


@pytest.mark.parametrize("name", ["version_1.tcm", "version_2_sm_90a.tcm", "version_3.tcm", None])
def test_another_version_in_the_header_is_damage_too(name, tmp_path):
    path = tmp_path / "model.tcm"
    tilecast.compile(onnx_model("(float[2] x) => (float[2] y) { y = Neg(x) }")).save(path)
    whole = ((TESTS / name) if name else path).read_bytes()
    for version in {0, 1, 2, 3, 4, 5, 6} - {whole[8]}:
        path.write_bytes(whole[:8] + bytes([version]) + whole[9:])
        with pytest.raises(tilecast.TilecastError, match=r"model\.tcm"):
            tilecast.load(path)


def save_with_data_at(location, path):
    model = onnx_model("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=np.zeros(4, "f"))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], str(location))
    model.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_stays_in_the_models_folder(tmp_path):
    folder = tmp_path / "model"
    (folder / "inner").mkdir(parents=True)
    for path in (tmp_path / "private", folder / "inner" / "data"):
        np.ones(4, "f").tofile(path)
    (folder / "link").symlink_to(tmp_path / "private")
    (folder / "up").symlink_to(tmp_path)
    (folder / "circle").symlink_to("circle")
    for location in ("../private", tmp_path / "private", "inner/../../private", "link", "up/private"):
        with pytest.raises(InputError, match=r"model\.onnx.*lies outside the model's folder"):
            tilecast.compile(save_with_data_at(location, folder / "model.onnx"))
    with pytest.raises(InputError, match="cannot read the external data"):
        tilecast.compile(save_with_data_at("circle", folder / "model.onnx"))
    assert tilecast.compile(save_with_data_at("inner/data", folder / "model.onnx"))(np.ones(4, "f")).sum() == 8

    # The cache remembers the file, which now leads outside.
    (folder / "inner" / "data").unlink()
    (folder / "inner" / "data").symlink_to(tmp_path / "private")
    np.full(4, 7, "f").tofile(tmp_path / "private")
    with pytest.raises(InputError, match="lies outside"):
        tilecast.compile(folder / "model.onnx")


def test_a_pipe_is_refused_and_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("pipe", "pipe.onnx", "pipe.pt2"):
        os.mkfifo(name)
    model = onnx_model("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=np.ones(2, "f"))
    external = tilecast.compile(model, external_parameters=True)
    for opening in (
        lambda: tilecast.load("pipe"),
        lambda: tilecast.compile("pipe.onnx"),
        lambda: tilecast.compile("pipe.pt2"),
        lambda: tilecast.compile(save_with_data_at("pipe", Path("model.onnx"))),
        lambda: external.with_parameters("pipe"),
    ):
        with pytest.raises(InputError, match=r"pipe.*not a regular file"):
            opening()
    assert "not a regular file" in command("inspect pipe")[2]


def with_functions(depth, calls):
    """Each function calls the next `calls` times, and the last negates."""
    header = '<domain: "custom", opset_import: ["" : 20, "custom" : 1]>'
    bodies = [" ".join(f"v{k + 1} = custom.f{n + 1}(v{k})" for k in range(calls)) for n in range(depth - 1)]
    functions = (
        f"{header} f{n} (v0) => (v{calls}) {{ {body} }}" for n, body in enumerate([*bodies, f"v{calls} = Neg(v0)"])
    )
    return onnx_model("(float[2] x) => (float[2] y) { y = custom.f0(x) }" + "\n".join(functions))


def with_loops(depth):
    body = "y0 = Neg(v0)"
    for n in range(depth):
        graph = (
            f"g (int64 i{n}, bool c{n}, float[2] v{n}) => (bool d{n}, float[2] y{n}) {{ d{n} = Identity(c{n}) {body} }}"
        )
        body = f"y{n + 1} = Loop(count, , v{n + 1}) <body = {graph}>"
    return onnx_model(f"(int64 count, float[2] v{depth}) => (float[2] y{depth}) {{ {body} }}")


def unary(shape):
    return onnx_model(f"(float{list(shape)} x) => (float y) {{ y = Neg(x) }}")


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (unary([1] * 65), UnsupportedError, "65 dimensions; the limit is 64"),
        (onnx_model("(float[1] x, int64[999] s) => (float y) { y = Reshape(x, s) }"), UnsupportedError, "limit is 64"),
        (unary([2**30] * 2), UnsupportedError, r"passes the limit of 2\^56 elements"),
        (unary([0, 2**40, 2**40]), UnsupportedError, r"passes the limit of 2\^56 elements"),
        (with_functions(33, 1), InputError, "nest more than 32 deep"),
        (with_functions(32, 2), UnsupportedError, "nodes; the limit is 1,048,576"),
        (with_loops(20), UnsupportedError, "nodes; the limit is 1,048,576"),
        (
            onnx_model("(float[1] x, int64[1000000000] s) => (float y) { y = Reshape(x, s) }"),
            UnsupportedError,
            "1000000000 elements; the limit is 65,536",
        ),
        (
            onnx_model("(float[1] x) => (float y) { e = Expand(w, s) y = Exp(e) }", w=np.ones(2, "f"), s=[2**40, 2]),
            tilecast.DeviceError,
            "out of memory",
        ),
    ],
    ids=["rank", "new rank", "size", "empty size", "nesting", "calls", "loops", "list", "constant"],
)
def test_past_a_limit(model, error, message, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(error, match=rf"(?s)model\.onnx: .*{message}"):
        tilecast.compile(tmp_path / "model.onnx")


def test_up_to_the_limits():
    x = np.array([1, 2], "f")
    assert tilecast.compile(unary([1] * 63 + [2]))(x.reshape([1] * 63 + [2])).ravel().tolist() == [-1, -2]
    assert tilecast.compile(with_functions(32, 1))(x).tolist() == [-1, -2]
    assert tilecast.compile(with_loops(3))(np.array(3), x).tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"Symbol(", b'Pow(Integer(9), Integer(99999999999))", "x": "', "could run code"),
        (b"{", b"{" + b" " * 2**21, r"bytes; the limit is 1,048,576"),
        (b"{", b"[" * 100_000, "damaged"),
    ],
    ids=["power", "inflation", "nesting"],
)
def test_a_pt2_that_is_made_to_cost_much(old, new, message, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "LARGEST_DOCUMENT", 2**20)
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(3),), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(program, tmp_path / "whole.pt2")
    with (
        zipfile.ZipFile(tmp_path / "whole.pt2") as whole,
        zipfile.ZipFile(tmp_path / "model.pt2", "w", zipfile.ZIP_DEFLATED) as changed,
    ):
        for name in whole.namelist():
            changed.writestr(name, whole.read(name).replace(old, new, name.endswith("model.json")))
    with pytest.raises(tilecast.TilecastError, match=rf"model\.pt2.*{message}"):
        tilecast.compile(tmp_path / "model.pt2")
