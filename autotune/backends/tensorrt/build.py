"""Builds a serialised engine from an ONNX file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from autotune.backends.tensorrt.configure import BuildContext, apply_flags
from autotune.config import BuildConfig
from autotune.errors import RouteError, Status
from autotune.model.workload import Profile
from autotune.runtime.library import Library
from autotune.space.backend_knobs import TENSORRT_KNOBS_BY_NAME
from autotune.space.knobs import Stage
from autotune.space.routes import Route
from autotune.store.atomic import write_bytes


def build_serialized_engine(
    library: Library,
    build_config: BuildConfig,
    model_path: Path,
    settings: Mapping[str, str],
    profiles: Sequence[Profile],
    timing_cache_path: Path | None,
) -> Any:
    """Returns the serialised engine, as an IHostMemory."""
    trt = library.trt
    builder = trt.Builder(library.logger)
    library.load_plugins(builder, build_config)
    network = _create_network(trt, builder)
    builder_config = builder.create_builder_config()
    context = BuildContext(
        trt, builder_config, trt.OnnxParser(network, library.logger), network, build_config
    )
    with _check_setter_errors(library):
        apply_settings(trt, builder_config, settings)
        apply_flags(context, after_parsing=False)
    if not context.parser.parse_from_file(str(model_path)):
        raise RouteError(
            Status.BUILD_ERROR, f"cannot parse the model: {_format_parser_error(context.parser)}"
        )
    with _check_setter_errors(library):
        apply_flags(context, after_parsing=True)
    for profile in profiles:
        _add_profile(builder, context, profile)
    with _use_timing_cache(builder_config, timing_cache_path):
        plan = builder.build_serialized_network(network, builder_config)
        if plan is None:
            raise library.make_error(Status.BUILD_ERROR, "the build failed")
    return plan


@contextmanager
def _check_setter_errors(library: Library) -> Iterator[None]:
    """Raises RouteError if TensorRT logs an error in the block. Its setters only log failures."""
    library.errors.clear()
    yield
    if library.errors:
        raise library.make_error(Status.BUILD_ERROR, "TensorRT rejected a setting")


def build_trivial_engine(trt: Any, builder: Any) -> Any:
    """Returns a serialised engine with one ReLU layer, or None if the build fails."""
    network = _create_network(trt, builder)
    layer = network.add_activation(
        network.add_input("x", trt.float32, (1,)), trt.ActivationType.RELU
    )
    network.mark_output(layer.get_output(0))
    return builder.build_serialized_network(network, builder.create_builder_config())


def _create_network(trt: Any, builder: Any) -> Any:
    return builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))


def apply_settings(trt: Any, builder_config: Any, settings: Mapping[str, str]) -> None:
    if hasattr(builder_config, "avg_timing_iterations"):  # Use trtexec's default, not TensorRT's.
        builder_config.avg_timing_iterations = int(
            TENSORRT_KNOBS_BY_NAME["-builder:avg_timing"].default
        )
    for name, value in settings.items():
        if (knob := TENSORRT_KNOBS_BY_NAME.get(name)) and knob.apply and value != knob.default:
            knob.apply(trt, builder_config, value)
    if route := str(Route.from_values(settings).select_stages(Stage.COMPILER)):
        builder_config.build_route = route
        if not builder_config.build_route:  # A rejected route stays empty, without an exception.
            raise RouteError(Status.BUILD_ERROR, f"TensorRT rejected the build route {route}")


def _format_parser_error(parser: Any) -> str:
    if not parser.num_errors:
        return "the parser gave no reason"
    error = parser.get_error(0)
    node = f"node {error.node_name() or error.node()} ({error.node_operator()}): "
    return f"{node if error.node() >= 0 else ''}{error.desc()}"


def _add_profile(builder: Any, context: BuildContext, profile: Profile) -> None:
    trt_profile = builder.create_optimization_profile()
    for tensor in map(context.network.get_input, range(context.network.num_inputs)):
        if tensor.name in profile:
            has_value_range = tensor.is_shape_tensor and -1 not in tuple(tensor.shape)
            set_range = trt_profile.set_shape_input if has_value_range else trt_profile.set_shape
            set_range(tensor.name, *profile[tensor.name])
    context.builder_config.add_optimization_profile(trt_profile)


@contextmanager
def _use_timing_cache(builder_config: Any, path: Path | None) -> Iterator[None]:
    """Loads the timing cache at `path`, and merges the new timings into it after the block."""
    if path is None:
        yield
        return

    def load_cache() -> Any:
        return builder_config.create_timing_cache(path.read_bytes() if path.exists() else b"")

    cache = load_cache()
    if cache is None or not builder_config.set_timing_cache(cache, False):
        raise RouteError(
            Status.BUILD_ERROR, f"{path} is not a timing cache for this GPU and TensorRT version"
        )
    yield
    with FileLock(f"{path}.lock"):
        merged_cache = load_cache()
        merged_cache.combine(builder_config.get_timing_cache(), False)
        write_bytes(path, bytes(merged_cache.serialize()))
