"""Converts argv to validated arguments with absolute paths."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import TuneError, format_suggestion, truncate_text
from autotune.flags.table import ALIASES, FLAGS, NO_EFFECT, REMOVED, Flag, Trait
from autotune.space.syntax import parse_tensor_files
from autotune.store.tensor_files import format_files, match_existing_files


class Argument(NamedTuple):
    flag: Flag
    value: Any  # True for a switch, and None for an omitted value.
    text: str  # The whole argument, independent of the working directory.

    @property
    def redacted_text(self) -> str:
        """`text` with the credentials of a URL masked."""
        return re.sub(r"(?<=://)[^/]*@", "***@", self.text)

    @property
    def paths(self) -> list[Path]:
        values = self.value.values() if isinstance(self.value, Mapping) else [self.value]
        return [value for value in values if isinstance(value, Path)]

    def map_paths(self, transform: Callable[[Path, Argument], Path]) -> Argument:
        """Returns this argument with each path replaced by `transform(path, self)`."""
        if isinstance(self.value, Path):
            path = transform(self.value, self)
            return Argument(self.flag, path, f"--{self.flag.name}={path}")
        if not self.paths:
            return self
        files = {name: transform(path, self) for name, path in self.value.items()}
        return Argument(self.flag, files, f"--{self.flag.name}={format_files(files)}")


def read_arguments(argv: Iterable[str], directory: Path) -> list[Argument]:
    """Returns the parsed `argv`, with relative paths resolved against `directory`.

    --help or -h overrides all other arguments. Flags in NO_EFFECT are dropped.
    """
    raw_arguments = list(argv)
    if "--help" in raw_arguments or "-h" in raw_arguments:
        raw_arguments = ["--help"]
    arguments = []
    for raw_argument in raw_arguments:
        if raw_argument[2:] not in NO_EFFECT:
            translated = re.sub("^--workspace=", "--memPoolSize=workspace:", raw_argument)
            arguments.append(_read_argument(translated, directory))
    return arguments


def _read_argument(raw_argument: str, directory: Path) -> Argument:
    flag = _lookup_flag(raw_argument)
    _, separator, text = raw_argument.partition("=")
    if flag.parse is None:
        if separator and text.lower() not in ("1", "true", "on", "yes"):
            raise TuneError(
                f"--{flag.name} is a switch and takes no value; got {truncate_text(text)!r}. "
                "Give it or omit it."
            )
        return Argument(flag, True, f"--{flag.name}")
    if not text and flag.has_trait(Trait.MAY_BE_EMPTY):
        return Argument(flag, None, f"--{flag.name}=")
    if not separator:
        raise TuneError(f"--{flag.name} needs a value, as in --{flag.name}={flag.value}.")
    try:
        existing_files = flag.parse is parse_tensor_files and match_existing_files(text, directory)
        value = existing_files or flag.parse(text)
    except ValueError as error:
        raise TuneError(f"Invalid value: {truncate_text(raw_argument)}. Give {error}.") from None
    argument = Argument(flag, value, f"--{flag.name}={text}")
    return argument.map_paths(lambda path, _: _resolve_path(flag, path, directory))


def _lookup_flag(argument: str) -> Flag:
    name = argument.partition("=")[0].removeprefix("--")
    if not argument.startswith("--"):
        raise TuneError(
            f"Unexpected argument: {truncate_text(argument)}. Write flags as --flag=value, and "
            "put an expression in quotes."
        )
    if name in REMOVED:
        raise TuneError(f"--{name} is not supported. {REMOVED[name]}")
    if (name := ALIASES.get(name, name)) not in FLAGS:
        suggestion = format_suggestion(f"--{name}", (f"--{flag_name}" for flag_name in FLAGS))
        raise TuneError(f"Unknown option: --{truncate_text(name)}.{suggestion or ' See --help.'}")
    return FLAGS[name]


def _resolve_path(flag: Flag, path: Path, directory: Path) -> Path:
    """Returns `path` resolved against `directory`.

    The bare name of a program or library that is not in `directory` is returned unchanged, for
    lookup on the system's search path.
    """
    # Path.expanduser raises for an unknown user.
    resolved_path = directory / os.path.expanduser(path)  # noqa: PTH111
    is_bare_name = flag.has_trait(Trait.RUNS_CODE) and len(path.parts) == 1
    if is_bare_name and not os.path.isfile(resolved_path):  # noqa: PTH113
        return path
    return resolved_path
