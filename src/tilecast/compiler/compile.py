"""`tilecast.compile`. It asks the cache first, and imports the compiler only if that fails."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tilecast.compiler.model_cache import ModelCache
from tilecast.compiler.options import Options
from tilecast.errors import InputError
from tilecast.frontends.edits import Edits
from tilecast.frontends.files import plain_source
from tilecast.runtime.machine import checked_threads
from tilecast.runtime.module import Module, open_module
from tilecast.support.files import PathLike
from tilecast.targets import find_target


def compile(
    model: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    dynamic_shapes: Any = None,
    dims: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
    target: str = "cpu",
    device: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    dma: bool = True,
    dump: PathLike | None = None,
    external_parameters: bool = False,
) -> Module:
    """Compile a model to native code.

    `model` is the path of an .onnx, .tflite, .pt2 or .mlir file, an `onnx.ModelProto` or its bytes, a JAX `Exported`,
    an `ExportedProgram`, a dict of those by function name, or an `nn.Module` with `args`, `kwargs` and `dynamic_shapes`
    as `torch.export.export` takes them. `dims` fixes dynamic dimensions by name, and `outputs` names the results to
    keep. `target` names a CPU or a GPU, and `device` where a GPU's code runs, which may be "emulator". `precision` is a
    narrower type for the operands of contractions, `dma=False` keeps AMD's kernels from DMA to LDS, and `dump` is a
    folder for the IR and the assembly. With `external_parameters`, the weights stay out of the saved module, and
    others can take their place.
    """
    options = options_of(dims, outputs, target, device, threads, precision, dma, dump, external_parameters)
    return compile_module(model, options, threads, (args, kwargs, dynamic_shapes))


def options_of(
    dims: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
    target: str = "cpu",
    device: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    dma: bool = True,
    dump: PathLike | None = None,
    external_parameters: bool = False,
) -> Options:
    """From the keywords of `compile`."""
    chip = find_target(target, device)
    edits = Edits.checked(dims, outputs)
    return Options(chip, checked_threads(threads), precision, dump, device, dma, external_parameters, edits)


def compile_module(
    model: Any, options: Options, threads: int | None, examples: Sequence[Any] = (), seen: dict[str, str] | None = None
) -> Module:
    """`seen` has the digests that the model's files had for its earlier modules, and gets those of further files."""
    source = plain_source(model)
    is_plain = all(each is None for each in (options.dump, *examples)) and not options.external_parameters
    cache = ModelCache(source, options) if is_plain and isinstance(source, Path | bytes) else None
    restructures = None
    if cache and (archive := cache.load()):
        files = cache.files
    else:
        from tilecast.compiler.pipeline import compile_in_full

        archive, compilation = compile_in_full(source, examples, options, cache)
        files = compilation.files
        restructures = compilation.restructures
    overriding = None
    if archive.manifest.overridable:
        seen = {} if seen is None else seen
        kept = source.absolute() if isinstance(source, Path) else copy.deepcopy(source)
        overriding = partial(_compile_overriding, kept, replace(options, dump=None), threads, seen)
    if seen is not None and (changed := [x for x, now in files.digests.items() if seen.setdefault(x, now) != now]):
        raise InputError(f"{changed[0]} has changed since the model was opened, so it cannot be compiled for this call")
    return open_module(archive, threads, options.device, restructures, overriding)


def _compile_overriding(
    source: Any, options: Options, threads: int | None, seen: dict[str, str], names: frozenset[str]
) -> Module:
    """The model as it was, with some of its defaults as inputs."""
    edits = replace(options.edits, overridden=tuple(sorted({*options.edits.overridden, *names})))
    return compile_module(source, replace(options, edits=edits), threads, seen=seen)
