"""Replaces GELU with its tanh approximation, whose absolute error is at most 0.0005."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from autotune.model.rewrites.edit import GraphEditor, get_producer
from autotune.model.rewrites.gelu_patterns import GeluMatch, find_gelus
from autotune.model.rewrites.shapes import get_dimensions

_SQRT_2_OVER_PI = np.float32((2 / math.pi) ** 0.5)
_CUBIC_COEFFICIENT = np.float32(0.044715)
_ONE = np.float32(1)
_GELU_OPSET = 20


def find_matches(graph: ir.Graph) -> Iterator[GeluMatch]:
    return find_gelus(graph)


def rewrite_match(gelu: GeluMatch, knob_value: str) -> None:
    editor = GraphEditor(*gelu.nodes)
    value = gelu.input
    if knob_value == "exp":
        _rewrite_with_exp(gelu)
    elif editor.opset >= _GELU_OPSET:
        editor.replace_output(editor("Gelu", value, approximate="tanh"))
    else:
        cube = editor("Mul", value, editor("Mul", value, value))
        polynomial = editor("Add", value, editor("Mul", cube, _CUBIC_COEFFICIENT))
        tanh = editor("Tanh", editor("Mul", polynomial, _SQRT_2_OVER_PI))
        doubled_output = editor("Mul", value, editor("Add", tanh, _ONE))
        editor.replace_output(editor("Mul", doubled_output, _ONE / 2))


def _rewrite_with_exp(gelu: GeluMatch) -> None:
    """Emits the approximation in FP32 as `x / (1 + exp(-2u))`, where `u` is the argument of tanh.

    In a MatMul's kernel, one FP16 operation costs about as much as all of these in FP32.
    """
    matmul, add, bias = _match_linear_layer(gelu) or (None, None, None)
    fp32_editor = GraphEditor(*gelu.nodes, add, in_fp32=True)
    editor = GraphEditor(*gelu.nodes, add, matmul)
    value = matmul.outputs[0] if matmul else gelu.input
    shape = get_dimensions(gelu.input)
    # Only a MatMul of rank 3 or less fuses these operations into its kernel.
    if is_flattened := matmul and len(shape) > 3 and min(shape[1:]) > 0:
        flat_shape = [0, math.prod(shape[1:-1]), get_dimensions(matmul.inputs[1])[0]]
        value = editor("MatMul", editor("Reshape", matmul.inputs[0], flat_shape), matmul.inputs[1])
    if bias:
        value = fp32_editor("Add", value, bias)
    square = fp32_editor("Mul", value, value)
    quadratic_term = fp32_editor("Mul", square, -2 * _SQRT_2_OVER_PI * _CUBIC_COEFFICIENT)
    exponent = fp32_editor("Mul", value, fp32_editor("Add", quadratic_term, -2 * _SQRT_2_OVER_PI))
    denominator = fp32_editor("Add", fp32_editor("Exp", exponent), _ONE)
    output = fp32_editor("Div", value, denominator)
    if is_flattened:
        output = editor("Reshape", output, [0, *shape[1:]])
    editor.replace_output(output)


def _match_linear_layer(gelu: GeluMatch) -> tuple[ir.Node, ir.Node, ir.Value] | None:
    """Returns the MatMul, Add and bias that produce `gelu.input`, if only `gelu` consumes it."""
    add = get_producer(gelu.input, "Add")
    has_other_consumers = not set(gelu.input.consumers()) <= set(gelu.nodes)
    if add is None or has_other_consumers or gelu.input.is_graph_output():
        return None
    for value, bias in (add.inputs, add.inputs[::-1]):
        matmul = get_producer(value, "MatMul")
        if (
            matmul
            and bias
            and len(get_dimensions(matmul.inputs[1])) == 2
            and len(get_dimensions(bias)) == 1
        ):
            return matmul, add, bias
    return None
