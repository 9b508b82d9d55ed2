"""Reductions, as expressions that bind their own axes.

Since they nest, a whole softmax or attention is one expression, and a kernel decides where each part runs.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilecast.errors import UnsupportedError
from tilecast.ir.expr import ONE, ZERO, Expr, Size, as_index, complex_numbers, const, fresh_axis, index, intern, scalar
from tilecast.ir.expr.rewrite import substitute
from tilecast.support.dtypes import DType

# The most terms that are gathered one by one in their own type. Equal terms, the worst case, then lose 3e-6 in f32.
LONGEST_RUN = 256


@dataclass(frozen=True)
class Reducer:
    op: str
    identity: Callable[[DType], float]

    def start(self, dtype: DType) -> Expr:
        return const(self.identity(dtype), dtype)

    def step(self, total: Expr, term: Expr) -> Expr:
        if self.op == "add" and term.op == "mul":
            return scalar.multiply_add(term.args[0], term.args[1], total)
        return scalar.apply(self.op, total, term)


REDUCERS = {
    "sum": Reducer("add", lambda dtype: 0),
    "product": Reducer("mul", lambda dtype: 1),
    "max": Reducer("max", lambda dtype: dtype.limits[0]),
    "min": Reducer("min", lambda dtype: dtype.limits[1]),
}

# These reduce (score, value) pairs to the values' average, weighted by the softmax of the scores.
# They differ in where they give 0 rather than NaN: nowhere, where all scores are -inf, or everywhere.
SOFTMAX, SOFTMAX_ZERO_IF_MASKED, SOFTMAX_ZERO_IF_NAN = SOFTMAX_REDUCERS = ("softmax", "masked_softmax", "nan_softmax")


# A scatter binds the axes of its updates as a reduction does. Its operands are each update's row-major position
# in the result, the element that the result starts from, and the update. It may only be the whole body of a tensor.
SCATTERS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "scatter_replace": lambda old, new: new,
    **{f"scatter_{name}": reducer.step for name, reducer in REDUCERS.items()},
}

# Its operands are an integer key and a place, from 0 on. It gives the position of the key that a stable sort would put
# in that place. No formula does that quickly, so it has kernels of its own. It may only be the whole body of a tensor.
TOP_K = "position_of_least"
# The same with a place for every key, and a third operand: how many places, from the first on, will be read.
SORT = "position_in_order"

# One part of one element of a Fourier transform. Its operands are which part and which frequency, the two parts of the
# root of unity exp(-2πi j / n), and those of the signal at j. The length has no large prime factor, and if it is
# dynamic none but these. It may only be the whole body of a tensor.
FOURIER = "fourier"
DYNAMIC_PRIMES = 2, 3, 5, 7
LONGEST_FOURIER = 2**13

# These reduce a term over the places where walks end, such as the leaves of a forest. They bind three axes: the walks,
# the most steps that one takes, and a place. Their operands are a walk's first place, the place that follows a place,
# and the term there. A step leads to a greater place, or else stays for good. It may only be a tensor's whole body.
WALKS = {f"walk_{name}": reducer for name, reducer in REDUCERS.items()}


def bind(reducer: str, operands: Sequence[Expr], axes: Sequence[Expr]) -> Expr:
    if operands[-1].dtype.is_complex:
        count = 1 + (reducer in SCATTERS)  # A position is not taken apart.
        return _by_parts(reducer, lambda *parts: bind(reducer, [*operands[:-count], *parts], axes), operands[-count:])
    return intern("reduce", operands[-1].dtype, (*operands, *axes), (reducer, len(operands)))


def _by_parts(reducer: str, reduction: Callable[..., Expr], values: Sequence[Expr]) -> Expr:
    if not reducer.endswith(("sum", "replace")):
        raise UnsupportedError("not implemented for complex numbers")
    return complex_numbers.partwise(reduction, *values)


def reduce(reducer: str, extents: Sequence[Size], term: Callable[..., Expr]) -> Expr:
    """Reduce `term(*indices)` over all indices below `extents`."""
    indices = [ZERO if as_index(extent) is ONE else fresh_axis(extent) for extent in extents]
    value = term(*indices)
    axes = [position for position in indices if position is not ZERO]
    if any(axis.extent is ZERO for axis in axes):
        return REDUCERS[reducer].start(value.dtype)
    return bind(reducer, [value], axes) if axes else value


def reducer_of(reduction: Expr) -> str:
    name: str = reduction.attr[0]
    return name


def operands_of(reduction: Expr) -> tuple[Expr, ...]:
    return reduction.args[: reduction.attr[1]]


def axes_of(reduction: Expr) -> tuple[Expr, ...]:
    return reduction.args[reduction.attr[1] :]


def extent_of(reduction: Expr) -> Expr:
    return index.product(axis.extent for axis in axes_of(reduction))


def reduces(node: Expr, reducer: str, term: Expr, along: Expr) -> bool:
    """Whether `node` is the reduction of `term` over all of the axis `along`."""
    if node.op != "reduce" or reducer_of(node) != reducer or along in node.free:
        return False
    own, *others = axes_of(node)
    return not others and own.extent is along.extent and substitute(operands_of(node)[0], {own: along}) is term


def unrolled(node: Expr, longest: int = 16) -> Expr:
    """A short reduction written out term by term. Anything else is returned as it is."""
    if node.op != "reduce" or reducer_of(node) not in REDUCERS or not 0 < (extent_of(node).value or 0) <= longest:
        return node
    axes = axes_of(node)
    (term,) = operands_of(node)
    points = itertools.product(*(range(axis.extent.value) for axis in axes))
    terms = (substitute(term, dict(zip(axes, point, strict=True))) for point in points)
    return functools.reduce(REDUCERS[reducer_of(node)].step, terms)


def is_scatter(body: Expr) -> bool:
    return body.op == "reduce" and reducer_of(body) in SCATTERS


def is_top_k(body: Expr) -> bool:
    return body.op == "reduce" and reducer_of(body) in (TOP_K, SORT)


def is_sort(body: Expr) -> bool:
    return body.op == "reduce" and reducer_of(body) == SORT


def is_fourier(body: Expr) -> bool:
    return body.op == "reduce" and reducer_of(body) == FOURIER


def is_walk(body: Expr) -> bool:
    return body.op == "reduce" and reducer_of(body) in WALKS


def stands_alone(body: Expr) -> bool:
    """Whether `body` is one around which nothing can be fused."""
    return body.op == "scan" or is_sealed(body)


def is_sealed(body: Expr) -> bool:
    """Whether it has a kernel of its own, or is an encoded weight or a further result. Passes leave it as it is."""
    return body.op in ("decoded", "result") or any(test(body) for test in (is_scatter, is_top_k, is_fourier, is_walk))


def scan(reducer: str, term: Expr, axis: Expr) -> Expr:
    """The running reduction of `term` along `axis`. It may only be the whole body of a tensor."""
    if term.dtype.is_complex:
        return _by_parts(reducer, lambda part: scan(reducer, part, axis), [term])
    return intern("scan", term.dtype, (term, axis), reducer)


def scan_as_reduction(running: Expr) -> Expr:
    """One element of a scan on its own. Unlike the scan, it holds whatever is put in place of the axis."""
    term, along = running.args
    start = REDUCERS[running.attr].start(term.dtype)
    return reduce(
        running.attr, [along.extent], lambda k: scalar.select(k <= along, substitute(term, {along: k}), start)
    )


def reduce_lanes(reducer: str, vector: Expr) -> Expr:
    return intern("reduce_lanes", vector.dtype, (vector,), REDUCERS[reducer].op)
