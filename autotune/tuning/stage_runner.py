"""Runs the tasks of one stage of a route, with its timeout and its retry after out-of-memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autotune.errors import RouteError, Status
from autotune.execution.executor import Priority
from autotune.tuning.job import DEFAULT_TIMEOUT_S, Job

# Some knobs make a build many times longer than the default's.
_TIMEOUT_FACTOR = 30
_MIN_TIMEOUT_S = 60


class StageRunner:
    """Runs one stage's tasks, with a timeout proportional to the baseline's time."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.baseline_s: float | None = None
        self.has_baseline_failed = False

    def get_timeout_s(self) -> float:
        if self._job.config.route_timeout_s or self.baseline_s is None:
            return self._job.config.route_timeout_s or DEFAULT_TIMEOUT_S
        return max(_MIN_TIMEOUT_S, round(_TIMEOUT_FACTOR * self.baseline_s))

    def record_duration(self, duration_s: float) -> None:
        """Records the duration of a task. If the baseline has failed, the first one counts."""
        if self.baseline_s is None and self.has_baseline_failed:
            self.baseline_s = duration_s

    def run_task[T](
        self,
        priority: Priority,
        task: Callable[..., T],
        *arguments: Any,
        on_retry: Callable[[], None] = lambda: None,
    ) -> T:
        job = self._job
        try:
            return job.run_gpu_task(priority, self.get_timeout_s, task, *arguments)
        except RouteError as error:
            if error.status is not Status.OUT_OF_MEMORY or job.executor.size == 1:
                raise
        on_retry()  # The other workers may have taken the memory.
        return job.run_gpu_task(Priority.HIGH, self.get_timeout_s, task, *arguments, exclusive=True)
