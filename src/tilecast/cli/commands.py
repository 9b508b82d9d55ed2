"""The commands and their options."""

import json
import statistics
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import tilecast
from tilecast.cli import reports
from tilecast.cli.values import difference, read_values, write_values
from tilecast.errors import InputError, UnsupportedError
from tilecast.files import refusing_os_errors, write_text
from tilecast.runtime.archive import MAGIC
from tilecast.runtime.arrays import Array
from tilecast.runtime.machine import available_cores, cpu_features
from tilecast.runtime.module import Module, checked_threads

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _checked_sizes(sizes: list[str] | None) -> list[str] | None:
    if not all(size.rpartition("=")[2].isdecimal() for size in sizes or ()):
        raise typer.BadParameter("it takes NAME=N")
    return sizes


Model = Annotated[Path, Argument(metavar="MODEL", help="An .onnx, .pt2 or .tcm file.")]
Target = Annotated[str | None, Option(help="The CPU to compile for; see `tilecast targets`.  [default: this one]")]
Threads = Annotated[int | None, Option(min=1, help="How many threads to run on.  [default: all cores]")]
Precision = Annotated[str | None, Option(help="Round the operands of contractions to bf16, f16 or int8.")]
Dump = Annotated[Path | None, Option(help="A folder for the IR after each pass, and each dispatch's code.")]
Inputs = Annotated[
    list[str] | None, Option("--input", help="One input: 2x2xf32=1,2,3,4 or 4xf32=0.5 or @x.npy; or @all.npz.")
]
Sizes = Annotated[
    list[str] | None,
    Option("--dim", callback=_checked_sizes, metavar="NAME=N", help="A dynamic dimension of made-up inputs."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tilecast {tilecast.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile ONNX and PyTorch models to native code, and run them."""


def _open(path: Path, target: str | None, threads: int | None, precision: str | None, dump: Path | None) -> Module:
    with refusing_os_errors("read", path), path.open("rb") as file:
        is_compiled = file.read(len(MAGIC)) == MAGIC or path.suffix == ".tcm"
    if not is_compiled:
        return tilecast.compile(path, target=target or "cpu", threads=threads, precision=precision, dump=dump)
    if target or precision or dump:
        raise InputError(f"{path} is compiled already, so --target, --precision and --dump cannot apply to it")
    return tilecast.load(path, threads=threads)


def _given_or_made_up(module: Module, inputs: list[str] | None, sizes: list[str] | None) -> list[Array]:
    pairs = [size.rpartition("=") for size in sizes or ()]
    if inputs and sizes:
        raise InputError("--dim is for made-up inputs, so it cannot go with --input")
    if inputs:
        return read_values(inputs, module.inputs, "input")
    return module.example_inputs({name: int(number) for name, _, number in pairs})


@app.command("compile")
def compile_model(
    model: Model,
    output: Annotated[Path | None, Option("-o", "--output", help="The module to write.  [default: MODEL.tcm]")] = None,
    target: Target = None,
    threads: Threads = None,
    precision: Precision = None,
    dump: Dump = None,
) -> None:
    """Compile a model ahead of time."""
    output = output or model.with_suffix(".tcm")
    if output.suffix in (".so", ".o"):
        raise UnsupportedError(f"cannot write {output}: only .tcm modules can be written")
    if output.resolve() == model.resolve():
        raise InputError(f"cannot write {output}: it is the model itself")
    _open(model, target, threads, precision, dump).save(output)


@app.command()
def run(
    model: Model,
    inputs: Inputs = None,
    outputs: Annotated[
        list[str] | None, Option("--output", help="Where one result goes: @y.npy or -; or @all.npz.")
    ] = None,
    expected: Annotated[
        list[str] | None,
        Option("--expected_output", "--expected-output", help="What one result should be, written like an input."),
    ] = None,
    tolerance: Annotated[
        float | None, Option(min=0, help="For expected floats.  [default: 1e-4; 1e-2 in 16 bits]")
    ] = None,
    function: Annotated[str, Option(help="The entry function.")] = "main",
    target: Target = None,
    threads: Threads = None,
    precision: Precision = None,
    dump: Dump = None,
) -> None:
    """Run a model once, and print, save or check its results."""
    if function != "main":
        raise InputError(f"the model has no function '{function}'; its one function is 'main'")
    module = _open(model, target, threads, precision, dump)
    results = module.run(read_values(inputs or [], module.inputs, "input"))
    if outputs or not expected:
        write_values(outputs or ["-"] * len(results), results, module.outputs)
    if expected:
        triples = zip(module.outputs, results, read_values(expected, module.outputs, "output"), strict=True)
        failures = [f"output '{spec.name}': {how}" for spec, a, b in triples if (how := difference(a, b, tolerance))]
        if failures:
            raise InputError("\n".join(failures))
        print("all outputs match")


@app.command()
def bench(
    model: Model,
    inputs: Inputs = None,
    sizes: Sizes = None,
    seconds: Annotated[float, Option(min=0, help="For how long to measure.")] = 1.0,
    as_json: Json = False,
    target: Target = None,
    threads: Threads = None,
    precision: Precision = None,
    dump: Dump = None,
) -> None:
    """Time a model. Inputs are made up if none are given."""
    module = _open(model, target, threads, precision, dump)
    arrays = _given_or_made_up(module, inputs, sizes)
    module.run(arrays)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        module.run(arrays)
        times.append(1e3 * (time.perf_counter() - start))
    figures = {
        "median_ms": statistics.median(times),
        "min_ms": min(times),
        "p90_ms": statistics.quantiles(times, n=10, method="inclusive")[-1],
    }
    if as_json:
        print(
            json.dumps(figures | {"runs": len(times), "threads": module.threads, "shapes": [x.shape for x in arrays]})
        )
    else:
        shown = ", ".join(f"{name.removesuffix('_ms')} {value:.4g} ms" for name, value in figures.items())
        print(f"{shown} ({len(times)} runs on {module.threads} threads)")


@app.command()
def profile(
    model: Model,
    inputs: Inputs = None,
    sizes: Sizes = None,
    runs: Annotated[int, Option(min=1, max=10_000, help="How many runs to take the median of.")] = 10,
    trace: Annotated[Path | None, Option(help="A JSON file for a trace that Perfetto opens.")] = None,
    target: Target = None,
    threads: Threads = None,
    precision: Precision = None,
    dump: Dump = None,
) -> None:
    """Time each dispatch. Inputs are made up if none are given."""
    module = _open(model, target, threads, precision, dump)
    measured = module.profile(_given_or_made_up(module, inputs, sizes), runs)
    reports.print_profile(measured)
    if trace:
        write_text(trace, json.dumps(measured.trace()))


@app.command()
def inspect(
    model: Model,
    as_json: Json = False,
    target: Target = None,
    threads: Threads = None,
    precision: Precision = None,
    dump: Dump = None,
) -> None:
    """Show a model's signature, its memory, and its dispatches with their schedules."""
    module = _open(model, target, threads, precision, dump)
    if as_json:
        print(json.dumps(reports.summary(module), indent=2))
    else:
        reports.print_summary(module)


@app.command()
def tune(
    model: Model,
    inputs: Inputs = None,
    sizes: Sizes = None,
    budget: Annotated[float, Option(min=0, help="About how many seconds to search for.")] = 60,
    target: Target = None,
    threads: Threads = None,
    precision: Precision = None,
) -> None:
    """Search for faster schedules on this machine. Later compiles use them."""
    from tilecast import compiler, tuner
    from tilecast.kernels.tuning import tuning_path
    from tilecast.targets import find_target

    options = compiler.Options(find_target(target or "cpu"), checked_threads(threads), precision)
    with compiler.compiling(model, (), options) as compilation:
        gains = tuner.tune(compilation, lambda module: _given_or_made_up(module, inputs, sizes), budget)
    rows = [(g.dispatch, f"{g.default_seconds * 1e3:.3f}", f"{g.seconds * 1e3:.3f}") for g in gains]
    if rows:
        reports.print_table(["kernel", "default (ms)", "tuned (ms)"], rows, ["default (ms)", "tuned (ms)"])
    print(f"{len(gains)} faster schedules are stored in {tuning_path()}")


@app.command()
def targets() -> None:
    """List the known targets, and the devices present."""
    from tilecast.targets.cpu import CPUS, host_cpu

    rows = [
        (
            cpu.name,
            f"{cpu.registers} x {8 * cpu.vector_bytes} bits",
            "yes" if cpu_features().issuperset(cpu.features) else "no",
        )
        for cpu in CPUS.values()
    ]
    reports.print_table(["target", "vector registers", "runs here"], rows)
    print(f"\ndevices:\n  cpu: {host_cpu().name}, {available_cores()} cores")
