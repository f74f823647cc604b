"""The scale on which the errors of one float output are measured, pooled over requests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from autotune.accuracy.statistics import SliceSums, TensorSums, sum_slices
from autotune.model.tensors import Array

# Slices whose magnitudes differ by this factor, with none in between, hold different quantities.
_FIELD_GAP = 8
# A field of small values needs this share of the slices, and this many samples in each slice.
# Otherwise its values may be small by chance, as some logits always are.
_MIN_FIELD_SHARE = 1 / 16
_MIN_FIELD_SAMPLES = 4
# The scale is at most this many standard deviations, so that an offset cannot inflate it.
_MAX_DEVIATIONS = 4
_MIN_VARIATION_SAMPLES = 16
# Slices that vary by less than this share of their magnitude each have an offset of their own.
_OFFSET_VARIATION = 1 / 128
# Variation below this share of the magnitude is FP32 rounding of a constant.
_CONSTANT_VARIATION = 1e-6
# Slices hold integers if the odds of that by chance are below 2 to the power of minus this.
_MIN_INTEGER_BITS = 8


@dataclass(frozen=True)
class OutputScale:
    """A field is a set of slices along `axis` that hold one kind of quantity, such as scores.

    The last three arrays have one entry for each field.
    """

    axis: int | None  # None if the whole tensor is one field.
    field_of_slice: Array
    integer_slices: dict[int | None, Array]  # By axis: which slices hold only integers.
    magnitude: Array  # The RMS value, as a median over the requests.
    variation: Array  # The share of the magnitude that counts as scale, at most 1.
    noise: Array  # The RMS deviation under simulated rounding, as a median over the requests.

    def sum_fields(self, slice_values: Array) -> Array:
        return np.bincount(self.field_of_slice, slice_values)

    def compute_field_rms(self, array: Array, field_counts: Array) -> Array:
        squares = self.sum_fields(sum_slices(self.axis, array, array))
        return np.asarray(np.sqrt(squares / field_counts))

    def expand_fields(self, field_values: Array, ndim: int) -> Array:
        """Returns one value for each field as an array that broadcasts against the output."""
        return expand_slices(field_values[self.field_of_slice], self.axis, ndim)


def expand_slices(slice_values: Array, axis: int | None, ndim: int) -> Array:
    return slice_values.reshape([-1 if other == axis else 1 for other in range(ndim)])


def fit_scale(requests: Sequence[TensorSums]) -> OutputScale:
    """Returns the scale of an output, given the sums of its reference on each request."""
    pooled = {
        axis: reduce(add, (sums[axis] for sums in requests))
        for axis, first in requests[0].items()
        if all(axis in sums and len(sums[axis].count) == len(first.count) for sums in requests)
    }
    fields = {axis: _split_fields(sums) for axis, sums in pooled.items()}
    axis = max(fields, key=lambda axis: fields[axis][0])
    field_of_slice = fields[axis][1]

    def compute_median_rms(attribute: str) -> Array:
        mean_squares = [
            np.bincount(field_of_slice, getattr(sums[axis], attribute))
            / np.bincount(field_of_slice, sums[axis].count).clip(1)
            for sums in requests
        ]
        return np.asarray(np.median(np.sqrt(mean_squares), axis=0))

    variation = [
        _compute_variation(
            pooled[axis], field_of_slice == field, [*pooled.values()] if axis is None else []
        )
        for field in range(field_of_slice.max() + 1)
    ]
    integer_slices = {
        axis: is_integer
        for axis, sums in pooled.items()
        if (is_integer := sums.integer_bits >= _MIN_INTEGER_BITS + np.log2(len(sums.count))).any()
    }
    return OutputScale(
        axis,
        field_of_slice,
        integer_slices,
        compute_median_rms("squares"),
        np.array(variation),
        compute_median_rms("squared_noise"),
    )


def _split_fields(sums: SliceSums) -> tuple[float, Array]:
    """Returns the widest gap between two fields (0 with one field), and each slice's field."""
    magnitudes = np.sqrt(sums.squares / sums.count.clip(1))
    ascending = np.sort(magnitudes[magnitudes > 0])
    gaps = ascending[1:] / ascending[:-1]
    is_boundary = gaps >= _FIELD_GAP
    is_boundary[: int(np.ceil(_MIN_FIELD_SHARE * len(ascending))) - 1] = False
    is_boundary &= np.median(sums.count) >= _MIN_FIELD_SAMPLES
    field_of_slice = np.searchsorted(ascending[1:][is_boundary], magnitudes, side="right")
    return float(gaps[is_boundary].max(initial=0)), field_of_slice


def _compute_variation(sums: SliceSums, in_field: Array, other_axes: Sequence[SliceSums]) -> float:
    """Returns the share of a field's magnitude that remains when its offsets are limited."""
    count, total, squares = (part[in_field] for part in (sums.count, sums.total, sums.squares))

    def compute_deviation(slice_counts: Array, slice_totals: Array) -> float:
        """Returns the deviation from each slice's mean, over the magnitude. 1 if unknown."""
        if np.median(slice_counts) < _MIN_VARIATION_SAMPLES or not squares.any():
            return 1.0
        explained = np.sum(slice_totals**2 / slice_counts.clip(1)) / squares.sum()
        deviation = float(np.sqrt(max(1 - explained, 0)))
        return deviation if deviation > _CONSTANT_VARIATION else 1.0

    deviations = [compute_deviation(count.sum(keepdims=True), total.sum(keepdims=True))]
    for slices in ((count, total), *((other.count, other.total) for other in other_axes)):
        if (deviation := compute_deviation(*slices)) < _OFFSET_VARIATION:
            deviations.append(deviation)
    return min(_MAX_DEVIATIONS * min(deviations), 1.0)
