"""The GPUs that code can be generated for. Generators ask what a GPU can do, never what it is called."""

from dataclasses import dataclass, replace

from tilecast.targets.banks import BANKS_IN_ORDER, CDNA4_BANKS, CDNA_BANKS, Banks
from tilecast.targets.cpu import KIB, OLDEST_CPU

MOST_ORDINARY_ACCUMULATORS = 128  # Registers of a thread. More need a second file of them, which only CDNA has.


@dataclass(frozen=True)
class Gpu:
    name: str
    backend: str
    driver: str
    wave: int  # Threads that run in lockstep.
    shared_bytes: int  # What one block may use.
    units: int  # Compute units of the family's usual card. Heuristics use it, and no result depends on it.
    unit_registers: int  # 32-bit words.
    thread_registers: int
    products_per_cycle: int  # Of one unit, on 16-bit floats.
    features: frozenset[str]
    banks: Banks = BANKS_IN_ORDER
    reserved_shared_bytes: int = 0  # What the system takes of a unit's for each block.

    host = OLDEST_CPU
    widens_weights = False
    records_launches = True
    has_row_kernels = False

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def capability(self) -> tuple[int, int]:
        """An NVIDIA chip's compute capability."""
        return divmod(int(self.name.removeprefix("sm_").removesuffix("a")), 10)

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many blocks one unit can hold. `registers` are a thread's."""
        reserved = self.reserved_shared_bytes
        by_memory = (self.shared_bytes + reserved) // max(shared_bytes + reserved, 1)
        return min(by_memory, self.unit_registers // (threads * registers))

    def __str__(self) -> str:
        return f"{self.name} with {self.units} units and {', '.join(sorted(self.features))}"


def _chip(base: Gpu, name: str, shared_kib: int, units: int, rate: int, *more: str) -> Gpu:
    features = base.features.union(more)
    return replace(
        base, name=name, shared_bytes=shared_kib * KIB, units=units, products_per_cycle=rate, features=features
    )


_AMPERE = frozenset({"mma", "ldmatrix", "async_copy", "bf16_rounding"})
_NVIDIA = Gpu("", "nvidia", "cuda", 32, 0, 0, 65536, 255, 0, _AMPERE, reserved_shared_bytes=KIB)
_CDNA = Gpu("", "amd", "hip", 64, 0, 0, 131072, 512, 0, frozenset({"mfma"}), CDNA_BANKS)
_CDNA4 = replace(_CDNA, banks=CDNA4_BANKS)
_RDNA = Gpu("", "amd", "hip", 32, 0, 0, 98304, 256, 0, frozenset())

GPUS = {
    gpu.name: gpu
    for gpu in (
        _chip(_NVIDIA, "sm_80", 163, 108, 1024),
        _chip(_NVIDIA, "sm_86", 99, 82, 512),
        _chip(_NVIDIA, "sm_89", 99, 128, 512),
        _chip(_NVIDIA, "sm_90a", 227, 132, 2048, "wgmma", "tma", "dependent_launch"),
        _chip(_NVIDIA, "sm_100a", 227, 148, 1024, "tma", "dependent_launch"),
        _chip(_NVIDIA, "sm_120a", 99, 170, 512, "tma", "dependent_launch"),
        _chip(_CDNA, "gfx90a", 64, 104, 512, "mfma_int8_k16", "mfma_flushes_subnormals"),
        _chip(_CDNA, "gfx942", 64, 304, 1024, "mfma_int8_k32", "preload"),
        _chip(_CDNA4, "gfx950", 160, 256, 2048, "mfma_deep", "preload", "dma", "transposing_read", "bf16_rounding"),
        _chip(_RDNA, "gfx1100", 64, 96, 256, "wmma_replicated"),
        _chip(_RDNA, "gfx1201", 64, 64, 512, "wmma"),
    )
}

# Other names for the chips above, each with its number of compute units.
PRODUCTS = {
    product: replace(GPUS[chip], units=units)
    for chip, products in {
        "sm_80": {"a100": 108, "a30": 56},
        "sm_86": {"a10": 72, "rtx3090": 82},
        "sm_89": {"l4": 58, "l40s": 142, "rtx4090": 128},
        "sm_90a": {"sm_90": 132, "h100": 132, "h200": 132},
        "sm_100a": {"sm_100": 148, "b200": 148},
        "sm_120a": {"sm_120": 170, "rtx5090": 170},
        "gfx90a": {"mi210": 104, "mi250": 104, "mi250x": 110},
        "gfx942": {"mi300a": 228, "mi300x": 304, "mi325x": 304},
        "gfx950": {"mi350x": 256, "mi355x": 256},
        "gfx1100": {"rx7900xtx": 96, "w7900": 96},
        "gfx1201": {"rx9070xt": 64, "r9700": 64},
    }.items()
    for product, units in products.items()
}
