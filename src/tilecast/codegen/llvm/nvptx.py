"""GPU kernels as LLVM modules for NVIDIA's chips."""

import re
from collections.abc import Sequence

from tilecast.codegen.llvm.gpu import GLOBAL_POINTER, SHARED_POINTER, GpuEmitter
from tilecast.codegen.llvm.text import Value, Writer
from tilecast.codegen.llvm.workers import Machine
from tilecast.ir.expr import Expr
from tilecast.ir.kernel import effects
from tilecast.ir.kernel.effects import Effect
from tilecast.support.dtypes import F16, F32, DType
from tilecast.targets.gpu import Gpu
from tilecast.targets.matrix_atoms import METADATA_DEPTH, MatrixAtom

TRIPLE = "nvptx64-nvidia-cuda"

# Effects that are one piece of PTX. $n is an operand, and {0} the effect.
_ASSEMBLY: dict[type[Effect], str] = {
    effects.LaunchDependents: "griddepcontrol.launch_dependents;",
    effects.GridDependencyWait: "griddepcontrol.wait;",
    effects.WaveBarrier: "bar.warp.sync -1;",
    effects.NamedBarrier: "bar.sync $0, {0.threads};",
    effects.NamedArrive: "bar.arrive $0, {0.threads};",
    effects.ClusterArrive: "barrier.cluster.arrive.relaxed.aligned;",
    effects.ClusterWait: "barrier.cluster.wait.aligned;",
    effects.GrowRegisters: "setmaxnreg.inc.sync.aligned.u32 {0.count};",
    effects.ShrinkRegisters: "setmaxnreg.dec.sync.aligned.u32 {0.count};",
    effects.CommitCopies: "cp.async.commit_group;",
    effects.AwaitCopies: "cp.async.wait_group {0.in_flight};",
    effects.MBarrierInit: "mbarrier.init.shared::cta.b64 [$0], {0.arrivals};",
    effects.FenceMBarrierInit: "fence.mbarrier_init.release.cluster;",
    effects.MBarrierArrive: "mbarrier.arrive.shared::cta.b64 _, [$0];",
    effects.MBarrierArriveIn: "{{ .reg .b32 peer; mapa.shared::cluster.u32 peer, $0, $1; "
    "mbarrier.arrive.shared::cluster.b64 _, [peer]; }}",
    effects.MBarrierArriveAfterCopies: "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];",
    effects.MBarrierExpect: "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {0.size_bytes};",
    effects.MBarrierWait: "{{ .reg .pred done; wait${{:uid}}: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; "
    "@!done bra wait${{:uid}}; }}",
    effects.ProxyFence: "fence.proxy.async.shared::cta;",
    effects.PrefetchTensorMap: "prefetch.tensormap [$0];",
    effects.CommitStores: "cp.async.bulk.commit_group;",
    effects.AwaitStoreReads: "cp.async.bulk.wait_group.read {0.in_flight};",
    effects.CommitProducts: "wgmma.commit_group.sync.aligned;",
}
# These also hold the accumulators in place, so that LLVM moves no use of them across.
_ASSEMBLY_AROUND_PRODUCTS: dict[type[Effect], str] = {
    effects.OpenProducts: "wgmma.fence.sync.aligned;",
    effects.AwaitProducts: "wgmma.wait_group.sync.aligned {0.in_flight};",
}
_SPECIAL_REGISTERS: dict[type[Effect], str] = {
    effects.ThreadId: "tid",
    effects.BlockId: "ctaid",
    effects.BlockCount: "nctaid",
}
_CONSTRAINTS = {"i32": "r", "float": "f", "i64": "l", "ptr": "l", GLOBAL_POINTER: "l"}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


def machine(gpu: Gpu) -> Machine:
    """The oldest PTX that has what kernels use, so that older drivers take it."""
    return Machine(TRIPLE, gpu.name, "+ptx87" if gpu.capability >= (10, 0) else "+ptx85")


def kernel_machine(gpu: Gpu) -> Machine:
    """From sm_100 on LLVM fails on some pairs of integers. Outside assembly, kernels need only sm_89."""
    return machine(gpu)._replace(chip="sm_89") if gpu.capability >= (10, 0) else machine(gpu)


def retargeted(ptx: bytes, gpu: Gpu) -> bytes:
    return re.sub(rb"(?m)^\.target \w+", b".target " + gpu.name.encode(), ptx)


def _call_matrix_intrinsic(out: Writer, name: str, arguments: Sequence[object], totals: Sequence[Value]) -> list[Value]:
    returned = "{" + ", ".join(total.type for total in totals) + "}"
    result = out.effect(returned, 0, f"call {returned} @{name}({', '.join(map(str, arguments))})")
    return [out.effect(total.element, total.width, f"extractvalue {result}, {n}") for n, total in enumerate(totals)]


def _references(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + n}" for n in range(count)) + "}"


class NvptxEmitter(GpuEmitter):
    EFFECTS = effects.OnGpus, effects.OnNvidia
    EXP2 = "llvm.nvvm.ex2.approx.ftz.f32"
    RECIPROCAL = "llvm.nvvm.rcp.approx.ftz.f"
    loop_notes = ", !llvm.loop !0"  # ptxas would unroll loops that are as long as they should be, and spill.

    def module(self) -> str:
        function = self.function
        body = self._body()
        parameters = [
            f'ptr byval([128 x i8]) align 64 "nvvm.grid_constant" %p{n}'
            if parameter in function.tensor_maps
            else f"{self._parameter_type(parameter)} %p{n}"
            for n, parameter in enumerate(function.parameters)
        ]
        attributes = [f'"nvvm.reqntid"="{function.threads}"']
        if function.resident > 0:
            attributes.append(f'"nvvm.minctasm"="{function.resident}"')
        if function.cluster > 1:
            attributes.append(f'"nvvm.cluster_dim"="{function.cluster},1,1"')
        lines = [
            f'target triple = "{TRIPLE}"',
            "@shared = external addrspace(3) global [0 x i8], align 1024",
            f"define ptx_kernel void @{function.name}({', '.join(parameters)}) #0 {{",
            *body,
            f"attributes #0 = {{ convergent nounwind {' '.join(attributes)} }}",
            '!0 = distinct !{!0, !1}\n!1 = !{!"llvm.loop.unroll.disable"}',
        ]
        return "\n".join(lines) + "\n"

    def _parameter_type(self, parameter: Expr) -> str:
        return "ptr" if parameter in self.function.tensor_maps else super()._parameter_type(parameter)

    def _extreme(self, op: str, dtype: DType, a: Value, b: Value, b_is_number: bool) -> Value:
        if dtype is F32:
            return self.out.intrinsic(f"{op}imum", a, b)
        return super()._extreme(op, dtype, a, b, b_is_number)

    def _assembly(self, text: str, inputs: Sequence[Value] = (), outputs: Sequence[Value] = ()) -> list[Value]:
        """`outputs` are numbered first, and are changed in place."""
        inputs = [self._as_word(x) if x.element in (SHARED_POINTER, "i64") else x for x in inputs]
        constraints = [f"={_CONSTRAINTS[x.element]}" for x in outputs] + [_CONSTRAINTS[x.element] for x in inputs]
        constraints += [*map(str, range(len(outputs))), "~{memory}"]
        returned = "{" + ", ".join(x.type for x in outputs) + "}" if outputs else "void"
        arguments = ", ".join(map(str, [*inputs, *outputs]))
        call = f'call {returned} asm sideeffect "{text}", "{",".join(constraints)}"({arguments}) convergent nounwind'
        if not outputs:
            self.out.line(call)
            return []
        result = self.out.effect(returned, 0, call)
        return [self.out.effect(x.element, 0, f"extractvalue {result}, {n}") for n, x in enumerate(outputs)]

    def _scalars(self, vectors: Sequence[Value]) -> list[Value]:
        return [scalar for vector in vectors for scalar in self.out.unpack(vector)]

    def _vectors(self, scalars: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        remaining = iter(scalars)
        return [self.out.pack([next(remaining) for _ in range(max(vector.width, 1))]) for vector in like]

    def _effect(self, effect: Effect, args: list[Value], results: Sequence[Expr]) -> Sequence[Value]:
        match effect:
            case effects.ThreadId() | effects.BlockId() | effects.BlockCount():
                register = _SPECIAL_REGISTERS[type(effect)]
                return [self._as_index(self._call("i32", f"llvm.nvvm.read.ptx.sreg.{register}.x"))]
            case effects.Barrier():
                self.out.line("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)")
            case effects.KeepOrder():
                pass  # ptxas minds its registers without being told.
            case effects.Uniform():
                return self._uniform(*args)
            case effects.Exchange():
                return self._exchange(effect, *args)
            case effects.CopyAsync(size_bytes=size):
                self._copy_async(size, *args)
            case effects.LoadMatrices():
                return self._load_matrices(effect, *args)
            case effects.StoreMatrices():
                self._store_matrices(effect, *args)
            case effects.TmaLoad():
                self._tma_load(effect, args)
            case effects.TmaStore():
                self._tma_store(effect, args)
            case effects.DescriptorBase():
                return self._descriptor_base(*args)
            case effects.Multiply():
                return self._multiply(effect, *args)
            case effects.MultiplyAsync():
                return self._multiply_async(effect, list(map(self.value, results)), *args)
            case effects.OpenProducts() | effects.AwaitProducts():
                held = list(map(self.value, results))
                text = _ASSEMBLY_AROUND_PRODUCTS[type(effect)].format(effect)
                return self._vectors(self._assembly(text, outputs=self._scalars(held)), held)
            case _:
                self._assembly(_ASSEMBLY[type(effect)].format(effect), args)
        return []

    def _uniform(self, value: Value) -> list[Value]:
        word = self._call("i32", "llvm.nvvm.shfl.sync.idx.i32", "i32 -1", self._as_word(value), "i32 0", "i32 31")
        return [self._as_index(word)]

    def _exchange_word(self, word: Value, distance: int) -> Value:
        return self._call("i32", "llvm.nvvm.shfl.sync.bfly.i32", "i32 -1", word, f"i32 {distance}", "i32 31")

    def _copy_async(self, size: int, destination: Value, source: Value, is_real: Value) -> None:
        copied = self.out.select(is_real, Value("i32", 0, str(size)), Value("i32", 0, "0"))
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
        self._assembly(text, [destination, source, copied])

    def _load_matrices(self, effect: effects.LoadMatrices, address: Value) -> list[Value]:
        count = effect.count
        name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' if effect.is_transposed else ''}.b16.p3"
        if count == 1:
            return [self._call("i32", name, address)]
        return [self.out.pack(_call_matrix_intrinsic(self.out, name, [address], [Value("i32", 0, "")] * count))]

    def _store_matrices(self, effect: effects.StoreMatrices, address: Value, words: Value) -> None:
        form = ".trans" if effect.is_transposed else ""
        text = f"stmatrix.sync.aligned.m8n8.x4{form}.shared.b16 [$0], {_references(1, 4)};"
        self._assembly(text, [address, *self.out.unpack(words)])

    def _tma_load(self, effect: effects.TmaLoad, args: Sequence[Value]) -> None:
        rank = len(effect.coordinates)
        receivers = effect.receivers
        # Later PTX can say that the tile stays in the block, which chips without multicast need to be quick.
        space = "cta" if receivers == 1 and self.gpu.capability >= (10, 0) else "cluster"
        opcode = f"cp.async.bulk.tensor.{rank}d.shared::{space}.global.mbarrier::complete_tx::bytes"
        operands = f"[$0], [$2, {_references(3, rank)}], [$1]"
        multicast = f"{opcode}.multicast::cluster {operands}, {2**receivers - 1};"
        self._assembly(multicast if receivers > 1 else f"{opcode} {operands};", args)

    def _tma_store(self, effect: effects.TmaStore, args: Sequence[Value]) -> None:
        rank = len(effect.coordinates)
        text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [$1, {_references(2, rank)}], [$0];"
        self._assembly(text, args)

    def _descriptor_base(self, address: Value) -> list[Value]:
        """In a cluster, an address also holds the block's number, which a descriptor has no room for."""
        within_block = self.out.binary("and", self._as_word(address), Value("i32", 0, str(2**18 - 1)))
        return [self._as_index(self.out.binary("lshr", within_block, Value("i32", 0, "4")))]

    def _multiply(self, effect: effects.Multiply, a: Value, b: Value, c: Value, *metadata: Value) -> list[Value]:
        out = self.out
        atom = effect.atom
        registers = self._scalars([a, b])
        if atom.operand is F16:
            registers = [out.pure("half", 2, f"bitcast {word} to <2 x half>") for word in registers]
        sparse = [*metadata, f"i32 {_selector(atom, effect.step)}"] if metadata else []
        totals = out.unpack(c)
        return [out.pack(_call_matrix_intrinsic(out, atom.intrinsic, [*registers, *totals, *sparse], totals))]

    def _multiply_async(
        self, effect: effects.MultiplyAsync, held: list[Value], a: Value, b: Value, *metadata: Value
    ) -> list[Value]:
        """ptxas takes the accumulators as read even if they are only replaced, so they are always passed in."""
        atom = effect.atom
        descriptors = effect.descriptors
        inputs: list[Value] = []
        totals = self._scalars(held)
        operands = []
        lines = []
        for name, value, descriptor in zip("ab", (a, b), descriptors, strict=True):
            number = len(totals) + len(inputs)
            if descriptor is None:
                inputs += self.out.unpack(value)
                operands.append(_references(number, value.width))
                continue
            inputs.append(self.out.binary("add", value, self._index(descriptor.leading // 16 << 16)))
            upper = descriptor.stride // 16 | _SWIZZLE_MODES[descriptor.swizzle] << 30
            lines.append(f".reg .b64 tile_{name}; mov.b64 tile_{name}, {{${number}, {upper}}};")
            operands.append(f"tile_{name}")
        if metadata:
            operands += [f"${len(totals) + len(inputs)}", str(_selector(atom, effect.step))]
        operands.append(str(int(effect.adds)))
        if atom.total.is_float:
            operands += ["1", "1"]
        if atom.operand.bits == 16:
            operands += [str(int(each.is_transposed)) for each in descriptors if each is not None]
        shape = f"m64n{2 * len(totals)}k{atom.shape[2]}"
        opcode = f"wgmma.mma_async{'.sp' * len(metadata)}.sync.aligned.{shape}.{atom.intrinsic}"
        text = f"{{ {' '.join(lines)} {opcode} {_references(0, len(totals))}, {', '.join(operands)}; }}"
        return self._vectors(self._assembly(text, [*inputs, *metadata], totals), held)


def _selector(atom: MatrixAtom, step: int) -> int:
    """Which lanes of each four hold the metadata for this step along k."""
    return step % (METADATA_DEPTH // atom.shape[2])
