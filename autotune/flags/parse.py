"""Converts argv to a TuneConfig."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.config import (
    AccuracyConfig,
    BackendFlag,
    BuildConfig,
    InputConfig,
    Objective,
    OutputConfig,
    Phase,
    ProfileShapes,
    ReportConfig,
    RuntimeConfig,
    SampleFiles,
    TimingConfig,
    TuneConfig,
)
from autotune.errors import TuneError
from autotune.flags.arguments import Argument, read_arguments
from autotune.flags.rules import check_combination
from autotune.flags.table import Trait, find_flag
from autotune.space.expression import read_route_file
from autotune.space.precisions import PRECISIONS

DEFAULT_CACHE = "best_config.json"
_SHAPE_FLAGS = ("minShapes", "optShapes", "maxShapes")
_SAMPLE_FILE_FLAGS = ("loadInputs", "loadRefOutputs")


def parse_arguments(
    argv: Sequence[str], directory: Path, expression: str | None = None
) -> TuneConfig:
    """Returns the validated configuration, with relative paths resolved against `directory`.

    `expression`, if given, replaces the contents of the route file with those that a cache
    recorded.
    """
    arguments = read_arguments(argv, directory)
    parsed_flags = _index_by_name(arguments)
    get_value = parsed_flags.get
    if expression is None and "tuneBuildRouteFile" in parsed_flags:
        expression = read_route_file(parsed_flags["tuneBuildRouteFile"])
    goal, percentile = get_value("objective", ("latency", 50.0))
    is_build_only = (
        get_value("runtimePlatform") == "WindowsAMD64" or "buildDLAStandalone" in parsed_flags
    )
    config = TuneConfig(
        arguments=tuple(argument.text for argument in arguments),
        directory=directory,
        onnx=get_value("onnx"),
        load_engine=get_value("loadEngine"),
        skip_inference="skipInference" in parsed_flags or is_build_only,
        backend=get_value("backend", "trtexec" if "trtexec" in parsed_flags else None),
        expression=get_value("tuneBuildRoutes", expression),
        set_route=get_value("setBuildRoute") or ("" if "setBuildRoute" in parsed_flags else None),
        search=get_value("tuningSearch"),
        precisions=tuple(
            name for name in PRECISIONS if name in parsed_flags or "best" in parsed_flags
        ),
        seed=get_value("seed", 0),
        max_builds=get_value("maxBuilds"),
        timeout_s=get_value("tuningTimeOut") if get_value("tuningTimeOut", 0) > 0 else None,
        route_timeout_s=get_value("routeTimeOut"),
        jobs=get_value("jobs"),
        devices=get_value("devices", (get_value("device", 0),)),
        cache=get_value("tuningCacheFile", directory / DEFAULT_CACHE),
        inputs=_create_input_config(arguments, parsed_flags),
        accuracy=AccuracyConfig(
            algorithm=get_value("accuracyAlgorithm", "l0"),
            threshold=get_value("accuracyThreshold"),
            atol=get_value("atol", 1e-5),
            rtol=get_value("rtol", 1e-5),
            tolerances=get_value("outputTolerance", {}),
            function=get_value("accuracyFunction"),
            temperature=get_value("temperature", 1.0),
            top_k=get_value("topK", 0),
            top_p=get_value("topP", 1.0),
            min_p=get_value("minP", 0.0),
        ),
        timing=TimingConfig(get_value("warmUp"), get_value("duration"), get_value("iterations")),
        objective=Objective(
            goal,
            percentile,
            get_value("maxLatency"),
            get_value("maxDeviceMemory"),
            get_value("maxEngineSize"),
        ),
        presets={
            knob: value
            for flag, parsed_value, _ in arguments
            if flag.presets
            for knob, value in flag.presets(parsed_value).items()
        },
        outputs=_create_section(OutputConfig, parsed_flags),
        build=_create_section(BuildConfig, parsed_flags),
        runtime=_create_section(RuntimeConfig, parsed_flags),
        reports=_create_section(ReportConfig, parsed_flags),
        backend_flags=tuple(filter(None, map(_create_backend_flag, arguments))),
        baseline_engine=get_value("baselineEngine"),
        knob_database=get_value("knobDatabase"),
        trtexec=get_value("trtexec"),
        ray_address=get_value("rayAddress"),
        compare_cache=get_value("compareCache"),
        verify_engine=get_value("verifyEngine"),
        verify_threshold=get_value("verifyThreshold", 0.1),
        help_knob=get_value("helpBuildRoute"),
        resume="continue" in parsed_flags,
        dry_run="dryRun" in parsed_flags,
        verbose="verbose" in parsed_flags,
        flag_names=frozenset(parsed_flags),
    )
    if "continue" not in parsed_flags:  # The rest of the command is in the cache.
        check_combination(config)
    return config


def _create_section[T](section: type[T], parsed_flags: Mapping[str, Any]) -> T:
    """Returns the dataclass `section`, with each field set by the flag of the same name."""
    values = {}
    for name in section.__annotations__:
        flag = find_flag(name)
        assert flag is not None, f"{section.__name__}.{name} has no flag"
        if flag.name in parsed_flags:
            values[name] = parsed_flags[flag.name]
    return section(**values)


def _create_backend_flag(argument: Argument) -> BackendFlag | None:
    flag, value, text = argument
    phases = frozenset(phase for phase in Phase if flag.has_trait(Trait[phase.name]))
    if not phases:
        return None
    return BackendFlag(
        flag.name,
        text,
        phases,
        knob_names=tuple(flag.presets(value)) if flag.presets else (),
        is_forwarded=not flag.presets or flag.has_trait(Trait.EXCEEDS_KNOB),
        needs_trtexec=flag.has_trait(Trait.SAFETY),
    )


def _index_by_name(arguments: Sequence[Argument]) -> dict[str, Any]:
    parsed_flags: dict[str, Any] = {}
    for flag, value, _ in arguments:
        if flag.has_trait(Trait.REPEATS):
            parsed_flags[flag.name] = (*parsed_flags.get(flag.name, ()), value)
        elif flag.name in parsed_flags and flag.name not in _SHAPE_FLAGS + _SAMPLE_FILE_FLAGS:
            raise TuneError(f"--{flag.name} is given twice. Give it once.")
        else:
            parsed_flags[flag.name] = value
    return parsed_flags


def _create_input_config(
    arguments: Sequence[Argument], parsed_flags: dict[str, Any]
) -> InputConfig:
    profiles = [
        ProfileShapes(*(group.get(name, {}) for name in _SHAPE_FLAGS))
        for group in _group_arguments(arguments, "profile", _SHAPE_FLAGS)
    ]
    sample_files = []
    for group in _group_arguments(arguments, "refPair", _SAMPLE_FILE_FLAGS):
        if "loadInputs" not in group:
            raise TuneError(
                "--loadRefOutputs and --refPair need the --loadInputs that they go with."
            )
        sample_files.append(SampleFiles(group["loadInputs"], group.get("loadRefOutputs")))
    profile_index = parsed_flags.get("useProfile", 0)
    if (
        profile_index >= max(len(profiles), 1)
        and "loadEngine" not in parsed_flags
        and "continue" not in parsed_flags
    ):
        raise TuneError(
            f"--useProfile={profile_index} names a profile that no --profile describes. "
            f"Give an index from 0 to {max(len(profiles), 1) - 1}."
        )
    return InputConfig(
        parsed_flags.get("shapes", {}), tuple(profiles), profile_index, tuple(sample_files)
    )


def _group_arguments(
    arguments: Sequence[Argument], index_flag: str, member_flags: Sequence[str]
) -> list[dict[str, Any]]:
    """Returns, for each N in order, the values of the `member_flags` after `--index_flag=N`.

    Those before the first `index_flag` belong to group 0.
    """
    groups: dict[int, dict[str, Any]] = {}
    group_index = 0
    for flag, value, _ in arguments:
        if flag.name == index_flag:
            if value in groups:
                raise TuneError(f"--{index_flag}={value} is given twice, or after its own flags.")
            group_index, groups[value] = value, {}
        elif flag.name in member_flags:
            if flag.name in groups.setdefault(group_index, {}):
                raise TuneError(
                    f"--{flag.name} is given twice. Start another with --{index_flag}=N."
                )
            groups[group_index][flag.name] = value
    if sorted(groups) != list(range(len(groups))):
        raise TuneError(f"Number --{index_flag} from 0 with no gaps; found {sorted(groups)}.")
    return [groups[index] for index in range(len(groups))]
