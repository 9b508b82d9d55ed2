"""Seeded random programs of exact operations, on NaNs, extreme integers and odd shapes, against eager PyTorch."""

import math
import random

import pytest
import torch
from support import SEEDS, as_module, assert_same, fenced

import tilecast

DTYPES = [
    torch.int8,
    torch.uint8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
]


def extreme(rng, shape, dtype):
    if dtype.is_floating_point:
        special = [math.nan, math.inf, -math.inf, -0.0, 0.5, -2.5, torch.finfo(dtype).tiny]
    else:
        special = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, torch.iinfo(dtype).max // 2 + 1, 0]
    values = [rng.choice(special) if rng.random() < 0.15 else rng.randrange(9) for _ in range(math.prod(shape))]
    return torch.tensor(values, dtype=dtype).reshape(shape)


def random_step(rng, x):
    """A function that gives the same bits in any order of evaluation."""
    other = extreme(rng, x.shape[-1:], x.dtype)
    dtype = rng.choice(DTYPES)
    steps = [
        lambda x: x.maximum(other),
        lambda x: torch.where(x < other, x, other - x),
        lambda x: (x == x).to(dtype) + (x >= other).to(dtype),
        lambda x: x.neg().abs(),
        lambda x: x.unsqueeze(-1).expand(*x.shape, 2).flatten(-2) if x.ndim else x[None],
    ]
    if x.is_floating_point():
        steps += [torch.round, torch.floor, lambda x: x * 2, lambda x: x.nan_to_num(0, 0, 0).clamp(0, 100).to(dtype)]
        steps.append(lambda x: x.to(dtype if dtype.is_floating_point else torch.float32))
    else:
        steps += [
            lambda x: x * other + x,
            lambda x: x ^ other >> 1,
            lambda x: x % 7 + x // 3,
            lambda x: x.to(dtype if dtype != torch.bfloat16 else torch.float64),
        ]
    if not x.ndim:
        return rng.choice(steps)
    d = rng.randrange(x.ndim)
    n = x.shape[d]
    start = rng.randrange(3)
    steps += [
        lambda x: x.transpose(d, -1).flip(0),
        lambda x: x.movedim(d, 0)[start::2],
        lambda x: torch.cat([x, x.flip(d)], d),
        lambda x: x.sort(stable=True, dim=d, descending=start == 1)[start % 2],
        lambda x: x.flatten()[(x > 3).flatten()].flip(0).ne(4).cumsum(0).sum() + x.ne(0),
        lambda x: torch.cond(
            (x > 4).sum() % 2 == 0, lambda v: v.flip(d).contiguous(), lambda v: v.maximum(other).contiguous(), (x,)
        ),
        lambda x: torch.while_loop(
            lambda i, v: i < start,
            lambda i, v: (i + 1, (v.roll(1, d) - other).contiguous()),
            (torch.tensor(0), x.contiguous()),
        )[1],
    ]
    if not x.is_floating_point():
        steps += [lambda x: x.sum(d), lambda x: x.cumsum(d), lambda x: x.prod(d, keepdim=True)]
    if n:
        ids = torch.tensor(rng.sample(range(n), min(n, 3)))
        count = rng.randint(1, min(n, 5))
        steps += [lambda x: x.amax(d), lambda x: x.argmin(d), lambda x: x.topk(count, d)[0]]
        steps += [lambda x: x.index_copy(d, ids, x.index_select(d, ids.flip(0))), lambda x: x.index_select(d, ids)]
    return rng.choice(steps)


def check_program(seed, **options):
    rng = random.Random(seed)
    shape = [rng.choice([0, 1, 1, 2, 3, 7, 17, 17, 33, 150]) for _ in range(rng.randrange(4))]
    dtype = rng.choice(DTYPES)
    shape[:-1] = [min(extent, 7) for extent in shape[:-1]]
    values = [extreme(rng, shape, dtype)]
    steps = []
    with torch.compiler.set_stance("force_eager"):
        for _ in range(6):
            source = rng.randrange(max(len(values) - 2, 0), len(values))
            steps.append((random_step(rng, values[source]), source))
            values.append(steps[-1][0](values[source]))

    def program(x):
        made = [x]
        for function, source in steps:
            made.append(function(made[source]))
        return made[-3:]

    try:
        exported = torch.export.export(as_module(program), (values[0],))
    except Exception:
        pytest.skip("torch cannot export this program")
    module = tilecast.compile(exported, **options)
    for x in values[0], extreme(rng, shape, dtype):
        with torch.compiler.set_stance("force_eager"):
            assert_same(module(fenced(x)), program(x), tolerance=1e-300)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_program(seed):
    check_program(seed)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(SEEDS // 10))
def test_program_on_a_gpu(seed, two_gpus):
    check_program(seed, **two_gpus)
