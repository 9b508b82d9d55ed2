"""Winograd's method is as accurate as the direct sum: each error is small beside its own window's products."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import as_module, categories, fenced, randn

import tilecast

CHANNELS = 64
SHAPE = (2, CHANNELS, 18, 23)
# What the guard allows: its slack of 64, times the two dozen roundings of the transforms. The direct sum's own bound
# is 3e-5 for these channels, and 3e-4 for 512.
TOLERANCE = 64 * 24 * 2**-24


def images():
    x = randn(*SHAPE)
    yield x
    yield x.relu()
    for scale in (1e-30, 1e36):
        yield x * scale
    for background in (x, x * 0 + 1, x * 0):
        for value in (30, 1e3, 1e9, 1e-25, math.inf, math.nan):
            for channels in (slice(None), slice(3, 4)):
                spotted = background.clone()
                spotted[0, channels, 5, 5] = value
                spotted[1, channels, 16, 21] = -value
                yield spotted
    yield x * (randn(*SHAPE, seed=1) > 2.5)
    yield x * (randn(2, 1, 18, 23) > 1)
    yield x * (3 * randn(2, 1, 18, 23)).exp()
    yield x * torch.logspace(-6, 6, 23)
    loud = x * torch.logspace(-8, 8, CHANNELS)[:, None, None]
    yield loud
    loud[:, 0, 7, 7] = 1  # Small beside the other channels, and huge in its own.
    yield loud


def kernels():
    w = randn(CHANNELS, CHANNELS, 3, 3) / 24
    masked = w.clone()
    masked[:4, :, 1:] = 0
    masked[4] = 0
    masked[5] = F.pad(torch.eye(CHANNELS)[5, :, None, None], (1, 1, 1, 1))
    return {
        "random": w,
        "even": w * 0 + 1 / 24,
        "masked": masked,
        "faint taps": w * torch.logspace(-9, 0, 9).view(3, 3),
        "faint filters": w * torch.logspace(-25, 0, CHANNELS)[:, None, None, None],
        "scaled channels": w * torch.logspace(8, -8, CHANNELS)[:, None, None],
    }


def assert_within_its_windows(actual, x, w):
    expected = F.conv2d(x.double(), w.double(), padding=1)
    bound = TOLERANCE * F.conv2d(x.double().abs(), w.double().abs(), padding=1) + (expected != 0) * 1e-40
    is_finite = bound < 3e38 * TOLERANCE
    assert ((actual - expected).abs() <= bound)[is_finite].all()
    torch.testing.assert_close(actual[~expected.isfinite()], expected[~expected.isfinite()].float(), equal_nan=True)


def compiled(w, shape=SHAPE, **options):
    """Channels come last, as they do within a model."""

    def convolve(x):
        return F.conv2d(x.permute(0, 3, 1, 2), w, padding=1).permute(0, 2, 3, 1)

    return tilecast.compile(as_module(convolve), (randn(*shape).permute(0, 2, 3, 1).contiguous(),), **options)


def call(module, x):
    return module(fenced(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


def check(w, **options):
    module = compiled(w, **options)
    assert "fallback" in categories(module)
    for x in images():
        assert_within_its_windows(call(module, x), x, w)
    return module


@pytest.mark.parametrize("name", kernels())
@pytest.mark.sampled
def test_errors_are_bounded_as_those_of_the_direct_sum(name):
    check(kernels()[name])


def test_a_bright_pixel_leaves_its_neighbours_their_digits():
    w = kernels()["random"]
    x = randn(*SHAPE)
    module = compiled(w)
    expected = F.conv2d(x.double(), w.double(), padding=1)
    for value in torch.logspace(0, 7, 15):
        x[0, 3, 5, 5] = x[1, :, 5, 5] = value
        error = (call(module, x) - expected).abs()
        error[..., 4:7, 4:7] = 0
        assert error.max() < 3e-5 * expected.abs().max()


@pytest.mark.sampled
def test_every_instruction_set(target):
    check(kernels()["masked"], target=target)


def test_a_dynamic_image():
    w = kernels()["masked"]
    dynamic = torch.export.Dim.DYNAMIC
    module = check(w, dynamic_shapes=(({0: dynamic, 1: dynamic, 2: dynamic},),))
    for shape in ((3, CHANNELS, 2, 2), (2, CHANNELS, 5, 40)):
        x = randn(*shape)
        assert_within_its_windows(call(module, x), x, w)


def test_the_smaller_tile():
    w, x = randn(320, 320, 3, 3), randn(2, 320, 7, 7)
    module = compiled(w, x.shape)
    assert any("batch_matmul_16x" in dispatch.name for dispatch in module.dispatches)
    x[0, 9, 3, 3] = math.nan
    x[1, :, :4] = 0
    assert_within_its_windows(call(module, x), x, w)


def test_a_masked_convolution_is_summed_directly():
    w = kernels()["random"] * torch.ones(3, 3).triu()
    assert "conv" in categories(compiled(w))
