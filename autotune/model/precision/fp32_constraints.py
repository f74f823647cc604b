"""Finds the nodes that require FP32 because of their function, regardless of value ranges."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from autotune.model.precision.operators import (
    DATA_MOVEMENT_OPS,
    SHAPE_ONLY_OPS,
    get_op_type,
    is_fp32,
    parse_op_types,
)
from autotune.model.precision.traversal import (
    filter_fp32_inputs,
    find_downstream_values,
    find_upstream_values,
    get_data_uses,
)

_ARITHMETIC_OPS = DATA_MOVEMENT_OPS | parse_op_types(
    "Abs Add Ceil Clip CumSum Div Exp Floor Log Max Min Mod Mul Neg Pow Reciprocal ReduceMax "
    "ReduceMin ReduceProd ReduceSum Round Sqrt Sub Sum"
)
# A small error in the input of these operators causes a large error in the output.
_PRECISION_SENSITIVE_OPS = parse_op_types("Ceil Cos Floor Mod OneHot Range Round Sin Tan")
_COORDINATE_INPUTS = {
    ("GridSample", 1),
    ("Resize", 1),
    ("Resize", 2),
    ("RoiAlign", 1),
    ("Upsample", 1),
}
_EPILOGUE_OPS = DATA_MOVEMENT_OPS | parse_op_types(
    "Add BatchNormalization Clip LeakyRelu MaxPool Relu"
)


def _is_precision_sensitive(node: ir.Node, index: int) -> bool:
    op_type = get_op_type(node)
    if op_type in ("Cast", "CastLike"):
        dtype = node.outputs[0].dtype
        return index == 0 and dtype is not None and dtype.is_integer()
    return op_type in _PRECISION_SENSITIVE_OPS or (op_type, index) in _COORDINATE_INPUTS


def _is_arithmetic(node: ir.Node, _: int = 0) -> bool:
    """Rotary embeddings multiply positions by frequencies with a MatMul over one element."""
    if get_op_type(node) == "MatMul":
        shape = node.inputs[0].shape if node.inputs[0] else None
        return shape is not None and len(shape) > 0 and shape[-1] == 1
    return get_op_type(node) in _ARITHMETIC_OPS


def find_precision_sensitive_arithmetic(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Returns the float arithmetic nodes that produce integers, shapes, coordinates or phases."""
    sensitive_inputs = filter_fp32_inputs(nodes, _is_precision_sensitive)
    producers = (
        value.producer() for value in find_upstream_values(sensitive_inputs, _is_arithmetic)
    )
    arithmetic_nodes = {
        node
        for node in producers
        if node and (_is_arithmetic(node) or get_op_type(node) == "ConstantOfShape")
    }
    return arithmetic_nodes | {node for node in nodes if _is_precision_sensitive(node, 0)}


def find_shape_arithmetic(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Returns the nodes that read only sizes. TensorRT runs them on the host, without FP16."""
    shape_values: set[ir.Value] = set()
    shape_nodes = set()
    for node in nodes:
        op_type = get_op_type(node)
        variable_inputs = [value for value in node.inputs if value and value.const_value is None]
        is_shape_arithmetic = (
            bool(variable_inputs)
            and shape_values.issuperset(variable_inputs)
            and op_type in _ARITHMETIC_OPS
        )
        if op_type in SHAPE_ONLY_OPS or (
            is_shape_arithmetic and op_type not in ("Expand", "Reshape", "Tile")
        ):
            shape_values.update(node.outputs)
            shape_nodes.add(node)
    return shape_nodes


def find_quantised_layers(
    nodes: Sequence[ir.Node], fp32_nodes: Collection[ir.Node]
) -> set[ir.Node]:
    """Returns the layers around the Q/DQ nodes in `fp32_nodes`. A Cast would prevent fusion."""
    ordered_fp32_nodes = [node for node in nodes if node in fp32_nodes]
    dequantised_values = find_downstream_values(
        (node.outputs[0] for node in ordered_fp32_nodes if get_op_type(node) == "DequantizeLinear"),
        lambda node, _: get_op_type(node) in DATA_MOVEMENT_OPS,
    )
    layers = {
        node for value in dequantised_values if is_fp32(value) for node, _ in get_data_uses(value)
    }

    def is_epilogue(node: ir.Node, _: int) -> bool:
        return get_op_type(node) in _EPILOGUE_OPS

    downstream_values = find_downstream_values(
        (value for node in layers for value in node.outputs), is_epilogue
    )
    upstream_values = find_upstream_values(
        filter_fp32_inputs(
            ordered_fp32_nodes,
            lambda node, index: (get_op_type(node), index) == ("QuantizeLinear", 0),
        ),
        is_epilogue,
    )
    return layers | {
        node for value in downstream_values & upstream_values if (node := value.producer())
    }
