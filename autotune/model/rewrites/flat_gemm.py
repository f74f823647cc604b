"""Replaces Reshape, Gemm, Reshape (as in GPT-2) with a MatMul that preserves the input's rank."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from autotune.model.precision.operators import get_op_type
from autotune.model.rewrites.edit import (
    GraphEditor,
    get_fp32_weights,
    get_producer,
    get_sole_consumer,
)
from autotune.model.rewrites.shapes import count_equal_leading_axes, get_dimensions

# The input Reshape, the Gemm and the output Reshape.
type Match = tuple[ir.Node, ir.Node, ir.Node]


def find_matches(graph: ir.Graph) -> Iterator[Match]:
    for gemm in list(graph):
        if get_op_type(gemm) != "Gemm" or (weights := get_fp32_weights(gemm, 1)) is None:
            continue
        input_reshape = get_producer(gemm.inputs[0], "Reshape")
        output_reshape = get_sole_consumer(gemm.outputs[0], "Reshape")
        attributes = gemm.attributes
        is_supported = (
            attributes.get_float("alpha", 1) == attributes.get_float("beta", 1) == 1
            and not attributes.get_int("transA", 0)
            and all(len(get_dimensions(bias)) == 1 for bias in gemm.inputs[2:] if bias)
        )
        if not (input_reshape and output_reshape and is_supported):
            continue
        input_value = input_reshape.inputs[0]
        output_value = output_reshape.outputs[0]
        input_shape = get_dimensions(input_value)
        if (
            len(input_shape) == len(get_dimensions(output_value))
            and count_equal_leading_axes(input_value, output_value) >= len(input_shape) - 1
            and input_shape[-1:] == (weights.shape[attributes.get_int("transB", 0)],)
        ):
            yield input_reshape, gemm, output_reshape


def rewrite_match(match: Match, knob_value: str) -> None:
    input_reshape, gemm, output_reshape = match
    editor = GraphEditor(output_reshape, gemm)
    weights = get_fp32_weights(gemm, 1)
    assert weights is not None
    matrix = weights.T if gemm.attributes.get_int("transB", 0) else gemm.inputs[1]
    output = editor("MatMul", input_reshape.inputs[0], matrix)
    if any(gemm.inputs[2:]):
        output = editor("Add", output, gemm.inputs[2])
    editor.replace_output(output)
