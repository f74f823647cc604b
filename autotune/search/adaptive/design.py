"""Group-test design: selects the settings to test together in the next route."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autotune.search.adaptive.encoding import FloatArray, Mask
from autotune.search.adaptive.failure_model import FailureModel
from autotune.search.adaptive.optima import MIN_SETTING_GAIN
from autotune.search.adaptive.posterior import Posterior

# Limits on the expected unknown effects and failure causes in one route, so that its outcome can
# still be attributed to settings.
_MAX_UNKNOWN_EFFECTS = 1.3
_MAX_EXPECTED_ERRORS = 0.6
_MAX_EXPECTED_REJECTIONS = 1.5
# The minimum expected gain in log(score) for which a test is proposed.
_MIN_TEST_GAIN = 0.002
# Showing that a setting of the base route is unnecessary counts as this much gain.
_PRUNING_GAIN = 0.02
_MAX_SETTING_FRACTION = 0.2  # Of all the settings, in one route.
_HIGH_PROBABILITY = 0.9
_MIN_OBSERVATIONS = 3
_GROUP_SAMPLE_COUNT = 12
_PRIORITY_EXPONENT = 2
_PENDING_DISCOUNT = 0.5


class GroupTestDesign:
    """Varies `base_mask`, so that tests also detect gains that depend on its settings."""

    def __init__(
        self,
        posterior: Posterior,
        failure_model: FailureModel,
        base_mask: Mask,
        pending_masks: Mask,
    ) -> None:
        self._encoder = posterior.encoder
        self._failure_model = failure_model
        self._base_mask = base_mask
        self._proposed_masks = np.vstack([posterior.observations.masks, pending_masks])
        probability, mean, magnitude = posterior.estimate_toggle_effects_with_priors(base_mask)
        error_probability = failure_model.error_model.predict_toggle_failures(base_mask)
        rejection_probability = failure_model.rejection_model.predict_toggle_failures(base_mask)

        knob_indices = self._encoder.knob_indices
        displaced_effect = np.bincount(knob_indices, mean * base_mask)[knob_indices] * ~base_mask
        gain = np.where(
            probability < _HIGH_PROBABILITY,
            (magnitude - mean) / 2 + base_mask * _PRUNING_GAIN * (1 - probability),
            np.maximum(-mean - displaced_effect - MIN_SETTING_GAIN, 0),
        )
        pass_probability = (1 - error_probability) * (1 - rejection_probability)
        self._expected_gain = gain * pass_probability * (pass_probability > 1 - _HIGH_PROBABILITY)
        self._expected_gain *= _PENDING_DISCOUNT ** (pending_masks ^ base_mask).sum(axis=0)
        uncertainty = probability * (1 - probability)
        self._cost = (
            uncertainty / _MAX_UNKNOWN_EFFECTS
            + error_probability / _MAX_EXPECTED_ERRORS
            + rejection_probability / _MAX_EXPECTED_REJECTIONS
            + 1e-6
        )

    def generate_group_tests(
        self, eligible_mask: Mask, start_mask: Mask, rng: np.random.Generator
    ) -> Iterator[Mask]:
        """Yields variations of `start_mask` in the settings of `eligible_mask`.

        Yields nothing if the expected gain of a test is below _MIN_TEST_GAIN.
        """
        expected_gain = self._expected_gain * eligible_mask
        expected_gain[expected_gain < _MIN_TEST_GAIN / 4 / len(expected_gain)] = 0
        if not expected_gain.any():
            return
        rates = self._compute_inclusion_rates(expected_gain)
        if rates @ expected_gain < _MIN_TEST_GAIN:
            return
        for _ in range(_GROUP_SAMPLE_COUNT):
            mask = start_mask
            for setting_index in rng.permutation(self._sample_group(rates, rng)):
                mask = self._encoder.toggle_setting(mask, setting_index)
            if self._failure_model.predict_failure_probability(mask) < _HIGH_PROBABILITY:
                yield mask
        for setting_index in np.argsort(-expected_gain)[: np.sum(expected_gain >= _MIN_TEST_GAIN)]:
            yield self._encoder.toggle_setting(start_mask, setting_index)

    def generate_single_setting_tests(self, eligible_mask: Mask) -> Iterator[Mask]:
        """Yields one test per rarely observed setting, whose gain a slowdown may have masked."""
        is_rarely_observed = self._proposed_masks.sum(axis=0) < _MIN_OBSERVATIONS
        needs_test = (
            eligible_mask & ~self._base_mask & (is_rarely_observed | self._encoder.is_small_space)
        )
        for setting_index in np.flatnonzero(needs_test).tolist():
            mask = self._encoder.toggle_setting(self._base_mask, setting_index)
            if self._failure_model.predict_failure_probability(mask) < _HIGH_PROBABILITY:
                yield mask

    def _compute_inclusion_rates(self, expected_gain: FloatArray) -> FloatArray:
        """Returns inclusion probabilities, which rise with gain per cost and are at most 0.5."""
        priority = (expected_gain / self._cost) ** _PRIORITY_EXPONENT
        scales = np.geomspace(1e-3 / priority.max(), 1 / priority[priority > 0].min(), 96)
        rates = np.minimum(scales[:, None] * priority, 0.5)
        max_group_size = max(32, len(expected_gain) * _MAX_SETTING_FRACTION)
        is_within_budget = (rates @ self._cost <= 1) & (rates.sum(axis=1) <= max_group_size)
        selected_rates: FloatArray = rates[max(is_within_budget.sum() - 1, 0)]
        return selected_rates

    def _sample_group(self, rates: FloatArray, rng: np.random.Generator) -> list[int]:
        """Returns setting indices drawn by systematic sampling with probabilities `rates`.

        Settings with identical histories are adjacent in the order, so a group separates them.
        """
        signature = rng.integers(1 << 40, size=len(self._proposed_masks)) @ self._proposed_masks
        order = np.lexsort((rng.random(len(rates)), signature))
        boundaries = np.floor(np.cumsum([rng.random(), *rates[order]]))
        return list(order[np.diff(boundaries) > 0])
