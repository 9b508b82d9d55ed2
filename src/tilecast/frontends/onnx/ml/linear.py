"""Linear models."""

from collections.abc import Sequence

import numpy as np

from tilecast import ops
from tilecast.frontends.onnx.ml import scores
from tilecast.frontends.onnx.ml.scores import NOTHING, Labels
from tilecast.frontends.onnx.values import Value, Vocabulary
from tilecast.frontends.program import Converters
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.runtime.arrays import Array

CONVERTERS = Converters()


def linear(x: Tensor, coefficients: Array, intercepts: Array) -> Tensor:
    """With a row of coefficients for each result."""
    scores.require_features(x, coefficients.shape[1])
    addend = Constant(intercepts.astype(np.float32)) if len(intercepts) else None
    return ops.matmul(x, Constant(coefficients.T.copy()), addend)


@CONVERTERS.of("LinearRegressor")
def _regressor(
    x: Tensor,
    coefficients: Array = NOTHING,
    intercepts: Array = NOTHING,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    if len(intercepts):
        scores.require_count(intercepts, targets, "intercepts")
    y = linear(scores.as_rows(x), scores.matrix(coefficients, targets, "coefficients"), intercepts)
    return scores.transformed(y, post_transform)


@CONVERTERS.of("LinearClassifier")
def _classifier(
    x: Tensor,
    coefficients: Array,
    classlabels_ints: Array = NOTHING,
    classlabels_strings: Sequence[bytes] = (),
    intercepts: Array = NOTHING,
    multi_class: int = 0,
    post_transform: str = "NONE",
    *,
    vocabulary: Vocabulary,
) -> list[Value]:
    labels = Labels(classlabels_ints, classlabels_strings, vocabulary)
    columns = len(intercepts) or len(labels)
    y = linear(scores.as_rows(x), scores.matrix(coefficients, columns, "coefficients"), intercepts)
    scores.require_count(range(len(labels)), max(columns, 2), "classlabels")
    if columns == 1:
        return [labels.at(scores.is_above(y, 0)), scores.of_both_classes(y, post_transform, is_probability=True)]
    return [labels.at(scores.best(y)), scores.transformed(y, post_transform)]
