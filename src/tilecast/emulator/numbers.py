"""Arithmetic that both instruction sets have and NumPy lacks."""

import ml_dtypes
import numpy as np

from tilecast.emulator.memory import Array

BF16 = np.dtype(ml_dtypes.bfloat16)


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    if a.dtype != np.float64:
        return np.asarray(a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)).astype(a.dtype)
    # Dekker's product gives the rounding error of a * b exactly, as long as nothing overflows.
    product = a * b
    a_high, b_high = (x * 134217729.0 - (x * 134217729.0 - x) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total = product + c
    exact = total + (((product - (total - (total - product))) + (c - (total - product))) + error)
    wide = (a.astype(np.longdouble) * b + c).astype(np.float64)
    is_moderate = np.isfinite(exact) & (exact != 0) & (abs(product) > 1e-280)
    return np.where(is_moderate, exact, wide)


def high_product(a: Array, b: Array) -> Array:
    """The upper half of the product of integers."""
    if a.itemsize == 8:
        wide = object
    elif a.dtype.kind == "i":
        wide = np.int64
    else:
        wide = np.uint64
    return np.asarray(a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)


def saturated(x: Array, dtype: np.dtype[np.integer]) -> Array:
    """Floats as integers: towards zero, NaN as 0, and clamped."""
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(x.astype(np.longdouble)), limits.min, limits.max).astype(dtype)


def flushed(x: Array) -> Array:
    return np.where(abs(x) < ml_dtypes.finfo(x.dtype).tiny, x * x.dtype.type(0), x)


def leading_zeros(x: Array) -> Array:
    smeared = x.view(f"u{x.itemsize}").copy()
    for step in range((8 * x.itemsize).bit_length() - 1):
        smeared |= smeared >> (1 << step)
    return np.asarray(8 * x.itemsize - np.bitwise_count(smeared)).astype(np.uint32)


def bit_field(x: Array, start: Array, length: Array) -> Array:
    """Extended by its sign if the type of `x` has one."""
    bits = 8 * x.itemsize
    start, length = (np.asarray(part).astype(x.dtype) for part in (start, length))
    length = np.minimum(length, bits - np.minimum(start, bits))
    return np.where(length == 0, 0, (x << (bits - start - length)) >> (bits - length)).astype(x.dtype)
