"""The result of checking an engine's outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class AccuracyResult:
    # Output name to its worst loss over all requests. Always finite, so that JSON can hold it.
    losses: Mapping[str, float]
    # The worst metric over its limit, leaving out held-back requests. Finite; 1 or more fails.
    excess: float
    # Why the engine fails: the output, metric, value, limit, request and element. Empty if not.
    failure: str = ""
    # Figures to report beside the losses, such as "logits top-1 agreement".
    extras: Mapping[str, float] = field(default_factory=dict)
    # The flags under which a failing engine would pass. Empty if no flag would accept it.
    accepting_flags: tuple[str, ...] = ()
    run_count: int = 0  # The number of inferences whose outputs were checked.

    def merge_recheck(self, later: AccuracyResult, circumstance: str) -> AccuracyResult:
        """Adds a later check of requests that this one covers.

        An engine that fails only then is faulty, so no flag is offered to accept it.
        `circumstance` completes the message of that failure.
        """
        losses = {name: max(x, later.losses.get(name, 0)) for name, x in self.losses.items()}
        failure = self.failure or (later.failure and f"{later.failure}, {circumstance}")
        run_count = self.run_count + later.run_count
        return replace(self, losses=losses, failure=failure, run_count=run_count)
