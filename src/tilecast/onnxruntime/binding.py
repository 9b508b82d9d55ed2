"""`IOBinding`: the memory that a run reads its inputs from, and writes its results to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilecast.frontends.description import Description
from tilecast.onnxruntime.values import OrtValue, at_address
from tilecast.runtime.arrays import Array


class IOBinding:
    def __init__(self, session: Any) -> None:
        self._description: Description = session._variants.description
        self._inputs: dict[str, Any] = {}
        # A result goes to its value's memory if it fits. If not, it gets new memory on the same device.
        self._outputs: dict[str, OrtValue] = {}
        self._preallocated: set[str] = set()  # These must fit.

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._bind_input(name, arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._bind_input(name, at_address(device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, ortvalue)

    def _bind_input(self, name: str, value: Any) -> None:
        if all(each.name != name for each in (*self._description.inputs, *self._description.overridable)):
            raise RuntimeError(f"the model has no input '{name}'")
        self._inputs[name] = value

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._outputs[name] = at_address(device_type, device_id, np.uint8, [0], 0)
            self._preallocated.discard(name)
        elif element_type is None or shape is None:
            raise ValueError("memory for an output needs its `element_type` and its `shape`")
        else:
            self.bind_ortvalue_output(name, at_address(device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue
        self._preallocated.add(name)

    def _places(self) -> list[Any]:
        """For each of the model's outputs."""
        names = [each.name for each in self._description.outputs]
        if not self._outputs:
            raise RuntimeError("Error in execution: no output is bound")
        if unknown := self._outputs.keys() - names:
            raise RuntimeError(f"Error in execution: the model has no output '{min(unknown)}'")
        return [self._outputs[name].contents if name in self._outputs else None for name in names]

    def _accept(self, results: Sequence[Any]) -> None:
        for declared, result in zip(self._description.outputs, results, strict=True):
            bound = self._outputs.get(declared.name)
            if bound is None or result is bound.contents:
                continue
            if declared.name in self._preallocated:
                raise RuntimeError(
                    f"Error in execution: output '{declared.name}' is {declared.type} "
                    f"of shape {list(np.shape(result))}, but is bound to {bound.data_type()} of shape {bound.shape()}"
                )
            self._outputs[declared.name] = OrtValue(result)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return list(self._outputs.values())

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() if value.is_tensor() else value.contents for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._preallocated.clear()

    def synchronize_inputs(self) -> None:
        """Copies and runs have ended by the time that they return."""

    synchronize_outputs = synchronize_inputs
