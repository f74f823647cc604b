"""The check that every engine must pass before it is delivered or verified."""

from __future__ import annotations

import time

from autotune.accuracy.references import References
from autotune.accuracy.result import AccuracyResult
from autotune.execution.executor import Priority
from autotune.tasks import check as check_tasks
from autotune.tasks.benchmark import EngineSpec
from autotune.tuning.job import Job
from autotune.tuning.stage_runner import StageRunner

# The duration of the loop for intermittent faults, and what --tuningTimeOut leaves of it.
MAX_LOOP_S = 5.0
_MIN_LOOP_S = 1.0


def run_final_check(
    job: Job, runner: StageRunner, spec: EngineSpec, references: References
) -> AccuracyResult:
    """Checks an engine in a loop, and from a cold start where its first request can matter."""
    duration_s = min(max(job.deadline - time.monotonic(), _MIN_LOOP_S), MAX_LOOP_S)
    if timeout_s := job.config.route_timeout_s:
        duration_s = min(duration_s, timeout_s / 4)
    result = runner.run_task(
        Priority.HIGH, check_tasks.check_repeatedly, spec, references, duration_s
    )
    if result.failure or not job.first_request_matters:
        return result
    cold_start = runner.run_task(Priority.HIGH, check_tasks.check_cold_start, spec, references)
    return result.merge_recheck(cold_start, "in a context that starts with the smallest request")
