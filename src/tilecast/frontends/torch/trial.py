"""Running a model as it compiles, to learn what its trace cannot tell."""

import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import filterfalse
from types import MethodType
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from tilecast.frontends.torch.nodes import calls, name_of, placeholders
from tilecast.frontends.torch.weights import stored_tensors

Sizes = Mapping[Any, int]  # By symbol.


_SEED = 0x7E57_5EED  # No model would choose it.


def is_newly_seeded() -> bool:
    unused = torch.Generator().manual_seed(torch.initial_seed())
    return torch.equal(torch.get_rng_state(), unused.get_state())


def value_at(formula: Any, sizes: Sizes) -> Any:
    return formula.xreplace({symbol: sympy.Integer(value) for symbol, value in sizes.items()})


class Trial:
    """Runs copies of a module, and its trace, on inputs that are made from the examples."""

    def __init__(self, module: torch.nn.Module, program: ExportedProgram, examples: Any) -> None:
        self._module, self._program = module, program
        self._leaves, self._structure = pytree.tree_flatten(examples)
        self._results: dict[Any, bool] = {}
        # A loop might never end at these sizes, and other processes would not join a collective.
        self._is_safe = not any(word in name_of(n.target) for n in calls(program) for word in ("while_loop", "c10d"))

    def agrees(self, sizes: Sizes) -> bool:
        """Whether the trace is the model at smaller sizes. It is not if either refuses them."""
        key = frozenset(sizes.items())
        if key not in self._results:
            self._results[key] = self._shows(partial(self._compare, sizes))
        return self._results[key]

    def remembers_calls(self) -> bool:
        """Whether a second call differs from a first that starts with the same buffers."""

        def differs() -> bool:
            used, fresh = self._twin(), self._twin()
            self._call(used, _varied(self._leaves, _nearby))
            for source, part in zip(used.modules(), fresh.modules(), strict=True):
                part._buffers.update(copy.deepcopy(source._buffers))
            inputs = _varied(self._leaves, _nearby)
            return not _are_close(self._call(used, inputs), self._call(fresh, inputs))

        return self._shows(differs)

    def draws_after_seeding(self) -> bool:

        def test() -> bool:
            self._call(self._twin(), self._leaves)
            return torch.initial_seed() != _SEED and not is_newly_seeded()

        return self._shows(test)

    def _shows(self, test: Callable[[], bool]) -> bool:
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                return self._is_safe and test()
        except Exception:  # It runs the user's own code.
            return False

    def _compare(self, sizes: Sizes) -> bool:
        """On the examples' own values two paths may agree by chance, so it tries others, if the model takes them."""
        cut = self._inputs(sizes)
        for n, vary in enumerate(_VARIATIONS):
            torch.default_generator.manual_seed(n)
            inputs = _varied(cut, vary)
            try:
                want = self._call(self._twin(), inputs)
            except Exception:
                if n:
                    continue
                raise
            if not _are_close(self._run_trace(inputs), want):
                return False
        return True

    def _inputs(self, sizes: Sizes) -> list[Any]:
        pairs = zip(placeholders(self._program), self._program.graph_signature.input_specs, strict=True)
        nodes = [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]
        inputs = []
        for node, x in zip(nodes, self._leaves, strict=True):
            if isinstance(x, torch.Tensor):
                shape = [n if isinstance(n, int) else int(value_at(n.node.expr, sizes)) for n in node.meta["val"].shape]
                x = x[tuple(map(slice, shape))].contiguous()
            inputs.append(x)
        return inputs

    def _twin(self) -> torch.nn.Module:
        attributes = (x for part in self._module.modules() for x in vars(part).values())
        kept = [*self._module.parameters(), *filterfalse(_is_plain_state, attributes)]
        return copy.deepcopy(self._module, {id(x): x for x in kept})

    def _call(self, twin: torch.nn.Module, inputs: Sequence[Any]) -> list[Any]:
        """The results, and then all that a call may change."""
        own = _copies(inputs)
        args, kwargs = self._structure.unflatten(own)
        torch.default_generator.manual_seed(_SEED)
        results = pytree.tree_leaves(twin(*args, **kwargs))
        return [*results, *own, *map(twin.get_buffer, self._program.graph_signature.buffers)]

    def _run_trace(self, inputs: Sequence[Any]) -> list[Any]:
        signature, stored, own = self._program.graph_signature, stored_tensors(self._program), _copies(inputs)
        stored |= {name: stored[name].clone() for name in stored.keys() - set(signature.parameters)}
        given = iter(own)
        arguments = [
            next(given) if x.kind == InputKind.USER_INPUT else stored[str(x.target)] for x in signature.input_specs
        ]
        torch.default_generator.manual_seed(_SEED)
        results = self._program.graph_module(*arguments)
        return [*results, *own, *map(stored.get, signature.buffers)]


def _is_plain_state(x: Any) -> bool:
    """What a call may change, and can be copied. A lock cannot, nor can a tensor that autograd has derived."""
    return isinstance(x, list | dict | set | deque | MethodType) or (isinstance(x, torch.Tensor) and x.is_leaf)


def _nearby(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num() + torch.rand(x.shape).to(x) if x.is_floating_point() else x


def _far(sign: int, x: torch.Tensor) -> torch.Tensor:
    """Whole numbers may be indices, so they go no further than 0 and the largest example, or else 2."""
    if x.is_floating_point() or x.is_complex():
        return (sign * 100 * torch.rand(x.shape)).to(x)
    if sign < 0:
        return torch.zeros_like(x)
    return torch.full_like(x, max(int(x.max()), 2))


_VARIATIONS: list[Callable[[torch.Tensor], torch.Tensor]] = [_nearby, partial(_far, -1), partial(_far, 1)]


def _varied(leaves: Sequence[Any], vary: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
    return [vary(x) if isinstance(x, torch.Tensor) and x.numel() else x for x in leaves]


def _copies(leaves: Sequence[Any]) -> list[Any]:
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]


def _are_close(got: Sequence[Any], want: Sequence[Any]) -> bool:
    return len(got) == len(want) and all(map(_is_close, got, want))


def _is_close(got: Any, want: Any) -> bool:
    if not isinstance(want, torch.Tensor):
        return bool(got == want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not want.numel() or not (want.is_floating_point() or want.is_complex()):
        return torch.equal(got, want)
    slack = 1e-4 if want.element_size() > 2 else 2e-2
    return torch.allclose(got, want, slack, slack * float(want.abs().nan_to_num(0, 0).max()), equal_nan=True)
