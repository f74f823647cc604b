"""The cache's first line: trtexec's keys, and those that identify the job."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.config import TuneConfig
from autotune.errors import TuneError
from autotune.flags.arguments import read_arguments
from autotune.space.routes import Route, Space
from autotune.store.cache import FORMAT_VERSION
from autotune.store.identity import DIGEST_NAMES

PROGRAM = "trt-autotune"
_METRICS = {"l0": "L0", "l1": "L1", "l2": "L2", "lInf": "LInf", "cos": "Cosine"}
# What must be the same for recorded rows to stay valid, and its name in a message.
_IDENTITY_FIELDS = {
    "edition": "the TensorRT edition",
    "version": "the TensorRT version",
    "tuner_version": "the version of the knob database",
    "gpu": "the GPU model",
    **DIGEST_NAMES,
}


def make_header(
    config: TuneConfig, space: Space, environment: Mapping[str, str], digests: Mapping[str, str]
) -> dict[str, Any]:
    arguments = read_arguments(config.arguments, config.directory)
    argv = [PROGRAM, *(a.redacted_text for a in arguments if a.flag.name != "continue")]
    accuracy, samples = config.accuracy, next(iter(config.inputs.sample_files), None)
    files = {
        "onnx": config.onnx,
        "save_engine": config.outputs.save_engine,
        "inputs": samples and samples.inputs,
        "ref_outputs": samples and samples.outputs,
    }
    defaults = Route.from_values({name: knob.default for name, knob in space.knobs.items()})
    return {
        "tuner_version": environment["tuner_version"],
        "accuracy_algorithm": _METRICS.get(accuracy.algorithm, accuracy.algorithm),
        "accuracy_parameter": {
            "atol": accuracy.atol,
            "rtol": accuracy.rtol,
            "epsilon": accuracy.threshold or 0.0,
        },
        "searching_algorithm": config.search_name,
        "command_line": shlex.join(argv),
        "default_build_route": str(defaults),
        "tuning_expr": str(space) if config.expression is None else config.expression,
        "files": {key: _format_files(value) for key, value in files.items() if value},
        "argv": argv,
        "format_version": FORMAT_VERSION,
        "directory": str(config.directory),
        "default_space": config.expression is None,
        "environment": dict(environment),
        "digests": dict(digests),
    }


def require_same_job(recorded: Mapping[str, Any], present: Mapping[str, Any], path: Path) -> None:
    before, now = (h.get("environment", {}) | h.get("digests", {}) for h in (recorded, present))
    for key, description in _IDENTITY_FIELDS.items():
        if before.get(key) != now.get(key):
            raise TuneError(
                f"Cannot resume {path}: {description} has changed. It was {before.get(key)}, and "
                f"it is now {now.get(key)}. Restore it, or start afresh without --continue."
            )


def _format_files(files: Any) -> Any:
    return {k: str(path) for k, path in files.items()} if isinstance(files, Mapping) else str(files)
