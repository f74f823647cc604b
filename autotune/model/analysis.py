"""Graph properties that the parent process needs. Importing this loads no heavy library."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.model.workload import Workload
from autotune.space.model_knobs import KEEP_FP32, PRECISION, SOURCE
from autotune.space.rewrite_knobs import CONSTANT_FOLDING, REWRITES

# The operators that do most of a model's arithmetic.
COMPUTE_INTENSIVE_OPERATORS = frozenset(
    {"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
)


@dataclass(frozen=True)
class ModelAnalysis:
    knobs: tuple[str, ...]  # The names of the model knobs that apply.
    node_labels: tuple[str, ...]  # The label of each source node, by source index.
    # The source index and operator of each FP32 node that can be converted, in graph order.
    convertible_nodes: tuple[tuple[int, str], ...]
    # Disjoint groups of those indices. TensorRT fuses a group only if its nodes share a precision.
    fused_groups: tuple[tuple[int, ...], ...] = ()


def analyze_model(workload: Workload) -> ModelAnalysis:
    """Loads and analyses the model of `workload`. Call this only in a worker process."""
    from autotune.model.annotation import infer_types_and_shapes
    from autotune.model.files import load_model
    from autotune.model.opsets import upgrade_opset
    from autotune.model.precision.fusion import find_attention_groups
    from autotune.model.precision.operators import is_convertible, propagate_types
    from autotune.model.provenance import format_node_label

    model = load_model(workload.model_files[0])
    nodes = list(model.graph.all_nodes())
    labels = tuple(format_node_label(node, index) for index, node in enumerate(nodes))
    infer_types_and_shapes(model, workload.profiles)
    propagate_types(model)
    opset = model.opset_imports.get("", 0)
    convertible_nodes = tuple(
        (index, node.op_type) for index, node in enumerate(nodes) if is_convertible(node, opset)
    )
    ungrouped_indices = {nodes[index]: index for index, _ in convertible_nodes}
    fused_groups = [
        tuple(sorted(ungrouped_indices.pop(node) for node in group if node in ungrouped_indices))
        for group in find_attention_groups(nodes)
    ]
    knobs = [PRECISION, KEEP_FP32] if convertible_nodes else []
    from autotune.model.rewrites.application import MIN_REWRITE_OPSET, apply_rewrite, has_match

    model = upgrade_opset(model, MIN_REWRITE_OPSET, workload.model_files[0].parent)
    knobs.append(SOURCE)
    if has_match(CONSTANT_FOLDING, model):
        knobs.append(CONSTANT_FOLDING)
    apply_rewrite(CONSTANT_FOLDING, model, "on")
    knobs += [rewrite for rewrite in REWRITES if has_match(rewrite, model)]
    return ModelAnalysis(
        tuple(knob.name for knob in knobs),
        labels,
        convertible_nodes,
        tuple(filter(None, fused_groups)),
    )
