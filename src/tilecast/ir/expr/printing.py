"""Text for expressions, for people and for the keys of the cache and the tuning file. Nothing parses it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilecast.ir.expr import TRUE, Expr, index
from tilecast.ir.expr.reduction import axes_of, operands_of, reducer_of
from tilecast.ir.expr.rewrite import walk
from tilecast.support.dtypes import INDEX

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "and": "&", "or": "|"}
_INFIX |= {"xor": "^", "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "=="}
_LONGEST_REPEATED = 40


def show_axes(axes: Iterable[Expr]) -> str:
    return ", ".join(f"{axis.attr} < {axis.extent}" for axis in axes)


def _show_polynomial(node: Expr, text: Mapping[Expr, str]) -> str:
    parts = []
    for monomial, coefficient in index.terms(node).items():
        factors = [text[atom] for atom in monomial]
        if abs(coefficient) != 1 or not monomial:
            factors.insert(0, str(abs(coefficient)))
        parts.append(("- " if coefficient < 0 else "+ ") + "*".join(factors))
    return f"({' '.join(parts).removeprefix('+ ')})"


def _show_node(node: Expr, text: Mapping[Expr, str], names: Mapping[Any, str]) -> str:
    match node.op:
        case "const":
            return str(node.attr) if node.dtype is INDEX else f"{node.attr}:{node.dtype}"
        case "size" | "variable":
            return str(node.attr[0])
        case "axis" | "lane" | "symbol":
            return str(node.attr)
        case "poly":
            return _show_polynomial(node, text)
        case "reduce":
            operands = ", ".join(text[operand] for operand in operands_of(node))
            return f"{reducer_of(node)}({operands} for {show_axes(axes_of(node))})"
    args = [text[arg] for arg in node.args]
    if node.op in ("element", "load"):
        name = f"{args.pop(0)}.{node.dtype}" if node.op == "load" else names.get(node.attr, f"%{node.attr.serial}")
        return f"{name}[{', '.join(args[:-1])}{'' if node.args[-1] is TRUE else ' if ' + args[-1]}]"
    if node.op in _INFIX:
        return f"({args[0]} {_INFIX[node.op]} {args[1]})"
    detail = node.dtype if node.op in ("cast", "bitcast") else node.attr
    return f"{node.op}{'' if detail is None else f'<{detail}>'}({', '.join(args)})"


def show_expression(root: Expr, names: Mapping[Any, str] | None = None) -> str:
    """Long subexpressions that repeat are named, so that the text grows with the DAG and not with its tree.

    `names` are those of tensors.
    """
    nodes = walk(root)
    uses = Counter(arg for node in nodes for arg in node.args)
    text: dict[Expr, str] = {}
    shared: list[str] = []
    for node in nodes:
        text[node] = _show_node(node, text, names or {})
        if uses[node] > 1 and len(text[node]) > _LONGEST_REPEATED:
            shared.append(f"${len(shared)} = {text[node]}")
            text[node] = f"${len(shared) - 1}"
    bare = text[root][1:-1] if root.op == "poly" or root.op in _INFIX else text[root]
    return bare + (f" where {'; '.join(shared)}" if shared else "")


def show_shape(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"
