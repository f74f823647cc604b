"""The report's charts, as Plotly figures."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from autotune.errors import truncate_text
from autotune.manifest import EngineManifest
from autotune.report.layers import compare_layer_times
from autotune.space.routes import Route

_GREEN, _RED, _GREY = "#2b7a3d", "#c0392b", "#7b8794"
_MAX_BARS = 16
_MAX_POINTS = 1000
_MAX_FITTED_SETTINGS = 500
_STAGE_LABELS = {
    "build_s": "Building",
    "load_s": "Loading and compiling kernels",
    "check_s": "Checking",
    "time_s": "Timing",
}


class Chart(NamedTuple):
    title: str
    caption: str
    figure: dict[str, Any]


class _Effect(NamedTuple):
    label: str
    log_factor: float  # The logarithm of the factor by which the setting multiplies the time.
    standard_error: float  # Of log_factor.


def build_charts(
    frame: pl.DataFrame, default_values: Mapping[str, str], winner: EngineManifest | None
) -> list[Chart]:
    """Returns the charts for which the table of routes, `frame`, and `winner` have data."""
    timed_routes = frame.filter(pl.col("score").is_not_null())
    return [
        *_plot_progress(timed_routes),
        *_plot_effects(timed_routes, default_values, winner),
        *_plot_accuracy(timed_routes),
        *_plot_layer_times(winner),
        *_plot_stage_times(frame),
    ]


def _format_label(text: str, max_length: int = 60) -> str:
    """Truncates `text` and escapes it, because Plotly interprets HTML tags in labels."""
    return html.escape(truncate_text(text, max_length), quote=False)


def _make_figure(
    traces: Sequence[dict[str, Any]], x_title: str, y_title: str = "", **layout: Any
) -> dict[str, Any]:
    axes = {
        "xaxis": {"title": {"text": x_title}, "automargin": True, **layout.pop("xaxis", {})},
        "yaxis": {"title": {"text": y_title}, "automargin": True, **layout.pop("yaxis", {})},
    }
    default_layout = {
        "margin": {"t": 10, "r": 10},
        "height": 330,
        "legend": {"orientation": "h", "y": 1.14},
    }
    return {"data": list(traces), "layout": axes | default_layout | layout}


def _make_bar_figure(
    labels: Sequence[str], x_title: str, *all_series: dict[str, Any]
) -> dict[str, Any]:
    indices = list(range(len(labels)))
    traces = [{"type": "bar", "orientation": "h", "y": indices, **series} for series in all_series]
    y_axis = {
        "tickvals": indices,
        "ticktext": list(map(_format_label, labels)),
        "autorange": "reversed",
    }
    return _make_figure(traces, x_title, yaxis=y_axis, height=max(200, 110 + 24 * len(labels)))


def _make_scatter_traces(
    frame: pl.DataFrame, x_column: str, y_column: str
) -> Iterator[dict[str, Any]]:
    for name, colour, passed in (("Passed", _GREEN, True), ("Rejected", _RED, False)):
        points = frame.filter((pl.col("status") == "ok") == passed)
        # Thousands of points would stall the browser. The subsample includes the fastest route.
        points = points.sort("score").gather_every(1 + len(points) // _MAX_POINTS)
        yield {
            "name": name,
            "mode": "markers",
            "x": points[x_column].to_list(),
            "y": points[y_column].to_list(),
            "text": [f"route {iteration}" for iteration in points["iter"]],
            "marker": {"color": colour, "opacity": 0.6, "size": 7 if len(frame) < 500 else 3},
        }


def _plot_progress(timed_routes: pl.DataFrame) -> Iterator[Chart]:
    if timed_routes.is_empty():
        return
    if timed_routes["elapsed_s"].has_nulls():
        x_column, x_title = "iter", "Route"
    else:
        x_column, x_title = "elapsed_s", "Elapsed seconds"
    passed_routes = timed_routes.filter(pl.col("status") == "ok").sort(x_column)
    best_line = {
        "name": "Best so far",
        "mode": "lines",
        "x": passed_routes[x_column].to_list(),
        "y": passed_routes["score"].cum_min().to_list(),
        "line": {"shape": "hv", "color": _GREY},
    }
    traces = [*_make_scatter_traces(timed_routes, x_column, "score"), best_line]
    yield Chart(
        "Best time during the sweep",
        f"Each point is one route. At most {_MAX_POINTS} of each colour are drawn.",
        _make_figure(traces, x_title, "ms"),
    )


def _plot_effects(
    timed_routes: pl.DataFrame, default_values: Mapping[str, str], winner: EngineManifest | None
) -> Iterator[Chart]:
    if winner and winner["effects"]:
        effects = [
            _Effect(
                " ".join(effect["settings"]),
                math.log(effect["time_factor"]),
                effect["log_standard_error"],
            )
            for effect in winner["effects"]
        ]
        method = "Estimated by the adaptive search."
    else:
        effects = _fit_effects(timed_routes, default_values)
        method = "Estimated by a least-squares fit to the logarithm of the time."
    if not effects:
        return
    effects = sorted(effects, key=lambda effect: -abs(effect.log_factor))[:_MAX_BARS]
    effects.sort(key=lambda effect: effect.log_factor)
    error_percents = [
        200 * effect.standard_error * math.exp(effect.log_factor) for effect in effects
    ]
    bars = {
        "x": [100 * math.expm1(effect.log_factor) for effect in effects],
        "error_x": {"array": error_percents, "color": _GREY},
        "marker": {"color": [_GREEN if effect.log_factor < 0 else _RED for effect in effects]},
    }
    yield Chart(
        "Each setting's effect",
        f"{method} Negative is faster. Error bars show two standard errors.",
        _make_bar_figure([effect.label for effect in effects], "Change in time (%)", bars),
    )


def _fit_effects(timed_routes: pl.DataFrame, default_values: Mapping[str, str]) -> list[_Effect]:
    """Regresses the log score on the most frequent non-default settings that vary among routes."""
    default_settings = set(Route.from_values(default_values))
    rows_by_setting: dict[str, list[int]] = {}
    for index, route in enumerate(timed_routes["build_route"]):
        for setting in set(route.split()) - default_settings:
            rows_by_setting.setdefault(setting, []).append(index)
    row_count = len(timed_routes)
    settings = [setting for setting, rows in rows_by_setting.items() if len(rows) < row_count]
    settings.sort(key=lambda setting: (-len(rows_by_setting[setting]), setting))
    settings = settings[:_MAX_FITTED_SETTINGS]

    design = np.zeros((row_count, 1 + len(settings)))
    design[:, 0] = 1
    for column, setting in enumerate(settings, 1):
        design[rows_by_setting[setting], column] = 1
    log_scores = np.log(timed_routes["score"].to_numpy())
    inverse_gram = np.linalg.pinv(design.T @ design)
    coefficients = inverse_gram @ design.T @ log_scores
    residuals = log_scores - design @ coefficients
    degrees_of_freedom = row_count - design.shape[1]
    variance = np.sum(residuals**2) / degrees_of_freedom if degrees_of_freedom > 0 else 0
    standard_errors = np.sqrt(np.abs(inverse_gram.diagonal()) * variance)
    return list(map(_Effect, settings, coefficients[1:].tolist(), standard_errors[1:].tolist()))


def _plot_accuracy(timed_routes: pl.DataFrame) -> Iterator[Chart]:
    checked_routes = timed_routes.filter(pl.col("accuracy_loss").is_not_null())
    if checked_routes.is_empty():
        return
    clipped_routes = checked_routes.with_columns(pl.col("accuracy_loss").clip(1e-9, 1e3))
    figure = _make_figure(
        list(_make_scatter_traces(clipped_routes, "accuracy_loss", "score")),
        "Worst accuracy loss",
        "ms",
        xaxis={"type": "log", "exponentformat": "power"},
    )
    caption = "Each point is one route. Losses are clipped to the range 1e-9 to 1e3."
    yield Chart("Speed against accuracy", caption, figure)


def _plot_layer_times(winner: EngineManifest | None) -> Iterator[Chart]:
    layer_times = compare_layer_times(winner["layers_ms"])[:_MAX_BARS] if winner else []
    if not layer_times:
        return
    names, baseline_ms, winner_ms = zip(*layer_times, strict=True)
    series = (
        {"name": "Default", "x": baseline_ms, "marker": {"color": _GREY}},
        {"name": "Winner", "x": winner_ms, "marker": {"color": _GREEN}},
    )
    caption = (
        "Each row sums the layers whose names differ only in numbers. A row with one bar has no "
        "match in the other engine, usually because TensorRT fused those operations differently "
        "there, so that their time is under another name."
    )
    yield Chart("The layers that gained most", caption, _make_bar_figure(names, "ms", *series))


def _plot_stage_times(frame: pl.DataFrame) -> Iterator[Chart]:
    # Routes that share a build or a measurement repeat its durations, which must count once.
    builds = frame.unique(["engine_sha256", "build_s"])
    measurements = frame.unique(["engine_sha256", "load_s", "time_s"])
    seconds = [(builds if key == "build_s" else measurements)[key].sum() for key in _STAGE_LABELS]
    if not any(seconds):
        return
    figure = _make_bar_figure(
        list(_STAGE_LABELS.values()), "Worker seconds", {"x": seconds, "marker": {"color": _GREY}}
    )
    caption = "Summed over all workers. They run in parallel, so the total can exceed wall time."
    yield Chart("Tuning time by stage", caption, figure)
