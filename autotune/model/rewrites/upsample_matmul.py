"""Replaces a ConvTranspose with non-overlapping patches with a MatMul and a pixel shuffle."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from autotune.model.rewrites.convolutions import Convolution, find_convolutions
from autotune.model.rewrites.edit import GraphEditor


def find_matches(graph: ir.Graph) -> Iterator[Convolution]:
    for conv in find_convolutions(graph, "ConvTranspose"):
        has_disjoint_patches = conv.kernel_shape == conv.strides and not any(conv.pads)
        if has_disjoint_patches and conv.group_count == 1 and conv.input_spatial_shape:
            yield conv


def rewrite_match(conv: Convolution, knob_value: str) -> None:
    editor = GraphEditor(conv.node)
    input_channel_count, output_channel_count, patch_height, patch_width = conv.weights.shape
    row_count, column_count = conv.input_spatial_shape
    matrix = conv.weights.transpose(0, 2, 3, 1).reshape(input_channel_count, -1)
    output = editor("MatMul", editor("Transpose", conv.input, perm=[0, 2, 3, 1]), matrix)
    if conv.bias is not None:
        output = editor("Add", output, np.tile(conv.bias, patch_height * patch_width))
    patch_shape = [patch_height, patch_width * output_channel_count]
    output = editor("Reshape", output, [0, row_count, column_count, *patch_shape])
    output = editor("Transpose", output, perm=[0, 1, 3, 2, 4])
    spatial_shape = [row_count * patch_height, column_count * patch_width]
    output = editor("Reshape", output, [0, *spatial_shape, output_channel_count])
    editor.replace_output(editor("Transpose", output, perm=[0, 3, 1, 2]))
