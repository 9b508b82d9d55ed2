"""Attention and products read their operands through a table of indices, with no copy."""

import math

import pytest
import torch
from support import as_module, assert_same, categories, check, randint, randn, relative_error
from support.gpu import BF16, check_on
from torch import nn
from torch.export import Dim
from torch.nn import functional

import tilecast


def paged(q, keys, values, table, lengths):
    k, v = (pool[table].flatten(1, 2).transpose(1, 2) for pool in (keys, values))
    is_real = torch.arange(k.shape[2]) < lengths[:, None, None, None]
    return functional.scaled_dot_product_attention(q, k, v, is_real, enable_gqa=True)


def pages(queries, heads=2, batch=2, count=11, dtype=torch.float32):
    pools = [randn(30, 16, 2, 32, seed=seed, dtype=dtype) for seed in range(2)]
    q = randn(batch, heads, queries, 32, dtype=dtype)
    return q, *pools, randint(0, 30, batch, count, dtype=torch.int32), randint(1, 16 * count, batch)


@pytest.mark.sampled
@pytest.mark.parametrize(("queries", "heads"), [(1, 2), (1, 4), (1, 16), (3, 2), (50, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_paged_attention_is_one_dispatch(queries, heads, dtype):
    assert categories(check(paged, *pages(queries, heads, dtype=dtype))) == ["attention"]


@pytest.mark.sampled
@pytest.mark.parametrize("queries", [1, 20])
def test_paged_attention_on_a_gpu(gpu, queries):
    found = categories(check_on(gpu, paged, *pages(queries, dtype=BF16)))
    assert found[1:] == ["attention"]  # The first checks the table.


def test_any_batch_and_any_number_of_pages():
    shapes = {0: Dim.DYNAMIC}, None, None, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}
    module = tilecast.compile(as_module(paged), pages(1), dynamic_shapes=(shapes,))
    assert categories(module) == ["attention"]
    for batch, count in (1, 1), (5, 19):
        assert_same(module(*pages(1, batch=batch, count=count)), paged(*pages(1, batch=batch, count=count)))


def test_one_query_meets_masked_rows_and_gives_its_sums():
    def function(q, pool, table, bias):
        scores = q @ pool[table].flatten(1, 2).mT + bias
        return scores.softmax(-1) @ pool[table].flatten(1, 2), scores.logsumexp(-1)

    bias = randn(4, 1, 150)
    bias[0] = -math.inf
    bias[1, 0, :140] = -math.inf
    bias[2, 0, 7] = math.nan
    assert categories(check(function, randn(4, 1, 21), randn(9, 5, 21), randint(0, 9, 4, 30), bias)) == ["attention"]


def test_a_page_outside_the_pool_is_refused():
    *others, table, lengths = pages(1)
    with pytest.raises(tilecast.InputError, match="index 30 is out of range"):
        tilecast.compile(as_module(paged), (*others, table, lengths))(*others, table.fill_(30), lengths)


class Experts(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.weights = nn.Parameter(randn(6, 64, 96, dtype=dtype))

    def forward(self, x, ids):
        return (x @ self.weights[ids]).relu()


SHAPES = [(5, 1, 64), (5, 20, 64), (7, 64)]


@pytest.mark.parametrize("shape", SHAPES)
def test_experts_are_read_where_they_lie(shape):
    arguments = randn(*shape), randint(-6, 6, 5)
    module = check(Experts(), *arguments)
    assert len(module.dispatches) == 1
    assert module.weight_bytes == 6 * 64 * 96 * 4
    assert len(check(lambda x, ids, w: x @ w[ids], *arguments, randn(6, 64, 96)).dispatches) == 1


def test_rounded_experts_are_not_copied_either():
    module = check(Experts(), randn(5, 20, 64), randint(0, 6, 5), precision="bf16", tolerance=2e-2)
    assert "gather" not in categories(module)
    assert module.weight_bytes == 6 * 64 * 96 * 2


@pytest.mark.sampled
@pytest.mark.parametrize("shape", SHAPES)
def test_experts_on_a_gpu(gpu, shape):
    module = check_on(gpu, Experts(BF16), randn(*shape, dtype=BF16), randint(-6, 6, 5))
    assert len(module.dispatches) == 2  # One checks the indices.


@pytest.mark.parametrize("options", [{}, {"target": "sm_90a", "device": "emulator"}], ids=str)
@pytest.mark.parametrize("shape", SHAPES[:2])
def test_experts_take_int4_weights(options, shape):
    net = Experts()
    arguments = randn(*shape), randint(0, 6, 5)
    module = tilecast.compile(net, arguments, precision="int4-weights", **options)
    assert module.weight_bytes == 6 * 64 * 96 * 4.5 / 8
    assert relative_error(module(*arguments), net(*arguments).detach()) < 0.1


def test_pages_of_the_deepest_heads_fit_a_threads_memory():
    def function(q, keys, values, table):
        return (q @ keys[table].flatten(1, 2).mT / 32).softmax(-1) @ values[table].flatten(1, 2)

    pools = (randn(5, 8, 1024, seed=seed) for seed in range(2))
    module = check(function, randn(1, 4, 1024), *pools, randint(0, 5, 1, 3), target="x86-64-v2")
    assert categories(module) == ["attention"]
