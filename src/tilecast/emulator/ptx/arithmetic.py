"""PTX instructions that compute a value in each lane."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from tilecast.emulator.machine import Instruction
from tilecast.emulator.memory import Array
from tilecast.emulator.numbers import bit_field, flushed, fused_multiply_add, high_product, leading_zeros, saturated
from tilecast.emulator.ptx.state import TYPES, U32, U64, Decoder, PtxMachine, Statement, parts

_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_PAIRS = {"f16x2": "f16", "bf16x2": "bf16", "f32x2": "f32", "s16x2": "s16", "u16x2": "u16"}
_COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


def _doubled(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _quotient(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b


def _permuted(a: Array, b: Array, control: Array) -> Array:
    both = a.astype(U64) | b.astype(U64) << 32
    result = np.zeros((1, 1), U32)
    for n in range(4):
        choice = control >> 4 * n
        byte = (both >> 8 * (choice & 7) & 255).astype(U32)
        result = result | np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * n
    return result


def _inserted(field: Array, base: Array, start: Array, length: Array) -> Array:
    mask = ((np.ones_like(base) << length.astype(base.dtype)) - 1) << start.astype(base.dtype)
    return np.asarray(base & ~mask | field << start.astype(base.dtype) & mask)


# Each with how many of its operands have the instruction's type. The others are 32-bit counts.
_OPERATIONS: dict[str, tuple[int, Callable[..., Array]]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "mul": (2, np.multiply),
    "mad": (3, lambda a, b, c: a * b + c),
    "fma": (3, fused_multiply_add),
    "div": (2, _quotient),
    "rem": (2, np.fmod),
    "neg": (1, np.negative),
    "abs": (1, np.abs),
    "min": (3, lambda *x: reduce(np.fmin, x)),
    "max": (3, lambda *x: reduce(np.fmax, x)),
    "copysign": (2, lambda sign, x: np.copysign(x, sign)),
    "sqrt": (1, np.sqrt),
    "rcp": (1, np.reciprocal),
    "ex2": (1, np.exp2),
    "and": (2, np.bitwise_and),
    "or": (2, np.bitwise_or),
    "xor": (2, np.bitwise_xor),
    "not": (1, np.invert),
    "shl": (1, lambda x, n: x << np.minimum(n, 127).astype(x.dtype)),
    "shr": (1, lambda x, n: x >> np.minimum(n, 127).astype(x.dtype)),
    "bfe": (1, bit_field),
    "bfi": (2, _inserted),
    "prmt": (2, _permuted),
    "clz": (1, leading_zeros),
    "popc": (1, lambda x: np.bitwise_count(x).astype(U32)),
}
_VARIANTS: dict[tuple[str, str], Any] = {
    ("min", "NaN"): lambda *x: reduce(np.minimum, x),
    ("max", "NaN"): lambda *x: reduce(np.maximum, x),
    ("mul", "hi"): high_product,
    ("mad", "hi"): lambda a, b, c: high_product(a, b) + c,
    ("mul", "wide"): lambda a, b: a.astype(_doubled(a.dtype)) * b,
    ("mad", "wide"): lambda a, b, c: a.astype(c.dtype) * b + c,
}
_PLAIN_MODIFIERS = {"rn", "lo", "approx", "ftz", "full", "NaN", "hi", "wide", "relu", *TYPES, *_PAIRS}


def _operation(s: Statement) -> Instruction:
    if not _PLAIN_MODIFIERS.issuperset(s.modifiers):
        raise KeyError(s.text)
    typed, function = _OPERATIONS[s.name]
    target, *sources = s.operands
    pair = _PAIRS.get(s.modifiers[-1])
    dtype = TYPES[pair or s.modifiers[-1]]
    flushes = s.has("ftz")
    types: list[Any] = [dtype if n < typed else U32 for n in range(len(sources))]
    if s.has("wide"):
        types[2:] = [_doubled(dtype)] * len(sources[2:])
    function = next((_VARIANTS[s.name, each] for each in s.modifiers if (s.name, each) in _VARIANTS), function)

    def execute(m: PtxMachine) -> None:
        if pair:
            both = np.dtype(f"u{2 * dtype.itemsize}")
            values = [np.ascontiguousarray(m.whole(source, both)).view(dtype) for source in sources]
        else:
            values = [m.get(source, each) for source, each in zip(sources, types, strict=True)]
        result = flushed(function(*map(flushed, values))) if flushes else function(*values)
        result = np.maximum(result, 0) if s.has("relu") else result
        m.set(target, result.view(both) if pair else result)

    return s.does(execute)


def _funnel_shift(s: Statement) -> Instruction:
    def execute(m: PtxMachine) -> None:
        low, high, count = (m.get(source, U32).astype(U64) for source in s.operands[1:])
        both = high << 32 | low
        count = np.minimum(count, 32) if s.has("clamp") else count & 31
        m.set(s.operands[0], (both << count >> 32 if s.modifiers[0] == "l" else both >> count).astype(U32))

    return s.does(execute)


def _compare(s: Statement) -> Instruction:
    relation = s.modifiers[0]
    pair = _PAIRS.get(s.modifiers[-1])
    is_unordered = len(relation) == 3 and relation[2] == "u"
    dtype = TYPES[pair or s.modifiers[-1]]
    compare = _COMPARISONS[relation[:2] if is_unordered else relation]

    def execute(m: PtxMachine) -> None:
        a, b = (m.vector(x, U32).view(dtype) if pair else m.get(x, dtype)[..., None] for x in s.operands[1:])
        m.set_vector(s.operands[0].replace("|", ","), compare(a, b) | _COMPARISONS["nan"](a, b) * is_unordered)

    return s.does(execute)


def _select(s: Statement) -> Instruction:
    target, a, b, condition = s.operands
    (dtype,) = s.types
    return s.does(lambda m: m.set(target, np.where(m.get(condition, TYPES["pred"]), m.get(a, dtype), m.get(b, dtype))))


def _move(s: Statement) -> Instruction:
    target, source = s.operands
    dtype = s.types[-1]
    count = max(len(parts(target)), len(parts(source)))
    piece = np.dtype(f"u{dtype.itemsize // count}")
    if len(parts(source)) > 1:
        return s.does(lambda m: m.set(target, m.vector(source, piece).view(dtype)[..., 0]))
    if count > 1:
        return s.does(lambda m: m.set_vector(target, m.vector(source, dtype).view(piece)))

    def execute(m: PtxMachine) -> None:
        """The assembler gives a moved accumulator the same register, so it stays in flight under its new name."""
        m.set(target, m.raw(source, dtype))
        if source in m.product_of or target in m.product_of:
            groups = m.product_of[source][m.rows] if source in m.product_of else -1
            m.product_of.setdefault(target, np.full(m.waves, -1))[m.rows] = groups

    return s.does(execute)


def _converted(x: Array, target: np.dtype[Any], s: Statement) -> Array:
    if x.dtype.kind in "iu":
        if s.has("sat") and target.kind in "iu":
            return saturated(x, target)
        return x.astype(target)
    if rounding := _ROUNDINGS.get(s.modifiers[0]):
        x = rounding(x)
    x = np.clip(np.nan_to_num(x), 0, 1) if s.has("sat") and target.kind not in "iu" else x
    x = np.where(x < 0, 0, x) if s.has("relu") else x
    return saturated(x, target) if target.kind in "iu" else x.astype(target)


def _convert(s: Statement) -> Instruction:
    pair = _PAIRS.get(s.modifiers[-2])
    source = TYPES[s.modifiers[-1]]
    target = TYPES[pair or s.modifiers[-2]]
    if not {"rn", "sat", "relu", *_ROUNDINGS}.issuperset(s.modifiers[:-2]):
        raise KeyError(s.text)

    def execute(m: PtxMachine) -> None:
        values = [_converted(m.whole(operand, source), target, s) for operand in s.operands[1:]]
        m.set(s.operands[0], np.stack(values[::-1], -1).view(U32)[..., 0] if pair else values[0])

    return s.does(execute)


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(_OPERATIONS, _operation),
    "shf": _funnel_shift,
    "setp": _compare,
    "selp": _select,
    "mov": _move,
    "cvta": _move,  # Global addresses are generic ones, and a parameter's address is its number.
    "cvt": _convert,
}
