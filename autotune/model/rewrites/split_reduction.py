"""Replaces a convolution with few outputs and a long reduction with a sum over groups (split-K).

Few outputs leave most of the GPU idle. The groups run in parallel, each on part of the reduction.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from autotune.model.rewrites.convolutions import Convolution, find_convolutions
from autotune.model.rewrites.edit import GraphEditor
from autotune.model.rewrites.shapes import get_dimensions

# For a shorter reduction, the kernel that sums the groups costs more time than the split saves.
_MIN_REDUCTION_LENGTH = 2048
_MAX_OUTPUT_ELEMENT_COUNT = 1 << 19
_MAX_GROUP_COUNT = 4


def find_matches(graph: ir.Graph) -> Iterator[Convolution]:
    for conv in find_convolutions(graph):
        # A dynamic dimension counts as 1.
        output_element_count = abs(math.prod(get_dimensions(conv.node.outputs[0])))
        if (
            conv.group_count == 1
            and conv.weights[0].size >= _MIN_REDUCTION_LENGTH
            and conv.weights.shape[1] % _MAX_GROUP_COUNT == 0
            and output_element_count <= _MAX_OUTPUT_ELEMENT_COUNT
        ):
            yield conv


def rewrite_match(conv: Convolution, knob_value: str) -> None:
    editor = GraphEditor(conv.node)
    group_count = int(knob_value)
    channel_count = len(conv.weights)
    weights = np.concatenate(np.split(conv.weights, group_count, 1))
    partial_sums = editor(
        "Conv", conv.input, weights, strides=conv.strides, pads=conv.pads, group=group_count
    )
    terms = []
    for group_index in range(group_count):
        start = group_index * channel_count
        terms.append(editor("Slice", partial_sums, [start], [start + channel_count], [1]))
    if conv.bias is not None:
        terms.append(editor.add_constant(conv.bias.reshape(-1, 1, 1)))
    editor.replace_output(reduce(partial(editor, "Add"), terms))
