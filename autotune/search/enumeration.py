"""Lazy enumerations of routes, in trtexec's order."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import compress, product

from autotune.space.routes import Route, Space


def iter_combinations(space: Space, knob_names: Collection[str] | None = None) -> Iterator[Route]:
    """Returns all combinations of `knob_names` (default: all), the last knob varying fastest."""
    settings_by_knob = []
    for (name, values), default in zip(space.choices.items(), space.default_route, strict=True):
        if knob_names is None or name in knob_names:
            settings_by_knob.append([f"{name}={value}" for value in values])
        else:
            settings_by_knob.append([default])
    return map(Route, product(*settings_by_knob))


def count_combinations(space: Space, knob_names: Collection[str] | None = None) -> int:
    return math.prod(len(space.choices[name]) for name in knob_names or space.choices)


def iter_non_default_settings(space: Space) -> Iterator[tuple[str, str]]:
    """Yields (knob name, value) for each non-default value, from the last knob to the first."""
    for name, values in reversed(space.variable.items()):
        yield from ((name, value) for value in values if value != space.knobs[name].default)


def iter_single_knob_routes(space: Space) -> Iterator[Route]:
    yield space.default_route
    for name, value in iter_non_default_settings(space):
        yield space.default_route.with_values({name: value})


def count_single_knob_routes(space: Space) -> int:
    return 1 + sum(1 for _ in iter_non_default_settings(space))


def iter_subsets(space: Space, ranked_values: Mapping[str, str]) -> Iterator[Route]:
    """Yields a route for each subset of two or more of `ranked_values`.

    The order is that of a bit mask that counts down, with the first (best) value as its top bit.
    """
    for mask in product((True, False), repeat=len(ranked_values)):
        if sum(mask) > 1:
            values = dict(compress(ranked_values.items(), mask))
            yield space.default_route.with_values(values)


def count_subsets(setting_count: int) -> int:
    return (1 << setting_count) - 1 - setting_count
