"""Replaces a stride-2 convolution of an image with a stride-1 convolution of its 2×2 blocks.

Tensor cores need at least 8 channels, and an image has 3.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from autotune.model.rewrites.convolutions import Convolution, find_convolutions
from autotune.model.rewrites.edit import GraphEditor

_PADDED_CHANNEL_COUNT = 32


def find_matches(graph: ir.Graph) -> Iterator[Convolution]:
    for conv in find_convolutions(graph):
        is_stem = conv.strides == (2, 2) and conv.weights.shape[1] <= 4 and conv.group_count == 1
        if is_stem and conv.input_spatial_shape and min(conv.kernel_shape) > 2:
            yield conv


def rewrite_match(conv: Convolution, knob_value: str) -> None:
    editor = GraphEditor(conv.node)
    output = build_block_convolution(editor, conv, 1, pad_channels=knob_value == "padded")
    editor.replace_output(output)


def build_block_convolution(
    editor: GraphEditor, conv: Convolution, tile_size: int, pad_channels: bool = False
) -> ir.Value:
    """Returns the output of `conv` with each `tile_size` × `tile_size` tile stacked as channels.

    With `pad_channels`, the blocked input is zero-padded to `_PADDED_CHANNEL_COUNT` channels.
    """
    block_size = 2 * tile_size
    value = conv.input
    alignment_pads = [-size % block_size for size in conv.input_spatial_shape]
    if any(alignment_pads):
        value = editor("Pad", value, [0] * 6 + alignment_pads)
    block_counts = [math.ceil(size / block_size) for size in conv.input_spatial_shape]
    row_count, column_count = block_counts
    weights, begin_pads = _build_block_weights(conv, tile_size)
    block_grid_shape = [0, conv.weights.shape[1], row_count, block_size, column_count, block_size]
    value = editor("Reshape", value, block_grid_shape)
    value = editor("Transpose", value, perm=[0, 1, 3, 5, 2, 4])
    value = editor("Reshape", value, [0, weights.shape[1], row_count, column_count])

    output_shape = [size // tile_size for size in conv.output_spatial_shape]
    # A negative end pad means that the convolution produces excess outputs, which are sliced off.
    end_pads = [
        output_shape[axis] - 1 + weights.shape[2 + axis] - begin_pads[axis] - block_counts[axis]
        for axis in (0, 1)
    ]
    pads = [*begin_pads, *(max(pad, 0) for pad in end_pads)]
    if pad_channels:  # The fastest kernels require more channels and a Conv with zero `pads`.
        channel_padding = _PADDED_CHANNEL_COUNT - weights.shape[1]
        value = editor("Pad", value, [0, 0, *pads[:2], 0, channel_padding, *pads[2:]])
        pads = [0] * 4
        weights = np.pad(weights, [(0, 0), (0, channel_padding), (0, 0), (0, 0)])
    bias = None if conv.bias is None else np.tile(conv.bias, tile_size * tile_size)
    output = editor("Conv", value, weights, bias, pads=pads)
    return editor("Slice", output, [0, 0], output_shape, [2, 3]) if min(end_pads) < 0 else output


def _build_block_weights(conv: Convolution, tile_size: int) -> tuple[np.ndarray, list[int]]:
    """Returns the weights of the block convolution, and its top and left pads in blocks.

    Each output position in a tile has a copy of the kernel at its offset, surrounded by zeros.
    """
    block_size = 2 * tile_size
    offsets = [-pad % block_size for pad in conv.pads[:2]]
    height, width = (  # The kernel size in blocks.
        math.ceil((offsets[axis] + block_size - 2 + conv.kernel_shape[axis]) / block_size)
        for axis in (0, 1)
    )
    shape = (tile_size, tile_size, *conv.weights.shape[:2], height * block_size, width * block_size)
    weights = np.zeros(shape, np.float32)
    for row, column in np.ndindex(tile_size, tile_size):
        view = weights[row, column, :, :, offsets[0] + 2 * row :, offsets[1] + 2 * column :]
        view[:, :, : conv.kernel_shape[0], : conv.kernel_shape[1]] = conv.weights
    weights = weights.reshape(-1, conv.weights.shape[1], height, block_size, width, block_size)
    weights = weights.transpose(0, 1, 3, 5, 2, 4)
    begin_pads = [math.ceil(pad / block_size) for pad in conv.pads[:2]]
    return weights.reshape(len(weights), -1, height, width), begin_pads
