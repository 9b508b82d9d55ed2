"""Calls that replace an input's default, as ONNX allows for an initializer that is also an input.

Exporters may list every weight so. A module therefore packs them all as constants, and a call that replaces some goes
to another module, in which just those are inputs.
"""

from collections.abc import Callable, Collection
from typing import Protocol

from tilecast.errors import InputError


class _Seedable(Protocol):
    def seed(self, seed: int) -> None: ...


class Overrides[Module: _Seedable]:
    """`compile_with` comes from the compiler, so a module that was loaded, or given other parameters, has none."""

    def __init__(self, names: Collection[str], compile_with: Callable[[frozenset[str]], Module] | None) -> None:
        self.names = frozenset(names)
        self.compile_with = compile_with
        self._modules: dict[frozenset[str], Module] = {}
        self._seed: int | None = None

    def seed(self, seed: int) -> None:
        self._seed = seed
        for module in self._modules.values():
            module.seed(seed)

    def module(self, names: frozenset[str]) -> Module:
        if unknown := names - self.names:
            raise InputError(f"the model has no input '{min(unknown)}' with a default")
        if self.compile_with is None:
            raise InputError(
                f"the default of input '{min(names)}' is built into this module; "
                "to replace it in calls, start from `overriding` of the module that `compile` gave"
            )
        if names not in self._modules:
            module = self.compile_with(names)
            if self._seed is not None:
                module.seed(self._seed)
            self._modules[names] = module
        return self._modules[names]
