"""Routes, and the space of routes that an expression describes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from autotune.space.knobs import Knob, Stage, get_stage

# A route's identity: its `-knob=value` settings that differ from the defaults.
type Key = frozenset[str]


class Route(tuple[str, ...]):
    """`-knob=value` settings, in the order in which they are printed."""

    __slots__ = ()

    @classmethod
    def from_values(cls, values: Mapping[str, str]) -> Route:
        return cls(f"{knob}={value}" for knob, value in values.items())

    @property
    def values(self) -> dict[str, str]:
        return dict(setting.partition("=")[::2] for setting in self)

    def with_values(self, values: Mapping[str, str]) -> Route:
        return Route.from_values(self.values | dict(values))

    def select_stages(self, *stages: Stage) -> Route:
        return Route(setting for setting in self if get_stage(setting) in stages)

    def __str__(self) -> str:
        return " ".join(self)


def get_build_key(key: Iterable[str]) -> Key:
    """Returns `key` without runtime knobs: routes that differ only in those share a build."""
    return frozenset(setting for setting in key if not setting.startswith("-runtime:"))


@dataclass(frozen=True)
class Space:
    """The knobs of an expression, in its order. A fixed knob has one value, and is a constraint."""

    knobs: Mapping[str, Knob]  # Every available knob, whether or not the expression names it.
    choices: Mapping[str, tuple[str, ...]]
    fixed: frozenset[str] = frozenset()

    @cached_property
    def variable(self) -> dict[str, tuple[str, ...]]:
        return {name: values for name, values in self.choices.items() if name not in self.fixed}

    @cached_property
    def default_route(self) -> Route:
        """The default route: fixed knobs at their value, the rest at their default."""
        return Route.from_values(
            {
                name: values[0] if name in self.fixed else self.knobs[name].default
                for name, values in self.choices.items()
            }
        )

    @cached_property
    def _default_settings(self) -> Key:
        return frozenset(f"{name}={knob.default}" for name, knob in self.knobs.items())

    def get_key(self, route: Iterable[str]) -> Key:
        return frozenset(route) - self._default_settings

    def get_changes(self, route: Route) -> Route:
        """Returns the settings of `route` that differ from the defaults, sorted."""
        return Route(sorted(self.get_key(route)))

    def __str__(self) -> str:
        return " ".join(
            f"{name}={values[0]}" if name in self.fixed else f"{name}=[{'|'.join(values)}]"
            for name, values in self.choices.items()
        )
