"""Bringing a program into the form that translates: ops that have a converter, and no write that another can see."""

from collections.abc import Collection
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from tilecast.errors import UnsupportedError
from tilecast.frontends.torch.converters import CONVERTERS
from tilecast.frontends.torch.definitions import DEFINITIONS
from tilecast.frontends.torch.nodes import (
    DROPOUTS,
    MAY_ALIAS,
    calls,
    converter_name,
    copied,
    example_of,
    is_fresh,
    is_in_place,
    name_of,
)
from tilecast.ir.expr.rewrite import postorder

aten = torch.ops.aten

MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)

# These read or write memory by address, so they need the layouts that only a functional graph keeps true.
_BY_ADDRESS = frozenset({"as_strided", "as_strided_copy", "as_strided_scatter"})
_SAFE_TWINS: dict[Any, Any] = {
    aten.unsafe_chunk.default: aten.chunk.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
_VIEWS_OR_COPIES = frozenset({"contiguous", "flatten", "ravel", "reshape", "reshape_as"})


def _updates_temporary(node: Any) -> bool:
    """Whether an in-place op changes a tensor that nothing else can see, as `x += y` in a residual block does."""
    while is_in_place(node) and isinstance(target := node.args[0], Node) and _writes_first_operand(node):
        if not all(user is node or (user < node and is_fresh(user)) for user in target.users):
            return False
        node = target
    return is_fresh(node) and not is_in_place(node)


def _written(node: Any) -> list[Node]:
    """The operands that an in-place op changes."""
    parameters = node.target._schema.arguments
    given = dict(zip((each.name for each in parameters), node.args, strict=False)) | node.kwargs
    changed = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    return [x for x in pytree.tree_leaves(changed) if isinstance(x, Node)]


def _writes_first_operand(node: Node) -> bool:
    return _written(node) == [node.args[0]] and not node.kwargs.get("out") and converter_name(node) not in _BY_ADDRESS


def buffer_updates(program: ExportedProgram) -> dict[Node, str]:
    """The in-place ops that are all that ever touches a buffer, as with a cache. Their results are its new values."""
    updates = {}
    for node in program.graph.find_nodes(op="placeholder"):
        name = program.graph_signature.inputs_to_buffers.get(node.name)
        if name is not None and len(node.users) == 1:
            (user,) = node.users
            if is_in_place(user) and user.args[0] is node and _writes_first_operand(user):
                updates[user] = name
    return updates


def changed_tensors(program: ExportedProgram) -> set[str]:
    """The stored tensors that a translatable program changes."""
    declared = {str(spec.target) for spec in program.graph_signature.output_specs if spec.kind in MUTATIONS}
    return declared.union(buffer_updates(program).values())


def _viewed(node: Any) -> list[Node]:
    """The operands whose memory the node's result may be."""
    operands: list[Node] = [] if is_fresh(node) else node.all_input_nodes
    return operands[:1] if isinstance(node.target, torch._ops.OpOverload) else operands


def telling_reshapes(program: ExportedProgram) -> list[Node]:
    """Those where a later write shows whether the result is a view or a copy. That depends on strides and sizes."""
    nodes = list(program.graph.nodes)
    writes = [(node, postorder([x], _viewed)[0]) for node in nodes if is_in_place(node) for x in _written(node)]
    found = []
    for node in nodes if writes else ():
        if name_of(node.target) in _VIEWS_OR_COPIES:
            *sources, _ = postorder([node], _viewed)
            is_watched = any(x.op == "placeholder" or len(x.users) > 1 for x in sources)
            if is_watched and any(owner is sources[0] and node < write for write, owner in writes):
                found.append(node)
    return found


def possibly_changed_tensors(program: ExportedProgram) -> set[str]:
    """The stored tensors that any program changes, and perhaps a few more."""
    writes = [node for node in calls(program) if is_in_place(node)]
    written = [x for node in writes for x in _written(node)]
    if any(node.graph is not program.graph for node in writes):
        written += [node for node in calls(program) if isinstance(node.target, torch._ops.HigherOrderOperator)]
    reached = {node.name for node in postorder(written, _viewed) if node.graph is program.graph}
    inputs = (spec for spec in program.graph_signature.input_specs if spec.arg.name in reached)
    return changed_tensors(program) | {str(spec.target) for spec in inputs}


def decompositions(also: Collection[str] = ()) -> dict[Any, Any]:
    """Definitions of the ops that have no converter, and of those in `also`."""
    table = torch.export.default_decompositions()
    wanted = {op: rule for op, rule in table.items() if name_of(op) not in CONVERTERS or name_of(op) in also}
    return wanted | DEFINITIONS


def _returns_operand(node: Node) -> bool:
    if name_of(node.target) in DROPOUTS:
        _, probability, is_training = node.args
        return not (probability and is_training)
    return name_of(node.target) == "conj_physical" and not example_of(node).is_complex()


def _with_declared_aliases(program: ExportedProgram) -> ExportedProgram:
    """Torch's decomposition would make copies of what these ops return, though it is their operand's memory."""
    with copied(program) as changed:
        for node in calls(changed):
            if _returns_operand(node):
                node.target = aten.alias.default
                node.args = node.args[:1]
            node.target = _SAFE_TWINS.get(node.target, node.target)
    return changed


def translatable(program: ExportedProgram) -> ExportedProgram:
    """Decomposing takes seconds, so it is done only when needed."""
    nodes = list(calls(program))
    updates = buffer_updates(program)
    has_visible_writes = any(is_in_place(n) and n not in updates and not _updates_temporary(n) for n in nodes)
    names = set(map(converter_name, nodes))
    if "_has_compatible_shallow_copy_type" in names:  # All that export records of it.
        raise UnsupportedError("the model assigns to a tensor's `.data`, which torch.export loses; use `copy_` instead")
    if not has_visible_writes and names <= CONVERTERS.keys():
        return program
    # Torch takes an op that it leaves whole at its schema's word.
    table = decompositions(MAY_ALIAS - DROPOUTS if has_visible_writes else ())
    try:
        decomposed: ExportedProgram = _with_declared_aliases(program).run_decompositions(table)
    except Exception as error:
        raise UnsupportedError(f"torch could not decompose the program: {error}") from error
    return decomposed
