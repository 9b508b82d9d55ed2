"""What the models have in common: rows of features go in, and labels and transformed scores come out."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx.operators import one_of
from tilecast.frontends.onnx.values import Strings, Vocabulary
from tilecast.ir.expr import Expr, const
from tilecast.ir.expr.scalar import clamp
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops import formulas as f
from tilecast.runtime.arrays import Array
from tilecast.support.dtypes import F32, I64, INDEX, DType

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # As `TreeEnsemble` numbers them.
NOTHING: Array = np.empty(0, np.int64)  # A list that a node does not have.
_NEARLY_ZERO = 1e-7
_WINITZKI = 0.147


def as_rows(x: Tensor, dtype: DType = F32) -> Tensor:
    """A vector is one row."""
    if x.rank not in (1, 2):
        raise InputError(f"its input must have 1 or 2 dimensions, but has {x.rank}")
    return ops.cast(x if x.rank == 2 else ops.unsqueeze(x, 0), dtype)


def matrix(numbers: Array, rows: int, name: str) -> Array:
    if rows < 1 or not len(numbers) or len(numbers) % rows:
        raise InputError(f"its {len(numbers)} {name} do not make {rows} rows")
    return numbers.astype(np.float32).reshape(rows, -1)


def require_count(numbers: Sequence[object] | Array, count: int, name: str) -> None:
    if len(numbers) != count:
        raise InputError(f"'{name}' must have {count} entries, but has {len(numbers)}")


def require_features(x: Tensor, count: int) -> None:
    ops.same_extent(x.shape[1], const(count), "the features of a row and of the model")


class Labels:
    def __init__(self, numbers: Array, strings: Sequence[bytes], vocabulary: Vocabulary) -> None:
        if bool(len(numbers)) == bool(strings):
            raise InputError("it must have class labels, as either numbers or strings")
        self.are_strings = bool(strings)
        self._codes = Constant(vocabulary.codes(strings) if strings else numbers.astype(np.int64))

    def __len__(self) -> int:
        return len(self._codes.array)

    def at(self, classes: Tensor) -> Tensor | Strings:
        last = len(self) - 1
        codes = compute(classes.shape, lambda *i: self._codes[clamp(classes[i].to(INDEX), 0, last)])
        return Strings(codes) if self.are_strings else codes


def best(scores: Tensor) -> Tensor:
    """For each row, the first class of the highest score."""
    return ops.arg_extreme("max", scores, 1)


def is_above(scores: Tensor, threshold: float) -> Tensor:
    """1 or 0 for each row of a single column."""
    return compute(scores.shape[:1], lambda row: (scores[row, 0] > threshold).to(I64))


def with_opposite(scores: Tensor, opposite: Callable[[Expr], Expr]) -> Tensor:
    """The scores of two classes, from a single column with that of the second."""
    return compute([scores.shape[0], 2], lambda row, n: f.select(n.eq(0), opposite(scores[row, 0]), scores[row, 0]))


def of_both_classes(scores: Tensor, transform: str, is_probability: bool) -> Tensor:
    """Transformed, from a single column with the second class's probability, or else its margin."""
    if transform == "LOGISTIC":
        return transformed(with_opposite(scores, Expr.__neg__), transform)
    if transform == "PROBIT":
        return with_opposite(transformed(scores, transform), Expr.__neg__)
    return with_opposite(transformed(scores, transform), lambda v: 1 - v if is_probability else -v)


def transformed(scores: Tensor, transform: str) -> Tensor:
    """As in ONNX Runtime, only PROBIT changes a single column."""
    if one_of(transform, TRANSFORMS, "transform") == "PROBIT":
        return ops.elementwise(_probit, scores)
    if transform == "NONE" or scores.shape[1].value == 1:
        return scores
    if transform == "LOGISTIC":
        return ops.elementwise(f.sigmoid, scores)
    if transform == "SOFTMAX_ZERO":
        scores = ops.elementwise(lambda v: f.select(abs(v) > _NEARLY_ZERO, v, -math.inf), scores)
    return ops.softmax(scores, 1)


def _probit(p: Expr) -> Expr:
    """By Winitzki's formula for the inverse of erf. It errs by 0.2%, but ONNX Runtime and onnx's reference use it."""
    x = 2 * p - 1
    logarithm = f.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    return f.with_sign_of(f.sqrt(2 * (f.sqrt(middle * middle - logarithm / _WINITZKI) - middle)), x)
