"""Replaces the computed shape of a Reshape with a constant, if it preserves its dynamic axes.

A 0 in the constant copies the corresponding input dimension.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx_ir as ir

from autotune.model.precision.operators import get_op_type
from autotune.model.precision.traversal import get_constant_array
from autotune.model.rewrites.edit import GraphEditor
from autotune.model.rewrites.shapes import (
    count_equal_leading_axes,
    get_dimensions,
    infer_node_outputs,
)

# The Reshape and its constant target shape.
type Match = tuple[ir.Node, list[int]]


def find_matches(graph: ir.Graph) -> Iterator[Match]:
    """Yields matches in graph order: rewriting one resolves dimensions that later ones need."""
    for node in list(graph):
        if any(-1 in get_dimensions(value) for value in node.outputs):
            infer_node_outputs(node, graph.opset_imports.get("", 0))
        if get_op_type(node) != "Reshape" or get_constant_array(node.inputs[1]) is not None:
            continue
        copied_axis_count = count_equal_leading_axes(node.inputs[0], node.outputs[0])
        input_suffix = get_dimensions(node.inputs[0])[copied_axis_count:]
        output_suffix = get_dimensions(node.outputs[0])[copied_axis_count:]
        if (
            copied_axis_count
            and min(input_suffix, default=1) > 0
            and 0 not in output_suffix
            and output_suffix.count(-1) < 2
        ):
            inferred_size = math.prod(input_suffix) // abs(math.prod(output_suffix))
            static_suffix = [inferred_size if size < 0 else size for size in output_suffix]
            yield node, [0] * copied_axis_count + static_suffix


def rewrite_match(match: Match, knob_value: str) -> None:
    reshape, shape = match
    editor = GraphEditor(reshape)
    reshape.attributes.pop("allowzero", None)
    reshape.replace_input_with(1, editor.add_constant(shape))
    infer_node_outputs(reshape, editor.opset)
