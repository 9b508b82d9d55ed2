"""Checking a kernel's types and scopes, and that the chip has each of its effects."""

from functools import partial

from tilecast.errors import InternalError
from tilecast.ir.expr import Expr
from tilecast.ir.kernel import SHARED, Assign, Block, For, Function, If, Perform, Store, While, width_of
from tilecast.ir.kernel.effects import Effect
from tilecast.support.dtypes import BOOL, INDEX, POINTER, DType

_OF_GRAPHS = ("element", "reduce", "scan")


def _require(name: str, holds: object, fault: str) -> None:
    if not holds:
        raise InternalError(f"the kernel IR of {name} is malformed: {fault}")


def verify_operation(name: str, node: Expr) -> None:
    if node.op in _OF_GRAPHS:
        _require(name, False, f"it holds a graph's '{node.op}'")


def verify_function(function: Function, legal: tuple[type[Effect], ...]) -> None:
    require = partial(_require, function.name)

    def use(value: Expr, known: set[Expr], dtype: DType | None = None) -> None:
        unknown = [str(variable) for variable in value.free - known if variable.op != "lane"]
        require(not unknown, f"{min(unknown, default='')} is read outside its scope")
        require(dtype in (None, value.dtype), f"a value of type {value.dtype} stands where {dtype} must")

    def check(block: Block, outer: set[Expr]) -> None:
        known = set(outer)
        for statement in block:
            match statement:
                case Assign(target, value):
                    use(value, known, target.dtype)
                    require(width_of(value) in (0, width_of(target)), f"{target} is assigned another number of lanes")
                    known.add(target)
                case Store(pointer, offset, value, mask):
                    for operand, dtype in (pointer, POINTER), (offset, INDEX), (value, None), (mask, BOOL):
                        use(operand, known, dtype)
                case For(axis, count, body):
                    use(count, known, INDEX)
                    check(body, known | {axis})
                case If(condition, body) | While(condition, body):
                    use(condition, known, BOOL)
                    require(not width_of(condition), "a branch depends on a vector")
                    check(body, known)
                case Perform(effect, results):
                    require(isinstance(effect, legal), f"this chip has no {type(effect).__name__}")
                    for operand in effect.operands:
                        use(operand, known)
                    known.update(results)

    check(function.body, {SHARED, *function.parameters})
