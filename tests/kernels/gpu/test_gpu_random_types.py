"""Seeded random programs of every type, on each GPU beside the CPU. They find the instructions that LLVM seldom picks.

Values are small multiples of a half, or special, so that arithmetic is exact and even the signs of zeros must agree.
"""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import SEEDS, as_module
from support.gpu import assemble, kernels

import tilecast
from tilecast.targets.gpu import GPUS

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
TYPES = [torch.bool, *INTEGERS, *FLOATS]


def values(rng, shape, dtype):
    if dtype.is_floating_point:
        pool = [0.0, -0.0, *(n / 2 for n in range(-6, 7))]
        pool += rng.choice([[], [], [math.inf, -math.inf, math.nan]])
    elif dtype is torch.bool:
        pool = [0, 1]
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        pool = [*range(max(low, -3), 4), low, high, *(rng.randint(low, high) >> rng.randrange(40) for _ in range(9))]
    return torch.tensor(rng.choices(pool, k=math.prod(shape)), dtype=dtype).view(shape)


def cast(x, dtype):
    """Within the range in which a cast is defined, and later arithmetic exact."""
    if x.is_floating_point() and not dtype.is_floating_point:
        return x.nan_to_num(0, 3, 3).clamp(0 if dtype is torch.uint8 else -100, 100).to(dtype)
    return (x % 7 if dtype.is_floating_point and x.dtype in INTEGERS else x).to(dtype)


def random_step(rng, dtype):
    """A function of two tensors of this type. It keeps their shape."""
    k = rng.choice([1, 2, 3, 5, 7])
    axis = rng.randrange(2)
    other = rng.choice(TYPES)

    def nonzero(y):
        return torch.where(y == 0, k, y)

    def places(x, y):
        return cast(y, torch.int64) % x.shape[1]

    steps = [
        *[lambda x, y: cast(x, other)] * 4,
        lambda x, y: x == y,
        lambda x, y: x < y,
        lambda x, y: x >= k,
        lambda x, y: torch.where(x > y, x, torch.zeros_like(y)),
        lambda x, y: x.flip(axis),
        lambda x, y: x.roll(k, 1),
        lambda x, y: F.pad(x, (k, 0))[:, : x.shape[1]],
        lambda x, y: torch.cat([x, y], 1)[:, ::2],
        lambda x, y: x[:, :1].expand_as(y),
        lambda x, y: x.tril(k - 2),
        lambda x, y: x.gather(1, places(x, y)),
        lambda x, y: x.scatter(1, places(x, y)[:, :1], y),
        lambda x, y: x.scatter_add(1, places(x, y), y),
        lambda x, y: x.sort(dim=1, stable=True)[k % 2],
        lambda x, y: x.cumsum(axis, dtype=None if dtype is torch.bool else dtype),
        lambda x, y: x.sum(axis, keepdim=True, dtype=None if dtype is torch.bool else dtype).expand_as(y),
        lambda x, y: (x.any if k % 2 else x.all)(axis, keepdim=True).expand_as(y),
    ]
    if dtype is not torch.bool:
        steps += [
            torch.add,
            torch.sub,
            torch.mul,
            lambda x, y: x * y + x,
            lambda x, y: 0 - x,
            lambda x, y: -x,
            lambda x, y: x * k + 1,
            lambda x, y: x.abs(),
            lambda x, y: x.sign(),
            lambda x, y: (x - y).abs(),
            lambda x, y: x.clamp(k % 2, k + 1) + 0,
            lambda x, y: x.maximum(y).minimum(x + 1) + 0,
            lambda x, y: x.amax(1, keepdim=True) + (y + 0),
            lambda x, y: x.argmin(1, keepdim=True).expand_as(y),
            lambda x, y: (x * y).sum(1, keepdim=True, dtype=dtype).expand_as(y),
            lambda x, y: x + torch.arange(x.shape[1]).remainder(5).to(dtype),
        ]
    if dtype in FLOATS:
        steps += [
            lambda x, y: [torch.floor, torch.ceil, torch.trunc, torch.round][k % 4](x),
            lambda x, y: x / 2,
            lambda x, y: x.copysign(y.nan_to_num()),
            lambda x, y: x.isnan() | y.isinf(),
            lambda x, y: x.fmod(k),
            lambda x, y: x.clamp(0, 1) + 0,
        ]
    else:
        steps += [torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor, lambda x, y: ~x & y]
    if dtype in INTEGERS:
        steps += [
            lambda x, y: x // nonzero(y),
            lambda x, y: x % nonzero(y),
            lambda x, y: x.div(k, rounding_mode="trunc"),
            lambda x, y: x.fmod(k),
            lambda x, y: x << (y & 7),
            lambda x, y: x >> (y & 7),
            lambda x, y: (x << k) | (y >> 8 - k),
            lambda x, y: (x >> k).clamp(0, 127 + 128 * (dtype is not torch.int8)).to(torch.uint8),
            lambda x, y: ((x.long() + y) >> 1).to(dtype),
            lambda x, y: (x.int() + y.int()).clamp(-128, 127).to(torch.int8),
            lambda x, y: (x.int() * y.int()).sum(1, keepdim=True, dtype=torch.int32).expand_as(y),
            lambda x, y: x.cumprod(1, dtype=dtype),
            lambda x, y: x.to(FLOATS[2 + k % 2]) > y,
        ]
    return rng.choice(steps)


def random_program(rng, inputs):
    known = list(inputs)
    steps = []
    for _ in range(7):
        first = rng.choice([len(known) - 1, rng.randrange(len(known))])
        second = rng.choice([n for n, x in enumerate(known) if x.dtype is known[first].dtype])
        steps.append((random_step(rng, known[first].dtype), first, second))
        known.append(steps[-1][0](known[first], known[second]))

    def program(*tensors):
        results = list(tensors)
        for step, first, second in steps:
            results.append(step(results[first], results[second]))
        used = {n for _, *operands in steps for n in operands}
        return [x for n, x in enumerate(results) if n not in used]

    return program


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if expected.is_floating_point():
        assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.parametrize("seed", range(SEEDS // 4))
@pytest.mark.sampled
def test_random_program_of_any_types(seed):
    rng = random.Random(seed)
    columns = rng.choice([2, 3, 4, 8, 16, 37, 72])
    types = [rng.choice(TYPES)] * 2 + [rng.choice(TYPES)]
    is_dynamic = seed % 3 == 0
    rows = (5, 0, 1, 70) if is_dynamic else (rng.choice([1, 4, 33]),)
    calls = [[values(rng, (count, columns), dtype) for dtype in types] for count in rows]
    sizes = (({0: torch.export.Dim("rows")},) * 3,) if is_dynamic else None
    exported = torch.export.export(as_module(random_program(rng, calls[0])), tuple(calls[0]), dynamic_shapes=sizes)
    reference = tilecast.compile(exported)
    for chip in rng.sample(list(GPUS), 3):
        module = tilecast.compile(exported, target=chip, device="emulator")
        for inputs in calls:
            for actual, expected in zip(module(*inputs), reference(*inputs), strict=True):
                assert_identical(actual, expected)
        if GPUS[chip].backend == "nvidia":
            for code in kernels(module):
                assemble(code.assembly.decode(), chip)
