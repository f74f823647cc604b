"""Appends a padding row to each matrix product whose input can have a single row.

TensorRT-RTX 1.4 compiles a product and its bias into one kernel at an execution context's first
request. If that request has one row, the kernel never adds the bias to any other row.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from autotune.model.precision.operators import get_op_type
from autotune.model.rewrites.edit import GraphEditor, get_producer
from autotune.model.rewrites.shapes import ELEMENTWISE_OPS, get_broadcast_input_axes, get_dimensions

_MIN_OPSET = 11  # The first opset in which Pad and Slice take their sizes as inputs.


def find_products(graph: ir.Graph, max_unit_axis_count: int) -> Iterator[tuple[ir.Node, int]]:
    """Yields each Gemm or MatMul that needs padding, with the negative index of the axis to pad.

    `max_unit_axis_count` is the number of dynamic axes that can have size 1 at the same time.
    """
    if graph.opset_imports.get("", 0) < _MIN_OPSET:
        return
    for node in list(graph):
        if not _is_linear_layer(node) or get_producer(node.inputs[0], "DequantizeLinear"):
            continue
        input_shape = get_dimensions(node.inputs[0])
        row_shape = input_shape[:-1]
        dynamic_axes = [axis for axis, size in enumerate(row_shape) if size == -1]
        can_fuse = any(node.inputs[2:]) or any(
            get_op_type(consumer) in ELEMENTWISE_OPS for consumer in node.outputs[0].consumers()
        )
        if can_fuse and 0 < len(dynamic_axes) <= max_unit_axis_count and max(row_shape) <= 1:
            yield node, dynamic_axes[-1] - len(input_shape)


def apply_row_padding(graph: ir.Graph, max_unit_axis_count: int) -> None:
    """Pads the input of each node from `find_products`, and slices the padding off downstream.

    The padding row propagates through nodes that process rows independently, so they still fuse.
    """
    product_axes = dict(find_products(graph, max_unit_axis_count))
    padded_axes: dict[ir.Value, int] = {}  # Axis indices are negative.
    propagating_nodes: set[ir.Node] = set()
    for node in list(graph):
        if (axis := _propagate_padded_axis(node, padded_axes)) is not None:
            propagating_nodes.add(node)
        elif (axis := product_axes.get(node)) is not None:
            rank = len(get_dimensions(node.inputs[0]))
            pads = [int(index == 2 * rank + axis) for index in range(2 * rank)]
            node.replace_input_with(0, GraphEditor(node)("Pad", node.inputs[0], pads))
        if axis is not None:
            padded_axes[node.outputs[0]] = axis
    for value, axis in padded_axes.items():
        if value.is_graph_output() or not propagating_nodes.issuperset(value.consumers()):
            _remove_row_padding(graph, value, axis, propagating_nodes)
        if value.shape is not None:
            value.shape = value.shape.copy()
            value.shape[axis] = None


def _is_linear_layer(node: ir.Node) -> bool:
    """Returns whether `node` multiplies rows by one matrix, with any bias equal for all rows."""
    if get_op_type(node) not in ("Gemm", "MatMul") or node.attributes.get_int("transA"):
        return False
    for bias in filter(None, node.inputs[2:]):
        if bias.shape is None or get_dimensions(bias)[-2:-1] not in ((), (1,)):
            return False
    return len(get_dimensions(node.inputs[1])) == 2


def _propagate_padded_axis(node: ir.Node, padded_axes: dict[ir.Value, int]) -> int | None:
    """Returns the padded axis of the output, if exactly the inputs that span it are padded."""
    input_axes = {
        index: padded_axes[value] for index, value in enumerate(node.inputs) if value in padded_axes
    }
    if len(set(input_axes.values())) != 1:
        return None
    axis = next(iter(input_axes.values()))
    if get_op_type(node) in ELEMENTWISE_OPS:
        spanning_axes = get_broadcast_input_axes(node, len(get_dimensions(node.outputs[0])) + axis)
        # One row broadcasts against many, but not after both operands have a padding row.
        padded_inputs = {node.inputs[index] for index in input_axes}
        sizes = {value.shape[axis] if value and value.shape else None for value in padded_inputs}
        if len(padded_inputs) > 1 and (len(sizes) > 1 or sizes & {None, ir.SymbolicDim(None)}):
            return None
    else:
        spanning_axes = {0: axis} if _is_linear_layer(node) else None
    return axis if spanning_axes is not None and spanning_axes.keys() == input_axes.keys() else None


def _remove_row_padding(
    graph: ir.Graph, value: ir.Value, axis: int, propagating_nodes: set[ir.Node]
) -> None:
    """Slices the padding row off `value` for every consumer except `propagating_nodes`.

    The output of the Slice takes the name of `value`.
    """
    producer = value.producer()
    assert producer is not None
    editor = GraphEditor(producer)
    unpadded_value = editor("Slice", value, [0], [-1], [axis])
    editor.replace_output(unpadded_value)
    # The editor inserted the Slice before `producer` and redirected its input too. Correct both.
    for consumer, input_index in unpadded_value.uses():
        is_slice = consumer is unpadded_value.producer()
        if is_slice:
            graph.insert_after(producer, consumer)
        if is_slice or consumer in propagating_nodes:
            consumer.replace_input_with(input_index, value)
