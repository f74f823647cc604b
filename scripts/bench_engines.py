"""Runs the default job on each model, and compares its engine with default and plain FP16 builds.

python scripts/bench_engines.py MODELS_DIR [NAME ...]
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median

from benchmarking import benchmark_engines, list_model_flags, run_tuning

import autotune
from autotune.benchmark.statistics import estimate_speedup
from autotune.report.layers import sum_times_by_kind

DEFAULT_MODELS = ["resnet50", "vit_s", "bert", "mobilenet", "convnext", "unet", "gpt2"]


def build_fp16_engine(directory: Path, name: str) -> None:
    flags = list_model_flags(directory)
    autotune.run(args=flags, fp16=True, skip_inference=True, save_engine=f"{name}.fp16.plan")


def format_slowest_layer_kinds(layers_ms: dict[str, float]) -> str:
    """Returns the five slowest layer kinds, each with its percentage of the total time."""
    times_by_kind = list(sum_times_by_kind(layers_ms).items())
    total_ms = sum(ms for _, ms in times_by_kind)
    return "; ".join(f"{ms / total_ms:.0%} {kind[-45:]}" for kind, ms in times_by_kind[:5])


def main(models_directory: Path, names: list[str]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(build_fp16_engine, [models_directory / name for name in names], names))
    speedups = {}
    for name in names:
        directory = models_directory / name
        try:
            winner = run_tuning(directory, name)
        except RuntimeError as error:
            print(f"{name} failed: {error}", flush=True)
            continue
        fp16_times_ms, tuned_times_ms = benchmark_engines(
            directory, [f"{name}.fp16.plan", f"{name}.plan"]
        )[0]
        speedup_over_fp16 = estimate_speedup(fp16_times_ms, tuned_times_ms).value
        speedups[name] = winner["speedup"], speedup_over_fp16
        print(
            f"{name}: default {winner['baseline_gpu_time_ms']:.3f} ms, "
            f"FP16 {median(fp16_times_ms):.3f} ms, tuned {winner['gpu_time_ms']:.3f} ms: "
            f"{winner['speedup']:.2f}× and {speedup_over_fp16:.2f}×; "
            f"loss {max(winner['accuracy_loss'].values()):.4f}; "
            f"{winner['checked_on']['runs']} runs checked; {winner['builds']} builds in "
            f"{winner['wall_s']:.0f} s\n  {winner['build_route']}",
            flush=True,
        )
        print(" ", format_slowest_layer_kinds(winner["layers_ms"]["winner"]), flush=True)
    if speedups:
        over_default, over_fp16 = map(geometric_mean, zip(*speedups.values(), strict=True))
        print(f"Geometric mean: {over_default:.2f}× the default, {over_fp16:.2f}× plain FP16")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:] or DEFAULT_MODELS)
