"""The commands and their options."""

import json
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import tilecast
from tilecast.cli import reports
from tilecast.cli.options import (
    Device,
    Dump,
    FixedSizes,
    Function,
    Inputs,
    Json,
    Model,
    NoDma,
    Parameters,
    Precision,
    Sizes,
    Target,
    Threads,
    compilation_of,
    given_or_made_up,
    is_compiled,
    open_model,
    sizes_by_name,
)
from tilecast.cli.values import as_codes, as_strings, difference, read_values, write_values
from tilecast.errors import InputError, UnsupportedError
from tilecast.runtime.machine import available_cores, cpu_features
from tilecast.runtime.strings import Codebook, Vocabulary
from tilecast.support.files import write_text

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tilecast {tilecast.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile ONNX, PyTorch, TFLite and MLIR models to native code, and run them."""


@app.command("compile")
def compile_model(
    model: Model,
    output: Annotated[
        Path | None, Option("-o", "--output", help="A module, or a C library (.so or .o).  [default: MODEL.tcm]")
    ] = None,
    freestanding: Annotated[bool, Option("--freestanding", help="Make a .o that needs no operating system.")] = False,
    parameters: Annotated[
        Path | None, Option(help="Keep the weights out of the module, in this safetensors file.")
    ] = None,
    sizes: FixedSizes = None,
    kept: Annotated[
        list[str] | None, Option("--keep", metavar="NAME", help="Keep only this result; in ONNX, any value.")
    ] = None,
    target: Target = None,
    device: Device = None,
    threads: Threads = None,
    precision: Precision = None,
    no_dma: NoDma = False,
    dump: Dump = None,
) -> None:
    """Compile a model ahead of time."""
    output = output or model.with_suffix(".tcm")
    is_library = freestanding or output.suffix in (".so", ".o")
    if is_library and parameters is not None:
        raise UnsupportedError(f"cannot write {output} with --parameters: a C library holds its weights")
    if output.resolve() == model.resolve():
        raise InputError(f"cannot write {output}: it is the model itself")
    options: dict[str, Any] = {"target": target, "precision": precision, "no_dma": no_dma, "dump": dump}
    options |= {"dims": sizes_by_name(sizes), "outputs": kept or None}
    module = open_model(model, threads, device, external_parameters=parameters is not None, **options)
    if is_library:
        tilecast.save_library(module, output, freestanding=freestanding)
    else:
        module.save(output, parameters)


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
    compare: Annotated[
        bool, Option("--compare", help="Run the source's own framework too, and name the first dispatch that departs.")
    ] = False,
    sizes: Sizes = None,
    tolerance: Annotated[
        float | None, Option(min=0, help="For comparing floats.  [default: 1e-4; 1e-2 in 16 bits]")
    ] = None,
    function: Function = None,
    parameters: Parameters = None,
    target: Target = None,
    device: Device = None,
    threads: Threads = None,
    precision: Precision = None,
    no_dma: NoDma = False,
    dump: Dump = None,
) -> None:
    """Run a model once, and print, save or check its results."""
    if compare:
        if outputs or expected or parameters:
            raise typer.BadParameter("--compare cannot go with --output, --expected_output or --parameters")
        if is_compiled(model) or model.suffix.lower() in (".mlir", ".mlirbc", ".tflite"):
            raise UnsupportedError(
                f"--compare runs the source in its own framework, so it takes .onnx or .pt2: {model}"
            )
        from tilecast.cli.comparison import NARROW_TOLERANCE, judge
        from tilecast.tools.compare import Comparer

        with compilation_of(model, threads, device, target, precision, no_dma, dump) as compilation:
            comparer = Comparer(model, compilation)
        arrays = given_or_made_up(comparer.module.function(function or comparer.module.name), inputs, sizes)
        return judge(comparer.compare(arrays), NARROW_TOLERANCE if precision and tolerance is None else tolerance)
    if sizes:
        raise typer.BadParameter("--dim is for the inputs that --compare makes up")
    module = open_model(
        model, threads, device, function, parameters, target=target, precision=precision, no_dma=no_dma, dump=dump
    )
    codebook = Codebook(Vocabulary(module.vocabulary))
    arrays = as_codes(read_values(inputs or [], module.inputs, "input"), module.inputs, codebook)
    results = as_strings(module.run(arrays), module.outputs, codebook)
    if outputs or not expected:
        write_values(outputs or ["-"] * len(results), results, module.outputs)
    if expected:
        triples = zip(module.outputs, results, read_values(expected, module.outputs, "output"), strict=True)
        failures = [f"output '{spec.name}': {how}" for spec, a, b in triples if (how := difference(a, b, tolerance))]
        if failures:
            raise InputError("\n".join(failures))
        print("all outputs match")
    return None


@app.command()
def bench(
    model: Model,
    inputs: Inputs = None,
    sizes: Sizes = None,
    seconds: Annotated[float, Option(min=0, help="For how long to measure.")] = 1.0,
    as_json: Json = False,
    function: Function = None,
    parameters: Parameters = None,
    target: Target = None,
    device: Device = None,
    threads: Threads = None,
    precision: Precision = None,
    no_dma: NoDma = False,
    dump: Dump = None,
) -> None:
    """Time a model. Inputs are made up if none are given."""
    module = open_model(
        model, threads, device, function, parameters, target=target, precision=precision, no_dma=no_dma, dump=dump
    )
    arrays = given_or_made_up(module, inputs, sizes)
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
            json.dumps(
                figures
                | {
                    "runs": len(times),
                    "threads": module.threads,
                    "device": module.device,
                    "shapes": [x.shape for x in arrays],
                }
            )
        )
    else:
        shown = ", ".join(f"{name.removesuffix('_ms')} {value:.4g} ms" for name, value in figures.items())
        print(
            f"{shown} ({len(times)} runs on {f'{module.threads} threads' if module.device == 'cpu' else module.device})"
        )


@app.command()
def profile(
    model: Model,
    inputs: Inputs = None,
    sizes: Sizes = None,
    runs: Annotated[int, Option(min=1, max=10_000, help="How many runs to take the median of.")] = 10,
    trace: Annotated[Path | None, Option(help="A JSON file for a trace that Perfetto opens.")] = None,
    html: Annotated[Path | None, Option(help="A page with charts, and each dispatch's schedule and code.")] = None,
    function: Function = None,
    parameters: Parameters = None,
    target: Target = None,
    device: Device = None,
    threads: Threads = None,
    precision: Precision = None,
    no_dma: NoDma = False,
    dump: Dump = None,
) -> None:
    """Time each dispatch. Inputs are made up if none are given."""
    with ExitStack() as stack:
        if html and not dump and not is_compiled(model):  # For the assembly.
            dump = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        module = open_model(
            model, threads, device, function, parameters, target=target, precision=precision, no_dma=no_dma, dump=dump
        )
        arrays = given_or_made_up(module, inputs, sizes)
        measured = module.profile(arrays, runs)
        reports.print_profile(measured)
        if trace:
            write_text(trace, json.dumps(measured.trace()))
        if html:
            from tilecast.tools.report import write_report

            write_report(html, model.name, module, arrays, measured, dump)


@app.command()
def inspect(
    model: Model,
    as_json: Json = False,
    function: Function = None,
    parameters: Parameters = None,
    target: Target = None,
    device: Device = None,
    threads: Threads = None,
    precision: Precision = None,
    no_dma: NoDma = False,
    dump: Dump = None,
) -> None:
    """Show a model's signature, its memory, and its dispatches with their schedules."""
    module = open_model(
        model, threads, device, function, parameters, target=target, precision=precision, no_dma=no_dma, dump=dump
    )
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
    device: Device = None,
    threads: Threads = None,
    precision: Precision = None,
    no_dma: NoDma = False,
) -> None:
    """Search for faster schedules on this machine. Later compiles use them."""
    if device == "emulator":
        raise InputError("the emulator cannot tune, since its times say nothing of a GPU's")
    from tilecast.compiler.tuning import tuning_path
    from tilecast.tools import tuner

    with compilation_of(model, threads, device, target, precision, no_dma) as compilation:
        gains = tuner.tune(compilation, lambda module: given_or_made_up(module, inputs, sizes), budget)
    rows = [(g.dispatch, f"{g.default_seconds * 1e3:.3f}", f"{g.seconds * 1e3:.3f}") for g in gains]
    if rows:
        reports.print_table(["kernel", "default (ms)", "tuned (ms)"], rows, ["default (ms)", "tuned (ms)"])
    print(f"{len(gains)} faster schedules are stored in {tuning_path()}")


@app.command()
def translate(
    file: Annotated[Path, Argument(metavar="FILE", help="MLIR text.")],
    target: Annotated[str, Option(help="One of NVIDIA's GPUs.")],
    emit: Annotated[Literal["llvm", "ptx"], Option(help="What to print.")] = "llvm",
) -> None:
    """Print llvm.funcs that hold nvvm.mma.sp.sync as LLVM IR or PTX."""
    from tilecast.tools.nvvm import translate as translated

    print(translated(file, target, as_ptx=emit == "ptx"), end="")


@app.command()
def targets() -> None:
    """List the known targets, and the devices present."""
    from tilecast.runtime.gpu import present_devices
    from tilecast.targets import TARGETS
    from tilecast.targets.cpu import CPUS, host_cpu
    from tilecast.targets.gpu import GPUS, PRODUCTS

    def answer(runs: bool) -> str:
        return "yes" if runs else "no"

    devices = present_devices()
    cpus = (
        (cpu.name, f"{cpu.registers} x {8 * cpu.vector_bytes} bits", answer(cpu_features().issuperset(cpu.features)))
        for cpu in CPUS.values()
    )
    gpus = (
        (
            gpu.name,
            f"{gpu.shared_bytes // 1024} KiB",
            answer(any(device.can_run(gpu.name) for device in devices.values())),
            ", ".join(name for name, product in PRODUCTS.items() if product.name == gpu.name),
        )
        for gpu in GPUS.values()
    )
    reports.print_table(["target", "vector registers", "runs here"], cpus)
    print()
    reports.print_table(["target", "shared memory", "runs here", "other names"], gpus)
    if others := TARGETS.keys() - {*CPUS, *GPUS, *PRODUCTS}:
        print(f"\nOther targets: {', '.join(sorted(others))}")
    print(f"\ndevices:\n  cpu: {host_cpu().name}, {available_cores()} cores")
    for name, device in devices.items():
        print(f"  {name}: {reports.printable(device.name)}, {device.chip}, {device.units} compute units")
    print("  emulator: any of the GPUs above, on the CPU")
