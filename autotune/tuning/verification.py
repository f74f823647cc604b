"""--verifyEngine: compares a shipped engine's speed and accuracy with its winner file."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from autotune.benchmark.statistics import estimate_speedup
from autotune.config import TuneConfig
from autotune.digest import compute_sha256
from autotune.errors import RouteError, TuneError
from autotune.execution.executor import Priority
from autotune.manifest import EngineManifest
from autotune.space.model_knobs import get_noise_factor
from autotune.space.routes import Route, Space
from autotune.store.atomic import write_json
from autotune.store.engine_store import EngineStore
from autotune.store.identity import DIGEST_NAMES
from autotune.store.paths import SweepFiles
from autotune.tasks import benchmark as benchmark_tasks
from autotune.tasks.benchmark import EngineSpec
from autotune.tuning.build_cache import BuildCache
from autotune.tuning.events import EventHandler
from autotune.tuning.job import Job, open_job
from autotune.tuning.plan import make_plan
from autotune.tuning.record import SweepRecord
from autotune.tuning.resume import compute_digests, read_recorded_config
from autotune.tuning.single_run import compute_model_references, measure_engine
from autotune.tuning.stage_runner import StageRunner

# A loss may grow by this factor, or up to this value, before it counts.
_MAX_LOSS_FACTOR = 2
_NEGLIGIBLE_LOSS = 1e-6


def verify(record: SweepRecord, current: TuneConfig, event_handler: EventHandler) -> str:
    """Returns a summary of what was found. Raises TuneError on a regression."""
    report: dict[str, Any] = {"passed": False, "error_message": ""}
    if path := current.outputs.verify_result_file:
        record.check_destination("--verifyResultFile", path)
    try:
        summary = _verify_engine(record, current, event_handler, report)
        report["passed"] = True
        return summary
    except TuneError as error:
        report["error_message"] = str(error)
        raise
    finally:
        if path:
            write_json(path, report)


def _verify_engine(
    record: SweepRecord, current: TuneConfig, event_handler: EventHandler, report: dict[str, Any]
) -> str:
    """Adds each figure to `report` as it is measured."""
    winner, engine = record.winner, current.verify_engine
    assert engine is not None
    if winner is None:
        raise TuneError(f"{record.cache.path} has no winner to verify against.")
    if not engine.is_file():
        raise TuneError(f"--verifyEngine names {engine}, which is not a file.")
    sha256 = report["engine_sha256"] = compute_sha256([engine])
    if sha256 != winner["engine_sha256"]:
        raise TuneError(
            f"{engine} is not the winner: its SHA-256 is {sha256}, not {winner['engine_sha256']}."
        )
    with open_job(_get_options(record, current), event_handler) as job:
        _require_same_job(job, record, winner)
        settings = {**job.config.presets, **Route((winner["build_route"] or "").split()).values}
        spec = EngineSpec(engine, settings, noise_factor=get_noise_factor(settings))
        try:
            _verify_accuracy(job, spec, winner, report)
            timing = _verify_speed(job, spec, record, current.verify_threshold, report)
        except RouteError as error:
            raise TuneError(f"Regression: {error}") from None
    return f"Verified: correct outputs in {report['checked_runs']} runs; {timing}."


def _get_options(record: SweepRecord, current: TuneConfig) -> TuneConfig:
    """Returns the sweep's configuration with the changes of `current`, and without its outputs."""
    config = read_recorded_config(record.cache, current, is_resuming=False)
    return replace(config, timeout_s=None, max_builds=None)


def _require_same_job(job: Job, record: SweepRecord, winner: EngineManifest) -> None:
    if (gpu := job.environment["gpu"]) != winner["environment"]["gpu"]:
        raise TuneError(
            f"The winner was timed on {winner['environment']['gpu']}, but this is {gpu}."
        )
    recorded = record.cache.header["digests"]
    for key, actual in compute_digests(job).items():
        if key in DIGEST_NAMES and actual != recorded[key]:
            raise TuneError(
                f"The engine was not checked against {DIGEST_NAMES[key]} as it is now: its SHA-256 "
                f"is {actual}, and the winner's is {recorded[key]}."
            )


def _verify_accuracy(
    job: Job, spec: EngineSpec, winner: EngineManifest, report: dict[str, Any]
) -> None:
    measurement, failure = measure_engine(job, spec, compute_model_references(job))
    assert measurement is not None
    accuracy = measurement.verdict
    report["gpu_time_ms"] = measurement.timing.ms
    report["accuracy_loss"] = accuracy.losses if accuracy else {}
    report["checked_runs"] = accuracy.run_count if accuracy else 0
    if failure:
        raise TuneError(f"Regression: {failure}")
    # A loss under another accuracy rule is another quantity.
    if winner.get("digests", {}).get("accuracy_rule") == job.workload.digests["accuracy_rule"]:
        for name, loss in report["accuracy_loss"].items():
            recorded = winner["accuracy_loss"].get(name, 0)
            if loss > max(_MAX_LOSS_FACTOR * recorded, _NEGLIGIBLE_LOSS):
                raise TuneError(
                    f"Regression: the loss of {name} is {loss:.3g}, and it was {recorded:.3g}."
                )


def _verify_speed(
    job: Job, spec: EngineSpec, record: SweepRecord, threshold: float, report: dict[str, Any]
) -> str:
    """Times the engine in rounds with the default engine, and compares the speed-up."""
    assert record.winner is not None
    winner = record.winner
    recorded = (winner["with_loader"] or winner)["speedup"]
    control_sha256 = winner["race"]["entrants"][0]["engine_sha256"]
    if recorded is None or (
        control_sha256 == winner["engine_sha256"] and not winner["with_loader"]
    ):
        return f"{report['gpu_time_ms']:.4g} ms, with no other engine to compare it with"
    control = EngineSpec(_get_control_engine(job, record, control_sha256), job.config.presets)
    before, after = (
        StageRunner(job)
        .run_task(Priority.HIGH, benchmark_tasks.benchmark_engines, [control, spec], math.inf)
        .samples
    )
    gain = estimate_speedup(before.scores, after.scores)
    report |= {
        "gpu_time_ms": median(after.ms),
        "control_gpu_time_ms": median(before.ms),
        "speedup": gain.value,
        "speedup_interval": [gain.low, gain.high],
        "recorded_speedup": recorded,
        "threshold": threshold,
    }
    summary = (
        f"{median(after.ms):.4g} ms, {gain.value:.3f}× as fast as the default engine, and the "
        f"winner file has {recorded:.3f}×"
    )
    if gain.high * (1 + threshold) < recorded:
        raise TuneError(f"Regression: {summary}. --verifyThreshold allows {threshold:.0%} less.")
    return summary


def _get_control_engine(job: Job, record: SweepRecord, sha256: str) -> Path:
    """Returns the sweep's default engine, or a new build if its state directory lacks that."""
    path = SweepFiles(record.cache.path).get_engine_path(sha256)
    if path.is_file() and compute_sha256([path]) == sha256:
        return path
    job.log_message("The sweep's default engine is gone, so it is built again as the control.")
    engine_store = EngineStore(job.workers.scratch / "engines")
    with BuildCache(job, make_plan(job, Space(job.knobs, {})), engine_store).acquire_engine(
        Route()
    ) as cached_engine:
        return engine_store.get_path(cached_engine.sha256)
