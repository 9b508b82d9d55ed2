"""Execution providers. The first of a session's that this machine has chooses the target for the whole model."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tilecast.errors import DeviceError
from tilecast.runtime.gpu import open_device

CPU = "CPUExecutionProvider"
DRIVERS = {"CUDAExecutionProvider": "cuda", "MIGraphXExecutionProvider": "hip", "ROCMExecutionProvider": "hip"}

Providers = dict[str, dict[str, str]]  # The options of each, in order of preference.


def _is_present(provider: str) -> bool:
    if provider in DRIVERS:
        with suppress(DeviceError):
            open_device(DRIVERS[provider], None)
            return True
    return provider == CPU


def get_all_providers() -> list[str]:
    return [*DRIVERS, CPU]


def get_available_providers() -> list[str]:
    return list(filter(_is_present, get_all_providers()))


def get_device() -> str:
    return "CPU" if get_available_providers() == [CPU] else "GPU"


def usable(providers: Sequence[Any] | None, options: Sequence[dict[Any, Any]] | None) -> Providers:
    """As in ONNX Runtime, one that is absent is passed over with a warning, and the CPU's comes last."""
    found: Providers = {}
    for name, own in _with_options([providers] if isinstance(providers, str) else providers or (), options):
        if _is_present(name):
            found.setdefault(name, {str(key): str(value) for key, value in (own or {}).items()})
        else:
            others = ", ".join(get_available_providers())
            warnings.warn(f"Specified provider '{name}' is not in available provider names: {others}", stacklevel=4)
    found.setdefault(CPU, {})
    return found


def _with_options(providers: Sequence[Any], options: Sequence[dict[Any, Any]] | None) -> list[tuple[str, Any]]:
    if options and providers:
        if len(options) != len(providers):
            raise ValueError("'providers' and 'provider_options' must be equally long")
        pairs: list[Any] = list(zip(providers, options, strict=True))
    else:
        pairs = [(each, {}) if isinstance(each, str) else each for each in providers]
    for pair in pairs:
        match pair:
            case (str(), dict() | None):
                continue
        raise ValueError(f"a provider must be a name, or a name and a dict of options, but one is {pair!r}")
    return pairs


def target_and_device(providers: Providers) -> tuple[str, str | None]:
    name, options = next(iter(providers.items()))
    if name == CPU:
        return "cpu", None
    return DRIVERS[name], f"{DRIVERS[name]}:{options.get('device_id', 0)}"
