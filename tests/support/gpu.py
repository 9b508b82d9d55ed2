"""Ways to look at a GPU module's code, and to build one with a given schedule."""

import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

import tilecast
from support import as_module, assert_same, check, randint
from tilecast.compiler.options import Options
from tilecast.compiler.pipeline import compiling
from tilecast.runtime.gpu.program import kernel_codes
from tilecast.targets import find_target
from tilecast.targets.gpu import GPUS

BF16 = torch.bfloat16
F16 = torch.float16


def small_integers(*shape, seed=0, dtype=BF16):
    """Their products sum without rounding, so results must be exact."""
    return randint(-2, 3, *shape, seed=seed, dtype=dtype)


def exact_product(a, b):
    return (a.double() @ b.double()).to(a.dtype)


def assert_exact(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def linear(features, outputs, dtype=BF16, is_sparse=False, seed=0):
    layer = torch.nn.Linear(features, outputs, bias=False, dtype=dtype)
    weight = small_integers(outputs, features + -features % 4, seed=seed, dtype=dtype)
    if is_sparse:
        groups = weight.view(-1, 4)
        generator = torch.Generator().manual_seed(seed)
        groups.scatter_(1, torch.rand(groups.shape, generator=generator).argsort(1)[:, :2], 0)
    layer.weight.data = weight[:, :features].contiguous()
    return layer


def kernels(module):
    return kernel_codes(module._archive)


def assembly(module):
    return "\n".join(code.assembly.decode() for code in kernels(module))


@cache
def ptxas():
    folders = find_spec("nvidia").submodule_search_locations if find_spec("nvidia") else []
    return next((path for folder in folders for path in Path(folder).glob("*/bin/ptxas")), shutil.which("ptxas"))


def assemble(ptx, chip):
    """What ptxas has to say about some PTX that it accepts."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [ptxas(), "--verbose", "--gpu-name", chip, "kernel.ptx"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def assert_fits_the_chip(module):
    """No kernel spills, wants more shared memory than there is, or draws one of ptxas's notes on lost speed."""

    def inspect(code):
        text = code.assembly.decode()
        assert code.shared_bytes <= GPUS[module.target].shared_bytes, code.name
        if module.target.startswith("gfx"):
            assert re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", text) == ["0", "0"], (
                code.name
            )
        else:
            report = assemble(text, module.target)
            assert "C75" not in report, report
            assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report, report

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(inspect, kernels(module)))


def check_on(gpu, function, *args, **options):
    module = check(function, *args, **gpu, **options)
    assert_fits_the_chip(module)
    return module


def variants(function, args, pick, target, device=None, **options):
    """A module for each of the schedules that `pick` takes from the model's one kernel that has a choice."""
    settings = Options(find_target(target), 1, device=device, **options)
    with compiling(as_module(function), [tuple(args), None, None], settings) as compilation:
        picked = []

        def look(kernel):
            picked.extend(pick(kernel) if hasattr(kernel, "gpu") else [])
            return kernel.candidates[0]

        compilation.build(look)
        assert picked
        for schedule in picked:
            yield compilation.build(lambda k, s=schedule: s if hasattr(k, "gpu") else k.candidates[0])[0]


def check_variants(gpu, function, args, pick, expected=None):
    for module in variants(function, args, pick, **gpu):
        with torch.no_grad():
            if expected is None:
                assert_same(module(*args), as_module(function)(*args))
            else:
                assert_exact(module(*args), expected)
        assert_fits_the_chip(module)


def one_of_each(schedules, *fields):
    """The best schedule for each combination of these fields."""
    best = {}
    for schedule in schedules:
        best.setdefault(tuple(getattr(schedule, field) for field in fields), schedule)
    return list(best.values())


FORMS = {
    "NN": lambda a, b: a @ b,
    "NT": lambda a, b: a @ b.mT,
    "TN": lambda a, b: a.mT @ b,
    "TT": lambda a, b: a.mT @ b.mT,
}


def check_product(form, m, n, k, dtype, batch=(), **options):
    a, b = small_integers(*batch, m, k, dtype=dtype), small_integers(*batch, k, n, seed=1, dtype=dtype)
    stored = [x.mT.contiguous() if letter == "T" else x for x, letter in zip((a, b), form, strict=True)]
    module = tilecast.compile(as_module(FORMS[form]), tuple(stored), **options)
    assert_exact(module(*stored), exact_product(a, b))
    assert_fits_the_chip(module)
    return module
