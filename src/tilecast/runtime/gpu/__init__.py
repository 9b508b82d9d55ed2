"""Running modules on GPUs, real and emulated."""

import contextlib
import itertools
import re
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from tilecast.errors import DeviceError, InputError
from tilecast.runtime.gpu.device import Device


def device_number(driver: str, device: str | None) -> int | None:
    """Which of a driver's devices a name means, or None for the emulator."""
    if device == "emulator":
        return None
    named = re.fullmatch(rf"{driver}(?::(\d{{1,4}}))?", driver if device is None else str(device))
    if named is None:
        raise InputError(
            f"the device must be '{driver}', '{driver}:N' or 'emulator' for this target, but is {device!r}"
        )
    return int(named[1] or 0)


def open_device(driver: str, device: str | None, chip: str = "") -> Device:
    """`chip` is what the emulator should act as."""
    number = device_number(driver, device)
    if number is not None:
        return _real_device(driver, number)
    from tilecast.runtime.gpu.emulated import EmulatedDevice

    return EmulatedDevice(chip)


def present_devices() -> dict[str, Device]:
    devices = {}
    for driver in ("cuda", "hip"):
        with contextlib.suppress(DeviceError):
            for number in itertools.count():
                devices[f"{driver}:{number}"] = _real_device(driver, number)
    return devices


@cache
def _real_device(driver: str, number: int) -> Device:
    if driver == "cuda" and (find_spec("cuda") is None or find_spec("cuda.bindings") is None):
        raise DeviceError("running on an NVIDIA GPU needs cuda-bindings: install Tilecast with its 'cuda' extra")
    device: Device = import_module(f"tilecast.runtime.gpu.{driver}").open_device(number)
    return device
