"""The ask-and-tell interface that every search implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.space.outcome import Outcome
from autotune.space.routes import Route


@dataclass(frozen=True)
class Effect:
    """The change in log(score) from one setting, or from the interaction of two settings."""

    settings: tuple[str, ...]
    change: float
    standard_error: float


class Search(ABC):
    """Proposes routes. Its caller owns the GPU, the clock and the cache."""

    @abstractmethod
    def ask(self) -> Route | None:
        """Returns a route that was neither asked nor told before, or None if none is ready.

        Several routes may be pending at once. None with no pending route ends the search.
        """

    @abstractmethod
    def tell(self, route: Route, outcome: Outcome) -> None:
        """Records `outcome`. A resumed sweep tells every cached row, in order, before it asks."""

    def estimate_remaining_routes(self) -> int | None:
        """Returns the approximate number of routes not yet told, or None if it is unknown."""
        return None

    def select_candidates(self, ranked_routes: Sequence[Route]) -> list[Route]:
        """Returns the routes for the final benchmark, most promising first.

        `ranked_routes` are the routes that passed, best score first.
        """
        return list(ranked_routes)

    def estimate_effects(self, winner: Route) -> list[Effect]:
        """Returns the estimated effects. Among a knob's values, the one in `winner` is reported."""
        return []
