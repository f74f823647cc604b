"""Finds the nodes whose values would overflow or underflow in FP16."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from autotune.model.precision import masks
from autotune.model.precision.operators import (
    DATA_MOVEMENT_OPS,
    get_op_type,
    is_fp32,
    parse_op_types,
)
from autotune.model.precision.ranges import ValueRange
from autotune.model.precision.traversal import (
    filter_fp32_inputs,
    find_downstream_values,
    find_post_dominated_values,
    find_upstream_values,
    get_constant_array,
    iter_fp32_inputs,
)

FP16_MAX = 65504.0
FP16_MIN_NORMAL = 2.0**-14
_FP16_MIN_SUBNORMAL = 2.0**-24
# Production requests may produce values this many times larger than the observed maximum.
OVERFLOW_SAFETY_FACTOR = 4

_THRESHOLD_OPS = parse_op_types("Clip Greater GreaterOrEqual Less LessOrEqual")
_SATURATING_OPS = parse_op_types("Erf HardSigmoid Sigmoid Tanh")
_ADDITIVE_OPS = parse_op_types("Add Clip Concat Max Min Pad Sub Sum Where")
_NONZERO_AT_ZERO_OPS = parse_op_types("Cos Exp HardSigmoid Sigmoid Softmax Softplus")
_LINEAR_OPS = DATA_MOVEMENT_OPS | parse_op_types("Mul Neg Relu")
_AMPLIFYING_OPS = parse_op_types("CumSum Exp Pow ReduceL1 ReduceProd ReduceSum ReduceSumSquare")
_OPS_WITH_BIAS = parse_op_types("Conv ConvTranspose Gemm")
_QDQ_OPS = parse_op_types("DequantizeLinear QuantizeLinear")


class Fp16RangeAnalysis:
    """Predicts FP16 overflow and underflow from value ranges and graph structure."""

    def __init__(
        self,
        nodes: Sequence[ir.Node],
        value_ranges: Mapping[ir.Value, ValueRange],
        is_observed: bool,
    ) -> None:
        """`is_observed` is false if the model could not be run.

        In that case `value_ranges` covers only constants.
        """
        self._nodes, self._value_ranges = nodes, value_ranges
        sentinel_values = masks.find_sentinel_tensors(
            nodes, value_ranges, FP16_MAX / OVERFLOW_SAFETY_FACTOR
        )
        mask_only_values = masks.find_mask_only_tensors(nodes, value_ranges)
        # Tensors in which a finite sentinel becomes minus infinity.
        self.mask_values = {
            value
            for value in sentinel_values & mask_only_values
            if not self._can_overflow(value, self._get_range(value).maximum)
        }
        summed_masks = masks.find_summed_masks(nodes, value_ranges)
        self.mask_values -= summed_masks
        overflow_values = self._find_overflow_values() | sentinel_values | summed_masks
        if not is_observed:
            overflow_values |= self._find_potential_overflow_values()
        self._overflow_values = overflow_values - self.mask_values
        self._underflow_values = self._find_underflow_values() | self._find_small_divisors()

    def requires_fp32(self, node: ir.Node) -> bool:
        op_type = get_op_type(node)
        if op_type in _QDQ_OPS and (scale := get_constant_array(node.inputs[1])) is not None:
            if np.abs(scale).min(initial=1) < FP16_MIN_NORMAL:
                return True
        for index, value in iter_fp32_inputs(node):
            # A constant threshold that overflows to infinity has the same effect.
            is_threshold = op_type in _THRESHOLD_OPS and value.const_value is not None
            if value in self._overflow_values and not is_threshold:
                return True
            if value in self._underflow_values and (
                value.producer() or not self._absorbs_input(node, index)
            ):
                return True
        return any(
            value in self._overflow_values or value in self._underflow_values
            for value in node.outputs
        )

    def _get_range(self, value: ir.Value | None) -> ValueRange:
        """Returns the range of `value`: [-1, 1] if it was not observed, [0, 0] if it is None."""
        return (
            self._value_ranges.get(value, ValueRange(-1.0, 1.0)) if value else ValueRange(0.0, 0.0)
        )

    def _can_overflow(self, value: ir.Value, magnitude: float) -> bool:
        limit = FP16_MAX if value.const_value is not None else FP16_MAX / OVERFLOW_SAFETY_FACTOR
        return limit < magnitude < math.inf

    def _find_overflow_values(self) -> set[ir.Value]:
        def can_propagate_overflow(node: ir.Node, index: int) -> bool:
            """Example: x³ in a GELU reaches a Tanh, which also returns 1 for infinity."""
            if get_op_type(node) not in ("Add", "Mul") or not node.inputs[index].producer():  # type: ignore[union-attr]
                return False
            other_input = node.inputs[1 - index]
            if get_op_type(node) == "Add":
                return (
                    self._get_range(other_input).max_magnitude < FP16_MAX / OVERFLOW_SAFETY_FACTOR
                )
            return (
                get_constant_array(other_input) is not None
                and self._get_range(other_input).minimum > 1e-3
            )

        saturated_values = find_post_dominated_values(
            self._nodes,
            lambda node, _: get_op_type(node) in _SATURATING_OPS,
            can_propagate_overflow,
        )
        return {
            value
            for value, value_range in self._value_ranges.items()
            if is_fp32(value)
            and (
                self._can_overflow(value, value_range.maximum)
                or self._can_overflow(value, -value_range.minimum)
            )
            and not (
                value in saturated_values and get_op_type(value.producer()) in ("Add", "Mul", "Pow")
            )
        }

    def _find_potential_overflow_values(self) -> set[ir.Value]:
        """Returns the outputs of powers, squares and sums, and the values that they scale."""

        def can_amplify_input(node: ir.Node) -> bool:
            is_square = get_op_type(node) == "Mul" and node.inputs[0] is node.inputs[1]
            return is_square or get_op_type(node) in _AMPLIFYING_OPS

        def can_propagate_overflow(node: ir.Node, _: int) -> bool:
            return get_op_type(node) in _LINEAR_OPS | _ADDITIVE_OPS | {"ReduceMean"}

        seeds = (node.outputs[0] for node in self._nodes if can_amplify_input(node))
        return find_downstream_values(filter(is_fp32, seeds), can_propagate_overflow)

    def _is_subnormal(self, value: ir.Value) -> bool:
        return 0 < self._get_range(value).max_magnitude < FP16_MIN_NORMAL

    def _absorbs_input(self, node: ir.Node, index: int) -> bool:
        """Returns whether a subnormal input at `index` is lost in the rounding of the output."""
        op_type = get_op_type(node)
        is_bias = (op_type in _OPS_WITH_BIAS or op_type.endswith("Normalization")) and index >= 2
        is_additive = is_bias or op_type in _ADDITIVE_OPS or op_type in _NONZERO_AT_ZERO_OPS
        return is_additive and not self._is_subnormal(node.outputs[0])

    def _find_underflow_values(self) -> set[ir.Value]:
        def can_propagate_underflow(node: ir.Node, _: int) -> bool:
            return (
                get_op_type(node) in _LINEAR_OPS
                and self._get_range(node.outputs[0]).max_magnitude < 2**-10
            )

        negligible_values = find_post_dominated_values(
            self._nodes, self._absorbs_input, can_propagate_underflow
        )
        return {
            value for value in self._value_ranges if is_fp32(value) and self._is_subnormal(value)
        } - negligible_values

    def _find_small_divisors(self) -> set[ir.Value]:
        """Returns the divisors that are subnormal in FP16, or whose epsilon underflows to 0."""

        def is_divisor_input(node: ir.Node, index: int) -> bool:
            if (get_op_type(node), index) == ("Pow", 0):
                return self._get_range(node.inputs[1]).maximum < 0
            return (get_op_type(node), index) in (("Div", 1), ("Log", 0), ("Reciprocal", 0))

        def can_propagate_divisor(node: ir.Node, index: int) -> bool:
            return get_op_type(node) in DATA_MOVEMENT_OPS or (
                get_op_type(node) in ("Pow", "Sqrt") and index == 0
            )

        def is_guarded(value: ir.Value) -> bool:
            node = value.producer()
            if node is None or get_op_type(node) not in ("Add", "Clip", "Max"):
                return False
            return any(
                0 < self._get_range(value).max_magnitude < _FP16_MIN_SUBNORMAL
                for _, value in iter_fp32_inputs(node)
            )

        divisors = find_upstream_values(
            filter_fp32_inputs(self._nodes, is_divisor_input), can_propagate_divisor
        )
        guarded_divisors = (
            find_downstream_values(filter(is_guarded, divisors), can_propagate_divisor) & divisors
        )
        return guarded_divisors | {
            value for value in divisors if 0 < self._get_range(value).minimum < FP16_MIN_NORMAL
        }
