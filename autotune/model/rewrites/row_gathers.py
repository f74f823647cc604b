"""Replaces a Gather at `row * width + column`, over leading rows and all columns, with a Slice.

PyTorch exports the padding masks of transformers in this form, which needs a copy of `width` to
the GPU.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from autotune.model.precision.operators import get_op_type
from autotune.model.rewrites.edit import GraphEditor, get_producer, get_range_limit, get_scalar
from autotune.model.rewrites.shapes import get_dimensions


class Match(NamedTuple):
    gather: ir.Node
    matrix: ir.Value
    row_count: ir.Value  # The number of leading rows that `gather` selects.
    axes: tuple[int, int]  # The row and column axes of the indices, as negative numbers.


def find_matches(graph: ir.Graph) -> Iterator[Match]:
    for node in list(graph):
        if get_op_type(node) != "Gather" or node.attributes.get_int("axis", 0) != 0:
            continue
        flatten = get_producer(node.inputs[0], "Flatten")
        index_add = get_producer(node.inputs[1], "Add")
        if not (flatten and index_add) or (matrix := flatten.inputs[0]) is None:
            continue
        if len(get_dimensions(matrix)) == flatten.attributes.get_int("axis", 1) == 2:
            if match := _match_row_gather(node, matrix, index_add):
                yield match


def _match_row_gather(gather: ir.Node, matrix: ir.Value, index_add: ir.Node) -> Match | None:
    offset_mul = get_producer(index_add.inputs[1], "Mul")
    if not (offset_mul and _is_width(offset_mul.inputs[1], matrix)):
        return None
    row_range = _match_index_range(offset_mul.inputs[0])
    column_range = _match_index_range(index_add.inputs[0])
    if not (row_range and column_range):
        return None
    row_count, row_axis = row_range
    column_count, column_axis = column_range
    if _is_width(column_count, matrix) and row_axis < column_axis:
        return Match(gather, matrix, row_count, (row_axis, column_axis))
    return None


def _match_index_range(value: ir.Value | None) -> tuple[ir.Value, int] | None:
    """Returns `(limit, negative axis)` if `value` is `Range(0, limit, 1)` along a single axis."""
    shape = get_dimensions(value)
    limit = get_range_limit(value)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    return (limit, axes[0] - len(shape)) if limit is not None and len(axes) == 1 else None


def _is_width(value: ir.Value | None, matrix: ir.Value) -> bool:
    """Returns whether `value` is `Shape(matrix)[1]`, optionally cast to INT64."""
    if (cast := get_producer(value, "Cast")) and value and value.dtype == ir.DataType.INT64:
        value = cast.inputs[0]
    gather = get_producer(value, "Gather")
    shape_node = get_producer(gather.inputs[0], "Shape") if gather else None
    if not gather or not shape_node or shape_node.attributes or shape_node.inputs[0] is not matrix:
        return False
    return get_scalar(gather.inputs[1]) in (1, -1)


def rewrite_match(match: Match, knob_value: str) -> None:
    editor = GraphEditor(match.gather)
    index_rank = len(get_dimensions(match.gather.inputs[1]))
    rows = editor("Slice", match.matrix, [0], editor("Reshape", match.row_count, [1]), [0])
    unit_axes = [axis for axis in range(index_rank + 1) if axis - index_rank not in match.axes]
    editor.replace_output(editor("Unsqueeze", rows, unit_axes))
