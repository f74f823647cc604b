"""Edits and queries that instrument a model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import onnx_ir as ir

from autotune.model.precision.operators import SHAPE_ONLY_OPS, get_op_type

_serial_numbers = count()


def create_node(op_type: str, inputs: Sequence[ir.Value], **attributes: Any) -> ir.Node:
    """Returns a node with one output, and a unique name."""
    name = f"autotune.node.{next(_serial_numbers)}"
    return ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name)


def create_input(graph: ir.Graph, name: str, dtype: ir.DataType) -> ir.Value:
    graph.inputs.append(value := ir.Value(name=name, type=ir.TensorType(dtype)))
    return value


def get_override_name(name: str) -> str:
    return f"autotune.override.{name}"


def override_value(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> None:
    """Makes the consumers of `value` read the new input `get_override_name(value.name)`."""
    name = str(value.name)
    identity_node = create_node("Identity", [create_input(graph, get_override_name(name), dtype)])
    graph.insert_before(graph[0], identity_node)
    override = identity_node.outputs[0]
    override.type, override.shape = ir.TensorType(dtype), value.shape
    value.name, override.name = override.name, name
    value.replace_all_uses_with(override, replace_graph_outputs=True)


def add_graph_outputs(graph: ir.Graph, values: Iterable[ir.Value]) -> None:
    graph.outputs.extend(value for value in dict.fromkeys(values) if not value.is_graph_output())


def iterate_inputs(node: ir.Node) -> Iterator[ir.Value]:
    """Yields the inputs of `node`, and the values of its graph that its subgraphs read."""
    for nested_node in ir.traversal.RecursiveGraphIterator([node]):  # type: ignore[arg-type]
        yield from (value for value in nested_node.inputs if value and value.graph is node.graph)


def find_dependents(graph: ir.Graph, sources: Iterable[ir.Value]) -> list[ir.Node]:
    """Returns the nodes of `graph` whose outputs depend on the elements of `sources`, in order."""
    dependent_values, dependents = set(sources), []
    for node in graph:
        if get_op_type(node) not in SHAPE_ONLY_OPS and not dependent_values.isdisjoint(
            iterate_inputs(node)
        ):
            dependents.append(node)
            dependent_values.update(node.outputs)
    return dependents
