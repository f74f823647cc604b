"""The space that is tuned when no expression is given."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from autotune.space.knobs import Knob
from autotune.space.model_knobs import PRECISION
from autotune.space.routes import Space

# Fewer real requests than this cannot show that a lossy knob is safe.
MIN_REQUESTS_FOR_LOSSY_KNOBS = 4


def create_default_space(
    knobs: Mapping[str, Knob], *, skip: Collection[str], lossy: bool, precisions: Sequence[str]
) -> Space:
    """Returns the space of all `knobs` except opt-in knobs and those named in `skip`.

    Lossy knobs are included only if `lossy` is true or `precisions` is not empty.
    """
    choices = {
        name: knob.values or tuple(dict.fromkeys((knob.default, *knob.suggested)))
        for name, knob in knobs.items()
        if name not in skip and not knob.is_opt_in and (lossy or precisions or not knob.lossy)
    }
    if precisions and PRECISION.name in choices:
        choices[PRECISION.name] = (PRECISION.default, *precisions)
    return Space(knobs, {name: values for name, values in choices.items() if len(values) > 1})


def add_precisions(space: Space, precisions: Sequence[str]) -> Space:
    """Returns `space` with `precisions` as choices, unless it already has -model:precision."""
    if not precisions or PRECISION.name in space.choices:
        return space
    precision_choices = {PRECISION.name: (PRECISION.default, *precisions)}
    return Space(space.knobs, {**precision_choices, **space.choices}, space.fixed)
