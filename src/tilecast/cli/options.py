"""The options that several commands share, and opening a model with them."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import tilecast
from tilecast.cli.values import as_codes, read_values
from tilecast.errors import InputError
from tilecast.runtime.archive import MAGIC
from tilecast.runtime.arrays import Array
from tilecast.runtime.module import Module
from tilecast.runtime.strings import Codebook, Vocabulary
from tilecast.support.files import reading

if TYPE_CHECKING:
    from tilecast.compiler.pipeline import Compilation


def _checked_sizes(sizes: list[str] | None) -> list[str] | None:
    if not all(size.rpartition("=")[2].isdecimal() for size in sizes or ()):
        raise typer.BadParameter("it takes NAME=N")
    return sizes


Model = Annotated[Path, Argument(metavar="MODEL", help="An .onnx, .tflite, .pt2, .mlir or .tcm file.")]
Target = Annotated[str | None, Option(help="The CPU or GPU to compile for; see `tilecast targets`.  [default: cpu]")]
Device = Annotated[str | None, Option(help="Where a GPU's code runs: cuda:N, hip:N or emulator.  [default: the first]")]
NoDma = Annotated[bool, Option("--no-dma", help="On AMD's GPUs, copy to LDS through registers.")]
Threads = Annotated[int | None, Option(min=1, help="How many threads to run on.  [default: all cores]")]
Precision = Annotated[
    str | None, Option(help="Round the operands of contractions, as to bf16, f16, tf32, int8 or int4-weights.")
]
Dump = Annotated[Path | None, Option(help="A folder for the IR after each pass, and each dispatch's code.")]
Inputs = Annotated[
    list[str] | None, Option("--input", help="One input: 2x2xf32=1,2,3,4 or 4xf32=0.5 or @x.npy; or @all.npz.")
]
Sizes = Annotated[
    list[str] | None,
    Option("--dim", callback=_checked_sizes, metavar="NAME=N", help="A dynamic dimension of made-up inputs."),
]
FixedSizes = Annotated[
    list[str] | None, Option("--dim", callback=_checked_sizes, metavar="NAME=N", help="Fix a dynamic dimension.")
]
Function = Annotated[str | None, Option(help="The entry function.  [default: main, or else the first]")]
Parameters = Annotated[list[Path] | None, Option("--parameters", help="A safetensors file of external parameters.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def open_model(
    path: Path,
    threads: int | None,
    device: str | None,
    function: str | None = None,
    parameters: list[Path] | None = None,
    **compiling: Any,
) -> Module:
    """`compiling` are the options that only a source model takes."""
    module = _opened(path, threads, device, compiling.pop("external_parameters", bool(parameters)), **compiling)
    module = module.with_parameters(parameters) if parameters else module
    return module if function is None else module.function(function)


def is_compiled(path: Path) -> bool:
    with reading(path) as file:
        return file.read(len(MAGIC)) == MAGIC or path.suffix == ".tcm"


def compilation_of(
    path: Path,
    threads: int | None,
    device: str | None,
    target: str | None,
    precision: str | None,
    no_dma: bool,
    dump: Path | None = None,
) -> AbstractContextManager["Compilation"]:
    """For commands that build a model more than once."""
    from tilecast.compiler.compile import options_of
    from tilecast.compiler.pipeline import compiling

    options = options_of(
        target=target or "cpu", device=device, threads=threads, precision=precision, dma=not no_dma, dump=dump
    )
    return compiling(path, (), options)


def _opened(path: Path, threads: int | None, device: str | None, is_external: bool, **compiling: Any) -> Module:
    if not is_compiled(path):
        target = compiling.pop("target") or "cpu"
        dma = not compiling.pop("no_dma")
        return tilecast.compile(
            path, target=target, device=device, threads=threads, dma=dma, external_parameters=is_external, **compiling
        )
    flags = {"dims": "--dim", "outputs": "--keep", "no_dma": "--no-dma"}
    if given := [flags.get(name, f"--{name}") for name, value in compiling.items() if value]:
        raise InputError(f"{path} is compiled already, so {' and '.join(given)} cannot apply to it")
    return tilecast.load(path, threads=threads, device=device)


def sizes_by_name(sizes: list[str] | None) -> dict[str, int]:
    pairs = [size.rpartition("=") for size in sizes or ()]
    return {name: int(number) for name, _, number in pairs}


def given_or_made_up(module: Module, inputs: list[str] | None, sizes: list[str] | None) -> list[Array]:
    if inputs and sizes:
        raise InputError("--dim is for made-up inputs, so it cannot go with --input")
    if inputs:
        return as_codes(
            read_values(inputs, module.inputs, "input"), module.inputs, Codebook(Vocabulary(module.vocabulary))
        )
    return module.example_inputs(sizes_by_name(sizes))
