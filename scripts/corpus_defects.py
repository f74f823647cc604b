"""Defective outputs for a model of the accuracy corpus, computed on the CPU."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from autotune.model import evaluation, files
from autotune.model.graph_edits import create_node
from autotune.model.precision.operators import is_fp32

type Tensors = dict[str, np.ndarray]
type Defect = tuple[str, list[Tensors]]  # Its name, and the outputs on each request.

# Each layer defect is injected at each of these fractions of the model's depth.
DEPTHS = {"first": 0.0, "middle": 0.5, "last": 1.0}


def run_model(model: ir.Model, requests: list[Tensors], thread_count: int) -> list[Tensors]:
    return list(map(evaluation.create_evaluator(model, Path(), thread_count), requests))


def get_constant_inputs(nodes: list[ir.Node], index: int) -> list[ir.Value]:
    """Returns input `index` of each node for which it is a nonzero FP32 constant."""
    values = (node.inputs[index] for node in nodes if len(node.inputs) > index)
    return [
        value
        for value in values
        if is_fp32(value) and value.const_value and value.const_value.numpy().any()
    ]


def iterate_defective_models(path: Path, first_request: Tensors) -> Iterator[tuple[str, ir.Model]]:
    """Yields copies of a model with a dropped bias, zeroed channels or a saturating layer."""
    for depth_name, depth in DEPTHS.items():
        for kind in ("dropped bias", "zeroed channels", "overflow"):
            model = files.load_model(path)
            layers = [node for node in model.graph if node.op_type in ("Conv", "Gemm", "MatMul")]
            additions = [
                consumer
                for node in layers
                for consumer in node.successors()
                if consumer.op_type == "Add"
            ]
            biases = get_constant_inputs(layers, 2) + get_constant_inputs(additions, 1)
            weights = get_constant_inputs(layers, 1)
            node_indices = {node: index for index, node in enumerate(model.graph)}
            values = sorted(
                biases if kind == "dropped bias" else weights,
                key=lambda value: node_indices[value.consumers()[0]],
            )
            if not values:  # T5 has no biases.
                continue
            value = values[round(depth * (len(values) - 1))]
            layer, array = value.consumers()[0], value.const_value.numpy().copy()
            if kind == "overflow":
                saturate_layer(model, layer, first_request)
            else:
                is_transposed = layer.op_type == "Conv" or layer.attributes.get_int("transB", 0)
                channels = array if is_transposed else array.T
                channels[: None if kind == "dropped bias" else max(len(channels) // 16, 1)] = 0
                value.const_value = ir.tensor(array, name=value.name)
            yield f"{kind}, {depth_name} layer", model


def saturate_layer(model: ir.Model, layer: ir.Node, request: Tensors) -> None:
    """Clips the output of `layer` at half of its peak, as a type that is too narrow would."""
    result, probe = layer.outputs[0], model.clone()
    probe.graph.outputs.append(ir.convenience.create_value_mapping(probe.graph)[result.name])
    peak = np.abs(run_model(probe, [request], 1)[0][result.name]).max()
    bounds = [
        create_node("Constant", [], value=ir.tensor(np.array(sign * peak / 2))) for sign in (-1, 1)
    ]
    clip = create_node("Clip", [None, *(node.outputs[0] for node in bounds)])
    clipped = clip.outputs[0]
    clipped.type, clipped.name, result.name = result.type, result.name, clipped.name
    layer.append([*bounds, clip])
    result.replace_all_uses_with(clipped, replace_graph_outputs=True)
    clip.replace_input_with(0, result)


def compute_model_defects(
    path: Path, requests: list[Tensors], thread_count: int
) -> Iterator[Defect]:
    for name, model in iterate_defective_models(path, requests[0]):
        yield name, run_model(model, requests, thread_count)
    if "attention_mask" in requests[0]:
        unmasked = [
            request | {"attention_mask": np.ones_like(request["attention_mask"])}
            for request in requests
        ]
        yield "ignored mask", run_model(files.load_model(path), unmasked, thread_count)
        shifted = [
            request | {"input_ids": np.roll(request["input_ids"], 1, -1)} for request in requests
        ]
        yield "shifted input ids", run_model(files.load_model(path), shifted, thread_count)


def compute_output_defects(references: list[Tensors]) -> Iterator[Defect]:
    """Yields defects in one output of the last request. All other outputs are exact."""
    *earlier_outputs, last_outputs = references
    rng = np.random.default_rng(0)
    for name, array in last_outputs.items():
        previous = earlier_outputs[-1][name]
        changes = {"stale item": np.concatenate([array[:-1], previous[-1:]])}
        if len(array) > 1:
            changes["swapped items"] = array[[1, 0, *range(2, len(array))]]
        if array.dtype.kind == "i":
            changes["shifted ids"] = array + 1
        else:
            if array.shape[-1] > 1:
                changes["shifted ids"] = np.roll(array, 1, -1)
            changes["infinity"] = np.where(array == array.max(), np.float32(np.inf), array)
            region, length = array.copy(), max(array[0].size // 16, 1)
            noise = rng.normal(0, 0.25 * np.std([outputs[name] for outputs in references]), length)
            region.reshape(-1)[array[0].size // 2 :][:length] += noise
            changes["one region"] = region
            scores = array.copy()
            # A detection's score is column 4. Elsewhere it is the largest value of each row.
            columns = 4 if name == "detections" else array.argmax(-1, keepdims=True)
            scores[np.broadcast_to(np.arange(array.shape[-1]) == columns, array.shape)] *= 0.8
            changes["scores only"] = scores
        for kind, changed in changes.items():
            yield f"{kind} in {name}", [*earlier_outputs, last_outputs | {name: changed}]
