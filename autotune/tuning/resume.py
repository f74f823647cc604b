"""Opens a sweep's files: new ones, or those of an earlier invocation."""

from __future__ import annotations

import math
import uuid
from dataclasses import replace
from pathlib import Path

from autotune.config import TuneConfig
from autotune.digest import compute_sha256
from autotune.errors import Status
from autotune.flags.resume import merge_resume_config
from autotune.space.expression import parse_route
from autotune.store.atomic import copy_file
from autotune.store.cache import Cache
from autotune.store.paths import SweepFiles
from autotune.store.rows import Row
from autotune.tuning.header import make_header, require_same_job
from autotune.tuning.job import Job
from autotune.tuning.plan import Plan, list_model_files


def read_recorded_config(cache: Cache, current: TuneConfig, is_resuming: bool = True) -> TuneConfig:
    header = cache.header
    directory = Path(header.get("directory", current.directory))
    expression = None if header.get("default_space") else header["tuning_expr"]
    arguments = header["argv"][1:]
    if cache.is_from_trtexec:  # It drops this flag silently beside a sweep.
        arguments = [
            argument for argument in arguments if not argument.startswith("--setBuildRoute")
        ]
    config = merge_resume_config(arguments, expression, directory, current, is_resuming)
    # The API's accuracy function is no flag, and only the caller has it.
    return replace(config, accuracy=replace(config.accuracy, function=current.accuracy.function))


def open_cache(job: Job, plan: Plan, files: SweepFiles, resumed: Cache | None) -> Cache:
    """Nothing on disk changes until the job is known to be valid."""
    variant_files = [path for paths in plan.variants.values() for path in paths]
    digests = compute_digests(job) | {"variants": compute_sha256(variant_files)}
    header = make_header(job.config, plan.space, job.environment, digests) | {
        "model_files": [str(used.path) for used in list_model_files(job, plan)],
        "sweep_id": (resumed and resumed.header.get("sweep_id")) or uuid.uuid4().hex,
    }
    if resumed and not resumed.is_from_trtexec:
        require_same_job(resumed.header, header, files.cache)
        timeout_s = job.config.route_timeout_s or 0
        rows = [row for row in resumed.rows if not _has_shorter_timeout(row, timeout_s)]
        cache = Cache(files.cache, header, rows)
        if resumed.is_truncated or len(rows) < len(resumed.rows):
            cache.save_all()
        elif header != resumed.header:
            cache.save_header()
        return cache
    cache = Cache(files.cache, header, _import_rows(resumed, plan) if resumed else [])
    if resumed:
        backup = files.find_unused_path("trtexec-{}" + files.cache.suffix)
        copy_file(files.cache, backup, mode_of=files.cache)
        job.log_message(f"trtexec's cache is copied to {backup}. Its rows only nominate finalists.")
    elif directory := files.move_aside():
        job.log_message(f"The earlier sweep is moved to {directory}.")
    cache.save_all()
    return cache


def _has_shorter_timeout(row: Row, timeout_s: float) -> bool:
    return row.status is Status.TIMEOUT and row.details.get("time_limit_s", math.inf) < timeout_s


def _import_rows(cache: Cache, plan: Plan) -> list[Row]:
    """Returns one row for each route, renumbered: trtexec repeats both routes and numbers."""
    rows: dict[object, Row] = {}
    for row in cache.rows:
        row.route = parse_route(str(row.route), plan.space.knobs)
        rows.setdefault(plan.space.get_key(row.route), row)
    for index, row in enumerate(rows.values()):
        row.iter = index
    return list(rows.values())


def compute_digests(job: Job) -> dict[str, str]:
    build = job.config.build
    plugins = [*build.static_plugins, *build.dynamic_plugins, *build.set_plugins_to_serialize]
    return {**job.workload.digests, "plugins": compute_sha256(filter(Path.is_file, plugins))}
