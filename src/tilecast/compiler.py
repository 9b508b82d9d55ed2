"""The pipeline, from a source model to a module."""

import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tilecast.dump import Dump
from tilecast.errors import InputError, InternalError, TilecastError, UnsupportedError
from tilecast.files import PathLike
from tilecast.frontends.program import Program
from tilecast.host.build import Build
from tilecast.host.dispatches import form_dispatches
from tilecast.host.memory import lay_out_weights
from tilecast.host.weights import WeightsBuild
from tilecast.passes.attention import fuse_attention
from tilecast.passes.fuse import fuse
from tilecast.passes.layout import choose_layouts
from tilecast.passes.outputs import own_outputs
from tilecast.passes.simplify import simplify
from tilecast.passes.split_reductions import split_reductions
from tilecast.progress import Progress, showing_progress
from tilecast.runtime.archive import Archive
from tilecast.runtime.module import Module, checked_threads
from tilecast.targets.cpu import Cpu, find_target, host_cpu

PASSES = (simplify, fuse, fuse_attention, split_reductions, choose_layouts, own_outputs)


def compile(
    model: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    dynamic_shapes: Any = None,
    target: str = "cpu",
    threads: int | None = None,
    dump: PathLike | None = None,
) -> Module:
    """Compile a model to native code.

    `model` is the path of an .onnx or .pt2 file, an `onnx.ModelProto`, an `ExportedProgram`, or an `nn.Module`
    with `args`, `kwargs` and `dynamic_shapes` as `torch.export.export` takes them. `target` names a CPU, and
    `dump` a folder for the IR and the assembly.
    """
    cpu, threads = find_target(target), checked_threads(threads)
    try:
        with showing_progress() as progress:
            program = _import(model, args, kwargs, dynamic_shapes)
            archive = _compile(program, cpu, None if dump is None else Dump(dump), progress)
    except TilecastError:
        raise
    except Exception as error:
        raise InternalError(f"Tilecast failed on this model, which is a fault of ours: {error!r}") from error
    return Module(archive, threads, program.restructure)


def _import(model: Any, *examples: Any) -> Program:
    """Each front end is imported only when needed, since its framework takes long to load."""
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

        return import_program(export_module(model, *examples) if is_module else read_archive(path) if path else model)
    if suffix == ".tcm":
        raise InputError(f"{path} is compiled already; open it with tilecast.load")
    if path or (onnx is not None and isinstance(model, onnx.ModelProto)):
        from tilecast.frontends.onnx import import_onnx

        return import_onnx(path or model)
    raise InputError(f"cannot compile a {type(model).__name__}; pass an ONNX or PyTorch model, or the path of one")


def _compile(program: Program, cpu: Cpu, dump: Dump | None, progress: Progress) -> Archive:
    progress.begin("optimising", len(PASSES))
    graph = program.graph
    if dump:
        dump.graph("import", graph)
    for run_pass in PASSES:
        graph = run_pass(graph)
        progress.advance()
        if dump:
            dump.graph(run_pass.__name__, graph)

    host = host_cpu()
    setup, dispatches = form_dispatches(graph, cpu, host)
    block = lay_out_weights([*graph.roots, *(x for dispatch in dispatches for x in dispatch.operands)])
    progress.begin("generating code", 2 * sum(len({d.kernel for d in stage}) for stage in (setup, dispatches)))
    weights = WeightsBuild(block, setup, host, progress.advance)
    build = Build(graph.inputs, graph.outputs, dispatches, graph.requirements, block, cpu, progress.advance)
    if dump:
        dump.code(build)
    archive = build.finish(weights.finish())
    return replace(archive, manifest=_with_signature(archive.manifest, program))


def _with_signature(manifest: dict[str, Any], program: Program) -> dict[str, Any]:
    names = {"inputs": [x.name for x in program.graph.inputs], "outputs": program.output_names}
    named = {key: [{"name": n, **entry} for n, entry in zip(names[key], manifest[key], strict=True)] for key in names}
    return manifest | named | {"parameters": program.parameters, "result": program.result, "updates": program.updates}
