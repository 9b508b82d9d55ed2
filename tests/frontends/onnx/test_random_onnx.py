"""Seeded random ONNX graphs against ONNX Runtime: every opset and type, and dynamic sizes at 0, 1 and beyond."""

from contextlib import suppress

import numpy as np
import onnx.printer
import pytest
from support import SEEDS
from support.onnx_graphs import RandomGraph, Rejected
from support.onnx_steps import STEPS

import tilecast

NODES = 12


def random_graph(seed):
    graph = RandomGraph(seed)
    while len(graph.nodes) < NODES:
        with suppress(Rejected):
            graph.choice(STEPS)(graph)
    return graph


def assert_close(actual, value, call):
    expected = value.arrays[call]
    place = f"{value.name} in call {call}"
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), place
    if value.is_exact:
        np.testing.assert_array_equal(actual, expected, place)
    else:
        scale = abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, 0, value.slack * float(scale), err_msg=place)


def check_random_graph(seed, **options):
    graph = random_graph(seed)
    read = {name for node in graph.nodes for name in node.input}
    outputs = [y for y in graph.results if y.name not in read or graph.random() < 0.3]
    model, inputs = graph.model(outputs)
    print(onnx.printer.to_text(model))  # It shows if the test fails.
    module = tilecast.compile(model, **options)
    for call in range(len(graph.calls)):
        for actual, value in zip(module.run([x.arrays[call] for x in inputs]), outputs, strict=True):
            assert_close(actual, value, call)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.sampled
def test_random_graph(seed):
    check_random_graph(seed)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(SEEDS // 20))
def test_random_graph_on_a_gpu(seed, two_gpus):
    check_random_graph(seed, **two_gpus)
