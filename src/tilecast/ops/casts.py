"""Converting floats to integers where the source says what becomes of those out of range."""

from tilecast.ir.expr import Expr, const
from tilecast.ir.expr.scalar import is_nan, maximum, select
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops.core import cast
from tilecast.support.dtypes import F32, F64, DType


def saturating_cast(x: Tensor, dtype: DType) -> Tensor:
    """As `cast`, but a float past an integer type's range becomes the nearest limit, and NaN becomes 0."""
    is_to_integers = dtype.is_integer or dtype.kind == "coded integer"
    if not is_to_integers or not (x.dtype.real.is_float or x.dtype.kind == "coded float"):
        return cast(x, dtype)
    least, greatest = dtype.limits

    def element(*i: Expr) -> Expr:
        value = x[i].to(F64 if x.dtype.real is F64 else F32)
        # The greatest integer may be no float, but the power of two after it is.
        is_high = value >= greatest + 1
        inside = select(is_high | is_nan(value), 0, maximum(value, least))
        return select(is_high, const(greatest, dtype), inside.to(dtype))

    return compute(x.shape, element)
