"""Merges the command recorded in a cache with the command that resumes it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from autotune.config import TuneConfig
from autotune.errors import TuneError, truncate_text
from autotune.flags.arguments import Argument, read_arguments
from autotune.flags.parse import parse_arguments
from autotune.flags.relocation import relocate_arguments
from autotune.flags.rules import METRIC_PARAMETERS
from autotune.flags.table import FLAGS, Trait

# Each invocation sets its own mode, cache file and cluster.
_NOT_INHERITED_FLAGS = ("continue", "dryRun", "tuningCacheFile", "rayAddress")
_MODE_FLAGS = ("continue", "verifyEngine", "verifyThreshold", "verifyResultFile")
_DEVICE_FLAGS = {"device", "devices", "rayAddress"}
_METRIC_FLAGS = {"accuracyAlgorithm", "accuracyFunction"}
_RELOCATABLE_FLAGS = ("onnx", "loadInputs", "loadRefOutputs", "refPair")
_EXPRESSION_FLAGS = {"tuneBuildRoutes", "tuneBuildRouteFile"}


def merge_resume_config(
    recorded_argv: Sequence[str],
    expression: str | None,
    directory: Path,
    current_config: TuneConfig,
    is_resuming: bool = True,
) -> TuneConfig:
    """Returns the recorded sweep's configuration, with the changes that `current_config` may make.

    `recorded_argv`, `expression` and `directory` come from the cache. If `is_resuming` is false,
    the sweep's outputs will not be written.
    """
    cache = current_config.cache
    current_arguments = [
        argument
        for argument in read_arguments(current_config.arguments, current_config.directory)
        if argument.flag.name not in _MODE_FLAGS
    ]
    overridden_flags = {argument.flag.name for argument in current_arguments}
    if overridden_flags & _DEVICE_FLAGS:
        overridden_flags |= _DEVICE_FLAGS

    recorded_arguments = read_arguments(recorded_argv, directory)
    if cache:
        writes_outputs = is_resuming and "dryRun" not in overridden_flags
        given_flags = {*overridden_flags, "tuningCacheFile"} if writes_outputs else FLAGS
        recorded_arguments, directory = relocate_arguments(
            recorded_arguments, directory, cache, given_flags
        )
    recorded_arguments = [
        argument
        for argument in recorded_arguments
        if argument.flag.name not in _NOT_INHERITED_FLAGS
        and (is_resuming or _applies_to_verification(argument))
    ]

    if _has_new_metric(recorded_arguments, current_arguments):
        # A new metric replaces the recorded rule, except the threshold and its own parameters.
        has_algorithm = "accuracyAlgorithm" in overridden_flags
        algorithm = current_config.accuracy.algorithm if has_algorithm else None
        overridden_flags |= {*_METRIC_FLAGS, "outputTolerance"}
        for metric, parameter_flags in METRIC_PARAMETERS.items():
            if metric != algorithm:
                overridden_flags.update(parameter_flags)

    _require_code_flags_repeated(recorded_arguments, overridden_flags)
    new_expression = current_config.expression
    if new_expression is not None and new_expression.split() != (expression or "").split():
        raise _make_change_error("the tuning expression", expression or "none", new_expression)
    _require_fixed_flags_unchanged(recorded_arguments, current_arguments)

    argv = [
        argument.text
        for argument in recorded_arguments
        if not (argument.flag.name in overridden_flags and _is_replaced(argument))
    ]
    argv += [argument.text for argument in current_arguments if _is_replaced(argument)]
    if "tuningCacheFile" not in overridden_flags:
        argv.append(f"--tuningCacheFile={cache}")
    return parse_arguments(argv, directory, expression)


def _has_new_metric(
    recorded_arguments: Sequence[Argument], current_arguments: Sequence[Argument]
) -> bool:
    recorded_texts = {argument.text for argument in recorded_arguments}
    return any(
        argument.flag.name in _METRIC_FLAGS and argument.text not in recorded_texts
        for argument in current_arguments
    )


def _require_code_flags_repeated(
    recorded_arguments: Sequence[Argument], overridden_flags: set[str]
) -> None:
    """Raises TuneError if only the cache names a flag that loads code."""
    untrusted_texts = [
        argument.text
        for argument in recorded_arguments
        if argument.flag.has_trait(Trait.RUNS_CODE) and argument.flag.name not in overridden_flags
    ]
    if untrusted_texts:
        raise TuneError(
            "This sweep runs code that only its cache names. If you trust it, repeat these flags: "
            f"{shlex.join(untrusted_texts)}"
        )


def _require_fixed_flags_unchanged(
    recorded_arguments: Sequence[Argument], current_arguments: Sequence[Argument]
) -> None:
    """Raises TuneError if a current flag that affects results differs from the recorded one."""
    fixed_flags = {
        argument.flag.name for argument in current_arguments if not _can_change(argument)
    }
    for name in sorted(fixed_flags - _EXPRESSION_FLAGS):
        expected = [argument for argument in recorded_arguments if argument.flag.name == name]
        actual = [argument for argument in current_arguments if argument.flag.name == name]
        if list(map(_get_comparable_value, expected)) != list(map(_get_comparable_value, actual)):
            recorded_text = " ".join(argument.redacted_text for argument in expected)
            current_text = " ".join(argument.redacted_text for argument in actual)
            raise _make_change_error(f"--{name}", recorded_text or "not given", current_text)


def _applies_to_verification(argument: Argument) -> bool:
    """Returns False for the recorded sweep's outputs, reports and budgets."""
    flag = argument.flag
    is_required = flag.name in ("device", "devices", "jobs", "routeTimeOut") or flag.has_trait(
        Trait.RUNS_CODE
    )
    return is_required or not flag.has_trait(Trait.MAY_CHANGE)


def _can_change(argument: Argument) -> bool:
    """Returns whether `argument` may differ on resume. Input files are compared by hash later."""
    return (
        argument.flag.has_trait(Trait.MAY_CHANGE | Trait.ACCURACY)
        or argument.flag.name in _RELOCATABLE_FLAGS
    )


def _is_replaced(argument: Argument) -> bool:
    return _can_change(argument) or argument.flag.has_trait(Trait.RUNS_CODE)


def _get_comparable_value(argument: Argument) -> object:
    return argument.redacted_text if isinstance(argument.value, str) else argument.value


def _make_change_error(subject: str, recorded_text: str, current_text: str) -> TuneError:
    return TuneError(
        f"Changing {subject} would change the results. The sweep had "
        f"{truncate_text(recorded_text)}, and this command has {truncate_text(current_text)}. "
        "Leave it out, or start a new sweep."
    )
