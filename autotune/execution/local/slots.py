"""How many workers may run at once, and on which GPU."""

from __future__ import annotations

import heapq
import math
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, cycle, islice
from pathlib import Path

import psutil

# A worker's memory without the model, and how many copies of the model a build holds.
_WORKER_BYTES = 1 << 30
_MODEL_COPIES = 6


def count_usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    limits = [len(os.sched_getaffinity(0))]
    for directory in _list_cgroups(cgroup):
        version_1 = _read_integers(directory / "cpu.cfs_quota_us") + _read_integers(
            directory / "cpu.cfs_period_us"
        )
        if len(quota := _read_integers(directory / "cpu.max") or version_1) == 2 and quota[0] > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def count_usable_workers(model_bytes: int, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    limits = [psutil.virtual_memory().available]
    for directory in _list_cgroups(cgroup):
        limits += _read_integers(directory / "memory.max") + _read_integers(
            directory / "memory.limit_in_bytes"
        )
    worker_count = min(limits) // (_WORKER_BYTES + _MODEL_COPIES * model_bytes)
    return max(1, min(count_usable_cores(cgroup), worker_count))


def _list_cgroups(root: Path) -> Iterator[Path]:
    """Yields this process's control groups and their ancestors, any of which may hold a limit."""
    yield root
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            cgroup_path = Path(path.lstrip("/"))
            yield from (root / controllers / part for part in (cgroup_path, *cgroup_path.parents))


def _read_integers(path: Path) -> list[int]:
    try:
        return list(map(int, path.read_text().split()))
    except (OSError, ValueError):  # No such controller, or "max".
        return []


class Slots:
    """Each slot is the right to run one worker on one device. The lowest priority value goes first.

    A task gets the device with the most free slots, and of equals the first listed. So the final
    benchmark, the final check and the reports, which find every slot free, run on one GPU.
    """

    def __init__(self, devices: Sequence[int], jobs: int) -> None:
        self.size = jobs
        self._free = Counter(islice(cycle(devices), jobs))
        self._waiting: list[tuple[int, int]] = []
        self._tickets = count()
        self._changed = threading.Condition()

    @contextmanager
    def acquire_slot(self, priority: int, *, exclusive: bool = False) -> Iterator[int]:
        slot_count = self.size if exclusive else 1
        with self._changed:
            heapq.heappush(self._waiting, ticket := (priority, next(self._tickets)))
            self._changed.wait_for(
                lambda: self._waiting[0] == ticket and self._free.total() >= slot_count
            )
            heapq.heappop(self._waiting)
            device = max(self._free, key=self._free.__getitem__)
            taken = self._free.copy() if exclusive else Counter([device])
            self._free.subtract(taken)
            self._changed.notify_all()
        try:
            yield device
        finally:
            with self._changed:
                self._free.update(taken)
                self._changed.notify_all()
