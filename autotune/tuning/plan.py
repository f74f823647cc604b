"""Determines the search space and the model variants of a job, and describes them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import TuneError
from autotune.model.analysis import ModelAnalysis, analyze_model
from autotune.space import model_knobs as model
from autotune.space.backend_knobs import HOT_SHAPES
from autotune.space.default import (
    MIN_REQUESTS_FOR_LOSSY_KNOBS,
    add_precisions,
    create_default_space,
)
from autotune.space.expression import parse_expression
from autotune.space.knobs import Stage
from autotune.space.nodes import parse_nodes
from autotune.space.routes import Space
from autotune.store.paths import UsedPath
from autotune.tasks import setup as setup_tasks
from autotune.tuning.job import Job, run_required_task


@dataclass(frozen=True)
class Plan:
    space: Space
    analysis: ModelAnalysis
    variants: Mapping[str, tuple[Path, ...]]  # The files of each value of -model:source.


def make_plan(job: Job, space: Space | None = None) -> Plan:
    """Returns the plan for `space`, or else for the command's expression or the default space."""
    config, workload = job.config, job.workload
    if space is None and config.expression is not None:
        space = add_precisions(parse_expression(config.expression, job.knobs), config.precisions)
    analysis = ModelAnalysis((), (), ())
    if space is None or any(job.knobs[name].stage is Stage.MODEL for name in space.choices):
        analysis = run_required_task(job.workers, "read the model", analyze_model, workload)
    if space is None:
        absent = {knob.name for knob in model.KNOBS} - set(analysis.knobs)
        lossy = workload.distinct_user_request_count >= MIN_REQUESTS_FOR_LOSSY_KNOBS
        skip = absent | config.presets.keys()
        space = create_default_space(
            job.knobs, skip=skip, lossy=lossy, precisions=config.precisions
        )
    for value in space.choices.get(model.KEEP_FP32.name, ()):
        node_count = len(analysis.node_labels)
        if (
            max(parse_nodes(value), default=-1) >= node_count
            and model.SOURCE.name not in space.choices
        ):
            raise TuneError(
                f"-model:keep_fp32={value}, but the model's nodes are 0 to {node_count - 1}."
            )
    variant_names = [
        v for v in space.choices.get(model.SOURCE.name, ()) if v != model.SOURCE.default
    ]
    paths = [config.directory / name for name in variant_names]
    files = (
        run_required_task(
            job.workers, "read -model:source", setup_tasks.check_variants, workload, paths
        )
        if variant_names
        else {}
    )
    for model_files in (workload.model_files, *files.values()):
        job.executor.register_model(model_files)
    return Plan(
        space,
        analysis,
        {name: files[path] for name, path in zip(variant_names, paths, strict=True)},
    )


def describe_plan(job: Job, plan: Plan) -> Iterator[str]:
    config, workload, space = job.config, job.workload, plan.space
    yield (
        f"Search: {config.search_name}, with {job.executor.size} at once, over "
        f"{str(space) or 'no knobs'}"
    )
    user_request_count = sum(request.is_user_provided for request in workload.requests)
    yield (
        f"Inputs: {f'{user_request_count} of yours' if user_request_count else 'synthetic'}; "
        f"{len(workload.weighted_shapes)} shape(s) timed"
    )
    is_lossy = any(job.knobs[name].lossy for name in space.choices)
    if config.expression is None and not is_lossy and model.PRECISION.name in plan.analysis.knobs:
        yield (
            "FP16 and other lossy knobs are left out. To try them, give "
            f"{MIN_REQUESTS_FOR_LOSSY_KNOBS} or more distinct real requests with "
            "--loadInputs=DIRECTORY, or give --fp16."
        )
    is_dynamic = any(
        bounds.min != bounds.max for profile in workload.profiles for bounds in profile.values()
    )
    if is_dynamic and HOT_SHAPES.name in job.knobs and HOT_SHAPES.name not in space.choices:
        yield (
            f"The shapes are dynamic, so {HOT_SHAPES.name}=[off|on] may gain much, if your "
            "loader picks profiles."
        )
    if not config.outputs.save_engine:
        yield "No --saveEngine is given, so the winning engine stays in the state directory."


def list_model_files(job: Job, plan: Plan | None = None) -> list[UsedPath]:
    """Returns the model and each variant of `plan`, with their external weights."""
    variants = plan.variants.values() if plan else ()
    return [
        *(UsedPath("--onnx or its weights", path) for path in job.workload.model_files),
        *(UsedPath("-model:source or its weights", path) for paths in variants for path in paths),
    ]
