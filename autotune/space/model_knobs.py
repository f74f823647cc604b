"""The `-model:` knobs. Importing this loads no heavy library."""

from __future__ import annotations

from collections.abc import Mapping

from autotune.space.knobs import ON_OFF, Knob
from autotune.space.nodes import NONE, normalize_nodes
from autotune.space.precisions import PRECISIONS, Precision
from autotune.space.rewrite_knobs import REWRITES


def _parse_source_path(text: str) -> str:
    if text.split() != [text]:
        raise ValueError("original, or the path of an ONNX file with no whitespace in it")
    return text


PRECISION = Knob(
    "-model:precision",
    ("source", *PRECISIONS),
    "source",
    "Compute in this precision where the model uses FP32. Inputs and outputs keep their types.",
    lossy=True,
)
KEEP_FP32 = Knob(
    "-model:keep_fp32",
    (),
    NONE,
    "Nodes that -model:precision leaves in FP32, by position in the source model, as in 3,17-21.",
    is_opt_in=True,
    syntax=normalize_nodes,
)
SOURCE = Knob(
    "-model:source",
    (),
    "original",
    "Build this variant of the model, such as a quantised one, and check it against --onnx.",
    is_opt_in=True,
    syntax=_parse_source_path,
)
PAD_ROWS = Knob(
    "-model:pad_rows",
    ON_OFF,
    "on",
    "Avoid a fault of TensorRT-RTX: add a spare row to each product that could have only one.",
    is_opt_in=True,
)

KNOBS: tuple[Knob, ...] = (PRECISION, KEEP_FP32, SOURCE, *REWRITES, PAD_ROWS)


def get_precision(settings: Mapping[str, str]) -> Precision | None:
    """Returns None if `settings` keep the precision of the source model."""
    return PRECISIONS.get(settings.get(PRECISION.name, PRECISION.default))


def get_noise_factor(settings: Mapping[str, str]) -> float:
    """Returns the rounding error that an engine with `settings` may have, relative to FP16's."""
    precision = get_precision(settings)
    return precision.noise_factor if precision else 1
