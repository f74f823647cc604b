"""Finds the nodes that TensorRT fuses into one attention kernel if they share a precision."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from autotune.model.precision.operators import DATA_MOVEMENT_OPS, get_op_type, parse_op_types

_MATMUL_OPS = parse_op_types("Einsum MatMul")
# Operators allowed between a matrix product and the Softmax: scaling, masking, clamping and guards.
_INTERMEDIATE_OPS = DATA_MOVEMENT_OPS | parse_op_types("Add Clip Div Max Mul Sub Tanh")
_MAX_INTERMEDIATE_NODE_COUNT = 8


def find_attention_groups(nodes: Sequence[ir.Node]) -> Iterator[list[ir.Node]]:
    """Yields the nodes from each product of queries and keys to the product with the values."""
    for node in nodes:
        if get_op_type(node) == "Softmax":
            upstream_path = _find_path(node, ir.Node.predecessors)
            downstream_path = _find_path(node, ir.Node.successors)
            if upstream_path and downstream_path:
                yield [*upstream_path, node, *downstream_path]


def _find_path(
    start: ir.Node, get_neighbours: Callable[[ir.Node], Iterable[ir.Node]]
) -> list[ir.Node]:
    """Returns the shortest path of `_INTERMEDIATE_OPS` from `start` to a matrix product.

    The path excludes `start`, and is empty if no product is reachable.
    """
    paths: dict[ir.Node, list[ir.Node]] = {start: []}
    for _ in range(_MAX_INTERMEDIATE_NODE_COUNT + 1):
        paths = {
            neighbour: [*path, neighbour]
            for node, path in paths.items()
            for neighbour in get_neighbours(node)
        }
        for node, path in paths.items():
            if get_op_type(node) in _MATMUL_OPS:
                return path
        paths = {
            node: path for node, path in paths.items() if get_op_type(node) in _INTERMEDIATE_OPS
        }
    return []
