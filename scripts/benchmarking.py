"""What the GPU benchmarks share. Models come from export_models.py."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from autotune.accuracy.repetition import are_identical
from autotune.execution.executor import Priority
from autotune.flags.parse import parse_arguments
from autotune.tasks import benchmark as benchmark_tasks
from autotune.tasks.context import TaskContext
from autotune.tuning.job import DEFAULT_TIMEOUT_S, open_job


def list_model_flags(directory: Path) -> list[str]:
    shapes = directory / "flags.txt"
    flags = [f"--onnx={directory / 'model.onnx'}", f"--loadInputs={directory / 'samples'}"]
    return flags + (shapes.read_text().split() if shapes.exists() else [])


def create_cold_environment() -> dict[str, str]:
    """The driver keeps compiled kernels on disk, so each side gets an empty directory."""
    return os.environ | {"CUDA_CACHE_PATH": tempfile.mkdtemp(dir=Path.cwd(), prefix="cuda-cache-")}


def run_tuning(directory: Path, name: str, *flags: str) -> dict:
    """Runs the command. Returns its winner, with its wall time and the parent's peak memory."""
    arguments = [
        *list_model_flags(directory),
        f"--tuningCacheFile={name}.json",
        f"--saveEngine={name}.plan",
        *flags,
    ]
    start, peak = time.monotonic(), 0
    with Path(f"{name}.log").open("w") as log:
        command = [sys.executable, "-m", "autotune", *arguments]
        process = psutil.Popen(
            command, stdout=log, stderr=subprocess.STDOUT, env=create_cold_environment()
        )
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(Path(f"{name}.log").read_text()[-1500:])
    winner = json.loads(Path(f"{name}.winner.json").read_text())
    return winner | {"wall_s": time.monotonic() - start, "parent_bytes": peak}


def benchmark_engines(
    directory: Path, engines: list[str], count: int = 1, settings: dict[str, str] | None = None
) -> list[list[list[float]]]:
    """Returns the times by benchmark, engine and round. Each benchmark is a new process."""
    specs = [
        benchmark_tasks.EngineSpec(
            Path(engine).absolute(), settings or {}, use_shared_runtime_cache=True
        )
        for engine in engines
    ]
    with open_job(parse_arguments(list_model_flags(directory), Path.cwd()), lambda _: None) as job:
        with ThreadPoolExecutor() as pool:  # Their kernels compile side by side.
            list(
                pool.map(
                    partial(
                        job.run_gpu_task,
                        Priority.HIGH,
                        lambda: DEFAULT_TIMEOUT_S,
                        benchmark_tasks.probe_engine,
                    ),
                    specs,
                )
            )
        results = (
            job.run_gpu_task(
                Priority.HIGH,
                lambda: DEFAULT_TIMEOUT_S,
                benchmark_tasks.benchmark_engines,
                specs,
                math.inf,
                exclusive=True,
            )
            for _ in range(count)
        )
        return [[samples.scores for samples in result.samples] for result in results]


def run_engine(directory: Path, engine: Path) -> tuple[list[dict], bool]:
    """Returns an engine's outputs on each request, and whether further runs repeat them exactly."""
    with open_job(parse_arguments(list_model_flags(directory), Path.cwd()), lambda _: None) as job:
        return job.run_gpu_task(
            Priority.HIGH,
            lambda: DEFAULT_TIMEOUT_S,
            _run_requests,
            benchmark_tasks.EngineSpec(engine, {}),
        )


def _run_requests(
    context: TaskContext, device: int, spec: benchmark_tasks.EngineSpec
) -> tuple[list[dict], bool]:
    engine, requests = (
        benchmark_tasks.LoadedEngine(context, context.create_backend(device), spec),
        context.workload.requests,
    )
    outputs = list(map(engine.infer, requests))
    reruns = zip(map(engine.infer, requests * 3), outputs * 3, strict=True)
    return outputs, all(are_identical(*pair) for pair in reruns)
