"""PyTorch's OpInfo samples beside eager PyTorch: `torch_ops.py [WORD...] [--samples N] [--dynamic] [--dtypes ...]`.

Every sample of every op is tried in every type that torch takes on a CPU. Many go into one program, which is split
when it is not right. A sample counts unless torch itself cannot run it or export it, or its result is not specified.

`=NAME` chooses one op. Without other options, it fails if an op does worse than `outcomes` records.

With `--dynamic`, a module is also called on the other samples of its example's form. One that it refuses is compiled in
its turn, or left out if it has no size to vary.
"""

import argparse
import gc
import logging
import multiprocessing
import random
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from itertools import batched, groupby

import torch
import torch._dynamo
from opinfo_oracle import Sample, corner_samples, departure
from tally import Ledger, Outcome, add_common_options, failure
from torch.export import Dim
from torch.testing._internal.common_methods_invocations import op_db

import tilecast

OPS = {op.full_name: op for op in op_db if "empty" not in op.name}  # Those give memory as they find it.
DEFINED = set(map(str, torch.export.default_decompositions()))  # Such a definition may decline some arguments.
VERDICTS = ("not counted", "passed", "refused", "FAILED")  # An op has the last one that any of its samples has.
SAMPLES_OF_A_PROGRAM = {False: 48, True: 12}  # Without and with dynamic sizes, which all meet in one solver.
OPS_OF_A_PROCESS = 25


class Batch(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, groups):
        return [sample(*tensors) for sample, tensors in zip(self.samples, groups, strict=True)]

    def inputs(self):
        return [sample.inputs() for sample in self.samples]


def compiled(batch: Batch, options):
    inputs = batch.inputs()
    shapes = [[dict.fromkeys(range(x.ndim), Dim.AUTO) for x in group] for group in inputs]
    return tilecast.compile(
        batch,
        (inputs,),
        dynamic_shapes=(shapes,) if options.dynamic else None,
        threads=1,
        target=options.target,
        device=options.device,
    )


def judged(sample: Sample, results: list) -> Outcome:
    reason = departure(sample, results)
    return Outcome("FAILED" if reason else "passed", reason)


def fails_in_torch_too(error: Exception, batch: Batch) -> bool:
    """Some exported programs assert what their own examples break."""
    if "Runtime assertion failed" not in str(error):
        return False
    try:
        torch.export.export(batch, (batch.inputs(),)).module()(batch.inputs())
    except RuntimeError:
        return True
    return False


class Trials:
    """Samples that call the very ops of one that lacked a converter are refused for it, and are not compiled."""

    def __init__(self, samples: list[Sample], options):
        self.options = options
        self.outcomes: dict[Sample, Outcome] = {}
        self.lacking: dict[frozenset[str], Outcome] = {}
        self.forms = defaultdict(list)
        for sample in sorted(
            samples, key=lambda sample: (sample.dtype.is_complex, str(sample.dtype), -sample.dynamic_sizes)
        ):
            self.forms[sample.form if options.dynamic else sample].append(sample)

    def run(self) -> dict[Sample, Outcome]:
        while examples := self._examples():
            for _, alike in groupby(examples, lambda sample: sample.dtype.is_complex):  # Those are refused more often.
                for batch in batched(alike, SAMPLES_OF_A_PROGRAM[self.options.dynamic]):
                    self._try(batch)
        return self.outcomes

    def _waiting(self, samples: Sequence[Sample]) -> list[Sample]:
        return [sample for sample in samples if sample not in self.outcomes]

    def _examples(self) -> list[Sample]:
        """Of each form, the waiting sample whose module would take the most others."""
        firsts = (sample for samples in self.forms.values() for sample in self._waiting(samples)[:1])
        return [sample for sample in firsts if sample.dynamic_sizes or not self.options.dynamic]

    def _try(self, samples: Sequence[Sample]) -> None:
        self.outcomes |= {sample: self.lacking[sample.ops] for sample in samples if sample.ops in self.lacking}
        batch = Batch(self._waiting(samples))
        if not batch.samples:
            return
        try:
            module = compiled(batch, self.options)
            results = module(batch.inputs())
        except Exception as error:
            if len(batch.samples) > 1:
                self._try_apart(batch.samples)
            else:
                self.outcomes[batch.samples[0]] = self._outcome_of(error, *batch.samples)
            return
        for n, sample in enumerate(batch.samples):
            self.outcomes[sample] = judged(sample, results[n])
            for other in self._waiting(self.forms.get(sample.form, ())):
                self._call(module, batch, n, other)

    def _call(self, module, batch: Batch, n: int, other: Sample) -> None:
        inputs = batch.inputs()
        inputs[n] = other.inputs()
        try:
            outcome = judged(other, module(inputs)[n])
        except tilecast.InputError:
            return
        except Exception as error:
            outcome = failure(error)
        self.outcomes[other] = Outcome(outcome.verdict, f"{outcome.reason}, in the module of {batch.samples[n]}")

    def _outcome_of(self, error: Exception, sample: Sample) -> Outcome:
        if "torch.export could not trace" in str(error) or fails_in_torch_too(error, Batch([sample])):
            return Outcome("not counted")
        if not isinstance(error, tilecast.UnsupportedError):
            return failure(error)
        reason = str(error).splitlines()[:2][-1].strip()
        op = reason.partition(" ")[0]
        if reason.endswith(": not implemented") and op in sample.ops and op not in DEFINED:
            self.lacking[sample.ops] = Outcome("refused", reason)
        return Outcome("refused", reason)

    def _try_apart(self, samples: list[Sample]) -> None:
        """One by one, until so many pass in a row that the rest may be worth a try together."""
        for n, sample in enumerate(samples):
            if n >= 3 and all(self.outcomes[each].verdict == "passed" for each in samples[n - 3 : n]):
                middle = (n + len(samples) + 1) // 2
                self._try(samples[n:middle])
                self._try(samples[middle:])
                return
            self._try([sample])


def samples_of(op, options) -> list[Sample]:
    samples = []
    for dtype in sorted(op.supported_dtypes("cpu"), key=str):
        if options.dtypes and str(dtype).removeprefix("torch.") not in options.dtypes:
            continue
        torch.manual_seed(options.seed)
        given = list(op.sample_inputs("cpu", dtype, set_seed=False))
        if options.samples is not None:
            draws = random.Random(f"{op.full_name} {dtype} {options.seed}")
            given = draws.sample(given, min(options.samples, len(given)))
        samples += [Sample(op, dtype, each) for each in given]
        samples += [Sample(op, dtype, each, is_corners=True) for each in corner_samples(op, dtype)]
    return samples


def outcomes_of_op(name: str, options) -> tuple[Counter, list[str]]:
    """The count of each verdict, and lines for the first failure in each type and for each kind of refusal."""
    given = samples_of(OPS[name], options)
    samples = [sample for sample in given if sample.is_specified]
    counts = Counter({"not counted": len(given) - len(samples)})
    lines = {}
    for sample, (verdict, reason, _) in Trials(samples, options).run().items():
        counts[verdict] += 1
        if verdict == "FAILED":
            lines.setdefault(sample.dtype, f"FAILED {sample.dtype} {sample}: {reason}")
        elif verdict == "refused":
            lines.setdefault(reason.rpartition(": ")[2], f"refused {reason}")
    return counts, list(lines.values())


class Sandbox(threading.local):
    """Each thread's process. It is replaced after a crash, and now and then since torch's caches only grow."""

    pool = None
    uses = 0
    forking = threading.Lock()

    def outcomes(self, name: str, options) -> tuple[Counter, list[str]]:
        if self.uses % OPS_OF_A_PROCESS == 0:
            if self.pool:
                self.pool.shutdown()
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        self.uses += 1
        with self.forking:
            pending = self.pool.submit(outcomes_of_op, name, options)
        try:
            return pending.result()
        except BrokenProcessPool:
            self.uses = 0
            return Counter(FAILED=1), ["FAILED the process crashed"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_options(parser)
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
    torch._dynamo.config.fake_tensor_cache_enabled = not options.dynamic  # With symbols it costs more than it saves.
    warm_up = Batch([lambda x: x.clone().fill_diagonal_(1)])  # So that each process finds torch's machinery imported.
    tilecast.compile(warm_up, ([[torch.ones(2, 2)]],), threads=1)
    gc.freeze()  # Or each process would copy all of torch's objects, by looking at them.
    names = [name for name in OPS if any(word in name or word == f"={name}" for word in options.words)]
    samples = Counter()
    ops = Counter()
    found = {}
    with ThreadPoolExecutor(options.jobs) as pool:
        sandbox = Sandbox()
        pending = {pool.submit(sandbox.outcomes, name, options): name for name in names}
        for done in as_completed(pending):
            counts, lines = done.result()
            found[pending[done]] = counts
            samples += counts
            ops[max(+counts, key=VERDICTS.index, default=VERDICTS[0])] += 1
            print(f"{pending[done]}: {summary(counts)}", flush=True)
            for line in lines:
                print(f"  {line}", flush=True)
    gc.unfreeze()  # Or extension modules would report their objects as leaks.
    print(f"of {len(names)} ops: {summary(ops)}\nof {samples.total()} samples: {summary(samples)}")
    if options.dynamic or options.dtypes or options.samples is not None or options.seed or options.target != "cpu":
        return int(samples["FAILED"] > 0)
    return Ledger("opinfo").settle(found, options.record)


def summary(counts: Counter) -> str:
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])


if __name__ == "__main__":
    raise SystemExit(main())
