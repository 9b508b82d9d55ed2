"""TFLite files as their publishers ship them, against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from published_tflite import MEDIAPIPE, WAKE_WORDS, path_of
from support import relative_error
from support.tflite_graphs import Graph, interpreter_for, invoke

import tilecast

pytestmark = pytest.mark.published
WITH_ATTENTION = "face_landmark_with_attention"  # LiteRT lacks its custom operators.


@pytest.mark.parametrize("name", [name for name in MEDIAPIPE if name != WITH_ATTENTION])
def test_mediapipe(name):
    path = path_of(name)
    module = tilecast.compile(path)
    oracle = interpreter_for(path.read_bytes())
    feeds = [np.random.default_rng(0).random(each["shape"], np.float32) for each in oracle.get_input_details()]
    for actual, expected in zip(module.run(feeds), invoke(oracle, feeds), strict=True):
        assert relative_error(actual, expected) < 1e-4


def test_the_face_mesh_with_attention():
    """The first and the last two numbers of each result are what MediaPipe 0.10.21 itself gives for this image."""
    image = np.kron(np.random.default_rng(0).integers(0, 256, (1, 12, 12, 3)), np.ones((1, 16, 16, 1)))
    *meshes, presence = tilecast.compile(path_of(WITH_ATTENTION))((image / 255).astype(np.float32))
    expected = [
        [102.1072, 117.8538, 70.8585, 8.7291],
        [77.8856, 126.6907, 123.0421, 122.1805],
        [56.9740, 76.6480, 89.7287, 70.8778],
        [139.7122, 77.0666, 105.8135, 73.5294],
        [68.3455, 75.5764, 68.6323, 79.3525],
        [130.5921, 74.0118, 130.2041, 78.3811],
    ]
    np.testing.assert_allclose([mesh.ravel()[[0, 1, -2, -1]] for mesh in meshes], expected, atol=2e-3)
    np.testing.assert_allclose(presence, -14.037, atol=2e-3)


@pytest.mark.parametrize("name", WAKE_WORDS)
def test_wake_words_on_a_stream(name):
    """Noise wakes nobody, so the codes before the last step, which is a logistic function, are compared too."""
    contents = with_logits(path_of(name).read_bytes())
    module = tilecast.compile(contents)
    oracle = interpreter_for(contents)
    rng = np.random.default_rng(0)
    logits = set()
    for _ in range(100):
        feeds = [rng.integers(-128, 64, oracle.get_input_details()[0]["shape"], np.int8)]
        results = module.run(feeds)
        np.testing.assert_equal(results, invoke(oracle, feeds))
        logits.add(results[-1].item())
    assert len(logits) > 5


def with_logits(contents):
    graph = Graph()
    graph.model = schema.ModelT.InitFromPackedBuf(contents)
    main = graph.model.subgraphs[0]
    codes = [code.builtinCode for code in graph.model.operatorCodes]
    (last,) = (each for each in main.operators if codes[each.opcodeIndex] == schema.BuiltinOperator.LOGISTIC)
    main.outputs = [*main.outputs, *last.inputs]
    return graph.packed()
