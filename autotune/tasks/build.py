"""The tasks that make files: an engine, or the model behind one."""

from __future__ import annotations

import os
import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from autotune.digest import compute_sha256
from autotune.model.transform_request import TransformRequest
from autotune.model.workload import Workload
from autotune.space.backend_knobs import HOT_SHAPES
from autotune.space.knobs import Stage
from autotune.space.model_knobs import PAD_ROWS, SOURCE
from autotune.space.rewrite_knobs import CONSTANT_FOLDING, REWRITES
from autotune.space.routes import Route
from autotune.tasks.context import TaskContext

if TYPE_CHECKING:
    from autotune.model.pipeline import Conversion


class BuildResult(NamedTuple):
    path: Path
    sha256: str
    size: int
    seconds: float
    fp32_nodes: tuple[int, ...] = ()


def build_engine(
    context: TaskContext, device: int, transform_request: TransformRequest
) -> BuildResult:
    start = time.monotonic()
    model, conversion = _transform_model(transform_request)
    workload, engine = context.workload, Path("engine").resolve()
    is_hot = transform_request.settings.get(HOT_SHAPES.name) == "on"
    profiles = workload.get_profiles_with_hot_shapes() if is_hot else workload.profiles
    # A build shares its GPU only when --jobs puts several workers on it.
    with context.lock_gpu(device, exclusive=False) if context.builds_use_gpu else nullcontext():
        context.create_backend(device).build_engine(
            model, transform_request.settings, profiles, engine
        )
    kept = engine.replace(context.scratch / f"{os.getpid()}-{time.monotonic_ns()}.plan")
    return BuildResult(
        kept,
        compute_sha256([kept]),
        kept.stat().st_size,
        time.monotonic() - start,
        conversion.fp32_nodes,
    )


def save_model(transform_request: TransformRequest, destination: Path) -> None:
    from autotune.model import files

    files.copy_model(_transform_model(transform_request)[0], destination)


def list_converted_kinds(transform_request: TransformRequest) -> tuple[str, ...]:
    """Returns the kinds of node that the request converts to its lower precision."""
    from autotune.model.pipeline import load_annotated, transform_model

    return transform_model(
        load_annotated(transform_request.model, transform_request.profiles), transform_request
    )[1].converted_kinds


def verify_rewrites(
    workload: Workload, transform_request: TransformRequest, thread_count: int
) -> str | None:
    """Returns how the exact rewrites of the request change the model, or "" if they do not.

    Returns None if ONNX Runtime cannot run the source, so that nothing can be compared.
    """
    from autotune.accuracy.equivalence import find_difference
    from autotune.accuracy.reference_model import UnsupportedModelError

    rewrites = [
        knob for knob in REWRITES if transform_request.settings.get(knob.name, "off") != "off"
    ]
    settings = {
        knob.name: transform_request.settings[knob.name] for knob in rewrites if not knob.lossy
    }
    settings |= {CONSTANT_FOLDING.name: "on"} if rewrites else {}
    rewritten, _ = _transform_model(transform_request._replace(settings=settings))
    if rewritten == transform_request.model:
        return ""
    try:
        return find_difference(
            workload, transform_request.model, rewritten, Path.cwd(), thread_count
        )
    except UnsupportedModelError:
        return None


def _transform_model(transform_request: TransformRequest) -> tuple[Path, Conversion]:
    from autotune.model.pipeline import Conversion, needs_padding, write_transformed_model

    changes = Route.from_values(transform_request.settings).select_stages(
        Stage.MODEL
    ).values.keys() - {
        SOURCE.name,
        PAD_ROWS.name,
    }
    if not changes and not (transform_request.unit_axes and needs_padding(transform_request)):
        return transform_request.model, Conversion()
    path = Path("model.onnx").resolve()
    return path, write_transformed_model(transform_request, path)
