"""Errors of a whole job or of one route, and helpers that format their messages."""

import re
import signal
from collections.abc import Iterable
from difflib import get_close_matches
from enum import StrEnum


class TuneError(Exception):
    """The job cannot continue. The message gives the cause and the remedy."""


class MachineError(TuneError):
    """The job failed because of the machine, not its input. A sweep can be resumed."""


def make_write_error(destination: object, error: OSError) -> MachineError:
    return MachineError(f"Cannot write {destination}: {error.strerror or error}.")


class Status(StrEnum):
    """The result category of a route's evaluation."""

    OK = "ok"
    WRONG_OUTPUTS = "wrong_outputs"
    OVER_LIMIT = "over_limit"
    BUILD_ERROR = "build_error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"


class RouteError(Exception):
    """One route failed. The sweep records the failure and continues."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message


class EngineLostError(Exception):
    """The cluster node that stored an engine was lost. Its route is evaluated again."""


def classify_error(status: Status, message: str) -> RouteError:
    """Returns an error with `status`, or with OUT_OF_MEMORY if `message` reports that."""
    is_out_of_memory = re.search(
        r"out.?of.?memory|bad_alloc|failed to allocate", message, re.IGNORECASE
    )
    return RouteError(Status.OUT_OF_MEMORY if is_out_of_memory else status, message)


def format_exit_status(return_code: int) -> str:
    """Returns a verb phrase for `return_code`, which is negative for a signal."""
    if return_code >= 0:
        return f"exited with status {return_code}"
    # The kernel's out-of-memory killer sends SIGKILL, so the process logs no error.
    hint = ", as happens when out of memory" if return_code == -signal.SIGKILL else ""
    return f"was killed by signal {-return_code} ({signal.strsignal(-return_code)}){hint}"


def truncate_text(text: str, max_length: int = 120) -> str:
    """Returns at most `max_length` characters of `text`, then "..." if it was longer."""
    return text if len(text) <= max_length else f"{text[:max_length]}..."


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the closest of `known_names`, or "" if none is close."""
    names_by_lowercase = {candidate.lower(): candidate for candidate in known_names}
    matches = get_close_matches(truncate_text(name).lower(), names_by_lowercase, n=1)
    return f" Did you mean {names_by_lowercase[matches[0]]}?" if matches else ""


def escape_controls(text: str) -> str:
    """Returns `text` with control characters escaped, so that a terminal cannot interpret them."""
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text
    )
