"""Expressions as LLVM instructions, on any target."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence

from tilecast.codegen.llvm.text import Value, Writer, constant, integers, memory_type, register_type, vector_type
from tilecast.ir.expr import ONE, VARIABLES, Expr, index, lane_of
from tilecast.ir.expr.index import Monomial, Polynomial
from tilecast.ir.expr.rewrite import postorder
from tilecast.ir.kernel import lane_stride, width_of
from tilecast.support.dtypes import BF16, BOOL, F16, I32, INDEX, DType

# For floats, signed integers, and unsigned ones.
_OPCODES = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "", ""),
    "moderate_div": ("fdiv", "", ""),
    "unguarded_quotient": ("", "sdiv", "udiv"),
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


def _in_first_lane(position: Expr) -> Polynomial:
    """Of a position with a `lane_stride`."""
    lanes = lane_of(position)
    return {monomial: c for monomial, c in index.terms(position).items() if monomial != (lanes,)}


def _by_what_moves(terms: Polynomial) -> dict[Monomial, tuple[int, Expr]]:
    """The same sum, with terms joined that differ only in sizes: each is a number, times a stride, times its atoms."""
    strides: dict[Monomial, Polynomial] = defaultdict(dict)
    for monomial, coefficient in terms.items():
        sizes = tuple(filter(index.is_size, monomial))
        strides[tuple(atom for atom in monomial if atom not in sizes)][sizes] = coefficient
    grouped = {}
    for moving, stride in strides.items():
        if moving and len(stride) > 1:
            common = math.gcd(*stride.values())
            grouped[moving] = common, index.from_terms({sizes: c // common for sizes, c in stride.items()})
        else:
            grouped |= {(*moving, *sizes): (coefficient, ONE) for sizes, coefficient in stride.items()}
    return grouped


class Expressions(ABC):
    def __init__(self, index_type: DType = INDEX) -> None:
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
                return self._polynomial(index.terms(node))
            case "load":
                return self._load(node, width)
            case "advance":
                return self._address(node.pointer, index.terms(node.offset), node.attr)
            case "floordiv" | "mod":
                return self._floor_division(node, width)
            case "lt" if node.args[0].dtype is INDEX:
                return self._is_negative(node.args[0])
            case "cast":
                return self._cast(node)
            case "reduce_lanes":  # Of a mask.
                kind = "or" if node.attr == "max" else "and"
                return out.pure("i1", 0, f"call i1 @llvm.vector.reduce.{kind}({self.value(node.args[0])})")
            case "shuffle":
                return out.shuffle(self.value(node.args[0], width), self.value(node.args[1], width), node.attr)
            case "rearrange":
                return out.rearrange([self.value(part) for part in node.args[:-1]], node.attr)
            case "words":
                return out.pure("i32", width, f"bitcast {self.value(node.args[0])} to {vector_type('i32', width)}")
            case "select":
                return out.select(self.value(node.args[0]), *(self.value(arg, width) for arg in node.args[1:]))
        return self._arithmetic(node, [self.value(arg, width) for arg in node.args])

    def _arithmetic(self, node: Expr, args: list[Value]) -> Value:
        out = self.out
        dtype = self._held_as(node.args[0].dtype)
        a, *_ = args
        b = args[-1]
        if node.op in _OPCODES:
            on_floats, signed, unsigned = _OPCODES[node.op]
            on_integers = signed if _is_signed(dtype) else unsigned
            return out.binary(on_floats if dtype.is_float else on_integers, a, b)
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
        raise NotImplementedError(node.op)

    def _extreme(self, op: str, dtype: DType, a: Value, b: Value, b_is_number: bool) -> Value:
        if not dtype.is_float:
            return self.out.intrinsic(("s" if _is_signed(dtype) else "u") + op, a, b)
        # This is one x86 instruction, and it yields `a` if either is NaN.
        best = self.out.select(self.out.binary("fcmp ogt" if op == "max" else "fcmp olt", b, a), b, a)
        return best if b_is_number else self.out.select(self.out.binary("fcmp uno", b, b), b, best)

    def _polynomial(self, terms: Polynomial) -> Value:
        """Sum the terms from the outermost loop's inwards, so that the partial sums can be hoisted and shared."""

        def depth(atom: Expr) -> float:
            return max((math.inf if v.op == "lane" else self.depth.get(v, 0) for v in atom.free), default=0)

        def combine(opcode: str, a: Value | None, b: Value) -> Value:
            lanes = max(b.width, a.width if a else 0)
            return b if a is None else self.out.binary(opcode, self.out.splat(a, lanes), self.out.splat(b, lanes))

        total = None
        grouped = _by_what_moves(terms)
        for monomial in sorted(grouped, key=lambda monomial: max(map(depth, monomial), default=math.inf)):
            coefficient, stride = grouped[monomial]
            term = self._index(coefficient) if coefficient != 1 or not monomial else None
            if stride is not ONE:  # LLVM takes quadratic time over the loops whose strides it can take apart.
                whole = self.value(stride)
                term = combine("mul", term, self.out.pure(whole.element, 0, f"freeze {whole}"))
            for atom in sorted(monomial, key=depth):
                term = combine("mul", term, self.value(atom))
            assert term is not None
            total = combine("add", total, term)
        return total or self._index(0)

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
        width = width_of(x)
        if (step := lane_stride(x)) and abs(step) < 2**20:
            room = self._polynomial({monomial: -c for monomial, c in _in_first_lane(x).items()})
            room = out.intrinsic("smax", out.intrinsic("smin", room, self._index(2**30)), self._index(-(2**30)))
            ramp = integers("i32", [step * n for n in range(width)])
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
        if source in _NARROW_FLOATS:
            return out.convert("fpext", out.convert("bitcast", x, _NARROW_FLOATS[source]), element)
        if target in _NARROW_FLOATS:
            return out.convert("bitcast", out.convert("fptrunc", x, _NARROW_FLOATS[target]), element)
        if source.is_float and target.is_float:
            return out.convert("fpext" if target.bits > source.bits else "fptrunc", x, element)
        if target.is_float:
            return out.convert("sitofp" if _is_signed(source) else "uitofp", x, element)
        if source.is_float:  # Out of range, the frameworks give an arbitrary number, where LLVM gives poison.
            is_wide_unsigned = target.kind == "unsigned" and target.bits >= 32
            whole = out.convert("fptoui" if is_wide_unsigned else "fptosi", x, f"i{max(target.bits, 32)}")
            return out.convert("trunc", out.pure(whole.element, whole.width, f"freeze {whole}"), element)
        if source is BOOL or target.bits > source.bits:
            return out.convert("sext" if _is_signed(source) else "zext", x, element)
        return out.convert("trunc", x, element)

    def _address(self, pointer: Expr, offset: Polynomial, dtype: DType) -> Value:
        """A constant part of the offset is added last, where it becomes part of the instruction."""
        address = self.value(pointer)
        moving = {monomial: c for monomial, c in offset.items() if monomial}
        fixed = {monomial: c for monomial, c in offset.items() if not monomial}
        for part in filter(None, (moving, fixed)):
            step = self._polynomial(part)
            if step.width and max(map(abs, index.bounds(part))) < 2**31:
                step = self.out.convert("trunc", step, "i32")
            width = max(address.width, step.width)
            address = self.out.pure(address.element, width, f"getelementptr {memory_type(dtype)}, {address}, {step}")
        return address

    def _access(self, pointer: Expr, offset: Expr, dtype: DType) -> tuple[Value, int | None]:
        """The first lane's address and the stride between lanes, or else every lane's address and None."""
        step = lane_stride(offset)
        return self._address(pointer, index.terms(offset) if step is None else _in_first_lane(offset), dtype), step
