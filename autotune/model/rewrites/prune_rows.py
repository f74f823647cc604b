"""Computes only the row that is consumed, as when a classifier uses one token of the last layer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from autotune.model.precision.operators import get_op_type
from autotune.model.precision.traversal import get_constant_array
from autotune.model.rewrites.edit import GraphEditor, get_scalar, replace_uses
from autotune.model.rewrites.shapes import ELEMENTWISE_OPS, get_broadcast_input_axes, get_dimensions

_MAX_SLICE_END = 2**31 - 1


class Match(NamedTuple):
    consumer: ir.Node  # The Gather or Slice that selects the row.
    row_index: int  # A negative index counts from the end.
    # The nodes to prune, in reverse graph order: the row axis of the output, and the row axis of
    # each input that has one, by input index.
    nodes: dict[ir.Node, tuple[int, dict[int, int]]]


def find_matches(graph: ir.Graph) -> Iterator[Match]:
    node_indices = {node: index for index, node in enumerate(graph)}
    for consumer in node_indices:
        row_selection = _match_single_row_read(consumer)
        if row_selection is None:
            continue
        row_axis, row_index = row_selection
        nodes = _find_prunable_nodes(consumer, row_axis, node_indices)
        if any(get_op_type(node) == "MatMul" for node in nodes):
            yield Match(consumer, row_index, nodes)


def _find_prunable_nodes(
    consumer: ir.Node, row_axis: int, node_indices: dict[ir.Node, int]
) -> dict[ir.Node, tuple[int, dict[int, int]]]:
    """Returns `Match.nodes`: the ancestors of `consumer` of which only one row is used."""
    row_axis_by_use = {(consumer, 0): row_axis}
    prunable_nodes = {}
    pending_nodes = set(consumer.predecessors())
    # Reverse graph order visits a node after all its consumers. A Slice that an earlier match
    # inserted is not in `node_indices`, and is not pruned.
    while pending_nodes := {node for node in pending_nodes if node in node_indices}:
        node = max(pending_nodes, key=node_indices.__getitem__)
        pending_nodes.remove(node)
        output = node.outputs[0]
        output_axes = {row_axis_by_use.get((use.node, use.idx)) for use in output.uses()}
        if len(node.outputs) > 1 or len(output_axes) != 1 or output.is_graph_output():
            continue
        output_axis = output_axes.pop()
        if output_axis is None:
            continue
        input_axes = _get_input_row_axes(node, output_axis)
        if input_axes is None:
            continue
        prunable_nodes[node] = output_axis, input_axes
        for input_index, input_axis in input_axes.items():
            row_axis_by_use[node, input_index] = input_axis
        pending_nodes.update(node.predecessors())
    return prunable_nodes


def _match_single_row_read(node: ir.Node) -> tuple[int, int] | None:
    """Returns `(axis, row_index)` if `node` is a Gather or Slice that selects exactly one row."""
    shape = get_dimensions(node.inputs[0]) if get_op_type(node) in ("Gather", "Slice") else ()
    if not shape or (row_index := get_scalar(node.inputs[1])) is None:
        return None
    axis: float | None = node.attributes.get_int("axis", 0)
    if node.op_type == "Slice":
        axis = get_scalar(node.inputs[3]) if node.inputs[3:] else 0
        end = get_scalar(node.inputs[2])
        is_strided = any(step and get_scalar(step) != 1 for step in node.inputs[4:])
        if axis is None or end is None or is_strided:
            return None
        size = shape[int(axis)]
        is_last_row = row_index in (-1, size - 1) and end >= (size if size > 0 else _MAX_SLICE_END)
        if not (is_last_row or (0 <= row_index == end - 1 < size)):
            return None
    assert axis is not None
    size = shape[int(axis)]
    # A dynamic axis may be broadcast from size 1, in which case only indices 0 and -1 are valid.
    if size > 1 or (size < 0 and row_index in (0, -1)):
        return int(axis) % len(shape), int(row_index)
    return None


def _get_input_row_axes(node: ir.Node, axis: int) -> dict[int, int] | None:
    """Returns, by input index, the input axis that corresponds to `axis` of the output.

    Returns None unless `node` is known to process the rows along `axis` independently.
    """
    op_type = get_op_type(node)
    output_shape = get_dimensions(node.outputs[0])
    input_shape = get_dimensions(node.inputs[0]) if node.inputs else ()
    if op_type in ELEMENTWISE_OPS:
        return get_broadcast_input_axes(node, axis)
    if op_type == "Transpose" and (permutation := node.attributes.get_ints("perm")):
        return {0: permutation[axis]}
    if (
        op_type == "LayerNormalization"
        and node.attributes.get_int("axis", -1) % len(output_shape) > axis
    ):
        return get_broadcast_input_axes(node, axis)
    # Attention is not pruned: TensorRT-RTX 1.4 gives incorrect results for a single sliced query.
    if (
        op_type == "MatMul"
        and get_constant_array(node.inputs[1]) is not None
        and len(get_dimensions(node.inputs[1])) == 2
    ):
        return {0: axis} if axis < len(output_shape) - 1 == len(input_shape) - 1 else None
    if op_type == "Reshape" and input_shape and -1 not in input_shape + output_shape:
        outer_size = math.prod(output_shape[:axis])
        for input_axis, size in enumerate(input_shape):
            if size == output_shape[axis] and math.prod(input_shape[:input_axis]) == outer_size:
                return {0: input_axis}
    return None


def rewrite_match(match: Match, knob_value: str) -> None:
    consumer, row_index, nodes = match
    slice_end = _MAX_SLICE_END if row_index == -1 else row_index + 1
    for node, (output_axis, input_axes) in reversed(nodes.items()):
        editor = GraphEditor(node)
        for input_index, input_axis in input_axes.items():
            value = node.inputs[input_index]
            if value is not None and value.producer() not in nodes:
                row = editor("Slice", value, [row_index], [slice_end], [input_axis])
                node.replace_input_with(input_index, row)
        output = node.outputs[0]
        assert output.shape is not None
        output.shape = ir.Shape(
            [1 if axis == output_axis else size for axis, size in enumerate(output.shape)]
        )
        if get_op_type(node) == "Reshape":
            node.replace_input_with(1, editor.add_constant(get_dimensions(output)))
    if consumer.op_type == "Slice":
        assert consumer.inputs[0] is not None
        replace_uses(consumer.outputs[0], consumer.inputs[0])
    else:
        indices = get_constant_array(consumer.inputs[1])
        assert indices is not None
        consumer.replace_input_with(1, GraphEditor(consumer).add_constant(indices * 0))
