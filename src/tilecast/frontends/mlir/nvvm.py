"""The operation `nvvm.mma.sp.sync`: its two short forms, and finding the one instruction that it stands for."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilecast.frontends.mlir.parser import Parser, require_types, signature
from tilecast.frontends.mlir.syntax import Keyword, Number, Operation, Type, Value
from tilecast.targets.gpu import Gpu
from tilecast.targets.sparse_mma import VARIANTS, SparseMma

NAME = "nvvm.mma.sp.sync"
_GROUPS = ("A", "B", "C", "sparseMetadata", "selector")
# The newer spelling, and the older one, which the generic form has kept.
_ATTRIBUTES = {
    "shape": "shape",
    "multiplicand_a_ptx_type": "multiplicandAPtxType",
    "multiplicand_b_ptx_type": "multiplicandBPtxType",
    "int_overflow": "intOverflowBehavior",
    "ordered_metadata": "orderedMetadata",
    "kind": "kind",
}
_I32 = Type("i32")
_HALVES = Type("vector", (Type("f16"),), (2,))
_TOTALS = {"f16": _HALVES, "f32": Type("f32"), "s32": _I32}


def short_form(parser: Parser, operation: Operation) -> None:
    groups = []
    for label in _GROUPS:
        parser.expect(label)
        groups.append(parser.listed("[", "]", parser.value))
    entries = [] if parser.sees("{") or parser.sees(":") else parser.separated(parser.entry)
    if unknown := [name for name, _ in entries if name not in _ATTRIBUTES]:
        raise operation.place.error(f"'{unknown[0]}' is unknown; the known ones are {', '.join(_ATTRIBUTES)}")
    operation.attributes = {_ATTRIBUTES[name]: value for name, value in entries} | parser.optional_dictionary()
    operation.attributes["operandSegmentSizes"] = [Number(len(group), _I32) for group in groups]
    operation.operands = [value for group in groups for value in group]
    declared = signature(parser)
    if len(declared.members) != 3:
        raise operation.place.error("the signature must have one type each for A, B and C")
    for group, register in zip(groups, declared.members, strict=False):
        require_types(operation, group, [register] * len(group))
    operation.returns(*declared.results)


@dataclass(frozen=True)
class SparseProduct:
    variant: SparseMma
    registers: Sequence[Value]  # A, B, C and the metadata.
    selector: int


def _word(operation: Operation, name: str) -> str | None:
    """The value of an attribute such as `s8` or `#nvvm.mma_type<s8>`."""
    value = operation.attributes.get(name)
    if value is not None and not isinstance(value, Keyword | Type):
        raise operation.place.error(f"{name} must be a keyword")
    if isinstance(value, Keyword):
        return value.body or value.name
    if value:
        return value.name
    return None


def _groups(operation: Operation) -> list[list[Value]]:
    sizes = operation.attributes.get("operandSegmentSizes")
    counts = [each.value if isinstance(each, Number) else -1 for each in sizes] if isinstance(sizes, list) else []
    is_whole = all(isinstance(count, int) and count > 0 for count in counts)
    if counts[3:] != [1, 1] or not is_whole or sum(counts) != len(operation.operands):
        raise operation.place.error("it takes registers for A, B and C, then one of metadata and one selector")
    remaining = iter(operation.operands)
    return [[next(remaining) for _ in range(int(count))] for count in counts]


def _variant(operation: Operation, a: Value, b: Value, c: Value) -> SparseMma:
    """Narrow the table down one property at a time, so that an error can say what would have fitted."""
    shape = _word(operation, "shape")
    fitting = VARIANTS
    chosen = ["mma.sp"]
    sizes = re.fullmatch(r"m\s*=\s*(\d+)\s*,\s*n\s*=\s*(\d+)\s*,\s*k\s*=\s*(\d+)", shape or "")
    if sizes is None:
        raise operation.place.error("it needs a shape, such as <m = 16, n = 8, k = 32>")

    def narrow(what: str, wanted: Any, of: Callable[[SparseMma], Any]) -> None:
        nonlocal fitting
        if wanted not in (offered := dict.fromkeys(map(of, fitting))):
            found = "is not given" if wanted is None else f"is {wanted}"
            choices = " or ".join("absent" if each is None else str(each) for each in offered)
            raise operation.place.error(f"{what} {found}, but for {', '.join(chosen)} it must be {choices}")
        fitting = tuple(variant for variant in fitting if of(variant) == wanted)
        if wanted is not None and len(offered) > 1:
            chosen.append(f"{what} {wanted}")

    for name, register, of in (("A", a, lambda v: v.a), ("B", b, lambda v: v.b)):
        implied = "f16" if register.type == _HALVES else None
        narrow(f"{name}'s type", _word(operation, f"multiplicand{name}PtxType") or implied, of)
    narrow("the shape", "m{}n{}k{}".format(*sizes.groups()), lambda v: f"m16n8k{v.k}")
    narrow("the kind", _word(operation, "kind"), lambda v: v.kind or None)
    narrow("C's type", c.type, lambda v: _TOTALS[v.total])
    order = "ordered" if operation.attributes.get("orderedMetadata") else "unordered"
    narrow("the metadata", order, lambda v: "ordered" if v.is_ordered else "unordered")
    overflow = _word(operation, "intOverflowBehavior")
    is_integer = fitting[0].total == "s32"
    wanted = None if overflow == "wrapped" and not is_integer else overflow
    narrow("the overflow behaviour", wanted, lambda v: ("wrapped", "satfinite")[v.saturates] if is_integer else None)
    return fitting[0]


def verified(operation: Operation, gpu: Gpu) -> SparseProduct:
    a, b, c, metadata, (selector,) = _groups(operation)
    variant = _variant(operation, a[0], b[0], c[0])
    error = operation.place.error
    operands = [_HALVES if variant.a == "f16" else _I32] * variant.operand_registers
    totals = [_TOTALS[variant.total]] * variant.total_registers
    for name, group, wanted in zip(
        _GROUPS, (a, b, c, metadata, [selector]), (operands, operands, totals, [_I32], [_I32]), strict=True
    ):
        if [value.type for value in group] != wanted:
            found = ", ".join(str(value.type) for value in group)
            raise error(f"{name} must be {len(wanted)} of {wanted[0]} for {variant.opcode}, but is ({found})")
    if [result.type for result in operation.results] != [result_type := Type("!llvm.struct", tuple(totals))]:
        raise error(f"the result must be {result_type}, as C is")
    source = selector.source
    number = source.attributes.get("value") if source and source.name == "llvm.mlir.constant" else None
    if not isinstance(number, Number):
        raise error("the selector must be a constant")
    if number.value not in variant.selectors:
        choices = " or ".join(map(str, variant.selectors))
        raise error(f"the selector is {number.value}, but must be {choices} for {variant.opcode}")
    if not variant.runs_on(gpu.name):
        raise error(f"{variant.opcode} needs {variant.least_chip}, but the target is {gpu.name}")
    return SparseProduct(variant, [*a, *b, *c, *metadata], int(number.value))
