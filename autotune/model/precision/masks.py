"""Analyses attention masks: large negative sentinels that make a Softmax output zero."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from autotune.model.precision.operators import DATA_MOVEMENT_OPS, get_op_type, parse_op_types
from autotune.model.precision.ranges import MASK_SENTINEL_THRESHOLD, ValueRange
from autotune.model.precision.traversal import (
    find_downstream_values,
    find_post_dominated_values,
    get_constant_array,
)
from autotune.model.rewrites.edit import GraphEditor, get_producer, get_sole_consumer
from autotune.model.rewrites.shapes import get_dimensions

# Adding a sentinel of this magnitude rounds a score to a multiple of 0.5 in FP16.
_MIN_MODERATE_SENTINEL = 999
# These operators propagate minus infinity like any large negative number.
_MASK_PRESERVING_OPS = DATA_MOVEMENT_OPS | parse_op_types("Add Max Min Sum")


def _is_mask_preserving(node: ir.Node, index: int) -> bool:
    return get_op_type(node) in _MASK_PRESERVING_OPS or (get_op_type(node), index) == ("Sub", 0)


def _can_propagate_mask(node: ir.Node, index: int) -> bool:
    return _is_mask_preserving(node, index) or get_op_type(node) == "Mul"


def find_sentinel_tensors(
    nodes: Sequence[ir.Node], value_ranges: Mapping[ir.Value, ValueRange], threshold: float
) -> set[ir.Value]:
    """Returns the tensors that can contain a finite sentinel of magnitude above `threshold`.

    They are found even if no observed request had any padding.
    """

    def has_sentinel(value_range: ValueRange) -> bool:
        return (
            -math.inf < value_range.minimum < -threshold
            or MASK_SENTINEL_THRESHOLD <= value_range.maximum < math.inf
        )

    mask_sources = [
        value
        for value, value_range in value_ranges.items()
        if has_sentinel(value_range) and _is_mask_source(value, value_range)
    ]
    return find_downstream_values(
        [*mask_sources, *_find_unused_mask_inputs(nodes, value_ranges)], _can_propagate_mask
    )


def _is_mask_source(value: ir.Value, value_range: ValueRange) -> bool:
    if value.const_value is not None or get_op_type(value.producer()) == "ConstantOfShape":
        return value_range.max_magnitude >= MASK_SENTINEL_THRESHOLD or value_range.maximum <= 0
    return value.is_graph_input() and (
        value_range.minimum <= -MASK_SENTINEL_THRESHOLD or value_range.maximum <= 0
    )


def _find_unused_mask_inputs(
    nodes: Sequence[ir.Node], value_ranges: Mapping[ir.Value, ValueRange]
) -> list[ir.Value]:
    """Returns the graph inputs that are only added to scores, and were zero or not observed.

    A model that tests its attention weights for NaN expects minus infinity there, not a sentinel.
    """
    if any(get_op_type(node) == "IsNaN" for node in nodes):
        return []
    return [
        value
        for value in find_mask_only_tensors(nodes, value_ranges)
        if value.is_graph_input() and value.const_value is None
        if not any(value_ranges.get(value, ()))
        if all(get_op_type(node) != "Softmax" for node in value.consumers())
    ]


def find_summed_masks(
    nodes: Sequence[ir.Node], value_ranges: Mapping[ir.Value, ValueRange]
) -> set[ir.Value]:
    """Returns the sums of two masks, and the tensors downstream of them.

    In a fully masked row, the elements that only one mask covers get all the weight. FP16 cannot
    distinguish them from the others.
    """
    finite_masks = find_sentinel_tensors(nodes, value_ranges, _MIN_MODERATE_SENTINEL)
    constants = (value for value in value_ranges if value.const_value is not None)
    infinite_masks = find_downstream_values(
        (value for value in constants if _has_minus_infinity(value)), _can_propagate_mask
    )
    mask_only_values = find_mask_only_tensors(nodes, value_ranges)

    def is_mask_sum(node: ir.Node) -> bool:
        finite_count = sum(value in finite_masks for value in node.inputs)
        if get_op_type(node) in ("Add", "Sum") and finite_count > 1:
            return True
        is_mixed = finite_count > 0 and not infinite_masks.isdisjoint(node.inputs)
        return is_mixed and get_op_type(node) in ("Add", "Sum", "Where")

    sums = (node.outputs[0] for node in nodes if is_mask_sum(node))
    return find_downstream_values(mask_only_values.intersection(sums), _can_propagate_mask)


def _has_minus_infinity(value: ir.Value) -> bool:
    array = get_constant_array(value)
    return array is not None and array.min(initial=0) == -math.inf


def normalise_moderate_masks(model: ir.Model, value_ranges: Mapping[ir.Value, ValueRange]) -> None:
    """Subtracts each row's maximum from a mask such as -10000 that is added before a Softmax.

    The Softmax output is unchanged. In a fully masked row, such a mask preserves the scores in
    FP32, but they would be lost to rounding in 16 bits.
    """
    nodes, opset = list(model.graph.all_nodes()), model.opset_imports.get("", 0)
    moderate_masks = find_sentinel_tensors(nodes, value_ranges, _MIN_MODERATE_SENTINEL)
    moderate_masks -= find_sentinel_tensors(nodes, value_ranges, MASK_SENTINEL_THRESHOLD / 2)
    shifted_masks: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
    for softmax in (node for node in nodes if get_op_type(node) == "Softmax"):
        add, rank = get_producer(softmax.inputs[0], "Add"), len(get_dimensions(softmax.inputs[0]))
        axis = softmax.attributes.get_int("axis", -1 if opset >= 13 else 1)
        is_last_axis = axis in (-1, rank - 1)
        if not (add and is_last_axis and get_sole_consumer(add.outputs[0], "Softmax")):
            continue
        mask_indices = [index for index, value in enumerate(add.inputs) if value in moderate_masks]
        if (
            len(mask_indices) == 1
            and (mask := add.inputs[mask_indices[0]]) is not None
            and get_dimensions(mask)
        ):
            if (mask, add.graph) not in shifted_masks:
                editor = GraphEditor(add)
                maximum = (
                    editor("ReduceMax", mask, [-1])
                    if opset >= 18
                    else editor("ReduceMax", mask, axes=[len(get_dimensions(mask)) - 1])
                )
                shifted_masks[mask, add.graph] = editor("Sub", mask, maximum)
            add.replace_input_with(mask_indices[0], shifted_masks[mask, add.graph])


def find_mask_only_tensors(
    nodes: Sequence[ir.Node], value_ranges: Mapping[ir.Value, ValueRange]
) -> set[ir.Value]:
    """Returns the tensors in which the only effect of minus infinity is to mask a Softmax."""

    def can_propagate_infinity(node: ir.Node, index: int) -> bool:
        if get_op_type(node) == "Mul" or (get_op_type(node), index) == ("Div", 0):
            scale = node.inputs[1 - index]
            return bool(
                scale
                and scale.const_value is not None
                and scale in value_ranges
                and value_ranges[scale].minimum > 0
            )
        return _is_mask_preserving(node, index)

    return find_post_dominated_values(
        nodes, lambda node, _: get_op_type(node) == "Softmax", can_propagate_infinity
    )
