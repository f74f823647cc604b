"""Keeps in FP32 the kinds of node that the backend fails to build or load in a lower precision."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from autotune.errors import RouteError, Status
from autotune.execution.executor import Priority
from autotune.model.precision.fallback import TryBuild, find_rejected_kinds
from autotune.model.transform_request import TransformRequest
from autotune.space.knobs import Stage
from autotune.space.model_knobs import KEEP_FP32, PRECISION, SOURCE
from autotune.space.routes import Route
from autotune.store.engine_store import EngineStore
from autotune.tasks import benchmark as benchmark_tasks
from autotune.tasks import build as build_tasks
from autotune.tasks.benchmark import EngineSpec
from autotune.tuning.job import Job
from autotune.tuning.stage_runner import StageRunner

# How a build or a run ends if the backend rejects a node.
_REJECTIONS = (Status.BUILD_ERROR, Status.CRASH)


class PrecisionFallback:
    """What one route's failure shows holds for every route of that precision and source."""

    def __init__(
        self,
        job: Job,
        runner: StageRunner,
        engine_store: EngineStore,
        count_build: Callable[[], None],
    ) -> None:
        self._job, self._runner, self._engine_store, self._count_build = (
            job,
            runner,
            engine_store,
            count_build,
        )
        self._kinds: dict[tuple[str, ...], frozenset[str]] = {}
        self._diagnosed: set[Route] = set()
        self._lock = threading.Lock()

    def get_kinds(self, settings: Mapping[str, str]) -> frozenset[str]:
        return self._kinds.get(_get_conversion_key(settings), frozenset())

    def add_kinds(self, settings: Mapping[str, str], kinds: Iterable[str]) -> None:
        self._kinds[_get_conversion_key(settings)] = self.get_kinds(settings).union(kinds)

    def diagnose_failure(
        self,
        failed: TransformRequest,
        changes: Route,
        error: RouteError,
        engine: Path | None = None,
    ) -> bool:
        """Returns whether more kinds than `failed` had are now known to need FP32.

        `changes` are its route's settings. The probes have only those of the model stage, so that
        no other knob's failure counts. `engine` is given if the build succeeded and a run failed.
        """
        if PRECISION.name not in failed.settings or error.status not in _REJECTIONS:
            return False
        bare = Route(
            s for s in changes.select_stages(Stage.MODEL) if not s.startswith(KEEP_FP32.name)
        )
        transform_request = failed._replace(settings={**self._job.config.presets, **bare.values})
        try_build = partial(self._try_build, transform_request, must_load=engine is not None)
        with self._lock:
            if self.get_kinds(failed.settings) == failed.fp32_kinds and bare not in self._diagnosed:
                message = self._try_load(engine) if engine else error.message
                if message:
                    self._diagnosed.add(bare)
                    message = message if bare == changes else try_build(frozenset())
                if message:
                    self._find_kinds(transform_request, message, try_build)
            return self.get_kinds(failed.settings) != failed.fp32_kinds

    def _find_kinds(
        self, transform_request: TransformRequest, error_message: str, try_build: TryBuild
    ) -> None:
        job = self._job
        kinds = job.workers.run_task(
            self._runner.get_timeout_s, build_tasks.list_converted_kinds, transform_request
        )
        if rejected := find_rejected_kinds(kinds, error_message, try_build):
            self.add_kinds(transform_request.settings, rejected)
            precision = transform_request.settings[PRECISION.name].upper()
            job.log_message(
                f"These nodes stay in FP32, since {job.toolchain.edition} rejects them in "
                f"{precision}: {', '.join(sorted(rejected))}"
            )

    def _try_build(
        self, transform_request: TransformRequest, kinds: frozenset[str], must_load: bool
    ) -> str:
        """Returns the error of a build that also keeps `kinds` in FP32, or an empty string."""
        self._count_build()
        probe = transform_request._replace(fp32_kinds=transform_request.fp32_kinds | kinds)
        try:
            built = self._runner.run_task(Priority.HIGH, build_tasks.build_engine, probe)
        except RouteError as error:
            return error.message
        self._engine_store.add_engine(built.path, built.sha256)
        try:
            return self._try_load(self._engine_store.get_path(built.sha256)) if must_load else ""
        finally:
            self._engine_store.release_engine(built.sha256)

    def _try_load(self, engine: Path) -> str:
        """Returns the error of one run of `engine`, or an empty string."""
        spec = EngineSpec(engine, self._job.config.presets, self._job.toolchain.compiles_on_load)
        try:
            self._runner.run_task(Priority.HIGH, benchmark_tasks.probe_engine, spec)
        except RouteError as error:
            return error.message
        return ""


def _get_conversion_key(settings: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(settings.get(knob.name, knob.default) for knob in (PRECISION, SOURCE))
