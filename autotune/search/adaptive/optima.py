"""Predicts the best routes from the posterior and the failure model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from autotune.search.adaptive.encoding import Mask
from autotune.search.adaptive.failure_model import FailureModel
from autotune.search.adaptive.posterior import Posterior

# The minimum expected gain in log(score) for which a setting is included in a route.
MIN_SETTING_GAIN = 0.002
_MAX_FAILURE_PROBABILITY = 0.25


class PredictedOptima(NamedTuple):
    pruned: Mask  # Only the settings that probably help.
    unpruned: Mask  # Also those with an expected gain, such as all possible causes of one gain.


def predict_optima(posterior: Posterior, failure_model: FailureModel) -> PredictedOptima:
    passing_masks = posterior.observations.masks[posterior.observations.passed]
    if not len(passing_masks):
        return PredictedOptima(
            posterior.encoder.make_empty_mask(), posterior.encoder.make_empty_mask()
        )
    start_mask = passing_masks[np.argmin(posterior.predict_log_scores(passing_masks))]
    unpruned = _optimize_route(posterior, failure_model, start_mask)
    return PredictedOptima(_prune_route(posterior, failure_model, unpruned), unpruned)


def _optimize_route(posterior: Posterior, failure_model: FailureModel, mask: Mask) -> Mask:
    """Returns the local optimum that greedy descent reaches from `mask`."""
    knob_indices = posterior.encoder.knob_indices
    for _ in range(2 * len(mask)):
        penalty = np.where(mask, -MIN_SETTING_GAIN, MIN_SETTING_GAIN)
        change = posterior.estimate_toggle_effects(mask).mean + penalty
        displaced_change = np.bincount(knob_indices, change * mask)[knob_indices]
        change += displaced_change * ~mask
        # Most settings without an effect have no interactions, so they can be removed together.
        is_neutral = mask & (np.abs(change + MIN_SETTING_GAIN) < MIN_SETTING_GAIN / 2)
        if is_neutral.sum() > 1 and _is_safe(failure_model, reduced_mask := mask & ~is_neutral):
            log_score, reduced_log_score = posterior.predict_log_scores(
                np.array([mask, reduced_mask])
            )
            if reduced_log_score - log_score < MIN_SETTING_GAIN * is_neutral.sum() / 2:
                mask = reduced_mask
                continue
        improving_indices = np.argsort(change)[: np.sum(change < -1e-9)]
        neighbor = _find_safe_neighbor(posterior, failure_model, mask, improving_indices)
        if neighbor is None:
            break
        mask = neighbor
    return mask


def _prune_route(posterior: Posterior, failure_model: FailureModel, mask: Mask) -> Mask:
    """Returns `mask` without the settings that probably have no effect and are safe to remove."""
    while True:
        effect_probability = np.where(mask, posterior.estimate_toggle_effects(mask).probability, 1)
        removable_indices = np.argsort(effect_probability)[: np.sum(effect_probability < 0.5)]
        neighbor = _find_safe_neighbor(posterior, failure_model, mask, removable_indices)
        if neighbor is None:
            return mask
        mask = neighbor


def _find_safe_neighbor(
    posterior: Posterior, failure_model: FailureModel, mask: Mask, setting_indices: Iterable[int]
) -> Mask | None:
    """Toggles each of `setting_indices` separately, and returns the first safe mask or None."""
    for setting_index in setting_indices:
        neighbor = posterior.encoder.toggle_setting(mask, setting_index)
        if _is_safe(failure_model, neighbor):
            return neighbor
    return None


def _is_safe(failure_model: FailureModel, mask: Mask) -> bool:
    return failure_model.predict_failure_probability(mask) < _MAX_FAILURE_PROBABILITY
