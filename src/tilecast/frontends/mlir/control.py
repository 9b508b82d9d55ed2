"""Calls, globals, branches and loops, in all dialects. Converters are called as described in `node`."""

from collections.abc import Sequence
from typing import Any

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.mlir.node import Node
from tilecast.frontends.mlir.syntax import Block, Number
from tilecast.frontends.mlir.values import conformed, size_in
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr, as_index, index
from tilecast.ir.graph.recording import current_recording, literally, require
from tilecast.ir.graph.tensors import State, Tensor
from tilecast.ops.control import Body
from tilecast.ops.structured import loop_over, switch
from tilecast.support.dtypes import I64

CONVERTERS = Converters()


@CONVERTERS.of("call", "func.call", "util.call", "stablehlo.composite")
def _call(node: Node, *arguments: Any) -> list[Any]:
    return node.evaluator.call(node.symbol("callee", "decomposition"), *arguments)


@CONVERTERS.of("util.global.address")
def _address(node: Node) -> str:
    return node.symbol("global")


@CONVERTERS.of(
    "util.global.load", "util.global.load.indirect", "ml_program.global_load", "ml_program.global_load_const"
)
def _load(node: Node, address: str | None = None) -> Tensor:
    stored = node.evaluator.global_named(address or node.symbol("global"))
    return current_recording().states.get(stored, stored) if isinstance(stored, State) else stored


@CONVERTERS.of("util.global.store", "util.global.store.indirect", "ml_program.global_store")
def _store(node: Node, value: Tensor, address: str | None = None) -> None:
    stored = node.evaluator.global_named(address or node.symbol("global"))
    if not isinstance(stored, State) or stored.dtype is not value.dtype:
        raise InputError(f"it needs a mutable global of type {value.dtype}")
    current_recording().states[stored] = conformed(value, stored.shape)


@CONVERTERS.of("cf.assert")
def _assert(node: Node, condition: Tensor) -> None:
    require(ops.truth(condition), literally(str(node.raw("msg", default=None) or node.unnamed(str)[0])))


def _given(node: Node, position: int, operands: Sequence[Any]) -> Body:
    """A branch. It may be missing, and may or may not declare the operands as its arguments."""
    blocks = (node.operation.regions[position:] or [[]])[0]
    return lambda: node.body(position)(*operands[: len(blocks[0].arguments)]) if blocks else []


@CONVERTERS.of("scf.if", "stablehlo.if", "tosa.cond_if")
def _if(node: Node, condition: Tensor, *operands: Any) -> list[Tensor]:
    return ops.branch(condition, _given(node, 0, operands), _given(node, 1, operands))


@CONVERTERS.of("stablehlo.case")
def _case(node: Node, chosen: Tensor) -> list[Tensor]:
    *cases, last = map(node.body, range(len(node.operation.regions)))
    return switch(chosen[()], list(enumerate(cases)), last)


@CONVERTERS.of("scf.index_switch")
def _index_switch(node: Node, chosen: Tensor) -> list[Tensor]:
    bodies = list(map(node.body, range(len(node.operation.regions))))
    numbers = node.ints("cases", default=node.unnamed(Number))
    default = bodies.pop(0 if "cases" in node.operation.attributes else -1)
    return switch(chosen[()], sorted(zip(numbers, bodies, strict=True), key=lambda case: case[0]), default)


def _varying(blocks: Sequence[Block], first: int = 0) -> list[int]:
    """The values that a body does not simply pass on. The others, such as weights, are not carried."""
    arguments = blocks[0].arguments[first:]
    results = blocks[-1].operations[-1].operands if blocks[-1].operations else []
    return [n for n, (old, new) in enumerate(zip(arguments, results, strict=True)) if old is not new]


@CONVERTERS.of("stablehlo.while", "tosa.while_loop")
def _while(node: Node, *initial: Any) -> list[Any]:
    return loop_over(
        initial, _varying(node.operation.regions[1]), lambda *values: node.body(0)(*values)[0], node.body(1)
    )


@CONVERTERS.of("scf.while")
def _before_and_after(node: Node, *initial: Any) -> list[Any]:
    before, after = node.body(0), node.body(1)
    return ops.loop(before(*initial), lambda goes_on, *_: goes_on, lambda _, *values: before(*after(*values)))[1:]


@CONVERTERS.of("scf.for")
def _for(node: Node, *operands: Any) -> list[Any]:
    start, stop, step = (as_index(size_in(x)) for x in operands[:3])
    require(step > 0, "a loop's step must be positive, but is {}", step)
    count = index.ceildiv(stop - start, step)

    def turn(number: Expr, *values: Any) -> list[Any]:
        return [number + 1, *node.body()(ops.full([], (start + number * step).to(I64), operands[0].dtype), *values)]

    if current_recording().inlines and count.value is not None and count.value <= 64:
        values = [as_index(0), *operands[3:]]
        for _ in range(count.value):
            values = turn(*values)
        return values[1:]
    varying = [0, *(n + 1 for n in _varying(node.operation.regions[0], 1))] if operands[3:] else [0]
    return loop_over([as_index(0), *operands[3:]], varying, lambda number, *_: number < count, turn)[1:]


CONVERTERS["scf.execute_region"] = lambda node: node.body()()
