"""Running a model as it compiles, to learn what its trace cannot tell."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from tilecast.frontends.torch.functional import possibly_changed_tensors
from tilecast.frontends.torch.nodes import calls, name_of, placeholders
from tilecast.frontends.torch.snapshot import Snapshot
from tilecast.frontends.torch.weights import stored_tensors

Sizes = Mapping[Any, int]  # By symbol.

_SEED = 0x7E57_5EED  # No model would choose it.
_LARGE_WHOLE = 1000  # Larger ones might be sizes, and exhaust the memory.


def is_newly_seeded() -> bool:
    unused = torch.Generator().manual_seed(torch.initial_seed())
    return torch.equal(torch.get_rng_state(), unused.get_state())


def value_at(formula: Any, sizes: Sizes) -> Any:
    return formula.xreplace({symbol: sympy.Integer(value) for symbol, value in sizes.items()})


class Trial:
    """Runs a module and its trace on inputs that are made from the examples, and leaves the module as it was."""

    def __init__(self, module: torch.nn.Module, program: ExportedProgram, examples: Any) -> None:
        self._module = module
        self._program = program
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

    def forgets_calls(self) -> bool:
        """Whether each of a series of calls gives what a first call does that starts with the same buffers."""

        def test() -> bool:
            torch.default_generator.manual_seed(0)
            series = [self._leaves]
            for vary in _VARIATIONS:  # What far inputs leave behind shows best beside ordinary ones.
                series += [_varied(self._leaves, vary), _varied(self._leaves, _nearby)]
            with self._undoing():
                history = [(_copies(self._buffers()), self._call(inputs, n)) for n, inputs in enumerate(series)]
            for n, (buffers, want) in enumerate(history[1:], 1):
                with self._undoing():
                    for buffer, value in zip(self._buffers(), buffers, strict=True):
                        buffer.data = value
                    if not _are_close(self._call(series[n], n), want):
                        return False
            return history[0][1] is not None

        return self._shows(test)

    def draws_after_seeding(self) -> bool:
        def test() -> bool:
            with self._undoing():
                self._call(self._leaves)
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
            with self._undoing():
                want = self._call(inputs)
            if want is None and n:
                continue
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
            elif isinstance(node.meta.get("val"), torch.SymInt):
                x = int(value_at(node.meta["val"].node.expr, sizes))
            inputs.append(x)
        return inputs

    def _buffers(self) -> list[torch.Tensor]:
        return [self._module.get_buffer(name) for name in self._program.graph_signature.buffers]

    @contextmanager
    def _undoing(self) -> Iterator[None]:
        """Only the parameters that the trace writes have their values saved, since all would double the memory."""
        snapshot = Snapshot(self._module)
        stored = stored_tensors(self._program)
        written = stored.keys() - set(self._program.graph_signature.parameters) | possibly_changed_tensors(
            self._program
        )
        places = [(x, x.data) for x in (*self._module.parameters(), *self._module.buffers())]
        values = [(stored[name].data, stored[name].clone()) for name in written if torch.is_tensor(stored.get(name))]
        try:
            yield
        finally:
            snapshot.restore()
            for x, place in places:
                x.data = place
            for place, value in values:
                if not torch.equal(place, value):  # A broadcast constant cannot be written.
                    place.copy_(value)

    def _call(self, inputs: Sequence[Any], turn: int = 0) -> list[Any] | None:
        """The results, and then all that a call may change. None if the model does not take these inputs."""
        own = _copies(inputs)
        args, kwargs = self._structure.unflatten(own)
        torch.default_generator.manual_seed(_SEED + turn)
        try:
            results = pytree.tree_leaves(self._module(*args, **kwargs))
        except Exception:
            return None
        return _copies([*results, *own, *self._buffers()])

    def _run_trace(self, inputs: Sequence[Any]) -> list[Any]:
        signature = self._program.graph_signature
        stored = stored_tensors(self._program)
        own = _copies(inputs)
        stored |= {name: stored[name].clone() for name in stored.keys() - set(signature.parameters)}
        given = iter(own)
        arguments = [
            next(given) if x.kind == InputKind.USER_INPUT else stored[str(x.target)] for x in signature.input_specs
        ]
        torch.default_generator.manual_seed(_SEED)
        results = self._program.graph_module(*arguments)
        return [*results, *own, *map(stored.get, signature.buffers)]


def _nearby(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num() + torch.rand(x.shape).to(x) if x.is_floating_point() else x


def _far(sign: int, x: torch.Tensor) -> torch.Tensor:
    """Whole numbers may be indices, so they go no further than 0 and the largest example, or else 2."""
    if x.is_floating_point() or x.is_complex():
        return (sign * 100 * torch.rand(x.shape)).to(x)
    if sign < 0:
        return torch.zeros_like(x)
    return torch.full_like(x, max(int(x.max()), 2))


def _large(x: torch.Tensor) -> torch.Tensor:
    """On a CPU an index out of range is only an exception, but on a GPU it ends the process's use of the device."""
    if x.is_floating_point() or x.is_complex() or x.dtype is torch.bool or not x.is_cpu:
        return _nearby(x)
    return torch.randint_like(x, min(_LARGE_WHOLE, torch.iinfo(x.dtype).max))


_VARIATIONS: list[Callable[[torch.Tensor], torch.Tensor]] = [_nearby, partial(_far, -1), partial(_far, 1), _large]


def _varied(leaves: Sequence[Any], vary: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
    return [vary(x) if isinstance(x, torch.Tensor) and x.numel() else x for x in leaves]


def _copies(leaves: Sequence[Any]) -> list[Any]:
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]


def _are_close(got: Sequence[Any] | None, want: Sequence[Any] | None) -> bool:
    if got is None or want is None:
        return got is want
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
