"""Sorting and top-k, beside PyTorch's stable sort."""

import math
import random

import pytest
import torch
from support import Function, assert_same, check, randint, randn

import tilecast


def with_ties(*shape, dtype=torch.float32):
    x = randint(-40, 40, *shape).to(dtype)
    if dtype.is_floating_point:
        for special in math.nan, math.inf, -math.inf, -0.0:
            x[x == random.Random(str(special)).randrange(30)] = special
    return x


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"), [((), 0), ((0,), 0), ((1,), 0), ((3, 7), 0), ((2, 128), 1), ((129, 3), 0), ((2, 1111), -1)]
)
def test_sort_is_stable(shape, axis, descending):
    check(lambda x: x.sort(dim=axis, descending=descending, stable=True), with_ties(*shape))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64])
def test_types(dtype):
    check(lambda x: x.argsort(stable=True), with_ties(2, 300, dtype=dtype))


@pytest.mark.parametrize(("length", "count"), [(8, 2), (8, 0), (200, 200), (5003, 5)])
def test_top_k(length, count):
    check(lambda x: (x.topk(count), x.topk(count, largest=False)), randn(3, length))


def test_dynamic_length():
    def function(x):
        return x.sort(stable=True), x.topk(2).values

    module = tilecast.compile(Function(function), (randn(3, 9),), dynamic_shapes=(({1: torch.export.Dim.DYNAMIC},),))
    for length in 2, 33, 300:
        assert_same(module(with_ties(3, length)), function(with_ties(3, length)))


def test_on_gpus(gpu):
    check(lambda x: x.sort(stable=True), with_ties(2, 150), **gpu)
