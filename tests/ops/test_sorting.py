"""Sorting and top-k, beside PyTorch's stable sort."""

import math
import random

import pytest
import torch
from support import Function, assert_same, check, fenced, randint, randn
from support.gpu import assert_fits_the_chip

import tilecast


def with_ties(*shape, dtype=torch.float32):
    x = randint(-40, 40, *shape).to(dtype)
    if dtype.is_floating_point:
        for special in math.nan, math.inf, -math.inf, -0.0:
            x[x == random.Random(str(special)).randrange(30)] = special
    return x


@pytest.mark.sampled
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"), [((), 0), ((0,), 0), ((1,), 0), ((3, 7), 0), ((2, 128), 1), ((129, 3), 0), ((2, 1111), -1)]
)
def test_sort_is_stable(shape, axis, descending):
    check(lambda x: x.sort(dim=axis, descending=descending, stable=True), with_ties(*shape))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64])
def test_types(dtype):
    check(lambda x: x.argsort(stable=True), with_ties(2, 300, dtype=dtype))


def check_top_k(x, count, axis=-1, **options):
    """Equal values come in the order of their positions, as from a stable sort."""
    for largest in True, False:
        module = tilecast.compile(
            Function(lambda x, largest=largest: tuple(x.topk(count, axis, largest))), (x,), **options
        )
        assert_same(
            module(fenced(x)),
            tuple(y.narrow(axis, 0, count) for y in x.sort(dim=axis, descending=largest, stable=True)),
        )
    return module


@pytest.mark.sampled
@pytest.mark.parametrize(("length", "count"), [(8, 2), (8, 0), (32, 8), (33, 1), (200, 200), (32000, 50), (5003, 300)])
def test_top_k(length, count):
    module = check_top_k(with_ties(3, length), count)
    assert len(module.dispatches) <= (3 if count <= 64 else 4)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.float16, torch.float64])
def test_top_k_of_any_type_along_any_axis(dtype):
    check_top_k(with_ties(2, 70, 3, dtype=dtype), 33, axis=1)


@pytest.mark.parametrize("row", [torch.arange(300.0), torch.full([300], math.nan), torch.full([300], 2**63 - 1)])
def test_top_k_of_sorted_or_extreme_rows(row):
    check_top_k(row, 20)


@pytest.mark.sampled
@pytest.mark.parametrize(("shape", "count", "dtype"), [((3, 40), 40, torch.float64), ((2, 9001), 6, torch.bfloat16)])
def test_top_k_on_gpus(gpu, shape, count, dtype):
    assert_fits_the_chip(check_top_k(with_ties(*shape, dtype=dtype), count, **gpu))


def test_dynamic_length():
    def function(x):
        return x.sort(stable=True), x.topk(2).values

    module = tilecast.compile(Function(function), (randn(3, 9),), dynamic_shapes=(({1: torch.export.Dim.DYNAMIC},),))
    for length in 2, 33, 300:
        assert_same(module(with_ties(3, length)), function(with_ties(3, length)))


def test_on_gpus(gpu):
    check(lambda x: x.sort(stable=True), with_ties(2, 150), **gpu)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_rows_of_any_length_from_one_module(dtype):
    """On each side of counting, of dropping keys early, and of each number of digits."""

    def function(x):
        return x.argsort(stable=True), x.topk(70)[0]

    shapes = [({1: torch.export.Dim("n", min=70)},)]
    module = tilecast.compile(Function(function), (with_ties(2, 99, dtype=dtype),), dynamic_shapes=shapes)
    for length, scale in (70, 0), (71, 1), (639, 300), (640, 1e6), (5000, 1e15), (40001, 1e-3):
        x = (randn(2, length).double() * scale).to(dtype)
        for each in x, x.sort()[0], with_ties(2, length, dtype=dtype):
            assert_same(module(fenced(each)), function(each))
