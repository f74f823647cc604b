"""The clean process that workers fork from: libraries imported, CUDA untouched.

For each task the parent sends three descriptors: a channel to the worker, the worker's log, and a
control socket. Closing that socket kills the worker, and its exit status is written to it.
"""

from __future__ import annotations

import os
import select
import shutil
import signal
import socket
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from autotune.execution.local import worker

_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS")


def serve_requests(parent: socket.socket, scratch: Path) -> None:
    control_sockets: dict[int, socket.socket] = {}
    killed_pids: set[int] = set()
    wakeup_reader, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm signals us all; the parent decides.
    try:
        while True:
            pid_by_descriptor = {
                control_socket.fileno(): pid
                for pid, control_socket in control_sockets.items()
                if pid not in killed_pids
            }
            poller = select.poll()
            for descriptor in (parent.fileno(), wakeup_reader, *pid_by_descriptor):
                poller.register(descriptor, select.POLLIN)
            for descriptor, _ in poller.poll():
                if descriptor in pid_by_descriptor:
                    killed_pids.add(pid_by_descriptor[descriptor])
                    _kill_worker(pid_by_descriptor[descriptor])
                elif descriptor == wakeup_reader:
                    os.read(wakeup_reader, 4096)
                elif received := socket.recv_fds(parent, 1, 3)[1]:
                    control_sockets[_fork_worker(received[0], received[1], scratch)] = (
                        socket.socket(fileno=received[2])
                    )
                else:
                    return
            while control_sockets and (
                ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            ):
                killed_pids.discard(ended.si_pid)
                with suppress(OSError), control_sockets.pop(ended.si_pid) as control_socket:
                    control_socket.send(str(_reap_child(ended.si_pid, scratch)).encode())
    finally:
        for pid in control_sockets:
            _kill_worker(pid)
        for pid in control_sockets:
            _reap_child(pid, scratch)
        shutil.rmtree(scratch, ignore_errors=True)


def _fork_worker(channel: int, log: int, scratch: Path) -> int:
    if (pid := os.fork()) == 0:
        worker.run_worker(channel, log, scratch / str(os.getpid()))
    os.close(channel)
    os.close(log)
    return pid


def _kill_worker(pid: int) -> None:
    for kill in (os.kill, os.killpg):  # A new worker has yet to lead its own group.
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _reap_child(pid: int, scratch: Path) -> int:
    _kill_worker(pid)
    _, status = os.waitpid(pid, 0)
    shutil.rmtree(scratch / str(pid), ignore_errors=True)
    return os.waitstatus_to_exitcode(status)


def main(descriptor: int, scratch: str, modules: list[str]) -> NoReturn:
    """Imports `modules`, then serves the parent on the socket `descriptor` until it closes."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would report on the user's model.
    original = {name: os.environ[name] for name in _THREAD_VARIABLES if name in os.environ}
    # Threads do not survive a fork, and the workers fill the cores as it is.
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    for module in modules:
        with suppress(Exception):  # The task that needs it reports the cause.
            import_module(module)
    for name in _THREAD_VARIABLES:  # The programs that workers run get the caller's values.
        del os.environ[name]
    os.environ.update(original)
    with suppress(ConnectionError):
        serve_requests(socket.socket(fileno=descriptor), Path(scratch))
    os._exit(0)
