"""An exported PyTorch program's signature: its inputs and their guards, its weights, and its results."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _pytree as pytree

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.dimensions import Dimensions
from tilecast.frontends.program import Boundary, Model, Program, Translation
from tilecast.frontends.torch import autocast
from tilecast.frontends.torch.functional import (
    MUTATIONS,
    buffer_updates,
    telling_reshapes,
    translatable,
)
from tilecast.frontends.torch.guards import (
    Assumptions,
    Path,
    Sizes,
    as_python,
    input_at,
    linear_form,
    require_guards,
    traced_guards,
)
from tilecast.frontends.torch.nodes import example_of, placeholders
from tilecast.frontends.torch.operators import element_type
from tilecast.frontends.torch.small_sizes import guards_of_slices
from tilecast.frontends.torch.strided import Memory
from tilecast.frontends.torch.tied import with_shared_memory_as_views
from tilecast.frontends.torch.walk import MISSING, run_graph
from tilecast.frontends.torch.weights import Weights, stored_tensors
from tilecast.ir.expr import Expr, as_index
from tilecast.ir.expr.scalar import is_nan
from tilecast.ir.graph.recording import literally, recording, require
from tilecast.ir.graph.tensors import Input, Location, State, Tensor
from tilecast.runtime.structure import Tree
from tilecast.support.dtypes import I64, INDEX


def import_programs(
    programs: Mapping[str, ExportedProgram],
    dimensions: Mapping[str, Dimensions],
    keeps_names: bool = False,
    stored: Mapping[str, Any] | None = None,
) -> Model:
    """`dimensions` are each function's. `stored` has weights that are kept in a narrower type than they are used in."""
    with torch._C._DisableAutocast():
        distinct = {id(each): autocast.with_plain_casts(each) for each in programs.values()}
        untied = dict(zip(distinct, with_shared_memory_as_views(list(distinct.values())), strict=True))
        functional = {key: translatable(each) for key, each in untied.items()}
    weights = Weights(functional.values(), keeps_names, stored or {})
    return {
        name: _import_program(functional[id(each)], each, weights, dimensions[name]) for name, each in programs.items()
    }


def _import_program(
    program: ExportedProgram, original: ExportedProgram, weights: Weights, dimensions: Dimensions
) -> Program:
    values: dict[Node, Any] = {}
    leaves: dict[Node, Any] = {}  # Those of the caller's arguments.
    arguments: list[Tree] = []
    symbols: dict[str, Expr] = {}
    stored = stored_tensors(program)
    boundary = Boundary()
    extent = partial(_extent, symbols, program.range_constraints, dimensions)
    with recording() as recorded:
        translation = Translation(recorded)
        for node, spec in zip(placeholders(program), program.graph_signature.input_specs, strict=True):
            values[node] = MISSING
            with translation.at(Location("input", node.name)):
                if spec.kind == InputKind.TOKEN:  # The op whose effect it orders is the one to refuse.
                    values[node] = None
                elif spec.kind != InputKind.USER_INPUT:
                    values[node] = weights.get(str(spec.target), stored.get(str(spec.target))) if node.users else None
                elif isinstance(node.meta.get("val"), torch.Tensor):
                    arguments.append({"tensor": len(boundary.inputs)})
                    leaves[node] = values[node] = _input(boundary, node, extent)
                elif hasattr(spec.arg, "value"):
                    arguments.append({"constant": spec.arg.value})
                    leaves[node] = values[node] = spec.arg.value
                elif isinstance(number := node.meta.get("val"), int | torch.SymInt):
                    leaves[node] = values[node] = extent(node.name, number)
                    arguments.append(boundary.size(node.name, values[node]))
                else:
                    raise UnsupportedError("a dynamic number that is no size must be passed as a tensor")
        tensors = {node: x for node, x in leaves.items() if isinstance(x, Tensor)}

        def find_input(path: Path) -> Any:
            return input_at(
                path,
                _parameters(original, arguments),
                leaves,
                [x for x in leaves.values() if isinstance(x, Tensor | Expr)],
            )

        memory = Memory(Sizes(symbols, find_input), values, list(tensors))
        if all(value is not MISSING for value in values.values()):
            assumed = Assumptions.of(original)
            of_slices = () if assumed.has_tried_small_sizes else guards_of_slices(original)
            reshapes = telling_reshapes(original)
            traced = map(as_python, traced_guards(program, minds_aliases=bool(reshapes)))
            require_guards([*assumed.guards, *of_slices, *traced], memory.sizes)
            _require_equal_where_merged(assumed.examples, leaves)
            _require_same_aliases(reshapes, memory)
        results = run_graph(program.graph_module, memory, translation)
        translation.finish()
        specs = list(zip(program.graph_signature.output_specs, results, strict=True))
        changes = {str(spec.target): value for spec, value in specs if spec.kind in MUTATIONS}
        for name, value in (changes | {name: values[node] for node, name in buffer_updates(program).items()}).items():
            state = weights.get(name, stored[name])
            assert isinstance(state, State)
            recorded.states[state] = ops.cast(value, state.dtype)
        outputs, names, result_leaves, updates = _outputs(
            [pair for pair in specs if pair[0].kind not in MUTATIONS], boundary.inputs
        )
        out_spec = program.call_spec.out_spec
        return boundary.program(
            outputs,
            names,
            parameters=_parameters(program, arguments),
            result=_tree(out_spec, iter(result_leaves)),
            updates=tuple(updates),
            layouts=memory.assumed_layouts(updated=[position for position, _ in updates]),
            required=Assumptions.of(original).changed_defaults,
            restructure=out_spec.unflatten,
            values={node.name: value for node, value in values.items()},
            source=program,
        )


def _require_equal_where_merged(examples: Any, leaves: Mapping[Node, Any]) -> None:
    """Where one tensor was the example for several inputs, the trace reads only one of them."""
    first_uses: dict[int, Node] = {}
    for node, example in zip(leaves, pytree.tree_leaves(examples), strict=False):
        if isinstance(example, torch.Tensor) and (first := first_uses.setdefault(id(example), node)) is not node:
            same = ops.elementwise(lambda a, b: a.eq(b) | (is_nan(a) & is_nan(b)), leaves[first], leaves[node])
            message = f"inputs '{first.name}' and '{node.name}' differ, but one tensor was the example for both"
            ops.require_all(same, literally(f"{message}, so torch.export made them one; export it with a copy"))


def _require_same_aliases(reshapes: Sequence[Node], memory: Memory) -> None:
    for node in reshapes:
        operand = example_of(node.args[0])
        memory.assume_layouts(node)
        if operand.is_contiguous():
            continue
        for extent in operand.shape:  # Where a size is 1, a copy can turn into a view.
            if not isinstance(extent, int) and not has_free_unbacked_symbols(extent):
                message = f"the model writes through '{node.name}', which was traced for sizes above 1"
                require(memory.sizes.of(extent).ne(1), literally(message))


def _extent(
    symbols: dict[str, Expr], ranges: dict[sympy.Symbol, Any], dimensions: Dimensions, name: str, given: Any
) -> Expr:
    """A size as the trace has it. A symbol that is new gets this name."""
    formula = sympy.Integer(given) if isinstance(given, int) else given.node.expr
    if not formula.free_symbols:
        return as_index(int(formula))
    if (linear := linear_form(formula)) is None:
        raise UnsupportedError(f"the size {formula} is not of the form a*n + b")
    symbol, scale, offset = linear
    if symbol.name not in symbols:
        low, high = float(ranges[symbol].lower), float(ranges[symbol].upper)
        # Export assumes that sizes are at least 2, but like torch we accept less; see `small_sizes`.
        bounds = (int(low) if low > 2 else 0, high if math.isinf(high) else int(high))
        symbols[symbol.name] = dimensions.extent(name, *bounds)
    return symbols[symbol.name] * scale + offset


def _input(boundary: Boundary, node: Node, extent: Callable[[str, Any], Expr]) -> Tensor:
    example = node.meta["val"]
    shape = [extent(f"{node.name}_dim{dimension}", given) for dimension, given in enumerate(example.shape)]
    return boundary.input(node.name, shape, element_type(example.dtype))


def _outputs(
    results: Sequence[tuple[OutputSpec, Any]], inputs: Sequence[Input]
) -> tuple[list[Tensor], list[str], list[Tree], list[tuple[int, int]]]:
    outputs: list[Tensor] = []
    names: list[str] = []
    leaves: list[Tree] = []
    updates: list[tuple[int, int]] = []
    for spec, result in results:
        if isinstance(result, Expr):
            result = ops.full([], result, I64 if result.dtype is INDEX else result.dtype)
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            updates.append(([x.name for x in inputs].index(str(spec.target)), len(outputs)))
        elif spec.kind == OutputKind.USER_OUTPUT:
            leaves.append({"tensor": len(outputs)} if isinstance(result, Tensor) else {"constant": result})
        else:
            raise UnsupportedError(f"a result of the kind {spec.kind.name} is not supported")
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
