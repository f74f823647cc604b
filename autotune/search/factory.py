"""Creates or describes a search, given its name."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.search import enumeration
from autotune.search.base import Search
from autotune.search.classic import MAX_POSITIVE_KNOBS, EnumerationSearch, MixedSearch
from autotune.space.routes import Route, Space


def create_search(name: str, space: Space, *, seed: int, max_builds: int | None) -> Search:
    if name == "adaptive":
        from autotune.search.adaptive import AdaptiveSearch

        return AdaptiveSearch(space, seed=seed, max_builds=max_builds)
    if name in MAX_POSITIVE_KNOBS:
        return MixedSearch(space, name)
    routes, route_count = _enumerate_routes(name, space)
    return EnumerationSearch(space, routes, route_count)


def describe_search(name: str, space: Space) -> tuple[str, Iterator[Route]]:
    """Returns a description of the search, and the routes that are known before any outcome."""
    if name == "adaptive":
        description = (
            f"The adaptive search starts from this route, and chooses the rest from: {space}"
        )
        return description, iter([space.default_route])
    routes, route_count = _enumerate_routes(name, space)
    description = f"{_format_count(route_count)} build routes would be tried"
    if name in MAX_POSITIVE_KNOBS:
        max_combinations = _format_count(_count_max_combinations(name, space))
        description += f" in phase one, and at most {max_combinations} in phase two"
    return f"{description}:", routes


def _enumerate_routes(name: str, space: Space) -> tuple[Iterator[Route], int]:
    if name == "full":
        return enumeration.iter_combinations(space), enumeration.count_combinations(space)
    return enumeration.iter_single_knob_routes(space), enumeration.count_single_knob_routes(space)


def _count_max_combinations(name: str, space: Space) -> int:
    variable_knobs = dict(enumeration.iter_non_default_settings(space))
    sorted_knobs = sorted(variable_knobs, key=lambda knob: -len(space.choices[knob]))
    largest_knobs = sorted_knobs[: MAX_POSITIVE_KNOBS[name]]
    if name == "mixed-fast":
        return enumeration.count_subsets(len(largest_knobs))
    return enumeration.count_combinations(space, largest_knobs) if len(largest_knobs) > 1 else 0


def _format_count(count: int) -> str:
    """Abbreviates a huge `count`, since str() rejects integers of thousands of digits."""
    return str(count) if count.bit_length() < 4096 else f"about 2^{count.bit_length() - 1}"
