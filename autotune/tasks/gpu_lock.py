"""The lock that keeps other workers off a GPU while one of them times an engine."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

# Each receives True when this process starts to wait for the lock, and False when it has it.
wait_listeners: list[Callable[[bool], None]] = []


@contextmanager
def lock_gpu(lock: Path, *, exclusive: bool) -> Iterator[None]:
    """Holds the file lock `lock`, exclusively or shared. Waiting does not count towards a timeout.

    Shared holders go first. No worker starves, since a waiting one keeps its slot from a new one.
    """
    with lock.open("a") as file:
        _notify_listeners(is_waiting=True)
        fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        _notify_listeners(is_waiting=False)
        yield


def _notify_listeners(is_waiting: bool) -> None:
    for listener in wait_listeners:
        listener(is_waiting)
