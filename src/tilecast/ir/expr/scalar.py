"""Operations on single values. Constructors fold constants and drop identities, but never change a result."""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from tilecast.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    UNBOUNDED,
    ZERO,
    Expr,
    Operand,
    Size,
    as_index,
    complex_numbers,
    const,
    index,
    intern,
)
from tilecast.support.dtypes import BOOL, I32, I64, INDEX, POINTER, DType


@dataclass(frozen=True)
class Operation:
    cost: int = 1  # Roughly, in vector instructions.
    fold: Callable[..., Any] | None = None  # Given only where NumPy's result is exactly that of the generated code.
    on_indices: Callable[..., Expr] | None = None


OPERATIONS = {
    "add": Operation(1, np.add, index.add),
    "sub": Operation(1, np.subtract, index.sub),
    "mul": Operation(1, np.multiply, index.mul),
    "div": Operation(6, np.divide),  # Floats only.
    "moderate_div": Operation(6),  # By a number far from 0 and from infinity, so that its reciprocal will do.
    "quotient": Operation(30),  # Integers, rounded towards zero. Dividing by zero gives zero.
    "unguarded_quotient": Operation(30),  # What `lower` leaves of it.
    "floordiv": Operation(4, None, index.floordiv),  # Indices only, as is mod.
    "mod": Operation(4, None, index.mod),
    "min": Operation(1, np.minimum, index.minimum),  # NaN wins, in max too.
    "max": Operation(1, np.maximum, index.maximum),
    "neg": Operation(1, np.negative, lambda x: index.sub(ZERO, x)),
    "abs": Operation(1, np.abs, lambda x: index.maximum(x, index.sub(ZERO, x))),
    "fma": Operation(),
    "sqrt": Operation(8, np.sqrt),
    "floor": Operation(1, np.floor),
    "ceil": Operation(1, np.ceil),
    "trunc": Operation(1, np.trunc),
    "round": Operation(1, np.rint),  # Ties go to even.
    "and": Operation(1, np.bitwise_and),
    "or": Operation(1, np.bitwise_or),
    "xor": Operation(1, np.bitwise_xor, index.xor),
    "not": Operation(1, np.invert),
    "shl": Operation(),  # By less than the type's width, as is shr.
    "shr": Operation(),
    "lt": Operation(1, np.less, index.less),
    "le": Operation(1, np.less_equal, lambda a, b: index.less(a, index.add(b, ONE))),
    "eq": Operation(1, np.equal, index.equal),
    "select": Operation(),
    "cast": Operation(),
    "bitcast": Operation(0),
    "exp2": Operation(4),  # On GPUs only, as is the next. Denormal results may be 0.
    "max_number": Operation(),  # NaN loses.
    # `maths` spells these out in the operations above.
    "in_order": Operation(0),  # Its operand, marked as a comparison that sorts.
    "exp": Operation(16),
    "exp_of_nonpositive": Operation(12),
    "log": Operation(24),
    "tanh": Operation(16),
    "erf": Operation(16),
    "normal_cdf": Operation(16),
    "sin": Operation(32),
    "cos": Operation(32),
    "pow": Operation(120),
}
COMPARISONS = ("lt", "le", "eq")
_ON_TRUTH_VALUES = {"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor"}
_ON_FLOATS = frozenset({"div", "sqrt", "exp", "exp_of_nonpositive", "log", "tanh", "erf", "sin", "cos"})

# i64 arithmetic on sizes becomes index arithmetic while its coefficients stay too small to wrap.
_LARGEST_COEFFICIENT = 2**31


def _typed(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    """Give Python numbers the type of the expressions beside them."""
    dtype = None
    for x in operands:
        if isinstance(x, Expr):
            if dtype is not None and x.dtype is not dtype:
                raise TypeError(f"operands of mixed types: {dtype} and {x.dtype}")
            dtype = x.dtype
    return tuple([x if isinstance(x, Expr) else const(x, dtype or INDEX) for x in operands])


def apply(op: str, *operands: Operand) -> Expr:
    args = _typed(operands)
    dtype = args[0].dtype
    if dtype is BOOL:
        op = _ON_TRUTH_VALUES.get(op, op)
    operation = OPERATIONS[op]
    if dtype is INDEX and operation.on_indices:
        return operation.on_indices(*args)
    if dtype.is_complex:
        return complex_numbers.apply(op, *args)
    if dtype.widened is not dtype:
        wide = apply(op, *(cast(arg, dtype.widened) for arg in args))
        return wide if op in COMPARISONS else cast(wide, dtype)
    if op in _ON_FLOATS and not dtype.is_float:
        raise TypeError(f"{op} takes floats, not {dtype}")
    result_type = BOOL if op in COMPARISONS else dtype
    if operation.fold and all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            return const(operation.fold(*(dtype.numpy.type(arg.attr) for arg in args)), result_type)
    simpler = _on_sizes(op, args) if dtype in (I64, I32) else None
    if simpler is None:
        simpler = _drop_identity(op, args)
    return intern(op, result_type, args) if simpler is None else simpler


def _known_index(x: Expr) -> Expr | None:
    """The index that an i64 was made from. Some models hold their sizes in i32, where those are taken to fit."""
    match x:
        case Expr("const"):
            return const(x.attr)
        case Expr("cast", (source,)) if source.dtype is INDEX and (
            x.dtype is I64 or (x.dtype is I32 and index.is_size(source))
        ):
            return source
    return None


def _on_sizes(op: str, args: tuple[Expr, ...]) -> Expr | None:
    """Keep shape computations and aranges, which models do in i64, in reach of the index algebra."""
    indices = [known for arg in args if (known := _known_index(arg)) is not None]
    if len(indices) != len(args):
        return None
    if op == "quotient" and indices[0].low >= 0 and indices[1].low >= 0 and indices[1] is not ZERO:
        return cast(select(indices[1].eq(0), ZERO, indices[0] // indices[1]), args[0].dtype)
    if (on_indices := OPERATIONS[op].on_indices) is None:
        return None
    if op == "xor" and not all(x.low >= 0 and x.high < math.inf for x in indices):
        return None
    result = on_indices(*indices)
    if result.dtype is BOOL:
        return result
    small = all(abs(c) < _LARGEST_COEFFICIENT for c in index.terms(result).values())
    return cast(result, args[0].dtype) if small and not _may_wrap(result, args[0].dtype) else None


def _may_wrap(x: Expr, dtype: DType) -> bool:
    """Sizes are taken to fit. A power of a position, as in a hash of an arange, need not."""
    is_power = any(sum(not index.is_size(atom) for atom in monomial) > 1 for monomial in index.terms(x))
    return is_power and max(-x.low, x.high) > dtype.limits[1]


def _drop_identity(op: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    if op in ("add", "mul", "and", "or", "max", "min") and a.op == "const":
        a, b = b, a
    match op, b.value:
        case ("mul" | "div" | "quotient", 1):
            return a
        case ("add" | "sub", 0) if not a.dtype.is_float or (math.copysign(1, b.value) < 0) == (op == "add"):
            return a
        case ("max" | "min", limit) if limit is not None and limit == a.dtype.limits[op == "min"]:
            return a
        case ("and", True) | ("or", False):
            return a
        case ("and", False) | ("or", True):
            return b
        case ("and" | "or" | "min" | "max", _) if a is b:
            return a
        case ("not", _) if a.op == "not":
            return a.args[0]
        case ("not", _) if a.op == "lt" and a.args[0].dtype is INDEX:
            return a.args[0] >= a.args[1]
    return None


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Both sides are evaluated: a load that may be out of bounds needs a mask of its own."""
    a, b = _typed((if_true, if_false))
    if condition is TRUE or a is b:
        return a
    if condition is FALSE:
        return b
    if a is TRUE and b is FALSE:
        return condition
    if a.dtype.is_complex:
        return complex_numbers.partwise(partial(select, condition), a, b)
    if condition.op == "not":
        return select(condition.args[0], b, a)
    x, y = (
        map(_known_index, (a, b))
        if a.dtype is I64
        or (a.dtype is I32 and not condition.reads_memory and all(v.op == "size" for v in condition.free))
        else (None, None)
    )
    if x is not None and y is not None and max(abs(x.value or 0), abs(y.value or 0)) < _LARGEST_COEFFICIENT:
        return cast(select(condition, x, y), a.dtype)
    return intern("select", a.dtype, (condition, a, b), None, (min(a.low, b.low), max(a.high, b.high)))


def cast(x: Expr, dtype: DType) -> Expr:
    if x.dtype is dtype:
        return x
    if x.dtype.is_coded or dtype.is_coded:
        from tilecast.ir.expr.byte_codes import decode, encode  # They are written in this file's operations.

        return cast(decode(x), dtype) if x.dtype.is_coded else encode(x, dtype)
    if dtype is BOOL:
        return x.ne(0)
    if x.dtype.is_complex or dtype.is_complex:
        real, imaginary = (cast(part, dtype.real) for part in complex_numbers.parts(x))
        return complex_numbers.pair(real, imaginary) if dtype.is_complex else real
    if x.op == "const" and (dtype.is_float or math.isfinite(x.attr)):
        # Through NumPy's own integer, since a Python float on the way would round twice.
        return const(np.asarray(x.attr).astype(dtype.numpy) if dtype.is_float else x.attr, dtype)
    if x.op == "cast" and (_holds(x.dtype, x.args[0].dtype) or _known_index(x) is not None):
        return cast(x.args[0], dtype)
    if dtype is not dtype.widened and x.dtype is not dtype.widened:
        x = cast(x, dtype.widened)
    elif x.dtype is not x.dtype.widened and dtype is not x.dtype.widened:
        x = cast(x, x.dtype.widened)
    bounded = dtype is INDEX and not x.dtype.is_float and x.dtype.bytes < 8
    return intern("cast", dtype, (x,), None, x.dtype.limits if bounded else UNBOUNDED)


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether converting from `narrow` to `wide` changes no value."""
    if wide.is_float or narrow.is_float:
        return narrow.is_float and wide.is_float and wide.bytes > narrow.bytes
    return wide.limits[0] <= narrow.limits[0] and narrow.limits[1] <= wide.limits[1]


def bitcast(x: Expr, dtype: DType) -> Expr:
    x = x.args[0] if x.op == "bitcast" else x
    return x if x.dtype is dtype else intern("bitcast", dtype, (x,))


def minimum(a: Operand, b: Operand) -> Expr:
    return apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return apply("max", a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def multiply_add(a: Operand, b: Operand, c: Operand) -> Expr:
    """a*b + c, rounded once where the machine can."""
    x, y, z = _typed((a, b, c))
    return apply("fma", x, y, z) if x.dtype.is_float else x * y + z


def is_nan(x: Expr) -> Expr:
    return x.ne(x) if x.dtype.real.is_float else FALSE


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(operator.and_, conditions, TRUE)


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that `all_of` would make it of."""
    if condition.op == "and":
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [] if condition is TRUE else [condition]


def in_range(position: Expr, extent: Size) -> Expr:
    return (position >= 0) & (position < extent)


def load(pointer: Expr, offset: Size, dtype: DType, mask: Expr = TRUE) -> Expr:
    """Element `offset` of the array at `pointer`. Where `mask` fails, nothing is read and the value is 0."""
    return const(0, dtype) if mask is FALSE else intern("load", dtype, (pointer, as_index(offset), mask))


def advance(pointer: Expr, offset: Size, dtype: DType) -> Expr:
    """The address of element `offset`."""
    return intern("advance", POINTER, (pointer, as_index(offset)), dtype)
