"""What a module says of itself. Only this file knows the keys that are stored, and which version brought each.

Stored modules freeze the keys, so a field that has been renamed keeps its old one. A field that earlier versions lack
has a default that is true of them.
"""

import json
from typing import Any

import msgspec
from msgspec import Struct, field

from tilecast.runtime.abi import SCRATCH_BYTES
from tilecast.runtime.structure import Tree

FORMAT_VERSION = 6
_FIRST_KEYS = {3: "others", 4: "layouts", 5: "attachments"}  # One that each version brought.
_FIRST_TO_SAY_SO = 6  # From this version on, the key "version" has the number.


class Derived(Struct):
    """A number that the host program works out from the dynamic sizes."""

    position: int = field(name="answer")  # Among the derived sizes of the call record.
    formula: str


class Dimension(Struct):
    """A dynamic dimension of an input: `scale` times one of the function's sizes, plus `offset`."""

    size: int
    scale: int
    offset: int
    formula: str


Quantity = int | Derived
Place = tuple[int, Quantity]  # One of a GPU's regions of memory, and a byte offset within it.


class Size(Struct):
    name: str
    least: int
    greatest: int | None


class Input(Struct):
    dtype: str
    shape: list[int | Dimension]
    name: str = ""


class Output(Struct, omit_defaults=True):
    dtype: str
    shape: list[Quantity]
    name: str = ""
    growable: int | None = field(name="cell", default=None)  # The buffer that it lies in, if data decide its shape.


class InputLayout(Struct):
    """How an input must lie in memory."""

    input: int
    order: list[int]  # The axes as they are stored, outermost first.
    offset: int | None  # None if any will do.


class StateTensor(Struct):
    name: str
    dtype: str
    shape: list[int]
    offset: int
    initial: int | None  # Where its first value lies among the weights. Without one it starts as zeros.


class DispatchEntry(Struct):
    name: str
    kernel: str
    schedule: dict[str, Any]
    reasons: list[str]
    sources: list[dict[str, str]]
    flops: Quantity
    bytes: Quantity = 0  # Since version 3.


class KernelEntry(Struct, omit_defaults=True):
    """See `gpu.device.KernelCode`. Its code is given by where it starts and ends in the section of kernels."""

    name: str
    threads: int
    shared_bytes: int
    cluster: int
    blocks_of_a_unit: int
    is_dependent_launch: bool = field(name="starts_early")
    assembly: tuple[int, int]
    binary: tuple[int, int] | None = None


class TensorMapEntry(Struct):
    place: Place
    item_bytes: int
    extents: list[Quantity]
    strides: list[Quantity]
    box: tuple[int, ...]
    is_swizzled: bool


class LaunchEntry(Struct, omit_defaults=True):
    kernel: int
    blocks: Quantity
    arguments: list[Place]
    maps: list[TensorMapEntry]
    takes_first_block: bool = False  # If so, as its last argument.


class GpuSection(Struct):
    driver: str
    kernels: list[KernelEntry]
    launches: list[LaunchEntry]  # One for each dispatch.


class Source(Struct, omit_defaults=True):
    """An ingredient of the weights. It lies at `offset` in the archive, or else wherever `place` says."""

    dtype: str
    shape: tuple[int, ...]
    offset: int | None = None
    place: Any = None


class RecipeEntry(Struct):
    """See `recipe.Recipe`."""

    size: int
    copied: list[int]
    computed: list[int]
    setup: "Manifest | None"


class Manifest(Struct, kw_only=True):
    """A function's. That of the first function also speaks for the module."""

    name: str = "main"
    target: str
    architecture: str = "x86_64"  # That of the host program. Versions 1 and 2 know no other.
    features: tuple[str, ...] = ()
    gpu: GpuSection | None = None

    # How the source is called.
    inputs: list[Input]
    outputs: list[Output]
    sizes: list[Size]
    parameters: dict[str, Tree] = {}
    result: Tree = {}
    updates: list[tuple[int, int]] = []  # An input, and the output that replaces its contents.
    layouts: list[InputLayout] = []
    required: list[str] = []  # Fixed arguments that a call may not leave out.
    overridable: list[str] = []
    in_place: list[tuple[int, int]] = []  # An input, and an output that may have its memory if it has its shape.

    # What its code needs; see `abi`.
    entries: dict[str, int] = {}
    workspace: Quantity
    scratch_bytes: int = SCRATCH_BYTES
    derived_count: int = field(name="answers")
    local_count: int = field(name="locals", default=0)
    growable_count: int = field(name="cells", default=0)
    check_result_words: int = field(name="verdict_words", default=0)
    uses_state: bool = False
    requirements: list[str]  # Their messages.
    collectives: list[dict[str, Any]] = []
    dispatches: list[DispatchEntry]

    # The module's.
    others: "list[Manifest]" = []
    pool_entries: dict[str, int] = {}
    state: list[StateTensor] = []
    state_bytes: int = 0
    # If the weights are still to be made. Their code then follows the module's own, in both sections.
    recipe: RecipeEntry | None = None
    sources: list[Source] = []
    code_bytes: int = 0
    pool_bytes: int = 0
    attachments: dict[str, Any] = {}  # Whatever a cache keeps beside the module.

    @property
    def functions(self) -> "list[Manifest]":
        return [self, *self.others]


def encode(manifest: Manifest) -> bytes:
    """The standard library's JSON is used, since fixed arguments may be infinite."""
    return json.dumps(msgspec.to_builtins(manifest) | {"version": FORMAT_VERSION}).encode()


def migrate(text: bytes, version: int) -> Manifest:
    """Today's form of a manifest of any version. Raises ValueError if it is not of the one that it should be."""
    stored = json.loads(text)
    has_other_keys = any((key in stored) != (version >= since) for since, key in _FIRST_KEYS.items())
    if has_other_keys or stored.get("version") != (version if version >= _FIRST_TO_SAY_SO else None):
        raise ValueError(f"it is not of format version {version}")
    return msgspec.convert(stored, Manifest)
