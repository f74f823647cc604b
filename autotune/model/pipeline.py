"""The first stage of a route: transforms the source model into the model that is built."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from autotune.errors import RouteError, Status, TuneError
from autotune.model import files
from autotune.model.annotation import infer_types_and_shapes
from autotune.model.opsets import upgrade_opset
from autotune.model.precision.convert import convert_precision
from autotune.model.precision.ranges import TensorRanges
from autotune.model.rewrites import pad_rows
from autotune.model.rewrites.application import MIN_REWRITE_OPSET, apply_rewrite
from autotune.model.signature import get_runtime_inputs
from autotune.model.transform_request import TransformRequest
from autotune.model.validation import find_checker_error, find_interface_change, get_interface
from autotune.model.workload import Profile, Tensor, Workload
from autotune.space.model_knobs import KEEP_FP32, get_precision
from autotune.space.nodes import parse_nodes
from autotune.space.rewrite_knobs import CONSTANT_FOLDING, REWRITES

_MAX_CALIBRATION_REQUESTS = 16


class Conversion(NamedTuple):
    fp32_nodes: tuple[int, ...] = ()  # The indices of the source nodes that stay in FP32.
    converted_kinds: tuple[str, ...] = ()  # `get_node_kind` of the converted nodes.


def load_annotated(path: Path, profiles: Sequence[Profile]) -> ir.Model:
    model = files.load_model(path)
    infer_types_and_shapes(model, profiles)
    return model


def write_value_ranges(
    workload: Workload, model_path: Path, ranges_path: Path, thread_count: int
) -> str:
    """Runs the model on requests that are not held out, and writes its tensor ranges.

    Returns the error message if the model cannot be run, otherwise an empty string.
    """
    from autotune.model.precision.range_collection import collect_ranges
    from autotune.model.tensors import load_inputs

    requests = [
        request for request in workload.requests if not (request.is_held_out or request.is_resized)
    ]
    sample_count = min(len(requests), _MAX_CALIBRATION_REQUESTS)
    sampled_requests = (
        requests[index * len(requests) // sample_count] for index in range(sample_count)
    )
    feeds = (load_inputs(request, workload.signature) for request in sampled_requests)
    tensor_ranges = collect_ranges(
        load_annotated(model_path, workload.profiles), model_path.parent, feeds, thread_count
    )
    tensor_ranges.save_json(ranges_path)
    return tensor_ranges.error_message


def write_transformed_model(transform_request: TransformRequest, destination: Path) -> Conversion:
    """Writes the transformed model to `destination`. Raises RouteError if it is invalid."""
    source = load_annotated(transform_request.model, transform_request.profiles)
    interface = get_interface(source)
    transformed, conversion = transform_model(source, transform_request)
    error_message = find_interface_change(interface, transformed)
    # TensorRT builds some models that onnx.checker rejects, so only a new error counts.
    if not error_message and (checker_error := find_checker_error(transformed)):
        original = load_annotated(transform_request.model, transform_request.profiles)
        if not find_checker_error(original):
            error_message = checker_error
    if error_message:
        raise RouteError(Status.BUILD_ERROR, f"the transformed model is invalid: {error_message}")
    files.save_model(transformed, destination)
    return conversion


def transform_model(
    model: ir.Model, transform_request: TransformRequest
) -> tuple[ir.Model, Conversion]:
    """Applies the `-model:` settings of `transform_request` to the annotated `model`.

    `model` is modified and must not be reused. Returns the transformed model and a summary of its
    precision conversion.
    """
    model_path, settings, ranges_path, unit_axes, _, fp32_kinds = transform_request
    node_output_names = [[value.name for value in node.outputs] for node in model.graph.all_nodes()]
    keep_fp32_indices = parse_nodes(settings.get(KEEP_FP32.name, KEEP_FP32.default))
    if keep_fp32_indices and max(keep_fp32_indices) >= len(node_output_names):
        raise TuneError(
            f"{KEEP_FP32.name} names node {max(keep_fp32_indices)}, but {model_path.name} has only "
            f"{len(node_output_names)} nodes. "
            f"Specify indices from 0 to {len(node_output_names) - 1}."
        )
    precision = get_precision(settings)
    if any(settings.get(knob.name, knob.default) != knob.default for knob in REWRITES):
        settings = {**settings, CONSTANT_FOLDING.name: "on"}
        model = upgrade_opset(model, MIN_REWRITE_OPSET, model_path.parent)
    if precision and precision.min_opset:
        model = upgrade_opset(model, precision.min_opset, model_path.parent)
    for knob in REWRITES:
        apply_rewrite(knob, model, settings.get(knob.name, knob.default))
    pad_rows.apply_row_padding(model.graph, unit_axes)
    conversion = Conversion()
    if precision:
        tensor_ranges = TensorRanges.load_json(ranges_path) if ranges_path else TensorRanges()
        value_ranges = (
            None
            if tensor_ranges.error_message
            else tensor_ranges.map_to_rewritten_model(model, node_output_names)
        )
        dtype = ir.DataType[precision.onnx_type]
        conversion = Conversion(
            *convert_precision(model, dtype, value_ranges, keep_fp32_indices, fp32_kinds)
        )
    return model, conversion


def needs_padding(transform_request: TransformRequest) -> bool:
    graph = load_annotated(transform_request.model, transform_request.profiles).graph
    return any(pad_rows.find_products(graph, transform_request.unit_axes))


def check_source(variant_path: Path, workload: Workload) -> tuple[Path, ...]:
    """Returns the files of the model at `variant_path`.

    Raises TuneError if its inputs or outputs differ from those of `workload.signature`.
    """
    if not variant_path.is_file():
        raise TuneError(f"-model:source names {variant_path}, which is not a file. Check the path.")
    model = files.load_model(variant_path)
    signature = workload.signature
    for kind, values, tensors in (
        ("input", get_runtime_inputs(model), signature.inputs),
        ("output", list(model.graph.outputs), signature.outputs),
    ):
        values_by_name = {str(value.name): value for value in values}
        if values_by_name.keys() != {tensor.name for tensor in tensors}:
            expected_names = sorted(tensor.name for tensor in tensors)
            raise _make_mismatch_error(
                variant_path, f"its {kind}s are {sorted(values_by_name)}, not {expected_names}"
            )
        for tensor in tensors:
            if difference := _describe_tensor_difference(
                values_by_name[tensor.name], tensor, exact=kind == "input"
            ):
                raise _make_mismatch_error(
                    variant_path, f"its {kind} {tensor.name} has {difference}"
                )
    return files.get_model_paths(model)


def _describe_tensor_difference(value: ir.Value, tensor: Tensor, exact: bool) -> str:
    """Returns how `value` differs from `tensor` in type or shape, or an empty string.

    Unless `exact`, a dynamic dimension matches any size, because exporters differ in how much of an
    output's shape they declare.
    """
    dtype = value.dtype.numpy().name if value.dtype else "unknown"
    if dtype != tensor.dtype:
        return f"type {dtype}, not {tensor.dtype}"
    if value.shape is None or tensor.shape is None:
        return ""
    actual_shape, expected_shape = (
        [size if isinstance(size, int) and size >= 0 else -1 for size in shape]
        for shape in (value.shape, tensor.shape)
    )
    is_match = len(actual_shape) == len(expected_shape) and all(
        actual == expected or (not exact and -1 in (actual, expected))
        for actual, expected in zip(actual_shape, expected_shape, strict=True)
    )
    return "" if is_match else f"shape {actual_shape}, not {expected_shape}"


def _make_mismatch_error(variant_path: Path, difference: str) -> TuneError:
    return TuneError(
        f"-model:source names {variant_path}, but {difference}. "
        "Export it with the inputs and outputs of the --onnx model."
    )
