"""Compares the searches on synthetic cost models. No figure here comes from a GPU.

python scripts/bench_search.py [--count 100] [--first-seed 10000] [SECTION ...]

The sections are peers, shapes, workers, optuna, command and speed. Seeds below 1000 were used in
development.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1]))

from autotune.search.factory import create_search
from devtools import fake_trtexec
from devtools.fake_trtexec.cost_model import generate_cost_model, simulate_trtexec_search
from devtools.simulation import create_space, run_search, select_winner, simulate_outcome

VARIANTS = {
    "twice the harmful knobs": lambda seed: generate_cost_model(seed, harmful_counts=range(12, 29)),
    "twice the noise": lambda seed: replace(
        generate_cost_model(seed), build_noise=0.012, run_noise=0.008
    ),
    "one helpful knob": lambda seed: generate_cost_model(seed, helpful_counts=range(1, 2)),
    "nine helpful knobs": lambda seed: generate_cost_model(seed, helpful_counts=range(9, 10)),
    "nothing to gain": lambda seed: generate_cost_model(seed, helpful_counts=range(1)),
}


def run_adaptive(seed, max_builds=None, variant=None, workers=1):
    cost_model, rng = VARIANTS.get(variant, generate_cost_model)(seed), random.Random(seed)
    search = create_search("adaptive", create_space(cost_model), seed=seed, max_builds=max_builds)
    rows = run_search(search, partial(simulate_outcome, cost_model, rng), workers)
    return len(rows), cost_model.compute_gain_share(select_winner(cost_model, search, rows, rng))


def run_trtexec_search(seed, mode, variant=None):
    return simulate_trtexec_search(
        VARIANTS.get(variant, generate_cost_model)(seed), mode, random.Random(seed)
    )


def run_optuna(seed, max_builds, sampler):
    """Returns the build count and gain share of Optuna's `sampler`, started from the default."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    cost_model, rng = generate_cost_model(seed), random.Random(seed)
    study = optuna.create_study(sampler=getattr(optuna.samplers, sampler)(seed=seed))
    knobs = {knob: values for knob, values in cost_model.values.items() if values}

    def evaluate_trial(trial):
        route = [f"{k}={trial.suggest_categorical(k, values)}" for k, values in knobs.items()]
        result = simulate_outcome(cost_model, rng, route)
        return math.log(result.score) if result.status == "ok" else 10

    study.enqueue_trial({knob: cost_model.defaults[knob] for knob in knobs})
    study.optimize(evaluate_trial, max_builds)
    return max_builds, cost_model.compute_gain_share(cost_model.get_settings(study.best_params))


def run_command_sweep(seed, max_builds=None):
    cost_model = generate_cost_model(seed)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        environment, arguments = fake_trtexec.write_inputs(directory, cost_model)
        arguments += [
            "--saveEngine=best.plan",
            f"--seed={seed}",
            *[f"--maxBuilds={max_builds}"] * bool(max_builds),
        ]
        subprocess.run(
            [sys.executable, "-m", "autotune", *arguments],
            cwd=directory,
            env=os.environ | environment,
            capture_output=True,
            check=True,
        )
        settings = set(json.loads((directory / "best.plan").read_text())["settings"])
        return len(fake_trtexec.read_builds(directory)), cost_model.compute_gain_share(settings)


def measure_step_time(seed):
    """Returns the maximum seconds for one ask and tell, at 300 rows."""
    cost_model, rng = generate_cost_model(seed), random.Random(seed)
    space, times = create_space(cost_model), deque(maxlen=10)
    search = create_search("adaptive", space, seed=seed, max_builds=None)
    for _ in range(300):
        start = time.perf_counter()
        route = search.ask() or space.default_route.with_values(
            dict(rng.sample(cost_model.list_changes(), 8))
        )
        search.tell(route, simulate_outcome(cost_model, rng, route))
        times.append(time.perf_counter() - start)
    return max(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", default=["peers", "shapes", "workers", "optuna", "command", "speed"]
    )
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=10000)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    benchmarks = {
        "peers": {
            **{
                f"trtexec {m}": partial(run_trtexec_search, mode=m)
                for m in ("fast", "mixed-fast", "mixed")
            },
            "adaptive --maxBuilds=83": partial(run_adaptive, max_builds=83),
            "adaptive": run_adaptive,
        },
        "shapes": {
            f"{variant}: {name}": partial(run_benchmark, variant=variant)
            for variant in VARIANTS
            for name, run_benchmark in (
                ("mixed-fast", partial(run_trtexec_search, mode="mixed-fast")),
                ("adaptive --maxBuilds=166", partial(run_adaptive, max_builds=166)),
            )
        },
        "workers": {"adaptive, 8 at once": partial(run_adaptive, workers=8)},
        "optuna": {
            f"Optuna {sampler}, {max_builds}": partial(
                run_optuna, max_builds=max_builds, sampler=sampler
            )
            for sampler in ("RandomSampler", "TPESampler")
            for max_builds in (83, 166)
        },
        "command": {
            "the command, --maxBuilds=83 (10 cost models)": partial(
                run_command_sweep, max_builds=83
            )
        },
    }
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for section in options.sections:
            if section == "speed":
                print(
                    f"Choosing a route with 300 rows: at most {measure_step_time(seeds[0]):.3f} s"
                )
            for name, run_benchmark in benchmarks.get(section, {}).items():
                builds, shares = zip(
                    *pool.map(run_benchmark, seeds[:10] if section == "command" else seeds),
                    strict=True,
                )
                print(
                    f"{name:52}{statistics.mean(builds):6.0f} builds {statistics.mean(shares):7.1%}"
                    f" of the gain, {shares.count(-1)} wrong (simulated)",
                    flush=True,
                )


if __name__ == "__main__":
    main()
