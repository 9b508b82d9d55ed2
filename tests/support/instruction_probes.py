"""Kernels of one instruction each, to hold the emulator to real hardware.

`make record-instructions` runs them on this machine's NVIDIA GPU, and records their PTX, inputs and
outputs in FILE. `test_instruction_fixtures.py` replays such recordings on the emulator.
"""

import itertools
import json
import sys
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from tilecast.runtime.gpu import open_device
from tilecast.runtime.gpu.device import KernelCode, Launch
from tilecast.support.launch import TensorMap
from tilecast.targets.sparse_mma import VARIANTS

SHARED_BYTES = 2**15
TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


@dataclass
class Probe:
    name: str
    ptx: str
    data: np.ndarray
    threads: int
    output_bytes: int
    tensor: dict = field(default_factory=dict)  # A tensor map's fields, and whether it is onto the output.

    def run(self, device):
        with device.current():
            source = device.allocate(self.data.nbytes)
            result = device.allocate(self.output_bytes)
            output = np.zeros(self.output_bytes, np.uint8)
            device.upload(source.handle, self.data, 0)
            device.upload(result.handle, output, 0)
            fields = {key: value for key, value in self.tensor.items() if key != "is_output"}
            maps = [TensorMap((result if self.tensor["is_output"] else source).handle, **fields)] if fields else []
            code = KernelCode("probe", self.threads, SHARED_BYTES + 8, 1, 0, False, self.ptx.encode())
            launch = Launch(code, device.load(code), 1, [source.handle, result.handle], maps)
            device.launch(launch, 0)
            device.download(output, result.handle, 0)
            device.synchronize(0)
        return output


def kernel(chip, lines, has_map=False):
    """%rd1 and %rd2 are the input and the output, %rd3 is the thread, and %r200 the start of shared memory."""
    parameters = ".param .u64 input, .param .u64 output" + ", .param .align 64 .b8 map[128]" * has_map
    head = [
        ".reg .b32 %r<256>; .reg .b64 %rd<16>; .reg .pred %p<4>;",
        "ld.param.b64 %rd1, [input]; ld.param.b64 %rd2, [output];",
        "mov.u32 %r201, %tid.x; cvt.u64.u32 %rd3, %r201; mov.u32 %r200, shared;",
    ]
    return "\n".join(
        [
            f".version 8.7\n.target {chip}\n.address_size 64\n.extern .shared .align 1024 .b8 shared[];",
            f".visible .entry probe({parameters})",
            "{",
            *(f"  {line}" for line in (*head, *lines, "ret;")),
            "}\n",
        ]
    )


def registers(first, count):
    return "{" + ", ".join(f"%r{first + n}" for n in range(count)) + "}"


def per_thread(verb, base, first, count, start=0):
    """Move a run of registers from or to each thread's own words."""
    places = [f"[%rd4+{start + 4 * n}]" for n in range(count)]
    pairs = [(f"%r{first + n}", place)[:: 1 if verb == "ld" else -1] for n, place in enumerate(places)]
    return [f"mad.lo.u64 %rd4, %rd3, {4 * count}, {base};", *(f"{verb}.global.b32 {a}, {b};" for a, b in pairs)]


def whole_shared(is_filled, size, threads):
    """Copy all of shared memory from the input, or to the output."""
    lines = [f"mad.lo.u64 %rd4, %rd3, 16, {'%rd1' if is_filled else '%rd2'}; mad.lo.u32 %r202, %r201, 16, %r200;"]
    for at, four in ((start, registers(204, 4)) for start in range(0, size, 16 * threads)):
        ends = (f"global.v4.b32 {{}}[%rd4+{at}]{{}};", f"shared.v4.b32 {{}}[%r202+{at}]{{}};")[
            :: 1 if is_filled else -1
        ]
        lines += ["ld." + ends[0].format(f"{four}, ", ""), "st." + ends[1].format("", f", {four}")]
    return [*lines, "fence.proxy.async.shared::cta; bar.sync 0;"]


def words(generator, kind, *shape):
    """Words of numbers so small that no sum of their products is rounded."""
    if kind not in TYPES:
        return generator.integers(2**32, size=shape, dtype=np.uint32)
    count = 4 // np.dtype(TYPES[kind]).itemsize
    return generator.integers(-3, 4, (*shape, count)).astype(TYPES[kind]).view(np.uint32)[..., 0]


def metadata(generator, kind, threads, is_ordered=True):
    pairs = [(0, 1), (2, 3)] if kind == "tf32" else itertools.permutations(range(4), 2)
    legal = [first | second << 2 for first, second in pairs if first < second or not is_ordered]
    return (generator.choice(legal, (threads, 8)) << 4 * np.arange(8)).sum(1, keepdims=True).astype(np.uint32)


def sums(generator, kind):
    if kind != "s32":
        return words(generator, kind, 32, 4)
    return (2**31 + generator.integers(-2000, 2000, (32, 4))).astype(np.uint32)  # Where satfinite shows.


def mma_probes(generator, chip):
    def probe(name, opcode, counts, kinds, sparse="", is_ordered=True):
        a, b, c = (registers(4 * n, count) for n, count in enumerate(counts))
        instruction = f"{opcode} {registers(16, counts[2])}, {a}, {b}, {c}{sparse};"
        operands = [words(generator, kind, 32, 4) for kind in kinds[:2]]
        data = np.hstack([*operands, sums(generator, kinds[2]), metadata(generator, kinds[0], 32, is_ordered)])
        lines = [*per_thread("ld", "%rd1", 0, 13), instruction, *per_thread("st", "%rd2", 16, counts[2])]
        return Probe(name, kernel(chip, lines), data, 32, 128 * counts[2])

    for v in (variant for variant in VARIANTS if variant.runs_on(chip) and not variant.kind):
        counts = (v.operand_registers, v.operand_registers, v.total_registers)
        kinds = (v.a, v.b, v.total)
        for selector in v.selectors:
            yield probe(f"{v.opcode} {selector}", v.opcode, counts, kinds, f", %r12, {selector}", v.is_ordered)
    for kind, k, total in (("f16", 16, "f32"), ("bf16", 16, "f32"), ("tf32", 8, "f32"), ("s8", 32, "s32")):
        opcode = f"mma.sync.aligned.m16n8k{k}.row.col.{total}.{kind}.{kind}.{total}"
        yield probe(opcode, opcode, (4, 2, 4), (kind, kind, total))


def matrix_move_probes(generator, chip):
    scattered = "mad.lo.u32 %r203, %r201, 176, 48; and.b32 %r203, %r203, 496; add.u32 %r203, %r203, %r200;"
    for count, transposed in itertools.product((1, 2, 4), ("", ".trans")):
        form = f"matrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16"
        data = words(generator, "u16", 32, 4)
        filled = [*whole_shared(True, 512, 32), scattered]
        lines = [*filled, f"ld{form} {registers(0, count)}, [%r203];", *per_thread("st", "%rd2", 0, count)]
        yield Probe(f"ld{form}", kernel(chip, lines), data, 32, 128 * count)
        lines = [*filled, *per_thread("ld", "%rd1", 0, 4), f"st{form} [%r203], {registers(0, count)}; bar.sync 0;"]
        yield Probe(f"st{form}", kernel(chip, lines + whole_shared(False, 512, 32)), data, 32, 512)


def wgmma_probes(generator, chip):
    for kind, k, total in (("bf16", 16, "f32"), ("f16", 16, "f32"), ("tf32", 8, "f32"), ("s8", 32, "s32")):
        image = words(generator, kind, SHARED_BYTES // 4)
        own = np.hstack([words(generator, kind, 128, 4), metadata(generator, kind, 128)])
        data = np.concatenate([image, own.ravel()])
        is_16_bit = kind in ("f16", "bf16")
        selectors = [None, 0] if kind == "s8" else [None, 0, 1]
        forms = itertools.product((16, 32, 64, 128), (0, 1)[: 1 + is_16_bit], selectors, (False, True))
        for width, transposed, selector, in_registers in forms:
            is_too_narrow = selector is not None and width == 32 and not transposed
            if is_too_narrow or (kind != "bf16" and width != 128):
                continue
            # Distances that no other reading of the two fields would get right.
            leading, stride = (1024, 4096) if transposed and width > 16 else (256, 2048)
            advanced = 64 * (width == 128 and not transposed)
            upper = stride // 16 | {16: 0, 128: 1, 64: 2, 32: 3}[width] << 30
            lines = [*whole_shared(True, SHARED_BYTES, 128), *per_thread("ld", "%rd1", 0, 5, SHARED_BYTES)]
            for number, start in ((5, advanced), (6, SHARED_BYTES // 2 + advanced)):
                lines += [
                    f"shr.u32 %r203, %r200, 4; add.u32 %r203, %r203, {start // 16 + (leading // 16 << 16)};",
                    f"mov.b64 %rd{number}, {{%r203, {upper}}};",
                ]
            operands = [registers(16, 16), registers(0, 4) if in_registers else "%rd5", "%rd6"]
            operands += ["%r4", str(selector)] * (selector is not None) + ["0"] + ["1", "1"] * (total == "f32")
            operands += [str(transposed)] * is_16_bit * (2 - in_registers)
            shape = f"{'.sp' * (selector is not None)}.sync.aligned.m64n32k{k * (1 + (selector is not None))}"
            opcode = f"wgmma.mma_async{shape}.{total}.{kind}.{kind}"
            lines += ["wgmma.fence.sync.aligned;", f"{opcode} {', '.join(operands)};"]
            lines += ["wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"]
            name = f"{opcode} swizzle={width} transposed={transposed} selector={selector} registers={in_registers}"
            yield Probe(name, kernel(chip, lines + per_thread("st", "%rd2", 16, 16)), data, 128, 128 * 64)


def tma_probes(generator, chip):
    data = words(generator, "u16", 3 * 20 * 36)
    for width, is_swizzled in ((32, True), (64, True), (128, True), (128, False)):
        size = 16 * width
        box = (width // 2, 16, 1)
        tensor = {
            "item_bytes": 2,
            "extents": (70, 20, 3),
            "strides": (144, 2880),
            "box": box,
            "is_swizzled": is_swizzled,
        }
        # The box overhangs the tensor in both of its dimensions.
        corner = f"mov.u32 %r1, {80 - width // 2}; mov.u32 %r2, 9; mov.u32 %r3, 1;"
        start = [corner, "mov.b64 %rd5, map; cvta.param.u64 %rd5, %rd5; setp.eq.u32 %p1, %r201, 0;"]
        mbarrier = f"[%r200+{SHARED_BYTES}]"
        place = "[%rd5, {%r1, %r2, %r3}]"
        load = [
            f"@%p1 mbarrier.init.shared::cta.b64 {mbarrier}, 1; fence.proxy.async.shared::cta; bar.sync 0;",
            f"@%p1 mbarrier.arrive.expect_tx.shared::cta.b64 _, {mbarrier}, {size};",
            "@%p1 cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
            f"[%r200], {place}, {mbarrier};",
            f"again: mbarrier.try_wait.parity.shared::cta.b64 %p2, {mbarrier}, 0; @!%p2 bra again;",
            *whole_shared(False, size, 32),
        ]
        store = [
            *whole_shared(True, size, 32),
            f"@%p1 cp.async.bulk.tensor.3d.global.shared::cta.bulk_group {place}, [%r200];",
            "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;",
        ]
        for verb, lines, output_bytes in (("load", load, size), ("store", store, data.nbytes)):
            name = f"TMA {verb} width={width} swizzled={is_swizzled}"
            described = tensor | {"is_output": verb == "store"}
            yield Probe(name, kernel(chip, start + lines, True), data, 32, output_bytes, described)


def probes(chip):
    generator = np.random.default_rng(0)
    yield from mma_probes(generator, chip)
    if chip == "sm_90a":
        for family in (matrix_move_probes, wgmma_probes, tma_probes):
            yield from family(generator, chip)


def record(device, chip, path):
    inputs = {}
    outputs = []
    cases = []
    for probe in probes(chip):
        outputs.append(probe.run(device))
        cases.append(vars(probe) | {"data": inputs.setdefault(probe.data.tobytes(), len(inputs))})
    manifest = {"device": device.name, "chip": chip, "input_bytes": list(map(len, inputs)), "cases": cases}
    parts = {"manifest": json.dumps(manifest).encode(), "inputs": b"".join(inputs), "outputs": b"".join(outputs)}
    np.savez_compressed(path, **{name: np.frombuffer(part, np.uint8) for name, part in parts.items()})


def recorded(path):
    """Each probe of a recording, with what the hardware gave."""
    with np.load(path) as file:
        manifest = json.loads(file["manifest"].tobytes())
        inputs = np.split(file["inputs"], np.cumsum(manifest["input_bytes"])[:-1])
        outputs = np.split(file["outputs"], np.cumsum([case["output_bytes"] for case in manifest["cases"]])[:-1])
    cases = (Probe(**case | {"data": inputs[case["data"]]}) for case in manifest["cases"])
    return list(zip(cases, outputs, strict=True))


if __name__ == "__main__":
    from tilecast.targets import find_target

    record(open_device("cuda", None), find_target("cuda").name, sys.argv[1])
