"""Extracts a model's inputs and outputs, and the constraints of its graph on input values."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from autotune.errors import TuneError
from autotune.model.precision.operators import SHAPE_ONLY_OPS, get_op_type, parse_op_types
from autotune.model.workload import Signature, Tensor

# The inputs of each operator that determine the shape of its output.
_SHAPE_INPUTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "OneHot", "Pad", "Split"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Resize": (3,),
    "Slice": (1, 2, 4),
}
_VALUE_PRESERVING_OPERATORS = parse_op_types(
    "Cast Concat Expand Flatten Identity Reshape Slice Squeeze Transpose Unsqueeze"
)
_SHAPE_ARITHMETIC_OPERATORS = _VALUE_PRESERVING_OPERATORS | parse_op_types(
    "Add Div Gather Max Min Mul Neg Sub"
)
_LOOKUP_OPERATORS = parse_op_types("Gather GatherElements ScatterElements")


def get_runtime_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def extract_signature(model: ir.Model) -> Signature:
    inputs = (
        _describe_tensor(value, _is_shape_tensor(value)) for value in get_runtime_inputs(model)
    )
    return Signature(tuple(inputs), tuple(_describe_tensor(value) for value in model.graph.outputs))


def find_index_limits(model: ir.Model) -> dict[str, int]:
    """Returns, for each input that indexes tables, the row count of the smallest table."""
    limits: dict[str, int] = {}
    for value in get_runtime_inputs(model):
        for node, index in _iterate_transitive_uses(value, _VALUE_PRESERVING_OPERATORS):
            if get_op_type(node) in _LOOKUP_OPERATORS and index == 1 and (table := node.inputs[0]):
                row_count = table.shape[node.attributes.get_int("axis", 0)] if table.shape else None
                if isinstance(row_count, int):
                    limits[str(value.name)] = min(row_count, limits.get(str(value.name), row_count))
    return limits


def _describe_tensor(value: ir.Value, is_shape: bool = False) -> Tensor:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
        raise TuneError(
            f"{value.name} is not a tensor of numbers: its type is {value.type}. "
            "TensorRT supports only numeric tensors."
        )
    shape = None if value.shape is None else tuple(map(_convert_dimension, value.shape))
    return Tensor(str(value.name), value.type.dtype.numpy().name, shape, is_shape)


def _convert_dimension(size: int | ir.SymbolicDim) -> int | str:
    if isinstance(size, int):
        return size if size >= 0 else ""
    return size.value or ""


def _is_shape_tensor(value: ir.Value) -> bool:
    if (
        not (value.dtype and value.dtype.is_integer())
        or value.shape is None
        or len(value.shape) > 1
    ):
        return False
    uses = _iterate_transitive_uses(value, _SHAPE_ARITHMETIC_OPERATORS)
    return any(index in _SHAPE_INPUTS.get(get_op_type(node), ()) for node, index in uses)


def _iterate_transitive_uses(
    source: ir.Value, traversable_ops: frozenset[str]
) -> Iterator[tuple[ir.Node, int]]:
    """Yields the uses of `source`, and of values derived from it by `traversable_ops`."""
    pending, visited = [source], {source}
    while pending:
        for node, index in pending.pop().uses():
            yield node, index
            op_type = get_op_type(node)
            is_data_input = index == 0 or op_type not in (*_SHAPE_INPUTS, "Gather")
            if op_type in traversable_ops and op_type not in SHAPE_ONLY_OPS and is_data_input:
                pending += [value for value in node.outputs if value not in visited]
                visited.update(node.outputs)
