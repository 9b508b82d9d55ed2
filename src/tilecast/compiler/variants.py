"""An ONNX model that takes every call which an interpreter would.

A module has fixed ranks, and no axis or block size in it comes from an input. Most models need only one. For a call
that it cannot take, the model is compiled again with that call's ranks, shapes, or the values of its small inputs.
"""

import copy
import math
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tilecast.compiler.compile import compile_module
from tilecast.compiler.options import Options
from tilecast.errors import NEEDS_OWN_SHAPES, DataDependenceError, InputError, UnsupportedError
from tilecast.frontends.description import Declared, Description
from tilecast.frontends.edits import ByName, Edits
from tilecast.frontends.files import ModelFiles, digest_of, plain_source
from tilecast.runtime.module import Module
from tilecast.support.cache import entry_path, read_entry, write_entry

MOST_VALUES = 64  # In an input whose values become part of the code.
_MODULES_KEPT = 64
_BYTES_KEPT = 2**30  # Each module has its own copy of the weights.
_TRIAL_EXTENT = 64

Feeds = Mapping[str, Any]


class _Known(msgspec.Struct):
    """It is cached, so that a warm start need not read the model, nor fail in the same way again."""

    description: Description
    deciding: frozenset[str] = frozenset()  # The inputs whose values the structure of the code depends on.
    needs_shapes: bool = False  # Whether only static shapes can be compiled.


class Variants:
    """Dimensions in `options` that the model lacks are passed over. The module that most calls need is made at once."""

    def __init__(self, source: Any, options: Options, threads: int | None, seed: int | None = None) -> None:
        """`source` is a `Path`, an `onnx.ModelProto` or its bytes."""
        self._source = source = plain_source(source)
        digest = digest_of(ModelFiles().open(source)) if isinstance(source, Path | bytes) else None
        self._entry = entry_path("descriptions", f"{digest} {options.edits}") if digest else None
        if self._entry and (stored := read_entry(self._entry)):
            self._known = msgspec.json.decode(stored, type=_Known)
        else:
            self._learn(_Known(_describe(source, options.edits)))
        self.description = self._known.description
        self._edits = replace(options.edits, dims=_by_name(self.description.dims))
        self._declared = {each.name: each for each in (*self.description.inputs, *self.description.overridable)}
        seen = {str(source.absolute()): digest} if isinstance(source, Path) and digest else {}
        self._compile = partial(_compile, options, threads, seed, seen)
        self._modules: dict[Edits, Module | UnsupportedError] = {}  # The oldest first.
        self._locks: dict[int, threading.Lock] = {}  # By process, since a fork may come during a compile.
        self.usual = self._usual()
        if self.usual is None and isinstance(source, Path):  # The file may be gone by the first call.
            self._source = ModelFiles().map(source).tobytes()
            self._edits = replace(self._edits, origin=str(source))

    def _learn(self, known: _Known) -> None:
        self._known = known
        if self._entry:
            write_entry(self._entry, msgspec.json.encode(known))

    def _usual(self) -> Module | None:
        """The module that takes the declared inputs. Without one, all waits for a call."""
        has_ranks = all(each.has_rank for each in self.description.inputs if each.dtype)
        if not has_ranks or self._known.deciding or self._known.needs_shapes:
            return None
        try:
            return self._module(self._edits)
        except UnsupportedError as refusal:
            deciding = refusal.inputs if isinstance(refusal, DataDependenceError) else frozenset()
            pinnable = frozenset(name for name in deciding if _may_be_small(self._declared.get(name)))
            if pinnable and self._would_compile(pinnable, has_shapes=False):
                self._learn(msgspec.structs.replace(self._known, deciding=pinnable))
            elif self._would_compile(pinnable, has_shapes=True):
                self._learn(msgspec.structs.replace(self._known, deciding=pinnable, needs_shapes=True))
            else:
                raise
        return None

    def _would_compile(self, pinned: frozenset[str], has_shapes: bool) -> bool:
        """A trial with made-up feeds, so that an op which is simply unknown is refused before any call."""
        from tilecast.frontends.onnx import import_onnx

        def made_up(declared: Declared) -> Any:
            free = 1 if declared.name in pinned else _TRIAL_EXTENT
            shape = [extent if isinstance(extent, int) else free for extent in declared.shape or ()]
            return np.broadcast_to(np.ones((), declared.dtype), shape)

        feeds = {name: made_up(each) for name, each in self._declared.items() if each.is_tensor and each.dtype}
        shapes = {name: x.shape for name, x in feeds.items()} if has_shapes else {}
        try:
            import_onnx(self._source, ModelFiles(), replace(self._edits_for(feeds, shapes, pinned), overridden=()))
        except DataDependenceError as error:  # Only with static shapes do some inputs prove to be deciding.
            further = frozenset(name for name in error.inputs - pinned if _may_be_small(self._declared.get(name)))
            return bool(further) and self._would_compile(pinned | further, has_shapes)
        except UnsupportedError:
            return False
        except InputError:  # These feeds do not suit it, but a caller's may.
            pass
        return True

    def call[Result](self, feeds: Feeds, action: Callable[[Module, Feeds], Result]) -> Result:
        """`action` gets a module for these feeds, and those of them that it takes. Tensors must be arrays."""
        arrays = {name: x for name, x in feeds.items() if self._declared[name].is_tensor}
        small = {name for name, x in arrays.items() if self._declared[name].is_numeric_tensor and x.size <= MOST_VALUES}
        unranked = (each for each in self.description.inputs if each.dtype and not (each.is_tensor or each.has_rank))
        within = {each.name: (None,) * _rank_within(each, feeds.get(each.name)) for each in unranked}
        exact = within | {name: x.shape for name, x in arrays.items()}
        ranks = within | {
            name: (None,) * x.ndim for name, x in arrays.items() if not _has_rank(self._declared[name], x.ndim)
        }
        shapes: Mapping[str, Any] = exact if self._known.needs_shapes else ranks
        pinned = self._known.deciding & small
        # Each later attempt is more particular, and so serves fewer calls.
        unnamed = {name: _without_names(self._declared[name]) for name in arrays} | ranks
        attempts = [] if self._known.needs_shapes else [(unnamed, pinned), (exact, pinned)]
        attempts.append((exact, frozenset(small)))
        while True:
            try:
                module = self._module(self._edits_for(feeds, shapes, pinned))
                return action(module, {name: x for name, x in feeds.items() if name not in pinned})
            except DataDependenceError as error:
                if error.inputs <= pinned or not error.inputs <= small:
                    raise
                pinned |= error.inputs
                self._learn(msgspec.structs.replace(self._known, deciding=self._known.deciding | error.inputs))
            except (InputError, UnsupportedError) as error:
                is_our_limit = isinstance(error, UnsupportedError) or any(x in str(error) for x in NEEDS_OWN_SHAPES)
                if not is_our_limit or not attempts:
                    raise
                shapes, more = attempts.pop(0)
                pinned |= more

    def _edits_for(self, feeds: Feeds, shapes: Mapping[str, Any], pinned: frozenset[str]) -> Edits:
        replaced = (each.name for each in self.description.overridable if each.name in feeds.keys() - pinned)
        edits = replace(
            self._edits,
            overridden=tuple(replaced),
            shapes=_by_name(shapes),
            values=_by_name({name: (feeds[name].shape, feeds[name].tobytes()) for name in pinned}),
        )
        if edits.shapes:  # These have the fixed extents already, and may lack their names.
            edits = replace(edits, dims=(), shapes=_by_name(self._fixed_shapes() | dict(shapes)))
        return edits

    def _module(self, edits: Edits) -> Module:
        if (made := self._modules.get(edits)) is None:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                made = self._modules[edits] = self._modules.get(edits) or self._compile(self._source, edits)
                kept = max(_BYTES_KEPT // max(getattr(made, "weight_bytes", 0), _BYTES_KEPT // _MODULES_KEPT), 2)
                for oldest in list(self._modules)[:-kept]:
                    del self._modules[oldest]
        if isinstance(made, UnsupportedError):
            raise copy.copy(made)
        return made

    def _fixed_shapes(self) -> dict[str, Any]:
        if not self.description.dims:
            return {}
        return {name: each.shape for name, each in self._declared.items() if each.is_tensor and each.shape}


def _describe(source: Any, edits: Edits) -> Description:
    from tilecast.frontends.onnx import read_model
    from tilecast.frontends.onnx.describing import describe

    return describe(read_model(copy.deepcopy(source), ModelFiles()), edits)


def _compile(
    options: Options, threads: int | None, seed: int | None, seen: dict[str, str], source: Any, edits: Edits
) -> Module | UnsupportedError:
    """A refusal is a result, so that it is remembered too."""
    try:
        module = compile_module(source, replace(options, edits=edits), threads, seen=seen)
    except UnsupportedError as refusal:
        return refusal.with_traceback(None)
    if seed is not None:
        module.seed(seed)
    return module


def _by_name(entries: Mapping[str, Any]) -> ByName:
    return tuple(sorted(entries.items()))


def _has_rank(declared: Declared, rank: int) -> bool:
    return declared.shape is not None and len(declared.shape) == rank


def _rank_within(declared: Declared, value: Any) -> int:
    """Of the tensors in a sequence or an optional. If there are none, they count as vectors."""
    first = next(iter(value), None) if "seq(" in declared.type and isinstance(value, list | tuple) else value
    return 1 if first is None else np.ndim(first)


def _without_names(declared: Declared) -> tuple[int | None, ...]:
    return tuple(extent if isinstance(extent, int) else None for extent in declared.shape or ())


def _may_be_small(declared: Declared | None) -> bool:
    """Sizes and axes are whole numbers or lists of them, and scales are lists too."""
    if declared is None or not declared.is_numeric_tensor:
        return False
    shape = declared.shape or ()
    static = [extent for extent in shape if isinstance(extent, int)]
    return math.prod(static) <= MOST_VALUES and (len(shape) <= 1 or len(static) == len(shape))
