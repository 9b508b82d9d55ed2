"""What GPU kernels have in common as LLVM: memory accesses, and moving values between lanes."""

import math
from abc import abstractmethod

from tilecast.codegen.llvm.statements import Statements
from tilecast.codegen.llvm.text import Value, memory_type, register_type, vector_type
from tilecast.codegen.lower import lower
from tilecast.codegen.lower.legal import Legal
from tilecast.ir.expr import TRUE, Expr, index
from tilecast.ir.kernel import SHARED, ZEROS, GpuFunction, width_of
from tilecast.ir.kernel.effects import Effect, Exchange
from tilecast.support.dtypes import BF16, BOOL, F16, F32, INDEX, POINTER, DType
from tilecast.targets.gpu import Gpu

GLOBAL_POINTER = "ptr addrspace(1)"
SHARED_POINTER = "ptr addrspace(3)"
WIDEST_ACCESS = 16  # Bytes. Every tensor starts at a multiple of it.


def _alignment(offset: Expr, dtype: DType) -> int:
    steps = (c for monomial, c in index.terms(offset).items() if not monomial or monomial[0].op != "lane")
    return math.gcd(WIDEST_ACCESS, *(step * dtype.bytes for step in steps))


class GpuEmitter(Statements):
    EFFECTS: tuple[type[Effect], ...]
    EXP2: str  # The intrinsics, on f32.
    RECIPROCAL: str
    shared_access = ""  # Metadata for reading and writing shared memory.

    def __init__(self, function: GpuFunction, gpu: Gpu) -> None:
        super().__init__(function.index)
        rounded = (F16, BF16) if gpu.has("bf16_rounding") else (F16,)
        conversions = [(F16, F32), *((F32, dtype) for dtype in rounded)]
        self.function = lower(function, Legal(self.EFFECTS, conversions, has_exp2=True))
        self.gpu = gpu

    @abstractmethod
    def module(self) -> str: ...

    @abstractmethod
    def _exchange_word(self, word: Value, distance: int) -> Value: ...

    def _parameter_type(self, parameter: Expr) -> str:
        return GLOBAL_POINTER if parameter.dtype is POINTER else "i64"

    def _body(self) -> list[str]:
        for number, parameter in enumerate(self.function.parameters):
            value = Value(self._parameter_type(parameter), 0, f"%p{number}")
            self._define(parameter, self._as_index(value) if parameter.dtype is INDEX else value)
        self._block(self.function.body)
        return [*self.out.entry, *self.out.lines, "  ret void", "}"]

    def _as_index(self, value: Value) -> Value:
        return self.out.convert("zext" if value.element == "i32" else "trunc", value, register_type(self.index_type))

    def _as_word(self, value: Value) -> Value:
        opcode = {SHARED_POINTER: "ptrtoint", "i64": "trunc"}.get(value.element, "zext")
        return self.out.convert(opcode, value, "i32")

    def _call(self, element: str, name: str, *args: object, width: int = 0) -> Value:
        instruction = f"call {vector_type(element, width)} @{name}({', '.join(map(str, args))})"
        return self.out.effect(element, width, instruction)

    def _exchange(self, effect: Exchange, value: Value) -> list[Value]:
        out = self.out
        bits = 1 if effect.value.dtype is BOOL else self._held_as(effect.value.dtype).bits
        whole = out.convert("bitcast", value, f"i{bits}")
        if bits <= 32:
            moved = out.convert("trunc", self._exchange_word(self._as_word(whole), effect.distance), whole.element)
        else:
            halves = out.unpack(out.pure("i32", 2, f"bitcast {whole} to <2 x i32>"))
            pair = out.pack([self._exchange_word(half, effect.distance) for half in halves])
            moved = out.pure("i64", 0, f"bitcast {pair} to i64")
        return [out.convert("bitcast", moved, value.element)]

    def _emit(self, node: Expr) -> Value:
        if node is SHARED:
            return Value(SHARED_POINTER, 0, "@shared")
        return super()._emit(node)

    def _arithmetic(self, node: Expr, args: list[Value]) -> Value:
        def in_each_lane(name: str, x: Value) -> Value:
            return self.out.pack([self.out.pure("float", 0, f"call float @{name}({y})") for y in self.out.unpack(x)])

        if node.op == "exp2":
            return in_each_lane(self.EXP2, args[0])
        if node.op == "moderate_div" and node.dtype is F32:
            return self.out.binary("fmul", args[0], in_each_lane(self.RECIPROCAL, args[1]))
        return super()._arithmetic(node, args)

    def _load(self, node: Expr, width: int) -> Value:
        out = self.out
        pointer, offset, mask = node.args
        element = memory_type(node.dtype)
        address = self._access(pointer, offset, node.dtype)[0]
        if mask is not TRUE:
            address = out.select(self.value(mask), address, self.value(ZEROS))
        # A kernel that starts early must not read what its predecessor writes until it has waited.
        is_invariant = pointer in self.function.constants or not (pointer.volatile or self.gpu.has("dependent_launch"))
        notes = ", !invariant.load !{}" if is_invariant else self.shared_access * (SHARED in pointer.free)
        instruction = f"load {vector_type(element, width)}, {address}, align {_alignment(offset, node.dtype)}{notes}"
        loaded = out.effect(element, width, instruction)
        return out.binary("icmp ne", loaded, Value("i8", width, "zeroinitializer")) if node.dtype is BOOL else loaded

    def _store(self, pointer: Expr, offset: Expr, value: Expr, mask: Expr) -> None:
        data = self.out.convert("zext", self.value(value, width_of(offset)), memory_type(value.dtype))
        address = self._access(pointer, offset, value.dtype)[0]
        notes = self.shared_access * (SHARED in pointer.free)
        self.out.line(f"store {data}, {address}, align {_alignment(offset, value.dtype)}{notes}")
