"""Kernel IR functions as LLVM modules for CPUs."""

from collections.abc import Collection, Mapping, Sequence

from tilecast.codegen.llvm.statements import Statements
from tilecast.codegen.llvm.text import Value, constant, integers, memory_type, register_type, vector_type
from tilecast.codegen.llvm.workers import Machine
from tilecast.codegen.lower import lower
from tilecast.codegen.lower.legal import Legal
from tilecast.ir.expr import TRUE, Expr
from tilecast.ir.kernel import ZEROS, Function, effects, split_mask, width_of
from tilecast.ir.kernel.effects import Effect
from tilecast.support.dtypes import BOOL, F16, F32, F64, I16, I32, U64, DType
from tilecast.targets.architectures import Architecture
from tilecast.targets.cpu import Cpu

DATA_SUFFIX = ".data"  # Of a symbol that the linker supplies, and that is not a function.

# The effects that are one instruction. {n} is an operand with its type.
_EFFECTS: dict[type[Effect], str] = {
    effects.Prefetch: "call void @llvm.prefetch({0}, i32 0, i32 2, i32 1)",
    effects.PrefetchNear: "call void @llvm.prefetch({0}, i32 0, i32 3, i32 1)",
    effects.PointerTo: "inttoptr {0} to ptr",
    effects.AddressOf: "ptrtoint {0} to i64",
    effects.AtomicLoad: "load atomic i64, {0} seq_cst, align 8",
    effects.AtomicAdd: "atomicrmw add {0}, {1} seq_cst",
    effects.AtomicExchange: "atomicrmw xchg {0}, {1} seq_cst",
}
_CONVERTING_F16 = {"f16c", "neon"}
_AVX2_BYTES = 32


def machine(architecture: Architecture) -> Machine:
    """Each function names its own features, so one machine serves all the CPUs of an architecture."""
    return Machine(f"{architecture.name}-unknown-linux-gnu", features=_enabled(architecture.assumed))


def _enabled(features: Sequence[str]) -> str:
    return ",".join(f"+{feature}" for feature in features)


def _legal(cpu: Cpu) -> Legal:
    conversions = [(F16, F32), (F32, F16)] if _CONVERTING_F16.intersection(cpu.features) else []
    return Legal((effects.OnCpus,), conversions, has_masked_vectors=True, has_cheap_branches=True)


def to_llvm(
    functions: Sequence[Function],
    cpu: Cpu,
    constants: Mapping[str, bytes] | None = None,
    exported: Collection[str] | None = None,
) -> str:
    """Other objects can use the `constants` and every function. With `exported`, those alone are seen, and by all."""
    architecture = cpu.architecture
    constants = constants or {}
    lines = [f'target triple = "{machine(architecture).triple}"']
    linkage = "hidden" if exported is None else "internal"
    symbols: dict[str, None] = {}
    for function in functions:
        lowered = lower(function, _legal(cpu))
        emitter = (_RvvEmitter if "v" in cpu.features else _Emitter)(cpu)
        lines += ["", *emitter.function(lowered, "dso_local" if function.name in (exported or ()) else linkage)]
        symbols |= emitter.symbols
    lines.append("")
    for name, contents in constants.items():
        escaped = "".join(f"\\{byte:02x}" for byte in contents)
        lines.append(f'@{name} = {linkage} constant [{len(contents)} x i8] c"{escaped}", align 8')
    for name in sorted(symbols.keys() - constants.keys() - {function.name for function in functions}):
        lines.append(
            f"@{name} = external hidden constant i8, align 64"
            if name == ZEROS.attr or name.endswith(DATA_SUFFIX)
            else f"declare hidden i64 @{name}()"
        )
    features = _enabled((*architecture.assumed, *cpu.features))
    bits = 8 * cpu.vector_bytes
    # A host program is in parts because LLVM is slow on long functions, so none is inlined.
    lines.append(
        'attributes #0 = { nounwind noinline "no-builtins" "no-jump-tables"="true" '
        f'"target-cpu"="{architecture.base_cpu}" "tune-cpu"="{cpu.tuning or cpu.name}" "target-features"="{features}" '
        f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" }}'
    )
    return "\n".join(lines) + "\n"


class _Emitter(Statements):
    def __init__(self, cpu: Cpu) -> None:
        super().__init__()
        self._effects = _EFFECTS | {effects.Pause: cpu.architecture.pause}
        self._masks_are_vectors = "avx2" in cpu.features and "avx512f" not in cpu.features

    def function(self, function: Function, linkage: str) -> list[str]:
        parameters = [Value(register_type(p.dtype), 0, f"%{p.attr[0]}") for p in function.parameters]
        for parameter, value in zip(function.parameters, parameters, strict=True):
            self._define(parameter, value)
        self._block(function.body)
        head = f"define {linkage} i64 @{function.name}({', '.join(map(str, parameters))}) #0 align 64 {{"
        return [head, *self.out.entry, *self.out.lines, "  ret i64 0", "}"]

    def _effect(self, effect: Effect, args: list[Value], results: Sequence[Expr]) -> Sequence[Value]:
        out = self.out
        match effect:
            case effects.Return():
                out.line(f"ret {args[0]}")
                out.label(out.fresh("unreachable"))
                return []
            case effects.Allocate(size_bytes):
                return [out.stack_slot(f"[{size_bytes} x i8], align 64")]
            case effects.Instruction(spelling, constraints):
                types = ", ".join(register_type(result.dtype) for result in results)
                call = f'call {{{types}}} asm sideeffect "{spelling}", "{constraints}"({", ".join(map(str, args))})'
                whole = out.effect(f"{{{types}}}", 0, call)
                return [out.pure(part, 0, f"extractvalue {whole}, {n}") for n, part in enumerate(types.split(", "))]
            case effects.LoadTile():
                return self._on_tiles("x86.tileloadd64.internal", args)
            case effects.MultiplyTiles(atom):
                return self._on_tiles(atom.intrinsic, [Value("i16", 0, "64"), *args])
            case effects.StoreTile():
                out.line(f"call void @llvm.x86.tilestored64.internal({self._with_tiles(args)})")
                return []
            case effects.Call():
                instruction = f"call i64 {args[0].name}({', '.join(map(str, args[1:]))})"
            case _:
                instruction = self._effects[type(effect)].format(*args)
        if not results:
            out.line(instruction)
        return [out.effect(register_type(result.dtype), 0, instruction) for result in results]

    def _with_tiles(self, args: Sequence[Value]) -> str:
        """The arguments of one of AMX's intrinsics, after its rows and their bytes. LLVM allots the tiles."""
        cast = "call x86_amx @llvm.x86.cast.vector.to.tile({})"
        own = [self.out.effect("x86_amx", 0, cast.format(x)) if x.width else x for x in args]
        return ", ".join(["i16 16", "i16 64", *map(str, own)])

    def _on_tiles(self, intrinsic: str, args: Sequence[Value]) -> list[Value]:
        tile = self.out.effect("x86_amx", 0, f"call x86_amx @llvm.{intrinsic}({self._with_tiles(args)})")
        words = vector_type("i32", effects.TILE_WORDS)
        return [self.out.effect("i32", effects.TILE_WORDS, f"call {words} @llvm.x86.cast.tile.to.vector({tile})")]

    def _emit(self, node: Expr) -> Value:
        match node.op:
            case "dot":
                return self._dot(node)
            case "rarely":
                return self._rarely(node)
        return super()._emit(node)

    def _needs(self, node: Expr) -> Sequence[Expr]:
        return node.args[::2] if node.op == "rarely" and self._lookup(node) is None else super()._needs(node)

    def _rarely(self, node: Expr) -> Value:
        """A selection whose first choice is computed only if some lane takes it."""
        out = self.out
        condition, rare, usual = node.args
        width = width_of(node)
        takes = self.value(condition, width)
        otherwise = self.value(usual, width)
        slot = out.stack_slot(otherwise.type)
        inside, after = out.fresh("rarely"), out.fresh("after")
        is_needed = out.pure("i1", 0, f"call i1 @llvm.vector.reduce.or({takes})") if width else takes
        out.line(f"store {otherwise}, {slot}")
        out.line(f'br {is_needed}, label %{inside}, label %{after}, !prof !{{!"branch_weights", i32 1, i32 999}}')
        out.label(inside)
        outside = dict(self.volatile)
        with out.scope():
            out.line(f"store {out.select(takes, self.value(rare, width), otherwise)}, {slot}")
        self.volatile = outside
        out.line(f"br label %{after}")
        out.label(after)
        return out.effect(otherwise.element, width, f"load {otherwise.type}, {slot}")

    def _extreme(self, op: str, dtype: DType, a: Value, b: Value, b_is_number: bool) -> Value:
        """LLVM would merge the two selections, and then take three instructions for what needs no more than two."""
        if b_is_number or not dtype.is_float:
            return super()._extreme(op, dtype, a, b, b_is_number)
        best = super()._extreme(op, dtype, a, b, b_is_number=True)
        apart = self.out.intrinsic("arithmetic.fence", best)
        return self.out.select(self.out.binary("fcmp uno", b, b), b, apart)

    def _dot(self, node: Expr) -> Value:
        total, *words = (self.value(arg, width_of(node)) for arg in node.args)
        element = "bfloat" if node.dtype.is_float else memory_type(node.attr.operands[0])
        parts = []
        for word, dtype in zip(words, node.attr.operands, strict=True):
            count = total.width * 4 // node.attr.operands[0].bytes
            own = element if node.dtype.is_float else memory_type(dtype)
            terms = self.out.pure(own, count, f"bitcast {word} to {vector_type(own, count)}")
            parts.append(self.out.convert("sext", terms, element))
        if node.attr.adds:
            return self.out.intrinsic(node.attr.intrinsic, total, *parts)
        intrinsic = node.attr.intrinsic
        if node.attr.then:
            count = 2 * total.width
            call = f"call {vector_type('i16', count)} @llvm.{intrinsic}({parts[0]}, {parts[1]})"
            parts = [self.out.pure("i16", count, call), constant(1, I16, count)]
        call = f"call {total.type} @llvm.{node.attr.then or intrinsic}({parts[0]}, {parts[1]})"
        return self.out.binary("add", total, self.out.pure(total.element, total.width, call))

    def _spread(self, address: Value, step: int | None, width: int, dtype: DType) -> Value:
        if step is None:
            return address
        ramp = integers("i32" if abs(step) < 2**20 else "i64", [step * n for n in range(width)])
        return self.out.pure("ptr", width, f"getelementptr {memory_type(dtype)}, {address}, {ramp}")

    def _lane_mask(self, mask: Expr, width: int, spacing_bytes: int) -> Value:
        """The mask of an access whose lanes are that far apart.

        Under AVX2, if LLVM 22 finds late that the mask of one of an access's registers is all false, it makes it all
        true. So a mask that is partly constant passes through an empty instruction, behind which LLVM cannot look.
        """
        out = self.out
        lanes = self.value(mask, width)
        is_mixed = width_of(mask) and len(mask.free) > 1  # It depends on more than the lane.
        if not (self._masks_are_vectors and is_mixed and width * spacing_bytes > _AVX2_BYTES):
            return lanes
        words = out.convert("sext", lanes, f"i{min(8 * _AVX2_BYTES // width, 64)}")
        hidden = out.pure(words.element, width, f'call {words.type} asm "", "=x,0"({words}) memory(none) willreturn')
        return out.binary("icmp slt", hidden, Value(words.element, width, "zeroinitializer"))

    def _load(self, node: Expr, width: int) -> Value:
        out = self.out
        pointer, offset, mask = node.args
        element = memory_type(node.dtype)
        address, step = self._access(pointer, offset, node.dtype)
        align = f"align {node.dtype.bytes}"
        if not width or step == 1:
            loaded = self._load_run(node, address, width)
        else:
            each = self._spread(address, step, width, node.dtype)
            whole = vector_type(element, width)
            lanes = self._lane_mask(mask, width, node.dtype.bytes)
            arguments = f"{each.type} {align} {each.name}, {lanes}, {whole} zeroinitializer"
            loaded = out.effect(element, width, f"call {whole} @llvm.masked.gather({arguments})")
        return out.binary("icmp ne", loaded, Value("i8", width, "zeroinitializer")) if node.dtype is BOOL else loaded

    def _load_run(self, node: Expr, address: Value, width: int) -> Value:
        """What no lane wants is read from the zeros. Beside an absent page, a masked load takes hundreds of cycles."""
        out = self.out
        element = memory_type(node.dtype)
        whole = vector_type(element, width)
        align = f"align {node.dtype.bytes}"
        of_all, of_each = split_mask(node.mask)
        if of_all is not TRUE:
            address = out.select(self.value(of_all), address, self.value(ZEROS))
        if of_each is TRUE:
            invariant = "" if node.pointer.volatile else ", !invariant.load !{}"
            return out.effect(element, width, f"load {whole}, {address}, {align}{invariant}")
        lanes = self._lane_mask(of_each, width, node.dtype.bytes)
        arguments = f"ptr {align} {address.name}, {lanes}, {whole} zeroinitializer"
        return out.effect(element, width, f"call {whole} @llvm.masked.load({arguments})")

    def _store(self, pointer: Expr, offset: Expr, value: Expr, mask: Expr) -> None:
        out = self.out
        width = width_of(offset, mask)
        dtype = value.dtype
        data = out.convert("zext", self.value(value, width), memory_type(dtype))
        address, step = self._access(pointer, offset, dtype)
        if mask is TRUE and (not width or step == 1):
            out.line(f"store {data}, {address}, align {dtype.bytes}")
            return
        where = address if step == 1 else self._spread(address, step, width, dtype)
        lanes = self._lane_mask(mask, width, dtype.bytes)
        arguments = f"{data}, {where.type} align {dtype.bytes} {where.name}, {lanes}"
        out.line(f"call void @llvm.masked.{'store' if step == 1 else 'scatter'}({arguments})")


class _RvvEmitter(_Emitter):
    """Spends a few instructions on avoiding `vfcvt.rtz`, at which QEMU 7.2, that of Debian 12, aborts."""

    def _emit(self, node: Expr) -> Value:
        is_whole = node.op == "cast" and not node.dtype.is_float and node.dtype is not U64
        if not ((is_whole or node.op == "trunc") and node.args[0].dtype in (F32, F64) and width_of(node)):
            return super()._emit(node)
        out = self.out
        x = self.value(node.args[0])
        truncated = out.intrinsic("copysign", out.intrinsic("floor", out.intrinsic("fabs", x)), x)
        if not is_whole:
            return truncated
        element = "i32" if node.dtype.limits[1] <= I32.limits[1] else "i64"
        whole = out.pure(element, x.width, f"call {vector_type(element, x.width)} @llvm.lrint({truncated})")
        return out.convert("trunc", whole, register_type(node.dtype))
