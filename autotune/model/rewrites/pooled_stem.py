"""Computes a stem convolution and the following MaxPool on 4×4 blocks of the image.

One convolution produces a block's four outputs as channels, so the pooling needs no strides.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce
from itertools import product

import numpy as np
import onnx_ir as ir

from autotune.model.rewrites import space_to_depth
from autotune.model.rewrites.convolutions import Convolution
from autotune.model.rewrites.edit import GraphEditor, get_sole_consumer
from autotune.model.rewrites.shapes import get_dimensions

# The convolution, the Relu and the MaxPool.
type Match = tuple[Convolution, ir.Node, ir.Node]
_PADDED_CHANNEL_COUNT = 4  # Gives 64 channels per 4×4 block.


def find_matches(graph: ir.Graph) -> Iterator[Match]:
    for conv in space_to_depth.find_matches(graph):
        # The output of a Relu is non-negative, so the pooling can be padded with zeros.
        relu = get_sole_consumer(conv.node.outputs[0], "Relu")
        pool = get_sole_consumer(relu.outputs[0], "MaxPool") if relu else None
        if not (relu and pool and len(pool.outputs) == 1):
            continue
        if (
            all(size % 2 == 0 for size in conv.output_spatial_shape)
            and list(pool.attributes.get_ints("strides", [])) == [2, 2]
            and pool.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
            and set(pool.attributes.get_ints("dilations", [1])) == {1}
            and not pool.attributes.get_int("ceil_mode", 0)
            and min(get_dimensions(pool.outputs[0])[2:], default=0) > 0
        ):
            yield conv, relu, pool


def rewrite_match(match: Match, knob_value: str) -> None:
    conv, relu, pool = match
    editor = GraphEditor(pool, relu, conv.node)
    output_channel_count, input_channel_count = conv.weights.shape[:2]
    channel_padding = _PADDED_CHANNEL_COUNT - input_channel_count
    if channel_padding:
        conv = conv._replace(
            input=editor("Pad", conv.input, [0, 0, 0, 0, 0, channel_padding, 0, 0]),
            weights=np.pad(conv.weights, [(0, 0), (0, channel_padding), (0, 0), (0, 0)]),
        )
    block_outputs = editor("Relu", space_to_depth.build_block_convolution(editor, conv, 2))
    pooled_shape = get_dimensions(pool.outputs[0])[2:]

    def slice_window_element(offsets: tuple[int, ...]) -> ir.Value:
        """Returns the activation at `2 * position + offsets` for every pooled position."""
        block_shifts, (row, column) = zip(*(divmod(offset, 2) for offset in offsets), strict=True)
        channel_start = (2 * row + column) * output_channel_count
        channel_end = channel_start + output_channel_count
        value = editor("Slice", block_outputs, [channel_start], [channel_end], [1])
        begin_pads = [max(-shift, 0) for shift in block_shifts]
        end_pads = [
            max(block_shifts[axis] + pooled_shape[axis] - conv.output_spatial_shape[axis] // 2, 0)
            for axis in (0, 1)
        ]
        if any(begin_pads + end_pads):
            value = editor("Pad", value, [0, 0, *begin_pads, 0, 0, *end_pads])
        starts = [max(shift, 0) for shift in block_shifts]
        ends = [starts[axis] + pooled_shape[axis] for axis in (0, 1)]
        return editor("Slice", value, starts, ends, [2, 3])

    kernel_shape = pool.attributes["kernel_shape"].as_ints()
    pads = pool.attributes.get_ints("pads", [0] * 4)
    offset_ranges = [range(-pads[axis], kernel_shape[axis] - pads[axis]) for axis in (0, 1)]
    window_elements = map(slice_window_element, product(*offset_ranges))
    editor.replace_output(reduce(partial(editor, "Max"), window_elements))
