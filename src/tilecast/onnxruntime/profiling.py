"""A session's profile: when each run began and ended, in the Trace Event Format."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from tilecast.support.files import write_text


class Profiler:
    def __init__(self, prefix: str) -> None:
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self.start = time.time_ns()
        self._events: list[dict[str, Any]] = []

    @contextmanager
    def event(self, name: str) -> Iterator[None]:
        begun = time.time_ns()
        yield
        times = {"ts": (begun - self.start) // 1000, "dur": (time.time_ns() - begun) // 1000}
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append({"cat": "Session", "name": name, "ph": "X", "args": {}} | times | place)

    def write(self) -> str:
        write_text(self._path, json.dumps(self._events))
        return self._path
