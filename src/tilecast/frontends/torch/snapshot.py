"""What a module holds in Python: noticing that a call has changed it, and putting it back."""

import pickle
import random
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

# A module may refer to a whole data set, or to a trainer that refers to everything.
_MOST_MEMBERS = 1000
_DEEPEST = 4
_LARGEST_ARRAY = 2**16
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_ABSENT = object()


def _has_own_attributes(x: Any) -> bool:
    """The objects of torch and of the standard library, such as loggers, are shared with the rest of the process."""
    package = type(x).__module__.partition(".")[0]
    is_shared = package in sys.stdlib_module_names or package == "torch" or isinstance(x, type | ModuleType)
    return isinstance(x, SimpleNamespace) or (hasattr(x, "__dict__") and not is_shared)


def _holders(name: str, x: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """`x` and all within it that can change, each with the name of the attribute that leads to it."""
    if depth > _DEEPEST or isinstance(x, torch.nn.Module | torch.Tensor):
        return
    is_small_array = isinstance(x, np.ndarray) and x.size <= _LARGEST_ARRAY
    if is_small_array or isinstance(x, (dict, list, set, deque, *_GENERATORS)):
        yield name, x
    elif _has_own_attributes(x):
        yield from _holders(name, vars(x), depth)
    if isinstance(x, dict | list | tuple | deque):
        for member in islice(x.values() if isinstance(x, dict) else x, _MOST_MEMBERS):
            yield from _holders(name, member, depth + 1)


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, _GENERATORS):
        return {0: pickle.dumps(holder)}
    if isinstance(holder, np.ndarray):
        return {0: holder.tobytes()}
    return dict(holder.items() if isinstance(holder, dict) else enumerate(holder))


def _differences(old: dict[Any, Any], new: dict[Any, Any]) -> list[Any]:
    def is_same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) and isinstance(a, int | float | str | bytes) and a == b)

    return [key for key in old | new if not is_same(old.get(key, _ABSENT), new.get(key, _ABSENT))]


def _refill(holder: Any, contents: dict[Any, Any]) -> None:
    """Generators stay where they are: other threads may have drawn from them, and would repeat their numbers."""
    if isinstance(holder, np.ndarray):
        holder[...] = np.frombuffer(contents[0], holder.dtype).reshape(holder.shape)
    elif not isinstance(holder, _GENERATORS):
        holder.clear()
        fill = holder.extend if isinstance(holder, list | deque) else holder.update
        fill(contents if isinstance(holder, dict) else contents.values())


class Snapshot:
    """It holds on to tensors, but not to their values."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._attributes: list[tuple[str, Any, dict[Any, Any]]] = []  # Their keys name what has changed.
        holders = [("Python's generator", random._inst), ("NumPy's generator", np.random.mtrand._rand)]
        for prefix, part in module.named_modules(prefix="self"):
            tables: list[Any] = [vars(part), part._parameters, part._buffers, part._modules]
            self._attributes += [(prefix, table, _contents(table)) for table in tables]
            for name, x in vars(part).items():
                if not any(x is table for table in tables):
                    holders += _holders(f"`{prefix}.{name}`", x, 0)
        self._holders = [(name, holder, _contents(holder)) for name, holder in holders]

    def changes(self) -> set[str]:
        names = {name for name, holder, old in self._holders if _differences(old, _contents(holder))}
        for prefix, table, old in self._attributes:
            names |= {f"`{prefix}.{key}`" for key in _differences(old, _contents(table))}
        return names

    def restore(self) -> None:
        for _, holder, old in self._attributes + self._holders:
            if _differences(old, _contents(holder)):
                _refill(holder, old)
