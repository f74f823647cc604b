"""Matches GELU in its Erf or tanh form, as a Gelu node or decomposed into arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from autotune.model.precision.operators import get_op_type, is_fp32
from autotune.model.rewrites.edit import get_producer, get_scalar, get_sole_consumer
from autotune.model.rewrites.shapes import get_dimensions

_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Div": np.divide,
    "Erf": np.vectorize(math.erf),
    "Mul": np.multiply,
    "Pow": np.power,
    "Tanh": np.tanh,
}
_MAX_CHAIN_LENGTH = 6
_SAMPLE_POINTS = np.linspace(-6, 6, 49)
_EXPECTED_GELU_VALUES = _SAMPLE_POINTS * (1 + _NUMPY_FUNCTIONS["Erf"](_SAMPLE_POINTS / 2**0.5)) / 2


class GeluMatch(NamedTuple):
    input: ir.Value
    nodes: list[ir.Node]  # The first node produces the output.


def find_gelus(graph: ir.Graph) -> Iterator[GeluMatch]:
    for node in list(graph):
        if get_op_type(node) not in ("Erf", "Gelu", "Tanh"):
            continue
        input_value = node.inputs[0]
        if not (input_value and is_fp32(input_value)):
            continue
        if node.op_type == "Gelu":
            yield GeluMatch(input_value, [node])
        elif match := _match_decomposed_gelu(node):
            yield match


def _match_decomposed_gelu(activation: ir.Node) -> GeluMatch | None:
    """Returns the subgraph around `activation` (Erf or Tanh) that evaluates to GELU.

    Exporters order the arithmetic in many ways, so subgraphs are compared numerically.
    """
    candidate_last_nodes = [activation]
    while len(candidate_last_nodes) < _MAX_CHAIN_LENGTH:
        consumer = get_sole_consumer(candidate_last_nodes[-1].outputs[0], *_NUMPY_FUNCTIONS)
        if consumer is None:
            break
        candidate_last_nodes.append(consumer)

    candidate_inputs = [activation.inputs[0]]
    while len(candidate_inputs) < _MAX_CHAIN_LENGTH:
        producer = get_producer(candidate_inputs[-1], *_NUMPY_FUNCTIONS)
        if producer is None:
            break
        non_scalar_inputs = (value for value in producer.inputs if get_scalar(value) is None)
        candidate_inputs.append(next(non_scalar_inputs, None))

    for input_value in filter(None, candidate_inputs):
        for last_node in candidate_last_nodes:
            output = last_node.outputs[0]
            nodes: list[ir.Node] = []
            with np.errstate(all="ignore"):
                actual = _evaluate_at_sample_points(output, input_value, nodes)
            preserves_rank = len(get_dimensions(input_value)) == len(get_dimensions(output))
            if preserves_rank and np.allclose(actual, _EXPECTED_GELU_VALUES, rtol=0, atol=6e-4):
                return GeluMatch(input_value, nodes)
    return None


def _evaluate_at_sample_points(
    value: ir.Value | None, input_value: ir.Value, visited_nodes: list[ir.Node]
) -> Any:
    """Returns `value` for `input_value = _SAMPLE_POINTS`, or NaN if it has other dependencies.

    Appends each evaluated node to `visited_nodes`.
    """
    if value is input_value:
        return _SAMPLE_POINTS
    if (scalar := get_scalar(value)) is not None:
        return scalar
    node = get_producer(value, *_NUMPY_FUNCTIONS)
    if node is None or len(visited_nodes) > 2 * _MAX_CHAIN_LENGTH:
        return math.nan
    visited_nodes.append(node)
    arguments = [
        _evaluate_at_sample_points(operand, input_value, visited_nodes) for operand in node.inputs
    ]
    return _NUMPY_FUNCTIONS[node.op_type](*arguments)
