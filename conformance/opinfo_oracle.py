"""An OpInfo sample as a function of its tensors, and what counts as its right result."""

import math
import re

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tilecast.runtime.arrays import numpy_to_torch

# Of a value's own size, and of the largest in its tensor.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
WIDER = {torch.float16: torch.float64, torch.bfloat16: torch.float64, torch.float32: torch.float64}
WIDER |= {torch.complex64: torch.complex128}


class Watch(TorchDispatchMode):
    """Notes the ATen ops that a sample calls, and whether any draws random numbers."""

    def __init__(self):
        super().__init__()
        self.ops = set()
        self.has_drawn = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.add(str(op))
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs or {})
        state = torch.get_rng_state()
        result = op(*args, **kwargs or {})
        self.has_drawn |= not torch.equal(state, torch.get_rng_state())
        return result


def corner_samples(op, dtype) -> list[SampleInput]:
    """For an elementwise op, all pairs of the values at which such ops go wrong. OpInfo's own are moderate."""
    if not isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo) or dtype.is_complex or dtype is torch.bool:
        return []
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        # Torch's remainders are NaN if the quotient overflows f64.
        is_remainder = dtype is torch.float64 and re.search("mod|remainder", op.name)
        limits = torch.finfo(torch.float32) if is_remainder else limits
        sizes = [0, limits.tiny, 1e-4, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7, 20.7, 100, 1e4, limits.max, math.inf]
        values = torch.tensor([*sizes, *(-float(x) for x in sizes), math.nan], dtype=torch.float64).to(dtype)
    else:
        limits = torch.iinfo(dtype)
        wanted = [limits.min, limits.min + 1, -100, -7, -2, -1, 0, 1, 2, 3, 7, 64, 100, limits.max - 1, limits.max]
        values = torch.tensor([x for x in wanted if limits.min <= x], dtype=dtype)
        values = values[1:] if op.name in ("gcd", "lcm") else values  # Euclid's algorithm would divide the least by -1.
    kwargs = op.sample_kwargs("cpu", dtype, values)[0]
    if isinstance(op, UnaryUfuncInfo):
        return [SampleInput(values, kwargs=kwargs)]
    # Torch's process ends if it divides the least integer by -1, and it refuses to divide by 0.
    divides = not dtype.is_floating_point and re.search("div|mod|remainder|lcm", op.name)
    others = (
        values[(values != 0) & (values != -1)] if divides and dtype.is_signed else values[1:] if divides else values
    )
    return [SampleInput(values[:, None].repeat(1, len(others)), args=(others.repeat(len(values), 1),), kwargs=kwargs)]


class Sample:
    def __init__(self, op, dtype, sample, is_corners=False):
        self.op = op
        self.dtype = dtype
        self.is_corners = is_corners
        self.leaves, self.structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        try:
            with Watch() as watch:
                self.expected = self(*self.inputs())
        except Exception:
            self.expected = None
        self.is_random = watch.has_drawn  # Then only types and shapes can be compared.
        self.ops = frozenset(watch.ops)
        self.is_specified = self.expected is not None

    @property
    def dynamic_sizes(self) -> int:
        """Export fixes the sizes that are 0 or 1 in an example."""
        return sum(size > 1 for x in self.leaves if isinstance(x, torch.Tensor) for size in x.shape)

    @property
    def form(self) -> str:
        """Samples of one form differ only in their tensors' sizes and values."""
        shown = [(x.dtype, x.ndim, x.layout) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return f"{self.dtype} {self.structure.unflatten(shown)}"

    def inputs(self):
        return [x.detach().clone() for x in self.leaves if isinstance(x, torch.Tensor)]

    def __call__(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        first, args, kwargs = self.structure.unflatten(leaves)
        return pytree.tree_leaves(self.op.op(first, *args, **kwargs))

    def __str__(self):
        shown = [f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return str(self.structure.unflatten(shown)).replace("'", "")

    def sorted_by(self, positions: torch.Tensor) -> torch.Tensor:
        """What is specified of a sort's positions: unless it is stable, ties may come in any order."""
        x, args, kwargs = self.structure.unflatten(self.leaves)
        return positions if kwargs.get("stable") else x.gather(kwargs.get("dim", args[0] if args else -1), positions)

    def exact(self):
        """The results from the same inputs in f64, or else those that it has."""
        try:
            return self(*(x.to(WIDER.get(x.dtype, x.dtype)) for x in self.inputs()))
        except Exception:
            return self.expected


def departure(sample: Sample, results: list) -> str:
    """How the results are wrong, if they are. A float may agree with torch's, or with torch's in f64."""
    if len(results) != len(sample.expected):
        return f"{len(results)} results for {len(sample.expected)}"
    for n, (got, want) in enumerate(zip(results, sample.expected, strict=True)):
        if not isinstance(want, torch.Tensor):
            got = got.item() if isinstance(got, torch.Tensor) else got
            if got != want and got == got:
                return f"result {n} is {got}, not {want}"
            continue
        got = got if isinstance(got, torch.Tensor) else numpy_to_torch(got)  # As from a program without inputs.
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"result {n} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        if sample.is_random or has_free_order(sample, n):
            continue
        if sample.op.name in ("sort", "argsort") and n == len(results) - 1:
            got, want = (sample.sorted_by(positions) for positions in (got, want))
        wrong = ~agrees(got, want, sample.is_corners)
        if wrong.any() and (exact := sample.exact()[n]).shape == want.shape:
            wrong &= ~agrees(got, exact, sample.is_corners)
        if wrong.any():
            operands = [x[wrong][:4].tolist() for x in sample.inputs() if x.shape == wrong.shape]
            return f"result {n} has {got[wrong][:4].tolist()} for {want[wrong][:4].tolist()}, from {operands}"
    return ""


def has_free_order(sample: Sample, n: int) -> bool:
    """Torch leaves open which of several equal elements these name."""
    return n == 1 and sample.op.name in ("topk", "kthvalue", "median", "nanmedian", "mode")


def agrees(got: torch.Tensor, want: torch.Tensor, is_corners: bool) -> torch.Tensor:
    slack = TOLERANCES.get(got.dtype.to_real())
    if slack is None or not got.numel():
        return got == want
    got, want = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (got, want))
    largest = 0 if is_corners else float(want.abs().nan_to_num(0, 0).max())
    scale = min(max(largest, 1e-2), 1e3)  # A result that cancels to 0 keeps the rounding of its terms.
    return torch.isclose(got, want, slack, slack * scale, equal_nan=True)
