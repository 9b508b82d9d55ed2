"""How a runner works through its cases, and holds them to their recorded outcomes.

A file in `outcomes` lists each case that does not simply pass, with the number of its refusals or differences, and the
size of the difference. None of those numbers may grow. After a gain, or with new cases, `--record` writes them again.
"""

import argparse
import json
import multiprocessing
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

SHORTFALLS = ("not counted", "refused", "different", "error")
ERROR_SLACK = 1.5  # CPUs round differently.

Figures = Mapping[str, float]


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""
    error: float = 0  # For a known difference, its size.

    @property
    def figures(self) -> Figures:
        return {self.verdict: 1, "error": float(f"{self.error:.2g}")}


def failure(error: Exception) -> Outcome:
    return Outcome("FAILED", " ".join(f"{type(error).__name__}: {error}".split())[:400])


class Ledger:
    def __init__(self, suite: str) -> None:
        self.path = Path(__file__).with_name("outcomes") / f"{suite}.json"
        self.recorded: dict[str, Figures] = json.loads(self.path.read_text())

    def steps_back(self, name: str, figures: Figures) -> list[str]:
        allowed = dict(self.recorded.get(name, {}))
        allowed["error"] = allowed.get("error", 0) * ERROR_SLACK
        kinds = [kind for kind in (*SHORTFALLS, "FAILED") if figures.get(kind, 0) > allowed.get(kind, 0)]
        return [f"{name}: {kind} is {figures[kind]:g}, but may be {allowed.get(kind, 0):g}" for kind in kinds]

    def record(self, found: Mapping[str, Figures]) -> None:
        """A failure is never recorded."""
        for name, figures in found.items():
            self.recorded[name] = {kind: figures[kind] for kind in SHORTFALLS if figures.get(kind)}
        lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in sorted(self.recorded.items()) if each]
        self.path.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    def settle(self, found: Mapping[str, Figures], records: bool) -> int:
        """Returns the exit status."""
        if records:
            self.record(found)
        steps = [step for name, figures in found.items() for step in self.steps_back(name, figures)]
        for step in steps:
            print(f"STEP BACK {step}")
        return int(bool(steps))


def add_common_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", default=[""], help="parts of the names of the cases to run")
    parser.add_argument("--record", action="store_true", help="store the outcomes as the ones to expect")


def tally(outcome: Callable[[str], Outcome], names: list[str], noun: str) -> dict[str, Figures]:
    """Prints each outcome that has a reason, and the count of each verdict."""
    outcomes = {}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        for name, each in zip(names, pool.map(outcome, names), strict=True):
            outcomes[name] = each
            if each.reason:
                print(f"{each.verdict} {name}: {each.reason}", flush=True)
    counts = Counter(each.verdict for each in outcomes.values())
    print(f"of {len(names)} {noun}: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return {name: each.figures for name, each in outcomes.items()}
