"""The pipeline, from a source model to a module."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from msgspec import structs

from tilecast.backends import backend_for
from tilecast.backends.settings import Settings, precisions
from tilecast.codegen.llvm.objects import abandoning_leftovers
from tilecast.compiler.dump import Dump
from tilecast.compiler.model_cache import ModelCache
from tilecast.compiler.options import Options
from tilecast.compiler.progress import Progress, showing_progress
from tilecast.compiler.tuning import Tuning
from tilecast.errors import InputError, InternalError, TilecastError, UnsupportedError
from tilecast.frontends.files import ModelFiles
from tilecast.frontends.program import Model, Program
from tilecast.frontends.sources import import_model
from tilecast.ir.graph import Graph
from tilecast.ir.graph.verify import verify_graph
from tilecast.kernels.base import Chooser
from tilecast.ops.core import has_row_kernels
from tilecast.program.backend import Backend
from tilecast.program.dispatches import Dispatch
from tilecast.program.module import ModuleBuild
from tilecast.runtime.archive import Archive
from tilecast.runtime.manifest import Input, Manifest, Output
from tilecast.runtime.memory import refusing_exhaustion
from tilecast.runtime.module import Module, Restructure, open_module
from tilecast.runtime.recipe import deferred
from tilecast.runtime.signature import resolved
from tilecast.support.dtypes import C64, C128, F64
from tilecast.support.files import blamed_on
from tilecast.targets.cpu import OLDEST_CPU, host_cpu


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
        if options.precision not in (None, *precisions()):
            raise InputError(f"unknown precision {options.precision!r}; the known ones are {', '.join(precisions())}")
        self.options = options
        self.target = options.target
        self.precision = options.precision
        self.files = ModelFiles()
        self.progress = progress
        self.files.keeps_names = options.external_parameters
        context = copy_context()
        context.run(has_row_kernels.set, self.target.has_row_kernels)
        self.model: Model = context.run(import_model, model, examples, self.files, options.edits)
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
        self.files.require_unchanged()  # Reading past the new end of a file would end the process.
        weights = recipe.make(arrays)
        signatures = {name: partial(_with_signature, self.model[name], graph) for name, graph in self.graphs.items()}
        archive = replace(build.finish(signatures), weights=weights)
        self.files.require_unchanged()
        if cache:
            cache.store(archive, recipe, arrays, self.files)
        if options.external_parameters:
            stored_form = deferred(archive, recipe, arrays, [x.names or None for x in build.recipe.sources])
            parameters = {x.names[0]: x.array.copy() for x in build.recipe.sources if x.names}
            archive = replace(archive, stored_form=stored_form, parameters=parameters)
        return archive, build.functions[archive.manifest.name].host.dispatches


def compile_in_full(
    model: Any, examples: Sequence[Any], options: Options, cache: ModelCache | None = None
) -> tuple[Archive, Compilation]:
    with _without_garbage_collection(), compiling(model, examples, options) as compilation:
        return compilation.archive(Tuning.read().choose, cache)[0], compilation


def compile_archive(model: Model, options: Options) -> Archive:
    return compile_in_full(model, (), options)[0]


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
        in_place=[(x, y - graph.has_check_result) for x, y in manifest.in_place],
        layouts=list(program.layouts),
        required=list(program.required),
        overridable=[name for name in program.overridable if name not in program.parameters],
    )
