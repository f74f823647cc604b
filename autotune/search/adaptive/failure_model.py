"""Predicts route failures from settings: a noisy-OR model, solved by belief propagation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.search.adaptive.encoding import FloatArray, IndexArray, Mask, RouteEncoder
from autotune.search.adaptive.observations import EncodedTrial

# The probability of a failure that is caused by no single setting and no pair.
_LEAK_PROBABILITY = 0.002
_PROPAGATION_ITERATIONS = 12


class NoisyOrModel:
    """One failure mode. Its causes are changes from `reference_mask`, singly or in pairs.

    A passing route clears every cause that it contains. A failing route contains at least one.
    """

    def __init__(
        self,
        reference_mask: Mask,
        passing_masks: list[Mask],
        failing_masks: list[Mask],
        prior: FloatArray,
    ) -> None:
        self._reference_mask = reference_mask
        setting_count = len(reference_mask)
        passes = (np.array([reference_mask, *passing_masks]) ^ reference_mask).astype(np.float32)
        is_cleared = np.asarray(passes.any(axis=0))
        failures = np.array(failing_masks, bool).reshape(-1, setting_count) ^ reference_mask
        self._setting_probability: FloatArray = np.where(is_cleared, 0, prior)
        self._failures = failures[(failures @ passes.T).max(axis=1) < failures.sum(axis=1)]
        self._leak_probability: FloatArray = np.zeros(len(self._failures))
        self._pairs: IndexArray = np.zeros((2, 0), np.intp)
        self._pair_probability: FloatArray = np.zeros(0)
        if len(self._failures):
            self._infer_causes(passes, is_cleared, prior)

    def _infer_causes(
        self, passes: NDArray[np.float32], is_cleared: Mask, prior: FloatArray
    ) -> None:
        setting_count = len(prior)
        failures = self._failures
        failure_matrix = failures.astype(np.float32)
        suspect_pairs = (failure_matrix.T @ failure_matrix > 0) & (passes.T @ passes == 0)
        self._pairs = np.array(
            np.nonzero(np.triu(suspect_pairs & is_cleared & is_cleared[:, None]))
        )
        first, second = self._pairs
        incidence = np.hstack(
            [
                failures & ~is_cleared,
                failures[:, first] & failures[:, second],
                np.eye(len(failures), dtype=bool),
            ]
        )
        pair_prior = prior[first] * prior[second] * min(1, 0.5 / prior.sum() ** 2)
        priors = np.concatenate([prior, pair_prior, np.full(len(failures), _LEAK_PROBABILITY)])
        probability = _propagate_beliefs(incidence, priors)
        setting_probability, self._pair_probability, self._leak_probability = np.split(
            probability, [setting_count, setting_count + len(first)]
        )
        # Scale the prior of untested settings by the failure rate of the tested ones.
        is_suspect = failures.any(axis=0) & ~is_cleared
        prior_scale = (setting_probability[is_suspect].sum() + 2) / (
            prior[is_suspect | is_cleared].sum() + 2
        )
        self._setting_probability = np.where(
            is_suspect,
            setting_probability,
            np.minimum(self._setting_probability * prior_scale, 0.5),
        )

    def predict_failure_probability(self, mask: Mask) -> float:
        changes = mask ^ self._reference_mask
        cause_probabilities = (
            self._setting_probability[changes],
            self._pair_probability[changes[self._pairs].all(axis=0)],
            self._leak_probability[~(self._failures & ~changes).any(axis=1)],
        )
        return float(1 - np.prod(1 - np.concatenate(cause_probabilities)))

    def predict_toggle_failures(self, base_mask: Mask) -> FloatArray:
        """Returns, per setting, the probability that toggling it in `base_mask` adds a cause."""
        changes = base_mask ^ self._reference_mask
        pass_probability = 1 - self._setting_probability
        for toggled, partner in (self._pairs, self._pairs[::-1]):
            np.multiply.at(pass_probability, toggled, 1 - self._pair_probability * changes[partner])
        missing = self._failures & ~changes
        is_one_missing = missing.sum(axis=1) == 1
        np.multiply.at(
            pass_probability,
            missing[is_one_missing].argmax(axis=1),
            1 - self._leak_probability[is_one_missing],
        )
        return np.where(changes, 0, 1 - pass_probability)


def _propagate_beliefs(incidence: Mask, prior: FloatArray) -> FloatArray:
    """Returns the posterior probability of each cause.

    `incidence` is failures × causes. Each failure has at least one active cause.
    """
    failure_indices, cause_indices = np.nonzero(incidence)
    prior_log_odds = np.log(prior / (1 - prior))
    messages = np.zeros(len(cause_indices))
    for _ in range(_PROPAGATION_ITERATIONS):
        cause_log_odds = prior_log_odds + np.bincount(cause_indices, messages, len(prior))
        log_odds = cause_log_odds[cause_indices] - messages
        log_inactive = -np.logaddexp(0, log_odds)
        log_others_inactive = (
            np.bincount(failure_indices, log_inactive)[failure_indices] - log_inactive
        )
        messages = (messages - np.log(1e-9 - np.expm1(np.minimum(log_others_inactive, 0)))) / 2
    probability: FloatArray = np.exp(
        -np.logaddexp(0, -prior_log_odds - np.bincount(cause_indices, messages, len(prior)))
    )
    return probability


class FailureModel:
    """Two failure modes: an error gives no score; a rejection is inaccurate or over a limit."""

    def __init__(self, encoder: RouteEncoder, trials: Sequence[EncodedTrial]) -> None:
        # Changes are relative to the first passing route, since the default itself may fail.
        reference_mask = next(
            (trial.mask for trial in trials if trial.passed), encoder.make_empty_mask()
        )
        prior = np.full(len(encoder), min(0.03, 0.12 / len(encoder) ** 0.5))
        self.error_model = NoisyOrModel(
            reference_mask,
            [trial.mask for trial in trials if trial.has_score or trial.passed],
            [trial.mask for trial in trials if not (trial.has_score or trial.passed)],
            prior,
        )
        self.rejection_model = NoisyOrModel(
            reference_mask,
            [trial.mask for trial in trials if trial.passed],
            [trial.mask for trial in trials if trial.has_score and not trial.passed],
            np.where(encoder.lossy_mask, 0.2, prior),
        )

    def predict_failure_probability(self, mask: Mask) -> float:
        error_probability = self.error_model.predict_failure_probability(mask)
        rejection_probability = self.rejection_model.predict_failure_probability(mask)
        return 1 - (1 - error_probability) * (1 - rejection_probability)
