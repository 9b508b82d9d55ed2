"""`TfIdfVectorizer`, which is in the main domain. The n-grams form a trie, and each level of it is one lookup."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx.ml import scores
from tilecast.frontends.onnx.operators import one_of
from tilecast.frontends.onnx.values import Strings, Vocabulary, codes_of
from tilecast.frontends.program import Converters
from tilecast.ir.expr import ZERO, Expr
from tilecast.ir.expr.scalar import clamp, minimum
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops.searching import looked_up
from tilecast.runtime.arrays import Array
from tilecast.support.dtypes import F32, I64, INDEX

CONVERTERS = Converters()


@CONVERTERS.of("TfIdfVectorizer")
def _vectorizer(
    x: Tensor | Strings,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[bytes] = (),
    weights: Sequence[float] = (),
    vocabulary: Vocabulary,
) -> Tensor:
    pool = vocabulary.codes(pool_strings) if isinstance(x, Strings) else np.array(pool_int64s, np.int64)
    if not len(pool) or min(ngram_indexes, default=-1) < 0 or max_skip_count < 0:
        raise InputError("it needs a pool of its input's type, and no negative index or skip count")
    distinct, numbers = np.unique(pool, return_inverse=True)
    rows = scores.as_rows(codes_of(x), I64)
    tokens = looked_up(rows, distinct, np.arange(len(distinct)), len(distinct))
    width = max(ngram_indexes) + 1
    counts = ops.full([rows.shape[0], width + 1], 0, F32)  # What is no n-gram counts in a spare column.
    grams = _by_length(numbers, ngram_counts)
    scores.require_count(ngram_indexes, sum(map(len, grams)), "ngram_indexes")
    columns = np.split(np.array(ngram_indexes), np.cumsum(list(map(len, grams))))
    for length, (own, own_columns) in enumerate(zip(grams, columns, strict=False), 1):
        if len(own) and min_gram_length <= length <= max_gram_length:
            found = _matches(tokens, own, len(distinct), 1 if length == 1 else max_skip_count + 1)
            counts = _counted(counts, looked_up(found, _numbered(own), own_columns, width))
    y = ops.narrow(counts, 1, 0, width)
    if one_of(mode, ("TF", "IDF", "TFIDF"), "mode") == "IDF":
        y = ops.elementwise(lambda count: minimum(count, 1), y)
    if mode != "TF" and weights:
        scores.require_count(weights, len(ngram_indexes), "weights")
        by_column = np.zeros(width, np.float32)
        by_column[list(ngram_indexes)] = weights
        y = ops.elementwise(Expr.__mul__, y, Constant(by_column))
    return y if codes_of(x).rank == 2 else ops.squeeze(y, 0)


def _by_length(pool: Array, starts: Sequence[int]) -> list[Array]:
    spans = list(enumerate(pairwise([*starts, len(pool)]), 1))
    if any(not 0 <= start <= end or (end - start) % length for length, (start, end) in spans):
        raise InputError("'ngram_counts' does not cut its pool into n-grams")
    return [pool[start:end].reshape(-1, length) for length, (start, end) in spans]


def _numbered(grams: Array) -> Array:
    """Equal ones get one number."""
    return np.unique(grams, axis=0, return_inverse=True)[1].reshape(-1)


def _matches(tokens: Tensor, grams: Array, unknown: int, strides: int) -> Tensor:
    """For each row, stride and position, the number of the n-gram that starts there, or -1."""
    rows, length = tokens.shape
    found = ops.full([rows, minimum(strides, length), length], 0, I64)
    numbers = np.zeros(len(grams), np.int64)
    for n in range(grams.shape[1]):

        def key(row: Expr, skips: Expr, start: Expr, n: int = n, found: Tensor = found) -> Expr:
            token = ops.padded_element(tokens, [row, start + n * (skips + 1)], unknown)
            return found[row, skips, start] * (unknown + 1) + token

        keys = numbers * (unknown + 1) + grams[:, n]
        numbers = _numbered(grams[:, : n + 1])
        found = looked_up(compute(found.shape, key), keys, numbers, -1)
    return found


def _counted(counts: Tensor, columns: Tensor) -> Tensor:
    def place(at: Sequence[Expr]) -> list[Expr]:
        return [at[0], clamp(columns[at].to(INDEX), ZERO, counts.shape[1] - 1)]

    return ops.scatter(counts, (columns.shape, place), ops.full([], 1, F32), "sum")
