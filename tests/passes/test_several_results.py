"""One dispatch stores several tensors."""

import math

import pytest
import torch
from support import as_module, assert_same, categories, check, randn
from support.gpu import check_on
from torch.export import Dim

import tilecast


def adam(p, g, m, v):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    return p - 1e-3 * m / (v.abs().sqrt() + 1e-8), m, v


def add_and_norm(x, residual, weight):
    total = x + residual
    return total, *torch.native_layer_norm(total, weight.shape, weight, None, 1e-5)


def add_and_rms_norm_in_bf16(x, residual, weight):
    total = x + residual
    return torch.rms_norm(total, weight.shape, weight).bfloat16(), total.flatten(), total > 0


def by_columns(x, residual, weight):
    mean = x.mean((0, 1))
    return (x - mean) * weight, mean


def inputs(function, *shape):
    tensors = [randn(*shape, seed=seed) for seed in range(4)]
    return tensors if function is adam else [*tensors[:2], randn(shape[-1])]


JOINED = [adam, add_and_norm, add_and_rms_norm_in_bf16, by_columns]


@pytest.mark.parametrize("function", JOINED)
@pytest.mark.parametrize("shape", [(3, 5, 77), (1, 40, 3)])
def test_one_dispatch(function, shape):
    assert len(check(function, *inputs(function, *shape)).dispatches) == 1


@pytest.mark.parametrize("function", JOINED)
def test_one_dispatch_on_a_gpu(function, two_gpus):
    assert len(check_on(two_gpus, function, *inputs(function, 3, 5, 1100)).dispatches) == 1


def test_dynamic_sizes():
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},) * 2 + (None,)
    module = tilecast.compile(as_module(add_and_norm), tuple(inputs(add_and_norm, 3, 4, 40)), dynamic_shapes=(shapes,))
    assert len(module.dispatches) == 1
    for shape in (2, 9, 40), (33, 2, 40):
        assert_same(module(*inputs(add_and_norm, *shape)), add_and_norm(*inputs(add_and_norm, *shape)))


def test_what_another_dispatch_needs_first_stays_apart():
    def function(x, w):
        y = x.sin()
        return y + y @ w, y.cos() * y.flip(0)

    check(function, randn(20, 20), randn(20, 20, seed=1))


@pytest.mark.parametrize("last", [lambda t, h: t * h.flip(0), lambda t, h: t + torch.layer_norm(h, [128])])
def test_a_dispatch_never_reads_its_own_results(last):
    def function(x, residual):
        t = x + residual
        h = torch.nn.functional.gelu(t)
        return t, h, last(t, h)

    check(function, randn(128, 128), randn(128, 128, seed=1))


def test_sizes_from_data():
    def function(x):
        kept = x[x > 0].exp()
        return kept, kept * 2, kept.long()

    check(function, randn(300))


def with_sums(q, k, v):
    scores = (q @ k.mT / 8).masked_fill(
        torch.ones(q.shape[-2], k.shape[-2]).triu(-2).bool().logical_not().flip(1), -math.inf
    )
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def flash(q, k, v):
    return tuple(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True))


@pytest.mark.parametrize("function", [with_sums, flash])
def test_attention_stores_its_log_sum_exp(function):
    module = check(function, randn(2, 3, 37, 32), randn(2, 3, 150, 32), randn(2, 3, 150, 32, seed=1))
    assert categories(module) == ["attention"]


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_attention_stores_its_log_sum_exp_on_a_gpu(gpu, dtype):
    module = check_on(gpu, flash, *(randn(1, 2, 70, 32, seed=seed, dtype=dtype) for seed in range(3)), tolerance=2e-3)
    assert categories(module) == ["attention"]


def test_values_that_depend_on_the_sums_leave_attention_apart():
    def function(q, k, v):
        scores = q @ k.mT
        return scores.softmax(-1) @ (v * scores.logsumexp(-1, keepdim=True))

    check(function, *(randn(2, 20, 16, seed=seed) for seed in range(3)))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "function",
    [
        lambda s, v: (s.softmax(-1) @ v, s[:, :10].logsumexp(-1)),
        lambda s, v: (s.softmax(-1) @ v, 2 * s.logsumexp(-1)[:1]),
        lambda s, v: (s.softmax(-1)[:, :10] @ v, s.logsumexp(-1)),
        lambda s, v: (s.softmax(-1) @ v, s.logsumexp(-2)),
    ],
)
def test_sums_of_other_rows_than_the_attentions(function, two_gpus):
    """In the emulator, since it notices a store out of bounds."""
    check(lambda q, k, v: function(q @ k.mT, v), *(randn(2, 20, 16, seed=seed) for seed in range(3)), **two_gpus)


def test_two_attentions_that_need_each_others_sums():
    def function(q, p, k, v):
        first, second = q @ k.mT, p @ k.mT
        a, b = first.logsumexp(-1), second.logsumexp(-1)
        return first.softmax(-1) @ (v * b[..., None]), second.softmax(-1) @ (v * a[..., None]), a, b

    check(function, *(randn(2, 20, 16, seed=seed) for seed in range(4)))
