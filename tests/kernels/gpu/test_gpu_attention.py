"""Flash attention on GPUs."""

import math
from functools import partial

import pytest
import torch
from support import as_module, assert_same, categories, randint, randn
from support.gpu import BF16, F16, assert_fits_the_chip, check_on, check_variants, one_of_each
from torch.nn.functional import scaled_dot_product_attention as attention

import tilecast

causal = partial(attention, is_causal=True)


def operands(queries, keys, depth, heads=2, columns=None, dtype=BF16):
    shapes = (queries, depth), (keys, depth), (keys, columns or depth)
    return [randn(1, heads, *shape, seed=n, dtype=dtype) for n, shape in enumerate(shapes)]


@pytest.mark.sampled
def test_every_chip_attends(every_gpu):
    assert categories(check_on(every_gpu, attention, *operands(70, 150, 64))) == ["attention"]


@pytest.mark.parametrize(
    ("depth", "columns", "dtype"), [(128, 128, F16), (80, 24, BF16), (20, 20, BF16), (40, 64, torch.float32)], ids=str
)
@pytest.mark.sampled
def test_heads_of_any_size(depth, columns, dtype, gpu):
    assert categories(check_on(gpu, attention, *operands(33, 77, depth, columns=columns, dtype=dtype))) == ["attention"]


@pytest.mark.sampled
def test_a_head_too_deep_for_shared_memory_is_left_unfused(gpu):
    assert "attention" not in categories(check_on(gpu, attention, *operands(20, 24, 512, heads=1)))


@pytest.mark.sampled
def test_a_causal_mask_skips_blocks(gpu):
    (dispatch,) = check_on(gpu, causal, *operands(300, 300, 64, heads=1)).dispatches
    assert "skipped" in dispatch.reasons[1]


@pytest.mark.sampled
def test_causal_jobs_in_pairs(nvidia, monkeypatch):
    monkeypatch.setattr("tilecast.kernels.gpu.attention.FEWEST_PAIRED", 0)
    check_on(nvidia, causal, *operands(290, 290, 32, heads=11))


@pytest.mark.sampled
def test_every_shape_of_block(nvidia):
    def pick(kernel):
        return one_of_each(kernel.candidates, "block_queries", "takes_turns")

    check_variants(nvidia, attention, operands(200, 300, 64, heads=7), pick)


def test_grouped_heads(gpu):
    query = operands(40, 50, 32, heads=6)[0]
    _, key, value = operands(40, 50, 32)
    check_on(gpu, partial(attention, enable_gqa=True), query, key, value)


@pytest.mark.sampled
def test_masks_from_memory_and_rows_with_no_key(gpu):
    keep = randint(0, 2, 40, 150, dtype=torch.bool)
    keep[3] = keep[7, :140] = False
    check_on(gpu, attention, *operands(40, 150, 32), keep)
    bias = randn(40, 150).masked_fill(~keep, torch.finfo(torch.float32).min)
    check_on(gpu, attention, *operands(40, 150, 32, dtype=torch.float32), bias)


@pytest.mark.sampled
def test_nan_reaches_only_its_own_row(gpu):
    query, key, value = operands(20, 30, 32, dtype=torch.float32)
    query[0, 1, 5, 2] = math.nan
    check_on(gpu, lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, query, key, value)


@pytest.mark.sampled
def test_dynamic_lengths(gpu):
    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    sizes = (({2: queries}, {2: keys}, {2: keys}),)
    module = tilecast.compile(as_module(causal), tuple(operands(5, 7, 64)), dynamic_shapes=sizes, **gpu)
    assert_fits_the_chip(module)
    for lengths in ((1, 1), (130, 130), (40, 200)):
        assert_same(module(*operands(*lengths, 64)), causal(*operands(*lengths, 64)))
