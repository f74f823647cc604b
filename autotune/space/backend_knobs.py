"""The backends' knobs, each with its trtexec flag. Importing this loads no heavy library."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autotune.errors import RouteError, Status
from autotune.space import syntax
from autotune.space.knobs import ON_OFF, Knob

# Sets a knob value, given the TensorRT module and its IBuilderConfig.
type Setter = Callable[[Any, Any, str], None]
# Converts text to a typed value, or raises ValueError with a description of the expected value.
type Parser = Callable[[str], Any]

_MIB = 1 << 20
# The value of an integer flag that leaves its knob at the default, as in trtexec.
_UNSET = -1


@dataclass(frozen=True)
class KnobFlag:
    """The trtexec flag that sets exactly one knob. `flags.table` derives its entry from this."""

    name: str
    placeholder: str = ""  # Shown in --help. Empty for a switch.
    parse: Parser | None = None  # None for a switch.
    switch_value: str | None = None  # The knob value that a switch sets.
    unset_value: int | None = None  # The parsed value that sets no knob value.

    def get_knob_value(self, parsed_value: object) -> str | None:
        """Returns the knob value that this flag sets, or None for `unset_value`."""
        if self.switch_value is not None:
            return self.switch_value
        return None if parsed_value == self.unset_value else _format_value(parsed_value)

    @property
    def argument_template(self) -> str:
        """The trtexec argument, with `{}` for the knob value unless this is a switch."""
        return f"--{self.name}={{}}" if self.parse else f"--{self.name}"


@dataclass(frozen=True)
class TensorRTKnob(Knob):
    # The dotted path that the TensorRT module must have. Editions and versions differ.
    required_attribute: str = ""
    apply: Setter | None = None
    # None if trtexec has no flag for this knob, or if `flags.table` declares one that does more.
    flag: KnobFlag | None = None
    # Returns the trtexec argument for a value, or "" if trtexec uses that value by default.
    argument: Callable[[str], str] | None = None


def _format_value(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _make_normalizer(parse: Parser) -> Callable[[str], str]:
    """Returns a `Knob.syntax` that accepts the same text as `parse`."""
    return lambda text: _format_value(parse(text))


def _make_argument_formatter(template: str, omitted_value: str | None) -> Callable[[str], str]:
    return lambda value: "" if value == omitted_value else template.format(value)


def _make_knob_with_flag(
    name: str, values: tuple[str, ...], default: str, help: str, flag: KnobFlag, **fields: Any
) -> TensorRTKnob:
    argument = _make_argument_formatter(flag.argument_template, omitted_value=default)
    return TensorRTKnob(name, values, default, help, flag=flag, argument=argument, **fields)


def _make_switch_knob(
    name: str, default: str, help: str, *, flag: str, **fields: Any
) -> TensorRTKnob:
    """Returns an on/off knob whose switch `flag` selects the opposite of `default`."""
    switch = KnobFlag(flag, switch_value="off" if default == "on" else "on")
    return _make_knob_with_flag(name, ON_OFF, default, help, switch, **fields)


def _make_choice_knob(
    name: str,
    values: tuple[str, ...],
    default: str,
    help: str,
    *,
    flag: str,
    placeholder: str,
    **fields: Any,
) -> TensorRTKnob:
    """Returns a bounded knob whose `flag` accepts the same `values`."""
    knob_flag = KnobFlag(flag, placeholder, syntax.make_choice_parser(*values))
    return _make_knob_with_flag(name, values, default, help, knob_flag, **fields)


def _make_open_knob(
    name: str, parse: Parser, default: str, help: str, *, flag: str, placeholder: str, **fields: Any
) -> TensorRTKnob:
    """Returns an open knob. `parse` validates both its values and those of its `flag`."""
    knob_flag = KnobFlag(flag, placeholder, parse)
    normalizer = _make_normalizer(parse)
    return _make_knob_with_flag(name, (), default, help, knob_flag, syntax=normalizer, **fields)


def _make_attribute_knob(
    name: str,
    attribute: str,
    default: str,
    help: str,
    *,
    flag: str,
    placeholder: str,
    minimum: int,
    maximum: int = syntax.MAX_INT32,
    is_bounded: bool = False,
    accepts_unset: bool = False,
    enum_name: str | None = None,
    suggested: tuple[str, ...] = (),
) -> TensorRTKnob:
    """Returns a knob that sets the integer `attribute` of IBuilderConfig.

    If `is_bounded`, the knob lists every value from `minimum` to `maximum`. If `accepts_unset`,
    `flag` also takes -1, which sets no value. `enum_name` is the attribute's type in TensorRT.
    trtexec receives the argument for every value, including `default`.
    """

    def apply_value(trt: Any, config: Any, value: str) -> None:
        number = int(value)
        setattr(config, attribute, getattr(trt, enum_name)(number) if enum_name else number)

    unset_value = _UNSET if accepts_unset else None
    flag_minimum = min(minimum, _UNSET) if accepts_unset else minimum
    knob_flag = KnobFlag(
        flag,
        placeholder,
        syntax.make_integer_parser(flag_minimum, maximum),
        unset_value=unset_value,
    )
    return TensorRTKnob(
        name,
        tuple(map(str, range(minimum, maximum + 1))) if is_bounded else (),
        default,
        help,
        syntax=_make_normalizer(syntax.make_integer_parser(minimum, maximum)),
        suggested=suggested,
        required_attribute=f"IBuilderConfig.{attribute}",
        apply=apply_value,
        flag=knob_flag,
        argument=_make_argument_formatter(knob_flag.argument_template, omitted_value=None),
    )


def _bind_builder_flag(member: str) -> dict[str, Any]:
    """Returns the TensorRTKnob fields of an on/off knob that sets `BuilderFlag.<member>`."""

    def apply_value(trt: Any, config: Any, value: str) -> None:
        update_flag = config.set_flag if value == "on" else config.clear_flag
        update_flag(getattr(trt.BuilderFlag, member))

    return {"required_attribute": f"BuilderFlag.{member}", "apply": apply_value}


def _make_tactic_source_knob(source: str, help: str) -> TensorRTKnob:
    def apply_value(trt: Any, config: Any, value: str) -> None:
        source_bit = 1 << int(getattr(trt.TacticSource, source))
        mask = config.get_tactic_sources()
        config.set_tactic_sources(mask | source_bit if value == "on" else mask & ~source_bit)

    return TensorRTKnob(
        f"-builder:{source.lower()}",
        ON_OFF,
        "on",
        help,
        required_attribute=f"TacticSource.{source}",
        apply=apply_value,
        argument=_make_argument_formatter(f"--tacticSources=-{source}", omitted_value="on"),
    )


def _make_pool_knob(name: str, pool_type: str, trtexec_pool: str, help: str) -> TensorRTKnob:
    """Returns the size limit of `MemoryPoolType.<pool_type>`, `trtexec_pool` in --memPoolSize."""
    parse_size = syntax.make_size_parser(_MIB)

    def normalize_size(value: str) -> str:
        if value.lower() == "all":
            return "all"
        size_bytes = parse_size(value)
        return f"{size_bytes}B" if size_bytes % _MIB else str(size_bytes // _MIB)

    def apply_value(trt: Any, config: Any, value: str) -> None:
        config.set_memory_pool_limit(getattr(trt.MemoryPoolType, pool_type), parse_size(value))

    return TensorRTKnob(
        name,
        (),
        "all",
        f"{help}, in MiB or with a unit.",
        syntax=normalize_size,
        required_attribute=f"MemoryPoolType.{pool_type}",
        apply=apply_value,
        argument=_make_argument_formatter(f"--memPoolSize={trtexec_pool}:{{}}", "all"),
    )


def _set_hardware_compatibility(trt: Any, config: Any, value: str) -> None:
    level = {"ampere+": "AMPERE_PLUS", "sameComputeCapability": "SAME_COMPUTE_CAPABILITY"}[value]
    config.hardware_compatibility_level = getattr(trt.HardwareCompatibilityLevel, level)
    if config.hardware_compatibility_level.name != level:
        raise RouteError(
            Status.BUILD_ERROR,
            "this TensorRT ignores --hardwareCompatibilityLevel. Engines of TensorRT-RTX are "
            "portable without it, and --trtexec=PATH passes it through",
        )


def _set_current_capability(trt: Any, config: Any, _: str) -> None:
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)


HOT_SHAPES = TensorRTKnob(
    "-builder:hot_shapes",
    ON_OFF,
    "off",
    "Add a static profile for each of the most frequent shapes, after your own profiles.",
    is_opt_in=True,
)
BATCH = TensorRTKnob(
    "-runtime:batch",
    (),
    "0",
    "Time requests at this batch size, within the profile; 0 leaves them as they are.",
    is_opt_in=True,
    syntax=_make_normalizer(syntax.make_integer_parser(0)),
)

# Every -runtime: knob changes how the engine is deployed, so it must have is_opt_in=True.
# fmt: off
TENSORRT: tuple[Knob, ...] = (
    _make_attribute_knob("-builder:optimization_level", "builder_optimization_level", "3", "How long the builder searches.",
        flag="builderOptimizationLevel", placeholder="0..5", minimum=0, maximum=5, is_bounded=True, accepts_unset=True),
    _make_attribute_knob("-builder:max_aux_streams", "max_aux_streams", "-1", "Further streams for parallel branches; -1 lets TensorRT choose.",
        flag="maxAuxStreams", placeholder="N", minimum=-1, accepts_unset=True, suggested=("0", "4")),
    _make_attribute_knob("-builder:tiling_level", "tiling_optimization_level", "0", "How hard the builder tiles across layers.",
        flag="tilingOptimizationLevel", placeholder="0..3", minimum=0, maximum=3, is_bounded=True, enum_name="TilingOptimizationLevel"),
    _make_attribute_knob("-builder:l2_limit_for_tiling", "l2_limit_for_tiling", "-1", "Bytes of L2 cache that tiling may count on; -1 lets TensorRT choose.",
        flag="l2LimitForTiling", placeholder="BYTES", minimum=-1, maximum=2**62, accepts_unset=True),
    _make_attribute_knob("-builder:max_tactics", "max_num_tactics", "-1", "The most tactics timed for a layer; -1 lets TensorRT choose.",
        flag="maxTactics", placeholder="N", minimum=-1, accepts_unset=True),
    _make_attribute_knob("-builder:avg_timing", "avg_timing_iterations", "8", "Runs averaged when the builder times a tactic.",
        flag="avgTiming", placeholder="N", minimum=1),
    _make_switch_knob("-builder:tf32", "on", "Allow TF32 in place of FP32.",
        flag="noTF32", **_bind_builder_flag("TF32")),
    TensorRTKnob("-builder:sparse_weights", ON_OFF, "off", "Use sparse kernels for weights with a 2:4 pattern.",
        argument=_make_argument_formatter("--sparsity=enable", omitted_value="off"), **_bind_builder_flag("SPARSE_WEIGHTS")),
    _make_tactic_source_knob("EDGE_MASK_CONVOLUTIONS", "Allow convolutions with edge-mask tables."),
    _make_tactic_source_knob("JIT_CONVOLUTIONS", "Allow convolutions that are compiled for their layer."),
    _make_pool_knob("-builder:workspace", "WORKSPACE", "workspace", "Scratch memory for layers"),
    _make_pool_knob("-builder:tactic_shared_mem", "TACTIC_SHARED_MEMORY", "tacticSharedMem", "Shared memory for kernels"),
    _make_switch_knob("-builder:refit", "off", "Keep the weights replaceable.",
        flag="refit", is_opt_in=True, **_bind_builder_flag("REFIT")),
    _make_switch_knob("-builder:weight_streaming", "off", "Allow weights to stay in host memory.",
        flag="allowWeightStreaming", is_opt_in=True, **_bind_builder_flag("WEIGHT_STREAMING")),
    _make_choice_knob("-builder:hardware_compatibility", ("none", "ampere+", "sameComputeCapability"), "none", "Which other GPUs can run the engine.",
        flag="hardwareCompatibilityLevel", placeholder="LEVEL", is_opt_in=True,
        required_attribute="IBuilderConfig.hardware_compatibility_level", apply=_set_hardware_compatibility),
    TensorRTKnob("-builder:compute_capability", ("portable", "current"), "portable", "Build for this GPU alone (TensorRT-RTX).",
        is_opt_in=True, required_attribute="ComputeCapability.CURRENT", apply=_set_current_capability),
    HOT_SHAPES,
    _make_switch_knob("-runtime:cuda_graph", "on", "Launch each run as one CUDA graph.",
        flag="noCudaGraph", is_opt_in=True),
    _make_switch_knob("-runtime:spin_wait", "on", "Wait for the GPU by spinning.",
        flag="noSpinWait", is_opt_in=True),
    _make_open_knob("-runtime:streams", syntax.make_integer_parser(1, 256), "1", "Execution contexts that run at once.",
        flag="infStreams", placeholder="N", is_opt_in=True),
    _make_open_knob("-runtime:persistent_cache_ratio", syntax.make_float_parser(0, 1), "0", "The share of the persisting L2 cache for activations.",
        flag="persistentCacheRatio", placeholder="X", is_opt_in=True),
    _make_open_knob("-runtime:weight_streaming_budget", syntax.parse_streaming_budget, "-2", "Weights kept on the GPU: a share such as 50%, a size, -1 (automatic) or -2 (all).",
        flag="weightStreamingBudget", placeholder="SIZE|P%", is_opt_in=True),
    TensorRTKnob("-runtime:specialization", ("eager", "none"), "eager", "Compile kernels for each dynamic shape (TensorRT-RTX).",
        is_opt_in=True, required_attribute="DynamicShapesKernelSpecializationStrategy"),
    BATCH,
)

CPU: tuple[Knob, ...] = (
    Knob("-cpu:optimization", ("none", "basic", "extended", "all"), "basic", "ONNX Runtime's level of graph optimisation."),
    Knob("-runtime:threads", (), "1", "Threads within an operator.",
        is_opt_in=True, syntax=_make_normalizer(syntax.make_integer_parser(1, 1024))),
    BATCH,
)
# fmt: on

BY_NAME = {knob.name: knob for knob in (*TENSORRT, *CPU)}
TENSORRT_KNOBS_BY_NAME = {knob.name: knob for knob in TENSORRT if isinstance(knob, TensorRTKnob)}
