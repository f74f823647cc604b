"""Formats a winner file as text, for the terminal and the HTML report."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence

from autotune.errors import Status
from autotune.manifest import CheckedRequests, EngineManifest, EngineTiming, SettingEffect
from autotune.store.rows import Row

_STOP_REASONS = {
    "finished": "the search finished",
    "max_builds": "--maxBuilds was reached",
    "time_out": "--tuningTimeOut was reached",
}
_MAX_LISTED_ITEMS = 8


def summarize_winner(winner: EngineManifest, rows: Sequence[Row]) -> dict[str, str]:
    """Returns the summary's lines by title, in display order."""
    lines = {"Winner": _describe_route(winner, rows), "Time": _describe_time(winner, winner)}
    if rejected := winner.get("faster_rejected"):
        lines["Faster, rejected"] = (
            f"{rejected['changes'] or 'the default route'} is "
            f"{rejected['speedup_over_winner']:.2f}× as fast as the winner, but "
            f"{rejected['error_message']}. To accept it, run with "
            f"--continue {shlex.join(rejected['accepting_flags'])}"
        )
    if loader_timing := winner["with_loader"]:
        lines["Runtime settings"] = _describe_loader_gain(loader_timing, winner)
    if winner["baseline_failed"]:
        lines["Default engine"] = f"failed: {winner['baseline_error']}"
    if speedup := winner["speedup_over_baseline_engine"]:
        lines["Against yours"] = f"{speedup:.3f}× as fast as --baselineEngine"
        if reason := winner.get("baseline_engine_excluded"):
            lines["Against yours"] += f", which was timed for comparison only: {reason}"
    metrics = {**winner["accuracy_loss"], **winner["accuracy_extras"]}
    lines["Accuracy loss"] = _join_items([f"{name} {value:.3g}" for name, value in metrics.items()])
    lines["Checked on"] = _describe_requests(winner["checked_on"])
    if fp32_nodes := winner["nodes_in_fp32"]:
        lines["Kept in FP32"] = _join_items(list(fp32_nodes.values()))
    if effects := winner["effects"]:
        lines["Effects on time"] = _join_items(list(map(_describe_effect, effects)))
    if causes := winner["race"]["disturbed"]:
        lines["Interference"] = "; ".join(causes)
    lines["Sweep"] = (
        f"{winner['routes']} routes, {winner['builds']} builds, "
        f"{winner['distinct_engines']} distinct engines, {winner['elapsed_s']:.0f} s; "
        f"{_STOP_REASONS[winner['stop_reason']]}"
    )
    return lines


def describe_missing_gain(winner: EngineManifest, rows: Sequence[Row]) -> str:
    """Returns why the winner is no faster than the default, from the other routes' statuses."""
    other_rows = [row for row in rows if str(row.route) != winner["build_route"]]
    counts = Counter(row.status for row in other_rows)
    rejected_count = counts[Status.WRONG_OUTPUTS] + counts[Status.OVER_LIMIT]
    failed_count = len(other_rows) - rejected_count - counts[Status.OK]
    reasons = {
        f"nothing to gain beyond noise in {counts[Status.OK]} other route(s)": counts[Status.OK],
        f"{rejected_count} other route(s) rejected": rejected_count,
        f"{failed_count} other route(s) failed": failed_count,
        "other routes were not tried": not other_rows,
    }
    return "; ".join(reason for reason, applies in reasons.items() if applies)


def _describe_route(winner: EngineManifest, rows: Sequence[Row]) -> str:
    if winner["baseline_engine_kept"]:
        return "--baselineEngine stays: no route is significantly faster"
    route = winner["build_route"] or "the default route"
    if winner["improved"] or winner["baseline_failed"]:
        return str(route)
    return f"{route} ({describe_missing_gain(winner, rows)})"


def _describe_time(timing: EngineTiming, winner: EngineManifest) -> str:
    text = f"{timing['gpu_time_ms']:.4g} ms"
    speedup, interval = timing["speedup"], timing["speedup_interval"]
    if speedup is None or interval is None:
        return text
    lower_bound, upper_bound = interval
    objective = "" if winner["objective"] == "latency" else f" in {winner['objective']}"
    return (
        f"{text} against the default's {winner['baseline_gpu_time_ms']:.4g} ms: "
        f"{speedup:.3f}×{objective} (99 % interval {lower_bound:.3f} to {upper_bound:.3f})"
    )


def _describe_loader_gain(loader_timing: EngineTiming, winner: EngineManifest) -> str:
    """Returns the time with tuned runtime settings, and the settings that a loader must apply."""
    changes = [
        f"{knob}={value}"
        for knob, value in loader_timing["runtime"].items()
        if winner["runtime"][knob] != value
    ]
    if any(winner["profile_of_shape"].values()):
        changes.append("each shape's profile from profile_of_shape")
    settings = " and ".join(changes) or "the settings under with_loader"
    return f"{_describe_time(loader_timing, winner)}, if your application uses {settings}"


def _describe_requests(requests: CheckedRequests) -> str:
    reference_files = "your files and " if requests["reference_files"] else ""
    text = (
        f"{requests['real_requests']} real and {len(requests['made_up'])} synthetic request(s), "
        f"against {reference_files}{requests['reference']}"
    )
    if "runs" in requests:
        text += f"; {requests['runs']} runs of the winner passed"
    return text


def _describe_effect(effect: SettingEffect) -> str:
    time_factor = effect["time_factor"]
    margin = 2 * effect["log_standard_error"] * time_factor
    return f"{' '.join(effect['settings'])} {time_factor - 1:+.1%} ± {margin:.1%}"


def _join_items(items: list[str]) -> str:
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(items[:_MAX_LISTED_ITEMS]) + suffix
