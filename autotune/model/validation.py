"""Checks that a transformation preserves a model's interface and validity."""

from __future__ import annotations

from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import CheckerPass

from autotune.model.signature import get_runtime_inputs
from autotune.model.workload import format_shape


class InterfaceTensor(NamedTuple):
    """An input or an output of a graph."""

    kind: str
    name: str
    type: str
    shape: tuple[int | str, ...] | None  # A dynamic dimension is "".

    def __str__(self) -> str:
        return f"{self.kind} {self.name} ({self.type}, {format_shape(self.shape)})"


def get_interface(model: ir.Model) -> list[InterfaceTensor]:
    def describe_value(kind: str, value: ir.Value) -> InterfaceTensor:
        shape = None
        if value.shape is not None:
            shape = tuple(size if isinstance(size, int) else "" for size in value.shape)
        return InterfaceTensor(kind, str(value.name), str(value.type), shape)

    inputs = [describe_value("input", value) for value in get_runtime_inputs(model)]
    return inputs + [describe_value("output", value) for value in model.graph.outputs]


def find_interface_change(expected: list[InterfaceTensor], model: ir.Model) -> str:
    """Describes how the interface of `model` differs from `expected`. Empty if it does not."""
    actual = get_interface(model)
    if len(actual) != len(expected):
        return f"it has {len(actual)} inputs and outputs, and the source has {len(expected)}"
    for expected_tensor, actual_tensor in zip(expected, actual, strict=True):
        if expected_tensor != actual_tensor and not _is_refinement(expected_tensor, actual_tensor):
            return f"the source's {expected_tensor} has become the {actual_tensor}"
    return ""


def _is_refinement(original: InterfaceTensor, transformed: InterfaceTensor) -> bool:
    """Returns whether `transformed` is the same output, with more of its dimensions inferred."""
    if original.kind != "output" or original._replace(shape=transformed.shape) != transformed:
        return False
    if (
        original.shape is None
        or transformed.shape is None
        or len(original.shape) != len(transformed.shape)
    ):
        return original.shape is None
    return all(old in ("", new) for old, new in zip(original.shape, transformed.shape, strict=True))


def find_checker_error(model: ir.Model) -> str:
    """Returns the message of `onnx.checker`, or an empty string if `model` passes it."""
    try:
        CheckerPass(full_check=True).call(model)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return " ".join(str(error).split())
    return ""
