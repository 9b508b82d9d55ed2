"""The other operations of `ai.onnx.ml` over their attributes, and what scikit-learn and LightGBM export."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import helper
from support.command_line import command
from support.onnx_values import assert_alike, check_model, check_nodes, ml_model, ml_node, results_of

import tilecast

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
WORDS = np.array([["cat", "dog"], ["", "émeu"], ["unheard of", "cat"]], object)


def normal(*shape, dtype="f4"):
    return (np.random.default_rng(sum(shape)).normal(size=shape) * (3 if dtype[0] == "i" else 1)).astype(dtype)


def tensor(values, dtype):
    return onnx.numpy_helper.from_array(np.array(values, dtype))


@pytest.mark.sampled
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_models(transform):
    def node(op, columns, **options):
        weights = {"coefficients": normal(columns * 5), "intercepts": normal(columns), "post_transform": transform}
        return ml_node(op, **weights | options)

    nodes = [
        node("LinearClassifier", 3, outputs=2, classlabels_strings=["b", "a", "c"]),
        node("LinearClassifier", 2, outputs=2, classlabels_ints=[5, 3], multi_class=1),
        node("LinearClassifier", 1, outputs=2, classlabels_ints=[5, 3]),
        node("LinearRegressor", 1),
        node("LinearRegressor", 3, targets=3, intercepts=None),
    ]
    check_nodes(nodes, x=normal(20, 5))


def svm(counts, has_probabilities=False, **options):
    pairs = len(counts) * (len(counts) - 1) // 2
    return ml_node(
        "SVMClassifier",
        outputs=2,
        classlabels_ints=[9, 4, 7, 1][: len(counts)],
        vectors_per_class=counts,
        support_vectors=normal(5 * sum(counts)),
        coefficients=normal((len(counts) - 1) * sum(counts)),
        rho=normal(pairs),
        prob_a=normal(pairs) - 1 if has_probabilities else None,
        prob_b=normal(pairs) if has_probabilities else None,
        **options,
    )


@pytest.mark.sampled
@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel):
    options = {"kernel_type": kernel, "kernel_params": [0.2, 0.5, 3.0]}
    regression = {"n_supports": 6, "support_vectors": normal(30), "coefficients": normal(6), "rho": [0.1], **options}
    nodes = [
        svm([3, 4], **options),
        svm([3, 1, 4, 2], **options),
        ml_node("SVMRegressor", **regression),
        ml_node("SVMRegressor", **regression, one_class=1),
    ]
    check_nodes(nodes, x=normal(20, 5))


@pytest.mark.slow
@pytest.mark.parametrize("transform", TRANSFORMS[:3])
def test_probabilities_and_transforms_of_support_vector_machines(transform):
    options = {"kernel_type": "RBF", "kernel_params": [0.2, 0.0, 0.0], "post_transform": transform}
    plain = {"rho": [0.1], "kernel_params": [0.0] * 3, "post_transform": transform}
    nodes = [
        svm([3, 4], **options),
        svm([3, 4], True, **options),
        svm([3, 1, 4, 2], True, **options),
        ml_node("SVMClassifier", outputs=2, classlabels_ints=[3, 4], coefficients=normal(10), **plain),
        ml_node("SVMClassifier", outputs=2, classlabels_strings=list("abc"), coefficients=normal(15), **plain),
        ml_node("SVMRegressor", coefficients=normal(5), **plain),
    ]
    check_nodes(nodes, x=normal(20, 5))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8"])
def test_numeric_features(dtype):
    x = normal(9, 4, dtype=dtype)
    x[1] = 0
    x[2] = -abs(x[2]) - 1
    nodes = [
        ml_node("Scaler", offset=normal(4), scale=normal(4)),
        ml_node("Scaler", offset=[1.0], scale=[2.0]),
        *(ml_node("Normalizer", norm=norm) for norm in ("MAX", "L1", "L2")),
        ml_node("FeatureVectorizer", ["x", "x"], inputdimensions=[3, 6]),
        ml_node("ArrayFeatureExtractor", ["x", "columns"]),
        ml_node("LinearClassifier", outputs=2, coefficients=normal(8), intercepts=normal(2), classlabels_ints=[0, 1]),
    ]
    if dtype != "i4":
        nodes.append(ml_node("OneHotEncoder", cats_int64s=[2, 0, -1, 10**9]))
    check_nodes(nodes, x=x, columns=np.int64([[3, 0], [1, 1]]))


def test_imputers_and_binarizers():
    x = np.float32([[np.nan, 1, 0], [2, np.nan, 0.5]])
    nodes = [
        ml_node("Imputer", imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=np.nan),
        ml_node("Imputer", imputed_value_floats=[7.0]),
        ml_node("Imputer", ["n"], imputed_value_int64s=[2**50, 8], replaced_value_int64=-1),
        ml_node("Binarizer", ["y"], threshold=0.5),
    ]
    check_nodes(nodes, x=x, y=np.nan_to_num(x), n=np.int64([[-1, 3], [0, -1]]))


@pytest.mark.sampled
@pytest.mark.parametrize("opset", [2, 4])
def test_label_encoders(opset):
    keys = {"s": {"keys_strings": ["dog", "émeu", "", "dog"]}, "n": {"keys_int64s": [4, -(2**63), 2**63 - 1, 4]}}
    keys["f"] = {"keys_floats": [np.nan if opset == 4 else 3.0, 0.0, -np.inf, 2.5]}
    values = [
        {"values_strings": list("abcd")},
        {"values_int64s": [1, 2, 3, 4], "default_int64": 9},
        {"values_floats": [0.5, 1.5, 2.5, 3.5], "default_float": np.nan},
    ]
    nodes = [ml_node("LabelEncoder", [name], **keys[name], **each) for name in keys for each in values]
    if opset == 4:
        given = {"keys_tensor": tensor(["cat"], object), "values_tensor": tensor([3], "i2")}
        nodes.append(ml_node("LabelEncoder", ["s"], **given, default_tensor=tensor([-5], "i2")))
    numbers = np.int64([4, 5, 2**63 - 1, -(2**63)])
    check_nodes(nodes, opset, s=WORDS, n=numbers, f=np.float32([1, np.nan, -0.0, 2.5, np.inf, -np.inf]))


def test_categories():
    categories = {"cats_strings": ["cat", "émeu", "cat", "ox"], "cats_int64s": [1, 2, 3, 2]}
    nodes = [
        ml_node("CategoryMapper", ["s"], **categories, default_int64=-7),
        ml_node("CategoryMapper", ["n"], **categories, default_string="?"),
        ml_node("LabelEncoder", ["s"], classes_strings=["dog", "cat"], default_int64=5),
        ml_node("OneHotEncoder", ["s"], cats_strings=["dog", "cat", "dog"]),
        ml_node("ArrayFeatureExtractor", ["s", "columns"]),
        ml_node("ZipMap", classlabels_strings=["z", "é", "a"]),
        ml_node("ZipMap", classlabels_int64s=[5, -1, 5]),
    ]
    check_nodes(nodes, 1, s=WORDS, n=np.int64([0, 1, 2, 3, 2**62]), columns=np.int64([1]), x=normal(10, 3))


def test_an_unknown_category_may_be_an_error():
    module = tilecast.compile(ml_model([ml_node("OneHotEncoder", cats_strings=["cat", "dog"], zeros=0)], {"x": WORDS}))
    assert module(WORDS[:1]).tolist() == [[[1, 0], [0, 1]]]
    with pytest.raises(tilecast.InputError, match=r"OneHotEncoder.*none of its categories"):
        module(WORDS)


@pytest.mark.sampled
@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_n_grams(mode):
    pool = [1, 2, 1, 2, 2, 2, 0, 1, 1, 2, 1, 2, 0, 0]
    options = {"mode": mode, "ngram_counts": [0, 2, 8], "ngram_indexes": [6, 0, 1, 5, 3, 2, 4], "max_gram_length": 3}
    words = {"pool_strings": list(map(str, pool)), "min_gram_length": 2, "max_skip_count": 0}
    numbers = {"pool_int64s": pool, "min_gram_length": 1, "max_skip_count": 2, "weights": normal(7).tolist()}
    nodes = [
        helper.make_node("TfIdfVectorizer", [x], [""], **options | own) for x, own in [("s", words), ("n", numbers)]
    ]
    tokens = np.random.default_rng(0).integers(4, size=(5, 40))
    check_nodes(nodes, n=tokens, s=tokens[0].astype(str).astype(object))


def test_dicts_as_inputs():
    nodes = [
        ml_node("DictVectorizer", ["words"], string_vocabulary=["b", "a", "c", "a"]),
        ml_node("DictVectorizer", ["numbers"], int64_vocabulary=[7, 1]),
        ml_node("CastMap", ["numbers"], cast_to="TO_INT64"),
        ml_node("CastMap", ["numbers"], map_form="SPARSE", max_map=5),
    ]
    model = ml_model(nodes, {})
    for name, key in ("words", onnx.TensorProto.STRING), ("numbers", onnx.TensorProto.INT64):
        declared = helper.make_map_type_proto(key, helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, []))
        model.graph.input.append(helper.make_value_info(name, declared))
    module = check_model(model, {"words": {"a": 1.5, "x": 2.0, "b": 3.0}, "numbers": {7: 2.5, 1: -1.5, 3: 4.0}})
    with pytest.raises(tilecast.InputError, match="'numbers' must hold numbers of type int64"):
        module({}, {"a": 1.0})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (ml_node("LinearRegressor", coefficients=normal(4)), "features of a row and of the model must be equal"),
        (ml_node("LinearRegressor", coefficients=normal(5), targets=2), "5 coefficients do not make 2 rows"),
        (ml_node("LinearClassifier", outputs=2, coefficients=normal(5)), "must have class labels"),
        (ml_node("Scaler", offset=normal(3), scale=normal(3)), "'offset' is for 3 features, but a row has 5"),
        (ml_node("ZipMap", classlabels_int64s=[1, 2]), "scores of a row and the labels must be equal"),
        (ml_node("LabelEncoder", keys_strings=["a"], values_int64s=[1]), "keys must be of the type of its input"),
        (ml_node("LabelEncoder", keys_floats=[1.0], values_int64s=[1, 2]), "'values' must have 1 entries"),
        (svm([5, -1, 3]), "no negative count"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_nodes_are_refused(node, message):
    with pytest.raises(tilecast.InputError, match=f"{node.op_type}.*{message}"):
        tilecast.compile(ml_model([node], {"x": normal(1, 5)}))


def table(dtype="f4", has_gaps=False):
    """Features, three classes by name, and a quantity."""
    x = normal(300, 6, dtype=dtype)
    quantity = x[:, 0] * x[:, 1] + x[:, 2]
    names = np.array(["low", "middle", "high"])[np.digitize(quantity, [-0.5, 0.5])]
    if has_gaps:
        x[normal(300, 6) > 1.3] = np.nan
    return x, names, quantity


def estimators():
    from sklearn import calibration, ensemble, linear_model, naive_bayes, neighbors, neural_network, preprocessing, svm
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline

    return {
        "forest": ensemble.RandomForestClassifier(12, random_state=0),
        "extra trees regressor": ensemble.ExtraTreesRegressor(9, random_state=0),
        "boosting": ensemble.GradientBoostingClassifier(n_estimators=10),
        "adaboost": ensemble.AdaBoostClassifier(n_estimators=3, random_state=0),
        "logistic with gaps": make_pipeline(
            SimpleImputer(), preprocessing.StandardScaler(), linear_model.LogisticRegression()
        ),
        "ridge regressor": make_pipeline(preprocessing.MinMaxScaler(), linear_model.Ridge()),
        "svc": svm.SVC(),
        "svr regressor": svm.SVR(),
        "calibrated": calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2),
        "bayes": naive_bayes.GaussianNB(),
        "neighbours": neighbors.KNeighborsClassifier(3),
        "perceptron": neural_network.MLPClassifier([8], max_iter=20, random_state=0),
    }


ESTIMATORS = (
    "forest, extra trees regressor, boosting, adaboost, logistic with gaps, ridge regressor, svc, svr regressor"
)
ESTIMATORS += ", calibrated, bayes, neighbours, perceptron"


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS.split(", "))
@pytest.mark.parametrize("is_binary", [False, True])
def test_scikit_learn(name, is_binary):
    from skl2onnx import to_onnx

    x, names, quantity = table("f8" if is_binary and "ridge" in name else "f4", "gaps" in name)
    classes = (names == "low").astype(int) if is_binary else names
    with warnings.catch_warnings(action="ignore"):
        estimator = estimators()[name].fit(x[:200], (quantity if "regressor" in name else classes)[:200])
    module = check_model(to_onnx(estimator, x[:1]), {"X": x[200:]}, {"X": x[-1:]})
    assert not any(map(len, results_of(module, {"X": x[:0]})))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["binary", "classes", "regression"])
def test_lightgbm_with_gaps_and_categories(task):
    import lightgbm
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    x, names, quantity = table(has_gaps=True)
    x[:, 5] = np.digitize(quantity, np.linspace(-1, 1, 6)) * 3 % 7
    kind = lightgbm.LGBMRegressor if task == "regression" else lightgbm.LGBMClassifier
    estimator = kind(n_estimators=10, min_child_samples=3, min_data_per_group=5, n_jobs=1, verbose=-1)
    estimator.fit(
        x, {"binary": np.int64(quantity > 0.2), "classes": names, "regression": quantity}[task], categorical_feature=[5]
    )
    check_model(convert_lightgbm(estimator, initial_types=[("X", FloatTensorType([None, 6]))]), {"X": x}, {"X": x[:1]})


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx950", "sm_90a"])
def test_on_gpus(target):
    nodes = [
        svm([3, 1, 4], True, kernel_type="RBF", kernel_params=[0.2, 0.0, 0.0]),
        ml_node(
            "LinearClassifier", outputs=2, coefficients=normal(10), intercepts=normal(2), classlabels_strings=["a", "b"]
        ),
        ml_node("OneHotEncoder", ["s"], cats_strings=["dog", "cat"]),
        ml_node("ZipMap", classlabels_int64s=list(range(5))),
    ]
    check_nodes(nodes, options={"target": target, "device": "emulator"}, x=normal(4, 5), s=WORDS)


def test_compare_passes_over_labels_and_maps(tmp_path):
    weights = {"coefficients": normal(10), "intercepts": normal(2), "classlabels_strings": ["a", "b"]}
    nodes = [ml_node("LinearClassifier", outputs=2, **weights), ml_node("ZipMap", classlabels_int64s=list(range(5)))]
    onnx.save(ml_model(nodes, {"x": normal(1, 5)}), tmp_path / "model.onnx")
    status, output, _ = command("run --compare", str(tmp_path / "model.onnx"))
    assert not status
    assert "LinearClassifier_0_1\nthe numeric outputs match ONNX Runtime; not compared: LinearClassifier_0_0" in output


def test_a_pipeline_over_columns_of_strings_survives_saving(tmp_path):
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

    x, names, _ = table()
    towns = np.array(["Bern", "Zürich", "Chur"], object)[np.digitize(x[:, 2:4], [-0.5, 0.5])]
    columns = make_column_transformer(
        (StandardScaler(), [0, 1]),
        (OneHotEncoder(handle_unknown="ignore"), [2]),
        (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), [3]),
    )
    pipeline = make_pipeline(columns, RandomForestClassifier(5, random_state=0))
    pipeline.fit(np.hstack([x[:, :2], towns]), names)
    types = [("sizes", FloatTensorType([None, 2])), ("towns", StringTensorType([None, 2]))]
    towns[::7] = "Basel"
    feeds = {"sizes": x[:, :2], "towns": towns}
    module = check_model(convert_sklearn(pipeline, initial_types=types), feeds)
    module.save(tmp_path / "pipeline.tcm")
    loaded = tilecast.load(tmp_path / "pipeline.tcm")
    for given in towns.astype(str), towns.tolist():
        assert_alike(list(loaded(x[:, :2], given)), results_of(module, feeds))
    with pytest.raises(tilecast.UnsupportedError, match="takes or gives strings"):
        tilecast.save_library(loaded, tmp_path / "pipeline.so")
