"""Attributes that are made at their first use."""

from collections.abc import Callable
from typing import Any, cast


class lazy[Value]:
    """Threads that race may each make a value, but all of them get the first.

    `cached_property` would give them different ones.
    """

    def __init__(self, make: Callable[[Any], Value]) -> None:
        self._make = make
        self.__doc__ = make.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        value = self if instance is None else vars(instance).setdefault(self._make.__name__, self._make(instance))
        return cast(Value, value)
