"""A sweep's rows as polars tables."""

from __future__ import annotations

from pathlib import Path

import polars as pl

from autotune.errors import TuneError, escape_controls
from autotune.space.routes import Route
from autotune.store.atomic import write_atomically
from autotune.store.cache import Cache

# Matches cells that a spreadsheet would evaluate as a formula. Negative numbers do not match.
_FORMULA_PATTERN = r"^([=+@\t\r]|-[^0-9.]|-[0-9.]+[^0-9.])"
_DETAIL_COLUMNS = (
    "build_s",
    "load_s",
    "check_s",
    "time_s",
    "elapsed_s",
    "engine_bytes",
    "device_memory_bytes",
)


def get_default_values(cache: Cache) -> dict[str, str]:
    return Route(str(cache.header.get("default_build_route", "")).split()).values


def create_table(cache: Cache) -> pl.DataFrame:
    """Returns one row for each route.

    A knob's column has its name without the leading dash, unless another column has that name.
    """
    rows, default_values = cache.rows, get_default_values(cache)
    values_by_row = [row.route.values for row in rows]
    losses_by_row = [row.losses or {} for row in rows]
    max_losses = [
        max(filter(None, losses.values()), default=0) if losses else None
        for losses in losses_by_row
    ]
    columns = [
        pl.Series("iter", [row.iter for row in rows], pl.Int64),
        pl.Series("build_route", [str(row.route) for row in rows], pl.String),
        pl.Series("status", [row.status.value for row in rows], pl.String),
        pl.Series("gpu_time_ms", [row.ms for row in rows], pl.Float64),
        pl.Series("score", [row.score for row in rows], pl.Float64),
        pl.Series("accuracy_loss", max_losses, pl.Float64),
        pl.Series("error_message", [row.error for row in rows], pl.String),
        pl.Series("engine_sha256", [row.engine for row in rows], pl.String),
    ]
    for key in _DETAIL_COLUMNS:
        dtype = pl.Float64 if key.endswith("_s") else pl.Int64
        columns.append(pl.Series(key, [row.details.get(key) for row in rows], dtype, strict=False))
    for output_name in dict.fromkeys(name for losses in losses_by_row for name in losses):
        output_losses = [losses.get(output_name) for losses in losses_by_row]
        columns.append(pl.Series(f"loss of {output_name}", output_losses, pl.Float64))
    reserved_names = {column.name for column in columns}
    for knob in dict.fromkeys(name for values in values_by_row for name in values):
        column_name = knob if knob[1:] in reserved_names else knob.removeprefix("-")
        knob_values = [values.get(knob, default_values.get(knob)) for values in values_by_row]
        columns.append(pl.Series(column_name, knob_values, pl.String))
    return pl.DataFrame(columns)


def compare_sweeps(before: Cache, after: Cache) -> pl.DataFrame:
    """Returns the full join of both sweeps' routes, with each route's speedup.

    The join key is the set of settings that differ from the defaults of the route's own sweep.
    """

    def select_columns(cache: Cache, suffix: str) -> pl.DataFrame:
        default_settings = set(Route.from_values(get_default_values(cache)))
        keys = [" ".join(sorted(set(row.route) - default_settings)) for row in cache.rows]
        frame = create_table(cache).select(
            pl.col("status", "gpu_time_ms", "accuracy_loss").name.suffix(suffix)
        )
        frame = frame.insert_column(0, pl.Series("route", keys, pl.String))
        return frame.unique("route", keep="first")

    joined = select_columns(before, "_before").join(
        select_columns(after, "_after"), "route", "full", coalesce=True
    )
    speedup = pl.col("gpu_time_ms_before") / pl.col("gpu_time_ms_after")
    return joined.with_columns(speedup=speedup).sort("gpu_time_ms_after", "route", nulls_last=True)


def format_table(frame: pl.DataFrame) -> str:
    settings = pl.Config(
        tbl_rows=-1,
        tbl_cols=-1,
        tbl_width_chars=-1,
        fmt_str_lengths=200,
        float_precision=4,
        tbl_formatting="ASCII_MARKDOWN",
        tbl_hide_column_data_types=True,
        tbl_hide_dataframe_shape=True,
    )
    with settings:
        return escape_controls(str(frame))


def export_table(frame: pl.DataFrame, path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise TuneError(f"--exportTable must end in .csv or .parquet; got {path.name}.")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix.lower() == ".parquet":
            frame.write_parquet(file)
            return
        names = pl.Series(frame.columns).str.replace(_FORMULA_PATTERN, "'$1")
        escaped_frame = frame.with_columns(pl.col(pl.String).str.replace(_FORMULA_PATTERN, "'$1"))
        escaped_frame.rename(dict(zip(frame.columns, names, strict=True))).write_csv(file)
