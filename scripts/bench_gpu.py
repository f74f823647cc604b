"""Runs the GPU measurements of docs/performance.md that have no script of their own.

    python scripts/bench_gpu.py MODELS_DIR SECTION ...

The sections, and the models that they need: self_race and adaptive (resnet50), hot_shapes and
dynamic (bert_dynamic), decoder (gpt2_cache), spare_rows (both of those), large (large), and
intermittent (resnet50-b1, from export_corpus.py).
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import median

from benchmarking import benchmark_engines, list_model_flags, run_tuning

import autotune
from autotune.benchmark.statistics import estimate_speedup

RESNET_SPACE = (
    "-model:precision=[source|fp16|bf16] -model:space_to_depth=[off|on|padded] "
    "-model:merge_shortcuts=[off|on] -model:pad_channels=[off|on] "
    "-builder:optimization_level=[1|3|5]"
)
HOT_SHAPES_KNOB = "-builder:hot_shapes"
HOT_SHAPES_SPACE = (
    "-model:precision=fp16 -model:attention=on -model:merge_projections=on -model:prune_rows=on "
    f"-model:tanh_gelu=[off|exp] -model:drop_guards=[off|on] {HOT_SHAPES_KNOB}=[off|on]"
)
REPEAT_COUNT = 20


def format_summary(winner: dict) -> str:
    timing = winner["with_loader"] or winner
    return (
        f"{winner['builds']} builds in {winner['wall_s']:.0f} s; {timing['gpu_time_ms']:.3f} ms, "
        f"{timing['speedup']:.2f}× the default; {winner['build_route']}"
    )


def count_false_speedups(models_directory: Path) -> None:
    """Benchmarks one engine against itself, so that every significant speedup is spurious."""
    directory = models_directory / "resnet50"
    autotune.run(args=list_model_flags(directory), skip_inference=True, save_engine="same.plan")
    results = benchmark_engines(directory, ["same.plan"] * 2, REPEAT_COUNT)
    speedups = [estimate_speedup(*times_ms) for times_ms in results]
    significant_count = sum(speedup.is_gain for speedup in speedups)
    ratios = [speedup.value for speedup in speedups]
    print(
        f"{significant_count} of {REPEAT_COUNT} claim a gain; "
        f"{min(ratios):.4f}× to {max(ratios):.4f}×"
    )


def count_intermittent_exports(models_directory: Path) -> None:
    """Counts exports of a ResNet-50 engine whose outputs TensorRT-RTX intermittently corrupts."""

    def try_export(attempt: int) -> str:
        """Returns the error, or "". Odd attempts are single runs and even attempts are sweeps."""
        arguments = {
            "args": list_model_flags(models_directory / "resnet50-b1"),
            "save_engine": f"{attempt}.plan",
        }
        try:
            if attempt % 2:
                return autotune.run(**arguments).failure
            autotune.tune(expression="-runtime:cuda_graph=[on|off]", cache=None, **arguments)
        except autotune.TuneError as error:
            return str(error)
        return ""

    with ThreadPoolExecutor(5) as pool:
        print(*pool.map(try_export, range(REPEAT_COUNT)), sep="\n")
    export_count = sum(Path(f"{attempt}.plan").exists() for attempt in range(REPEAT_COUNT))
    print(f"Exported in {export_count} of {REPEAT_COUNT} attempts")


def compare_adaptive_with_full(models_directory: Path) -> None:
    for search in ("full", "adaptive"):
        flags = (f"--tuneBuildRoutes={RESNET_SPACE}", f"--tuningSearch={search}")
        print(
            search,
            format_summary(run_tuning(models_directory / "resnet50", f"resnet50-{search}", *flags)),
        )
    engines = ["resnet50-full.plan", "resnet50-adaptive.plan"]
    full_times_ms, adaptive_times_ms = benchmark_engines(models_directory / "resnet50", engines)[0]
    print("adaptive's engine against full's:", estimate_speedup(full_times_ms, adaptive_times_ms))


def benchmark_hot_shapes(models_directory: Path) -> None:
    """Compares the winner with three engines that have a single wide profile.

    They are the fastest such engine, the winner's route with hot_shapes=off, and plain FP16.
    """
    directory = models_directory / "bert_dynamic"
    autotune.run(
        args=list_model_flags(directory), fp16=True, skip_inference=True, save_engine="wide.plan"
    )
    flags = (f"--tuneBuildRoutes={HOT_SHAPES_SPACE}", "--tuningSearch=full", "--saveAllEngines")
    winner = run_tuning(directory, "hot_shapes", *flags)
    print(format_summary(winner), winner["accuracy_loss"])
    if not winner["with_loader"]:
        sys.exit(
            f"Expected a winner with {HOT_SHAPES_KNOB}=on; "
            f"got {winner['build_route']}. See hot_shapes.log."
        )
    rows = autotune.load("hot_shapes.json").rows
    wide_rows = {
        str(row.route): row
        for row in rows
        if row.score and row.route.values[HOT_SHAPES_KNOB] == "off"
    }
    wide_route = winner["build_route"].replace(f"{HOT_SHAPES_KNOB}=on", f"{HOT_SHAPES_KNOB}=off")
    comparison_rows = {
        "the fastest": min(wide_rows.values(), key=attrgetter("score")),
        "the same route with hot_shapes=off": wide_rows.get(wide_route),
    }
    engines = {
        name: f"hot_shapes.plan.iter{row.iter}" for name, row in comparison_rows.items() if row
    }
    engines["plain FP16"] = "wide.plan"
    engine_paths = ["hot_shapes.plan", *engines.values()]
    hot_times_ms, *other_times_ms = benchmark_engines(
        directory, engine_paths, 1, {HOT_SHAPES_KNOB: "on"}
    )[0]
    for name, times_ms in zip(engines, other_times_ms, strict=True):
        print(
            f"{median(hot_times_ms):.3f} ms against {name}, {median(times_ms):.3f} ms: "
            f"{estimate_speedup(times_ms, hot_times_ms)}"
        )


def tune_dynamic_model(models_directory: Path) -> None:
    winner = run_tuning(models_directory / "bert_dynamic", "dynamic")
    print(format_summary(winner), winner["accuracy_loss"], winner["effects"])


def tune_decoder(models_directory: Path) -> None:
    expression = "--tuneBuildRoutes=-model:precision=[source|fp16]"
    accuracy_flags = ("--accuracyAlgorithm=nextToken", "--accuracyThreshold=0.02", "--topK=50")
    winner = run_tuning(
        models_directory / "gpt2_cache",
        "decoder",
        expression,
        "--tuningSearch=full",
        *accuracy_flags,
    )
    print(format_summary(winner), winner["accuracy_loss"]["logits"], winner["accuracy_extras"])


def benchmark_row_padding(models_directory: Path) -> None:
    def build_engine(name: str, setting: str) -> str:
        engine = f"{name}.pad_rows={setting}.plan"
        route = f"-model:precision=fp16 -model:pad_rows={setting}"
        flags = list_model_flags(models_directory / name)
        autotune.run(args=flags, route=route, skip_inference=True, save_engine=engine)
        return engine

    for name in ("bert_dynamic", "gpt2_cache"):
        with ThreadPoolExecutor() as pool:
            engines = list(pool.map(partial(build_engine, name), ("on", "off")))
        padded_times_ms, unpadded_times_ms = benchmark_engines(models_directory / name, engines)[0]
        print(
            f"{name}: {median(padded_times_ms):.3f} ms with, "
            f"{median(unpadded_times_ms):.3f} ms without: "
            f"{estimate_speedup(padded_times_ms, unpadded_times_ms)}",
            flush=True,
        )


def tune_large_model(models_directory: Path) -> None:
    winner = run_tuning(
        models_directory / "large", "large", "--tuneBuildRoutes=-model:precision=[source|fp16]"
    )
    print(format_summary(winner), f"; the parent peaked at {winner['parent_bytes'] / 1e6:.0f} MB")


SECTIONS = {
    "self_race": count_false_speedups,
    "intermittent": count_intermittent_exports,
    "adaptive": compare_adaptive_with_full,
    "hot_shapes": benchmark_hot_shapes,
    "dynamic": tune_dynamic_model,
    "decoder": tune_decoder,
    "spare_rows": benchmark_row_padding,
    "large": tune_large_model,
}

if __name__ == "__main__":
    for section_name in sys.argv[2:]:
        print(f"{section_name}:", flush=True)
        SECTIONS[section_name](Path(sys.argv[1]).absolute())
