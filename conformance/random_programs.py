"""Random programs beside eager PyTorch: `random_programs.py [--first SEED] [--count N] [--target T] [--device D]`.

Many programs share one export and one compile, which is most of their cost; a batch that fails is halved until one
program is left. A dynamic program is also called with sizes of 0, 1, and far from its example. It counts as refused if
any call is, and the other calls are checked all the same.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import groupby

import torch
import torch._dynamo
from program_generator import BATCH, Program, magnitude, misleads, random_program

import tilecast

VERDICTS = ("right", "not exported", "refused", "wrong", "crashed")  # A program has the last that any call has.
NEAR = 37
FAR = 300
LENGTHS = (0, 1, 2, NEAR, FAR)
TOLERANCES = {torch.float64: 1e-11, torch.float32: 3e-5, torch.float16: 8e-3, torch.bfloat16: 6e-2}
LARGEST_VALUE = 60_000
REFUSALS = (tilecast.InputError, tilecast.UnsupportedError)

Outcome = tuple[str, str]  # A verdict and its reason.
RIGHT = ("right", "")


class Together(torch.nn.Module):
    def __init__(self, programs: Sequence[Program]) -> None:
        super().__init__()
        self.programs = programs

    def forward(self, *inputs):
        results = []
        for program, tensors in zip(self.programs, inputs, strict=True):
            values = program.values(tensors)
            results.append([values[name] for name in program.results])
        return results


@dataclass
class Case:
    """One program at one size, with all the values that eager PyTorch gives."""

    program: Program
    length: int | None
    expected: dict[str, torch.Tensor]

    @classmethod
    def of(cls, program: Program, length: int | None) -> "Case | None":
        """None as the length is the example's. There is no case where eager PyTorch fails, or a value is huge."""
        if length == FAR and cls.of(program, NEAR) is None:  # A power of the size could exhaust the memory.
            return None
        try:
            values = program.values(program.tensors(length))
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return None
        if misleads(str(program), values.values()):
            return None
        return cls(program, length, values) if max(x.numel() for x in values.values()) <= LARGEST_VALUE else None

    def judge(self, results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> Outcome:
        """The inputs are judged too, since a program may update them."""
        actual = dict(zip(self.program.results, results, strict=True))
        for name, value in [*actual.items(), *((f"x{n}", x) for n, x in enumerate(inputs))]:
            tolerance = self._tolerance() if name in self.program.inexact else 0
            try:
                torch.testing.assert_close(value, self.expected[name], rtol=0, atol=tolerance, equal_nan=True)
            except AssertionError as error:
                return "wrong", f"{name} at size {self.length}: {_one_line(error)}"
        return RIGHT

    def _tolerance(self) -> float:
        """An early rounding is relative to an early value, which later ones may cancel."""
        floats = [x for x in self.expected.values() if x.is_floating_point()]
        return max(TOLERANCES[x.dtype] for x in floats) * max(1, *map(magnitude, floats))


def _one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _failure(error: Exception, place: str) -> Outcome:
    return "refused" if isinstance(error, REFUSALS) else "crashed", f"{place}: {_one_line(error)}"


def _exported(programs: Sequence[Program]) -> torch.export.ExportedProgram:
    dynamic = tuple(
        [None if each.dynamic is None else {each.dynamic: torch.export.Dim.AUTO} for each in program.inputs]
        for program in programs
    )
    examples = tuple(program.tensors() for program in programs)
    is_dynamic = any(program.is_dynamic for program in programs)
    return torch.export.export(Together(programs), examples, dynamic_shapes=(dynamic,) if is_dynamic else None)


@dataclass(frozen=True)
class Checker:
    options: dict[str, object]  # Of `compile`.
    placed: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.contiguous  # Puts a dense input where it is wanted.

    def outcomes(self, programs: Sequence[Program]) -> list[Outcome]:
        exported = None
        try:
            exported = _exported(programs)
            module = tilecast.compile(exported, threads=1, **self.options)
            examples = [Case(program, None, program.values(program.tensors())) for program in programs]
            found = [self._call(module, examples)]
        except Exception as error:
            if len(programs) > 1:
                half = len(programs) // 2
                return self.outcomes(programs[:half]) + self.outcomes(programs[half:])
            return [("not exported", _one_line(error)) if exported is None else _failure(error, "as exported")]
        if any(program.is_dynamic for program in programs):
            found += [self._call_at(module, examples, length) for length in LENGTHS]
        return [max(own, key=lambda outcome: VERDICTS.index(outcome[0])) for own in zip(*found, strict=True)]

    def _call(self, module: tilecast.Module, cases: Sequence[Case]) -> list[Outcome]:
        inputs = [
            [self.placed(x) if x.is_contiguous() else x for x in case.program.tensors(case.length)] for case in cases
        ]
        return list(map(Case.judge, cases, module(*inputs), inputs))

    def _call_at(self, module: tilecast.Module, examples: Sequence[Case], length: int) -> list[Outcome]:
        """A program that eager PyTorch or the module refuses at this size keeps its example, so the others can run."""
        cases = [(example.program.is_dynamic and Case.of(example.program, length)) or example for example in examples]
        outcomes = [RIGHT] * len(cases)

        def attempt(chosen: range) -> None:
            try:
                found = self._call(module, [cases[n] if n in chosen else each for n, each in enumerate(examples)])
            except Exception as error:
                if len(chosen) == 1:
                    outcomes[chosen[0]] = _failure(error, f"at size {length}")
                else:
                    attempt(chosen[: len(chosen) // 2])
                    attempt(chosen[len(chosen) // 2 :])
            else:
                outcomes[chosen.start : chosen.stop] = found[chosen.start : chosen.stop]

        attempt(range(len(cases)))
        return outcomes

    def of_seeds(self, seeds: Sequence[int]) -> list[Outcome]:
        programs = [random_program(seed) for seed in seeds]
        # With symbolic sizes, torch's cache of shapes costs more than it saves.
        with torch.no_grad(), torch._dynamo.config.patch(fake_tensor_cache_enabled=not programs[0].is_dynamic):
            return self.outcomes(programs)


class Sandbox:
    """A process that does the checking, and is replaced if a program kills it."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._restart()

    def _restart(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))

    def outcomes(self, seeds: Sequence[int]) -> list[Outcome]:
        try:
            return self._pool.submit(self._checker.of_seeds, seeds).result()
        except BrokenProcessPool:
            self._restart()
        if len(seeds) == 1:
            return [("crashed", "the process died")]
        return self.outcomes(seeds[: len(seeds) // 2]) + self.outcomes(seeds[len(seeds) // 2 :])


def run(checker: Checker, seeds: range, shown: Sequence[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    sandbox = Sandbox(checker)
    for _, group in groupby(seeds, lambda seed: seed // BATCH):
        batch = list(group)
        for seed, (verdict, reason) in zip(batch, sandbox.outcomes(batch), strict=True):
            counts[verdict] += 1
            if verdict in shown:
                print(f"# {verdict}: {reason}\n{random_program(seed)}\n", flush=True)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--device")
    parser.add_argument("--refusals", action="store_true", help="print the refused programs too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    gc.freeze()  # Collections need not walk through all of torch.
    checker = Checker({"target": options.target, "device": options.device})
    shown = VERDICTS[1 if options.refusals else 3 :]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILECAST_CACHE_DIR"] = folder  # These kernels will never be wanted again.
        counts = run(checker, range(options.first, options.first + options.count), shown)
    gc.unfreeze()  # Or extension modules would report their objects as leaks.
    print(f"of {options.count} programs: " + ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS))
    return int(counts["wrong"] + counts["crashed"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
