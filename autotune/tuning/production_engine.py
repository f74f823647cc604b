"""Decides whether --baselineEngine may be delivered, or is timed only for comparison."""

from __future__ import annotations

import shutil
from contextlib import suppress
from pathlib import Path

from autotune.digest import compute_sha256
from autotune.errors import TuneError
from autotune.execution.executor import Priority
from autotune.store.paths import read_json
from autotune.store.rows import Row
from autotune.tasks import check as check_tasks
from autotune.tuning.sweep import Sweep

# An engine of unknown origin may have this multiple of a tuned engine's error, plus the second.
_MAX_ERROR_FACTOR = 1.5
_FP32_ERROR = 1e-6


def stage_production_engine(path: Path, scratch: Path) -> Path:
    """Returns a copy of the engine, since the sweep may move or replace the original."""
    try:
        return shutil.copyfile(path, scratch / "production.plan")
    except OSError as error:
        raise TuneError(f"Cannot copy --baselineEngine={path}: {error.strerror}.") from None


def require_unchanged(sweep: Sweep, destination: Path) -> None:
    """Refuses to replace --baselineEngine if it is no longer the engine that was timed."""
    path = sweep.evaluator.job.config.baseline_engine
    if path and destination.is_file() and path.is_file() and destination.samefile(path):
        if compute_sha256([path]) != sweep.production_sha256:
            raise TuneError(
                f"{path} was replaced during the sweep, so it is not overwritten. Run --continue "
                "to time the new engine."
            )


def find_exclusion_reason(sweep: Sweep, production: Row, own_rows: list[Row]) -> str:
    """Returns why the engine of `production` may be of another model, or an empty string.

    `own_rows` are our finalists that pass.
    """
    if _is_known(sweep, str(production.engine)):
        return ""
    if not own_rows:
        return "it is not known to come from this model, and no tuned engine passes"
    evaluator, benchmarker = sweep.evaluator, sweep.evaluator.benchmarker
    own_error, error = (
        benchmarker.runner.run_task(
            Priority.HIGH,
            check_tasks.measure_relative_error,
            benchmarker.create_spec(evaluator.get_engine_key(row)),
            benchmarker.get_references(),
        )
        for row in (min(own_rows, key=lambda row: row.rank), production)
    )
    if error <= _MAX_ERROR_FACTOR * own_error + _FP32_ERROR:
        return ""
    return (
        f"it is not known to come from this model, and its relative error is {error:.3g}, where "
        f"that of our fastest engine is {own_error:.3g}"
    )


def _is_known(sweep: Sweep, sha256: str) -> bool:
    """Returns whether this sweep built the engine, or one in its directory delivered it."""
    if any(
        row and row.engine == sha256
        for row in (sweep.baseline, sweep.constrained_default, *sweep.cache.rows)
    ):
        return True
    directory, model = sweep.cache.path.parent, sweep.cache.header["digests"]["model"]
    for path in (*directory.glob("*.winner.json"), *directory.glob("*.previous-*/*.winner.json")):
        with suppress(TuneError):
            winner = read_json(path)
            if winner.get("engine_sha256") == sha256:
                if winner.get("digests", {}).get("model") == model:
                    return True
    return False
