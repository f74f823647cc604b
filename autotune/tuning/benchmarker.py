"""Checks and times stored engines, and memoises the results."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from autotune.accuracy.references import References
from autotune.accuracy.result import AccuracyResult
from autotune.errors import RouteError, TuneError
from autotune.execution.executor import Priority
from autotune.space.routes import Route
from autotune.tasks import benchmark as benchmark_tasks
from autotune.tasks import setup as setup_tasks
from autotune.tasks.benchmark import EngineSpec, Measurement
from autotune.tuning.build_cache import BuildCache
from autotune.tuning.final_check import run_final_check
from autotune.tuning.job import Job
from autotune.tuning.memo import Memo
from autotune.tuning.stage_runner import StageRunner


class EngineKey(NamedTuple):
    """An engine, and the settings that its loader applies."""

    sha256: str
    settings: Route = Route()
    noise_factor: float = 1

    @property
    def plain(self) -> EngineKey:
        """The same engine in a loader that applies no settings."""
        return self._replace(settings=Route())


class Benchmarker:
    """Where loading compiles kernels, engines share a runtime cache to save time.

    A deployed engine has no such cache, so the final check runs without it.
    """

    def __init__(self, job: Job, build_cache: BuildCache) -> None:
        self._job, self._build_cache = job, build_cache
        self.runner = StageRunner(job)
        self._references: Memo[References | str] = Memo()
        self._warmed_families: Memo[None] = Memo()
        self._measurements: Memo[Measurement] = Memo()
        self._confirmations: Memo[AccuracyResult] = Memo()

    def create_spec(
        self, engine_key: EngineKey, *, use_shared_runtime_cache: bool = True
    ) -> EngineSpec:
        settings = {**self._job.config.presets, **engine_key.settings.values}
        use_shared_runtime_cache &= self._job.toolchain.compiles_on_load
        return EngineSpec(
            self._build_cache.engine_store.get_path(engine_key.sha256),
            settings,
            use_shared_runtime_cache,
            engine_key.noise_factor,
        )

    def warm_runtime_cache(self, family: Hashable, sha256: str) -> None:
        """Engines of one family share most kernels, so one compiles them while the rest wait."""
        if self._job.toolchain.compiles_on_load:
            self._warmed_families.get_result(family, lambda: self.probe_engine(EngineKey(sha256)))

    def probe_engine(self, engine_key: EngineKey) -> None:
        self.runner.run_task(
            Priority.HIGH, benchmark_tasks.probe_engine, self.create_spec(engine_key)
        )

    def measure_engine(
        self,
        engine_key: EngineKey,
        baseline_key: EngineKey | None,
        best_ratio: float,
        is_baseline: bool = False,
    ) -> Measurement:
        def run_measurement() -> Measurement:
            priority = Priority.HIGH if is_baseline else Priority.MEASURE
            spec, baseline_spec = (
                self.create_spec(engine_key, use_shared_runtime_cache=not is_baseline),
                baseline_key and self.create_spec(baseline_key),
            )
            return self.runner.run_task(
                priority,
                benchmark_tasks.measure_engine,
                spec,
                baseline_spec,
                self.get_references(),
                best_ratio,
            )

        return self._measurements.get_result(engine_key, run_measurement)

    def confirm_engine(self, engine_key: EngineKey) -> AccuracyResult:
        """Runs the final check on an engine that compiles all its kernels, as in deployment."""
        arguments = (
            self._job,
            self.runner,
            self.create_spec(engine_key, use_shared_runtime_cache=False),
        )
        return self._confirmations.get_result(
            engine_key, lambda: run_final_check(*arguments, self.get_references())
        )

    def get_model_references(self) -> References | str:
        """Returns ONNX Runtime's outputs, or why there are none. This needs no build."""
        return self._references.get_result("onnx", self._job.compute_references)

    def get_references(self) -> References:
        references = self.get_model_references()
        if isinstance(references, str):
            references = self._references.get_result(
                "engine", lambda: self._compute_engine_references(references)
            )
        assert isinstance(references, References)
        return references

    def _compute_engine_references(self, reason: References | str) -> References:
        self._job.log_message(
            f"ONNX Runtime cannot run the model, so the default engine is the reference: {reason}"
        )
        try:
            with self._build_cache.acquire_engine(Route(), Priority.HIGH) as cached_engine:
                spec = self.create_spec(
                    EngineKey(cached_engine.sha256), use_shared_runtime_cache=False
                )
                return self.runner.run_task(
                    Priority.HIGH, setup_tasks.compute_engine_references, spec, "the default engine"
                )
        except RouteError as error:
            raise TuneError(
                f"Neither ONNX Runtime nor the default engine can run the model: {error}"
            ) from None
