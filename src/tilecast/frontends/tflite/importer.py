"""Walking a TFLite model: its signatures, their subgraphs and those that these call."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.dimensions import Dimensions
from tilecast.frontends.program import Boundary, Converter, Incomplete, Model, Program, Translation
from tilecast.frontends.tflite import (
    control,
    detection,
    indexing,
    integer,
    layers,
    mediapipe,
    operators,
    products,
    recurrent,
    shapes,
    stablehlo,
)
from tilecast.frontends.tflite.flatbuffer import Declaration, File, Operator, Signature, Subgraph, item_at
from tilecast.frontends.tflite.node import Node
from tilecast.frontends.tflite.tensors import element_type, stored_tensor
from tilecast.frontends.tflite.variables import Variables
from tilecast.ir.graph.recording import recording
from tilecast.ir.graph.tensors import Location, Tensor, check_rank

# These are given quantised inputs as floats, and their results are quantised again, unless `integer` has a converter.
_ON_REALS = operators.CONVERTERS | layers.CONVERTERS | detection.CONVERTERS | mediapipe.CONVERTERS
# These are given tensors as they are stored.
_ON_CODES: dict[str, Converter] = {}
for _family in control, indexing, products, recurrent, shapes, stablehlo:
    _ON_CODES |= _family.CONVERTERS

DEEPEST_NESTING = 40
MOST_OPERATORS = 10**6  # After inlining, which could otherwise multiply them without end.
# What Python raises where a converter meets inputs or options that the operator's definition rules out.
_MISFITS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError, struct.error)

Scope = dict[Declaration, Any]  # None stands for what an unsupported operator would have made.


def translate_model(file: File, dimensions: Dimensions) -> Model:
    importer = _Importer(file)
    signatures = sorted(file.signatures, key=lambda each: each.name != "serving_default")
    signatures = signatures or [Signature("main", item_at(file.subgraphs, 0, "subgraph"), [], [])]
    with np.errstate(all="ignore"):
        return {each.name or "main": importer.program(each, dimensions) for each in signatures}


def _named(tensors: Sequence[Declaration], names: Sequence[tuple[str, Declaration]]) -> dict[str, Declaration]:
    """In the subgraph's order, under the names that a signature gives, or else their own."""
    left = list(names)
    named: dict[str, Declaration] = {}
    for declared in tensors:
        found = next((n for n, (_, each) in enumerate(left) if each is declared), None)
        name = declared.name if found is None else left.pop(found)[0]
        while name in named:
            name += "_"
        named[name] = declared
    return named


def _refusal(name: str) -> UnsupportedError:
    if name.startswith("Flex"):
        return UnsupportedError(
            "a Flex op needs TensorFlow itself; convert the model with TFLITE_BUILTINS alone, or to ONNX or StableHLO"
        )
    if name in ("edgetpu-custom-op", "ethos-u", "DISPATCH_OP"):
        return UnsupportedError("it is code for an accelerator; use the file that it was compiled from")
    return UnsupportedError("not implemented")


@contextmanager
def _refusing_misfits() -> Iterator[None]:
    try:
        yield
    except _MISFITS as error:
        raise InputError(f"its inputs, options or types do not fit it ({error!r})") from error


class _Importer:
    def __init__(self, file: File) -> None:
        self._file = file
        self._constants: Scope = {}  # Functions share them.
        self._depth = 0
        self._count = 0
        self.variables = Variables()

    def program(self, signature: Signature, dimensions: Dimensions) -> Program:
        graph = signature.subgraph
        outputs = _named(graph.outputs, signature.outputs)
        with recording() as recorded:
            self._translation = Translation(recorded)
            boundary = Boundary()
            scope: Scope = dict.fromkeys(graph.inputs)
            for name, declared in _named(list(scope), signature.inputs).items():
                with self._translation.at(Location("input", name)):
                    check_rank(len(declared.signature))
                    extents = enumerate(declared.signature)
                    shape = [dimensions.extent(f"{name}_dim{n}") if extent < 0 else extent for n, extent in extents]
                    scope[declared] = boundary.input(name, shape, element_type(declared))
            self._run(graph, scope)
            results = [self._value(declared, scope) for declared in outputs.values()]
            self._translation.finish()
            if not all(isinstance(y, Tensor) for y in results):
                raise UnsupportedError("a variable's handle cannot be an output")
            return boundary.program(results, list(outputs))

    def subgraph(self, number: int) -> Subgraph:
        return item_at(self._file.subgraphs, number, "subgraph")

    def call(self, number: int, *inputs: Any) -> list[Any]:
        graph = self.subgraph(number)
        if len(inputs) != len(graph.inputs):
            raise InputError(f"its subgraph takes {len(graph.inputs)} inputs, but there are {len(inputs)}")
        if self._depth >= DEEPEST_NESTING:
            raise InputError(f"subgraphs nest more than {DEEPEST_NESTING} deep")
        scope = dict(zip(graph.inputs, inputs, strict=True))
        self._depth += 1
        try:
            self._run(graph, scope)
        finally:
            self._depth -= 1
        results = [self._value(declared, scope) for declared in graph.outputs]
        if None in results:
            raise Incomplete
        return results

    def _value(self, declared: Declaration, scope: Scope) -> Any:
        if declared in scope:
            return scope[declared]
        if declared.is_variable or declared not in self._constants:
            with self._translation.at(Location("tensor", declared.name)), _refusing_misfits():
                if declared.is_variable:
                    return self.variables.read(declared, declared)
                if not len(declared.data) and all(declared.shape) and not declared.refusal and not declared.sparsity:
                    raise InputError("it is used, but it has no data, and no input or earlier operator defines it")
                self._constants[declared] = stored_tensor(declared)
        return self._constants.get(declared)

    def _run(self, graph: Subgraph, scope: Scope) -> None:
        for position, operator in enumerate(graph.operators):
            self._count += 1
            if self._count > MOST_OPERATORS:
                raise InputError(f"with its calls inlined, the model has more than {MOST_OPERATORS} operators")
            inputs = [declared and self._value(declared, scope) for declared in operator.inputs]
            # A converter joins the names of all that it has fused.
            label = operator.outputs[0].name.split(";")[0] if operator.outputs else str(position)
            results: list[Any] = [None] * len(operator.outputs)
            with self._translation.at(Location(operator.name, label)):
                results = self._results(Node(operator, graph.tensors, self), inputs) or results
            scope.update(zip(operator.outputs, results, strict=True))

    def _results(self, node: Node, inputs: list[Any]) -> list[Any] | None:
        operator = node.operator
        if operator.name not in _ON_REALS and operator.name not in _ON_CODES:
            raise _refusal(operator.name)
        if any(declared and x is None for declared, x in zip(operator.inputs, inputs, strict=True)):
            return None
        if refused := [each for each in operator.outputs if each.refusal]:
            raise UnsupportedError(refused[0].refusal)
        try:
            with _refusing_misfits():
                results = _converted(node, inputs)
        except Incomplete:
            return None
        _check_results(operator, results)
        return results


def _converted(node: Node, inputs: list[Any]) -> list[Any]:
    name = node.operator.name
    if name in _ON_CODES:
        return node.run(_ON_CODES[name], inputs)
    if name in integer.CONVERTERS and node.grid(0) and node.is_quantized():
        return node.run(integer.CONVERTERS[name], inputs)
    results = node.run(_ON_REALS[name], [node.real(*pair) for pair in enumerate(inputs)])
    return [
        node.output_grid(n).codes(y) if y.dtype.is_float and node.is_quantized(n) else y for n, y in enumerate(results)
    ]


def _check_results(operator: Operator, results: Sequence[Any]) -> None:
    if len(results) != len(operator.outputs):
        raise InputError(f"it has {len(results)} results, but {len(operator.outputs)} are declared")
    for declared, y in zip(operator.outputs, results, strict=True):
        if isinstance(y, Tensor) and y.dtype is not element_type(declared):
            raise InputError(f"a result of type {y.dtype} is declared as {element_type(declared)}")
