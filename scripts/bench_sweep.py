"""Compares a full sweep with trtexec's procedure, on one GPU with cold caches.

    python scripts/bench_sweep.py MODELS_DIR [NAME ...] [--sample 3] [--unsampled NAME]

The serial baseline is timed on --sample evenly spaced routes and extrapolated to the whole space.
For the model --unsampled it runs all 16 routes of the space of distinct engines, and its fastest
engine is benchmarked against the tuner's. Requires TensorRT-RTX.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import mean

from benchmarking import benchmark_engines, create_cold_environment, run_tuning

import autotune
from autotune.benchmark.statistics import estimate_speedup

SPACES = {
    "48": "-builder:optimization_level=[1|3|5] -builder:max_aux_streams=[0|4] "
    "-builder:tiling_level=[0|2] -builder:tf32=[on|off] -runtime:cuda_graph=[on|off]",
    "16": "-builder:tf32=[on|off] -builder:compute_capability=[portable|current] "
    "-builder:refit=[off|on] -builder:weight_streaming=[off|on]",
}


def run_serial_baseline(directory: Path, routes: list[str]) -> list[dict]:
    """Returns the result of serial_baseline.py for each route, and saves serialINDEX.plan."""
    script = Path(__file__).with_name("serial_baseline.py")
    environment = create_cold_environment()
    results = []
    for index, route in enumerate(routes):
        command = [sys.executable, script, directory / "model.onnx", f"serial{index}.plan", route]
        results.append(json.loads(subprocess.check_output(command, env=environment)))
    return results


def sample_routes(routes: list[str], count: int) -> list[str]:
    """Returns `count` evenly spaced routes, including the first and the last."""
    return [routes[index * (len(routes) - 1) // max(count - 1, 1)] for index in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models_directory", type=Path)
    parser.add_argument("names", nargs="*", default=["resnet50", "vit_s", "bert"])
    parser.add_argument("--sample", type=int, default=3)
    parser.add_argument("--unsampled", default="resnet50")
    arguments = parser.parse_args()
    for name in arguments.names:
        directory = arguments.models_directory / name
        for space_name, expression in SPACES.items():
            stem = f"{name}-{space_name}"
            winner = run_tuning(
                directory, stem, f"--tuneBuildRoutes={expression}", "--tuningSearch=full"
            )
            routes = list(autotune.list_routes(expression, search="full"))
            is_unsampled = (name, space_name) == (arguments.unsampled, "16")
            serial_routes = routes if is_unsampled else sample_routes(routes, arguments.sample)
            serial_results = run_serial_baseline(directory, serial_routes)
            serial_s = mean(result["seconds"] for result in serial_results) * len(routes)
            print(
                f"{name}, {len(routes)} routes: {winner['wall_s']:.1f} s "
                f"({winner['builds']} builds, {winner['distinct_engines']} engines) "
                f"against {serial_s:.0f} s (from {len(serial_routes)} routes): "
                f"{serial_s / winner['wall_s']:.1f}×",
                flush=True,
            )
            if is_unsampled:
                best_index = min(range(len(routes)), key=lambda index: serial_results[index]["ms"])
                engines = [f"serial{best_index}.plan", f"{stem}.plan"]
                speedup = estimate_speedup(*benchmark_engines(directory, engines)[0])
                print(
                    f"  tuner:  {winner['build_route']}",
                    f"  serial: {routes[best_index]}",
                    f"  {speedup}",
                    sep="\n",
                    flush=True,
                )


if __name__ == "__main__":
    main()
