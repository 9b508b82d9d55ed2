"""`tilecast.compile`. It asks the cache first, and imports the compiler only if that fails."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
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
    model: Any, options: Options, threads: int | None, examples: Sequence[Any] = (), unchanged_since: int | None = None
) -> Module:
    """`unchanged_since` is a time after which none of the model's files may have been written."""
    started = time.time_ns()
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
    if unchanged_since and (changed := [path for path in files if _last_write(path) > unchanged_since]):
        raise InputError(f"{changed[0]} has changed since the model was opened, so it cannot be compiled for this call")
    overriding = _overriding(source, options, threads, started) if archive.manifest.overridable else None
    return open_module(archive, threads, options.device, restructures, overriding)


def _last_write(path: Path) -> int:
    """An unpacked file may have any time of modification, even one in the future."""
    status = path.stat()
    return min(status.st_mtime_ns, status.st_ctime_ns)


def _overriding(source: Any, options: Options, threads: int | None, since: int) -> Callable[[frozenset[str]], Module]:
    """How to compile the model as it is now, with some of its defaults as inputs."""
    kept = source.absolute() if isinstance(source, Path) else copy.deepcopy(source)
    return partial(_compile_overriding, kept, replace(options, dump=None), threads, since)


def _compile_overriding(
    source: Any, options: Options, threads: int | None, since: int, names: frozenset[str]
) -> Module:
    edits = replace(options.edits, overridden=tuple(sorted({*options.edits.overridden, *names})))
    return compile_module(source, replace(options, edits=edits), threads, unchanged_since=since)
