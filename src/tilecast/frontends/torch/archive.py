"""Reading a .pt2 archive without running anything that is in it.

`torch.export.load` unpickles, passes size expressions to `eval`, imports the modules that containers name, and
pastes names into Python source. So this reads the archive itself, and hands torch's deserializer only a
document in which every string has been checked against what its place allows.
"""

import ast
import io
import json
import pickle
import re
import struct
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import sympy
import torch
from torch._export.serde import schema, serialize
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions

from tilecast.errors import InputError, TilecastError, UnsupportedError
from tilecast.frontends.dimensions import Dimensions
from tilecast.frontends.files import ModelFiles
from tilecast.frontends.program import Model
from tilecast.frontends.torch.guards import Assumptions
from tilecast.frontends.torch.importer import import_programs
from tilecast.runtime.machine import Bytes
from tilecast.runtime.memory import require_memory

LARGEST_DOCUMENT = 2**29  # Bytes of JSON. A node takes about 2,000.
_LOCAL_HEADER = struct.Struct("<26xHH")  # Of a zip member: the lengths of the name and the extra field after it.
_NAME = re.compile(r"[\w.+-]*")
_TARGET = re.compile(r"torch\.ops\.\w+\.\w+(\.\w+)?|_operator\.[a-z_]+|math\.[a-z]+|torch\._?sym_[a-z]+")
_FREE_TEXT = ("as_string", "as_strings", "stack_trace")
_SIZE_NAMES = {
    *(name for name in vars(functions) if isinstance(getattr(functions, name), sympy.FunctionClass)),
    *("Symbol", "Integer", "Rational", "Float", "Add", "Mul", "Pow", "Max", "Min", "And", "Or", "Not", "floor"),
    *("Equality", "Unequality", "GreaterThan", "LessThan", "StrictGreaterThan", "StrictLessThan", "true", "false"),
    *("Piecewise", "ExprCondPair", "ceiling", "Abs"),
}


def import_archive(path: Path, files: ModelFiles, dimensions: Dimensions) -> Model:
    program = _read_archive(path, files)
    try:
        return import_programs({"main": program}, {"main": dimensions}, files.keeps_names)
    except (TilecastError, MemoryError):
        raise
    except Exception:
        _require_consistent(program, path)
        raise


def _require_consistent(program: torch.export.ExportedProgram, path: Path) -> None:
    """Whether torch finds the types that the file states. That takes long, so it is asked only after a failure."""

    def described(value: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, lambda x: (x.dtype, x.dim()), value)

    interpreter = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    interpreter.extra_traceback = False
    try:
        with detect_fake_mode(examples) or FakeTensorMode():
            interpreter.run(*examples, enable_io_processing=False)
    except Exception as error:
        raise _damaged(path, error) from None
    for node, value in interpreter.env.items():
        stated = node.meta.get("val")
        if node.op != "output" and isinstance(value, torch.Tensor) and described(value) != described(stated):
            raise _damaged(path, f"'{node.name}' is not of the type that it states")


def _damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is not a .pt2 archive, or it is damaged: {cause}")


def _read_archive(path: Path, files: ModelFiles) -> torch.export.ExportedProgram:
    contents = files.map(path)
    try:
        with zipfile.ZipFile(path) as archive:
            return _Reader(archive, contents).program()
    except (TilecastError, MemoryError):
        raise
    except Exception as error:  # The deserializer raises all kinds for a malformed document.
        raise _damaged(path, error) from None


def _refuse_code(what: str) -> InputError:
    return InputError(f"{what}, which could run code when loaded")


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, contents: Bytes) -> None:
        self._archive = archive
        self._contents = contents
        self._files = {name.partition("/")[2]: name for name in archive.namelist()}

    def _read(self, name: str) -> bytes:
        member = self._archive.getinfo(self._files[name])
        if member.file_size > LARGEST_DOCUMENT and name.endswith(".json"):
            raise UnsupportedError(f"{name} has {member.file_size:,} bytes; the limit is {LARGEST_DOCUMENT:,}")
        require_memory(2 * member.file_size)  # A compressed member can be a thousand times as large as it seems.
        with self._archive.open(member) as file:
            return file.read(member.file_size)

    def _in_place(self, name: str) -> memoryview:
        """A member's bytes. Torch stores them uncompressed, so they seldom need copying."""
        member = self._archive.getinfo(self._files[name])
        if member.compress_type != zipfile.ZIP_STORED:
            return memoryview(bytearray(self._read(name)))
        header = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(self._contents.data, member.header_offset))
        data = self._contents.data[member.header_offset + header :][: member.file_size]
        if zlib.crc32(data) != member.CRC:
            raise InputError(f"{name} is damaged: its checksum does not match")
        return data

    def program(self) -> torch.export.ExportedProgram:
        models = [PurePosixPath(name).stem for name in self._files if name.startswith("models/")]
        if len(models) != 1:
            raise InputError(f"it must hold one exported program, but it holds {len(models)}")
        (model,) = models
        samples = {name: self._plain_tensors(name) for name in self._files if name.startswith("data/sample_inputs/")}
        weights, constants = (self._tensors(f"data/{kind}/", f"{model}_{kind}") for kind in ("weights", "constants"))
        document = json.loads(self._read(f"models/{model}.json"))
        guards = list(map(str, document.pop("guards_code", ())))  # Only `guards` reads them, and it runs nothing.
        checked = serialize._dict_to_dataclass(schema.ExportedProgram, _checked(document, ""))
        program = serialize.ExportedProgramDeserializer().deserialize(checked, weights, constants, b"")
        if not program.module_call_graph or program.module_call_graph[0].signature is None:
            raise InputError("it does not say how the model is called")
        Assumptions(guards, samples.get(f"data/sample_inputs/{model}.pt")).attach_to(program)
        stored = weights | constants
        for node, spec in zip(program.graph.nodes, program.graph_signature.input_specs, strict=False):
            x = stored.get(str(spec.target))
            stated = node.meta.get("val")
            if x is not None and stated is not None and (x.dtype, x.shape) != (stated.dtype, stated.shape):
                wanted = f"{stated.dtype}{list(stated.shape)}"
                raise InputError(f"'{spec.target}' is {x.dtype}{list(x.shape)}, but the graph takes {wanted}")
        return program

    def _plain_tensors(self, name: str) -> Any:
        try:
            data = self._read(name)
            return torch.load(io.BytesIO(data), map_location="meta", weights_only=True) if data else None
        except pickle.UnpicklingError:
            raise _refuse_code(f"{name} holds a pickled object") from None

    def _tensors(self, folder: str, stem: str) -> dict[str, torch.Tensor]:
        if f"{folder}{stem}_config.json" not in self._files:
            raise _refuse_code(f"{folder} is in the older, pickled format")
        tensors = {}
        storages = {}
        for name, entry in json.loads(self._read(f"{folder}{stem}_config.json"))["config"].items():
            if entry["use_pickle"] or not entry["path_name"].startswith(("weight_", "tensor_")):
                raise _refuse_code(f"'{name}' is a pickled object")
            meta = entry["tensor_meta"]
            file = folder + entry["path_name"]
            dtype = serialize.deserialize_scalar_type(meta["dtype"])
            shape, strides = ([extent["as_int"] for extent in meta[key]] for key in ("sizes", "strides"))
            if file not in storages:
                storages[file] = self._in_place(file)
            flat = torch.frombuffer(storages[file], dtype=dtype) if storages[file] else torch.empty(0, dtype=dtype)
            tensor = flat.as_strided(shape, strides, meta["storage_offset"]["as_int"])
            tensors[name] = torch.nn.Parameter(tensor, requires_grad=False) if entry["is_param"] else tensor
        return tensors


def _checked(value: Any, key: str) -> Any:
    """A JSON value with every string checked. `key` is the name that it stands under."""
    if isinstance(value, list):
        return [_checked(item, key) for item in value]
    if isinstance(value, dict):
        if key == "metadata":
            value = {name: text for name, text in value.items() if name in _FREE_TEXT}
        if key == "treespec_namedtuple_fields":
            return {}
        return {
            name if key == "range_constraints" else _checked(name, ""): _checked(v, name) for name, v in value.items()
        }
    if not isinstance(value, str) or key in _FREE_TEXT:
        return value
    if key in ("in_spec", "out_spec"):
        protocol, tree = json.loads(value)
        return json.dumps([protocol, _builtin_containers(tree)])
    allowed = (
        _is_size(value)
        if key == "expr_str"
        else (_TARGET if key in ("target", "as_operator") else _NAME).fullmatch(value)
    )
    if not allowed:
        raise _refuse_code(f"it has {value[:60]!r} as {key or 'a key'}")
    return value


def _is_size(text: str) -> bool:
    """Whether `text` only builds a SymPy expression from numbers and symbols."""
    nodes = list(ast.walk(ast.parse(text, mode="eval")))
    # Any other constructor would evaluate a string.
    literals = [n.args[0] for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) in ("Symbol", "Float")]
    for node in nodes:
        match node:
            case ast.Call(ast.Name(name)) if re.search("Pow|Shift", name) and "Symbol" not in ast.unparse(node):
                return False  # SymPy never writes a power of numbers, and would work it out however long that took.
            case ast.Name(name) if name in _SIZE_NAMES:
                continue
            case ast.Constant(value) if not isinstance(value, str) or (node in literals and _NAME.fullmatch(value)):
                continue
            case ast.Expression() | ast.Call() | ast.keyword() | ast.Load() | ast.UnaryOp() | ast.USub():
                continue
        return False
    return True


def _builtin_containers(tree: dict[str, Any]) -> dict[str, Any]:
    """A serialised pytree in which every class has become a tuple, a list or a dict."""
    children = [_builtin_containers(child) for child in tree["children_spec"]]
    if tree["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    keys = json.loads(tree["context"]) if isinstance(tree["context"], str) and tree["context"][:1] == "[" else None
    if keys is not None and len(keys) == len(children) and all(isinstance(key, str | int) for key in keys):
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
    kind = "builtins.list" if tree["type"] == "builtins.list" else "builtins.tuple"
    return {"type": kind, "context": "null", "children_spec": children}
