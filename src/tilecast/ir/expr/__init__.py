"""One expression language for sizes, indices and values.

Expressions are immutable and interned, and their constructors (`index` and `scalar`) normalise, so
`a is b` is the test of equality: `(i + 1) * 4 - 4` *is* `4 * i`.

    op        args                        attr
    const                                 the value
    size                                  (name, least, greatest)    a dynamic dimension; see also `data_dependent_size`
    axis      extent                      name                       runs from 0 up to its extent
    lane      width                       name                       an axis that runs across a vector
    variable  its lane, if it has one     (name, is mutable)         a kernel's parameter or local
    poly      the monomials' factors      (coefficient, degree)s     see `index`
    element   *indices, mask              the tensor                 graph IR; 0 where the mask fails
    load      pointer, offset, mask                                  kernel IR; likewise
    reduce    *operands, *axes            (reducer, operand count)
    also      value, offset, other        the result's number        see `results`
    others    operands                                               see `scalar.OPERATIONS`
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
import zlib
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tilecast.support.dtypes import BOOL, INDEX, DType

if TYPE_CHECKING:
    from tilecast.ir.graph.tensors import Tensor

VARIABLES = frozenset({"size", "axis", "lane", "variable"})
_BINDERS = VARIABLES | {"reduce", "reduce_lanes", "rearrange", "words"}
UNBOUNDED = (-math.inf, math.inf)


class Expr:
    __slots__ = (
        "__weakref__",
        "args",
        "attr",
        "dtype",
        "free",
        "high",
        "low",
        "memo",
        "op",
        "order",
        "reads_memory",
        "terms",
        "volatile",
    )
    __match_args__ = ("op", "args")

    op: str
    dtype: DType
    args: tuple[Expr, ...]
    attr: Any
    free: frozenset[Expr]  # The variables that it depends on.
    low: float  # Inclusive bounds, known for indices only.
    high: float
    order: int  # A hash of the structure that every process agrees on, to sort terms by.
    terms: dict[tuple[Expr, ...], int] | None  # The polynomial that an index spells, once asked for.
    memo: dict[tuple[Any, ...], Any] | None  # To questions that `index` has asked about it.
    reads_memory: bool
    volatile: bool  # Whether it reads something that the kernel changes.

    @property
    def value(self) -> Any:
        """The value of a constant, and None for anything else."""
        return self.attr if self.op == "const" else None

    @property
    def extent(self) -> Expr:
        """Of an axis or a lane."""
        return self.args[0]

    @property
    def tensor(self) -> Tensor:
        """Of an `element`, as `indices` are."""
        tensor: Tensor = self.attr
        return tensor

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.args[:-1]

    @property
    def pointer(self) -> Expr:
        """Of a `load` or an `advance`, as `offset` is."""
        return self.args[0]

    @property
    def offset(self) -> Expr:
        return self.args[1]

    @property
    def mask(self) -> Expr:
        """Of an `element` or a `load`."""
        return self.args[-1]

    def __add__(self, other: Operand) -> Expr:
        return scalar.apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return scalar.apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return scalar.apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return scalar.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return scalar.apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return scalar.apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return scalar.apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return scalar.apply("div", other, self)

    def __floordiv__(self, other: Size) -> Expr:
        return scalar.apply("floordiv", self, other)

    def __mod__(self, other: Size) -> Expr:
        return scalar.apply("mod", self, other)

    def __neg__(self) -> Expr:
        return scalar.apply("neg", self)

    def __abs__(self) -> Expr:
        return scalar.apply("abs", self)

    def __and__(self, other: Operand) -> Expr:
        return scalar.apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return scalar.apply("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return scalar.apply("xor", self, other)

    def __invert__(self) -> Expr:
        return scalar.apply("not", self)

    def __lshift__(self, other: Size) -> Expr:
        return scalar.apply("shl", self, other)

    def __rshift__(self, other: Size) -> Expr:
        return scalar.apply("shr", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return scalar.apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return scalar.apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return scalar.apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return scalar.apply("le", other, self)

    def eq(self, other: Operand) -> Expr:
        return scalar.apply("eq", self, other)

    def ne(self, other: Operand) -> Expr:
        return ~self.eq(other)

    def to(self, dtype: DType) -> Expr:
        return scalar.cast(self, dtype)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; compare it with `is TRUE`")

    def __repr__(self) -> str:
        from tilecast.ir.expr.printing import show_expression

        return show_expression(self)


Size = Expr | int
Operand = Expr | float

# Weak, so that a finished compilation's expressions, and the weights that they refer to, are freed.
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()
_serials = itertools.count()
_NOTHING: frozenset[Expr] = frozenset()


def intern(
    op: str, dtype: DType, args: tuple[Expr, ...] = (), attr: Any = None, bounds: tuple[float, float] = UNBOUNDED
) -> Expr:
    """The one node with these fields. It does not normalise: that is for `index` and `scalar`."""
    # Floats are keyed by their spelling, which tells the two zeros apart and makes NaN equal itself.
    # Operands are keyed by address, or the table would keep a dead expression's operands alive.
    if type(attr) is float:
        spelling = attr.hex()
    elif op == "element":
        spelling = attr.serial
    else:
        spelling = attr
    key = (op, dtype, spelling, *map(id, args))
    node = _interned.get(key)
    if node is not None:
        return node
    free = _NOTHING
    reads_memory = op in ("element", "load")
    volatile = False
    orders = [_label_hash(op, spelling)]
    for arg in args:
        free = free if arg.free <= free else free | arg.free
        reads_memory = reads_memory or arg.reads_memory
        volatile = volatile or arg.volatile
        orders.append(arg.order)
    node = Expr()
    node.op = op
    node.dtype = dtype
    node.args = args
    node.attr = attr
    node.terms = None
    node.low, node.high = bounds
    node.memo = None
    node.reads_memory = reads_memory
    node.volatile = attr[1] if op == "variable" else volatile
    node.order = hash(tuple(orders))
    node.free = _with_bindings(node, free) if op in _BINDERS else free
    with _interning:
        return _interned.setdefault(key, node)


@lru_cache(4096, typed=True)
def _label_hash(op: str, spelling: Any) -> int:
    """Python's own hash of a string differs from process to process."""
    return zlib.crc32(f"{op} {spelling}".encode())


def _with_bindings(node: Expr, free: frozenset[Expr]) -> frozenset[Expr]:
    """The free variables of a node that is or binds one, given those of its args."""
    if node.op == "reduce":
        axes = node.args[node.attr[1] :]
        return free.difference(axes).union(*(bound.extent.free for bound in axes))
    if node.op not in VARIABLES:  # It changes the number of lanes. If it has any, they are its last arg.
        own = [last for last in node.args[-1:] if last.op == "lane"]
        return frozenset((*own, *(variable for variable in free if variable.op != "lane")))
    return frozenset((node, *node.args) if node.op == "variable" else (node,))


@lru_cache(4096)
def _index_constant(value: int) -> Expr:
    return intern("const", INDEX, (), value, (value, value))


def const(value: Any, dtype: DType = INDEX) -> Expr:
    """`value` as a constant, rounded or wrapped into `dtype`."""
    if dtype is INDEX:
        return _index_constant(int(value))
    if dtype is BOOL:
        return intern("const", BOOL, (), bool(value))
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return intern("const", dtype, (), float(dtype.numpy.type(float(value))))
    if dtype.is_complex:
        return intern(
            "complex", dtype, (const(complex(value).real, dtype.real), const(complex(value).imag, dtype.real))
        )
    if dtype.is_coded:  # What is kept is the code.
        return intern("const", dtype, (), int(np.asarray(float(value)).astype(dtype.numpy).view(np.uint8)))
    least = int(dtype.limits[0])
    return intern("const", dtype, (), (int(value) - least) % 2**dtype.bits + least)


def as_index(value: Size) -> Expr:
    return value if isinstance(value, Expr) else const(value)


def size(name: str, least: float = 0, greatest: float = math.inf) -> Expr:
    return intern("size", INDEX, (), (name, least, greatest), (least, greatest))


def data_dependent_size(name: str, least: float, greatest: float) -> Expr:
    """A size that a step of the host program assigns, such as a loop's counter or the count of a mask."""
    return intern("size", INDEX, (), (name, least, greatest, True), (least, greatest))


def is_data_dependent(*values: Expr) -> bool:
    return any(v.op == "size" and len(v.attr) > 3 for value in values for v in value.free)


def axis(name: str, extent: Size, op: str = "axis") -> Expr:
    extent = as_index(extent)
    return intern(op, INDEX, (extent,), name, (0, max(extent.high - 1, 0)))


def fresh_axis(extent: Size) -> Expr:
    """An axis unlike any other, so that substitution under a reduction can never capture it."""
    return axis(f"r{next(_serials)}'", extent)


def lane(width: int) -> Expr:
    return axis("lane", width, op="lane")


def variable(name: str, dtype: DType, lanes: Expr | None = None, mutable: bool = False) -> Expr:
    """A named value. For a pointer, `mutable` says that the memory behind it changes."""
    return intern("variable", dtype, () if lanes is None else (lanes,), (name, mutable))


def lane_of(*expressions: Expr) -> Expr | None:
    """The lane that makes any of these a vector."""
    return next((v for expression in expressions for v in expression.free if v.op == "lane"), None)


ZERO, ONE = const(0), const(1)
FALSE, TRUE = const(False, BOOL), const(True, BOOL)

from tilecast.ir.expr import scalar  # noqa: E402
