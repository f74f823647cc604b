"""trtexec's searches: fast, full, mixed and mixed-fast."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice
from statistics import median

from autotune.errors import Status
from autotune.search import enumeration
from autotune.search.base import Search
from autotune.space.outcome import Outcome
from autotune.space.routes import Key, Route, Space

# The maximum number of knobs that phase two combines. A positive knob is one that gained alone.
MAX_POSITIVE_KNOBS = {"mixed": 10, "mixed-fast": 7}
_MIN_GAIN = 0.005
# With at least this many routes, most have no effect, so their spread estimates the build noise.
_MIN_NOISE_SAMPLES = 12
_MAX_BUILD_NOISE = 0.01


class EnumerationSearch(Search):
    """Proposes `routes` in order, skipping those already asked or told."""

    def __init__(self, space: Space, routes: Iterator[Route], route_count: int) -> None:
        self._space, self._routes, self._route_count = space, routes, route_count
        self._asked_keys: set[Key] = set()
        self._outcomes: dict[Key, Outcome] = {}

    def ask(self) -> Route | None:
        for route in self._routes:
            key = self._space.get_key(route)
            if key not in self._outcomes and key not in self._asked_keys:
                self._asked_keys.add(key)
                return route
        return None

    def tell(self, route: Route, outcome: Outcome) -> None:
        self._outcomes[self._space.get_key(route)] = outcome

    def estimate_remaining_routes(self) -> int:
        return max(self._route_count - len(self._outcomes), 0)


class MixedSearch(EnumerationSearch):
    """Phase one varies one knob at a time. Phase two combines the knobs that gained."""

    def __init__(self, space: Space, name: str) -> None:
        super().__init__(
            space,
            enumeration.iter_single_knob_routes(space),
            enumeration.count_single_knob_routes(space),
        )
        self._name = name
        self._is_phase_two = False

    def ask(self) -> Route | None:
        route = super().ask()
        if route is not None or self._is_phase_two or self._asked_keys - self._outcomes.keys():
            return route
        self._is_phase_two = True
        best_values = dict(
            islice(self._find_positive_knobs().items(), MAX_POSITIVE_KNOBS[self._name])
        )
        if self._name == "mixed-fast":
            self._routes = enumeration.iter_subsets(self._space, best_values)
            self._route_count += enumeration.count_subsets(len(best_values))
        elif len(best_values) > 1:
            self._routes = enumeration.iter_combinations(self._space, best_values)
            self._route_count += (
                enumeration.count_combinations(self._space, best_values) - 1 - len(best_values)
            )
        return super().ask()

    def _find_positive_knobs(self) -> dict[str, str]:
        """Returns each knob's fastest passing value whose gain exceeds the noise, best first."""
        space = self._space
        baseline = self._outcomes[space.get_key(space.default_route)]
        if baseline.score is None:
            return {}
        effects = []
        for name, value in enumeration.iter_non_default_settings(space):
            outcome = self._outcomes[space.get_key(space.default_route.with_values({name: value}))]
            engine_differs = outcome.engine is None or outcome.engine != baseline.engine
            if outcome.status is Status.OK and outcome.score:
                change = math.log(outcome.score / baseline.score)
                can_have_effect = engine_differs or name.startswith("-runtime:")
                effects.append((change * can_have_effect, name, value, outcome.noise))
        center, build_noise = _estimate_build_noise([change for change, *_ in effects])
        knob_order = list(space.choices)
        effects.sort(key=lambda effect: (effect[0], knob_order.index(effect[1]), effect[2]))
        best_values: dict[str, str] = {}
        for change, name, value, noise in effects:
            standard_error = max(math.hypot(noise, baseline.noise), build_noise)
            if center - change > max(_MIN_GAIN, 2.5 * standard_error):
                best_values.setdefault(name, value)
        return best_values


def _estimate_build_noise(changes: list[float]) -> tuple[float, float]:
    """Returns the median and scaled MAD of `changes`, clamped: the log ratio of a no-op route."""
    if len(changes) < _MIN_NOISE_SAMPLES:
        return 0.0, 0.0
    center = median(changes)
    spread = 1.48 * median(abs(change - center) for change in changes)
    return min(max(center, -2 * _MAX_BUILD_NOISE), 0), min(spread, _MAX_BUILD_NOISE)
