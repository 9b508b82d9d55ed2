"""The `check` dialect of self-checking files, and the `util` and `flow` ops that keep their constants from folding."""

from typing import Any

from tilecast import ops
from tilecast.frontends.mlir.node import Node
from tilecast.frontends.mlir.values import conformed
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr
from tilecast.ir.expr.scalar import bitcast
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor, planes
from tilecast.ops import formulas as f
from tilecast.support.dtypes import F64, I64, INDEX

CONVERTERS = Converters()


def _opaque(x: Any) -> Any:
    return ops.opaque(x, [False] * x.rank) if isinstance(x, Tensor) else x


@CONVERTERS.of("flow.tensor.dynamic_constant")
def _dynamic_constant(node: Node) -> Tensor:
    return ops.opaque(node.constant("value"), [extent is None for extent in node.type().shape])


@CONVERTERS.of("flow.tensor.reshape", "flow.tensor.bitcast")
def _reshape(node: Node, x: Tensor, *sizes: Tensor) -> Tensor:
    dtype = node.dtype
    count = node.type().shape.count(None)
    rows = ops.reshape(x, [-1, dtype.width // x.dtype.width] if dtype.width > x.dtype.width else [-1])
    return ops.reshape(
        rows if dtype is x.dtype else ops.reinterpret(rows, dtype), node.shape(sizes[len(sizes) - count :])
    )


CONVERTERS["util.unfoldable_constant"] = lambda node: _opaque(node.constant("value"))
CONVERTERS["util.optimization_barrier"] = lambda node, *values: list(map(_opaque, values))
CONVERTERS["flow.tensor.constant"] = lambda node: node.constant("value")
CONVERTERS["flow.tensor.tie_shape"] = lambda node, x, *sizes: x


def _expect(actual: Tensor, expected: Tensor, agree: f.Formula) -> None:
    for ours, theirs in zip(planes([actual]), planes([conformed(expected, actual.shape)]), strict=True):
        is_float = "float" in ours.dtype.kind
        a, b = (ops.flatten(ops.cast(x, F64 if is_float else I64)) for x in (ours, theirs))
        count = a.shape[0]
        blank = "{:float}" if is_float else "{}"
        misses = compute([count], lambda i, a=a, b=b, count=count: f.select(agree(a[i], b[i]), count, i).to(I64))
        first = f.clamp(ops.reduce("min", misses)[()].to(INDEX), 0, count)
        shown = (bitcast(ops.padded_element(x, [first]), I64).to(INDEX) for x in (a, b))
        require(first.eq(count), f"element {{}} is {blank}, but {blank} was expected", first, *shown)


@CONVERTERS.of(*(f"check.expect_{how}eq{kind}" for how in ("", "almost_") for kind in ("", "_const")))
def _expect_equal(node: Node, actual: Tensor, expected: Tensor | None = None) -> None:
    slack, share = (
        (node.number("atol", default=1e-4), node.number("rtol", default=0)) if "almost" in node.name else (0, 0)
    )

    def agree(a: Expr, b: Expr) -> Expr:
        is_near = (
            a.dtype.is_float
            and "almost" in node.name
            and abs(a - b) <= slack + f.select(f.is_infinite(b), 0, share * abs(b))
        )
        return a.eq(b) | (f.is_nan(a) & f.is_nan(b)) | is_near

    _expect(actual, expected or node.constant("value"), agree)


@CONVERTERS.of("check.expect_true", "check.expect_false", "check.expect_all_true")
def _expect_truth(node: Node, actual: Tensor) -> None:
    _expect(actual, ops.full(actual.shape, "true" in node.name, actual.dtype), lambda a, b: a.eq(0).eq(b.eq(0)))
