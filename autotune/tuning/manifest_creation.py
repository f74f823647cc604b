"""Creates the winner file from the final benchmark and the final check."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict
from statistics import median

from autotune.benchmark.statistics import Speedup, estimate_speedup
from autotune.manifest import CheckedRequests, EngineManifest, EngineTiming, RejectedRoute
from autotune.model.workload import Profile, find_static_profile, format_shape
from autotune.space.backend_knobs import HOT_SHAPES
from autotune.space.knobs import Stage
from autotune.space.model_knobs import SOURCE
from autotune.space.nodes import NONE, parse_nodes
from autotune.space.routes import Route
from autotune.store.cache import FORMAT_VERSION
from autotune.store.identity import compute_rows_sha256
from autotune.store.rows import Row
from autotune.tuning.benchmarker import EngineKey
from autotune.tuning.evaluator import TrialEvaluator
from autotune.tuning.selection import SelectionResult
from autotune.tuning.sweep import Sweep

_MAX_LAYERS = 400
# A rejected route is reported if it is this many times as fast as the winner.
_MIN_REJECTED_SPEEDUP = 1.1
# Rejected routes within this factor of the fastest count as equally fast.
_EQUAL_SPEED = 1.03


def create_manifest(sweep: Sweep, selection: SelectionResult, stop_reason: str) -> EngineManifest:
    evaluator, row = sweep.evaluator, selection.winner
    job, tuned = evaluator.job, evaluator.get_engine_key(row)
    plain = tuned.plain
    default = evaluator.get_engine_key(selection.baseline) if selection.baseline.ms else None

    def measure_gain(
        engine_key: EngineKey, reference_key: EngineKey | None = default
    ) -> Speedup | None:
        return reference_key and estimate_speedup(
            selection.get_samples(reference_key).scores,
            selection.get_samples(engine_key).scores,
            selection.candidate_count,
        )

    def describe_timing(engine_key: EngineKey) -> EngineTiming:
        speedup, samples = measure_gain(engine_key), selection.get_samples(engine_key)
        runtime = Route.from_values(
            {name: knob.default for name, knob in job.knobs.items()}
        ).select_stages(Stage.RUNTIME)
        return {
            "gpu_time_ms": median(samples.ms),
            "score": median(samples.scores),
            "speedup": speedup.value if speedup else None,
            "speedup_interval": [speedup.low, speedup.high] if speedup else None,
            "shapes_ms": samples.shapes_ms,
            "runtime": runtime.with_values(
                engine_key.settings.select_stages(Stage.RUNTIME).values
            ).values,
        }

    has_hot_shapes = tuned.settings.values.get(HOT_SHAPES.name) == "on"
    profiles = (
        job.workload.get_profiles_with_hot_shapes() if has_hot_shapes else job.workload.profiles
    )
    use_profile, production_engine = job.config.inputs.use_profile, selection.production_engine
    production_speedup = (
        measure_gain(plain, evaluator.get_engine_key(production_engine))
        if production_engine and production_engine.passed
        else None
    )
    return {
        "format_version": FORMAT_VERSION,
        "build_route": None if selection.is_production_engine else str(row.route),
        "improved": not selection.is_production_engine
        and bool((speedup := measure_gain(tuned)) and speedup.is_gain),
        "baseline_gpu_time_ms": median(selection.get_samples(default).ms) if default else None,
        **describe_timing(plain),
        "with_loader": None if tuned == plain else describe_timing(tuned),
        "objective": job.config.objective.name,
        "accuracy_loss": row.losses or {},
        "accuracy_extras": row.details.get("accuracy_extras", {}),
        "checked_on": _describe_requests(evaluator, selection.checked_run_count),
        "faster_rejected": _find_faster_rejected(sweep, row),
        "sweep_id": sweep.cache.header["sweep_id"],
        "digests": sweep.cache.header["digests"],
        "rows_sha256": compute_rows_sha256(sweep.cache),
        "engine_sha256": tuned.sha256,
        "baseline_failed": not selection.baseline.passed,
        "baseline_error": selection.baseline.error,
        "baseline_engine_kept": selection.is_production_engine,
        "baseline_engine_sha256": sweep.production_sha256,
        "baseline_engine_excluded": selection.production_exclusion,
        "speedup_over_baseline_engine": production_speedup.value if production_speedup else None,
        "signature": asdict(job.workload.signature),
        "use_profile": use_profile,
        "profiles": [_format_profile(profile) for profile in profiles],
        "profile_of_shape": {
            label: find_static_profile(
                profiles if has_hot_shapes else (), request.shapes, use_profile
            )
            for label, request, _ in job.workload.weighted_shapes
            if profiles
        },
        "nodes_in_fp32": _describe_fp32_nodes(
            evaluator, row.route, row.details.get("fp32_nodes", NONE)
        ),
        "effects": [
            {
                "settings": effect.settings,
                "time_factor": math.exp(effect.change),
                "log_standard_error": effect.standard_error,
            }
            for effect in sweep.search.estimate_effects(row.route)
        ],
        "race": {
            "rounds": len(selection.get_samples(plain).scores),
            "entrants": [
                {
                    "build_route": str(candidate.route),
                    "engine_sha256": key.sha256,
                    "loader": str(key.settings),
                    "gpu_time_ms": median(selection.get_samples(key).ms),
                    "scores": selection.get_samples(key).scores,
                }
                for key, candidate in selection.candidates.items()
            ],
            "disturbed": selection.benchmark.interference.causes,
            "unwatched": selection.benchmark.interference.unknown,
        },
        "layers_ms": {
            name: _select_slowest_layers(
                selection.benchmark.layers[list(selection.candidates).index(key)]
            )
            for name, key in (("baseline", default), ("winner", tuned))
            if key
        },
        "stop_reason": stop_reason,
        "routes": len(sweep.cache.rows),
        "builds": evaluator.build_cache.build_count,
        "distinct_engines": len(
            {r.engine for r in (selection.baseline, *sweep.cache.rows)} - {None}
        ),
        "elapsed_s": sweep.elapsed_s,
        "environment": dict(job.environment),
    }


def _find_faster_rejected(sweep: Sweep, winner: Row) -> RejectedRoute | None:
    """Describes the most accurate of the fastest routes that only the accuracy check ruled out."""
    faster = [row for row in sweep.rejected if row.rank * _MIN_REJECTED_SPEEDUP <= winner.rank]
    fastest = [row for row in faster if row.rank <= _EQUAL_SPEED * faster[0].rank]
    if not fastest:
        return None
    row = min(fastest, key=lambda row: row.max_loss)
    return {
        "build_route": str(row.route),
        "changes": str(sweep.evaluator.plan.space.get_changes(row.route)),
        "speedup_over_winner": winner.rank / row.rank,
        "accuracy_loss": row.losses,
        "error_message": row.error,
        "accepting_flags": row.details["accepting_flags"],
    }


def _describe_requests(evaluator: TrialEvaluator, run_count: int) -> CheckedRequests:
    references, workload = evaluator.benchmarker.get_references(), evaluator.job.workload
    requests = [workload.requests[index] for index in references.request_indices]
    return {
        "reference": references.source,
        "reference_files": references.has_files,
        "real_requests": sum(request.is_user_provided for request in requests),
        "held_back": [r.label for r in requests if r.is_held_out and r.is_user_provided],
        "made_up": [r.label for r in requests if not r.is_user_provided],
        "inputs_sha256": workload.digests["inputs"],
        "runs": run_count,
    }


def _format_profile(profile: Profile) -> dict[str, dict[str, str]]:
    return {
        name: {k: format_shape(v) for k, v in shape_range._asdict().items()}
        for name, shape_range in profile.items()
    }


def _describe_fp32_nodes(evaluator: TrialEvaluator, route: Route, nodes: str) -> dict[str, str]:
    """Returns labels by node index. Only those of the --onnx model have node names."""
    is_variant = route.values.get(SOURCE.name, SOURCE.default) != SOURCE.default
    labels = evaluator.plan.analysis.node_labels
    return {str(i): f"node {i}" if is_variant else labels[i] for i in sorted(parse_nodes(nodes))}


def _select_slowest_layers(layers: Mapping[str, float]) -> dict[str, float]:
    ranked = sorted(layers.items(), key=lambda layer: -layer[1])[:_MAX_LAYERS]
    return {name[:200]: round(ms, 5) for name, ms in ranked}
