"""Replaces the sum of two 1×1 convolutions with one convolution of their concatenated inputs.

The output, which has many channels, is then written once instead of written, read and rewritten.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from autotune.model.rewrites.convolutions import Convolution
from autotune.model.rewrites.edit import GraphEditor, get_producer, get_sole_consumer

# The Add and the two convolutions that produce its inputs.
type Match = tuple[ir.Node, list[Convolution]]
_MAX_SLICE_END = 2**31 - 1


def find_matches(graph: ir.Graph) -> Iterator[Match]:
    for node in list(graph):
        if node.op_type != "Add" or node.inputs[0] is node.inputs[1]:
            continue
        convs = []
        for value in node.inputs:
            if value and get_sole_consumer(value, "Add"):
                conv = Convolution.from_node(get_producer(value, "Conv"))
                if conv and conv.is_pointwise:
                    convs.append(conv)
        shapes = [conv.node.outputs[0].shape for conv in convs]
        if len(convs) == 2 and shapes[0] is not None and shapes[0] == shapes[1]:
            yield node, convs


def rewrite_match(match: Match, knob_value: str) -> None:
    add, convs = match
    editor = GraphEditor(add, *(conv.node for conv in convs))
    inputs = []
    for conv in convs:
        value = conv.input
        if conv.strides != (1, 1):
            value = editor("Slice", value, [0, 0], [_MAX_SLICE_END] * 2, [2, 3], conv.strides)
        inputs.append(value)
    biases = [conv.bias for conv in convs if conv.bias is not None]
    bias = np.sum(biases, 0) if biases else None
    weights = np.concatenate([conv.weights for conv in convs], 1)
    editor.replace_output(editor("Conv", editor("Concat", *inputs, axis=1), weights, bias))
