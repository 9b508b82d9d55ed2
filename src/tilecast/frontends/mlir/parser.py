"""Parsing MLIR's operations: the generic form of any, and the short forms that a table gives."""

import re
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.mlir.reader import Reader
from tilecast.frontends.mlir.syntax import UNKNOWN, Block, Operation, Place, Type, Value
from tilecast.support.files import PathLike, refusing_os_errors

VALUE = re.compile(r"%[\w$.-]+(?:#\d{1,9})?", re.A)
LABEL = re.compile(r"\^[\w$.-]+", re.A)
MOST_RESULTS = 2**16
_ALIAS = re.compile(r"[!#][\w$.]+", re.A)

ShortForm = Callable[["Parser", Operation], None]
ShortForms = Mapping[str, ShortForm]
Argument = tuple[Place, str, Type]


def decoded(contents: bytes, path: PathLike) -> str:
    try:
        return contents.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not MLIR text: it is not UTF-8") from None


def parse_file(path: PathLike, short_forms: ShortForms) -> list[Operation]:
    with refusing_os_errors("read", path):
        return Parser(decoded(Path(path).read_bytes(), path), str(path), short_forms).operations()


def _without_modules(operations: Sequence[Operation]) -> list[Operation]:
    flat = []
    for operation in operations:
        inner = (each for region in operation.regions for block in region for each in block.operations)
        flat += _without_modules(list(inner)) if operation.name in ("module", "builtin.module") else [operation]
    return flat


class Parser(Reader):
    def __init__(self, text: str, path: str, short_forms: ShortForms, otherwise: ShortForm | None = None) -> None:
        super().__init__(text, path)
        self._otherwise = otherwise
        self.resources: dict[str, str] = {}
        self._short_forms: ShortForms = {"module": _module, "builtin.module": _module, **short_forms}
        self._values: ChainMap[str, Value] = ChainMap()

    def operations(self) -> list[Operation]:
        """Those at the top, with those of modules in place of the modules."""
        operations = []
        while self.offset < len(self.text):
            if (alias := self.match(_ALIAS)) is not None:
                self.expect("=")
                self.aliases[alias] = self.attribute()
            elif self.accept("{-#"):
                self.separated(self._resource)
                self.expect("#-}")
            else:
                operations.append(self.operation())
        return _without_modules(operations)

    def _resource(self) -> None:
        name = self.name()
        self.expect(":")
        if self.sees("{"):
            self.listed("{", "}", self._resource)
        else:
            self.resources[name] = str(self.attribute())

    def defines(self, name: str) -> bool:
        return name in self._values

    def value(self) -> Value:
        place = self.place
        name = self.take(VALUE, "a value")
        if (value := self._values.get(name.removesuffix("#0"))) is None:
            raise place.error(f"{name} is not defined")
        return value

    def _define(self, place: Place, name: str, value: Value) -> None:
        if name in self._values.maps[0]:
            raise place.error(f"{name} is defined twice")
        self._values[name] = value

    def argument(self) -> Argument:
        place = self.place
        name = self.take(VALUE, "an argument")
        self.expect(":")
        declared = self.type()
        self.optional_dictionary()
        self._skip_location()
        return place, name, declared

    def optional_dictionary(self) -> dict[str, object]:
        return self.dictionary() if self.sees("{") else {}

    def _skip_location(self) -> None:
        if self.accept("loc") and self.sees("("):
            self.bracketed()

    def region(self, arguments: Sequence[Argument] = ()) -> list[Block]:
        self.expect("{")
        self._values = self._values.new_child()
        with self.nested():
            blocks = [] if self.sees("^") or (self.sees("}") and not arguments) else [self._block("", arguments)]
            while (label := self.match(LABEL)) is not None:
                own = self.listed("(", ")", self.argument) if self.sees("(") else []
                self.expect(":")
                blocks.append(self._block(label, own))
        self._values = self._values.parents
        self.expect("}")
        return blocks

    def _block(self, label: str, arguments: Sequence[Argument]) -> Block:
        block = Block([Value(declared) for _, _, declared in arguments], label=label)
        for (place, name, _), value in zip(arguments, block.arguments, strict=True):
            self._define(place, name, value)
        while not (self.sees("}") or self.sees("^")):
            block.operations.append(self.operation())
        return block

    def _result_names(self) -> tuple[str, int]:
        return self.take(VALUE, "a result"), self.integer() if self.accept(":") else 1

    def operation(self) -> Operation:
        start = self.place
        groups = self.separated(self._result_names) if self.sees("%") else []
        if groups:
            self.expect("=")
        place = self.place
        is_generic = self.sees('"')
        if self.offset == len(self.text):
            raise place.error("the file ends too early")
        operation = Operation(self.name(), place, label=groups[0][0] if groups else "")
        form = _generic if is_generic else self._short_forms.get(operation.name, self._otherwise)
        if form is None:
            raise place.error(f"the operation '{operation.name}' is not supported", UnsupportedError)
        if form is self._otherwise:
            operation.returns(*[UNKNOWN] * min(sum(count for _, count in groups), MOST_RESULTS))
        form(self, operation)
        self._skip_location()
        if groups and (min(n for _, n in groups) < 1 or sum(n for _, n in groups) != len(operation.results)):
            raise start.error(f"'{operation.name}' has {len(operation.results)} results, and not as many are named")
        names = (f"{name}#{n}" if n else name for name, count in groups for n in range(count))
        for name, result in zip(names, operation.results, strict=False):
            self._define(start, name, result)
        return operation


def require_types(operation: Operation, values: Sequence[Value], declared: Sequence[Type]) -> None:
    if len(values) != len(declared) or any(
        value.type not in (each, UNKNOWN) for value, each in zip(values, declared, strict=True)
    ):
        found, stated = (", ".join(map(str, types)) for types in ((value.type for value in values), declared))
        raise operation.place.error(f"the operands are ({found}), but they are said to be ({stated})")


def signature(parser: Parser) -> Type:
    parser.expect(":")
    place = parser.place
    declared = parser.type()
    if declared.name != "->":
        raise place.error("expected a function type")
    return declared


def _generic(parser: Parser, operation: Operation) -> None:
    operation.operands = parser.listed("(", ")", parser.value)
    if parser.sees("["):
        operation.successors = parser.listed("[", "]", lambda: parser.take(LABEL, "a block"))
    if parser.accept("<"):
        operation.attributes = parser.dictionary()
        parser.expect(">")
    if parser.sees("("):
        operation.regions = parser.listed("(", ")", parser.region)
    operation.attributes |= parser.optional_dictionary()
    declared = signature(parser)
    require_types(operation, operation.operands, declared.members)
    operation.returns(*declared.results)


def _module(parser: Parser, operation: Operation) -> None:
    if parser.accept("@"):
        operation.attributes["sym_name"] = parser.name()
    if parser.accept("attributes"):
        operation.attributes |= parser.dictionary()
    operation.regions = [parser.region()]
