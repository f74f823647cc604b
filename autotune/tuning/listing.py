"""--dryRun and --helpBuildRoute. Neither needs a GPU, and a dry run seldom needs TensorRT."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.config import TuneConfig
from autotune.errors import TuneError
from autotune.search.factory import describe_search
from autotune.space import backend_knobs as backend
from autotune.space.database import format_database, read_database
from autotune.space.default import add_precisions
from autotune.space.expression import list_knob_names, parse_expression
from autotune.space.knobs import Knob, Stage, get_stage
from autotune.space.registry import get_available_knobs
from autotune.space.routes import Route
from autotune.tuning.events import EventHandler


def list_routes(config: TuneConfig, event_handler: EventHandler) -> tuple[str, Iterator[Route]]:
    if config.expression is None:
        if not config.onnx:
            raise TuneError("Give --dryRun an expression, or --onnx for the default space.")
        from autotune.tuning.job import open_job
        from autotune.tuning.plan import make_plan

        with open_job(config, event_handler) as job:
            space = make_plan(job).space
    else:
        needs_backend = any(
            get_stage(name) is Stage.COMPILER for name in list_knob_names(config.expression)
        )
        _, knobs = _load_knobs(config, event_handler, needs_backend)
        space = add_precisions(parse_expression(config.expression, knobs), config.precisions)
    return describe_search(config.search_name, space)


def format_knob_help(config: TuneConfig, event_handler: EventHandler) -> str:
    version, knobs = _load_knobs(config, event_handler, needs_backend=True)
    return format_database(knobs, version, config.help_knob)


def _load_knobs(
    config: TuneConfig, event_handler: EventHandler, needs_backend: bool
) -> tuple[str, dict[str, Knob]]:
    path = config.knob_database
    if path or not needs_backend or config.backend == "cpu":
        backend_knobs = backend.CPU if config.backend == "cpu" else backend.TENSORRT
        return read_database(path)[0] if path else "unknown", get_available_knobs(
            backend_knobs, config, builds=False
        )
    from autotune.tuning.job import describe_toolchain, open_workers

    with open_workers(config, event_handler) as workers:
        toolchain = describe_toolchain(workers, config)
    return toolchain.tuner_version, get_available_knobs(toolchain.knobs, config)
