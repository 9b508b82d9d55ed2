"""The tuning file: schedules that beat the default ones on some machine.

It is JSON: {"version": 1, "schedules": {KEY: {FIELD: VALUE}}}. A key is a digest of a computation and a target.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from tilecast.errors import InputError
from tilecast.support.files import refusing_os_errors, user_folder, write_text

if TYPE_CHECKING:
    from tilecast.kernels.base import Chooser

FORMAT_VERSION = 1


def tuning_path() -> Path:
    return Path(os.environ.get("TILECAST_TUNING_FILE") or user_folder(platformdirs.user_data_dir) / "tuning.json")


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

    @property
    def choose(self) -> "Chooser":
        from tilecast.kernels.tuning import choose_among  # A warm start reads the file, and needs no kernels.

        return partial(choose_among, self.schedules)
