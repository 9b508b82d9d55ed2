"""Growing a random ONNX graph. ONNX Runtime runs each new node, which gives its values and weeds out invalid ones."""

import random
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

FLOATS = ["float32", "float32", "float32", "float64", "float16"]
INTEGERS = ["int64", "int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64"]
DTYPES = [*FLOATS, *FLOATS, *INTEGERS, "bool"]
NEWEST_OPSET = 26
MOST_ELEMENTS = 20_000

OPTIONS = onnxruntime.SessionOptions()
OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
OPTIONS.intra_op_num_threads = 1
OPTIONS.log_severity_level = 4


class Rejected(Exception):
    """The node that was tried is not valid, or not fit for comparing."""


@dataclass
class Value:
    name: str
    arrays: list  # One for each call.
    is_exact: bool = True  # Whether every engine gives the same bits, so that it may be rounded or compared.
    is_constant: bool = False
    slack: float = 0  # How far engines may differ, as a share of the largest magnitude.

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def shape(self):
        return self.arrays[0].shape

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def static_shape(self):
        """With 1 for the dimensions that change from call to call."""
        return [
            min(sizes) if len(set(sizes)) == 1 else 1 for sizes in zip(*(x.shape for x in self.arrays), strict=True)
        ]

    def declaration(self, shape=None):
        code = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, code, [None] * self.rank if shape is None else shape)


class RandomGraph(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.randint(7, NEWEST_OPSET)
        self.calls = [{"n": 3, "m": 4}]
        if self.random() < 0.6:
            self.calls += [{"n": 1, "m": self.choice([1, 6])}, {"n": self.choice([2, 37]), "m": 19}]
            if self.random() < 0.3:
                self.calls.append({"n": 0, "m": self.choice([0, 2])})
        self.inputs = []  # Each with its declared shape.
        self.constants = []
        self.nodes = []
        self.results = []
        self.operands = []
        self.count = 0

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def maybe(self, value, chance=0.5):
        return value if self.random() < chance else None

    def array(self, shape, dtype):
        """Floats lie on a grid, which makes ties. Some integers span their type."""
        dtype = np.dtype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.numbers.random(shape) < 0.5)
        if dtype.kind == "f":
            return np.asarray(self.numbers.integers(-24, 25, shape) / 8, dtype)
        limits = np.iinfo(dtype)
        low, high = (limits.min + 1, limits.max) if self.random() < 0.15 else (max(limits.min, -9), 9)
        return np.asarray(self.numbers.integers(low, high, shape, dtype, endpoint=True))

    def input(self, shape, dtype):
        shapes = ([sizes.get(extent, extent) for extent in shape] for sizes in self.calls)
        value = Value(self.name(), [self.array(each, dtype) for each in shapes])
        self.inputs.append((value, shape))
        return value

    def constant(self, array, may_be_input=False):
        value = Value(self.name(), [np.asarray(array)] * len(self.calls))
        if may_be_input and self.random() < 0.2:
            self.inputs.append((value, value.shape))
        else:
            value.is_constant = True
            self.constants.append(value)
        return value

    def weights(self, shape, dtype):
        return self.constant(self.array(shape, dtype), may_be_input=True)

    def operand(self, dtypes=DTYPES, ranks=range(5), exact=False):
        """Mostly a recent value, and otherwise a new input."""
        fitting = [x for x in self.operands if x.dtype.name in dtypes and x.rank in ranks and (x.is_exact or not exact)]
        if fitting and self.random() < 0.8:
            return self.choice(fitting[-3:])
        extents = [1, 2, 3, 4, 5, 6, 8, 17, *(["n", "m"] * 2 if len(self.calls) > 1 else [])]
        value = self.input(self.choices(extents, k=self.choice(ranks)), self.choice(dtypes))
        if max(x.size for x in value.arrays) > MOST_ELEMENTS:
            raise Rejected
        self.operands.append(value)
        return value

    def partner(self, x, dtype=None, exact=False):
        """A value that is likely to broadcast with `x`."""
        dtype = np.dtype(dtype or x.dtype)
        twins = [y for y in self.operands if y.dtype == dtype and (y.is_exact or not exact) and y is not x]
        if twins and self.random() < 0.5:
            return self.choice(twins)
        shape = [self.choice([1, extent, extent]) for extent in x.static_shape[self.randint(0, x.rank) :]]
        return self.weights(shape, dtype)

    def axis(self, rank):
        if not rank:
            raise Rejected
        return self.randrange(-rank if self.opset >= 11 else 0, rank)

    def axes(self, rank, least=0):
        chosen = self.sample(range(rank), self.randint(min(least, rank), rank))
        return [axis - rank * (self.opset >= 11 and self.random() < 0.5) for axis in chosen]

    def add(self, op, *inputs, exact=True, outputs=1, reads=(), **settings):
        """Each setting becomes an attribute or an input, as the opset has it. `reads` are used by its subgraphs."""
        if not onnx.defs.has(op, self.opset):
            raise Rejected
        schema = onnx.defs.get_schema(op, self.opset)
        given = {name: value for name, value in settings.items() if value is not None}
        inputs = list(inputs)
        for formal in schema.inputs[len(inputs) :]:
            inputs.append(self._setting(formal.name, given[formal.name]) if formal.name in given else None)
        while inputs and inputs[-1] is None:
            inputs.pop()
        node = helper.make_node(op, [x.name if x else "" for x in inputs], [self.name() for _ in range(outputs)])
        for name in sorted(given.keys() & schema.attributes.keys()):
            kind = schema.attributes[name].type
            value = given[name].tolist() if isinstance(given[name], np.ndarray) else given[name]
            value = float(value) if kind.name == "FLOAT" else value
            node.attribute.append(helper.make_attribute(name, value, attr_type=int(kind)))
        operands = list({x.name: x for x in (*inputs, *reads) if x}.values())
        results = self._results(node, operands, exact)
        self.nodes.append(node)
        self.results += results
        self.operands += [y for y in results if all(map(_is_moderate, y.arrays))]
        return results[0] if outputs == 1 else results

    def drop(self, value):
        """Take back the last node, which gave only this."""
        self.nodes.pop()
        self.results.pop()
        self.operands = [x for x in self.operands if x is not value]

    def _setting(self, name, value):
        if isinstance(value, Value):
            return value
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        return self.constant(array, may_be_input=name not in ("axes", "axis", "training_mode", "block_shape"))

    def _results(self, node, operands, exact):
        fed = [x for x in operands if not x.is_constant]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
        model = self._model([node], [x.declaration() for x in fed], outputs, [x for x in operands if x.is_constant])
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), OPTIONS)
            calls = [session.run(None, {x.name: x.arrays[n] for x in fed}) for n in range(len(self.calls))]
        except Exception as error:  # Its exceptions have no base of their own.
            raise Rejected from error
        results = [Value(name, list(arrays)) for name, *arrays in zip(node.output, *calls, strict=True)]
        for y in results:
            if any(x.size > MOST_ELEMENTS or x.ndim != y.rank for x in y.arrays):
                raise Rejected
            if y.dtype.kind == "f" and not (exact and all(x.is_exact for x in operands)):
                y.is_exact = False
                y.slack = max(_SLACK[y.dtype.name], *(x.slack for x in operands))
        return results

    def _model(self, nodes, inputs, outputs, constants):
        stored = [numpy_helper.from_array(x.arrays[0], x.name) for x in constants]
        graph = helper.make_graph(nodes, "random", inputs, outputs, stored)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])

    def model(self, outputs):
        """The model, and its inputs."""
        used = {name for node in self.nodes for name in _names_read(node)}
        inputs = [(x, shape) for x, shape in self.inputs if x.name in used]
        declared = [x.declaration(shape) for x, shape in inputs]
        constants = [x for x in self.constants if x.name in used]
        return self._model(self.nodes, declared, [y.declaration() for y in outputs], constants), [x for x, _ in inputs]


_SLACK = {"float64": 1e-6, "float32": 1e-4, "float16": 1e-2}  # ONNX Runtime keeps attributes in f32, also for f64.


def _is_moderate(array):
    """Engines may differ on what follows from infinities and NaN."""
    return array.dtype.kind != "f" or bool((abs(array) < 100).all())


def _names_read(node):
    inner = (name for attribute in node.attribute for each in attribute.g.node for name in _names_read(each))
    return [*node.input, *inner]
