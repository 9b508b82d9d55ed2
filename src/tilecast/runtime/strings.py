"""Strings, which generated code sees as i64 codes: their positions in the model's vocabulary."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from tilecast.errors import InputError
from tilecast.runtime.arrays import Array, to_numpy


class Vocabulary:
    def __init__(self, strings: Sequence[str]) -> None:
        self.strings = np.array(strings, object)
        self.codes = {string: code for code, string in enumerate(strings)}


class Codebook:
    """Strings that the model does not know get the codes after its own. So a call that gives any needs a fresh one."""

    __slots__ = ("_further", "_known")

    def __init__(self, known: Vocabulary) -> None:
        self._known = known
        self._further: dict[str, int] = {}

    def fresh(self) -> "Codebook":
        return Codebook(self._known)

    def encode(self, value: Any, name: str) -> Array:
        """As in ONNX Runtime, any other object among the strings, such as a NaN, counts as its `str`."""
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OSTU" and value.size:
            raise InputError(f"input '{name}' must hold strings, but is of type {value.dtype}")
        try:
            array = np.asarray(value, object)
            strings = array.reshape(-1).tolist()
            codes = list(map(self._known.codes.get, strings, repeat(-1)))
        except (TypeError, ValueError):
            raise InputError(f"input '{name}' must be an array of strings, with rows of one length") from None
        if -1 in codes:
            codes = [self._code(string) if code < 0 else code for string, code in zip(strings, codes, strict=True)]
        return np.array(codes, np.int64).reshape(array.shape)

    def _code(self, value: Any) -> int:
        string = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        known = self._known.codes
        if string in known:
            return known[string]
        return self._further.setdefault(string, len(known) + len(self._further))

    def decode(self, codes: Any) -> Any:
        """An array of codes, or a list of those."""
        if isinstance(codes, list):
            return list(map(self.decode, codes))
        codes = codes if type(codes) is np.ndarray else to_numpy(codes, "strings", may_copy=True)
        strings = self._known.strings
        if self._further and codes.max(initial=0) >= len(strings):
            strings = np.concatenate([strings, np.array(list(self._further), object)])
        return strings[codes] if codes.ndim else strings[codes, ...].copy()
