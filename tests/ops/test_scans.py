"""Running sums and products, whatever view they read."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import as_module, assert_same, fenced, onnx_model, randn

import tilecast


def scans_of_views(x):
    return (
        x.repeat(1, 2).cumsum(1),
        (1 + x / 8).repeat(2, 2).cumprod(1),
        x.repeat(2, 1).cumsum(0),
        x.repeat_interleave(16, 1).cumsum(1),
        x[:, 1:].flatten().cumsum(0),
        x.T.flatten().cumsum(0),
        x[0].repeat(3).cumsum(0),
        x[:, :1].expand(-1, 20).cumsum(1),
        F.pad(x, (2, 1)).flip(1).roll(3, 1).cumsum(1),
        (x * 9).long().T.reshape(3, -1).cumsum(1),
    )


def check_scans_of_views(is_dynamic, **options):
    dimensions = (({1: torch.export.Dim.DYNAMIC},),) if is_dynamic else None
    module = tilecast.compile(as_module(scans_of_views), (randn(3, 18),), dynamic_shapes=dimensions, **options)
    for length in (5, 37) if is_dynamic else (18,):
        x = randn(3, length)
        assert_same(module(fenced(x)), scans_of_views(x))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_scans_of_views(is_dynamic):
    check_scans_of_views(is_dynamic)


def test_scans_of_views_on_a_gpu(two_gpus):
    check_scans_of_views(True, **two_gpus)


def test_a_running_sum_of_sizes_gives_a_shape():
    text = """(float[2, n] x) => (float[a, b] y) {
        sizes = Shape(x)
        sums = CumSum(sizes, axis)
        y = ConstantOfShape(sums) }"""
    module = tilecast.compile(onnx_model(text, axis=0))
    assert module(np.ones((2, 5), np.float32)).shape == (2, 7)
