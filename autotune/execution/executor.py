"""The interface through which a job runs the tasks that need a backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from pathlib import Path
from typing import Any, Protocol

from autotune.store.engine_store import RemoteEngineStore
from autotune.tasks.context import TaskContext

# Returns a timeout in seconds. It is polled, since the timeout may change while a task runs.
type GetTimeout = Callable[[], float]


class Priority(IntEnum):
    """A lower value is served first, so that finishing a route precedes starting one."""

    HIGH = auto()
    MEASURE = auto()
    BUILD = auto()


class TaskCancelledError(Exception):
    """The job's deadline has passed, or the job has ended."""


class Executor(Protocol):
    @property
    def size(self) -> int:
        """How many tasks can run at once."""

    @property
    def remote_store(self) -> RemoteEngineStore | None:
        """Where built engines stay until they are fetched. None if they are local files."""

    def register_model(self, files: Sequence[Path]) -> None:
        """Declares that a task which gets the model `files[0]` also needs the other `files`."""

    def submit[T](
        self,
        task: Callable[..., T],
        context: TaskContext,
        *arguments: Any,
        priority: Priority,
        get_timeout_s: GetTimeout,
        exclusive: bool,
    ) -> T:
        """Runs `task(context, device, *arguments)` in a worker, and blocks until it returns.

        No other task runs beside an `exclusive` one. A crash or a timeout raises RouteError.
        """
