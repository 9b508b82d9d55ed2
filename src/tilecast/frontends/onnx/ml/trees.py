"""Ensembles of trees."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx.ml import scores
from tilecast.frontends.onnx.ml.nodes import forest_by_ids, forest_by_positions, listed
from tilecast.frontends.onnx.ml.scores import NOTHING, TRANSFORMS, Labels
from tilecast.frontends.onnx.operators import one_of
from tilecast.frontends.onnx.values import Value, Vocabulary
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr
from tilecast.ir.expr.reduction import REDUCERS
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops.trees import Forest, predict
from tilecast.runtime.arrays import Array
from tilecast.support.dtypes import F32, F64

CONVERTERS = Converters()
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # As `TreeEnsemble` numbers them.


def _aggregated(x: Tensor, forest: Forest, aggregate: str = "SUM", bases: Array = NOTHING) -> Tensor:
    """In doubles if the input or the thresholds are. A target that gets no vote has 0."""
    dtype = F64 if x.dtype is F64 or forest.thresholds.dtype == F64.numpy else F32
    reducer = "sum" if one_of(aggregate, _AGGREGATES, "aggregate") == "AVERAGE" else aggregate.lower()
    y = predict(scores.as_rows(x, dtype), forest, reducer)
    if aggregate == "AVERAGE":
        y = ops.elementwise(lambda v: v / len(forest.roots), y)
    elif aggregate != "SUM":
        y = ops.elementwise(lambda v: select(v.eq(REDUCERS[reducer].start(dtype)), 0, v), y)
    if not len(bases):
        return y
    scores.require_count(bases, forest.target_count, "base_values")
    return ops.elementwise(Expr.__add__, y, Constant(bases.astype(dtype.numpy)))


def _numbered(choices: Sequence[str], number: int, name: str) -> str:
    if number not in range(len(choices)):
        raise InputError(f"{number} is no {name}")
    return choices[number]


@CONVERTERS.of("TreeEnsemble")
def _ensemble(x: Tensor, aggregate_function: int = 1, post_transform: int = 0, **options: Any) -> Tensor:
    y = _aggregated(x, forest_by_positions(options), _numbered(_AGGREGATES, aggregate_function, "aggregate function"))
    return ops.cast(scores.transformed(y, _numbered(TRANSFORMS, post_transform, "transform")), x.dtype)


@CONVERTERS.of("TreeEnsembleRegressor")
def _regressor(
    x: Tensor, aggregate_function: str = "SUM", n_targets: int = 0, post_transform: str = "NONE", **options: Any
) -> Tensor:
    forest = forest_by_ids(options, "target", n_targets)
    if n_targets == 1:  # ONNX Runtime then counts a leaf's first vote alone, and skl2onnx relies on that.
        leaves, firsts = np.unique(forest.leaves, return_index=True)
        forest = replace(forest, leaves=leaves, targets=forest.targets[firsts], weights=forest.weights[firsts])
    y = _aggregated(x, forest, aggregate_function, listed(options, "base_values"))
    return ops.cast(scores.transformed(y, post_transform), F32)


@CONVERTERS.of("TreeEnsembleClassifier")
def _classifier(
    x: Tensor,
    classlabels_int64s: Array = NOTHING,
    classlabels_strings: Sequence[bytes] = (),
    post_transform: str = "NONE",
    *,
    vocabulary: Vocabulary,
    **options: Any,
) -> list[Value]:
    labels = Labels(classlabels_int64s, classlabels_strings, vocabulary)
    forest = forest_by_ids(options, "class", len(labels))
    bases = listed(options, "base_values")
    if len(labels) == 2:
        classes, y = _of_two_classes(x, forest, bases, post_transform)
        if not labels.are_strings and len(np.unique(forest.targets)) == 2:  # ONNX Runtime then gives 0 or 1.
            return [classes, ops.cast(y, F32)]
    else:
        y = _aggregated(x, forest, bases=bases)
        classes = scores.best(y if len(bases) else _without_unvoted(y, forest))
        y = scores.transformed(y, post_transform)
    return [labels.at(classes), ops.cast(y, F32)]


def _without_unvoted(y: Tensor, forest: Forest) -> Tensor:
    """A class that no tree knows cannot win, even if all the others' scores are negative."""
    is_voted = np.bincount(forest.targets, minlength=forest.target_count) > 0
    return ops.elementwise(lambda v, counts: select(counts, v, -np.inf), y, Constant(is_voted))


def _of_two_classes(x: Tensor, forest: Forest, bases: Array, transform: str) -> tuple[Tensor, Tensor]:
    """As a rule all votes go to the first class, but are the second's: its probability, unless some are negative."""
    voted = np.isin([0, 1], forest.targets)
    is_probability = not voted.all() and bool((forest.weights >= 0).all())
    threshold = 0.5 if is_probability else 0
    if len(bases) > 2:
        scores.require_count(bases, 2, "base_values")
    if not voted[1] and len(bases) < 2:
        y = _aggregated(x, replace(forest, target_count=1), bases=bases)
        return scores.is_above(y, threshold), scores.of_both_classes(y, transform, is_probability)
    if voted.all() and len(bases) == 2:  # ONNX Runtime takes the first class's votes for the margin of the second.
        y = scores.with_opposite(ops.narrow(_aggregated(x, forest, bases=bases[::-1]), 1, 0, 1), Expr.__neg__)
    else:
        y = _aggregated(x, forest, bases=np.pad(bases, (0, 2 - len(bases))) * voted)
    return scores.is_above(ops.narrow(y, 1, int(voted[1]), 1), threshold), scores.transformed(y, transform)
