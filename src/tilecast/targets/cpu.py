"""The CPUs that code can be generated for. Generators ask what a CPU can do, never what it is called."""

from dataclasses import dataclass, replace

from tilecast.runtime.abi import AMX
from tilecast.runtime.machine import cpu_features
from tilecast.runtime.system import HOST_ARCHITECTURE, system
from tilecast.support.cache import entry_path, read_entry, write_entry
from tilecast.support.dtypes import DType
from tilecast.targets.architectures import AARCH64, ARCHITECTURES, RISCV64, X86_64, Architecture

KIB = 1024


@dataclass(frozen=True)
class Cpu:
    name: str
    features: tuple[str, ...]  # In LLVM's spelling. Code uses these and nothing more, and needs them all to run.
    vector_bytes: int
    registers: int  # The vector registers that a kernel can count on.
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 256 * KIB
    architecture: Architecture = X86_64
    tuning: str = ""  # The core whose timings LLVM schedules for, if LLVM does not know it by `name`.
    slow_atoms: tuple[
        str, ...
    ] = ()  # Instructions that it has, but that are slower there than later ones in their table.

    backend = "cpu"
    widens_weights = True
    records_launches = False
    has_row_kernels = True

    @property
    def host(self) -> "Cpu":
        return self

    @property
    def panel(self) -> int:
        """The columns of weights that lie together when several kernels share them: two vectors of f32."""
        return self.vector_bytes // 2

    def lanes(self, dtype: DType) -> int:
        """Types narrower than 32 bits get the same lanes as f32, so that they mix with it."""
        return self.vector_bytes // max(dtype.bytes, 4)


_SSE4 = Cpu("x86-64-v2", ("sse4.2", "popcnt"), 16, 16)
_AVX2 = Cpu("x86-64-v3", (*_SSE4.features, "avx2", "fma", "f16c", "bmi", "bmi2"), 32, 16)
_AVX2_VNNI = replace(_AVX2, name="x86-64-v3-vnni", features=(*_AVX2.features, "avxvnni"), tuning="alderlake")
_AVX512 = Cpu(
    "x86-64-v4", (*_AVX2.features, "avx512f", "avx512vl", "avx512bw", "avx512dq"), 64, 32, l2_bytes=1024 * KIB
)
_AVX512_BF16 = replace(
    _AVX512, name="x86-64-v4-bf16", features=(*_AVX512.features, "avx512vnni", "avx512bf16"), tuning="cooperlake"
)
_AMX = replace(_AVX512_BF16, name="x86-64-v4-amx", features=(*_AVX512_BF16.features, *AMX), tuning="sapphirerapids")
# Of its 32 registers, two stay free: LLVM loads the numbers of several rows ahead, and a fuller tile spills.
_NEON = Cpu("aarch64", ("neon",), 16, 30, l2_bytes=512 * KIB, architecture=AARCH64, tuning="generic")
_NEON_DOT = replace(_NEON, name="aarch64-dotprod", features=(*_NEON.features, "dotprod"))
_NEON_BF16 = replace(_NEON, name="aarch64-bf16", features=(*_NEON_DOT.features, "bf16"))
_NEON_I8MM = replace(_NEON, name="aarch64-i8mm", features=(*_NEON_BF16.features, "i8mm"))
# The extension promises 128 bits, and the code runs on any longer vectors too. Register v0 is kept for masks.
_RVV = Cpu("riscv64", ("v",), 16, 31, architecture=RISCV64, tuning="generic")


def _chips(level: Cpu, names: str, *extra: str, l1: int = 32, l2: int) -> list[Cpu]:
    chip = replace(level, features=(*level.features, *extra), l1_bytes=l1 * KIB, l2_bytes=l2 * KIB, tuning="")
    return [replace(chip, name=name) for name in names.split()]


_LEVELS = {
    X86_64: (_SSE4, _AVX2, _AVX2_VNNI, _AVX512, _AVX512_BF16, _AMX),
    AARCH64: (_NEON, _NEON_DOT, _NEON_BF16, _NEON_I8MM),
    RISCV64: (_RVV,),
}
_HOST_LEVELS = _LEVELS[ARCHITECTURES[HOST_ARCHITECTURE]]
OLDEST_CPU = _HOST_LEVELS[0]  # Of this machine's architecture.
CPUS = {
    cpu.name: cpu
    for cpu in (
        *_LEVELS[X86_64],
        *_chips(_SSE4, "nehalem westmere sandybridge ivybridge", l2=256),
        *_chips(_AVX2, "haswell broadwell skylake", l2=256),
        *_chips(_AVX2_VNNI, "alderlake raptorlake meteorlake arrowlake lunarlake", l2=1280),
        *_chips(replace(_AVX2, slow_atoms=("vpmaddubsw",)), "znver1 znver2 znver3", l2=512),
        *_chips(_AVX512, "skylake-avx512", l2=1024),
        *_chips(_AVX512, "cascadelake cooperlake", "avx512vnni", l2=1024),
        *_chips(_AVX512, "icelake-client rocketlake", "avx512vnni", l1=48, l2=512),
        *_chips(_AVX512, "icelake-server tigerlake", "avx512vnni", l1=48, l2=1280),
        *_chips(_AMX, "sapphirerapids emeraldrapids graniterapids", "avx512fp16", l1=48, l2=2048),
        *_chips(_AVX512_BF16, "znver4", l2=1024),
        *_chips(_AVX512_BF16, "znver5", l1=48, l2=1024),
        *_LEVELS[AARCH64],
        *_chips(_NEON, "cortex-a72", l2=512),
        *_chips(_NEON_DOT, "cortex-a76 cortex-a78", l1=64, l2=512),
        *_chips(_NEON_DOT, "neoverse-n1", l1=64, l2=1024),
        *_chips(_NEON_I8MM, "neoverse-n2 neoverse-v1 neoverse-v2", l1=64, l2=1024),
        *_LEVELS[RISCV64],
    )
}


def any_cpu(architecture: Architecture) -> Cpu:
    """For code that has no vectors and must run before anything is known of the CPU."""
    return replace(_LEVELS[architecture][0], features=())


def _host_name() -> str:
    """LLVM's name for this CPU. It is kept on disk, since a warm start loads no LLVM."""
    entry = entry_path("hosts", f"{system.cpu_identity()} {sorted(cpu_features())}")
    if (stored := read_entry(entry)) is not None:
        return stored.decode()
    from llvmlite import binding

    name: str = binding.get_host_cpu_name()
    write_entry(entry, name.encode())
    return name


def host_cpu() -> Cpu:
    """This machine's CPU by name if it is known and all there, as a virtual machine's may not be, or else by level."""
    candidates = [CPUS.get(_host_name(), _HOST_LEVELS[-1]), *reversed(_HOST_LEVELS)]
    return next((cpu for cpu in candidates if cpu_features().issuperset(cpu.features)), OLDEST_CPU)
