"""Text for kernels, for people to read."""

from tilecast.ir import kernel
from tilecast.ir.expr import TRUE
from tilecast.ir.expr.printing import show_axes


def _show_block(block: kernel.Block) -> list[str]:
    lines = []
    for statement in block:
        match statement:
            case kernel.Assign(target, value):
                lines.append(f"{target} = {value}")
            case kernel.Store(pointer, offset, value, mask):
                lines.append(f"{pointer}[{offset}{'' if mask is TRUE else f' if {mask}'}] = {value}")
            case kernel.Perform(effect, results):
                lines.append(f"{', '.join(map(str, results))} = {effect}" if results else str(effect))
            case kernel.For(axis):
                lines.append(f"for {show_axes([axis])}:")
            case kernel.While(condition):
                lines.append(f"while {condition}:")
            case kernel.If(condition):
                lines.append(f"if {condition}:")
        if isinstance(statement, kernel.For | kernel.While | kernel.If):
            lines += ["  " + line for line in _show_block(statement.body)]
    return lines


def show_function(function: kernel.Function) -> str:
    head = f"function {function.name}({', '.join(map(str, function.parameters))}):"
    return "\n  ".join([head, *_show_block(function.body)]) + "\n"
