"""The dynamic dimensions of a model's inputs, of which a caller may fix some."""

import math
from collections.abc import Iterable, Mapping

from tilecast.errors import InputError
from tilecast.ir.expr import Expr, as_index, size


class Dimensions:
    def __init__(self, fixed: Mapping[str, int] | Iterable[tuple[str, int]] = ()) -> None:
        self._fixed = dict(fixed)
        self._seen: dict[str, None] = {}

    def extent(self, name: str, least: int = 0, greatest: float = math.inf) -> Expr:
        self._seen[name] = None
        if name not in self._fixed:
            return size(name, least, greatest)
        if not least <= self._fixed[name] <= greatest:
            limit = f"at least {least}" if self._fixed[name] < least else f"at most {greatest}"
            raise InputError(f"the dimension '{name}' must be {limit}, but is {self._fixed[name]}")
        return as_index(self._fixed[name])

    def require_all_found(self) -> None:
        if unknown := self._fixed.keys() - self._seen.keys():
            known = ", ".join(map(repr, self._seen)) or "none"
            raise InputError(f"the model has no dynamic dimension '{min(unknown)}'; it has {known}")
