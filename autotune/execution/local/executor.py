"""Runs tasks on this machine's GPUs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from autotune.execution.executor import GetTimeout, Priority
from autotune.execution.local.pool import WorkerPool
from autotune.execution.local.slots import Slots
from autotune.tasks.context import TaskContext


class LocalExecutor:
    remote_store = None

    def __init__(self, workers: WorkerPool, devices: Sequence[int], size: int) -> None:
        self.size = size
        self._workers, self._slots = workers, Slots(devices, size)

    def register_model(self, files: Sequence[Path]) -> None:
        """Does nothing, since local workers read the files in place."""

    def submit[T](
        self,
        task: Callable[..., T],
        context: TaskContext,
        *arguments: Any,
        priority: Priority,
        get_timeout_s: GetTimeout,
        exclusive: bool,
    ) -> T:
        with self._slots.acquire_slot(priority, exclusive=exclusive) as device:
            return self._workers.run_task(get_timeout_s, task, context, device, *arguments)
