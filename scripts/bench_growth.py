"""Measures how the time and memory of range collection and the accuracy check scale with size.

python scripts/bench_growth.py
"""

import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from autotune.accuracy.checker import AccuracyChecker
from autotune.flags.parse import parse_arguments
from autotune.tasks import setup as setup_tasks

THREAD_COUNT = 2


def save_model(graph: str, input_shape: tuple[int, ...], request_count: int = 4) -> None:
    """Writes `graph`, in ONNX text syntax, to the file m, and random requests to samples/."""
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {graph}'), "m")
    Path("samples").mkdir()
    rng = np.random.default_rng(0)
    for index in range(request_count):
        np.savez(f"samples/{index}.npz", x=rng.standard_normal(input_shape, np.float32))


def measure_duration(function: Callable[[], object]) -> float:
    start_time = time.monotonic()
    function()
    return time.monotonic() - start_time


def measure_ranges(node_count: int) -> str:
    nodes = [f"v{i + 1} = {('Tanh', 'Neg')[i % 2]}(v{i})" for i in range(node_count)]
    graph = f"(float[4,8] x) => (float[4,8] v{node_count}) {{ v0 = Abs(x) {' '.join(nodes)} }}"
    save_model(graph, (4, 8))
    config = parse_arguments(["--onnx=m", "--loadInputs=samples"], Path.cwd())
    workload = setup_tasks.load_model_workload(config, Path.cwd())
    arguments = (workload, config.onnx, Path("ranges.json"), THREAD_COUNT)
    return f"{measure_duration(lambda: setup_tasks.collect_ranges(*arguments)):.2f} s"


def measure_check() -> str:
    """Checks the reference outputs, with their floats rounded to FP16."""
    config = parse_arguments(["--onnx=m", "--loadInputs=samples"], Path.cwd())
    workload = setup_tasks.load_model_workload(config, Path.cwd())
    start_time = time.monotonic()
    references = setup_tasks.compute_references(workload, config, Path("r"), THREAD_COUNT)
    reference_s = time.monotonic() - start_time
    outputs = (
        {
            name: array.astype("f2").astype("f4") if array.dtype.kind == "f" else array
            for name, array in references[index].outputs.items()
        }
        for index in range(len(workload.requests))
    )
    output_iterator = iter(list(outputs))  # Computed now, outside the timed call.
    checker = AccuracyChecker(workload, config.accuracy, Path.cwd())
    check_s = measure_duration(
        lambda: checker.check_outputs(lambda _: next(output_iterator), references)
    )
    return f"references {reference_s:.2f} s, one check {check_s:.2f} s"


def measure_ties(k: int) -> str:
    signature = f"(float[1,{10 * k}] x) => (float[1,{k}] y, int64[1,{k}] ids)"
    save_model(f"{signature} <int64[1] k = {{{k}}}> {{ y, ids = TopK(x, k) }}", (1, 10 * k))
    return measure_check()


def measure_outputs(size_mib: int) -> str:
    tensor = f"float[{size_mib},256,1024]"
    save_model(f"({tensor} x) => ({tensor} y) {{ y = Abs(x) }}", (size_mib, 256, 1024))
    return measure_check()


def run_case(function: Callable[[int], str], size: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        result = function(size)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{function.__name__}({size}): {result}; peak memory {peak_mib} MiB", flush=True)


if __name__ == "__main__":
    cases = {measure_ranges: 1000, measure_ties: 1000, measure_outputs: 10}
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for function, size in cases.items():
            for factor in (1, 10):
                pool.submit(run_case, function, factor * size).result()
