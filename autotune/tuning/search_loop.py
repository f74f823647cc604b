"""Asks the search for routes, and evaluates them concurrently."""

from __future__ import annotations

import math
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import count
from pathlib import Path

from autotune.errors import TuneError
from autotune.execution.executor import TaskCancelledError
from autotune.space.model_knobs import PRECISION
from autotune.space.precisions import PRECISIONS
from autotune.space.routes import Route
from autotune.store.rows import Row
from autotune.tuning.build_cache import BuildLimitError
from autotune.tuning.events import Progress
from autotune.tuning.final_check import MAX_LOOP_S
from autotune.tuning.reevaluation import find_outdated_rows, reevaluate_rows
from autotune.tuning.sweep import Sweep

_MAX_FINAL_CANDIDATES = 6
_MAX_THREADS = 4096


def evaluate_routes(sweep: Sweep) -> str:
    """Returns why it stopped: finished, max_builds or time_out."""
    evaluator = sweep.evaluator
    job, space = evaluator.job, evaluator.plan.space
    with ThreadPoolExecutor(_MAX_THREADS) as pool:
        try:
            _reserve_defaults(sweep)
            references = pool.submit(evaluator.benchmarker.get_model_references)
            precisions = map(PRECISIONS.get, space.choices.get(PRECISION.name, ()))
            if any(precision and precision.needs_ranges for precision in precisions):
                pool.submit(evaluator.build_cache.get_ranges, job.workload.model_files[0])
            if job.references_can_fail:
                references.result()
            defaults = pool.submit(sweep.evaluate_defaults)
            if find_outdated_rows(sweep):
                defaults.result()
                reevaluate_rows(sweep)
            return _run_search_loop(sweep, pool, defaults)
        finally:
            job.workers.deadline = 0


def _run_search_loop(sweep: Sweep, pool: ThreadPoolExecutor, defaults: Future[None]) -> str:
    build_cache = sweep.evaluator.build_cache
    used_iterations = {row.iter for row in sweep.cache.rows}
    iterations = (iteration for iteration in count() if iteration not in used_iterations)
    running: dict[Future[Row], int] = {}
    stop_reason, row = "finished", None
    while True:
        while stop_reason == "finished" and len(running) < _get_max_pending_count(sweep):
            if (route := sweep.search.ask()) is None:
                break
            try:
                build_cache.reserve_build(route)
            except BuildLimitError:
                stop_reason = "max_builds"
            else:
                iteration = next(iterations)
                running[pool.submit(_evaluate_route, sweep, route, iteration)] = iteration
        _report_progress(sweep, row, len(running))
        defaults.result()  # The default route is checked first.
        if not running:
            is_at_build_limit = build_cache.build_count == sweep.evaluator.job.config.max_builds
            return (
                "max_builds"
                if is_at_build_limit and sweep.search.estimate_remaining_routes() != 0
                else stop_reason
            )
        remaining_s = _get_remaining_search_s(sweep)
        done, _ = wait(
            running, None if remaining_s == math.inf else max(remaining_s, 0), FIRST_COMPLETED
        )
        if not done:
            return "time_out"
        future, row = min(done, key=running.__getitem__), None
        del running[future]
        try:
            sweep.record_row(row := future.result(), pending_count=len(running))
        except BuildLimitError:
            stop_reason = "max_builds"
        except TaskCancelledError:
            return "time_out"
        if remaining_s <= 0:
            stop_reason = "time_out"


def _get_max_pending_count(sweep: Sweep) -> int:
    """An enumerating search needs no results to continue, so its routes can queue for workers."""
    job = sweep.evaluator.job
    can_queue = job.config.search_name != "adaptive" and not job.toolchain.builds_use_gpu
    return job.executor.size * (4 if can_queue and job.executor.size > 1 else 1)


def _evaluate_route(sweep: Sweep, route: Route, iteration: int) -> Row:
    row = replace(sweep.evaluator.evaluate_route(route), iter=iteration)
    outputs, build_cache = sweep.evaluator.job.config.outputs, sweep.evaluator.build_cache
    if outputs.save_all_engines and row.engine:
        with build_cache.acquire_engine(route) as cached_engine:
            build_cache.engine_store.export_engine(
                cached_engine.sha256, Path(f"{outputs.save_engine}.iter{iteration}")
            )
    return row


def _reserve_defaults(sweep: Sweep) -> None:
    try:
        for route in (Route(), sweep.evaluator.plan.space.default_route):
            sweep.evaluator.build_cache.reserve_build(route)
    except BuildLimitError:
        raise TuneError(
            "The baseline and the route with your fixed knobs need a build each. Raise --maxBuilds."
        ) from None


def _get_remaining_search_s(sweep: Sweep) -> float:
    """Returns the rest of --tuningTimeOut, less the final benchmark and the final check."""
    job = sweep.evaluator.job
    final_steps_s = _MAX_FINAL_CANDIDATES * sweep.evaluator.final_benchmark_s + MAX_LOOP_S
    reserved_s = min(final_steps_s, (job.config.timeout_s or 0) / 2)
    return job.deadline - reserved_s - time.monotonic()


def _report_progress(sweep: Sweep, row: Row | None, running_count: int) -> None:
    job, remaining = sweep.evaluator.job, sweep.search.estimate_remaining_routes()
    remaining_s = job.deadline - time.monotonic()
    if remaining is not None and sweep.new_row_count and remaining < 1e12:
        remaining_s = min(
            remaining_s, remaining * (time.monotonic() - sweep.start_time) / sweep.new_row_count
        )
    best = sweep.top_rows[0] if sweep.top_rows else None
    estimate_s = None if remaining_s == math.inf else max(remaining_s, 0)
    done = len(sweep.cache.rows)
    job.event_handler(
        Progress(
            done, running_count, remaining, estimate_s, row, best, sweep.evaluator.baseline_score
        )
    )
