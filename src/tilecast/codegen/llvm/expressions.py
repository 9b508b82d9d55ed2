"""Expressions as LLVM instructions, on any target."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from tilecast.codegen.llvm.text import Value, Writer, constant, integers, memory_type, register_type, vector_type
from tilecast.ir.expr import VARIABLES, ZERO, Expr, index, lane_of, maths, narrow_floats, variable
from tilecast.ir.expr.rewrite import postorder
from tilecast.ir.expr.scalar import apply
from tilecast.ir.kernel import width_of
from tilecast.support.dtypes import BF16, BOOL, F16, F32, I32, INDEX, DType

# For floats, signed integers, and unsigned ones.
_OPCODES = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "", ""),
    "moderate_div": ("fdiv", "", ""),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
}
_INTRINSICS = {
    "fma": "fmuladd",
    "max_number": "maxnum",
    "round": "roundeven",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
}
_NARROW_FLOATS = {F16: "half", BF16: "bfloat"}


def _is_signed(dtype: DType) -> bool:
    return dtype.kind in ("signed", "index")


def _fits_32_bits(*indices: Expr) -> bool:
    return all(x.low > -(2**31) and x.high < 2**31 for x in indices)


class Expressions(ABC):
    def __init__(self, native_floats: Collection[DType], index_type: DType = INDEX) -> None:
        self.native_floats = native_floats  # The narrow ones that an instruction converts.
        self.index_type = index_type
        self.out = Writer()
        self.slots: dict[Expr, Value] = {}  # The stack slots of mutable variables.
        self.depth: dict[Expr, int] = {}  # When each variable was defined.
        self.symbols: dict[str, None] = {}
        self.volatile: dict[Expr, Value] = {}  # Good for one statement only.

    @abstractmethod
    def _load(self, node: Expr, width: int) -> Value: ...

    def _held_as(self, dtype: DType) -> DType:
        return self.index_type if dtype is INDEX else dtype

    def _index(self, value: int, width: int = 0) -> Value:
        return constant(value, self.index_type, width)

    def value(self, root: Expr, width: int | None = None) -> Value:
        """`root`, broadcast to `width` if that is given."""
        if self._lookup(root) is None:
            for node in postorder([root], self._needs):
                if self._lookup(node) is None:
                    (self.volatile if node.volatile else self.out.known)[node] = self._emit(node)
        result = self._lookup(root)
        assert result is not None
        return result if width is None else self.out.splat(result, width)

    def _lookup(self, node: Expr) -> Value | None:
        return (self.volatile if node.volatile else self.out.known).get(node)

    def _needs(self, node: Expr) -> Sequence[Expr]:
        """The operands to emit beforehand, which keeps recursion shallow. Addresses pick their own."""
        is_address = node.op in ("load", "advance") or (node.op == "lt" and node.args[0].dtype is INDEX)
        return () if is_address or node.op in VARIABLES or self._lookup(node) is not None else node.args

    def _emit(self, node: Expr) -> Value:
        out = self.out
        width = width_of(node)
        match node.op:
            case "const":
                return constant(node.attr, self._held_as(node.dtype))
            case "lane":
                return integers(register_type(self.index_type), range(width))
            case "symbol":
                self.symbols[node.attr] = None
                return Value("ptr", 0, f"@{node.attr}")
            case "variable":
                element = register_type(self._held_as(node.dtype))
                return out.effect(element, width, f"load {vector_type(element, width)}, {self.slots[node]}")
            case "poly":
                return self._polynomial(node, width)
            case "load":
                return self._load(node, width)
            case "advance":
                return self._address(node.args[0], node.args[1], node.attr)
            case "floordiv" | "mod":
                return self._floor_division(node, width)
            case "lt" if node.args[0].dtype is INDEX:
                return self._is_negative(node.args[0])
            case "cast":
                return self._cast(node)
            case "decoded":
                return self.value(node.args[0])
            case "reduce_lanes":
                return self._reduce_lanes(node)
            case "shuffle":
                return out.shuffle(self.value(node.args[0], width), self.value(node.args[1], width), node.attr)
            case "rearrange":
                return out.rearrange([self.value(part) for part in node.args[:-1]], node.attr)
            case "words":
                return out.pure("i32", width, f"bitcast {self.value(node.args[0])} to {vector_type('i32', width)}")
            case "select":
                return out.select(self.value(node.args[0]), *(self.value(arg, width) for arg in node.args[1:]))
            case op if op in maths.EXPANSIONS:
                return self.value(maths.EXPANSIONS[op](*node.args))
        return self._arithmetic(node, [self.value(arg, width) for arg in node.args])

    def _arithmetic(self, node: Expr, args: list[Value]) -> Value:
        out = self.out
        dtype = self._held_as(node.args[0].dtype)
        a, *_ = args
        b = args[-1]
        if node.op in _OPCODES:
            return out.binary(_OPCODES[node.op][0 if dtype.is_float else 1 if _is_signed(dtype) else 2], a, b)
        if node.op in _INTRINSICS:
            return out.intrinsic(_INTRINSICS[node.op], *args)
        match node.op:
            case "bitcast":
                return out.convert("bitcast", a, register_type(node.dtype))
            case "not":
                return out.binary("xor", a, constant(1 if dtype is BOOL else -1, dtype, a.width))
            case "neg":
                return out.pure(
                    a.element,
                    a.width,
                    f"fneg {a}" if dtype.is_float else f"sub {constant(0, dtype, a.width)}, {a.name}",
                )
            case "abs" if dtype.is_float:
                return out.intrinsic("fabs", a)
            case "abs":
                return out.intrinsic("abs", a, constant(False, BOOL)) if _is_signed(dtype) else a
            case "min" | "max":
                numbers = [arg.op == "const" and not math.isnan(arg.attr) for arg in node.args]
                return (
                    self._extreme(node.op, dtype, b, a, True)
                    if numbers[0]
                    else self._extreme(node.op, dtype, a, b, numbers[1])
                )
            case "quotient":
                return self._quotient(dtype, a, b)
        raise NotImplementedError(node.op)

    def _extreme(self, op: str, dtype: DType, a: Value, b: Value, b_is_number: bool) -> Value:
        if not dtype.is_float:
            return self.out.intrinsic(("s" if _is_signed(dtype) else "u") + op, a, b)
        # This is one x86 instruction, and it yields `a` if either is NaN.
        best = self.out.select(self.out.binary("fcmp ogt" if op == "max" else "fcmp olt", b, a), b, a)
        return best if b_is_number else self.out.select(self.out.binary("fcmp uno", b, b), b, best)

    def _quotient(self, dtype: DType, a: Value, b: Value) -> Value:
        """The machine traps on a divisor of 0, and on the least integer divided by -1."""
        out = self.out
        zero = constant(0, dtype, a.width)
        one = constant(1, dtype, a.width)
        if not _is_signed(dtype):
            is_zero = out.binary("icmp eq", b, zero)
            return out.select(is_zero, zero, out.binary("udiv", a, out.select(is_zero, one, b)))
        is_risky = out.binary("icmp ule", out.binary("add", b, one), one)
        return out.select(is_risky, out.binary("mul", a, b), out.binary("sdiv", a, out.select(is_risky, one, b)))

    def _polynomial(self, node: Expr, width: int) -> Value:
        """Sum the terms from the outermost loop's inwards, so that the partial sums can be hoisted and shared."""

        def depth(atom: Expr) -> float:
            return max((math.inf if v.op == "lane" else self.depth.get(v, 0) for v in atom.free), default=0)

        def combine(opcode: str, a: Value | None, b: Value) -> Value:
            lanes = max(b.width, a.width if a else 0)
            return b if a is None else self.out.binary(opcode, self.out.splat(a, lanes), self.out.splat(b, lanes))

        total = None
        for monomial, coefficient in sorted(
            index.terms(node).items(), key=lambda term: max(map(depth, term[0]), default=math.inf)
        ):
            term = self._index(coefficient) if coefficient != 1 or not monomial else None
            for atom in sorted(monomial, key=depth):
                term = combine("mul", term, self.value(atom))
            assert term is not None
            total = combine("add", total, term)
        assert total is not None
        return total

    def _floor_division(self, node: Expr, width: int) -> Value:
        out = self.out
        x, divisor = node.args
        a, b = self.value(x, width), self.value(divisor, width)
        if divisor.low < 1:  # The result is unused then, but the division must not trap.
            b = out.intrinsic("smax", b, self._index(1, width))
        dtype = I32 if _fits_32_bits(x, divisor) else self.index_type
        a, b = (out.convert("trunc", operand, register_type(dtype)) for operand in (a, b))
        if x.low >= 0:
            quotient = out.binary("udiv", a, b)
        else:  # For negative x, the floor of x / d is ~(~x / d).
            sign = out.binary("ashr", a, constant(dtype.bits - 1, dtype, width))
            quotient = out.binary("xor", out.binary("udiv", out.binary("xor", a, sign), b), sign)
        if divisor.op != "const":  # LLVM gives up optimising a loop whose addresses it traces back to such a division.
            quotient = out.pure(quotient.element, width, f"freeze {quotient}")
        result = quotient if node.op == "floordiv" else out.binary("sub", a, out.binary("mul", quotient, b))
        return out.convert("sext", result, register_type(self.index_type))

    def _is_negative(self, x: Expr) -> Value:
        """Vectors are compared in 32 bits where they can be, which is one instruction rather than three."""
        out = self.out
        lanes = lane_of(x)
        width = width_of(x)
        step = None if lanes is None else index.stride(x, lanes)
        if lanes is not None and step is not None and abs(step.value or math.inf) < 2**20:
            room = self.value(step * lanes - x)
            room = out.intrinsic("smax", out.intrinsic("smin", room, self._index(2**30)), self._index(-(2**30)))
            ramp = integers("i32", [step.value * n for n in range(width)])
            return out.binary("icmp slt", ramp, out.splat(out.convert("trunc", room, "i32"), width))
        dtype = I32 if width and _fits_32_bits(x) else self.index_type
        return out.binary(
            "icmp slt", out.convert("trunc", self.value(x), register_type(dtype)), constant(0, dtype, width)
        )

    def _cast(self, node: Expr) -> Value:
        out = self.out
        source = self._held_as(node.args[0].dtype)
        target = self._held_as(node.dtype)
        x = self.value(node.args[0])
        element = register_type(target)
        if (source, target) == (F16, F32) and F16 in self.native_floats:
            return out.convert("fpext", out.convert("bitcast", x, "half"), element)
        if source is F32 and target in self.native_floats:
            return out.convert("bitcast", out.convert("fptrunc", x, _NARROW_FLOATS[target]), element)
        if (source, target) in narrow_floats.CONVERSIONS:
            return self.value(narrow_floats.CONVERSIONS[source, target](node.args[0]))
        if source.is_float and target.is_float:
            return out.convert("fpext" if target.bits > source.bits else "fptrunc", x, element)
        if target.is_float:
            return out.convert("sitofp" if _is_signed(source) else "uitofp", x, element)
        if source.is_float:  # Out of range, the frameworks give an arbitrary number, where LLVM gives poison.
            is_wide_unsigned = target.kind == "unsigned" and target.bits >= 32
            whole = out.convert("fptoui" if is_wide_unsigned else "fptosi", x, f"i{max(target.bits, 32)}")
            return out.convert("trunc", out.pure(whole.element, whole.width, f"freeze {whole}"), element)
        grows = source is BOOL or target.bits > source.bits
        return out.convert("trunc" if not grows else "sext" if _is_signed(source) else "zext", x, element)

    def _reduce_lanes(self, node: Expr) -> Value:
        out = self.out
        vector = self.value(node.args[0])
        # The halves get placeholder names, so that `_arithmetic` combines them as it would any two values.
        step = apply(node.attr, variable("low", node.dtype), variable("high", node.dtype))
        while (half := vector.width // 2) > 0:
            vector = self._arithmetic(step, [out.shuffle(vector, vector, range(n, n + half)) for n in (0, half)])
        return out.pure(vector.element, 0, f"extractelement {vector}, i32 0")

    def _address(self, pointer: Expr, offset: Expr, dtype: DType) -> Value:
        """A constant part of the offset is added last, where it becomes part of the instruction."""
        address = self.value(pointer)
        fixed = index.terms(offset).get((), 0)
        for part in (offset - fixed, offset - (offset - fixed)):
            if part is not ZERO:
                step = self.value(part)
                step = self.out.convert("trunc", step, "i32") if step.width and _fits_32_bits(part) else step
                width = max(address.width, step.width)
                instruction = f"getelementptr {memory_type(dtype)}, {address}, {step}"
                address = self.out.pure(address.element, width, instruction)
        return address

    def _access(self, pointer: Expr, offset: Expr, dtype: DType) -> tuple[Value, int | None]:
        """The first lane's address and the stride between lanes, or else every lane's address and None."""
        lanes = lane_of(offset)
        step = ZERO if lanes is None else index.stride(offset, lanes)
        if step is None or step.value is None:
            return self._address(pointer, offset, dtype), None
        return self._address(pointer, offset if lanes is None else offset - step * lanes, dtype), step.value
