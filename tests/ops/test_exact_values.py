"""Kernels and passes neither invent a NaN, nor lose one, nor change what integers wrap to."""

import math

import pytest
import torch
from support import as_module, assert_same, categories, check, randn

import tilecast


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("size", "stride", "dilation", "groups"),
    [(3, 2, 1, 1), (4, 2, 1, 1), ((5, 1), 3, 1, 2), (3, 2, 2, 1), (2, (1, 2), 3, 4), (2, 1, 1, 1)],
)
def test_a_transposed_convolution_keeps_a_nan_within_its_window(size, stride, dilation, groups):
    torch.manual_seed(0)
    net = torch.nn.ConvTranspose2d(4, 20, size, stride, 1, 0, groups, dilation=dilation).requires_grad_(False)
    x = randn(2, 4, 6, 7)
    x[0, 1, 2, 3] = math.nan
    x[1, 2, 4, 1] = math.inf
    check(net, x)


@pytest.mark.sampled
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_mask_hides_no_nan(operand, value):
    mask = torch.full((300, 300), -math.inf).triu(1)

    def attend(q, k, v):
        return (q @ k.mT + mask).softmax(-1) @ v

    operands = [randn(2, 300, 20, seed=n) for n in range(3)]
    operands[operand][1, 290, 17] = value
    assert categories(check(attend, *operands)) == ["attention"]


@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 110), (torch.float64, 760)])
def test_a_softmax_keeps_its_least_weights(dtype, gap, target):
    x = torch.stack([torch.zeros(999), torch.linspace(0, -gap, 999)], 1).to(dtype)
    x[7, 1] = -math.inf
    least = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    module = tilecast.compile(as_module(lambda x: x.softmax(1)), (x,), target=target)
    torch.testing.assert_close(module(x), x.softmax(1), rtol=8 * torch.finfo(dtype).eps, atol=least)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_arithmetic_on_positions_wraps(is_dynamic):
    def hashes(x):
        i = torch.arange(x.shape[0])
        power = i * i * i * i * i
        return i ^ 1, ((i - 3) ^ 5) < 0, power < 0, power // 7, power.clamp(min=3), i * 2**30 * 2**30 >= 0

    dimensions = (({0: torch.export.Dim.DYNAMIC},),) if is_dynamic else None
    x = torch.zeros(9000)
    assert_same(tilecast.compile(as_module(hashes), (x,), dynamic_shapes=dimensions)(x), hashes(x))


def test_zeros_keep_their_signs_and_hide_no_nan():
    def function(x):
        values = x * 0, x + 0, x - 0, 0 - x, -x, x * -1, x / -1, x - x, x.abs(), x.sin(), x.half().float(), x.round()
        return [1 / value for value in values]

    check(function, torch.tensor([0.0, -0.0, -2, 0.25, -0.25, -1e-30, math.inf, math.nan]))


def test_the_sign_of_a_truth_value_that_is_known():
    check(lambda x: (x.isnan().sign(), (x > 1).sign()), torch.arange(4))


def test_a_size_that_is_read_from_a_scatter():
    def function(x, places):
        count = torch.zeros(4, dtype=torch.int64).scatter(0, places, 2)[1].item()
        torch._check(count >= 0)
        return x.new_ones(count)

    check(function, randn(3), torch.tensor([1, 3]))
