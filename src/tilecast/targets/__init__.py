"""Hardware facts, as data."""

from dataclasses import replace
from typing import Protocol

from tilecast.errors import InputError, UnsupportedError
from tilecast.runtime.gpu import open_device
from tilecast.targets.cpu import CPUS, Cpu, host_cpu
from tilecast.targets.gpu import GPUS, PRODUCTS, Gpu


class Target(Protocol):
    """What may be asked of a chip outside its own back end."""

    @property
    def name(self) -> str: ...

    @property
    def backend(self) -> str:
        """Its key in `backends.BACKENDS`."""

    @property
    def host(self) -> Cpu:
        """What its host program runs on."""

    @property
    def widens_weights(self) -> bool:
        """Whether it multiplies 16-bit weights with f32 data as fast as with narrower data."""

    @property
    def records_launches(self) -> bool:
        """Whether the first call with each shape costs more than the later ones."""

    @property
    def has_row_kernels(self) -> bool:
        """Whether it has kernels in which one thread sorts whole rows, or takes their Fourier transforms."""


TARGETS: dict[str, Target] = {**CPUS, **GPUS, **PRODUCTS}


def find_target(name: str, device: str | None = None) -> Target:
    """`device` says which GPU is meant by "cuda" or "hip"."""
    if name == "cpu":
        return host_cpu()
    if name in ("cuda", "hip"):
        return _present_gpu(name, device)
    if (target := TARGETS.get(str(name).lower())) is None:
        raise InputError(f"unknown target {name!r}; the known ones are cpu, cuda, hip, {', '.join(TARGETS)}")
    return target


def _present_gpu(driver: str, device: str | None) -> Gpu:
    if device == "emulator":
        raise InputError(f"the emulator needs a chip as its target, such as sm_90a or gfx950, and not {driver!r}")
    present = open_device(driver, device)
    # Later NVIDIA chips run the PTX of any earlier one whose name has no suffix.
    fitting = [gpu for gpu in GPUS.values() if present.can_run(gpu.name)]
    if not fitting:
        raise UnsupportedError(f"this GPU is a {present.chip}; the known ones are {', '.join(GPUS)}")
    return replace(fitting[-1], units=present.units)
