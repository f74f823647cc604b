"""The tasks that check an engine as it will be deployed: alone in a process, with no timing."""

from __future__ import annotations

import math
from dataclasses import replace

from autotune.accuracy.references import References
from autotune.accuracy.result import AccuracyResult
from autotune.config import AccuracyConfig
from autotune.tasks.benchmark import EngineSpec, LoadedEngine, create_checker
from autotune.tasks.context import TaskContext


def check_repeatedly(
    context: TaskContext, device: int, spec: EngineSpec, references: References, duration_s: float
) -> AccuracyResult:
    """Checks every request, then runs the engine in a loop for at most `duration_s`."""
    from autotune.accuracy import repetition

    backend = context.create_backend(device)
    engine = LoadedEngine(context, backend, spec)
    checker, max_run_count = create_checker(context, spec), backend.sampling.repeat_run_count
    with context.lock_gpu(device, exclusive=False):
        return repetition.check_repeatedly(
            checker,
            references,
            engine.infer,
            engine.runner.compute_outputs,
            max_run_count,
            duration_s,
        )


def check_cold_start(
    context: TaskContext, device: int, spec: EngineSpec, references: References
) -> AccuracyResult:
    """Checks each profile in a new context: on its smallest request, and then on its largest.

    A context may fit its kernels to its first request. This is a task of its own, since a second
    context inherits the kernels of the first.
    """
    requests, indices = context.workload.requests, list[int]()
    by_size = sorted(
        references.request_indices,
        key=lambda index: sum(map(math.prod, requests[index].shapes.values())),
    )
    for profile_index in dict.fromkeys(request.profile_index for request in requests):
        in_profile = [index for index in by_size if requests[index].profile_index == profile_index]
        indices += [*in_profile[:1], *in_profile[-1:]]
    engine = LoadedEngine(context, context.create_backend(device), spec, warm=False)
    return create_checker(context, spec).check_outputs(engine.infer, references, indices)


def measure_relative_error(
    context: TaskContext, device: int, spec: EngineSpec, references: References
) -> float:
    """Returns the largest loss of an engine under the default rule, whatever the user's rule is."""
    context = replace(context, config=replace(context.config, accuracy=AccuracyConfig()))
    engine = LoadedEngine(context, context.create_backend(device), spec)
    result = create_checker(context, spec).check_outputs(engine.infer, references)
    return max(result.losses.values(), default=0)
