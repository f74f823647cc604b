"""Kills a sweep at random moments until it finishes."""

import json
import os
import signal
import subprocess
import time

import psutil

from devtools import fake_trtexec
from devtools.commands import COMMAND, ROOT, make_sweep_flag, read_rows
from devtools.fake_trtexec.cost_model import make_cost_model

SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
GAINS = {"-a=on": -0.2, "-b=on": -0.1, "-c=on": 0.1, "-d=on": 0.1}
ROUTE_COUNTS = {"full": 32, "mixed": 7, "mixed-fast": 7}


def find_orphans(directory):
    """Returns the processes of the sweep in `directory` that do not exit within 10 s."""
    deadline = time.monotonic() + 10
    while True:
        processes = psutil.process_iter(["environ", "status"])
        sweep_processes = (
            process
            for process in processes
            if (process.info["environ"] or {})
            .get("FAKE_TRTEXEC_CALL_LOG", "")
            .startswith(f"{directory}/")
        )
        alive = [
            process
            for process in sweep_processes
            if process.info["status"] != psutil.STATUS_ZOMBIE and process.pid != os.getpid()
        ]
        if not alive or time.monotonic() > deadline:
            return alive
        time.sleep(0.05)


def run_sweep_with_kills(directory, search, rng, max_kills):
    """Returns the kill count. Asserts that no row is lost or repeated and no process remains."""
    environment, arguments = fake_trtexec.write_inputs(
        directory, make_cost_model(GAINS, "abcde", crash_settings=["-e=on"]), build_s=0.1
    )
    arguments += [
        make_sweep_flag("abcde"),
        f"--tuningSearch={search}",
        "--saveEngine=best.plan",
        "--jobs=2",
        "--continue",
    ]
    environment = os.environ | environment | {"PYTHONPATH": str(ROOT)}
    cache, engine = directory / "best_config.json", directory / "best.plan"
    engine.write_text("previous engine")
    kill_count, recorded_lines = 0, []
    while True:
        process = subprocess.Popen(
            [*COMMAND, *arguments],
            cwd=directory,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        try:
            _, log = process.communicate(
                timeout=rng.uniform(0.3, 4.5) if kill_count < max_kills else 300
            )
            assert process.returncode == 0, log.decode()
            break
        except subprocess.TimeoutExpired:
            assert kill_count < max_kills
            process.send_signal(signal_number := rng.choice(SIGNALS))
            process.communicate()
            assert process.returncode in (0, -signal_number, 128 + signal_number)
            kill_count += 1
        assert not find_orphans(directory)
        lines = cache.read_text().split("\n")[1:-1] if cache.exists() else []
        assert lines[: len(recorded_lines)] == recorded_lines
        recorded_lines = lines
        assert engine.read_text() == "previous engine" or "-a=on" in engine.read_text()
    final_rows = read_rows(cache)
    assert cache.read_text().split("\n")[1:][: len(recorded_lines)] == recorded_lines
    assert (
        len({row["iter"] for row in final_rows})
        == len({frozenset(row["build_route"].split()) for row in final_rows})
        == len(final_rows)
    )
    assert len(final_rows) == ROUTE_COUNTS.get(search, len(final_rows))
    assert json.loads(engine.read_text())["settings"] == ["-a=on", "-b=on"], log.decode()
    assert not find_orphans(directory) and not list(directory.glob(".*"))
    return kill_count
