"""A model sharded with PyTorch's tensor-parallel API, compiled on each rank.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tilecast

WIDTH = 256
HEAD = 32
WORDS = 512


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normal = F.rms_norm(x, [WIDTH])
        heads = (f(normal).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.query, self.key, self.value))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(F.rms_norm(x, [WIDTH]))))


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), Block(), nn.Linear(WIDTH, WORDS)).eval()
    tokens = torch.randint(WORDS, (1, 20))
    whole = tilecast.compile(net, (tokens,), threads=1)

    plan = {f"[12].{name}": ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {f"[12].{name}": RowwiseParallel() for name in ("out", "down")}
    plan["3"] = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(net, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    shard = tilecast.compile(net, (tokens,), threads=1)

    error = (shard(tokens) - whole(tokens)).abs().max()
    print(
        f"rank {dist.get_rank()}: {shard.weight_bytes / whole.weight_bytes:.0%} of the weights, error {error:.1e}\n",
        end="",
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
