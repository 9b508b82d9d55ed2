"""From a fused graph to dispatches: those of every call, and those that prepare the weights once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from tilecast.ir.expr import Expr
from tilecast.ir.graph import Compute, Graph, Location, Tensor
from tilecast.ir.nest import RESULT, LoopNest, nest_of, operand_pointer
from tilecast.kernels import cpu, gpu
from tilecast.kernels.base import Chooser, Kernel
from tilecast.kernels.gpu.sparsity import is_two_of_four
from tilecast.passes.naming import describe
from tilecast.runtime.arrays import Array
from tilecast.targets import Target
from tilecast.targets.cpu import Cpu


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
    def operands(self) -> list[Tensor]:
        return [tensor for pointer, tensor in self.tensors.items() if pointer is not RESULT]


def form_dispatches(
    graph: Graph, target: Target, host: Cpu, choose: Chooser, values_if_sparse: Callable[[Tensor], Array | None]
) -> tuple[list[Dispatch], list[Dispatch]]:
    """The dispatches that fold and pack constants on the `host`, and those that run on the `target`."""
    setup: list[Dispatch] = []
    main: list[Dispatch] = []
    kernels: dict[tuple[LoopNest, Target, Expr | None], Kernel] = {}
    packed: dict[tuple[object, ...], Tensor] = {}

    def kernel_for(nest: LoopNest, chip: Target, sparse: Expr | None = None) -> Kernel:
        if (key := (nest, chip, sparse)) not in kernels:
            kernels[key] = (
                cpu.choose_kernel(nest, chip, choose)
                if isinstance(chip, Cpu)
                else gpu.choose_kernel(nest, chip, choose, sparse)
            )
        return kernels[key]

    @cache
    def sparse_candidates(nest: LoopNest) -> list[tuple[Expr, list[Expr], Expr]]:
        return [] if isinstance(target, Cpu) else gpu.sparse_candidates(nest, target)

    def sparse_read(nest: LoopNest, tensors: Mapping[Expr, Tensor]) -> Expr | None:
        for read, others, depth in sparse_candidates(nest):
            if is_two_of_four(read, values_if_sparse(tensors[read.args[0]]), others, depth):
                return read
        return None

    def used(kernel: Kernel, tensors: Mapping[Expr, Tensor]) -> dict[Expr, Tensor]:
        return {pointer: tensors[pointer] for pointer in kernel.parameters if pointer in tensors}

    def pack(nest: LoopNest, tensors: Mapping[Expr, Tensor]) -> Tensor:
        kernel, result = kernel_for(nest, host), Tensor([nest.size], nest.value.dtype)
        key = nest, *(tensor for pointer, tensor in used(kernel, tensors).items() if pointer is not RESULT)
        if key not in packed:
            packed[key], result.is_constant = result, True
            setup.append(
                Dispatch(f"setup_{len(setup)}_pack", kernel, used(kernel, {**tensors, RESULT: result}), nest.size)
            )
        return packed[key]

    for tensor in graph.tensors:
        if not isinstance(tensor, Compute):
            continue
        tensors = {operand_pointer(n): operand for n, operand in enumerate(tensor.operands)} | {RESULT: tensor}
        nest = nest_of(tensor)
        sparse = sparse_read(nest, tensors)
        kernel = kernel_for(nest, host if tensor.is_constant else target, sparse)
        tensors |= {part.pointer: pack(part.nest, tensors) for part in kernel.packed}
        description = describe(tensor)
        if sparse is not None:
            description = replace(description, category="sparse_matmul")
        name = f"setup_{len(setup)}" if tensor.is_constant else f"main_dispatch_{len(main)}"
        dispatch = Dispatch(f"{name}_{description}", kernel, used(kernel, tensors), description.flops, tensor.locations)
        (setup if tensor.is_constant else main).append(dispatch)
    return setup, main
