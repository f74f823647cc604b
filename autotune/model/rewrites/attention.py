"""Rewrites attention with a single scale and a minimal mask, in a form that TensorRT fuses."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from autotune.model.precision.operators import get_op_type, is_fp32
from autotune.model.precision.traversal import get_constant_array
from autotune.model.rewrites.edit import (
    GraphEditor,
    get_producer,
    get_range_limit,
    get_scalar,
    get_sole_consumer,
    match_scalar_operation,
)
from autotune.model.rewrites.shapes import get_dimensions

# In FP32, adding any score to a mask value at or below this leaves that value unchanged.
_ABSORBING_MASK_THRESHOLD = -1e30


class Match(NamedTuple):
    score_matmul: ir.Node  # Multiplies the queries by the keys.
    scale: float
    mask: ir.Value | None
    softmax: ir.Node
    nan_guard: ir.Node | None  # The Where that replaces the NaNs of a fully masked row with zeros.
    value_matmul: ir.Node  # Multiplies the attention weights by the values.


def find_matches(graph: ir.Graph) -> Iterator[Match]:
    for node in list(graph):
        if get_op_type(node) != "Softmax":
            continue
        rank = len(get_dimensions(node.inputs[0]))
        is_last_axis = node.attributes.get_int("axis", -1) in (-1, rank - 1)
        if rank >= 3 and is_last_axis and is_fp32(node.inputs[0]):
            if match := _match_attention(node):
                yield match


def _match_attention(softmax: ir.Node) -> Match | None:
    weights = softmax.outputs[0]
    nan_guard = None
    consumers = {get_op_type(node): node for node in weights.consumers()}
    if consumers.keys() == {"IsNaN", "Where"} and len(weights.uses()) == 2:
        nan_guard = consumers["Where"]
        condition, true_value, false_value = nan_guard.inputs
        if (
            get_producer(condition, "IsNaN") is not consumers["IsNaN"]
            or get_scalar(true_value) != 0
            or false_value is not weights
        ):
            return None
        weights = nan_guard.outputs[0]
    value_matmul = get_sole_consumer(weights, "MatMul")
    if (
        value_matmul is None
        or value_matmul.inputs[0] is not weights
        or len(get_dimensions(value_matmul.inputs[1])) < 2
    ):
        return None
    add = get_producer(softmax.inputs[0], "Add")
    operand_orders = (add.inputs, add.inputs[::-1]) if add else [(softmax.inputs[0], None)]
    for scaled_scores, mask in operand_orders:
        scores, scale = _extract_scale(scaled_scores)
        if score_matmul := get_producer(scores, "MatMul"):
            return Match(score_matmul, scale, mask, softmax, nan_guard, value_matmul)
    return None


def _extract_scale(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    """Returns `value` before its chain of scalar multiplications, and the combined factor."""
    scale = 1.0
    while multiplication := match_scalar_operation(value, "Mul"):
        value, factor = multiplication
        scale *= factor
    return value, scale


def _has_no_fully_masked_row(mask: ir.Value) -> bool:
    """Returns whether `mask` is a constant with at least one unmasked key in every row."""
    array = get_constant_array(mask)
    if array is None:
        return False
    row_maxima = np.atleast_1d(array).max(-1)
    return bool((row_maxima > _ABSORBING_MASK_THRESHOLD).all())


def _is_all_true(value: ir.Value | None) -> bool:
    """Returns whether every element of `value` is provably true.

    With dynamic shapes, an encoder's mask expresses an all-true tensor as `positions >= 0`.
    """
    if (array := get_constant_array(value)) is not None:
        return bool(array.all())
    if node := get_producer(value, "And", "Cast"):
        return all(map(_is_all_true, node.inputs))
    comparison = get_producer(value, "GreaterOrEqual")
    if comparison is None or get_scalar(comparison.inputs[1]) != 0:
        return False
    return get_range_limit(comparison.inputs[0]) is not None


def _match_mask_condition(mask: ir.Value) -> tuple[ir.Value, float] | None:
    """Matches `Where(condition, 0, fill_value)` with `fill_value <= _ABSORBING_MASK_THRESHOLD`.

    Returns `condition`, without the broadcasts that only repeat it, and `fill_value`.
    """
    where = get_producer(mask, "Where")
    if where is None or get_scalar(where.inputs[1]) != 0:
        return None
    fill_value = get_scalar(where.inputs[2])
    if fill_value is None or fill_value > _ABSORBING_MASK_THRESHOLD:
        return None
    condition = where.inputs[0]
    while node := get_producer(condition, "And", "Expand"):
        if node.op_type == "And":
            operands = [value for value in node.inputs if not _is_all_true(value)]
        else:
            operands = [node.inputs[0]]
        if len(operands) != 1 or len(get_dimensions(operands[0])) != len(get_dimensions(condition)):
            break
        condition = operands[0]
    if condition is None or not get_dimensions(condition):
        return None
    return condition, fill_value


def needs_guard(match: Match) -> bool:
    """Returns whether `match.nan_guard` handles rows that a condition masks with -inf."""
    mask_match = _match_mask_condition(match.mask) if match.nan_guard and match.mask else None
    if mask_match is None:
        return False
    _, fill_value = mask_match
    return fill_value == -np.inf


def rewrite_match(match: Match, knob_value: str, *, drop_guard: bool = False) -> None:
    """Rebuilds the attention. With `drop_guard`, a per-row factor replaces the NaN guard."""
    editor = GraphEditor(match.value_matmul, match.score_matmul, match.softmax, match.nan_guard)
    queries, query_scale = _extract_scale(match.score_matmul.inputs[0])
    keys, key_scale = _extract_scale(match.score_matmul.inputs[1])
    mask = match.mask
    keep_guard = bool(match.nan_guard)
    row_factor = None
    if mask is None or _has_no_fully_masked_row(mask):
        keep_guard = False
        mask_array = get_constant_array(mask)
        if mask_array is None or not mask_array.any():
            mask = None
    elif mask_match := _match_mask_condition(mask):
        condition, fill_value = mask_match
        is_finite_mask = fill_value > -np.inf
        mask, row_factor = _get_or_create_mask(
            editor, condition, unmask_empty_rows=drop_guard or is_finite_mask
        )
        keep_guard &= row_factor is None
        if is_finite_mask:
            # A finite mask gives a fully masked row uniform weights. A zero query does the same.
            queries = editor("Mul", queries, row_factor)

    scale = np.float32(match.scale * query_scale * key_scale)
    scores = editor("Mul", editor("MatMul", queries, keys), scale)
    if mask is not None:
        scores = editor("Add", scores, mask)
    weights = editor("Softmax", scores, axis=-1)
    if keep_guard:
        weights = editor("Where", editor("IsNaN", weights), np.float32(0), weights)

    values = match.value_matmul.inputs[1]
    if not drop_guard:
        output = editor("MatMul", weights, values)
    elif get_dimensions(row_factor)[-2:-1] == (1,):
        # All queries share the factor. Applied to the values, it needs no separate kernel.
        output = editor("MatMul", weights, editor("Mul", values, row_factor))
    else:
        output = editor("Mul", editor("MatMul", weights, values), row_factor)
    editor.replace_output(output)


def _get_or_create_mask(
    editor: GraphEditor, condition: ir.Value, *, unmask_empty_rows: bool
) -> tuple[ir.Value, ir.Value | None]:
    """Returns an additive mask for `condition` and a row factor, both cached on `condition`.

    The mask uses -inf, which FP16 also represents. With `unmask_empty_rows`, rows in which every
    key is masked are unmasked, and the factor is 0 for exactly those rows. Otherwise it is None.
    """
    cache: dict[bool, tuple[ir.Value, ir.Value | None]] = condition.meta.setdefault("masks", {})
    if unmask_empty_rows not in cache:
        is_unmasked = condition
        row_factor = None
        if unmask_empty_rows:
            indicator = editor("Cast", condition, to=int(ir.DataType.FLOAT))
            if editor.opset >= 18:
                row_factor = editor("ReduceMax", indicator, [-1])
            else:
                row_factor = editor("ReduceMax", indicator, axes=[-1])
            is_unmasked = editor("Equal", indicator, row_factor)
        mask = editor("Where", is_unmasked, np.float32(0), np.float32(-np.inf))
        cache[unmask_empty_rows] = mask, row_factor
    return cache[unmask_empty_rows]
