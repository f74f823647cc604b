"""The events that a job sends to the display, or to the API's `progress` callback."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotune.store.rows import Row


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Progress:
    done: int
    running: int
    remaining: int | None  # Including those running. None when the search cannot say.
    seconds_left: float | None
    row: Row | None  # The route that has just finished.
    best: Row | None
    baseline_score: float | None


type EventHandler = Callable[[Note | Progress], None]
