"""GPU modules as files, and through the commands."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from support import onnx_model, randn, relative_error
from support.paths import TESTS

import tilecast

WEIGHTS = np.arange(64 * 48).reshape(64, 48) % 5 * (np.arange(64)[:, None] % 4 < 2) / 8
TABLE = np.arange(7 * 64).reshape(7, 64) % 3 / 4


def lookup_and_multiply():
    """The weights are 2:4, and the number of ids is dynamic."""
    text = "(int64[n] ids) => (float16[n, 48] y) { rows = Gather(table, ids)\n y = MatMul(rows, weights) }"
    return onnx_model(text, table=TABLE.astype(np.float16), weights=WEIGHTS.astype(np.float16))


def assert_multiplies(module):
    for ids in (np.arange(70) % 7, np.array([6])):
        assert (module(ids) == TABLE[ids] @ WEIGHTS).all()
    with pytest.raises(tilecast.InputError, match="index 7 is out of range"):
        module(ids + 1)


@pytest.fixture
def model(tmp_path):
    onnx.save(lookup_and_multiply(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def command(*words, status=0):
    result = subprocess.run([sys.executable, "-m", "tilecast", *map(str, words)], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


@pytest.mark.sampled
def test_a_module_is_the_same_compiled_cached_and_loaded(model, gpu):
    first, cached = (tilecast.compile(model, **gpu) for _ in range(2))
    cached.save(model.with_suffix(".tcm"))
    for module in (first, cached, tilecast.load(model.with_suffix(".tcm"), device=gpu["device"])):
        assert_multiplies(module)
        assert module.dispatches == first.dispatches


@pytest.mark.parametrize("chip", ["sm_90a", "gfx950"])
def test_a_module_of_format_version_2_still_runs(chip):
    """The fixtures are `lookup_and_multiply`. They must never be regenerated."""
    assert_multiplies(tilecast.load((TESTS / f"version_2_{chip}.tcm"), device="emulator"))


def test_running_in_the_emulator_needs_no_compiler():
    path = TESTS / "version_2_gfx950.tcm"
    call = f"tilecast.load('{path}', device='emulator')(numpy.array([1]))"
    code = f"import sys, numpy, tilecast; {call}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"llvmlite", "onnx", "torch", "tilecast.ir"}.isdisjoint(loaded)


def test_the_commands(model):
    module = model.with_suffix(".tcm")
    command("compile", model, "--target", "mi355x", "--no-dma")
    assert "no DMA: it was turned off" in command("inspect", module)
    assert "bank conflicts" in command("profile", module, "--device", "emulator", "--dim", "n=3")
    timing = command("bench", module, "--device", "emulator", "--dim", "n=1", "--seconds", "0", "--json")
    assert json.loads(timing)["device"] == "emulator"
    assert "must be 'hip', 'hip:N' or 'emulator'" in command("inspect", module, "--device", "cuda:0", status=1)
    assert "compiled already" in command("inspect", module, "--no-dma", status=1)


def test_a_dump_has_each_dispatchs_ptx(model, tmp_path):
    module = tilecast.compile(model, target="sm_120a", dump=tmp_path / "dump")
    for dispatch in module.dispatches:
        text = (tmp_path / "dump" / f"{dispatch.name}.ptx").read_text()
        assert ".target sm_120a" in text
        assert f".entry {dispatch.name}(" in text


def test_a_device_must_suit_the_target(model):
    with pytest.raises(tilecast.InputError, match="cannot run on 'emulator'"):
        tilecast.compile(model, device="emulator")
    with pytest.raises(tilecast.InputError, match="the emulator needs a chip as its target"):
        tilecast.compile(model, target="cuda", device="emulator")


@pytest.mark.slow
def test_the_sparse_example():
    example = TESTS.parent / "examples" / "sparse_weights.py"
    output = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
    assert output.count("sparse_matmul") == 2


@pytest.mark.gpu
def test_tuning_on_a_gpu(model, cuda):
    assert "schedules are stored" in command("tune", model, "--target", "cuda", "--dim", "n=4096", "--budget", "1")
    assert_multiplies(tilecast.compile(model, target="cuda"))


@pytest.mark.gpu
def test_a_network_that_is_on_the_gpu_already(cuda):
    net = torch.nn.TransformerEncoderLayer(64, 2, 96, batch_first=True).eval().cuda()
    x = randn(2, 30, 64).cuda()
    with torch.no_grad():
        assert relative_error(tilecast.compile(net, (x,), target="cuda")(x).cpu(), net(x).cpu()) < 1e-4
