"""`tilecast check`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

import tilecast
from tilecast.cli.options import Device, Target, Threads
from tilecast.cli.reports import printable
from tilecast.errors import InputError, TilecastError


def run_checks(path: Path, target: str | None, device: str | None, threads: int | None) -> None:
    """Run each public function that takes no arguments."""
    module = tilecast.compile(path, target=target or "cpu", device=device, threads=threads)
    tests = [function for function in module.functions.values() if not function.inputs]
    if not tests:
        raise InputError("it has no public function without arguments")
    for test in tests:
        try:
            test.run([])
        except InputError as error:
            raise InputError(f"@{test.name}: {error}") from None


def check(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="MLIR text with check.expect_* operations.")],
    target: Target = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Run self-checking MLIR files."""
    failures = 0
    for path in files:
        try:
            run_checks(path, target, device, threads)
            verdict = f"PASS {path}"
        except TilecastError as error:
            failures = failures + 1
            why, _, excerpt = str(error).partition("\n")
            verdict = f"FAIL {path}: {why}"
            if excerpt:
                typer.echo("\n".join(map(printable, str(error).split("\n"))), err=True)
        print(printable(verdict), flush=True)
    raise typer.Exit(int(failures > 0))
