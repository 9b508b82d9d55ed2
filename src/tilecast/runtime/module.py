"""A compiled model, as Python sees it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np

from tilecast.errors import InputError
from tilecast.runtime import structure
from tilecast.runtime.archive import Archive, read_archive, write_archive
from tilecast.runtime.arrays import Array, converter_to_kind_of
from tilecast.runtime.cpu.executor import CpuPlacement
from tilecast.runtime.executor import Executor, Placement
from tilecast.runtime.lazy import lazy
from tilecast.runtime.machine import checked_threads
from tilecast.runtime.manifest import Input, Manifest, Output
from tilecast.runtime.memory import refusing_exhaustion, require_memory
from tilecast.runtime.overrides import Overrides
from tilecast.runtime.profile import Profile
from tilecast.runtime.signature import TensorSpec, example_shapes, shown
from tilecast.runtime.strings import Codebook, Vocabulary
from tilecast.support.files import PathLike

Restructure = Callable[[list[Any]], Any]  # Builds the source's own result classes from leaves.


@dataclass(frozen=True)
class Dispatch:
    name: str
    kernel: str  # The name of the first dispatch that runs the same code.
    schedule: dict[str, Any]
    reasons: list[str]
    sources: list[dict[str, str]]  # The model's operations that it stands for, each with `op`, `node` and `line`.
    flops: int | str
    bytes: int | str  # Those that it reads and writes, each counted once. Modules before format version 3 say 0.


@dataclass(frozen=True)
class Shared:
    """What the functions of one module have in common."""

    archive: Archive
    placement: Placement
    given_threads: int | None  # A copy in another process has that one's default.
    threads: int
    restructures: Mapping[str, Restructure | None]
    overrides: "Overrides[Module]"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same code and weights, and a state of its own that starts as this one's is now."""
        placement = self.placement
        opening = self.archive, self.given_threads, placement.device, self.restructures, self.overrides.compile_with
        return _reopened, (opening, placement.state.snapshot() if placement.has_used_state else None)


class Module:
    """Call it with the model's inputs, by position or by name. Calls may overlap."""

    def __init__(self, shared: Shared, manifest: Manifest) -> None:
        self._shared = shared
        self._manifest = manifest
        self._archive = replace(shared.archive, manifest=manifest)
        self._restructure = shared.restructures.get(manifest.name)
        self._takes_tensors_only = all("tensor" in tree for tree in manifest.parameters.values())
        self.vocabulary = structure.vocabulary(manifest.result)  # The strings that the model knows, by their codes.
        self._codebook = Codebook(Vocabulary(self.vocabulary))
        leaves = (leaf for tree in manifest.parameters.values() for leaf in structure.leaves(tree))
        self._first_tensor = next((leaf["tensor"] for leaf in leaves if "tensor" in leaf), 0)
        self.name = manifest.name
        self.target = manifest.target
        self.device = shared.placement.device
        self.threads = shared.threads
        self.inputs = _specs(manifest.inputs, manifest.parameters.values())
        self.outputs = _specs(manifest.outputs, [manifest.result])
        self.weight_bytes = len(shared.archive.weights)
        self.workspace_bytes = shown(manifest.workspace)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._shared, self._manifest)

    @property
    def archive(self) -> Archive:
        """All its functions, with their weights."""
        return self._shared.archive

    @lazy
    def functions(self) -> dict[str, "Module"]:
        """The module's entry functions by name. They share its weights and its state."""
        return {each.name: Module(self._shared, each) for each in self._shared.archive.manifest.functions}

    def function(self, name: str) -> "Module":
        if name not in self.functions:
            raise InputError(f"the model has no function '{name}'; it has {', '.join(map(repr, self.functions))}")
        return self.functions[name]

    def state(self) -> dict[str, Array]:
        """Copies of the tensors that the module keeps from call to call."""
        return self._shared.placement.state.copies()

    def reset_state(self) -> None:
        self._shared.placement.state.reset()

    def with_own_state(self) -> "Module":
        """The same code and weights, with a state that starts afresh. Calls with different states may overlap."""
        shared = self._shared
        overrides = Overrides(shared.overrides.names, shared.overrides.compile_with)
        return Module(replace(shared, placement=shared.placement.with_own_state(), overrides=overrides), self._manifest)

    def seed(self, seed: int) -> None:
        """Start the module's random numbers again from `seed`. Ops that name a seed of their own keep to that."""
        if not isinstance(seed, int | np.integer):
            raise InputError(f"a seed must be a whole number, but is {seed!r}")
        self._shared.placement.state.seed(int(seed))
        self._shared.overrides.seed(int(seed))

    @lazy
    def dispatches(self) -> list[Dispatch]:
        """In launch order."""
        return [
            Dispatch(x.name, x.kernel, x.schedule, x.reasons, x.sources, shown(x.flops), shown(x.bytes))
            for x in self._manifest.dispatches
        ]

    def assembly(self) -> dict[str, str]:
        """By kernel. Only a module for a GPU holds it."""
        kernels = self._manifest.gpu.kernels if self._manifest.gpu else ()
        return {x.name: self._archive.kernels[slice(*x.assembly)].tobytes().decode() for x in kernels}

    @lazy
    def _executor(self) -> Executor:
        if self._shared.archive.manifest.recipe:
            raise InputError("the module's parameters are external: name their files when you load it")
        return self._shared.placement.executor(self._archive)

    def save(self, path: PathLike, parameters: PathLike | None = None) -> None:
        """External parameters are left out. If `parameters` is given, they go to that safetensors file."""
        archive = self._shared.archive
        if parameters is not None:
            import_module("tilecast.runtime.parameters").write_parameters(archive, parameters)
        write_archive(archive.stored_form or archive, path)

    def with_parameters(self, parameters: Any) -> "Module":
        """The same code with other external parameters: safetensors files, or a mapping of names to arrays."""
        archive = self._shared.archive
        filled = import_module("tilecast.runtime.parameters").with_parameters(
            archive.stored_form or archive, parameters
        )
        return open_module(filled, self.threads, self.device, self._shared.restructures).function(self.name)

    def overriding(self, *names: str) -> "Module":
        """A module that also takes these inputs, for which the model has defaults. They come after the others."""
        return self._shared.overrides.module(frozenset(names))

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self.inputs)
        return f"<tilecast.Module ({inputs}) -> {', '.join(map(str, self.outputs))} for {self.target}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs and (replaced := self._shared.overrides.names.intersection(kwargs)):
            return self.overriding(*replaced)(*args, **kwargs)
        parameters = self._manifest.parameters
        if kwargs or len(args) != len(parameters):
            args = self._in_order(args, kwargs)
        codebook = self._codebook
        tensors: Sequence[Any] = args
        if not self._takes_tensors_only:
            codebook = codebook.fresh()
            tensors = self._flattened(args, codebook)
        results = self._executor.results(tensors)
        like = tensors[self._first_tensor] if tensors else None
        if type(like) is not np.ndarray and (convert := converter_to_kind_of(like)):
            results = [convert(result) if type(result) is np.ndarray else result for result in results]
        built = self._builder(results, codebook)
        return built if self._restructure is None else self._restructure(built)

    @lazy
    def _builder(self) -> structure.Builder:
        result = self._manifest.result
        return structure.builder(result if self._restructure is None else {"list": structure.leaves(result)})

    def _flattened(self, args: Sequence[Any], codebook: Codebook) -> list[Any]:
        tensors: list[Any] = []
        for (name, tree), value in zip(self._manifest.parameters.items(), args, strict=True):
            tensors += structure.flatten(tree, value, name, self._manifest.inputs, codebook)
        return tensors

    def _in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """One argument for each parameter."""
        parameters = self._manifest.parameters
        if not args and kwargs.keys() == parameters.keys():
            return tuple(map(kwargs.get, parameters))
        expected = f"the model takes {', '.join(map(repr, parameters)) or 'no inputs'}"
        if len(args) > len(parameters):
            raise InputError(f"{len(args)} inputs were given, but {expected}")
        given = dict(zip(parameters, args, strict=False))
        for name in kwargs:
            if name in given or name not in parameters:
                raise InputError(f"input '{name}' is {'given twice' if name in given else 'unknown'}; {expected}")
        defaults = {name: tree["constant"] for name, tree in parameters.items() if "constant" in tree}
        defaults |= {name: None for name, tree in parameters.items() if "optional" in tree}
        given = {name: defaults[name] for name in defaults.keys() - self._manifest.required} | given | dict(kwargs)
        if missing := [name for name in parameters if name not in given]:
            raise InputError(f"input '{missing[0]}' is missing; {expected}")
        return tuple(map(given.get, parameters))

    def run_into(self, tensors: Sequence[Any], places: Sequence[Any]) -> list[Any]:
        """As `run`, but each result is written to its place unless that is None. A place may be an input too."""
        return self._executor.results_in(tensors, places)

    def run(self, tensors: Sequence[Any]) -> list[Array]:
        """Like a call, but with flat lists that follow `inputs` and `outputs`. The results are NumPy arrays."""
        return self._executor.arrays(tensors)

    @refusing_exhaustion()
    def example_inputs(self, sizes: Mapping[str, int] | None = None) -> list[Array]:
        """Made-up inputs: normal floats, and ones for the rest, which suit token ids and masks alike."""
        generator = np.random.default_rng(0)
        shapes = example_shapes(self._manifest, sizes or {})
        require_memory(sum(8 * math.prod(max(extent, 1) for extent in shape) for shape in shapes))
        return [
            np.asarray(
                generator.standard_normal(shape, np.float32) if spec.dtype.is_float else np.ones(shape),
                spec.dtype.numpy,
            )
            for spec, shape in zip(self.inputs, shapes, strict=True)
        ]

    def profile(self, tensors: Sequence[Any], runs: int = 10) -> Profile:
        """Time each dispatch over several calls, after one to warm up. One in a loop counts all its turns."""
        return self._executor.profile(tensors, runs)


def _specs(entries: Sequence[Input | Output], trees: Iterable[structure.Tree]) -> list[TensorSpec]:
    strings = {position for tree in trees if tree for position in structure.string_positions(tree)}
    return [TensorSpec.from_manifest(entry, position in strings) for position, entry in enumerate(entries)]


def open_module(
    archive: Archive,
    threads: int | None,
    device: str | None,
    restructures: Mapping[str, Restructure | None] | None = None,
    compile_with: Callable[[frozenset[str]], Module] | None = None,
) -> Module:
    """`compile_with` compiles the model again, with some of its defaults as inputs; see `overrides`."""
    count = checked_threads(threads)
    overrides = Overrides(archive.manifest.overridable, compile_with)
    shared = Shared(archive, _placement(archive, count, device), threads, count, restructures or {}, overrides)
    return Module(shared, archive.manifest)


def _placement(archive: Archive, threads: int, device: str | None) -> Placement:
    if archive.manifest.gpu:
        from tilecast.runtime.gpu.module import GpuPlacement  # Only now, since a CPU's module should load quickly.

        return GpuPlacement(archive, archive.manifest.gpu.driver, device)
    if device not in (None, "cpu"):
        raise InputError(f"the module is for the CPU {archive.manifest.target}, so it cannot run on {device!r}")
    return CpuPlacement(archive, threads)


def _reopened(opening: tuple[Any, ...], snapshot: Mapping[str, Any] | None) -> Shared:
    shared = open_module(*opening)._shared
    if snapshot is not None:
        shared.placement.state.restore(snapshot)
    return shared


def load(path: PathLike, *, threads: int | None = None, device: str | None = None, parameters: Any = None) -> Module:
    """Open a .tcm file. It holds native code, so trust it as you would a shared library."""
    module = open_module(read_archive(path), threads, device)
    return module if parameters is None else module.with_parameters(parameters)
