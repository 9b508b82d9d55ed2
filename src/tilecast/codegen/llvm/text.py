"""Writing a function as LLVM text, which is many times faster than building it with llvmlite.ir."""

import itertools
import struct
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tilecast.support.dtypes import BOOL, F32, F64, POINTER, DType


class Value(NamedTuple):
    element: str  # The LLVM type of one lane.
    width: int  # 0 for a scalar.
    name: str

    @property
    def type(self) -> str:
        return vector_type(self.element, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_type(element: str, width: int) -> str:
    return f"<{width} x {element}>" if width else element


def register_type(dtype: DType) -> str:
    """Narrow floats are only ever moved and converted, so they travel as integers."""
    return {F32: "float", F64: "double", BOOL: "i1", POINTER: "ptr"}.get(dtype, f"i{dtype.bits}")


def memory_type(dtype: DType) -> str:
    return "i8" if dtype is BOOL else register_type(dtype)


def constant(value: Any, dtype: DType, width: int = 0) -> Value:
    element = register_type(dtype)
    if dtype in (F32, F64):
        text = "0x" + struct.pack(">d", value).hex()
    elif dtype.is_float:
        text = str(np.array(value, dtype.numpy).view(np.int16))
    else:
        text = (
            str(int(value))
            if dtype is BOOL
            else str((int(value) + 2 ** (dtype.bits - 1)) % 2**dtype.bits - 2 ** (dtype.bits - 1))
        )
    return Value(element, width, f"splat ({element} {text})" if width else text)


def integers(element: str, values: Sequence[int]) -> Value:
    return Value(element, len(values), f"<{', '.join(f'{element} {value}' for value in values)}>")


class Writer:
    """A function's instructions. It remembers values for as long as they dominate what is being written."""

    def __init__(self) -> None:
        self.stack_space = 0
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.known: dict[Hashable, Value] = {}
        self._names = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    def line(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def effect(self, element: str, width: int, instruction: str) -> Value:
        result = Value(element, width, self.fresh("%t"))
        self.line(f"{result.name} = {instruction}")
        return result

    def pure(self, element: str, width: int, instruction: str) -> Value:
        if instruction not in self.known:
            self.known[instruction] = self.effect(element, width, instruction)
        return self.known[instruction]

    def stack_slot(self, contents: str) -> Value:
        slot = Value(f"ptr addrspace({self.stack_space})" if self.stack_space else "ptr", 0, self.fresh("%s"))
        self.entry.append(f"  {slot.name} = alloca {contents}, addrspace({self.stack_space})")
        return slot

    @contextmanager
    def scope(self) -> Iterator[None]:
        count = len(self.known)
        yield
        while len(self.known) > count:
            self.known.popitem()

    def binary(self, opcode: str, a: Value, b: Value) -> Value:
        return self.pure("i1" if "cmp" in opcode else a.element, a.width, f"{opcode} {a}, {b.name}")

    def convert(self, opcode: str, x: Value, element: str) -> Value:
        return (
            x
            if x.element == element
            else self.pure(element, x.width, f"{opcode} {x} to {vector_type(element, x.width)}")
        )

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.pure(a.element, a.width, f"select {condition}, {a}, {b}")

    def intrinsic(self, name: str, *args: Value) -> Value:
        """Call an intrinsic that returns the type of its first argument. LLVM declares it, and mangles its name."""
        return self.pure(
            args[0].element, args[0].width, f"call {args[0].type} @llvm.{name}({', '.join(map(str, args))})"
        )

    def shuffle(self, a: Value, b: Value, pattern: Sequence[int]) -> Value:
        return self.pure(a.element, len(pattern), f"shufflevector {a}, {b}, {integers('i32', pattern)}")

    def unpack(self, x: Value) -> list[Value]:
        return [self.pure(x.element, 0, f"extractelement {x}, i32 {n}") for n in range(x.width)] or [x]

    def pack(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        vector = Value(scalars[0].element, len(scalars), "poison")
        for n, scalar in enumerate(scalars):
            vector = self.pure(vector.element, vector.width, f"insertelement {vector}, {scalar}, i32 {n}")
        return vector

    def rearrange(self, parts: Sequence[Value], pattern: Sequence[int]) -> Value:
        if len(parts) <= 2 and len(pattern) > 1 and parts[0].width == parts[-1].width > 0:
            return self.shuffle(parts[0], parts[-1], pattern)
        places = [(part, n) for part in parts for n in range(max(part.width, 1))]
        return self.pack(
            [
                self.pure(part.element, 0, f"extractelement {part}, i32 {n}") if part.width else part
                for part, n in map(places.__getitem__, pattern)
            ]
        )

    def splat(self, x: Value, width: int) -> Value:
        if x.width == width:
            return x
        if not x.name.startswith("%"):
            return Value(x.element, width, f"splat ({x})")
        single = self.pure(x.element, 1, f"insertelement <1 x {x.element}> poison, {x}, i32 0")
        return self.shuffle(single, single, [0] * width)
