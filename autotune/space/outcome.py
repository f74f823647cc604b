"""The result of evaluating a route, as a search sees it."""

from typing import NamedTuple

from autotune.errors import Status


class Outcome(NamedTuple):
    status: Status
    # Lower is better. Present whenever the engine ran, even with wrong outputs.
    score: float | None = None
    # The standard error of log(score) within this measurement. It excludes build variance.
    noise: float = 0.0
    # The maximum ratio of accuracy loss to its limit, excluding held-out requests. Above 1 fails.
    excess: float | None = None
    # Equal for routes whose engines are byte-identical.
    engine: str | None = None
