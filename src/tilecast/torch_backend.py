"""The back end of `torch.compile(net, backend="tilecast")`.

AOTAutograd removes mutation and derives gradients. It counts on results that are laid out, and that share memory, as in
eager PyTorch. So a module computes each result in its memory order, and torch takes any views of them afterwards.
"""

import inspect
import operator
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import Graph, GraphModule, Node
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_post_hook

from tilecast.compiler.compile import compile
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.torch.functional import decompositions
from tilecast.frontends.torch.strided import memory_order
from tilecast.frontends.torch.traced import RANDOM_KEY, formula_of, import_traced
from tilecast.runtime.arrays import numpy_to_torch
from tilecast.runtime.module import Module

OPTIONS = ("freeze", "target", "device", "threads", "precision", "dma", "dump")
_DROPOUTS = [function for name, function in vars(functional).items() if "dropout" in name]


def backend(
    graph: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str = ""
) -> Any:
    """`options` are those of `tilecast.compile`, and `freeze`. Inductor's `mode` changes nothing here."""
    chosen = dict(options or {})
    if unknown := chosen.keys() - set(OPTIONS):
        raise InputError(f"unknown option {min(unknown)!r}; the known ones are {', '.join(OPTIONS)}")
    freezes = chosen.pop("freeze", False)
    _drop_idle_dropouts(graph)
    needs_gradients = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples)
    compiler = aot_autograd(
        fw_compiler=partial(_compile_graph, chosen, False),
        inference_compiler=partial(_compile_graph, chosen, freezes),
        decompositions=decompositions(),
    )
    # The gradient of fused attention is one opaque op.
    with sdpa_kernel(SDPBackend.MATH) if needs_gradients else nullcontext():
        return compiler(graph, examples)


def _drop_idle_dropouts(module: GraphModule) -> None:
    """They return their operand, so writes pass through them. AOTAutograd would make them copies."""
    for node in list(module.graph.nodes):
        if node.target in _DROPOUTS:
            call = inspect.signature(node.target).bind(*node.args, **node.kwargs)
            call.apply_defaults()
            if call.arguments["training"] is False or call.arguments["p"] == 0:
                node.replace_all_uses_with(call.arguments["input"])
                module.graph.erase_node(node)
    module.recompile()


def _compile_graph(options: Mapping[str, Any], freezes: bool, module: GraphModule, examples: Sequence[Any]) -> Any:
    placeholders = module.graph.find_nodes(op="placeholder")
    outer = Graph()
    copies = {node: outer.placeholder(node.name) for node in placeholders}
    call = outer.call_module("computation", tuple(copies.values()))
    results: dict[Node, list[int]] = {}

    def copy_of(node: Node) -> Node:
        if node not in copies and _computes_nothing(node):
            copies[node] = outer.node_copy(node, copy_of)
        elif node not in copies:
            order = results[node] = memory_order(node.meta["val"])
            copies[node] = outer.call_function(operator.getitem, (call, len(results) - 1))
            if order != sorted(order):
                copies[node] = outer.call_method("permute", (copies[node], [*map(order.index, sorted(order))]))
        return copies[node]

    outer.output(torch.fx.map_arg(module.graph.output_node().args[0], copy_of))
    weights = torch._guards.TracingContext.get().fw_metadata.static_input_indices if freezes else ()  # type: ignore[union-attr]
    run = GraphModule({"computation": _Computation(module, results, weights, options)}, outer).forward

    def boxed(arguments: list[Any]) -> Any:
        return run(*arguments)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed


def _computes_nothing(node: Node) -> bool:
    """Whether it is a view, or arithmetic on sizes."""
    if node.target is operator.getitem:
        return _computes_nothing(node.all_input_nodes[0])
    if node.target is torch.ops.aten._local_scalar_dense.default:
        raise UnsupportedError("a number that depends on a tensor's values cannot leave a compiled graph")
    is_view = getattr(node.target, "is_view", False) and node.target is not torch.ops.aten.lift_fresh.default
    return is_view or isinstance(node.meta.get("val"), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


@cache
def _frozen_computations() -> weakref.WeakSet["_Computation"]:
    """An optimiser may write weights without raising their versions, and so may what follows it, such as an average."""
    computations: weakref.WeakSet[_Computation] = weakref.WeakSet()

    def after_step(*_: Any) -> None:
        for computation in computations:
            computation.states = []

    register_optimizer_step_post_hook(torch.compiler.disable(after_step))
    return computations


class _Computation(torch.nn.Module):
    """Takes all of a graph's arguments, and returns `results`. The weights to freeze are given by position."""

    def __init__(
        self, graph: GraphModule, results: Mapping[Node, list[int]], weights: Sequence[int], options: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.placeholders = graph.graph.find_nodes(op="placeholder")
        examples = {n: node.meta.get("val") for n, node in enumerate(self.placeholders) if node.users}
        self.tensors = [n for n, x in examples.items() if isinstance(x, torch.Tensor)]
        self.weights = [n for n in weights if n in self.tensors and not _is_statistic(self.placeholders[n])]
        extents = {formula_of(extent) for n in self.tensors if n not in self.weights for extent in examples[n].shape}
        self.numbers = [n for n, x in examples.items() if _varies(x) and formula_of(x) not in extents]
        self.homes = [node.meta["val"].device for node in results]
        self.place = max(self.homes, key=lambda device: device.type != "cpu", default=torch.device("cpu"))
        self.importer = partial(import_traced, graph, results=results)
        self.options = _options_for(self.place) | dict(options)
        self.frozen: list[torch.Tensor] = []  # Kept, so that no other tensor gets their addresses.
        self.states: list[tuple[int, int]] = []
        self.module = self._compile({}) if results and not self.weights else None

    def _compile(self, frozen: Mapping[Node, torch.Tensor]) -> tuple[Module, list[int]]:
        passed = [n for n in self.tensors if self.placeholders[n] not in frozen]
        tensors, numbers = ([self.placeholders[n] for n in positions] for positions in (passed, self.numbers))
        return compile(self.importer(tensors, numbers, frozen), **self.options), passed

    def forward(self, *arguments: Any) -> Sequence[torch.Tensor]:
        if not self.homes:
            return ()
        states = [_state(arguments[n]) for n in self.weights]
        if self.module is None:
            self.frozen = [arguments[n].detach() for n in self.weights]
            self.states = states
            self.module = self._compile({self.placeholders[n]: arguments[n] for n in self.weights})
            _frozen_computations().add(self)
        elif states != self.states:  # What has changed once will change again.
            self.module = self._compile({})
            self.weights = []
            self.frozen = []
            self.states = []
        module, passed = self.module
        inputs = [arguments[n] for n in (*self.numbers, *passed)]
        if module.inputs and module.inputs[-1].name == RANDOM_KEY:  # From torch's generator, so that its seed holds.
            inputs.append(torch.randint(2**62, [3], device=self.place).view(torch.uint64))
        results = module(*inputs)
        if len(inputs) == len(self.numbers):
            results = map(numpy_to_torch, results)
        return [y.to(home) for y, home in zip(results, self.homes, strict=True)]


def _is_statistic(node: Node) -> bool:
    """Training a batch norm changes its running statistics without raising their versions."""
    for user in node.users:
        names = (each.name for each in getattr(getattr(user.target, "_schema", None), "arguments", ()))
        if any(x is node and name.startswith("running_") for name, x in zip(names, user.args, strict=False)):
            return True
    return False


def _state(weight: torch.Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def _varies(number: object) -> bool:
    """A negative number cannot be passed as a size. Converting it makes torch compile for each value."""
    if isinstance(number, torch.SymInt) and number < 0:
        int(number)
    return isinstance(number, torch.SymInt) and not isinstance(formula_of(number), int)


def _options_for(device: torch.device) -> dict[str, Any]:
    if device.type == "cpu":
        return {}
    if device.type != "cuda":
        raise UnsupportedError(f"tensors on '{device.type}' are not supported; move the model to the CPU or to a GPU")
    driver = "hip" if torch.version.hip else "cuda"
    return {"target": driver, "device": f"{driver}:{device.index}"}
