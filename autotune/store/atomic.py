"""Atomic file writes: a destination is replaced completely or not at all."""

from __future__ import annotations

import glob
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune.digest import compute_sha256
from autotune.errors import TuneError, make_write_error


@contextmanager
def write_atomically(
    path: Path, *, durable: bool = True, mode_of: Path | None = None
) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds. Every output uses this.

    A symbolic link is preserved and its target replaced. A device or a pipe is written directly.
    An existing file keeps its mode and, where permitted, its owner. A new file takes those of
    `mode_of`, if that exists. With `durable`, the file and its directory are synced to disk.
    """
    temporary_path = None
    try:
        if path.exists() and not path.is_file():
            yield path
            return
        path = path.resolve()
        _remove_stale_files(path)
        temporary_path = path.with_name(f".{path.name[:200]}.{os.getpid()}.part")
        template = next((file for file in (path, mode_of) if file and file.is_file()), None)
        temporary_path.touch(0o600 if template else 0o666)
        yield temporary_path
        if template:
            with suppress(PermissionError):
                os.chown(temporary_path, template.stat().st_uid, template.stat().st_gid)
            shutil.copymode(template, temporary_path)
        if durable:
            _sync_path(temporary_path)
        temporary_path.replace(path)
        if durable:
            _sync_path(path.parent)
    except OSError as error:
        raise make_write_error(path, error) from None
    finally:
        if temporary_path:
            temporary_path.unlink(missing_ok=True)


def copy_file(source: Path, destination: Path, mode_of: Path | None = None) -> None:
    with write_atomically(destination, mode_of=mode_of) as temporary_path:
        _copy_bytes(source, temporary_path)


def _copy_bytes(source: Path, destination: Path) -> None:
    """Unlike shutil.copyfile, this accepts a pipe as `destination`."""
    with source.open("rb") as reader, destination.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 1 << 20)


def write_bytes(path: Path, data: bytes, *, durable: bool = True) -> None:
    with write_atomically(path, durable=durable) as temporary_path:
        temporary_path.write_bytes(data)


def write_json(path: Path, document: object) -> None:
    write_bytes(path, f"{json.dumps(document, indent=2, allow_nan=False)}\n".encode())


def copy_engine(source: Path, sha256: str, destination: Path) -> None:
    """Copies `source`. Raises TuneError if the copy does not have the measured `sha256`."""
    with write_atomically(destination) as temporary_path:
        _copy_bytes(source, temporary_path)
        if temporary_path.is_file() and compute_sha256([temporary_path]) != sha256:
            raise TuneError(
                f"{source} has changed since it was measured. Rebuild it with --continue."
            )


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_stale_files(path: Path) -> None:
    """Deletes the temporary files for `path` whose writing process no longer exists."""
    for temporary_path in path.parent.glob(f".{glob.escape(path.name[:200])}.[0-9]*.part"):
        if not Path("/proc", temporary_path.suffixes[-2][1:]).exists():
            temporary_path.unlink(missing_ok=True)
