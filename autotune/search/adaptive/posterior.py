"""The posterior distribution of each setting's effect on log(score)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from autotune.search.adaptive.encoding import FloatArray, Mask, RouteEncoder
from autotune.search.adaptive.observations import Observations
from autotune.search.adaptive.sampler import TYPICAL_NOISE, GibbsSampler, Moments
from autotune.search.adaptive.terms import (
    CONSTANT,
    EFFECT_SCALES,
    MEDIUM,
    CandidateTerms,
    Term,
    TermKind,
    compute_interaction_prior,
    get_size_probabilities,
)

_GIBBS_SWEEP_COUNT = 6
_MEAN_EFFECT_MAGNITUDES = EFFECT_SCALES * np.sqrt(2 / np.pi)
# The expected number, in a whole space, of interactions between settings with no main effect.
_EXPECTED_PURE_INTERACTIONS = 0.3


class PosteriorSample(NamedTuple):
    """The coefficients and noise of one sampled model, which initialise the next fit."""

    terms: Mapping[Term, float]
    noise: float


NO_EFFECTS = PosteriorSample({CONSTANT: 0.0}, TYPICAL_NOISE)


def make_main_effects_sample(eligible_mask: Mask) -> PosteriorSample:
    main_effects = (
        Term(TermKind.MAIN_EFFECT, index, index, MEDIUM)
        for index in np.flatnonzero(eligible_mask).tolist()
    )
    return PosteriorSample(dict.fromkeys((CONSTANT, *main_effects), 0.0), TYPICAL_NOISE)


class Posterior:
    def __init__(
        self,
        encoder: RouteEncoder,
        observations: Observations,
        initial_sample: PosteriorSample,
        rng: np.random.Generator,
    ) -> None:
        self.encoder = encoder
        self.observations = observations
        self.terms = CandidateTerms(encoder, observations, initial_sample.terms)
        initial_terms = self.terms.find_indices(list(initial_sample.terms))
        sampler = GibbsSampler(self.terms, observations, initial_terms, initial_sample.noise)
        sampler.run_sweep(rng)  # Burn-in: `initial_sample` does not reflect the newest trials.
        sweep_moments = [sampler.run_sweep(rng) for _ in range(_GIBBS_SWEEP_COUNT)]
        self.moments = Moments(*np.mean(sweep_moments, axis=0))
        coefficients: dict[Term, float] = {}
        for index, coefficient in zip(sampler.active_terms, sampler.coefficients, strict=True):
            coefficients[self.terms[index]] = coefficients.get(self.terms[index], 0) + coefficient
        self.last_sample = PosteriorSample(coefficients, sampler.noise)
        self.log_posterior = sampler.compute_log_posterior()

    def predict_log_scores(self, masks: Mask) -> FloatArray:
        """Returns the expected log(score) of each of `masks`, up to a constant."""
        log_scores: FloatArray = self.moments.mean @ self.terms.compute_indicators(masks)
        return log_scores

    def estimate_toggle_effects(self, base_mask: Mask) -> Moments:
        """Returns, per setting, the effect of toggling it in `base_mask`, from observed terms."""
        terms = self.terms
        totals = np.zeros((3, len(base_mask)))
        is_pair = terms.kind != TermKind.MAIN_EFFECT
        first_index = terms.first_index * terms.is_setting_term
        for toggled, partner, is_counted in (
            (first_index, terms.second_index, True),
            (terms.second_index, first_index, is_pair),
        ):
            is_decisive = ~is_pair | (base_mask[partner] == (terms.kind == TermKind.BOTH))
            term_indices = np.flatnonzero(is_decisive & is_counted & terms.is_setting_term)
            for total, moment in zip(totals, self.moments, strict=True):
                total += np.bincount(toggled[term_indices], moment[term_indices], len(base_mask))
        return Moments(np.minimum(totals[0], 1), np.where(base_mask, -1, 1) * totals[1], totals[2])

    def estimate_toggle_effects_with_priors(self, base_mask: Mask) -> Moments:
        """Returns `estimate_toggle_effects` plus the priors of unobserved settings and pairs."""
        probability, mean, magnitude = self.estimate_toggle_effects(base_mask)
        masks = self.observations.masks.astype(np.float32)
        prior = self.terms.effect_probability
        is_observed = masks.any(axis=0)
        knob_indices = self.encoder.knob_indices
        never_combined = (masks.T @ masks == 0) & (knob_indices[:, None] != knob_indices)
        pure_interaction_prior = (
            min(0.1, 2 * _EXPECTED_PURE_INTERACTIONS / prior.sum() ** 2)
            * prior
            * (is_observed & (probability < 0.5))
        )
        partner_prior = np.where(
            base_mask, compute_interaction_prior(magnitude), pure_interaction_prior
        )
        interaction_prior = prior * (partner_prior @ never_combined) * ~base_mask
        main_effect_prior = prior * ~is_observed
        unobserved_magnitude = (
            main_effect_prior * (get_size_probabilities(self.encoder) @ _MEAN_EFFECT_MAGNITUDES)
            + interaction_prior * _MEAN_EFFECT_MAGNITUDES[MEDIUM]
        )
        return Moments(
            1 - (1 - probability) * (1 - main_effect_prior) * np.exp(-interaction_prior),
            mean,
            magnitude + unobserved_magnitude,
        )
