"""Models of one of ONNX Runtime's own operations, and that runtime as their oracle."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

import tilecast


@dataclass
class Weight:
    """An input that is stored in the model."""

    array: np.ndarray


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, seed=0, dtype=np.int32):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def codes(*shape, seed=0, dtype=np.uint8):
    return integers(0, 256, *shape, seed=seed, dtype=np.uint8).view(dtype)


def weight(*shape, seed=0, dtype=np.float32):
    return Weight((normal(*shape, seed=seed + 100) / np.sqrt(shape[0])).astype(dtype))


def number(value, dtype=np.float32):
    return Weight(np.array(value, dtype))


def feeds(inputs):
    return {f"x{n}": x for n, x in enumerate(inputs) if isinstance(x, np.ndarray)}


def node_model(op, calls, outputs="y", domain="com.microsoft", **attributes):
    """Each call lists the node's inputs, with None for an absent one. Dimensions that differ are dynamic."""
    declared = []
    for name, x in feeds(calls[0]).items():
        sizes = zip(*(feeds(call)[name].shape for call in calls), strict=True)
        shape = [each[0] if len(set(each)) == 1 else "n" + "_".join(map(str, each)) for each in sizes]
        declared.append(onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), shape))
    stored = [onnx.numpy_helper.from_array(x.array, f"x{n}") for n, x in enumerate(calls[0]) if isinstance(x, Weight)]
    names = ["" if x is None else f"x{n}" for n, x in enumerate(calls[0])]
    node = onnx.helper.make_node(op, names, outputs.split(","), "node", domain=domain, **attributes)
    results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    for result in results:
        if result.name == "scores":  # ONNX Runtime cannot infer its type.
            result.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    graph = onnx.helper.make_graph([node], "main", declared, results, stored)
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(domain, 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def plain_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_close(actual, expected, tolerance=None):
    """Floats agree to a few roundings of the largest magnitude. Bytes may be rounded the other way at a tie."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        slack = tolerance or (3e-3 if expected.dtype == np.float16 else 1e-5)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=slack * float(abs(expected).max(initial=0)))
    elif expected.dtype.itemsize == 1:
        np.testing.assert_allclose(actual.astype(int), expected.astype(int), rtol=0, atol=1)
        assert (actual != expected).sum() <= (tolerance or 0.01) * expected.size
    else:
        np.testing.assert_array_equal(actual, expected)


def check_node(op, calls, outputs="y", oracle=None, tolerance=None, options=None, **attributes):
    """`oracle` takes the inputs as arrays, for operations that ONNX Runtime has no CPU kernel for."""
    model = node_model(op, calls, outputs, **attributes)
    session = None if oracle else plain_session(model)
    module = tilecast.compile(model, **options or {})
    for call in calls:
        if oracle:
            expected = oracle(*(x.array if isinstance(x, Weight) else x for x in call))
        else:
            expected = session.run(None, feeds(call))
        for got, want in zip(module.run(list(feeds(call).values())), expected, strict=True):
            assert_close(got, want, tolerance)
    return module
