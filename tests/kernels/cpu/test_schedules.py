"""Every schedule that the tuner may choose gives the right result."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import as_module, assert_same, fenced, randn

from tilecast.compiler.options import Options
from tilecast.compiler.pipeline import compiling
from tilecast.targets.cpu import host_cpu

WEIGHTS = randn(1300, 100) / 30
FILTERS = randn(40, 32, 3, 3) / 20
CASES = {
    "matmul": (lambda x: (x @ WEIGHTS).relu(), randn(301, 1300)),
    "convolution": (lambda x: F.conv2d(x, FILTERS, None, 2, 1), randn(1, 32, 19, 21)),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), randn(2, 333, 24)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_every_candidate(name):
    function, x = CASES[name]
    with compiling(as_module(function), [(x,), None, None], Options(host_cpu(), 2)) as compilation, torch.no_grad():
        for number in itertools.count():
            module, dispatches = compilation.build(
                lambda kernel, n=number: kernel.candidates[n % len(kernel.candidates)]
            )
            assert_same(module(fenced(x)), function(x))
            if number + 1 == max(len(dispatch.kernel.candidates) for dispatch in dispatches):
                break
    assert number > 4
