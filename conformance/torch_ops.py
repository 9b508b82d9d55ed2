"""PyTorch's OpInfo samples beside eager PyTorch: `torch_ops.py [WORD...] [--samples N] [--dynamic] [--dtypes ...]`.

Every sample of every op is tried in every type that torch takes on a CPU. Many go into one program, which is split
when it is not right. A sample counts unless torch itself cannot run it or export it, or its result is not specified.
"""

import argparse
import gc
import logging
import multiprocessing
import random
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import torch
from opinfo_oracle import Sample, corner_samples, departure
from tally import failure
from torch.export import Dim
from torch.testing._internal.common_methods_invocations import op_db

import tilecast

OPS = {op.full_name: op for op in op_db if "empty" not in op.name}  # Those give memory as they find it.
VERDICTS = ("not counted", "passed", "refused", "FAILED")  # An op has the last one that any of its samples has.
SAMPLES_OF_A_PROGRAM = 48


class Batch(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, groups):
        return [sample(*tensors) for sample, tensors in zip(self.samples, groups, strict=True)]

    def inputs(self):
        return [sample.inputs() for sample in self.samples]


def outcomes_together(samples: list[Sample], options) -> list[tuple[str, str]]:
    """Raises if the program as a whole cannot be compiled or called."""
    batch = Batch(samples)
    inputs = batch.inputs()
    shapes = [[dict.fromkeys(range(x.ndim), Dim.AUTO) for x in group] for group in inputs]
    module = tilecast.compile(
        batch,
        (inputs,),
        dynamic_shapes=(shapes,) if options.dynamic else None,
        threads=1,
        target=options.target,
        device=options.device,
    )
    reasons = map(departure, samples, module(batch.inputs()))
    return [("FAILED", reason) if reason else ("passed", "") for reason in reasons]


def fails_in_torch_too(error: Exception, batch: Batch) -> bool:
    """Some exported programs assert what their own examples break."""
    if "Runtime assertion failed" not in str(error):
        return False
    try:
        torch.export.export(batch, (batch.inputs(),)).module()(batch.inputs())
    except RuntimeError:
        return True
    return False


def outcomes_of(samples: list[Sample], options) -> list[tuple[str, str]]:
    try:
        return outcomes_together(samples, options)
    except Exception as error:
        if len(samples) > 1:
            return outcomes_apart(samples, options)
        if "torch.export could not trace" in str(error) or fails_in_torch_too(error, Batch(samples)):
            return [("not counted", "")]
        if isinstance(error, tilecast.UnsupportedError):
            return [("refused", str(error).splitlines()[:2][-1].strip())]
        return [failure(error)]


def outcomes_apart(samples: list[Sample], options) -> list[tuple[str, str]]:
    """One by one, until so many pass in a row that the rest may be worth a try together."""
    outcomes = []
    for n, sample in enumerate(samples):
        if n >= 3 and all(verdict == "passed" for verdict, _ in outcomes[-3:]):
            middle = (n + len(samples) + 1) // 2
            parts = filter(None, (samples[n:middle], samples[middle:]))
            return outcomes + [each for part in parts for each in outcomes_of(part, options)]
        outcomes += outcomes_of([sample], options)
    return outcomes


def outcomes_of_op(name: str, options) -> tuple[Counter, dict[str, list[str]]]:
    """The count of each verdict, and the first samples that fail or are refused in each type."""
    op, counts, examples = OPS[name], Counter(), {"FAILED": [], "refused": []}
    for dtype in sorted(op.supported_dtypes("cpu"), key=str):
        if options.dtypes and str(dtype).removeprefix("torch.") not in options.dtypes:
            continue
        torch.manual_seed(options.seed)
        given = list(op.sample_inputs("cpu", dtype, set_seed=False))
        if options.samples is not None:
            given = random.Random(f"{name} {dtype} {options.seed}").sample(given, min(options.samples, len(given)))
        given = [Sample(op, each) for each in given] + [Sample(op, each, True) for each in corner_samples(op, dtype)]
        samples = [sample for sample in given if sample.is_specified]
        counts["not counted"] += len(given) - len(samples)
        first = {}
        for start in range(0, len(samples), SAMPLES_OF_A_PROGRAM):
            batch = samples[start : start + SAMPLES_OF_A_PROGRAM]
            for sample, (verdict, reason) in zip(batch, outcomes_of(batch, options), strict=True):
                counts[verdict] += 1
                first.setdefault(verdict, f"{dtype} {sample}: {reason}" if verdict == "FAILED" else reason)
        for verdict in examples.keys() & first.keys():
            examples[verdict].append(first[verdict])
    return counts, examples


def in_own_process(name: str, options) -> tuple[Counter, dict[str, list[str]]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(outcomes_of_op, name, options).result()
        except BrokenProcessPool:
            return Counter(FAILED=1), {"FAILED": ["the process crashed"], "refused": []}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="parts of ops' names, or =NAME for one op")
    parser.add_argument("--samples", type=int, help="how many to draw for each op and type, in place of all")
    parser.add_argument("--dtypes", nargs="+", help="such as float32 and int64, in place of all")
    parser.add_argument("--dynamic", action="store_true", help="make every dimension dynamic that export allows")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--device")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    torch.fx.config.do_not_emit_stack_traces = True  # They take long, and name only the runner.
    warm_up = Batch([lambda x: x.clone().fill_diagonal_(1)])  # So that each process finds torch's machinery imported.
    tilecast.compile(warm_up, ([[torch.ones(2, 2)]],), threads=1)
    gc.freeze()  # Or each process would copy all of torch's objects, by looking at them.
    names = [name for name in OPS if any(word in name or word == f"={name}" for word in options.words)]
    samples, ops = Counter(), Counter()
    with ThreadPoolExecutor(options.jobs) as pool:
        results = pool.map(partial(in_own_process, options=options), names)
        for name, (counts, examples) in zip(names, results, strict=True):
            samples += counts
            ops[max(+counts, key=VERDICTS.index, default=VERDICTS[0])] += 1
            print(f"{name}: {summary(counts)}", flush=True)
            for line in [
                *(f"FAILED {x}" for x in examples["FAILED"]),
                *(f"refused {x}" for x in examples["refused"][:1]),
            ]:
                print(f"  {line}", flush=True)
    print(f"of {len(names)} ops: {summary(ops)}\nof {samples.total()} samples: {summary(samples)}")
    return int(samples["FAILED"] > 0)


def summary(counts: Counter) -> str:
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])


if __name__ == "__main__":
    raise SystemExit(main())
