"""Sends tasks to a Ray cluster. Ray decides where and when each runs."""

from __future__ import annotations

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from autotune.accuracy.references import References
from autotune.config import TuneConfig
from autotune.errors import EngineLostError, TuneError
from autotune.execution.executor import GetTimeout, Priority, TaskCancelledError
from autotune.execution.local.pool import WorkerPool
from autotune.execution.ray import node
from autotune.execution.ray.serialization import ENGINE, ArgumentSerializer, write_files
from autotune.store.atomic import write_atomically
from autotune.store.engine_store import RemoteEngineStore
from autotune.tasks import build as build_tasks
from autotune.tasks.context import TaskContext

_POLL_S = 0.2
_MAX_NODE_LOSSES = 5
_CLEANUP_TIMEOUT_S = 10


class RayExecutor:
    """An `Executor`. Its built engines stay in Ray's object store until they are fetched."""

    def __init__(
        self, config: TuneConfig, local: WorkerPool, log_message: Callable[[str], None]
    ) -> None:
        self._config, self._local, self._log_message = config, local, log_message
        self._job_id, self._serializer = uuid.uuid4().hex[:12], ArgumentSerializer(local.scratch)
        self._excluded_nodes: set[str] = set()
        self._remote_engines: set[str] = set()  # The hashes of those not yet fetched.
        self._required: Mapping[str, str] = {}
        self._builds_use_gpu = True

    @classmethod
    @contextmanager
    def open_cluster(
        cls, config: TuneConfig, local: WorkerPool, log_message: Callable[[str], None]
    ) -> Iterator[RayExecutor]:
        address, owns_connection = config.ray_address, not ray.is_initialized()
        try:
            if owns_connection:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise TuneError(f"Cannot reach Ray at {address}: {error}") from None
        cluster = cls(config, local, log_message)
        try:
            yield cluster
        finally:
            cluster._remove_node_files()
            if owns_connection:
                ray.shutdown()

    def require_environment(self, environment: Mapping[str, str], builds_use_gpu: bool) -> None:
        """Excludes from further tasks each node whose edition, version or GPU differs."""
        self._required = {key: environment[key] for key in ("edition", "version", "gpu")}
        self._builds_use_gpu = builds_use_gpu

    def register_model(self, files: Sequence[Path]) -> None:
        self._serializer.model_files[files[0]] = files

    @property
    def size(self) -> int:
        """How many tasks can run now. It changes as nodes join and leave."""
        kind = "GPU" if self._has_gpus and self._builds_use_gpu else "CPU"
        return self._config.jobs or max(
            1, int(sum(info["Resources"].get(kind, 0) for info in self._list_nodes()))
        )

    @property
    def remote_store(self) -> RemoteEngineStore:
        return self

    def submit[T](
        self,
        task: Callable[..., T],
        context: TaskContext,
        *arguments: Any,
        priority: Priority,
        get_timeout_s: GetTimeout,
        exclusive: bool,
    ) -> T:
        """Ray decides the order. It gives each task one GPU to itself, as device 0."""
        return self.run_task(get_timeout_s, task, context, 0, *arguments)

    def run_task[T](
        self, get_timeout_s: GetTimeout, function: Callable[..., T], *arguments: Any
    ) -> T:
        data, bundles = self._serializer.serialize_arguments(arguments)
        needs_gpu = self._builds_use_gpu or function is not build_tasks.build_engine
        required = {k: v for k, v in self._required.items() if needs_gpu or k != "gpu"}
        remote_task = node.RemoteTask(
            self._job_id, self._config, required, get_timeout_s(), function, data, bundles
        )
        node_loss_count = 0
        while True:
            try:
                remote_task = remote_task._replace(timeout_s=get_timeout_s())
                if (outcome := self._try_task(remote_task, needs_gpu, get_timeout_s)) is None:
                    continue
                result, files = outcome
            except RayError as error:
                node_loss_count += 1  # The node was lost, so the route has not failed.
                if isinstance(error, RayTaskError) or node_loss_count == _MAX_NODE_LOSSES:
                    raise TuneError(f"A Ray task failed: {error}") from None
                continue
            if isinstance(result, node.IncompatibleNode):
                self._exclude_node(result)
            elif isinstance(result, Exception):
                raise result
            else:
                received: T = self._receive_result(result, files)
                return received

    def fetch_engine(self, sha256: str, path: Path) -> None:
        """Writes a remote engine to `path`. Does nothing if it has been fetched."""
        if sha256 in self._remote_engines:
            try:
                with write_atomically(path, durable=False) as staged:
                    (chunk,) = self._serializer.engines[sha256]  # A node sends it in one chunk.
                    staged.write_bytes(ray.get(chunk)[ENGINE])
            except RayError as error:
                raise EngineLostError(str(error)) from None
            self._remote_engines.discard(sha256)
            del self._serializer.engines[sha256]  # The driver's own copy outlives any node.

    def forget_engine(self, sha256: str) -> None:
        self._remote_engines.discard(sha256)
        self._serializer.engines.pop(sha256, None)

    def _try_task(
        self, remote_task: node.RemoteTask, needs_gpu: bool, get_timeout_s: GetTimeout
    ) -> tuple[Any, Any] | None:
        """Returns None if the task must be sent again, with a timeout that has since been lowered.

        Only its node can enforce that, since the task may still be queued.
        """
        started = time.monotonic()
        label_selector = (
            {"ray.io/node-id": f"!in({','.join(sorted(self._excluded_nodes))})"}
            if self._excluded_nodes
            else {}
        )
        gpu_count = int(needs_gpu and self._has_gpus)
        task = ray.remote(
            num_returns=2,
            max_retries=0,
            max_calls=0,
            num_gpus=gpu_count,
            label_selector=label_selector,
        )
        result, files = task(node.run_remote_task).remote(remote_task)
        while not ray.wait([result], timeout=_POLL_S)[0]:
            if time.monotonic() >= self._local.deadline:
                ray.cancel(result)
                raise TaskCancelledError
            if get_timeout_s() < min(remote_task.timeout_s, time.monotonic() - started):
                ray.cancel(result)
                return None
        return ray.get(result), files

    def _receive_result(self, result: Any, files: Any) -> Any:
        scratch = self._local.scratch
        if isinstance(result, build_tasks.BuildResult):
            # A sparse file of the engine's size is its placeholder until it is fetched.
            with (path := scratch / f"{uuid.uuid4().hex}.plan").open("wb") as placeholder:
                placeholder.truncate(result.size)
            self._serializer.engines[result.sha256] = [files]
            self._remote_engines.add(result.sha256)
            return result._replace(path=path)
        if isinstance(result, References):
            write_files([files], directory := scratch / "references")
            return replace(result, directory=directory)
        return result

    def _exclude_node(self, incompatible: node.IncompatibleNode) -> None:
        if incompatible.node not in self._excluded_nodes:
            self._excluded_nodes.add(incompatible.node)
            self._log_message(
                f"The Ray node {incompatible.node[:8]} is left out: {incompatible.reason}"
            )
        if not any(
            info["Resources"].get("GPU" if self._has_gpus else "CPU") for info in self._list_nodes()
        ):
            raise TuneError(f"No Ray node can run this sweep: {incompatible.reason}")

    def _list_nodes(self) -> list[dict[str, Any]]:
        return [
            info
            for info in ray.nodes()
            if info["Alive"] and info["NodeID"] not in self._excluded_nodes
        ]

    @property
    def _has_gpus(self) -> bool:
        return self._config.backend != "cpu" and any(
            "GPU" in info["Resources"] for info in ray.nodes()
        )

    def _remove_node_files(self) -> None:
        with suppress(RayError):
            tasks = [
                ray.remote(num_cpus=0, label_selector={"ray.io/node-id": info["NodeID"]})(
                    node.remove_job_directory
                ).remote(self._job_id)
                for info in ray.nodes()
                if info["Alive"]
            ]
            ray.wait(tasks, num_returns=len(tasks), timeout=_CLEANUP_TIMEOUT_S)
