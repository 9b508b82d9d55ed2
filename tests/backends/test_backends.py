"""A back end is one record, and says why it declines a fast path."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from support import as_module, categories, check, randn
from torch.nn import functional

import tilecast
from tilecast.backends import BACKENDS
from tilecast.ir.nest import normalized
from tilecast.kernels.cpu.loops import LoopKernel
from tilecast.passes.outputs import own_outputs
from tilecast.program.backend import Backend
from tilecast.program.cpu_build import CpuBuild
from tilecast.targets import TARGETS
from tilecast.targets.cpu import OLDEST_CPU, Cpu


@dataclass(frozen=True)
class Toy(Cpu):
    backend = "toy"


def toy_backend(chip, settings):
    """It fuses nothing, and runs all in plain loops."""
    return Backend([own_outputs], lambda nest, _: LoopKernel(normalized(nest, 8), chip), partial(CpuBuild, chip))


def test_a_new_back_end_is_a_record_and_a_target(monkeypatch, tmp_path):
    monkeypatch.setitem(BACKENDS, "toy", toy_backend)
    monkeypatch.setitem(TARGETS, "toy", replace(Toy(**vars(OLDEST_CPU)), tuning="generic"))
    module = check(lambda a, b: (a @ b).relu() + 1, randn(40, 50), randn(50, 60), target="toy", dump=tmp_path)
    assert categories(module) == ["matmul", "elementwise", "elementwise"]
    assert "tile_rows" not in module.dispatches[0].schedule
    assert sorted(path.name for path in tmp_path.glob("0*.ir")) == ["00_import.ir", "01_own_outputs.ir"]


def reasons(function, *inputs, **options):
    module = tilecast.compile(as_module(function), inputs, **options)
    return {reason for dispatch in module.dispatches for reason in dispatch.reasons}


def test_attention_says_why_it_stays_apart():
    keys = randn(1, 40, 2048)
    found = reasons(functional.scaled_dot_product_attention, keys, keys, keys)
    assert "no attention kernel: its heads must have a static depth of at most 1024" in found


def test_winograd_split_k_and_sparsity_say_why_they_stay_out():
    assert "no Winograd: there are fewer than 48 channels" in reasons(chained_convolutions(), randn(1, 32, 20, 20))
    layer = torch.nn.Linear(2000, 64, dtype=torch.bfloat16)
    layer.weight.data *= randn(64, 2000) > 0
    assert reasons(layer, randn(16, 2000, dtype=torch.bfloat16), target="sm_80") > {
        "no split-K: the sum has no equal parts that are multiples of 64",
        "no 2:4: many weights are 0, but not two of each four along the sum",
    }


def chained_convolutions():
    return torch.nn.Sequential(*(torch.nn.Conv2d(32, 32, 3) for _ in range(3)))


def test_a_thin_product_says_why_it_has_no_tiles():
    found = reasons(torch.matmul, randn(2, 64), randn(64, 64), target="gfx942")
    assert "no matrix instructions: the product has fewer than 4 rows or columns" in found
