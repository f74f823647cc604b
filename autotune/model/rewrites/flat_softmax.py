"""Removes the Flatten and Reshape that an upgrade from opset 12 inserts around a Softmax."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from autotune.model.precision.operators import get_op_type
from autotune.model.rewrites.edit import GraphEditor, get_producer
from autotune.model.rewrites.shapes import get_dimensions

# The Reshape, the Softmax and the input of the Flatten.
type Match = tuple[ir.Node, ir.Node, ir.Value]


def find_matches(graph: ir.Graph) -> Iterator[Match]:
    for reshape in list(graph):
        if get_op_type(reshape) != "Reshape":
            continue
        softmax = get_producer(reshape.inputs[0], "Softmax")
        flatten = get_producer(softmax.inputs[0], "Flatten") if softmax else None
        if not (softmax and flatten):
            continue
        input_value = flatten.inputs[0]
        shape = get_dimensions(input_value)
        if not (input_value and shape):
            continue
        shape_node = get_producer(reshape.inputs[1], "Shape")
        if shape_node and not shape_node.attributes:
            restores_shape = shape_node.inputs[0] is input_value
        else:
            restores_shape = -1 not in shape and get_dimensions(reshape.outputs[0]) == shape
        is_last_axis = flatten.attributes.get_int("axis", 1) in (-1, len(shape) - 1)
        if restores_shape and is_last_axis and softmax.attributes.get_int("axis", -1) in (-1, 1):
            yield reshape, softmax, input_value


def rewrite_match(match: Match, knob_value: str) -> None:
    reshape, softmax, input_value = match
    editor = GraphEditor(reshape, softmax)
    editor.replace_output(editor("Softmax", input_value, axis=-1))
