"""One build or one run, with no tuning: what trtexec does without its tuner."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from autotune.accuracy.references import References
from autotune.benchmark.limits import find_exceeded_limit
from autotune.config import TuneConfig
from autotune.errors import RouteError, TuneError
from autotune.execution.executor import Priority
from autotune.flags.outputs import check_outputs
from autotune.space.expression import parse_route
from autotune.space.model_knobs import PRECISION, get_noise_factor
from autotune.space.routes import Route, Space
from autotune.store.atomic import write_json
from autotune.store.engine_store import EngineStore
from autotune.tasks import benchmark as benchmark_tasks
from autotune.tasks import build as build_tasks
from autotune.tasks import setup as setup_tasks
from autotune.tasks.benchmark import EngineSpec, Measurement
from autotune.tuning.build_cache import BuildCache
from autotune.tuning.events import EventHandler
from autotune.tuning.final_check import run_final_check
from autotune.tuning.job import Job, open_job, run_required_task
from autotune.tuning.plan import list_model_files, make_plan
from autotune.tuning.stage_runner import StageRunner

_VERSION_BYTES = slice(24, 28)


class RunResult(NamedTuple):
    measurement: Measurement | None  # None when the engine was not run.
    failure: str = ""


def run_once(config: TuneConfig, event_handler: EventHandler) -> RunResult:
    if not (config.onnx or config.load_engine):
        raise TuneError("Give a model with --onnx=FILE, or an engine with --loadEngine=FILE.")
    if config.load_engine and not config.load_engine.is_file():
        raise TuneError(f"--loadEngine names {config.load_engine}, which is not a file.")
    check_outputs(config)
    with open_job(config, event_handler) as job:
        return run_job(job)


def run_job(job: Job) -> RunResult:
    """Builds or loads the one engine of `job`, and checks and times it."""
    config = job.config
    job.log_message(f"{job.toolchain.edition} {job.toolchain.version}")
    try:
        if config.load_engine:
            check_outputs(config, inputs=list_model_files(job))
            spec = EngineSpec(config.load_engine, config.presets)
            return measure_engine(job, spec, compute_model_references(job))
        return _build_and_run(job)
    except RouteError as error:
        raise TuneError(f"{error.message[:1].upper()}{error.message[1:]}") from None


def read_plan_version(engine: Path) -> str:
    try:
        with engine.open("rb") as file:
            version = file.read(_VERSION_BYTES.stop)[_VERSION_BYTES]
    except OSError as error:
        raise TuneError(f"Cannot read {engine}: {error.strerror}.") from None
    if len(version) < 4:
        raise TuneError(f"{engine} is too short to be an engine.")
    return ".".join(map(str, version))


def _build_and_run(job: Job) -> RunResult:
    config = job.config
    route = parse_route(config.set_route or "", job.knobs)
    if config.precisions and PRECISION.name not in route.values:
        route = route.with_values({PRECISION.name: config.precisions[0]})
    choices = {name: (value,) for name, value in route.values.items()}
    plan = make_plan(job, Space(job.knobs, choices, frozenset(choices)))
    check_outputs(config, inputs=list_model_files(job, plan))
    build_cache = BuildCache(job, plan, EngineStore(job.workers.scratch / "engines"))
    return _run_route(job, build_cache, route, compute_model_references(job))


def _run_route(
    job: Job, build_cache: BuildCache, route: Route, references: References | None
) -> RunResult:
    config = job.config
    with build_cache.acquire_engine(route) as cached_engine:
        details = cached_engine.details
        job.log_message(f"Built in {details['build_s']:.1f} s: {details['engine_bytes']} bytes")
        if difference := build_cache.verify_rewrites(route):
            return RunResult(None, difference)
        transform_request = build_cache.create_transform_request(route)
        engine = build_cache.engine_store.get_path(cached_engine.sha256)
        spec = EngineSpec(
            engine,
            transform_request.settings,
            noise_factor=get_noise_factor(transform_request.settings),
        )
        try:
            result = measure_engine(job, spec, references)
        except RouteError as error:
            if not build_cache.diagnose_run_failure(route, cached_engine, error):
                raise
            return _run_route(job, build_cache, route, references)
        if not result.failure and (path := config.outputs.save_onnx):
            run_required_task(
                job.workers, "save the model", build_tasks.save_model, transform_request, path
            )
        if not result.failure and (path := config.outputs.save_engine):
            build_cache.engine_store.export_engine(cached_engine.sha256, path)
            job.log_message(f"Saved {path}, for {job.toolchain.edition} {job.toolchain.version}")
    return result


def measure_engine(job: Job, spec: EngineSpec, references: References | None) -> RunResult:
    """`references` come from `compute_model_references`."""
    if job.config.skip_inference:
        return RunResult(None)
    if not references and any(request.expected for request in job.workload.requests):
        references = StageRunner(job).run_task(
            Priority.HIGH, setup_tasks.compute_engine_references, spec, None
        )
    for note in (
        references.notes if references else ["The outputs are not checked: there is no reference."]
    ):
        job.log_message(note)
    measurement = StageRunner(job).run_task(
        Priority.HIGH, benchmark_tasks.measure_engine, spec, None, references, None, True
    )
    verdict, timing = measurement.verdict, measurement.timing
    if verdict and references and not verdict.failure:
        verdict = run_final_check(job, StageRunner(job), spec, references)
        measurement = replace(measurement, verdict=verdict)
    if path := job.config.outputs.tuning_result_file:
        losses, has_failed = (verdict.losses, bool(verdict.failure)) if verdict else ({}, False)
        write_json(
            path, {"accuracy_failed": has_failed, "accuracy_loss": losses, "gpu_time_ms": timing.ms}
        )
    size = spec.engine.stat().st_size
    limit = find_exceeded_limit(
        job.config.objective, timing.latency_ms, measurement.device_memory, size
    )
    return RunResult(measurement, (verdict and verdict.failure) or limit)


def compute_model_references(job: Job) -> References | None:
    """Returns None if nothing is run, or if there is no model that ONNX Runtime can run."""
    if job.config.skip_inference or not job.workload.model_files:
        return None
    references = job.compute_references()
    if isinstance(references, References):
        return references
    job.log_message(f"ONNX Runtime cannot run the model: {references}")
    return None
