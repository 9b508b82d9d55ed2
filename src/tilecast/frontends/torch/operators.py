"""ATen's arithmetic, reductions and shape operations.

A converter serves all overloads of an op and takes its arguments as the op's schema lists them. Dynamic sizes
arrive as index expressions. A converter with a parameter `node` is given the graph node, which records types.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from tilecast import dtypes, ops
from tilecast.dtypes import BOOL, F64, INDEX, DType
from tilecast.errors import UnsupportedError
from tilecast.frontends.program import Converter, Converters
from tilecast.ir import index
from tilecast.ir.expr import ONE, Expr, Size, as_index
from tilecast.ir.graph import Tensor, require
from tilecast.ops import formulas as f

CONVERTERS = Converters()
Dims = int | Sequence[int] | None

# These may return their operand itself, though their schemas do not say so.
MAY_ALIAS = frozenset({"dropout", "feature_dropout", "type_as", "_unsafe_view", "einsum"})


def element_type(dtype: torch.dtype) -> DType:
    return dtypes.from_numpy_name(str(dtype).removeprefix("torch."))


def result_type(node: Node) -> DType:
    example = node.meta["val"]
    return element_type((example[0] if isinstance(example, list | tuple) else example).dtype)


def _operand(x: Any, dtype: DType) -> Tensor:
    """Numbers keep the precision that arithmetic runs in."""
    return ops.cast(x, dtype) if isinstance(x, Tensor) else ops.full([], x, dtype.widened)


def promoted(formula: f.Formula, node: Node, *operands: Any) -> Tensor:
    """Map `formula` over operands that have been converted to the type of the node's result."""
    return ops.elementwise(formula, *(_operand(x, result_type(node)) for x in operands))


def _arithmetic(formula: f.Formula) -> Converter:
    return lambda *operands, node: promoted(formula, node, *operands)


def _comparison(formula: f.Formula) -> Converter:
    def convert(a: Tensor, b: Any, *, node: Node) -> Tensor:
        examples: list[Any] = [arg.meta["val"] if isinstance(arg, Node) else arg for arg in node.args]
        examples = [0 if isinstance(x, torch.SymInt) else 0.0 if isinstance(x, torch.SymFloat) else x for x in examples]
        common = element_type(torch.result_type(*examples))
        return ops.elementwise(formula, *(ops.cast(_operand(x, common), common) for x in (a, b)))

    return convert


ARITHMETIC: dict[str, f.Formula] = {
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__xor__": operator.xor,
    "abs": abs,
    "bitwise_and": operator.and_,
    "bitwise_not": operator.invert,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "ceil": f.ceil,
    "clamp_max": f.minimum,
    "clamp_min": f.maximum,
    "cos": f.cos,
    "erf": f.erf,
    "exp": f.exp,
    "expm1": f.expm1,
    "floor": f.floor,
    "floor_divide": f.floored_divide,
    "fmod": f.truncated_remainder,
    "hardsigmoid": f.hard_sigmoid,
    "hardswish": f.hard_swish,
    "hardtanh": lambda x, low=-1, high=1: f.clamp(x, low, high),
    "leaky_relu": lambda x, slope=0.01: f.leaky_relu(x, slope),
    "log": f.log,
    "log10": lambda x: f.log(x) / math.log(10),
    "log1p": f.log1p,
    "log2": lambda x: (f.log(x.to(F64)) / math.log(2)).to(x.dtype),
    "logical_and": operator.and_,
    "logical_not": operator.invert,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "maximum": f.maximum,
    "minimum": f.minimum,
    "mish": f.mish,
    "mul": operator.mul,
    "neg": operator.neg,
    "pow": f.power,
    "reciprocal": f.reciprocal,
    "relu": f.relu,
    "relu6": lambda x: f.clamp(x, 0, 6),
    "remainder": f.floored_remainder,
    "rsqrt": f.rsqrt,
    "sigmoid": f.sigmoid,
    "sign": f.sign,
    "silu": f.silu,
    "sin": f.sin,
    "sqrt": f.sqrt,
    "square": lambda x: x * x,
    "tan": f.tan,
    "tanh": f.tanh,
    "trunc": f.trunc,
}
COMPARISONS: dict[str, f.Formula] = {
    "eq": Expr.eq,
    "ne": Expr.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
_DIVISIONS = {None: operator.truediv, "trunc": f.truncated_divide, "floor": f.floored_divide}

CONVERTERS.update({name: _arithmetic(formula) for name, formula in ARITHMETIC.items()})
CONVERTERS.update({name: _comparison(formula) for name, formula in COMPARISONS.items()})
CONVERTERS.update(
    add=lambda a, b, alpha=1, *, node: promoted(lambda x, y, scale: x + y * scale, node, a, b, alpha),
    sub=lambda a, b, alpha=1, *, node: promoted(lambda x, y, scale: x - y * scale, node, a, b, alpha),
    rsub=lambda a, b, alpha=1, *, node: promoted(lambda x, y, scale: y - x * scale, node, a, b, alpha),
    div=lambda a, b, rounding_mode=None, *, node: promoted(_DIVISIONS[rounding_mode], node, a, b),
    round=lambda x: ops.elementwise(f.round_to_even, x),
    gelu=lambda x, approximate="none": ops.elementwise(lambda v: f.gelu(v, approximate), x),
    elu=lambda x, *settings: ops.elementwise(lambda v: f.elu(v, *settings), x),
    isnan=lambda x: ops.elementwise(f.is_nan, x),
    isinf=lambda x: ops.elementwise(f.is_infinite, x),
)


@CONVERTERS.of("where")
def _where(condition: Tensor, *choices: Any, node: Node) -> Tensor:
    if not choices:
        raise UnsupportedError("the size of its result depends on tensor data")
    return ops.elementwise(f.select, ops.cast(condition, BOOL), *(_operand(x, result_type(node)) for x in choices))


@CONVERTERS.of("masked_fill")
def _masked_fill(x: Tensor, mask: Tensor, value: Any, *, node: Node) -> Tensor:
    return _where(mask, value, x, node=node)


@CONVERTERS.of("clamp")
def _clamp(x: Tensor, low: Any = None, high: Any = None, *, node: Node) -> Tensor:
    for limit, formula in ((low, f.maximum), (high, f.minimum)):
        x = x if limit is None else promoted(formula, node, x, limit)
    return x


# Making tensors. The importer converts every result to its recorded type, which is all that `to` does.


@CONVERTERS.of("alias", "clone", "contiguous", "detach", "lift_fresh_copy", "to", "_to_copy", "type_as")
def _unchanged(x: Tensor, *_: Any, copy: bool = False) -> Tensor:
    return x


@CONVERTERS.of("arange")
def _arange(*bounds: Any, node: Node) -> Tensor:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return ops.arange(start, stop, step, result_type(node))


def _filling(value: float) -> dict[str, Converter]:
    return {
        "{}": lambda shape, *, node: ops.full(shape, value, result_type(node)),
        "{}_like": lambda x, *, node: ops.full(x.shape, value, result_type(node)),
        "new_{}": lambda x, shape, *, node: ops.full(shape, value, result_type(node)),
    }


for _word, _value in (("zeros", 0), ("ones", 1), ("empty", 0)):
    CONVERTERS.update({pattern.format(_word): converter for pattern, converter in _filling(_value).items()})
CONVERTERS.update(
    full=lambda shape, value, *, node: ops.full(shape, value, result_type(node)),
    full_like=lambda x, value, *, node: ops.full(x.shape, value, result_type(node)),
    new_full=lambda x, shape, value, *, node: ops.full(shape, value, result_type(node)),
    empty_strided=lambda shape, strides, *, node: ops.full(shape, 0, result_type(node)),
    scalar_tensor=lambda value, *, node: ops.full([], value, result_type(node)),
    fill=lambda x, value: ops.broadcast_to(_operand(value, x.dtype), x.shape),
    copy=lambda x, source, non_blocking=False: ops.broadcast_to(source, x.shape),
)


# Views and indexing.


def _dims(dims: Dims) -> list[int] | None:
    """None for all dimensions, which an empty list means too."""
    return [dims] if isinstance(dims, int) else list(dims or ()) or None


@CONVERTERS.of("view", "reshape", "_unsafe_view")
def _reshape(x: Tensor, shape: Any) -> Tensor:
    if isinstance(shape, torch.dtype):
        raise UnsupportedError("viewing a tensor as another type is not implemented")
    return ops.reshape(x, shape)


@CONVERTERS.of("expand")
def _expand(x: Tensor, shape: Sequence[Size], implicit: bool = False) -> Tensor:
    return ops.broadcast_to(x, [x.shape[n - len(shape)] if as_index(e).value == -1 else e for n, e in enumerate(shape)])


@CONVERTERS.of("squeeze")
def _squeeze(x: Tensor, dims: Dims = None) -> Tensor:
    return ops.squeeze(x, *(dim for dim in _dims(dims) or range(x.rank) if x.rank and x.shape[dim] is ONE))


@CONVERTERS.of("split")
def _split(x: Tensor, length: Any, dim: int = 0, *, node: Node) -> list[Tensor]:
    if isinstance(length, Sequence):
        return ops.split(x, dim, length)
    return ops.split_evenly(x, dim, len(node.meta["val"]), length)


@CONVERTERS.of("cat")
def _cat(parts: Sequence[Tensor], dim: int = 0, *, node: Node) -> Tensor:
    real = [x for x in parts if x.rank != 1 or x.size.value != 0] or parts  # An empty vector goes with any shape.
    return ops.concatenate([ops.cast(x, result_type(node)) for x in real], dim)


@CONVERTERS.of("flip")
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.rank else ():
        x = ops.slice_axis(x, dim, None, None, -1)
    return x


@CONVERTERS.of("pad")
def _pad(x: Tensor, amounts: Sequence[Size], mode: str = "constant", value: float | None = None) -> Tensor:
    widths = [*zip(amounts[::2], amounts[1::2], strict=True)][::-1]
    how: Any = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return ops.pad(x, [(0, 0)] * (x.rank - len(widths)) + widths, how, value or 0, cuts_first=how == "wrap")


def _advanced(x: Tensor, indices: Sequence[Tensor | None]) -> ops.Selection:
    if any(tensor is not None and tensor.dtype in (BOOL, dtypes.U8) for tensor in indices):
        raise UnsupportedError("a boolean mask selects a number of elements that depends on tensor data")
    return ops.advanced(x, indices)


@CONVERTERS.of("index_put")
def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype is BOOL and values.size is ONE and not accumulate:
        mask = ops.unsqueeze(mask, *range(mask.rank, x.rank))
        return ops.elementwise(f.select, mask, ops.cast(ops.reshape(values, []), x.dtype), x)
    values = ops.squeeze(values, *itertools.takewhile(lambda d: values.shape[d] is ONE, range(values.rank)))
    return ops.scatter(x, _advanced(x, indices), values, "sum" if accumulate else "replace")


@CONVERTERS.of("gather")
def _gather(x: Tensor, dim: int, ids: Tensor, sparse_grad: bool = False) -> Tensor:
    if ids.size.value == 0:
        return ops.full(ids.shape, 0, x.dtype)
    x, positions = (tensor if tensor.rank else ops.flatten(tensor) for tensor in (x, ids))
    return ops.reshape(ops.gather(x, ops.along_axis(x, positions, dim, negative_wraps=False)), ids.shape)


@CONVERTERS.of("scatter")
def _scatter(x: Tensor, dim: int, ids: Tensor, source: Any, reduce: str | None = None) -> Tensor:
    if not x.rank:
        return ops.reshape(_scatter(ops.flatten(x), dim, ops.flatten(ids), source, reduce), [])
    updates = _operand(source, x.dtype)
    for axis in range(updates.rank):
        require(ids.shape[axis] <= updates.shape[axis], "the source is smaller than the indices")
        updates = ops.narrow(updates, axis, 0, ids.shape[axis])
    combine = {None: "replace", "add": "sum", "multiply": "product"}[reduce]
    return ops.scatter(x, ops.along_axis(x, ids, dim, negative_wraps=False), updates, combine)


@CONVERTERS.of("select_scatter")
def _select_scatter(x: Tensor, update: Tensor, dim: int, position: Size) -> Tensor:
    start = f.select(as_index(position) < 0, position + x.shape[dim], position)
    return ops.update_slice(x, ops.unsqueeze(ops.cast(update, x.dtype), dim), dim, start, start + 1)


@CONVERTERS.of("diff")
def _diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None, *, node: Node) -> Tensor:
    x = _cat([part for part in ((prepend, x, append) if n else [x]) if part is not None], dim, node=node)
    for _ in range(n):
        step = operator.xor if x.dtype is BOOL else operator.sub
        x = ops.elementwise(step, ops.slice_axis(x, dim, 1, None), ops.slice_axis(x, dim, None, -1))
    return x


CONVERTERS.update(
    permute=ops.transpose,
    transpose=lambda x, a, b: ops.swap_axes(x, a, b),
    t=lambda x: ops.swap_axes(x, 0, -1),
    unsqueeze=lambda x, dim: ops.unsqueeze(x, dim),
    flatten=lambda x, first=0, last=-1: ops.flatten(x, first, last),
    unflatten=lambda x, dim, sizes: ops.reshape(x, ops.replaced(x.shape, dim % x.rank, *sizes)),
    reshape_as=lambda x, other: ops.reshape(x, other.shape),
    view_as=lambda x, other: ops.reshape(x, other.shape),
    expand_as=lambda x, other: ops.broadcast_to(x, other.shape),
    select=lambda x, dim, position: ops.pick(x, dim, position),
    slice=lambda x, dim=0, start=None, stop=None, step=1: ops.slice_axis(x, dim, start, stop, step),
    slice_scatter=lambda x, y, dim=0, start=None, stop=None, step=1: ops.update_slice(
        x, ops.cast(y, x.dtype), dim, start, stop, step
    ),
    split_with_sizes=lambda x, lengths, dim=0: ops.split(x, dim, lengths),
    chunk=lambda x, count, dim=0, *, node: _split(x, index.ceildiv(x.shape[dim], count), dim, node=node),
    unbind=lambda x, dim=0, *, node: [ops.pick(x, dim, n) for n in range(len(node.meta["val"]))],
    stack=lambda parts, dim=0, *, node: _cat([ops.unsqueeze(x, dim) for x in parts], dim, node=node),
    repeat=lambda x, repeats: ops.tile(x, repeats),
    constant_pad_nd=lambda x, amounts, value=0: _pad(x, amounts, "constant", value),
    diagonal=lambda x, offset=0, first=0, second=1: ops.diagonal(x, offset, first, second),
    unfold=ops.sliding_windows,
    index=lambda x, indices: ops.gather(x, _advanced(x, indices)),
    scatter_add=lambda x, dim, ids, source: _scatter(x, dim, ids, source, "add"),
    tril=lambda x, diagonal=0: ops.triangle(x, diagonal, upper=False),
    triu=lambda x, diagonal=0: ops.triangle(x, diagonal, upper=True),
    embedding=lambda table, ids, *_: ops.take(table, ids, 0, negative_wraps=False),
    index_select=lambda x, dim, ids: (
        ops.take(x, ops.flatten(ids), dim, negative_wraps=False) if x.rank else _gather(x, dim, ops.reshape(ids, []))
    ),
)


# Reductions.


def _reducing(reduction: Callable[..., Tensor]) -> Converter:
    def convert(x: Tensor, dims: Dims = None, keepdim: bool = False, *, node: Node) -> Tensor:
        return reduction(ops.cast(x, result_type(node)), _dims(dims), keepdim)

    return convert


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
        values = ops.reduce(reducer, x, _dims(other), keepdim)
        return values if other is None else (values, _position_of(reducer)(x, other, keepdim))

    return convert


@CONVERTERS.of("var")
def _variance(
    x: Tensor, dims: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Tensor:
    if isinstance(dims, bool):
        dims, unbiased = None, dims
    return ops.variance(x, _dims(dims), keepdim, int(unbiased) if correction is None else correction)


@CONVERTERS.of("var_mean")
def _variance_and_mean(
    x: Tensor, dims: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> list[Tensor]:
    return [
        _variance(x, dims, unbiased, keepdim, correction),
        ops.mean(x, None if isinstance(dims, bool) else _dims(dims), keepdim),
    ]


CONVERTERS.update(
    sum=_reducing(partial(ops.reduce, "sum")),
    prod=_reducing(partial(ops.reduce, "product")),
    amax=_reducing(partial(ops.reduce, "max")),
    amin=_reducing(partial(ops.reduce, "min")),
    any=_reducing(lambda x, *how: ops.reduce("max", ops.cast(x, BOOL), *how)),
    all=_reducing(lambda x, *how: ops.reduce("min", ops.cast(x, BOOL), *how)),
    mean=_reducing(ops.mean),
    logsumexp=_reducing(ops.log_sum_exp),
    argmax=_position_of("max"),
    argmin=_position_of("min"),
    max=_extreme("max", f.maximum),
    min=_extreme("min", f.minimum),
    cumsum=lambda x, dim, *, node: ops.cumulative("sum", ops.cast(x, result_type(node)), dim),
    cumprod=lambda x, dim, *, node: ops.cumulative("product", ops.cast(x, result_type(node)), dim),
    linalg_vector_norm=lambda x, order=2, dims=None, keepdim=False, *, node: ops.vector_norm(
        ops.cast(x, result_type(node)), order, _dims(dims), keepdim
    ),
)


# Arithmetic on dynamic sizes, and the checks that export leaves behind.


def _on_numbers(formula: f.Formula, as_floats: bool = False) -> Converter:
    def convert(*numbers: Any) -> Expr:
        kinds = {x.dtype if isinstance(x, Expr) else F64 if isinstance(x, float) else None for x in numbers} - {None}
        dtype = F64 if as_floats or F64 in kinds else BOOL if kinds == {BOOL} else INDEX
        return formula(*(ops.as_value(x, dtype) for x in numbers))

    return convert


def _divide_sizes(on_sizes: f.Formula, in_general: f.Formula) -> f.Formula:
    def divide(a: Expr, b: Expr) -> Expr:
        if a.dtype is not INDEX:
            return in_general(a, b)
        require(b > 0, "a size is divided by {}", b)
        return on_sizes(a, b)

    return divide


_ON_NUMBERS: dict[str, f.Formula] = {
    **COMPARISONS,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "pow": f.power,
    "floordiv": _divide_sizes(operator.floordiv, f.floored_divide),
    "mod": _divide_sizes(operator.mod, f.floored_remainder),
    "and_": operator.and_,
    "or_": operator.or_,
    "sym_not": operator.invert,
    "sym_max": f.maximum,
    "sym_min": f.minimum,
    "sym_float": lambda x: x.to(F64),
    "sym_int": lambda x: x.to(INDEX),
    "trunc": lambda x: x.to(INDEX),
    "floor": lambda x: f.floor(x).to(INDEX),
    "ceil": lambda x: f.ceil(x).to(INDEX),
}
CONVERTERS.update({f"python.{name}": _on_numbers(formula) for name, formula in _ON_NUMBERS.items()})
CONVERTERS.update(
    {
        "python.truediv": _on_numbers(operator.truediv, as_floats=True),
        "python._sym_sqrt": _on_numbers(f.sqrt, as_floats=True),
        "python.getitem": lambda items, position: items[position],
        "sym_size": lambda x, dim: x.shape[dim],
        "sym_numel": lambda x: x.size,
        "_assert_scalar": lambda holds, text: require(
            ops.as_value(holds, BOOL), text.replace("{", "(").replace("}", ")")
        ),
        "_assert_tensor_metadata": lambda *_, size=None, stride=None: None,
    }
)
