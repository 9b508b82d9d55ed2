"""ATen's reductions. Converters are called as described in `operators`."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.fx import Node

from tilecast import ops
from tilecast.frontends.program import Converter, Converters
from tilecast.frontends.torch.operators import Dims, common_type, converted, dimensions, promoted, result_type
from tilecast.ir.expr import complex_numbers
from tilecast.ir.graph.tensors import Tensor, planes
from tilecast.ops import formulas as f
from tilecast.support.dtypes import BOOL

CONVERTERS = Converters()


def _reducing(reduction: Callable[..., Tensor]) -> Converter:
    def convert(x: Tensor, dims: Dims = None, keepdim: bool = False, *, node: Node) -> Tensor:
        return reduction(ops.cast(x, result_type(node)), dimensions(dims), keepdim)

    return convert


def _mean(x: Tensor, axes: list[int] | None, keepdims: bool = False) -> Tensor:
    means = [ops.mean(part, axes, keepdims) for part in planes([x])]
    return ops.elementwise(complex_numbers.pair, *means) if x.dtype.is_complex else means[0]


def _position_of(reducer: str) -> Converter:
    def convert(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        if dim is None or not x.rank:
            return ops.reshape(ops.arg_extreme(reducer, ops.flatten(x), 0), [1] * (x.rank * keepdim))
        return ops.arg_extreme(reducer, x, dim, keepdim)

    return convert


def _extreme(reducer: str, formula: f.Formula) -> Converter:
    def convert(x: Tensor, other: Any = None, keepdim: bool = False, *, node: Node) -> Any:
        if isinstance(other, Tensor):
            return promoted(formula, node, x, other)
        values = ops.reduce(reducer, x, dimensions(other), keepdim)
        return values if other is None else (values, _position_of(reducer)(x, other, keepdim))

    return convert


@CONVERTERS.of("var")
def _variance(
    x: Tensor, dims: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Tensor:
    if isinstance(dims, bool):
        dims, unbiased = None, dims
    lost = int(unbiased) if correction is None else correction
    spreads = [ops.variance(part, dimensions(dims), keepdim, lost) for part in planes([x])]
    return ops.elementwise(operator.add, *spreads) if x.dtype.is_complex else spreads[0]


@CONVERTERS.of("var_mean")
def _variance_and_mean(
    x: Tensor, dims: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> list[Tensor]:
    return [
        _variance(x, dims, unbiased, keepdim, correction),
        _mean(x, None if isinstance(dims, bool) else dimensions(dims), keepdim),
    ]


@CONVERTERS.of("searchsorted")
def _search_sorted(
    rows: Tensor,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    *,
    node: Node,
) -> Tensor:
    if sorter is not None:
        rows = ops.gather(rows, ops.along_axis(rows, sorter, -1, negative_wraps=False))
    common = common_type(*node.args[:2])
    rows, values = (converted(x, common) for x in (rows, values))
    return ops.search_sorted(rows, values, right or side == "right")


@CONVERTERS.of("bucketize")
def _bucketize(values: Any, boundaries: Tensor, out_int32: bool = False, right: bool = False, *, node: Node) -> Tensor:
    return _search_sorted(boundaries, values, right=right, node=node)


CONVERTERS.update(
    sum=_reducing(partial(ops.reduce, "sum")),
    prod=_reducing(partial(ops.reduce, "product")),
    amax=_reducing(partial(ops.reduce, "max")),
    amin=_reducing(partial(ops.reduce, "min")),
    any=_reducing(lambda x, *how: ops.reduce("max", ops.cast(x, BOOL), *how)),
    all=_reducing(lambda x, *how: ops.reduce("min", ops.cast(x, BOOL), *how)),
    mean=_reducing(_mean),
    logsumexp=_reducing(ops.log_sum_exp),
    argmax=_position_of("max"),
    argmin=_position_of("min"),
    max=_extreme("max", f.maximum),
    min=_extreme("min", f.minimum),
    sort=lambda x, axis=-1, reverses=False, stable=True, dim=None, descending=False: ops.sort(
        x, axis if dim is None else dim, reverses or descending
    ),
    topk=lambda x, count, dim=-1, largest=True, is_sorted=True: ops.sort(x, dim, largest, count),
    _cdist_forward=lambda a, b, order, mode: ops.vector_norm(
        ops.elementwise(operator.sub, ops.unsqueeze(a, -2), ops.unsqueeze(b, -3)), order, [-1]
    ),
    cumsum=lambda x, dim, *, node: ops.cumulative("sum", ops.cast(x, result_type(node)), dim),
    cumprod=lambda x, dim, *, node: ops.cumulative("product", ops.cast(x, result_type(node)), dim),
    linalg_vector_norm=lambda x, order=2, dims=None, keepdim=False, *, node: ops.vector_norm(
        ops.cast(ops.elementwise(abs, x) if x.dtype.is_complex else x, result_type(node)),
        order,
        dimensions(dims),
        keepdim,
    ),
)
