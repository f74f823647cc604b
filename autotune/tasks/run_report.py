"""trtexec's summary and exports for the timed runs of one engine."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

from autotune.backends.base import Runner
from autotune.benchmark.samples import TIMESTAMP_KEYS, InferenceTimestamps
from autotune.benchmark.sampling import compute_percentile, compute_span_ms
from autotune.config import ReportConfig
from autotune.model.workload import format_shape
from autotune.store.atomic import write_bytes, write_json
from autotune.tasks.context import TaskContext

if TYPE_CHECKING:
    from autotune.model.tensors import Tensors


def describe_run(
    context: TaskContext, runner: Runner, samples: Sequence[Sequence[InferenceTimestamps]]
) -> str:
    """`runner` holds the most frequent request. Writes the files, and returns what to print."""
    reports = context.config.reports
    runs = _concatenate_samples(samples)
    if path := reports.export_times:
        write_json(path, list(map(_describe_inference, runs)))
    return "\n".join(
        filter(
            None,
            (
                *_report_tensors(context, runner),
                runner.write_reports(),
                *_format_summary(runs, reports),
            ),
        )
    )


def _concatenate_samples(
    samples: Sequence[Sequence[InferenceTimestamps]],
) -> list[InferenceTimestamps]:
    """Returns the runs on one time axis, with no gaps. Each sample has its own origin."""
    runs, offset = list[InferenceTimestamps](), 0.0
    for sample in samples:
        shift = offset - min(run.h2d_start for run in sample)
        runs += [InferenceTimestamps(*(timestamp + shift for timestamp in run)) for run in sample]
        offset += compute_span_ms(sample)
    return runs


def _describe_inference(run: InferenceTimestamps) -> dict[str, float]:
    parts = {
        "h2dMs": run.h2d_end - run.h2d_start,
        "computeMs": run.compute_ms,
        "d2hMs": run.d2h_end - run.d2h_start,
    }
    return {
        **dict(zip(TIMESTAMP_KEYS, run, strict=True)),
        **parts,
        "latencyMs": sum(parts.values()),
    }


def _format_summary(runs: Sequence[InferenceTimestamps], reports: ReportConfig) -> Iterator[str]:
    entries = list(map(_describe_inference, runs))
    if group := reports.avg_runs:
        for start in range(0, len(runs) - group + 1, group):
            mean = fmean(run.compute_ms for run in runs[start : start + group])
            yield f"Average on {group} runs - GPU latency: {mean:g} ms"
    yield "=== Performance summary ==="
    yield f"Throughput: {1e3 * len(runs) / compute_span_ms(runs):g} qps"
    for title, times in (
        ("Latency", [entry["latencyMs"] for entry in entries]),
        ("Enqueue Time", [run.enqueue_end - run.enqueue_start for run in runs]),
        ("H2D Latency", [entry["h2dMs"] for entry in entries]),
        ("GPU Compute Time", [entry["computeMs"] for entry in entries]),
        ("D2H Latency", [entry["d2hMs"] for entry in entries]),
    ):
        figures = {
            "min": min(times),
            "max": max(times),
            "mean": fmean(times),
            "median": median(times),
        }
        figures |= {
            f"percentile({p:g}%)": compute_percentile(times, p)
            for p in reports.percentile or (90, 95, 99)
        }
        yield f"{title}: {', '.join(f'{name} = {ms:g} ms' for name, ms in figures.items())}"
    yield f"Total Host Walltime: {compute_span_ms(runs) / 1e3:g} s"
    yield f"Total GPU Compute Time: {sum(run.compute_ms for run in runs) / 1e3:g} s"


def _report_tensors(context: TaskContext, runner: Runner) -> Iterator[str]:
    from autotune.model.tensors import load_inputs

    reports = context.config.reports
    if not (reports.dump_output or reports.export_output or reports.dump_raw_bindings_to_file):
        return
    outputs = runner.compute_outputs()
    if reports.dump_output:
        for name, array in outputs.items():
            yield f"{name}: ({format_shape(array.shape)})\n{' '.join(map(str, array.ravel()))}"
    if path := reports.export_output:
        write_json(path, list(_serialize_outputs(outputs)))
    if reports.dump_raw_bindings_to_file:
        inputs = load_inputs(
            context.workload.weighted_shapes[0].request, context.workload.signature
        )
        for side, tensors in (("input", inputs), ("output", outputs)):
            for name, array in tensors.items():
                kind = array.dtype.name.replace("bfloat", "bf").replace("float", "fp")
                parts = [
                    re.sub(r"[^\w.-]|^\.", "_", name),
                    side,
                    *map(str, array.shape),
                    kind,
                    "raw",
                ]
                write_bytes(context.config.directory / ".".join(parts), array.tobytes())


def _serialize_outputs(outputs: Tensors) -> Iterator[dict[str, Any]]:
    for name, array in outputs.items():
        values = (array if array.dtype.isbuiltin == 1 else array.astype(float)).ravel().tolist()
        values = [value if math.isfinite(value) else None for value in values]  # JSON has no NaN.
        yield {"name": name, "dimensions": "x".join(map(str, array.shape)), "values": values}
