"""Long sums and scans keep their digits, with static and dynamic sizes. Equal terms are the worst case."""

import pytest
import torch
import torch.nn.functional as F
from support import as_module, fenced, randn

import tilecast

DYNAMIC = torch.export.Dim.DYNAMIC


def sums(x):
    """Of [n, 4], down the columns and along the rows of its transpose."""
    rows = x.T.contiguous()
    return {
        "columns": x.mean(0),
        "rows": rows.sum(1),
        "all": x.sum(),
        "two axes": x[:, 1:].sum(),
        "norm": x.norm(dim=0),
        "variance": (x * x.new_ones(x.shape[0], 1).cumsum(0).remainder(2)).var(0),
        "softmax": (x * x.new_ones(x.shape[0], 1).cumsum(0).clamp(max=2)).softmax(0),
        "scan of columns": x.cumsum(0),
        "scan of all": x.flatten().cumsum(0),
        "dot": x[:, 0] @ x[:, 1],
        "narrow": x.bfloat16().to(x.dtype).mean(0),
    }


def products(x):
    return {"gram": x.T @ x, "few rows": x.T[:2] @ x.repeat(1, 5)}


def assert_accurate(function, length, is_dynamic, columns=4, tolerance=1e-5, **options):
    x = torch.full((length, columns), 0.1)
    example, dimensions = (x[:8].clone(), (({0: DYNAMIC},),)) if is_dynamic else (x, None)
    module = tilecast.compile(as_module(function), (example,), dynamic_shapes=dimensions, **options)
    for data in (x, x[:5]) if is_dynamic else (x,):
        torch.testing.assert_close(
            module(fenced(data)), function(data.double()), rtol=tolerance, atol=0, check_dtype=False
        )


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.sampled
def test_sums(is_dynamic):
    assert_accurate(sums, 1_000_003, is_dynamic)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_sums_with_a_lane_for_each_column(is_dynamic):
    assert_accurate(lambda x: (x.sum(0), x.cumsum(0), x - 2 * x.mean(0)), 50_001, is_dynamic, columns=70)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_matrix_products(is_dynamic):
    assert_accurate(products, 1_000_003, is_dynamic, tolerance=2e-5)


@pytest.mark.sampled
def test_sums_on_a_gpu(two_gpus):
    assert_accurate(lambda x: (x.mean(0), x.cumsum(0)), 3_001, True, **two_gpus)


@pytest.mark.parametrize(("length", "is_dynamic"), [(4_100, True), (8_200, False)])
@pytest.mark.sampled
def test_matrix_products_on_a_gpu(length, is_dynamic, two_gpus):
    assert_accurate(lambda x: x.T @ x, length, is_dynamic, columns=8, tolerance=2e-5, **two_gpus)


@pytest.mark.parametrize("length", [262_144, 262_145, 524_289])
def test_matrix_products_that_end_where_a_run_does(length):
    assert_accurate(products, length, True, tolerance=2e-5)


def test_rows_of_data_times_rows_of_data():
    def function(a, b):
        return a @ b.T

    examples = randn(2, 40), randn(16, 40)
    module = tilecast.compile(as_module(function), examples, dynamic_shapes=(({1: DYNAMIC}, {1: DYNAMIC}),))
    a, b = torch.full((2, 300_001), 0.1), torch.ones(16, 300_001)
    torch.testing.assert_close(module(a, b), function(a.double(), b.double()).float(), rtol=1e-5, atol=0)


def test_products_near_one():
    assert_accurate(lambda x: ((x * 0 + 1 + 2**-20).prod(0), (x * 0 + 1 + 2**-20).cumprod(0)), 300_000, True)


def test_attention_over_many_keys():
    q = torch.zeros(1, 16, 8)
    k = torch.zeros(1, 20_000, 8)
    v = torch.full((1, 20_000, 8), 0.1)
    module = tilecast.compile(as_module(F.scaled_dot_product_attention), (q, k, v))
    torch.testing.assert_close(module(q, k, v), v[:, :16], rtol=1e-5, atol=0)


@pytest.mark.sampled
@pytest.mark.parametrize("value", [float("inf"), float("-inf"), float("nan"), 3e38])
def test_what_is_not_finite_survives_a_carry(value):
    def function(x):
        return x.sum(0), x.cumsum(0), x.flatten().cumsum(0), x.T @ x.new_ones(x.shape)

    x = torch.ones(300_000, 4)
    x[7:9, 1] = value
    module = tilecast.compile(as_module(function), (x[:9].clone(),), dynamic_shapes=(({0: DYNAMIC},),))
    torch.testing.assert_close(module(x), function(x), equal_nan=True)
