"""Runs tasks in forked workers. Any thread may call `run_task`, which blocks."""

from __future__ import annotations

import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from autotune.errors import MachineError, RouteError, Status, classify_error, format_exit_status
from autotune.execution.executor import GetTimeout, TaskCancelledError

LOG_BYTES = 8192
_POLL_S = 0.05
# The server gets the caller's sys.path directly, so that trtexec keeps the caller's PYTHONPATH.
_START_SERVER = """
import json, sys
settings = json.loads(sys.argv[1])
sys.path[:] = settings.pop("sys_path")
from autotune.execution.local.fork_server import main
main(**settings)
"""


class WorkerPool:
    """Leaving the `with` block, or this process's exit, kills all workers and removes `scratch`."""

    def __init__(
        self, scratch: Path, modules: Sequence[str], on_log: Callable[[str], None] | None = None
    ) -> None:
        self.scratch = scratch
        self.deadline = math.inf  # By time.monotonic. Tasks are cancelled from then on.
        self._on_log = on_log
        self._socket, child_socket = socket.socketpair()
        settings = {
            "sys_path": list(map(os.path.abspath, sys.path)),
            "descriptor": child_socket.fileno(),
            "scratch": str(scratch),
            "modules": modules,
        }
        with child_socket:
            self._server = subprocess.Popen(
                [sys.executable, "-c", _START_SERVER, json.dumps(settings)],
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent alone.
            )

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.deadline = 0
        self._socket.close()
        self._server.wait()

    def run_task[T](
        self, get_timeout_s: GetTimeout, function: Callable[..., T], *arguments: Any
    ) -> T:
        """Returns the task's result, or raises its error. A crash or a timeout is a RouteError."""
        if time.monotonic() >= self.deadline:
            raise TaskCancelledError
        pairs = [socket.socketpair() for _ in range(3)]
        with (
            pairs[1][0] as log,
            pairs[2][0] as control_socket,
            Connection(pairs[0][0].detach()) as channel,
        ):
            try:
                socket.send_fds(
                    self._socket, [b"."], [child_socket.fileno() for _, child_socket in pairs]
                )
                for _, child_socket in pairs:
                    child_socket.close()
                channel.send((function, arguments))
            except OSError as error:
                raise MachineError(f"Cannot start a worker: {error}.") from None
            result: T = self._wait_for_result(channel, log, control_socket, get_timeout_s)
            return result

    def _wait_for_result(
        self,
        channel: Connection,
        log: socket.socket,
        control_socket: socket.socket,
        get_timeout_s: GetTimeout,
    ) -> Any:
        sources: list[Any] = [channel, log]
        log_tail, elapsed_s, is_working, previous_time = b"", 0.0, True, time.monotonic()
        while True:
            ready = wait([*sources, control_socket], _POLL_S)
            now = time.monotonic()
            elapsed_s, previous_time = elapsed_s + is_working * (now - previous_time), now
            if log in ready:
                if not (text := log.recv(1 << 16)):
                    sources.remove(log)
                log_tail = (log_tail + text)[-LOG_BYTES:]
                if self._on_log and text:
                    self._on_log(text.decode(errors="replace"))
            if channel in ready:
                try:
                    kind, value = channel.recv()
                except (EOFError, OSError):
                    sources.remove(channel)
                    continue
                if kind == "error":
                    raise value
                if kind == "result":
                    return value
                is_working = not value
            elif control_socket in ready:
                raise _make_exit_error(control_socket.recv(16), log_tail)
            if now >= self.deadline:
                raise TaskCancelledError
            if elapsed_s > get_timeout_s():
                raise RouteError(
                    Status.TIMEOUT,
                    f"timed out after {get_timeout_s():g} s{_get_last_error_line(log_tail)}",
                )


def _make_exit_error(exit_status: bytes, log: bytes) -> Exception:
    if not exit_status:
        return MachineError("The fork server exited unexpectedly.")
    code = int(exit_status)
    if code == -signal.SIGTERM:
        return MachineError("A worker was told to terminate (SIGTERM).")
    return classify_error(
        Status.CRASH, f"the worker {format_exit_status(code)}{_get_last_error_line(log)}"
    )


def _get_last_error_line(log: bytes) -> str:
    lines = log.decode(errors="replace").partition("Fatal Python error")[0].strip().splitlines()
    errors = [line for line in lines if "[E]" in line]
    return f": {(errors[0] if errors else lines[-1])[:300]}" if lines else ""
