"""Finds the elements of a tensor that are markers, such as masked logits, and not quantities."""

from __future__ import annotations

import numpy as np

from autotune.model.tensors import Array

# A negative marker has at least this magnitude.
_MIN_NEGATIVE_MARKER = 32
# A positive marker has at least this value, and is the same wherever it occurs.
_MIN_POSITIVE_MARKER = 1e4
# No magnitude lies within this factor below the smallest marker.
_MIN_GAP = 4
# Beyond this gap, negative markers may differ from each other, as a sum of several masks does.
_WIDE_GAP = 64


def find_masked(values: Array) -> Array | None:
    """Returns which elements of `values` are markers or not finite, or None if none is."""
    low, high = values.min(initial=0), values.max(initial=0)
    if low > -_MIN_NEGATIVE_MARKER and high < _MIN_POSITIVE_MARKER:
        return None
    masked = ~np.isfinite(values)
    while (markers := _find_largest_markers(np.where(masked, 0, values), masked)) is not None:
        masked |= markers
    return masked if masked.any() else None


def _find_largest_markers(values: Array, masked: Array) -> Array | None:
    """Returns the elements above the highest gap in magnitude, if they are markers."""
    magnitudes = np.abs(values)
    threshold = float(magnitudes.max())
    while threshold >= _MIN_NEGATIVE_MARKER:
        is_large = magnitudes > threshold / _MIN_GAP
        smallest = float(magnitudes.min(where=is_large, initial=threshold))
        if smallest == threshold:
            break
        threshold = smallest
    else:
        return None
    if (is_large | masked).all():
        return None
    largest_other = float(magnitudes.max(where=~is_large, initial=0))
    low, high = float(values[is_large].min()), float(values[is_large].max())
    if low == high and low >= _MIN_POSITIVE_MARKER:
        return is_large
    # A mask that is added to scores varies only as much as the scores do.
    is_narrow = high - low <= max(_MIN_GAP * largest_other, -high / _MIN_GAP)
    return is_large if high < 0 and (is_narrow or -high > _WIDE_GAP * largest_other) else None
