"""The arguments that all tasks of a job have in common."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from autotune.backends.base import Backend
from autotune.backends.factory import create_backend
from autotune.config import TuneConfig
from autotune.model.workload import Workload
from autotune.tasks.gpu_lock import lock_gpu


@dataclass(frozen=True)
class TaskContext:
    config: TuneConfig
    builds_use_gpu: bool
    workload: Workload
    scratch: Path

    def create_backend(self, device: int) -> Backend:
        return create_backend(self.config, device, self.scratch)

    def lock_gpu(self, device: int, *, exclusive: bool) -> AbstractContextManager[None]:
        return lock_gpu(self.scratch / f"gpu{device}.lock", exclusive=exclusive)
