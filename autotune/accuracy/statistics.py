"""Sums over the slices of a tensor, which the scale and the noise of an output derive from."""

from __future__ import annotations

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from autotune.accuracy.masks import find_masked
from autotune.model.tensors import Array

# A longer axis gets no statistics, since they would be as large as the tensor.
_MAX_SLICE_COUNT = 1 << 16


def upcast_array(array: Array) -> Array:
    """Returns `array` as FP32 or FP64, with at least one axis. FP32 is not copied."""
    return np.atleast_1d(array if array.dtype == np.float32 else array.astype(np.float64))


def count_mantissa_bits(array: Array) -> int:
    """Returns the number of stored mantissa bits of the float type of `array`."""
    return int(ml_dtypes.finfo(array.dtype).nmant)  # type: ignore[no-untyped-call]


def sum_slices(axis: int | None, *factors: Array) -> Array:
    """Returns the sum of the product of `factors` for each index of `axis`, or over all axes."""
    shape = factors[0].shape
    if axis is None:
        shape, axis = (1, *shape), 0
    flat_shape = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    subscripts = ",".join(["ijk"] * len(factors)) + "->j"
    operands = (factor.reshape(flat_shape) for factor in factors)
    return np.asarray(np.einsum(subscripts, *operands, dtype=np.float64))


@dataclass(frozen=True)
class SliceSums:
    """Each field has one entry for each index of an axis. Masked elements are left out."""

    count: Array
    total: Array
    squares: Array
    squared_noise: Array
    # How improbable it is that all values are integers by chance, in bits. -inf if one is not.
    integer_bits: Array

    def __add__(self, other: SliceSums) -> SliceSums:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return SliceSums(*(first + second for first, second in pairs))


# By axis. The key None holds the whole tensor as one slice.
type TensorSums = dict[int | None, SliceSums]


def compute_sums(reference: Array, deviation: Array | None, by_axis: bool = True) -> TensorSums:
    """`deviation` is each element's RMS change under simulated rounding, if that is known."""
    values, masked = upcast_array(reference), find_masked(upcast_array(reference))
    if masked is not None:
        values = np.where(masked, 0, values)
        deviation = None if deviation is None else np.where(masked, 0, deviation)
    is_integer = values == np.rint(values)
    integer_bits = None
    if is_integer.any():
        fraction_bits = _count_fraction_bits(values, reference)
        integer_bits = np.where(is_integer, fraction_bits, np.float32(-np.inf))
    axes = [axis for axis, size in enumerate(values.shape) if 1 < size <= _MAX_SLICE_COUNT]
    sums: TensorSums = {}
    for axis in (None, *(axes if by_axis else ())):
        total = sum_slices(axis, values)
        count = np.full_like(total, values.size // len(total))
        sums[axis] = SliceSums(
            count if masked is None else count - sum_slices(axis, masked),
            total,
            sum_slices(axis, values, values),
            0 * total if deviation is None else sum_slices(axis, deviation, deviation),
            total - np.inf if integer_bits is None else sum_slices(axis, integer_bits),
        )
    return sums


def _count_fraction_bits(values: Array, reference: Array) -> Array:
    """Returns how many bits each value has after the binary point. 0 and ±1 count for none."""
    _, exponents = np.frexp(values)
    fraction_bits = np.maximum(count_mantissa_bits(reference) + 1 - exponents, 0)
    return np.where(np.abs(values) > 1, fraction_bits, 0).astype(np.float32)
