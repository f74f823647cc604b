"""Builds, checks and times one route, and turns the result into a row."""

from __future__ import annotations

import re
import shutil
from contextlib import suppress
from dataclasses import replace

from autotune.benchmark.limits import find_exceeded_limit
from autotune.errors import EngineLostError, RouteError, Status, TuneError
from autotune.execution.executor import Priority
from autotune.space.backend_knobs import HOT_SHAPES
from autotune.space.default import MIN_REQUESTS_FOR_LOSSY_KNOBS
from autotune.space.knobs import Stage
from autotune.space.model_knobs import PRECISION, SOURCE, get_noise_factor
from autotune.space.rewrite_knobs import REWRITES
from autotune.space.routes import Route
from autotune.store.rows import Row
from autotune.tasks.benchmark import Measurement
from autotune.tuning.benchmarker import Benchmarker, EngineKey
from autotune.tuning.build_cache import BuildCache, CachedEngine
from autotune.tuning.job import Job
from autotune.tuning.memo import Memo
from autotune.tuning.plan import Plan

# Without real inputs, a route's loss may be this many times the default's, or this loss,
# whichever is more.
_MAX_LOSS_FACTOR = 4
_NEGLIGIBLE_LOSS = 0.001
_KERNEL_FAMILY_KNOBS = (PRECISION.name, SOURCE.name, "-builder:compute_capability")
_FULL_DISK_BYTES = 1 << 20
# A row records this many characters of the accuracy rule's digest.
_RULE_ID_LENGTH = 16


class TrialEvaluator:
    def __init__(
        self, job: Job, plan: Plan, build_cache: BuildCache, baseline_score: float | None = None
    ) -> None:
        self.job, self.plan, self.build_cache = job, plan, build_cache
        self.baseline_score = baseline_score  # The baseline's score when it was first measured.
        self.final_benchmark_s = 0.0  # The estimated time of one engine there.
        self.benchmarker = Benchmarker(job, build_cache)
        self.rule_id = job.workload.digests["accuracy_rule"][:_RULE_ID_LENGTH]
        self._best_ratio = 1.0
        self._baseline: Memo[Row] = Memo()

    def evaluate_route(self, route: Route) -> Row:
        """Blocks until the route has its row. Many threads may call this at once."""
        if not self.plan.space.get_key(route):
            return replace(self.get_baseline(), route=route)
        try:
            with self.build_cache.acquire_engine(route) as cached_engine:
                try:
                    if row := self._evaluate_engine(route, cached_engine):
                        return row
                except EngineLostError:
                    self.build_cache.engine_store.discard_engine(cached_engine.sha256)
            return self.evaluate_route(route)
        except RouteError as error:
            self.require_health(error)
            return self._create_failed_row(route, error)

    def get_baseline(self) -> Row:
        """Returns the row of the empty route. Its engine is pinned in the store."""
        return self._baseline.get_result(None, self._evaluate_baseline)

    def evaluate_production_engine(self, sha256: str) -> Row:
        """Returns the row of an engine that was not built here. It must be in the store."""
        try:
            return self._measure_route(Route(), CachedEngine(sha256, {}))
        except RouteError as error:
            raise TuneError(f"--baselineEngine cannot run here: {error}. Leave it out.") from None

    def _evaluate_engine(self, route: Route, cached_engine: CachedEngine) -> Row | None:
        """Returns None if `route` must be built again, with more nodes in FP32."""
        self._warm_runtime_cache(route, cached_engine)
        try:
            return self._measure_route(route, cached_engine)
        except RouteError as error:
            if self.build_cache.diagnose_run_failure(route, cached_engine, error):
                return None
            raise

    def _warm_runtime_cache(self, route: Route, cached_engine: CachedEngine) -> None:
        changes = self.plan.space.get_changes(route)
        if family := Route(
            setting for setting in changes if setting.startswith(_KERNEL_FAMILY_KNOBS)
        ):
            with suppress(RouteError):  # Each route's own measurement says whether it fails.
                self.benchmarker.warm_runtime_cache(family, cached_engine.sha256)

    def _measure_route(self, route: Route, cached_engine: CachedEngine) -> Row:
        baseline = self.get_baseline()
        baseline_key = self.get_engine_key(baseline) if baseline.ms else None
        engine_key = self.create_engine_key(route, cached_engine.sha256)
        baseline_key = None if engine_key == baseline_key else baseline_key
        measurement = self.benchmarker.measure_engine(engine_key, baseline_key, self._best_ratio)
        self.benchmarker.runner.record_duration(sum(measurement.seconds.values()))
        row = self._create_row(route, cached_engine, measurement)
        if row.passed and self._must_match_default(route) and baseline.passed:
            if row.max_loss > max(_MAX_LOSS_FACTOR * baseline.max_loss, _NEGLIGIBLE_LOSS):
                error = "less accurate than the default, and no real inputs show that this is safe"
                return replace(row, status=Status.WRONG_OUTPUTS, error=error)
        if row.passed:
            self._best_ratio = min(self._best_ratio, measurement.timing.ratio or 1)
        return row

    def get_engine_key(self, row: Row) -> EngineKey:
        assert row.engine is not None
        return self.create_engine_key(row.route, row.engine)

    def create_engine_key(self, route: Route, sha256: str) -> EngineKey:
        changes = self.plan.space.get_changes(route)
        hot_shapes = [s for s in changes if s.startswith(f"{HOT_SHAPES.name}=")]
        return EngineKey(
            sha256,
            Route([*changes.select_stages(Stage.RUNTIME), *hot_shapes]),
            get_noise_factor(route.values),
        )

    def _evaluate_baseline(self) -> Row:
        route = Route()
        try:
            with self.build_cache.acquire_engine(route, Priority.HIGH) as cached_engine:
                self.build_cache.runner.baseline_s = cached_engine.details.get("build_s")
                self.build_cache.engine_store.pin_engine(cached_engine.sha256)
                measurement = self.benchmarker.measure_engine(
                    EngineKey(cached_engine.sha256), None, 1, is_baseline=True
                )
        except RouteError as error:
            if not self._can_other_route_succeed(error):
                raise TuneError(
                    f"The default engine fails, and no tuned knob affects that stage: {error}"
                ) from None
            for runner in (self.build_cache.runner, self.benchmarker.runner):
                runner.has_baseline_failed = True
            return self._create_failed_row(route, error)
        self.baseline_score = self.baseline_score or measurement.timing.score
        self.final_benchmark_s = measurement.final_benchmark_s
        self.benchmarker.runner.baseline_s = sum(measurement.seconds.values())
        return self._create_row(route, cached_engine, measurement)

    def _can_other_route_succeed(self, error: RouteError) -> bool:
        """Returns whether another route may work where the default cannot be built or run."""
        names = self.plan.space.choices.keys()
        if error.status is not Status.BUILD_ERROR:
            return bool(names)
        if re.search(r"\bpars(e|er|ing)\b", error.message, re.IGNORECASE):
            # Only another graph can be parsed where this one cannot.
            return not names.isdisjoint(knob.name for knob in (SOURCE, *REWRITES))
        return any(self.job.knobs[name].stage is not Stage.RUNTIME for name in names)

    def _create_row(
        self, route: Route, cached_engine: CachedEngine, measurement: Measurement
    ) -> Row:
        timing, accuracy = measurement.timing, measurement.verdict
        assert accuracy is not None
        size = self.build_cache.engine_store.get_path(cached_engine.sha256).stat().st_size
        limit = find_exceeded_limit(
            self.job.config.objective, timing.latency_ms, measurement.device_memory, size
        )
        status = (
            Status.WRONG_OUTPUTS if accuracy.failure else Status.OVER_LIMIT if limit else Status.OK
        )
        score = (timing.ratio or 1) * self.baseline_score if self.baseline_score else timing.score
        details = {
            **cached_engine.details,
            **{f"{name}_s": round(seconds, 3) for name, seconds in measurement.seconds.items()},
            "runs": timing.runs,
            "device_memory_bytes": measurement.device_memory,
            "shapes_ms": timing.shapes_ms if len(timing.shapes_ms) > 1 else None,
            "accuracy_rule": self.rule_id,
            "accuracy_extras": accuracy.extras,
            "accepting_flags": list(accuracy.accepting_flags),
            "without_cuda_graph": measurement.lacks_graph,
            "disturbed": list(measurement.interference.causes),
            "unwatched": list(measurement.interference.unknown),
        }
        return Row(
            route,
            status,
            accuracy.failure or limit,
            ms=timing.ms,
            score=score,
            noise=timing.noise,
            losses=accuracy.losses,
            excess=accuracy.excess,
            engine=cached_engine.sha256,
            details={name: value for name, value in details.items() if value},
        )

    def _create_failed_row(self, route: Route, error: RouteError) -> Row:
        timeouts_s = (
            self.build_cache.runner.get_timeout_s(),
            self.benchmarker.runner.get_timeout_s(),
        )
        user_timeout_s = self.job.config.route_timeout_s
        details = (
            {"time_limit_s": user_timeout_s or min(timeouts_s)}
            if error.status is Status.TIMEOUT
            else {}
        )
        return Row(route, error.status, error.message[:2000], details=details)

    def _must_match_default(self, route: Route) -> bool:
        """Returns True if the user has given no lossy knob, real inputs or accuracy rule."""
        job, rule = self.job, self.job.config.accuracy
        if (
            job.config.expression is not None
            or job.workload.distinct_user_request_count >= MIN_REQUESTS_FOR_LOSSY_KNOBS
        ):
            return False
        changed = self.plan.space.get_changes(route).values
        return not (
            rule.threshold or rule.tolerances or any(job.knobs[name].lossy for name in changed)
        )

    def require_health(self, error: RouteError) -> None:
        """Raises TuneError if the machine, and not a route, may have caused `error`."""
        baseline = self.get_baseline()
        if shutil.disk_usage(self.job.workers.scratch).free < _FULL_DISK_BYTES:
            raise TuneError("The disk is full. Free some space, and resume with --continue.")
        if baseline.ms is None or error.status is Status.OVER_LIMIT:
            return
        try:
            self.benchmarker.probe_engine(self.get_engine_key(baseline))
        except RouteError as probe_error:
            raise TuneError(
                f"The default engine no longer runs ({probe_error}), so the fault is this "
                "machine's and not a route's. Check the GPU, and resume with --continue."
            ) from None
