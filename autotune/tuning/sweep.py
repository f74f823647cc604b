"""The state of a sweep: its rows, its search, its best rows and its default routes."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from heapq import nsmallest
from operator import attrgetter
from pathlib import Path

from autotune.digest import compute_sha256
from autotune.errors import Status
from autotune.search.base import Search
from autotune.search.factory import create_search
from autotune.search.keep_fp32 import KeepFp32Search
from autotune.space.knobs import Stage
from autotune.space.model_knobs import PRECISION
from autotune.store.atomic import write_json
from autotune.store.cache import Cache
from autotune.store.identity import get_sweep_identity
from autotune.store.paths import SweepFiles
from autotune.store.rows import Row
from autotune.tuning.benchmarker import EngineKey
from autotune.tuning.evaluator import TrialEvaluator

_MAX_TOP_ROWS = 64
_KEPT_ENGINES = 6
# Engines kept for the routes that differ from theirs only in runtime knobs.
_SPARE_ENGINES = 48
# Engines kept although they were rejected, since a looser accuracy rule may accept them.
_KEPT_REJECTED_ENGINES = 4


class Sweep:
    def __init__(
        self,
        evaluator: TrialEvaluator,
        cache: Cache,
        files: SweepFiles,
        production_engine: Path | None,
    ) -> None:
        """`production_engine` is a copy of --baselineEngine, which the sweep takes over."""
        self.evaluator, self.cache, self._files = evaluator, cache, files
        self._job, self._space = evaluator.job, evaluator.plan.space
        self.top_rows: list[Row] = []  # The fastest rows that passed.
        self.rejected: list[Row] = []  # The fastest rows that a looser accuracy rule would accept.
        self._rank_rows(cache.rows)
        self.restart_search()
        self.has_changed = False  # This invocation has added or replaced a row.
        self.baseline: Row | None = None
        self.constrained_default: Row | None = None  # With the user's fixed knobs.
        self.production_engine: Row | None = None
        self.production_sha256 = compute_sha256([production_engine]) if production_engine else None
        if production_engine and self.production_sha256:
            evaluator.build_cache.engine_store.add_engine(production_engine, self.production_sha256)
        self.start_time, self._resumed_rows = time.monotonic(), len(cache.rows)
        self._elapsed_before = max(
            (row.details.get("elapsed_s", 0) for row in cache.rows[-64:]), default=0
        )

    @property
    def elapsed_s(self) -> float:
        """The sweep's duration over all invocations."""
        return round(self._elapsed_before + time.monotonic() - self.start_time, 3)

    @property
    def new_row_count(self) -> int:
        return len(self.cache.rows) - self._resumed_rows

    def restart_search(self) -> None:
        """Creates the search, and tells it every row."""
        self.search = self._create_search()
        for row in self.cache.rows:
            self.search.tell(row.route, row.outcome)

    def list_finalists(self) -> list[Row]:
        """Returns the top rows that the search selects, in its order."""
        rows = {row.route: row for row in self.top_rows}
        return [rows[route] for route in self.search.select_candidates(list(rows))]

    def replace_row(self, old: Row, new: Row) -> None:
        """A route has one row, so a new evaluation replaces the old one."""
        new.details = {**new.details, "elapsed_s": self.elapsed_s}
        self.cache.rows = [new if row is old else row for row in self.cache.rows]
        self.cache.save_all()
        self.has_changed = True
        self.top_rows, self.rejected = [], []
        self._rank_rows(self.cache.rows)

    def reject_engine(self, engine_key: EngineKey, failure: str) -> None:
        """Records that an engine failed its final check, in every row that has it."""

        def reject_row(row: Row) -> Row:
            is_affected = (
                row.passed and row.engine and self.evaluator.get_engine_key(row) == engine_key
            )
            return replace(row, status=Status.WRONG_OUTPUTS, error=failure) if is_affected else row

        for row in [row for row in self.cache.rows if row.engine == engine_key.sha256]:
            self.replace_row(row, reject_row(row))
        self.baseline, self.constrained_default, self.production_engine = (
            row and reject_row(row)
            for row in (self.baseline, self.constrained_default, self.production_engine)
        )

    def _rank_rows(self, rows: Sequence[Row]) -> None:
        passed = (row for row in rows if row.passed and not row.is_imported)
        self.top_rows = nsmallest(_MAX_TOP_ROWS, [*self.top_rows, *passed], key=attrgetter("rank"))
        rejected = (row for row in rows if "accepting_flags" in row.details)
        self.rejected = nsmallest(
            _MAX_TOP_ROWS, [*self.rejected, *rejected], key=attrgetter("rank")
        )

    def _get_rejected_engines(self) -> set[str | None]:
        """Returns the rejected engines that are worth keeping for another accuracy rule."""
        return set([*dict.fromkeys(row.engine for row in self.rejected)][:_KEPT_REJECTED_ENGINES])

    def record_row(self, row: Row, pending_count: int) -> None:
        row.details = {**row.details, "elapsed_s": self.elapsed_s}
        self.cache.append_row(row)
        self.has_changed = True
        self._rank_rows([row])
        self.search.tell(row.route, row.outcome)
        self._evict_engines(pending_count)

    def evict_unneeded_engines(self) -> None:
        """At the end of a sweep, removes all but the pinned, best and rejected engines."""
        best = {row.engine for row in self.top_rows[:1]}
        self.evaluator.build_cache.engine_store.evict_engines(
            best | self._get_rejected_engines(), 0
        )

    def _evict_engines(self, pending_count: int) -> None:
        best_rows = [*self.top_rows[:_KEPT_ENGINES], *self.list_finalists()[:_KEPT_ENGINES]]
        has_runtime_knobs = any(
            self._space.knobs[name].stage is Stage.RUNTIME for name in self._space.variable
        )
        # Routes that have finished but are not yet recorded must keep their engines too.
        spare_count = max(_SPARE_ENGINES * has_runtime_knobs, pending_count)
        self.evaluator.build_cache.engine_store.evict_engines(
            {row.engine for row in best_rows} | self._get_rejected_engines(), spare_count
        )

    def evaluate_defaults(self) -> None:
        evaluator = self.evaluator
        baseline = evaluator.get_baseline()
        for note in evaluator.benchmarker.get_references().notes:
            self._job.log_message(note)
        if baseline.passed:
            self._job.log_message(f"Default engine: {baseline.ms:.4g} ms")
        else:
            self._job.log_message(
                f"The default engine fails: {baseline.error}. The fastest route that passes "
                "will win."
            )
        if baseline.details.get("without_cuda_graph"):
            self._job.log_message(
                "It cannot be captured in a CUDA graph, so it is timed without one."
            )
        constrained_default = evaluator.evaluate_route(self._space.default_route)
        if constrained_default.engine:
            evaluator.build_cache.engine_store.pin_engine(constrained_default.engine)
        state = {
            "cache": self.cache.path.name,
            **get_sweep_identity(self.cache),
            "scale": evaluator.baseline_score,
            "rows": [baseline.to_json(), constrained_default.to_json()],
        }
        write_json(self._files.baseline, state)
        if self.production_sha256:
            self.production_engine = evaluator.evaluate_production_engine(self.production_sha256)
            if not self.production_engine.passed:
                self._job.log_message(
                    f"--baselineEngine fails, so it cannot win: {self.production_engine.error}"
                )
        self.baseline, self.constrained_default = baseline, constrained_default

    def _create_search(self) -> Search:
        config, space, max_builds = self._job.config, self._space, self._job.config.max_builds
        if max_builds and self.evaluator.build_cache.get_key(space.default_route):
            max_builds -= 1  # The baseline is a build of its own.
        search = create_search(config.search_name, space, seed=config.seed, max_builds=max_builds)
        return (
            KeepFp32Search(search, space, self.evaluator.plan.analysis, self._job.executor.size)
            if PRECISION.name in space.choices
            else search
        )
