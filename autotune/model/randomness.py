"""Finds the nodes that make a model's outputs nondeterministic."""

from __future__ import annotations

import onnx_ir as ir

from autotune.model.precision.operators import RANDOM_OPS, get_op_type
from autotune.model.precision.traversal import get_constant_array
from autotune.model.provenance import format_node_label


def find_random_nodes(model: ir.Model) -> tuple[str, ...]:
    """Returns the label of each node that generates random numbers, in subgraphs too."""
    nodes = enumerate(model.graph.all_nodes())
    return tuple(format_node_label(node, index) for index, node in nodes if _is_random(node))


def _is_random(node: ir.Node) -> bool:
    if (
        get_op_type(node) == "Dropout"
        and len(node.inputs) > 2
        and (training_mode := node.inputs[2])
    ):
        is_training = get_constant_array(training_mode)
        return is_training is None or bool(is_training.any())
    return get_op_type(node) in RANDOM_OPS
