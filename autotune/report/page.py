"""The HTML report: one self-contained file that works offline."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import jinja2
import polars as pl
from plotly.offline import get_plotlyjs

from autotune.errors import escape_controls
from autotune.flags.table import FLAGS, Trait
from autotune.manifest import EngineManifest
from autotune.report.charts import build_charts
from autotune.report.summary import describe_missing_gain, summarize_winner
from autotune.report.tables import create_table, get_default_values
from autotune.space.precisions import PRECISIONS
from autotune.space.routes import Route
from autotune.store.atomic import write_bytes
from autotune.store.cache import Cache
from autotune.tuning.header import PROGRAM

_SWEEP_FLAGS = (
    "tuneBuildRoutes",
    "tuneBuildRouteFile",
    "tuningSearch",
    *PRECISIONS,
    "best",
    "baselineEngine",
)
_MAX_CAUSES = 30


def write_page(cache: Cache, winner: EngineManifest | None, path: Path) -> None:
    frame, default_values = create_table(cache), get_default_values(cache)
    default_settings = set(Route.from_values(default_values))

    def format_changes(route: str) -> str:
        changes = [setting for setting in route.split() if setting not in default_settings]
        return " ".join(changes) or "(default)"

    passed_routes = frame.filter(pl.col("status") == "ok").sort("score")
    best_row = passed_routes.row(0, named=True) if len(passed_routes) else None
    routes = frame.select(
        "iter", "build_route", "status", "score", "accuracy_loss", "build_s", "error_message"
    )
    command = None
    if winner and winner["build_route"] is not None:
        command = format_reproduction_command(cache, winner["build_route"])
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template("page.html").render(
        model=Path(str(cache.header.get("files", {}).get("onnx", cache.path.name))).name,
        winner=winner,
        summary=winner and summarize_winner(winner, cache.rows),
        no_gain_reason=winner and describe_missing_gain(winner, cache.rows),
        best_row=best_row and {**best_row, "build_route": format_changes(best_row["build_route"])},
        is_from_trtexec=cache.is_from_trtexec,
        command=command,
        charts=[chart._asdict() for chart in build_charts(frame, default_values, winner)],
        routes=[
            (iteration, format_changes(route), *cells)
            for iteration, route, *cells in routes.iter_rows()
        ],
        failures=_group_failures(frame),
        environment={
            **cache.header.get("environment", {}),
            "command": cache.header.get("command_line", ""),
        },
        plotly=get_plotlyjs(),
    )
    write_bytes(path, page.encode(errors="backslashreplace"))


def format_reproduction_command(cache: Cache, route: str) -> str:
    """Returns the command that builds and runs `route` with the flags of the sweep in `cache`."""

    def is_single_run_argument(argument: str) -> bool:
        flag = FLAGS.get(argument.removeprefix("--").partition("=")[0])
        if flag is None or flag.name in _SWEEP_FLAGS:
            return False
        return flag.name == "trtexec" or not flag.has_trait(Trait.MAY_CHANGE)

    arguments = filter(is_single_run_argument, cache.header["argv"][1:])
    return escape_controls(shlex.join([PROGRAM, *arguments, f"--setBuildRoute={route}"]))


def _group_failures(frame: pl.DataFrame) -> list[dict[str, Any]]:
    """Groups failed routes by status and by message, ignoring numbers. Largest group first."""
    cause = pl.col("error_message").str.replace_all(r"\d[\d.e+-]*", "#").alias("cause")
    failed_routes = frame.filter(pl.col("status") != "ok")
    groups = failed_routes.group_by("status", cause, maintain_order=True).agg(
        pl.len(), pl.col("error_message").first(), pl.col("iter").head(8)
    )
    return groups.sort("len", descending=True, maintain_order=True).head(_MAX_CAUSES).to_dicts()
