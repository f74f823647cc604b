"""A collapsed Gibbs sampler for sparse linear regression with unknown noise.

The model has slots, each empty or holding one term with a Gaussian coefficient. A step empties one
slot and refills it from all terms at once, with the other coefficients integrated out. So an effect
moves freely among the settings of a group that no trial has separated.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from autotune.search.adaptive.encoding import FloatArray, IndexArray
from autotune.search.adaptive.observations import Observations
from autotune.search.adaptive.terms import CandidateTerms

TYPICAL_NOISE = 0.006
_NOISE_GRID = np.geomspace(0.001, 0.2, 48)
_MIN_EMPTY_SLOTS = 12


class Moments(NamedTuple):
    """Per term: the inclusion probability, and the coefficient's mean and expected magnitude."""

    probability: FloatArray
    mean: FloatArray
    magnitude: FloatArray


def _compute_noise_log_prior(noise: FloatArray | float) -> FloatArray:
    return np.asarray(-0.5 * (np.log(noise / TYPICAL_NOISE) / 0.6) ** 2)


class GibbsSampler:
    def __init__(
        self,
        terms: CandidateTerms,
        observations: Observations,
        active_indices: IndexArray,
        noise: float,
    ) -> None:
        self._observations = observations
        self._design_matrix = terms.build_design_matrix(observations)
        self._squared_design = self._design_matrix**2
        self._prior_precision = 1 / terms.variance
        self._log_prior = np.log(terms.prior) + 0.5 * np.log(self._prior_precision)
        self._expected_term_count = float(terms.prior.sum())
        # The constant term is first and is never removed. In a slot, index 0 means empty.
        self.active_terms = [int(term) for term in active_indices]
        self._set_noise(noise)

    def run_sweep(self, rng: np.random.Generator) -> Moments:
        """Resamples every slot and the noise. Returns moments averaged over each conditional."""
        totals = np.zeros((3, len(self._design_matrix)))
        empty_slot_count = _MIN_EMPTY_SLOTS + int(self._expected_term_count / 2)
        slots = rng.permutation([*self.active_terms[1:], *[0] * empty_slot_count])
        empty_weight = max(len(slots) - self._expected_term_count, _MIN_EMPTY_SLOTS / 2)
        empty_distribution = None  # Empty slots share one distribution until the model changes.
        for term, uniform_draw in zip(slots.tolist(), rng.random(len(slots)), strict=True):
            if term:
                active_index = self.active_terms.index(term)
                moments, cumulative = self._compute_slot_distribution(
                    *self._compute_leave_one_out(active_index), empty_weight
                )
            else:
                empty_distribution = empty_distribution or self._compute_slot_distribution(
                    self._residual_norms, self._residual_projections, empty_weight
                )
                moments, cumulative = empty_distribution
            totals += moments
            new_term = int(cumulative.searchsorted(uniform_draw)) % len(cumulative)
            if new_term != term:
                self._replace_term(term, new_term)
                empty_distribution = None
        self._sample_noise(rng)
        return Moments(*totals)

    def compute_log_posterior(self) -> float:
        """Returns the log posterior of the active terms and the noise, up to a constant."""
        active_indices = np.array(self.active_terms)
        weights = self._weights
        residual_sum = (
            weights @ self._observations.targets**2
            - self.coefficients @ self._projections[active_indices]
        )
        log_determinant = np.log(weights).sum() + np.linalg.slogdet(self._covariance)[1]
        return float(
            self._log_prior[active_indices].sum()
            + _compute_noise_log_prior(self.noise)
            + (log_determinant - residual_sum) / 2
        )

    def _compute_slot_distribution(
        self, residual_norms: FloatArray, residual_projections: FloatArray, empty_weight: float
    ) -> tuple[FloatArray, FloatArray]:
        """Returns one slot's moments and its cumulative distribution over the terms."""
        variance = 1 / (np.maximum(residual_norms, 0) + self._prior_precision)
        mean = residual_projections * variance
        log_weight = self._log_prior + 0.5 * (np.log(variance) + residual_projections * mean)
        max_log_weight = max(log_weight.max(), 0)
        moments = np.empty((3, len(mean)))
        probability = np.exp(np.maximum(log_weight - max_log_weight, -60), out=moments[0])
        probability /= probability.sum() + empty_weight * np.exp(-max_log_weight)
        np.multiply(probability, mean, out=moments[1])
        np.multiply(probability, np.sqrt(mean * mean + 2 / np.pi * variance), out=moments[2])
        return moments, probability.cumsum()

    def _compute_leave_one_out(self, active_index: int) -> tuple[FloatArray, FloatArray]:
        """Returns the residual norms and projections with one active term removed."""
        loading = self._loadings[active_index]
        scaled_loading = loading / self._covariance[active_index, active_index]
        return (
            self._residual_norms + loading * scaled_loading,
            self._residual_projections + self.coefficients[active_index] * scaled_loading,
        )

    def _replace_term(self, old_term: int, new_term: int) -> None:
        if old_term:
            active_index = self.active_terms.index(old_term)
            del self.active_terms[active_index], self._gram[active_index]
        if new_term:
            self.active_terms.append(new_term)
            self._gram.append(self._design_matrix @ (self._design_matrix[new_term] * self._weights))
        self._fit_coefficients()

    def _set_noise(self, noise: float) -> None:
        self.noise = noise
        self._weights = self._observations.compute_weights(noise)
        self._norms = self._squared_design @ self._weights
        self._projections = self._design_matrix @ (self._weights * self._observations.targets)
        self._gram = list(
            (self._design_matrix[self.active_terms] * self._weights) @ self._design_matrix.T
        )
        self._fit_coefficients()

    def _fit_coefficients(self) -> None:
        """Fits the active terms, and updates each term's residual norm and projection."""
        active_indices = np.array(self.active_terms)
        gram = np.array(self._gram)
        self._covariance = np.linalg.inv(
            gram[:, active_indices] + np.diag(self._prior_precision[active_indices])
        )
        self._loadings = self._covariance @ gram
        self.coefficients: FloatArray = self._covariance @ self._projections[active_indices]
        self._residual_norms = self._norms - np.einsum("ij,ij->j", gram, self._loadings)
        self._residual_projections = self._projections - self.coefficients @ gram

    def _sample_noise(self, rng: np.random.Generator) -> None:
        observations = self._observations
        active_indices = np.array(self.active_terms)
        # Refitting with the data and priors perturbed by their own noise samples the posterior.
        perturbation = self._design_matrix[active_indices] @ (
            rng.normal(size=len(self._weights)) * self._weights**0.5
        )
        perturbation += (
            rng.normal(size=len(active_indices)) * self._prior_precision[active_indices] ** 0.5
        )
        sampled_coefficients = self.coefficients + self._covariance @ perturbation
        residuals = (
            observations.targets - sampled_coefficients @ self._design_matrix[active_indices]
        )[observations.is_independent]
        variances = (
            _NOISE_GRID[:, None] ** 2 + observations.known_variance[observations.is_independent]
        )
        log_probabilities = (
            _compute_noise_log_prior(_NOISE_GRID)
            - (np.log(variances) + residuals**2 / variances).sum(1) / 2
        )
        # The Gumbel-max trick samples the categorical distribution over the grid.
        noise_index = np.argmax(log_probabilities + rng.gumbel(size=len(_NOISE_GRID)))
        self._set_noise(float(_NOISE_GRID[noise_index]))
