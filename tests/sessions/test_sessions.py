"""`tilecast.onnxruntime` beside ONNX Runtime: each case is one program, which both run."""

import copy
import json
import os
import pickle
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from support import onnx_model, randn

import tilecast.onnxruntime as ours

X = randn(3, 2).numpy()
K = np.array(3)
FEED = {"x": X, "k": K}


def model_bytes(text, **weights):
    return onnx_model(text, **weights).SerializeToString()


def scaling():
    model = onnx_model(
        "(float[n, 2] x, int64 k, float[2] w) => (float[?, ?] y, int64 z) { y = Mul(x, w)\nz = Identity(k) }",
        w=np.float32([1, 2]),
    )
    model.producer_name = "maker"
    onnx.helper.set_model_props(model, {"character": "a\n好"})
    return model.SerializeToString()


SCALING = scaling()


def assert_alike(a, b):
    assert type(a) is type(b)
    if isinstance(a, np.ndarray) and a.dtype.kind != "f":
        np.testing.assert_array_equal(a, b, strict=True)
    elif isinstance(a, np.ndarray):
        np.testing.assert_allclose(a, b, rtol=1e-6, strict=True)
        assert a.flags.writeable
    elif isinstance(a, list | tuple):
        for pair in zip(a, b, strict=True):
            assert_alike(*pair)
    else:
        assert a == b


def assert_both_give_the_same(program):
    def outcome(library):
        try:
            return program(library)
        except Exception as error:
            return f"raises {type(error).__name__}"

    assert_alike(outcome(ours), outcome(onnxruntime))


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        (None, {}),
        ([], {}),
        (["z", "y", "z"], {}),
        (("y",), {}),
        ("y", {}),
        (["x"], {}),
        (None, {"x": X.tolist(), "k": [1.5]}),
        (None, {"x": list(X)}),
        (None, {"x": np.asfortranarray(X)[::-1]}),
        (None, {"x": X[:0]}),
        (None, {"x": np.ma.array(X)}),
        (None, {"k": np.array([[3, 4]])}),
        (None, {"w": np.float32([5, 6])}),
        (None, {"unknown": None}),
        (None, {"unknown": X}),
        (None, {"x": X.astype(np.float64)}),
        (None, {"x": X[0]}),
        (None, {"x": X.T}),
        (None, {"x": [["a", "b"]]}),
        (None, {"x": np.array([["a", "b"]])}),
    ],
)
def test_runs(names, changes):
    assert_both_give_the_same(lambda ort: ort.InferenceSession(SCALING).run(names, FEED | changes))


def test_what_a_session_tells():
    def program(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = ort.InferenceSession(SCALING, options, [("CPUExecutionProvider", {})])
        session.set_providers(["CPUExecutionProvider"])
        session.disable_fallback()
        meta = session.get_modelmeta()
        values = *session.get_inputs(), *session.get_outputs(), *session.get_overridable_initializers()
        return [
            [(str(x), x.name, x.type, x.shape) for x in values],
            [meta.custom_metadata_map, meta.producer_name, meta.graph_name, meta.version, meta.domain],
            session.get_providers(),
            session.get_provider_options(),
            session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning"),
            session.end_profiling(),
            session._model_path,
            str(options.graph_optimization_level),
        ]

    assert_alike(program(ours), program(onnxruntime))


def overriding_dimensions(ort):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    options.add_free_dimension_override_by_name("absent", 1)
    session = ort.InferenceSession(SCALING, options)
    return session.get_inputs()[0].shape, session.run(None, FEED), session.run(None, FEED | {"k": K[None]})


def terminating(ort):
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    options.terminate = True
    return ort.InferenceSession(SCALING).run(None, FEED, options)


def running_asynchronously(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    answers = queue.Queue()
    session = ort.InferenceSession(SCALING, options)
    session.run_async(["y"], FEED, lambda *answer: answers.put(answer), "mine")
    return answers.get(timeout=60)


def subclassing(ort):
    class Pickled(ort.InferenceSession):
        def __init__(self, model, **options):
            super().__init__(model, **options)
            self.model = model

        def __getstate__(self):
            return {"model": self.model}

        def __setstate__(self, state):
            self.__init__(state["model"])

        def run(self, x):
            return super().run(["y"], {"x": x, "k": K})

    return copy.deepcopy(Pickled(SCALING, providers=["CPUExecutionProvider"])).run(X)


def overlapping(ort):
    session = ort.InferenceSession(SCALING)
    with ThreadPoolExecutor(4) as pool:
        return list(
            pool.map(lambda n: session.run(None, {"x": n * X[: n % 4], "k": np.full([1] * (n % 2), n)}), range(64))
        )


def asking_for_an_absent_provider(ort):
    with pytest.warns(UserWarning, match="'CoreMLExecutionProvider' is not in available provider names"):
        return ort.InferenceSession(SCALING, providers=["CoreMLExecutionProvider"]).get_providers()


@pytest.mark.parametrize(
    "program",
    [
        overriding_dimensions,
        terminating,
        running_asynchronously,
        subclassing,
        overlapping,
        asking_for_an_absent_provider,
        lambda ort: ort.InferenceSession(SCALING).run(None, {"x": X}),
        lambda ort: ort.InferenceSession("absent.onnx"),
        lambda ort: ort.InferenceSession(b"junk"),
        lambda ort: ort.InferenceSession(3),
        lambda ort: ort.InferenceSession(SCALING, None, ["CPUExecutionProvider"], [{}, {}], enable_fallback=0),
        lambda ort: pickle.dumps(ort.InferenceSession(SCALING)),
        lambda ort: setattr(ort.SessionOptions(), "intra_op_threads", 1),
        lambda ort: ort.RunOptions().get_run_config_entry("absent"),
        lambda ort: ort.InferenceSession(
            model_bytes("(float[3, 2] x, int64 k) => (float[2] y) { y = Gather(x, k) }")
        ).run(None, FEED),
    ],
)
def test_programs(program):
    assert_both_give_the_same(program)


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("(float[] x) => (float[] y) { y = Transpose(x) }", [[X], [X[0]], [X[None]]]),
        ("(float[n, m] x) => (float[] y) { y = Squeeze(x) }", [[X], [X[:1]], [X[:1, :1]], [X]]),
        ("(float[n] x, float[n] z) => (float[n] y) { y = Add(x, z) }", [[X[0], X[1]], [X[0], X[1, :1]]]),
        ("(float[n, 2] x, int64[a] z) => (float[] y) { y = ReduceSum(x, z) }", [[X, np.arange(2)], [X, np.arange(1)]]),
        ("(float[3, 2] x, int64[1] z) => (float[] y) { y = ReduceSum(x, z) }", [[X, K[None] - 3], [X, K[None] - 2]]),
        (
            "(float[n, m] x, int64[r] z) => (float[] y) { y = Reshape(x, z) }",
            [[X, np.array([6])], [X, np.array([1, 2, 3])]],
        ),
        (
            "(float[n, m] x, int64[p, d] z) => (float[] y) { y = GatherND(x, z) }",
            [[X, np.ones((2, d), int)] for d in (1, 2)],
        ),
    ],
)
def test_calls_that_no_single_module_takes(text, calls):
    feeds = [dict(zip("xz", call, strict=False)) for call in calls]
    session = ours.InferenceSession(model_bytes(text))
    oracle = onnxruntime.InferenceSession(model_bytes(text))
    for feed in feeds * 2:
        assert_alike(session.run(None, feed), oracle.run(None, feed))


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (
            "(string[n] x) => (string[n] y, seq(map(string, float)) z) <float[1, 2] p = {0.25, 0.75}> {"
            'y = Identity(x)\nz = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (p) }',
            [{"x": np.array(["a", "é"])}, {"x": ["b"]}, {"x": np.array(["c"], object)}, {"x": X[0]}],
        ),
        (
            "(seq(float[?]) x, float[n] z) => (seq(float[?]) y) { y = SequenceInsert(x, z) }",
            [{"x": [X[0], X[:, 0]], "z": X[1]}, {"x": [], "z": [1, 2]}],
        ),
        ("(seq(float[]) x) => (float[] y) { y = ConcatFromSequence <axis = 0> (x) }", [{"x": [X, X]}, {"x": [X[0]]}]),
        (
            "(optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }",
            [{"x": X[0]}, {"x": None}, {}],
        ),
    ],
)
def test_values_that_are_not_numeric_tensors(text, feeds):
    model = onnx_model(text)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    sessions = {ort: ort.InferenceSession(model.SerializeToString()) for ort in (ours, onnxruntime)}
    assert_both_give_the_same(lambda ort: [str(x) for x in (*sessions[ort].get_inputs(), *sessions[ort].get_outputs())])
    for feed in feeds:
        assert_both_give_the_same(lambda ort, feed=feed: sessions[ort].run(None, feed))


def test_what_cannot_be_honoured_is_refused_by_name():
    errors = ours.errors
    with pytest.raises(errors.NotImplemented, match=r"custom\.Unknown at node 'y': unknown operation"):
        ours.InferenceSession(model_bytes("(float[n] x) => (float[n] y) { y = custom.Unknown(x) }"))
    with pytest.raises(errors.NotImplemented, match="unknown operation"):
        ours.InferenceSession(
            model_bytes("(int64[1] n) => (float[?] y) { x = ConstantOfShape(n)\ny = custom.Unknown(x) }")
        )
    with pytest.raises(errors.NotImplemented, match="register_custom_ops_library"):
        ours.SessionOptions().register_custom_ops_library("ops.so")
    with pytest.raises(AttributeError, match="has no 'LoraAdapter'"):
        ours.LoraAdapter()


def test_files_that_are_mistaken_for_models(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(SCALING, options)
    with pytest.raises(ours.errors.InvalidProtobuf, match=r"model\.ort is not .* use the \.onnx file"):
        ours.InferenceSession(tmp_path / "model.ort")
    with pytest.raises(ours.errors.InvalidProtobuf, match="git lfs pull"):
        ours.InferenceSession(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    with pytest.raises(ours.errors.InvalidProtobuf, match="damaged; download or export it again"):
        ours.InferenceSession(SCALING[:40])


def test_files_that_options_ask_for(tmp_path):
    options = ours.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    session = ours.InferenceSession(SCALING, options)
    results = session.run(None, FEED)
    with open(session.end_profiling()) as file:
        assert [event["name"] for event in json.load(file)] == ["session_initialization", "model_run"]
    assert_alike(onnxruntime.InferenceSession(tmp_path / "optimised.onnx").run(None, FEED), results)


def test_a_file_that_is_gone_by_the_first_call_and_data_in_a_folder(tmp_path):
    model = onnx_model("(float[] x) => (float[] y) { y = Mul(x, w) }", w=X)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    options = ours.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    from_path = ours.InferenceSession(tmp_path / "model.onnx")
    from_bytes = ours.InferenceSession((tmp_path / "model.onnx").read_bytes(), options)
    (tmp_path / "model.onnx").unlink()
    for session in from_path, from_bytes:
        np.testing.assert_array_equal(session.run(None, {"x": X})[0], X * X)


def test_a_file_that_changes_under_a_session(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(SCALING)
    session = ours.InferenceSession(path)
    path.write_bytes(SCALING)
    np.testing.assert_array_equal(session.run(["y"], FEED | {"w": X[0]})[0], X * X[0])
    path.write_bytes(model_bytes("(float[n, 2] x, int64 k) => (float[n, 2] y, int64 z) { y = Neg(x)\nz = Neg(k) }"))
    np.testing.assert_array_equal(session.run(["y"], FEED)[0], X * [1, 2])
    with pytest.raises(ours.errors.InvalidArgument, match="has changed since"):
        session.run(None, FEED | {"k": K[None]})


@pytest.mark.parametrize("has_the_original", [True, False])
def test_install(has_the_original, tmp_path):
    (tmp_path / "model.onnx").write_bytes(SCALING)
    for entry in os.scandir(os.path.dirname(onnxruntime.__path__[0])):
        if has_the_original or not entry.name.startswith("onnxruntime"):
            (tmp_path / entry.name).symlink_to(entry.path)
    program = f"""
import importlib.metadata, importlib.util, sys
import tilecast.onnxruntime as ours
ours.install()
ours.install()
import onnxruntime
import onnxruntime.capi.onnxruntime_pybind11_state as native
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
assert onnxruntime is ours and importlib.util.find_spec("onnxruntime")
assert onnxruntime.capi.onnxruntime_pybind11_state.Fail is native.Fail
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
if {has_the_original}:
    from onnxruntime.quantization import QuantType
try:
    onnxruntime.InferenceSession("model.onnx").run(None, {{"x": [1.0], "k": [1]}})
except InvalidArgument as error:
    print(error)
assert "onnxruntime/capi/onnxruntime_pybind11_state" not in open("/proc/self/maps").read()
"""
    source = os.path.dirname(os.path.dirname(ours.__path__[0]))
    environment = os.environ | {"PYTHONPATH": source}
    output = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=tmp_path, env=environment, text=True)
    assert "INVALID_ARGUMENT : Invalid rank for input: x" in output
