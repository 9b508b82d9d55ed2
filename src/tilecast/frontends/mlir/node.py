"""An operation as its converter sees it.

A converter takes a `Node` and then the operands' values, and gives one value or a list. An attribute often has one name
in the generic form and another in the short one, so the accessors take several.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.mlir.reader import Reader
from tilecast.frontends.mlir.short_forms import TYPES, UNNAMED
from tilecast.frontends.mlir.syntax import DYNAMIC, UNKNOWN, Block, Keyword, Number, Operation, Type
from tilecast.frontends.mlir.values import array_of, conformed, dtype_of, size_in, tensor_of
from tilecast.frontends.program import Converter
from tilecast.ir.expr import Expr, variable
from tilecast.ir.graph.recording import current_recording
from tilecast.ir.graph.tensors import Complex as ComplexTensor
from tilecast.ir.graph.tensors import State, Tensor, inlined
from tilecast.ops import formulas as f
from tilecast.ops.control import Body
from tilecast.support.dtypes import F32, I32, DType

_REQUIRED = object()
Formulas = Callable[..., list[Expr]]
_COMBINERS: dict[str, f.Formula] = {"sum": operator.add, "product": operator.mul, "max": f.maximum, "min": f.minimum}


class Evaluator(Protocol):
    resources: Mapping[str, str]
    positions: Sequence[Expr]  # What `linalg.index` gives.

    def region(self, blocks: Sequence[Block], *arguments: Any) -> list[Any]: ...

    def call(self, name: str, *arguments: Any) -> list[Any]: ...

    def apply(self, name: str, like: Operation, *operands: Any) -> Any: ...

    def global_named(self, name: str) -> Tensor | State: ...


def _plain(attribute: Any) -> Any:
    """Numbers as Python's, in lists."""
    if isinstance(attribute, Number):
        return attribute.value
    if isinstance(attribute, Keyword) and attribute.name == "dense" and attribute.type:
        array = array_of(attribute, {})
        return (
            array.tolist() if array.ndim or not attribute.type.shape else _repeated(array.item(), attribute.type.shape)
        )
    return list(map(_plain, attribute)) if isinstance(attribute, list) else attribute


def _repeated(value: Any, shape: Sequence[Any]) -> Any:
    if max(shape) > 64:
        raise InputError("an attribute has more numbers than a tensor has dimensions")
    return [_repeated(value, shape[1:]) if shape[1:] else value] * shape[0]


def _flat(value: Any) -> list[Any]:
    return [number for each in value for number in _flat(each)] if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Node:
    operation: Operation
    evaluator: Evaluator

    @property
    def name(self) -> str:
        return self.operation.name.rpartition(".")[2]

    def raw(self, *names: str, default: Any = _REQUIRED) -> Any:
        found = next((self.operation.attributes[name] for name in names if name in self.operation.attributes), default)
        if found is _REQUIRED:
            raise InputError(f"the attribute '{names[0]}' is missing")
        return found

    def get(self, *names: str, default: Any = _REQUIRED) -> Any:
        return _plain(self.raw(*names, default=default))

    def ints(self, *names: str, default: Any = _REQUIRED) -> list[int]:
        return list(map(operator.index, _flat(self.get(*names, default=default))))

    def number(self, *names: str, default: Any = _REQUIRED) -> Any:
        (number,) = _flat(self.get(*names, default=default))
        return number

    def word(self, *names: str, default: Any = _REQUIRED) -> str:
        """A case of an enumeration, however it is wrapped."""
        (word,) = _flat(self.raw(*names, default=default))
        return (word.body or word.name).split()[-1] if isinstance(word, Keyword) else str(_plain(word))

    def unnamed(self, kind: type = object) -> list[Any]:
        return [item for item in self.raw(UNNAMED, default=[]) if isinstance(item, kind)]

    def has(self, word: str) -> bool:
        return Keyword(word) in self.unnamed() or self.number(word, default=False) not in (False, 0)

    def symbol(self, *names: str) -> str:
        symbols = [item for item in self.unnamed(Keyword) if item.name == "@"]
        found = symbols[0] if symbols else self.raw(*names)
        return str(found.body if isinstance(found, Keyword) else found)

    def fields(self, *names: str) -> dict[str, Any]:
        """Those of an attribute like `#stablehlo.gather<offset_dims = [1]>`. Each is a list of numbers."""
        reader = Reader(self.raw(*names).body.removeprefix("raw"), f"'{names[0]}'")
        fields = {}
        while reader.offset < len(reader.text):
            name, value = reader.entry()
            fields[name] = _flat(_plain(value))
            reader.accept(",")
        return fields

    def mixed(self, static: Any, dynamic: Iterator[Tensor]) -> list[Any]:
        """Sizes, of which those that are not static come from operands."""
        return [
            size_in(next(dynamic)) if number == DYNAMIC else operator.index(number) for number in _flat(_plain(static))
        ]

    def constant(self, *names: str, dtype: DType | None = None) -> Tensor:
        value = self.raw(*names, default=None)
        declared = Type(dtype.name) if dtype else self.raw(TYPES, default=[None])[-1]
        value = self.unnamed()[-1] if value is None else value
        return tensor_of(value[0] if isinstance(value, list) else value, declared, self.evaluator.resources)

    def type(self, position: int = 0) -> Type:
        declared = self.operation.results[position].type
        return self.raw(TYPES)[-1] if declared is UNKNOWN else declared

    @property
    def dtype(self) -> DType:
        return dtype_of(self.type())

    def shape(self, dynamic: Sequence[Tensor] = (), position: int = 0) -> list[Any]:
        """That of a result."""
        if self.type(position).shape.count(None) != len(dynamic):
            raise InputError(f"it needs a size for each dynamic dimension of {self.type(position)}")
        return self.mixed(
            [DYNAMIC if extent is None else extent for extent in self.type(position).shape], iter(dynamic)
        )

    def body(self, position: int = 0) -> Body:
        """A region as a function. A short form may name a single operation instead."""
        if self.operation.regions:
            return lambda *arguments: self.evaluator.region(self.operation.regions[position], *arguments)
        name = next(name for name, value in self.operation.attributes.items() if "." in name and value is True)
        return lambda *arguments: [self.evaluator.apply(name, self.operation, *arguments)]

    def formulas(self, position: int = 0, positions: Sequence[Expr] = ()) -> Formulas:
        """A region that works on single elements, as a function of expressions."""
        return self._on_elements(self.body(position), positions)

    def formulas_of(self, function: str) -> Formulas:
        return self._on_elements(partial(self.evaluator.call, function), ())

    def _on_elements(self, body: Body, positions: Sequence[Expr]) -> Formulas:
        def evaluate(*values: Expr) -> list[Expr]:
            outer = self.evaluator.positions
            self.evaluator.positions = positions or self.evaluator.positions
            results = on_elements(body)(*values)
            self.evaluator.positions = outer
            return results

        return evaluate


def on_elements(body: Body) -> Formulas:
    def evaluate(*values: Expr) -> list[Expr]:
        with _inlining():
            return [x[()] for x in body(*map(_as_tensor, values))]

    return evaluate


@contextmanager
def _inlining() -> Iterator[None]:
    current = current_recording()
    outer = current.inlines
    current.inlines = True
    try:
        yield
    finally:
        current.inlines = outer


def _as_tensor(value: Expr) -> Tensor:
    return ComplexTensor(*(inlined([], part) for part in value.args)) if value.dtype.is_complex else inlined([], value)


def reducer_in(combine: Formulas, dtype: DType) -> str | None:
    """The name of the reducer that a region of two arguments spells, if it is one. "replace" gives the second."""
    a, b = (variable(name, dtype.real).to(dtype) for name in "ab")
    (result,) = combine(a, b)
    spelled = (name for name, formula in _COMBINERS.items() if result in (formula(a, b), formula(b, a)))
    if result is b:
        return "replace"
    reducer = None if dtype.is_coded else next(spelled, None)
    return reducer if reducer == "sum" or not dtype.is_complex else None


def mapped(formula: f.Formula, *operands: Tensor, broadcasts: bool = False) -> Tensor:
    """Operands have one shape, or rank 0. The smallest types are decoded, and the result encoded again."""
    shape = max((x.shape for x in operands), key=len)
    same = operands if broadcasts else [conformed(x, shape) if x.rank else x for x in operands]
    coded = next((x.dtype for x in operands if x.dtype.is_coded), None)
    if coded is None:
        return ops.elementwise(formula, *same)
    working = F32 if coded.kind == "coded float" else I32
    result = ops.elementwise(formula, *(ops.cast(x, working) if x.dtype.is_coded else x for x in same))
    return ops.cast(result, coded) if result.dtype is working else result


def mapping(formula: f.Formula, broadcasts: bool = False) -> Converter:
    return lambda node, *operands: mapped(formula, *operands, broadcasts=broadcasts)
