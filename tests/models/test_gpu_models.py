"""Whole models on GPUs."""

import pytest
import torch
from models import MAIN
from support import categories, randn, relative_error
from support.architectures import ARCHITECTURES, build, inputs
from support.gpu import BF16, assert_fits_the_chip
from torch import nn

import tilecast
from tilecast.targets.gpu import GPUS


def assert_close_to_the_cpu(net, x, **options):
    with torch.no_grad():
        program = torch.export.export(net, (x,))
    module = tilecast.compile(program, **options)
    assert relative_error(module(x).float(), tilecast.compile(program)(x).float()) < 2e-2
    assert_fits_the_chip(module)
    return module


@pytest.mark.slow
def test_minilm(gpu):
    model = MAIN["minilm"]
    module = assert_close_to_the_cpu(model.build(pretrained=False).to(BF16), model.example((1, 16)), **gpu)
    assert categories(module).count("attention") == 6


@pytest.mark.sampled
def test_a_small_cnn(gpu):
    def block(*arguments):
        return nn.Sequential(nn.Conv2d(*arguments), nn.BatchNorm2d(arguments[1]), nn.ReLU())

    torch.manual_seed(0)
    layers = block(3, 32, 5, 2, 2), nn.MaxPool2d(2), block(32, 64, 3, 1, 1), block(64, 64, 1), nn.AdaptiveAvgPool2d(1)
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 10)).eval().to(BF16)
    assert_close_to_the_cpu(net, randn(2, 3, 32, 32, dtype=BF16), **gpu)


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("precision", ["bf16", "f32"])
def test_the_benchmark_models_fit_every_chip(name, precision):
    for batch in (1, 32) if precision == "bf16" else (1,):
        net, x = MAIN[name].in_bf16(batch)
        if precision == "f32":
            net = net.float()
            x = x.float() if x.is_floating_point() else x
        with torch.no_grad():
            program = torch.export.export(net, (x,))
        for chip in GPUS:
            assert_fits_the_chip(tilecast.compile(program, target=chip))


@pytest.mark.parametrize(
    "options",
    [
        *(
            pytest.param({"target": chip, "device": "emulator"}, marks=pytest.mark.slow, id=chip)
            for chip in ("sm_90a", "gfx950")
        ),
        pytest.param({"target": "cuda"}, marks=pytest.mark.gpu, id="on-a-gpu"),
    ],
)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_with_dynamic_shapes(name, options, request):
    if "device" not in options:
        request.getfixturevalue("cuda")
    kind, net = build(name)
    example, args = inputs(kind, 2, 11), inputs(kind, 3, 37)
    dimensions = dict.fromkeys([0, 1] if kind == "text" else [0], torch.export.Dim.DYNAMIC)
    with torch.no_grad():
        program = torch.export.export(net, example, dynamic_shapes=[dimensions] * len(example))
        expected = net(*args)
    assert relative_error(tilecast.compile(program, **options)(*args), expected) < 1e-4
    # Some of these nets magnify the rounding of their operands a hundredfold, on any target.
    on_gpu, on_cpu = (tilecast.compile(program, precision="f16", **each)(*args) for each in (options, {}))
    assert relative_error(on_gpu, expected) < 2 * relative_error(on_cpu, expected)
