"""Seeded random StableHLO against JAX, on the values where types end: casts, integer corners and rounding.

Every step has one right answer, so results must be equal.
"""

import random
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from support import SEEDS

import tilecast

jax.config.update("jax_enable_x64", True)
FLOATS = [jnp.float32, jnp.float64, jnp.float16, jnp.bfloat16]
INTEGERS = [jnp.int8, jnp.int16, jnp.int32, jnp.int64, jnp.uint8, jnp.uint16, jnp.uint32, jnp.uint64]
SMALL_TYPES = [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4, jnp.uint4]
LENGTH = 48


def corners(dtype):
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)
        near = [info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, info.bits, info.bits - 1]
        return np.array([*near, 0, 1, 2, 3, 7, *([-1, -2, -7] if info.min else [])], dtype)
    sizes = [0, 0.3, 0.5, 0.49999997, 1, 1.5, 2.5, 7.5, 127.5, 255.9, 256, 460, 65504, 65520, 2**23 + 1, np.inf]
    sizes += [2.0**31, 2.0**31 - 0.5, 2.0**32, 2.0**63, 2.0**64, 1e30]
    with np.errstate(over="ignore"):
        return np.array([np.nan, *sizes, *(-float(size) for size in sizes)]).astype(dtype)


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def random_step(rng, x):
    """A function of `x` and of another value of its type."""
    to = rng.choice([*FLOATS, *INTEGERS, jnp.bool])
    small = rng.choice(SMALL_TYPES)
    shared = [
        *[lambda a, b: a.astype(to)] * 4,
        lambda a, b: a.astype(small).astype(a.dtype),
        lambda a, b: jnp.where(a < b, a, b[::-1]),
        lambda a, b: a >= b,
        lambda a, b: a != b,
        lambda a, b: jnp.sort(a) == jnp.sort(b),
        lambda a, b: a.at[b.astype(jnp.int64)].get(mode="clip"),
        lambda a, b: a + jnp.argmax(b).astype(a.dtype),
        *(lax.max, lax.min, jnp.add, jnp.multiply, lax.sub, lax.div, lax.rem),
    ]
    unary = [lax.neg, lax.abs, lax.sign]
    if is_float(x):
        unary += [lax.floor, lax.ceil, lax.round, jnp.rint, jnp.trunc, lax.is_finite, lax.cummax]
        bits = rng.choice([(5, 10), (8, 7), (4, 3)])
        unary.append(lambda a: lax.reduce_precision(a, *bits))
    else:
        shared += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, jnp.floor_divide, jnp.mod]
        shared += [lax.bitwise_xor, lax.bitwise_and, jnp.power, lambda a, b: a - lax.dot(a, b)]
        unary += [lax.clz, lax.population_count, lax.bitwise_not, lax.cumsum, lax.cumprod, lambda a: a**3]
    return rng.choice([*shared, *(lambda a, b, function=function: function(a) for function in unary)])


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_saturate_in_every_integer_type(dtype):
    convert = jax.jit(lambda x: [x.astype(to) for to in (*INTEGERS, jnp.int4, jnp.uint4)])
    x = corners(dtype)
    for actual, expected in zip(tilecast.compile(export.export(convert)(x))(x), convert(x), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4])
def test_bits_of_the_smallest_integers(dtype):
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    function = jax.jit(lambda a, b: [lax.clz(a), *(shift(a, b) for shift in shifts)])
    pair = [x.astype(dtype) for x in np.mgrid[:16, :16]]
    for actual, expected in zip(tilecast.compile(export.export(function)(*pair))(*pair), function(*pair), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("seed", range(SEEDS // 4))
@pytest.mark.sampled
def test_random_program(seed):
    rng = random.Random(seed)
    dtypes = rng.choice(FLOATS), rng.choice(INTEGERS)
    inputs = [np.array(rng.choices(corners(dtype), k=LENGTH), dtype) for dtype in dtypes * 2]
    values = list(map(jnp.asarray, inputs))
    steps = []
    while len(steps) < 16:
        first = rng.randrange(len(values))
        second = rng.choice([n for n, x in enumerate(values) if x.dtype == values[first].dtype])
        step = random_step(rng, values[first])
        with suppress(TypeError):  # It is not for this type.
            values.append(step(values[first], values[second]))
            steps.append((step, first, second))

    def program(*given):
        made = list(given)
        for step, first, second in steps:
            made.append(step(made[first], made[second]))
        return made

    exported = export.export(jax.jit(program))(*inputs)
    print(exported.mlir_module())  # It shows if the test fails.
    for n, (actual, expected) in enumerate(zip(tilecast.compile(exported)(*inputs), values, strict=True)):
        wide = np.float64 if is_float(expected) else expected.dtype
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(actual.astype(wide), np.asarray(expected).astype(wide), f"value {n}")
