"""StableHLO's and CHLO's arithmetic, shapes, random numbers and collectives. See `node` for converters."""

import math
import operator
import re
import sys
from collections.abc import Sequence
from typing import Any

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.mlir.arith import COMPARISONS, FUNCTIONS, unsigned
from tilecast.frontends.mlir.node import Node, mapped, mapping, reducer_in
from tilecast.frontends.mlir.syntax import Keyword, Number
from tilecast.frontends.mlir.values import conformed, dtype_of
from tilecast.frontends.program import Converters
from tilecast.ir.expr import ONE, Expr, Size, as_index, complex_numbers
from tilecast.ir.expr.scalar import bitcast
from tilecast.ir.graph.recording import compute, literally, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import complex_formulas as c
from tilecast.ops import formulas as f
from tilecast.ops import special
from tilecast.support import dtypes
from tilecast.support.dtypes import F64, I32, U32, U64

_TOKEN = object()  # What orders side effects, of which there are none.


def _arithmetic_shift(x: Expr, count: Expr) -> Expr:
    signed = dtypes.BY_NAME[f"i{x.dtype.bits}"]
    return f.shift_right(x.to(signed), count.to(signed)).to(x.dtype)


def _divide(a: Expr, b: Expr) -> Expr:
    """As in XLA, an integer divided by 0 has all bits set."""
    return f.select(b.eq(0), -1, f.divide(a, b)) if a.dtype.is_integer else a / b


_FORMULAS: dict[str, f.Formula] = FUNCTIONS | {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "remainder": f.truncated_remainder,
    "maximum": f.maximum,
    "minimum": f.minimum,
    "power": f.power,
    "negate": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": f.shift_left,
    "shift_right_arithmetic": _arithmetic_shift,
    "shift_right_logical": unsigned(f.shift_right),
    "cosine": f.cos,
    "sine": f.sin,
    "exponential": f.exp,
    "exponential_minus_one": f.expm1,
    "log_plus_one": f.log1p,
    "logistic": f.sigmoid,
    "is_finite": FUNCTIONS["isfinite"],
    "round_nearest_afz": f.round_away,
    "round_nearest_even": f.round_to_even,
    "sign": lambda x: f.select(x.eq(0) | f.is_nan(x), x, c.counterpart(f.sign)(x) if x.dtype.is_complex else f.sign(x)),
    "select": f.select,
    "clamp": lambda low, x, high: f.clamp(x, low, high),
    "complex": complex_numbers.pair,
    "real": c.real,
    "imag": c.imaginary,
}
_CHLO: dict[str, f.Formula] = FUNCTIONS | {
    "conj": c.conjugate,
    "square": lambda x: x * x,
    "is_inf": f.is_infinite,
    "is_pos_inf": lambda x: x.eq(math.inf),
    "is_neg_inf": lambda x: x.eq(-math.inf),
    "erf_inv": special.inverse_erf,
    "lgamma": special.log_gamma,
    "digamma": special.digamma,
}
_OWN = Converters({name: mapping(formula) for name, formula in _FORMULAS.items()})
_OWN.update(
    constant=lambda node: node.constant("value"),
    convert=lambda node, x: ops.saturating_cast(x, node.dtype),
    uniform_quantize=lambda node, x: x,  # The importer rounds every result to its declared type.
    uniform_dequantize=lambda node, x: x,
    bitcast_convert=lambda node, x: ops.reinterpret(x, node.dtype),
    reshape=lambda node, x: ops.reshape(x, [-1 if extent is None else extent for extent in node.type().shape]),
    dynamic_reshape=lambda node, x, shape: ops.reshape(x, _sizes(shape)),
    transpose=lambda node, x: ops.transpose(x, node.ints("permutation", "dims")),
    concatenate=lambda node, *parts: ops.concatenate(parts, node.number("dimension", "dim")),
    broadcast=lambda node, x: ops.broadcast_to(x, [*node.ints("broadcast_sizes", "sizes"), *x.shape]),
    get_dimension_size=lambda node, x: ops.full([], x.shape[node.number("dimension", "dim")], I32),
    set_dimension_size=lambda node, x, size: ops.slice_axis(x, node.number("dimension", "dim"), 0, _sizes(size)[0]),
    tuple=lambda node, *values: tuple(values),
    get_tuple_element=lambda node, values: [values[node.number("index", default=node.unnamed())]],
    optimization_barrier=lambda node, *values: list(values),
    after_all=lambda node, *tokens: _TOKEN,
    create_token=lambda node: _TOKEN,
    partition_id=lambda node: ops.full([], 0, U32),
    replica_id=lambda node: ops.full([], _world()[0], U32),
)


def _sizes(shape: Tensor) -> list[Any]:
    return ops.sizes_in(shape, "the sizes")


@_OWN.of("shift_right_arithmetic", "shift_right_logical", "count_leading_zeros", "popcnt")
def _on_bits(node: Node, x: Tensor, *count: Tensor) -> Tensor:
    """The smallest integers are worked on as i32s, in whose highest bits they are put."""
    spare = I32.bits - x.dtype.width if x.dtype.is_coded else 0

    def formula(value: Expr, *by: Expr) -> Expr:
        high = value << spare if spare else value
        if node.name == "count_leading_zeros":
            return f.minimum(FUNCTIONS["ctlz"](high), x.dtype.width)
        if node.name == "popcnt":
            return FUNCTIONS["ctpop"](high)
        shifted = _FORMULAS[node.name](high, *by)
        return shifted >> spare if spare else shifted

    return mapped(formula, x, *count)


@_OWN.of("compare")
def _compare(node: Node, a: Tensor, b: Tensor, broadcasts: bool = False) -> Tensor:
    words = [word.name for word in node.unnamed(Keyword)]
    compare = COMPARISONS[node.word("comparison_direction", default=words[:1]).lower()]
    is_total = node.word("compare_type", default=words[1:] or "") == "TOTALORDER"
    return mapped(
        lambda *pair: compare(*(map(ops.total_order, pair) if is_total else pair)), a, b, broadcasts=broadcasts
    )


@_OWN.of("iota", "dynamic_iota")
def _iota(node: Node, shape: Tensor | None = None) -> Tensor:
    axis = node.number("iota_dimension", "dim")
    return compute(ops.checked_shape(_sizes(shape) if shape else node.shape()), lambda *i: i[axis].to(node.dtype))


def _in_dimensions(x: Tensor, axes: Sequence[int], rank: int) -> Tensor:
    ordered = ops.transpose(x, sorted(range(len(axes)), key=axes.__getitem__))
    return ops.unsqueeze(ordered, *(axis for axis in range(rank) if axis not in axes))


@_OWN.of("broadcast_in_dim", "dynamic_broadcast_in_dim")
def _broadcast_in_dim(node: Node, x: Tensor, shape: Tensor | None = None) -> Tensor:
    wanted = _sizes(shape) if shape else node.shape()
    return ops.broadcast_to(_in_dimensions(x, node.ints("broadcast_dimensions", "dims"), len(wanted)), wanted)


@_OWN.of("reverse")
def _reverse(node: Node, x: Tensor) -> Tensor:
    for axis in node.ints("dimensions", "dims"):
        x = ops.slice_axis(x, axis, None, None, -1)
    return x


@_OWN.of("slice", "real_dynamic_slice")
def _slice(node: Node, x: Tensor, *given: Tensor) -> Tensor:
    if given or "start_indices" in node.operation.attributes:
        columns = map(_sizes, given) if given else map(node.ints, ("start_indices", "limit_indices", "strides"))
        ranges: list[Any] = list(zip(*columns, strict=True))
    else:
        ranges = [[*(number.value for number in bounds), 1][:3] for bounds in node.unnamed(list)[0]]
    ops.require_rank(x, len(ranges), "the operand")
    for axis, bounds in enumerate(ranges):
        start, stop, step = map(as_index, bounds)
        fits = (start >= 0) & (start <= stop) & (stop <= x.shape[axis]) & (step > 0)
        require(fits, "{}:{}:{} is no slice of a dimension of {}", start, stop, step, x.shape[axis])
        x = ops.narrow(x, axis, start, ops.checked_shape([(stop - start + step - 1) // step])[0], step)
    return x


def spread(x: Tensor, fill: Expr, low: Sequence[Size], high: Sequence[Size], gaps: Sequence[Size]) -> Tensor:
    """Padded at both ends, and between neighbours."""
    for gap in gaps:
        require(as_index(gap) >= 0, "the padding between elements cannot be {}", gap)
    parts = zip(low, x.shape, high, gaps, strict=True)
    shape = ops.checked_shape([a + extent + b + f.maximum(extent - 1, 0) * gap for a, extent, b, gap in parts])

    def element(*i: Expr) -> Expr:
        steps = [(position - start, gap + ONE) for position, start, gap in zip(i, low, gaps, strict=True)]
        return ops.padded_element(x, [f.select((at % step).eq(0), at // step, -1) for at, step in steps], fill)

    return compute(shape, element)


@_OWN.of("pad", "dynamic_pad")
def _pad(node: Node, x: Tensor, fill: Tensor, *given: Tensor) -> Tensor:
    names = ("edge_padding_low", "low"), ("edge_padding_high", "high"), ("interior_padding", "interior")
    return spread(x, fill[()], *(map(_sizes, given) if given else (node.ints(*pair) for pair in names)))


@_OWN.of("map")
def _map(node: Node, *operands: Tensor) -> Tensor:
    return compute(
        operands[0].shape, lambda *i: node.formulas()(*(conformed(x, operands[0].shape)[i] for x in operands))[0]
    )


@_OWN.of("reduce_precision")
def _reduce_precision(node: Node, x: Tensor) -> Tensor:
    spelled = re.fullmatch(r"e(\d+)m(\d+)", node.word("format", default=""))
    exponent, mantissa = (
        map(int, spelled.groups()) if spelled else (node.number("exponent_bits"), node.number("mantissa_bits"))
    )

    def rounded(v: Expr) -> Expr:
        bits = bitcast(v.to(F64), U64)
        dropped = 52 - mantissa
        if dropped > 0:
            bits = bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped << dropped
        value = bitcast(bits, F64)
        if exponent < {"f16": 5, "f64": 11}.get(x.dtype.name, 8):
            largest = 2 ** (exponent - 1)
            value = f.select(
                abs(value) >= 2.0**largest,
                value * math.inf,
                f.select(abs(value) < 2.0 ** (2 - largest), value * 0, value),
            )
        return f.select(f.is_nan(v), v, value.to(v.dtype))

    return mapped(rounded, x)


@_OWN.of("rng")
def _rng(node: Node, a: Tensor, b: Tensor, shape: Tensor) -> Tensor:
    if node.word("rng_distribution", "distribution") == "NORMAL":
        return mapped(lambda v, mean, spread: mean + v * spread, ops.normal(_sizes(shape), a.dtype), a, b)
    if a.dtype.is_float:
        return mapped(lambda v, low, high: low + v * (high - low), ops.uniform(_sizes(shape), a.dtype), a, b)
    shares = ops.uniform(_sizes(shape), F64)
    return mapped(
        lambda v, low, high: f.floor(low.to(F64) + v * (high.to(F64) - low.to(F64))).to(a.dtype), shares, a, b
    )


@_OWN.of("rng_bit_generator")
def _random_bits(node: Node, state: Tensor, shape: Tensor | None = None) -> list[Tensor]:
    def arranged(pairs: Tensor) -> Tensor:
        """IREE also takes a state of i32s, with the counter's high half first."""
        return compute(pairs.shape, lambda word, half: pairs[word, f.select(word.eq(1), 1 - half, half)])

    is_halved = state.dtype.bits == 32
    words = ops.reinterpret(arranged(ops.reshape(state, [-1, 2])) if is_halved else state, U64)
    if words.rank != 1 or words.shape[0].value not in (2, 3):
        raise InputError("the state must have 128 or 192 bits")
    generate = (
        ops.threefry_bits if node.word("rng_algorithm", "algorithm", default="") == "THREE_FRY" else ops.philox_bits
    )
    dtype = dtype_of(node.type(1))
    following, bits = generate(words, _sizes(shape) if shape else node.shape(position=1), dtypes.unsigned(dtype.bits))
    following = ops.reinterpret(following, state.dtype)
    return [ops.flatten(arranged(following)) if is_halved else following, ops.reinterpret(bits, dtype)]


def _world() -> tuple[int, int]:
    """This process's rank, and how many there are. A replica is a process."""
    library = sys.modules.get("torch.distributed")
    return (library.get_rank(), library.get_world_size()) if library and library.is_initialized() else (0, 1)


@_OWN.of("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
def _collective(node: Node, *operands: Tensor) -> list[Tensor]:
    groups = node.get("replica_groups", default=[]) or [list(range(_world()[1]))]
    reducer = reducer_in(node.formulas(), operands[0].dtype) if "reduce" in node.name else "sum"
    if reducer is None or reducer == "replace":
        raise UnsupportedError("only sums, products, maxima and minima are implemented")

    def exchanged(x: Tensor) -> Tensor:
        match node.name:
            case _ if max(map(len, groups)) == 1:
                return x
            case "all_reduce":
                return ops.all_reduce(x, reducer, groups)
            case "all_gather":
                return ops.all_gather(x, node.number("all_gather_dim"), groups)
            case "reduce_scatter":
                return ops.reduce_scatter(x, reducer, node.number("scatter_dimension"), groups)
        return ops.all_to_all(x, node.number("split_dimension"), node.number("concat_dimension"), groups)

    return list(map(exchanged, operands))


@_OWN.of("collective_broadcast", "collective_permute")
def _from_one_rank(node: Node, x: Tensor) -> Tensor:
    rank, count = _world()
    pairs = node.get("source_target_pairs", default=None)
    if pairs is None:
        pairs = [(group[0], member) for group in node.get("replica_groups") for member in group]
    everyone = ops.unsqueeze(x, 0) if count == 1 else ops.all_gather(ops.unsqueeze(x, 0), 0, [range(count)])
    return next(
        (ops.pick(everyone, 0, source) for source, target in pairs if target == rank), ops.full(x.shape, 0, x.dtype)
    )


def _top_k(x: Tensor, count: Size) -> list[Tensor]:
    values, positions = ops.sort(x, -1, True, count)
    return [values, ops.cast(positions, I32)]


@_OWN.of("custom_call")
def _custom_call(node: Node, *operands: Tensor) -> Any:
    match target := node.symbol("call_target_name"):
        case "shape_assertion":
            holds = ops.truth(ops.reduce("min", operands[0]))
            if not holds.reads_memory:  # It is about shapes. IREE's tests also put data here, which it ignores.
                message = re.sub(
                    r"\{\{(\d+)\}\}", r"{\1}", literally(node.raw("error_message").partition(" Please see")[0])
                )
                require(holds, message, *(_sizes(x)[0] for x in operands[1:]))
            return []
        case "Sharding" | "annotate_device_placement" | "LayoutConstraint":
            return operands[0]
        case "mhlo.topk" | "stablehlo.dynamic_top_k":
            return _top_k(operands[0], _sizes(operands[1])[0] if operands[1:] else node.type().shape[-1])  # type: ignore[arg-type]
        case "stablehlo.dynamic_rng_bit_generator":
            return _random_bits(node, *operands)
        case "stablehlo.dynamic_reduce_window" | "ProductOfElementaryHouseholderReflectors":
            return node.evaluator.apply(f"stablehlo.{target.rpartition('.')[2]}", node.operation, *operands)
        case _ if (formula := _CHLO.get(target.removeprefix("mhlo."))) is not None and "." in target:
            return mapped(formula, *operands)
    raise UnsupportedError(f"'{target}' is a call into a library, which is not supported")


def _broadcasting(node: Node, *operands: Tensor) -> Tensor:
    rank = max(x.rank for x in operands)
    name = node.name.removeprefix("broadcast_")
    axes = node.ints("broadcast_dimensions", default=[])
    aligned = [_in_dimensions(x, axes, rank) if axes and x.rank < rank else x for x in operands]
    return (
        _compare(node, aligned[0], aligned[1], broadcasts=True)
        if name == "compare"
        else mapped(_FORMULAS[name], *aligned, broadcasts=True)
    )


CONVERTERS = Converters({f"stablehlo.{name}": converter for name, converter in _OWN.items()})
CONVERTERS.update({f"chlo.{name}": mapping(formula) for name, formula in _CHLO.items()})
CONVERTERS.update({f"chlo.broadcast_{name}": _broadcasting for name in (*_FORMULAS, "compare")})
CONVERTERS["chlo.constant"] = _OWN["constant"]
CONVERTERS["chlo.constant_like"] = lambda node, x: ops.broadcast_to(node.constant("value"), x.shape)
CONVERTERS["chlo.top_k"] = lambda node, x: _top_k(x, node.number("k", default=node.unnamed(Number)))
CONVERTERS["chlo.next_after"] = lambda node, x, towards: special.next_after(x, conformed(towards, x.shape))
CONVERTERS["sdy.sharding_constraint"] = lambda node, x: x
