"""Speedup estimates and winner selection, from one score per engine per round."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

SIGNIFICANCE = 0.01
# Two loads of one engine can differ consistently by up to this ratio, so a smaller speedup is not
# evidence of a gain.
MIN_GAIN = 1.01
# A route with fewer settings wins unless another is this much faster.
_SIMPLICITY_MARGIN = 1.005


class Speedup(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def is_gain(self) -> bool:
        return self.low > 1 and self.value >= MIN_GAIN


def estimate_speedup(
    baseline_scores: Sequence[float], candidate_scores: Sequence[float], comparison_count: int = 1
) -> Speedup:
    """Returns the median ratio of paired scores, with the distribution-free sign-test interval.

    The significance level is divided by `comparison_count` (the Bonferroni correction).
    """
    ratios = sorted(
        baseline / candidate
        for baseline, candidate in zip(baseline_scores, candidate_scores, strict=True)
    )
    round_count = len(ratios)
    tail_probability = SIGNIFICANCE / comparison_count / 2
    tail_count = 0
    cumulative_combinations = 0
    for success_count in range(round_count):
        cumulative_combinations += math.comb(round_count, success_count)
        if cumulative_combinations / 2**round_count <= tail_probability:
            tail_count += 1
    if not tail_count:  # Too few rounds to reach significance.
        return Speedup(median(ratios), min(ratios[0], 1), max(ratios[-1], 1))
    return Speedup(median(ratios), ratios[tail_count - 1], ratios[-tail_count])


def select_best[K](
    scores: Mapping[K, Sequence[float]], current_best: K | None, setting_counts: Mapping[K, int]
) -> K:
    """Returns the key of the fastest candidate, or `current_best` if none is significantly faster.

    `scores` has each engine's score in each round. `setting_counts` maps each candidate to its
    number of settings. The fewest settings win among candidates within _SIMPLICITY_MARGIN.
    """
    candidates = list(setting_counts)
    if current_best is not None:
        candidates = [
            key
            for key in candidates
            if estimate_speedup(scores[current_best], scores[key], len(setting_counts)).is_gain
        ]
        if not candidates:
            return current_best
    round_count = len(next(iter(scores.values())))
    round_medians = [
        median(scores[key][index] for key in candidates) for index in range(round_count)
    ]
    fastest = max(candidates, key=lambda key: estimate_speedup(round_medians, scores[key]).value)
    tied_candidates = [
        key
        for key in candidates
        if estimate_speedup(scores[key], scores[fastest]).value < _SIMPLICITY_MARGIN
    ]
    return min(tied_candidates, key=lambda key: (setting_counts[key], key != fastest))
