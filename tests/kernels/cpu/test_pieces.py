"""Formulas that the general kernel cuts into pieces, groups or runs, at sizes on every side of the cuts."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from support import as_module, assert_same, fenced, randn

import tilecast
from tilecast.runtime.machine import cpu_features

weights = functools.cache(randn)  # Made once, and not while a function is traced.


def wide(x):
    """With 20 channels, stored last."""
    return F.conv2d(x, weights(20, 3, 1, 1))


def moves(x):
    return (
        torch.cat([x[..., 1:], x.flip(3), x * 2, x[..., :3]], 3),
        torch.cat([x, wide(x)], 1).exp(),
        torch.cat([x, x + 1], 3).softmax(3),
        x.roll((2, 3), (2, 3)),
        torch.stack([x, -x, x * x], -1),
        x[..., ::3].transpose(2, 3) + 1,
        (x > 0).repeat_interleave(3, 3),
    )


def pads(x):
    return [
        F.pad(y, (3, 2, 1, 2), mode) for mode in ("constant", "reflect", "replicate", "circular") for y in (x, wide(x))
    ]


def resizes(x):
    factors = {"nearest": (2, 1.5, 0.5, 1.7), "nearest-exact": (3,), "bilinear": (2, 0.75, 1.3), "bicubic": (2,)}
    return [F.interpolate(x, scale_factor=factor, mode=mode) for mode in factors for factor in factors[mode]]


def pools(x):
    x = torch.where(x > 3, torch.nan, x)
    return [
        pool(y, *window)
        for y in (x, wide(x))
        for pool, window in [(F.max_pool2d, (2,)), (F.max_pool2d, (3, 2, 1)), (F.avg_pool2d, (5, 1, 2))]
    ]


def convolutions(x):
    return (
        F.conv2d(x, weights(3, 1, 5, 5), padding=2, groups=3),
        F.conv2d(x, weights(3, 1, 3, 3), stride=2, padding=3, dilation=3, groups=3),
        F.conv2d(x, weights(11, 3, 3, 3), stride=2, padding=1),
        F.conv2d(F.conv2d(wide(x), weights(20, 1, 3, 3), padding=1, groups=20), weights(5, 20, 3, 3), padding=1),
        F.conv2d(F.conv2d(wide(x), weights(16, 20, 3, 3), padding=1), weights(1, 16, 3, 3), padding=1),
        F.conv_transpose2d(wide(x), weights(20, 2, 2, 2), stride=2),
        F.conv1d(F.pad(x.flatten(2), (4, 4), "reflect"), weights(18, 3, 12), stride=3, padding=2),
    )


def gathers(x):
    grid = x[:, :2].permute(0, 2, 3, 1) * 0.7
    columns = (x[0, 0, 0].abs() * 2).long().clamp(max=5)
    return (
        F.grid_sample(x, grid, align_corners=False),
        x.index_select(3, columns),
        wide(x)[..., columns - 6],
        x.gather(3, (x > 0).long() * 5),
    )


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["cpu", "x86-64-v3", "x86-64-v2"])
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("function", [moves, pads, resizes, pools, convolutions, gathers])
def test_beside_pytorch(function, is_dynamic, target):
    if target == "x86-64-v3" and "avx2" not in cpu_features():
        pytest.skip("this CPU lacks AVX2")
    rng = random.Random(f"{function.__name__} {target}")
    example = randn(2, 3, rng.randrange(9, 40), rng.randrange(17, 90))
    function(example)
    free = torch.export.Dim.AUTO
    shapes = [({2: free, 3: free},)] if is_dynamic else None
    module = tilecast.compile(as_module(function), (example,), dynamic_shapes=shapes, target=target)
    others = [(6, 6), (7, 16), (13, 33), (25, 129), (8, 300)] if is_dynamic else []
    for x in [example, *(randn(2, 3, *sides) for sides in others)]:
        assert_same(module(fenced(x)), function(x), 1e-4 if function in (resizes, gathers) else None)


def test_convolutions_of_one_input_share_its_copy():
    """As the phases of a transposed convolution do. One of few terms and a long stride needs none."""

    def function(x):
        long_stride = F.conv1d(x[:, :1].flatten(2), weights(40, 1, 7), stride=5, padding=2)
        return F.conv_transpose2d(x, weights(18, 16, 3, 3), stride=2, padding=1), long_stride

    expected = function(x := randn(2, 18, 13, 21))
    module = tilecast.compile(as_module(function), (x,))
    assert sum("transpose" in dispatch.name for dispatch in module.dispatches) == 1
    assert_same(module(fenced(x)), expected)


def test_gathers_one_by_one_beside_padding():
    def function(x):
        pooled = F.max_pool1d(F.pad(F.pad(x, (1, 3), "reflect"), (2, 0), value=-torch.inf), 3, 2)
        return F.pad(pooled.triu(-1), (1, 2), value=3.0)

    free = torch.export.Dim.AUTO
    module = tilecast.compile(as_module(function), (randn(1, 15, 7),), dynamic_shapes=[({1: free, 2: free},)])
    assert_same(module(fenced(x := randn(1, 9, 40))), function(x))


def test_nan_in_the_other_factor_counts_beside_padding():
    def function(x, y):
        return (F.pad(x, (0, 0, 2, 2)) * y).sum(0)

    x, y = randn(20, 40), randn(24, 40)
    y[0, 3] = torch.nan
    assert_same(tilecast.compile(as_module(function), (x, y))(x, y), function(x, y))
