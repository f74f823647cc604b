"""A task's arguments, with each path replaced by the file or directory that it names."""

from __future__ import annotations

import fcntl
import io
import os
import pickle
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import ray

from autotune.config import TuneConfig

_CHUNK_BYTES = 256 << 20
ENGINE = "engine.plan"  # An engine's name in its bundle.


class FileBundle(NamedTuple):
    """Files that are sent together, since each Ray object reference slows every task."""

    chunks: list[Any]  # References to dicts, from the names of files to their next bytes.
    is_engine: bool = False  # Engines are many, so a node keeps none after its task.


class ArgumentSerializer:
    """On the driver. Each file goes into Ray's object store once."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._persistent_ids: dict[Path, tuple[str, str]] = {}  # A bundle's key, and a name.
        self._bundles: dict[str, FileBundle] = {}
        self._lock = threading.Lock()
        self.engines: dict[str, list[Any]] = {}  # Chunks, by SHA-256.
        self.model_files: dict[Path, Sequence[Path]] = {}  # A model's files, itself first.

    def serialize_arguments(self, arguments: object) -> tuple[bytes, dict[str, FileBundle]]:
        """Returns the pickle and its bundles. Paths that are new to it form one new bundle."""
        buffer, new_key = io.BytesIO(), uuid.uuid4().hex
        bundles, new_ids = dict[str, FileBundle](), dict[Path, tuple[str, str]]()

        def get_persistent_id(item: object) -> object:
            if isinstance(item, TuneConfig):  # Its paths are programs and libraries of each node.
                return pickle.dumps(item)
            if not isinstance(item, Path):
                return None
            if item == self._scratch:
                return ()
            if item.suffix == ".plan" and item.parent.name == "engines":
                bundles[item.stem] = self._bundle_engine(item)
                return item.stem, ENGINE
            if known_id := self._persistent_ids.get(item):
                bundles[known_id[0]] = self._bundles[known_id[0]]
                return known_id
            return new_ids.setdefault(item, (new_key, f"{len(new_ids)}/{item.name}"))

        pickler = type(
            "Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(get_persistent_id)}
        )
        with self._lock:
            pickler(buffer).dump(arguments)
            if new_ids:
                files = (
                    f for path, (_, name) in new_ids.items() for f in self._list_files(path, name)
                )
                bundles[new_key] = self._bundles[new_key] = FileBundle(_put_files(dict(files)))
                self._persistent_ids |= new_ids
        return buffer.getvalue(), bundles

    def _bundle_engine(self, path: Path) -> FileBundle:
        if path.stem not in self.engines:
            self.engines[path.stem] = _put_files({ENGINE: path})
        return FileBundle(self.engines[path.stem], is_engine=True)

    def _list_files(self, path: Path, name: str) -> Iterator[tuple[str, Path]]:
        for file in path.iterdir() if path.is_dir() else self.model_files.get(path, [path]):
            yield str(Path(name).parent / os.path.relpath(file, path.parent)), file


def _put_files(files: Mapping[str, Path]) -> list[Any]:
    chunks, chunk, remaining_bytes = [], dict[str, bytes](), _CHUNK_BYTES
    for name, path in files.items():
        with path.open("rb") as file:
            while len(data := file.read(remaining_bytes)) == remaining_bytes:
                chunks.append(ray.put(chunk | {name: data}))
                chunk, remaining_bytes = {}, _CHUNK_BYTES
            chunk[name], remaining_bytes = data, remaining_bytes - len(data)
    return [*chunks, ray.put(chunk)]


def deserialize_arguments(
    data: bytes,
    bundles: Mapping[str, FileBundle],
    job_directory: Path,
    task_directory: Path,
    scratch: Path,
) -> Any:
    """Runs on a node. Engines go to `task_directory`, and other files to `job_directory`."""

    @cache
    def get_directory(key: str) -> Path:
        return _extract_bundle(
            bundles[key], (task_directory if bundles[key].is_engine else job_directory) / key
        )

    def load_persistent(persistent_id: tuple[str, ...] | bytes) -> object:
        if isinstance(persistent_id, bytes):
            return pickle.loads(persistent_id)
        return get_directory(persistent_id[0]) / persistent_id[1] if persistent_id else scratch

    unpickler = type(
        "Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(load_persistent)}
    )
    return unpickler(io.BytesIO(data)).load()


def _extract_bundle(bundle: FileBundle, directory: Path) -> Path:
    with directory.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.exists():
            staged = directory.with_suffix(".part")
            write_files(bundle.chunks, staged)
            staged.rename(directory)
    return directory


def write_files(chunks: Sequence[Any], directory: Path) -> None:
    opened_names = set[str]()
    for chunk in chunks:
        for name, data in ray.get(chunk).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            with (directory / name).open("ab" if name in opened_names else "wb") as file:
                file.write(data)
            opened_names.add(name)
