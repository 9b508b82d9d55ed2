"""Feeding tokens to a module that `export` describes."""

import threading
from collections.abc import Sequence

import numpy as np

from tilecast.errors import InputError
from tilecast.runtime.arrays import Array
from tilecast.runtime.module import Module

PREFILL_TOKENS = 512  # Of one call, which bounds the workspace.
GPU_WINDOW_STEP = 256  # A GPU's launches are recorded for each shape, so attention's window grows in steps.


class Decoder:
    """Remembers which tokens are in the module's cache.

    Past each length in `switches`, the model encodes all positions in another way, the earlier ones too. It tells which
    way by the last position of a call.
    """

    def __init__(self, module: Module, context: int, takes_padding: bool = True, switches: Sequence[int] = ()) -> None:
        self.module = module
        self.context = context
        self._window_step = GPU_WINDOW_STEP if takes_padding and module.device != "cpu" else 1
        self._switches = switches
        self._lock = threading.Lock()
        self._cached: list[int] = []
        self._switch = 0  # The last that the cache's text had passed.

    def logits(self, tokens: Sequence[int]) -> Array:
        """Those of the token that follows. Only what the cache lacks is computed, so sequences may take turns."""
        if not 0 < len(tokens) <= self.context:
            raise InputError(f"the context holds 1 to {self.context} tokens, but there are {len(tokens)}")
        with self._lock:
            self._keep_what_holds_for(tokens)
            while (start := len(self._cached)) < len(tokens):
                chunk = tokens[start : max(start + PREFILL_TOKENS, self._switch + 1)]
                end = start + len(chunk)
                window = np.empty((0, min(end + -end % self._window_step, self.context)), np.uint8)
                inputs = [np.array([chunk], np.int64), np.array(start, np.int64), window]
                (logits,) = self.module.functions["decode" if len(chunk) == 1 else "prefill"].run(inputs)
                self._cached.extend(chunk)
            return logits

    def _keep_what_holds_for(self, tokens: Sequence[int]) -> None:
        cached = self._cached
        switch = max((length for length in self._switches if length < len(tokens)), default=0)
        if switch != self._switch:
            cached.clear()
            self._switch = switch
        del cached[len(tokens) - 1 :]
        if cached != list(tokens[: len(cached)]):
            del cached[next(n for n, token in enumerate(cached) if token != tokens[n]) :]
