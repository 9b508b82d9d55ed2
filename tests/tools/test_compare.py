"""`tilecast run --compare` passes right models, and finds faults that are planted in the compiler."""

import re
import sys

import numpy as np
import onnx
import pytest
import torch
from support import onnx_model, randn
from support.command_line import command
from torch import nn

from tilecast.frontends.onnx.domains import DOMAINS
from tilecast.frontends.torch import converters as torch_converters
from tilecast.runtime.module import Module

LAYERS = """(float[n, 16] x) => (float[n, 16] y) {
    a = MatMul(x, w)  b = Relu(a)  r = Transpose(b)  s = Transpose(r)
    c = MatMul(s, w)  [squash] d = Tanh(c)  e = MatMul(d, w)  y = Softmax(e) }"""
LOOP = """(float[4, 16] x, int64 count) => (float[4, 16] y) {
    a = MatMul(x, w)
    b = Loop(count, , a) <body = turn (int64 i, bool go, float[4, 16] v) => (bool on, float[4, 16] next) {
        on = Identity(go)  p = MatMul(v, w)  [squash] next = Tanh(p) }>
    y = MatMul(b, w) }"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(text, scale=0.25, **options):
    onnx.save(onnx_model(text, w=randn(16, 16).numpy() * scale), "model.onnx", **options)


def verdicts(output):
    return re.findall(r"^(\S+|a branch or loop) +\S+  (ok|departs) +(.*)$", output, re.MULTILINE)


@pytest.mark.parametrize("framework", ["ONNX Runtime", "onnx's reference"])
def test_every_dispatch_of_a_right_model_is_compared(framework, monkeypatch):
    if framework != "ONNX Runtime":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    save(LAYERS, save_as_external_data=True, size_threshold=0)
    status, output, _ = command("run model.onnx --compare --dim n=5")
    names = re.findall(r"^main_dispatch\w+", command("inspect model.onnx")[1], re.MULTILINE)
    assert verdicts(output) == [(name, "ok", value) for name, value in zip([*names, "output"], "bdeyy", strict=True)]
    assert (status, output.splitlines()[-1]) == (0, f"all outputs match {framework}")


@pytest.mark.parametrize("options", ["", "--target sm_80 --device emulator"])
def test_the_first_dispatch_that_departs_is_named(options, monkeypatch):
    monkeypatch.setitem(DOMAINS[""], "Tanh", DOMAINS[""]["Sigmoid"])
    save(LAYERS)
    status, output, errors = command(f"run model.onnx --compare --input 3x16xf32=0.5 {options}")
    assert [verdict for _, verdict, _ in verdicts(output)] == ["ok", *["departs"] * 4]
    assert status == 1
    assert "output 'y' departs from ONNX Runtime" in errors
    assert "the first to depart is main_dispatch_1_matmul_Dx16x16_f32 (MatMul c, Tanh squash)" in errors


def test_a_fault_in_tiny_numbers_is_found(monkeypatch):
    monkeypatch.setitem(DOMAINS[""], "Neg", lambda x: x)
    save("(float[2, 16] x) => (float[2, 16] y) { a = MatMul(x, w)  y = Neg(a) }", scale=1e-9)
    assert "the first to depart is main_dispatch_0" in command("run model.onnx --compare")[2]


def test_a_fault_in_a_loop_is_traced_to_its_dispatches(monkeypatch):
    save(LOOP)
    line = "run model.onnx --compare --input 4x16xf32=1 --input i64=3"
    assert command(line)[0] == 0
    monkeypatch.setitem(DOMAINS[""], "Tanh", DOMAINS[""]["Sigmoid"])
    errors = command(line)[2]
    assert re.search(r"(?s)first to depart is a branch or loop.*value 'b'.*main_dispatch_\d_matmul\w+ .*squash", errors)


def test_a_fault_that_no_dispatch_shows_is_still_reported(monkeypatch):
    run = Module.run
    monkeypatch.setattr(Module, "run", lambda self, xs: [y + (len(self.outputs) == 1) for y in run(self, xs)])
    save(LAYERS)
    assert "no dispatch that could be compared departs" in command("run model.onnx --compare")[2]


class Block(nn.Module):
    """It has state, an op in place, a change of layout and attention."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3)
        self.mix = nn.Linear(16, 16)
        self.calls = nn.Buffer(torch.ones(()))

    def forward(self, x, heads):
        self.calls += 1
        tokens = self.conv(x).relu_().flatten(2).transpose(1, 2) * self.calls
        q = self.mix(tokens).tanh().unflatten(2, (heads, -1)).transpose(1, 2)
        return {"y": nn.functional.scaled_dot_product_attention(q, q, q)}


def test_a_pt2_is_compared_with_torch(monkeypatch):
    torch.manual_seed(0)
    torch.export.save(torch.export.export(Block(), (randn(1, 3, 6, 6), 2)), "model.pt2")
    status, output, errors = command("run model.pt2 --compare")
    assert (status, errors) == (0, "") and output.endswith("all outputs match PyTorch\n")
    assert all(kind in output for kind in ("_conv_", "_matmul_", "_attention_"))
    monkeypatch.setitem(torch_converters.CONVERTERS, "tanh", torch_converters.CONVERTERS["sigmoid"])
    assert re.search(r"first to depart is \w+_matmul_.*aten\.tanh", command("run model.pt2 --compare")[2])


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("model.tcm", 1, "it takes .onnx or .pt2: model.tcm"),
        ("model.mlir", 1, "it takes .onnx or .pt2: model.mlir"),
        ("model.onnx --function other", 1, "no function 'other'"),
        ("model.onnx --output @y.npy", 2, "--compare cannot go with"),
    ],
)
def test_refusals(line, status, message, tmp_path):
    save(LAYERS)
    for name in ("model.tcm", "model.mlir"):
        (tmp_path / name).touch()
    result = command(f"run --compare {line}")
    assert result[0] == status
    assert message in result[2]


def test_infinities_and_nans_agree_with_themselves():
    save("(float[4] x) => (float[4] y) { y = Log(x) }")
    np.save("x.npy", np.array([0, -1, 1, np.inf], "f"))
    assert command("run model.onnx --compare --input @x.npy")[0] == 0
