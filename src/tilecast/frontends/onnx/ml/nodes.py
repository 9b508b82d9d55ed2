"""The two ways in which ONNX lists the nodes of a forest. Nothing in them is trusted."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any

import numpy as np

from tilecast.errors import InputError
from tilecast.frontends.onnx.ml.scores import NOTHING, require_count
from tilecast.ir.graph.tensors import Constant
from tilecast.ops.trees import Forest, Outcome
from tilecast.runtime.arrays import Array

# In the order in which `TreeEnsemble` numbers them.
_TESTS = {
    b"BRANCH_LEQ": Outcome.LESS | Outcome.EQUAL,
    b"BRANCH_LT": Outcome.LESS,
    b"BRANCH_GTE": Outcome.GREATER | Outcome.EQUAL,
    b"BRANCH_GT": Outcome.GREATER,
    b"BRANCH_EQ": Outcome.EQUAL,
    b"BRANCH_NEQ": Outcome.LESS | Outcome.GREATER | Outcome.MISSING,
    b"BRANCH_MEMBER": Outcome.EQUAL,
}
_MODES = {name: number for number, name in enumerate([*_TESTS, b"LEAF"])}
_UNEQUAL, _MEMBER, _LEAF = (_MODES[name] for name in (b"BRANCH_NEQ", b"BRANCH_MEMBER", b"LEAF"))
_MOST_FEATURES = 2**31 - 1
_MOST_TARGETS = 2**31 - 1

Attributes = Mapping[str, Any]


def listed(attributes: Attributes, name: str, count: int | None = None) -> Array:
    """A list of numbers, which may be given as a tensor too."""
    given = attributes.get(f"{name}_as_tensor", attributes.get(name, NOTHING))
    numbers = given.array.reshape(-1) if isinstance(given, Constant) else given
    if not isinstance(numbers, np.ndarray):
        raise InputError(f"'{name}' must hold real numbers")
    if count is not None:
        require_count(numbers, count, name)
    return numbers


def _within(numbers: Array, limit: Any, name: str) -> Array:
    if (strays := numbers[(numbers < 0) | (numbers >= limit)]).size:
        raise InputError(f"'{name}' has the entry {strays[0]}, which is out of range")
    return numbers


def _tests(modes: Array, thresholds: Array, takes_missing: Array) -> tuple[Array, Array]:
    """With thresholds that are not NaN. No number compares with that, save that it is unequal."""
    tests = np.array(list(_TESTS.values()), np.uint8)[modes]
    is_nan = np.isnan(thresholds)
    tests[is_nan] = np.where(modes[is_nan] == _UNEQUAL, Outcome.NUMBER | Outcome.MISSING, 0)
    tests[takes_missing] |= np.uint8(Outcome.MISSING)
    return tests, np.where(is_nan, 0, thresholds)


def _takes_missing(attributes: Attributes, count: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    return listed(attributes, name, count) != 0 if len(listed(attributes, name)) else np.zeros(count, bool)


def _target_count(count: int) -> int:
    if not 0 < count <= _MOST_TARGETS:
        raise InputError(f"it cannot have {count} targets")
    return count


class _Finder:
    """Finds nodes by their tree's id and their own."""

    def __init__(self, trees: Array, nodes: Array) -> None:
        is_first = np.diff(trees, prepend=trees[:1] - 1) != 0
        self._trees, firsts = np.unique(trees[is_first], return_index=True)
        self.roots = np.flatnonzero(is_first)[np.sort(firsts)]
        self._span = int(_within(nodes, 2**31, "nodes_nodeids").max()) + 1
        keys = self._keys(trees, nodes)
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]
        if (repeats := self._order[1:][np.diff(self._sorted) == 0]).size:
            raise InputError(f"tree {trees[repeats[0]]} has two nodes {nodes[repeats[0]]}")
        self._given = trees, nodes

    def _keys(self, trees: Array, nodes: Array) -> Array:
        return self._trees.searchsorted(trees) * self._span + nodes

    def find(self, trees: Array, nodes: Array, name: str) -> Array:
        found: Array = self._order.take(self._sorted.searchsorted(self._keys(trees, nodes)), mode="clip")
        if (strays := np.flatnonzero((self._given[0][found] != trees) | (self._given[1][found] != nodes))).size:
            raise InputError(f"'{name}' names node {nodes[strays[0]]} of tree {trees[strays[0]]}, which it lacks")
        return found


def forest_by_ids(attributes: Attributes, votes: str, target_count: int) -> Forest:
    """Up to opset 3. The names of the lists of votes begin with `votes`."""
    names = attributes.get("nodes_modes", ())
    count = len(names)
    modes = np.frombuffer(bytes(map(_MODES.get, names, repeat(_MEMBER))), np.uint8)
    if not count:
        raise InputError("it has no nodes")
    if _MEMBER in modes:
        raise InputError(f"a node has the unknown mode '{names[np.argmax(modes == _MEMBER)].decode(errors='replace')}'")
    trees = listed(attributes, "nodes_treeids", count)
    finder = _Finder(trees, listed(attributes, "nodes_nodeids", count))
    branches = np.flatnonzero(modes != _LEAF)
    numbers = np.empty(count, np.int64)
    numbers[branches] = np.arange(len(branches))
    numbers[modes == _LEAF] = np.arange(len(branches), count)

    def of_branches(name: str) -> Array:
        return listed(attributes, name, count).take(branches)

    sides = ("nodes_falsenodeids", "nodes_truenodeids")
    children = [numbers[finder.find(trees[branches], of_branches(side), side)] for side in sides]
    tests, thresholds = _tests(
        modes[branches], of_branches("nodes_values"), _takes_missing(attributes, count)[branches]
    )
    targets = _within(listed(attributes, f"{votes}_ids"), _target_count(target_count), f"{votes}_ids")
    voters = (listed(attributes, f"{votes}_{part}", len(targets)) for part in ("treeids", "nodeids"))
    leaves = numbers[finder.find(next(voters), next(voters), f"{votes}_nodeids")]
    counts = leaves >= len(branches)  # Old converters gave weights to branches too.
    return Forest(
        roots=numbers[finder.roots],
        features=_within(of_branches("nodes_featureids"), _MOST_FEATURES, "nodes_featureids"),
        thresholds=thresholds,
        tests=tests,
        children=np.stack(children, axis=1),
        leaves=leaves[counts],
        targets=targets[counts],
        weights=listed(attributes, f"{votes}_weights", len(targets))[counts],
        node_count=count,
        target_count=target_count,
    )


def forest_by_positions(attributes: Attributes) -> Forest:
    """From opset 5 on. A test of membership becomes a chain of tests for equality."""
    modes = _within(listed(attributes, "nodes_modes"), len(_TESTS), "nodes_modes")
    if modes.dtype.kind not in "iu":
        raise InputError("'nodes_modes' must hold whole numbers")
    given = len(modes)
    targets = listed(attributes, "leaf_targetids")
    target_count = _target_count(attributes.get("n_targets", 0))
    members = listed(attributes, "membership_values")
    is_end = np.isnan(members)
    sizes = np.diff(np.flatnonzero(is_end), prepend=-1) - 1
    if len(sizes) != (modes == _MEMBER).sum() or not is_end[-1:].all():
        raise InputError("'membership_values' must have a set for each test of membership, and a NaN after each")

    # The set's NaN ends its chain, with a test that only a missing feature may pass.
    lengths = np.ones(given, np.int64)
    lengths[modes == _MEMBER] = sizes + 1
    origins = np.repeat(np.arange(given), lengths)
    firsts = lengths.cumsum() - lengths
    count = len(origins)

    def children(side: str) -> Array:
        is_leaf = listed(attributes, f"nodes_{side}leafs", given) != 0
        name = f"nodes_{side}nodeids"
        ids = _within(listed(attributes, name, given), np.where(is_leaf, len(targets), given), name)
        return np.where(is_leaf, count + ids, firsts.take(ids, mode="clip")).take(origins)

    thresholds = listed(attributes, "nodes_splits", given)[origins]
    thresholds[modes[origins] == _MEMBER] = members
    tests, thresholds = _tests(modes[origins], thresholds, _takes_missing(attributes, given)[origins])
    goes_on = np.diff(origins, append=given) == 0
    roots = _within(listed(attributes, "tree_roots"), given, "tree_roots")
    if not len(roots):
        raise InputError("it has no trees")
    return Forest(
        roots=firsts[roots],
        features=_within(listed(attributes, "nodes_featureids", given), _MOST_FEATURES, "nodes_featureids")[origins],
        thresholds=thresholds,
        tests=tests,
        children=np.stack([np.where(goes_on, np.arange(count) + 1, children("false")), children("true")], axis=1),
        leaves=count + np.arange(len(targets)),
        targets=_within(targets, target_count, "leaf_targetids"),
        weights=listed(attributes, "leaf_weights", len(targets)),
        node_count=count + len(targets),
        target_count=target_count,
    )
