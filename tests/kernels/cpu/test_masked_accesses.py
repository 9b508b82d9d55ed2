"""Windows that hang over an edge, in types and strides whose vectors span several registers."""

import random

import pytest
import torch
from support import check, randn
from torch.nn import functional


def random_windows(rng):
    """Rows are short, so that a vector's masks are partly constant, and depend on the row too."""
    width, step = rng.randint(1, 9), rng.randint(1, 3)
    window = (rng.randint(1, 3), rng.randint(1, 4))
    pads = [rng.randint(0, 4) for _ in range(4)]

    def function(x):
        padded = functional.pad(x[..., :width], pads)
        if padded.shape[-1] < window[1]:
            return padded[..., ::step] * 2
        return padded[..., ::step] * 2, padded.unfold(1, window[0], 1).unfold(2, window[1], step).sum((-1, -2))

    return function


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.float32])
def test_lanes_past_an_edge_are_not_read(dtype, target):
    functions = [random_windows(random.Random(seed)) for seed in range(16)]
    check(lambda x: [function(x) for function in functions], (100 * randn(2, 4, 9)).to(dtype), target=target)


def test_a_pool_over_the_edges_of_a_small_volume(target):
    check(lambda x: functional.avg_pool3d(x, 2, 1, 1), randn(1, 2, 4, 4, 4, dtype=torch.float64), target=target)
