"""Graph queries for pattern matching, and an editor that inserts replacement nodes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from autotune.model.precision.operators import KEEP_FP32_KEY, get_op_type
from autotune.model.precision.traversal import get_constant_array
from autotune.model.provenance import propagate_source_indices
from autotune.model.rewrites.shapes import infer_node_outputs

# Generated names depend only on the model and the route, so that equal routes give equal engines.
_NAME_COUNTER_KEY = "autotune.serial"


def get_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Returns the node that produces `value`, if its operator is one of `op_types`."""
    node = value.producer() if value else None
    return node if get_op_type(node) in op_types else None


def get_sole_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Returns the only consumer of `value`, if its operator is one of `op_types`.

    Returns None if `value` is a graph output.
    """
    consumers = value.consumers()
    if len(consumers) != 1 or value.is_graph_output():
        return None
    return consumers[0] if get_op_type(consumers[0]) in op_types else None


def get_scalar(value: ir.Value | None) -> float | None:
    """Returns the element of a single-element constant of any rank, or None."""
    tensor = value.const_value if value else None
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def match_scalar_operation(value: ir.Value | None, op_type: str) -> tuple[ir.Value, float] | None:
    """Returns `(x, c)` if `value` is `x + c` (`op_type` "Add") or `x * c` ("Mul") for a scalar `c`.

    For "Mul", `c` must be nonzero, and `x / d` matches with `c = 1 / d`.
    """
    op_types = ("Mul", "Div") if op_type == "Mul" else (op_type,)
    node = get_producer(value, *op_types)
    if node is None:
        return None
    is_division = get_op_type(node) == "Div"
    scalar_indices = (1,) if is_division else (1, 0)
    for scalar_index in scalar_indices:
        operand = node.inputs[1 - scalar_index]
        scalar = get_scalar(node.inputs[scalar_index])
        if operand is not None and scalar is not None and (scalar != 0 or op_type == "Add"):
            return operand, 1 / scalar if is_division else scalar
    return None


def get_range_limit(value: ir.Value | None) -> ir.Value | None:
    """Returns `limit` if `value` is `Range(0, limit, 1)` after any number of Unsqueeze nodes."""
    while unsqueeze := get_producer(value, "Unsqueeze"):
        value = unsqueeze.inputs[0]
    range_node = get_producer(value, "Range")
    if range_node is None:
        return None
    start, limit, step = range_node.inputs
    return limit if (get_scalar(start), get_scalar(step)) == (0, 1) else None


def get_other_input(node: ir.Node, value: ir.Value) -> ir.Value | None:
    return node.inputs[1] if node.inputs[0] is value else node.inputs[0]


def get_fp32_weights(node: ir.Node, index: int) -> np.ndarray | None:
    """Returns input `index` if it is an FP32 constant, so quantised weights never match."""
    array = get_constant_array(node.inputs[index]) if index < len(node.inputs) else None
    return array if array is not None and array.dtype == np.float32 else None


def replace_uses(old_value: ir.Value, new_value: ir.Value) -> None:
    """Redirects the consumers of `old_value` to `new_value`. A graph output keeps its name."""
    if old_value.is_graph_output():
        producer = old_value.producer()
        assert producer is not None
        editor = GraphEditor(producer)
        editor.replace_output(editor("Identity", new_value), old_value)
    else:
        old_value.replace_all_uses_with(new_value)


class GraphEditor:
    """Inserts nodes before `last_node`.

    Each new node inherits the source indices of `last_node` and `other_nodes`. With `in_fp32`, it
    is also marked to stay in FP32 during precision conversion.
    """

    def __init__(
        self, last_node: ir.Node, *other_nodes: ir.Node | None, in_fp32: bool = False
    ) -> None:
        assert last_node.graph is not None
        self._last_node = last_node
        self._graph = last_node.graph
        self._in_fp32 = in_fp32
        self._replaced_nodes = [last_node, *filter(None, other_nodes)]
        self.opset = self._graph.opset_imports.get("", 0)

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Inserts a node and returns its output.

        Each of `inputs` is an `ir.Value`, None, or data that `add_constant` accepts.
        """
        input_values = [
            operand
            if operand is None or isinstance(operand, ir.Value)
            else self.add_constant(operand)
            for operand in inputs
        ]
        name = self._generate_name(op_type)
        node = ir.node(op_type, input_values, attributes, outputs=[ir.Value(name=name)], name=name)
        self._graph.insert_before(self._last_node, node)
        node.meta[KEEP_FP32_KEY] = self._in_fp32
        propagate_source_indices([node], self._replaced_nodes)
        infer_node_outputs(node, self.opset)
        return node.outputs[0]

    def add_constant(self, data: np.ndarray | np.generic | Sequence[int]) -> ir.Value:
        """Registers `data` as an initializer and returns it. A sequence becomes INT64."""
        array = np.asarray(data, np.int64 if isinstance(data, Sequence) else None, order="C")
        tensor = ir.Tensor(array, name=self._generate_name("constant"))
        value = ir.Value(
            name=tensor.name,
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(array.shape),
            const_value=tensor,
        )
        self._graph.register_initializer(value)
        return value

    def replace_output(self, new_value: ir.Value, old_value: ir.Value | None = None) -> None:
        """Transfers the name, type, shape and consumers of `old_value` to `new_value`.

        `new_value` must come from this editor. `old_value` defaults to the output of `last_node`.
        """
        old_value = old_value or self._last_node.outputs[0]
        name = old_value.name
        old_value.name = self._generate_name("replaced")
        new_value.name = name
        new_value.type = old_value.type or new_value.type
        new_value.shape = old_value.shape or new_value.shape
        old_value.replace_all_uses_with(new_value, replace_graph_outputs=True)

    def _generate_name(self, label: str) -> str:
        counter = self._graph.meta.setdefault(_NAME_COUNTER_KEY, count())
        return f"{self._last_node.name or self._last_node.op_type}/{label}.{next(counter)}"
