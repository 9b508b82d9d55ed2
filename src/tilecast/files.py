"""Writing files so that a reader sees the old contents or the new, never a part."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tilecast.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def refusing_os_errors(action: str, path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot {action} {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete."""
    with refusing_os_errors("write", path):
        final = Path(path).resolve()
        if final.exists() and not final.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")
        draft = final.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with draft.open("xb") as file:
                yield file
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
