"""The configuration of a job: immutable, with absolute paths."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

type Shape = tuple[int, ...]
# Maps each unquoted tensor name to a raw, .npy or .npz file; or is one .npz of named tensors.
type TensorFiles = Mapping[str, Path] | Path


@dataclass(frozen=True)
class ProfileShapes:
    """One unresolved `--profile`. A name may contain `*`, and may be absent from any field."""

    min: Mapping[str, Shape] = field(default_factory=dict)
    opt: Mapping[str, Shape] = field(default_factory=dict)
    max: Mapping[str, Shape] = field(default_factory=dict)


@dataclass(frozen=True)
class SampleFiles:
    """`--loadInputs` and `--loadRefOutputs`. A Path may also be a directory of .npz files."""

    inputs: TensorFiles
    outputs: TensorFiles | None = None


@dataclass(frozen=True)
class InputConfig:
    """Input shapes, optimisation profiles and sample files."""

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    profiles: tuple[ProfileShapes, ...] = ()
    use_profile: int = 0
    sample_files: tuple[SampleFiles, ...] = ()


@dataclass(frozen=True)
class AccuracyConfig:
    """The accuracy flags. The default instance selects the default check."""

    algorithm: str = "l0"  # l0, l1, l2, lInf, cos or nextToken
    threshold: float | None = None  # None unless the user's metric applies.
    atol: float = 1e-5
    rtol: float = 1e-5
    tolerances: Mapping[str, float] = field(default_factory=dict)  # --outputTolerance=NAME:X,...
    function: str | bytes | None = None  # module:name, or a function that the API pickled.
    # The sampling settings of nextToken.
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class TimingConfig:
    """trtexec's timing flags. With none of them, timing adapts to the engine."""

    warm_up_ms: float | None = None
    duration_s: float | None = None
    iterations: int | None = None


@dataclass(frozen=True)
class Objective:
    """The metric to optimise, and the limits that exclude a route."""

    goal: str = "latency"  # --objective=latency|pNN|throughput; "tail" for pNN
    percentile: float = 50.0
    max_latency_ms: float | None = None  # --maxLatency=MS
    max_device_memory: int | None = None  # --maxDeviceMemory=SIZE, in bytes
    max_engine_size: int | None = None  # --maxEngineSize=SIZE, in bytes

    @property
    def name(self) -> str:
        return f"p{self.percentile:g}" if self.goal == "tail" else self.goal


# Each field of the next four classes has the value of the flag with the same name in camel case.


@dataclass(frozen=True)
class OutputConfig:
    """The files that a job writes."""

    save_engine: Path | None = None
    save_all_engines: bool = False
    save_onnx: Path | None = None
    report: Path | None = None
    export_table: Path | None = None
    export_triton: Path | None = None
    tuning_result_file: Path | None = None
    verify_result_file: Path | None = None


@dataclass(frozen=True)
class BuildConfig:
    """The build options that are the same for every route."""

    sparsity: str | None = None
    mem_pool_size: Mapping[str, int] | None = None
    input_io_formats: tuple[tuple[str, ...], ...] = ()
    output_io_formats: tuple[tuple[str, ...], ...] = ()
    preview: Mapping[str, bool] | None = None
    profiling_verbosity: str | None = None
    timing_cache_file: Path | None = None
    no_builder_cache: bool = False
    no_compilation_cache: bool = False
    error_on_timing_cache_miss: bool = False
    strip_weights: bool = False
    strip_all_weights: bool = False
    version_compatible: bool = False
    exclude_lean_runtime: bool = False
    runtime_platform: str | None = None
    plugin_instance_norm: bool = False
    enable_plugin_override: bool = False
    decomposable_attentions: tuple[str, ...] = ()
    distributive_independence: bool = False
    monitor_memory: bool = False
    direct_io: bool = False
    mark_debug: tuple[str, ...] = ()
    mark_unfused_tensors_as_debug_tensors: bool = False
    static_plugins: tuple[Path, ...] = ()
    dynamic_plugins: tuple[Path, ...] = ()
    set_plugins_to_serialize: tuple[Path, ...] = ()
    ignore_parsed_plugin_libs: bool = False
    use_dla_core: int | None = None
    allow_gpu_fallback: bool = False
    build_dla_standalone: bool = False
    layer_device_types: Mapping[str, str] | None = None
    uint8_asymmetric_quantization_dla: bool = False
    report_capability_dla: bool = False
    adjust_for_dla: bool = False


@dataclass(frozen=True)
class RuntimeConfig:
    """The options for loading and running an engine that are the same for every route."""

    use_runtime: str | None = None
    lean_dll_path: Path | None = None
    tempdir: Path | None = None
    tempfile_controls: Mapping[str, str] = field(default_factory=dict)
    threads: bool = False
    include_data_transfers: bool = False
    expose_dma: bool = False
    use_managed_memory: bool = False
    allocation_strategy: str | None = None
    refit_from_onnx: Path | None = None
    sleep_time: float = 0  # In milliseconds.
    idle_time: float = 0  # In milliseconds.


@dataclass(frozen=True)
class ReportConfig:
    """The reports on a run of one engine. The default instance requests none."""

    percentile: tuple[float, ...] = ()
    avg_runs: int | None = None
    export_times: Path | None = None
    dump_output: bool = False
    export_output: Path | None = None
    dump_raw_bindings_to_file: bool = False
    dump_profile: bool = False
    export_profile: Path | None = None
    dump_layer_info: bool = False
    export_layer_info: Path | None = None
    dump_optimization_profile: bool = False
    dump_refit: bool = False
    time_refit: bool = False
    time_deserialize: bool = False
    save_debug_tensors: Mapping[str, Path] = field(default_factory=dict)
    save_all_debug_tensors: tuple[str, ...] = ()


class Phase(Enum):
    """The invocation of trtexec that takes a flag."""

    BUILD = auto()
    RUN = auto()
    REPORT = auto()


@dataclass(frozen=True)
class BackendFlag:
    """A flag that a backend must apply, forward to trtexec or reject."""

    name: str
    text: str  # The whole argument.
    phases: frozenset[Phase]
    knob_names: tuple[str, ...]  # The knobs whose defaults it sets.
    is_forwarded: bool  # False if `knob_names` cover its whole effect.
    needs_trtexec: bool  # TensorRT's Python bindings lack the feature.


@dataclass(frozen=True)
class TuneConfig:
    """The validated configuration of a job."""

    arguments: tuple[str, ...]  # With absolute paths.
    directory: Path  # The working directory of the command.

    onnx: Path | None
    load_engine: Path | None
    skip_inference: bool
    backend: str | None  # tensorrt, tensorrt-rtx, trtexec or cpu

    expression: str | None  # The text, also when it came from a file.
    set_route: str | None
    search: str | None  # fast, full, mixed, mixed-fast or adaptive
    precisions: tuple[str, ...]  # Requested by --fp16, --bf16 or --best.
    seed: int

    max_builds: int | None
    timeout_s: float | None
    route_timeout_s: float | None
    jobs: int | None
    devices: tuple[int, ...] | None  # None is --devices=all.
    cache: Path | None  # None only after an empty --tuningCacheFile=.

    inputs: InputConfig
    accuracy: AccuracyConfig
    timing: TimingConfig
    objective: Objective

    # Knob values that flags set, such as --maxAuxStreams. They are this command's defaults.
    presets: Mapping[str, str]
    outputs: OutputConfig
    build: BuildConfig
    runtime: RuntimeConfig
    reports: ReportConfig
    backend_flags: tuple[BackendFlag, ...]
    baseline_engine: Path | None
    knob_database: Path | None
    trtexec: Path | None
    ray_address: str | None
    compare_cache: Path | None
    verify_engine: Path | None
    verify_threshold: float
    help_knob: str | None  # The value of --helpBuildRoute.
    resume: bool
    dry_run: bool
    verbose: bool
    flag_names: frozenset[str]  # The given flags, without dashes. Only the front ends read it.

    @property
    def search_name(self) -> str:
        return self.search or ("adaptive" if self.expression is None else "fast")

    @property
    def is_single_run(self) -> bool:
        """Whether to build or run one engine rather than tune."""
        has_single_run_flag = (
            self.set_route is not None or self.load_engine is not None or self.skip_inference
        )
        return has_single_run_flag and self.expression is None
