"""What a caller changes of a model's inputs and outputs before it is translated."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from tilecast.errors import InputError

ByName = tuple[tuple[str, Any], ...]  # Sorted, so that equal edits print alike.


@dataclass(frozen=True)
class Edits:
    dims: ByName = ()  # The values of dimensions that are not to be dynamic.
    outputs: tuple[str, ...] | None = None

    # For ONNX alone:
    overridden: tuple[str, ...] = ()  # Inputs with a default that are to be ordinary inputs. They come last.
    shapes: ByName = ()  # Inputs' shapes in place of those declared. None is a dynamic dimension of its own.
    values: ByName = ()  # Inputs that become constants: the shape and the bytes of each.
    origin: str | None = None  # For a model in memory, the path that its external data lies beside.

    @classmethod
    def checked(cls, dims: Any, outputs: Any) -> Self:
        """From the arguments of `compile`."""
        if not isinstance(dims, Mapping | None):
            raise InputError(f"dims must map the names of dimensions to numbers, but is {dims!r}")
        for name, extent in (dims or {}).items():
            if not isinstance(extent, Integral) or not 0 <= int(extent) < 2**63:
                raise InputError(f"the dimension '{name}' must be a whole number from 0 on, but is {extent!r}")
        fixed = sorted((str(name), int(extent)) for name, extent in (dims or {}).items())
        return cls(tuple(fixed), None if outputs is None else _names(outputs))


def _names(outputs: Any) -> tuple[str, ...]:
    names = tuple(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else (outputs,)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise InputError(f"outputs must be one or more different names, but is {outputs!r}")
    return names
