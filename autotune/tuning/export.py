"""Writes the engine, the ONNX model and the winner file, after the final benchmark."""

from __future__ import annotations

from autotune.config import ReportConfig
from autotune.errors import RouteError, TuneError
from autotune.execution.executor import Priority
from autotune.manifest import EngineManifest
from autotune.space.routes import Route
from autotune.store.atomic import write_json
from autotune.store.identity import read_manifest
from autotune.store.paths import SweepFiles
from autotune.tasks import benchmark as benchmark_tasks
from autotune.tasks import build as build_tasks
from autotune.tuning.job import run_required_task
from autotune.tuning.production_engine import require_unchanged
from autotune.tuning.record import SweepRecord
from autotune.tuning.selection import confirm_engine
from autotune.tuning.stage_runner import StageRunner
from autotune.tuning.sweep import Sweep


def find_valid_manifest(sweep: Sweep, files: SweepFiles) -> EngineManifest | None:
    """Returns an earlier invocation's winner, if no row has changed and its engine passes."""
    winner = None if sweep.has_changed else read_manifest(files, sweep.cache)
    if winner is None:
        return None
    if sweep.production_sha256 not in (
        winner.get("baseline_engine_sha256"),
        winner["engine_sha256"],
    ):
        return None
    evaluator, sha256 = sweep.evaluator, winner["engine_sha256"]
    if not evaluator.build_cache.engine_store.pin_engine(sha256):
        return None
    engine_key = evaluator.create_engine_key(Route((winner["build_route"] or "").split()), sha256)
    return None if confirm_engine(sweep, engine_key, None).failure else winner


def export_artifacts(sweep: Sweep, files: SweepFiles, winner: EngineManifest) -> SweepRecord:
    evaluator = sweep.evaluator
    job, engine_store = evaluator.job, evaluator.build_cache.engine_store
    outputs, sha256 = job.config.outputs, winner["engine_sha256"]
    route = Route((winner["build_route"] or "").split())
    written = {}
    if outputs.save_engine:
        require_unchanged(sweep, outputs.save_engine)
    if outputs.save_onnx and winner["baseline_engine_kept"]:
        job.log_message("--saveOnnx is not written: the model behind --baselineEngine is unknown.")
    elif path := outputs.save_onnx:
        run_required_task(
            job.workers,
            "save the model",
            build_tasks.save_model,
            evaluator.build_cache.create_transform_request(route),
            path,
        )
        written["model"] = path
    if path := outputs.save_engine:
        engine_store.export_engine(sha256, path)
    if path or job.config.cache:
        written["engine"] = path or engine_store.get_path(sha256)
    if job.config.cache:
        write_json(files.winner, winner)
        written |= {"winner file": files.winner, "cache": files.cache}
    sweep.evict_unneeded_engines()
    text = ""
    if job.config.reports != ReportConfig():
        spec = evaluator.benchmarker.create_spec(
            evaluator.create_engine_key(route, sha256), use_shared_runtime_cache=False
        )
        try:
            text = (
                StageRunner(job)
                .run_task(
                    Priority.HIGH, benchmark_tasks.measure_engine, spec, None, None, None, True
                )
                .report
            )
        except RouteError as error:
            raise TuneError(f"The winner is saved, but reporting on it failed: {error}.") from None
    return SweepRecord(sweep.cache, winner, written, text, outputs)
