"""Translating `llvm.func`s that hold NVVM's sparse matrix instructions into LLVM IR, and on into PTX."""

import re

import numpy as np

from tilecast.codegen.llvm import nvptx, workers
from tilecast.codegen.llvm.text import Value, Writer
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.mlir import llvm_dialect, nvvm, syntax
from tilecast.frontends.mlir.parser import parse_file
from tilecast.frontends.mlir.syntax import Keyword, Number, Operation, Type
from tilecast.support.dtypes import BY_NAME
from tilecast.support.files import PathLike
from tilecast.targets import find_target
from tilecast.targets.gpu import GPUS, Gpu

_SCALARS = {"f16": "half", "bf16": "bfloat", "f32": "float", "f64": "double", "!llvm.ptr": "ptr"}
_SCALARS |= {f"i{bits}": f"i{bits}" for bits in (1, 8, 16, 32, 64)}
_MOST_LANES = 64
_PTX_NAME = re.compile(r"[A-Za-z][\w$]*|[_$][\w$]+", re.A)


def translate(path: PathLike, target: str, as_ptx: bool) -> str:
    gpu = GPUS.get(find_target(target).name)
    if gpu is None or not gpu.has("mma"):
        raise InputError(f"the target must be one of NVIDIA's GPUs, such as sm_90a, but is {target!r}")
    lines = [f'target triple = "{nvptx.TRIPLE}"']
    names = set()
    for function in parse_file(path, llvm_dialect.SHORT_FORMS):
        name = function.attributes.get("sym_name")
        if function.name != "llvm.func" or not isinstance(name, str):
            raise function.place.error("only an llvm.func with a name can be translated", UnsupportedError)
        if name in names or not name or name.startswith("llvm.") or "\0" in name:
            raise function.place.error(f"the name {name!r} is taken, or cannot be a function's")
        if as_ptx and not _PTX_NAME.fullmatch(name):
            raise function.place.error(f"PTX does not allow the name {name!r}: use letters, digits and _")
        names.add(name)
        lines += ["", *_Function(function, gpu).lines(name)]
    text = "\n".join(lines) + "\n"
    return workers.translate(text, nvptx.machine(gpu), as_assembly=True).result().decode() if as_ptx else text


def _llvm_type(operation: Operation, declared: Type) -> str:
    if declared.name == "!llvm.struct" and declared.members:
        return "{" + ", ".join(_llvm_type(operation, member) for member in declared.members) + "}"
    is_flat = len(declared.shape) == 1 and 0 < (declared.shape[0] or 0) <= _MOST_LANES
    if declared.name == "vector" and is_flat and declared.members[0].name in _SCALARS:
        return f"<{declared.shape[0]} x {_SCALARS[declared.members[0].name]}>"
    if declared.name not in _SCALARS:
        raise operation.place.error(f"the type {declared} is not supported", UnsupportedError)
    return _SCALARS[declared.name]


def _literal(operation: Operation, number: object, declared: Type) -> str:
    if re.fullmatch(r"i\d+", declared.name) and isinstance(number, int):
        return str(number % 2 ** int(declared.name[1:]))
    if declared.name not in BY_NAME or not BY_NAME[declared.name].is_float or not isinstance(number, int | float):
        raise operation.place.error(f"the value does not suit the type {declared}")
    dtype = BY_NAME[declared.name]
    with np.errstate(over="ignore"):  # An integer spells a float's bits.
        bits = (
            number % 2**dtype.bits if isinstance(number, int) else np.array(number, dtype.numpy).view(f"u{dtype.bytes}")
        )
    return f"bitcast (i{dtype.bits} {bits} to {_SCALARS[declared.name]})"


def _constant(operation: Operation, declared: Type) -> str:
    match operation.attributes.get("value"):
        case Number(number) | bool(number):
            return _literal(operation, number, declared)
        case Keyword("dense", body) if declared.name == "vector" and re.fullmatch(r"[-+\d.e,\s\[\]]{1,4096}", body):
            texts = re.findall(r"-?\d{1,40}(?:\.\d*(?:e[-+]?\d+)?)?", body)
            element = declared.members[0]
            count = declared.shape[0] or 0
            if len(texts) in (1, count):
                lanes = (
                    _literal(operation, float(x) if "." in x else int(x), element)
                    for x in texts * (count // len(texts))
                )
                return "<" + ", ".join(f"{_SCALARS[element.name]} {lane}" for lane in lanes) + ">"
    raise operation.place.error(f"the value does not suit the type {declared}")


class _Function:
    def __init__(self, function: Operation, gpu: Gpu) -> None:
        self.function = function
        self.gpu = gpu
        self.out = Writer()
        self.values: dict[syntax.Value, Value] = {}

    def lines(self, name: str) -> list[str]:
        function = self.function
        declared = self.function.attributes.get("function_type")
        if not isinstance(declared, Type) or len(declared.results) > 1 or list(map(len, function.regions)) != [1]:
            raise function.place.error("a function must have one block and at most one result", UnsupportedError)
        (block,) = function.regions[0]
        is_kernel = "nvvm.kernel" in function.attributes
        if not block.operations or block.operations[-1].name != "llvm.return":
            raise function.place.error("the function must end with llvm.return")
        *body, last = block.operations
        if [value.type for value in last.operands] != list(declared.results) or (is_kernel and declared.results):
            raise last.place.error(f"this must return ({', '.join(map(str, () if is_kernel else declared.results))})")
        for number, argument in enumerate(block.arguments):
            self.values[argument] = Value(_llvm_type(function, argument.type), 0, f"%p{number}")
        parameters = ", ".join(map(str, self.values.values()))
        for operation in body:
            if len(operation.results) != 1:
                raise operation.place.error(f"'{operation.name}' must have one result here")
            self.values[operation.results[0]] = self._result(
                operation, _llvm_type(operation, operation.results[0].type)
            )
        returned = self._operands(last, last.operands)
        quoted = re.sub(rb"[^\w$.]", lambda byte: b"\\%02X" % byte[0][0], name.encode()).decode()
        head = f"define {'ptx_kernel ' * is_kernel}{returned[0].type if returned else 'void'}"
        symbol = f"@{name}" if _PTX_NAME.fullmatch(name) else f'@"{quoted}"'
        return [
            f"{head} {symbol}({parameters}) {{",
            *self.out.lines,
            f"  ret {returned[0] if returned else 'void'}",
            "}",
        ]

    def _operands(self, operation: Operation, operands: list[syntax.Value]) -> list[Value]:
        if not all(operand in self.values for operand in operands):
            raise operation.place.error("an operand is defined outside the function")
        return [self.values[operand] for operand in operands]

    def _result(self, operation: Operation, llvm_type: str) -> Value:
        if operation.name == "llvm.mlir.constant":
            return Value(llvm_type, 0, _constant(operation, operation.results[0].type))
        if operation.name == "llvm.extractvalue":
            position, member = llvm_dialect.member(operation)
            if member != operation.results[0].type:
                raise operation.place.error(f"the result must be {member}")
            (whole,) = self._operands(operation, operation.operands)
            return self.out.effect(llvm_type, 0, f"extractvalue {whole}, {position}")
        if operation.name != nvvm.NAME:
            raise operation.place.error(f"the operation '{operation.name}' is not supported", UnsupportedError)
        product = nvvm.verified(operation, self.gpu)
        arguments = ", ".join(map(str, self._operands(operation, list(product.registers))))
        call = f"call {llvm_type} @{product.variant.intrinsic}({arguments}, i32 {product.selector})"
        return self.out.effect(llvm_type, 0, call)
