"""Upgrades a model's opset. The rewrites and BF16 need operators that old opsets lack."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir

from autotune.model.annotation import infer_types_and_shapes
from autotune.model.provenance import propagate_source_indices
from autotune.model.validation import find_checker_error, find_interface_change, get_interface


def upgrade_opset(model: ir.Model, opset: int, directory: Path) -> ir.Model:
    """Returns `model` converted to `opset`, with types and shapes inferred.

    Returns `model` itself if it is already at `opset` or later, or cannot be converted. `directory`
    contains its external data.
    """
    if model.opset_imports.get("", opset) >= opset:
        return model
    try:
        proto = onnx.version_converter.convert_version(ir.to_proto(model), opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return model
    proto.ir_version = max(
        proto.ir_version, onnx.helper.find_min_ir_version_for(proto.opset_import, True)
    )
    upgraded = ir.from_proto(proto)
    ir.external_data.set_base_dir(upgraded.graph, directory)
    producers = {value.name: node for node in model.graph.all_nodes() for value in node.outputs}
    # A node that the converter added inherits the source indices of its consumers.
    for node in reversed(list(upgraded.graph.all_nodes())):
        original_nodes = [
            producers[value.name] for value in node.outputs if value.name in producers
        ]
        propagate_source_indices([node], original_nodes or node.successors())
    # Opset 9 removed the batch axis of Scan.
    if find_interface_change(get_interface(model), upgraded):
        return model
    infer_types_and_shapes(upgraded)
    return model if find_checker_error(upgraded) and not find_checker_error(model) else upgraded
