"""Replaces a convolution over non-overlapping patches with a MatMul."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from autotune.model.rewrites.convolutions import Convolution, find_convolutions
from autotune.model.rewrites.edit import GraphEditor, get_sole_consumer
from autotune.model.rewrites.shapes import get_dimensions


def find_matches(graph: ir.Graph) -> Iterator[Convolution]:
    for conv in find_convolutions(graph):
        has_disjoint_patches = conv.kernel_shape == conv.strides != (1, 1) and not any(conv.pads)
        if has_disjoint_patches and conv.group_count == 1 and conv.input_spatial_shape:
            yield conv


def rewrite_match(conv: Convolution, knob_value: str) -> None:
    editor = GraphEditor(conv.node)
    output_channel_count, input_channel_count, patch_height, patch_width = conv.weights.shape
    row_count = conv.input_spatial_shape[0] // patch_height
    column_count = conv.input_spatial_shape[1] // patch_width
    patch_count = row_count * column_count

    value = conv.input
    cropped_shape = (row_count * patch_height, column_count * patch_width)
    if conv.input_spatial_shape != cropped_shape:
        value = editor("Slice", value, [0, 0], cropped_shape, [2, 3])
    patch_grid_shape = [0, input_channel_count, row_count, patch_height, column_count, patch_width]
    value = editor("Reshape", value, patch_grid_shape)
    # The memory layout is channels-first for an image and channels-last for a feature map.
    if input_channel_count <= 4:
        value = editor("Transpose", value, perm=[0, 2, 4, 1, 3, 5])
        weights = conv.weights
    else:
        value = editor("Transpose", value, perm=[0, 2, 4, 3, 5, 1])
        weights = conv.weights.transpose(0, 2, 3, 1)
    matrix = weights.reshape(output_channel_count, -1)
    patches = editor("Reshape", value, [0, patch_count, matrix.shape[1]])

    output = editor("MatMul", patches, matrix.T)
    if conv.bias is not None:
        output = editor("Add", output, conv.bias)
    if transpose := _find_token_transpose(conv, patch_count):
        editor.replace_output(output, transpose.outputs[0])
    else:
        output = editor("Reshape", output, [0, row_count, column_count, output_channel_count])
        editor.replace_output(editor("Transpose", output, perm=[0, 3, 1, 2]))


def _find_token_transpose(conv: Convolution, patch_count: int) -> ir.Node | None:
    """Returns a transformer's Transpose to [batch, patches, channels], the MatMul's layout."""
    reshape = get_sole_consumer(conv.node.outputs[0], "Reshape")
    expected_shape = (len(conv.weights), patch_count)
    if reshape is None or get_dimensions(reshape.outputs[0])[1:] != expected_shape:
        return None
    transpose = get_sole_consumer(reshape.outputs[0], "Transpose")
    if transpose and list(transpose.attributes.get_ints("perm", [])) == [0, 2, 1]:
        return transpose
    return None
