"""The parameters of a model transformation. Importing this loads no heavy library."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from autotune.model.workload import Profile


class TransformRequest(NamedTuple):
    model: Path
    settings: Mapping[str, str]  # Only the settings that differ from the library's defaults.
    ranges: Path | None = None  # The file from `write_value_ranges`.
    unit_axes: int = (
        0  # The number of dynamic axes that can be 1 at once, if -model:pad_rows applies.
    )
    profiles: tuple[Profile, ...] = ()
    fp32_kinds: frozenset[str] = frozenset()  # The kinds of node that stay in FP32.
