"""Rebases the paths recorded in a cache onto that cache's current location."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from autotune.errors import TuneError
from autotune.flags.arguments import Argument
from autotune.flags.parse import DEFAULT_CACHE
from autotune.flags.table import Trait


def relocate_arguments(
    recorded_arguments: Sequence[Argument],
    directory: Path,
    cache: Path,
    given_flags: Collection[str],
) -> tuple[list[Argument], Path]:
    """Returns `recorded_arguments` and their working `directory`, rebased onto `cache`.

    Paths follow a directory that was moved or copied. A copy never writes the original's outputs,
    so one that lies outside that directory must be among `given_flags`.
    """
    cache_paths = [
        argument.value
        for argument in recorded_arguments
        if argument.flag.name == "tuningCacheFile" and argument.value
    ]
    old_cache = (cache_paths[0] if cache_paths else directory / DEFAULT_CACHE).resolve()
    old_root, new_root = old_cache.parent, cache.resolve().parent
    if old_root == new_root:
        return list(recorded_arguments), directory
    if old_root.is_relative_to(directory.resolve()):
        subdirectory = old_root.relative_to(directory.resolve()).parts
        if subdirectory and new_root.parts[-len(subdirectory) :] == subdirectory:
            old_root, new_root = directory.resolve(), new_root.parents[len(subdirectory) - 1]

    def relocate_path(path: Path, argument: Argument) -> Path:
        resolved_path = path.parent.resolve() / path.name
        is_inside = path.is_absolute() and resolved_path.is_relative_to(old_root)
        new_path = new_root / resolved_path.relative_to(old_root) if is_inside else path
        if not argument.flag.has_trait(Trait.WRITES):
            return new_path if new_path.exists() else path
        flag_name = argument.flag.name
        if not is_inside and old_cache.exists() and flag_name not in given_flags:
            if not path.is_char_device():
                raise TuneError(
                    f"{cache} is a copy of {old_cache}, whose --{flag_name} is {path}. Give "
                    f"--{flag_name}, so that the copy does not overwrite the original's file."
                )
        return new_path

    arguments = [argument.map_paths(relocate_path) for argument in recorded_arguments]
    return arguments, new_root if old_root == directory.resolve() else directory
