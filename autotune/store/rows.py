"""A row of the cache: the result of one route."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autotune.errors import Status
from autotune.space.outcome import Outcome
from autotune.space.routes import Route

_STATUSES = {status.value: status for status in Status}
_OPTIONAL_NUMBER_TYPES = (float, int, type(None))


@dataclass(slots=True)
class Row:
    route: Route
    status: Status
    error: str = ""
    iter: int = 0
    ms: float | None = None
    # What the objective minimises, scaled to the baseline's first measurement in this sweep.
    score: float | None = None
    noise: float = 0.0
    losses: Mapping[str, float] | None = None
    excess: float | None = None
    engine: str | None = None
    # Informational fields that no decision depends on. cache/schema.json lists them.
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.status is Status.OK

    @property
    def is_imported(self) -> bool:
        """Whether trtexec wrote the row. Its time is used only to select finalists."""
        return "imported" in self.details

    @property
    def rank(self) -> float:
        """The sort key: lower is better, and a row without a score is last."""
        return self.score or math.inf

    @property
    def max_loss(self) -> float:
        return max((loss or 0 for loss in (self.losses or {}).values()), default=0)

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.status, self.score, self.noise, self.excess, self.engine)

    def to_json(self) -> dict[str, Any]:
        return {
            "iter": self.iter,
            "build_route": str(self.route),
            "crash": self.ms is None,
            "error_message": self.error,
            "accuracy_loss": self.losses or None,
            "gpu_time": self.ms,
            "gpu_time_ms": self.ms,
            "accuracy_failed": self.status is Status.WRONG_OUTPUTS,
            "status": self.status.value,
            "score": self.score,
            "noise": self.noise,
            "accuracy_excess": self.excess,
            "engine_sha256": self.engine,
            "details": self.details,
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Row:
        """Parses our format or trtexec's. Malformed input may raise any type of exception."""
        if "status" not in entry:
            entry = _convert_trtexec_entry(entry)
        row = cls(
            Route(entry["build_route"].split()),
            _STATUSES[entry["status"]],
            entry["error_message"],
            entry["iter"],
            entry["gpu_time"],
            entry.get("score", entry["gpu_time"]),
            entry.get("noise", 0.0),
            entry["accuracy_loss"],
            entry.get("accuracy_excess"),
            entry.get("engine_sha256"),
            entry.get("details", {}),
        )
        _validate_row(row)
        return row


def _validate_row(row: Row) -> None:
    """Raises ValueError, with the JSON key, for the first field of the wrong type or range."""
    if type(row.iter) is not int:
        raise _make_field_error("iter", "an integer", row.iter)
    if type(row.error) is not str:
        raise _make_field_error("error_message", "a string", row.error)
    if type(row.details) is not dict:
        raise _make_field_error("details", "an object", row.details)
    if type(row.excess) not in _OPTIONAL_NUMBER_TYPES:
        raise _make_field_error("accuracy_excess", "a number or null", row.excess)
    if not row.noise >= 0:  # Also rejects NaN.
        raise _make_field_error("noise", "at least 0", row.noise)
    if row.engine is not None and not row.engine.isalnum():
        raise _make_field_error("engine_sha256", "alphanumeric", row.engine)
    for loss in (row.losses or {}).values():
        if type(loss) not in _OPTIONAL_NUMBER_TYPES:
            raise _make_field_error("each accuracy_loss", "a number or null", loss)
    for key, value in (("gpu_time", row.ms), ("score", row.score)):
        if row.passed if value is None else not 0 < value < math.inf:
            raise _make_field_error(key, "positive and finite, or null in a failed row", value)


def _make_field_error(key: str, expected: str, actual: object) -> ValueError:
    return ValueError(f"{key} must be {expected}; got {actual!r:.80}")


def _convert_trtexec_entry(entry: dict[str, Any]) -> dict[str, Any]:
    ms = entry["gpu_time"]
    if entry["crash"] or ms is None or not 0 < ms < math.inf:
        ms, status = None, Status.CRASH
    else:
        status = Status.WRONG_OUTPUTS if entry["error_message"] else Status.OK
    error = entry["error_message"] or ("" if ms else "trtexec recorded no time")
    normalized_fields = {"gpu_time": ms, "status": status.value, "error_message": error}
    return {"accuracy_loss": None} | entry | normalized_fields | {"details": {"imported": True}}
