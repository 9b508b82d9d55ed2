"""Forests of decision trees.

A forest becomes a table of *slots*: first the roots, and then for each branch its two children, side by side. A slot
has a feature, a threshold and the slot of its first child, so a step needs no branch of the machine's:

    slot = first[slot] + (x[feature[slot]] <= threshold[slot])

A leaf is its own first child, and its test never holds.
"""

import enum
from dataclasses import dataclass

import numpy as np

from tilecast.errors import InputError, UnsupportedError
from tilecast.ir.expr import Expr, fresh_axis, reduction
from tilecast.ir.expr.scalar import bitcast, is_nan, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.runtime.arrays import Array
from tilecast.support.dtypes import INDEX, DType

DEEPEST_TREE = 2**15
MOST_WEIGHTS = 2**31
_COMBINERS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_FEATURE, _THRESHOLD, _FIRST_CHILD, _TEST = range(4)  # The words of a slot.


class Outcome(enum.IntFlag):
    """Of comparing a feature with a threshold."""

    LESS = 1
    EQUAL = 2
    GREATER = 4
    MISSING = 8  # The feature is NaN.
    NUMBER = LESS | EQUAL | GREATER


@dataclass(frozen=True)
class Forest:
    """Nodes are numbered with the branches first, and then the leaves. Branches may share children."""

    roots: Array
    # Of each branch.
    features: Array
    thresholds: Array
    tests: Array  # The outcomes that lead to its second child.
    children: Array  # [branches, 2]
    # Of each vote, which gives a weight to a target if a row ends at its leaf.
    leaves: Array
    targets: Array
    weights: Array
    node_count: int
    target_count: int


def predict(x: Tensor, forest: Forest, reducer: str) -> Tensor:
    """For each row and target, the "sum", "min" or "max" of the votes, in the type of `x`."""
    width = int(forest.features.max(initial=-1)) + 1
    require(x.shape[1] >= width, f"the trees read {width} features, but a row has {{}}", x.shape[1])
    levels = _levels(forest)
    groups = _trees_by_target(forest, levels)
    columns = forest.target_count if groups is None else 1
    if (count := (forest.node_count + 1) * columns) > MOST_WEIGHTS:
        raise UnsupportedError(f"the trees come to {count:,} weights; the limit is {MOST_WEIGHTS:,}")
    slots = _Slots(forest, levels, x.dtype)
    by_node = np.full((forest.node_count + 1, columns), reduction.REDUCERS[reducer].identity(x.dtype), x.dtype.numpy)
    places = forest.leaves * columns + forest.targets % columns
    _COMBINERS[reducer].at(by_node.reshape(-1), places, forest.weights.astype(by_node.dtype))
    weights = Constant(by_node[slots.nodes])
    roots = None if groups is None else Constant(groups.astype(np.int32))

    def element(row: Expr, target: Expr) -> Expr:
        tree = fresh_axis(len(forest.roots) if roots is None else roots.shape[1])
        slot = fresh_axis(len(slots.nodes))
        start = tree if roots is None else roots[target, tree].to(INDEX)
        operands = [start, slots.step(slot, x, row), weights[slot, target]]
        return reduction.bind(f"walk_{reducer}", operands, [tree, fresh_axis(max(len(levels), 1)), slot])

    return compute([x.shape[0], forest.target_count], element)


def _levels(forest: Forest) -> list[Array]:
    """The branches by depth, each after all its parents."""
    count = len(forest.children)
    parents = np.bincount(forest.children.reshape(-1), minlength=count)[:count]
    levels: list[Array] = []
    level = np.flatnonzero(parents == 0)
    while len(level):
        if len(levels) == DEEPEST_TREE:
            raise UnsupportedError(f"a tree is more than {DEEPEST_TREE:,} levels deep")
        levels.append(level)
        children = forest.children[level]
        below, times = np.unique(children[children < count], return_counts=True)
        parents[below] -= times
        level = below[parents[below] == 0]
    if parents.any():
        raise InputError("its nodes form a cycle, and so no tree")
    return levels


def _trees_by_target(forest: Forest, levels: list[Array]) -> Array | None:
    """For each target its trees, if each tree votes for one alone, as in boosting. A blank one fills the gaps."""
    count = len(forest.roots)
    if not 1 < forest.target_count <= 2 * count:
        return None
    least = np.full(forest.node_count, forest.target_count - 1)
    greatest = np.zeros(forest.node_count, int)
    np.minimum.at(least, forest.leaves, forest.targets)
    np.maximum.at(greatest, forest.leaves, forest.targets)
    for level in reversed(levels):
        least[level] = least[forest.children[level]].min(axis=1)
        greatest[level] = greatest[forest.children[level]].max(axis=1)
        if (least[level] < greatest[level]).any():
            return None
    targets = greatest[forest.roots]
    sizes = np.bincount(targets, minlength=forest.target_count)
    if (least[forest.roots] < targets).any() or sizes.max() * forest.target_count > 2 * count:
        return None
    groups = np.full((forest.target_count, sizes.max()), count)
    groups[np.arange(sizes.max()) < sizes[:, None]] = np.argsort(targets, kind="stable")
    return groups


class _Slots:
    """After the roots comes one blank leaf."""

    def __init__(self, forest: Forest, levels: list[Array], dtype: DType) -> None:
        count = len(forest.children)
        order = np.arange(count)
        if not (forest.children > order[:, None]).all():  # As a rule they are, and that keeps each tree together.
            order = np.concatenate(levels)
        thresholds = forest.thresholds.astype(dtype.numpy)
        # A missing feature fails every test, so it takes the first child.
        is_swapped = forest.tests & Outcome.MISSING != 0
        tests = np.where(is_swapped, ~forest.tests, forest.tests) & Outcome.NUMBER
        children = np.where(is_swapped[:, None], forest.children[:, ::-1], forest.children)
        self.nodes = np.concatenate([forest.roots, [forest.node_count], children[order].reshape(-1)])

        word = np.dtype(f"i{dtype.bytes}")
        is_below = tests & Outcome.LESS != 0
        self._is_ordered = bool((is_below != (tests & Outcome.GREATER != 0)).all())
        self._signs = np.where(is_below, 1, -1).astype(dtype.numpy)
        if self._is_ordered:  # Then each test is x * sign <= threshold.
            thresholds = thresholds * self._signs
            just_below = np.where(thresholds == -np.inf, np.nan, np.nextafter(thresholds, -np.inf))
            thresholds = np.where(tests & Outcome.EQUAL != 0, thresholds, just_below)
        records = np.zeros((forest.node_count + 1, 4), word)
        records[:count, _FEATURE] = forest.features
        records[:count, _THRESHOLD] = thresholds.view(word)
        records[count:, _THRESHOLD] = np.array(np.nan, dtype.numpy).view(word)
        records[order, _FIRST_CHILD] = len(forest.roots) + 1 + 2 * np.arange(count)
        records[:count, _TEST] = self._signs.view(word) if self._is_ordered else tests
        table = records.take(self.nodes, axis=0)
        leaves = np.flatnonzero(self.nodes >= count)
        table[leaves, _FIRST_CHILD] = leaves
        self._table = Constant(table)

    def step(self, slot: Expr, x: Tensor, row: Expr) -> Expr:
        if not len(self._signs):
            return slot
        value = x[row, self._table[slot, _FEATURE].to(INDEX)]
        threshold = bitcast(self._table[slot, _THRESHOLD], x.dtype)
        test = self._table[slot, _TEST]
        if not self._is_ordered:
            outcome = (value >= threshold).to(test.dtype) + (value > threshold).to(test.dtype)
            holds = select(is_nan(value), 0, (test >> outcome) & 1)
        elif (self._signs == 1).all():
            holds = value <= threshold
        elif (self._signs == -1).all():
            holds = -value <= threshold
        else:
            holds = value * bitcast(test, x.dtype) <= threshold
        return self._table[slot, _FIRST_CHILD].to(INDEX) + holds.to(INDEX)
