"""Tilecast as an `onnx.backend`.

Unlike `tilecast.compile`, it takes models whose axes, ranks or block sizes follow from the values of small inputs. It
compiles those when they are run, once for each set of values.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from tilecast.compiler.compile import compile
from tilecast.errors import DataDependenceError, DeviceError, InputError
from tilecast.frontends.onnx.ranks import RANK_IS_FIXED
from tilecast.frontends.onnx.signature import overridable_names
from tilecast.runtime.gpu import present_devices
from tilecast.runtime.module import Module

MOST_VALUES = 64  # In an input whose values become part of the code.
_MODULES_KEPT = 64


class TilecastRep(BackendRep):
    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model = model
        self._options = options
        stored = {tensor.name for tensor in model.graph.initializer}
        self._names = [value.name for value in model.graph.input if value.name not in stored]
        self._overridable = overridable_names(model)
        self._results = namedtupledict("Outputs", [value.name for value in model.graph.output])
        self._pinned: frozenset[str] = frozenset()
        self._module_for = lru_cache(_MODULES_KEPT)(self._compile)
        with suppress(DataDependenceError):  # Then it waits for the values.
            self._module_for(frozenset())

    def _compile(self, overridden: frozenset[str], *pinned: bytes) -> Module:
        model = self._model
        if overridden or pinned:
            model = onnx.ModelProto()
            model.CopyFrom(self._model)
            del model.graph.initializer[:]
            model.graph.initializer.extend(x for x in self._model.graph.initializer if x.name not in overridden)
            model.graph.initializer.extend(map(onnx.TensorProto.FromString, pinned))
        return compile(model, **self._options)

    def run(self, inputs: Sequence[Any] | Mapping[str, Any], **kwargs: Any) -> tuple[Any, ...]:
        given = self._by_name([inputs] if isinstance(inputs, np.ndarray) else inputs)
        small = frozenset(name for name, x in given.items() if x.size <= MOST_VALUES)
        while True:
            pinned = self._pinned & given.keys()
            try:
                return self._run(given, frozenset(pinned))
            except DataDependenceError as error:
                if error.inputs <= pinned or not error.inputs <= small:
                    raise
                self._pinned |= error.inputs
            except InputError as error:
                if RANK_IS_FIXED not in str(error) or small <= pinned:
                    raise
                return self._run(given, small)

    def _run(self, given: Mapping[str, Any], pinned: frozenset[str]) -> tuple[Any, ...]:
        tensors = (onnx.numpy_helper.from_array(given[name], name).SerializeToString() for name in sorted(pinned))
        module = self._module_for(frozenset(given).intersection(self._overridable), *tensors)
        return self._results(*module.run([given[spec.name] for spec in module.inputs]))

    def _by_name(self, inputs: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
        given = inputs if isinstance(inputs, Mapping) else dict(zip(self._names, inputs, strict=False))
        if len(inputs) != len(given) or set(given).difference(self._overridable) != set(self._names):
            raise InputError(f"the model takes the inputs {self._names}, but other ones were given")
        return {name: np.asarray(value) for name, value in given.items()}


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
