"""Applies trtexec's build flags to TensorRT's builder configuration, parser and network."""

# The table in `list_handlers` has one entry on each line.
# ruff: noqa: E501

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from autotune.config import BuildConfig
from autotune.errors import TuneError
from autotune.model.profiles import match_name_patterns


class BuildContext(NamedTuple):
    trt: Any
    builder_config: Any  # TensorRT's IBuilderConfig.
    parser: Any
    network: Any
    build_config: BuildConfig


class FlagHandler(NamedTuple):
    required_api: str  # The dotted name that the TensorRT module must have.
    apply: Callable[[BuildContext, Any], object]
    after_parsing: bool = False


_DLA_POOLS = {
    "dlaSRAM": "DLA_MANAGED_SRAM",
    "dlaLocalDRAM": "DLA_LOCAL_DRAM",
    "dlaGlobalDRAM": "DLA_GLOBAL_DRAM",
}
_PREVIEW_FEATURES = {
    "aliasedPluginIO1003": "ALIASED_PLUGIN_IO_10_03",
    "runtimeActivationResize": "RUNTIME_ACTIVATION_RESIZE_10_10",
}


def _get_enum_member(enum: Any, name: str, flag: str) -> Any:
    if not hasattr(enum, name):
        raise TuneError(f"This TensorRT has no {name}, which --{flag} requires.")
    return getattr(enum, name)


def _make_builder_flag_handler(name: str) -> FlagHandler:
    return FlagHandler(
        f"BuilderFlag.{name}",
        lambda context, _: context.builder_config.set_flag(getattr(context.trt.BuilderFlag, name)),
    )


def _make_parser_flag_handler(name: str, enabled: bool = True) -> FlagHandler:
    def apply_parser_flag(context: BuildContext, _: object) -> None:
        update_flag = context.parser.set_flag if enabled else context.parser.clear_flag
        update_flag(getattr(context.trt.OnnxParserFlag, name))
        if name == "REPORT_CAPABILITY_DLA":
            context.parser.set_builder_config(context.builder_config)

    return FlagHandler(f"OnnxParserFlag.{name}", apply_parser_flag)


def _make_enum_handler(
    attribute: str, enum: str, get_member_name: Callable[[Any], str]
) -> FlagHandler:
    def apply_enum(context: BuildContext, value: Any) -> None:
        setattr(
            context.builder_config,
            attribute,
            getattr(getattr(context.trt, enum), get_member_name(value)),
        )

    return FlagHandler(f"IBuilderConfig.{attribute}", apply_enum)


def _set_dla_pool_limits(context: BuildContext, sizes: Mapping[str, int]) -> None:
    for name in sizes.keys() & _DLA_POOLS.keys():
        size = sizes[name]
        if name == "dlaSRAM":
            size = 1 << size.bit_length() >> 1  # Round down to a power of 2.
        context.builder_config.set_memory_pool_limit(
            getattr(context.trt.MemoryPoolType, _DLA_POOLS[name]), size
        )


def _set_preview_features(context: BuildContext, features: Mapping[str, bool]) -> None:
    for name, enabled in features.items():
        context.builder_config.set_preview_feature(
            _get_enum_member(context.trt.PreviewFeature, _PREVIEW_FEATURES[name], "preview"),
            enabled,
        )


def _set_dla_core(context: BuildContext, core: int) -> None:
    context.builder_config.DLA_core, context.builder_config.default_device_type = (
        core,
        context.trt.DeviceType.DLA,
    )
    if not context.build_config.allow_gpu_fallback:
        context.builder_config.set_flag(context.trt.BuilderFlag.DIRECT_IO)


def _make_io_format_handler(direction: str) -> FlagHandler:
    def apply_formats(context: BuildContext, formats: tuple[tuple[str, ...], ...]) -> None:
        flag, count = f"{direction}IOFormats", getattr(context.network, f"num_{direction}s")
        if len(formats) not in (1, count):
            raise TuneError(
                f"--{flag} has {len(formats)} entries, but the model has {count} {direction}s."
            )
        for index in range(count):
            enum_names = (
                "LINEAR" if name == "chw" else name.upper()
                for name in formats[index % len(formats)]
            )
            bits = {
                1 << int(_get_enum_member(context.trt.TensorFormat, name, flag))
                for name in enum_names
            }
            getattr(context.network, f"get_{direction}")(index).allowed_formats = sum(bits)

    return FlagHandler("ITensor.allowed_formats", apply_formats, after_parsing=True)


def _get_layers_by_name(network: Any) -> dict[str, Any]:
    return {layer.name: layer for layer in map(network.get_layer, range(network.num_layers))}


def _set_layer_devices(context: BuildContext, devices: Mapping[str, str]) -> None:
    layers = _get_layers_by_name(context.network)
    for name, device in match_name_patterns(devices, list(layers), "--layerDeviceTypes").items():
        context.builder_config.set_device_type(
            layers[name], getattr(context.trt.DeviceType, device)
        )


def _mark_debug_tensors(context: BuildContext, names: tuple[str, ...]) -> None:
    layers = _get_layers_by_name(context.network).values()
    outputs = (layer.get_output(index) for layer in layers for index in range(layer.num_outputs))
    tensors = {tensor.name: tensor for tensor in outputs if tensor is not None}
    for name in match_name_patterns(dict.fromkeys(names), list(tensors), "--markDebug"):
        context.network.mark_debug(tensors[name])


def _mark_decomposable_attentions(context: BuildContext, names: tuple[str, ...]) -> None:
    attentions = {}
    for layer in _get_layers_by_name(context.network).values():
        if layer.type == context.trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = context.trt.IAttentionInputLayer
            attentions[layer.attention.name] = layer.attention
    for name in match_name_patterns(
        dict.fromkeys(names), list(attentions), "--decomposableAttentions"
    ):
        attentions[name].decomposable = True


def _set_plugins_to_serialize(context: BuildContext, _: object) -> None:
    paths = list(map(str, context.build_config.set_plugins_to_serialize))
    if context.build_config.version_compatible:
        context.builder_config.set_flag(context.trt.BuilderFlag.VERSION_COMPATIBLE)
        if not context.build_config.ignore_parsed_plugin_libs:
            paths += context.parser.get_used_vc_plugin_libraries()
    context.builder_config.plugins_to_serialize = paths


def _mark_unfused_tensors(context: BuildContext, _: object) -> None:
    context.network.mark_unfused_tensors_as_debug_tensors()


def _get_platform_member_name(platform: str) -> str:
    return "WINDOWS_AMD64" if platform == "WindowsAMD64" else "SAME_AS_BUILD"


def list_handlers(config: BuildConfig) -> list[tuple[str, Any, FlagHandler]]:
    """Returns the flag name, the value and the handler of each option that `config` sets."""
    builder_flag, parser_flag = _make_builder_flag_handler, _make_parser_flag_handler
    network_handler = partial(FlagHandler, after_parsing=True)
    # fmt: off
    entries: list[tuple[str, Any, FlagHandler]] = [
        ("noBuilderCache", config.no_builder_cache, builder_flag("DISABLE_TIMING_CACHE")),
        ("noCompilationCache", config.no_compilation_cache, builder_flag("DISABLE_COMPILATION_CACHE")),
        ("errorOnTimingCacheMiss", config.error_on_timing_cache_miss, builder_flag("ERROR_ON_TIMING_CACHE_MISS")),
        ("stripWeights", config.strip_weights, builder_flag("STRIP_PLAN")),
        ("stripAllWeights", config.strip_all_weights, builder_flag("STRIP_PLAN")),
        ("distributiveIndependence", config.distributive_independence, builder_flag("DISTRIBUTIVE_INDEPENDENCE")),
        ("monitorMemory", config.monitor_memory, builder_flag("MONITOR_MEMORY")),
        ("directIO", config.direct_io, builder_flag("DIRECT_IO")),
        ("allowGPUFallback", config.allow_gpu_fallback, builder_flag("GPU_FALLBACK")),

        ("pluginInstanceNorm", config.plugin_instance_norm, parser_flag("NATIVE_INSTANCENORM", enabled=False)),
        ("enablePluginOverride", config.enable_plugin_override, parser_flag("ENABLE_PLUGIN_OVERRIDE")),
        ("uint8AsymmetricQuantizationDLA", config.uint8_asymmetric_quantization_dla, parser_flag("ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA")),
        ("reportCapabilityDLA", config.report_capability_dla, parser_flag("REPORT_CAPABILITY_DLA")),
        ("adjustForDLA", config.adjust_for_dla, parser_flag("ADJUST_FOR_DLA")),

        ("profilingVerbosity", config.profiling_verbosity, _make_enum_handler("profiling_verbosity", "ProfilingVerbosity", str.upper)),
        ("buildDLAStandalone", config.build_dla_standalone, _make_enum_handler("engine_capability", "EngineCapability", lambda _: "DLA_STANDALONE")),
        ("runtimePlatform", config.runtime_platform, _make_enum_handler("runtime_platform", "RuntimePlatform", _get_platform_member_name)),
        ("memPoolSize", config.mem_pool_size, FlagHandler("MemoryPoolType", _set_dla_pool_limits)),
        ("preview", config.preview, FlagHandler("PreviewFeature", _set_preview_features)),
        ("useDLACore", config.use_dla_core, FlagHandler("IBuilderConfig.DLA_core", _set_dla_core)),

        # The remaining handlers run after the model is parsed.
        ("inputIOFormats", config.input_io_formats, _make_io_format_handler("input")),
        ("outputIOFormats", config.output_io_formats, _make_io_format_handler("output")),
        ("layerDeviceTypes", config.layer_device_types, network_handler("IBuilderConfig.set_device_type", _set_layer_devices)),
        ("markDebug", config.mark_debug, network_handler("INetworkDefinition.mark_debug", _mark_debug_tensors)),
        ("markUnfusedTensorsAsDebugTensors", config.mark_unfused_tensors_as_debug_tensors, network_handler("INetworkDefinition.mark_unfused_tensors_as_debug_tensors", _mark_unfused_tensors)),
        ("decomposableAttentions", config.decomposable_attentions, network_handler("IAttention.decomposable", _mark_decomposable_attentions)),
        ("versionCompatible", config.version_compatible, network_handler("BuilderFlag.VERSION_COMPATIBLE", _set_plugins_to_serialize)),
        # TensorRT accepts EXCLUDE_LEAN_RUNTIME only after VERSION_COMPATIBLE is set.
        ("excludeLeanRuntime", config.exclude_lean_runtime, builder_flag("EXCLUDE_LEAN_RUNTIME")._replace(after_parsing=True)),
        ("setPluginsToSerialize", config.set_plugins_to_serialize, network_handler("IBuilderConfig.plugins_to_serialize", _set_plugins_to_serialize)),
    ]
    # fmt: on
    # Truthiness would omit --useDLACore=0, which selects the first DLA core.
    return [
        (flag, value, handler)
        for flag, value, handler in entries
        if value is not False and value not in (None, ())
    ]


def apply_flags(context: BuildContext, *, after_parsing: bool) -> None:
    """Runs the handlers of one phase: before the model is parsed, or after."""
    for _, value, handler in list_handlers(context.build_config):
        if handler.after_parsing == after_parsing:
            handler.apply(context, value)
