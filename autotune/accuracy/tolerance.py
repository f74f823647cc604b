"""The default rule for a float output: its relative error, and its error over the noise."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autotune.accuracy.masks import find_masked
from autotune.accuracy.noise import Noise, estimate_noise
from autotune.accuracy.scale import OutputScale, expand_slices, fit_scale
from autotune.accuracy.statistics import compute_sums, sum_slices, upcast_array
from autotune.model.tensors import Array

# The limits of the error, in units of the rounding noise. The first two are for the RMS error of a
# request: its median over the requests, and its maximum.
MAX_MEDIAN_NOISE_RATIO = 4.0
MAX_REQUEST_NOISE_RATIO = 8.0
MAX_ELEMENT_NOISE_RATIO = 250.0
# The limit of the mean absolute error over the scale, however noisy the model is.
MAX_MEAN_ERROR = 0.05
# The limit of the relative error where the noise is unknown.
DEFAULT_TOLERANCE = 0.01

# The relative error of a field and of an element is divided by these, since a part is noisier.
_FIELD_ERROR_DIVISOR = 3
_ELEMENT_ERROR_DIVISOR = 20
# A field's whole error over its whole noise is divided by this, since few elements may decide both.
_UNWEIGHTED_RATIO_DIVISOR = 1.5
# The scale of an output that is zero everywhere.
_SCALE_OF_ZEROS = 1e-3
# No field's scale is below this share of the tensor's, or of 1 if that is less.
_MIN_FIELD_SCALE = 0.1
# Two scores are tied within this many times their noise, and within this share of their scale.
_TIE_NOISE_RATIO = 40
_MAX_TIE_MARGIN = 0.25


class Peak(NamedTuple):
    value: float
    flat_index: int


class OutputError(NamedTuple):
    """The noise ratios are 0 where the noise is unknown."""

    relative: float
    mean: float  # The mean absolute error over the scale, in the field where that is largest.
    rms_noise_ratio: float  # Each element is weighted by its own noise.
    # This shows an error where few elements hold all the noise, as after a wide Softmax. It varies
    # too much to be limited on one request.
    unweighted_noise_ratio: float
    element_noise_ratio: float
    flat_index: int  # Of the element with the largest error for its noise or scale.


@dataclass(frozen=True)
class Tolerance:
    """What the error of one output on one request is measured against."""

    output: OutputScale
    scale: float
    field_scales: Array
    field_counts: Array
    masked: Array | None
    integers: Array | None  # The elements that must be equal.
    noise: Noise | None


def fit_tolerance(output: OutputScale, reference: Array, deviation: Array | None) -> Tolerance:
    """`deviation` is each element's RMS change under simulated rounding, if that is known."""
    values = upcast_array(reference)
    masked = find_masked(values)
    slice_counts = np.full(len(output.field_of_slice), values.size / len(output.field_of_slice))
    if masked is not None:
        slice_counts -= sum_slices(output.axis, masked)
    counts = output.sum_fields(slice_counts).clip(1)

    magnitudes = output.compute_field_rms(
        values if masked is None else np.where(masked, 0, values), counts
    )
    field_scales = output.variation * np.maximum(magnitudes, output.magnitude)
    scale = float(np.sqrt(np.average(field_scales**2, weights=counts))) or _SCALE_OF_ZEROS
    min_field_scale = scale if output.axis is None else _MIN_FIELD_SCALE * min(scale, 1)
    noise = None
    if deviation is not None:
        noise = estimate_noise(output, reference, deviation, masked, counts, scale)
    integers = _find_integers(output, values, masked)
    return Tolerance(
        output, scale, field_scales.clip(min_field_scale), counts, masked, integers, noise
    )


def _find_integers(output: OutputScale, values: Array, masked: Array | None) -> Array | None:
    in_slices = None
    for axis, is_integer in output.integer_slices.items():
        if axis is None or values.shape[axis : axis + 1] == is_integer.shape:
            expanded = expand_slices(is_integer, axis, values.ndim)
            in_slices = expanded if in_slices is None else in_slices | expanded
    if in_slices is None:
        return None
    integers = in_slices & (values == np.rint(values))
    return np.asarray(integers if masked is None else integers & ~masked)


def compute_tie_margins(scores: Array, deviation: Array | None) -> Array:
    """Returns how far from each of `scores` another may be for rounding to swap the two."""
    if deviation is None or not scores.size:  # Integer scores tie only if they are equal.
        return np.zeros(scores.shape, np.float32)
    output = fit_scale([compute_sums(scores, deviation, by_axis=False)])
    bounds = fit_tolerance(output, scores, deviation)
    assert bounds.noise is not None
    sizes = np.fmax(output.variation * np.abs(upcast_array(scores)), bounds.scale)
    margins = np.minimum(_TIE_NOISE_RATIO * bounds.noise.elements, _MAX_TIE_MARGIN * sizes)
    return np.asarray(np.nan_to_num(margins, posinf=0).reshape(scores.shape))


def measure_error(
    actual: Array, expected: Array, tolerance: Tolerance, noise_factor: float = 1
) -> OutputError:
    """Both arrays have one shape, and NaN and infinity in the same elements.

    `noise_factor` is the ratio of the engine's rounding error to that of FP16.
    """
    actual, expected = upcast_array(actual), upcast_array(expected)
    output, counts, noise = tolerance.output, tolerance.field_counts, tolerance.noise
    with np.errstate(over="ignore", invalid="ignore"):
        error = np.abs(difference := actual - expected, out=difference)
    masked_peak = Peak(0, 0)
    if tolerance.masked is not None:
        masked_peak = measure_masked_error(actual, expected, tolerance.masked)
        error[tolerance.masked] = 0

    field_errors = output.compute_field_rms(error, counts)
    whole_error = np.sqrt(np.average(field_errors**2, weights=counts)) / tolerance.scale
    field_error = (field_errors / tolerance.field_scales).max() / _FIELD_ERROR_DIVISOR
    mean_errors = output.sum_fields(sum_slices(output.axis, error)) / counts
    mean_error = max(float((mean_errors / tolerance.field_scales).max()), masked_peak.value)

    rms_ratio, unweighted_ratio, peak_ratio = 0.0, 0.0, Peak(0, 0)
    if noise is None:
        element_peak = _measure_element_error(error, expected, tolerance)
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            ratios = np.divide(error, noise.elements, out=error)
        if tolerance.masked is not None:
            ratios[tolerance.masked] = 0
        rms_ratios = output.compute_field_rms(ratios, counts) / noise.expected_ratios
        rms_ratio = float(rms_ratios.max()) / noise_factor
        unweighted_ratio = float((field_errors / noise.levels).max())
        unweighted_ratio /= _UNWEIGHTED_RATIO_DIVISOR * noise_factor
        peak_ratio = _find_peak(ratios, noise_factor)
        element_peak = Peak(0, peak_ratio.flat_index)
        if peak_ratio.value >= MAX_ELEMENT_NOISE_RATIO:
            # Only the elements that rounding cannot explain count towards the relative error.
            is_outlier = ratios >= MAX_ELEMENT_NOISE_RATIO * noise_factor
            with np.errstate(over="ignore", invalid="ignore"):
                error = np.where(is_outlier, ratios * noise.elements, 0)
            element_peak = _measure_element_error(error, expected, tolerance)

    relative = max(float(whole_error), float(field_error), element_peak.value, masked_peak.value)
    peak = masked_peak if masked_peak.value == relative else element_peak
    return OutputError(
        relative, mean_error, rms_ratio, unweighted_ratio, peak_ratio.value, peak.flat_index
    )


def measure_masked_error(actual: Array, expected: Array, masked: Array) -> Peak:
    """Returns the largest error of a finite marker, relative to that marker."""
    with np.errstate(all="ignore"):
        ratios = np.abs(actual / expected - 1)
    return _find_peak(np.where(masked & np.isfinite(expected), ratios, 0))


def _measure_element_error(error: Array, expected: Array, tolerance: Tolerance) -> Peak:
    variation, scales = (
        tolerance.output.expand_fields(values, error.ndim).astype(error.dtype)
        for values in (tolerance.output.variation, tolerance.field_scales)
    )
    sizes = np.abs(expected)
    sizes *= variation
    np.fmax(sizes, scales.clip(np.finfo(error.dtype).tiny), out=sizes)
    with np.errstate(over="ignore"):
        return _find_peak(np.divide(error, sizes, out=sizes), _ELEMENT_ERROR_DIVISOR)


def _find_peak(values: Array, divisor: float = 1) -> Peak:
    index = int(values.argmax())
    return Peak(float(values.flat[index]) / divisor, index)
