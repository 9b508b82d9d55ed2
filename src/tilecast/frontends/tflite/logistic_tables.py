"""The logistic function and tanh on 16-bit codes, as LiteRT's integer LSTM works them out.

It follows gemmlowp's fixed-point method: a polynomial for exp on a quarter, a factor for each higher bit, and three of
Newton's steps for the division. Here that is done once for every code. Results have 15 bits of fraction.
"""

import math
from functools import cache

import numpy as np

from tilecast.runtime.arrays import Array

_ONE = 2**15 - 1
_CODES = np.arange(-(2**15), 2**15, dtype=np.int64)


def _fixed(value: float, fraction_bits: int = 15) -> int:
    return round(value * (1 << fraction_bits))


def _times(a: Array, b: Array | int) -> Array:
    return np.asarray(np.minimum(a * b + 2**14 >> 15, _ONE))


def _shifted(x: Array, bits: int) -> Array:
    """To the left it saturates, and to the right it rounds ties away from 0."""
    if bits >= 0:
        return np.clip(x << bits, -(2**15), _ONE)
    return np.asarray(x - (x < 0) + (1 << -bits - 1) >> -bits)


def _exp(x: Array, whole_bits: int) -> Array:
    """Of what is not positive."""
    quarter = 1 << 13 - whole_bits
    rest = (x & quarter - 1) - quarter
    near = _shifted(rest, whole_bits) + _fixed(1 / 8)
    square = _times(near, near)
    higher = _times(_shifted(_times(square, square), -2) + _times(square, near), _fixed(1 / 3))
    centre = _fixed(math.exp(-1 / 8))
    result = np.minimum(centre + _times(near + _shifted(higher + square, -1), centre), _ONE)
    for power in range(-2, min(whole_bits, 5)):
        result = np.where(rest - x & quarter << power + 2, _times(result, _fixed(math.exp(-(2.0**power)))), result)
    return np.where(x < -128 * quarter, 0, result)


def _twice_reciprocal(x: Array) -> Array:
    """2 / (1 + x), with 13 bits of fraction."""
    half = x + _ONE + 1 >> 1
    guess = _fixed(48 / 17, 13) + _times(half, _fixed(-32 / 17, 13))
    for _ in range(3):
        guess = guess + _shifted(_times(guess, 2**13 - _times(half, guess)), 2)
    return guess


@cache
def logistic_table() -> Array:
    """From the least code on. Codes have 3 bits before the point."""
    above = _shifted(_twice_reciprocal(_exp(-abs(_CODES), 3)), 1)
    return np.select([_CODES > 0, _CODES < 0], [above, _ONE - above], 2**14).astype(np.int16)


@cache
def tanh_table(whole_bits: int) -> Array:
    above = _shifted(_twice_reciprocal(_exp(-abs(_CODES), whole_bits + 1)) - 2**13, 2)
    return (np.sign(_CODES) * above).astype(np.int16)
