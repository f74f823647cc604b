"""Sets a job up: its workers, its backend, its knobs and its workload. Nothing is built here."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.accuracy.references import References
from autotune.backends.base import Toolchain
from autotune.backends.factory import list_backend_modules
from autotune.config import TuneConfig
from autotune.errors import RouteError, TuneError, make_write_error
from autotune.execution.executor import Executor, GetTimeout, Priority, TaskCancelledError
from autotune.execution.local.executor import LocalExecutor
from autotune.execution.local.pool import WorkerPool
from autotune.execution.local.slots import count_usable_cores, count_usable_workers
from autotune.model.workload import Workload
from autotune.space.expression import parse_expression, parse_route
from autotune.space.knobs import Knob
from autotune.space.registry import get_available_knobs
from autotune.tasks import setup as setup_tasks
from autotune.tasks.context import TaskContext
from autotune.tuning.events import EventHandler, Note

if TYPE_CHECKING:
    from autotune.execution.ray.executor import RayExecutor

# The timeout of a task for which no duration has been measured.
DEFAULT_TIMEOUT_S = 6 * 3600


@dataclass(frozen=True)
class Job:
    config: TuneConfig
    event_handler: EventHandler
    workers: WorkerPool
    executor: Executor  # For tasks that need the backend. The others run in `workers`.
    toolchain: Toolchain
    knobs: Mapping[str, Knob]
    workload: Workload
    environment: Mapping[str, str]
    deadline: float  # By time.monotonic.

    @property
    def first_request_matters(self) -> bool:
        """Whether an engine may specialise its kernels for shapes that later requests lack."""
        first, *rest = (request.shapes for request in self.workload.requests)
        return self.toolchain.compiles_on_load and any(shapes != first for shapes in rest)

    @property
    def references_can_fail(self) -> bool:
        """Whether computing the references may reveal bad input, so that it precedes any build."""
        workload = self.workload
        return bool(workload.random_nodes) or any(request.expected for request in workload.requests)

    def run_gpu_task[T](
        self,
        priority: Priority,
        get_timeout_s: GetTimeout,
        task: Callable[..., T],
        *arguments: Any,
        exclusive: bool = False,
    ) -> T:
        """Returns the result of `task(context, device, *arguments)`, once a device is free."""
        context = TaskContext(
            self.config, self.toolchain.builds_use_gpu, self.workload, self.workers.scratch
        )
        return self.executor.submit(
            task,
            context,
            *arguments,
            priority=priority,
            get_timeout_s=get_timeout_s,
            exclusive=exclusive,
        )

    def compute_references(self) -> References | str:
        """Returns ONNX Runtime's outputs, or why it cannot run the model."""
        directory = self.workers.scratch / "references"
        arguments = (self.workload, self.config, directory, count_usable_cores())
        description, timeout_s = "compute the reference outputs", self.config.route_timeout_s
        return run_required_task(
            self.workers,
            description,
            setup_tasks.compute_references,
            *arguments,
            timeout_s=timeout_s,
        )

    def log_message(self, text: str) -> None:
        self.event_handler(Note(text))


def run_required_task[T](
    workers: WorkerPool | RayExecutor,
    description: str,
    task: Callable[..., T],
    *arguments: Any,
    timeout_s: float | None = None,
) -> T:
    """Returns the result of `task`. Its failure ends the job with "Cannot `description`"."""
    try:
        return workers.run_task(lambda: timeout_s or DEFAULT_TIMEOUT_S, task, *arguments)
    except RouteError as error:
        raise TuneError(f"Cannot {description}: {error}.") from None


@contextmanager
def open_workers(
    config: TuneConfig, event_handler: EventHandler, cache_path: Path | None = None
) -> Iterator[WorkerPool]:
    """Engines can be large, so the scratch directory is on the disk of `cache_path`, if given."""
    preloaded = (
        *setup_tasks.COMMON_MODULES,
        *(() if config.ray_address is not None else list_backend_modules(config)),
    )
    try:
        prefix = f".{cache_path.stem}.scratch-" if cache_path else "trt-autotune-"
        scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=cache_path and cache_path.parent))
    except OSError as error:
        raise make_write_error("a scratch directory", error) from None
    log = (lambda text: event_handler(Note(text.rstrip()))) if config.verbose else None
    with WorkerPool(scratch, preloaded, log) as workers:
        yield workers


def describe_toolchain(
    workers: WorkerPool, config: TuneConfig, cluster: RayExecutor | None = None
) -> Toolchain:
    return run_required_task(
        cluster or workers,
        "start the backend",
        setup_tasks.describe_toolchain,
        config,
        workers.scratch,
    )


@contextmanager
def open_job(
    config: TuneConfig,
    event_handler: EventHandler,
    cache_path: Path | None = None,
    started: float | None = None,
) -> Iterator[Job]:
    """--tuningTimeOut counts from `started`."""
    with (
        open_workers(config, event_handler, cache_path) as workers,
        _open_cluster(config, event_handler, workers) as cluster,
    ):
        workers.deadline = (started or time.monotonic()) + (config.timeout_s or math.inf)
        try:
            yield _create_job(config, event_handler, workers, cluster)
        except TaskCancelledError:
            raise TuneError(
                "--tuningTimeOut ran out before any engine could be delivered. Allow more time, "
                "and resume with --continue."
            ) from None


def _open_cluster(
    config: TuneConfig, event_handler: EventHandler, workers: WorkerPool
) -> AbstractContextManager[RayExecutor | None]:
    if config.ray_address is None:
        return nullcontext()
    if not find_spec("ray"):
        raise TuneError("--rayAddress needs Ray. Run: pip install 'trt-autotune[ray]'")
    from autotune.execution.ray.executor import RayExecutor

    return RayExecutor.open_cluster(config, workers, lambda text: event_handler(Note(text)))


def _create_job(
    config: TuneConfig,
    event_handler: EventHandler,
    workers: WorkerPool,
    cluster: RayExecutor | None,
) -> Job:
    setup_arguments: tuple[Any, ...] = (config, workers.scratch)
    reads_engine = config.load_engine and not (config.onnx and config.backend in ("cpu", "trtexec"))
    needs_gpu = not config.skip_inference and not config.dry_run
    with ThreadPoolExecutor() as pool:
        hardware_future = needs_gpu and pool.submit(
            run_required_task,
            cluster or workers,
            "use the GPU",
            setup_tasks.describe_hardware,
            *setup_arguments,
        )
        workload_future = not reads_engine and pool.submit(
            run_required_task,
            workers,
            "read the model",
            setup_tasks.load_model_workload,
            *setup_arguments,
        )
        toolchain = describe_toolchain(workers, config, cluster)
        knobs = get_available_knobs(toolchain.knobs, config)
        # Errors in the input are reported before those of the machine.
        if config.expression is not None:
            parse_expression(config.expression, knobs)
        parse_route(config.set_route or "", knobs)
        workload = workload_future.result() if workload_future else None
        devices, hardware = (
            hardware_future.result() if hardware_future else (config.devices or (0,), {})
        )
    workload = workload or run_required_task(
        workers,
        "read the engine",
        setup_tasks.load_engine_workload,
        *setup_arguments,
        devices[0],
        config.load_engine,
    )
    environment = toolchain.environment | hardware
    if cluster and needs_gpu:
        cluster.require_environment(environment, toolchain.builds_use_gpu)
    model_bytes = sum(path.stat().st_size for path in workload.model_files)
    worker_count = 1 if toolchain.builds_use_gpu else count_usable_workers(model_bytes)
    executor = cluster or LocalExecutor(
        workers, devices, config.jobs or max(worker_count, len(devices))
    )
    return Job(
        config,
        event_handler,
        workers,
        executor,
        toolchain,
        knobs,
        workload,
        environment,
        workers.deadline,
    )
