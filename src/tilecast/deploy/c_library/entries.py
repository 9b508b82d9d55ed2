"""The functions that a library exports, in kernel IR, as far as they are the same with and without a system.

An instance starts with a call record (see `runtime.abi`), which serves all the functions in turn:

    call record | the words of `Own` | each function's locals | the last error's text | state | scratch, and more
"""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from itertools import accumulate

from tilecast.codegen.llvm.cpu import DATA_SUFFIX, to_llvm
from tilecast.deploy.c_library.features import x86_features
from tilecast.deploy.c_library.interface import Buffer, EntryFunction, Interface, Status
from tilecast.deploy.c_library.messages import Messages, message_functions
from tilecast.ir.expr import TRUE, ZERO, Expr, Size, as_index, const, index, lane, variable
from tilecast.ir.expr.scalar import advance, load
from tilecast.ir.graph.recording import literally
from tilecast.ir.kernel import Builder, Function, effects, symbol
from tilecast.program.run import LARGEST_TENSOR
from tilecast.runtime.abi import ALIGNMENT, FAILED, TILE_CHECK, UNSEEDED_STATE, WRONG_TILES, Call
from tilecast.runtime.manifest import Derived, Dimension, Quantity
from tilecast.support import dtypes
from tilecast.support.dtypes import F64, INDEX, POINTER, U8, U64
from tilecast.targets.architectures import X86_64
from tilecast.targets.cpu import any_cpu

MODEL = variable("model", POINTER, mutable=True)
_BYTES_AT_ONCE = 16


class Own(IntEnum):
    WORKSPACE_BYTES = 0
    CPU_STATUS = 1
    PROCESS = 2  # The one in which its threads run.
    SEED = 3  # The key of its random numbers.
    LOCK = 8  # A pthread_mutex_t.
    WORDS = 16


def aligned(size: Size, alignment: Size = ALIGNMENT) -> Expr:
    return index.ceildiv(as_index(size), alignment) * alignment


def address(code: Builder, pointer: Expr) -> Expr:
    return code.emit(effects.AddressOf(pointer))


def fill_bytes(code: Builder, target: Expr, count: Size, source: Expr | None = None) -> None:
    """Copy from `source`, or else write zeros."""
    count = code.let(as_index(count))
    runs = count // _BYTES_AT_ONCE
    rest = count % _BYTES_AT_ONCE
    for steps, start, step, lanes in ((runs, 0, _BYTES_AT_ONCE, lane(_BYTES_AT_ONCE)), (rest, count - rest, 1, ZERO)):
        with code.loop(steps) as n:
            at = start + n * step + lanes
            code.store(target, at, const(0, U8) if source is None else load(source, at, U8))


def leave_if(code: Builder, condition: Expr, value: Size) -> None:
    with code.when(condition):
        code.emit(effects.Return(value))


class Slots:
    """Where one function's arguments and derived sizes lie in a call record."""

    def __init__(self, number: int, function: EntryFunction) -> None:
        self.number = number
        self.function = function
        self.buffers = [*function.inputs, *function.outputs]
        self.sizes = [variable(f"size{n}", INDEX) for n in range(len(function.sizes))]
        self.sizes_at = Call.ARGUMENTS + len(self.buffers)
        self.derived_at = self.sizes_at + len(self.sizes)
        self.words: int = self.derived_at + function.manifest.derived_count
        self.hidden = [y for y in function.outputs if y not in function.results]

    def value(self, quantity: Quantity | Dimension, model: Expr = MODEL) -> Expr:
        if isinstance(quantity, int):
            return const(quantity)
        if isinstance(quantity, Derived):
            return load(model, self.derived_at + quantity.position, INDEX)
        return self.sizes[quantity.size] * quantity.scale + quantity.offset

    def bytes_of(self, buffer: Buffer, model: Expr = MODEL) -> Expr:
        return index.product(self.value(extent, model) for extent in buffer.shape) * buffer.spec.dtype.bytes

    def workspace(self, model: Expr = MODEL) -> list[Expr]:
        """Where the hidden outputs start, after the function's own workspace, and then where all of it ends."""
        sizes = (
            self.value(self.function.manifest.workspace, model),
            *(self.bytes_of(y, model) for y in self.hidden),
        )
        return list(accumulate(map(aligned, sizes)))


class Entries(ABC):
    creation_failure: str
    static_bytes: int | None = None  # What the caller must provide, if that is known already.

    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self.messages = Messages()
        self.imports: list[str] = []  # The C library's functions, in the order of their table.
        self.exported: list[str] = []
        self.slots = [Slots(number, function) for number, function in enumerate(interface.functions)]
        manifests = [function.manifest for function in interface.functions]
        self._own = max(slots.words for slots in self.slots)
        *self.locals_at, self._text_at = accumulate([self._own + Own.WORDS, *(each.local_count for each in manifests)])
        self.scratch_bytes: int = aligned(max(each.scratch_bytes for each in manifests)).value
        self._constants: dict[str, bytes] = {}
        # These come first, since the longest of their messages decides where the state starts.
        self._functions = [*message_functions(), self._error(), self._check_cpu()]
        for slots in self.slots:
            self._functions += self._calls(slots)
        self.state_at: int = aligned(8 * self._text_at + self.messages.longest).value
        self.scratch_at: int = self.state_at + aligned(interface.manifest.state_bytes).value
        self._functions += [*self._state_functions(), *self._lifetime()]

    @abstractmethod
    def _lifetime(self) -> Iterator[Function]:
        """What makes and ends an instance, and the services that it gives the model."""

    @abstractmethod
    def _reserve_workspace(self, code: Builder, needed: Expr) -> None:
        """Enlarge it, or else fail."""

    def _other_features(self, code: Builder) -> Mapping[str, Expr]:
        """Whether a CPU that is not an x86 has each feature, as far as there is a way to tell."""
        return {}

    def _is_denied_tiles(self, code: Builder) -> Expr:
        """Ask the system for the use of AMX."""
        return TRUE

    def _choose_seed(self, code: Builder, seed: Expr) -> None:
        """Without a system to ask for entropy, all that sets an instance apart is its address."""
        code.store(seed, 0, address(code, seed))

    @contextmanager
    def _turn(self, code: Builder) -> Iterator[None]:
        """Keeps other threads out of the instance."""
        yield

    def llvm(self) -> str:
        constants = {Messages.SYMBOL: bytes(self.messages.contents), **self._constants}
        return to_llvm(self._functions, any_cpu(self.interface.architecture), constants, self.exported)

    def linked(self, name: str) -> str:
        """The symbol of something that is added after compiling. Each library's differ, so that they link together."""
        return f"{self.interface.prefix}.{name}"

    def data(self, name: str) -> str:
        return self.linked(name) + DATA_SUFFIX

    def export(self, name: str, parameters: Sequence[Expr], code: Builder) -> Function:
        self.exported.append(f"{self.interface.prefix}_{name}")
        return Function(self.exported[-1], tuple(parameters), code.body)

    def own(self, word: Own) -> int:
        return self._own + word

    def fail(self, code: Builder, status: Status, message: str, *values: Size) -> None:
        self.messages.write(code, advance(MODEL, self._text_at, INDEX), message, values)
        code.emit(effects.Return(status))

    def start_record(self, code: Builder, model: Expr, threads: Size) -> None:
        """Set up an instance as far as its state."""
        fill_bytes(code, model, self.state_at)
        header = {
            Call.LAUNCH: symbol("launch"),
            Call.THREADS: as_index(threads),
            Call.WEIGHTS: symbol(self.data("weights")),
            Call.STATE: advance(model, self.state_at, U8),
            Call.SCRATCH: advance(model, self.scratch_at, U8),
        }
        for word, value in header.items():
            code.store(model, word, value)
        code.store(model, self.own(Own.CPU_STATUS), code.call(symbol("check_cpu"), model))

    def start(self, code: Builder, model: Expr, threads: Size) -> None:
        self.start_record(code, model, threads)
        if self.interface.draws_numbers:
            self._choose_seed(code, advance(model, self.own(Own.SEED), INDEX))
        code.call(symbol("clear_state"), model)

    def _check_cpu(self) -> Function:
        code = Builder()
        manifest = self.interface.manifest
        present = x86_features(code) if self.interface.architecture is X86_64 else self._other_features(code)
        for feature in self.interface.features if present else ():
            with code.when(~present[feature]):
                message = f"the model was compiled for {manifest.target}, and this CPU lacks {feature}"
                self.fail(code, Status.UNSUPPORTED_CPU, message)
        for slots in (slots for slots in self.slots if TILE_CHECK in slots.function.manifest.entries):
            with code.when(self._is_denied_tiles(code)):
                self.fail(code, Status.UNSUPPORTED_CPU, "the model uses AMX, which this system does not permit")
            with code.when(code.call(symbol(self.linked(f"{TILE_CHECK}{slots.number}"))).ne(0)):
                self.fail(code, Status.UNSUPPORTED_CPU, WRONG_TILES)
        return Function("check_cpu", (MODEL,), code.body)

    def _error(self) -> Function:
        code = Builder()
        failure = self.messages.template(self.messages.add(self.creation_failure))
        leave_if(code, address(code, MODEL).eq(0), address(code, failure))
        code.emit(effects.Return(address(code, advance(MODEL, self._text_at, INDEX))))
        return self.export("error", [MODEL], code)

    def _state_functions(self) -> Iterator[Function]:
        code = Builder()
        manifest = self.interface.manifest
        state = advance(MODEL, self.state_at, U8)
        fill_bytes(code, state, manifest.state_bytes)
        for entry in manifest.state:
            if entry.initial is not None:
                count = math.prod(entry.shape) * dtypes.BY_NAME[entry.dtype].bytes
                initial = advance(symbol(self.data("weights")), entry.initial, U8)
                fill_bytes(code, advance(state, entry.offset, U8), count, initial)
        self._start_random_numbers(code)
        yield (clear := Function("clear_state", (MODEL,), code.body))
        if manifest.state:
            yield self._guarded("reset", clear)
        if self.interface.draws_numbers:
            code = Builder()
            seed = variable("seed", U64)
            code.store(MODEL, self.own(Own.SEED), seed)
            self._start_random_numbers(code)
            yield (sow := Function("set_seed", (MODEL, seed), code.body))
            yield self._guarded("seed", sow)

    def _start_random_numbers(self, code: Builder) -> None:
        """As `runtime.state` does, so that a seed gives the same numbers in C as in Python."""
        for position, entry in enumerate(self.interface.manifest.state):
            if entry.name == UNSEEDED_STATE:
                state = advance(MODEL, self.state_at + entry.offset, U8)
                for n, word in enumerate([load(MODEL, self.own(Own.SEED), INDEX), ZERO, const(position)]):
                    code.store(state, n, word)

    def _guarded(self, name: str, inner: Function) -> Function:
        code = Builder()
        leave_if(code, address(code, MODEL).eq(0), Status.BAD_INPUT)
        with self._turn(code):
            status = code.call(symbol(inner.name), *inner.parameters)
        code.emit(effects.Return(status))
        return self.export(name, inner.parameters, code)

    def _call_model(self, code: Builder, slots: Slots, entry: str) -> None:
        status = code.call(symbol(self.linked(f"{entry}{slots.number}")), MODEL)
        table = f"messages{slots.number}"
        if table not in self._constants:
            offsets = list(map(self.messages.add, slots.function.manifest.requirements))
            self._constants[table] = struct.pack(f"<{len(offsets)}q", *offsets)
        with code.when(status > 0):
            text, values = (advance(MODEL, word, INDEX) for word in (self._text_at, slots.derived_at))
            self.messages.fill(code, text, load(symbol(table), status - 1, INDEX), values)
            code.emit(effects.Return(Status.BAD_INPUT))
        if entry == "run" and slots.function.manifest.growable_count:
            with code.when(status.eq(FAILED)):
                self.fail(code, Status.OUT_OF_MEMORY, "out of memory for a tensor whose size depends on the data")

    def _plan(self, slots: Slots) -> Function:
        code = Builder()
        function = slots.function
        leave_if(code, (status := load(MODEL, self.own(Own.CPU_STATUS), INDEX)).ne(0), status)
        code.store(MODEL, 8 * self._text_at, const(0, U8))
        for n, (size, name, limits) in enumerate(
            zip(slots.sizes, function.sizes, function.manifest.sizes, strict=True)
        ):
            greatest = LARGEST_TENSOR if limits.greatest is None else limits.greatest
            # In floats, since indices are compared by their difference, which could wrap.
            with code.when((size.to(F64) < limits.least) | (size.to(F64) > greatest)):
                self.fail(
                    code, Status.BAD_INPUT, f"{name} must be from {limits.least} to {greatest}, but is {{}}", size
                )
            code.store(MODEL, slots.sizes_at + n, size)
        for x in function.inputs:  # Unlike an array's, these dimensions could be anything, and products could wrap.
            roughly = math.prod((slots.value(extent).to(F64) for extent in x.shape), start=const(1, F64))
            with code.when(roughly > LARGEST_TENSOR):
                self.fail(code, Status.BAD_INPUT, f"the dimensions make input '{literally(x.spec.name)}' too large")
        self._call_model(code, slots, "plan")
        return Function(f"plan{slots.number}", (MODEL, *slots.sizes), code.body)

    def _planned(self, slots: Slots) -> Builder:
        code = Builder()
        leave_if(code, (status := code.call(symbol(f"plan{slots.number}"), MODEL, *slots.sizes)).ne(0), status)
        return code

    def _run(self, slots: Slots) -> Function:
        code = self._planned(slots)
        function = slots.function
        given = [*function.inputs, *function.results]
        pointers = {x.name: variable(f"buffer{n}", POINTER, mutable=True) for n, x in enumerate(given)}
        parameters = (MODEL, *pointers.values(), *slots.sizes)
        for x in given:
            with code.when(address(code, pointers[x.name]).eq(0) & (slots.bytes_of(x) > 0)):
                self.fail(code, Status.BAD_INPUT, f"{x.name} is NULL")
        *starts, needed = map(code.let, slots.workspace())
        with code.when((needed > load(MODEL, self.own(Own.WORKSPACE_BYTES), INDEX)) | (needed < 0)):
            self._reserve_workspace(code, needed)
        for y, start in zip(slots.hidden, starts, strict=True):
            pointers[y.name] = code.let(advance(load(MODEL, Call.WORKSPACE, POINTER), start, U8))
        for n, x in enumerate(slots.buffers):
            code.store(MODEL, Call.ARGUMENTS + n, pointers[x.name])
        code.store(MODEL, Call.LOCALS, advance(MODEL, self.locals_at[slots.number], INDEX))
        self._call_model(code, slots, "run")
        for position, output in function.updates.items():
            x, y = function.inputs[position], function.outputs[output]
            fill_bytes(code, pointers[x.name], slots.bytes_of(x), pointers[y.name])
        return Function(f"run{slots.number}", parameters, code.body)

    def _shapes(self, slots: Slots) -> Function:
        code = self._planned(slots)
        results = slots.function.shaped_results
        shapes = [variable(f"shape{n}", POINTER, mutable=True) for n in range(len(results))]
        for shape, (name, y) in zip(shapes, results.items(), strict=True):
            with code.when(address(code, shape).eq(0)):
                self.fail(code, Status.BAD_INPUT, f"{name} is NULL")
            for n, extent in enumerate(y.shape):
                code.store(shape, n, slots.value(extent))
        return Function(f"shapes{slots.number}", (MODEL, *shapes, *slots.sizes), code.body)

    def _calls(self, slots: Slots) -> Iterator[Function]:
        yield self._plan(slots)
        for name, inner in {
            "run": self._run(slots),
            **({"shapes": self._shapes(slots)} if slots.sizes else {}),
        }.items():
            yield inner
            yield from (self._guarded(name + suffix, inner) for suffix in slots.function.suffixes)
