"""Validates combinations of flags, so that no flag is accepted and then ignored."""

from __future__ import annotations

from autotune.config import TuneConfig
from autotune.errors import TuneError
from autotune.flags.table import SECTIONS

_MUTUALLY_EXCLUSIVE_FLAGS = (
    ("tuneBuildRoutes", "tuneBuildRouteFile"),
    ("device", "devices"),
    ("rayAddress", "devices"),
    ("rayAddress", "device"),
    ("loadEngine", "saveEngine"),
    ("loadEngine", "saveOnnx"),
    ("loadEngine", "setBuildRoute"),
    ("skipInference", "loadRefOutputs"),
    ("skipInference", "tuningResultFile"),
    ("accuracyFunction", "accuracyAlgorithm"),
    ("pluginInstanceNorm", "versionCompatible"),
    ("demo", "onnx"),
)
_REQUIRED_FLAGS = {
    "saveAllEngines": "saveEngine",
    "verifyThreshold": "verifyEngine",
    "verifyResultFile": "verifyEngine",
    "accuracyAlgorithm": "accuracyThreshold",
    "accuracyFunction": "accuracyThreshold",
    "atol": "accuracyThreshold",
    "rtol": "accuracyThreshold",
    "getPlanVersionOnly": "loadEngine",
    "uint8AsymmetricQuantizationDLA": "useDLACore",
    "reportCapabilityDLA": "useDLACore",
    "buildDLAStandalone": "useDLACore",
    "dumpKernelText": "safe",
    "remoteAutoTuningConfig": "safe",
    "cpuOnly": "remoteAutoTuningConfig",
}
METRIC_PARAMETERS = {"l0": ("atol", "rtol"), "nextToken": ("temperature", "topK", "topP", "minP")}
_SINGLE_RUN_ONLY_FLAGS = ("setBuildRoute", "loadEngine", "tuningResultFile", "timeDeserialize")
_SWEEP_ONLY_FLAGS = (
    *("tuningSearch", "maxBuilds", "tuningTimeOut", "dryRun", "saveAllEngines", "baselineEngine"),
    *("report", "exportTable", "exportTriton", "devices", "rayAddress"),
)
_LOCAL_ONLY_FLAGS = (
    *(flag.name for flag in SECTIONS["Reports on the engine, or on the winner"]),
    "timingCacheFile",
)
# These flags read an earlier sweep when there is no model to tune.
READING_FLAGS = ("report", "exportTable", "exportTriton", "compareCache", "verifyEngine")


def check_combination(config: TuneConfig) -> None:
    given_flags = config.flag_names
    for first, second in _MUTUALLY_EXCLUSIVE_FLAGS:
        if first in given_flags and second in given_flags:
            raise TuneError(f"--{first} and --{second} cannot be given together. Drop one.")
    for name, required_flag in _REQUIRED_FLAGS.items():
        if name in given_flags and required_flag not in given_flags:
            raise TuneError(f"--{name} needs --{required_flag}.")
    for metric, flags in METRIC_PARAMETERS.items():
        if config.accuracy.algorithm != metric and (flag := _find_first_given(config, flags)):
            raise TuneError(f"--{flag} belongs to --accuracyAlgorithm={metric}.")
    if "rayAddress" in given_flags and (flag := _find_first_given(config, _LOCAL_ONLY_FLAGS)):
        raise TuneError(
            f"--{flag} would be served on another node. Use it later, with --loadEngine."
        )
    if "trtexec" in given_flags and config.backend != "trtexec":
        raise TuneError(f"--trtexec and --backend={config.backend} cannot be given together.")
    duration_s = config.timing.duration_s or 0
    if duration_s < 0 and (duration_s != -1 or not config.is_single_run):
        raise TuneError(
            f"--duration must be at least 0; got {duration_s:g}. "
            "Only a single run can be endless (-1)."
        )
    if config.is_single_run:
        if flag := _find_first_given(config, _SWEEP_ONLY_FLAGS):
            raise TuneError(f"--{flag} belongs to a sweep, but this command is a single run.")
        if config.precisions[1:] or (config.precisions and config.load_engine):
            raise TuneError("A single build has one precision. Give --fp16 or --bf16, or tune.")
    elif config.skip_inference:
        raise TuneError("A sweep must run its engines, but this command only builds them.")
    elif flag := _find_first_given(config, _SINGLE_RUN_ONLY_FLAGS):
        raise TuneError(f"--{flag} belongs to a single run, but this command is a sweep.")
    if config.onnx and "compareCache" in given_flags:
        raise TuneError(
            "--compareCache reads earlier sweeps. Give it --tuningCacheFile, not --onnx."
        )


def _find_first_given(config: TuneConfig, flags: tuple[str, ...]) -> str | None:
    return next((flag for flag in flags if flag in config.flag_names), None)
