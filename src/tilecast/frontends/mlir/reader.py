"""Reading the tokens, types and attributes of MLIR text."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tilecast.errors import UnsupportedError
from tilecast.frontends.mlir.syntax import Keyword, Number, Place, Type

DEEPEST_NESTING = 64
WORD = re.compile(r"[A-Za-z_][\w$.]*", re.A)
STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"')
_SPACE = re.compile(r"(?:\s+|//[^\n]*)*")
_NUMBER = re.compile(r"-?(?:0x[0-9a-fA-F]{1,64}|\d{1,80}(?:\.\d*(?:[eE][-+]?\d+)?)?)(?!\d)", re.A)
_SIZE = re.compile(r"(\d{1,18}|\?)\s*x", re.A)
_NAMED = re.compile(r"[!#]?[A-Za-z_][\w$.]*", re.A)
_SCALAR_TYPE = re.compile(r"[su]?i\d+|index|none|b?f\d+\w*|tf32")
_BRACKET = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|->|>=|[<>()]')
_ESCAPES = {b"n": b"\n", b"t": b"\t"}


class Reader:
    def __init__(self, text: str, path: str) -> None:
        self.text = text
        self.path = path
        self.offset = 0
        self._depth = 0
        self.aliases: dict[str, Any] = {}
        self._advance(0)

    @property
    def place(self) -> Place:
        return Place(self.path, self.text, self.offset)

    def _advance(self, offset: int) -> None:
        self.offset = _SPACE.match(self.text, offset).end()  # type: ignore[union-attr]

    def sees(self, literal: str) -> bool:
        word = WORD.match(self.text, self.offset) if WORD.fullmatch(literal) else None
        return word[0] == literal if word else self.text.startswith(literal, self.offset)

    def accept(self, literal: str) -> bool:
        if found := self.sees(literal):
            self._advance(self.offset + len(literal))
        return found

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            raise self.place.error(f"expected '{literal}'")

    def ahead(self, pattern: re.Pattern[str]) -> str | None:
        """What `match` would give. The end of the text is a space, so that it counts as true."""
        found = pattern.match(self.text, self.offset)
        return (found[0] or " ") if found else None

    def match(self, pattern: re.Pattern[str]) -> str | None:
        if found := pattern.match(self.text, self.offset):
            self._advance(found.end())
        return found[0] if found else None

    def take(self, pattern: re.Pattern[str], what: str) -> str:
        if (found := self.match(pattern)) is None:
            raise self.place.error(f"expected {what}")
        return found

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self._depth >= DEEPEST_NESTING:
            raise self.place.error(f"this is nested more than {DEEPEST_NESTING} deep")
        self._depth += 1
        yield
        self._depth -= 1

    def listed[Item](self, opening: str, closing: str, item: Callable[[], Item]) -> list[Item]:
        self.expect(opening)
        with self.nested():
            items = [] if self.sees(closing) else self.separated(item)
        self.expect(closing)
        return items

    def separated[Item](self, item: Callable[[], Item]) -> list[Item]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def bracketed(self) -> str:
        """The text between the bracket that comes next and its partner."""
        depth = 0
        for bracket in _BRACKET.finditer(self.text, self.offset):
            depth += (bracket[0] in ("<", "(")) - (bracket[0] in (">", ")"))
            if not depth:
                body = self.text[self.offset + 1 : bracket.start()]
                self._advance(bracket.end())
                return body.strip()
        raise self.place.error("this bracket is never closed")

    def name(self) -> str:
        """A word, or a string."""
        if (quoted := self.match(STRING)) is None:
            return self.take(WORD, "a name")

        def unescaped(escape: re.Match[bytes]) -> bytes:
            return bytes.fromhex(escape[1].decode()) if len(escape[1]) == 2 else _ESCAPES.get(escape[1], escape[1])

        return re.sub(rb"\\([0-9a-fA-F]{2}|.)", unescaped, quoted[1:-1].encode()).decode(errors="replace")

    def integer(self) -> int:
        return int(self.take(re.compile(r"-?\d{1,18}(?!\d)", re.A), "an integer"))

    def number(self) -> Number | None:
        if (digits := self.match(_NUMBER)) is None:
            return None
        return Number(float(digits) if "." in digits else int(digits, 16 if "x" in digits else 10), None)

    def types(self) -> list[Type]:
        """One type, or any number in parentheses."""
        return self.listed("(", ")", self.type) if self.sees("(") else [self.type()]

    def type(self) -> Type:
        with self.nested():
            if self.sees("("):
                arguments = self.types()
                self.expect("->")
                return Type("->", tuple(arguments), results=tuple(self.types()))
            place = self.place
            name = self.take(_NAMED, "a type")
            if isinstance(known := self.aliases.get(name), Type):
                return known
            if name in ("tensor", "vector", "complex", "tuple", "!llvm.struct", "struct", "!llvm.func"):
                self.expect("<")
                composite = self._composite(name)
                self.expect(">")
                return composite
            if name[0] != "!" and name != "void" and not _SCALAR_TYPE.fullmatch(name):
                raise place.error(f"'{name}' is not a type")
            return Type(f"{name}<{self.bracketed()}>" if name[0] == "!" and self.sees("<") else name)

    def _composite(self, name: str) -> Type:
        if name.endswith("struct"):
            return Type("!llvm.struct", tuple(self.listed("(", ")", self.type)))
        if name == "!llvm.func":
            results = [each for each in [self.type()] if each.name not in ("void", "!llvm.void")]
            return Type("->", tuple(self.listed("(", ")", self.type)), results=tuple(results))
        shape = []
        while size := self.match(_SIZE):
            shape.append(None if size[0] == "?" else int(size[:-1]))
        if self.sees("*"):
            raise self.place.error("a tensor's rank must be known", UnsupportedError)
        if name == "tuple" and self.sees(">"):
            members = []
        elif name == "tuple":
            members = self.separated(self.type)
        else:
            members = [self.type()]
        if name == "tensor" and self.accept(","):
            self.attribute()  # Its encoding, such as the bounds of dynamic dimensions.
        return Type(name, tuple(members), tuple(shape))

    def dictionary(self) -> dict[str, Any]:
        return dict(self.listed("{", "}", self.entry))

    def entry(self) -> tuple[str, Any]:
        """A name without a value is a flag."""
        return self.name(), self.attribute() if self.accept("=") else True

    def attribute(self) -> Any:
        if self.sees('"'):
            return self.name()
        if self.accept("@"):
            return Keyword("@", self.name())
        if self.sees("["):
            return self.listed("[", "]", self.attribute)
        if self.sees("{"):
            return self.dictionary()
        if (number := self.number()) is not None:
            return Number(number.value, self.type()) if self.accept(":") else number
        if self.accept("array"):
            self.expect("<")
            element = self.type()
            numbers = self.separated(self.attribute) if self.accept(":") else []
            self.expect(">")
            return [Number(each.value, element) if isinstance(each, Number) else each for each in numbers]
        return self._named_attribute()

    def _named_attribute(self) -> Any:
        ahead = _NAMED.match(self.text, self.offset)
        word = ahead[0] if ahead else ""
        if self.sees("(") or word[:1] == "!" or word in ("tensor", "vector", "complex") or _SCALAR_TYPE.fullmatch(word):
            return self.type() if word != "f8f6f4" else Keyword(self.name())
        name = "" if self.sees("<") else self.take(_NAMED, "an attribute")
        if name in self.aliases or name in ("true", "false", "unit"):
            return self.aliases.get(name, name != "false")
        body = self.bracketed() if self.sees("<") or (name == "loc" and self.sees("(")) else ""
        return Keyword(
            name, body, self.type() if name.startswith(("dense", "#util.byte_pattern")) and self.accept(":") else None
        )
