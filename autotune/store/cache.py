"""The cache file: trtexec's JSON Lines, a header and then one row for each route."""

from __future__ import annotations

import gc
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from autotune.errors import TuneError, make_write_error
from autotune.store.atomic import write_atomically, write_bytes
from autotune.store.rows import Row

FORMAT_VERSION = 1
MAX_LINE_BYTES = 8 << 20


@contextmanager
def disable_gc() -> Iterator[None]:
    """Suspends the garbage collector, which would repeatedly scan a growing list of rows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass
class Cache:
    path: Path
    header: dict[str, Any]
    rows: list[Row]
    is_truncated: bool = False  # The last line is incomplete. `save_all` repairs the file.

    @property
    def is_from_trtexec(self) -> bool:
        return "format_version" not in self.header

    @classmethod
    def from_file(cls, path: Path, *, header_only: bool = False) -> Cache:
        try:
            with path.open("rb") as file, disable_gc():
                lines = iter(lambda: file.readline(MAX_LINE_BYTES + 1), b"")
                return cls._parse_lines(path, islice(lines, 1 if header_only else None))
        except OSError as error:
            raise TuneError(f"Cannot read the cache {path}: {error.strerror}.") from None

    @classmethod
    def _parse_lines(cls, path: Path, lines: Iterable[bytes]) -> Cache:
        cache = cls(path, {}, [])
        for line_number, line in enumerate(lines, 1):
            if len(line) > MAX_LINE_BYTES:
                raise TuneError(
                    f"Line {line_number} of {path} is longer than {MAX_LINE_BYTES} bytes."
                )
            cache.is_truncated = not line.endswith(b"\n")
            try:
                if line.isspace():
                    continue
                if cache.header:
                    cache.rows.append(Row.from_json(json.loads(line.decode())))
                else:
                    cache.header = _validate_header(json.loads(line), path)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                if not cache.is_truncated:
                    raise TuneError(
                        f"Line {line_number} of {path} is damaged "
                        f"({type(error).__name__}: {error}). "
                        + ("Fix or delete that line." if cache.header else "Is it a tuning cache?")
                    ) from None
        if not cache.header:
            raise TuneError(f"{path} has no header, so no sweep is recorded in it. Tune again.")
        return cache

    def save_all(self) -> None:
        entries = (self.header, *(row.to_json() for row in self.rows))
        write_bytes(self.path, b"".join(map(_encode_line, entries)))
        self.is_truncated = False

    def save_header(self) -> None:
        with (
            write_atomically(self.path) as temporary_path,
            self.path.open("rb") as old_file,
            temporary_path.open("wb") as new_file,
        ):
            old_file.readline()
            new_file.write(_encode_line(self.header))
            shutil.copyfileobj(old_file, new_file)

    def append_row(self, row: Row) -> None:
        """Syncs `row` to disk, and only then adds it to `rows`."""
        try:
            with self.path.open("ab") as file:
                file.write(_encode_line(row.to_json()))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise make_write_error(self.path, error) from None
        self.rows.append(row)


def _encode_line(entry: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(entry, separators=(',', ':'))}\n".encode()


def _validate_header(header: dict[str, Any], path: Path) -> dict[str, Any]:
    if header.get("format_version", 0) > FORMAT_VERSION:
        raise TuneError(
            f"{path} has format {header['format_version']}, and this version reads formats up to "
            f"{FORMAT_VERSION}. Upgrade trt-autotune."
        )
    if not all(isinstance(text, str) for text in [header["tuning_expr"], *header["argv"]]):
        raise TypeError("argv and tuning_expr must contain only strings")
    return header
