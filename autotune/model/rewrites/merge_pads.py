"""Merges a spatial Pad with zeros into the `pads` of the convolution that consumes it."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from autotune.model.precision.traversal import get_constant_array
from autotune.model.rewrites.convolutions import Convolution, find_convolutions
from autotune.model.rewrites.edit import get_producer, get_scalar

# The convolution, the Pad, and its top, left, bottom and right padding.
type Match = tuple[Convolution, ir.Node, list[int]]


def find_matches(graph: ir.Graph) -> Iterator[Match]:
    for conv in find_convolutions(graph):
        pad_node = get_producer(conv.input, "Pad")
        if pad_node is None or any(pad_node.inputs[3:]):
            continue
        pads = get_constant_array(pad_node.inputs[1])
        if pads is None:
            continue
        is_constant_mode = pad_node.attributes.get_string("mode", "constant") == "constant"
        is_zero_padding = is_constant_mode and all(
            fill_value is None or get_scalar(fill_value) == 0 for fill_value in pad_node.inputs[2:]
        )
        # Indices 0, 1, 4 and 5 pad the batch and channel axes.
        if is_zero_padding and pads.min() >= 0 and not pads[[0, 1, 4, 5]].any():
            yield conv, pad_node, pads[[2, 3, 6, 7]].tolist()


def rewrite_match(match: Match, knob_value: str) -> None:
    conv, pad_node, spatial_pads = match
    pads = [
        conv_pad + extra_pad for conv_pad, extra_pad in zip(conv.pads, spatial_pads, strict=True)
    ]
    conv.node.attributes.pop("auto_pad", None)
    conv.node.attributes["pads"] = ir.AttrInt64s("pads", pads)
    conv.node.replace_input_with(0, pad_node.inputs[0])
