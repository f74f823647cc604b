"""The final benchmark: which engines it compares, and which of them wins."""

from __future__ import annotations

import math
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from heapq import nsmallest
from itertools import takewhile
from operator import attrgetter

from autotune.accuracy.result import AccuracyResult
from autotune.benchmark.sampling import RoundSamples
from autotune.benchmark.statistics import select_best
from autotune.errors import RouteError, TuneError
from autotune.execution.executor import Priority
from autotune.space.routes import Route
from autotune.store.rows import Row
from autotune.tasks import benchmark as benchmark_tasks
from autotune.tasks.benchmark import InterleavedBenchmarkResult
from autotune.tuning.benchmarker import EngineKey
from autotune.tuning.build_cache import BuildLimitError
from autotune.tuning.evaluator import TrialEvaluator
from autotune.tuning.job import DEFAULT_TIMEOUT_S
from autotune.tuning.production_engine import find_exclusion_reason
from autotune.tuning.sweep import Sweep

MAX_FINALISTS = 4
# A route this much slower than the best in the sweep is no candidate.
_MAX_CANDIDATE_SLOWDOWN = 1.06
_TIMEOUT_FACTOR = 30


@dataclass(frozen=True)
class SelectionResult:
    winner: Row
    is_production_engine: bool
    baseline: Row
    production_engine: Row | None
    candidate_count: int
    candidates: dict[EngineKey, Row]
    benchmark: InterleavedBenchmarkResult
    checked_run_count: int  # The winner's runs in the final check.
    production_exclusion: str  # Why --baselineEngine could not win, although it passes.

    def get_samples(self, engine_key: EngineKey) -> RoundSamples:
        return self.benchmark.samples[list(self.candidates).index(engine_key)]


def select_winner(sweep: Sweep) -> SelectionResult:
    """Benchmarks the best routes. If the final check rejects all, the next best follow."""
    while (selection := _benchmark_finalists(sweep)) is None:
        pass
    return selection


def _benchmark_finalists(sweep: Sweep) -> SelectionResult | None:
    """Returns None if routes outside this benchmark may be the fastest that pass."""
    evaluator, constrained_default, production_engine = (
        sweep.evaluator,
        sweep.constrained_default,
        sweep.production_engine,
    )
    assert constrained_default is not None and sweep.baseline is not None
    engine_key, finalists = evaluator.get_engine_key, _select_finalists(sweep, constrained_default)
    own_rows = [row for row in (constrained_default, *finalists) if row.passed]
    rows = timed_rows = [
        row for row in (constrained_default, production_engine, *finalists) if row and row.passed
    ]
    exclusion = ""
    if (
        production_engine
        and production_engine.passed
        and (exclusion := find_exclusion_reason(sweep, production_engine, own_rows))
    ):
        evaluator.job.log_message(f"--baselineEngine is timed for comparison only: {exclusion}.")
        rows = own_rows
    if not rows:
        raise TuneError(_describe_total_failure(sweep, constrained_default))
    candidates = {engine_key(row): row for row in (sweep.baseline, *timed_rows) if row.ms}
    for row in rows:  # What a plain loader gets from an engine is measured as well.
        candidates.setdefault(engine_key(row).plain, row)
    benchmark = _run_benchmark(evaluator, list(candidates))
    candidate_count = len(finalists) or 1
    scores = {
        key: samples.scores for key, samples in zip(candidates, benchmark.samples, strict=True)
    }
    while True:
        best = _select_fastest(sweep, rows, scores)
        result = confirm_engine(
            sweep, engine_key(best), None if best is production_engine else best.route
        )
        if not result.failure:
            winner, is_production_engine = (
                replace(best, losses=result.losses),
                best is production_engine,
            )
            return SelectionResult(
                winner,
                is_production_engine,
                sweep.baseline,
                sweep.production_engine,
                candidate_count,
                candidates,
                benchmark,
                result.run_count,
                exclusion,
            )
        rows = [row for row in rows if engine_key(row) != engine_key(best)]
        if all(row is constrained_default or row is production_engine for row in rows):
            return None


def confirm_engine(sweep: Sweep, engine_key: EngineKey, route: Route | None) -> AccuracyResult:
    """Runs the final check with the loader's settings and without. A failure is recorded.

    `route` built the engine. If it is known, its rewrites are verified too.
    """
    evaluator = sweep.evaluator
    try:
        with ThreadPoolExecutor() as pool:
            rewrites = (
                None if route is None else pool.submit(evaluator.build_cache.verify_rewrites, route)
            )
            result, *others = pool.map(
                evaluator.benchmarker.confirm_engine, dict.fromkeys((engine_key, engine_key.plain))
            )
        for other in others:
            result = result.merge_recheck(other, "with default runtime settings")
        if rewrites and not result.failure:
            result = replace(result, failure=rewrites.result())
    except RouteError as error:
        evaluator.require_health(error)
        result = AccuracyResult({}, 0, error.message)
    if result.failure:
        evaluator.job.log_message(
            f"A finalist is dropped, since it fails its final check: {result.failure}"
        )
        sweep.reject_engine(engine_key, result.failure)
    return result


def _describe_total_failure(sweep: Sweep, constrained_default: Row) -> str:
    message = (
        f"No route passed, so no engine is written. The default route: {constrained_default.error}."
    )
    if closest := min(sweep.rejected, key=lambda row: row.excess or 0, default=None):
        flags = shlex.join(closest.details["accepting_flags"])
        message += f" The most accurate route would pass with --continue {flags}"
    return message


def _select_fastest(
    sweep: Sweep, rows: list[Row], scores: Mapping[EngineKey, Sequence[float]]
) -> Row:
    """Returns the default route unless it is beaten, and --baselineEngine unless that is."""
    engine_key, space = sweep.evaluator.get_engine_key, sweep.evaluator.plan.space
    tuned_rows = {engine_key(row): row for row in rows if row is not sweep.production_engine}
    default_key = next(
        (key for key, row in tuned_rows.items() if row is sweep.constrained_default), None
    )
    setting_counts = {
        key: len(space.get_key(row.route)) for key, row in tuned_rows.items() if key != default_key
    }
    best = {select_best(scores, default_key, setting_counts): 0} if tuned_rows else {}
    for row in rows:
        if row is sweep.production_engine:
            if select_best(scores, engine_key(row), best) == engine_key(row):
                return row
    return tuned_rows[next(iter(best))]


def _run_benchmark(
    evaluator: TrialEvaluator, candidates: list[EngineKey]
) -> InterleavedBenchmarkResult:
    job = evaluator.job
    job.log_message(f"Racing {len(candidates)} engine(s).")
    budget_s = max(job.deadline - time.monotonic(), 0)
    timeout_s = (
        max(600, _TIMEOUT_FACTOR * len(candidates) * evaluator.final_benchmark_s)
        if evaluator.final_benchmark_s
        else DEFAULT_TIMEOUT_S
    )
    arguments = (list(map(evaluator.benchmarker.create_spec, candidates)), budget_s)
    try:
        return job.run_gpu_task(
            Priority.HIGH,
            lambda: timeout_s,
            benchmark_tasks.benchmark_engines,
            *arguments,
            exclusive=True,
        )
    except RouteError as error:
        raise TuneError(f"The final benchmark failed: {error}. Resume with --continue.") from None


def _select_finalists(sweep: Sweep, constrained_default: Row) -> list[Row]:
    """Returns the best rows with distinct engines, other than the default's, and pins those."""
    evaluator, space = sweep.evaluator, sweep.evaluator.plan.space
    imported = (row for row in sweep.cache.rows if row.passed and row.is_imported)
    imported_rows = nsmallest(MAX_FINALISTS, imported, key=attrgetter("rank"))
    top_rows = sweep.list_finalists()
    max_score = _MAX_CANDIDATE_SLOWDOWN * min((row.rank for row in top_rows), default=math.inf)
    # Of routes with one engine, only the simplest is kept.
    simplest = {
        evaluator.get_engine_key(row): row
        for row in sorted(top_rows, key=lambda r: (-len(space.get_key(r.route)), -r.iter))
    }
    ordered = [simplest[key] for key in dict.fromkeys(map(evaluator.get_engine_key, top_rows))]
    chosen_keys = (
        {evaluator.get_engine_key(constrained_default)} if constrained_default.passed else set()
    )
    chosen: list[Row] = []

    def can_win(row: Row) -> bool:
        return not chosen or (row.score or 0) <= max_score

    # Our rows are screened before any is rebuilt. Imported rows have no score until then.
    groups = ((takewhile(can_win, ordered), MAX_FINALISTS), (imported_rows, 2 * MAX_FINALISTS))
    for candidates, max_count in groups:
        for row in _restore_engines(sweep, candidates):
            if evaluator.get_engine_key(row) not in chosen_keys and can_win(row):
                chosen_keys.add(evaluator.get_engine_key(row))
                chosen.append(row)
            if len(chosen) == max_count:
                break
    return chosen


def _restore_engines(sweep: Sweep, rows: Iterable[Row]) -> Iterator[Row]:
    """Yields the rows whose engines are stored, or that pass when they are evaluated again."""
    evaluator = sweep.evaluator
    for row in rows:
        if row.engine and evaluator.build_cache.engine_store.pin_engine(row.engine):
            yield row
        elif time.monotonic() < evaluator.job.deadline:
            with suppress(BuildLimitError):
                new_row = replace(evaluator.evaluate_route(row.route), iter=row.iter)
                sweep.replace_row(row, new_row)
                if (
                    new_row.passed
                    and new_row.engine
                    and evaluator.build_cache.engine_store.pin_engine(new_row.engine)
                ):
                    yield new_row
