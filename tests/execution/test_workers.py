import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from autotune.errors import RouteError, Status
from autotune.execution.local.pool import LOG_BYTES, WorkerPool
from autotune.execution.local.slots import Slots, count_usable_cores, count_usable_workers
from autotune.tasks.gpu_lock import lock_gpu


@pytest.fixture
def workers(tmp_path):
    (tmp_path / "scratch").mkdir()
    with WorkerPool(tmp_path / "scratch", ["tests.execution.test_workers"]) as pool:
        yield pool
    assert not (tmp_path / "scratch").exists()


def exit_with_signal(signal_number):
    print("[E] the first error\n[E] a later one", flush=True)
    os.kill(os.getpid(), signal_number)


def write_logs_forever(pid_file):
    pid_file.write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    while True:
        print("x" * 1000)


def hold_gpu_lock(lock, seconds):
    with lock_gpu(lock, exclusive=True):
        start = time.monotonic()
        time.sleep(seconds)
        return start, time.monotonic()


@pytest.mark.parametrize(
    ("signal_number", "status"),
    [(signal.SIGSEGV, Status.CRASH), (signal.SIGKILL, Status.OUT_OF_MEMORY)],
)
def test_a_worker_crash_fails_one_task_and_names_the_signal_and_the_first_error(
    workers, signal_number, status
):
    with pytest.raises(
        RouteError, match=rf"signal {int(signal_number)} .*the first error"
    ) as exception_info:
        workers.run_task(lambda: 60, exit_with_signal, signal_number)
    assert exception_info.value.status is status
    assert workers.run_task(lambda: 60, sum, [1, 2]) == 3


def test_a_worker_that_times_out_is_killed_with_its_children(workers, tmp_path):
    workers.run_task(lambda: 60, sum, [])
    with pytest.raises(RouteError) as exception_info:
        workers.run_task(lambda: 2, write_logs_forever, tmp_path / "pid")
    assert exception_info.value.status is Status.TIMEOUT
    assert len(exception_info.value.message) < LOG_BYTES
    pid, deadline = int((tmp_path / "pid").read_text()), time.monotonic() + 20
    while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_exclusive_gpu_locks_do_not_overlap_and_waiting_is_not_timed(workers, tmp_path):
    workers.run_task(lambda: 60, sum, [])
    with ThreadPoolExecutor() as pool:
        intervals = sorted(
            pool.map(
                lambda _: workers.run_task(lambda: 2, hold_gpu_lock, tmp_path / "lock", 0.7),
                range(4),
            )
        )
    assert all(before[1] <= after[0] for before, after in pairwise(intervals))


@pytest.mark.parametrize("jobs", [2, 4])
def test_tasks_spread_over_the_devices_and_an_idle_machine_gives_the_first(jobs):
    slots = Slots([5, 2], jobs)
    with slots.acquire_slot(0) as first, slots.acquire_slot(0) as second:
        assert (first, second) == (5, 2)
    with slots.acquire_slot(0, exclusive=True) as exclusive_device:
        assert exclusive_device == 5
    for _ in range(jobs):
        with slots.acquire_slot(0) as device:
            assert device == 5


def test_a_control_group_bounds_the_workers():
    Path("cpu.max").write_text("max 100000")
    assert count_usable_cores(Path()) == len(os.sched_getaffinity(0))
    Path("memory.max").write_text(str(3 << 30))
    assert count_usable_workers(1 << 28, Path()) == 1
    Path("cpu.max").write_text("50000 100000")
    assert count_usable_cores(Path()) == 1
