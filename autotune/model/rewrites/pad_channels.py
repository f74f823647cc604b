"""Zero-pads channel counts to a multiple of 8, as tensor cores require."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from autotune.model.rewrites.convolutions import Convolution, find_convolutions
from autotune.model.rewrites.edit import GraphEditor, get_fp32_weights
from autotune.model.rewrites.shapes import get_dimensions

_CHANNEL_ALIGNMENT = 8


def find_matches(graph: ir.Graph) -> Iterator[Convolution | ir.Node]:
    """Yields the convolutions and MatMul nodes whose channel counts are not aligned."""
    for conv in find_convolutions(graph):
        is_unaligned = any(size % _CHANNEL_ALIGNMENT for size in conv.weights.shape[:2])
        if conv.group_count == 1 and is_unaligned:
            yield conv
    for node in list(graph):
        if node.op_type == "MatMul" and get_dimensions(node.inputs[0]):
            weights = get_fp32_weights(node, 1)
            if weights is not None and weights.ndim == 2 and weights.shape[1] % _CHANNEL_ALIGNMENT:
                yield node


def rewrite_match(match: Convolution | ir.Node, knob_value: str) -> None:
    if isinstance(match, ir.Node):
        _pad_matmul(match)
    else:
        _pad_convolution(match)


def _pad_matmul(matmul: ir.Node) -> None:
    editor = GraphEditor(matmul)
    weights = get_fp32_weights(matmul, 1)
    assert weights is not None
    column_count = weights.shape[1]
    padded_weights = np.pad(weights, [(0, 0), (0, -column_count % _CHANNEL_ALIGNMENT)])
    output = editor("MatMul", matmul.inputs[0], padded_weights)
    editor.replace_output(editor("Slice", output, [0], [column_count], [-1]))


def _pad_convolution(conv: Convolution) -> None:
    editor = GraphEditor(conv.node)
    output_padding, input_padding = (-size % _CHANNEL_ALIGNMENT for size in conv.weights.shape[:2])
    value = conv.input
    if input_padding:
        value = editor("Pad", value, [0, 0, 0, 0, 0, input_padding, 0, 0])
    weights = np.pad(conv.weights, [(0, output_padding), (0, input_padding), (0, 0), (0, 0)])
    bias = None if conv.bias is None else np.pad(conv.bias, (0, output_padding))
    output = editor("Conv", value, weights, bias, strides=conv.strides, pads=conv.pads)
    if output_padding:
        output = editor("Slice", output, [0], [len(conv.weights)], [1])
    editor.replace_output(output)
