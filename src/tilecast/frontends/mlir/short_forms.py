"""One grammar for the short forms of nearly all tensor dialects.

Those forms drift from release to release, but all are a row of values, keywords, lists, types and regions. An operation
ends where the next begins, which shows: only operations have a dot in their names, or results before them. Values
become operands in their order, as in the generic form. `word = x`, `word(x)` and `word[x]` become attributes, and what
has no name goes into the list `UNNAMED`.
"""

import re
from typing import Any

from tilecast.frontends.mlir.parser import LABEL, VALUE, Argument, Parser, ShortForms
from tilecast.frontends.mlir.reader import WORD
from tilecast.frontends.mlir.syntax import DYNAMIC, UNKNOWN, Keyword, Operation, Type, Value

UNNAMED = "<unnamed>"
TYPES = "<types>"
SEGMENTS = "operandSegmentSizes"
_NEXT = re.compile(
    r"""\}|\{-\#|\Z|[#!][\w$.]+\s*=|"[^"\n]*"\s*\(|(?:return|call|module|loc)\b(?!\s*=)|[a-z_]\w*\.[a-z_]
    |%[\w$.-]+(?::\d+)?(?:\s*,\s*%[\w$.-]+(?::\d+)?)*\s*=\s*["a-z_]""",
    re.VERBOSE,
)
_DICTIONARY = re.compile(r'(?![\w.]*(?:return|yield)\s*\})(?:"[^"\n]*"|[\w$.]+)\s*[=,}]')
_LAYOUTS = re.compile(r"\[[^\]]*\]\s*x\s*\[[^\]]*\]\s*->\s*\[[^\]]*\]")
_BINDING = re.compile(r"%[\w$.-]+\s*=")
_DECLARATION = re.compile(r"(%[\w$.-]+)\s*:")
_ATTRIBUTE_WORDS = ("dense", "dense_resource", "true", "false", "array", "affine_map")


class _Form:
    def __init__(self, parser: Parser, operation: Operation) -> None:
        self.parser = parser
        self.operation = operation
        self.attributes = operation.attributes
        self.unnamed: list[Any] = self.attributes.setdefault(UNNAMED, [])
        self.arguments: list[Argument] = []  # Of the regions, where the header declares them.
        self.last: list[Value] = []  # Operands that the generic form has at the end.

    def read(self) -> None:
        parser = self.parser
        operation = self.operation
        if operation.name == "scf.for":
            self._item()
        while not (parser.ahead(_NEXT) or (parser.sees("^") and not self._awaits_successor())):
            self._part()
        operation.operands += self.last

    def _awaits_successor(self) -> bool:
        return len(self.operation.successors) < {"cf.br": 1, "cf.cond_br": 2}.get(self.operation.name, 0)

    def _part(self) -> None:
        parser = self.parser
        operation = self.operation
        if parser.accept(",") or parser.accept("="):
            return
        if parser.sees("%"):
            operation.operands.append(parser.value())
        elif parser.accept(":"):
            self._signature()
        elif parser.accept("->"):
            self._results()
        elif parser.sees("{"):
            self._braces()
        elif parser.sees("^"):
            operation.successors.append(parser.take(LABEL, "a block"))
            self.attributes.setdefault(SEGMENTS, [len(operation.operands)]).append(
                len(self._group()) if parser.sees("(") else 0
            )
        elif parser.sees("("):
            self.unnamed += self._group()
        elif (word := parser.ahead(WORD)) and word not in _ATTRIBUTE_WORDS:
            self._clause(parser.take(WORD, "a word"))
        else:
            self.unnamed.append(self._item())

    def _clause(self, word: str) -> None:
        parser = self.parser
        attributes = self.attributes
        if word == "applies":
            attributes[parser.name()] = True
        elif word in ("to", "into") and TYPES in attributes:
            self._results()
        elif parser.accept("="):
            layouts = parser.match(_LAYOUTS)
            attributes[word] = Keyword("", layouts) if layouts else self._item()
            if parser.accept("x"):
                attributes[word] = [attributes[word], self._item()]
        elif word == "reducer":  # It lists each operand's pair of arguments.
            while parser.sees("("):
                self._group()
            self.arguments = self.arguments[::2] + self.arguments[1::2]
        elif parser.sees("(") or parser.sees("["):
            attributes[word] = self._group() if parser.sees("(") else self._item()
        else:
            self.unnamed.append(Keyword(word))

    def _group(self) -> list[Any]:
        items = self.parser.listed("(", ")", self._item)
        return [item for item in items if item is not None]

    def _item(self) -> Any:
        parser = self.parser
        if parser.ahead(_BINDING):
            self.arguments.append((parser.place, parser.take(VALUE, "a value"), UNKNOWN))
            parser.expect("=")
        elif (declared := _DECLARATION.match(parser.text, parser.offset)) and not parser.defines(declared[1]):
            self.arguments.append(parser.argument())
            return None
        if parser.sees("%"):
            self.operation.operands.append(parser.value())
            if parser.accept("init"):
                parser.expect(":")
                self.last.append(parser.value())
            elif self.operation.name != "scf.for" and parser.accept(":"):
                parser.separated(self._type)
            return DYNAMIC
        if parser.sees("["):
            return parser.listed("[", "]", self._range)
        if parser.ahead(WORD) in ("atol", "rtol"):
            word = parser.name()
            self.attributes[word] = parser.number()
            return None
        return parser.number() or parser.attribute()

    def _range(self) -> Any:
        """An item, or start:limit:stride."""
        bounds = [self._item()]
        while self.parser.accept(":"):
            bounds.append(self._item())
        return bounds if len(bounds) > 1 else bounds[0]

    def _type(self) -> Type:
        declared = self.parser.type()
        if self.parser.ahead(re.compile(r"\{\s*%[\w$.#-]+\s*[,}]")):  # Its dynamic dimensions.
            self.last += self.parser.listed("{", "}", self.parser.value)
        return declared

    def _signature(self) -> None:
        self.attributes[TYPES] = types = self.parser.separated(self._type)
        if self.parser.sees("(") and self.operation.name == "tosa.cond_if":
            types.append(self.parser.type())
        if types[-1].name == "->":
            self.operation.returns(*types[-1].results)

    def _results(self) -> None:
        self.operation.returns(*(self.parser.types() if self.parser.sees("(") else self.parser.separated(self._type)))

    def _braces(self) -> None:
        parser = self.parser
        start = self.parser.offset
        parser.expect("{")
        is_dictionary = parser.ahead(_DICTIONARY) or (parser.sees("}") and not self.operation.name.startswith("scf."))
        parser.offset = start
        if is_dictionary:
            self.attributes |= parser.dictionary()
        else:
            self.operation.regions.append(parser.region(self.arguments))


def any_form(parser: Parser, operation: Operation) -> None:
    _Form(parser, operation).read()


def _function(parser: Parser, operation: Operation) -> None:
    def result() -> Type:
        declared = parser.type()
        parser.optional_dictionary()
        return declared

    def argument() -> Argument:
        return parser.argument() if parser.sees("%") else (parser.place, "", result())

    visibility = "public" if parser.sees("@") else parser.name()
    parser.expect("@")
    name = parser.name()
    arguments = parser.listed("(", ")", argument)
    results = []
    if parser.accept("->"):
        results = parser.listed("(", ")", result) if parser.sees("(") else [parser.type()]
    declared = Type("->", tuple(each for _, _, each in arguments), results=tuple(results))
    operation.attributes = {"sym_name": name, "sym_visibility": visibility, "function_type": declared}
    if parser.accept("attributes"):
        operation.attributes |= parser.dictionary()
    operation.regions = [parser.region(arguments)] if parser.sees("{") else []


FUNCTIONS = ("func.func", "util.func", "ml_program.func")
SHORT_FORMS: ShortForms = dict.fromkeys(FUNCTIONS, _function)
