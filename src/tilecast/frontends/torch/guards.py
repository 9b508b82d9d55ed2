"""What export assumed of the dynamic sizes. A trace is the model only where its guards hold, so each call checks them.

Torch writes a guard as Python, in terms of the inputs or of its own symbols:

    L['mask'].size()[1] <= L['batch']['ids'].size()[1]        s27 % 4 == 0

The text is parsed and never run, since it may come from a file.
"""

import ast
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import sympy
import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._sympy.printers import PythonPrinter

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.torch.nodes import placeholders
from tilecast.frontends.torch.sizes import CONVERTERS
from tilecast.ir.expr import Expr
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph.recording import literally, require
from tilecast.runtime.structure import Tree
from tilecast.support.dtypes import BOOL, INDEX

Path = Sequence[Any]  # The name of a parameter, and then keys into it.

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.USub: "neg",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.And: "and_",
    ast.Or: "or_",
    ast.Not: "sym_not",
}
_FUNCTIONS = {"max": "sym_max", "min": "sym_min", "float": "sym_float", "sqrt": "_sym_sqrt"}  # Others keep their names.
_ABOUT_LAYOUT = re.compile("contiguous|channels_last|stride|non_overlapping|view_helper")
_SIZE = re.compile(r"L\[.*?\.size\(\)\[\d+\]|\bs\d+\b")
_OF_A_LAYOUT = re.compile(r"\.(stride|storage_offset)\(\)")


def _apply(name: str, *operands: Any) -> Expr:
    if (converter := CONVERTERS.get(f"python.{name}")) is None:
        raise UnsupportedError(f"the function {name} of a size is not implemented")
    result: Expr = converter(*operands)
    return result


def _path(node: ast.expr) -> list[Any]:
    match node:
        case ast.Name("L"):
            return []
        case ast.Subscript(inner, ast.Constant(key)) | ast.Attribute(inner, key):
            return [*_path(inner), key]
    raise UnsupportedError(f"'{ast.unparse(node)}' names no input")


class Sizes:
    """Reads formulas in a program's sizes. `symbols` has torch's own by name, and `find_input` follows a path."""

    def __init__(self, symbols: Mapping[str, Expr], find_input: Callable[[Path], Any] | None = None) -> None:
        self._symbols = symbols
        self._find_input = find_input

    def of(self, number: Any) -> Expr:
        """From an int or a SymInt."""
        formula = str(number) if isinstance(number, int) else as_python(number.node.expr)
        return ops.as_value(self.read(formula), INDEX)

    def read(self, text: str) -> Any:
        try:
            return self._value(ast.parse(text, mode="eval").body)
        except (SyntaxError, RecursionError, LookupError, TypeError, ValueError):
            raise UnsupportedError(f"the formula {text[:200]!r} in the sizes cannot be read") from None

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(literal) | float(literal)):
                return literal
            case ast.Name(name):
                return self._symbols[name]
            case ast.Subscript(ast.Call(ast.Attribute(x, "size"), []), ast.Constant(int(axis))) if self._find_input:
                return self._find_input(_path(x)).shape[axis]
            case ast.Subscript() if self._find_input and isinstance(number := self._find_input(_path(node)), Expr):
                return number
            case ast.UnaryOp(op, operand):
                return _apply(_OPERATORS[type(op)], self._value(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _apply(_OPERATORS[type(op)], self._value(left), self._value(right))
            case ast.BoolOp(op, operands):
                return reduce(lambda a, b: _apply(_OPERATORS[type(op)], a, b), map(self._value, operands))
            case ast.IfExp(condition, if_true, if_false):
                return select(self._value(condition), self._value(if_true), self._value(if_false))
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), [first, *others], []):
                function = _FUNCTIONS.get(name, name)
                values = list(map(self._value, (first, *others)))
                return reduce(lambda a, b: _apply(function, a, b), values) if others else _apply(function, *values)
        raise ValueError


@dataclass(frozen=True)
class Assumptions:
    """What was found out as a program was exported or read. Torch runs the guards that a program itself holds."""

    guards: Sequence[str]
    examples: Any = None
    has_tried_small_sizes: bool = False
    changed_defaults: tuple[str, ...] = ()  # The arguments whose example is not what leaving them out would mean.

    def attach_to(self, program: ExportedProgram) -> None:
        program.graph_module.meta[__name__] = self

    @classmethod
    def of(cls, program: ExportedProgram) -> "Assumptions":
        own: Assumptions = program.graph_module.meta.get(__name__) or cls(program._guards_code, program.example_inputs)
        return own


def as_python(formula: Any) -> str:
    return str(PythonPrinter().doprint(formula))


def shape_environment(program: ExportedProgram) -> Any:
    examples = [node.meta.get("val") for node in placeholders(program)]
    if mode := detect_fake_mode(examples):
        return mode.shape_env
    return next((x.node.shape_env for x in examples if isinstance(x, torch.SymInt)), None)


def linear_form(formula: Any) -> tuple[Any, int, int] | None:
    """The symbol n, and a and b, of a size a*n + b."""
    if len(formula.free_symbols) != 1 or not formula.is_polynomial() or sympy.degree(formula) != 1:
        return None
    (symbol,) = formula.free_symbols
    return symbol, int(formula.coeff(symbol)), int(formula.coeff(symbol, 0))


def input_symbols(program: ExportedProgram) -> dict[Any, int]:
    """The symbols in the inputs' shapes and numbers, each with its value in the examples."""
    examples = (node.meta.get("val") for node in placeholders(program))
    numbers = (n for x in examples for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
    extents: Iterable[Any] = (n for n in numbers if isinstance(n, torch.SymInt))
    sizes = {}
    for extent in extents:
        formula = extent.node.expr
        if (linear := linear_form(formula)) is not None:
            symbol, scale, offset = linear
            sizes[symbol] = ((extent.node.hint or 0) - offset) // scale
    return sizes


def traced_guards(program: ExportedProgram, minds_aliases: bool = False) -> list[Any]:
    """Those that tracing has met in this process, in SymPy.

    Unless it `minds_aliases`, those are left out with which torch chose strides, or a view over a copy, or ruled out a
    special case such as broadcasting. They fix no size, and the converters make their own checks.
    """
    symbols = input_symbols(program).keys()
    environment = shape_environment(program)
    if not symbols:
        return []
    places = [(guard.expr, guard.sloc.framework_loc) for guard in environment.guards]
    by_the_model = {formula for formula, place in places if "/torch/" not in getattr(place, "filename", "")}
    idle = {x for x, place in places if _ABOUT_LAYOUT.search(getattr(place, "name", "")) or isinstance(x, sympy.Ne)}
    formulas = (environment.replace(x) for x, _ in places if minds_aliases or x in by_the_model or x not in idle)
    return [formula for formula in formulas if formula.free_symbols and formula.free_symbols <= symbols]


def input_at(path: Path, parameters: Mapping[str, Tree], inputs: Mapping[Node, Any], tensors: Sequence[Any]) -> Any:
    """`inputs` has all leaves of the arguments, and `tensors` those that `parameters` counts."""
    first, *keys = path
    if first == "flat_args" and first not in parameters:
        return list(inputs.values())[keys[0]]
    if first not in parameters:  # It is *args or **kwargs, whose members are parameters of their own.
        member = keys.pop(0)
        first = f"{first}_{member}" if isinstance(member, int) else member
    tree = parameters[first]
    for key in keys:
        ((kind, children),) = tree.items()
        if kind != "dict" and isinstance(key, str):  # The fields of a named tuple show only in the leaves' names.
            return {node.name: x for node, x in inputs.items()}["_".join(map(str, [first, *keys])).lower()]
        tree = dict(children)[key] if kind == "dict" else children[key]
    return tensors[tree["size" if "size" in tree else "tensor"]]


def require_guards(guards: Iterable[str], sizes: Sizes) -> None:
    for text in dict.fromkeys(guards):
        if _OF_A_LAYOUT.search(text):  # Inputs are made dense, whatever the examples were.
            continue
        condition = ops.as_value(sizes.read(text), BOOL)
        named = sorted(condition.free, key=str)
        now = " and ".join(f"{literally(str(size))} is {{}}" for size in named) or "the fixed sizes break that"
        assumed = literally(_SIZE.sub(lambda size: str(sizes.read(size[0])), text))
        require(condition, f"torch.export traced the model only for {assumed}, but {now}", *named)
