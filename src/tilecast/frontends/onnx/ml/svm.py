"""Support vector machines, as libsvm defines them."""

import itertools
from collections.abc import Sequence

import numpy as np

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx.ml import scores
from tilecast.frontends.onnx.ml.linear import linear
from tilecast.frontends.onnx.ml.scores import NOTHING, Labels
from tilecast.frontends.onnx.operators import one_of
from tilecast.frontends.onnx.values import Value, Vocabulary
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr, const, reduction
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops import formulas as f
from tilecast.ops.coupling import coupled_probabilities
from tilecast.runtime.arrays import Array
from tilecast.support.dtypes import F32, I32, INDEX

CONVERTERS = Converters()
_LEAST_PROBABILITY = 1e-7


def _kernels(x: Tensor, vectors: Array, kind: str, parameters: Array) -> Tensor:
    """Of each row with each support vector."""
    if len(parameters):
        scores.require_count(parameters, 3, "kernel_params")
    gamma, offset, degree = parameters.tolist() or [0.0] * 3
    if one_of(kind, ("LINEAR", "POLY", "RBF", "SIGMOID"), "kernel") == "RBF":
        scores.require_features(x, vectors.shape[1])
        columns = Constant(vectors.T.copy())

        def element(row: Expr, vector: Expr) -> Expr:
            def square(k: Expr) -> Expr:  # As a matrix product it would lose digits far from the origin.
                return (x[row, k] - columns[k, vector]) * (x[row, k] - columns[k, vector])

            return f.exp(-gamma * reduction.reduce("sum", columns.shape[:1], square))

        return compute([x.shape[0], len(vectors)], element)
    products = linear(x, vectors, NOTHING)
    if kind == "POLY":
        return ops.elementwise(lambda v: f.power(gamma * v + offset, const(degree, F32)), products)
    return ops.elementwise(lambda v: f.tanh(gamma * v + offset), products) if kind == "SIGMOID" else products


@CONVERTERS.of("SVMRegressor")
def _regressor(
    x: Tensor,
    coefficients: Array = NOTHING,
    kernel_params: Array = NOTHING,
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Array = NOTHING,
    support_vectors: Array = NOTHING,
) -> Tensor:
    """ONNX Runtime applies no transform."""
    scores.require_count(rho, 1, "rho")
    x = scores.as_rows(x)
    if n_supports:
        scores.require_count(coefficients, n_supports, "coefficients")
        x = _kernels(
            x, scores.matrix(support_vectors, n_supports, "support vectors' entries"), kernel_type, kernel_params
        )
    y = linear(x, scores.matrix(coefficients, 1, "coefficients"), rho)
    return ops.elementwise(lambda v: f.select(v > 0, const(1, F32), -1), y) if one_class else y


@CONVERTERS.of("SVMClassifier")
def _classifier(
    x: Tensor,
    classlabels_ints: Array = NOTHING,
    classlabels_strings: Sequence[bytes] = (),
    coefficients: Array = NOTHING,
    kernel_params: Array = NOTHING,
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Array = NOTHING,
    prob_b: Array = NOTHING,
    rho: Array = NOTHING,
    support_vectors: Array = NOTHING,
    vectors_per_class: Array = NOTHING,
    *,
    vocabulary: Vocabulary,
) -> list[Value]:
    labels = Labels(classlabels_ints, classlabels_strings, vocabulary)
    classes = len(labels)
    x = scores.as_rows(x)
    if not vectors_per_class.any():
        y = linear(x, scores.matrix(coefficients, classes, "coefficients"), rho[:1])
        winners = scores.best(y)
        if classes == 2 and not len(prob_a):  # ONNX Runtime then takes the best score for that of the second class.
            top = ops.reduce("max", y, [1], keepdims=True)
            least = float(np.nextafter(np.float32(0.5), 0)) if (coefficients >= 0).all() else 0
            winners = ops.elementwise(f.maximum, winners, scores.is_above(top, least))
        return [labels.at(winners), scores.transformed(y, post_transform)]

    scores.require_count(vectors_per_class, classes, "vectors_per_class")
    scores.require_count(rho, classes * (classes - 1) // 2, "rho")
    if vectors_per_class.min() < 0 or classes < 2:
        raise InputError("it must have two classes or more, and no negative count of vectors")
    vectors = scores.matrix(support_vectors, sum(vectors_per_class.tolist()), "support vectors' entries")
    scores.require_count(coefficients, (classes - 1) * len(vectors), "coefficients")
    weights = _pairwise_weights(coefficients.reshape(classes - 1, -1), vectors_per_class)
    margins = linear(_kernels(x, vectors, kernel_type, kernel_params), weights, rho)
    label = labels.at(scores.best(_votes(margins, classes)))
    if len(prob_a) or len(prob_b):
        return [label, scores.transformed(_probabilities(margins, classes, prob_a, prob_b), post_transform)]
    if classes == 2:
        return [label, scores.of_both_classes(margins, post_transform, is_probability=post_transform != "NONE")]
    return [label, scores.transformed(margins, post_transform)]


def _pairwise_weights(coefficients: Array, counts: Array) -> Array:
    """For each pair of classes, the weight of every vector. A vector has a coefficient for each class but its own."""
    spans = [slice(end - count, end) for end, count in zip(counts.cumsum(), counts, strict=True)]
    pairs = list(itertools.combinations(range(len(counts)), 2))
    weights = np.zeros((len(pairs), coefficients.shape[1]), np.float32)
    for row, (first, second) in zip(weights, pairs, strict=True):
        row[spans[first]] = coefficients[second - 1, spans[first]]
        row[spans[second]] = coefficients[first, spans[second]]
    return weights


def _pair_numbers(classes: int) -> Tensor:
    numbers = np.zeros((classes, classes), np.int32)
    numbers[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    return Constant(numbers + numbers.T)


def _votes(margins: Tensor, classes: int) -> Tensor:
    """A positive margin is a vote for the first class of its pair."""
    pairs = _pair_numbers(classes)

    def wins(row: Expr, own: Expr, other: Expr) -> Expr:
        is_positive = margins[row, pairs[own, other].to(INDEX)] > 0
        return (((own < other) & is_positive) | ((other < own) & ~is_positive)).to(I32)

    return ops.reduce("sum", compute([margins.shape[0], classes, classes], wins), [2])


def _probabilities(margins: Tensor, classes: int, slopes: Array, offsets: Array) -> Tensor:
    scores.require_count(slopes, margins.shape[1].value, "prob_a")
    scores.require_count(offsets, margins.shape[1].value, "prob_b")
    pairs = _pair_numbers(classes)

    def platt(margin: Expr, slope: Expr, offset: Expr) -> Expr:
        return f.clamp(f.sigmoid(-(margin * slope + offset)), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)

    firsts = ops.elementwise(platt, margins, Constant(slopes.astype(np.float32)), Constant(offsets.astype(np.float32)))

    def chance(own: Expr, other: Expr, row: Expr) -> Expr:
        first = firsts[row, pairs[own, other].to(INDEX)]
        return f.select(own < other, first, f.select(other < own, 1 - first, 0))

    return ops.swap_axes(coupled_probabilities(compute([classes, classes, margins.shape[0]], chance)), 0, 1)
