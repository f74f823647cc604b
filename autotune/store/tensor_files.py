"""The syntax of flags that name tensors' files, whose paths may contain commas and colons."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from autotune.config import TensorFiles
from autotune.errors import TuneError

_IGNORED_PREFIXES = (".", "__MACOSX")


def match_existing_files(text: str, directory: Path) -> TensorFiles | None:
    """Returns the parse of `FILE` or `NAME:FILE,...` in which every file exists, if any."""

    def is_existing_path(path: str) -> bool:
        return bool(path) and os.path.exists(directory / os.path.expanduser(path))  # noqa: PTH110, PTH111

    if is_existing_path(text):
        return Path(text)
    files, parts = dict[str, Path](), text.split(",")
    start = 0
    for stop in range(1, len(parts) + 1):
        entry = ",".join(parts[start:stop])
        # A name may contain colons too, so the longest name is tried first.
        for colon in reversed([index for index, character in enumerate(entry) if character == ":"]):
            name, path = entry[:colon].strip(), entry[colon + 1 :].strip()
            name = name[1:-1] if len(name) > 2 and name[0] == name[-1] == "'" else name
            if name and name not in files and is_existing_path(path):
                files[name], start = Path(path), stop
                break
    return files if start == len(parts) else None


def quote_name(name: str) -> str:
    """Returns a tensor's name, quoted, if necessary, for use in a flag."""
    return f"'{name}'" if "," in name or name != name.strip() else name


def format_files(files: Mapping[str, Path]) -> str:
    def quote_path(path: Path) -> str:
        return f"'{path}'" if {",", ":"} & set(str(path)) else str(path)

    return ",".join(f"{quote_name(name)}:{quote_path(path)}" for name, path in files.items())


def list_archives(directory: Path) -> list[Path]:
    """Returns the .npz files in `directory` and its subdirectories, without hidden ones."""

    def walk_directory(parent: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        for path in sorted(parent.iterdir()):
            if path.name.startswith(_IGNORED_PREFIXES):
                continue
            if path.is_dir() and (target := path.resolve()) not in ancestors:
                yield from walk_directory(path, ancestors | {target})
            elif path.suffix.lower() == ".npz":
                yield path

    try:
        return list(walk_directory(directory, frozenset({directory.resolve()})))
    except OSError as error:
        raise TuneError(f"Cannot read {error.filename}: {error.strerror}.") from None
