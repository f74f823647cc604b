"""Simulates FP16 rounding in a model that still computes in FP32, and keeps its range."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from autotune.model.graph_edits import create_input, create_node
from autotune.model.precision import fp32_constraints
from autotune.model.precision.operators import (
    DATA_MOVEMENT_OPS,
    ELEMENT_PRESERVING_OPS,
    FLOAT,
    get_convertible_input_indices,
    get_op_type,
    parse_op_types,
    propagate_types,
)
from autotune.model.rewrites.shapes import get_dimensions

FACTOR_INPUT = "autotune.rounding_factor"
# Veltkamp's splitting with this factor rounds an FP32 number to the 11 bits of FP16.
_FP16_FACTOR = 2.0**13 + 1
# Larger magnitudes are left as they are, since their product with the factor would overflow.
_CLIP_BOUNDS = {"min": -1e30, "max": 1e30}
# Rounding the input of these equals rounding their output, which their consumers do.
_PASS_THROUGH_OPERATORS = DATA_MOVEMENT_OPS | parse_op_types("MaxPool Relu")
# TensorRT may accumulate a matrix product in FP16. Its error is then about that of rounding the sum
# once for each this many terms.
_TERMS_PER_ROUNDING = 64
_LOW_PRECISION_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def get_rounding_factor(run_index: int) -> np.ndarray:
    """Returns the value of FACTOR_INPUT for one run.

    Each run rounds at another scale, within a factor of 1.5 of FP16's, so that the runs' errors
    differ. The steps of the golden ratio keep any number of runs evenly spread.
    """
    exponent = (0.25 + run_index * 0.618034) % 1 - 0.5
    return np.array(_FP16_FACTOR * 2**exponent, np.float32)


def has_low_precision(model: ir.Model) -> bool:
    """Returns whether `model` itself quantises, or computes in 16 bits."""
    return any(
        get_op_type(node).endswith("QuantizeLinear")
        or any(value.dtype in _LOW_PRECISION_TYPES for value in node.outputs)
        for node in model.graph.all_nodes()
    )


def insert_rounding(model: ir.Model) -> None:
    """Rounds the weights and activations that a conversion to FP16 would. Needs inferred types."""
    propagate_types(model)
    opset, nodes = model.opset_imports.get("", 0), list(model.graph.all_nodes())
    exact_nodes = fp32_constraints.find_precision_sensitive_arithmetic(
        nodes
    ) | fp32_constraints.find_shape_arithmetic(nodes)
    factor = create_input(model.graph, FACTOR_INPUT, FLOAT)
    bounds = [_add_constant(model.graph, name, bound) for name, bound in _CLIP_BOUNDS.items()]
    bounds = bounds if opset >= 11 else []  # Before that, Clip takes them as attributes.
    rounded: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
    for node in nodes:
        if node in exact_nodes or get_op_type(node) in _PASS_THROUGH_OPERATORS:
            continue
        convertible = get_convertible_input_indices(node, opset, ir.DataType.FLOAT16) or ()
        for index, value in enumerate(node.inputs):
            # Attention weights are the largest tensors, and their rounding errors average out.
            if value is None or (get_op_type(value.producer()), node.op_type) == (
                "Softmax",
                "MatMul",
            ):
                continue
            if index in convertible or value.dtype == ir.DataType.FLOAT16:
                if (value, node.graph) not in rounded:
                    rounded[value, node.graph] = _round_value(value, factor, bounds, node)
                node.replace_input_with(index, rounded[value, node.graph])


def _add_constant(graph: ir.Graph, name: str, number: float) -> ir.Value:
    tensor = ir.tensor(np.array(number, np.float32), name=f"autotune.rounding_{name}")
    graph.register_initializer(value := ir.Value(name=tensor.name, const_value=tensor))
    return value


def _count_terms(node: ir.Node | None) -> int:
    """Returns the length of the sums of a matrix product. 0 or less if it is none, or unknown."""
    while node is not None and get_op_type(node) in ELEMENT_PRESERVING_OPS and node.inputs[0]:
        node = node.inputs[0].producer()
    if node is None or get_op_type(node) not in ("Gemm", "MatMul"):
        return 0
    weight_shape = get_dimensions(node.inputs[1])[-2:] or (0,)
    return weight_shape[-node.attributes.get_int("transB", 0)]


def _round_value(
    value: ir.Value, factor: ir.Value, bounds: list[ir.Value], consumer: ir.Node
) -> ir.Value:
    """Inserts the nodes that round `value` before `consumer`, and returns their result."""

    def insert_node(op_type: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        consumer.prepend(node := create_node(op_type, inputs, **attributes))
        return node.outputs[0]

    # ONNX Runtime computes FP16 operators in FP32, and does not round between them.
    is_fp16 = value.dtype == ir.DataType.FLOAT16
    source = insert_node("Cast", value, to=int(FLOAT)) if is_fp16 else value
    bounded = (
        insert_node("Clip", source, *bounds)
        if bounds
        else insert_node("Clip", source, **_CLIP_BOUNDS)
    )
    if (term_count := _count_terms(value.producer())) > _TERMS_PER_ROUNDING:
        growth = np.array(math.sqrt(term_count / _TERMS_PER_ROUNDING), np.float32)
        factor = insert_node("Mul", factor, insert_node("Constant", value=ir.tensor(growth)))
    scaled = insert_node("Mul", bounded, factor)
    result = insert_node("Sub", scaled, insert_node("Sub", scaled, source))
    result = insert_node("Cast", result, to=int(ir.DataType.FLOAT16)) if is_fp16 else result
    result.type, result.shape = value.type, value.shape
    return result
