"""Binary search in sorted rows, and looking keys up."""

import numpy as np

from tilecast.ir.expr import Expr
from tilecast.ir.expr.scalar import clamp, in_range, is_nan, select
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops.core import broadcast_to, elementwise, full, same_extent
from tilecast.runtime.arrays import Array
from tilecast.support.dtypes import I64, INDEX

_MOST_STEPS = 32  # For rows of a dynamic length.
_STEPS_AT_ONCE = 4
_SPARSEST_TABLE = 32  # Entries for each key.


def search_sorted(rows: Tensor, values: Tensor, right: bool = False) -> Tensor:
    """For each value, how many elements of its row come before it. With `right`, equal ones do too.

    A single row serves all values. Otherwise the leading dimensions of both are the same.
    """
    for own, other in zip(rows.shape[:-1], values.shape, strict=False):
        same_extent(own, other, "the leading dimensions of the sorted rows and of the values")
    length = rows.shape[-1]
    steps = int(min(length.high, 2**_MOST_STEPS - 1)).bit_length()

    def advanced(count: Expr, bit: int, at: tuple[Expr, ...]) -> Expr:
        last = count.to(INDEX) + (2**bit - 1)
        inside = in_range(last, length)
        element = rows.element([*at[: rows.rank - 1], clamp(last, 0, length - 1)], length > 0)
        follows = element > values[at] if right else element >= values[at]  # So NaN comes after everything.
        return select(inside & ~follows, count + 2**bit, count)

    def searched(counts: Tensor, bits: range) -> Tensor:
        def element(*at: Expr) -> Expr:
            count = counts[at]
            for bit in bits:
                count = advanced(count, bit, at)
            return count

        return compute(values.shape, element)

    counts = full(values.shape, 0, I64)
    for top in range(steps, 0, -_STEPS_AT_ONCE):
        counts = searched(counts, range(top - 1, max(top - _STEPS_AT_ONCE, 0) - 1, -1))
    return counts


def looked_up(x: Tensor, keys: Array, values: Array, default: float) -> Tensor:
    """For each element, the value of the first key that equals it, or else the default. NaN equals NaN."""
    keys, firsts = np.unique(keys, return_index=True)
    values = values[firsts]
    fill = np.array([default]).astype(values.dtype)
    if not len(keys):
        return broadcast_to(Constant(fill[0, ...]), x.shape)
    if x.dtype.is_integer and (span := int(keys[-1]) - int(keys[0]) + 1) <= _SPARSEST_TABLE * len(keys):
        dense = fill.repeat(span + 1)
        dense[keys.astype(np.int64) - keys[0]] = values
        table = Constant(dense)

        def directly(v: Expr) -> Expr:
            is_inside = (v >= int(keys[0])) & (v <= int(keys[-1]))
            return table[clamp(select(is_inside, v.to(I64) - int(keys[0]), span).to(INDEX), 0, span)]

        return elementwise(directly, x)
    for_nan = Constant(values[-1:] if np.isnan(keys[-1]) else fill)[0]  # It sorts last.
    ordered = Constant(keys[~np.isnan(keys)])
    results = Constant(values)

    def searched(v: Expr, count: Expr) -> Expr:
        place = clamp(count.to(INDEX), 0, max(len(ordered.array) - 1, 0))
        is_found = ordered[place].eq(v) & (ordered.size > 0)
        return select(is_found, results[place], select(is_nan(v), for_nan, Constant(fill)[0]))

    return elementwise(searched, x, search_sorted(ordered, x))
