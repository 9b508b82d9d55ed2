"""Showing a long compilation's progress on a terminal."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

QUIET_SECONDS = 1.0


class Progress:
    def __init__(self) -> None:
        self.title = "Tilecast is compiling"
        self.stage = "reading the model"
        self.done = 0
        self.total = 0

    def begin(self, stage: str, total: int = 0) -> None:
        self.stage = stage
        self.done = 0
        self.total = total

    def advance(self) -> None:
        self.done += 1

    def __str__(self) -> str:
        return f"{self.title}: {self.stage}" + (f" ({100 * self.done // self.total}%)" if self.total else "")


@contextmanager
def showing_progress() -> Iterator[Progress]:
    progress = Progress()
    finished = threading.Event()

    def show() -> None:
        if finished.wait(QUIET_SECONDS) or not (sys.stderr and sys.stderr.isatty()):
            return
        from rich.console import Console

        with Console(stderr=True).status(str(progress)) as status:
            while not finished.wait(0.1):
                status.update(str(progress))

    display = threading.Thread(target=show, name="tilecast-progress")
    display.start()
    try:
        yield progress
    finally:
        finished.set()
        display.join()
