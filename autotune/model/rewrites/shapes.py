"""Type and shape inference and queries for the rewrites and for precision conversion."""

from __future__ import annotations

from contextlib import suppress

import onnx
import onnx_ir as ir

from autotune.model.precision.operators import parse_op_types

ELEMENTWISE_OPS = parse_op_types(
    "Abs Add And Cast Clip Div Erf Exp Gelu HardSigmoid HardSwish Identity IsNaN LeakyRelu Max Min "
    "Mul Neg Not Pow Reciprocal Relu Sigmoid Sqrt Sub Tanh Where"
)
# Larger constants are weights, whose values determine no shape.
_MAX_SHAPE_ELEMENT_COUNT = 64


def infer_node_outputs(node: ir.Node, opset: int) -> None:
    """Refines the output types and shapes of `node` from its inputs, unless inference fails."""
    inputs = [value for value in node.inputs if value is not None]
    if node.domain or any(value.type is None for value in inputs):
        return
    input_types = {}
    input_data = {}
    for value in inputs:
        input_types[str(value.name)] = ir.serde.serialize_value(value).type
        if value.const_value is not None and value.const_value.size <= _MAX_SHAPE_ELEMENT_COUNT:
            input_data[str(value.name)] = ir.serde.serialize_tensor(value.const_value)
    with suppress(
        onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError
    ):
        schema = onnx.defs.get_schema(node.op_type, opset)
        output_types = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), input_types, input_data
        )
        for output in node.outputs:
            if output.name not in output_types:
                continue
            type_proto = output_types[str(output.name)]
            output.type = output.type or ir.serde.deserialize_type_proto_for_type(type_proto)
            inferred_shape = ir.serde.deserialize_type_proto_for_shape(type_proto)
            output.shape = _merge_shapes(output.shape, inferred_shape)


def _merge_shapes(existing: ir.Shape | None, inferred: ir.Shape | None) -> ir.Shape | None:
    """Returns `existing` with each dynamic dimension replaced by a static or named inferred one."""
    if existing is None:
        return inferred
    if inferred is None or len(existing) != len(inferred):
        return existing
    dimensions = []
    for existing_size, inferred_size in zip(existing, inferred, strict=True):
        is_unknown = not isinstance(inferred_size, int) and not inferred_size.value
        dimensions.append(
            existing_size if isinstance(existing_size, int) or is_unknown else inferred_size
        )
    return ir.Shape(dimensions)


def get_dimensions(value: ir.Value | None) -> tuple[int, ...]:
    """Returns the shape of `value` with -1 for dynamic axes, or () if its rank is unknown."""
    shape = value.shape if value else None
    return tuple(size if isinstance(size, int) else -1 for size in shape or ())


def count_equal_leading_axes(first: ir.Value | None, second: ir.Value | None) -> int:
    """Returns how many leading dimensions have the same static size or the same symbolic name."""
    first_shape = (first.shape if first else None) or ()
    second_shape = (second.shape if second else None) or ()
    axis_count = 0
    for first_size, second_size in zip(first_shape, second_shape, strict=False):
        is_known = isinstance(first_size, int) or first_size.value
        if not (is_known and first_size == second_size):
            break
        axis_count += 1
    return axis_count


def get_broadcast_input_axes(node: ir.Node, axis: int) -> dict[int, int] | None:
    """Returns, by input index, the input axis that corresponds to `axis` of the output.

    Omits inputs that are broadcast along `axis`. Returns None if any shape is unknown.
    """
    output_shape = node.outputs[0].shape
    input_axes = {}
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        if value.shape is None or output_shape is None:
            return None
        input_axis = axis - len(output_shape) + len(value.shape)
        if input_axis >= 0 and value.shape[input_axis] != 1:
            input_axes[index] = input_axis
    return input_axes
