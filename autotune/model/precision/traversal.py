"""Graph traversals over FP32 tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from autotune.model.precision.operators import SHAPE_ONLY_OPS, get_op_type, is_fp32

# A predicate on one input edge, given as the consumer node and the input index.
type EdgePredicate = Callable[[ir.Node, int], bool]


def iter_fp32_inputs(node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
    return ((index, value) for index, value in enumerate(node.inputs) if value and is_fp32(value))


def get_data_uses(value: ir.Value) -> list[tuple[ir.Node, int]]:
    """Returns the uses that depend on the elements of `value`, not only on its shape."""
    return [use for use in value.uses() if get_op_type(use.node) not in SHAPE_ONLY_OPS]


def get_constant_array(value: ir.Value | None) -> np.ndarray | None:
    tensor = value.const_value if value else None
    return None if tensor is None else tensor.numpy()


def filter_fp32_inputs(nodes: Iterable[ir.Node], predicate: EdgePredicate) -> list[ir.Value]:
    return [
        value for node in nodes for index, value in iter_fp32_inputs(node) if predicate(node, index)
    ]


def _compute_transitive_closure(
    seeds: Iterable[ir.Value], get_neighbours: Callable[[ir.Value], Iterable[ir.Value]]
) -> set[ir.Value]:
    visited = set(seeds)
    pending = list(visited)
    while pending:
        unvisited = set(get_neighbours(pending.pop())) - visited
        visited |= unvisited
        pending += unvisited
    return visited


def find_upstream_values(seeds: Iterable[ir.Value], can_traverse: EdgePredicate) -> set[ir.Value]:
    """Returns `seeds` and the FP32 tensors that reach them by `can_traverse` edges."""

    def get_predecessors(value: ir.Value) -> list[ir.Value]:
        producer = value.producer()
        return filter_fp32_inputs([producer], can_traverse) if producer else []

    return _compute_transitive_closure(seeds, get_predecessors)


def find_downstream_values(seeds: Iterable[ir.Value], can_traverse: EdgePredicate) -> set[ir.Value]:
    """Returns `seeds` and the FP32 tensors reachable from them by `can_traverse` edges."""

    def iter_successors(value: ir.Value) -> Iterator[ir.Value]:
        for node, index in get_data_uses(value):
            if can_traverse(node, index):
                yield from filter(is_fp32, node.outputs)

    return _compute_transitive_closure(seeds, iter_successors)


def find_post_dominated_values(
    nodes: Sequence[ir.Node], is_sink: EdgePredicate, can_traverse: EdgePredicate
) -> set[ir.Value]:
    """Returns the FP32 tensors whose every path reaches an `is_sink` edge.

    All earlier edges of each path must satisfy `can_traverse`.
    """
    post_dominated_values: set[ir.Value] = set()

    def is_post_dominated(node: ir.Node, index: int) -> bool:
        return is_sink(node, index) or (
            can_traverse(node, index) and post_dominated_values.issuperset(node.outputs)
        )

    # In reverse order, a tensor is classified at its first consumer, after all downstream tensors.
    remaining_use_counts: dict[ir.Value, int] = {}
    for node in reversed(nodes):
        if get_op_type(node) in SHAPE_ONLY_OPS:
            continue
        for index, value in iter_fp32_inputs(node):
            if is_post_dominated(node, index):
                if value not in remaining_use_counts:
                    remaining_use_counts[value] = len(get_data_uses(value))
                remaining_use_counts[value] -= 1
                if not remaining_use_counts[value] and not value.is_graph_output():
                    post_dominated_values.add(value)
    return post_dominated_values
