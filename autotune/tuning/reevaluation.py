"""Brings the rows of a resumed sweep up to date with a changed accuracy rule."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from autotune.space.model_knobs import KEEP_FP32
from autotune.store.rows import Row
from autotune.tuning.build_cache import BuildLimitError
from autotune.tuning.sweep import Sweep


def find_outdated_rows(sweep: Sweep) -> list[Row]:
    """Returns the rows whose outputs were checked under another rule than this job's."""
    rule_id = sweep.evaluator.rule_id
    return [
        row
        for row in sweep.cache.rows
        if row.engine and row.details.get("accuracy_rule") != rule_id
    ]


def reevaluate_rows(sweep: Sweep) -> None:
    """Checks and times outdated rows again, and rebuilds only the engines that are gone.

    Without its engine, a route that passed or a probe of the node search is evaluated only if it
    is faster than every route that passes now. The final benchmark checks any finalist.
    """
    engine_store = sweep.evaluator.build_cache.engine_store
    _evaluate_again(
        sweep,
        [
            row
            for row in find_outdated_rows(sweep)
            if engine_store.has_engine(str(row.engine))
            or not (row.passed or KEEP_FP32.name in row.route.values)
        ],
    )
    outdated = find_outdated_rows(sweep)
    outdated_ids = set(map(id, outdated))
    current = (row for row in sweep.cache.rows if row.passed and not row.is_imported)
    best_score = min((row.rank for row in current if id(row) not in outdated_ids), default=None)
    _evaluate_again(sweep, [row for row in outdated if not best_score or row.rank < best_score])
    sweep.restart_search()


def _evaluate_again(sweep: Sweep, rows: Sequence[Row]) -> None:
    def evaluate_row(row: Row) -> Row | None:
        with suppress(BuildLimitError):
            return replace(sweep.evaluator.evaluate_route(row.route), iter=row.iter)
        return None

    job = sweep.evaluator.job
    if rows:
        job.log_message(
            f"The accuracy rule has changed, so {len(rows)} route(s) are evaluated again."
        )
    with ThreadPoolExecutor(job.executor.size) as pool:
        try:
            for old, new in zip(rows, pool.map(evaluate_row, rows), strict=True):
                if new:
                    sweep.replace_row(old, new)
        except BaseException:
            job.workers.deadline = 0  # Leaving the block waits for the running routes.
            raise
