"""Draws from distributions, made of the uniform numbers of `random`.

A method that rejects some candidates makes a fixed number of them for every element, and takes the first that it
accepts. The number is such that all are rejected less than once in 10^9.
"""

import math
from collections.abc import Callable, Sequence

from tilecast.ir.expr import Expr, Size, as_index
from tilecast.ir.expr.scalar import apply
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.core import cast, elementwise, require_all
from tilecast.ops.indexing import along_axis, gather
from tilecast.ops.random import normal, random_bits, uniform
from tilecast.ops.reductions import arg_extreme, cumulative, reduce
from tilecast.ops.searching import search_sorted
from tilecast.ops.sorting import sort
from tilecast.ops.special import log_gamma
from tilecast.ops.views import squeeze, unsqueeze
from tilecast.support.dtypes import F32, F64, I64, U64, DType

_SMALL_MEAN = 10  # Below it events are counted one by one, and from it on the rejection methods hold.
_MOST_EVENTS = 40


def open_uniform(shape: Sequence[Size], dtype: DType = F64) -> Tensor:
    """In (0, 1), so that its logarithm is finite and not zero."""
    half_step = 2.0**-54 if dtype is F64 else 2.0**-25
    return elementwise(lambda v: f.maximum(v, half_step), uniform(shape, dtype))


def integers(shape: Sequence[Size], low: Expr, high: Expr) -> Tensor:
    """From `low` to `high`, both included."""
    require(low <= high, "there is no whole number to draw")
    count = (high - low).to(U64) + 1  # For all of i64 it wraps to 0, and a remainder by 0 is the number itself.
    return elementwise(
        lambda bits: low + (bits - apply("quotient", bits, count) * count).to(I64), random_bits(shape, U64)
    )


def permutation(count: Size) -> Tensor:
    return sort(uniform([count], F64), 0)[1]


def multinomial(weights: Tensor, count: Size, replaces: bool = False) -> Tensor:
    """`count` positions along the last axis, each with odds in proportion to its weight."""
    wide = cast(weights, F64 if replaces else weights.dtype.widened)
    require_all(elementwise(lambda w: (w >= 0) & (w < math.inf), wide), "a weight is negative or not finite")
    require_all(elementwise(lambda top: top > 0, reduce("max", wide, [-1])), "all weights of a row are zero")
    if replaces:
        ends = cumulative("sum", wide, -1)
        shares = open_uniform([*wide.shape[:-1], count])
        return search_sorted(ends, elementwise(lambda u, total: u * total, shares, reduce("max", ends, [-1], True)))
    require(as_index(count) <= wide.shape[-1], "{} cannot be drawn from {} without replacement", count, wide.shape[-1])
    # Each has an exponential waiting time with its weight as the rate, and those that come first are drawn.
    speeds = elementwise(lambda w, u: f.log(w) - f.log(-f.log(u)), wide, open_uniform(wide.shape, wide.dtype))
    return arg_extreme("max", speeds, -1, True) if as_index(count).value == 1 else sort(speeds, -1, True, count)[1]


def _by_rejection(method: Callable[..., tuple[Expr, Expr]], first: Tensor, *parameters: Tensor) -> Tensor:
    """`method` takes one of `first`, a uniform draw and the parameters. It gives a candidate, and its verdict."""
    operands = first, open_uniform(first.shape), *(unsqueeze(x, -1) for x in parameters)
    candidates, verdicts = (elementwise(lambda *xs, n=n: method(*xs)[n], *operands) for n in range(2))
    chosen = arg_extreme("max", cast(verdicts, F32), -1, True)
    return squeeze(gather(candidates, along_axis(candidates, chosen, -1)), -1)


def gamma(concentration: Tensor) -> Tensor:
    """Marsaglia and Tsang, "A simple method for generating gamma variables" (2000), which accepts 95% or more."""

    def attempt(x: Expr, u: Expr, alpha: Expr) -> tuple[Expr, Expr]:
        d = f.select(alpha < 1, alpha + 1, alpha) - 1 / 3
        root = 1 + x / f.sqrt(9 * d)
        v = root * root * root
        return d * v, (v > 0) & (f.log(u) < 0.5 * x * x + d - d * v + d * f.log(v))

    def lowered(value: Expr, u: Expr, alpha: Expr) -> Expr:
        least = 2.0 ** (-1022 if concentration.dtype is F64 else -126)  # So that its logarithm is finite.
        return f.maximum(f.select(alpha < 1, value * f.exp(f.log(u) / alpha), value), least)

    wide = cast(concentration, F64)
    drawn = _by_rejection(attempt, normal([*wide.shape, 8], F64), wide)
    return cast(elementwise(lowered, drawn, open_uniform(wide.shape), wide), concentration.dtype)


def dirichlet(concentration: Tensor) -> Tensor:
    parts = gamma(cast(concentration, F64))
    return cast(
        elementwise(lambda part, total: part / total, parts, reduce("sum", parts, [-1], True)), concentration.dtype
    )


def _events_within(span: Tensor, wait: f.Formula, *parameters: Tensor) -> Tensor:
    """How many events come within `span`, if `wait` turns a uniform draw into the time to the next."""
    waits = elementwise(wait, open_uniform([*span.shape, _MOST_EVENTS]), *(unsqueeze(x, -1) for x in parameters))
    times = cumulative("sum", waits, -1)
    return reduce("sum", compute(times.shape, lambda *i: (times[i] <= span[i[:-1]]).to(F64)), [-1])


def poisson(rate: Tensor) -> Tensor:
    """Hörmann, "The transformed rejection method for generating Poisson random variables" (1993)."""

    def attempt(share: Expr, v: Expr, mean: Expr) -> tuple[Expr, Expr]:
        b = 0.931 + 2.53 * f.sqrt(mean)
        a = -0.059 + 0.02483 * b
        margin = 0.5 - abs(share - 0.5)
        k = f.floor((2 * a / margin + b) * (share - 0.5) + mean + 0.43)
        hat = f.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b))
        return k, (k >= 0) & (hat <= k * f.log(mean) - mean - log_gamma(k + 1))

    wide = cast(rate, F64)
    require_all(elementwise(lambda mean: mean >= 0, wide), "a rate is negative")
    few = _events_within(wide, lambda u: -f.log(u))
    many = _by_rejection(attempt, open_uniform([*wide.shape, 16]), wide)
    return cast(elementwise(lambda mean, a, b: f.select(mean < _SMALL_MEAN, a, b), wide, few, many), rate.dtype)


def binomial(count: Tensor, probability: Tensor) -> Tensor:
    """Hörmann, "The generation of binomial random variates" (1993). It counts the rarer of the two outcomes."""

    def attempt(share: Expr, v: Expr, n: Expr, p: Expr) -> tuple[Expr, Expr]:
        spread = f.sqrt(n * p * (1 - p))
        b = 1.15 + 2.53 * spread
        a = -0.0873 + 0.0248 * b + 0.01 * p
        margin = 0.5 - abs(share - 0.5)
        k = f.floor((2 * a / margin + b) * (share - 0.5) + n * p + 0.5)
        mode = f.floor((n + 1) * p)
        hat = f.log(v * (2.83 + 5.1 / b) * spread / (a / (margin * margin) + b))
        ways = log_gamma(mode + 1) + log_gamma(n - mode + 1) - log_gamma(k + 1) - log_gamma(n - k + 1)
        return k, (k >= 0) & (k <= n) & (hat <= ways + (k - mode) * f.log(p / (1 - p)))

    def chosen(n: Expr, p: Expr, rare: Expr, few: Expr, many: Expr) -> Expr:
        hits = f.select(n * rare < _SMALL_MEAN, few, many)
        return f.select(p > 0.5, n - hits, hits)

    odds = cast(probability, F64)
    trials = elementwise(lambda n, p: n, cast(count, F64), odds)
    rare = elementwise(lambda p: f.minimum(p, 1 - p), odds)
    few = _events_within(trials, lambda u, p: f.floor(abs(f.log(u) / f.log1p(-p))) + 1, rare)
    many = _by_rejection(attempt, open_uniform([*trials.shape, 18]), trials, rare)
    return cast(elementwise(chosen, trials, odds, rare, few, many), count.dtype)
