"""A synthetic cost model of the TensorRT compiler, with a known optimum, to evaluate searches.

python cost_model.py make SEED FILE     write a cost model
python cost_model.py score FILE PLAN    share of the possible gain that an engine reached
python cost_model.py peers SEED...      build count and share for trtexec's own searches
"""

from __future__ import annotations

import itertools
import json
import math
import random
import statistics
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

Route = Mapping[str, str]
DEFAULT_MS = 2.0


@dataclass(frozen=True)
class CostModel:
    """Settings are `-knob=value` strings; effects are added to the logarithm of the time."""

    values: dict[str, list[str]]  # Empty for an open integer knob.
    defaults: dict[str, str]
    effects: dict[str, float]
    pair_effects: list[tuple[str, str, float]]
    crash_settings: list[str]
    wrong_settings: list[str]  # Faster, with an output error of 33 %.
    hang_settings: list[str] = field(default_factory=list)
    error_settings: list[str] = field(default_factory=list)  # Fail with an error message.
    oom_settings: list[str] = field(default_factory=list)  # Fail in concurrent builds.
    inaccurate_settings: list[str] = field(default_factory=list)  # Output error of 0.5 %.
    build_noise: float = 0.006
    run_noise: float = 0.004

    def get_settings(self, route: Route) -> set[str]:
        return {f"{knob}={value}" for knob, value in route.items() if value != self.defaults[knob]}

    def compute_log_time(self, settings: set[str]) -> float:
        main_effects = sum(self.effects.get(setting, 0.0) for setting in settings)
        return main_effects + sum(
            effect
            for first, second, effect in self.pair_effects
            if first in settings and second in settings
        )

    def compute_gain_share(self, settings: set[str]) -> float:
        """Returns 1 for the best correct route, 0 for the default; wrong outputs score -1."""
        if settings.intersection(self.wrong_settings):
            return -1.0
        useful_settings = {setting for setting, effect in self.effects.items() if effect < 0}
        useful_settings |= {
            setting for first, second, _ in self.pair_effects for setting in (first, second)
        }
        best_log_time = min(
            map(
                self.compute_log_time,
                _iter_subsets(sorted(useful_settings.difference(self.wrong_settings))),
            )
        )
        if best_log_time == 0:  # No gain is possible: any route that is not slower scores 1.
            return float(self.compute_log_time(settings) == 0)
        return self.compute_log_time(settings) / best_log_time

    def list_changes(self) -> list[tuple[str, str]]:
        return [
            (knob, v)
            for knob, knob_values in self.values.items()
            for v in knob_values
            if v != self.defaults[knob]
        ]

    def save_json(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def from_file(cls, path: Path) -> CostModel:
        return cls(**json.loads(path.read_text()))


def _iter_subsets(items: list[str]) -> Iterator[set[str]]:
    for size in range(len(items) + 1):
        yield from map(set, itertools.combinations(items, size))


def make_cost_model(effects=(), knobs="abcd", **overrides) -> CostModel:
    """Returns a model of on/off `knobs` that default to off, with no build noise."""
    fields = {
        "pair_effects": [],
        "crash_settings": [],
        "wrong_settings": [],
        "build_noise": 0,
        "run_noise": 0.001,
    }
    values = {f"-{knob}": ["on", "off"] for knob in knobs}
    return CostModel(values, dict.fromkeys(values, "off"), dict(effects), **fields | overrides)


def generate_cost_model(
    seed: int, helpful_counts: range = range(3, 7), harmful_counts: range = range(6, 15)
) -> CostModel:
    """The knob counts are TensorRT 11.3's. The effects are assumed, not measured."""
    rng = random.Random(seed)
    domains = [["on", "off"]] * 192 + [list("012")] * 5 + [list("0123")] * 3 + [[]] * 15
    rng.shuffle(domains)
    values = {f"-pass{i // 12}:option{i}": domain for i, domain in enumerate(domains)}
    defaults = {knob: (v[rng.random() > 0.79] if v else "8") for knob, v in values.items()}
    bounded_knobs = [knob for knob, domain in values.items() if domain]
    rng.shuffle(bounded_knobs)

    def draw_settings(count: int) -> list[str]:
        knobs = [bounded_knobs.pop() for _ in range(count)]
        return [
            f"{knob}={rng.choice([v for v in values[knob] if v != defaults[knob]])}"
            for knob in knobs
        ]

    def draw_log_uniform(low: float, high: float) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    faster_settings, slower_settings, wrong_settings = (
        draw_settings(rng.choice(helpful_counts)),
        draw_settings(rng.choice(harmful_counts)),
        draw_settings(rng.randint(1, 2)),
    )
    effects = {
        setting: -draw_log_uniform(0.025, 0.15) for setting in faster_settings + wrong_settings
    } | {setting: draw_log_uniform(0.02, 0.5) for setting in slower_settings}
    pairs = []
    if len(faster_settings) >= 3:
        # Two redundant gains, and a setting that has an effect only together with another.
        pairs.append(
            (
                faster_settings[0],
                faster_settings[1],
                -max(effects[faster_settings[0]], effects[faster_settings[1]]),
            )
        )
        pairs.append((faster_settings[2], draw_settings(1)[0], -draw_log_uniform(0.025, 0.08)))
    return CostModel(
        values, defaults, effects, pairs, draw_settings(rng.randint(1, 3)), wrong_settings
    )


def simulate_trtexec_search(
    cost_model: CostModel, mode: str, rng: random.Random
) -> tuple[int, float]:
    """Returns the build count and gain share of `mode`: fast, mixed or mixed-fast."""
    trials: list[tuple[float, set[str]]] = []

    def measure_route(route: Route) -> float:
        settings = cost_model.get_settings(route)
        noise = rng.gauss(0, math.hypot(cost_model.build_noise, cost_model.run_noise))
        failed = settings.intersection(cost_model.crash_settings + cost_model.wrong_settings)
        trials.append(
            (math.inf if failed else cost_model.compute_log_time(settings) + noise, settings)
        )
        return trials[-1][0]

    baseline = measure_route({})
    faster_values: dict[str, str] = {}
    for time, knob, value in sorted(
        (measure_route({knob: v}), knob, v) for knob, v in cost_model.list_changes()
    ):
        if time < baseline:
            faster_values.setdefault(knob, value)
    if mode == "mixed" and len(faster_values) > 1:
        knobs = list(faster_values)[:10]
        for choice in itertools.product(*(cost_model.values[knob] for knob in knobs)):
            measure_route(dict(zip(knobs, choice, strict=True)))
    if mode == "mixed-fast":
        for subset in _iter_subsets(list(faster_values)[:7]):
            if len(subset) > 1:
                measure_route({knob: faster_values[knob] for knob in subset})
    return len(trials), cost_model.compute_gain_share(min(trials, key=lambda row: row[0])[1])


def main(command: str, *args: str) -> None:
    if command == "make":
        generate_cost_model(int(args[0])).save_json(Path(args[1]))
    elif command == "score":
        settings = set(json.loads(Path(args[1]).read_text())["settings"])
        print(f"{CostModel.from_file(Path(args[0])).compute_gain_share(settings):.3f}")
    elif command == "peers":
        for mode in ("fast", "mixed-fast", "mixed"):
            runs = [
                simulate_trtexec_search(
                    generate_cost_model(int(setting)), mode, random.Random(setting)
                )
                for setting in args
            ]
            builds, share = map(statistics.mean, zip(*runs, strict=True))
            print(f"{mode:11}{builds:7.0f} builds {share:6.1%} of the possible gain")
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:] or ["help"])
