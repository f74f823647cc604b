"""The knobs that are available for a configuration."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from autotune.config import TuneConfig
from autotune.errors import TuneError
from autotune.space import model_knobs
from autotune.space.database import read_database
from autotune.space.knobs import Knob, Stage


def get_available_knobs(
    backend_knobs: Iterable[Knob], config: TuneConfig, *, builds: bool = True
) -> dict[str, Knob]:
    """Returns the model knobs and `backend_knobs` by name, with `config.presets` as defaults.

    The knobs of --knobDatabase are added if `builds` is false or for --dryRun. Otherwise, the
    backend must have all of them.
    """
    knobs = {knob.name: knob for knob in (*model_knobs.KNOBS, *backend_knobs)}
    if path := config.knob_database:
        database_knobs = read_database(path)[1]
        if not builds or config.dry_run:
            knobs |= {knob.name: knob for knob in database_knobs}
        elif unknown_names := [knob.name for knob in database_knobs if knob.name not in knobs]:
            has_compiler_knobs = any(knob.stage is Stage.COMPILER for knob in knobs.values())
            raise TuneError(
                f"--knobDatabase has {unknown_names[0]}, and this library does not. "
                + (
                    "Save it again."
                    if has_compiler_knobs
                    else "Compiler knobs need data-centre TensorRT 11.1 or later."
                )
            )
    for name, value in config.presets.items():
        if name in knobs:
            knobs[name] = replace(knobs[name], default=knobs[name].normalize_value(value))
    return knobs
