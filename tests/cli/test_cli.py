"""The `tilecast` command."""

import json
import os
import pty
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import onnx_model
from support.command_line import command

from tilecast.tools import tuner


@pytest.fixture
def tilecast(tmp_path, monkeypatch):
    """Runs a command line beside a small model, and returns its status, output and errors."""
    text = "(float[n, 2] x, int32[2] i) => (float[n, 2] y, int32[2] j) { [mix] y = MatMul(x, w) j = Neg(i) }"
    onnx.save(onnx_model(text, w=np.array([[1, 2], [3, 4]], "f")), tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    return command


INPUTS = "--input 2x2xf32=1,0,1,1 --input 2xi32=5"


def test_compile_then_run(tilecast):
    assert tilecast("compile model.onnx -o out.tcm --target x86-64-v2") == (0, "", "")
    assert tilecast(f"run out.tcm {INPUTS}")[1] == "result[0]: 2x2xf32=[1.0 2.0][4.0 6.0]\nresult[1]: 2xi32=-5 -5\n"


@pytest.mark.parametrize(
    "value", ["2x2xf32=1 0 1 1", "2x2xf32=[[1, 0], [1, 1]]", "2x2xf32=[1 0][1e0 1]", "@x.npy", "2x2xf32=@x.bin"]
)
def test_ways_to_write_an_input(tilecast, value):
    np.save("x.npy", x := np.array([[1, 0], [1, 1]], "f", order="F"))
    x.tofile("x.bin")
    line = "run model.onnx --expected_output=2x2xf32=1,2,4,6 --expected_output=2xi32=0 --input"
    assert tilecast(line, value, "--input=2xsi32") == (0, "all outputs match\n", "")


def test_files_in_and_out(tilecast):
    np.savez("in.npz", i=np.array([1, 2], "i4"), x=np.eye(2, dtype="f"))
    assert tilecast("run model.onnx --input @in.npz --output @y.npy --output @j.npy") == (0, "", "")
    assert (np.load("y.npy").tolist(), np.load("j.npy").tolist()) == ([[1, 2], [3, 4]], [-1, -2])
    assert tilecast("run model.onnx --input @in.npz --output @out.npz")[0] == 0
    assert tilecast("run model.onnx --input @in.npz --expected_output @out.npz")[0] == 0


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        (
            f"run model.onnx {INPUTS} --expected_output 2x2xf32=1,2,4,7 --expected_output 2xi32=-5",
            1,
            "'y': 1 of 4 elements differ; at [1, 1] it is 6.0",
        ),
        (f"run model.onnx {INPUTS} --expected_output 2x2xf32=nan --expected_output 2xi32=-5", 1, "4 of 4"),
        (f"run model.onnx {INPUTS} --function other", 1, "no function 'other'"),
        ("run model.onnx --input 2xf32=1 --input 2xi32=5", 1, "input 'x' must be float32[n, 2], but is float32[2]"),
        ("run model.onnx --input 2x2xf32=1,2,3 --input 2xi32=5", 1, "has 3 elements, but its shape needs 4"),
        ("run model.onnx --input 2x2xf32=one --input 2xi32=5", 1, "not a valid f32"),
        ("run model.onnx --input 2x3xf32=[1,2][3,4][5,6]", 1, "2 elements in brackets are not a row"),
        ("run model.onnx --input 2x2xf32=1,[2,3],4", 1, "2 elements in brackets are not a row"),
        ("run model.onnx --input 2x2xf32=[1,2][3,4", 1, "a bracket is not closed"),
        ("run model.onnx --input 3xf32=@model.onnx", 1, "bytes, but the shape needs 12"),
        ("run model.onnx --input 2xf16=1,70000", 1, "70000 is out of its range"),
        ("run model.onnx --input f64=1e400", 1, "1e400 is out of its range"),
        ("run model.onnx --input f8e4m3fn=500", 1, "500 is out of its range"),
        ("run model.onnx --input f4e2m1fn=nan", 1, "nan is out of its range"),
        ("run model.onnx --input i4=9", 1, "9 is out of its range"),
        ("run model.onnx --input i1=2", 1, "2 is out of its range"),
        ("run model.onnx --input 2x2xf33=1", 1, "is not a value like"),
        ("run model.onnx --input @model.onnx", 1, "not an .npy or .npz"),
        ("run model.onnx", 1, "the model has 2 inputs"),
        ("run absent.tcm", 1, "cannot read absent.tcm"),
        ("compile model.onnx -o model.onnx", 1, "the model itself"),
        ("compile model.onnx --target z80", 1, "unknown target 'z80'"),
        ("bench model.onnx --dim m=3", 1, "no dynamic dimension 'm'"),
        ("bench model.onnx --threads 0", 2, "--threads"),
        ("compile", 2, "MODEL"),
        ("dance", 2, "dance"),
    ],
)
def test_refusals(tilecast, line, status, message):
    result = tilecast(line)
    assert result[:2] == (status, "")
    assert message in result[2]


def test_bench_makes_up_inputs(tilecast):
    figures = json.loads(tilecast("bench model.onnx --json --dim n=7 --seconds 0 --threads 1")[1])
    assert (figures["shapes"], figures["threads"]) == ([[7, 2], [2]], 1)
    assert 0 < figures["min_ms"] <= figures["median_ms"]


def test_profile_inspect_and_trace_agree_on_names(tilecast):
    described = json.loads(tilecast("inspect model.onnx --json")[1])
    names = [dispatch["name"] for dispatch in described["dispatches"]]
    assert names == ["main_dispatch_0_matmul_Dx2x2_f32", "main_dispatch_1_elementwise_2_i32"]
    assert all(dispatch["schedule"] and dispatch["reasons"] for dispatch in described["dispatches"])
    assert described["signature"]["inputs"][0] == {"name": "x", "dtype": "f32", "shape": ["n", 2]}
    assert all(name in tilecast("inspect model.onnx")[1] for name in names)
    table = tilecast("profile model.onnx --runs 2 --trace trace.json")[1].splitlines()
    assert "GFLOP/s" in table[0]
    assert table[1].startswith(names[0]) and table[1].endswith("MatMul mix")
    with open("trace.json") as file:
        events = json.load(file)["traceEvents"]
    assert [event["name"] for event in events] == names * 2
    assert all(event["ph"] == "X" and event["dur"] > 0 for event in events)


def test_node_names_stay_text(tilecast):
    model = onnx.load("model.onnx")
    name = '[bold]{0}"\x1b[2J\n/../é'
    model.graph.node[0].name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    onnx.save(model, "model.onnx")
    for verb in ("profile", "inspect"):
        assert 'MatMul [bold]{0}"\\x1b[2J\\n/../é' in tilecast(f"{verb} model.onnx --dump dump")[1]


def test_tune_stores_schedules_that_later_compiles_use(tilecast, tmp_path, monkeypatch):
    monkeypatch.setenv("TILECAST_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(tuner, "LEAST_GAIN", 0)  # Every candidate wins, so that no timing decides the test.
    monkeypatch.setattr(tuner, "SECONDS_OF_A_ROUND", 0)
    weights = np.arange(64 * 80, dtype="f").reshape(64, 80) % 7
    onnx.save(onnx_model("(float[50, 64] x) => (float[50, 80] y) { y = MatMul(x, w) }", w=weights), "wide.onnx")

    def dispatch():
        return json.loads(tilecast("inspect wide.onnx --json")[1])["dispatches"][0]

    default = dispatch()
    assert "1 faster schedules are stored" in tilecast("tune wide.onnx --budget 0")[1]
    assert dispatch()["schedule"] != default["schedule"]
    assert "tune" in dispatch()["reasons"][0]
    np.save("y.npy", np.ones((50, 64), "f") @ weights)
    assert tilecast("run wide.onnx --input 50x64xf32=1 --expected_output @y.npy --tolerance 0")[0] == 0

    stored = json.loads((tmp_path / "tuning.json").read_text())
    for schedule in stored["schedules"].values():
        schedule["tile_columns"] = 7
    (tmp_path / "tuning.json").write_text(json.dumps(stored))
    assert dispatch() == default
    (tmp_path / "tuning.json").write_text("{")
    assert "tuning.json is not a tuning file" in tilecast("inspect wide.onnx")[2]


def test_targets(tilecast):
    status, output, _ = tilecast("targets")
    assert status == 0
    assert all(word in output for word in ("x86-64-v3", "znver4", "cpu: "))


def test_progress_shows_on_a_terminal_only():
    code = (
        "import time, tilecast.compiler.progress as p\np.QUIET_SECONDS = 0\nwith p.showing_progress(): time.sleep(0.5)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", code], stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"Tilecast is compiling: reading the model" in os.read(ours, 65536)


def test_values_of_an_8_bit_float(tilecast):
    onnx.save(onnx_model("(float8e5m2[2] x) => (float8e5m2[2] y) { y = Identity(x) }"), "narrow.onnx")
    assert tilecast("run narrow.onnx --input 2xf8e5m2=1.5,nan --output @y.npy")[0] == 0
    assert tilecast("run narrow.onnx --input @y.npy --expected_output @y.npy")[0] == 0
    assert tilecast("run narrow.onnx --input @y.npy")[1] == "result[0]: 2xf8e5m2=1.5 nan\n"
