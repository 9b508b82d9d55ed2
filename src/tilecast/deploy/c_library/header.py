"""The C header, which documents the model as well as declaring it."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence

from tilecast.deploy.c_library.interface import Buffer, EntryFunction, Interface, Status, c_type
from tilecast.runtime.abi import MOST_THREADS

_WIDTH = 116
_MEANINGS = {
    Status.OK: "Success.",
    Status.BAD_INPUT: "A pointer, a dimension or a value, such as an index, was refused.",
    Status.OUT_OF_MEMORY: "The call needs more memory than there is.",
    Status.UNSUPPORTED_CPU: "This CPU lacks a feature that the model was compiled for.",
}


def _comment(prose: str, table: Sequence[str] = ()) -> str:
    """Names come from the model, so nothing in them may end the comment, start another, or make a trigraph."""
    rows = [f"  {json.dumps(row)[1:-1]}" for row in table]
    lines = [*textwrap.wrap(json.dumps(prose)[1:-1], _WIDTH), *([""] if rows else []), *rows]
    lines = [re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line) for line in lines]
    if len(lines) == 1:
        return f"/* {lines[0]} */"
    return "\n".join([f"/* {lines[0]}", *(f" * {line}".rstrip() for line in lines[1:]), " */"])


def _declaration(start: str, parameters: Sequence[str]) -> str:
    line = f"{start}({', '.join(parameters) or 'void'});"
    return line if len(line) <= _WIDTH else f"{start}(\n    " + ",\n    ".join(parameters) + ");"


def _describe(buffer: Buffer, role: str) -> str:
    dtype = buffer.spec.dtype
    is_native = dtype.is_integer or not c_type(dtype).startswith("uint")
    if dtype.is_complex:
        form = ", as real and imaginary parts"
    elif is_native:
        form = ""
    else:
        form = ", as its bits"
    return f"{role} '{buffer.spec.name}': {buffer.spec}{form}"


def _function(interface: Interface, function: EntryFunction) -> Iterator[str]:
    p = interface.prefix
    manifest = function.manifest
    rows = {x.name: _describe(x, "input, updated in place," if x.is_written else "input") for x in function.inputs}
    rows |= {y.name: _describe(y, "result") for y in function.results}
    for name, size in zip(function.sizes, manifest.sizes, strict=True):
        limit = "or more" if size.greatest is None else f"to {size.greatest}"
        rows[name] = f"dimension '{size.name}': {size.least} {limit}"
    table = [f"{name:{max(map(len, rows))}}  {text}" for name, text in rows.items()]
    buffers = [*function.inputs, *function.results]
    pointers = [f"{'' if x.is_written else 'const '}{c_type(x.spec.dtype)} *{x.name}" for x in buffers]
    sizes = [f"int64_t {name}" for name in function.sizes]
    model = f"{p}_t *model"

    def declared(prose: str, start: str, parameters: Sequence[str], table: Sequence[str] = ()) -> str:
        names = (_declaration(start + suffix, parameters) for suffix in function.suffixes)
        return "\n".join([_comment(prose, table), *names])

    prose = f"Run the function '{manifest.name}'. Returns 0, or an error; the results then hold nothing of use."
    yield declared(prose, f"int {p}_run", [model, *pointers, *sizes], table)
    if sizes:
        shapes = [f"int64_t {name}[{len(y.shape)}]" for name, y in function.shaped_results.items()]
        prose = "Check the dimensions, and give the shapes of the results for them. Returns 0, or an error."
        yield declared(prose, f"int {p}_shapes", [model, *shapes, *sizes])
    if interface.is_freestanding:
        prose = f"The memory that {p}_init needs for such a call, or 0 if the dimensions or the CPU are refused."
        yield declared(prose, f"size_t {p}_memory_bytes", sizes)


def _lifetime(interface: Interface, static_bytes: int | None) -> Iterator[str]:
    p = interface.prefix
    if interface.is_freestanding:
        if static_bytes is not None:
            prose = f"Enough memory for {p}_init, whichever function is run."
            yield f"{_comment(prose)}\n#define {p.upper()}_MEMORY_BYTES {static_bytes}"
        prose = (
            "Make an instance in the caller's memory, which may have any alignment and any contents. It must serve "
            "nothing else while the instance is in use, and by one thread at a time. Returns NULL if it is too small."
        )
        yield f"{_comment(prose)}\n{p}_t *{p}_init(void *memory, size_t bytes);"
        return
    prose = (
        f"Make an instance with 1 to {MOST_THREADS} threads, the caller's among them, or with 0 for one on each core "
        "that the process may use, up to OMP_NUM_THREADS. Returns NULL if that fails. Calls on one instance take "
        "turns; instances share only the weights, and can run at once."
    )
    yield f"{_comment(prose)}\n{p}_t *{p}_create(int threads);"
    yield f"{_comment('End its threads and free its memory. NULL is allowed.')}\nvoid {p}_destroy({p}_t *model);"


def header(interface: Interface, static_bytes: int | None) -> str:
    p = interface.prefix
    manifest = interface.manifest
    guard = f"TILECAST_{interface.prefix.upper()}_H"
    introduction = (
        f"The model in {interface.path.name}, compiled by Tilecast for {manifest.target}. It needs a CPU with: "
        f"{', '.join(interface.features)}. Tensors are dense, in row-major order, and aligned as their C type is. "
        "All their memory is the caller's, and one that is written must overlap no other."
    )
    statuses = (f"    {p.upper()}_{status.name} = {status}, {_comment(text)}" for status, text in _MEANINGS.items())
    failure = "Why the last call failed, or an empty string. It lasts until the next call. NULL is allowed."
    reset = f"{_comment('Put the state that calls share back as it was at first.')}\nvoid {p}_reset({p}_t *model);"
    seeding = _comment("Start the random numbers again from this seed. Until then each instance has its own.")
    blocks = [
        f"{_comment(introduction)}\n#ifndef {guard}\n#define {guard}",
        "#include <stdbool.h>\n#include <stddef.h>\n#include <stdint.h>",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        f"typedef struct {p}_instance {p}_t;",
        "\n".join(["enum {", *statuses, "};"]),
        *_lifetime(interface, static_bytes),
        *(block for function in interface.functions for block in _function(interface, function)),
        *([reset] if manifest.state else []),
        *([f"{seeding}\nvoid {p}_seed({p}_t *model, uint64_t seed);"] if interface.draws_numbers else []),
        f"{_comment(failure)}\nconst char *{p}_error(const {p}_t *model);",
        "#ifdef __cplusplus\n}\n#endif\n#endif",
    ]
    return "\n\n".join(blocks) + "\n"
