"""Comparing with ONNX Runtime where results may be strings, lists, dicts or None."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import tilecast
from support.onnx_graphs import OPTIONS


def assert_alike(actual, expected, tolerance=1e-5):
    """Also in their Python types, and in the order of their keys."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_alike(list(actual), list(expected))
        assert_alike(list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, list):
        assert len(actual) == len(expected)
        for got, want in zip(actual, expected, strict=True):
            assert_alike(got, want, tolerance)
    elif np.asarray(expected).dtype.kind == "f":
        scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(initial=1)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def results_of(module, feeds):
    results = module(**feeds)
    return list(results) if isinstance(results, tuple) else [results]


def check_model(model, *calls, tolerance=1e-5, **options):
    session = onnxruntime.InferenceSession(model.SerializeToString(), OPTIONS)
    module = tilecast.compile(model, **options)
    for feeds in calls:
        expected = session.run(None, feeds)
        for value, got, want in zip(model.graph.output, results_of(module, feeds), expected, strict=True):
            try:
                assert_alike(got, want, tolerance)
            except AssertionError as error:
                raise AssertionError(f"output {value.name} differs: {error}") from None
    return module


def ml_node(op, inputs=("x",), outputs=1, **attributes):
    """Its outputs are named when it joins a model."""
    given = {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in attributes.items()}
    given = {name: value for name, value in given.items() if value is not None}
    return helper.make_node(op, inputs, [""] * outputs, domain="ai.onnx.ml", **given)


def ml_model(nodes, feeds, opset=3):
    """The nodes side by side. The inputs are like the arrays in `feeds`, but with any number of rows."""
    for number, node in enumerate(nodes):
        node.output[:] = [f"{node.op_type}_{number}_{n}" for n in range(len(node.output))]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]])
        for name, x in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output]
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", opset)]
    return helper.make_model(helper.make_graph(nodes, "ml", inputs, outputs), ir_version=10, opset_imports=opsets)


def check_nodes(nodes, opset=3, tolerance=1e-5, options=None, **feeds):
    first_rows = {name: x[:1] for name, x in feeds.items()}
    return check_model(ml_model(nodes, feeds, opset), feeds, first_rows, tolerance=tolerance, **options or {})
