"""Walking an exported PyTorch program: its signature, and its graph of ATen operations."""

import itertools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from tilecast import ops
from tilecast.dtypes import I64, INDEX
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.program import Program, Translation, parameters_of
from tilecast.frontends.torch import layers, operators, reductions, sizes, views
from tilecast.frontends.torch.definitions import DEFINITIONS
from tilecast.frontends.torch.operators import element_type
from tilecast.ir.expr import Expr, as_index, size
from tilecast.ir.graph import Constant, Graph, Input, Location, Tensor, recording
from tilecast.runtime.arrays import torch_to_numpy
from tilecast.runtime.structure import Tree

CONVERTERS = operators.CONVERTERS | views.CONVERTERS | reductions.CONVERTERS | layers.CONVERTERS | sizes.CONVERTERS

# Keyword arguments that change nothing in a result's values, or that the recorded result type already reflects.
_PLACEMENT = ("device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory")
_MISSING = object()  # The value of a node that is unsupported, or that depends on one.


def export_module(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    if args is None and kwargs is None:
        raise InputError("compiling an nn.Module needs example inputs, as in compile(net, (x,))")
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    try:
        with torch.no_grad():
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:  # Export runs the user's own code.
        raise InputError(f"torch.export could not trace the module: {error}") from error


def import_program(program: ExportedProgram) -> Program:
    if not all(map(_is_direct, program.graph.nodes)):
        program = _decomposed(program)
    values: dict[Node, Any] = {}
    inputs: list[Input] = []
    arguments: list[Tree] = []
    symbols: dict[sympy.Symbol, Expr] = {}
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    stored = {**program.state_dict, **program.constants}
    with recording() as recorded:
        translation = Translation(recorded)
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            values[node] = _MISSING
            with translation.at(Location("input", node.name)):
                if spec.kind != InputKind.USER_INPUT:
                    values[node] = constant(stored.get(str(spec.target))) if node.users else None
                elif isinstance(node.meta.get("val"), torch.Tensor):
                    arguments.append({"tensor": len(inputs)})
                    inputs.append(_input(node, symbols, program.range_constraints))
                    values[node] = inputs[-1]
                elif hasattr(spec.arg, "value"):
                    arguments.append({"constant": spec.arg.value})
                    values[node] = spec.arg.value
                else:
                    raise UnsupportedError("a dynamic number must be passed as a tensor")
        results = run_graph(program.graph_module, values, translation)
        translation.finish()
        outputs, names, leaves, updates = _outputs(program, results, inputs)
    out_spec = program.call_spec.out_spec
    return Program(
        Graph(tuple(inputs), tuple(outputs), tuple(recorded.requirements.values())),
        output_names=tuple(names),
        parameters=_parameters(program, arguments),
        result=_tree(out_spec, iter(leaves)),
        updates=tuple(updates),
        restructure=out_spec.unflatten,
    )


def _name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target.overloadpacket).removeprefix("aten.")
    return f"python.{getattr(target, '__name__', target)}"


def _is_aten(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def _is_in_place(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_fresh(node: Node) -> bool:
    """Whether the node's result certainly shares no memory with its operands."""
    if not isinstance(node.target, torch._ops.OpOverload) or _name(node.target) in operators.MAY_ALIAS:
        return False
    return not any(result.alias_info for result in node.target._schema.returns)


def _updates_temporary(node: Any) -> bool:
    """Whether an in-place op changes a tensor that nothing else can see, as `x += y` in a residual block does."""
    while _is_in_place(node) and isinstance(target := node.args[0], Node) and "out" not in node.kwargs:
        if not all(user is node or (user < node and _is_fresh(user)) for user in target.users):
            return False
        node = target
    return _is_fresh(node)


def _converter_name(node: Node) -> str:
    return re.sub(r"(?<!_)_$", "", _name(node.target)) if _is_in_place(node) else _name(node.target)


def _is_direct(node: Node) -> bool:
    """Whether the node translates as it stands. Decomposing takes seconds, so it is done only when needed."""
    if node.op != "call_function":
        return True
    if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
        return all(map(_is_direct, _subgraph(node).graph.nodes))
    return _converter_name(node) in CONVERTERS and (not _is_in_place(node) or _updates_temporary(node))


def _subgraph(node: Node) -> Any:
    return getattr(node.graph.owning_module, node.args[1].target)  # type: ignore[union-attr, arg-type]


def decompositions() -> dict[Any, Any]:
    """Definitions of the ops that have no converter."""
    table = {op: rule for op, rule in torch.export.default_decompositions().items() if _name(op) not in CONVERTERS}
    return table | DEFINITIONS


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    """The program without mutation, and with only such ops as have a converter or no definition."""
    try:
        decomposed: ExportedProgram = program.run_decompositions(decompositions())
    except Exception as error:
        raise UnsupportedError(f"torch could not decompose the program: {error}") from error
    return decomposed


def constant(value: object) -> Constant:
    if not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
        raise UnsupportedError("weights must be dense tensors that hold data")
    element_type(value.dtype)
    with unset_fake_temporarily():  # torch.compile calls its back end while it traces.
        return Constant(torch_to_numpy(value.cpu()))


def _input(node: Node, symbols: dict[sympy.Symbol, Expr], ranges: dict[sympy.Symbol, Any]) -> Input:
    def extent(dimension: int, given: Any) -> Expr:
        formula = sympy.Integer(given) if isinstance(given, int) else given.node.expr
        if not formula.free_symbols:
            return as_index(int(formula))
        symbol, *others = formula.free_symbols
        if others or not formula.is_polynomial() or sympy.degree(formula) != 1:
            raise UnsupportedError(f"the size {formula} is not of the form a*n + b")
        if symbol not in symbols:
            low, high = float(ranges[symbol].lower), float(ranges[symbol].upper)
            # Export assumes that sizes are at least 2, but like torch we accept less.
            bounds = (int(low) if low > 2 else 0, high if math.isinf(high) else int(high))
            symbols[symbol] = size(f"{node.name}_dim{dimension}", *bounds)
        return symbols[symbol] * int(formula.coeff(symbol)) + int(formula.coeff(symbol, 0))

    example = node.meta["val"]
    return Input(node.name, list(itertools.starmap(extent, enumerate(example.shape))), element_type(example.dtype))


def _location(node: Node) -> Location:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if "/torch/" not in frame[0]] or frames
    line = f"{PurePath(own[-1][0]).name}:{own[-1][1]}" if own else ""
    return Location(str(node.target) if _is_aten(node) else _name(node.target).removeprefix("python."), node.name, line)


def run_graph(module: torch.fx.GraphModule, values: dict[Node, Any], translation: Translation) -> Sequence[Any]:
    for node in module.graph.nodes:
        if node.op == "call_function":
            values[node] = _MISSING
            with translation.at(_location(node)):
                values[node] = _translate(node, values, translation)
        elif node.op == "get_attr":
            stored = operator.attrgetter(node.target)(module)
            values[node] = constant(stored) if isinstance(stored, torch.Tensor) else None
    results: Any = torch.fx.map_arg(module.graph.output_node().args[0], values.get)
    return list(results)


def _translate(node: Node, values: dict[Node, Any], translation: Translation) -> Any:
    args: Any = torch.fx.map_arg(node.args, values.__getitem__)
    if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
        inner = _subgraph(node)
        return run_graph(inner, dict(zip(inner.graph.find_nodes(op="placeholder"), args[2:], strict=True)), translation)
    if (converter := CONVERTERS.get(_converter_name(node))) is None:
        raise UnsupportedError("not implemented")
    if any(values[operand] is _MISSING for operand in node.all_input_nodes):
        return _MISSING
    if node.target is operator.getitem and args[1] >= len(args[0]):
        if node.users:
            raise UnsupportedError(f"result {args[1]} of {node.all_input_nodes[0].target} is not implemented")
        return _MISSING
    given: Any = torch.fx.map_arg(node.kwargs, values.__getitem__)
    options = {name: value for name, value in given.items() if name not in _PLACEMENT}
    if unknown := options.keys() - parameters_of(converter):
        raise UnsupportedError(f"the argument '{min(unknown)}' is not implemented")
    if "node" in parameters_of(converter):
        options["node"] = node
    result = converter(*args, **options)
    return ops.cast(result, operators.result_type(node)) if isinstance(result, Tensor) else result


def _outputs(
    program: ExportedProgram, results: Sequence[Any], inputs: Sequence[Input]
) -> tuple[list[Tensor], list[str], list[Tree], list[tuple[int, int]]]:
    outputs: list[Tensor] = []
    names: list[str] = []
    leaves: list[Tree] = []
    updates: list[tuple[int, int]] = []
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if isinstance(result, Expr):
            result = ops.full([], result, I64 if result.dtype is INDEX else result.dtype)
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            updates.append(([x.name for x in inputs].index(str(spec.target)), len(outputs)))
        elif spec.kind == OutputKind.USER_OUTPUT:
            leaves.append({"tensor": len(outputs)} if isinstance(result, Tensor) else {"constant": result})
        else:
            raise UnsupportedError(f"the model changes its own '{spec.target}'; is it in training mode? Call .eval()")
        if isinstance(result, Tensor):
            outputs.append(result)
            names.append(spec.arg.name)
    return outputs, names, leaves, updates


def _tree(spec: pytree.TreeSpec, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    children = [_tree(child, leaves) for child in spec.children()]
    keys = spec.context
    if isinstance(keys, list) and len(keys) == len(children) and all(isinstance(key, str | int) for key in keys):
        return {"dict": [[key, child] for key, child in zip(keys, children, strict=True)]}
    return {"list" if spec.type is list else "tuple": children}


def _parameters(program: ExportedProgram, arguments: Sequence[Tree]) -> dict[str, Tree]:
    positional, named = _tree(program.call_spec.in_spec, iter(arguments))["tuple"]
    signature = program.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or [f"arg{n}" for n in range(len(positional["tuple"]))]
    return dict(zip(names, positional["tuple"], strict=False)) | dict(named["dict"])
