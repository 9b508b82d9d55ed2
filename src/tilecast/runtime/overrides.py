"""Calls that replace an input's default, as ONNX allows for an initializer that is also an input.

Exporters may list every weight so. A module therefore packs them all as constants, and a call that replaces some goes
to another module, in which just those are inputs.
"""

from collections.abc import Callable, Collection
from typing import Generic, TypeVar

from tilecast.errors import InputError

_Module = TypeVar("_Module")


class Overrides(Generic[_Module]):
    """`compile_with` comes from the compiler, so a module that was loaded has none."""

    def __init__(self, names: Collection[str], compile_with: Callable[[frozenset[str]], _Module] | None) -> None:
        self.names, self.compile_with = frozenset(names), compile_with
        self._modules: dict[frozenset[str], _Module] = {}

    def module(self, names: frozenset[str]) -> _Module:
        if unknown := names - self.names:
            raise InputError(f"the model has no input '{min(unknown)}' with a default")
        if self.compile_with is None:
            raise InputError(
                f"the default of input '{min(names)}' is built into the saved module; "
                "to replace it in calls, save the result of `overriding` instead"
            )
        if names not in self._modules:
            self._modules[names] = self.compile_with(names)
        return self._modules[names]
