"""The ranges of a model's FP32 tensors."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from autotune.model.provenance import get_source_indices

# A number of at least this magnitude is a mask sentinel, not a computed quantity.
MASK_SENTINEL_THRESHOLD = 1e9


class ValueRange(NamedTuple):
    """The minimum and maximum element of a tensor. Either may be infinite."""

    minimum: float
    maximum: float

    @property
    def max_magnitude(self) -> float:
        return max(-self.minimum, self.maximum)

    @classmethod
    def from_ranges(cls, ranges: Iterable[ValueRange]) -> ValueRange:
        minima, maxima = zip(*ranges, strict=True)
        return cls(min(minima), max(maxima))

    @classmethod
    def from_finite_elements(cls, array: np.ndarray) -> ValueRange:
        if not array.size:
            return cls(0.0, 0.0)
        minimum, maximum = float(array.min()), float(array.max())
        if np.isfinite(minimum - maximum):
            return cls(minimum, maximum)
        return cls.from_finite_elements(array[np.isfinite(array)])


@dataclass(frozen=True)
class TensorRanges:
    value_ranges: Mapping[str, ValueRange] = field(default_factory=dict)  # By tensor name.
    # Why the model could not be run. If set, conversion uses only constants and graph structure.
    error_message: str = ""

    def save_json(self, path: Path) -> None:
        document = {"failure": self.error_message, "spans": self.value_ranges}
        path.write_text(json.dumps(document, sort_keys=True), encoding="utf-8")

    @classmethod
    def load_json(cls, path: Path) -> TensorRanges:
        document = json.loads(path.read_bytes())
        value_ranges = {
            name: ValueRange(*value_range) for name, value_range in document["spans"].items()
        }
        return cls(value_ranges, document["failure"])

    def map_to_rewritten_model(
        self, model: ir.Model, node_output_names: Sequence[Sequence[str | None]]
    ) -> dict[ir.Value, ValueRange]:
        """Returns the range of each value of the rewritten `model`.

        `node_output_names` has the output names of each source node. A tensor that a rewrite
        created gets the union of the ranges of its source nodes' outputs. Masks are excluded from
        that union, since they are traced through the graph.
        """
        value_ranges = {
            value: self.value_ranges[str(value.name)]
            for value in model.graph.inputs
            if value.name in self.value_ranges
        }
        for node in model.graph.all_nodes():
            names = [
                name for index in get_source_indices(node) for name in node_output_names[index]
            ]
            source_ranges = [
                self.value_ranges[str(name)] for name in names if name in self.value_ranges
            ]
            non_mask_ranges = [
                value_range
                for value_range in source_ranges
                if value_range.minimum > -MASK_SENTINEL_THRESHOLD
            ]
            for value in node.outputs:
                if value.name in self.value_ranges:
                    value_ranges[value] = self.value_ranges[str(value.name)]
                elif non_mask_ranges:
                    value_ranges[value] = ValueRange.from_ranges(non_mask_ranges)
        return value_ranges
