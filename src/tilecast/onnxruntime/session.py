"""`InferenceSession`."""

import copy
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilecast.compiler.compile import options_of
from tilecast.compiler.variants import Feeds, Variants
from tilecast.errors import NotAModelError, TilecastError
from tilecast.frontends.description import Declared, Metadata
from tilecast.onnxruntime import options as global_options
from tilecast.onnxruntime.binding import IOBinding
from tilecast.onnxruntime.errors import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    as_statuses,
    unavailable,
)
from tilecast.onnxruntime.feeds import checked_feeds
from tilecast.onnxruntime.options import RunOptions, SessionOptions
from tilecast.onnxruntime.profiling import Profiler
from tilecast.onnxruntime.providers import Providers, target_and_device, usable
from tilecast.onnxruntime.values import OrtValue
from tilecast.runtime.abi import MOST_THREADS
from tilecast.runtime.device_arrays import DeviceArray
from tilecast.runtime.module import Module
from tilecast.runtime.places import delivered
from tilecast.support.files import reading, replacing


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    _shape: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, which programs fill in."""
        return list(self._shape)

    def __str__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


def _node_args(declared: Sequence[Declared]) -> list[NodeArg]:
    return [NodeArg(each.name, each.type, each.shape or ()) for each in declared]


class InferenceSession:
    """A model, compiled or taken from the cache. Runs may overlap.

    Subclasses keep attributes of their own, so all of ours begin with an underscore.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be a SessionOptions of this module, but is {type(sess_options)}")
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        self._sess_options = options = copy.deepcopy(sess_options or SessionOptions())
        self._profiler = Profiler(options.profile_file_prefix) if options.enable_profiling else None
        with self._profiled("session_initialization"):
            self._open(usable(providers, provider_options))
        if options.optimized_model_filepath:
            self._write_copy(options.optimized_model_filepath)

    def _open(self, providers: Providers) -> None:
        if isinstance(self._source, Path) and not os.path.exists(self._source):
            raise NoSuchFile(f"Load model from {self._model_path} failed. File doesn't exist")
        settings = self._sess_options
        target, device = target_and_device(providers)
        threads = min(settings.intra_op_num_threads, MOST_THREADS) if settings.intra_op_num_threads > 0 else None
        with as_statuses(InvalidGraph):
            precision = settings.entries.get("tilecast.precision")
            options = options_of(settings.dims, target=target, device=device, threads=threads, precision=precision)
            if folder := settings.entries.get("session.model_external_initializers_file_folder_path"):
                options = replace(options, edits=replace(options.edits, origin=os.path.abspath(f"{folder}/model")))
            try:
                self._variants = Variants(self._source, options, threads, global_options.seed)
            except NotAModelError as error:
                raise InvalidProtobuf(error) from None
        description = self._variants.description
        self._provider_options = providers
        self._providers = list(providers)
        self._inputs_meta = _node_args(description.inputs)
        self._outputs_meta = _node_args(description.outputs)
        self._input_names = [each.name for each in description.inputs]
        self._output_positions = {each.name: position for position, each in enumerate(description.outputs)}
        self._is_numeric = all(each.is_numeric_tensor for each in (*description.inputs, *description.outputs))

    def _write_copy(self, path: str) -> None:
        """Programs load that file next time. The model itself serves, since its compiled form is in the cache."""
        if self._variants.description.has_external_data or str(path).endswith(".ort"):
            raise unavailable("optimized_model_filepath for this model", "leave it empty, since sessions start warm")
        with as_statuses(Fail), replacing(path) as copied:
            if isinstance(self._source, bytes):
                copied.write(self._source)
            else:
                with reading(self._source) as original:
                    copied.write(original.read())

    def __getstate__(self) -> object:
        raise TypeError("cannot pickle an InferenceSession; make one in each process, which starts warm")

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _node_args(self._variants.description.overridable)

    def get_modelmeta(self) -> Metadata:
        return copy.deepcopy(self._variants.description.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> Providers:
        return self._provider_options

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[dict[Any, Any]] | None = None
    ) -> None:
        if (chosen := usable(providers, provider_options)) != self._provider_options or list(chosen) != self._providers:
            self._open(chosen)

    def disable_fallback(self) -> None:
        """A run never moves to another provider."""

    enable_fallback = disable_fallback

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def get_profiling_start_time_ns(self) -> int:
        return self._profiler.start if self._profiler else 0

    def end_profiling(self) -> str:
        profiler = self._profiler
        self._profiler = None
        with as_statuses(Fail):
            return profiler.write() if profiler else ""

    def _profiled(self, name: str) -> AbstractContextManager[None]:
        return self._profiler.event(name) if self._profiler else nullcontext()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        return self._run(output_names, input_feed, run_options)

    def _run(self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None) -> list[Any]:
        """Subclasses override `run`, so the other methods call this."""
        positions = self._positions_of(names) if names else None
        module = self._variants.usual
        results = None
        if module is not None and len(feed) == len(self._input_names) and not (self._profiler or options):
            try:  # The module checks the usual call, and faster than the general path does.
                given = [feed[name] for name in self._input_names]
                results = module.run(given) if self._is_numeric else self._listed(module(*given))
            except (KeyError, TilecastError):
                results = None
        if results is None:
            results = self._call(feed, options, self._results_of)
        return results if positions is None else [results[position] for position in positions]

    def _positions_of(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list of names, but is the string {names!r}")
        try:
            return [self._output_positions[name] for name in names]
        except KeyError as error:
            known = list(self._output_positions)
            raise InvalidArgument(f"Invalid output name:{error.args[0]}. The model gives {known}") from None

    def _call(
        self, feed: Mapping[str, Any], options: RunOptions | None, action: Callable[[Module, Feeds], list[Any]]
    ) -> list[Any]:
        feeds = checked_feeds(self._variants.description, feed)
        if options is not None and options.terminate:
            raise Fail("Exiting due to terminate flag being set to true.")
        with as_statuses(InvalidArgument), self._profiled("model_run"):
            return self._variants.call(feeds, action)

    def _listed(self, results: Any) -> list[Any]:
        return [results] if len(self._outputs_meta) == 1 else list(results)

    def _results_of(self, module: Module, feeds: Feeds) -> list[Any]:
        if self._is_numeric:
            return module.run([feeds[spec.name] for spec in module.inputs])
        on_host = {name: np.asarray(x) if isinstance(x, DeviceArray) else x for name, x in feeds.items()}
        return self._listed(module(**on_host))

    def _results_in(self, places: Sequence[Any], module: Module, feeds: Feeds) -> list[Any]:
        if self._is_numeric:
            return module.run_into([feeds[spec.name] for spec in module.inputs], places)
        return list(map(delivered, self._results_of(module, feeds), places))

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        action = partial(self._results_in, iobinding._places())
        try:
            results = self._call(iobinding._inputs, run_options, action)
        except (TilecastError, ValueError) as error:
            raise RuntimeError(f"Error in execution: {error}") from None
        iobinding._accept(results)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self._run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """`callback(results, user_data, error)` is called on another thread. The error is empty after a success."""
        feeds = checked_feeds(self._variants.description, input_feed)

        def work() -> None:
            try:
                results = self._run(output_names, feeds, run_options)
            except TilecastError as error:
                callback([], user_data, str(error))
            else:
                callback(results, user_data, "")

        threading.Thread(target=work, name="tilecast-run").start()
