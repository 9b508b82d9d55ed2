"""PyTorch's branches and loops, and its ops that choose by data. A subgraph arrives as a function."""

from collections.abc import Sequence
from typing import Any

from tilecast import ops
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.control import Body
from tilecast.support.dtypes import BOOL, F64, I64, INDEX

CONVERTERS = Converters(
    {
        "higher_order.wrap_with_set_grad_enabled": lambda enabled, body, *operands: body(*operands),
        # `autocast` has made its casts plain.
        "higher_order.wrap_with_autocast": lambda device, dtype, enabled, caches, body, *operands: body(*operands),
        "nonzero": ops.nonzero,
        "_grouped_mm": lambda x, weights, offs=None: (
            ops.matmul(x, weights) if offs is None else ops.grouped_matmul(x, weights, offs)
        ),
        "transformers.grouped_mm_fallback": ops.grouped_matmul,
    }
)


@CONVERTERS.of("item", "_local_scalar_dense")
def _item(x: Tensor) -> Expr:
    value = ops.evaluated(ops.reshape(x, [])[()])
    if x.dtype.is_integer:
        return ops.read_size(value.to(INDEX))
    if x.dtype is BOOL:
        return value
    return value.to(F64)


def _as_tensors(values: Sequence[Any]) -> list[Tensor]:
    """Whole numbers travel through branches and loops as tensors."""
    return [x if isinstance(x, Tensor) else ops.full([], x, I64) for x in values]


def _as_given(tensors: Sequence[Tensor], like: Sequence[Any]) -> list[Any]:
    return [_item(x) if not hasattr(model, "shape") else x for x, model in zip(tensors, like, strict=True)]


def _condition(value: Any) -> Tensor | Expr:
    return value if isinstance(value, Tensor) else ops.as_value(value, BOOL)


@CONVERTERS.of("higher_order.cond")
def _cond(condition: Any, if_true: Body, if_false: Body, operands: Sequence[Any], *, node: Any) -> list[Any]:
    results = ops.branch(
        _condition(condition), lambda: _as_tensors(if_true(*operands)), lambda: _as_tensors(if_false(*operands))
    )
    return _as_given(results, node.meta["val"])


@CONVERTERS.of("higher_order.while_loop")
def _while_loop(goes_on: Body, body: Body, carried: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    results = ops.loop(
        _as_tensors(carried),
        lambda *values: _condition(goes_on(*_as_given(values, carried), *others)[0]),
        lambda *values: _as_tensors(body(*_as_given(values, carried), *others)),
    )
    return _as_given(results, carried)


@CONVERTERS.of("higher_order.scan")
def _scan(body: Body, initial: Sequence[Tensor], inputs: Sequence[Tensor], others: Sequence[Any]) -> list[Tensor]:
    return ops.scan(
        inputs[0].shape[0], initial, lambda n, *state: body(*state, *(ops.pick(x, 0, n) for x in inputs), *others)
    )


@CONVERTERS.of("higher_order.map_impl")
def _map(body: Body, inputs: Sequence[Tensor], others: Sequence[Any]) -> list[Tensor]:
    return _scan(body, [], inputs, others)


@CONVERTERS.of("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = ops.broadcast_shapes(x.shape, mask.shape)
    return ops.take(ops.flatten(ops.broadcast_to(x, shape)), ops.true_positions(ops.broadcast_to(mask, shape)), 0)


def _distinct(x: Tensor, axis: int | None, order: str) -> list[Tensor]:
    values, _, inverse, counts = ops.unique(x, axis, order)
    return [values, ops.reshape(inverse, x.shape) if axis is None else inverse, counts]


CONVERTERS.update(
    _unique2=lambda x, sorted=True, return_inverse=False, return_counts=False: _distinct(x, None, "sorted"),
    unique_dim=lambda x, dim, sorted=True, return_inverse=False, return_counts=False: _distinct(x, dim, "sorted"),
    unique_consecutive=lambda x, return_inverse=False, return_counts=False, dim=None: _distinct(x, dim, "runs"),
)


def _counted(bins: Tensor, weights: Tensor, count: Any) -> Tensor:
    return ops.scatter(
        ops.full([count], 0, weights.dtype), ops.along_axis(ops.full([count], 0, BOOL), bins, 0, False), weights, "sum"
    )


@CONVERTERS.of("bincount")
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    top = f.maximum(ops.reduce("max", x)[()].to(I64), -1).to(INDEX)
    return _counted(x, weights or ops.full([], 1, I64), ops.read_size(f.maximum(top + 1, minlength)))


@CONVERTERS.of("histc")
def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = ops.flatten(ops.elementwise(f.as_float, ops.cast(x, x.dtype.widened)))
    low, high = (
        ops.reduce(end, x)[()] if min == max else ops.as_value(given, x.dtype)
        for end, given in (("min", min), ("max", max))
    )
    low, high = f.select(low.eq(high), low - 1, low), f.select(low.eq(high), high + 1, high)
    places = compute(x.shape, lambda i: f.clamp(((x[i] - low) * bins / (high - low)).to(I64), 0, bins - 1))
    return _counted(places, compute(x.shape, lambda i: ((x[i] >= low) & (x[i] <= high)).to(I64)), bins)


@CONVERTERS.of("repeat_interleave")
def _repeat_interleave(x: Tensor, repeats: Any = None, dim: int | None = None, output_size: Any = None) -> Tensor:
    if repeats is None:  # Then it gives the positions, each as often as `x` says.
        ends = ops.cumulative("sum", ops.cast(x, I64), 0)
        length = x.shape[0]
        total = (
            ops.read_size(f.maximum(ops.padded_element(ends, [length - 1]).to(INDEX), 0))
            if output_size is None
            else output_size
        )
        return ops.narrow(ops.cumulative("sum", _counted(ends, ops.full([], 1, I64), total + 1), 0), 0, 0, total)
    x, axis = (ops.flatten(x), 0) if dim is None else (x, ops.normalize_axis(dim, x.rank))
    if isinstance(repeats, Tensor):
        return ops.take(
            x, _repeat_interleave(ops.broadcast_to(repeats, [x.shape[axis]]), output_size=output_size), axis
        )
    stretched = ops.broadcast_to(ops.unsqueeze(x, axis + 1), ops.replaced(x.shape, axis, x.shape[axis], repeats))
    return ops.flatten(stretched, axis, axis + 1)
