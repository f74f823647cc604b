"""A sweep as its files record it, finished or not."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Self

from autotune.config import OutputConfig
from autotune.digest import compute_sha256
from autotune.errors import TuneError
from autotune.flags.arguments import read_arguments
from autotune.flags.outputs import list_inputs, require_distinct
from autotune.manifest import EngineManifest
from autotune.store.cache import Cache
from autotune.store.identity import read_manifest
from autotune.store.paths import SweepFiles, UsedPath
from autotune.store.rows import Row


@dataclass(frozen=True)
class SweepRecord:
    cache: Cache
    winner: EngineManifest | None  # The winner file. None until the sweep has ended.
    written: dict[str, Path] = field(default_factory=dict)  # The files of this invocation.
    text: str = ""  # What the --dump flags printed.
    outputs: OutputConfig = field(default_factory=OutputConfig)  # Of this invocation.

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        files = SweepFiles(Path(path).absolute())
        cache = Cache.from_file(files.cache)
        return cls(cache, read_manifest(files, cache))

    @property
    def engine(self) -> Path | None:
        """A file that holds the winner's engine now, by its SHA-256. None if there is none."""
        if self.winner is None:
            return None
        sha256 = self.winner["engine_sha256"]
        saved = self.cache.header["files"].get("save_engine")
        paths = [
            SweepFiles(self.cache.path).get_engine_path(sha256),
            *map(Path, filter(None, [saved])),
        ]
        return next(
            (path for path in paths if path.is_file() and compute_sha256([path]) == sha256), None
        )

    def check_destination(self, role: str, path: Path) -> None:
        """Raises TuneError if `path` is a file that the sweep read, owns or delivered."""
        header = self.cache.header
        used = SweepFiles(self.cache.path).list_paths()
        used += [UsedPath("a model file", Path(name)) for name in header.get("model_files", ())]
        with suppress(TuneError):  # trtexec's cache may have flags that we lack.
            directory = Path(header.get("directory", self.cache.path.parent))
            arguments = read_arguments(header["argv"][1:], directory)
            delivered = (a for a in arguments if a.flag.name in ("saveEngine", "saveOnnx"))
            used += [UsedPath(f"--{a.flag.name}", a.value) for a in delivered]
            used += list_inputs(arguments, directory)
        require_distinct([UsedPath(role, path.absolute())], used)

    @property
    def rows(self) -> list[Row]:
        return self.cache.rows
