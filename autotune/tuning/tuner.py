"""A sweep from start to finish. Both front ends call this."""

from __future__ import annotations

import glob
import math
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from autotune.config import TuneConfig
from autotune.errors import MachineError, TuneError
from autotune.flags.outputs import check_outputs
from autotune.flags.rules import check_combination
from autotune.runtime.editions import require_triton_edition
from autotune.store.cache import Cache, disable_gc
from autotune.store.engine_store import EngineStore
from autotune.store.identity import is_state_of
from autotune.store.paths import SweepFiles, UsedPath, read_json
from autotune.store.rows import Row
from autotune.tuning import selection
from autotune.tuning.build_cache import BuildCache
from autotune.tuning.evaluator import TrialEvaluator
from autotune.tuning.events import EventHandler
from autotune.tuning.export import export_artifacts, find_valid_manifest
from autotune.tuning.job import Job, open_job
from autotune.tuning.manifest_creation import create_manifest
from autotune.tuning.plan import describe_plan, list_model_files, make_plan
from autotune.tuning.production_engine import stage_production_engine
from autotune.tuning.record import SweepRecord
from autotune.tuning.resume import open_cache, read_recorded_config
from autotune.tuning.search_loop import evaluate_routes
from autotune.tuning.sweep import Sweep


def tune(config: TuneConfig, event_handler: EventHandler) -> SweepRecord:
    started = time.monotonic()
    if config.cache is None:
        if config.resume:
            raise TuneError("--continue needs a cache, and --tuningCacheFile is empty.")
        _validate_config(config, None)
        with open_job(config, event_handler) as job:
            return run_sweep(job, SweepFiles(job.workers.scratch / "sweep.json"), None)
    try:
        return _tune_with_cache(config, event_handler, SweepFiles(config.cache), started)
    except MachineError as error:
        raise TuneError(f"{error} Once that is fixed, resume with --continue.") from None


def _tune_with_cache(
    config: TuneConfig, event_handler: EventHandler, files: SweepFiles, started: float
) -> SweepRecord:
    check_outputs(config, [UsedPath("--tuningCacheFile", files.cache)])
    with files.acquire_lock():
        config, is_resuming = load_recorded_config(config)
        _validate_config(config, files)
        for leftover in files.cache.parent.glob(f".{glob.escape(files.cache.stem)}.scratch-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with ThreadPoolExecutor() as pool:  # A long cache is read while the workers start.
            resumed = pool.submit(Cache.from_file, files.cache) if is_resuming else None
            with open_job(config, event_handler, files.cache, started) as job:
                return run_sweep(job, files, resumed.result() if resumed else None)


def load_recorded_config(config: TuneConfig) -> tuple[TuneConfig, bool]:
    """Returns the configuration under --continue, and whether there is a sweep to resume."""
    if not config.resume:
        return config, False
    if config.cache and (config.cache.exists() or not config.onnx):
        return read_recorded_config(Cache.from_file(config.cache, header_only=True), config), True
    check_combination(config)  # This is the whole command of a sweep that has not started.
    return config, False


def _validate_config(config: TuneConfig, files: SweepFiles | None) -> None:
    if not config.onnx:
        raise TuneError("Give the model to tune with --onnx=FILE, or see --help.")
    if config.is_single_run:
        raise TuneError("--continue resumes a sweep, but this command is a single run.")
    if (engine := config.baseline_engine) and not Path(engine).is_file():
        raise TuneError(f"--baselineEngine names {engine}, which is not a file.")
    check_outputs(config, files.list_paths() if files else [])


def run_sweep(job: Job, files: SweepFiles, resumed: Cache | None) -> SweepRecord:
    if job.config.outputs.export_triton:
        require_triton_edition(job.toolchain.edition)
    plan = make_plan(job)
    check_outputs(job.config, files.list_paths(), list_model_files(job, plan))
    production_engine = job.config.baseline_engine
    production_engine = production_engine and stage_production_engine(
        production_engine, job.workers.scratch
    )
    cache = open_cache(job, plan, files, resumed)
    job.log_message(f"{job.toolchain.edition} {job.toolchain.version} on {job.environment['gpu']}")
    for line in describe_plan(job, plan):
        job.log_message(line)

    state = read_json(files.baseline)
    if not is_state_of(state, cache):
        # Its engines may be of another model. The scores of a 0.4.2 cache still need its scale.
        state = {} if "sweep_id" in state else {"scale": state.get("scale")}
    known_rows = [*cache.rows, *map(Row.from_json, state.get("rows", ()))]
    with disable_gc():
        build_cache = BuildCache(
            job, plan, EngineStore(files.state / "engines", job.executor.remote_store), known_rows
        )
        sweep = Sweep(
            TrialEvaluator(job, plan, build_cache, state.get("scale")),
            cache,
            files,
            production_engine,
        )
    stop_reason = evaluate_routes(sweep)

    job.workers.deadline = (
        math.inf
    )  # The final benchmark keeps to the deadline by running fewer rounds.
    winner = find_valid_manifest(sweep, files) or create_manifest(
        sweep, selection.select_winner(sweep), stop_reason
    )
    return export_artifacts(sweep, files, winner)
