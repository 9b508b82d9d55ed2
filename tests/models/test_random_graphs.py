"""Seeded random programs against eager PyTorch. They exercise fusion, layouts and the arena together."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import SEEDS, as_module, assert_same, fenced, randn

import tilecast


def random_step(rng, x):
    """A function of one tensor that has the shape of `x`. Dimension 0 is left alone, so that it can be dynamic."""
    d, e = rng.randrange(1, x.ndim), rng.randrange(1, x.ndim)
    n = x.shape[d]
    width = rng.choice([1, 5, 16, 40])
    order = [0, *rng.sample(range(1, x.ndim), x.ndim - 1)]
    factor = rng.choice([f for f in range(1, n + 1) if n % f == 0])
    weight = randn(width, x.shape[-1]) / x.shape[-1] ** 0.5
    row = randn(x.shape[-1])
    ids = torch.tensor(rng.choices(range(n), k=3))
    start = rng.randrange(n)
    stride = rng.randint(1, 3)
    steps = [
        torch.tanh,
        F.gelu,
        lambda x: x * row + 0.5,
        lambda x: x.permute(order),
        lambda x: x.transpose(d, e).flatten(1).view(x.shape[0], *x.shape[1:]),
        lambda x: x.movedim(d, -1)[..., start::stride],
        lambda x: x.flip(d),
        lambda x: x.index_select(d, ids),
        lambda x: torch.cat([x, x.sigmoid()], d),
        lambda x: F.pad(x, (1, 2), value=float(stride - 1)),
        lambda x: x.softmax(d),
        lambda x: x - x.mean((d, e) if d != e else d, keepdim=True) / 2,
        lambda x: x.amax(d, keepdim=True),
        lambda x: x.cumsum(d) / n,
        lambda x: F.rms_norm(x, x.shape[-1:], eps=0.1),
        lambda x: F.linear(x, weight),
        lambda x: F.linear(x, weight).relu(),
    ]
    if x.ndim < 5:
        steps.append(lambda x: x.unflatten(d, (factor, n // factor)))
    if x.ndim > 2:
        steps += [lambda x: x.flatten(-2), lambda x: x.mean(d), lambda x: x @ x.mT / x.shape[-1]]
        steps.append(lambda x: F.scaled_dot_product_attention(x, x.cos(), x))
    if x.ndim == 4:
        groups = rng.choice([1, 1, x.shape[1]])
        kernel = randn(width if groups == 1 else groups, x.shape[1] // groups, 3, 3) / (9 * x.shape[1]) ** 0.5
        steps += [lambda x: F.conv2d(x, kernel, None, stride, 1, 1, groups)] * 5 + [lambda x: F.max_pool2d(x, 3, 2, 1)]
    return rng.choice(steps)


def random_program(rng, x):
    values = [x]
    steps = []
    while len(steps) < 10:
        source = max(rng.randrange(len(values)), len(values) - rng.choice([1, 1, 1, 4]))
        twins = [n for n, value in enumerate(values) if value.shape == values[source].shape and n != source]
        if twins and rng.random() < 0.4:
            step = (rng.choice([torch.add, torch.maximum, lambda a, b: a * b.sigmoid()]), source, rng.choice(twins))
        else:
            step = (random_step(rng, values[source]), source)
        if (value := step[0](*(values[n] for n in step[1:]))).numel() < 200_000:
            steps.append(step)
            values.append(value)
    extra = rng.randrange(len(values))

    def program(x):
        values = [x]
        for function, *sources in steps:
            values.append(function(*(values[n] for n in sources)))
        return values[-1], values[extra]

    return program


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.sampled
def test_random_program(seed):
    check_random_program(seed)


@pytest.mark.parametrize("seed", range(SEEDS // 10))
@pytest.mark.sampled
def test_random_program_on_a_gpu(seed, gpu):
    check_random_program(seed, **gpu)


def check_random_program(seed, **options):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 6, 17, 32]) for _ in range(rng.choice([1, 2, 3, 3]))]
    x = randn(2, *shape)
    is_dynamic = seed % 3 == 0
    program = random_program(rng, x)
    dynamic_shapes = (({0: torch.export.Dim.DYNAMIC},),) if is_dynamic else None
    module = tilecast.compile(as_module(program), (x,), dynamic_shapes=dynamic_shapes, **options)
    for batch in (1, 2, 5) if is_dynamic else (2,):
        x = randn(batch, *shape)
        assert_same(module(fenced(x)), program(x), tolerance=1e-4)
