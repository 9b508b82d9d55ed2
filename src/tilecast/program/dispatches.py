"""From fused graphs to dispatches: those of every call, and those that prepare the weights once."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from tilecast.ir.expr import Expr, is_data_dependent
from tilecast.ir.graph import Compute, Constant, Graph, Location, Tensor, literally
from tilecast.ir.graph.steps import Requirement, Step
from tilecast.ir.nest import RESULT, LoopNest, nest_of, operand_pointer
from tilecast.kernels import cpu, gpu
from tilecast.kernels.base import Chooser, Kernel
from tilecast.kernels.gpu.base import LARGEST_NARROW_INDEX, GpuKernel
from tilecast.kernels.gpu.sparsity import is_two_of_four, stays_two_of_four
from tilecast.passes.naming import describe
from tilecast.program.timeline import timeline_of
from tilecast.runtime.arrays import Array
from tilecast.targets import Target
from tilecast.targets.cpu import Cpu

_TOO_LARGE = f"with dynamic dimensions on a GPU, a tensor may have {LARGEST_NARROW_INDEX} elements, but one has {{}}"


@dataclass(frozen=True, eq=False)
class Dispatch:
    name: str
    kernel: Kernel
    tensors: Mapping[Expr, Tensor]  # What each of the kernel's pointers points to.
    flops: Expr
    locations: Sequence[Location] = ()

    @property
    def result(self) -> Tensor:
        return self.tensors[RESULT]

    @property
    def targets(self) -> list[Tensor]:
        return [self.result]

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for pointer, tensor in self.tensors.items() if pointer is not RESULT]


@dataclass(frozen=True)
class Routine:
    """One entry function, ready to be built."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    actions: Sequence[Dispatch | Step]
    homes: Mapping[Tensor, Tensor] = field(default_factory=dict)  # As in `Timeline`.

    @property
    def operands(self) -> list[Tensor]:
        return [x for action in self.actions for x in action.operands]

    @property
    def dispatches(self) -> list[Dispatch]:
        return [action for action in self.actions if isinstance(action, Dispatch)]


class Dispatcher:
    """Serves all the functions of a module, so that they share kernels, folded constants and packed weights."""

    def __init__(
        self, target: Target, host: Cpu, choose: Chooser, values_if_sparse: Callable[[Tensor], Array | None]
    ) -> None:
        self._setup: list[Dispatch | Step] = []
        self._target = target
        self._host = host
        self._values_if_sparse = values_if_sparse
        self._kernel = cache(partial(_choose_kernel, choose))
        self._sparse_candidates = cache(
            lambda nest: [] if isinstance(target, Cpu) else gpu.sparse_candidates(nest, target)
        )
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
            else:
                dispatch = self._dispatch(f"{prefix}_dispatch_{count}", event, event in timeline.homes)
                for limit in (isinstance(dispatch.kernel, GpuKernel) and dispatch.kernel.index_limits) or ():
                    check = Requirement(limit <= LARGEST_NARROW_INDEX, (limit,), message=_TOO_LARGE)
                    if is_data_dependent(limit):
                        actions.append(check)
                    else:
                        limits[limit] = check
                actions.append(dispatch)
                count += 1
        return Routine(graph.inputs, graph.outputs, [*actions, *limits.values()], timeline.homes)

    def _fold(self, tensor: Compute, is_shared: bool) -> None:
        key = nest_of(tensor), *map(self.stored_as, tensor.operands)
        if is_shared and key in self._constants:
            self._folded[tensor] = self._constants[key]
        else:
            self._constants[key] = tensor
            self._setup.append(self._dispatch(f"setup_{len(self._setup)}", tensor))

    def _dispatch(self, name: str, tensor: Compute, is_in_place: bool = False) -> Dispatch:
        tensors = {operand_pointer(n): self.stored_as(x) for n, x in enumerate(tensor.operands)} | {RESULT: tensor}
        nest = replace(nest_of(tensor), is_in_place=is_in_place)
        sparse = None if tensor.is_constant else self._sparse_read(nest, tensors)
        kernel = self._kernel(nest, self._host if tensor.is_constant else self._target, sparse)
        tensors |= {part.pointer: self._pack(part.nest, tensors) for part in kernel.packed}
        description = describe(tensor)
        if sparse is not None:
            description = replace(description, category="sparse_matmul")
        return Dispatch(f"{name}_{description}", kernel, _used(kernel, tensors), description.flops, tensor.locations)

    def _sparse_read(self, nest: LoopNest, tensors: Mapping[Expr, Tensor]) -> Expr | None:
        for read, others, depth in self._sparse_candidates(nest):
            if is_two_of_four(read, self._values_if_sparse(weights := tensors[read.args[0]]), others, depth):
                for name in [x.names[0] for x in Graph((), (weights,)).tensors if isinstance(x, Constant) and x.names][
                    :1
                ]:
                    message = (
                        f"the parameter '{literally(name)}' must be 2:4 sparse, as it was when the module was compiled"
                    )
                    self._setup.append(Requirement(stays_two_of_four(read, weights, others, depth), message=message))
                return read
        return None

    def _pack(self, nest: LoopNest, tensors: Mapping[Expr, Tensor]) -> Tensor:
        kernel = self._kernel(nest, self._host, None)
        result = Tensor([nest.size], nest.value.dtype)
        key = nest, *(tensor for pointer, tensor in _used(kernel, tensors).items() if pointer is not RESULT)
        if key not in self._constants:
            self._constants[key] = result
            result.is_constant = True
            used = _used(kernel, {**tensors, RESULT: result})
            self._setup.append(Dispatch(f"setup_{len(self._setup)}_pack", kernel, used, nest.size))
        return self._constants[key]


def _choose_kernel(choose: Chooser, nest: LoopNest, chip: Target, sparse: Expr | None) -> Kernel:
    return (
        cpu.choose_kernel(nest, chip, choose)
        if isinstance(chip, Cpu)
        else gpu.choose_kernel(nest, chip, choose, sparse)
    )


def _used(kernel: Kernel, tensors: Mapping[Expr, Tensor]) -> dict[Expr, Tensor]:
    return {pointer: tensors[pointer] for pointer in kernel.parameters if pointer in tensors}
