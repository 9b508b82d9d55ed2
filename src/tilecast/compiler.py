"""The pipeline, from a source model to a module."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tilecast.dtypes import BF16, F16, TF32
from tilecast.dump import Dump
from tilecast.errors import InputError, InternalError, TilecastError, UnsupportedError
from tilecast.files import PathLike
from tilecast.frontends.program import ModelFiles, Program
from tilecast.host.build import Build
from tilecast.host.cpu_build import CpuBuild
from tilecast.host.dispatches import Dispatch, form_dispatches
from tilecast.host.folding import values_if_sparse
from tilecast.host.gpu_build import GpuBuild, size_limits
from tilecast.host.memory import lay_out_weights
from tilecast.host.weights import RecipeBuild
from tilecast.ir.graph import Graph
from tilecast.kernels.base import Chooser
from tilecast.kernels.tuning import Tuning
from tilecast.model_cache import ModelCache
from tilecast.passes.attention import fuse_attention
from tilecast.passes.fuse import fuse
from tilecast.passes.integer_products import quantize_products, use_integer_products
from tilecast.passes.layout import choose_layouts
from tilecast.passes.merge_siblings import merge_siblings
from tilecast.passes.narrow_operands import convert_operands
from tilecast.passes.narrow_storage import store_narrow
from tilecast.passes.outputs import own_outputs
from tilecast.passes.quick_gates import use_quick_gates
from tilecast.passes.simplify import simplify
from tilecast.passes.split_contractions import split_contractions
from tilecast.passes.split_reductions import split_reductions
from tilecast.passes.verdict import add_verdict
from tilecast.passes.winograd import use_winograd
from tilecast.progress import Progress, showing_progress
from tilecast.runtime.module import Module, checked_threads, open_module
from tilecast.targets import Target, find_target
from tilecast.targets.cpu import Cpu, host_cpu
from tilecast.targets.gpu import Gpu

ROUNDINGS = {"bf16": BF16, "f16": F16, "tf32": TF32}
PRECISIONS = (*ROUNDINGS, "int8")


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
) -> Module:
    """Compile a model to native code.

    `model` is the path of an .onnx or .pt2 file, an `onnx.ModelProto`, an `ExportedProgram`, or an `nn.Module`
    with `args`, `kwargs` and `dynamic_shapes` as `torch.export.export` takes them. `target` names a CPU or a GPU,
    and `device` where a GPU's code runs, which may be "emulator". `precision` is a narrower type for the operands of
    contractions, `dma=False` keeps AMD's kernels from DMA to LDS, and `dump` is a folder for the IR and the assembly.
    """
    options = Options(find_target(target, device), checked_threads(threads), precision, dump, device, dma)
    examples = args, kwargs, dynamic_shapes
    tuning, cache = Tuning.read(), None
    if isinstance(model, str | os.PathLike) and dump is None and all(example is None for example in examples):
        cache = ModelCache(Path(model), f"{options.chip} {host_cpu()} {precision} {tuning}")
        if (archive := cache.load()) is not None:
            return open_module(archive, threads, device)
    with _without_garbage_collection(), compiling(model, examples, options) as compilation:
        return compilation.build(tuning.choose, cache)[0]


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


@dataclass(frozen=True)
class Options:
    target: Target
    threads: int
    precision: str | None = None
    dump: PathLike | None = None
    device: str | None = None
    dma: bool = True

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise InputError(f"unknown precision {self.precision!r}; the known ones are {', '.join(PRECISIONS)}")

    @property
    def chip(self) -> Target:
        """The target, with what the options allow it and forbid it."""
        if isinstance(self.target, Cpu):
            return self.target
        chosen = {"tf32": self.precision == "tf32", "dma_turned_off": not self.dma}
        return replace(self.target, features=self.target.features.union(filter(chosen.get, chosen)))


class Compilation:
    def __init__(self, model: Any, examples: Sequence[Any], options: Options, progress: Progress) -> None:
        self.options, self.target, self.precision = options, options.chip, options.precision
        self.files, self.progress = ModelFiles(), progress
        self.program = _import(model, examples, self.files)
        self.dump = None if options.dump is None else Dump(options.dump)

    def passes(self) -> dict[str, Callable[[Graph], Graph]]:
        target, rounding = self.target, ROUNDINGS.get(self.precision or "")
        is_gpu, is_narrow = isinstance(target, Gpu), self.precision in ("bf16", "f16")
        wanted: dict[str, Any] = {
            "quantize_products": self.precision == "int8" and quantize_products,
            "use_integer_products": partial(use_integer_products, target=target),
            "simplify": simplify,
            "split_contractions": isinstance(target, Gpu)
            and partial(split_contractions, gpu=target, rounds_operands=is_narrow),
            "fuse": fuse,
            "fuse_attention": partial(fuse_attention, target=target, rounding=rounding),
            "store_narrow": is_gpu and store_narrow,
            "merge_siblings": is_gpu and merge_siblings,
            "split_reductions": split_reductions,
            "convert_operands": partial(convert_operands, target=target, rounding=rounding),
            "use_quick_gates": is_gpu and use_quick_gates,
            "choose_layouts": partial(choose_layouts, pads_channels=is_gpu),
            "use_winograd": not is_gpu and use_winograd,
            "own_outputs": own_outputs,
            "add_verdict": is_gpu and add_verdict,
        }
        return {name: run_pass for name, run_pass in wanted.items() if run_pass}

    @cached_property
    def graph(self) -> Graph:
        graph, passes = self.program.graph, self.passes()
        self.progress.begin("optimising", len(passes))
        for name, run_pass in {"import": lambda imported: imported, **passes}.items():
            graph = run_pass(graph)
            self.progress.advance()
            if self.dump:
                self.dump.graph(name, graph)
        return graph

    def build(self, choose: Chooser, cache: ModelCache | None = None) -> tuple[Module, list[Dispatch]]:
        graph, host, progress = self.graph, host_cpu(), self.progress
        setup, dispatches = form_dispatches(graph, self.target, host, choose, partial(values_if_sparse, host=host))
        block = lay_out_weights([*graph.roots, *(x for dispatch in dispatches for x in dispatch.operands)])
        progress.begin("generating code", 2 * sum(len({d.kernel for d in stage}) for stage in (setup, dispatches)))
        weights = RecipeBuild(block, setup, host, progress.advance)
        kind: type[Build] = CpuBuild if isinstance(self.target, Cpu) else GpuBuild
        requirements = [*graph.requirements, *size_limits(dispatches)]
        build = kind(graph.inputs, graph.outputs, dispatches, requirements, block, self.target, progress.advance)
        if self.dump:
            self.dump.code(build)
        recipe = weights.finish()
        archive = build.finish(recipe.make(weights.sources))
        archive = replace(archive, manifest=_with_signature(archive.manifest, self.program, graph.has_verdict))
        if cache:
            cache.store(archive, recipe, weights.sources, self.files)
        return open_module(archive, self.options.threads, self.options.device, self.program.restructure), dispatches


@contextmanager
def compiling(model: Any, examples: Sequence[Any], options: Options) -> Iterator[Compilation]:
    try:
        with showing_progress() as progress:
            yield Compilation(model, examples, options, progress)
    except TilecastError:
        raise
    except Exception as error:
        raise InternalError(f"Tilecast failed on this model, which is a fault of ours: {error!r}") from error


def _import(model: Any, examples: Sequence[Any], files: ModelFiles) -> Program:
    """Each front end is imported only when needed, since its framework takes long to load."""
    if isinstance(model, Program):
        return model
    torch, onnx = sys.modules.get("torch"), sys.modules.get("onnx")
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    is_module = torch is not None and isinstance(model, torch.nn.Module)
    if not is_module and any(example is not None for example in examples):
        raise InputError("example inputs and dynamic_shapes are for an nn.Module; other models declare their own")
    suffix = path.suffix.lower() if path else None
    if is_module or suffix == ".pt2" or (torch is not None and isinstance(model, torch.export.ExportedProgram)):
        if torch is None and find_spec("torch") is None:
            raise UnsupportedError(f"reading {path} needs PyTorch: install Tilecast with its 'torch' extra")
        from tilecast.frontends.torch import export_module, import_program, read_archive

        return import_program(
            export_module(model, *examples) if is_module else read_archive(path, files) if path else model
        )
    if suffix == ".tcm":
        raise InputError(f"{path} is compiled already; open it with tilecast.load")
    if path or (onnx is not None and isinstance(model, onnx.ModelProto)):
        from tilecast.frontends.onnx import import_onnx

        return import_onnx(path or model, files)
    raise InputError(f"cannot compile a {type(model).__name__}; pass an ONNX or PyTorch model, or the path of one")


def _with_signature(manifest: dict[str, Any], program: Program, has_verdict: bool) -> dict[str, Any]:
    verdict, outputs = manifest["outputs"][:has_verdict], manifest["outputs"][has_verdict:]
    manifest = manifest | {"outputs": outputs, "verdict_words": verdict[0]["shape"][0] if verdict else 0}
    names = {"inputs": [x.name for x in program.graph.inputs], "outputs": program.output_names}
    named = {key: [{"name": n, **entry} for n, entry in zip(names[key], manifest[key], strict=True)] for key in names}
    return manifest | named | {"parameters": program.parameters, "result": program.result, "updates": program.updates}
