"""Binary search in sorted rows."""

from tilecast.ir.expr import Expr
from tilecast.ir.expr.scalar import clamp, in_range, select
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops.core import full, same_extent
from tilecast.support.dtypes import I64, INDEX

_MOST_STEPS = 32  # For rows of a dynamic length.
_STEPS_AT_ONCE = 4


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
