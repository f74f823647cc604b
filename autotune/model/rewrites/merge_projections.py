"""Computes queries, keys and values with one MatMul, and splits them after the reshape into heads.

TensorRT merges such MatMuls itself, but then runs one kernel per projection to add its bias and
transpose its heads. In this form the bias fuses with the MatMul, and one kernel transposes all
heads.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from autotune.model.precision.operators import get_op_type
from autotune.model.precision.traversal import get_constant_array
from autotune.model.rewrites.edit import (
    GraphEditor,
    get_fp32_weights,
    get_other_input,
    get_sole_consumer,
)
from autotune.model.rewrites.shapes import count_equal_leading_axes, get_dimensions


class Projection(NamedTuple):
    matmul: ir.Node
    add: ir.Node
    weights: np.ndarray
    bias: np.ndarray


class Match(NamedTuple):
    source: ir.Node | list[Projection]  # A Split, if the model already has a single MatMul.
    head_reshapes: list[ir.Node]  # The Reshape of each projection into heads.


def find_matches(graph: ir.Graph) -> Iterator[Match]:
    projections_by_input: dict[ir.Value | None, list[Projection]] = {}
    for node in list(graph):
        if get_op_type(node) == "Split" and node.attributes.get_int("axis", 0) in (2, -1):
            if reshapes := _find_head_reshapes(list(node.outputs)):
                yield Match(node, reshapes)
        elif projection := _match_projection(node):
            projections_by_input.setdefault(node.inputs[0], []).append(projection)
    for projections in projections_by_input.values():
        outputs = [projection.add.outputs[0] for projection in projections]
        if reshapes := _find_head_reshapes(outputs):
            yield Match(projections, reshapes)


def _match_projection(node: ir.Node) -> Projection | None:
    """Matches a MatMul by a constant matrix whose sole consumer adds a constant bias."""
    weights = get_fp32_weights(node, 1) if get_op_type(node) == "MatMul" else None
    if weights is None or weights.ndim != 2:
        return None
    add = get_sole_consumer(node.outputs[0], "Add")
    if add is None:
        return None
    bias = get_constant_array(get_other_input(add, node.outputs[0]))
    if bias is None or bias.shape != weights.shape[1:]:
        return None
    return Projection(node, add, weights, bias)


def _find_head_reshapes(values: list[ir.Value]) -> list[ir.Node]:
    """Returns each value's Reshape from [batch, length, width] to [batch, length, heads, size].

    Returns an empty list unless there are several `values` and all have one, with equal head size.
    """
    reshapes = [reshape for value in values if (reshape := get_sole_consumer(value, "Reshape"))]
    for reshape in reshapes:
        input_shape = get_dimensions(reshape.inputs[0])
        output_shape = get_dimensions(reshape.outputs[0])
        if not (
            len(input_shape) == 3
            and len(output_shape) == 4
            and min(output_shape[2:]) > 0
            and count_equal_leading_axes(reshape.inputs[0], reshape.outputs[0]) >= 2
            and output_shape[3] == get_dimensions(reshapes[0].outputs[0])[3]
        ):
            return []
    return reshapes if len(reshapes) == len(values) > 1 else []


def rewrite_match(match: Match, knob_value: str) -> None:
    if isinstance(match.source, ir.Node):
        editor = GraphEditor(match.source, *match.head_reshapes)
        merged_output = match.source.inputs[0]
    else:
        matmuls, adds, matrices, biases = zip(*match.source, strict=True)
        editor = GraphEditor(*matmuls, *adds)
        merged_output = editor("MatMul", matmuls[0].inputs[0], np.concatenate(matrices, 1))
        merged_output = editor("Add", merged_output, np.concatenate(biases))
    head_counts = [get_dimensions(reshape.outputs[0])[2] for reshape in match.head_reshapes]
    head_size = get_dimensions(match.head_reshapes[0].outputs[0])[3]
    heads = editor("Reshape", merged_output, [0, 0, sum(head_counts), head_size])
    head_ranges = pairwise(accumulate(head_counts, initial=0))
    for reshape, (start, end) in zip(match.head_reshapes, head_ranges, strict=True):
        editor.replace_output(editor("Slice", heads, [start], [end], [2]), reshape.outputs[0])
