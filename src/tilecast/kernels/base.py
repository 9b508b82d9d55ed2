"""What every kernel has in common: its schedule, its packed constants and its parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, axis, index, is_data_dependent, variable
from tilecast.ir.expr.patterns import axes_in
from tilecast.ir.expr.rewrite import estimate, find, substitute
from tilecast.ir.expr.scalar import load
from tilecast.ir.graph.steps import Requirement
from tilecast.ir.kernel import Function
from tilecast.ir.nest import LoopNest, extents, stride_of, typical_stride
from tilecast.support.dtypes import POINTER
from tilecast.targets import Target

LARGEST_REPACKED = 2**24  # Elements. Overlapping reads could make a copy far larger than its source.


@dataclass(frozen=True)
class Packed:
    """A constant operand, rearranged at compile time into the order in which the kernel reads it."""

    pointer: Expr
    nest: LoopNest  # Computes it from the original operands.


def _choosers(value: Expr) -> set[Expr]:
    """The data-dependent sizes that pick a constant's slice, such as a layer or an expert. All can be packed."""

    def picks_slice(size: Expr, read: Expr) -> bool:
        step = stride_of(read, size)
        return step is not None and (step is ZERO or index.within(read.offset - step * size, step))

    bounded = (v for v in value.free if is_data_dependent(v) and v.low >= 0 and v.high < LARGEST_REPACKED)
    return {size for size in bounded if all(picks_slice(size, read) for read in find(value, "load"))}


class Kernel(ABC):
    """Runs a loop nest as independent tasks.

    Constructing one analyses the nest. If it has a choice of schedules it lists them, and must then `adopt` one.
    After that `function` emits it.
    """

    schedule: Any  # A small dataclass of plain values.
    tasks: Expr
    reasons: list[str]  # The first says why the schedule is the default.
    candidates: Sequence[Any] = ()  # The default schedule, then others that a tuner may try.

    def __init__(self, nest: LoopNest, target: Target) -> None:
        self.nest = nest
        self.target = target
        self.packed: list[Packed] = []

    @abstractmethod
    def function(self, name: str) -> Function: ...

    def adopt(self, schedule: Any) -> None:
        self.schedule = schedule

    def requirements(self) -> list[Requirement]:
        """What its code takes for granted of the dynamic sizes."""
        return []

    def feasible_schedules(self) -> Iterable[Any]:
        """The candidates, and any that rank below them. A tuning file may name one that used to rank higher."""
        return self.candidates

    @property
    def key(self) -> str:
        """Everything that the generated code depends on, so that a cache can be asked before generating it."""
        return f"{self.nest} {self.nest.value.order} {[p.attr for p in self.parameters]} {self.schedule} {self.target}"

    @property
    def tuned_value(self) -> Expr:
        """The nest's value, without what its entry in a tuning file does not depend on."""
        return self.nest.value

    @property
    def explanation(self) -> list[str]:
        is_tuned = self.candidates and self.schedule != self.candidates[0]
        measured = "`tilecast tune` measured this schedule to be faster than the default"
        return [measured, *self.reasons[1:]] if is_tuned else self.reasons

    def is_packable(self, value: Expr) -> bool:
        """Whether `value` reads only constants, along axes of static extent."""
        pointers = {v for v in value.free if v.dtype is POINTER}
        static = (v.op == "axis" and v.extent.op == "const" for v in value.free - pointers - _choosers(value))
        return pointers <= self.nest.constants - self.nest.laid_out and all(static)

    def pack(self, value: Expr, axes: Sequence[Expr]) -> Expr:
        """Have `value` stored at compile time for every point of `axes`, and return the load that finds it."""
        slices = {size: axis(size.attr[0], int(size.high) + 1) for size in sorted(_choosers(value), key=str)}
        nest = LoopNest((*slices.values(), *axes), substitute(value, slices))
        self.packed.append(Packed(variable(f"packed{len(self.packed)}", POINTER), nest))
        return load(
            self.packed[-1].pointer, substitute(nest.offset, {a: size for size, a in slices.items()}), value.dtype
        )

    def is_worth_packing(self, read: Expr) -> bool:
        is_plain = read.mask is TRUE and all(stride_of(read, a) is not None for a in axes_in(read))
        return (
            is_plain
            and self.is_packable(read)
            and estimate(index.product(extents(list(axes_in(read))))) <= LARGEST_REPACKED
        )

    def with_packed_constants(self, value: Expr, along: Expr) -> Expr:
        """`value`, reading constants that are strided along an axis from copies in which they are contiguous."""
        packed = {}
        for read in find(value, "load"):
            if stride_of(read, along) not in (ZERO, ONE) and self.is_worth_packing(read):
                others = sorted(axes_in(read) - {along}, key=lambda a: (-typical_stride(read, a), a.attr))
                packed[read] = self.pack(read, [*others, along])
        return substitute(value, packed)

    def values(self) -> Sequence[Expr]:
        """Expressions that between them mention every operand that the kernel reads."""
        return [self.nest.value]

    @cached_property
    def parameters(self) -> list[Expr]:
        """The pointers and sizes that it takes."""
        parts = (*self.values(), *extents(self.nest.axes), self.tasks)
        used = {v for part in parts for v in part.free if v.op == "size" or v.dtype is POINTER}
        return [*sorted(used, key=lambda v: (v.op, v.attr)), *self.nest.results]


Chooser = Callable[[Kernel], Any]  # Picks one of a kernel's candidates.
