"""ONNX files as their publishers ship them, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import published
import pytest
from applications import APPLICATIONS, answer_of
from published import voice
from support import relative_error
from torch.utils import _pytree as pytree

import tilecast

pytestmark = pytest.mark.published
FILES = {file.name: file for file in published.FILES}


def session(path, optimises=True):
    options = onnxruntime.SessionOptions()
    if not optimises:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


@pytest.mark.parametrize("name", FILES)
def test_one_module_matches_at_each_size(name):
    """With quantised activations, a rounding error may move a value by a whole step, in ONNX Runtime's own runs too."""
    file = FILES[name]
    path = file.path()
    module = tilecast.compile(path)
    oracle = session(path)
    for make_feed in file.feeds:
        feed = make_feed()
        expected = oracle.run(None, feed)
        actual = module.run([feed[spec.name] for spec in module.inputs])
        unoptimised = session(path, optimises=False).run(None, feed) if file.has_quantised_activations else expected
        for got, want, other in zip(actual, expected, unoptimised, strict=True):
            assert got.dtype == want.dtype
            if want.dtype.kind != "f":
                np.testing.assert_array_equal(got, want, strict=True)
            elif file.has_quantised_activations:
                assert relative_error(got, want) < max(5e-2, 2 * relative_error(other, want))
            else:
                assert relative_error(got, want) < 2e-4


@pytest.mark.parametrize("name", APPLICATIONS)
def test_applications_give_the_same_answers(name):
    answers = (answer_of(name, engine)[0] for engine in ("tilecast", "onnxruntime"))
    (actual, structure), (expected, expected_structure) = map(pytree.tree_flatten, answers)
    assert structure == expected_structure
    assert expected
    for got, want in zip(actual, expected, strict=True):
        assert type(got) is type(want)
        if np.asarray(want).dtype.kind == "f":
            assert relative_error(got, want) < 2e-4
        else:
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("name", ["silero-vad/silero_vad", "pipecat-ai/silero_vad"])
def test_silero_on_a_stream(name):
    path = FILES[name].path()
    module = tilecast.compile(path)
    oracle = session(path)
    for batch, rate, length in (1, 16000, 576), (3, 16000, 576), (1, 8000, 288):
        ours = theirs = np.zeros((2, batch, 128), np.float32)
        for chunk in np.split(voice(batch, 8 * length), 8, axis=1):
            given = {"input": chunk, "sr": np.array(rate)}
            actual, ours = module(**given, state=ours)
            expected, theirs = oracle.run(None, given | {"state": theirs})
            np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)
            assert relative_error(ours, theirs) < 1e-4


def spectral_distance(*waveforms):
    frames = (np.lib.stride_tricks.sliding_window_view(x.ravel(), 1024)[::256] for x in waveforms)
    first, second = (np.log(abs(np.fft.rfft(each * np.hanning(1024))) + 1e-3) for each in frames)
    return abs(first - second).mean()


@pytest.mark.parametrize("make_feed", published.KOKORO.feeds)
def test_kokoro_by_its_spectrogram(make_feed):
    """It takes the phase of bins whose imaginary part is 0 or a rounding error, which gives -pi or pi.

    ONNX Runtime's two runs share most of those errors, so another engine is further from them than they are apart.
    """
    path = published.KOKORO.path()
    feed = make_feed()
    expected, unoptimised = (session(path, optimises).run(None, feed)[0] for optimises in (True, False))
    actual = tilecast.compile(path)(**feed)
    assert spectral_distance(actual, expected) < 2.5 * spectral_distance(unoptimised, expected)


def test_kokoro_by_its_waveform_with_imaginary_parts_for_the_phases():
    model = onnx.load(published.KOKORO.path())
    makers = {name: node for node in model.graph.node for name in node.output}
    (joined,) = (node for node in model.graph.node if node.name == "/decoder/decoder/generator/Concat_3")
    angle = makers[makers[joined.input[1]].input[2]]
    joined.input[1] = makers[angle.input[0]].input[0]  # Of Atan(imaginary / real).
    module = tilecast.compile(model)
    oracle = session(model.SerializeToString())
    for feed in (make_feed() for make_feed in published.KOKORO.feeds):
        assert relative_error(module(**feed), oracle.run(None, feed)[0]) < 1e-2
