"""Export the models, and time Tilecast beside its rivals. Prints Markdown tables.

Each engine has a process of its own on the same cores. They take turns in short rounds, so that a slow spell of
the machine falls on all alike; a time is the median over all rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from engines import SUITES
from models import EXPORTS, MAIN, MODELS, MORE
from peak import peak_flops

HERE = Path(__file__).parent
EXPORTS_FOLDER = HERE.parent / "build" / "benchmarks"
SETTLE_SECONDS = 0.25  # Lets the last engine's threads stop spinning.


def measure(folder, engines, options):
    """Each engine's figures for one model. An engine that fails is left out, with its log kept."""
    processes = {}
    figures = {}
    for engine in engines:
        command = [sys.executable, HERE / "engines.py", options.suite, engine, folder, str(options.threads)]
        with (folder / f"{engine}.log").open("w") as log:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
        if ready := process.stdout.readline():
            processes[engine] = process
            figures[engine] = json.loads(ready) | {"times": []}
        else:
            print(f"{engine} failed on {folder.name} with status {process.wait()}; see {log.name}", file=sys.stderr)
    for _ in range(options.rounds):
        for engine, process in processes.items():
            time.sleep(SETTLE_SECONDS)
            print(options.seconds, file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
            figures[engine] |= {"times": figures[engine]["times"] + reply["times"], "mebibytes": reply["mebibytes"]}
    for engine, process in processes.items():
        process.communicate()
        figures[engine]["ms"] = 1e3 * statistics.median(figures[engine].pop("times"))
    if variants := [engine for engine in figures if engine.startswith("iree-")]:
        best = min(variants, key=lambda engine: figures[engine]["ms"])
        figures = {"iree": figures[best] | {"variant": best.removeprefix("iree-")}} | {
            e: f for e, f in figures.items() if e not in variants
        }
    return figures


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] + ["---:"] * (len(header) - 1), *rows):
        print(f"| {' | '.join(row)} |")


def report(results, peak):
    shown = sorted(
        {engine for figures in results.values() for engine in figures}, key=lambda e: ("tilecast" not in e, e)
    )
    everyone = [engine for engine in shown if not engine.startswith("tilecast")]
    comparisons = {"vs IREE": ["iree"]} if "iree" in shown else {}
    comparisons["vs fastest rival"] = everyone

    def cells(figures, key, form):
        return [format(figures[engine][key], form) if engine in figures else "failed" for engine in shown]

    def lead(figures, rivals):
        times = [figures[rival]["ms"] for rival in rivals if rival in figures]
        return min(times) / figures["tilecast"]["ms"] if times and "tilecast" in figures else None

    def times_as_fast(ratio):
        return f"{ratio:.2f}x" if ratio else "-"

    rows = []
    leads = {name: [lead(f, rivals) for rivals in comparisons.values()] for name, f in results.items()}
    for name, figures in results.items():
        ours = figures.get("tilecast")
        share = f"{ours['flops'] / (ours['ms'] / 1e3) / peak:.0%}" if ours and ours["flops"] else "-"
        rows.append([name, *cells(figures, "ms", ".1f"), *map(times_as_fast, leads[name]), share])
    columns = [list(filter(None, column)) for column in zip(*leads.values(), strict=True)]
    means = [times_as_fast(column and statistics.geometric_mean(column)) for column in columns]
    rows.append(["geometric mean", *[""] * len(shown), *means, ""])
    header = ["model", *shown, *comparisons, "share of peak"]
    print_table(f"Latency in ms. The measured peak is {peak / 1e9:.0f} GFLOP/s.", header, rows)
    for title, key, form in (
        ("Relative L2 error against eager PyTorch.", "error", ".0e"),
        ("Cold compile or start, in seconds.", "compile_seconds", ".1f"),
        ("Peak resident memory while running, in MiB.", "mebibytes", ".0f"),
    ):
        print_table(title, ["model", *shown], [[name, *cells(f, key, form)] for name, f in results.items()])
    if variants := [f"{name} {f['iree']['variant']}" for name, f in results.items() if "iree" in f]:
        print(f"\nIREE's fastest flags: {', '.join(variants)}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MAIN), choices=[*MODELS, "more"], metavar="NAME")
    parser.add_argument("--engines", nargs="+", default=[""], metavar="PREFIX")
    parser.add_argument("--suite", default="f32", choices=SUITES)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each round")
    parser.add_argument("--folder", type=Path, default=EXPORTS_FOLDER, help="for the exports")
    options = parser.parse_args()
    engines = [engine for engine in SUITES[options.suite] if engine.startswith(tuple(options.engines))]
    results = {}
    peak = 0
    for name in MORE if options.models == ["more"] else options.models:
        folder = options.folder / name
        print(f"{name}...", file=sys.stderr)
        for file in filter(EXPORTS.__contains__, ("expected.npy", f"{options.suite.rpartition('-')[2]}.onnx")):
            if not (folder / file).exists():
                subprocess.run([sys.executable, HERE / "models.py", name, folder, file], check=True, stdout=sys.stderr)
        results[name] = measure(folder, engines, options)
        peak = max(peak, peak_flops(options.threads))
    (options.folder / f"{options.suite}.json").write_text(json.dumps(results, indent=2))
    report(results, peak)


if __name__ == "__main__":
    main()
