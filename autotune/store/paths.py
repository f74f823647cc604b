"""The files of one sweep: its cache, its winner and its state directory."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import TuneError, make_write_error

_BASELINE_FILE_NAME = "baseline.json"


class UsedPath(NamedTuple):
    role: str  # For messages: a flag, or a phrase such as "the winner file".
    path: Path
    is_tree: bool = False  # The role also applies to every path under this directory.


@dataclass(frozen=True)
class SweepFiles:
    cache: Path

    @cached_property
    def _prefix(self) -> str:
        """The cache's stem, or its whole name if another cache with that stem owns the state."""
        stem, name = self.cache.stem, self.cache.name
        if self.cache.with_name(f"{name}.state").exists() and name != stem:
            return name
        owner = read_json(self.cache.with_name(f"{stem}.state") / _BASELINE_FILE_NAME).get(
            "cache", name
        )
        is_taken = Path(owner).stem == stem and self.cache.with_name(Path(owner).name).exists()
        return name + "_" * (name == stem) if is_taken and owner != name else stem

    @property
    def winner(self) -> Path:
        return self.cache.with_name(f"{self._prefix}.winner.json")

    @property
    def state(self) -> Path:
        return self.cache.with_name(f"{self._prefix}.state")

    @property
    def baseline(self) -> Path:
        return self.state / _BASELINE_FILE_NAME

    def get_engine_path(self, sha256: str) -> Path:
        return self.state / "engines" / f"{sha256}.plan"

    def list_paths(self) -> list[UsedPath]:
        return [
            UsedPath("--tuningCacheFile", self.cache),
            UsedPath("the winner file", self.winner),
            UsedPath("the state directory", self.state, is_tree=True),
        ]

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Locks the sweep. The kernel releases a dead process's lock, so none is ever stale."""
        path = self.cache.with_name(f".{self.cache.stem}.lock")
        while True:
            with path.open("a") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise TuneError(
                        f"Another process is tuning with {self.cache}. Wait for it, or give "
                        "another --tuningCacheFile."
                    ) from None
                # With no links, the previous owner has just deleted this file: retry on a new one.
                if os.fstat(file.fileno()).st_nlink:
                    try:
                        yield
                    finally:
                        path.unlink(missing_ok=True)
                    return

    def find_unused_path(self, suffix: str) -> Path:
        """Returns a path next to the cache, with the lowest unused number for `{}` in `suffix`."""
        names = (f"{self.cache.stem}.{suffix.replace('{}', str(n))}" for n in count(1))
        return next(path for path in map(self.cache.with_name, names) if not os.path.lexists(path))

    def move_aside(self) -> Path | None:
        """Moves the sweep's files to a new directory and returns it, or None if there are none."""
        existing_paths = list(filter(os.path.lexists, (self.cache, self.winner, self.state)))
        if not existing_paths:
            return None
        directory = self.find_unused_path("previous-{}")
        try:
            directory.mkdir()
            for path in existing_paths:
                path.rename(directory / path.name)
        except OSError as error:
            raise make_write_error(directory, error) from None
        return directory


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in `path`, or an empty dict if the file does not exist."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise TuneError(f"Cannot read {path}: {error}. Restore or delete it.") from None
