"""Runs a model in ONNX Runtime with a probe on each FP32 tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from autotune.model.evaluation import create_evaluator
from autotune.model.graph_edits import create_node
from autotune.model.precision.operators import (
    ELEMENT_PRESERVING_OPS,
    FLOAT,
    get_op_type,
    is_fp32,
    propagate_types,
)
from autotune.model.precision.ranges import TensorRanges, ValueRange

# The identity element of each reduction: its result for a tensor that is not computed.
_REDUCTION_IDENTITIES = {"ReduceMin": np.inf, "ReduceMax": -np.inf}


class _Probe(NamedTuple):
    """A scalar that holds the minimum or the maximum of a tensor."""

    tensor_name: str
    reduction: str
    value: ir.Value


def collect_ranges(
    model: ir.Model, directory: Path, feeds: Iterable[Mapping[str, np.ndarray]], thread_count: int
) -> TensorRanges:
    """Returns the range of each FP32 tensor over all `feeds`.

    `model` is modified and must not be reused. `directory` contains its external data.
    """
    propagate_types(model)
    aliases: dict[str, str] = {}
    probes = _add_probes(model.graph, aliases)
    if not probes:
        return TensorRanges()
    model.graph.outputs.extend(probe.value for probe in probes)
    value_ranges: dict[str, ValueRange] = {}
    evaluate = None
    for feed in feeds:
        try:
            evaluate = evaluate or create_evaluator(model, directory, thread_count)
            results = evaluate(feed)
        except Exception as error:  # ONNX Runtime's errors have no narrower base class.
            return TensorRanges(value_ranges, f"ONNX Runtime cannot run the model: {error}")
        for min_probe, max_probe in zip(probes[::2], probes[1::2], strict=True):
            value_range = ValueRange(
                *(results[str(probe.value.name)].item() for probe in (min_probe, max_probe))
            )
            if value_range.minimum <= value_range.maximum:  # Empty tensors and NaNs have no range.
                name = min_probe.tensor_name
                value_ranges[name] = ValueRange.from_ranges(
                    [value_range, value_ranges.get(name, value_range)]
                )
    return TensorRanges(
        value_ranges
        | {name: value_ranges[source] for name, source in aliases.items() if source in value_ranges}
    )


def _add_probes(graph: ir.Graph, aliases: dict[str, str]) -> list[_Probe]:
    """Adds a minimum and a maximum probe for each FP32 tensor, and returns them in that order.

    A tensor with the same elements as another gets no probes, but an entry in `aliases`.
    """
    probes, nodes = list[_Probe](), list(graph)

    def add_reductions(value: ir.Value, adjacent_node: ir.Node) -> None:
        if not (is_fp32(value) and value.name):
            return
        for reduction in _REDUCTION_IDENTITIES:
            node = create_node(reduction, [value], keepdims=0)
            if value.producer():
                adjacent_node.append(node)
            else:
                adjacent_node.prepend(node)
            probes.append(_Probe(str(value.name), reduction, _get_scalar_output(node)))

    for value in graph.inputs if nodes else ():
        if not value.is_initializer():
            add_reductions(value, nodes[0])
    for node in nodes:
        if (
            get_op_type(node) in ELEMENT_PRESERVING_OPS
            and (source := node.inputs[0])
            and source.producer()
        ):
            aliases[str(node.outputs[0].name)] = aliases.get(str(source.name), str(source.name))
            continue
        for value in node.outputs:
            add_reductions(value, node)
        if get_op_type(node) in ("If", "Loop", "Scan"):
            probes += _add_subgraph_probes(node, aliases)
    return probes


def _add_subgraph_probes(node: ir.Node, aliases: dict[str, str]) -> list[_Probe]:
    """Adds probes to the subgraphs of `node`, and exposes them as additional outputs of it."""
    subgraphs = [
        attribute.as_graph()
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.GRAPH
    ]
    inner_probes = [
        (subgraph, probe) for subgraph in subgraphs for probe in _add_probes(subgraph, aliases)
    ]
    for owner, probe in inner_probes:
        for subgraph in subgraphs:
            if subgraph is owner:
                subgraph.outputs.append(probe.value)
            else:  # Both branches of an If must have the same outputs.
                identity_element = ir.tensor(
                    np.array(_REDUCTION_IDENTITIES[probe.reduction], np.float32)
                )
                subgraph.append(
                    constant_node := create_node("Constant", [], value=identity_element)
                )
                subgraph.outputs.append(_get_scalar_output(constant_node))
    for name in ("scan_output_axes", "scan_output_directions"):
        if name in node.attributes:
            padded = [*node.attributes[name].as_ints(), *[0] * len(inner_probes)]
            node.attributes[name] = ir.AttrInt64s(name, padded)
    output_count, probes = len(node.outputs), []
    node.resize_outputs(output_count + len(inner_probes))
    for (_, probe), output in zip(inner_probes, node.outputs[output_count:], strict=True):
        output.name = f"{probe.value.name}.iterations"
        node.append(reduction := create_node(probe.reduction, [output], keepdims=0))
        probes.append(probe._replace(value=_get_scalar_output(reduction)))
    return probes


def _get_scalar_output(node: ir.Node) -> ir.Value:
    value = node.outputs[0]
    value.type, value.shape = ir.TensorType(FLOAT), ir.Shape([])
    return value
