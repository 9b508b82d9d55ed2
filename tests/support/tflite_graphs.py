"""Building small TFLite files, and comparing Tilecast with LiteRT on them."""

import re
import warnings
from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import tilecast

KERNELS = {
    "XNNPACK": OpResolverType.AUTO,
    "optimised": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}
SAME, VALID = range(2)
RELU, RELU_N1_TO_1, RELU6, TANH = range(1, 5)


@dataclass(frozen=True)
class Value:
    index: int
    dtype: str
    grid: tuple | None  # Scales, zero points, and perhaps their axis.


def options(kind, **fields):
    """A table of the schema, such as options("Add", fused_activation_function=RELU)."""
    table = getattr(schema, f"{kind}OptionsT")()
    for name, value in fields.items():
        field = re.sub("_(.)", lambda found: found[1].upper(), name)
        assert hasattr(table, field), field
        setattr(table, field, value)
    return table


class Graph:
    """A subgraph. Its inputs are given with their values, and its outputs are what no operator reads."""

    def __init__(self, within=None, seed=0):
        self.model = within.model if within else schema.ModelT()
        if not within:
            self.model.version = 3
            self.model.buffers = [schema.BufferT()]
            self.model.operatorCodes = []
            self.model.subgraphs = []
            self.model.signatureDefs = []
        self.table = schema.SubGraphT()
        self.table.tensors, self.table.inputs, self.table.outputs, self.table.operators = [], [], [], []
        self.number = len(self.model.subgraphs)
        self.model.subgraphs.append(self.table)
        self.feeds = []
        self.rng = np.random.default_rng(seed)

    def random(self, shape, dtype="float32"):
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.rng.standard_normal(shape), dtype)
        if dtype == "bool":
            return np.asarray(self.rng.random(shape) < 0.5)
        limits = np.iinfo(dtype)
        return np.asarray(self.rng.integers(max(limits.min, -(2**15)), min(limits.max, 2**15), shape), dtype)

    def tensor(self, shape=(), dtype="float32", grid=None, name=None, data=None, **fields):
        table = schema.TensorT()
        table.name = name or f"t{len(self.table.tensors)}"
        table.shape = list(shape)
        table.type = getattr(schema.TensorType, dtype.upper())
        if grid:
            table.quantization = schema.QuantizationParametersT()
            table.quantization.scale = np.atleast_1d(grid[0]).tolist()
            table.quantization.zeroPoint = np.broadcast_to(grid[1], np.size(grid[0])).tolist()
            table.quantization.quantizedDimension = grid[2] if grid[2:] else 0
        if data is not None:
            table.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(data, np.uint8)
        for field, value in fields.items():
            setattr(table, field, value)
        self.table.tensors.append(table)
        return Value(len(self.table.tensors) - 1, dtype, grid)

    def feed(self, array, grid=None, **fields):
        array = _array(array)
        value = self.tensor(array.shape, array.dtype.name, grid, **fields)
        self.table.inputs.append(value.index)
        self.feeds.append(array)
        return value

    def input(self, *shape, dtype="float32", grid=None, **fields):
        return self.feed(self.random(shape, dtype), grid, **fields)

    def constant(self, array, grid=None):
        array = _array(array)
        return self.tensor(array.shape, array.dtype.name, grid, data=array.tobytes())

    def weights(self, *shape, dtype="float32", grid=None, spread=1):
        array = self.random(shape, dtype) * spread
        return self.constant(np.maximum(array, -127) if dtype == "int8" else array, grid)

    def op(self, name, *inputs, to=None, grid=None, version=1, intermediates=()):
        """Options come among the inputs, as a table or as bytes. `to` has the results' types, or the results."""
        operator = schema.OperatorT()
        code = schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = name if code.builtinCode == schema.BuiltinOperator.CUSTOM else None
        code.version = version
        operator.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)
        values = [self._operand(each) for each in inputs if not _set_options(operator, each)]
        first = next(filter(None, values), None)
        kinds = to if isinstance(to, list) else [to or first.dtype]
        grid = grid or (None if to is not None else first.grid)
        label = f"{name}_{len(self.table.operators)}"
        results = [x if isinstance(x, Value) else self.tensor((), x, grid, label) for x in kinds]
        operator.inputs = [x.index if x else -1 for x in values]
        operator.outputs = [y.index for y in results]
        operator.intermediates = [x.index for x in intermediates]
        self.table.operators.append(operator)
        self.table.outputs = [n for n in self.table.outputs if n not in operator.inputs] + operator.outputs
        return results if isinstance(to, list) else results[0]

    def _operand(self, given):
        return given if isinstance(given, Value | None) else self.constant(given)

    def gives(self, *values):
        self.table.outputs = [value.index for value in values]
        return self.number

    def sign(self, name, inputs, outputs):
        def entries(values):
            return [schema.TensorMapT(key, value.index) for key, value in values.items()]

        self.model.signatureDefs.append(schema.SignatureDefT(entries(inputs), entries(outputs), name, self.number))

    def packed(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def file(self, kernels="optimised"):
        """With the shapes that LiteRT works out, which XNNPACK relies on."""
        interpreter = interpreter_for(self.packed(), kernels)
        interpreter.allocate_tensors()
        for details in interpreter.get_tensor_details():
            if details["index"] < len(self.table.tensors):
                self.table.tensors[details["index"]].shape = details["shape"].tolist()
        return self.packed()


def _array(given):
    if isinstance(given, np.ndarray | np.generic):
        return np.asarray(given)
    array = np.asarray(given)
    return array.astype({"f": "float32", "i": "int32", "b": "bool"}[array.dtype.kind if array.size else "i"])


def _set_options(operator, given):
    kind = type(given).__name__.removesuffix("T")
    if isinstance(given, bytes):
        operator.customOptions = list(given)
    elif hasattr(schema.BuiltinOptions, kind):
        operator.builtinOptionsType, operator.builtinOptions = getattr(schema.BuiltinOptions, kind), given
    elif hasattr(schema.BuiltinOptions2, kind):
        operator.builtinOptions2Type, operator.builtinOptions2 = getattr(schema.BuiltinOptions2, kind), given
    else:
        return False
    return True


def interpreter_for(contents, kernels="XNNPACK"):
    with warnings.catch_warnings(action="ignore"):
        return Interpreter(model_content=contents, experimental_op_resolver_type=KERNELS[kernels], num_threads=1)


def invoke(interpreter, feeds):
    for details, x in zip(interpreter.get_input_details(), feeds, strict=True):
        if x.shape != tuple(details["shape"]):
            interpreter.resize_tensor_input(details["index"], x.shape)
    interpreter.allocate_tensors()
    for details, x in zip(interpreter.get_input_details(), feeds, strict=True):
        interpreter.set_tensor(details["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def assert_matches(name, actual, answers, tolerance=1e-5, steps=0):
    """`answers` are those of LiteRT's kernels. Each integer lies among theirs, and so is theirs where they agree."""
    assert (actual.shape, actual.dtype) == (answers[0].shape, answers[0].dtype), name
    if actual.dtype.kind in "fc":
        scale = np.abs(np.nan_to_num(answers[0], posinf=0, neginf=0)).max(initial=0)
        np.testing.assert_allclose(actual, answers[0], tolerance, tolerance * min(scale, 1e3), err_msg=name)
    else:
        wide = np.array(answers, np.int64)
        nearest = np.clip(actual.astype(np.int64), wide.min(0), wide.max(0))
        np.testing.assert_allclose(actual.astype(np.int64), nearest, 0, steps, err_msg=name)


def check(graph, kernels=("optimised",), calls=1, tolerance=1e-5, steps=0, **settings):
    contents = graph.file(kernels[-1])
    module = tilecast.compile(contents, **settings)
    interpreters = [interpreter_for(contents, each) for each in kernels]
    for _ in range(calls):
        answers = [invoke(each, graph.feeds) for each in interpreters]
        for spec, actual, *expected in zip(module.outputs, module.run(graph.feeds), *answers, strict=True):
            assert_matches(spec.name, actual, expected, tolerance, steps)
    return module
