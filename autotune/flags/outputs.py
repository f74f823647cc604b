"""Checks the paths that a job will write, before any work and without changing them."""

from __future__ import annotations

import glob
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from autotune.config import TuneConfig
from autotune.errors import TuneError
from autotune.flags.arguments import Argument, read_arguments
from autotune.flags.table import Trait
from autotune.store.paths import UsedPath
from autotune.store.tensor_files import list_archives

# Flags that write files with generated names into the working directory.
_GENERATED_NAMES = {
    "dumpRawBindingsToFile": ("*.output.*.raw",),
    "saveAllDebugTensors": ("[0-9][0-9][0-9][0-9]_*", "tensor_summary.json"),
}
# A sweep may replace the production engine with a faster one.
_ALLOWED_OVERWRITES = {("--saveEngine", "--baselineEngine")}


def check_outputs(
    config: TuneConfig, sweep_files: Sequence[UsedPath] = (), inputs: Iterable[UsedPath] = ()
) -> None:
    """Raises TuneError if an output is not writable, or would replace a file that the job uses.

    `sweep_files` are the files that its sweep writes, and `inputs` those that it reads but that no
    flag names.
    """
    arguments = read_arguments(config.arguments, config.directory)
    outputs = [
        UsedPath(f"--{argument.flag.name}", path)
        for argument in arguments
        for path in argument.paths
        if argument.flag.has_trait(Trait.WRITES) and argument.flag.name != "tuningCacheFile"
    ]
    outputs = list(dict.fromkeys([*sweep_files, *outputs, *_list_generated_files(config)]))
    require_distinct(outputs, [*list_inputs(arguments, config.directory), *inputs])
    for output in outputs:
        _require_writable(output)
    table_path = config.outputs.export_table
    if table_path and table_path.suffix.lower() not in (".csv", ".parquet"):
        raise TuneError(f"--exportTable writes .csv or .parquet files, not {table_path.name}.")


def list_inputs(arguments: Iterable[Argument], directory: Path) -> Iterator[UsedPath]:
    """Yields the files that `arguments` read: those named, requests, and the accuracy function."""
    for argument in arguments:
        if argument.flag.has_trait(Trait.WRITES):
            continue
        role, paths = f"--{argument.flag.name}", argument.paths
        if argument.flag.name == "accuracyFunction":
            module = argument.value.partition(":")[0].removesuffix(".py")
            paths = [directory / f"{module.replace('.', '/')}.py"]
        elif argument.flag.name in ("loadInputs", "loadRefOutputs"):
            paths += [file for path in paths if path.is_dir() for file in list_archives(path)]
        yield from (UsedPath(role, path) for path in paths)


def require_distinct(outputs: Sequence[UsedPath], inputs: Iterable[UsedPath]) -> None:
    """Raises TuneError if one of `outputs` is another of them, or one of `inputs`."""
    uses_by_path: dict[str, list[UsedPath]] = {}
    for used_path in (*inputs, *outputs):
        uses_by_path.setdefault(os.path.realpath(used_path.path), []).append(used_path)
    for output in outputs:
        if output.path.is_char_device():
            continue
        real_path = Path(os.path.realpath(output.path))
        overlapping_uses = list(uses_by_path[str(real_path)])
        for parent in real_path.parents:
            overlapping_uses += [use for use in uses_by_path.get(str(parent), ()) if use.is_tree]
        for other in overlapping_uses:
            if other.role != output.role and (output.role, other.role) not in _ALLOWED_OVERWRITES:
                raise TuneError(
                    f"{output.role} would overwrite {other.role}: {output.path}. Give another path."
                )


def _list_generated_files(config: TuneConfig) -> Iterator[UsedPath]:
    """Yields the existing files whose names a flag may generate."""
    for flag in _GENERATED_NAMES.keys() & config.flag_names:
        for pattern in _GENERATED_NAMES[flag]:
            files = filter(Path.is_file, config.directory.glob(pattern))
            yield from (UsedPath(f"--{flag}", path) for path in files)
    if config.outputs.save_all_engines and (engine := config.outputs.save_engine):
        paths = engine.parent.glob(f"{glob.escape(engine.name)}.iter[0-9]*")
        yield from (UsedPath("--saveAllEngines", path) for path in paths)


def _require_writable(output: UsedPath) -> None:
    role, path, is_tree = output
    if path.is_block_device() or path.is_socket():
        raise TuneError(f"{role} names a block device or a socket: {path}. Give a file.")
    if path.exists() and path.is_dir() != (is_tree or role == "--exportTriton"):
        actual, expected = ("directory", "file") if path.is_dir() else ("file", "directory")
        raise TuneError(f"{role} names a {actual}: {path}. Give the path of a {expected}.")
    if path.exists() and not os.access(path, os.W_OK):
        raise TuneError(f"{role} names a read-only file: {path}. Give another path.")
    try:
        if not (path.is_char_device() or path.is_fifo()):
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise TuneError(
            f"Cannot write {role} to {path}: {error.strerror}. Create its directory, or give "
            "another path."
        ) from None
