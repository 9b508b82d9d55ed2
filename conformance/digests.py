"""Digests of the code that small models get on each family of targets: `digests.py [WORD...] > FILE`.

Generated code does not vary from run to run. So `diff` of two such files shows that a refactoring has changed no code,
or else which models and targets to look at. Words choose among the lines.
"""

import argparse
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import numpy as np
import torch
import xxhash
from torch import nn
from torch.export import Dim
from torch.nn import functional

import tilecast
from tilecast.compiler.options import Options
from tilecast.compiler.pipeline import compiling
from tilecast.compiler.tuning import Tuning
from tilecast.targets import find_target

TARGETS = ("x86-64-v3", "znver5", "neoverse-v2", "riscv64", "sm_80", "sm_90a", "gfx942", "gfx950", "gfx1201")
BF16 = torch.bfloat16


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(40))

    def forward(self, x):
        self.total += torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return self.total[x > 0]


def exported(net, *inputs, dynamic_axis=None):
    shapes = None if dynamic_axis is None else (({dynamic_axis: Dim.DYNAMIC},) * len(inputs),)
    return torch.export.export(Call(net).eval(), inputs, dynamic_shapes=shapes)


def perceptron():
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256), nn.LayerNorm(256))


def convolutions():
    layers = [nn.Conv2d(3, 64, 3, 2), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 3, groups=64)]
    return nn.Sequential(*layers, nn.MaxPool2d(2))


def attention(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def two_functions(net):
    return {"prompt": exported(net, torch.ones(64, 256)), "step": exported(net, torch.ones(1, 256))}


def ones(count, *shape, dtype=torch.float32):
    return [torch.ones(shape, dtype=dtype) for _ in range(count)]


# How to make each, and its precision.
MODELS = {
    "perceptron": (lambda: exported(perceptron(), *ones(1, 100, 256)), None),
    "dynamic perceptron": (lambda: exported(perceptron(), *ones(1, 100, 256), dynamic_axis=0), "bf16"),
    "int8 perceptron": (lambda: exported(perceptron(), *ones(1, 100, 256)), "int8"),
    "two functions": (lambda: two_functions(perceptron()), "int4-weights"),
    "large product": (lambda: exported(torch.matmul, *ones(2, 1024, 1024, dtype=BF16)), None),
    "sparse product": (
        lambda: exported(tilecast.prune_to_2_of_4(nn.Linear(512, 256, dtype=BF16)), *ones(1, 256, 512, dtype=BF16)),
        None,
    ),
    "convolutions": (lambda: exported(convolutions(), *ones(1, 1, 3, 57, 57)), None),
    "attention": (lambda: exported(attention, *ones(3, 1, 4, 300, 64, dtype=BF16), dynamic_axis=2), None),
    "rows": (lambda: exported(lambda x: (x.softmax(1), x.cumsum(1), x.sum()), *ones(1, 33, 5000)), None),
    "top-k": (lambda: exported(lambda x: x.topk(5), *ones(1, 2, 100)), None),
    "scatter": (lambda: exported(lambda x, y: x.index_add(0, y[:, 0].long(), y), *ones(2, 50, 24)), None),
    "state and control flow": (lambda: exported(Counter(), *ones(1, 40)), None),
}


@cache
def model(name: str):
    torch.manual_seed(0)
    return MODELS[name][0]()


def digests(name: str, target: str) -> str:
    options = Options(find_target(target), 1, MODELS[name][1])
    with compiling(model(name), (), options) as compilation:
        archive, dispatches = compilation.archive(Tuning({}).choose)
    sections = {"code": archive.code, "kernels": archive.kernels, "pool": archive.pool, "weights": archive.weights}
    found = [f"{section} {xxhash.xxh32_hexdigest(np.asarray(data).data)}" for section, data in sections.items()]
    return f"{name} on {target}: {len(dispatches)} dispatches, {', '.join(found)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    words = parser.parse_args().words
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cases = [(name, target) for name in MODELS for target in TARGETS if any(w in f"{name} {target}" for w in words)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        for line in pool.map(digests, *zip(*cases, strict=True), chunksize=len(TARGETS)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
