"""Opening files with clear errors, and writing them so that a reader sees the old contents or the new, never a part."""

import os
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tilecast.errors import InputError, TilecastError

PathLike = str | os.PathLike[str]


@contextmanager
def refusing_os_errors(action: str, path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot {action} {path}: {error.strerror or error}") from None


@contextmanager
def blamed_on(path: PathLike | None) -> Iterator[None]:
    """Put a file's name before any refusal that lacks it."""
    try:
        yield
    except TilecastError as error:
        if path is not None and str(path) not in str(error):
            error.args = (f"{path}: {error}",)
        raise


@contextmanager
def reading(path: PathLike, action: str = "read") -> Iterator[BinaryIO]:
    """Open a regular file. A pipe or a device could keep its reader waiting for ever."""
    with refusing_os_errors(action, path):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise InputError(f"cannot {action} {path}: it is not a regular file")
        with open(path, "rb") as file:
            yield file


@contextmanager
def replacing(path: PathLike, durably: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path`, and its permissions, once it is complete.

    Until then it has no name, so even a killed process leaves nothing behind. `durably` covers a power cut too.
    """
    with refusing_os_errors("write", path):
        final = Path(os.path.realpath(path))
        if final.exists() and not final.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")
        draft = final.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with _nameless_file(final.parent) or draft.open("xb") as file:
                with suppress(FileNotFoundError, PermissionError):
                    os.fchmod(file.fileno(), final.stat().st_mode & 0o777)
                yield file
                file.flush()
                if durably:
                    os.fsync(file.fileno())
                if not draft.exists():  # Given a folder's descriptor, even an unused one, `link` follows links.
                    os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)


def _nameless_file(folder: Path) -> BinaryIO | None:
    """Some file systems, such as NFS, have none; and only /proc can give one a name."""
    with suppress(OSError):
        os.stat("/proc/self/fd")
        return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def user_folder(find: Callable[[str], str]) -> Path:
    """`find` is a function of platformdirs. A user without a home gets a place that is empty and cannot be written."""
    with suppress(RuntimeError):
        if (folder := Path(find("tilecast"))).is_absolute():
            return folder
    return Path(os.devnull)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
