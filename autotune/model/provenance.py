"""Tracks the source nodes that each node derives from, through any number of rewrites."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

_METADATA_KEY = "autotune.sources"


def assign_source_indices(model: ir.Model) -> None:
    """Tags each node with its zero-based index in file order. Subgraphs follow their node."""
    for index, node in enumerate(model.graph.all_nodes()):
        node.meta[_METADATA_KEY] = frozenset({index})


def get_source_indices(node: ir.Node) -> frozenset[int]:
    """Returns the indices of the source nodes that `node` derives from, possibly none."""
    indices: frozenset[int] = node.meta.get(_METADATA_KEY, frozenset())
    return indices


def propagate_source_indices(new_nodes: Iterable[ir.Node], old_nodes: Iterable[ir.Node]) -> None:
    """Adds the source indices of all `old_nodes` to those of each of `new_nodes`."""
    indices = frozenset[int]().union(*map(get_source_indices, old_nodes))
    for node in new_nodes:
        node.meta[_METADATA_KEY] = get_source_indices(node) | indices


def format_node_label(node: ir.Node, index: int) -> str:
    """Returns the name and the operator of a source node, for messages."""
    return f"{node.name or f'unnamed node {index}'} ({node.op_type})"
