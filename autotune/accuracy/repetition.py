"""Finds intermittent faults by running an engine many times."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle

import numpy as np

from autotune.accuracy.checker import AccuracyChecker
from autotune.accuracy.references import References
from autotune.accuracy.result import AccuracyResult
from autotune.model.tensors import Tensors
from autotune.model.workload import Request

# The loop uses at most this many requests, and runs each this many times in a row.
_MAX_REQUESTS = 8
_RUNS_PER_REQUEST = 100


def check_repeatedly(
    checker: AccuracyChecker,
    references: References,
    infer: Callable[[Request], Tensors],
    rerun: Callable[[], Tensors],
    max_run_count: int,
    duration_s: float,
) -> AccuracyResult:
    """Checks every request, then loops until a failure, `max_run_count` runs or `duration_s`.

    `infer` runs a request, and `rerun` runs the last one again. Outputs whose bytes equal those
    that have just passed need no further check, so that the loop runs at the engine's speed.
    """
    result = checker.check_outputs(infer, references)
    deadline, run_count = time.monotonic() + duration_s, result.run_count
    passed_outputs: Tensors = {}

    def check_request(index: int, run: Callable[[Request], Tensors]) -> None:
        nonlocal result

        def run_and_keep(request: Request) -> Tensors:
            nonlocal passed_outputs
            passed_outputs = run(request)
            return passed_outputs

        recheck = checker.check_outputs(run_and_keep, references, [index])
        result = result.merge_recheck(recheck, f"in run {run_count} of a loop")

    stride = -(-len(references.request_indices) // _MAX_REQUESTS)
    indices = cycle(references.request_indices[:: stride or 1])
    last_count = run_count + max_run_count * bool(stride)
    while not result.failure and run_count < last_count and time.monotonic() < deadline:
        run_count += 1
        if (run_count + max_run_count - last_count) % _RUNS_PER_REQUEST == 1:
            check_request(index := next(indices), infer)
        elif not are_identical(outputs := rerun(), passed_outputs):
            check_request(index, lambda _: outputs)
    return replace(result, run_count=run_count)


def are_identical(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(
        array.shape == second[name].shape
        and np.array_equal(array.ravel().view(np.uint8), second[name].ravel().view(np.uint8))
        for name, array in first.items()
    )
