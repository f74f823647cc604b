"""Converts trials to the linear observations to which the effect model is fitted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotune.errors import Status
from autotune.search.adaptive.encoding import FloatArray, Mask, RouteEncoder
from autotune.space.outcome import Outcome

# Identical engines differ by exactly zero. A small nonzero noise keeps the fit well conditioned.
_IDENTICAL_ENGINE_NOISE = 2e-4
# Effects are additive only locally. A route further than _ADDITIVE_RADIUS from the best in
# log(score), such as one in another precision, gets _NOISE_PER_DISTANCE per further unit.
_ADDITIVE_RADIUS = 0.5
_NOISE_PER_DISTANCE = 0.1


class EncodedTrial(NamedTuple):
    mask: Mask
    outcome: Outcome

    @property
    def passed(self) -> bool:
        return self.outcome.status is Status.OK

    @property
    def has_score(self) -> bool:
        return self.outcome.score is not None and 0 < self.outcome.score < math.inf


class Observations:
    """One observation for each trial that has a score, whether or not it passed.

    A trial with the engine and runtime settings of an earlier trial is not an independent
    measurement. It is the observation that the difference between the two is zero.
    """

    def __init__(self, encoder: RouteEncoder, trials: Sequence[EncodedTrial]) -> None:
        trials = [trial for trial in trials if trial.has_score]
        trial_count = len(trials)
        self.masks: Mask = np.array([trial.mask for trial in trials], bool).reshape(
            trial_count, len(encoder)
        )
        self.passed: Mask = np.array([trial.passed for trial in trials], bool)
        first_index_by_key: dict[object, int] = {}
        original_indices = []
        for index, (mask, outcome) in enumerate(trials):
            key = (outcome.engine or index, mask[encoder.runtime_mask].tobytes())
            original_indices.append(first_index_by_key.setdefault(key, index))
        # For each trial, the first trial with the same engine and runtime settings.
        self._original_indices = np.array(original_indices, np.intp)
        self.is_independent: Mask = self._original_indices == np.arange(trial_count)
        # The settings that have been observed to leave an engine unchanged.
        self.no_op_settings: Mask = (self.masks ^ self.masks[self._original_indices]).any(axis=0)

        log_scores = np.log([trial.outcome.score or 1 for trial in trials])[self._original_indices]
        eligible_log_scores = log_scores[self.passed] if self.passed.any() else log_scores
        self.log_ratios: FloatArray = log_scores - (eligible_log_scores.min() if trial_count else 0)
        self.targets: FloatArray = np.where(self.is_independent, self.log_ratios, 0)
        distance_noise = _NOISE_PER_DISTANCE * np.maximum(self.log_ratios - _ADDITIVE_RADIUS, 0)
        self.known_variance: FloatArray = (
            np.square([trial.outcome.noise for trial in trials]) + distance_noise**2
        )

    def build_design_matrix(self, indicators: Mask) -> FloatArray:
        """Returns the design matrix (terms × observations) for `indicators` (terms × trials)."""
        matrix = indicators.astype(float)
        duplicate_indices = np.flatnonzero(~self.is_independent)
        matrix[:, duplicate_indices] -= matrix[:, self._original_indices[duplicate_indices]]
        return matrix

    def compute_weights(self, noise: float) -> FloatArray:
        """Returns inverse variances, with `noise` added in quadrature to each reported error."""
        return 1 / np.where(
            self.is_independent, self.known_variance + noise**2, _IDENTICAL_ENGINE_NOISE**2
        )
