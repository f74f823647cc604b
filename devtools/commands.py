"""Runs trt-autotune in a subprocess and reads the files that it writes."""

import functools
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "autotune"]


@functools.cache
def has_gpu():
    return subprocess.run([*COMMAND, "--doctor"], capture_output=True, cwd=ROOT).returncode == 0


def run_command(*arguments, exit_code=0, cwd=None):
    """Returns the completed process. Asserts that it exits with `exit_code` and no traceback."""
    process = subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, cwd=cwd, timeout=600
    )
    assert process.returncode == exit_code, process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    return process


def read_rows(cache_path="best_config.json"):
    return list(map(json.loads, Path(cache_path).read_text().splitlines()[1:]))


def read_winner(stem="best_config"):
    return json.loads(Path(f"{stem}.winner.json").read_text())


def make_sweep_flag(knobs="abcd"):
    """Returns the --tuneBuildRoutes flag that tries each of `knobs` on and off."""
    return "--tuneBuildRoutes=" + " ".join(f"-{knob}=[on|off]" for knob in knobs)
