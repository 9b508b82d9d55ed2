"""An ONNX model that takes every call which an interpreter would.

A module has fixed ranks, and no axis or block size in it comes from an input. Most models need only one. For a call
that it cannot take, the model is compiled again with that call's ranks, shapes, or the values of its small inputs.
"""

import copy
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec

from tilecast.compiler.compile import compile_module
from tilecast.compiler.model_cache import digest_of
from tilecast.compiler.options import Options
from tilecast.errors import NEEDS_OWN_SHAPES, DataDependenceError, InputError, UnsupportedError
from tilecast.frontends.description import Declared, Description
from tilecast.frontends.edits import ByName, Edits
from tilecast.frontends.files import ModelFiles, plain_source
from tilecast.runtime.module import Module
from tilecast.support.cache import entry_path, read_entry, write_entry

MOST_VALUES = 64  # In an input whose values become part of the code.
_MODULES_KEPT = 64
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
        self._edits = Edits.checked(self.description.dims, options.edits.outputs)
        self._declared = {each.name: each for each in (*self.description.inputs, *self.description.overridable)}
        self._modules = lru_cache(_MODULES_KEPT)(partial(_compile, source, options, threads, seed, time.time_ns()))
        self._compiling = threading.Lock()
        self.usual = self._usual()

    def _learn(self, known: _Known) -> None:
        self._known = known
        if self._entry:
            write_entry(self._entry, msgspec.json.encode(known))

    def _usual(self) -> Module | None:
        """The module that takes the declared inputs. Without one, all waits for a call."""
        has_ranks = all(each.shape is not None for each in self.description.inputs if each.is_tensor)
        if not has_ranks or self._known.deciding or self._known.needs_shapes:
            return None
        try:
            return self._module(self._edits)
        except DataDependenceError as error:
            if error.inputs and all(_may_be_small(self._declared[name]) for name in error.inputs):
                self._learn(msgspec.structs.replace(self._known, deciding=error.inputs))
                return None
            refusal: UnsupportedError = error
        except UnsupportedError as error:
            refusal = error
        if not self._static_shapes_would_help():
            raise refusal
        self._learn(msgspec.structs.replace(self._known, needs_shapes=True))
        return None

    def _static_shapes_would_help(self) -> bool:
        from tilecast.frontends.onnx import import_onnx

        shapes = {each.name: each.shape or () for each in self.description.inputs if each.is_tensor}
        trial = {name: tuple(x if isinstance(x, int) else _TRIAL_EXTENT for x in shapes[name]) for name in shapes}
        if trial == shapes:
            return False
        try:
            import_onnx(self._source, ModelFiles(), replace(self._edits, dims=(), shapes=_by_name(trial)))
        except UnsupportedError:
            return False
        except InputError:  # These sizes do not suit it, but a caller's may.
            pass
        return True

    def call[Result](self, feeds: Feeds, action: Callable[[Module, Feeds], Result]) -> Result:
        """`action` gets a module for these feeds, and those of them that it takes. Tensors must be arrays."""
        arrays = {name: x for name, x in feeds.items() if self._declared[name].is_tensor}
        small = {name for name, x in arrays.items() if self._declared[name].is_numeric_tensor and x.size <= MOST_VALUES}
        exact = {name: x.shape for name, x in arrays.items()}
        ranks = {name: (None,) * x.ndim for name, x in arrays.items() if not _has_rank(self._declared[name], x.ndim)}
        shapes: Mapping[str, Any] = exact if self._known.needs_shapes else ranks
        pinned = self._known.deciding & small
        # Each later attempt is more particular, and so serves fewer calls.
        unnamed = {name: _without_names(self._declared[name]) for name in arrays} | ranks
        attempts = [] if self._known.needs_shapes else [(unnamed, pinned), (exact, pinned)]
        attempts.append((exact, frozenset(small)))
        while True:
            try:
                module = self._module_for(feeds, shapes, pinned)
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

    def _module_for(self, feeds: Feeds, shapes: Mapping[str, Any], pinned: frozenset[str]) -> Module:
        replaced = (each.name for each in self.description.overridable if each.name in feeds.keys() - pinned)
        edits = replace(
            self._edits,
            overridden=tuple(replaced),
            shapes=_by_name(shapes),
            values=_by_name({name: (feeds[name].shape, feeds[name].tobytes()) for name in pinned}),
        )
        if edits.shapes:  # These have the fixed extents already, and may lack their names.
            edits = replace(edits, dims=(), shapes=_by_name(self._fixed_shapes() | dict(shapes)))
        return self._module(edits)

    def _module(self, edits: Edits) -> Module:
        with self._compiling:
            made = self._modules(edits)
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
    source: Any, options: Options, threads: int | None, seed: int | None, opened: int, edits: Edits
) -> Module | UnsupportedError:
    """A refusal is a result, so that it is remembered too."""
    try:
        module = compile_module(source, replace(options, edits=edits), threads, unchanged_since=opened)
    except UnsupportedError as refusal:
        return refusal.with_traceback(None)
    if seed is not None:
        module.seed(seed)
    return module


def _by_name(entries: Mapping[str, Any]) -> ByName:
    return tuple(sorted(entries.items()))


def _has_rank(declared: Declared, rank: int) -> bool:
    return declared.shape is not None and len(declared.shape) == rank


def _without_names(declared: Declared) -> tuple[int | None, ...]:
    return tuple(extent if isinstance(extent, int) else None for extent in declared.shape or ())


def _may_be_small(declared: Declared) -> bool:
    """Sizes and axes are whole numbers or lists of them, and scales are lists too."""
    shape = declared.shape or ()
    static = [extent for extent in shape if isinstance(extent, int)]
    return (
        declared.is_numeric_tensor
        and math.prod(static) <= MOST_VALUES
        and (len(shape) <= 1 or len(static) == len(shape))
    )
