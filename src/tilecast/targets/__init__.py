"""Hardware facts, as data."""

from dataclasses import replace

from tilecast.errors import InputError, UnsupportedError
from tilecast.runtime.gpu import open_device
from tilecast.targets.cpu import CPUS, Cpu, host_cpu
from tilecast.targets.gpu import GPUS, PRODUCTS, Gpu

Target = Cpu | Gpu


def find_target(name: str, device: str | None = None) -> Target:
    """`device` says which GPU is meant by "cuda" or "hip"."""
    if name == "cpu":
        return host_cpu()
    if name in ("cuda", "hip"):
        return _present_gpu(name, device)
    known: dict[str, Target] = {**CPUS, **GPUS, **PRODUCTS}
    if (target := known.get(str(name).lower())) is None:
        raise InputError(f"unknown target {name!r}; the known ones are cpu, cuda, hip, {', '.join(known)}")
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
