"""Selects the nodes that compute in the lower precision, and converts the graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, NameFixPass

from autotune.model.precision import fp32_constraints, masks
from autotune.model.precision.fp16_range_analysis import Fp16RangeAnalysis
from autotune.model.precision.operators import (
    DATA_MOVEMENT_OPS,
    KEEP_FP32_KEY,
    SHAPE_ONLY_OPS,
    get_convertible_input_indices,
    get_op_type,
    is_fp32,
    propagate_types,
)
from autotune.model.precision.ranges import MASK_SENTINEL_THRESHOLD, ValueRange
from autotune.model.precision.retype import ConversionPlan, apply_conversion_plan
from autotune.model.precision.traversal import get_constant_array, get_data_uses, iter_fp32_inputs
from autotune.model.provenance import get_source_indices


def convert_precision(
    model: ir.Model,
    target_dtype: ir.DataType,
    observed_ranges: Mapping[ir.Value, ValueRange] | None,
    keep_fp32_indices: frozenset[int],
    fp32_kinds: frozenset[str],
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Converts `model` to `target_dtype` in place.

    Nodes with a source index in `keep_fp32_indices` or a kind in `fp32_kinds` stay in FP32.
    `observed_ranges` is None if the model could not be run. Returns the source indices of the nodes
    left in FP32, and the kinds of the converted nodes.
    """
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    propagate_types(model)
    opset = model.opset_imports.get("", 0)
    value_ranges = {
        **(observed_ranges or {}),
        **_compute_constant_ranges(list(model.graph.all_nodes())),
    }
    masks.normalise_moderate_masks(model, value_ranges)
    nodes = list(model.graph.all_nodes())
    fp32_nodes = fp32_constraints.find_precision_sensitive_arithmetic(nodes)
    fp32_nodes |= fp32_constraints.find_shape_arithmetic(nodes)
    fp32_nodes.update(
        node
        for node in nodes
        if get_source_indices(node) & keep_fp32_indices or node.meta.get(KEEP_FP32_KEY)
    )
    fp32_nodes.update(node for node in nodes if get_node_kind(node) in fp32_kinds)
    if target_dtype == ir.DataType.FLOAT16:
        range_analysis = Fp16RangeAnalysis(
            nodes, value_ranges, is_observed=observed_ranges is not None
        )
        fp32_nodes.update(filter(range_analysis.requires_fp32, nodes))
        mask_values = range_analysis.mask_values
    else:  # BF16 has the range of FP32, but adding a mask of -10000 rounds the scores off.
        mask_values = masks.find_sentinel_tensors(nodes, value_ranges, MASK_SENTINEL_THRESHOLD)
        moderate_masks = masks.find_summed_masks(nodes, value_ranges) - mask_values
        fp32_nodes.update(
            node for node in nodes if not moderate_masks.isdisjoint((*node.inputs, *node.outputs))
        )
    convertible_inputs = {
        node: get_convertible_input_indices(node, opset, target_dtype) for node in nodes
    }
    fp32_nodes.update(node for node in nodes if convertible_inputs[node] is None)
    fp32_nodes |= fp32_constraints.find_quantised_layers(nodes, fp32_nodes)
    plan = {
        node: inputs
        for node, inputs in convertible_inputs.items()
        if inputs is not None and node not in fp32_nodes
    }
    _remove_isolated_data_movement(nodes, plan)
    fp32_indices = {
        index
        for node in nodes
        if node not in plan and _uses_fp32(node)
        for index in get_source_indices(node)
    }
    apply_conversion_plan(model, plan, target_dtype, mask_values)
    NameFixPass()(model)
    return tuple(sorted(fp32_indices)), tuple(sorted(set(map(get_node_kind, plan))))


def get_node_kind(node: ir.Node) -> str:
    """Returns the operator, plus " grouped" if group > 1, for which TensorRT has other kernels."""
    return node.op_type + " grouped" * (node.attributes.get_int("group", 1) > 1)


def _uses_fp32(node: ir.Node) -> bool:
    is_shape_or_constant = get_op_type(node) in SHAPE_ONLY_OPS or get_op_type(node) == "Constant"
    return not is_shape_or_constant and any(map(is_fp32, (*node.inputs, *node.outputs)))


def _compute_constant_ranges(nodes: Sequence[ir.Node]) -> dict[ir.Value, ValueRange]:
    value_ranges = {}
    for node in nodes:
        for _, value in iter_fp32_inputs(node):
            if value not in value_ranges and (array := get_constant_array(value)) is not None:
                value_ranges[value] = ValueRange.from_finite_elements(array)
        if get_op_type(node) == "ConstantOfShape" and is_fp32(node.outputs[0]):
            if fill_value := node.attributes.get("value"):
                value_ranges[node.outputs[0]] = ValueRange.from_finite_elements(
                    fill_value.as_tensor().numpy()
                )
    return value_ranges


def _remove_isolated_data_movement(nodes: Sequence[ir.Node], plan: ConversionPlan) -> None:
    """Removes from `plan` the data movement nodes that only connect FP32 nodes."""
    isolated_nodes = {node for node in plan if get_op_type(node) in DATA_MOVEMENT_OPS}

    def has_low_precision_neighbour(node: ir.Node) -> bool:
        neighbours = [value.producer() for _, value in iter_fp32_inputs(node)]
        neighbours += [
            consumer
            for value in node.outputs
            if is_fp32(value)
            for consumer, _ in get_data_uses(value)
        ]
        return any(
            neighbour in plan and neighbour not in isolated_nodes for neighbour in neighbours
        )

    pending = [node for node in nodes if node in isolated_nodes]
    while pending:
        node = pending.pop()
        if node in isolated_nodes and has_low_precision_neighbour(node):
            isolated_nodes.remove(node)
            pending += [*node.predecessors(), *node.successors()]
    for node in isolated_nodes:
        del plan[node]
