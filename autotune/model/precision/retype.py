"""Changes the tensor types of a graph, and inserts the required Cast nodes."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from autotune.model.graph_edits import create_node
from autotune.model.precision.fp16_range_analysis import FP16_MAX
from autotune.model.precision.operators import FLOAT, SHAPE_ONLY_OPS, get_op_type, is_fp32
from autotune.model.precision.traversal import iter_fp32_inputs

# The nodes to convert, each with the indices of the inputs that change type with it.
type ConversionPlan = dict[ir.Node, frozenset[int]]

# The largest FP32 magnitudes, which masks use, would round to infinity in BF16. They are clamped to
# this value.
_BF16_MAX = float.fromhex("0x1.fep127")
_TYPE_ATTRIBUTES = {"Cast": "to", "DequantizeLinear": "output_dtype"}


def apply_conversion_plan(
    model: ir.Model,
    plan: ConversionPlan,
    target_dtype: ir.DataType,
    mask_values: Collection[ir.Value],
) -> None:
    """Converts the nodes of `plan`. Graph inputs and outputs keep their names and types."""
    nodes = list(model.graph.all_nodes())
    fp32_uses = [(node, index, value) for node in nodes for index, value in iter_fp32_inputs(node)]
    converted_values = {value for node in plan for value in node.outputs if is_fp32(value)}
    for node in plan:
        _lower_outputs(node, target_dtype)
    # Maps an FP32 value to its `target_dtype` copy, and a converted value to its FP32 copy.
    cast_values: dict[ir.Value, ir.Value] = {}
    for graph in model.graphs():
        for index, value in enumerate(graph.outputs):
            if value in converted_values:
                if value not in cast_values:
                    cast_values[value] = _insert_cast(value, FLOAT)
                    value.name, cast_values[value].name = (
                        f"{value.name}_{target_dtype.name.lower()}",
                        value.name,
                    )
                graph.outputs[index] = cast_values[value]
    for node, index, value in fp32_uses:
        expected_dtype = target_dtype if index in plan.get(node, ()) else FLOAT
        accepts_any_dtype = get_op_type(node) in SHAPE_ONLY_OPS or get_op_type(node) == "Cast"
        if value.dtype != expected_dtype and not accepts_any_dtype:
            if value not in cast_values:
                if value.is_initializer():
                    cast_values[value] = _convert_initializer(value, expected_dtype)
                elif expected_dtype == ir.DataType.BFLOAT16 and value in mask_values:
                    cast_values[value] = _insert_cast(_clamp_sentinels(value), expected_dtype)
                else:
                    cast_values[value] = _insert_cast(value, expected_dtype)
            node.replace_input_with(index, cast_values[value])
    for node in plan if target_dtype == ir.DataType.FLOAT16 else ():
        if get_op_type(node) == "Softmax" and (scores := node.inputs[0]) and scores in mask_values:
            _clamp_softmax_input(node, scores)
    _remove_redundant_casts_and_initializers(model)


def _lower_outputs(node: ir.Node, target_dtype: ir.DataType) -> None:
    if not any(map(is_fp32, node.outputs)):
        return
    for value in filter(is_fp32, node.outputs):
        value.type = ir.TensorType(target_dtype)
    if (name := _TYPE_ATTRIBUTES.get(node.op_type)) and name in node.attributes:
        node.attributes[name] = ir.AttrInt64(name, target_dtype)
    if node.op_type == "ConstantOfShape":
        fill_value = node.attributes.get("value")
        array = fill_value.as_tensor().numpy() if fill_value else np.zeros(1)
        node.attributes["value"] = ir.AttrTensor("value", _create_tensor(array, target_dtype))


def _create_tensor(array: np.ndarray, dtype: ir.DataType) -> ir.TensorProtocol:
    if dtype == ir.DataType.BFLOAT16:
        array = np.where(np.isinf(array), array, array.clip(-_BF16_MAX, _BF16_MAX))
    with np.errstate(over="ignore"):  # Only masks and bounds overflow, which is intended.
        return ir.Tensor(array.astype(dtype.numpy()), dtype)


def _create_retyped_value(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    name = f"{value.name}_{dtype.name.lower()}"
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)


def _insert_cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Returns `value` cast to `dtype`. The Cast follows the producer, so consumers share it."""
    retyped_value = _create_retyped_value(value, dtype)
    node = ir.node(
        "Cast",
        [value],
        {"to": int(dtype)},
        outputs=[retyped_value],
        name=f"Cast_{retyped_value.name}",
    )
    graph, producer = value.graph, value.producer()
    assert graph is not None
    if producer:
        producer.append(node)
    else:
        graph.insert_before(graph[0], node)
    return retyped_value


def _convert_initializer(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Returns a new initializer of type `dtype`.

    It is converted lazily during serialisation, so that only one weight is in memory at a time.
    """
    retyped_value, original, graph = (
        _create_retyped_value(value, dtype),
        value.const_value,
        value.graph,
    )
    assert original is not None and graph is not None

    def convert_tensor() -> ir.TensorProtocol:
        tensor = _create_tensor(original.numpy(), dtype)
        if isinstance(original, ir.ExternalTensor):
            original.release()
        return tensor

    retyped_value.const_value = ir.LazyTensor(
        convert_tensor, dtype, ir.Shape(original.shape.numpy())
    )
    _register_initializer(graph, retyped_value)
    return retyped_value


def _register_initializer(graph: ir.Graph, value: ir.Value) -> None:
    while value.name in graph.initializers:
        value.name = f"{value.name}_"
    graph.register_initializer(value)


def _clamp_sentinels(value: ir.Value) -> ir.Value:
    """Returns `value` with finite sentinels clamped to the BF16 range. Minus infinity is kept."""
    graph, producer = value.graph, value.producer()
    assert graph is not None
    nodes = [
        create_node("Constant", [], value=ir.tensor(np.array(bound, np.float32)))
        for bound in (np.finfo(np.float32).min, -_BF16_MAX)
    ]
    nodes.append(create_node("Less", [value, nodes[0].outputs[0]]))
    nodes.append(create_node("Max", [value, nodes[1].outputs[0]]))
    nodes.append(create_node("Where", [nodes[2].outputs[0], value, nodes[3].outputs[0]]))
    for index, node in enumerate(nodes):
        node.name = node.outputs[0].name = f"{value.name}_limited_{index}"
    if producer:
        producer.append(nodes)
    else:
        graph.insert_before(graph[0], nodes)
    nodes[-1].outputs[0].shape = value.shape
    return nodes[-1].outputs[0]


def _clamp_softmax_input(softmax: ir.Node, scores: ir.Value) -> None:
    """Clamps `scores` to at least -FP16_MAX, so that a fully masked row stays uniform."""
    assert softmax.graph is not None and scores.dtype is not None
    lower_bound = ir.Value(name=f"{scores.name}_lowest", type=scores.type, shape=ir.Shape([]))
    lower_bound.const_value = _create_tensor(np.array(-FP16_MAX), scores.dtype)
    _register_initializer(softmax.graph, lower_bound)
    clamped_scores = ir.Value(name=f"{scores.name}_floored", type=scores.type, shape=scores.shape)
    softmax.prepend(
        ir.node("Max", [scores, lower_bound], outputs=[clamped_scores], name=clamped_scores.name)
    )
    softmax.replace_input_with(0, clamped_scores)


def _remove_redundant_casts_and_initializers(model: ir.Model) -> None:
    """Removes Casts whose input already has the output type, and unused initializers."""
    for node in list(model.graph.all_nodes()):
        if get_op_type(node) == "Cast" and (source := node.inputs[0]) and node.graph is not None:
            result = node.outputs[0]
            if source.dtype and source.dtype == result.dtype and not result.is_graph_output():
                result.replace_all_uses_with(source)
                node.graph.remove(node, safe=True)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                if value.is_graph_input():
                    graph.inputs.remove(value)
                del graph.initializers[name]
