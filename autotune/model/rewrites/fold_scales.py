"""Folds BatchNormalization, or per-channel Mul and Add, into the preceding convolution."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from autotune.model.rewrites.convolutions import Convolution, find_convolutions
from autotune.model.rewrites.edit import GraphEditor, get_fp32_weights, get_sole_consumer

# The convolution with its folded weights and bias, and the replaced nodes in reverse graph order.
type Match = tuple[Convolution, list[ir.Node]]


def find_matches(graph: ir.Graph) -> Iterator[Match]:
    for conv in find_convolutions(graph):
        nodes = [conv.node]
        channel_count = len(conv.weights)
        while node := get_sole_consumer(nodes[0].outputs[0], "Add", "BatchNormalization", "Mul"):
            parameters = _get_affine_parameters(node, channel_count)
            if parameters is None:
                break
            scale, shift = parameters
            bias = shift if conv.bias is None else conv.bias * scale + shift
            conv = conv._replace(weights=conv.weights * scale.reshape(-1, 1, 1, 1), bias=bias)
            nodes.insert(0, node)
        if len(nodes) > 1:
            yield conv, nodes


def _get_affine_parameters(
    node: ir.Node, channel_count: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns per-channel `(scale, shift)` if `node` computes `x * scale + shift`."""
    constants = []
    for index in range(len(node.inputs)):
        if (array := get_fp32_weights(node, index)) is not None:
            constants.append(array)
    if len(constants) != len(node.inputs) - 1:
        return None
    if node.op_type == "BatchNormalization":
        if node.attributes.get_int("training_mode", 0):
            return None
        gamma, beta, mean, variance = constants
        epsilon = np.float32(node.attributes.get_float("epsilon", 1e-5))
        scale = gamma / np.sqrt(variance + epsilon)
        return scale, beta - mean * scale
    if constants[0].shape not in ((channel_count, 1, 1), (1, channel_count, 1, 1)):
        return None
    operand = constants[0].ravel()
    if node.op_type == "Mul":
        return operand, np.zeros_like(operand)
    return np.ones_like(operand), operand


def rewrite_match(match: Match, knob_value: str) -> None:
    conv, nodes = match
    editor = GraphEditor(*nodes)
    attributes = {"strides": conv.strides, "pads": conv.pads, "group": conv.group_count}
    editor.replace_output(editor("Conv", conv.input, conv.weights, conv.bias, **attributes))
