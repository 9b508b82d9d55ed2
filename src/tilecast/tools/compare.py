"""Running a model beside its own framework, and pairing what each dispatch writes with a value of the source.

Making the source's values results would stop their fusion, and so test other kernels than the real ones. Instead each
value is followed through the passes as a formula. Those that end as a plain read of a stored tensor are copied out
after the last pass, which changes no other dispatch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from tilecast.compiler.pipeline import Compilation
from tilecast.compiler.tuning import Tuning
from tilecast.errors import UnsupportedError
from tilecast.frontends.program import Program
from tilecast.ir.expr import Expr
from tilecast.ir.expr.index import product
from tilecast.ir.expr.patterns import without_casts
from tilecast.ir.expr.rewrite import estimate, postorder, substitute
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Shape, Tensor, positions_for, stored
from tilecast.program.timeline import timeline_of, written_by
from tilecast.runtime.arrays import Array
from tilecast.runtime.module import Dispatch


@dataclass(frozen=True)
class Checkpoint:
    value: str  # Its name in the source.
    actual: Array
    expected: Array
    dispatch: Dispatch | None = None  # None for an output, and for the result of a branch or a loop.
    unchecked: Sequence[Dispatch] = ()  # Those that feed it, and whose results the source has no value for.


@dataclass(frozen=True)
class Comparison:
    framework: str
    checkpoints: list[Checkpoint]  # In launch order.
    outputs: list[Checkpoint]  # From the module as it is, without the copies.
    skipped: list[str]  # The outputs that hold strings, or the parts of a sequence or a map.


@dataclass(frozen=True)
class _WatchedGraph(Graph):
    watched: Mapping[str, tuple[Shape, Expr]] = field(default_factory=dict)

    def _reading(self, new: Mapping[Tensor, Tensor]) -> Graph:
        graph: Any = super()._reading(new)
        watched = {}
        for name, (shape, value) in self.watched.items():
            if (read := _read_in(value)) is not None:
                replacement = new.get(read.tensor, read.tensor).element(read.indices, read.mask)
                watched[name] = shape, substitute(value, {read: replacement})
        rewritten: Graph = replace(graph, watched=watched)
        return rewritten

    def copies(self) -> dict[Tensor, tuple[str, Tensor]]:
        """For each stored tensor, the name and a copy of the largest value that is a view of it."""
        chosen: dict[Tensor, tuple[str, Tensor]] = {}
        for name, (shape, value) in sorted(self.watched.items(), key=lambda item: -estimate(product(item[1][0]))):
            if (read := _read_in(value)) is not None:
                chosen.setdefault(read.tensor, (name, stored(shape, value, ())))
        return chosen


def _read_in(value: Expr) -> Expr | None:
    read = without_casts(value)
    return read if read.op == "element" and not any(part.reads_memory for part in read.args) else None


def _watching(program: Program) -> Program:
    """The outputs come first, so that they are preferred to other views of their tensors."""
    values = dict.fromkeys(program.output_names) | dict(program.values)
    tensors = {name: x for name, x in values.items() if isinstance(x, Tensor)}
    watched = {name: (x.shape, x[positions_for(x.shape)]) for name, x in tensors.items()}
    own = {each.name: getattr(program.graph, each.name) for each in fields(Graph)}
    return replace(program, graph=_WatchedGraph(**own, watched=watched))


def _ingredients(graph: Graph) -> dict[Tensor, list[Tensor]]:
    """What each tensor that a call writes is made from, in the order in which they get their last values."""
    made: dict[Tensor, list[Tensor]] = {}
    for event in timeline_of(graph).events:
        made |= {x: [*made.pop(x, ()), *event.operands] for x in written_by(event) if not x.is_constant}
    return made


class Comparer:
    """Compiles the model twice: as it is, and with the copies."""

    def __init__(self, path: Path, compilation: Compilation) -> None:
        ((function, program),) = compilation.model.items()
        if program.source is None and not all("tensor" in tree for tree in program.parameters.values()):
            raise UnsupportedError("--compare takes only models whose inputs are numeric tensors")
        choose = Tuning.read().choose
        compilation.model[function] = _watching(program)
        self.module, dispatches = compilation.build(choose)
        self._path = path
        self._program = program
        graph = compilation.graphs[function]
        assert isinstance(graph, _WatchedGraph)
        pairs = zip(dispatches, self.module.dispatches, strict=True)
        self._dispatches = {x: shown for own, shown in pairs for x in own.targets}
        self._ingredients = _ingredients(graph)
        copies = graph.copies()
        self._names = {x: copies[x][0] for x in self._ingredients if x in copies}
        compilation.graphs[function] = replace(graph, outputs=(*graph.outputs, *(copies[x][1] for x in self._names)))
        compilation.model[function] = replace(program, output_names=(*program.output_names, *self._names.values()))
        compilation.dump = None
        self._watched = compilation.build(choose)[0]

    def compare(self, inputs: Sequence[Array]) -> Comparison:
        """Call it once, since each side starts from the model's first state."""
        results, watched = (module.run([x.copy() for x in inputs]) for module in (self.module, self._watched))
        names = list(self._names.values())
        outputs = dict(zip(self._program.output_names, results, strict=True))
        if self._program.source is None:
            from tilecast.frontends.onnx.reference import evaluate as in_onnx

            outputs = {name: y for name, y in outputs.items() if isinstance(self._program.values.get(name), Tensor)}
            feeds = {spec.name: x for spec, x in zip(self.module.inputs, inputs, strict=True)}
            framework, expected = in_onnx(self._path, feeds, [*names, *outputs])
        else:
            from tilecast.frontends.torch.reference import evaluate as in_torch

            framework, expected = in_torch(self._program.source, inputs, [*names, *outputs])
        return Comparison(
            framework,
            [
                Checkpoint(name, actual, expected[name], self._dispatches.get(tensor), self._unchecked_before(tensor))
                for (tensor, name), actual in zip(self._names.items(), watched[len(results) :], strict=True)
            ],
            [Checkpoint(name, actual, expected[name]) for name, actual in outputs.items()],
            [name for name in self._program.output_names if name not in outputs],
        )

    def _unchecked_before(self, tensor: Tensor) -> list[Dispatch]:
        before = postorder([tensor], lambda x: [y for y in self._ingredients.get(x, ()) if y not in self._names])
        own = self._dispatches.get(tensor)
        earlier = {id(each): each for x in before if (each := self._dispatches.get(x)) and each is not own}
        return list(earlier.values())
