"""From fused graphs to dispatches: those of every call, and those that prepare the weights once."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from tilecast.ir.expr import Expr, is_data_dependent
from tilecast.ir.expr.results import result_pointer
from tilecast.ir.graph import Graph
from tilecast.ir.graph.recording import literally
from tilecast.ir.graph.steps import Requirement, Step
from tilecast.ir.graph.tensors import Compute, Constant, Location, Tensor
from tilecast.ir.nest import RESULT, LoopNest, nest_of, operand_pointer
from tilecast.kernels.base import Chooser, Kernel
from tilecast.kernels.cpu import match_kernel
from tilecast.kernels.gpu.sparsity import is_two_of_four, stays_two_of_four
from tilecast.passes.naming import describe
from tilecast.program.backend import Backend
from tilecast.program.generalising import generalised
from tilecast.program.timeline import timeline_of
from tilecast.runtime.arrays import Array
from tilecast.targets.cpu import Cpu

MOST_SPECIAL_KERNELS = 32  # After so many, nests are generalised.


@dataclass(frozen=True, eq=False)
class Dispatch:
    name: str
    kernel: Kernel
    tensors: Mapping[Expr, Tensor]  # What each of the kernel's pointers points to.
    flops: Expr
    locations: Sequence[Location] = ()
    declined: Sequence[str] = ()  # Why passes left its operations out of a faster form.
    meanings: Mapping[Expr, Expr] = field(default_factory=dict)  # Of the kernel's sizes, if it is a general one.

    @property
    def result(self) -> Tensor:
        return self.tensors[RESULT]

    @property
    def targets(self) -> list[Tensor]:
        return [self.tensors[pointer] for pointer in self.kernel.nest.results]

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for pointer, tensor in self.tensors.items() if pointer not in self.kernel.nest.results]


@dataclass(frozen=True)
class Routine:
    """One entry function, ready to be built."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    actions: Sequence[Dispatch | Step]
    homes: Mapping[Tensor, Tensor] = field(default_factory=dict)  # As in `Timeline`.
    lent: Mapping[Tensor, Tensor] = field(default_factory=dict)

    @property
    def operands(self) -> list[Tensor]:
        return [x for action in self.actions for x in action.operands]

    @property
    def dispatches(self) -> list[Dispatch]:
        return [action for action in self.actions if isinstance(action, Dispatch)]


class Dispatcher:
    """Serves all the functions of a module, so that they share kernels, folded constants and packed weights."""

    def __init__(
        self, backend: Backend, host: Cpu, choose: Chooser, values_if_sparse: Callable[[Tensor], Array | None]
    ) -> None:
        self._setup: list[Dispatch | Step] = []
        self._values_if_sparse = values_if_sparse
        self._host_kernel = cache(lambda nest: _scheduled(match_kernel(nest, host), choose))
        self._kernel = cache(lambda nest, sparse: _scheduled(backend.match(nest, sparse), choose))
        self._sparse_candidates = cache(backend.sparse_candidates)
        self._generalises = backend.generalises
        self._special: set[LoopNest] = set()
        self._constants: dict[tuple[object, ...], Tensor] = {}
        self._folded: dict[Tensor, Tensor] = {}

    @property
    def setup(self) -> Routine:
        """What folds and packs constants, on the host."""
        return Routine((), (), self._setup)

    def stored_as(self, tensor: Tensor) -> Tensor:
        return self._folded.get(tensor, tensor)

    def routine(self, function: str, graph: Graph) -> Routine:
        timeline = timeline_of(graph)
        prefix = re.sub(r"^(?=\d)|\W", "_", function, flags=re.ASCII)
        actions: list[Dispatch | Step] = []
        limits: dict[Expr, Step] = {}
        count = 0
        checked = {x for step in graph.steps for x in step.operands}
        for event in timeline.events:
            if isinstance(event, Step):
                actions.append(event)
            elif event.is_constant:
                self._fold(event, is_shared=event not in checked)
            elif not event.is_further_result:
                name = f"{prefix}_dispatch_{count}"
                further = graph.further_results(event)
                dispatch = self._dispatch(name, event, event in timeline.homes, further, timeline.lent.get(event))
                for check in dispatch.kernel.requirements():
                    if is_data_dependent(*check.values):
                        actions.append(check)
                    else:
                        limits[check.values[0]] = check
                declined = (why for place, why in graph.declined if place in dispatch.locations)
                actions.append(replace(dispatch, declined=[*dispatch.declined, *dict.fromkeys(declined)]))
                count += 1
        return Routine(graph.inputs, graph.outputs, [*actions, *limits.values()], timeline.homes, timeline.lent)

    def _fold(self, tensor: Compute, is_shared: bool) -> None:
        key = nest_of(tensor), *map(self.stored_as, tensor.operands)
        if is_shared and key in self._constants:
            self._folded[tensor] = self._constants[key]
        else:
            self._constants[key] = tensor
            self._setup.append(self._dispatch(f"setup_{len(self._setup)}", tensor))

    def _dispatch(
        self,
        name: str,
        tensor: Compute,
        is_in_place: bool = False,
        further: Sequence[Compute] = (),
        lender: Tensor | None = None,
    ) -> Dispatch:
        tensors = {operand_pointer(n): self.stored_as(x) for n, x in enumerate(tensor.operands)} | {RESULT: tensor}
        tensors |= {result_pointer(x.body.attr): x for x in further}
        nest = replace(nest_of(tensor), is_in_place=is_in_place)
        if lender is not None:
            has_its_memory = operand_pointer(tensor.operands.index(lender)).eq(RESULT)
            nest = replace(nest, in_place_if=has_its_memory & lender.size.eq(tensor.size))
        meanings: dict[Expr, Expr] = {}
        if len(self._special) < MOST_SPECIAL_KERNELS and not tensor.is_constant:
            self._special.add(nest)
        elif self._generalises and not tensor.is_constant and nest not in self._special:
            nest, meanings = generalised(nest)
        declined: list[str] = []
        sparse = None if tensor.is_constant else self._sparse_read(nest, tensors, declined)
        kernel = self._host_kernel(nest) if tensor.is_constant else self._kernel(nest, sparse)
        tensors |= {part.pointer: self._pack(part.nest, tensors) for part in kernel.packed}
        description = describe(tensor)
        if sparse is not None:
            description = replace(description, category="sparse_matmul")
        used = _used(kernel, tensors)
        return Dispatch(f"{name}_{description}", kernel, used, description.flops, tensor.locations, declined, meanings)

    def _sparse_read(self, nest: LoopNest, tensors: Mapping[Expr, Tensor], declined: list[str]) -> Expr | None:
        for read, others, depth in self._sparse_candidates(nest):
            weights = tensors[read.pointer]
            values = self._values_if_sparse(weights)
            if is_two_of_four(read, values, others, depth):
                names = (x.names[0] for x in Graph((), (weights,)).tensors if isinstance(x, Constant) and x.names)
                if name := next(names, None):  # Other parameters may take its place.
                    message = (
                        f"the parameter '{literally(name)}' must be 2:4 sparse, as it was when the module was compiled"
                    )
                    self._setup.append(Requirement(stays_two_of_four(read, weights, others, depth), message=message))
                return read
            if values is not None:
                declined.append("no 2:4: many weights are 0, but not two of each four along the sum")
        return None

    def _pack(self, nest: LoopNest, tensors: Mapping[Expr, Tensor]) -> Tensor:
        kernel = self._host_kernel(nest)
        result = Tensor([nest.size], nest.value.dtype, is_constant=True)
        key = nest, *(tensor for pointer, tensor in _used(kernel, tensors).items() if pointer is not RESULT)
        if key not in self._constants:
            self._constants[key] = result
            used = _used(kernel, {**tensors, RESULT: result})
            self._setup.append(Dispatch(f"setup_{len(self._setup)}_pack", kernel, used, nest.size))
        return self._constants[key]


def _scheduled(kernel: Kernel, choose: Chooser) -> Kernel:
    if kernel.candidates:
        kernel.adopt(choose(kernel))
    return kernel


def _used(kernel: Kernel, tensors: Mapping[Expr, Tensor]) -> dict[Expr, Tensor]:
    return {pointer: tensors[pointer] for pointer in kernel.parameters if pointer in tensors}
