"""The tasks that time engines: one against the baseline, or several in the final benchmark."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from autotune.accuracy.references import References
from autotune.accuracy.result import AccuracyResult
from autotune.backends.base import Backend, GpuInterference
from autotune.benchmark import sampling
from autotune.benchmark.sampling import RoundSamples, Timer, Timing
from autotune.errors import RouteError, Status
from autotune.model.workload import Request, WeightedShape
from autotune.space.backend_knobs import BATCH
from autotune.tasks.context import TaskContext

if TYPE_CHECKING:
    from autotune.accuracy.checker import AccuracyChecker
    from autotune.model.tensors import Tensors

_MAX_ATTEMPTS = 3
# After timing, the requests of this many of the most frequent shapes are checked again.
_MAX_RECHECKED_SHAPES = 4


class EngineSpec(NamedTuple):
    engine: Path
    settings: Mapping[str, str]  # Those that the loader applies.
    use_shared_runtime_cache: bool = False  # With the kernels compiled for other engines.
    noise_factor: float = 1  # The rounding error of its precision, relative to FP16's.


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    verdict: AccuracyResult | None  # None when there is nothing to compare with.
    device_memory: int | None
    interference: GpuInterference
    seconds: Mapping[str, float]  # For loading, checking and timing.
    final_benchmark_s: float  # The estimated time of this engine there.
    report: str = ""
    lacks_graph: bool = False  # A CUDA graph was requested, but the engine cannot be captured.


@dataclass(frozen=True)
class InterleavedBenchmarkResult:
    """The measurements of the final benchmark, in the order of its engines."""

    samples: list[RoundSamples]
    interference: GpuInterference
    layers: Sequence[Mapping[str, float]]


class LoadedEngine:
    """An engine in a worker."""

    def __init__(
        self, context: TaskContext, backend: Backend, spec: EngineSpec, warm: bool = True
    ) -> None:
        engine, settings, use_shared_runtime_cache, _ = spec
        self._context, self._backend = context, backend
        self._batch = int(settings.get(BATCH.name, BATCH.default))
        # Even loading runs kernels, which would distort another worker's timing.
        with context.lock_gpu(backend.device, exclusive=False):
            self.runner = backend.load_engine(
                engine, settings, context.workload.signature, use_shared_runtime_cache
            )
            if warm:
                self.runner.set_inputs(self._load_inputs(context.workload.weighted_shapes[0]))

    def infer(self, request: Request) -> Tensors:
        from autotune.model.tensors import load_inputs

        inputs = load_inputs(request, self._context.workload.signature)
        with self._context.lock_gpu(self._backend.device, exclusive=False):
            self.runner.set_inputs(inputs, request.profile_index)
            return self.runner.compute_outputs()

    def create_timer(self, shape: WeightedShape) -> Timer:
        inputs = self._load_inputs(shape)
        with self._context.lock_gpu(self._backend.device, exclusive=False):
            self.runner.set_inputs(inputs)
        item_count = next((len(array) for array in inputs.values() if array.ndim), 1)
        objective = self._context.config.objective
        return Timer(
            self.runner.time_runs, self._backend.sampling, objective, shape.weight, item_count or 1
        )

    def _load_inputs(self, shape: WeightedShape) -> Tensors:
        from autotune.model.tensors import load_inputs, resize_array

        workload = self._context.workload
        inputs = load_inputs(shape.request, workload.signature)
        if not self._batch:
            return inputs
        profiles = workload.profiles[self._context.config.inputs.use_profile :][:1]
        batch_ranges = {
            k: v for p in profiles for k, v in p.items() if inputs[k].ndim and v.min[0] < v.max[0]
        }
        if not batch_ranges or any(
            not v.min[0] <= self._batch <= v.max[0] for v in batch_ranges.values()
        ):
            raise RouteError(Status.OVER_LIMIT, f"the profile has no batch size of {self._batch}")
        return inputs | {
            k: resize_array(inputs[k], (self._batch, *inputs[k].shape[1:])) for k in batch_ranges
        }


def measure_engine(
    context: TaskContext,
    device: int,
    spec: EngineSpec,
    baseline_spec: EngineSpec | None,
    references: References | None,
    best_ratio: float | None,
    report: bool = False,
) -> Measurement:
    """Checks the engine of `spec`, and times it in rounds with that of `baseline_spec`.

    Timing ends early if its ratio to the baseline is clearly above `best_ratio`.
    """
    backend, timing_config, rng = (
        context.create_backend(device),
        context.config.timing,
        random.Random(),
    )
    with context.lock_gpu(device, exclusive=False):
        start = time.monotonic()
        loaded = [LoadedEngine(context, backend, spec)]
        load_end = time.monotonic()
        checker = create_checker(context, spec)
        verdict = checker.check_outputs(loaded[0].infer, references) if references else None
        check_end = time.monotonic()
        loaded[0].runner.share_kernels()
        loaded += _load_engines(context, backend, [baseline_spec] if baseline_spec else [])
    best_ratio = 0 if verdict and verdict.failure else best_ratio
    samples_by_shape, interferences, timing_s = {}, [], 0.0
    for shape, timers in _create_timers(context, loaded):
        with context.lock_gpu(device, exclusive=True):
            timing_start = time.monotonic()
            paired_samples, interference = retry_on_interference(
                backend, partial(sampling.sample_pair, timers, timing_config, best_ratio, rng)
            )
            timing_s += time.monotonic() - timing_start
        samples_by_shape[shape.label] = paired_samples
        interferences.append(interference)
    text = ""
    if report:
        from autotune.tasks.run_report import describe_run

        first = context.workload.weighted_shapes[0]
        loaded[0].create_timer(first)
        with context.lock_gpu(device, exclusive=True):
            text = describe_run(context, loaded[0].runner, samples_by_shape[first.label].runs)
    if verdict and references and not verdict.failure:
        requests = (
            shape.request for shape in context.workload.weighted_shapes[:_MAX_RECHECKED_SHAPES]
        )
        indices = map(context.workload.requests.index, requests)
        recheck = checker.check_outputs(loaded[0].infer, references, indices)
        verdict = verdict.merge_recheck(recheck, "after the timed runs")
    round_count = fmean(len(paired.samples) for paired in samples_by_shape.values())
    sample_s = timing_s / (round_count * len(loaded))
    return Measurement(
        sampling.combine_shapes(samples_by_shape),
        verdict,
        loaded[0].runner.device_memory,
        _merge_interference(interferences),
        {"load": load_end - start, "check": check_end - load_end, "time": timing_s},
        load_end - start + sample_s * backend.sampling.final_rounds,
        text,
        loaded[0].runner.lacks_graph,
    )


def probe_engine(context: TaskContext, device: int, spec: EngineSpec) -> None:
    """Runs an engine once, which tests the machine and adds its kernels to the shared cache."""
    with context.lock_gpu(device, exclusive=False):
        runner = LoadedEngine(context, context.create_backend(device), spec).runner
        runner.compute_outputs()
    runner.share_kernels()


def benchmark_engines(
    context: TaskContext, device: int, specs: Sequence[EngineSpec], budget_s: float
) -> InterleavedBenchmarkResult:
    """Times the engines of `specs` in interleaved rounds, for about `budget_s` at most."""
    backend, rng, end = context.create_backend(device), random.Random(), time.monotonic() + budget_s
    loaded = _load_engines(context, backend, specs)
    shapes, interferences = dict[str, list[list[sampling.TimingSample]]](), []
    for shape, timers in _create_timers(context, loaded):
        share_s = (end - time.monotonic()) / (len(context.workload.weighted_shapes) - len(shapes))
        is_late = partial(_is_past, time.monotonic() + share_s)
        with context.lock_gpu(device, exclusive=True):
            take_rounds = partial(
                sampling.sample_rounds, timers, context.config.timing, rng, is_late
            )
            shapes[shape.label], interference = retry_on_interference(backend, take_rounds)
        interferences.append(interference)
    samples = sampling.combine_rounds(
        shapes, {shape.label: shape.weight for shape in context.workload.weighted_shapes}
    )
    for engine in loaded if len(shapes) > 1 else ():
        engine.create_timer(context.workload.weighted_shapes[0])
    return InterleavedBenchmarkResult(
        samples,
        _merge_interference(interferences),
        [engine.runner.measure_layer_times() for engine in loaded],
    )


def create_checker(context: TaskContext, spec: EngineSpec) -> AccuracyChecker:
    from autotune.accuracy.checker import AccuracyChecker

    return AccuracyChecker(
        context.workload, context.config.accuracy, context.config.directory, spec.noise_factor
    )


def _is_past(deadline: float) -> bool:
    return time.monotonic() > deadline


def _load_engines(
    context: TaskContext, backend: Backend, specs: Sequence[EngineSpec]
) -> list[LoadedEngine]:
    """Loads sequentially, since TensorRT-RTX compiles much more slowly from several threads."""
    return [LoadedEngine(context, backend, spec) for spec in specs]


def _create_timers(
    context: TaskContext, loaded: Sequence[LoadedEngine]
) -> Iterator[tuple[WeightedShape, list[Timer]]]:
    for shape in context.workload.weighted_shapes:
        yield shape, [engine.create_timer(shape) for engine in loaded]


def retry_on_interference[T](
    backend: Backend, measurement: Callable[[], T]
) -> tuple[T, GpuInterference]:
    """Repeats `measurement`, up to _MAX_ATTEMPTS times, while the GPU is shared or throttled."""
    interferences = []
    for _ in range(_MAX_ATTEMPTS):
        before, result, after = (
            backend.detect_interference(),
            measurement(),
            backend.detect_interference(),
        )
        interferences.append(_merge_interference([before, after]))
        if not interferences[-1].causes:
            causes = (
                f"measured again: {cause}" for cause in _merge_interference(interferences).causes
            )
            return result, interferences[-1]._replace(causes=tuple(causes))
    return result, _merge_interference(interferences)


def _merge_interference(interferences: Sequence[GpuInterference]) -> GpuInterference:
    columns = zip(*interferences, strict=True)
    return GpuInterference(
        *(tuple(sorted({x for part in column for x in part})) for column in columns)
    )
