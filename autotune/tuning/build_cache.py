"""Gets the engine of a route: from the store, or by building it once."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import RouteError, Status
from autotune.execution.executor import Priority
from autotune.execution.local.slots import count_usable_cores
from autotune.model.transform_request import TransformRequest
from autotune.space.model_knobs import PAD_ROWS, SOURCE, get_precision
from autotune.space.nodes import format_nodes
from autotune.space.routes import Key, Route, get_build_key
from autotune.store.engine_store import EngineStore
from autotune.store.rows import Row
from autotune.tasks import build as build_tasks
from autotune.tasks import setup as setup_tasks
from autotune.tuning.job import Job, run_required_task
from autotune.tuning.memo import Memo
from autotune.tuning.plan import Plan
from autotune.tuning.precision_fallback import PrecisionFallback
from autotune.tuning.stage_runner import StageRunner

_BUILD_DETAILS = ("build_s", "engine_bytes", "fp32_nodes", "fp32_operators")


class BuildLimitError(Exception):
    """--maxBuilds has been reached."""


class CachedEngine(NamedTuple):
    sha256: str
    details: dict[str, Any]  # For the row.


class BuildCache:
    def __init__(
        self, job: Job, plan: Plan, engine_store: EngineStore, resumed: Iterable[Row] = ()
    ) -> None:
        self._job, self._plan, self.engine_store = job, plan, engine_store
        self.runner = StageRunner(job)
        self._has_runtime_knobs = any(name.startswith("-runtime:") for name in plan.space.choices)
        self._engines: Memo[CachedEngine] = Memo()
        self._ranges: Memo[Path] = Memo()
        self._resumed_rows: dict[Key, Row] = {}
        self._counted_builds: set[Key] = set()  # Whether or not they have run.
        for row in (row for row in resumed if not row.is_imported):
            self._counted_builds.add(key := self.get_key(row.route))
            # With no engine, a row that has runtime settings may have failed because of those.
            if row.engine or (
                key not in self._resumed_rows and key == plan.space.get_key(row.route)
            ):
                self._resumed_rows[key] = row
        self._started = set(self._counted_builds)
        self._fallback = PrecisionFallback(job, self.runner, engine_store, self._count_extra_build)
        for row in self._resumed_rows.values():
            self._fallback.add_kinds(row.route.values, row.details.get("fp32_operators", ()))
        self.build_count = len(self._counted_builds)
        self._lock = threading.Lock()

    def get_key(self, route: Route) -> Key:
        key = self._plan.space.get_key(route)
        return get_build_key(key) if self._has_runtime_knobs else key

    def reserve_build(self, route: Route) -> None:
        """Counts the build that `route` needs, if it is new."""
        with self._lock:
            if (key := self.get_key(route)) not in self._counted_builds:
                self._count_build()
                self._counted_builds.add(key)

    @contextmanager
    def acquire_engine(
        self, route: Route, priority: Priority = Priority.BUILD
    ) -> Iterator[CachedEngine]:
        """Yields the engine of `route`, which cannot be evicted within the block."""
        key, acquired = self.get_key(route), list[CachedEngine]()

        def create_engine() -> CachedEngine:
            acquired.append(self._acquire_stored_engine(key) or self._build_engine(route, priority))
            return acquired[0]

        while (cached_engine := self._engines.get_result(key, create_engine)) not in acquired:
            if self.engine_store.acquire_engine(cached_engine.sha256):
                break
            self._engines.discard_result(key, cached_engine)
        try:
            yield cached_engine
        finally:
            self.engine_store.release_engine(cached_engine.sha256)

    def create_transform_request(self, route: Route) -> TransformRequest:
        job = self._job
        settings = {**job.config.presets, **self._plan.space.get_changes(route).values}
        source = settings.get(SOURCE.name)
        model = self._plan.variants[source][0] if source else job.workload.model_files[0]
        precision = get_precision(settings)
        ranges = self.get_ranges(model) if precision and precision.needs_ranges else None
        needs_padding = job.toolchain.compiles_on_load and settings.get(PAD_ROWS.name) != "off"
        unit_axes = job.workload.count_unit_axes() if needs_padding else 0
        fp32_kinds = self._fallback.get_kinds(settings)
        return TransformRequest(
            model, settings, ranges, unit_axes, job.workload.profiles, fp32_kinds
        )

    def diagnose_run_failure(
        self, route: Route, cached_engine: CachedEngine, error: RouteError
    ) -> bool:
        """Returns whether `route` should be built again, with more kinds of node in FP32.

        TensorRT-RTX compiles kernels when it loads an engine, so it may reject a node only then.
        """
        kinds = frozenset(cached_engine.details.get("fp32_operators", ()))
        transform_request, changes = (
            self.create_transform_request(route),
            self._plan.space.get_changes(route),
        )
        engine = self.engine_store.get_path(cached_engine.sha256)
        if self._fallback.diagnose_failure(
            transform_request._replace(fp32_kinds=kinds), changes, error, engine
        ):
            self._engines.discard_result(self.get_key(route), cached_engine)
            return True
        return False

    def verify_rewrites(self, route: Route) -> str:
        """Returns how the exact rewrites of `route` change the model's outputs, or "".

        A static engine whose outputs are checked needs no such comparison.
        """
        job = self._job
        is_dynamic = any(r.min != r.max for p in job.workload.profiles for r in p.values())
        if job.workload.random_nodes or not (is_dynamic or job.config.skip_inference):
            return ""
        arguments = (job.workload, self.create_transform_request(route), count_usable_cores())
        failure = run_required_task(
            job.workers, "verify the rewrites", build_tasks.verify_rewrites, *arguments
        )
        if failure is None:
            job.log_message("ONNX Runtime cannot run the model, so its rewrites are not verified.")
        return f"the rewritten model differs from its source: {failure}" if failure else ""

    def get_ranges(self, model: Path) -> Path:
        job = self._job
        path = job.workers.scratch / f"ranges-{abs(hash(model))}.json"
        arguments = (job.workload, model, path, count_usable_cores())
        timeout_s = job.config.route_timeout_s

        def collect_ranges() -> Path:
            description = "find the tensors' ranges"
            if failure := run_required_task(
                job.workers,
                description,
                setup_tasks.collect_ranges,
                *arguments,
                timeout_s=timeout_s,
            ):
                job.log_message(
                    "The ranges of the model's values are unknown, so FP16 leaves all powers, "
                    f"squares and sums in FP32: {failure}"
                )
            return path

        return self._ranges.get_result(model, collect_ranges)

    def _acquire_stored_engine(self, key: Key) -> CachedEngine | None:
        row = self._resumed_rows.pop(key, None)
        if row and row.status is Status.BUILD_ERROR and row.engine is None:
            raise RouteError(row.status, row.error)
        if row and row.engine and self.engine_store.acquire_engine(row.engine):
            details = {name: row.details[name] for name in _BUILD_DETAILS if name in row.details}
            return CachedEngine(row.engine, details)
        return None

    def _build_engine(self, route: Route, priority: Priority) -> CachedEngine:
        transform_request, key = self.create_transform_request(route), self.get_key(route)
        self.reserve_build(route)
        if key in self._started:
            self._count_extra_build()
        self._started.add(key)
        try:
            result = self.runner.run_task(
                priority,
                build_tasks.build_engine,
                transform_request,
                on_retry=self._count_extra_build,
            )
        except RouteError as error:
            changes = self._plan.space.get_changes(route)
            if not self._fallback.diagnose_failure(transform_request, changes, error):
                raise
            return self._build_engine(route, priority)
        self.runner.record_duration(result.seconds)
        self.engine_store.add_engine(result.path, result.sha256)
        details: dict[str, Any] = {"build_s": round(result.seconds, 3), "engine_bytes": result.size}
        if result.fp32_nodes:
            details["fp32_nodes"] = format_nodes(result.fp32_nodes)
        if transform_request.fp32_kinds:
            details["fp32_operators"] = sorted(transform_request.fp32_kinds)
        return CachedEngine(result.sha256, details)

    def _count_extra_build(self) -> None:
        with self._lock:
            self._count_build()

    def _count_build(self) -> None:
        if (max_count := self._job.config.max_builds) and self.build_count >= max_count:
            raise BuildLimitError
        self.build_count += 1
