"""A content-addressed store of a sweep's engines, keyed by SHA-256."""

from __future__ import annotations

import shutil
import threading
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from autotune.digest import compute_sha256
from autotune.errors import EngineLostError, make_write_error
from autotune.store.atomic import copy_engine

_MAX_SPARE_BYTES = 8 << 30


class RemoteEngineStore(Protocol):
    """Holds engines for which the EngineStore has only a placeholder file of the same size."""

    def fetch_engine(self, sha256: str, path: Path) -> None: ...

    def forget_engine(self, sha256: str) -> None: ...


class EngineStore:
    """A reference-counted LRU store. An engine is never evicted while it is referenced."""

    def __init__(self, directory: Path, remote: RemoteEngineStore | None = None) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._remote = directory, remote
        # Each engine's size in bytes, by hash, least recently used first.
        self._sizes = {path.stem: path.stat().st_size for path in directory.glob("*.plan")}
        self._unverified = set(self._sizes)  # A system crash may have truncated these files.
        self._reference_counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def get_path(self, sha256: str) -> Path:
        return self._directory / f"{sha256}.plan"

    def has_engine(self, sha256: str) -> bool:
        return sha256 in self._sizes

    def add_engine(self, source: Path, sha256: str) -> None:
        """Moves `source` into the store, and acquires a reference to it."""
        with self._lock:
            try:
                if sha256 in self._sizes and sha256 not in self._unverified:
                    source.unlink()
                else:
                    shutil.move(source, self.get_path(sha256))
            except OSError as error:
                raise make_write_error(self._directory, error) from None
            self._unverified.discard(sha256)
            self._sizes[sha256] = self.get_path(sha256).stat().st_size
            self._reference_counts[sha256] += 1

    def acquire_engine(self, sha256: str) -> bool:
        """Acquires a reference. Returns False if the engine is missing or corrupt."""
        with self._lock:
            if sha256 not in self._sizes:
                return False
            size, path = self._sizes.pop(sha256), self.get_path(sha256)
            if not path.exists() or (
                sha256 in self._unverified and compute_sha256([path]) != sha256
            ):
                path.unlink(missing_ok=True)
                return False
            self._unverified.discard(sha256)
            self._sizes[sha256] = size
            self._reference_counts[sha256] += 1
            return True

    def pin_engine(self, sha256: str) -> bool:
        """Fetches the engine and acquires a permanent reference. Returns False if it is missing."""
        return self._fetch_engine(sha256) and self.acquire_engine(sha256)

    def discard_engine(self, sha256: str) -> None:
        with self._lock:
            self._remove_engine(sha256)

    def release_engine(self, sha256: str) -> None:
        with self._lock:
            self._reference_counts[sha256] -= 1

    def evict_engines(self, keep: Collection[str | None], spare: int) -> None:
        """Removes unreferenced engines, except those in `keep`, which are fetched if remote.

        The `spare` most recently used of the rest also stay, up to _MAX_SPARE_BYTES in total.
        """
        with self._lock:
            remaining_bytes = _MAX_SPARE_BYTES
            unreferenced = [
                sha256
                for sha256 in reversed(self._sizes)
                if sha256 not in keep and self._reference_counts[sha256] <= 0
            ]
            for index, sha256 in enumerate(unreferenced):
                remaining_bytes -= self._sizes[sha256]
                if index >= spare or remaining_bytes < 0:
                    self._remove_engine(sha256)
        for sha256 in filter(None, keep):
            self._fetch_engine(sha256)

    def export_engine(self, sha256: str, destination: Path) -> None:
        self._fetch_engine(sha256)
        copy_engine(self.get_path(sha256), sha256, destination)

    def _fetch_engine(self, sha256: str) -> bool:
        with self._lock:
            try:
                if self._remote:
                    self._remote.fetch_engine(sha256, self.get_path(sha256))
            except EngineLostError:
                self._remove_engine(sha256)
            return sha256 in self._sizes

    def _remove_engine(self, sha256: str) -> None:
        self._sizes.pop(sha256, None)
        self.get_path(sha256).unlink(missing_ok=True)
        if self._remote:
            self._remote.forget_engine(sha256)
