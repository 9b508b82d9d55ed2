"""Tilecast as an `onnx.backend`.

Unlike `tilecast.compile`, it takes models whose axes, ranks or block sizes follow from the values of small inputs. It
compiles those when they are run, once for each set of values.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from tilecast.compiler.compile import options_of
from tilecast.compiler.variants import Feeds, Variants
from tilecast.errors import DeviceError, InputError
from tilecast.runtime.gpu import present_devices
from tilecast.runtime.module import Module


class TilecastRep(BackendRep):
    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._variants = Variants(model, options_of(**options), options.get("threads"))
        self._description = self._variants.description
        self._results = namedtupledict("Outputs", [each.name for each in self._description.outputs])

    def run(self, inputs: Sequence[Any] | Mapping[str, Any], **kwargs: Any) -> tuple[Any, ...]:
        given = self._by_name([inputs] if isinstance(inputs, np.ndarray) else inputs)
        return self._variants.call(given, self._run)

    def _run(self, module: Module, feeds: Feeds) -> tuple[Any, ...]:
        results = module(**feeds)
        return self._results(results) if len(self._description.outputs) == 1 else self._results(*results)

    def _by_name(self, inputs: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
        names = [each.name for each in self._description.inputs]
        declared = {each.name: each for each in (*self._description.inputs, *self._description.overridable)}
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
        if len(inputs) != len(given) or not set(names) <= given.keys() <= declared.keys():
            raise InputError(f"the model takes the inputs {names}, but other ones were given")
        return {name: np.asarray(value) if declared[name].is_tensor else value for name, value in given.items()}


def _options_for(device: str) -> dict[str, Any] | None:
    """None if the device is absent. ONNX calls them "CPU", "CUDA" or "CUDA:1"."""
    kind, _, number = device.lower().partition(":")
    if kind == "cpu":
        return {}
    name = f"{kind}:{number or 0}"
    return {"target": kind, "device": name} if name in present_devices() else None


class TilecastBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> TilecastRep:
        """`kwargs` are options of `tilecast.compile`."""
        if (options := _options_for(device)) is None:
            raise DeviceError(f"this machine has no device {device!r}")
        return TilecastRep(model, options | kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _options_for(device) is not None


prepare = TilecastBackend.prepare
run_model = TilecastBackend.run_model
supports_device = TilecastBackend.supports_device
is_compatible = TilecastBackend.is_compatible
