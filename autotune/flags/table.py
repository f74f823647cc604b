"""The table of flags, which parsing, --help, resuming, forwarding and the docs all read.

A flag that sets exactly one knob is declared with that knob, in `space.backend_knobs`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from autotune.space import syntax
from autotune.space.backend_knobs import TENSORRT_KNOBS_BY_NAME, KnobFlag
from autotune.space.knobs import Stage
from autotune.space.precisions import PRECISIONS


class Trait(enum.Flag):
    NONE = 0
    REPEATS = enum.auto()
    MAY_BE_EMPTY = enum.auto()  # Its value may be omitted.
    WRITES = enum.auto()  # Its paths are outputs.
    RUNS_CODE = enum.auto()  # It loads code, so --continue never takes it from a cache alone.
    MAY_CHANGE = enum.auto()  # It does not change results, so --continue may give another value.
    ACCURACY = enum.auto()  # Part of the accuracy rule. --continue may change it, and re-evaluates.
    EXCEEDS_KNOB = enum.auto()  # It sets a knob, and has a further effect.
    SAFETY = enum.auto()  # It needs the safety runtime, which only trtexec has.
    BUILD = enum.auto()  # A trtexec build flag, which a backend applies or rejects.
    RUN = enum.auto()  # Likewise, for inference.
    REPORT = enum.auto()  # Likewise, for reports on one engine.


@dataclass(frozen=True)
class Flag:
    name: str
    value: str  # The placeholder in the help. Empty for a switch.
    help: str
    parse: Callable[[str], Any] | None = None
    traits: Trait = Trait.NONE
    # Returns the knob values that the flag sets, given its parsed value.
    presets: Callable[[Any], Mapping[str, str]] | None = None

    def has_trait(self, traits: Trait) -> bool:
        return bool(self.traits & traits)


# Unqualified names for the table.
REPEATS, MAY_BE_EMPTY, RUNS_CODE = Trait.REPEATS, Trait.MAY_BE_EMPTY, Trait.RUNS_CODE
MAY_CHANGE, ACCURACY, EXCEEDS_KNOB = Trait.MAY_CHANGE, Trait.ACCURACY, Trait.EXCEEDS_KNOB
BUILD, RUN, SAFETY = Trait.BUILD, Trait.RUN, Trait.SAFETY
BUILD_AND_RUN = BUILD | RUN
REPORT = Trait.REPORT | MAY_CHANGE
OUTPUT = Trait.WRITES | MAY_CHANGE

_FORMATS = "chw chw2 chw4 chw16 chw32 cdhw32 hwc hwc8 hwc16 dhwc dhwc8 dla_linear dla_hwc4"
_POOLS = ("workspace", "tacticSharedMem", "dlaSRAM", "dlaLocalDRAM", "dlaGlobalDRAM")
_POOL_KNOBS = {"workspace": "-builder:workspace", "tacticSharedMem": "-builder:tactic_shared_mem"}


def _make_switch(
    name: str, help: str, traits: Trait = Trait.NONE, presets: Mapping[str, str] | None = None
) -> Flag:
    return Flag(name, "", help, None, traits, (lambda _: presets) if presets else None)


def _make_knob_flag(knob_name: str, knob_flag: KnobFlag, traits: Trait) -> Flag:
    def get_presets(parsed_value: object) -> dict[str, str]:
        knob_value = knob_flag.get_knob_value(parsed_value)
        return {} if knob_value is None else {knob_name: knob_value}

    help = f"Sets {knob_name}"
    if knob_flag.switch_value is not None:
        help += f"={knob_flag.switch_value}"
    return Flag(knob_flag.name, knob_flag.placeholder, help, knob_flag.parse, traits, get_presets)


def _list_knob_flags(stage: Stage, traits: Trait) -> list[Flag]:
    """Returns the flags that the knobs of `stage` declare, in the order of those knobs."""
    return [
        _make_knob_flag(knob.name, knob.flag, traits)
        for knob in TENSORRT_KNOBS_BY_NAME.values()
        if knob.flag and knob.stage is stage
    ]


def _make_path_flag(
    name: str, help: str, traits: Trait = Trait.NONE, placeholder: str = "FILE"
) -> Flag:
    return Flag(name, placeholder, help, syntax.parse_path, traits)


# fmt: off
SECTIONS: dict[str, tuple[Flag, ...]] = {
    "Model and inputs": (
        _make_path_flag("onnx", "The model"),
        Flag("loadInputs", "FILES", "NAME:FILE,... (raw or .npy), one .npz, or a directory of .npz", syntax.parse_tensor_files),
        Flag("shapes", "SHAPES", "Input shapes to run, as NAME:1x3x224x224,...", syntax.parse_shapes),
        Flag("minShapes", "SHAPES", "The smallest shapes that the engine takes", syntax.parse_shapes),
        Flag("optShapes", "SHAPES", "The shapes that it is optimised for", syntax.parse_shapes),
        Flag("maxShapes", "SHAPES", "The largest shapes that it takes", syntax.parse_shapes),
        Flag("profile", "N", "The profile that the next shape flags describe", syntax.make_integer_parser(), REPEATS),
        Flag("useProfile", "N", "The profile to run (0)", syntax.make_integer_parser()),
    ),
    "Tuning": (
        Flag("tuneBuildRoutes", "EXPR", "Knobs and values: -a=[on|off] -b=2. By default, all that apply", syntax.parse_text),
        _make_path_flag("tuneBuildRouteFile", "The same from a file, or the name of a ready-made one"),
        Flag("tuningSearch", "MODE", "fast, full, mixed, mixed-fast or adaptive", syntax.make_choice_parser("fast", "full", "mixed", "mixed-fast", "adaptive", exhaustive="full"), MAY_BE_EMPTY),
        *(_make_switch(name, f"Try {name.upper()} even without real inputs") for name in PRECISIONS),
        _make_switch("best", "Try both"),
        Flag("objective", "GOAL", "latency (the default), a percentile such as p99, or throughput", syntax.parse_objective),
        Flag("maxLatency", "MS", "Rule out slower routes", syntax.make_float_parser(exclude_minimum=True)),
        Flag("maxDeviceMemory", "SIZE", "Rule out routes that need more GPU memory", syntax.make_size_parser()),
        Flag("maxEngineSize", "SIZE", "Rule out larger engines", syntax.make_size_parser()),
        _make_path_flag("baselineEngine", "The engine now in production; it stays unless it is beaten"),
        Flag("seed", "N", "Seeds synthetic inputs and the adaptive search (0)", syntax.make_integer_parser()),
        Flag("maxBuilds", "N", "The most builds in the whole sweep", syntax.make_integer_parser(1), MAY_CHANGE),
        Flag("tuningTimeOut", "S", "Finish within this many seconds, the final benchmark included", syntax.make_float_parser(-1), MAY_CHANGE),
        Flag("routeTimeOut", "S", "The deadline for building, and for measuring, one route", syntax.make_float_parser(exclude_minimum=True), MAY_CHANGE),
        _make_switch("continue", "Resume the sweep in the cache file", MAY_CHANGE),
        _make_switch("dryRun", "List the routes and stop", MAY_CHANGE),
        Flag("helpBuildRoute", "KNOB", "Print the knobs, or one knob, as JSON", syntax.parse_text, MAY_BE_EMPTY),
        _make_path_flag("knobDatabase", "Compiler knobs from saved --helpBuildRoute output"),
    ),
    "Accuracy": (
        Flag("loadRefOutputs", "FILES", "Expected outputs. By default, ONNX Runtime's", syntax.parse_tensor_files),
        Flag("refPair", "N", "Starts another pair of --loadInputs and --loadRefOutputs", syntax.make_integer_parser(), REPEATS),
        Flag("accuracyAlgorithm", "NAME", "l0, l1, l2, lInf, cos or nextToken", syntax.make_choice_parser("l0", "l1", "l2", "lInf", "cos", "nextToken"), ACCURACY),
        Flag("accuracyThreshold", "X", "The loss at which that metric fails", syntax.make_float_parser(exclude_minimum=True), ACCURACY),
        Flag("atol", "X", "Absolute tolerance of l0 (1e-5)", syntax.make_float_parser(), ACCURACY),
        Flag("rtol", "X", "Relative tolerance of l0 (1e-5)", syntax.make_float_parser(), ACCURACY),
        Flag("outputTolerance", "NAME:X,...", "A fixed limit on the relative error of some outputs", syntax.make_mapping_parser(syntax.make_float_parser(exclude_minimum=True), "NAME:X,..."), ACCURACY),
        Flag("accuracyFunction", "MODULE:NAME", "Your own loss, as f(outputs, references)", syntax.parse_function_name, RUNS_CODE | ACCURACY),
        Flag("temperature", "X", "Sampling temperature of nextToken (1)", syntax.make_float_parser(exclude_minimum=True), ACCURACY),
        Flag("topK", "N", "Top-k of nextToken (0: off)", syntax.make_integer_parser(), ACCURACY),
        Flag("topP", "X", "Top-p of nextToken (1)", syntax.make_float_parser(0, 1, exclude_minimum=True), ACCURACY),
        Flag("minP", "X", "Min-p of nextToken (0)", syntax.make_float_parser(0, 1), ACCURACY),
    ),
    "Results": (
        _make_path_flag("saveEngine", "The winning engine", OUTPUT),
        _make_switch("saveAllEngines", "Also each route's engine, as ENGINE.iterN", MAY_CHANGE),
        _make_path_flag("saveOnnx", "The rewritten model behind the saved engine", OUTPUT),
        _make_path_flag("tuningCacheFile", "The sweep's record (best_config.json); empty for none", OUTPUT | MAY_BE_EMPTY),
        _make_path_flag("report", "An HTML report of this sweep, or of the one in the cache file", OUTPUT),
        _make_path_flag("exportTable", "The rows as .csv or .parquet", OUTPUT),
        _make_path_flag("exportTriton", "A Triton Inference Server model directory", OUTPUT, "DIRECTORY"),
        _make_path_flag("compareCache", "Compare the sweep in the cache file with this earlier one"),
        _make_path_flag("verifyEngine", "Re-measure this engine against the cache file's winner"),
        Flag("verifyThreshold", "X", "The share of its speed-up that this engine may have lost (0.1)", syntax.make_float_parser()),
        _make_path_flag("verifyResultFile", "The result of --verifyEngine as JSON", OUTPUT),
    ),
    "Where it runs": (
        Flag("backend", "NAME", "tensorrt, tensorrt-rtx, trtexec or cpu", syntax.make_choice_parser("tensorrt", "tensorrt-rtx", "trtexec", "cpu")),
        _make_path_flag("trtexec", "Build and run with this trtexec program", RUNS_CODE | MAY_CHANGE, "PATH"),
        Flag("jobs", "N", "Workers at once. By default, as cores and memory allow", syntax.make_integer_parser(1, 1024), MAY_CHANGE),
        Flag("device", "N", "The GPU (0)", syntax.make_integer_parser(), MAY_CHANGE),
        Flag("devices", "0,1|all", "Several GPUs of one model", syntax.parse_devices, MAY_CHANGE),
        Flag("rayAddress", "ADDRESS", "Run on this Ray cluster", syntax.parse_text, MAY_CHANGE),
    ),
    "One run, with no tuning": (
        Flag("setBuildRoute", "ROUTE", "Build and run this route", syntax.parse_text, MAY_BE_EMPTY),
        _make_path_flag("tuningResultFile", "Its time and accuracy as JSON", OUTPUT),
        _make_path_flag("loadEngine", "Run this engine"),
        _make_switch("skipInference", "Only build"),
        _make_switch("getPlanVersionOnly", "Print the version of --loadEngine"),
    ),
    "Timing": (
        Flag("warmUp", "MS", "Warm up this long. By default, until times are stable", syntax.make_float_parser()),
        Flag("duration", "S", "Time at least this long. By default, until the median is known", syntax.make_float_parser(-1)),
        Flag("iterations", "N", "Time at least this many runs", syntax.make_integer_parser()),
        Flag("sleepTime", "MS", "Wait before the first timed run", syntax.make_float_parser(), RUN),
        Flag("idleTime", "MS", "Wait between timed runs", syntax.make_float_parser(), RUN),
    ),
    "Building": (
        *_list_knob_flags(Stage.BUILDER, BUILD),
        Flag("sparsity", "MODE", "disable or enable; sets -builder:sparse_weights", syntax.make_choice_parser("disable", "enable", "force"), BUILD | EXCEEDS_KNOB,
             lambda mode: {"-builder:sparse_weights": "off" if mode == "disable" else "on"}),
        Flag("tacticSources", "±SOURCE,...", "EDGE_MASK_CONVOLUTIONS, JIT_CONVOLUTIONS", syntax.make_switch_parser("EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS"), BUILD,
             lambda sources: {f"-builder:{name.lower()}": "on" if is_enabled else "off" for name, is_enabled in sources.items()}),
        Flag("memPoolSize", "POOL:SIZE,...", f"{', '.join(_POOLS)}; bare numbers are MiB", syntax.make_mapping_parser(syntax.make_size_parser(1 << 20), "POOL:SIZE,...", syntax.make_choice_parser(*_POOLS)), BUILD | EXCEEDS_KNOB,
             lambda sizes: {knob: f"{sizes[pool]}B" for pool, knob in _POOL_KNOBS.items() if pool in sizes}),
        Flag("inputIOFormats", "F[+F],...", "Layouts of the inputs: one for all, or one each", syntax.make_list_parser(syntax.make_format_parser(*_FORMATS.split())), BUILD),
        Flag("outputIOFormats", "F[+F],...", "Layouts of the outputs", syntax.make_list_parser(syntax.make_format_parser(*_FORMATS.split())), BUILD),
        Flag("preview", "±NAME,...", "aliasedPluginIO1003, runtimeActivationResize", syntax.make_switch_parser("aliasedPluginIO1003", "runtimeActivationResize"), BUILD),
        Flag("profilingVerbosity", "LEVEL", "layer_names_only, detailed or none", syntax.make_choice_parser("layer_names_only", "detailed", "none", default="layer_names_only", verbose="detailed"), BUILD_AND_RUN),
        _make_path_flag("timingCacheFile", "Read tactic timings from this file, and merge new ones in", BUILD | Trait.WRITES),
        _make_switch("noBuilderCache", "Use no timing cache", BUILD),
        _make_switch("noCompilationCache", "Use no compilation cache", BUILD),
        _make_switch("errorOnTimingCacheMiss", "Fail when a tactic is not in the timing cache", BUILD),
        _make_switch("stripWeights", "Leave refittable weights out of the engine", BUILD),
        _make_switch("stripAllWeights", "--refit and --stripWeights", BUILD | EXCEEDS_KNOB, {"-builder:refit": "on"}),
        _make_switch("versionCompatible", "Build for later TensorRT versions too", BUILD_AND_RUN | RUNS_CODE),
        _make_switch("excludeLeanRuntime", "Leave the lean runtime out of such an engine", BUILD),
        Flag("runtimePlatform", "NAME", "SameAsBuild or WindowsAMD64", syntax.make_choice_parser("SameAsBuild", "WindowsAMD64"), BUILD),
        _make_switch("pluginInstanceNorm", "Use the plugin for InstanceNormalization", BUILD),
        _make_switch("enablePluginOverride", "Let plugins replace standard operators", BUILD),
        Flag("decomposableAttentions", "NAME,...", "Attention layers that need no fused kernel", syntax.make_list_parser(), BUILD),
        _make_switch("distributiveIndependence", "Equal inputs along an axis give equal outputs", BUILD),
        _make_switch("monitorMemory", "Log the builder's use of memory", BUILD),
        _make_switch("directIO", "Forbid reformatting of inputs and outputs", BUILD),
        Flag("markDebug", "NAME,...", "Mark these tensors for debugging", syntax.make_list_parser(), BUILD),
        _make_switch("markUnfusedTensorsAsDebugTensors", "Mark all unfused tensors for debugging", BUILD),
    ),
    "Plugins and runtimes": (
        _make_path_flag("staticPlugins", "Load this plugin library", BUILD_AND_RUN | RUNS_CODE | REPEATS, "LIB"),
        _make_path_flag("dynamicPlugins", "Load this library through the plugin registry", BUILD_AND_RUN | RUNS_CODE | REPEATS, "LIB"),
        _make_path_flag("setPluginsToSerialize", "Put this library in the engine", BUILD | RUNS_CODE | REPEATS, "LIB"),
        _make_switch("ignoreParsedPluginLibs", "With --versionCompatible, leave out the parser's libraries", BUILD),
        Flag("useRuntime", "NAME", "full, lean or dispatch", syntax.make_choice_parser("full", "lean", "dispatch"), RUN),
        _make_path_flag("leanDLLPath", "Run with this lean runtime", RUN | RUNS_CODE),
        _make_path_flag("tempdir", "The runtime's temporary directory", RUN, "DIRECTORY"),
        Flag("tempfileControls", "KEY:allow|deny,...", "in_memory, temporary", syntax.make_mapping_parser(syntax.make_choice_parser("allow", "deny"), "KEY:allow|deny,...", syntax.make_choice_parser("in_memory", "temporary")), RUN),
        _make_switch("asyncFileReader", "Read the engine as a stream, as is always done"),
    ),
    "DLA and safety": (
        Flag("useDLACore", "N", "Build for this DLA core", syntax.make_integer_parser(), BUILD_AND_RUN | EXCEEDS_KNOB, lambda _: {"-runtime:cuda_graph": "off"}),
        _make_switch("allowGPUFallback", "Run on the GPU what the DLA cannot", BUILD),
        _make_switch("buildDLAStandalone", "Build a DLA loadable, and do not run it", BUILD),
        Flag("layerDeviceTypes", "NAME:GPU|DLA,...", "Where layers run", syntax.make_mapping_parser(syntax.make_choice_parser("GPU", "DLA"), "NAME:GPU|DLA,..."), BUILD),
        _make_switch("uint8AsymmetricQuantizationDLA", "Allow uint8 and asymmetric quantisation", BUILD),
        _make_switch("reportCapabilityDLA", "Report what the DLA cannot run", BUILD),
        _make_switch("adjustForDLA", "Let the parser adjust layers for the DLA", BUILD),
        _make_switch("safe", "Use the safety runtime", BUILD_AND_RUN | SAFETY),
        _make_switch("consistency", "Run the safety consistency checker", BUILD | SAFETY),
        _make_switch("dumpKernelText", "Write the kernels' text beside the engine", BUILD | SAFETY),
        Flag("remoteAutoTuningConfig", "URL", "Time tactics on a remote target", syntax.parse_text, BUILD | RUNS_CODE | SAFETY),
        _make_switch("cpuOnly", "Build a safety engine with no GPU", BUILD | SAFETY),
        Flag("safetyPlugins", "LIB[NAME,...]", "Load a safety plugin library", syntax.parse_text, BUILD_AND_RUN | RUNS_CODE | REPEATS | SAFETY),
    ),
    "Running": (
        *_list_knob_flags(Stage.RUNTIME, RUN),
        _make_switch("threads", "Drive each stream from its own thread", RUN),
        _make_switch("includeDataTransfers", "Copy inputs and outputs in every run", RUN),
        _make_switch("exposeDMA", "Do not overlap those copies with compute", RUN),
        _make_switch("useManagedMemory", "Keep inputs and outputs in managed memory", RUN),
        Flag("allocationStrategy", "NAME", "static, profile or runtime", syntax.make_choice_parser("static", "profile", "runtime"), RUN),
        _make_path_flag("refitFromOnnx", "Refit the engine with this model's weights", RUN),
    ),
    "Reports on the engine, or on the winner": (
        Flag("percentile", "P,...", "The percentiles of the summary (90,95,99)", syntax.make_list_parser(syntax.make_float_parser(0, 100)), MAY_CHANGE),
        Flag("avgRuns", "N", "Also print the mean of each N runs", syntax.make_integer_parser(1), MAY_CHANGE),
        _make_path_flag("exportTimes", "Each run's times as JSON", OUTPUT),
        _make_switch("dumpOutput", "Print the outputs", MAY_CHANGE),
        _make_path_flag("exportOutput", "The outputs as JSON", OUTPUT),
        _make_switch("dumpRawBindingsToFile", "Write inputs and outputs as raw files", MAY_CHANGE),
        _make_switch("dumpProfile", "Print each layer's time", REPORT),
        _make_path_flag("exportProfile", "Each layer's time as JSON", REPORT | OUTPUT),
        _make_switch("dumpLayerInfo", "Print the engine's layers", REPORT),
        _make_path_flag("exportLayerInfo", "The engine's layers as JSON", REPORT | OUTPUT),
        _make_switch("dumpOptimizationProfile", "Print the engine's shape ranges", REPORT),
        _make_switch("dumpRefit", "Print the refittable weights", REPORT),
        _make_switch("timeRefit", "Time a refit", REPORT),
        _make_switch("timeDeserialize", "Time 20 loads of the engine", REPORT),
        Flag("saveDebugTensors", "NAME:FILE,...", "Write tensors marked by --markDebug", syntax.parse_files, REPORT | OUTPUT),
        Flag("saveAllDebugTensors", "FORMAT,...", "summary, numpy, string, raw", syntax.make_list_parser(syntax.make_choice_parser("summary", "numpy", "string", "raw")), REPORT),
    ),
    "Other": (
        _make_switch("demo", "Tune a small generated model"),
        _make_switch("doctor", "Check the driver, the GPU and TensorRT"),
        _make_switch("verbose", "Show the workers' logs", MAY_CHANGE),
        _make_switch("help", "Show this"),
    ),
}
# fmt: on

FLAGS = {flag.name: flag for flags in SECTIONS.values() for flag in flags}

_FLAGS_BY_LOWERCASE_NAME = {name.lower(): flag for name, flag in FLAGS.items()}


def find_flag(keyword: str) -> Flag | None:
    """Returns the flag for a Python name, such as --directIO for `direct_io`."""
    return _FLAGS_BY_LOWERCASE_NAME.get(keyword.replace("_", "").lower())


ALIASES = {
    "vc": "versionCompatible",
    "pi": "pluginInstanceNorm",
    "plugins": "staticPlugins",
    "streams": "infStreams",
    "buildOnly": "skipInference",
    "nvtxMode": "profilingVerbosity",
}

# These flags request the default behaviour of trtexec 11 and of this tuner.
NO_EFFECT = (
    "stronglyTyped",
    "noDataTransfers",
    "useSpinWait",
    "useCudaGraph",
    "separateProfileRun",
    "explicitBatch",
    "explicitPrecision",
)

_QUANTIZATION_HINT = (
    "Quantise the model first, and compare it with -model:source=[original|quantised.onnx]."
)
_ONNX_EXPORT_HINT = "Export the Caffe or UFF model to ONNX, and give it with --onnx."
_PRECISION_HINT = "Use -model:precision and -model:keep_fp32."
# Unsupported flags, each with the hint that its error message gives.
REMOVED = {
    **dict.fromkeys(("int8", "fp8", "int4", "calib", "calibProfile"), _QUANTIZATION_HINT),
    **dict.fromkeys(("minShapesCalib", "optShapesCalib", "maxShapesCalib"), _QUANTIZATION_HINT),
    **dict.fromkeys(
        ("precisionConstraints", "layerPrecisions", "layerOutputTypes", "strictTypes"),
        _PRECISION_HINT,
    ),
    **dict.fromkeys(("batch", "maxBatch"), "Give the batch size in --shapes or --maxShapes."),
    **dict.fromkeys(("deploy", "model", "output", "uff", "uffInput", "uffNHWC"), _ONNX_EXPORT_HINT),
    "minTiming": "Use --avgTiming.",
    "heuristic": "Use --builderOptimizationLevel=2.",
    "weightless": "Use --stripWeights.",
    "restricted": "TensorRT 11 has no such mode.",
}
