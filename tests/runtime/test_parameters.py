"""Parameters that stay outside the module."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from support import assert_same, categories, onnx_model, randint, randn

import tilecast


def network(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    net = torch.nn.Sequential(
        torch.nn.Embedding(300, 64), torch.nn.Linear(64, 64), torch.nn.PReLU(), torch.nn.Linear(64, 300)
    )
    net[3].weight = net[0].weight
    net[2].weight.data = torch.rand(1)
    return net.to(dtype).requires_grad_(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_swapping_needs_no_compiler(dtype, tmp_path):
    first = network(0, dtype)
    second = network(1, dtype)
    ids = randint(0, 300, 5)
    module = tilecast.compile(first, (ids,), external_parameters=True)
    module.save(tmp_path / "model.tcm", tmp_path / "first.safetensors")
    safetensors.torch.save_model(second, tmp_path / "second.safetensors")
    assert (tmp_path / "model.tcm").stat().st_size < 100_000 < module.weight_bytes * 2
    for net, name in (first, "first"), (second, "second"):
        assert_same(tilecast.load(tmp_path / "model.tcm", parameters=tmp_path / f"{name}.safetensors")(ids), net(ids))
    assert_same(module.with_parameters(second.state_dict())(ids), second(ids))
    assert_same(module(ids), first(ids))


def test_refusals(tmp_path):
    net = network(0)
    ids = randint(0, 300, 5)
    tilecast.compile(net, (ids,), external_parameters=True).save(tmp_path / "model.tcm")
    bare = tilecast.load(tmp_path / "model.tcm")
    with pytest.raises(tilecast.InputError, match="parameters are external"):
        bare(ids)
    with pytest.raises(tilecast.InputError, match=r"'1.bias' must be float32\[64\], but is float32\[3\]"):
        bare.with_parameters(net.state_dict() | {"1.bias": torch.zeros(3)})
    with pytest.raises(tilecast.InputError, match=r"the parameter '.*' is missing"):
        bare.with_parameters({})


def test_sparsity_is_checked_afresh():
    first = torch.nn.Linear(128, 64).half()
    second = torch.nn.Linear(128, 64).half()
    x = randn(16, 128).half()
    tilecast.prune_to_2_of_4(first)
    module = tilecast.compile(first, (x,), external_parameters=True, target="sm_80", device="emulator")
    assert categories(module) == ["sparse_matmul"]
    with pytest.raises(tilecast.InputError, match="'weight' must be 2:4 sparse"):
        module.with_parameters(second.state_dict())
    tilecast.prune_to_2_of_4(second)
    assert_same(module.with_parameters(second.state_dict())(x), second(x).detach())


def test_from_the_command_line(tmp_path):
    onnx.save(
        onnx_model("(float[1, 2] x) => (float[1, 2] y) { y = MatMul(x, w) }", w=np.eye(2, dtype="f")),
        tmp_path / "m.onnx",
    )
    safetensors.torch.save_file({"w": torch.full((2, 2), 3.0)}, tmp_path / "other.safetensors")
    for command in (
        "compile m.onnx --parameters own.safetensors",
        "run m.tcm --parameters own.safetensors --input 1x2xf32=1,2 --expected_output 1x2xf32=1,2",
        "run m.tcm --parameters other.safetensors --input 1x2xf32=1,2 --expected_output 1x2xf32=9,9",
    ):
        subprocess.run([sys.executable, "-m", "tilecast", *command.split()], cwd=tmp_path, check=True)
