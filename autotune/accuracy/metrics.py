"""The metrics that --accuracyAlgorithm names."""

from __future__ import annotations

import numpy as np

from autotune.config import AccuracyConfig
from autotune.model.tensors import Array

# It stands for an infinite logit.
_MAX_LOGIT = 1e30


def compute_loss(
    actual: Array, reference: Array, rule: AccuracyConfig, masked: Array | None = None
) -> float:
    """Both arrays have NaN and infinity in the same elements, all of which are `masked`.

    The element-wise metrics leave the masked elements out, since they would dominate or dilute it.
    """
    actual, reference = np.atleast_1d(actual.astype(np.float64), reference.astype(np.float64))
    if masked is not None and rule.algorithm != "nextToken":
        actual, reference = actual[~masked], reference[~masked]
    if not reference.size:
        return 0.0
    if rule.algorithm == "nextToken":
        # The total variation distance: the share of samples that would come out differently.
        first, second = (compute_distribution(logits, rule) for logits in (actual, reference))
        return float(np.abs(first - second).sum(-1).mean() / 2)
    error = np.abs(actual - reference)
    match rule.algorithm:
        case "l0":
            return float(np.mean(error > rule.atol + rule.rtol * np.abs(reference)))
        case "l1":
            return float(error.mean())
        case "l2":
            return float(np.square(error).mean())
        case "lInf":
            return float(error.max())
    norms = np.linalg.norm(actual) * np.linalg.norm(reference)
    return max(float(1 - np.vdot(actual, reference) / norms), 0) if norms else float(error.any())


def compute_distribution(logits: Array, rule: AccuracyConfig) -> Array:
    """Returns the next token's distribution after temperature, top-k, top-p and min-p."""
    logits = np.nan_to_num(logits, nan=-_MAX_LOGIT, posinf=_MAX_LOGIT, neginf=-_MAX_LOGIT)
    odds = np.exp((logits - logits.max(-1, keepdims=True)) / rule.temperature)
    descending = -np.sort(-odds, -1)[..., : rule.top_k or None]
    preceding = np.cumsum(descending, -1) - descending
    in_nucleus = preceding < rule.top_p * descending.sum(-1, keepdims=True)
    minimum = np.where(in_nucleus, descending, np.inf).min(-1, keepdims=True)
    odds = np.where(odds >= np.maximum(minimum, rule.min_p), odds, 0)
    return np.asarray(odds / odds.sum(-1, keepdims=True))
