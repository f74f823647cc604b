"""Applies the rewrite that a knob selects.

Each rewrite module defines `find_matches(graph)`, which does not change what the graph computes,
and `rewrite_match(match, knob_value)`. Call `annotate_model` and apply CONSTANT_FOLDING first: the
other patterns depend on the resulting constants and shapes.
"""

from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from autotune.space.rewrite_knobs import Rewrite

# The first opset with all operators that the rewrites emit. Older models are upgraded.
MIN_REWRITE_OPSET = 17


def has_match(rewrite: Rewrite, model: ir.Model) -> bool:
    return any(True for _ in _iter_matches(rewrite, model))


def apply_rewrite(rewrite: Rewrite, model: ir.Model, value: str) -> None:
    """Rewrites every match in `model` in place, unless `value` is the knob's default."""
    if value == rewrite.default:
        return
    for module, match in _iter_matches(rewrite, model):
        module.rewrite_match(match, value)
    RemoveUnusedNodesPass()(model)


def _iter_matches(rewrite: Rewrite, model: ir.Model) -> Iterator[tuple[ModuleType, object]]:
    if model.opset_imports.get("", 0) < MIN_REWRITE_OPSET:
        return
    for module_name in rewrite.modules:
        module = import_module(f"{__package__}.{module_name}")
        for match in module.find_matches(model.graph):
            yield module, match
