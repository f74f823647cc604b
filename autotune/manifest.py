"""The winner file, which ties a delivered engine to what it was checked against.

cache/schema.json describes each key. A `NotRequired` key is absent from files of version 0.4.2.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict


class EngineTiming(TypedDict):
    """An engine's results in the final benchmark, under one set of runtime settings."""

    gpu_time_ms: float
    score: float
    speedup: float | None  # None if the default engine could not be timed.
    speedup_interval: Sequence[float] | None
    shapes_ms: Mapping[str, float]
    runtime: Mapping[str, str]


class CheckedRequests(TypedDict):
    reference: str
    reference_files: bool
    real_requests: int
    held_back: list[str]
    made_up: list[str]
    inputs_sha256: str
    runs: NotRequired[int]


class RejectedRoute(TypedDict):
    build_route: str
    changes: str
    speedup_over_winner: float
    accuracy_loss: Mapping[str, float] | None
    error_message: str
    accepting_flags: list[str]


class SettingEffect(TypedDict):
    settings: Sequence[str]
    time_factor: float
    log_standard_error: float


class BenchmarkedEngine(TypedDict):
    build_route: str
    engine_sha256: str
    loader: str
    gpu_time_ms: float
    scores: list[float]


class FinalBenchmark(TypedDict):
    rounds: int
    entrants: list[BenchmarkedEngine]
    disturbed: Sequence[str]
    unwatched: Sequence[str]


class EngineManifest(EngineTiming):
    """The inherited keys describe the engine in a loader that applies no tuned settings."""

    format_version: int
    build_route: str | None  # None if --baselineEngine has won.
    improved: bool
    baseline_gpu_time_ms: float | None
    with_loader: EngineTiming | None
    objective: str
    accuracy_loss: Mapping[str, float]
    accuracy_extras: Mapping[str, float]
    checked_on: CheckedRequests
    faster_rejected: NotRequired[RejectedRoute | None]
    sweep_id: NotRequired[str]
    digests: NotRequired[Mapping[str, str]]
    rows_sha256: NotRequired[str]
    engine_sha256: str
    baseline_failed: bool
    baseline_error: str
    baseline_engine_kept: bool
    baseline_engine_sha256: NotRequired[str | None]
    baseline_engine_excluded: NotRequired[str]
    speedup_over_baseline_engine: float | None
    signature: Mapping[str, Any]
    use_profile: int
    profiles: list[dict[str, dict[str, str]]]
    profile_of_shape: Mapping[str, int]
    nodes_in_fp32: Mapping[str, str]
    effects: list[SettingEffect]
    race: FinalBenchmark
    layers_ms: Mapping[str, Mapping[str, float]]
    stop_reason: str
    routes: int
    builds: int
    distinct_engines: int
    elapsed_s: float
    environment: Mapping[str, str]
