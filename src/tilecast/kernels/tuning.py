"""The tuning file: schedules that beat the default ones on some machine.

It is JSON: {"version": 1, "schedules": {KEY: {FIELD: VALUE}}}. A key is a digest of a computation and a target. A
schedule is used only if it is among those that the kernel finds feasible, so no entry can make a kernel wrong.
"""

import json
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from tilecast.errors import InputError
from tilecast.ir.expr import Expr, axis, size
from tilecast.ir.expr.rewrite import transform
from tilecast.ir.expr.scalar import apply, multiply_add
from tilecast.kernels.base import Kernel
from tilecast.support.files import refusing_os_errors, user_folder, write_text

FORMAT_VERSION = 1


def tuning_path() -> Path:
    return Path(os.environ.get("TILECAST_TUNING_FILE") or user_folder(platformdirs.user_data_dir) / "tuning.json")


def tuning_key(kernel: Kernel) -> str:
    """Version 1 digests the printed nest, so `test_stored_tuning` also holds the printer to its spelling."""
    axes = tuple(map(_in_version_1, kernel.nest.axes))
    nest = replace(kernel.nest, axes=axes, value=transform(kernel.nest.value, _in_version_1))
    return xxhash.xxh3_128_hexdigest(f"{kernel.target.name} {nest}".encode())


def _in_version_1(node: Expr) -> Expr:
    """A key says what is computed, so stored entries outlive a better way to compute it."""
    match node.op:
        case "normal_cdf":
            return multiply_add(apply("erf", node.args[0] * math.sqrt(0.5)), 0.5, 0.5)
        case "size" if twin := re.fullmatch(r"(.*)#\d+", node.attr[0]):  # ONNX's dimensions of one name may differ.
            return size(twin[1], *node.attr[1:3])
        case "axis":
            return axis(node.attr, transform(node.extent, _in_version_1))
    return node


@dataclass(frozen=True)
class Tuning:
    schedules: dict[str, Any]

    @classmethod
    def read(cls) -> "Tuning":
        """Earlier releases kept the file in TILECAST_CACHE_DIR. That may be deleted, so its entries are copied out."""
        tuning = cls._from_file(tuning_path())
        cache = os.environ.get("TILECAST_CACHE_DIR")
        if not cache or os.environ.get("TILECAST_TUNING_FILE"):
            return tuning
        merged = cls(cls._from_file(Path(cache, "tuning.json")).schedules | tuning.schedules)
        if merged != tuning:
            with suppress(InputError):
                merged.write()
        return merged

    @classmethod
    def _from_file(cls, path: Path) -> "Tuning":
        if not os.path.exists(path):
            return cls({})
        try:
            with refusing_os_errors("read", path):
                document = json.loads(path.read_bytes())
            if document["version"] != FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {document['version']}, but this Tilecast reads {FORMAT_VERSION}"
                )
            return cls(dict(document["schedules"]))
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is not a tuning file, or it is damaged; mend it or delete it") from None

    def write(self) -> None:
        path = tuning_path()
        if path.parent == Path(os.devnull):
            raise InputError("there is no home folder to keep the tuning file in; name one in TILECAST_TUNING_FILE")
        with refusing_os_errors("create", path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps({"version": FORMAT_VERSION, "schedules": self.schedules}, indent=1, sort_keys=True))

    def choose(self, kernel: Kernel) -> Any:
        stored = self.schedules.get(tuning_key(kernel)) if self.schedules else None
        if not isinstance(stored, dict):
            return kernel.candidates[0]
        # An entry from before a field was added takes the first schedule that agrees in the others.
        fitting = (schedule for schedule in kernel.feasible_schedules() if stored.items() <= vars(schedule).items())
        return next(fitting, kernel.candidates[0])
