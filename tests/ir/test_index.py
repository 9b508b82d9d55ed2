"""The index algebra against Python's own integers."""

import itertools
import random

import pytest

from tilecast.ir.expr import FALSE, ONE, TRUE, axis, const, index, lane, size
from tilecast.ir.expr.rewrite import substitute, walk
from tilecast.ir.expr.scalar import maximum, minimum

N = size("n")
M = size("m")
AXES = {"i": axis("i", 6), "j": axis("j", N), "k": axis("k", N * M), "l": axis("l", 4)}


def random_formula(rng, depth):
    if depth == 0:
        return rng.choice([*AXES, *AXES, "n", "m", f"c({rng.randint(-9, 9)})"])
    a, b = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    d, e = (rng.choice(["2", "3", "4", "6", "12", "n", "m", "(2*n)", "(n*m)", "(n+1)"]) for _ in range(2))
    return rng.choice(
        [
            f"({a} + {b})",
            f"({a} - {b})",
            f"({a} * {d} + {b})",
            f"({a} // {d})",
            f"({a} % {d})",
            f"({a} // {d} % {e} * {d} + {a} % {d})",
            f"({a} // {d} * {d} + {a} % {d} + {b})",
            f"min({a}, {b})",
            f"max({a}, {b})",
        ]
    )


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(20))
def test_simplification_keeps_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(25):
        text, other = random_formula(rng, 3), random_formula(rng, 1)
        symbolic = {**AXES, "n": N, "m": M, "c": const, "min": minimum, "max": maximum}
        value, threshold = eval(text, symbolic), eval(other, symbolic)
        for _ in range(8):
            n, m = rng.randint(1, 5), rng.randint(1, 5)
            point = {
                "n": n,
                "m": m,
                "i": rng.randrange(6),
                "j": rng.randrange(n),
                "k": rng.randrange(n * m),
                "l": rng.randrange(4),
            }
            bindings = {symbolic[name]: number for name, number in point.items()}
            expected, limit = (eval(t, point | {"c": int}) for t in (text, other))
            assert substitute(value, bindings).value == expected, (text, point)
            assert value.low <= expected <= value.high, (text, point)
            assert substitute(value < threshold, bindings).value == (expected < limit), (text, other, point)
            assert substitute(value.eq(threshold), bindings).value == (expected == limit), (text, other, point)


def test_equal_indices_are_one_object():
    i = AXES["i"]
    assert (i + 1) * 4 - 4 is 4 * i
    assert (N + 1) * (N - 1) is N * N - 1


@pytest.mark.parametrize("shape", [(3, 4, 5), (N, M, 8), (2, N, M), (N, 12, M, 32)])
def test_a_reshape_and_its_inverse_cancel(shape):
    axes = [axis(f"a{n}", extent) for n, extent in enumerate(shape)]
    assert index.unravel(index.ravel(axes, shape), shape) == axes
    flat = axis("flat", index.product(shape))
    assert index.ravel(index.unravel(flat, shape), shape) is flat


def test_bounds_decide_comparisons_under_dynamic_sizes():
    assert (AXES["j"] < N) is TRUE
    assert (AXES["k"] // N >= M) is FALSE
    assert minimum(AXES["j"], N - 1) is AXES["j"]


def test_a_mask_that_holds_for_whole_vectors_has_no_lane():
    position = 16 * axis("v", 4) + lane(16)
    assert lane(16) not in (position < 32).free
    assert lane(16) not in (position // 32).free
    assert index.stride(position % 32, lane(16)) is ONE


def test_deep_expressions_need_no_recursion():
    from tilecast.support.dtypes import F32

    value = AXES["i"].to(F32)
    for _ in itertools.repeat(None, 20_000):
        value = value * value
    assert len(walk(value)) == 20_002
    assert substitute(value, {AXES["i"]: 1}).value == 1
