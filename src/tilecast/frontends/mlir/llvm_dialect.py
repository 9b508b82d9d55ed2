"""The short forms of the `llvm` dialect's operations that surround a matrix instruction."""

from tilecast.frontends.mlir import nvvm
from tilecast.frontends.mlir.parser import Parser, ShortForms, require_types
from tilecast.frontends.mlir.syntax import Number, Operation, Type


def _function(parser: Parser, operation: Operation) -> None:
    while not parser.accept("@"):
        parser.name()  # Its linkage and calling convention.
    name = parser.name()
    arguments = parser.listed("(", ")", parser.argument)
    results = parser.types() if parser.accept("->") else []
    declared = Type("->", tuple(each for _, _, each in arguments), results=tuple(results))
    operation.attributes = {"sym_name": name, "function_type": declared}
    if parser.accept("attributes"):
        operation.attributes |= parser.dictionary()
    operation.regions = [parser.region(arguments)]


def _constant(parser: Parser, operation: Operation) -> None:
    parser.expect("(")
    operation.attributes["value"] = parser.attribute()
    parser.expect(")")
    parser.optional_dictionary()
    parser.expect(":")
    operation.returns(parser.type())


def member(operation: Operation) -> tuple[int, Type]:
    """What `llvm.extractvalue` extracts."""
    whole = operation.operands[0].type if len(operation.operands) == 1 else Type("nothing")
    match operation.attributes.get("position"):
        case [Number(int(position))] if whole.name == "!llvm.struct" and 0 <= position < len(whole.members):
            return position, whole.members[position]
    raise operation.place.error(f"the position must be that of a member of {whole}")


def _extract(parser: Parser, operation: Operation) -> None:
    operation.operands = [parser.value()]
    operation.attributes = {"position": parser.listed("[", "]", parser.attribute)} | parser.optional_dictionary()
    parser.expect(":")
    require_types(operation, operation.operands, [parser.type()])
    operation.returns(member(operation)[1])


def _return(parser: Parser, operation: Operation) -> None:
    if parser.sees("%"):
        operation.operands = [parser.value()]
        parser.expect(":")
        require_types(operation, operation.operands, [parser.type()])


SHORT_FORMS: ShortForms = {
    "llvm.func": _function,
    "llvm.mlir.constant": _constant,
    "llvm.extractvalue": _extract,
    "llvm.return": _return,
    nvvm.NAME: nvvm.short_form,
}
