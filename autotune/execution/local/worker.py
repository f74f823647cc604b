"""A worker process. It runs one task, in its own directory and process group."""

from __future__ import annotations

import ctypes
import errno
import faulthandler
import os
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from autotune.errors import RouteError, Status, TuneError, classify_error, make_write_error
from autotune.tasks.gpu_lock import wait_listeners

_PR_SET_PDEATHSIG = 1


def run_worker(channel: int, log: int, directory: Path) -> NoReturn:
    try:
        os.setsid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Crashes are routine, and cores are huge.
        for target in (1, 2):
            os.dup2(log, target)
        faulthandler.enable()
        os.set_inheritable(channel, False)
        parent = Connection(channel)
        wait_listeners.append(lambda is_waiting: parent.send(("is_waiting", is_waiting)))
        directory.mkdir()
        os.chdir(directory)
        parent.send(_run_task(parent))
        sys.stdout.flush()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _run_task(parent: Connection) -> tuple[str, object]:
    try:
        function, arguments = parent.recv()
        return "result", function(*arguments)
    except (TuneError, RouteError) as error:
        return "error", error
    except MemoryError:
        return "error", RouteError(Status.OUT_OF_MEMORY, "the host ran out of memory")
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return "error", make_write_error("an engine or a scratch file", error)
        traceback.print_exc()
        return "error", classify_error(Status.CRASH, f"{type(error).__name__}: {error}")
