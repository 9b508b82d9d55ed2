"""The nodes of the graph IR: pure tensor values.

Beside inputs and constants there is one kind of node, `Compute`, which gives each element as an
expression of its position. A transpose is `x[j, i]`, a gather `table[ids[i], j]`, and a matmul
`sum over k of a[i, k] * b[k, j]`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from tilecast.errors import UnsupportedError
from tilecast.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Size,
    as_index,
    axis,
    complex_numbers,
    const,
    index,
    intern,
)
from tilecast.ir.expr.patterns import is_read
from tilecast.ir.expr.reduction import scan_as_reduction
from tilecast.ir.expr.results import further_result
from tilecast.ir.expr.rewrite import masked, postorder, substitute, walk
from tilecast.ir.expr.scalar import OPERATIONS, select
from tilecast.support import dtypes
from tilecast.support.dtypes import DType

Shape = tuple[Expr, ...]

# A longer chain of reshapes and transposes is cut by a copy, or its index could grow without limit.
_LARGEST_VIEW = 80

MOST_DIMENSIONS = 64  # As in NumPy.
MOST_ELEMENTS = 2**56  # Of a view too. Offsets in bytes cannot overflow then.

_serials = itertools.count()


@dataclass(frozen=True)
class Location:
    """An operation of the source model."""

    op: str
    node: str
    line: str = ""

    def __str__(self) -> str:
        return f"{self.op} '{self.node}'" + (f" ({self.line})" if self.line else "")


def check_rank(rank: int) -> None:
    if rank > MOST_DIMENSIONS:
        raise UnsupportedError(f"a tensor has {rank} dimensions; the limit is {MOST_DIMENSIONS}")


class Storage(Enum):
    """Where the elements of a computed tensor come from."""

    VIEW = auto()  # Whoever reads it gets its formula.
    MEMORY = auto()
    FRESH = auto()  # Memory that each call writes, even if the compiler could know the value.
    LAID_OUT = auto()  # A constant that kernels must read as it lies, and pack no copy of.


class Tensor:
    """Tensors never change. A pass makes new ones."""

    def __init__(
        self,
        shape: Sequence[Size],
        dtype: DType,
        *,
        operands: Sequence[Tensor] = (),
        locations: Sequence[Location] = (),
        layout: Sequence[int] | None = None,
        is_constant: bool = False,
    ) -> None:
        self.shape: Final[Shape] = tuple(map(as_index, shape))
        check_rank(len(shape))
        if math.prod(max(extent.low, 1) for extent in self.shape) > MOST_ELEMENTS:
            raise UnsupportedError(f"a tensor of [{', '.join(map(str, self.shape))}] passes the limit of 2^56 elements")
        self.dtype: Final = dtype
        self.serial: Final = next(_serials)
        self.operands: Final = tuple(operands)
        self.locations: Final = tuple(locations)
        # The dimensions as they are stored, outermost first.
        self.layout: Final = tuple(range(len(shape)) if layout is None else layout)
        self.is_constant: Final = is_constant  # Whether the compiler can work out its value.

    @property
    def is_laid_out(self) -> bool:
        return False

    @property
    def is_encoded(self) -> bool:
        """Whether it is a weight that stays in fewer bits; see `encodings`."""
        return False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_row_major(self) -> bool:
        return self.layout == tuple(range(self.rank))

    @cached_property
    def size(self) -> Expr:
        return index.product(self.shape)

    def __getitem__(self, indices: Size | Sequence[Size]) -> Expr:
        return self.element(indices if isinstance(indices, Sequence) else [indices])

    def element(self, indices: Sequence[Size], mask: Expr = TRUE) -> Expr:
        """The value at `indices`, which must be in bounds where `mask` holds. Elsewhere it is 0."""
        if mask is FALSE or self.size is ZERO:
            return const(0, self.dtype)
        positions = [ZERO if extent is ONE else as_index(i) for i, extent in zip(indices, self.shape, strict=True)]
        if (known := self._known_element(positions, mask)) is not None:
            return known
        return intern("element", self.dtype, (*positions, mask), self)

    def _known_element(self, indices: Sequence[Expr], mask: Expr) -> Expr | None:
        return None

    def offset(self, indices: Sequence[Expr]) -> Expr:
        """Where the element at `indices` is stored."""
        return index.ravel([indices[d] for d in self.layout], [self.shape[d] for d in self.layout])


class Input(Tensor):
    def __init__(self, name: str, shape: Sequence[Size], dtype: DType) -> None:
        super().__init__(shape, dtype)
        self.name = name


class Variable(Tensor):
    """What a step assigns: the result of a branch or of a loop, or a value that a loop carries."""


class State(Tensor):
    """Memory of the module's own, which keeps its contents from call to call. It starts as `initial`, or as zeros."""

    def __init__(self, name: str, shape: Sequence[Size], dtype: DType, initial: Constant | None) -> None:
        super().__init__(shape, dtype)
        self.name = name
        self.initial = initial


class Complex(Tensor):
    """Two real tensors. Reading it reads them, so a graph never holds one."""

    def __init__(self, real: Tensor, imaginary: Tensor) -> None:
        dtype = dtypes.C128 if real.dtype is dtypes.F64 else dtypes.C64
        super().__init__(real.shape, dtype, operands=(real, imaginary))

    def _known_element(self, indices: Sequence[Expr], mask: Expr) -> Expr | None:
        return complex_numbers.pair(*(part.element(indices, mask) for part in self.operands))


class Constant(Tensor):
    def __init__(self, array: NDArray[Any], names: Sequence[str] = ()) -> None:
        """One with names is a parameter that stays outside the module, so no code may depend on its values."""
        super().__init__(array.shape, dtypes.from_numpy_name(array.dtype.name), is_constant=True)
        self.array = array
        self.names = names

    def sample(self, count: int) -> NDArray[Any]:
        """Elements from places that are spread evenly, and are always the same."""
        return self.array.flat[np.random.default_rng(0).integers(self.array.size, size=count)]

    @cached_property
    def _is_uniform(self) -> bool:
        """True of single numbers, of equal zero points, and of masks that mask nothing."""
        is_flag_like = self.dtype is dtypes.BOOL or (self.dtype.bytes == 1 and self.rank == 1)
        return self.array.size == 1 or (is_flag_like and bool((self.array == self.array.flat[0]).all()))

    def _known_element(self, indices: Sequence[Expr], mask: Expr) -> Expr | None:
        if self.names:
            return None
        if self._is_uniform:
            return select(mask, const(self.array.flat[0], self.dtype), 0)
        if all(i.op == "const" and 0 <= i.attr < extent for i, extent in zip(indices, self.array.shape, strict=True)):
            return select(mask, const(self.array[tuple(i.attr for i in indices)], self.dtype), 0)
        return None


class Compute(Tensor):
    def __init__(
        self,
        shape: Sequence[Size],
        body: Expr,
        locations: Sequence[Location],
        layout: Sequence[int] | None = None,
        storage: Storage | None = None,
    ) -> None:
        """By default it is a view if that costs nothing."""
        nodes = walk(body)
        self.body: Final = body
        self.reads: Final = [node for node in nodes if node.op == "element"]
        self.reductions: Final = [node for node in nodes if node.op in ("reduce", "scan")]
        operands = list(dict.fromkeys(read.tensor for read in self.reads))
        is_static = all(v.op != "size" for v in body.free) and all(as_index(extent).op == "const" for extent in shape)
        is_constant = is_static and storage is not Storage.FRESH and all(operand.is_constant for operand in operands)
        super().__init__(
            shape, body.dtype, operands=operands, locations=locations, layout=layout, is_constant=is_constant
        )
        self.axes: Final = axes_for(self.shape)
        self.storage: Final = storage or (Storage.VIEW if self._is_free(nodes) else Storage.MEMORY)

    def _is_free(self, nodes: Sequence[Expr]) -> bool:
        body = self.body
        # That covers aranges and masks.
        is_formula = not self.reads and all(OPERATIONS[n.op].cost <= 4 for n in nodes if n.op in OPERATIONS)
        # Weights are widened in registers, which loses nothing and halves their traffic.
        is_widened = self.is_constant and body.op == "cast" and body.args[0].dtype.widened is body.dtype
        is_alias = self.reads == [body.args[0] if is_widened else body]
        return (is_alias or is_formula) and not self.reductions and len(nodes) <= _LARGEST_VIEW

    @property
    def is_view(self) -> bool:
        return self.storage is Storage.VIEW

    @property
    def is_laid_out(self) -> bool:
        return self.storage is Storage.LAID_OUT

    @property
    def is_encoded(self) -> bool:
        return self.body.op == "decoded"

    @property
    def is_further_result(self) -> bool:
        return self.body.op == "result"

    @property
    def targets(self) -> tuple[Tensor, ...]:
        """What is written when it is computed, as for a step."""
        return (self,)

    def at(self, indices: Sequence[Expr], mask: Expr = TRUE) -> Expr:
        """The formula of the element at `indices`."""
        body = scan_as_reduction(self.body) if self.body.op == "scan" else self.body
        value = masked(substitute(body, dict(zip(self.axes, indices, strict=True))), mask)
        return value if is_read(value) else select(mask, value, 0)

    def _known_element(self, indices: Sequence[Expr], mask: Expr) -> Expr | None:
        return self.at(indices, mask) if self.is_view else None

    def with_body(self, body: Expr) -> Compute:
        if body is self.body:
            return self
        return Compute(self.shape, body, self.locations, self.layout, Storage.MEMORY if self.is_view else self.storage)


def stored(
    shape: Sequence[Size], body: Expr, locations: Sequence[Location], layout: Sequence[int] | None = None
) -> Compute:
    """A tensor that is kept in memory even if it could be a view."""
    return Compute(shape, body, locations, layout, Storage.MEMORY)


def stored_formula(shape: Sequence[Size], formula: Callable[..., Expr]) -> Compute:
    return stored(shape, formula(*positions_for(shape)), ())


def copy_of(tensor: Tensor) -> Compute:
    """The same elements in row-major memory of their own, made afresh by each call."""
    return Compute(tensor.shape, tensor[positions_for(tensor.shape)], tensor.locations, storage=Storage.FRESH)


def further(owner: Tensor, number: int, like: Tensor) -> Compute:
    """A tensor that the dispatch of another stores; see `ir.expr.results`."""
    body = further_result(owner[[0] * owner.rank], number, like.dtype)
    return Compute(like.shape, body, like.locations, like.layout, Storage.FRESH)


def inlined(shape: Sequence[Size], body: Expr) -> Compute:
    """A tensor that is a view whatever its formula costs."""
    return Compute(shape, body, (), storage=Storage.VIEW)


def axes_for(shape: Sequence[Size]) -> tuple[Expr, ...]:
    return tuple(axis(f"i{position}", extent) for position, extent in enumerate(shape))


def positions_for(shape: Sequence[Size]) -> list[Expr]:
    """The indices that a body is written in: the axes, with 0 for those of extent 1."""
    return [ZERO if position.extent is ONE else position for position in axes_for(shape)]


def next_serial() -> int:
    """Above that of any tensor so far."""
    return next(_serials)


def planes(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [part for x in tensors for part in (x.operands if isinstance(x, Complex) else [x])]


def inputs_behind(tensors: Iterable[Tensor]) -> frozenset[str]:
    return frozenset(x.name for x in postorder(tensors, lambda x: x.operands) if isinstance(x, Input))
