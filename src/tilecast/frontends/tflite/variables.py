"""TFLite's variables, as the state of a module, which all of its functions share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.tflite.flatbuffer import Declaration
from tilecast.frontends.tflite.tensors import element_type, stored_shape
from tilecast.ir.expr import as_index
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph.recording import current_recording
from tilecast.ir.graph.tensors import Constant, State, Tensor
from tilecast.support.dtypes import BOOL


@dataclass(frozen=True)
class Handle:
    """The value of a tensor of the type `RESOURCE`."""

    name: str


Key = Handle | Declaration  # A declaration is that of a tensor in which a recurrent layer keeps its state.


class Variables:
    def __init__(self) -> None:
        self._states: dict[Key, State] = {}
        self._is_initializing = False

    @contextmanager
    def initializing(self) -> Iterator[None]:
        """What is written meanwhile counts for the first call alone."""
        self._is_initializing = True
        try:
            yield
        finally:
            self._is_initializing = False

    def _declare(self, key: Key, like: Tensor, initial: Constant | None = None) -> State:
        if any(extent.value is None for extent in like.shape):
            raise UnsupportedError(f"the variable '{key.name}' must have a static shape")
        is_taken = any(state.name == key.name for state in self._states.values())
        name = f"{key.name}_{len(self._states)}" if is_taken else key.name
        self._states[key] = State(name, like.shape, like.dtype, initial)
        return self._states[key]

    def read(self, key: Key, declared: Declaration) -> Tensor:
        """One that nothing has initialised starts as the code of 0."""
        if key not in self._states:
            zero = int(declared.zero_points[0]) if len(declared.zero_points) else 0
            initial = Constant(np.full(stored_shape(declared), zero, element_type(declared).numpy))
            self._declare(key, initial, initial if zero else None)
        return self._held(self._states[key])

    def write(self, key: Key, value: Tensor) -> None:
        if self._is_initializing:
            self._initialize(key, value)
            return
        state = self._states.get(key) or self._declare(key, value)
        if value.dtype is not state.dtype:
            raise InputError(f"the variable '{key.name}' holds {state.dtype}, but is given {value.dtype}")
        ops.require_rank(value, state.rank, f"the value of '{key.name}'")
        for have, want in zip(value.shape, state.shape, strict=True):
            ops.same_extent(have, as_index(want), "a variable's old and new dimensions")
        current_recording().states[state] = ops.broadcast_to(value, state.shape)

    def _initialize(self, key: Key, value: Tensor) -> None:
        """A constant is the state's first value. What has to be computed is stored by the first call."""
        if key not in self._states:
            self._declare(key, value, value if isinstance(value, Constant) else None)
        if isinstance(value, Constant):
            return
        flag = Handle(f"{key.name}.is_initialized")
        is_set = self._states.get(flag) or self._declare(flag, ops.full([], False, BOOL))
        state = self._states[key]
        held = ops.elementwise(select, self._held(is_set), self._held(state), value)
        current_recording().states.update({state: held, is_set: ops.full([], True, BOOL)})

    def _held(self, state: State) -> Tensor:
        return current_recording().states.get(state, state)
