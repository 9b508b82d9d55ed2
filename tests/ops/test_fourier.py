"""Fourier transforms of every kind of length, beside PyTorch in f64."""

import numpy as np
import pytest
import torch
from support import as_module, randn

import tilecast

# One step, two steps, primes within the kernel and beyond it, and a half that is odd.
LENGTHS = [1, 2, 7, 30, 34, 64, 66, 209, 257, 400, 512, 2 * 1009, 3000, 2**13, 2 * 10007]


def transforms(x):
    z = torch.fft.fft(torch.complex(x, x.flip(-1)))
    half = torch.fft.rfft(x)
    return torch.view_as_real(z), torch.view_as_real(half), torch.fft.irfft(half * (1 + 1j), x.shape[-1])


def assert_matches(module, function, x):
    for ours, exact in zip(module(x), function(x.double()), strict=True):
        assert ours.shape == exact.shape
        assert (ours - exact).norm() <= 8 * torch.finfo(x.dtype).eps * exact.norm()


@pytest.mark.sampled
@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize("length", LENGTHS)
def test_a_static_length(length, rows):
    x = randn(rows, length)
    assert_matches(tilecast.compile(as_module(transforms), (x,)), transforms, x)


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["cpu", "x86-64-v2"])
def test_other_axes_and_f64(target):
    def function(x):
        return [
            torch.view_as_real(y * 1) for y in (torch.fft.fftn(x), torch.fft.rfft(x, dim=0), torch.fft.ifft(x, dim=1))
        ]

    x = randn(40, 21, 36).double()
    assert_matches(tilecast.compile(as_module(function), (x,), target=target), function, x)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"target": "sm_89", "device": "emulator"}, marks=pytest.mark.slow)], ids=["cpu", "gpu"]
)
def test_a_dynamic_length(options):
    """As a square, the longest would need terabytes."""

    def function(x):
        return [torch.view_as_real(torch.fft.rfft(x))]

    free = torch.export.Dim.AUTO
    module = tilecast.compile(as_module(function), (randn(3, 50),), dynamic_shapes=[({0: free, 1: free},)], **options)
    drawn = np.random.default_rng(0).integers(2, 5000, 20)
    for length in [2, 12, 17] if options else [*range(2, 70), *drawn.tolist(), 2**15, 48000, 1_000_003]:
        assert_matches(module, function, randn(2, length))
    for length in () if options else (2, 11, 56, 343, 2048, 2100):  # Rows that fill lanes may take one step.
        assert_matches(module, function, randn(19, length))


def test_a_row_with_nan_spoils_no_other():
    x = randn(20, 400)
    x[3, 7] = torch.nan
    y = tilecast.compile(as_module(lambda x: torch.fft.rfft(x).abs()), (x,))(x)
    assert y.isnan().any(1).nonzero().tolist() == [[3]]
