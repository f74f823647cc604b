"""The Python API. It raises TuneError, and never prints or exits."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from autotune.config import TuneConfig
from autotune.errors import TuneError, make_write_error
from autotune.flags.parse import DEFAULT_CACHE, parse_arguments
from autotune.flags.table import Trait, find_flag
from autotune.report.result import Result
from autotune.store.atomic import write_atomically
from autotune.store.tensor_files import quote_name
from autotune.tuning import listing, single_run, tuner, verification
from autotune.tuning.events import EventHandler, Note, Progress

if TYPE_CHECKING:
    import onnx

    from autotune.model.tensors import Tensors

    File = str | os.PathLike[str]
    Model = File | onnx.ModelProto
    Requests = File | Tensors | Iterable[Tensors]
    Loss = Callable[[Tensors, Tensors], float | Mapping[str, float]]

_SHORT_NAMES = {
    "expression": "tuneBuildRoutes",
    "search": "tuningSearch",
    "cache": "tuningCacheFile",
    "resume": "continue",
}
# The cache header records this placeholder for a callable, which has no importable name.
# Released caches contain it, so its spelling must not change.
_PASSED_FUNCTION = "autotune.api:passed_by_the_caller"


def tune(
    model: Model | None = None,
    inputs: Requests | None = None,
    *,
    references: Requests | None = None,
    accuracy_function: Loss | str | None = None,
    progress: Callable[[Note | Progress], None] | None = None,
    args: Iterable[str] = (),
    **flags: Any,
) -> Result:
    """Tune `model` on `inputs`: a path, one request of named arrays, or several.

    Each of the command's flags is a keyword, as in `save_engine="a.plan"` or `fp16=True`.
    `expression`, `search`, `cache` and `resume` are short names, and `args` takes flags as typed.
    """
    with _open_config(model, inputs, references, accuracy_function, args, flags) as config:
        if config.is_single_run or config.dry_run:
            raise TuneError(
                "These arguments do not tune: they specify a single run or a dry run. "
                "Call autotune.run or autotune.list_routes."
            )
        return run_sweep(config, progress or _ignore_event)


def run_sweep(config: TuneConfig, event_handler: EventHandler) -> Result:
    """Tunes, and writes the exports that `config` specifies. The CLI calls this too."""
    result = Result(**vars(tuner.tune(config, event_handler)))
    result.write_exports(result.outputs)
    return result


def run(
    model: Model | None = None,
    inputs: Requests | None = None,
    *,
    route: str = "",
    references: Requests | None = None,
    accuracy_function: Loss | str | None = None,
    args: Iterable[str] = (),
    **flags: Any,
) -> single_run.RunResult:
    """Build and run one route, or run `load_engine`. A rejection sets the result's `failure`."""
    args = list(args)
    flag_names = {argument.partition("=")[0] for argument in (*args, *_format_arguments(flags))}
    if route or not flag_names & {"--loadEngine", "--setBuildRoute"}:
        args.append(f"--setBuildRoute={route}")
    with _open_config(model, inputs, references, accuracy_function, args, flags) as config:
        return single_run.run_once(config, _ignore_event)


def list_routes(expression: str, *, args: Iterable[str] = (), **flags: Any) -> Iterator[str]:
    """Returns the routes that a search would start with, as --dryRun lists them."""
    config = _parse_keywords(args, flags | {"expression": expression, "dry_run": True})
    return map(str, listing.list_routes(config, _ignore_event)[1])


def list_knobs(*, args: Iterable[str] = (), **flags: Any) -> list[dict[str, str]]:
    """Returns the available knobs, as --helpBuildRoute lists them."""
    config = _parse_keywords([*args, "--helpBuildRoute"], flags)
    return list(json.loads(listing.format_knob_help(config, _ignore_event))["tuner_options"])


def load(cache: File = DEFAULT_CACHE) -> Result:
    """Reads a finished, running or interrupted sweep, written by trt-autotune or by trtexec."""
    return Result.load(cache)


def verify(
    engine: File, cache: File = DEFAULT_CACHE, *, args: Iterable[str] = (), **flags: Any
) -> str:
    """Re-measure a shipped engine against its winner file. A regression raises TuneError."""
    config = _parse_keywords(args, flags | {"verify_engine": engine, "cache": cache})
    return verification.verify(load(cache), config, _ignore_event)


def _ignore_event(_: object) -> None:
    pass


def _parse_keywords(args: Iterable[str], flags: Mapping[str, Any]) -> TuneConfig:
    return parse_arguments([*args, *_format_arguments(flags)], Path.cwd())


@contextmanager
def _open_config(
    model: Model | None,
    inputs: Requests | None,
    references: Requests | None,
    accuracy_function: Loss | str | None,
    args: Iterable[str],
    flags: dict[str, Any],
) -> Iterator[TuneConfig]:
    """Yields the configuration, after writing in-memory models and requests to files.

    A sweep stores those files next to its cache, so that it can be resumed. Otherwise they are
    deleted on exit.
    """
    function_name = _PASSED_FUNCTION if callable(accuracy_function) else accuracy_function
    arguments = [*args, *_format_arguments(flags | {"accuracy_function": function_name})]
    # --continue lets the arguments parse before the model has a path.
    partial_config = parse_arguments(
        [*arguments, "--continue"] if "--continue" not in arguments else arguments, Path.cwd()
    )
    with TemporaryDirectory(prefix="trt-autotune-") as temporary_directory:
        if partial_config.cache and not partial_config.is_single_run:
            directory = partial_config.cache.with_suffix(".given")
        else:
            directory = Path(temporary_directory)
        path_flags = {
            "onnx": _store_model(model, directory),
            "load_inputs": _store_requests(inputs, directory),
            "load_ref_outputs": _store_requests(references, directory),
        }
        config = _parse_keywords(arguments, path_flags)
        if callable(accuracy_function):
            import cloudpickle

            accuracy = replace(config.accuracy, function=cloudpickle.dumps(accuracy_function))
            config = replace(config, accuracy=accuracy)
        yield config


def _store_model(model: Model | None, directory: Path) -> File | None:
    """Returns the path of `model`. A ModelProto is first saved in `directory`."""
    if model is None or isinstance(model, str | os.PathLike):
        return model
    import hashlib

    import onnx

    if not isinstance(model, onnx.ModelProto):
        raise TuneError(
            f"The model must be a path or an onnx.ModelProto, not {type(model).__name__}."
        )
    if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
        raise TuneError("This ModelProto has external weights. Give the path of its file instead.")
    try:
        data = model.SerializeToString()
    except Exception as error:  # Protobuf's implementations raise different errors past 2 GiB.
        raise TuneError(
            f"Cannot serialise the model ({error}). Save it, and give its path."
        ) from None
    path = _create_directory(directory) / f"{hashlib.sha256(data).hexdigest()[:16]}.onnx"
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)
    return path


def _store_requests(requests: Requests | None, directory: Path) -> File | None:
    """Returns the path of `requests`. Arrays are first saved in a subdirectory of `directory`.

    The subdirectory is named by its content hash, so no other sweep's requests are overwritten.
    """
    if requests is None or isinstance(requests, str | os.PathLike):
        return requests
    import numpy as np

    from autotune.digest import compute_sha256
    from autotune.model import tensors

    with TemporaryDirectory(dir=_create_directory(directory)) as temporary_directory:
        staging_directory = Path(temporary_directory, "requests")
        staging_directory.mkdir()
        for index, request in enumerate([requests] if isinstance(requests, Mapping) else requests):
            if not isinstance(request, Mapping):
                raise TuneError(
                    f"A request maps names to arrays, but request {index} is a "
                    f"{type(request).__name__}."
                )
            arrays = {name: np.asarray(value) for name, value in request.items()}
            tensors.save_tensors(staging_directory / f"{index:06}.npz", arrays)
        destination = directory / compute_sha256(sorted(staging_directory.iterdir()))[:16]
        return destination if destination.exists() else staging_directory.rename(destination)


def _create_directory(directory: Path) -> Path:
    try:
        directory.mkdir(exist_ok=True)
    except OSError as error:
        raise make_write_error(directory, error) from None
    return directory


def _format_arguments(flags: Mapping[str, Any]) -> list[str]:
    arguments = []
    for key, value in flags.items():
        flag = find_flag(_SHORT_NAMES.get(key, key))
        name = flag.name if flag else key
        if name == "tuningCacheFile" and value is None:
            value = ""
        if value is True:
            arguments.append(f"--{name}")
        elif value is not None and value is not False:
            is_repeated = flag and flag.has_trait(Trait.REPEATS) and isinstance(value, list | tuple)
            arguments += [
                f"--{name}={_format_value(item)}" for item in (value if is_repeated else [value])
            ]
    return arguments


def _format_value(value: Any, separator: str = ",") -> str:
    if isinstance(value, Mapping):
        return ",".join(
            f"{quote_name(name)}:{_format_value(item, 'x')}" for name, item in value.items()
        )
    return separator.join(map(str, value)) if isinstance(value, list | tuple) else str(value)
