"""A compiled model, as Python sees it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np

from tilecast.errors import InputError
from tilecast.runtime import aliasing, structure
from tilecast.runtime.archive import Archive, read_archive, write_archive
from tilecast.runtime.arrays import Array, allocator_for, converter_to_kind_of, dense, to_numpy
from tilecast.runtime.executable import Executable, HostCode
from tilecast.runtime.lazy import lazy
from tilecast.runtime.machine import address_of, checked_threads
from tilecast.runtime.memory import exhaustion, refusing_exhaustion, require_memory
from tilecast.runtime.overrides import Overrides
from tilecast.runtime.profile import Profile, Span
from tilecast.runtime.signature import TensorSpec, bind_sizes, example_shapes, resolved, shown
from tilecast.runtime.state import HostState, StateMemory
from tilecast.support.files import PathLike

Restructure = Callable[[list[Any]], Any]  # Builds the source's own result classes from leaves.
_PLANS_KEPT = 256


@dataclass(frozen=True)
class Dispatch:
    name: str
    kernel: str  # The name of the first dispatch that runs the same code.
    schedule: dict[str, Any]
    reasons: list[str]
    sources: list[dict[str, str]]  # The model's operations that it stands for, each with `op`, `node` and `line`.
    flops: int | str
    bytes: int | str  # Those that it reads and writes, each counted once. Modules before format version 3 say 0.


@dataclass(eq=False)
class Plan:
    """What follows from the shapes of the inputs."""

    sizes: list[int]
    derived_sizes: list[int]
    workspace_bytes: int
    outputs: list[tuple[Callable[..., Array], tuple[int, ...], np.dtype[Any]]]


class Shared:
    """What the functions of one module have in common."""

    device = "cpu"

    def __init__(self, archive: Archive, threads: int | None, restructures: Mapping[str, Restructure | None]) -> None:
        self.archive = archive
        self.threads = checked_threads(threads)
        self.restructures = restructures
        self._given_threads = threads  # A copy in another process has that one's default.
        self.overrides: Overrides[Module] = Overrides(archive.manifest["overridable"], None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same code and weights, and a state of its own that starts as this one's is now."""
        opening = self.archive, self._given_threads, self.device, self.restructures, self.overrides.compile_with
        return _reopened, (opening, self.state.snapshot() if self.has_used_state else None)

    @lazy
    def host_state(self) -> HostState:
        return HostState(self.archive)

    @property
    def state(self) -> StateMemory:
        return self.host_state

    @property
    def has_used_state(self) -> bool:
        return "host_state" in vars(self)


class Module:
    """Call it with the model's inputs, by position or by name. Calls may overlap."""

    device = "cpu"

    def __init__(self, shared: Shared, manifest: dict[str, Any]) -> None:
        self._shared = shared
        self._manifest = manifest
        self._archive = archive = replace(shared.archive, manifest=manifest)
        self.name: str = manifest["name"]
        self._restructure = shared.restructures.get(self.name)
        self._state = shared.host_state if manifest["uses_state"] and "gpu" not in manifest else None
        self.threads = shared.threads
        self.target: str = manifest["target"]
        self.inputs = [TensorSpec.from_manifest(entry) for entry in manifest["inputs"]]
        self.outputs = [TensorSpec.from_manifest(entry) for entry in manifest["outputs"]]
        self.weight_bytes = len(archive.weights)
        self.workspace_bytes = shown(manifest["workspace"])
        self._takes_tensors_only = all("tensor" in tree for tree in manifest["parameters"].values())
        self._minds_memory = bool(manifest["updates"] or manifest["layouts"])
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._shared, self._manifest)

    @property
    def archive(self) -> Archive:
        """All its functions, with their weights."""
        return self._shared.archive

    @lazy
    def functions(self) -> dict[str, "Module"]:
        """The module's entry functions by name. They share its weights and its state."""
        first = self._shared.archive.manifest
        return {each["name"]: type(self)(self._shared, each) for each in (first, *first["others"])}

    def function(self, name: str) -> "Module":
        if name not in self.functions:
            raise InputError(f"the model has no function '{name}'; it has {', '.join(map(repr, self.functions))}")
        return self.functions[name]

    def state(self) -> dict[str, Array]:
        """Copies of the tensors that the module keeps from call to call."""
        return self._shared.state.copies()

    def reset_state(self) -> None:
        self._shared.state.reset()

    def seed(self, seed: int) -> None:
        """Start the module's random numbers again from `seed`. Ops that name a seed of their own keep to that."""
        if not isinstance(seed, int | np.integer):
            raise InputError(f"a seed must be a whole number, but is {seed!r}")
        self._shared.state.seed(int(seed))
        self._shared.overrides.seed(int(seed))

    @lazy
    def dispatches(self) -> list[Dispatch]:
        """In launch order."""
        return [
            Dispatch(**entry | {key: shown(entry.get(key, 0)) for key in ("flops", "bytes")})
            for entry in self._manifest["dispatches"]
        ]

    def assembly(self) -> dict[str, str]:
        """By kernel. Only a module for a GPU holds it."""
        kernels = self._manifest.get("gpu", {}).get("kernels", ())
        return {x["name"]: self._archive.kernels[slice(*x["assembly"])].tobytes().decode() for x in kernels}

    @lazy
    def _executable(self) -> Executable:
        """Opened at the first call, so that a module for another CPU can still be saved and inspected."""
        return Executable(self._archive, self.threads, self._state.address if self._state else 0)

    @property
    def _host_code(self) -> HostCode:
        return self._executable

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
        tensors = self._bind(args, kwargs)
        results = self._results(tensors)
        if tensors and type(tensors[0]) is not np.ndarray and (convert := converter_to_kind_of(tensors[0])):
            results = [convert(result) if type(result) is np.ndarray else result for result in results]
        if self._restructure is not None:
            return self._restructure(
                [structure.build(leaf, results) for leaf in structure.leaves(self._manifest["result"])]
            )
        return structure.build(self._manifest["result"], results)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        parameters = self._manifest["parameters"]
        if self._takes_tensors_only and len(args) == len(parameters) and not kwargs:
            return args
        expected = f"the model takes {', '.join(map(repr, parameters)) or 'no inputs'}"
        if len(args) > len(parameters):
            raise InputError(f"{len(args)} inputs were given, but {expected}")
        given = dict(zip(parameters, args, strict=False))
        for name in kwargs:
            if name in given or name not in parameters:
                raise InputError(f"input '{name}' is {'given twice' if name in given else 'unknown'}; {expected}")
        fixed = {name: tree["constant"] for name, tree in parameters.items() if "constant" in tree}
        given = {name: fixed[name] for name in fixed.keys() - self._manifest["required"]} | given | dict(kwargs)
        if missing := [name for name in parameters if name not in given]:
            raise InputError(f"input '{missing[0]}' is missing; {expected}")
        return [tensor for name, tree in parameters.items() for tensor in structure.flatten(tree, given[name], name)]

    def run(self, tensors: Sequence[Any]) -> list[Array]:
        """Like a call, but with flat lists that follow `inputs` and `outputs`. The results are NumPy arrays."""
        return self._invoke(tensors)[0]

    def _results(self, tensors: Sequence[Any]) -> list[Any]:
        return self._invoke(tensors)[0]

    def _check_arguments(self, tensors: Sequence[Any]) -> None:
        if len(tensors) != len(self.inputs):
            raise InputError(f"the model takes {len(self.inputs)} inputs, but {len(tensors)} were given")
        if self._minds_memory:
            aliasing.check_memory(self._manifest, tensors)

    def _invoke(self, tensors: Sequence[Any], trace: int = 0) -> tuple[list[Array], Plan]:
        self._check_arguments(tensors)
        arrays = [x if type(x) is np.ndarray else to_numpy(x, self.inputs[n].name) for n, x in enumerate(tensors)]
        key = tuple([(x.shape, x.dtype) for x in arrays])
        plan = self._plans.get(key) or self._make_plan(key, arrays)
        try:
            operands = [x if x.flags.carray and x.dtype.isnative else dense(x) for x in arrays]
            results = [make(shape, dtype) for make, shape, dtype in plan.outputs]
        except (MemoryError, ValueError) as error:
            raise exhaustion(error) from None
        arguments = [address_of(x) for x in operands + results] + plan.sizes
        if self._state is None:
            from_data = self._executable.run(arguments, plan.workspace_bytes, trace)
        else:
            with self._state.lock:
                from_data = self._executable.run(arguments, plan.workspace_bytes, trace)
        if from_data:
            results = [from_data.get(position, y) for position, y in enumerate(results)]
        if self._minds_memory:
            self._write_back(tensors, results)
        return results, plan

    def _write_back(self, tensors: Sequence[Any], results: Sequence[Any]) -> None:
        for position, output in self._manifest["updates"]:
            aliasing.write_back(tensors[position], self.inputs[position].name, results[output])

    def _make_plan(self, key: tuple[Any, ...], arrays: Sequence[Array]) -> Plan:
        if "recipe" in self._shared.archive.manifest:
            raise InputError("the module's parameters are external: name their files when you load it")
        sizes = bind_sizes(self._manifest, arrays)
        derived_sizes = self._host_code.plan(sizes)
        shapes = (tuple(resolved(d, derived_sizes) for d in entry["shape"]) for entry in self._manifest["outputs"])
        outputs = [
            (allocator_for(shape), shape, spec.dtype.numpy) for shape, spec in zip(shapes, self.outputs, strict=True)
        ]
        if len(self._plans) >= _PLANS_KEPT:
            self._plans.clear()
        plan = self._plans[key] = Plan(
            sizes, derived_sizes, resolved(self._manifest["workspace"], derived_sizes), outputs
        )
        return plan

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
        """Time each dispatch over several calls, after one to warm up. One in a loop is timed in its last turn."""
        stamps = np.zeros((runs + 1, len(self.dispatches), 2, 2), np.int64)
        for one_run in stamps:
            _, plan = self._invoke(tensors, address_of(one_run))
        nanoseconds = stamps[1:, ..., 0] * 10**9 + stamps[1:, ..., 1]
        entries = self._manifest["dispatches"]
        return Profile([Span.of(entry, plan.derived_sizes, nanoseconds[:, n]) for n, entry in enumerate(entries)])


def open_module(
    archive: Archive,
    threads: int | None,
    device: str | None,
    restructures: Mapping[str, Restructure | None] | None = None,
    compile_with: Callable[[frozenset[str]], Module] | None = None,
) -> Module:
    """`compile_with` compiles the model again, with some of its defaults as inputs; see `overrides`."""
    if "gpu" in archive.manifest:
        from tilecast.runtime.gpu.module import GpuModule, GpuShared

        module: Module = GpuModule(GpuShared(archive, threads, restructures or {}, device), archive.manifest)
    elif device in (None, "cpu"):
        module = Module(Shared(archive, threads, restructures or {}), archive.manifest)
    else:
        raise InputError(f"the module is for the CPU {archive.manifest['target']}, so it cannot run on {device!r}")
    module._shared.overrides.compile_with = compile_with
    return module


def _reopened(opening: tuple[Any, ...], snapshot: Mapping[str, Any] | None) -> Shared:
    shared = open_module(*opening)._shared
    if snapshot is not None:
        shared.state.restore(snapshot)
    return shared


def load(path: PathLike, *, threads: int | None = None, device: str | None = None, parameters: Any = None) -> Module:
    """Open a .tcm file. It holds native code, so trust it as you would a shared library."""
    module = open_module(read_archive(path), threads, device)
    return module if parameters is None else module.with_parameters(parameters)
