"""Zeroes fully masked attention rows by a multiplication instead of an IsNaN and a Where.

With dynamic shapes, TensorRT-RTX does not fuse attention that contains the IsNaN.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from autotune.model.rewrites import attention
from autotune.model.rewrites.shapes import get_dimensions


def find_matches(graph: ir.Graph) -> Iterator[attention.Match]:
    for match in attention.find_matches(graph):
        if attention.needs_guard(match) and -1 in get_dimensions(match.softmax.inputs[0]):
            yield match


def rewrite_match(match: attention.Match, knob_value: str) -> None:
    attention.rewrite_match(match, knob_value, drop_guard=True)
