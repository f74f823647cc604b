"""Replaces nodes that have constant outputs with initializers, and removes Identity nodes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from autotune.model.precision.operators import get_op_type, parse_op_types
from autotune.model.precision.traversal import get_constant_array
from autotune.model.rewrites.edit import GraphEditor, replace_uses
from autotune.model.rewrites.shapes import get_dimensions, infer_node_outputs

# A node and the values of its outputs. The list is empty for an Identity node.
type Match = tuple[ir.Node, list[np.ndarray]]

# TensorRT needs the Q/DQ nodes in the graph. The other operators are nondeterministic.
_UNFOLDABLE_OPS = parse_op_types(
    "Bernoulli DequantizeLinear Dropout Multinomial QuantizeLinear RandomNormal RandomNormalLike "
    "RandomUniform RandomUniformLike"
)
_MAX_ELEMENT_COUNT = 1 << 22


def find_matches(graph: ir.Graph) -> Iterator[Match]:
    """Yields matches in graph order: a node's shapes depend on the values folded before it."""
    opset = graph.opset_imports.get("", 0)
    for node in list(graph):
        has_subgraph = any(
            attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()
        )
        if not get_op_type(node) or has_subgraph:
            continue
        if any(value.shape is None or not value.shape.is_static() for value in node.outputs):
            infer_node_outputs(node, opset)
        if any(value.is_graph_output() for value in node.outputs):
            continue
        if get_op_type(node) == "Identity":
            yield node, []
        elif arrays := _evaluate_node(node, opset):
            yield node, arrays


def rewrite_match(match: Match, knob_value: str) -> None:
    node, arrays = match
    replacements = [GraphEditor(node).add_constant(array) for array in arrays] or node.inputs
    for output, replacement in zip(node.outputs, replacements, strict=True):
        assert replacement is not None
        replace_uses(output, replacement)


def _evaluate_node(node: ir.Node, opset: int) -> list[np.ndarray]:
    """Returns the values of the outputs of `node`, or an empty list if it cannot be folded."""
    op_type = get_op_type(node)
    inputs = [value for value in node.inputs if value is not None]
    if op_type == "Shape" and inputs[0].shape is not None:
        start = node.attributes.get_int("start", 0)
        end = node.attributes.get_int("end")
        shape = get_dimensions(inputs[0])[start:end]
        return [np.array(shape, np.int64)] if -1 not in shape else []
    if op_type == "Constant":
        tensor = ir.convenience.get_const_tensor(node.outputs[0])
        if tensor is not None:
            return [tensor.numpy()]
    if op_type in _UNFOLDABLE_OPS or any(value.const_value is None for value in inputs):
        return []
    if any(math.prod(get_dimensions(value)) > _MAX_ELEMENT_COUNT for value in node.outputs):
        return []
    # A node that ReferenceEvaluator cannot evaluate stays in the graph.
    with suppress(Exception), np.errstate(all="ignore"):
        evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset})
        feeds = {str(value.name): get_constant_array(value) for value in inputs}
        arrays = []
        for result, output in zip(evaluator.run(None, feeds), node.outputs, strict=True):
            if output.dtype:
                arrays.append(np.asarray(result).astype(output.dtype.numpy()))
        return arrays
    return []
