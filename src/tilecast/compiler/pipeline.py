"""The pipeline, from a source model to a module."""

import copy
import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from msgspec import structs

from tilecast.backends import backend_for
from tilecast.backends.settings import Settings
from tilecast.codegen.llvm.objects import abandoning_leftovers
from tilecast.compiler.dump import Dump
from tilecast.compiler.model_cache import ModelCache
from tilecast.compiler.options import Options
from tilecast.compiler.progress import Progress, showing_progress
from tilecast.errors import InputError, InternalError, TilecastError, UnsupportedError
from tilecast.frontends.program import Model, ModelFiles, Program
from tilecast.frontends.sources import import_model
from tilecast.ir.graph import Graph
from tilecast.ir.graph.verify import verify_graph
from tilecast.kernels.base import Chooser
from tilecast.kernels.tuning import Tuning
from tilecast.program.backend import Backend
from tilecast.program.dispatches import Dispatch
from tilecast.program.module import ModuleBuild
from tilecast.runtime.archive import Archive
from tilecast.runtime.machine import checked_threads
from tilecast.runtime.manifest import Input, Manifest, Output
from tilecast.runtime.memory import refusing_exhaustion
from tilecast.runtime.module import Module, Restructure, open_module
from tilecast.runtime.recipe import deferred
from tilecast.runtime.signature import resolved
from tilecast.support.dtypes import C64, C128, F64
from tilecast.support.files import PathLike, blamed_on
from tilecast.targets import find_target
from tilecast.targets.cpu import OLDEST_CPU, host_cpu


def compile(
    model: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    dynamic_shapes: Any = None,
    target: str = "cpu",
    device: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    dma: bool = True,
    dump: PathLike | None = None,
    external_parameters: bool = False,
) -> Module:
    """Compile a model to native code.

    `model` is the path of an .onnx, .pt2 or .mlir file, an `onnx.ModelProto`, a JAX `Exported`, an `ExportedProgram`,
    a dict of those by function name, or an `nn.Module` with `args`, `kwargs` and `dynamic_shapes` as
    `torch.export.export` takes them. `target` names a CPU or a GPU, and `device` where a GPU's code runs, which may be
    "emulator". `precision` is a narrower type for the operands of contractions, `dma=False` keeps AMD's kernels from
    DMA to LDS, and `dump` is a folder for the IR and the assembly. With `external_parameters`, the weights stay out of
    the saved module, and others can take their place.
    """
    options = Options(
        find_target(target, device), checked_threads(threads), precision, dump, device, dma, external_parameters
    )
    examples = args, kwargs, dynamic_shapes
    tuning = Tuning.read()
    cache = None
    if isinstance(model, str | os.PathLike) and all(x is None for x in (dump, *examples)) and not external_parameters:
        cache = ModelCache(Path(model), f"{options.target} {host_cpu()} {precision} {dma} {tuning}")
        if (archive := cache.load()) is not None:
            return open_module(archive, threads, device, None, _overriding(archive, model, options))
    with _without_garbage_collection(), compiling(model, examples, options) as compilation:
        archive = compilation.archive(tuning.choose, cache)[0]
        return open_module(archive, threads, device, compilation.restructures, _overriding(archive, model, options))


def _overriding(archive: Archive, model: Any, options: Options) -> Callable[[frozenset[str]], Module] | None:
    """How to compile the model as it is now, with some of its defaults as inputs."""
    if not archive.manifest.overridable:
        return None
    source = Path(model).absolute() if isinstance(model, str | os.PathLike) else copy.deepcopy(model)
    return partial(_compile_overriding, source, replace(options, dump=None), time.time_ns())


def _compile_overriding(model: Any, options: Options, since: int, names: frozenset[str]) -> Module:
    with _without_garbage_collection(), compiling(model, (), replace(options, overridden=names)) as compilation:
        if changed := [path for path in compilation.files if path.stat().st_mtime_ns > since]:
            raise InputError(f"{changed[0]} has changed since the module was compiled, so no default can be replaced")
        return compilation.build(Tuning.read().choose)[0]


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Compiling makes many objects and few cycles, and looking for those would take a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Compilation:
    def __init__(self, model: Any, examples: Sequence[Any], options: Options, progress: Progress) -> None:
        self.options = options
        self.target = options.target
        self.precision = options.precision
        self.files = ModelFiles()
        self.progress = progress
        self.files.keeps_names = options.external_parameters
        self.model: Model = import_model(model, examples, self.files, options.overridden)
        self.dump = None if options.dump is None else Dump(options.dump)

    @cached_property
    def backend(self) -> Backend:
        return backend_for(self.target, Settings(self.precision, self.options.dma, len(self.model)))

    @cached_property
    def graphs(self) -> dict[str, Graph]:
        graphs = {name: program.graph for name, program in self.model.items()}
        self.progress.begin("optimising", len(self.backend.passes))
        self._review("import", graphs)
        for run_pass in self.backend.passes:
            graphs = {name: run_pass(graph) for name, graph in graphs.items()}
            self.progress.advance()
            self._review(getattr(run_pass, "func", run_pass).__name__, graphs)
        return graphs

    def _review(self, stage: str, graphs: dict[str, Graph]) -> None:
        if self.dump:
            self.dump.graphs(stage, graphs)
        for graph in graphs.values():
            verify_graph(graph, stage)

    @property
    def restructures(self) -> dict[str, Restructure | None]:
        return {name: program.restructure for name, program in self.model.items()}

    def build(self, choose: Chooser) -> tuple[Module, list[Dispatch]]:
        archive, dispatches = self.archive(choose)
        return open_module(archive, self.options.threads, self.options.device, self.restructures), dispatches

    def archive(self, choose: Chooser, cache: ModelCache | None = None) -> tuple[Archive, list[Dispatch]]:
        """Also gives the dispatches of the first function."""
        options = self.options
        host = host_cpu()
        if options.external_parameters and self.target != host:  # The weights will be made wherever it is loaded.
            if (other := self.target.host.architecture) != host.architecture:
                raise UnsupportedError(f"a module for {other} with external parameters must be compiled on {other}")
            host = OLDEST_CPU
        build = ModuleBuild(self.graphs, self.backend, host, choose, self.progress)
        if self.dump:
            self.dump.code(build.functions)
        recipe = build.recipe.finish()
        arrays = build.recipe.arrays
        weights = recipe.make(arrays)
        signatures = {name: partial(_with_signature, self.model[name], graph) for name, graph in self.graphs.items()}
        archive = replace(build.finish(signatures), weights=weights)
        if cache:
            cache.store(archive, recipe, arrays, self.files)
        if options.external_parameters:
            stored_form = deferred(archive, recipe, arrays, [x.names or None for x in build.recipe.sources])
            parameters = {x.names[0]: x.array.copy() for x in build.recipe.sources if x.names}
            archive = replace(archive, stored_form=stored_form, parameters=parameters)
        return archive, build.functions[archive.manifest.name].host.dispatches


def compile_archive(model: Model, options: Options) -> Archive:
    with _without_garbage_collection(), compiling(model, (), options) as compilation:
        return compilation.archive(Tuning.read().choose)[0]


@contextmanager
def compiling(model: Any, examples: Sequence[Any], options: Options) -> Iterator[Compilation]:
    path = model if isinstance(model, str | os.PathLike) else None
    try:
        with blamed_on(path), refusing_exhaustion(), abandoning_leftovers(), showing_progress() as progress:
            yield Compilation(model, examples, options, progress)
    except TilecastError:
        raise
    except Exception as error:
        raise InternalError(f"Tilecast failed on this model, which is a fault of ours: {error!r}") from error


def _named[Entry: (Input, Output)](
    entries: Sequence[Entry], names: Sequence[str], complex_ones: frozenset[int]
) -> list[Entry]:
    named = [structs.replace(entry, name=name) for entry, name in zip(entries, names, strict=True)]
    for n in complex_ones:
        named[n].dtype = (C128 if named[n].dtype == F64.name else C64).name
        named[n].shape = named[n].shape[:-1]
    return named


def _with_signature(program: Program, graph: Graph, manifest: Manifest) -> Manifest:
    outputs = list(manifest.outputs)
    check_result_words = resolved(outputs.pop(0).shape[0], ()) if graph.has_check_result else 0
    return structs.replace(
        manifest,
        inputs=_named(manifest.inputs, [x.name for x in graph.inputs], program.complex_inputs),
        outputs=_named(outputs, program.output_names, program.complex_outputs),
        check_result_words=check_result_words,
        parameters=program.parameters,
        result=program.result,
        updates=list(program.updates),
        layouts=list(program.layouts),
        required=list(program.required),
        overridable=[name for name in program.overridable if name not in program.parameters],
    )
