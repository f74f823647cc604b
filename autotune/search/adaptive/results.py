"""Ranks the candidates for the final benchmark, and estimates the effects to report."""

from __future__ import annotations

import numpy as np

from autotune.search.adaptive.encoding import FloatArray, Mask
from autotune.search.adaptive.optima import MIN_SETTING_GAIN
from autotune.search.adaptive.posterior import Posterior
from autotune.search.adaptive.terms import EFFECT_SCALES, MEDIUM, TermKind
from autotune.search.base import Effect

# The maximum distance in log(score) by which a prediction may differ from the measurement.
_MAX_SHRINKAGE = 0.015


def rank_candidates(posterior: Posterior, masks: Mask, log_scores: FloatArray) -> list[int]:
    """Returns indices into `masks`, best first, omitting routes that a simpler route matches."""
    predicted = posterior.predict_log_scores(masks)
    # Align the predictions with the measurements, which prevail where the model does not fit.
    predicted += np.median(log_scores - predicted)
    predicted = np.clip(predicted, log_scores - _MAX_SHRINKAGE, log_scores + _MAX_SHRINKAGE)
    setting_counts = masks.sum(axis=1)
    extra_settings = setting_counts[:, None] - setting_counts
    margin = MIN_SETTING_GAIN / 2 * np.sqrt(np.maximum(extra_settings, 0))
    is_dominated = ((extra_settings > 0) & (predicted < predicted[:, None] + margin)).any(axis=1)
    return [int(index) for index in np.argsort(predicted, kind="stable") if not is_dominated[index]]


def fit_effects(posterior: Posterior, selected_mask: Mask) -> list[Effect]:
    """Returns the effects within `selected_mask`, by least squares with other probable terms."""
    terms = posterior.terms
    observations = posterior.observations
    probability: dict[tuple[int, ...], float] = {}
    for index in np.flatnonzero(terms.is_setting_term):
        members = tuple(sorted({int(terms.first_index[index]), int(terms.second_index[index])}))
        probability[members] = probability.get(members, 0) + posterior.moments.probability[index]
    probable_terms = {members for members, total in probability.items() if total > 0.5}
    probable_terms |= {(index,) for members in probable_terms for index in members}
    # Fit every precision, so that an unselected one's only trial is not attributed to the default.
    required_indices = np.flatnonzero(selected_mask | posterior.encoder.precision_mask)
    fitted_terms = sorted(probable_terms | {(int(index),) for index in required_indices})

    indicators = np.array(
        [observations.masks[:, list(members)].all(axis=1) for members in [(), *fitted_terms]]
    )
    design_matrix = observations.build_design_matrix(indicators)
    weights = observations.compute_weights(posterior.last_sample.noise)
    # Outliers are down-weighted, not dropped: one may be the only trial in its precision.
    outlier_indices = terms.first_index[
        (terms.kind == TermKind.OUTLIER) & (posterior.moments.probability > 0.5)
    ]
    weights[outlier_indices] = 1 / (1 / weights[outlier_indices] + EFFECT_SCALES[MEDIUM] ** 2)
    # A wide prior keeps the errors finite, and large, for settings that only occurred together.
    covariance = np.linalg.inv(
        (design_matrix * weights) @ design_matrix.T + np.eye(len(design_matrix))
    )
    changes = covariance @ design_matrix @ (weights * observations.targets)
    standard_errors = np.sqrt(covariance.diagonal())
    effects = []
    for members, change, standard_error in zip(
        fitted_terms, changes[1:], standard_errors[1:], strict=True
    ):
        if selected_mask[list(members)].all():
            names = tuple(posterior.encoder.names[index] for index in members)
            effects.append(Effect(names, float(change), float(standard_error)))
    return sorted(effects, key=lambda effect: effect.change)
