"""Runs each mode of the command line, and prints its results."""

from __future__ import annotations

import shlex

from autotune.api import run_sweep
from autotune.cli.console import print_event, print_message
from autotune.cli.display import open_display, print_summary
from autotune.config import TuneConfig
from autotune.errors import TuneError, escape_controls
from autotune.flags.outputs import check_outputs
from autotune.report.result import Result
from autotune.store.paths import SweepFiles
from autotune.tuning.single_run import read_plan_version, run_once


def run_tuning(config: TuneConfig) -> None:
    with open_display() as event_handler:
        if "demo" in config.flag_names:
            from autotune.cli.demo import create_demo_config

            config = create_demo_config(config, event_handler)
        result = run_sweep(config, event_handler)
    assert result.winner is not None
    _print_text(result.text)
    print_summary(result, result.winner)
    _print_text(
        f"Best iteration: {result.winner['build_route'] or ''} "
        f"(gpu_time_ms={result.winner['gpu_time_ms']:g})"
    )
    _print_text(
        f"Tuning summary: {sum(row.passed for row in result.rows)} / {len(result.rows)} "
        "iterations succeeded."
    )


def run_single_route(config: TuneConfig) -> None:
    if "getPlanVersionOnly" in config.flag_names and config.load_engine:
        _print_text(
            f"Plan was created with TensorRT version {read_plan_version(config.load_engine)}"
        )
        return
    measurement, failure = run_once(config, print_event)
    if measurement:
        _print_text(measurement.report)
    accuracy = measurement and measurement.verdict
    if accuracy:
        for name, loss in accuracy.losses.items():
            _print_text(f"Accuracy loss of {name}: {loss:g}")
        _print_text(f"Runs whose outputs were checked: {accuracy.run_count}")
    if failure:
        flags = shlex.join(accuracy.accepting_flags) if accuracy else ""
        hint = f" If this error is acceptable, add {flags}" if flags else ""
        raise TuneError(f"The engine is rejected, and not saved: {failure}.{hint}")


def read_sweep(config: TuneConfig) -> None:
    if config.cache is None:
        raise TuneError("Name the sweep to read with --tuningCacheFile=FILE.")
    check_outputs(config, inputs=SweepFiles(config.cache).list_paths())
    result = Result.load(config.cache)
    if config.verify_engine:
        from autotune.tuning.verification import verify

        _print_text(verify(result, config, print_event))
    if earlier_cache := config.compare_cache:
        from autotune.report.tables import format_table

        _print_text(format_table(result.compare(Result.load(earlier_cache))))
    result.write_exports(config.outputs)
    for name, path in result.written.items():
        print_message(f"Wrote the {name}: {path}")


def run_doctor(config: TuneConfig) -> int:
    """Prints the installation checks. Returns the exit code: 1 if any check failed, else 0."""
    from autotune.cli.doctor import check_installation

    checks = check_installation(config)
    for check in checks:
        _print_text(f"{'ok     ' if check.is_ok else 'PROBLEM'}  {check.subject}: {check.text}")
    return int(not all(check.is_ok for check in checks))


def _print_text(text: str) -> None:
    if text:
        print(escape_controls(text))
