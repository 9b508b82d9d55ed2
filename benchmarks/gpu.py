"""Tilecast beside its rivals on an NVIDIA GPU, on random data: `gpu.py [SECTION...] [--iree FOLDER] [--output FILE]`.

Cases are prepared in parallel processes, and then timed one at a time. Within a case the contenders take turns, since
a card's clock falls as it warms. Kernels are timed in CUDA graphs, and models as Python calls them.
The error is a kernel's distance from its rival, or for a model ours and then torch.compile's from eager f32.
"""

import argparse
import contextlib
import copy
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import gpu_iree
import torch
from models import MAIN
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilecast

BF16 = torch.bfloat16
ROUNDS = 11
SECONDS_OF_A_TURN = 3e-3
BEYOND_L2_BYTES = 2**28


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class SideBySide(torch.nn.ModuleList):
    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def randn(*shape):
    return torch.randn(shape, dtype=BF16, device="cuda")


def compiled(net, *args):
    return tilecast.compile(net, tuple(torch.empty_like(x, device="cpu") for x in args), target="cuda")


def captured(call, repeats):
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeats):
            call()
    return graph.replay


class Case:
    """`rivals` makes their calls, by name. That waits for the GPU to be quiet, since some of them tune themselves."""

    def __init__(self, label, ours, rivals, flops=0, copies=1, reference=None):
        self.label = label
        self.ours = ours
        self.rivals = rivals
        self.flops = flops
        self.copies = copies
        self.reference = reference
        self.others = {}
        self.repeats = int(min(max(SECONDS_OF_A_TURN / (flops / 6e14 + 1e-5) / copies, 1), 50)) if flops else 1
        self.turns = 1 if flops else 10
        ours()

    def warm_up(self):
        """Returns each contender's distance from the reference, which by default is the first rival's result."""
        self.contenders = {"Tilecast": self.ours} | self.rivals()
        self.calls = {}
        results = {}
        for name, call in self.contenders.items():
            try:
                for _ in range(3):
                    results[name] = torch.utils._pytree.tree_leaves(call())[0].float()
                self.calls[name] = captured(call, self.repeats) if self.flops else call
            except RuntimeError as error:
                print(f"no figure from {name} for {self.label}: {str(error)[:200]}", file=sys.stderr)
        ours, theirs, *_ = results.values()
        exact, judged = (theirs, [ours]) if self.reference is None else (self.reference, [ours, theirs])
        return [float((result - exact).norm() / exact.norm()) for result in judged]

    def measure(self):
        errors = self.warm_up()
        times = {name: [] for name in self.calls}
        order = list(self.calls)
        for _ in range(ROUNDS):
            order = [*order[1:], order[0]]
            for name in order:
                self.calls[name]()  # The card is busy from here on, so no launch is waited for.
                start, end = torch.cuda.Event(True), torch.cuda.Event(True)
                start.record()
                for _ in range(self.turns):
                    self.calls[name]()
                end.record()
                end.synchronize()
                times[name].append(start.elapsed_time(end) / 1e3 / self.turns / self.repeats / self.copies)
        seconds = {}
        for name, samples in times.items():  # Of a rival's variants, its best counts.
            rival = name.partition(":")[0]
            seconds[rival] = min(statistics.median(samples), seconds.get(rival, float("inf")))
        seconds |= {name: time for name, measure in self.others.items() if (time := measure())}
        return {"label": self.label, "flops": self.flops, "errors": errors, "seconds": seconds}


def linear(k, n, is_sparse=False):
    layer = torch.nn.Linear(k, n, bias=False, device="meta")
    layer.weight = torch.nn.Parameter(randn(n, k) * k**-0.5, requires_grad=False)
    return (tilecast.prune_to_2_of_4(layer) if is_sparse else layer).cpu()


def product(m, n, k):
    a, b = randn(m, k), randn(n, k)
    module = compiled(Call(functional.linear), a, b)
    return Case(f"{m}x{n}x{k}", lambda: module(a, b), lambda: {"cuBLAS": lambda: a @ b.T}, 2 * m * n * k)


def layer(m, n, k, is_sparse=False):
    copies = -(-BEYOND_L2_BYTES // (2 * n * k)) if m <= 32 else 1
    net = SideBySide(linear(k, n, is_sparse) for _ in range(copies))
    inputs = [randn(m, k) for _ in range(copies)]
    module = compiled(net, *inputs)
    assert all(("sparse_matmul" in d.name) == is_sparse for d in module.dispatches if "mat" in d.name)
    net.cuda()

    def rivals():
        dense = {"cuBLAS": lambda: net(*inputs)}
        if not (is_sparse and m % 8 == 0 and torch.backends.cusparselt.is_available()):
            return dense
        weights = [torch._cslt_compress(each.weight) for each in net]

        def sparse(algorithm):
            return [torch._cslt_sparse_mm(w, x.T, alg_id=algorithm).T for w, x in zip(weights, inputs, strict=True)]

        best = torch._cslt_sparse_mm_search(weights[0], inputs[0].T)
        return dense | {f"cuSPARSELt:{algorithm}": partial(sparse, algorithm) for algorithm in (0, best)}

    label = f"{m}x{n}x{k}" + ", weights" * (not is_sparse)
    return Case(label, lambda: module(*inputs), rivals, 2 * m * n * k, copies)


def attention(batch, heads, length, depth, is_causal):
    operands = [randn(batch, heads, length, depth) for _ in range(3)]
    function = partial(functional.scaled_dot_product_attention, is_causal=is_causal)
    module = compiled(Call(function), *operands)

    def by(backend):
        with sdpa_kernel(backend):
            return function(*operands)

    backends = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
    rivals = {f"SDPA:{each.name}": partial(by, each) for each in backends}
    label = f"{batch}x{heads}x{length}x{depth}" + ", causal" * is_causal
    return Case(label, lambda: module(*operands), rivals.copy, 4 * batch * heads * length**2 * depth // (1 + is_causal))


class NotYet(Exception):
    pass


def by_inductor(net, x):
    """As `torch.compile(net, mode="reduce-overhead")`, compiled now but not run: its first run tunes its kernels."""
    from torch._inductor import compile_fx, list_mode_options

    may_run = False

    def backend(graph, inputs):
        compiled = compile_fx.compile_fx(graph, inputs, config_patches=list_mode_options("reduce-overhead"))

        def run(*args):
            if not may_run:
                raise NotYet
            return compiled(*args)

        return run

    rival = torch.compile(net, backend=backend)
    with contextlib.suppress(NotYet):
        rival(x)
    may_run = True
    return lambda: rival(x)


def model(name, batch, iree_folder):
    iree = partial(gpu_iree.seconds, name, batch, iree_folder)
    has_iree = iree_folder and iree()  # This also fills the driver's cache while other cases are being prepared.
    net, x = MAIN[name].in_bf16(batch)
    module = tilecast.compile(net, (x,), target="cuda")
    net, x = net.cuda(), x.cuda()
    reference = copy.deepcopy(net).float()(x.float() if x.is_floating_point() else x)
    if x.ndim == 4:  # cuDNN is fastest so.
        net = net.to(memory_format=torch.channels_last)
    rivals = {"torch.compile": by_inductor(net, x)}
    case = Case(f"{name}, batch {batch}", lambda: module(x), rivals.copy, reference=reference)
    case.others = {"IREE": iree} if has_iree else {}
    return case


def sections(iree_folder):
    shapes = [(4096, 2304, 768), (4096, 768, 3072), (6304, 768, 768), (2048, 14336, 4096), (2048, 4096, 14336)]
    shapes += [(128, 3072, 768), (512, 4096, 4096), (16, 8192, 8192)]
    large = [(4096, 4096, 4096), (8192, 8192, 8192), (2048, 14336, 4096)]
    skinny = [(1, 8192, 8192), (8, 14336, 4096), (16, 8192, 8192), (32, 8192, 8192), (32, 4096, 14336)]
    heads = [(4, 32, 4096, 64), (16, 32, 1024, 64), (4, 16, 4096, 128), (16, 16, 1024, 128), (1, 16, 16384, 128)]
    return {
        "gemm": [partial(product, n, n, n) for n in (2048, 4096, 8192)] + [partial(layer, *each) for each in shapes],
        "sparse": [partial(layer, *each, True) for each in large + skinny],
        "attention": [partial(attention, *each, is_causal) for each in heads for is_causal in (False, True)],
        "models": [partial(model, name, batch, iree_folder) for batch in gpu_iree.BATCHES for name in MAIN],
    }


@torch.no_grad()
def work(share, barrier, lock, results):
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # For the references.
    try:
        cases = [(number, prepare()) for number, prepare in share]
        torch.cuda.synchronize()
    finally:
        barrier.wait()
    with lock:
        results.update({number: case.measure() | {"device": torch.cuda.get_device_name()} for number, case in cases})


def run(preparations):
    count = min(len(preparations), len(os.sched_getaffinity(0)))
    numbered = list(enumerate(preparations))
    with multiprocessing.Manager() as manager:
        shared = multiprocessing.Barrier(count), multiprocessing.Lock(), manager.dict()
        workers = [multiprocessing.Process(target=work, args=(numbered[n::count], *shared)) for n in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return [row for _, row in sorted(shared[2].items())]


def table(section, rows):
    rivals = list(dict.fromkeys(name for row in rows for name in row["seconds"] if name != "Tilecast"))
    lines = [["case", "Tilecast (µs)", "TFLOP/s", *(f"{name} (µs), ratio" for name in rivals), "error"]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        seconds = row["seconds"]
        ours = row["seconds"]["Tilecast"]
        theirs = [
            f"{seconds[name] * 1e6:.1f}, {seconds[name] / ours:.2f}x" if name in seconds else "" for name in rivals
        ]
        rate = f"{row['flops'] / ours / 1e12:.0f}" if row["flops"] else ""
        lines.append(
            [row["label"], f"{ours * 1e6:.1f}", rate, *theirs, " and ".join(f"{error:.1e}" for error in row["errors"])]
        )
    return (
        f"## {section}, on an {rows[0]['device']}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections(None))}; by default all")
    parser.add_argument("--iree", type=Path, help="the folder that gpu_iree.py has built modules in")
    parser.add_argument("--output", type=Path, default=Path("build/gpu-report.md"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with options.output.open("w") as report:
        for section in options.sections or sections(None):
            start = time.monotonic()
            text = table(section, run(sections(options.iree)[section]))
            print(f"{text}({time.monotonic() - start:.0f} s)\n", flush=True)
            print(text, end="", file=report, flush=True)


if __name__ == "__main__":
    main()
