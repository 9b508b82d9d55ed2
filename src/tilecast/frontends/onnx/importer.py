"""Walking an ONNX model: its signature, its nodes, and the functions and branches that they expand to."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.onnx import control
from tilecast.frontends.onnx.boundary import ValueBoundary
from tilecast.frontends.onnx.checks import (
    check_against_schema,
    check_arguments,
    check_graph,
    check_with_onnx,
)
from tilecast.frontends.onnx.domains import DOMAINS, ML
from tilecast.frontends.onnx.functions import Attributes, copied, definition, with_attributes, without_inputs
from tilecast.frontends.onnx.ranks import Ranks, Scope, Walk, uses
from tilecast.frontends.onnx.sequences import ON_OPTIONALS, with_stack
from tilecast.frontends.onnx.signature import Signature, overridable_names
from tilecast.frontends.onnx.strings import for_strings
from tilecast.frontends.onnx.tensors import TensorReader
from tilecast.frontends.onnx.values import Strings, Value, Vocabulary, required
from tilecast.frontends.program import (
    Converter,
    Incomplete,
    Program,
    Translation,
    constant_of,
    parameters_of,
)
from tilecast.ir.expr.rewrite import postorder
from tilecast.ir.graph.recording import recording
from tilecast.ir.graph.tensors import Location, Tensor
from tilecast.ops.control import RanksDiffer

OLDEST_OPSET = 7
# These convert values or only move them, which is all that can be done with those of 8-bit floats and smaller types.
_ON_CODED_TYPES = {"Cast", "CastLike", "DequantizeLinear", "QuantizeLinear", "If", "Loop", "Scan", "Identity", "Shape"}
_ON_CODED_TYPES |= {"Size", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Gather", "TensorScatter"}

# ONNX Runtime had these before the standard did, and takes them in any opset: their later names and first opsets.
_ADOPTED = {
    "DynamicSlice": ("Slice", 10),
    "LayerNormalization": ("LayerNormalization", 17),
    "SimplifiedLayerNormalization": ("RMSNormalization", 23),
    "ThresholdedRelu": ("ThresholdedRelu", 10),
}
_LOOPS = {"Loop", "Scan"}

Opsets = Mapping[str, int]


def translate_model(
    model: onnx.ModelProto, tensors: TensorReader, external: set[str], overridden: Collection[str]
) -> Program:
    """`external` are the weights that stay outside the module, and `overridden` is as in `Edits`."""
    importer = _Importer(model, tensors, external)
    signature = Signature(model, overridden)
    while surplus := signature.surplus:  # Sizes that have been merged may show further ones to be compared.
        try:
            program = importer.program(signature, is_trial=True)
        except (_Settled, InputError, UnsupportedError):  # What the names promise may be what the model needs.
            signature.trust_names()
        else:
            if signature.surplus == surplus:
                return program
    return importer.program(signature)


class _Settled(Exception):
    """Ends a trial that has nothing more to show."""


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return _domain(node.domain), node.op_type, node.overload


def _opsets(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    if wrong := [entry.version for entry in imports if entry.version < 0]:
        raise InputError(f"{wrong[0]} is no version of an opset")
    return {_domain(entry.domain): entry.version for entry in imports}


def _declared_ranks(values: Iterable[onnx.ValueInfoProto]) -> Ranks:
    types = {value.name: value.type.tensor_type for value in values}
    return {name: len(each.shape.dim) if each.HasField("shape") else None for name, each in types.items()}


class _Importer:
    def __init__(self, model: onnx.ModelProto, tensors: TensorReader, external: set[str]) -> None:
        self._model = model
        self._tensors = tensors
        self._external = external
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        check_graph(model.graph, self._functions, _callee)
        self._vocabulary = Vocabulary()
        self._weights: dict[str, Value] = {}  # Those of the main graph, which are read once for all translations.

    def program(self, signature: Signature, is_trial: bool = False) -> Program:
        """A trial tells the signature what the model requires of its sizes."""
        graph = self._model.graph
        opsets = _opsets(self._model.opset_import)
        with recording() as recorded:
            self._translation = Translation(recorded)
            boundary = ValueBoundary()
            inputs = signature.inputs(boundary)
            scope: Scope = {**self._initializers(graph, self._weight), **inputs}
            steps = recorded.steps
            seen = 0

            def translate(node: onnx.NodeProto, scope: Scope) -> None:
                self._translate(opsets, {}, None, results, node, scope)
                if is_trial:
                    learn()

            def learn() -> None:
                nonlocal seen
                if seen == len(steps):
                    return
                signature.learn(steps[seen:])
                seen = len(steps)
                if not signature.surplus:
                    raise _Settled

            results = _declared_ranks(graph.output)
            Walk(translate, results, is_outermost=True).run(in_dependency_order(graph.node), scope)
            outputs = [(value.name, _look_up(scope, value.name)) for value in graph.output]
            self._translation.finish(boundary.parts)
            if is_trial:
                learn()
            return boundary.program(
                [(name, y) for name, y in outputs if y is not None],
                self._vocabulary,
                values=scope,
                overridable=overridable_names(self._model),
            )

    def _weight(self, tensor: onnx.TensorProto) -> Value:
        if tensor.data_type == onnx.TensorProto.STRING:
            return self._constant(tensor)
        if tensor.name not in self._weights:
            names = [tensor.name] if tensor.name in self._external else []
            self._weights[tensor.name] = constant_of(self._tensors.read_in_place(tensor), names)
        return self._weights[tensor.name]

    def _constant(self, tensor: onnx.TensorProto) -> Value:
        if tensor.data_type == onnx.TensorProto.STRING:
            return self._vocabulary.constant(tensor)
        return constant_of(self._tensors.read(tensor))

    def _initializers(self, graph: onnx.GraphProto, read: Callable[[onnx.TensorProto], Value]) -> Scope:
        scope: Scope = {}
        for tensor in graph.initializer:
            scope[tensor.name] = None
            with self._translation.at(Location("initializer", tensor.name)):
                scope[tensor.name] = read(tensor)
        return scope

    def _nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        results: Ranks,
        scope: Scope,
        opsets: Opsets,
        given: Attributes,
        within: Location | None,
    ) -> None:
        """Those of a subgraph or a function. Nodes that spell out a standard op count as that op, which is `within`."""
        translate = partial(self._translate, opsets, given, within, ())
        Walk(translate, results, is_outermost=False).run(in_dependency_order(nodes), scope)

    def _translate(
        self,
        opsets: Opsets,
        given: Attributes,
        within: Location | None,
        outputs: Collection[str],
        node: onnx.NodeProto,
        scope: Scope,
    ) -> None:
        """`outputs` are the model's, if the node is in the main graph."""
        op = ".".join(filter(None, (_domain(node.domain), node.op_type)))
        location = within or Location(op, node.name or next(iter(node.output), ""))
        is_output = any(name in outputs for name in node.output)
        results: Sequence[Value | None] = ()
        with self._translation.at(location, passing=RanksDiffer):
            results = self._node(with_attributes(node, given), scope, opsets, given, location, is_output)
        scope.update(dict.fromkeys(filter(None, node.output)))
        scope.update((name, result) for name, result in zip(node.output, results, strict=False) if name)

    def _node(
        self, node: onnx.NodeProto, scope: Scope, opsets: Opsets, given: Attributes, location: Location, is_output: bool
    ) -> Sequence[Value | None]:
        domain = _domain(node.domain)
        inputs = [_look_up(scope, name) if name else None for name in node.input]
        if (function := self._functions.get(_callee(node))) is not None:
            return self._call(function, node, inputs, opsets, function.attribute_proto, None)
        version = min(opsets.get(domain, 1), onnx.defs.onnx_opset_version())
        if not domain and node.op_type in _ADOPTED:
            node = copied(node)
            node.op_type, first_version = _ADOPTED[node.op_type]
            version = max(version, first_version)
        converter = DOMAINS.get(domain, {}).get(node.op_type)
        is_standard = onnx.defs.has(node.op_type, version, domain)
        context = {"opset": version, "outputs": len(node.output), "is_output": is_output}
        if node.op_type not in ON_OPTIONALS:
            inputs = [x and required(x) for x in inputs]
        run_graph = partial(self._subgraph, _for_turns(scope, node) if node.op_type in _LOOPS else scope, opsets, given)
        lacks_inputs = any(name and value is None for name, value in zip(node.input, inputs, strict=True))
        if not is_standard:
            if converter is None or onnx.defs.has(node.op_type, domain):
                raise UnsupportedError("unknown operation")
            return () if lacks_inputs else self._convert(converter, node, inputs, context, run_graph)
        schema = onnx.defs.get_schema(node.op_type, version, domain)
        if (
            not domain
            and version < OLDEST_OPSET
            and schema.since_version != onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version
        ):
            raise UnsupportedError(f"its form in opset {version} is not implemented; use opset {OLDEST_OPSET} or later")
        expands = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        if converter is None and not expands:
            raise UnsupportedError("not implemented")
        if lacks_inputs:
            return ()
        check_against_schema(node, inputs, schema)
        if converter is not None:
            coded = [x.dtype for x in inputs if isinstance(x, Tensor) and x.dtype.is_coded]
            if coded and node.op_type not in _ON_CODED_TYPES:
                raise UnsupportedError(f"not implemented for the type {coded[0]}")
            try:
                return self._convert(converter, node, inputs, context, run_graph)
            except Incomplete:
                return ()
            except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError):
                check_with_onnx(node, inputs, schema)
                raise
        defaults = [entry.default_value for entry in schema.attributes.values() if entry.default_value.name]
        return self._call(definition(schema, node, inputs, version), node, inputs, opsets, defaults, location)

    def _subgraph(
        self, outer: Scope, opsets: Opsets, given: Attributes, graph: onnx.GraphProto, *inputs: Value
    ) -> list[Value | None]:
        stored = self._initializers(graph, self._constant)
        names = [value.name for value in graph.input]
        if len(inputs) != len(names):  # Old models list their initializers as inputs too.
            names = [name for name in names if name not in stored]
        if len(inputs) != len(names):
            raise InputError(f"its graph takes {len(names)} inputs, but there are {len(inputs)}")
        scope: Scope = ChainMap({**stored, **dict(zip(names, inputs, strict=True))}, outer)
        self._nodes(graph.node, _declared_ranks(graph.output), scope, opsets, given, None)
        results = [_look_up(scope, value.name) for value in graph.output]
        if None in results:
            raise Incomplete
        return results

    def _convert(
        self,
        converter: Converter,
        node: onnx.NodeProto,
        inputs: list[Value | None],
        context: Mapping[str, Any],
        run_graph: Callable[..., Any],
    ) -> Sequence[Value]:
        options = {each.name: self._attribute(each, run_graph, node.domain == ML) for each in node.attribute}
        if "options" not in parameters_of(converter) and (unknown := options.keys() - parameters_of(converter)):
            raise UnsupportedError(f"the attribute '{min(unknown)}' is not implemented")
        context = {**context, "vocabulary": self._vocabulary}
        options |= {name: value for name, value in context.items() if name in parameters_of(converter)}
        if not onnx.defs.has(node.op_type, node.domain):
            check_arguments(converter, inputs, options)
        if node.domain != ML and any(isinstance(x, Strings) for x in inputs):
            converter = for_strings(node.op_type, converter)
        made = converter(*inputs, **options)
        results = made if isinstance(made, Sequence) else [made]
        if any(node.output[len(results) :]):
            raise UnsupportedError(f"only the first {len(results)} of its outputs can be computed")
        return results

    def _attribute(self, attribute: onnx.AttributeProto, run_graph: Callable[..., Any], as_arrays: bool) -> Any:
        if as_arrays and attribute.type == attribute.INTS:  # A list of millions would take twenty times as long.
            return np.array(attribute.ints, np.int64)
        if as_arrays and attribute.type == attribute.FLOATS:
            return np.array(attribute.floats, np.float32)
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return control.Subgraph(partial(run_graph, value), list(_declared_ranks(value.input).values()))
        if isinstance(value, onnx.TensorProto):
            return self._constant(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: list[Value | None],
        opsets: Opsets,
        defaults: Sequence[onnx.AttributeProto],
        within: Location | None,
    ) -> list[Value | None]:
        scope: Scope = {name: x for name, actual, x in zip(function.input, node.input, inputs, strict=False) if actual}
        absent = set(function.input) - scope.keys()
        body = [without_inputs(inner, absent) for inner in function.node]
        given = {attribute.name: attribute for attribute in (*defaults, *node.attribute)}
        self._nodes(
            body, dict.fromkeys(function.output), scope, {**opsets, **_opsets(function.opset_import)}, given, within
        )
        return [scope.get(name) for name in function.output]


def _look_up(scope: Scope, name: str) -> Value | None:
    if name not in scope:
        raise InputError(f"'{name}' is used, but no input, initializer or earlier node defines it")
    return scope[name]


def _for_turns(scope: Scope, loop: onnx.NodeProto) -> Scope:
    return ChainMap({name: with_stack(x) for name in uses(loop) if (x := scope.get(name))}, scope)


def in_dependency_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The standard asks for this order, but graph editors do not always keep it."""
    listed = list(nodes)
    makers = {name: position for position, node in enumerate(listed) for name in node.output if name}
    order = postorder(range(len(listed)), lambda position: [makers[x] for x in uses(listed[position]) if x in makers])
    return [listed[position] for position in order]
