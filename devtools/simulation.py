"""Runs searches, sampling and the final benchmark on simulated times, in this process."""

import math
from collections import deque

from autotune.backends.tensorrt.backend import TensorRTBackend
from autotune.benchmark import sampling
from autotune.benchmark.samples import InferenceTimestamps
from autotune.benchmark.statistics import select_best
from autotune.config import Objective, TimingConfig
from autotune.errors import Status
from autotune.space.knobs import Knob
from autotune.space.outcome import Outcome
from autotune.space.routes import Route, Space
from autotune.tuning.selection import MAX_FINALISTS


def create_space(cost_model):
    choices = {name: tuple(values) for name, values in cost_model.values.items() if values}
    knobs = {
        name: Knob(name, values, cost_model.defaults[name], "") for name, values in choices.items()
    }
    return Space(knobs, choices)


def simulate_outcome(cost_model, rng, route):
    """Returns an Outcome whose `engine` holds the log time with build noise, for select_winner."""
    settings = cost_model.get_settings(Route(route).values)
    if settings.intersection(cost_model.crash_settings):
        return Outcome(Status.CRASH)
    engine_log_time = cost_model.compute_log_time(settings) + rng.gauss(0, cost_model.build_noise)
    # The sweep times each route against the default, so the noise of two runs adds up.
    score = math.exp(engine_log_time + rng.gauss(0, cost_model.run_noise * 2**0.5) * bool(settings))
    status = Status.WRONG_OUTPUTS if settings.intersection(cost_model.wrong_settings) else Status.OK
    return Outcome(status, score, engine=repr(engine_log_time))


def run_search(search, measure, workers=1):
    """Returns the outcome of each route, with up to `workers` routes pending at once."""
    rows, pending_routes = {}, deque()
    while True:
        while len(pending_routes) < workers and (route := search.ask()) is not None:
            assert route not in rows and route not in pending_routes
            pending_routes.append(route)
        if not pending_routes:
            return rows
        route = pending_routes.popleft()
        rows[route] = measure(route)
        search.tell(route, rows[route])


def select_winner(cost_model, search, rows, rng):
    """Returns the settings of the route that wins a simulated final benchmark."""
    default_route = next(iter(rows))
    ranked = sorted(
        (route for route in rows if rows[route].status is Status.OK),
        key=lambda route: rows[route].score,
    )
    finalists = [
        route for route in search.select_candidates(ranked[:64]) if route != default_route
    ][:MAX_FINALISTS]
    scores = {
        route: [
            math.exp(float(rows[route].engine) + rng.gauss(0, cost_model.run_noise))
            for _ in range(15)
        ]
        for route in (default_route, *finalists)
    }
    setting_counts = {route: len(cost_model.get_settings(route.values)) for route in finalists}
    return cost_model.get_settings(select_best(scores, default_route, setting_counts).values)


class NoisyGpu:
    """Simulates clock drift, occasional steps of 4 %, and a latency spike in 5 % of the runs."""

    def __init__(self, rng):
        self._rng, self._drift, self._step = rng, 0.0, 0.0

    def create_timer(self, ms):
        def run_inferences(count):
            timestamps, now, rng = [], 0.0, self._rng
            for _ in range(count):
                self._drift += rng.gauss(0, 0.0005) - self._drift / 5000
                self._step = 0.04 - self._step if rng.random() < 0.002 else self._step
                spike = rng.uniform(1.2, 3) if rng.random() < 0.05 else 1
                duration_ms = ms * spike * math.exp(self._drift + self._step + rng.gauss(0, 0.01))
                timestamps.append(
                    InferenceTimestamps.from_compute_interval(now, now := now + duration_ms)
                )
            return timestamps

        return sampling.Timer(run_inferences, TensorRTBackend.sampling, Objective(), 1, 1)


def run_noisy_sweep(times_ms, rng):
    """Returns the index of the winner in `times_ms`. Index 0 is the default route."""
    gpu, timing_config, ratios = NoisyGpu(rng), TimingConfig(), {}
    for index, ms in enumerate(times_ms[1:], 1):
        best_ratio = min([1, *ratios.values()])
        paired_samples = sampling.sample_pair(
            [gpu.create_timer(ms), gpu.create_timer(times_ms[0])], timing_config, best_ratio, rng
        )
        ratios[index] = sampling.combine_shapes({"": paired_samples}).ratio
    finalist_indices = [0, *sorted(ratios, key=ratios.get)[:MAX_FINALISTS]]
    rounds = sampling.sample_rounds(
        [gpu.create_timer(times_ms[index]) for index in finalist_indices],
        timing_config,
        rng,
        lambda: False,
    )
    scores = {
        index: samples.scores
        for index, samples in zip(
            finalist_indices, sampling.combine_rounds({"": rounds}, {"": 1}), strict=True
        )
    }
    return select_best(scores, 0, dict.fromkeys(finalist_indices[1:], 1))
