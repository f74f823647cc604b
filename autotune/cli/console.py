"""Progress as plain lines on stderr."""

from __future__ import annotations

import sys
from contextlib import suppress

from autotune.errors import escape_controls, truncate_text
from autotune.tuning.events import Note, Progress


def print_message(text: str) -> None:
    with suppress(OSError):  # A closed terminal must not abort the sweep.
        print(escape_controls(text), file=sys.stderr, flush=True)


def format_event(event: Note | Progress) -> str | None:
    if isinstance(event, Note):
        return event.text
    if (row := event.row) is None:
        return None
    if row.passed:
        outcome = f"{row.ms:.4g} ms"
        if event.baseline_score and row.score:
            outcome += f" ({event.baseline_score / row.score:.2f}×)"
    else:
        outcome = f"{row.status.value}: {truncate_text(row.error, 200)}"
    return f"[{row.iter}] {truncate_text(str(row.route), 400) or '(default)'}: {outcome}"


def print_event(event: Note | Progress) -> None:
    if line := format_event(event):
        print_message(line)
