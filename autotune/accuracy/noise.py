"""Estimates each element's rounding noise from a few runs with simulated rounding."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from autotune.accuracy.scale import OutputScale
from autotune.accuracy.statistics import count_mantissa_bits, upcast_array
from autotune.model.tensors import Array

# Kernels approximate Sigmoid and Tanh, so no noise is below this share of the scale, or of 1.
_MIN_NOISE = 1e-4
# The RMS relative error of rounding a number to FP16.
_FP16_NOISE = 2.0**-12
# Noise is averaged along the axes of at least this length.
_MIN_AXIS_LENGTH = 4
_MIN_EXPECTED_RATIO = 0.2


class Noise(NamedTuple):
    elements: Array  # An upper estimate of each element's RMS error.
    levels: Array  # The RMS error of each field.
    # By field: the RMS of error over `elements` that rounding gives. At most 1.
    expected_ratios: Array


def estimate_noise(
    output: OutputScale,
    reference: Array,
    deviation: Array,
    masked: Array | None,
    field_counts: Array,
    scale: float,
) -> Noise:
    """`deviation` is the RMS change of each element of `reference` under simulated rounding."""
    values, minimum = upcast_array(reference), _MIN_NOISE * min(scale, 1)
    relative_rounding = max(_FP16_NOISE, 2.0 ** -(count_mantissa_bits(reference) + 2))
    observed = np.fmax(deviation, relative_rounding * np.abs(values))
    np.fmax(observed, minimum, out=observed)
    unmasked = observed if masked is None else np.where(masked, 0, observed)

    own_levels = output.compute_field_rms(unmasked, field_counts).clip(minimum)
    # A request whose few runs happened to differ little has the noise of a typical one.
    levels = np.maximum(own_levels, output.noise)
    level = output.expand_fields(levels, values.ndim).astype(values.dtype)
    elements = np.fmax(_propagate_noise(unmasked, level), observed)
    ratios = output.compute_field_rms(unmasked / elements, field_counts) * levels / own_levels
    return Noise(elements, levels, ratios.clip(_MIN_EXPECTED_RATIO, 1))


def _propagate_noise(deviation: Array, level: Array) -> Array:
    """Returns `level`, raised for each element to the RMS `deviation` of its noisiest line.

    A line is the set of elements that differ in one index, such as one token's features.
    """
    squares = np.square(deviation / level)
    factors = np.ones_like(squares)
    for axis, size in enumerate(squares.shape):
        if size >= _MIN_AXIS_LENGTH:
            np.maximum(factors, squares.mean(axis, keepdims=True), out=factors)
    return np.asarray(np.multiply(np.sqrt(factors, out=factors), level, out=factors))
