"""The candidate terms of the regression on log(score), and their prior probabilities."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from autotune.search.adaptive.encoding import FloatArray, IndexArray, Mask, RouteEncoder
from autotune.search.adaptive.observations import Observations

# The standard deviations of small, medium and large effects, and their prior probabilities.
EFFECT_SCALES = np.array([0.02, 0.1, 0.5])
SMALL, MEDIUM, LARGE = range(3)
_SIZE_PROBABILITIES = np.array([0.3, 0.6, 0.1])
_LOSSY_REWRITE_SIZE_PROBABILITIES = np.array([0.2, 0.4, 0.4])
# Interactions are considered for this many of the settings with the largest gains.
_MAX_INTERACTION_PARENTS = 12
_OUTLIER_PROBABILITY = 0.01


class TermKind(IntEnum):
    CONSTANT = 0
    MAIN_EFFECT = 1  # One setting: second_index equals first_index.
    BOTH = 2
    EITHER = 3  # One gain that either of two settings provides.
    OUTLIER = 4  # Observation first_index has a timing spike or an unmodelled interaction.


class Term(NamedTuple):
    kind: int
    first_index: int
    second_index: int
    size: int


CONSTANT = Term(TermKind.CONSTANT, 0, 0, LARGE)


def get_size_probabilities(encoder: RouteEncoder) -> FloatArray:
    """Returns the prior probability of each effect size (settings × sizes)."""
    return np.where(
        (encoder.rewrite_mask & encoder.lossy_mask)[:, None],
        _LOSSY_REWRITE_SIZE_PROBABILITIES,
        _SIZE_PROBABILITIES,
    )


def compute_interaction_prior(gain: FloatArray) -> FloatArray:
    """Returns the factor on a setting's prior for interacting with a setting that has `gain`."""
    return np.clip(0.25 * gain, 0.015, 0.3)


class CandidateTerms:
    """A term per observed setting and per observation, and pairs that involve `known_terms`."""

    def __init__(
        self, encoder: RouteEncoder, observations: Observations, known_terms: Mapping[Term, float]
    ) -> None:
        self._blocks: list[list[FloatArray]] = []
        self._add_terms(*CONSTANT, prior=1e-300)
        masks = observations.masks
        observed_indices = np.flatnonzero(masks.any(axis=0))

        # The fraction of settings with an effect differs between spaces, so estimate it too.
        main_effect_count = len(
            {term.first_index for term in known_terms if term.kind == TermKind.MAIN_EFFECT}
        )
        density = (main_effect_count + 6) / (encoder.prior[observed_indices].sum() + 6)
        self.effect_probability: FloatArray = np.minimum(encoder.prior * density, 0.7)
        main_effect_prior = self.effect_probability[:, None] * get_size_probabilities(encoder)
        self._add_terms(
            TermKind.MAIN_EFFECT,
            observed_indices[:, None],
            observed_indices[:, None],
            range(3),
            main_effect_prior[observed_indices],
        )
        self._add_terms(
            TermKind.OUTLIER,
            np.flatnonzero(observations.is_independent),
            0,
            MEDIUM,
            _OUTLIER_PROBABILITY,
        )
        self._add_pairs(encoder, masks, known_terms)

        *fields, self.prior = (np.concatenate(field) for field in zip(*self._blocks, strict=True))
        self.kind, self.first_index, self.second_index, self.size = (
            field.astype(np.intp) for field in fields
        )
        self.variance: FloatArray = EFFECT_SCALES[self.size] ** 2
        self.is_setting_term: Mask = (self.kind != TermKind.CONSTANT) & (
            self.kind != TermKind.OUTLIER
        )

    def _add_terms(
        self,
        kind: TermKind | int,
        first_index: ArrayLike,
        second_index: ArrayLike,
        size: ArrayLike,
        prior: ArrayLike,
    ) -> None:
        self._blocks.append(
            [
                field.ravel()
                for field in np.broadcast_arrays(kind, first_index, second_index, size, prior)
            ]
        )

    def _add_pairs(
        self, encoder: RouteEncoder, masks: Mask, known_terms: Mapping[Term, float]
    ) -> None:
        gain = np.zeros(len(encoder))
        has_effect = encoder.make_empty_mask()
        for (kind, first, second, _), coefficient in known_terms.items():
            if kind not in (TermKind.CONSTANT, TermKind.OUTLIER):
                has_effect[[first, second]] = True
                gain[[first, second]] += max(-coefficient, 0)
        parents = np.argsort(-gain, kind="stable")[:_MAX_INTERACTION_PARENTS]
        parents = parents[gain[parents] > 0.008]
        rank = np.full(len(encoder), _MAX_INTERACTION_PARENTS)
        rank[parents] = range(len(parents))

        active_indices = np.flatnonzero(has_effect)
        prior = np.outer(
            compute_interaction_prior(gain[active_indices])
            * (rank[active_indices] < _MAX_INTERACTION_PARENTS),
            self.effect_probability,
        )
        prior[:, active_indices] = np.maximum(
            2 * prior[:, active_indices], 0.1 * self.effect_probability[active_indices]
        )
        # A pair gets a term once the trials distinguish it from each of its two settings.
        pair_counts = masks[:, active_indices].T.astype(float) @ masks
        setting_counts = masks.sum(axis=0)
        is_identifiable = (
            (pair_counts > 0)
            & (pair_counts < setting_counts)
            & (pair_counts < setting_counts[active_indices, None])
        )
        order = rank * len(encoder) + np.arange(len(encoder))
        is_canonical = ~has_effect | (order[active_indices, None] < order)
        active_rows, second_index = np.nonzero(is_identifiable & is_canonical & (prior > 0))
        first_index = active_indices[active_rows]
        self._add_terms(
            TermKind.BOTH,
            np.minimum(first_index, second_index),
            np.maximum(first_index, second_index),
            MEDIUM,
            prior[active_rows, second_index],
        )

        first_index, second_index = (
            np.sort(parents)[side] for side in np.triu_indices(len(parents), 1)
        )
        min_probability = np.minimum(
            self.effect_probability[first_index], self.effect_probability[second_index]
        )
        self._add_terms(TermKind.EITHER, first_index, second_index, MEDIUM, 0.1 * min_probability)

    def __len__(self) -> int:
        return len(self.kind)

    def __getitem__(self, index: int) -> Term:
        return Term(
            int(self.kind[index]),
            int(self.first_index[index]),
            int(self.second_index[index]),
            int(self.size[index]),
        )

    def find_indices(self, terms: list[Term]) -> IndexArray:
        """Returns the indices of `terms`, omitting those that are not candidates."""
        multipliers = np.array([1, 1 << 8, 1 << 32, 1 << 4])
        codes = multipliers @ np.array([self.kind, self.first_index, self.second_index, self.size])
        indices: IndexArray = np.nonzero((np.array(terms) @ multipliers)[:, None] == codes)[1]
        return indices

    def compute_indicators(self, masks: Mask) -> Mask:
        """Returns which terms apply to each of `masks` (terms × routes). Outliers never apply."""
        columns = np.ascontiguousarray(masks.T)
        has_first = columns[self.first_index * self.is_setting_term]
        has_second = columns[self.second_index]
        indicators: Mask = has_first & has_second
        is_either = self.kind == TermKind.EITHER
        indicators[is_either] = has_first[is_either] | has_second[is_either]
        indicators[~self.is_setting_term] = False
        indicators[0] = True
        return indicators

    def build_design_matrix(self, observations: Observations) -> FloatArray:
        matrix = observations.build_design_matrix(self.compute_indicators(observations.masks))
        outlier_indices = np.flatnonzero(self.kind == TermKind.OUTLIER)
        matrix[outlier_indices, self.first_index[outlier_indices]] = 1
        return matrix
