"""Two ranks on loopback, with gloo. Run as a script, this file is one of them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import as_module, assert_same, randn
from support.paths import TESTS
from torch.distributed import _functional_collectives as collectives

import tilecast

ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
STABLEHLO = """
func.func @main(%x: tensor<4x6xf32>) -> (tensor<4x6xf32>, tensor<4x12xf32>, tensor<4x3xf32>, tensor<8x3xf32>) {
  %0 = "stablehlo.all_reduce"(%x) ({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %c = stablehlo.maximum %a, %b : tensor<f32>  stablehlo.return %c : tensor<f32>
  }) {replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  %1 = "stablehlo.all_gather"(%x) {all_gather_dim = 1, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}
    : (tensor<4x6xf32>) -> tensor<4x12xf32>
  %2 = "stablehlo.reduce_scatter"(%x) ({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %c = stablehlo.add %a, %b : tensor<f32>  stablehlo.return %c : tensor<f32>
  }) {scatter_dimension = 1, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>} : (tensor<4x6xf32>) -> tensor<4x3xf32>
  %3 = "stablehlo.all_to_all"(%x) {split_dimension = 1, concat_dimension = 0, split_count = 2,
    replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>} : (tensor<4x6xf32>) -> tensor<8x3xf32>
  return %0, %1, %2, %3 : tensor<4x6xf32>, tensor<4x12xf32>, tensor<4x3xf32>, tensor<8x3xf32>
}
"""


def exchanges(x):
    world = dist.group.WORLD
    y = x.T.sin().contiguous()
    gathered = collectives.all_gather_tensor(y, 1, world)
    scattered = collectives.reduce_scatter_tensor(y, "sum", 0, world)
    return [
        z + 1
        for z in (
            collectives.all_reduce(y, "sum", world),
            gathered,
            scattered,
            collectives.all_to_all_single(y, None, None, world),
        )
    ]


def be_a_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    a, b = (randn(4, 6, seed=n) for n in range(2))
    x = randn(4, 6, seed=rank)
    expected = a.maximum(b), torch.cat([a, b], 1), (a + b).chunk(2, 1)[rank], torch.cat([a, b]).chunk(2, 1)[rank]
    assert_same(tilecast.compile(folder / "model.mlir")(x), expected)
    for options in {"target": "sm_80", "device": "emulator"}, {}:
        module = tilecast.compile(as_module(exchanges), (x,), **options)
        assert_same(module(x), exchanges(x))
    if rank:
        os._exit(0)
    with pytest.raises(tilecast.DeviceError, match="failed on rank 0; another may have stopped"):
        module(x)


def test_collectives_and_the_death_of_a_rank(tmp_path):
    (tmp_path / "model.mlir").write_text(STABLEHLO)
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=ENVIRONMENT) for rank in range(2)]
    assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]


@pytest.mark.slow
def test_the_example_gives_the_logits_of_one_process():
    example = TESTS.parent / "examples" / "tensor_parallel.py"
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
        example,
    ]
    printed = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True, timeout=300).stdout
    reports = re.findall(r"rank \d: (\d+)% of the weights, error (\S+)", printed)
    assert len(reports) == 2 and all(int(share) < 58 and float(error) < 1e-4 for share, error in reports)


def test_collectives_need_a_process_group(tmp_path):
    (tmp_path / "model.mlir").write_text(STABLEHLO)
    with pytest.raises(tilecast.DeviceError, match="init_process_group"):
        tilecast.compile(tmp_path / "model.mlir")(randn(4, 6))


@pytest.mark.parametrize("backend", [None, "cuda:gloo"])
def test_the_hosts_tensors_get_a_back_end_that_takes_them(backend, tmp_path, monkeypatch):
    """torch names the first "undefined". The second has none for the host, as is usual where there is NCCL."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        summed = as_module(lambda x: collectives.all_reduce(x.neg(), "sum", dist.group.WORLD) + 1)
        for options in ({}, {"target": "gfx950", "device": "emulator"}):
            assert_same(tilecast.compile(summed, (randn(5),), **options)(randn(5)), 1 - randn(5))
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    be_a_rank(int(sys.argv[1]), Path(sys.argv[2]))
