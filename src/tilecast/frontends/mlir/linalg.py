"""The `linalg` dialect. A named operation is a generic one whose maps follow from its name. See also `node`."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.mlir import arith
from tilecast.frontends.mlir.affine import AffineMap, affine_map, arity
from tilecast.frontends.mlir.node import Node, mapped
from tilecast.frontends.mlir.short_forms import SEGMENTS
from tilecast.frontends.mlir.values import conformed, scalar
from tilecast.frontends.program import Converter, Converters
from tilecast.ir.expr import ONE, ZERO, Expr, fresh_axis, index, reduction, size, variable
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import BOOL, DType

CONVERTERS = Converters()
Payload = Callable[
    [Sequence[Expr], Sequence[Expr]], Sequence[Expr]
]  # From the loops' indices and the operands' elements.


def ins_and_outs(node: Node, operands: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    count = (
        len(node.raw("ins", default=[]))
        if "outs" in node.operation.attributes
        else node.ints(SEGMENTS, default=len(operands) - len(node.operation.results))[0]
    )
    return operands[:count], operands[count:]


@dataclass(frozen=True)
class _Loops:
    """Loops that read each operand through its map. Those that the results' maps lack are reductions."""

    maps: Sequence[AffineMap]
    operands: Sequence[Tensor]
    axes: list[Expr]

    @classmethod
    def over(cls, count: int, maps: Sequence[AffineMap], operands: Sequence[Tensor]) -> "_Loops":
        probes = [size(f"loop {n}") for n in range(count)]
        extents: dict[Expr, Expr] = {}
        for indices, x in reversed(list(zip(maps, operands, strict=True))):
            ops.require_rank(x, len(indices(probes)), "an operand with this map")
            for position, extent in zip(indices(probes), x.shape, strict=True):
                if position in probes:
                    extents[position] = ops.same_extent(extents.get(position, extent), extent, "the sizes of a loop")
        axes = [ZERO if extents[probe] is ONE else fresh_axis(extents[probe]) for probe in probes]
        is_empty = index.product(extents.values()).eq(0)
        for indices, x in zip(maps, operands, strict=True):
            for probe, position, extent in zip(indices(probes), indices(axes), x.shape, strict=True):
                if probe not in probes and not index.within(position, extent):
                    low, high = (index.extreme(position, direction) for direction in (-1, 1))
                    if low is None or high is None:
                        raise UnsupportedError(f"the range of the index {probe} cannot be worked out")
                    require(
                        is_empty | ((low >= 0) & (high < extent)),
                        "it reads from {} to {} in a dimension of {}",
                        low,
                        high,
                        extent,
                    )
        return cls(maps, operands, axes)

    def run(self, inputs: int, payload: Payload) -> list[Tensor]:
        outs = self.operands[inputs:]
        reads = [x[indices(self.axes)] for indices, x in zip(self.maps, self.operands, strict=True)]
        places = [indices(self.axes) for indices in self.maps[inputs:]]
        summed = [axis for axis in self.axes if axis is not ZERO and axis not in places[0]]
        if any(
            {*place, ZERO} != {*self.axes, ZERO} - {*summed} or len({*place} - {ZERO}) != len(place) - place.count(ZERO)
            for place in places
        ):
            raise UnsupportedError("the map of each result must be a permutation of the parallel loops")

        def tensor(number: int, value: Expr) -> Tensor:
            shape = [ONE if axis is ZERO else axis.extent for axis in places[number]]
            return compute(
                shape,
                lambda *i: substitute(value, {a: b for a, b in zip(places[number], i, strict=True) if a is not ZERO}),
            )

        if not summed:
            return [tensor(n, value) for n, value in enumerate(payload(self.axes, reads))]
        totals = [variable(f"total{n}", x.dtype.real).to(x.dtype) for n, x in enumerate(outs)]
        plain = [
            _as_reduction(value, total, totals)
            for value, total in zip(payload(self.axes, [*reads[:inputs], *totals]), totals, strict=True)
        ]
        if all(plain):
            return [
                _combined(combine, conformed(out, whole.shape), whole)
                for n, (out, (reducer, term, combine)) in enumerate(zip(outs, filter(None, plain), strict=True))
                for whole in [tensor(n, reduction.bind(reducer, [term], summed))]
            ]

        def turn(step: Expr, *current: Tensor) -> list[Tensor]:
            values = payload(
                self.axes, [*reads[:inputs], *(x[place] for x, place in zip(current, places, strict=True))]
            )
            at = dict(zip(summed, index.unravel(step, [axis.extent for axis in summed]), strict=True))
            return [tensor(n, substitute(value, at)) for n, value in enumerate(values)]

        return ops.scan(index.product(axis.extent for axis in summed), outs, turn)


def _combined(combine: f.Formula, start: Tensor, total: Tensor) -> Tensor:
    is_zero = combine is operator.add and start[[fresh_axis(extent) for extent in start.shape]].value == 0
    return ops.cast(total if is_zero else ops.elementwise(combine, ops.cast(start, total.dtype), total), start.dtype)


_COMBINERS: dict[f.Formula, str] = {operator.add: "sum", operator.mul: "product", f.maximum: "max", f.minimum: "min"}
_COMBINERS |= {arith.max_number: "max", arith.min_number: "min"}


def _as_reduction(value: Expr, total: Expr, totals: Sequence[Expr]) -> tuple[str, Expr, f.Formula] | None:
    """The reducer, the term and their formula, if `value` combines `total` with something that involves no total."""
    wide = total.dtype.widened
    own = frozenset().union(*(each.free for each in totals))
    if total.dtype.is_complex or total.dtype.is_coded:
        return None
    top = value.to(wide).args[0].args[0] if wide is not total.dtype and value.op == "cast" else value
    for term in (
        (arg for arg in top.args if own.isdisjoint(arg.free) and arg.dtype is wide)
        if top.op != "select"
        else _leaves(top, own, wide)
    ):
        for combine, reducer in _COMBINERS.items():
            if top in (combine(total.to(wide), term), combine(term, total.to(wide))):
                if combine in (arith.max_number, arith.min_number):
                    term = f.select(f.is_nan(term), reduction.REDUCERS[reducer].identity(wide), term)
                elif term.op == "cast" and term.args[0].op == "cast" and term.args[0].args[0].op == "mul":
                    term = term.args[0].args[0].to(wide)  # Products are summed before they are rounded.
                return reducer, term, combine
    return None


def _leaves(choice: Expr, own: frozenset[Expr], dtype: DType) -> list[Expr]:
    return [x for x in (*choice.args, *choice.args[-1].args) if own.isdisjoint(x.free) and x.dtype is dtype]


def _maps(node: Node) -> tuple[int, list[AffineMap]]:
    attributes = node.raw("indexing_maps")
    return arity(attributes[0]), list(map(affine_map, attributes))


@CONVERTERS.of("linalg.generic")
def _generic(node: Node, *operands: Tensor) -> list[Tensor]:
    inputs = len(ins_and_outs(node, operands)[0])
    return _Loops.over(*_maps(node), operands).run(inputs, lambda axes, values: node.formulas(0, axes)(*values))


@CONVERTERS.of("linalg.index")
def _index(node: Node) -> Tensor:
    return scalar(node.evaluator.positions[node.number("dim", default=node.unnamed())])


@CONVERTERS.of("linalg.map")
def _map(node: Node, *operands: Tensor) -> list[Tensor]:
    count = len(node.operation.regions[0][0].arguments) if node.operation.regions else len(operands) - 1
    loops = _Loops.over(operands[-1].rank, [list] * len(operands), operands)
    return loops.run(len(operands) - 1, lambda axes, values: node.formulas(0, axes)(*values[:count]))


@CONVERTERS.of("linalg.reduce")
def _reduce(node: Node, *operands: Tensor) -> list[Tensor]:
    count = len(operands) // 2
    summed = node.ints("dimensions")
    maps: list[Any] = [list] * count + [lambda axes: [a for n, a in enumerate(axes) if n not in summed]] * count
    return _Loops.over(operands[0].rank, maps, operands).run(
        count, lambda axes, values: node.formulas(0, axes)(*values)
    )


def _widened(node: Node, value: Expr, dtype: DType) -> Expr:
    is_unsigned = node.word("cast", default="") == "cast_unsigned" or "unsigned" in node.name
    return (arith.as_unsigned(value) if is_unsigned and value.dtype is not dtype else value).to(dtype)


def _sum_of_products(node: Node, axes: Sequence[Expr], values: Sequence[Expr]) -> list[Expr]:
    *operands, total = values
    a, b, *zeros = (_widened(node, value, total.dtype) for value in operands)
    return [total + ((a - zeros[0]) * (b - zeros[1]) if zeros else a * b)]


def _lettered(
    spellings: Sequence[str], windows: dict[str, tuple[int, int]] | None = None
) -> tuple[int, list[AffineMap]]:
    """Maps from a letter for each dimension. In the first operand, a window's letter slides by its capital."""
    letters = list(dict.fromkeys("".join(spellings)))

    def indices(spelling: str, slides: dict[str, tuple[int, int]], axes: Sequence[Expr]) -> list[Expr]:
        at = dict(zip(letters, axes, strict=True))
        return [at[x] * slides[x][0] + at[x.upper()] * slides[x][1] if x in slides else at[x] for x in spelling]

    return len(letters), [partial(indices, each, {} if n else windows or {}) for n, each in enumerate(spellings)]


def _product(spelling: str) -> Converter:
    def convert(node: Node, *operands: Tensor) -> list[Tensor]:
        a, b, result = spelling.split() or ("", "", "")
        is_explicit = "indexing_maps" in node.operation.attributes
        loops = _maps(node) if is_explicit else _lettered([a, b, *[""] * (len(operands) - 3), result])
        return _Loops.over(*loops, operands).run(len(operands) - 1, partial(_sum_of_products, node))

    return convert


_PRODUCTS = {
    "matmul": "mk kn mn",
    "matmul_transpose_a": "km kn mn",
    "matmul_transpose_b": "mk nk mn",
    "matvec": "mk k m",
    "vecmat": "k kn n",
    "mmt4d": "mkac nkec mnae",
}
_PRODUCTS |= {f"batch_{name}": " ".join("b" + x for x in spelling.split()) for name, spelling in _PRODUCTS.items()}
_PRODUCTS |= {f"quantized_{name}": _PRODUCTS[name] for name in ("matmul", "batch_matmul")}
_PRODUCTS |= {"matmul_unsigned": _PRODUCTS["matmul"], "batch_reduce_matmul": "bmk bkn mn", "contract": ""}
CONVERTERS.update({f"linalg.{name}": _product(spelling) for name, spelling in _PRODUCTS.items()})
CONVERTERS["linalg.dot"] = lambda node, *operands: _Loops.over(*_lettered(["k", "k", ""]), operands).run(
    2, partial(_sum_of_products, node)
)


def _sliding(image: str, window: str, result: str, pooling: f.Formula | None = None) -> Converter:
    space = [letter for letter in image if letter in "dhw"]

    def convert(node: Node, *operands: Tensor) -> list[Tensor]:
        steps = (node.ints(name, default=[1] * len(space)) for name in ("strides", "dilations"))
        taps = "".join(letter.upper() if letter in space else letter for letter in window)
        loops = _lettered(
            [image, taps, *[""] * (len(operands) - 3), result], dict(zip(space, zip(*steps, strict=True), strict=True))
        )

        def pool(axes: Sequence[Expr], values: Sequence[Expr]) -> list[Expr]:
            return [pooling(values[-1], _widened(node, values[0], values[-1].dtype))] if pooling else []

        return _Loops.over(*loops, operands).run(
            len(operands) - 1, pool if pooling else partial(_sum_of_products, node)
        )

    return convert


_POOLINGS: dict[str, f.Formula] = {"sum": operator.add, "max": f.maximum, "min": f.minimum}
_POOLINGS |= {f"{name}_unsigned": arith.unsigned(_POOLINGS[name]) for name in ("max", "min")}
for _s in "w", "hw", "dhw":
    _last = f"n{_s}c"
    _first = f"nc{_s}"
    _conv = f"conv_{len(_s)}d"
    _LAYOUTS = [
        (_last, f"{_s}cf"),
        (_last, f"f{_s}c"),
        (_first, f"fc{_s}"),
        (f"ngc{_s}", f"fgc{_s}"),
        (f"ngc{_s}", f"gfc{_s}"),
        (f"n{_s}gc", f"gf{_s}c"),
    ]
    CONVERTERS[f"linalg.{_conv}"] = _sliding(_s, _s, _s)
    for _q, (_image, _window) in itertools.product(("", "_q"), _LAYOUTS):
        CONVERTERS[f"linalg.{_conv}_{_image}_{_window}{_q}"] = _sliding(_image, _window, _image.replace("c", "f"))
    for _q, (_image, _window) in itertools.product(
        ("", "_q"), [(_last, f"{_s}c"), (_last, f"{_s}cm"), (_first, f"c{_s}")]
    ):
        CONVERTERS[f"linalg.depthwise_{_conv}_{_image}_{_window}{_q}"] = _sliding(
            _image, _window, _image + "m" * ("m" in _window)
        )
    for _image, _name in itertools.product((_last, _first), _POOLINGS):
        CONVERTERS[f"linalg.pooling_{_image}_{_name}"] = _sliding(_image, _s, _image, _POOLINGS[_name])

_ELEMENTWISE: dict[str, f.Formula] = arith.FUNCTIONS | {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **dict.fromkeys(("max", "max_signed"), f.maximum),
    **dict.fromkeys(("min", "min_signed"), f.minimum),
    "max_unsigned": arith.unsigned(f.maximum),
    "min_unsigned": arith.unsigned(f.minimum),
    "div": f.divide,
    "div_unsigned": arith.unsigned(f.divide),
    "negf": operator.neg,
    "reciprocal": f.reciprocal,
    "square": lambda x: x * x,
    "select": f.select,
}


@CONVERTERS.of(*(f"linalg.{name}" for name in (*_ELEMENTWISE, "elementwise", "elemwise_unary", "elemwise_binary")))
def _elementwise(node: Node, *operands: Tensor) -> Tensor:
    *inputs, like = operands
    if "indexing_maps" in node.operation.attributes:
        count, maps = _maps(node)
        inputs = [
            _Loops.over(count, [maps[n], maps[-1]], [x, ops.full(like.shape, 0, x.dtype)]).run(
                1, lambda _, values: values[:1]
            )[0]
            for n, x in enumerate(inputs)
        ]
    typed = (x if x.dtype is BOOL else ops.cast(x, like.dtype) for x in inputs)
    return ops.broadcast_to(mapped(_ELEMENTWISE[node.word("kind", "fun", default=node.name)], *typed), like.shape)


@CONVERTERS.of("linalg.broadcast")
def _broadcast(node: Node, x: Tensor, like: Tensor) -> Tensor:
    return ops.broadcast_to(ops.unsqueeze(x, *node.ints("dimensions")), like.shape)


CONVERTERS.of("linalg.fill", "linalg.copy")(lambda node, x, like: ops.broadcast_to(ops.cast(x, like.dtype), like.shape))
CONVERTERS["linalg.transpose"] = lambda node, x, like: ops.transpose(x, node.ints("permutation"))
CONVERTERS["linalg.softmax"] = lambda node, x, like: ops.softmax(x, node.number("dimension"))
