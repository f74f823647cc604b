"""What runs on a node: one task, in a forked worker like any other."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import ray

from autotune.accuracy.references import References
from autotune.backends.factory import list_backend_modules
from autotune.config import TuneConfig
from autotune.errors import EngineLostError, RouteError, TuneError
from autotune.execution.local.pool import WorkerPool
from autotune.execution.ray.serialization import ENGINE, FileBundle, deserialize_arguments
from autotune.tasks import setup as setup_tasks
from autotune.tasks.build import BuildResult

_SETUP_TIMEOUT_S = 600


class RemoteTask(NamedTuple):
    job: str  # Names the directory that this job's tasks share on a node.
    config: TuneConfig
    required: Mapping[str, str]  # What this node's environment must be.
    timeout_s: float
    function: Callable[..., Any]
    arguments: bytes
    bundles: Mapping[str, FileBundle]


class IncompatibleNode(NamedTuple):
    node: str
    reason: str


_environments: dict[tuple[str, str | None], dict[str, str]] = {}


def run_remote_task(task: RemoteTask) -> tuple[object, object]:
    """Returns the task's result or error (or IncompatibleNode), and the files of that result."""
    job_directory = get_job_directory(task.job)
    job_directory.mkdir(mode=0o700, exist_ok=True)
    cache_key = task.job, os.environ.get("CUDA_VISIBLE_DEVICES") if "gpu" in task.required else None
    try:
        workers = _get_worker_pool(
            *cache_key, (*setup_tasks.COMMON_MODULES, *list_backend_modules(task.config))
        )
        if task.required and cache_key not in _environments:
            _environments[cache_key] = _describe_environment(
                workers, task.config, "gpu" in task.required
            )
    except (TuneError, RouteError) as error:
        return IncompatibleNode(_get_node_id(), str(error)), None
    for key, expected in task.required.items():
        if (actual := _environments[cache_key].get(key, expected)) != expected:
            return IncompatibleNode(
                _get_node_id(), f"its {key} is {actual}, and the sweep's is {expected}"
            ), None
    with tempfile.TemporaryDirectory(dir=job_directory) as task_directory:
        try:
            arguments = deserialize_arguments(
                task.arguments, task.bundles, job_directory, Path(task_directory), workers.scratch
            )
            result = workers.run_task(lambda: task.timeout_s, task.function, *arguments)
        except ray.exceptions.ObjectLostError as error:
            return EngineLostError(str(error)), None
        except (TuneError, RouteError) as error:
            return error, None
    if isinstance(result, BuildResult):
        data = result.path.read_bytes()
        result.path.unlink()
        return result, {ENGINE: data}
    if isinstance(result, References):
        return result, {path.name: path.read_bytes() for path in result.directory.iterdir()}
    return result, None


def get_job_directory(job: str) -> Path:
    return Path(tempfile.gettempdir(), f"trt-autotune-{job}-{_get_node_id()[:8]}")


def remove_job_directory(job: str) -> None:
    shutil.rmtree(get_job_directory(job), ignore_errors=True)


def _get_node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


@cache
def _get_worker_pool(job: str, devices: str | None, preloaded: tuple[str, ...]) -> WorkerPool:
    """The pool lives as long as this Ray worker, which ends with the job."""
    return WorkerPool(Path(tempfile.mkdtemp(dir=get_job_directory(job))), preloaded)


def _describe_environment(
    workers: WorkerPool, config: TuneConfig, with_gpu: bool
) -> dict[str, str]:
    toolchain = workers.run_task(
        lambda: _SETUP_TIMEOUT_S, setup_tasks.describe_toolchain, config, workers.scratch
    )
    hardware: dict[str, str] = {}
    if with_gpu:
        _, hardware = workers.run_task(
            lambda: _SETUP_TIMEOUT_S, setup_tasks.describe_hardware, config, workers.scratch
        )
    return toolchain.environment | hardware
