"""ATen's random numbers and dropout. Converters are called as described in `operators`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from tilecast import ops
from tilecast.frontends.program import Converter, Converters
from tilecast.frontends.torch.operators import as_operand, result_type
from tilecast.ir.expr import Expr, Size, complex_numbers
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import distributions
from tilecast.ops import formulas as f
from tilecast.support.dtypes import BOOL, F32, F64, I64, DType

CONVERTERS = Converters()

Draw = Callable[[Sequence[Size], DType], Tensor]
_DIGITS = {"f16": 11, "bf16": 8, "f32": 24, "f64": 53}  # Of the whole numbers that a float holds exactly.


def _shape_of(like: Any) -> Sequence[Size]:
    shape: Sequence[Size] = like.shape if isinstance(like, Tensor) else like
    return shape


def _drawn(draw: Draw, like: Any, dtype: DType, formula: f.Formula, *parameters: Any) -> Tensor:
    """`formula` of a draw and the parameters. A complex number's parts are drawn apart."""
    if dtype.is_complex:
        parts = (_drawn(draw, like, dtype.real, formula, *parameters) for _ in range(2))
        return ops.elementwise(complex_numbers.pair, *parts)
    wide = dtype.widened if dtype.is_float else F64
    return ops.elementwise(formula, draw(_shape_of(like), wide), *(as_operand(x, wide) for x in parameters))


@CONVERTERS.of("uniform")
def _uniform(like: Any, low: float = 0, high: float = 1, *, node: Node) -> Tensor:
    dtype = result_type(node)

    def scaled(share: Expr, start: Expr, end: Expr) -> Expr:
        value = start + share * (end - start)
        return f.select(value.to(dtype.real) < end.to(dtype.real), value, start)  # Rounding could reach the end.

    return _drawn(ops.uniform, like, dtype, scaled, low, high)


def _shifted_normal(like: Any, mean: Any, spread: Any, dtype: DType) -> Tensor:
    ops.require_all(ops.elementwise(lambda v: v >= 0, as_operand(spread, F64)), "a standard deviation is negative")
    share = math.sqrt(0.5) if dtype.is_complex else 1.0
    noise = _drawn(ops.normal, like, dtype, lambda v, scale: v * scale * share, spread)
    return ops.elementwise(lambda v, centre: v + centre, noise, as_operand(mean, noise.dtype))


@CONVERTERS.of("normal", "normal_functional")
def _normal(*arguments: Any, node: Any) -> Tensor:
    given = dict(zip((each.name for each in node.target._schema.arguments), arguments, strict=False))
    mean, spread = given.get("mean", 0), given.get("std", 1)
    like = given.get("self", given.get("size"))
    if like is None:
        like = ops.broadcast_shapes(*(as_operand(x, F32).shape for x in (mean, spread)))
    return _shifted_normal(like, mean, spread, result_type(node))


def _from_uniform(formula: f.Formula, *defaults: float) -> Converter:
    """By the inverse of the distribution function."""

    def convert(like: Tensor, *given: Any, node: Node) -> Tensor:
        parameters = (*given, *defaults[len(given) :])
        return _drawn(distributions.open_uniform, like, result_type(node), formula, *parameters)

    return convert


@CONVERTERS.of("log_normal")
def _log_normal(like: Tensor, mean: float = 1, spread: float = 2) -> Tensor:
    return ops.elementwise(f.exp, _shifted_normal(like, mean, spread, like.dtype.widened))


@CONVERTERS.of("randint", "randint_like")
def _random_integers(*arguments: Any) -> Tensor:
    like, *bounds = arguments if isinstance(arguments[0], Tensor) else (arguments[-1], *arguments[:-1])
    low, high = (0, *bounds)[-2:]
    return distributions.integers(_shape_of(like), ops.as_value(low, I64), as_operand(high, I64)[()] - 1)


@CONVERTERS.of("random")
def _random(x: Tensor, *bounds: Any) -> Tensor:
    greatest = 2 ** _DIGITS[x.dtype.name] if x.dtype.is_float else int(x.dtype.limits[1])
    low = bounds[0] if len(bounds) == 2 else 0
    high = bounds[-1] if bounds else None
    return distributions.integers(
        x.shape, ops.as_value(low, I64), ops.as_value(greatest if high is None else high - 1, I64)
    )


@CONVERTERS.of("bernoulli")
def _bernoulli(x: Tensor, probability: Any = None, *, node: Any) -> Tensor:
    if probability is None:
        probability = x if len(node.target._schema.arguments) == 2 else 0.5
    odds = as_operand(probability, F64 if x.dtype is F64 else F32)
    ops.require_all(ops.elementwise(lambda p: (p >= 0) & (p <= 1), odds), "a probability is not between 0 and 1")
    return ops.elementwise(lambda v, p: v < p, ops.uniform(x.shape, odds.dtype), odds)


def dropped(x: Tensor, probability: float, shape: Sequence[Size]) -> list[Tensor]:
    """The result, and the mask of what is kept, which has this shape."""
    kept = ops.elementwise(lambda v: v >= probability, ops.uniform(shape))
    scale = 0 if probability == 1 else 1 / (1 - probability)
    return [ops.elementwise(lambda v, keeps: v * (keeps.to(v.dtype) * scale), x, kept), kept]


@CONVERTERS.of("dropout")
def _dropout(x: Tensor, probability: float, training: bool) -> Tensor:
    return dropped(x, probability, x.shape)[0] if training and probability else x


@CONVERTERS.of("feature_dropout")
def _feature_dropout(x: Tensor, probability: float, training: bool) -> Tensor:
    return dropped(x, probability, [*x.shape[:2], *[1] * (x.rank - 2)])[0] if training and probability else x


@CONVERTERS.of("native_dropout")
def _native_dropout(x: Tensor, probability: float, training: bool | None) -> list[Tensor]:
    if training is False or not probability:
        return [x, ops.full(x.shape, True, BOOL)]
    return dropped(x, probability, x.shape)


CONVERTERS.of("rand", "rand_like")(lambda like, *, node: _uniform(like, node=node))
CONVERTERS.of("randn", "randn_like")(lambda like, *, node: _shifted_normal(like, 0, 1, result_type(node)))
CONVERTERS.update(
    exponential=_from_uniform(lambda u, rate: -f.log(u) / rate, 1),
    cauchy=_from_uniform(lambda u, median, scale: median + scale * f.tan(math.pi * (u - 0.5)), 0, 1),
    geometric=_from_uniform(lambda u, p: f.ceil(f.log(u) / f.log1p(-p))),
    randperm=distributions.permutation,
    multinomial=distributions.multinomial,
    poisson=distributions.poisson,
    binomial=distributions.binomial,
    _standard_gamma=distributions.gamma,
    _sample_dirichlet=distributions.dirichlet,
)
