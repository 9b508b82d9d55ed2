"""GPU kernels as LLVM modules for AMD's chips."""

import math
from collections.abc import Sequence

from tilecast.codegen.llvm.gpu import GpuEmitter
from tilecast.codegen.llvm.text import Value
from tilecast.codegen.llvm.workers import Machine
from tilecast.ir.expr import TRUE, Expr
from tilecast.ir.expr.rewrite import postorder
from tilecast.ir.kernel import GpuFunction, effects
from tilecast.ir.kernel.effects import Effect
from tilecast.support.dtypes import BF16, F16, F32, INDEX
from tilecast.targets.gpu import MOST_ORDINARY_ACCUMULATORS, Gpu
from tilecast.targets.matrix_atoms import MatrixAtom

TRIPLE = "amdgcn-amd-amdhsa"

# A lane whose offset is this or more transfers zeros. Any 16-bit tensor with 32-bit indices is smaller.
_BUFFER_BYTES = 2**32 - 2**24
_BUFFER_FLAGS = 0x27000  # Plain 32-bit data, on gfx9.
_LARGEST_COUNT = 63


def machine(gpu: Gpu) -> Machine:
    return Machine(TRIPLE, gpu.name)


def _may_be_negated(term: Expr) -> bool:
    """LLVM rewrites `0.0 + -x * y` as `0.0 - x * y`. It also sees what a variable stands for."""
    nodes = postorder([term], lambda node: () if node.op == "load" else node.args)
    floats = (node for node in nodes if node.dtype.is_float)
    return any(x.op in ("neg", "variable") or (x.op == "const" and math.copysign(1, x.attr) < 0) for x in floats)


def _operand_type(atom: MatrixAtom, words: int) -> str:
    """How an intrinsic takes so many registers. The earlier ones have no type for bf16, nor a vector for bytes."""
    is_early_mfma = ".mfma." in atom.intrinsic and words <= 2
    if atom.operand is F32:
        return "float"
    if atom.operand is F16:
        return f"<{2 * words} x half>"
    if atom.operand is BF16:
        return f"<{2 * words} x {'i16' if is_early_mfma or '.wmma.' in atom.intrinsic else 'bfloat'}>"
    return f"i{32 * words}" if is_early_mfma else f"<{words} x i32>"


def _arguments(atom: MatrixAtom) -> str:
    """MFMA's numbers would broadcast parts of an operand. WMMA's flags say that bytes are signed, and sums wrap."""
    if ".mfma." in atom.intrinsic:
        return "{b}, {a}, {c}, i32 0, i32 0, i32 0"
    return "{b}, {a}, {c}" if atom.total is F32 else "i1 1, {b}, i1 1, {a}, {c}, i1 0"


class AmdgpuEmitter(GpuEmitter):
    EFFECTS = effects.OnGpus, effects.OnAmd
    EXP2 = "llvm.amdgcn.exp2.f32"
    RECIPROCAL = "llvm.amdgcn.rcp.f32"
    # LLVM would wait for every transfer before each read of LDS. Told that they never meet, it leaves the waits to us.
    shared_access = ", !noalias !1"
    _transfers = False

    def __init__(self, function: GpuFunction, gpu: Gpu) -> None:
        super().__init__(function, gpu)
        self._data: dict[Expr, bool] = {}

    def module(self) -> str:
        self.out.stack_space = 5
        function = self.function
        body = self._body()
        preload = " inreg" if self.gpu.has("preload") else ""
        parameters = [f"{self._parameter_type(p)}{preload} %p{n}" for n, p in enumerate(function.parameters)]
        attributes = {
            "uniform-work-group-size": "true",
            "amdgpu-flat-work-group-size": f"{function.threads},{function.threads}",
        }
        if self.gpu.has("mfma") and function.accumulators > MOST_ORDINARY_ACCUMULATORS:
            attributes["amdgpu-agpr-alloc"] = str(function.accumulators)
        if function.resident:  # A unit has four SIMDs.
            attributes["amdgpu-waves-per-eu"] = str(max(function.resident * function.threads // self.gpu.wave // 4, 1))
        lines = [
            f'target triple = "{TRIPLE}"',
            f"@shared = internal addrspace(3) global [{function.shared_bytes} x i8] poison, align 16",
            f"define protected amdgpu_kernel void @{function.name}({', '.join(parameters)}) #0 "
            "!reqd_work_group_size !0 {",
            *body,
            "attributes #0 = { convergent nounwind " + " ".join(f'"{k}"="{v}"' for k, v in attributes.items()) + " }",
            f"!0 = !{{i32 {function.threads}, i32 1, i32 1}}",
            '!1 = !{!2}\n!2 = distinct !{!2, !3, !"transfers"}\n!3 = distinct !{!3}',
            '!llvm.module.flags = !{!4}\n!4 = !{i32 1, !"amdhsa_code_object_version", i32 500}',
        ]
        return "\n".join(lines) + "\n"

    def _arithmetic(self, node: Expr, args: list[Value]) -> Value:
        """LLVM selects `0.0 - x` as a negated operand of whatever uses it, which is -0.0 at 0. So zeros are hidden."""
        if node.op in ("add", "sub") and node.dtype.is_float:
            for n, term in enumerate(node.args):
                is_minuend = node.op == "sub" and n == 0
                if self._may_fold_to_zero(term) and (is_minuend or _may_be_negated(node.args[1 - n])):
                    args[n] = self._opaque(args[n])
        return super()._arithmetic(node, args)

    def _opaque(self, x: Value) -> Value:
        return self.out.pure(x.element, x.width, f'call {x.type} asm "", "=v,0"({x}) nounwind willreturn memory(none)')

    def _may_fold_to_zero(self, term: Expr) -> bool:
        if term.op == "select":
            return any(map(self._may_fold_to_zero, term.args[1:]))
        return term.attr == 0 if term.op == "const" else not self._is_data(term)

    def _is_data(self, root: Expr) -> bool:
        """Whether LLVM cannot know it. It may know positions, masks, sides of selects, and what variables start as."""
        is_data = self._data
        for node in postorder([root], lambda node: () if node in is_data or node.op == "load" else node.args):
            if node in is_data:
                continue
            if node.op == "load":
                is_data[node] = node.args[2] is TRUE
            elif node.op == "variable":
                is_data[node] = node not in self.slots
            elif node.op == "select":
                is_data[node] = all(is_data[side] for side in node.args[1:])
            elif node.op == "rearrange":
                is_data[node] = all(is_data[part] for part in node.args[:-1])
            else:
                is_data[node] = node.dtype is not INDEX and any(is_data[operand] for operand in node.args)
        return is_data[root]

    def _effect(self, effect: Effect, args: list[Value], results: Sequence[Expr]) -> Sequence[Value]:
        match effect:
            case effects.ThreadId():
                return [self._as_index(self._call("i32", "llvm.amdgcn.workitem.id.x"))]
            case effects.BlockId():
                return [self._as_index(self._call("i32", "llvm.amdgcn.workgroup.id.x"))]
            case effects.Uniform():
                return [self._as_index(self._call("i32", "llvm.amdgcn.readfirstlane.i32", self._as_word(*args)))]
            case effects.Exchange():
                return self._exchange(effect, *args)
            case effects.Barrier():
                self._barrier()
            case effects.KeepOrder():
                self.out.line("call void @llvm.amdgcn.sched.barrier(i32 0)")
            case effects.WaveBarrier():
                self._fenced("wavefront", "wave.barrier")
            case effects.AwaitTransfers(in_flight):
                self._wait(min(in_flight, _LARGEST_COUNT), for_lds=False)
            case effects.Transfer(size_bytes=size):
                self._transfer(size, *args)
            case effects.LoadTransposed():
                return self._load_transposed(*args)
            case effects.Multiply(atom):
                return self._multiply(atom, *args)
        return []

    def _exchange_word(self, word: Value, distance: int) -> Value:
        if distance < 32:  # The pattern is an AND mask, an OR mask and an XOR mask, of five bits each.
            return self._call("i32", "llvm.amdgcn.ds.swizzle", word, f"i32 {distance << 10 | 31}")
        lane = self._call("i32", "llvm.amdgcn.workitem.id.x")
        partner = self.out.binary("shl", self.out.binary("xor", lane, Value("i32", 0, "32")), Value("i32", 0, "2"))
        return self._call("i32", "llvm.amdgcn.ds.bpermute", partner, word)

    def _wait(self, transfers: int, for_lds: bool) -> None:
        """gfx9's counters: vmcnt in bits 0-3 and 14-15, expcnt in 4-6, and lgkmcnt in 8-11."""
        counts = transfers & 15 | transfers >> 4 << 14 | 0x70 | (0 if for_lds else 0xF00)
        self.out.line(f"call void @llvm.amdgcn.s.waitcnt(i32 {counts})")

    def _fenced(self, scope: str, intrinsic: str) -> None:
        self.out.line(f'fence syncscope("{scope}") release')
        self.out.line(f"call void @llvm.amdgcn.{intrinsic}()")
        self.out.line(f'fence syncscope("{scope}") acquire')

    def _barrier(self) -> None:
        if self._transfers:  # A workgroup's fence would wait for the transfers that are meant to stay in flight.
            self._wait(_LARGEST_COUNT, for_lds=True)
        self._fenced("wavefront" if self._transfers else "workgroup", "s.barrier")

    def _transfer(
        self, size_bytes: int, destination: Value, base: Value, is_wanted: Value, offset: Value, is_real: Value
    ) -> None:
        out = self.out
        self._transfers = True
        size = out.select(is_wanted, Value("i64", 0, str(_BUFFER_BYTES)), Value("i64", 0, "0"))
        buffer = out.pure(
            "ptr addrspace(8)",
            0,
            f"call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc.p8.p1({base}, i16 0, {size}, i32 {_BUFFER_FLAGS})",
        )
        offset = out.select(is_real, self._as_word(offset), Value("i32", 0, str(_BUFFER_BYTES - 2**32)))
        arguments = f"{buffer}, {destination}, i32 {size_bytes}, {offset}, i32 0, i32 0, i32 0"
        out.line(f"call void @llvm.amdgcn.raw.ptr.buffer.load.lds({arguments}), !alias.scope !1")

    def _load_transposed(self, address: Value) -> list[Value]:
        halves = self.out.effect("i16", 4, f"call <4 x i16> @llvm.amdgcn.ds.read.tr16.b64({address}), !noalias !1")
        return [self.out.pure("i32", 2, f"bitcast {halves} to <2 x i32>")]

    def _multiply(self, atom: MatrixAtom, a: Value, b: Value, c: Value) -> list[Value]:
        element = "float" if atom.total is F32 else "i32"
        for n in range(atom.repeats):
            words = range(n * max(a.width, 1) // atom.repeats, (n + 1) * max(a.width, 1) // atom.repeats)
            parts = (self.out.rearrange([x], words) for x in (a, b))
            operand = _operand_type(atom, len(words))
            left, right = (self.out.pure(operand, 0, f"bitcast {x} to {operand}") for x in parts)
            c = self._call(element, atom.intrinsic, _arguments(atom).format(a=left, b=right, c=c), width=c.width)
        return [c]
