"""Walking MLIR's functions, regions and blocks. Calls are inlined."""

import bisect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np

from tilecast import ops
from tilecast.errors import InputError, TilecastError, UnsupportedError
from tilecast.frontends.dimensions import Dimensions
from tilecast.frontends.mlir import (
    arith,
    checks,
    control,
    hlo,
    hlo_indexing,
    hlo_layers,
    linalg,
    linalg_ext,
    tensors,
    tosa,
)
from tilecast.frontends.mlir.blocks import run_blocks
from tilecast.frontends.mlir.node import Node
from tilecast.frontends.mlir.parser import Parser
from tilecast.frontends.mlir.reader import DEEPEST_NESTING
from tilecast.frontends.mlir.short_forms import FUNCTIONS, SHORT_FORMS, TYPES, any_form
from tilecast.frontends.mlir.syntax import UNKNOWN, Block, LocatedError, Number, Operation, Type, Value
from tilecast.frontends.mlir.values import Grid, conformed, dtype_of, stored_type
from tilecast.frontends.program import Boundary, Converter, Model, Program
from tilecast.ir.expr import Expr
from tilecast.ir.graph.recording import current_recording, recording
from tilecast.ir.graph.tensors import Constant, Location, State, Tensor

CONVERTERS: dict[str, Converter] = {}
for _dialect in arith, checks, control, hlo, hlo_indexing, hlo_layers, linalg, linalg_ext, tensors, tosa:
    CONVERTERS |= _dialect.CONVERTERS
MOST_OPERATIONS = 10**7  # After inlining, which could otherwise multiply them without end.
_GLOBALS = ("util.global", "ml_program.global")
_TERMINATOR = re.compile(r"(\w+\.)?(return|yield|output)|scf\.condition|cf\.(cond_)?br")
# What Python raises where a converter meets operands or attributes that the operation's definition rules out.
_MISFITS = (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError)


def import_text(text: str, path: str, dimensions: Dimensions, labels: Sequence[Sequence[str | None]] = ()) -> Model:
    """The public functions, `main` first. `labels` may name the dynamic dimensions of main's arguments."""
    parser = Parser(text, path, SHORT_FORMS, any_form)
    module = _Module(parser.operations(), parser.resources, text, path)
    public = [
        name
        for name, function in module.functions.items()
        if function.attributes.get("sym_visibility", "public") == "public" and function.regions
    ]
    if not public:
        raise InputError(f"{path} has no public function")
    ordered = sorted(public, key=lambda name: name != "main")
    return {name: module.program(name, dimensions, labels if name == "main" else ()) for name in ordered}


class _Module:
    def __init__(self, operations: Sequence[Operation], resources: Mapping[str, str], text: str, path: str) -> None:
        self.resources = resources
        self._file = PurePath(path).name
        self.positions: Sequence[Expr] = ()
        self._line_ends = [found.start() for found in re.finditer("\n", text)]
        self._values: dict[Value, Any] = {}
        self._depth = self._count = 0
        self.functions: dict[str, Operation] = {}
        self._globals: dict[str, Tensor] = {}
        for operation in operations:
            with self._at(operation):
                if operation.name in FUNCTIONS:
                    self.functions[str(operation.attributes["sym_name"])] = operation
                elif operation.name in _GLOBALS:
                    self._declare(Node(operation, self))
                elif operation.name != "sdy.mesh":
                    raise UnsupportedError("it cannot stand outside a function")

    def _declare(self, node: Node) -> None:
        name = node.symbol("sym_name")
        has_value = any(getattr(x, "type", None) or isinstance(x, Number | bool) for x in node.unnamed())
        has_value |= not {"initial_value", "value"}.isdisjoint(node.operation.attributes)
        declared = None if has_value else node.raw("type", default=None) or node.raw(TYPES)[-1]
        value = (
            node.constant("initial_value", "value")
            if declared is None
            else ops.full(declared.shape, 0, dtype_of(declared))
        )
        if node.has("mutable") or node.has("is_mutable"):
            value = State(name, value.shape, value.dtype, _as_constant(value) if has_value else None)
        self._globals[name] = value

    def global_named(self, name: str) -> Tensor:
        if name not in self._globals:
            raise InputError(f"there is no global @{name}")
        return self._globals[name]

    @contextmanager
    def _at(self, operation: Operation) -> Iterator[None]:
        current = current_recording()
        line = bisect.bisect_left(self._line_ends, operation.place.offset) + 1
        outer = current.location
        if not current.inlines:
            current.location = Location(operation.name, operation.label or operation.name, f"{self._file}:{line}")
        try:
            yield
        except TilecastError as error:
            if isinstance(error, LocatedError) and error.place.text is operation.place.text:
                raise
            kind = UnsupportedError if isinstance(error, UnsupportedError) else InputError
            raise operation.place.error(f"{operation.name}: {str(error).splitlines()[0]}", kind) from None
        except _MISFITS as error:
            raise operation.place.error(
                f"{operation.name}: its operands, attributes or types do not fit it ({error!r})"
            ) from error
        finally:
            current.location = outer

    def program(self, name: str, dimensions: Dimensions, labels: Sequence[Sequence[str | None]]) -> Program:
        function = self.functions[name]
        boundary = Boundary()

        def argument(number: int, declared: Type) -> Any:
            if declared.name == "tuple":
                return tuple(argument(number, member) for member in declared.members)
            label = f"arg{len(boundary.inputs)}"
            names = labels[number] if labels else [None] * len(declared.shape)
            shape = [
                dimensions.extent(names[n] or f"{label}_dim{n}") if extent is None else extent
                for n, extent in enumerate(declared.shape)
            ]
            x = boundary.input(label, shape, stored_type(declared))
            grid = Grid.of(declared)
            return x if grid is None else grid.floats(x)

        def flattened(value: Any, declared: Type) -> list[Tensor]:
            if declared.name == "tuple":
                return [x for pair in zip(value, declared.members, strict=True) for x in flattened(*pair)]
            return [value if (grid := Grid.of(declared)) is None else grid.integers(value)]

        with recording(), self._at(function):
            declared = function.attributes["function_type"]
            results = self.call(name, *(argument(n, each) for n, each in enumerate(declared.members)))
            outputs = [x for pair in zip(results, declared.results, strict=True) for x in flattened(*pair)]
            return boundary.program(outputs, [f"result{n}" for n in range(len(outputs))])

    def call(self, name: str, *arguments: Any) -> list[Any]:
        if name not in self.functions or not self.functions[name].regions:
            raise InputError(f"the file does not define @{name}")
        function = self.functions[name]
        results = self.region(function.regions[0], *arguments)
        declared = function.attributes["function_type"].results
        if len(results) != len(declared):
            raise InputError(f"@{name} returns {len(results)} values, but declares {len(declared)}")
        return list(map(_as_declared, results, declared))

    def region(self, blocks: Sequence[Block], *arguments: Any) -> list[Any]:
        if self._depth >= DEEPEST_NESTING:
            raise UnsupportedError(
                f"calls and regions nest more than {DEEPEST_NESTING} deep; recursion is not supported"
            )
        self._depth += 1
        try:
            return run_blocks(blocks, arguments, self._block)
        finally:
            self._depth -= 1

    def _block(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """The operands of its terminator."""
        if len(arguments) != len(block.arguments):
            raise InputError(f"a block takes {len(block.arguments)} arguments, but is given {len(arguments)}")
        self._values |= {own: _as_declared(x, own.type) for own, x in zip(block.arguments, arguments, strict=True)}
        for operation in block.operations:
            with self._at(operation):
                operands = [self._values[operand] for operand in operation.operands]
                if _TERMINATOR.fullmatch(operation.name):
                    return operands
                made = self._converted(operation, operands)
                if isinstance(made, list):
                    results = made
                elif made is None:
                    results = []
                else:
                    results = [made]
                if len(results) < len(operation.results):
                    raise InputError(f"it has {len(results)} results, but {len(operation.results)} are declared")
                self._values |= {
                    own: _as_declared(y, own.type) for own, y in zip(operation.results, results, strict=False)
                }
        return []

    def _converted(self, operation: Operation, operands: Sequence[Any]) -> Any:
        self._count += 1
        if self._count > MOST_OPERATIONS:
            raise UnsupportedError(f"with its calls inlined, the program has more than {MOST_OPERATIONS} operations")
        if (converter := CONVERTERS.get(re.sub(r"^mhlo\.", "stablehlo.", operation.name))) is None:
            raise UnsupportedError("this operation is not supported")
        return converter(Node(operation, self), *operands)

    def apply(self, name: str, like: Operation, *operands: Any) -> Any:
        return self._converted(replace(like, name=name), operands)


def _as_declared(value: Any, declared: Type) -> Any:
    if not isinstance(value, Tensor) or declared is UNKNOWN or declared.name.startswith("!"):
        return value
    if (grid := Grid.of(declared)) is not None:
        value = grid.floats(grid.integers(value))
    if value.dtype is not dtype_of(declared):
        raise InputError(f"a value of type {value.dtype} is declared as {declared}")
    return conformed(value, declared.shape)


def _as_constant(value: Tensor) -> Constant:
    """A constant is an array, or else one number, broadcast."""
    if isinstance(value, Constant):
        return value
    return Constant(np.full([extent.value for extent in value.shape], value[[0] * value.rank].value, value.dtype.numpy))
