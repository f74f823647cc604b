import math
import random
from statistics import median, stdev

import pytest

from autotune.backends.trtexec import TrtexecBackend
from autotune.benchmark import sampling
from autotune.benchmark.samples import InferenceTimestamps, SamplingConfig
from autotune.benchmark.statistics import estimate_speedup, select_best
from autotune.config import Objective, TimingConfig
from devtools.simulation import NoisyGpu, run_noisy_sweep

SAMPLING_CONFIG = SamplingConfig(
    sample_ms=4, min_rounds=6, max_rounds=30, final_rounds=40, repeat_run_count=1
)


def create_scripted_timer(times, objective=None, items=1, weight=1):
    """Returns a timer whose runs take `times`, repeating the last, and the log of its runs."""
    log = []

    def run_inferences(count):
        runs, now = [], 0
        for _ in range(count):
            log.append(times[min(len(log), len(times) - 1)])
            runs.append(InferenceTimestamps.from_compute_interval(now, now := now + log[-1]))
        return runs

    return sampling.Timer(
        run_inferences, SAMPLING_CONFIG, objective or Objective(), weight, items
    ), log


def measure_pair(timers, timing_config=None, best_ratio=None):
    return sampling.combine_shapes(
        {
            "": sampling.sample_pair(
                timers, timing_config or TimingConfig(), best_ratio, random.Random(0)
            )
        }
    )


def test_equal_routes_seldom_claim_a_gain_and_a_faster_one_wins():
    assert sum(run_noisy_sweep([0.5] * 12, random.Random(seed)) != 0 for seed in range(20)) <= 1
    times = [0.5] * 11 + [0.49]
    assert sum(run_noisy_sweep(times, random.Random(seed)) == 11 for seed in range(20)) >= 19


def test_a_temporary_slowdown_does_not_affect_the_result():
    rng = random.Random(0)
    slow_times = [level for _ in range(20) for level in [rng.uniform(1.1, 1.4)] * 4]
    result = measure_pair(
        [create_scripted_timer([*slow_times, 1])[0], create_scripted_timer([3])[0]],
        best_ratio=1 / 3,
    )
    assert (result.ms, result.ratio) == pytest.approx((1, 1 / 3))


def test_the_noise_of_trtexecs_single_round_comes_from_its_runs():
    rng = random.Random(0)

    def run_trtexec(_):
        return [
            InferenceTimestamps.from_compute_interval(0, rng.lognormvariate(0, 0.01))
            for _ in range(50)
        ]

    timer = sampling.Timer(run_trtexec, TrtexecBackend.sampling, Objective(), 1, 1)
    results = [measure_pair([timer, timer]) for _ in range(200)]
    standard_deviation = stdev(math.log(result.ratio) for result in results)
    assert median(result.noise for result in results) == pytest.approx(standard_deviation, rel=0.2)


def test_warm_up_runs_are_excluded():
    assert measure_pair([create_scripted_timer([9, 7, 5, 3, 2, 1])[0]]).ms == 1


def test_trtexecs_timing_flags_are_minimums():
    timer, log = create_scripted_timer([1.0])
    result = measure_pair([timer], TimingConfig(warm_up_ms=50, duration_s=0.3, iterations=20))
    assert 300 <= result.runs < 330
    assert len(log) - result.runs == 50
    assert measure_pair([create_scripted_timer([1.0])[0]], TimingConfig(iterations=500)).runs >= 500


def test_sampling_of_a_clearly_slower_engine_stops_early():
    gpu = NoisyGpu(random.Random(0))
    runs = [
        measure_pair([gpu.create_timer(2), gpu.create_timer(1)], best_ratio=best).runs
        for best in (1, None)
    ]
    assert runs[0] < runs[1]


def test_each_objective_has_its_own_score():
    times = [1, 1, 1, 1, 5] * 4000
    assert measure_pair([create_scripted_timer(times)[0]]).score == 1
    assert measure_pair([create_scripted_timer(times, Objective("tail", 95))[0]]).score == 5
    assert (
        measure_pair([create_scripted_timer([2.0], Objective("throughput"), items=8)[0]]).score
        == 0.25
    )


def test_shapes_are_weighted_by_their_share_of_the_requests():
    samples_by_shape = {
        label: sampling.sample_pair(
            [create_scripted_timer([ms], weight=weight)[0], create_scripted_timer([4])[0]],
            TimingConfig(),
            None,
            random.Random(0),
        )
        for label, ms, weight in (("short", 1, 0.75), ("long", 3, 0.25))
    }
    result = sampling.combine_shapes(samples_by_shape)
    assert (result.ms, result.ratio) == pytest.approx((1.5, 1.5 / 4))
    assert result.shapes_ms == {"short": 1, "long": 3}


def test_the_interval_covers_the_true_speedup():
    rng = random.Random(0)
    speedups = [
        estimate_speedup([2 * rng.lognormvariate(0, 0.1) for _ in range(40)], [1] * 40)
        for _ in range(500)
    ]
    assert sum(not speedup.low <= 2 <= speedup.high for speedup in speedups) <= 10
    assert median(speedup.high - speedup.low for speedup in speedups) < 0.3
    assert not estimate_speedup([2] * 5, [1] * 5).is_gain


def test_the_current_best_stays_within_noise_and_ties_go_to_the_shorter_route():
    scores = {
        "default": [1.0] * 20,
        "near": [0.995] * 20,
        "long": [0.8] * 20,
        "short": [0.802] * 20,
    }
    assert select_best(scores, "default", {"near": 1}) == "default"
    assert select_best(scores, "default", {"near": 1, "long": 5, "short": 2}) == "short"
    assert select_best(scores, None, {"near": 1}) == "near"
