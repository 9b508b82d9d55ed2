"""Ensembles of trees over their attributes, beside ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest
from support.onnx_values import check_nodes, ml_model, ml_node

import tilecast

ORDERED = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT"]
MODES = [*ORDERED, "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
# Features and thresholds come from few values, so that they often tie.
GRID = np.float32([-np.inf, -1.5, -0.0, 0, 1e-45, 0.1, 1, 2, np.inf, np.nan])


def rows(dtype=np.float32, count=70):
    numbers = np.random.default_rng(1)
    return numbers.choice(GRID if np.dtype(dtype).kind == "f" else np.arange(-2, 4), (count, 5)).astype(dtype)


def forest(seed, trees=11, depth=5, modes=ORDERED, missing=True, targets=(0,), kind="target", low=-1, high=1):
    """Random trees, whose ids do not start at 0. `targets` are what each leaf votes for, or a function of the tree."""
    numbers = np.random.default_rng(seed)
    nodes = []
    votes = []

    def grow(tree, level):
        number = len(nodes)
        nodes.append(node := [5 * tree + 1, number, "LEAF", 0, 0.0, 0, 0, 0])
        if level == depth or numbers.random() < 0.25:
            own = targets(tree) if callable(targets) else targets
            votes.extend([node[0], number, target, numbers.uniform(low, high)] for target in own)
        else:
            threshold = float(numbers.choice(GRID if modes is MODES else GRID[:-1]))
            node[2:6] = str(numbers.choice(modes)), int(numbers.integers(5)), threshold, int(missing and number % 2)
            node[7], node[6] = grow(tree, level + 1), grow(tree, level + 1)
        return number

    for tree in range(trees):
        grow(tree, 0)
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    names = [f"nodes_{x}" for x in names.split()] + [f"{kind}_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, [*zip(*nodes, strict=True), *zip(*votes, strict=True)]), strict=True))


def regressor(n_targets=1, **attributes):
    return ml_node("TreeEnsembleRegressor", n_targets=n_targets, **attributes)


def kinds_of_walk():
    return [
        regressor(**forest(0, depth=12)),
        regressor(**forest(1, modes=MODES, trees=3)),
        regressor(3, **forest(2, targets=lambda tree: [tree % 3], trees=7)),
        regressor(19, **forest(3, targets=range(19), trees=2), aggregate_function="MAX"),
    ]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_kind_of_walk(dtype):
    check_nodes(kinds_of_walk(), x=rows(dtype))


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["gfx950", "sm_90a", "gfx1100"])
def test_each_kind_of_walk_on_gpus(target):
    check_nodes(kinds_of_walk(), options={"target": target, "device": "emulator"}, x=rows(count=9))


@pytest.mark.sampled
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_alone(mode):
    nodes = [regressor(**forest(4, trees=4, modes=[mode], missing=missing)) for missing in (False, True)]
    check_nodes(nodes, x=rows())


@pytest.mark.sampled
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_aggregates_with_targets_that_get_no_vote(aggregate):
    nodes = [
        regressor(count, **forest(5, trees=4, targets=targets), aggregate_function=aggregate, base_values=bases)
        for count, targets, bases in [(1, [0], [2.0]), (2, [0, 1], [1.0, 2.0]), (3, lambda n: [n % 2], None)]
    ]
    check_nodes(nodes, x=rows())


@pytest.mark.sampled
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform):
    nodes = []
    for count, targets in (1, [0]), (3, [0, 2]):
        trees = forest(6, trees=3, targets=targets, low=0.01, high=0.3)
        nodes.append(regressor(count, **trees, post_transform=transform))
    check_nodes(nodes, x=rows(), tolerance=1e-4 if transform == "PROBIT" else 1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize("targets", [[0], [1], [0, 1]])
def test_two_classes(transform, targets):
    nodes = []
    for low, bases in itertools.product([0, -0.3], [None, [0.1], [0.1, 0.2]]):
        if targets == [1] and bases == [0.1, 0.2]:  # ONNX Runtime then ignores the trees.
            continue
        trees = forest(7, trees=3, targets=targets, kind="class", low=low, high=0.3)
        options = {"classlabels_int64s": [5, 3]} if low else {"classlabels_strings": ["no", "yes"]}
        options |= {"base_values": bases, "post_transform": transform}
        nodes.append(ml_node("TreeEnsembleClassifier", outputs=2, **trees, **options))
    check_nodes(nodes, x=rows())


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f4", "i4", "i8"])
def test_many_classes(dtype):
    nodes = []
    for targets, bases in (range(4), None), (lambda tree: [tree % 4], [0.1, 0.2, 0.3, 0.4]), ([1, 3], None):
        trees = forest(8, trees=8, targets=targets, kind="class")
        options = {"classlabels_int64s": [7, -1, 2**40, 3], "base_values": bases}
        nodes.append(ml_node("TreeEnsembleClassifier", outputs=2, **trees, **options))
    check_nodes(nodes, x=rows(dtype))


def test_thresholds_in_doubles_keep_their_digits():
    trees = forest(9, trees=3)
    for name in "nodes_values", "target_weights":
        trees[f"{name}_as_tensor"] = onnx.numpy_helper.from_array(np.float64(trees.pop(name)) * (1 + 1e-12))
    check_nodes([regressor(**trees)], x=rows("f8") * np.float64([1, 1 + 1e-12, 1 + 2e-12, 1, 1]))


def test_several_votes_of_a_leaf_for_one_target():
    check_nodes([regressor(count, **forest(11, trees=2, targets=[0, 0])) for count in (1, 2)], x=rows())


def test_trees_that_are_single_leaves():
    check_nodes([regressor(2, **forest(10, depth=0, targets=[0, 1]))], x=rows())


def test_results_do_not_depend_on_threads_or_batches():
    x = rows(count=5000)
    model = ml_model([regressor(**forest(0, depth=12))], {"x": x})
    alone, shared = (tilecast.compile(model, threads=threads) for threads in (1, 3))
    np.testing.assert_array_equal(alone(x), shared(x))
    np.testing.assert_array_equal(alone(x)[-3:], shared(x[-3:]))
    assert alone(x[:0]).shape == (0, 1)


def ensemble(dtype="f4", **changes):
    """As opset 5 lists it. Branches come after their children, and the third tree shares the first one's."""

    def tensor(values, dtype=dtype):
        return onnx.numpy_helper.from_array(np.array(values, dtype))

    attributes = {
        "nodes_modes": [6, 1, 0, 6, 5, 3],
        "nodes_splits": [0, 1, 0.1, 0, 2, 0],
        "membership_values": [1, 3, 0, np.nan, 2, np.nan],
        "leaf_weights": [0.5, 0.25, -1, 2, 4],
        "nodes_featureids": [0, 1, 2, 3, 4, 0],
        "nodes_truenodeids": [0, 2, 0, 3, 3, 0],
        "nodes_trueleafs": [1, 1, 0, 1, 0, 1],
        "nodes_falsenodeids": [1, 3, 1, 4, 2, 1],
        "nodes_falseleafs": [1, 1, 0, 1, 1, 0],
        "nodes_missing_value_tracks_true": [1, 0, 1, 0, 0, 1],
        "leaf_targetids": [0, 1, 0, 1, 1],
        "tree_roots": [2, 4, 5],
        "n_targets": 2,
    } | changes
    attributes["nodes_modes"] = tensor(attributes["nodes_modes"], "u1")
    attributes |= {name: tensor(attributes[name]) for name in ("nodes_splits", "membership_values", "leaf_weights")}
    return ml_node("TreeEnsemble", **attributes)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_ensemble_of_opset_5(dtype):
    check_nodes([ensemble(dtype, aggregate_function=n) for n in range(4)], opset=5, x=rows(dtype))


def test_opset_5_numbers_its_transforms_as_the_standard_does():
    """ONNX Runtime swaps these two."""
    model = ml_model([ensemble(post_transform=n) for n in range(3)], {"x": rows()}, opset=5)
    plain, softmax, logistic = tilecast.compile(model)(rows())
    np.testing.assert_allclose(softmax, np.exp(plain) / np.exp(plain).sum(1, keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(logistic, 1 / (1 + np.exp(-plain)), rtol=1e-5)


STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [1, 0, 0],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
}


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (regressor(**STUMP | {"nodes_truenodeids": [0, 0, 0]}), "form a cycle"),
        (regressor(**STUMP | {"nodes_modes": ["BRANCH_LT"] * 2 + ["LEAF"]}), "form a cycle"),
        (regressor(**STUMP | {"nodes_truenodeids": [3, 0, 0]}), "'nodes_truenodeids' names node 3 of tree 0"),
        (regressor(**STUMP | {"nodes_falsenodeids": [-1, 0, 0]}), "names node -1"),
        (regressor(**STUMP | {"nodes_nodeids": [0, 1, 1]}), "tree 0 has two nodes 1"),
        (regressor(**STUMP | {"nodes_values": [0.5]}), "'nodes_values' must have 3 entries, but has 1"),
        (regressor(**STUMP | {"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}), "unknown mode 'BRANCH'"),
        (regressor(**STUMP | {"nodes_modes": None}), "no nodes"),
        (regressor(**STUMP | {"nodes_featureids": [5, 0, 0]}), "read 6 features, but a row has 5"),
        (regressor(**STUMP | {"nodes_featureids": [-1, 0, 0]}), "'nodes_featureids' has the entry -1"),
        (regressor(**STUMP | {"nodes_featureids": [2**32, 0, 0]}), "'nodes_featureids' has the entry 4294967296"),
        (regressor(**STUMP | {"target_treeids": [0, 9]}), "names node 2 of tree 9"),
        (regressor(**STUMP | {"target_ids": [0, 1]}), "'target_ids' has the entry 1"),
        (regressor(**STUMP | {"target_weights": [1.0]}), "'target_weights' must have 2 entries"),
        (regressor(**STUMP, base_values=[1.0, 2.0]), "'base_values' must have 1 entries"),
        (regressor(2**40, **STUMP), "cannot have 1099511627776 targets"),
        (regressor(2**30, **STUMP), "the limit is"),
        (ensemble(nodes_trueleafs=[0, 1, 0, 1, 0, 1]), "form a cycle"),
        (ensemble(nodes_truenodeids=[5, 2, 0, 3, 3, 0]), "'nodes_truenodeids' has the entry 5"),
        (ensemble(tree_roots=[6]), "'tree_roots' has the entry 6"),
        (ensemble(membership_values=[1, np.nan]), "a set for each test"),
        (ensemble(nodes_modes=[6, 1, 0, 6, 7, 3]), "'nodes_modes' has the entry 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_trees_are_refused(node, message):
    model = ml_model([node], {"x": rows()}, opset=5 if node.op_type == "TreeEnsemble" else 3)
    with pytest.raises(tilecast.TilecastError, match=f"{node.op_type}.*{message}"):
        tilecast.compile(model)


def test_rows_that_prove_too_short_are_refused():
    model = ml_model([regressor(**STUMP)], {"x": rows()})
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "features"
    with pytest.raises(tilecast.InputError, match="read 2 features, but a row has 1"):
        tilecast.compile(model)(rows()[:, :1])
