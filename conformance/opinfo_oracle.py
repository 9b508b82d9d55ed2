"""An OpInfo sample as a function of its tensors, and what counts as its right result."""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

# Of a value's own size, and of the largest in its tensor.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
WIDER = {torch.float16: torch.float64, torch.bfloat16: torch.float64, torch.float32: torch.float64}
WIDER |= {torch.complex64: torch.complex128}


class RandomnessWatch(TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs or {})
        state = torch.get_rng_state()
        result = op(*args, **kwargs or {})
        self.has_drawn |= not torch.equal(state, torch.get_rng_state())
        return result


class Sample:
    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        try:
            with RandomnessWatch() as watch:
                self.expected = self(*self.inputs())
        except Exception:
            self.expected = None
        self.is_random = watch.has_drawn  # Then only types and shapes can be compared.
        self.is_specified = self.expected is not None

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
        got = torch.as_tensor(got)
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"result {n} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        if sample.is_random or has_free_order(sample, n):
            continue
        wrong = ~agrees(got, want)
        if wrong.any() and (exact := sample.exact()[n]).shape == want.shape:
            wrong &= ~agrees(got, exact)
        if wrong.any():
            return f"result {n} has {got[wrong][:3].tolist()} for {want[wrong][:3].tolist()}"
    return ""


def has_free_order(sample: Sample, n: int) -> bool:
    """Torch leaves open which of several equal elements these name."""
    return n == 1 and sample.op.name in ("topk", "kthvalue", "median", "nanmedian", "mode")


def agrees(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    slack = TOLERANCES.get(got.dtype.to_real())
    if slack is None or not got.numel():
        return got == want
    got, want = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (got, want))
    scale = min(float(want.abs().nan_to_num(0, 0).max()), 1e3)
    return torch.isclose(got, want, slack, slack * scale, equal_nan=True)
