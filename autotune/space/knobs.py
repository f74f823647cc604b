"""The Knob type: one tunable parameter of rewriting, building or running a model."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from autotune.errors import TuneError, truncate_text

ON_OFF = ("on", "off")


class Stage(Enum):
    """Where a knob takes effect."""

    MODEL = "model"
    BUILDER = "builder"
    COMPILER = "compiler"
    RUNTIME = "runtime"


_STAGES_BY_PREFIX = {
    "-model": Stage.MODEL,
    "-builder": Stage.BUILDER,
    "-cpu": Stage.BUILDER,
    "-runtime": Stage.RUNTIME,
}


def get_stage(name: str) -> Stage:
    """Returns the stage of a knob or of a `-knob=value` setting."""
    prefix, colon, _ = name.partition(":")
    return _STAGES_BY_PREFIX.get(prefix, Stage.COMPILER) if colon else Stage.COMPILER


def normalize_integer(text: str) -> str:
    """Returns the canonical form of an integer."""
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", text):
        raise ValueError("a whole number")
    return str(int(text))


@dataclass(frozen=True)
class Knob:
    """A knob is bounded when it lists its `values`; an open one has a `syntax` instead."""

    name: str
    values: tuple[str, ...]
    default: str
    help: str
    # Changes the arithmetic beyond rounding order at any value but its default.
    lossy: bool = False
    # Changes how the engine is deployed, so it is tuned only when an expression names it.
    is_opt_in: bool = False
    # Canonicalises a value of an open knob, or raises ValueError with the expected syntax.
    syntax: Callable[[str], str] = normalize_integer
    # The values of an open knob that the default space tries.
    suggested: tuple[str, ...] = ()

    @property
    def stage(self) -> Stage:
        return get_stage(self.name)

    def normalize_value(self, value: str) -> str:
        """Returns the canonical form of `value`.

        Raises TuneError for an invalid value, which TensorRT would silently ignore.
        """
        if self.values:
            values_by_lowercase = {allowed.lower(): allowed for allowed in self.values}
            if value in self.values:
                return value
            if value.lower() in values_by_lowercase:
                return values_by_lowercase[value.lower()]
            expected = f"one of {', '.join(self.values)}"
        else:
            try:
                return self.syntax(value)
            except ValueError as error:
                expected = str(error)
        raise TuneError(
            f"Invalid value for knob: {self.name}={truncate_text(value)}. Give {expected}."
        )
