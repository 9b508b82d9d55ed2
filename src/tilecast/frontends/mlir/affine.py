"""Affine maps, as functions from indices to indices."""

import operator
from collections.abc import Callable, Sequence

from tilecast.errors import InputError
from tilecast.frontends.mlir.reader import Reader
from tilecast.frontends.mlir.syntax import Keyword
from tilecast.ir.expr import Expr, as_index, index
from tilecast.ir.graph.recording import require

AffineMap = Callable[[Sequence[Expr]], list[Expr]]  # It takes the dimensions, and then the symbols.
_PRODUCTS = {"*": operator.mul, "floordiv": operator.floordiv, "ceildiv": index.ceildiv, "mod": operator.mod}


def _names(reader: Reader) -> list[str]:
    names = reader.listed("(", ")", reader.name)
    return names + (reader.listed("[", "]", reader.name) if reader.sees("[") else [])


def arity(attribute: Keyword) -> int:
    return len(_names(Reader(attribute.body, "an affine map")))


def affine_map(attribute: Keyword) -> AffineMap:
    def apply(indices: Sequence[Expr]) -> list[Expr]:
        reader = Reader(attribute.body, "an affine map")
        if len(names := _names(reader)) != len(indices):
            raise InputError(f"the map {attribute.body} takes {len(names)} indices, but there are {len(indices)}")

        def factor() -> Expr:
            if reader.sees("("):
                (value,) = reader.listed("(", ")", total)
                return value
            if reader.accept("-"):
                with reader.nested():
                    return -factor()
            number = reader.number()
            return as_index(int(number.value)) if number else indices[names.index(reader.name())]

        def term() -> Expr:
            value = factor()
            while word := next(filter(reader.accept, _PRODUCTS), None):
                other = factor()
                require((other > 0) | (word == "*"), "an index is divided by {}", other)
                value = _PRODUCTS[word](value, other)
            return value

        def total() -> Expr:
            value = term()
            while sign := next(filter(reader.accept, "+-"), None):
                value += term() * (1 if sign == "+" else -1)
            return value

        reader.expect("->")
        return reader.listed("(", ")", total)

    return apply
