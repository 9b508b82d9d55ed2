"""Counter-based random numbers: each is a function of a key and its position, so any thread can make any of them.

The generators are those of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011). Their words are laid
out as XLA lays them out, so that a JAX program gives the same numbers here.
"""

import math
from collections.abc import Sequence

import numpy as np

from tilecast.ir.expr import Expr, Size, as_index, index
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph.recording import compute, current_recording
from tilecast.ir.graph.tensors import Constant, State, Tensor
from tilecast.ops import formulas as f
from tilecast.ops.core import checked_shape, elementwise
from tilecast.ops.views import pick, replaced
from tilecast.runtime.abi import UNSEEDED_STATE
from tilecast.support.dtypes import F32, F64, U32, U64, DType

_NO_SEED = -1


def _halves(x: Expr) -> list[Expr]:
    return [x.to(U32), (x >> 32).to(U32)]


def _joined(low: Expr, high: Expr) -> Expr:
    return low.to(U64) | high.to(U64) << 32


def _threefry(key: Expr, counter: Expr) -> list[Expr]:
    """Threefry-2x32, with 20 rounds."""
    keys = _halves(key)
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = (word + own for word, own in zip(_halves(counter), keys, strict=False))
    for group in range(1, 6):
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a += b
            b = (b << rotation | b >> 32 - rotation) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return [a, b]


def _philox(key: Expr, low: Expr, high: Expr) -> list[Expr]:
    """Philox-4x32, with 10 rounds."""
    first, second = _halves(key)
    a, b, c, d = (*_halves(low), *_halves(high))
    for _ in range(10):
        low_a, high_a = _halves(a.to(U64) * 0xD2511F53)
        low_c, high_c = _halves(c.to(U64) * 0xCD9E8D57)
        a = high_c ^ b ^ first
        b = low_c
        c = high_a ^ d ^ second
        d = low_a
        first, second = first + 0x9E3779B9, second + 0xBB67AE85
    return [a, b, c, d]


def _one_of(words: Sequence[Expr], which: Expr) -> Expr:
    return select(which.eq(0), words[0], _one_of(words[1:], which - 1)) if words[1:] else words[0]


def philox_bits(state: Tensor, shape: Sequence[Size], dtype: DType) -> tuple[Tensor, Tensor]:
    """The next state and the bits, from a key and one or two words of a counter. `dtype` is unsigned."""
    key, low = state[0], state[1]
    high = state[2 if state.shape[0].value == 3 else 0]
    each = 2 if dtype is U64 else 4

    def advanced(steps: Expr) -> tuple[Expr, Expr]:
        return low + steps.to(U64), high + (low + steps.to(U64) < low).to(U64)

    def bits(*i: Expr) -> Expr:
        position = index.ravel(i, shape)
        words = _philox(key, *advanced(position // each))
        return _one_of([_joined(*words[:2]), _joined(*words[2:])] if dtype is U64 else words, position % each).to(dtype)

    following = [key, *advanced(index.ceildiv(index.product(shape), each))]
    return compute(state.shape, lambda i: _one_of(following, i)), compute(shape, bits)


def threefry_bits(state: Tensor, shape: Sequence[Size], dtype: DType) -> tuple[Tensor, Tensor]:
    """As `philox_bits`. A counter's two words go to neighbours along the first even axis, or else the longest."""
    extents = list(map(as_index, shape)) or [as_index(1)]
    lengths = [extent.value or 0 for extent in extents]
    axis = next((n for n, length in enumerate(lengths) if length % 2 == 0), lengths.index(max(lengths)))
    counters = extents if dtype is U64 else replaced(extents, axis, index.ceildiv(extents[axis], 2))

    def bits(*i: Expr) -> Expr:
        at = list(i) or [as_index(0)]
        position = index.ravel(at if dtype is U64 else replaced(at, axis, at[axis] // 2), counters)
        words = _threefry(state[0], state[1] + position.to(U64))
        return _joined(*words) if dtype is U64 else _one_of(words, at[axis] % 2).to(dtype)

    used = index.product(counters).to(U64)
    return compute(state.shape, lambda i: select(i.eq(1), state[i] + used, state[i])), compute(shape, bits)


def generator(seed: int | None = None) -> State:
    """Philox's key and counter, as a state of the module, so that each call gives new numbers."""
    generators = current_recording().generators
    key = _NO_SEED if seed is None else seed % 2**64
    if key not in generators:
        name = UNSEEDED_STATE if seed is None else f"random numbers from seed {key}"
        initial = None if seed is None else Constant(np.array([key, 0, 0], np.uint64))
        generators[key] = State(name, [3], U64, initial)
    return generators[key]


def random_bits(shape: Sequence[Size], word: DType, seed: int | None = None) -> Tensor:
    states = current_recording().states
    state = generator(seed)
    states[state], bits = philox_bits(states.get(state, state), checked_shape(shape), word)
    return bits


def uniform(shape: Sequence[Size], dtype: DType = F32, seed: int | None = None) -> Tensor:
    """In [0, 1)."""
    word = U64 if dtype is F64 else U32
    digits = {"f16": 11, "bf16": 8, "f64": 53}.get(dtype.name, 24)
    bits = random_bits(shape, word, seed)
    return compute(bits.shape, lambda *i: ((bits[i] >> word.bits - digits).to(dtype.widened) * 2.0**-digits).to(dtype))


def normal(shape: Sequence[Size], dtype: DType = F32, seed: int | None = None) -> Tensor:
    """By the Box-Muller transform."""
    pairs = uniform([2, *shape], dtype.widened, seed)
    return elementwise(
        lambda u, v: (f.sqrt(-2 * f.log(1 - u)) * f.cos(2 * math.pi * v)).to(dtype),
        pick(pairs, 0, 0),
        pick(pairs, 0, 1),
    )
