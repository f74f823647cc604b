"""Times engines in interleaved rounds. GPU speed drifts, so times are compared within a round."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean, median
from typing import NamedTuple

from autotune.benchmark.samples import InferenceTimestamps, SamplingConfig
from autotune.config import Objective, TimingConfig

# The standard error, in the logarithm of the score, at which a sweep's measurement ends.
_TARGET_ERROR = 0.003
# A route this much slower than the best is not measured further.
_REJECTION_MARGIN = 0.05
# The margin when standard_error > 2 * _TARGET_ERROR: transient host load can cost this much.
_NOISY_REJECTION_MARGIN = 0.35
_MIN_FASTEST_ROUNDS = 6
_WARM_UP_TOLERANCE = 0.02
_MAX_WARM_UPS = 30
# The first run after another engine's sample has cold caches; a median of three ignores it.
_MIN_RUNS = 3
_MAX_RUNS = 2000
# With fewer rounds than this, the final benchmark could not show a significant gain.
MIN_FINAL_ROUNDS = 10
_MAX_EXTENSIONS = 4
_TRTEXEC_ITERATIONS = 10


class TimingSample(NamedTuple):
    score: float  # What the objective minimises.
    ms: float  # The median compute time.
    latency_ms: float  # What --maxLatency limits.


class PairedSamples(NamedTuple):
    """An engine's samples on one shape, paired by round with the baseline's if there is one."""

    weight: float
    samples: list[TimingSample]
    baseline_samples: list[TimingSample]
    runs: list[list[InferenceTimestamps]]


@dataclass(frozen=True)
class Timing:
    ms: float
    latency_ms: float
    score: float
    ratio: float | None  # The score divided by the baseline's. None without a baseline.
    noise: float  # The standard error of its logarithm.
    shapes_ms: Mapping[str, float]
    runs: int


class RoundSamples(NamedTuple):
    """One engine's results in the final benchmark, one for each round."""

    scores: list[float]
    ms: list[float]
    shapes_ms: Mapping[str, float]


def compute_percentile(values: Sequence[float], percentile: float) -> float:
    """Returns the `percentile` (0 to 100) of `values`, by trtexec's definition."""
    excluded_count = math.floor((1 - percentile / 100) * len(values))
    return sorted(values)[max(len(values) - 1 - excluded_count, 0)]


def compute_span_ms(runs: Sequence[InferenceTimestamps]) -> float:
    return max(run.d2h_end for run in runs) - min(run.h2d_start for run in runs)


def _compute_ms(runs: Sequence[InferenceTimestamps]) -> list[float]:
    return [max(run.compute_ms, 1e-6) for run in runs]


class Timer:
    """Times one engine on one request of `item_count` items.

    `run_inferences(count)` runs at least `count` inferences. `weight` is the fraction of the
    workload that has this request's shape.
    """

    def __init__(
        self,
        run_inferences: Callable[[int], list[InferenceTimestamps]],
        sampling: SamplingConfig,
        objective: Objective,
        weight: float,
        item_count: int,
    ) -> None:
        self.sampling = sampling
        self.weight = weight
        self._run_inferences = run_inferences
        self._objective = objective
        self._item_count = item_count
        self._ms_per_run = math.inf
        self.sample_ms = sampling.sample_ms * weight
        # A tail percentile is measurable only if the sample has a few runs above it.
        tail_run_count = 2 / (1 - objective.percentile / 100) if objective.goal == "tail" else 0
        self.min_run_count = max(_MIN_RUNS, math.ceil(tail_run_count))

    def warm_up(self, timing_config: TimingConfig) -> None:
        if self.sampling.has_own_warm_up:
            return
        if timing_config.warm_up_ms is not None:
            elapsed_ms = 0.0
            while elapsed_ms < timing_config.warm_up_ms:
                duration_ms = min(self.sample_ms, timing_config.warm_up_ms - elapsed_ms)
                elapsed_ms += compute_span_ms(self.time_runs(duration_ms, 1))
            return
        previous_ms = math.inf
        for _ in range(_MAX_WARM_UPS):
            current_ms = median(run.compute_ms for run in self.time_runs(self.sample_ms, 1))
            if current_ms >= previous_ms * (1 - _WARM_UP_TOLERANCE):
                return
            previous_ms = current_ms

    def time_runs(self, duration_ms: float, min_run_count: int) -> list[InferenceTimestamps]:
        run_count = max(min_run_count, min(math.ceil(duration_ms / self._ms_per_run), _MAX_RUNS))
        runs = self._run_inferences(run_count)
        self._ms_per_run = max(compute_span_ms(runs) / len(runs), 1e-4)
        return runs

    def take_sample(self) -> tuple[TimingSample, list[InferenceTimestamps]]:
        runs = self.time_runs(self.sample_ms, self.min_run_count)
        times_ms = _compute_ms(runs)
        median_ms = median(times_ms)
        goal = self._objective.goal
        latency_ms = (
            compute_percentile(times_ms, self._objective.percentile)
            if goal == "tail"
            else median_ms
        )
        score = self._ms_per_run / self._item_count if goal == "throughput" else latency_ms
        return TimingSample(score, median_ms, latency_ms), runs


def _run_round(
    timers: Sequence[Timer], rng: Random
) -> list[tuple[TimingSample, list[InferenceTimestamps]]]:
    """Samples each timer once, in random order. Returns the results in the order of `timers`."""
    results = {}
    for index in rng.sample(range(len(timers)), len(timers)):
        results[index] = timers[index].take_sample()
    return [results[index] for index in range(len(timers))]


def sample_pair(
    timers: Sequence[Timer], timing_config: TimingConfig, best_ratio: float | None, rng: Random
) -> PairedSamples:
    """Samples `timers[0]`, paired with the baseline `timers[1]` if there is one.

    Sampling stops when `timing_config` is satisfied and, unless it sets a duration, the estimate is
    precise enough or clearly worse than `best_ratio`. A duration of -1 never stops.
    """
    candidate_timer = timers[0]
    sampling = candidate_timer.sampling
    candidate_timer.warm_up(timing_config)
    for baseline_timer in timers[1:]:
        baseline_timer.warm_up(TimingConfig())
    # One shape's time does not bound the mean over several shapes, so do not reject early.
    if candidate_timer.weight != 1 and best_ratio != 0:
        best_ratio = None
    min_run_count = timing_config.iterations or (
        _TRTEXEC_ITERATIONS if timing_config.duration_s else 0
    )
    min_duration_ms = 1e3 * (timing_config.duration_s or 0)
    candidate_timer.sample_ms = max(
        candidate_timer.sample_ms, min_duration_ms / sampling.final_rounds
    )
    paired_samples = PairedSamples(candidate_timer.weight, [], [], [])
    run_count = 0
    elapsed_ms = 0.0
    while True:
        (sample, runs), *baseline_results = _run_round(timers, rng)
        paired_samples.samples.append(sample)
        paired_samples.runs.append(runs)
        paired_samples.baseline_samples.extend(sample for sample, _ in baseline_results)
        run_count += len(runs)
        elapsed_ms += compute_span_ms(runs)
        if sampling.has_own_warm_up:  # The child process applied `timing_config`.
            return paired_samples
        if timing_config.duration_s == -1:
            paired_samples = PairedSamples(candidate_timer.weight, [], [], [])
        elif run_count >= min_run_count and elapsed_ms >= min_duration_ms:
            if timing_config.duration_s is not None or _is_precise_enough(
                paired_samples, sampling, best_ratio
            ):
                return paired_samples


def _is_precise_enough(
    paired_samples: PairedSamples, sampling: SamplingConfig, best_ratio: float | None
) -> bool:
    round_count = len(paired_samples.samples)
    log_ratio, standard_error = _estimate_log_ratio(_select_fastest_rounds(paired_samples))
    if (
        best_ratio is not None
        and paired_samples.baseline_samples
        and round_count >= sampling.min_rounds / 2
    ):
        margin = (
            _REJECTION_MARGIN if standard_error <= 2 * _TARGET_ERROR else _NOISY_REJECTION_MARGIN
        )
        if math.exp(log_ratio - 3 * standard_error - margin) > best_ratio:
            return True
    # The errors of several shapes average out in their mean.
    is_precise = standard_error * math.sqrt(paired_samples.weight) <= _TARGET_ERROR
    return round_count >= sampling.max_rounds or (round_count >= sampling.min_rounds and is_precise)


def _select_fastest_rounds(paired_samples: PairedSamples) -> PairedSamples:
    """Returns the rounds with the lowest product of both engines' scores.

    Transient host load slows engines with short kernels and not others, which biases their ratio.
    """
    samples = paired_samples.samples
    baseline_samples = paired_samples.baseline_samples
    products = [sample.score for sample in samples]
    for index, baseline_sample in enumerate(baseline_samples):
        products[index] *= baseline_sample.score
    order = sorted(range(len(samples)), key=products.__getitem__)
    indices = order[: max(_MIN_FASTEST_ROUNDS, len(order) // 6)]
    return paired_samples._replace(
        samples=[samples[index] for index in indices],
        baseline_samples=[baseline_samples[index] for index in indices] if baseline_samples else [],
    )


def _estimate_log_ratio(paired_samples: PairedSamples) -> tuple[float, float]:
    """Returns the median of log(score / baseline score), and its standard error.

    Without baseline samples, the baseline score is 1.
    """
    samples = paired_samples.samples
    baseline_scores = [sample.score for sample in paired_samples.baseline_samples]
    log_ratios = [
        math.log(sample.score / baseline_score)
        for sample, baseline_score in zip(
            samples, baseline_scores or [1.0] * len(samples), strict=True
        )
    ]
    if len(log_ratios) > 1:
        return median(log_ratios), _estimate_median_error(log_ratios)
    # With one round, estimate the noise from its runs, and assume the same for the baseline.
    standard_error = _estimate_median_error(
        [math.log(ms) for ms in _compute_ms(paired_samples.runs[0])]
    )
    return log_ratios[0], standard_error * math.sqrt(1 + len(paired_samples.baseline_samples))


def _estimate_median_error(log_values: Sequence[float]) -> float:
    center = median(log_values)
    # Use the mean absolute deviation: with few values, the median one can be near zero.
    spread = 1.25 * fmean(min(abs(value - center), _REJECTION_MARGIN) for value in log_values)
    return 1.25 * spread / math.sqrt(max(len(log_values) - 1, 1))


def _compute_median_sample(samples: Sequence[TimingSample]) -> TimingSample:
    """Returns the median of each field."""
    return TimingSample(*map(median, zip(*samples, strict=True)))


def combine_shapes(samples_by_shape: Mapping[str, PairedSamples]) -> Timing:
    """Returns the mean timing over the shapes, weighted by their fractions of the workload."""
    shapes_ms = {}
    weighted_medians = []
    weighted_baseline_scores = []
    estimates = []
    run_count = 0
    for label, paired_samples in samples_by_shape.items():
        fastest = _select_fastest_rounds(paired_samples)
        median_sample = _compute_median_sample(fastest.samples)
        baseline_median = _compute_median_sample(fastest.baseline_samples or fastest.samples)
        shapes_ms[label] = median_sample.ms
        weighted_medians.append([fastest.weight * value for value in median_sample])
        weighted_baseline_scores.append(fastest.weight * baseline_median.score)
        estimates.append(_estimate_log_ratio(fastest))
        run_count += sum(map(len, fastest.runs))
    score, ms, latency_ms = map(sum, zip(*weighted_medians, strict=True))

    # Each shape's ratio is weighted by its fraction of the baseline's total score.
    total_baseline_score = sum(weighted_baseline_scores)
    weighted_ratios = []
    weighted_errors = []
    for baseline_score, (log_ratio, standard_error) in zip(
        weighted_baseline_scores, estimates, strict=True
    ):
        fraction = baseline_score / total_baseline_score
        weighted_ratios.append(fraction * math.exp(log_ratio))
        weighted_errors.append(fraction * standard_error)
    has_baseline = all(samples.baseline_samples for samples in samples_by_shape.values())
    return Timing(
        ms=ms,
        latency_ms=latency_ms,
        score=score,
        ratio=sum(weighted_ratios) if has_baseline else None,
        noise=math.hypot(*weighted_errors),
        shapes_ms=shapes_ms,
        runs=run_count,
    )


def sample_rounds(
    timers: Sequence[Timer],
    timing_config: TimingConfig,
    rng: Random,
    is_past_deadline: Callable[[], bool],
) -> list[list[TimingSample]]:
    """Runs the final benchmark on one shape. Returns the samples, indexed by round, then timer."""
    for timer in timers:
        timer.warm_up(timing_config)
    rounds: list[list[TimingSample]] = []
    # The round count depends on the spread of each engine's scores, never on their ranking.
    # Shapes are combined round by round, so extra rounds of one shape would be discarded.
    for _ in range(_MAX_EXTENSIONS if timers[0].weight == 1 else 1):
        for _ in range(timers[0].sampling.final_rounds):
            if len(rounds) >= MIN_FINAL_ROUNDS and is_past_deadline():
                return rounds
            rounds.append([sample for sample, _ in _run_round(timers, rng)])
        if timers[0].sampling.has_own_warm_up or all(map(_is_steady, zip(*rounds, strict=True))):
            break
    return rounds


def _is_steady(samples: Sequence[TimingSample]) -> bool:
    scores = [sample.score for sample in samples]
    return compute_percentile(scores, 75) <= compute_percentile(scores, 10) * (
        1 + _REJECTION_MARGIN
    )


def combine_rounds(
    rounds_by_shape: Mapping[str, list[list[TimingSample]]], weights: Mapping[str, float]
) -> list[RoundSamples]:
    """Returns each engine's per-round results, as weighted sums over the shapes."""
    first_shape_rounds = next(iter(rounds_by_shape.values()))
    engine_count = len(first_shape_rounds[0])
    round_count = min(map(len, rounds_by_shape.values()))
    results = []
    for engine_index in range(engine_count):
        scores = []
        times_ms = []
        for round_index in range(round_count):
            weighted_samples = [
                (weights[label], rounds[round_index][engine_index])
                for label, rounds in rounds_by_shape.items()
            ]
            scores.append(sum(weight * sample.score for weight, sample in weighted_samples))
            times_ms.append(sum(weight * sample.ms for weight, sample in weighted_samples))
        shapes_ms = {
            label: median(samples[engine_index].ms for samples in rounds)
            for label, rounds in rounds_by_shape.items()
        }
        results.append(RoundSamples(scores, times_ms, shapes_ms))
    return results
