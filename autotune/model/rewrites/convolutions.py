"""Convolution matching that several rewrites share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from autotune.model.precision.operators import get_op_type
from autotune.model.rewrites.edit import get_fp32_weights
from autotune.model.rewrites.shapes import get_dimensions


class Convolution(NamedTuple):
    """A 2D convolution with constant FP32 weights, explicit pads and no dilation."""

    node: ir.Node
    input: ir.Value
    weights: np.ndarray
    bias: np.ndarray | None
    strides: tuple[int, ...]
    pads: tuple[int, ...]  # Top, left, bottom, right.
    group_count: int

    @classmethod
    def from_node(cls, node: ir.Node | None, op_type: str = "Conv") -> Convolution | None:
        """Returns None unless `node` is an `op_type` node that meets the class's conditions."""
        if node is None or get_op_type(node) != op_type:
            return None
        weights = get_fp32_weights(node, 1)
        if weights is None:
            return None
        attributes = node.attributes
        input_value = node.inputs[0]
        bias = get_fp32_weights(node, 2)
        is_supported = (
            weights.ndim == 4
            and attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")
            and set(attributes.get_ints("dilations", [1])) == {1}
            and not any(attributes.get_ints("output_padding", []))
            and "output_shape" not in attributes
            and (bias is not None or not any(node.inputs[2:]))
        )
        if input_value is None or not is_supported:
            return None
        strides = tuple(attributes.get_ints("strides", [1, 1]))
        pads = tuple(attributes.get_ints("pads", [0] * 4))
        return cls(node, input_value, weights, bias, strides, pads, attributes.get_int("group", 1))

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return self.weights.shape[2:]

    @property
    def input_spatial_shape(self) -> tuple[int, ...]:
        """The input's height and width. Empty unless both are static."""
        shape = get_dimensions(self.input)[2:]
        return shape if -1 not in shape else ()

    @property
    def output_spatial_shape(self) -> tuple[int, ...]:
        """The height and width of a Conv's output. Empty if `input_spatial_shape` is empty."""
        shape = []
        for axis, size in enumerate(self.input_spatial_shape):
            padded_size = size + self.pads[axis] + self.pads[axis + 2]
            shape.append((padded_size - self.kernel_shape[axis]) // self.strides[axis] + 1)
        return tuple(shape)

    @property
    def is_pointwise(self) -> bool:
        return self.kernel_shape == (1, 1) and self.group_count == 1 and not any(self.pads)


def find_convolutions(graph: ir.Graph, op_type: str = "Conv") -> Iterator[Convolution]:
    return filter(None, (Convolution.from_node(node, op_type) for node in list(graph)))
