"""A model's inputs: which of them a call must give, and which of their dynamic dimensions are one size.

The standard says that dimensions of one name are equal, and code that knows so is faster. But exporters also give one
name to sizes that have nothing in common, and ONNX Runtime never looks. So a model with a repeated name is first
translated with a size for each dimension. Those of one name become one size if the model's requirements compare them:

    Add(a[n], b[n])       requires that they are equal, or broadcast      a[n], b[n]
    Concat(a[n], b[n])    requires nothing                                a[n], b[n#2]
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx

from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.onnx.boundary import ValueBoundary
from tilecast.frontends.onnx.values import Value
from tilecast.ir.expr import ONE, ZERO, Expr, index, size
from tilecast.ir.expr.rewrite import find, substitute
from tilecast.ir.graph.steps import Repeat, Requirement, Step
from tilecast.support.dtypes import INDEX

_FIRST_WITH_DEFAULTS = 4  # Before this version of the format, every initializer had to be listed as an input.
_PROBE = 240  # Many numbers divide it, so that a reshape into equal parts says nothing.
_PLACEHOLDERS = {"", "?", "*", "-1", "none"}


def overridable_names(model: onnx.ModelProto) -> tuple[str, ...]:
    """The inputs that have an initializer as their default."""
    if model.ir_version < _FIRST_WITH_DEFAULTS:
        return ()
    stored = {tensor.name for tensor in model.graph.initializer}
    return tuple(value.name for value in model.graph.input if value.name in stored)


def dimension_name(value: str, axis: int, dim: onnx.TensorShapeProto.Dimension) -> str | None:
    """None for a static dimension."""
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return None
    return f"{value}_dim{axis}" if dim.dim_param.lower() in _PLACEHOLDERS else dim.dim_param


def _is_container(value: onnx.ValueInfoProto) -> bool:
    return value.type.WhichOneof("value") not in (None, "tensor_type")


class Signature:
    """The inputs that a call must give, and after them the `overridden` ones."""

    def __init__(self, model: onnx.ModelProto, overridden: Collection[str]) -> None:
        if unknown := set(overridden).difference(overridable_names(model)):
            raise InputError(f"the model has no input '{min(unknown)}' with a default")
        stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._values = [value for value in model.graph.input if value.name not in stored]
        self._values += [value for value in model.graph.input if value.name in overridden]
        self._shapes: list[list[Expr | int]] = []
        self._named: dict[Expr, Expr] = {}  # For each dimension's own size, the size that its name stands for.
        for value in self._values:
            self._shapes.append(self._shape(value, stored.get(value.name)))
        self._merged = {own: own for own in self._named}
        self._equalities: dict[Expr, None] = {}  # Differences that are compared with 0.

    def _shape(self, value: onnx.ValueInfoProto, default: onnx.TensorProto | None) -> list[Expr | int]:
        declared = value.type.tensor_type
        if _is_container(value):
            return []
        if declared.HasField("shape"):
            return [self._extent(dim, dimension_name(value.name, n, dim)) for n, dim in enumerate(declared.shape.dim)]
        if default is None:
            raise UnsupportedError(f"input '{value.name}' must be a tensor of known rank")
        return list(default.dims)

    def _extent(self, dim: onnx.TensorShapeProto.Dimension, name: str | None) -> Expr | int:
        if name is None:
            return int(dim.dim_value)
        named = size(name)
        spares = (size(f"{name}#{n}") for n in itertools.count(2))
        own = next(each for each in itertools.chain([named], spares) if each not in self._named)
        self._named[own] = named
        return own

    def inputs(self, boundary: ValueBoundary) -> dict[str, Value]:
        """For a new translation, with the sizes that have been merged so far."""
        self._equalities = {}
        inputs = {}
        for value, shape in zip(self._values, self._shapes, strict=True):
            extents = [self._merged[extent] if isinstance(extent, Expr) else extent for extent in shape]
            try:
                if _is_container(value):
                    inputs[value.name] = boundary.container(value.name, value.type)
                else:
                    inputs[value.name] = boundary.tensor(value.name, extents, value.type.tensor_type.elem_type)
            except (InputError, UnsupportedError) as error:
                raise type(error)(f"input '{value.name}': {error}") from None
        return inputs

    @property
    def surplus(self) -> int:
        """How many more sizes there are than names. At 0 nothing is left to learn."""
        return len(set(self._merged.values())) - len(set(self._named.values()))

    def trust_names(self) -> None:
        self._merged = dict(self._named)

    def learn(self, steps: Sequence[Step]) -> None:
        """Merge the dimensions of one name that these steps, or earlier ones, compare."""
        found = (substitute(difference, self._merged) for difference in _equalities_in(steps))
        new = [difference for difference in found if difference.value is None and difference not in self._equalities]
        self._equalities.update(dict.fromkeys(new))
        goes_on = bool(new)
        while goes_on:
            goes_on = self._merge(_equal_sizes(self._equalities)) or any(self._merge([x]) for x in self._compared())

    def _compared(self) -> Iterator[Collection[Expr]]:
        """Sizes on which an equality such as a // 2 = min(b, 512) // 2 hangs, as a trial with numbers shows."""
        for difference in self._equalities:
            names = {self._named.get(own, own) for own in difference.free}
            equal = dict.fromkeys(difference.free, _PROBE)
            if len(names) < len(equal) and substitute(difference, equal) is ZERO:
                yield [own for own in equal if substitute(difference, equal | {own: 2 * _PROBE}) is not ZERO]

    def _merge(self, groups: Iterable[Collection[Expr]]) -> bool:
        """Within each group, the first dimension of a name takes the others' place. Says whether any did."""
        replacements: dict[Expr, Expr] = {}
        for group in groups:
            firsts: dict[Expr, Expr] = {}
            for own in filter(group.__contains__, self._named):
                if (first := firsts.setdefault(self._named[own], own)) is not own:
                    replacements[own] = first
        if replacements:
            self._merged = {own: replacements.get(now, now) for own, now in self._merged.items()}
            remaining = (substitute(difference, replacements) for difference in self._equalities)
            self._equalities = dict.fromkeys(difference for difference in remaining if difference.value is None)
        return bool(replacements)


def _equalities_in(steps: Sequence[Step]) -> list[Expr]:
    differences = []
    for step in steps:
        if isinstance(step, Requirement):
            differences += [test.args[0] for test in find(step.condition, "eq") if test.args[0].dtype is INDEX]
            # A reshape that gives an axis another input's size; see `shapes._reshape`.
            copies = (choice.args for choice in find(step.condition, "select") if choice.dtype is INDEX)
            differences += [old - new for is_zero, old, new in copies if is_zero is new.eq(0)]
    for start, step in itertools.pairwise(steps):
        if isinstance(step, Repeat):  # The sizes that a loop carries stand for those that it starts with.
            pairs = zip(start.targets, start.values, strict=True)
            differences += [target - value for target, value in pairs if isinstance(target, Expr)]
    return [difference for difference in differences if not difference.reads_memory]


def _equal_sizes(differences: Iterable[Expr]) -> list[set[Expr]]:
    """Sets of expressions that are equal. From a + c = d and b + c = d it follows that a, b and d - c are one."""
    sets: dict[Expr, set[Expr]] = {}
    for difference in differences:
        for unknown in difference.free:
            slope = index.stride(difference, unknown)
            if slope is None or abs(slope) is not ONE:
                continue
            solution = unknown - difference * slope
            if solution.value is None:  # Broadcasting compares every size with 1.
                joined = sets.get(unknown, {unknown}) | sets.get(solution, {solution})
                sets.update(dict.fromkeys(joined, joined))
    return list({id(members): members for members in sets.values()}.values())
