"""The live progress display, and the summary at the end of a sweep."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from autotune.cli.console import format_event, print_event, print_message
from autotune.errors import escape_controls, truncate_text
from autotune.manifest import EngineManifest
from autotune.report.result import Result
from autotune.report.summary import summarize_winner
from autotune.tuning.events import EventHandler, Note, Progress


@contextmanager
def open_display() -> Iterator[EventHandler]:
    """Yields a handler that prints events, with a live status line if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield print_event
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True, highlight=False)
    with console.status("Starting") as status:

        def show_event(event: Note | Progress) -> None:
            if line := format_event(event):
                has_failed = isinstance(event, Progress) and event.row and not event.row.passed
                console.print(Text(escape_controls(line), "yellow" if has_failed else ""))
            if isinstance(event, Progress):
                status.update(Text(format_status(event)))

        yield show_event


def format_status(event: Progress) -> str:
    total = (
        ""
        if event.remaining is None or event.remaining > 1e12
        else f" of {event.done + event.remaining}"
    )
    parts = [f"{event.done}{total} done", f"{event.running} running"]
    if (best := event.best) and best.score:
        parts.append(
            f"best {best.ms:.4g} ms ({(event.baseline_score or best.score) / best.score:.2f}×)"
        )
    if event.seconds_left is not None and event.seconds_left < 1e9:
        parts.append(f"about {timedelta(seconds=round(event.seconds_left))} left")
    return " · ".join(parts)


def print_summary(result: Result, winner: EngineManifest) -> None:
    environment = winner["environment"]
    files = {name.capitalize(): str(path) for name, path in result.written.items()}
    if "Engine" in files:
        files["Engine"] += f" (for {environment['edition']} {environment['version']})"
    lines = summarize_winner(winner, result.rows) | files
    title_width = max(map(len, lines))
    print_message("")
    for title, text in lines.items():
        print_message(f"  {title:{title_width}}  {truncate_text(text, 2000)}")
    print_message("")
