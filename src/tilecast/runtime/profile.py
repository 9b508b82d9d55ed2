"""The times that dispatches took."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilecast.runtime.manifest import DispatchEntry
from tilecast.runtime.signature import resolved


@dataclass(frozen=True)
class Span:
    """One dispatch over several runs."""

    name: str
    sources: list[dict[str, str]]
    flops: int
    bytes: int
    nanoseconds: NDArray[np.int64]  # Its start and end in each run. In a loop, its turns are as if side by side.
    bank_conflicts: int | None = None  # The cycles that they cost in one run, if the emulator counted them.

    @classmethod
    def of(
        cls,
        entry: DispatchEntry,
        derived_sizes: Sequence[int],
        stamps: NDArray[np.int64],
        turns: int = 1,
        conflicts: int | None = None,
    ) -> "Span":
        flops, moved = (turns * resolved(count, derived_sizes) for count in (entry.flops, entry.bytes))
        return cls(entry.name, entry.sources, flops, moved, stamps, conflicts)

    @property
    def has_run(self) -> bool:
        """One in a branch that was not taken has not."""
        return bool(self.nanoseconds[:, 1].all())

    @property
    def seconds(self) -> float:
        """The median."""
        return float(np.median(self.nanoseconds[:, 1] - self.nanoseconds[:, 0])) / 1e9


@dataclass(frozen=True)
class Profile:
    spans: list[Span]  # In launch order.

    @property
    def seconds(self) -> float:
        return sum(span.seconds for span in self.spans)

    def trace(self) -> dict[str, Any]:
        """Every run in the Trace Event Format, which Perfetto opens."""
        spans = [span for span in self.spans if span.has_run]
        origin = min((int(span.nanoseconds.min()) for span in spans), default=0)
        events = [
            {
                "name": span.name,
                "ph": "X",
                "pid": 1,
                "tid": 1,
                "ts": (start - origin) / 1e3,
                "dur": (end - start) / 1e3,
                "args": {"run": run, "flops": span.flops, "sources": [f"{s['op']} {s['node']}" for s in span.sources]},
            }
            for span in spans
            for run, (start, end) in enumerate(span.nanoseconds.tolist())
        ]
        return {"traceEvents": sorted(events, key=lambda event: event["ts"]), "displayTimeUnit": "ms"}
