"""The types that each operator supports: ONNX's constraints, restricted by TensorRT's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import onnx
import onnx_ir as ir

FLOAT = ir.DataType.FLOAT
# A rewrite sets this in the `meta` of a node that is faster in FP32.
KEEP_FP32_KEY = "autotune.stays_fp32"


def parse_op_types(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These only copy or rearrange elements, so they add no rounding error.
DATA_MOVEMENT_OPS = parse_op_types(
    "Cast CastLike Concat DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND "
    "Identity Pad Reshape ScatterElements ScatterND Slice SpaceToDepth Split Squeeze Tile "
    "Transpose Trilu Unsqueeze Where"
)
# Their outputs hold exactly the elements of their first input.
ELEMENT_PRESERVING_OPS = parse_op_types("Flatten Identity Reshape Squeeze Transpose Unsqueeze")
SHAPE_ONLY_OPS = parse_op_types("Shape Size")
RANDOM_OPS = parse_op_types(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
)
_NON_CONVERTIBLE_OPS = RANDOM_OPS | parse_op_types(
    # Conversion would change the result, not only round it.
    "BitCast "
    # These compute counts or coordinates, which require full precision.
    "AffineGrid GridSample MaxRoiPool OneHot Range RoiAlign "
    # TensorRT supports these only in FP32, if at all.
    "BlackmanWindow DFT Det EyeLike HammingWindow HannWindow MelWeightMatrix STFT "
    # These keep their input and output types. Their subgraphs are converted.
    "Constant If Loop Scan SequenceMap"
)
_ATTRIBUTE_TYPED_OPS = parse_op_types("Cast ConstantOfShape DequantizeLinear")
_FP32_INPUTS = {("Resize", 1), ("Resize", 2), ("Upsample", 1), ("Dropout", 1)}


class _FormalParameter(NamedTuple):
    type_variable: str  # Parameters with the same type variable have the same type.
    allowed_types: frozenset[str]


@cache
def _get_formal_parameters(
    op_type: str, opset: int
) -> tuple[list[_FormalParameter], list[_FormalParameter]] | None:
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None
    inputs, outputs = (
        [_FormalParameter(formal.type_str, frozenset(formal.types)) for formal in formals]
        for formals in (schema.inputs, schema.outputs)
    )
    return inputs, outputs


def get_op_type(node: ir.Node | None) -> str:
    """Returns the name of a standard operator, or an empty string for a plugin or None."""
    return node.op_type if node is not None and node.domain == "" else ""


def _bind_formal_parameters(
    values: Sequence[ir.Value | None], parameters: list[_FormalParameter]
) -> Iterator[tuple[int, ir.Value, _FormalParameter]]:
    for index, value in enumerate(values):
        if value is not None and value.name != "" and parameters:
            yield index, value, parameters[min(index, len(parameters) - 1)]


def is_fp32(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == FLOAT


def propagate_types(model: ir.Model) -> None:
    """Sets the types that inference lost downstream of a plugin, where constraints imply them."""
    opset = model.opset_imports.get("", 0)
    for node in model.graph.all_nodes():
        parameters = _get_formal_parameters(get_op_type(node), opset)
        if parameters is None or node.op_type in _NON_CONVERTIBLE_OPS:
            continue
        bindings = [
            *_bind_formal_parameters(node.inputs, parameters[0]),
            *_bind_formal_parameters(node.outputs, parameters[1]),
        ]
        dtypes_by_variable = {
            parameter.type_variable: value.dtype
            for _, value, parameter in bindings
            if value.dtype is not None
        }
        for _, value, parameter in bindings:
            if value.type is None and parameter.type_variable in dtypes_by_variable:
                value.type = ir.TensorType(dtypes_by_variable[parameter.type_variable])


def get_convertible_input_indices(
    node: ir.Node, opset: int, target_dtype: ir.DataType
) -> frozenset[int] | None:
    """Returns the indices of the inputs that become `target_dtype` if `node` is converted.

    Returns None if `node` cannot be converted, or has nothing to convert.
    """
    op_type = get_op_type(node)
    parameters = _get_formal_parameters(op_type, opset)
    if parameters is None or op_type in _NON_CONVERTIBLE_OPS or op_type in SHAPE_ONLY_OPS:
        return None
    inputs, outputs = (
        list(_bind_formal_parameters(node.inputs, parameters[0])),
        list(_bind_formal_parameters(node.outputs, parameters[1])),
    )
    # The statistics outputs have a separate type.
    if op_type.endswith("Normalization") and len(outputs) > 1:
        return None
    target_type = f"tensor({target_dtype.name.lower()})"
    for _, value, parameter in inputs + outputs:
        if value.type is None and target_type in parameter.allowed_types:
            return None
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            return None
    fp32_outputs = [parameter for _, value, parameter in outputs if is_fp32(value)]
    if any(target_type not in parameter.allowed_types for parameter in fp32_outputs):
        return None
    converted_indices = frozenset(
        index
        for index, value, parameter in inputs
        if is_fp32(value)
        and target_type in parameter.allowed_types
        and (op_type, index) not in _FP32_INPUTS
    )
    # If no input determines an output's type, an attribute does. Conversion updates that attribute
    # only for `_ATTRIBUTE_TYPED_OPS`.
    converted_variables = {
        parameter.type_variable for index, _, parameter in inputs if index in converted_indices
    }
    if op_type not in _ATTRIBUTE_TYPED_OPS and any(
        parameter.type_variable not in converted_variables for parameter in fp32_outputs
    ):
        return None
    return converted_indices if converted_indices or fp32_outputs else None


def is_convertible(node: ir.Node, opset: int) -> bool:
    return get_convertible_input_indices(node, opset, ir.DataType.FLOAT16) is not None
