"""Finds the nodes whose result jumps at a tie, and runs the part of a model that follows them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from autotune.model import graph_edits
from autotune.model.analysis import COMPUTE_INTENSIVE_OPERATORS
from autotune.model.evaluation import Evaluator
from autotune.model.precision.operators import get_op_type, parse_op_types
from autotune.model.tensors import Array, Tensors

NMS = "NonMaxSuppression"
RANKING_OPERATORS = parse_op_types(f"ArgMax ArgMin TopK {NMS}")
ROUNDING_OPERATORS = parse_op_types("Cast Ceil Floor Round")
_THRESHOLD_OPERATORS = ROUNDING_OPERATORS | parse_op_types(
    "Greater GreaterOrEqual Less LessOrEqual Sign"
)


@dataclass(frozen=True)
class Selection:
    """A ranking or a threshold. Tensors are named, since several copies of the model use them."""

    op_type: str
    scores: str  # What is ranked, or compared with the threshold.
    result: str  # The indices, or the output of the threshold.
    overrides: tuple[str, ...]  # The tensors that change when a tie is resolved the other way.
    frontier: tuple[str, ...]  # The other tensors that the nodes after it read.
    dependents: frozenset[str]  # The tensors that those nodes compute.
    axis: int
    sign: int  # -1 if the lowest score wins.

    def get_scores(self, results: Tensors, scores: Array | None = None) -> Array:
        """Returns the scores of a run, or a tensor of their shape, as (group, candidate)."""
        scores = results[self.scores] if scores is None else scores
        if self.op_type == NMS:
            return scores.reshape(1, -1)
        return np.moveaxis(scores, self.axis, -1).reshape(-1, scores.shape[self.axis])

    def get_indices(self, results: Tensors) -> Array:
        """Returns the indices that a run selected, as (group, position)."""
        indices, shape = results[self.result], results[self.scores].shape
        if self.op_type == NMS:  # Each row holds a batch index, a class and a box.
            return np.asarray(np.ravel_multi_index(tuple(indices.T), shape))[None]
        indices = indices if indices.ndim == len(shape) else np.expand_dims(indices, self.axis)
        return self.get_scores(results, indices)

    def make_overrides(self, results: Tensors, indices: Array) -> dict[str, Array]:
        """Returns the outputs of this node if it selected `indices`."""
        scores = results[self.scores]
        if self.op_type == NMS:
            return {self.result: np.stack(np.unravel_index(indices[0], scores.shape), -1)}
        shape = (*np.moveaxis(scores, self.axis, -1).shape[:-1], -1)
        indices = np.moveaxis(indices.reshape(shape), -1, self.axis)
        overrides = dict.fromkeys(self.overrides, np.take_along_axis(scores, indices, self.axis))
        return overrides | {self.result: indices.reshape(results[self.result].shape)}


def find_selections(graph: ir.Graph) -> list[Selection]:
    """Returns those that an output depends on. Each threshold gets an Identity as its operand."""
    before_heavy: set[ir.Value] = set()
    for node in reversed(graph):
        if get_op_type(node) in COMPUTE_INTENSIVE_OPERATORS or not before_heavy.isdisjoint(
            node.outputs
        ):
            before_heavy.update(graph_edits.iterate_inputs(node))
    starts = {node: list(node.outputs) for node in graph if get_op_type(node) in RANKING_OPERATORS}
    for node in list(graph):
        # A threshold that further layers follow is part of an activation or a mask.
        if get_op_type(node) in _THRESHOLD_OPERATORS and before_heavy.isdisjoint(node.outputs):
            if operand := _insert_operand_copy(node):
                starts[node] = [operand]
    selections = (_describe_selection(graph, node, values) for node, values in starts.items())
    return [selection for selection in selections if selection]


def _insert_operand_copy(node: ir.Node) -> ir.Value | None:
    """Returns a copy of the computed float input of `node` that no other node reads."""
    dtype = node.outputs[0].dtype
    if get_op_type(node) == "Cast" and not (dtype and dtype.is_integer()):
        return None
    for index, value in enumerate(node.inputs):
        if value and value.dtype and value.dtype.is_floating_point():
            if get_op_type(value.producer()) not in ("", "Constant"):
                node.prepend(copy := graph_edits.create_node("Identity", [value]))
                copy.outputs[0].type = value.type
                node.replace_input_with(index, copy.outputs[0])
                return copy.outputs[0]
    return None


def _describe_selection(graph: ir.Graph, node: ir.Node, starts: list[ir.Value]) -> Selection | None:
    tail = graph_edits.find_dependents(graph, starts)
    dependents = {*starts, *(value for other in tail for value in other.outputs)}
    read = dict.fromkeys(value for other in tail for value in graph_edits.iterate_inputs(other))
    frontier = [value for value in read if value not in dependents and not value.is_initializer()]
    has_only_tensors = all(isinstance(value.type, ir.TensorType | None) for value in frontier)
    if dependents.isdisjoint(graph.outputs) or not has_only_tensors:
        return None
    op_type = get_op_type(node)
    scores = node.inputs[int(op_type == NMS)] if op_type in RANKING_OPERATORS else starts[0]
    assert scores is not None
    return Selection(
        op_type,
        str(scores.name),
        str(node.outputs[-1].name),
        tuple(str(value.name) for value in starts),
        tuple(str(value.name) for value in frontier),
        frozenset(str(value.name) for value in dependents),
        node.attributes.get_int("axis", -1 if op_type == "TopK" else 0),
        -1 if op_type == "ArgMin" or not node.attributes.get_int("largest", 1) else 1,
    )


class TailRunner:
    """Runs only the nodes that depend on one selection. The session is created on first use."""

    def __init__(
        self,
        model: ir.Model,
        selection: Selection,
        create_evaluator: Callable[[ir.Model], Evaluator],
    ) -> None:
        self._model, self._selection, self._create_evaluator = model, selection, create_evaluator
        self._evaluate: Evaluator | None = None
        self._lock = threading.Lock()

    def run(self, results: Tensors, overrides: Tensors) -> dict[str, Array]:
        """Returns `results`, a run of the whole model, as `overrides` change it."""
        inputs = {name: results[name] for name in self._selection.frontier} | dict(overrides)
        with self._lock:
            self._evaluate = self._evaluate or self._create_evaluator(self._extract_tail(inputs))
        feeds = {graph_edits.get_override_name(k): v.copy() for k, v in inputs.items()}
        return {**results, **self._evaluate(feeds)}

    def _extract_tail(self, inputs: Mapping[str, Array]) -> ir.Model:
        tail = self._model.clone()
        graph, source_inputs = tail.graph, list(tail.graph.inputs)
        for index in reversed(range(len(graph.outputs))):
            if graph.outputs[index].name not in self._selection.dependents:
                graph.outputs.pop(index)
        values = ir.convenience.create_value_mapping(graph)
        for name, array in inputs.items():
            graph_edits.override_value(graph, values[name], ir.DataType.from_numpy(array.dtype))
        RemoveUnusedNodesPass()(tail)
        for value in source_inputs:
            if not value.uses():
                graph.inputs.remove(value)
        return tail
