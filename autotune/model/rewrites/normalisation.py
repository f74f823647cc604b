"""Fuses a layer normalisation that is decomposed into arithmetic into LayerNormalization."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from autotune.model.precision.operators import get_op_type, is_fp32
from autotune.model.precision.traversal import get_constant_array
from autotune.model.rewrites.edit import (
    GraphEditor,
    get_other_input,
    get_producer,
    get_scalar,
    get_sole_consumer,
    match_scalar_operation,
)
from autotune.model.rewrites.shapes import get_dimensions


class Match(NamedTuple):
    nodes: list[ir.Node]  # The first node is the Div.
    input: ir.Value
    axis: int
    epsilon: float


def find_matches(graph: ir.Graph) -> Iterator[Match]:
    for node in list(graph):
        if get_op_type(node) == "Div" and (match := _match_layer_normalisation(node)):
            yield match


def _match_layer_normalisation(division: ir.Node) -> Match | None:
    """Matches `(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon)`."""
    subtraction = get_producer(division.inputs[0], "Sub")
    square_root = get_producer(division.inputs[1], "Sqrt")
    epsilon_addition = match_scalar_operation(square_root.inputs[0], "Add") if square_root else None
    if not (subtraction and square_root and epsilon_addition):
        return None
    input_value = subtraction.inputs[0]
    if not (input_value and is_fp32(input_value)):
        return None
    variance_value, epsilon = epsilon_addition
    mean = get_producer(subtraction.inputs[1], "ReduceMean")
    variance = get_producer(variance_value, "ReduceMean")
    square = get_producer(variance.inputs[0], "Pow", "Mul") if variance else None
    if not (mean and variance and square and mean.inputs[0] is input_value):
        return None
    if square.op_type == "Pow":
        is_square = get_scalar(square.inputs[1]) == 2
    else:
        is_square = len(set(square.inputs)) == 1
    # Some exporters emit a second Sub with the same inputs for the variance.
    variance_subtraction = get_producer(square.inputs[0], "Sub")
    if not (
        is_square and variance_subtraction and variance_subtraction.inputs == subtraction.inputs
    ):
        return None
    axis = _get_reduction_axis(mean)
    if axis is None or axis != _get_reduction_axis(variance):
        return None
    if get_dimensions(input_value)[axis] < 1:
        return None
    nodes = [division, subtraction, square_root, mean, variance, square]
    return Match(nodes, input_value, axis, epsilon)


def _get_reduction_axis(reduction: ir.Node) -> int | None:
    """Returns the non-negative axis, if `reduction` has exactly one and `keepdims` is set."""
    axes = (
        get_constant_array(reduction.inputs[1])
        if len(reduction.inputs) > 1
        else reduction.attributes.get_ints("axes")
    )
    rank = len(get_dimensions(reduction.inputs[0]))
    keepdims = reduction.attributes.get_int("keepdims", 1)
    if axes is None or len(axes) != 1 or not rank or not keepdims:
        return None
    return int(axes[0]) % rank


def rewrite_match(match: Match, knob_value: str) -> None:
    nodes = list(match.nodes)
    shape = get_dimensions(match.input)
    last_axis = len(shape) - 1
    axis_size = shape[match.axis]
    parameter_shape = (axis_size, *[1] * (last_axis - match.axis))

    # A following Mul and Add by constants along `match.axis` become the scale and the bias.
    parameters = {"Mul": np.ones(axis_size, np.float32), "Add": np.zeros(axis_size, np.float32)}
    for op_type in ("Mul", "Add"):
        consumer = get_sole_consumer(nodes[0].outputs[0], op_type)
        if consumer is None:
            continue
        array = get_constant_array(get_other_input(consumer, nodes[0].outputs[0]))
        if (
            array is not None
            and array.ndim <= len(shape)
            and array.shape[-len(parameter_shape) :] == parameter_shape
            and array.size == axis_size
        ):
            parameters[op_type] = array.ravel()
            nodes.insert(0, consumer)

    editor = GraphEditor(*nodes)
    permutation = [*range(match.axis), *range(match.axis + 1, len(shape)), match.axis]
    value = match.input
    if match.axis != last_axis:
        value = editor("Transpose", value, perm=permutation)
    scale, bias = parameters["Mul"], parameters["Add"]
    output = editor("LayerNormalization", value, scale, bias, axis=-1, epsilon=match.epsilon)
    if match.axis != last_axis:
        output = editor("Transpose", output, perm=np.argsort(permutation).tolist())
    editor.replace_output(output)
