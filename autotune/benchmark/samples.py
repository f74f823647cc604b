"""The timestamps of one inference, and how many samples a backend needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class SamplingConfig:
    """A backend's sample duration and round counts. A round takes one sample of each engine."""

    sample_ms: float
    min_rounds: int
    max_rounds: int
    final_rounds: int
    repeat_run_count: int  # The maximum run count of the check for intermittent faults.
    has_own_warm_up: bool = False  # Each sample runs in a new process, which warms up itself.


# The keys of the fields of InferenceTimestamps in trtexec's --exportTimes.
TIMESTAMP_KEYS = [
    f"{boundary}{stage}Ms"
    for stage in ("Enq", "H2d", "Compute", "D2h")
    for boundary in ("start", "end")
]


class InferenceTimestamps(NamedTuple):
    """The event times of one inference, in milliseconds since the start of its sample."""

    enqueue_start: float
    enqueue_end: float
    h2d_start: float
    h2d_end: float
    compute_start: float
    compute_end: float
    d2h_start: float
    d2h_end: float

    @classmethod
    def from_compute_interval(cls, start: float, end: float) -> InferenceTimestamps:
        return cls(start, start, start, start, start, end, end, end)

    @property
    def compute_ms(self) -> float:
        return self.compute_end - self.compute_start
