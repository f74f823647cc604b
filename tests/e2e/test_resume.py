import json
import random
import re
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from devtools import fake_trtexec
from devtools.commands import COMMAND, make_sweep_flag, read_rows, read_winner, run_command
from devtools.fake_trtexec.cost_model import make_cost_model
from devtools.killing import run_sweep_with_kills

GAINS = {"-d=on": -0.2, "-b=on": -0.1}
CACHE = Path("best_config.json")


def read_builds():
    return fake_trtexec.read_builds(Path())


def start_sweep(*arguments):
    """Returns the process of a sweep, once it has recorded its first row."""
    process = subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not (CACHE.exists() and CACHE.read_text().count("\n") > 1):
        time.sleep(0.02)
    return process


@pytest.mark.parametrize("search", ["full", "mixed", "adaptive"])
def test_kills_at_random_moments_lose_nothing(tmp_path, search):
    assert run_sweep_with_kills(tmp_path, search, random.Random(search), max_kills=3)


def test_a_sweep_resumes_from_another_directory_with_a_larger_budget_and_keeps_its_best(
    use_fake_trtexec, tmp_path
):
    trtexec_flag, model = use_fake_trtexec(make_cost_model(GAINS))
    run_command(trtexec_flag, model, make_sweep_flag(), "--saveEngine=best.plan", "--maxBuilds=2")
    assert (read_winner()["stop_reason"], len(read_builds())) == ("max_builds", 2)
    with CACHE.open("a") as file:
        file.write('{"iter":2,"build_ro')
    Path("best.plan").unlink()
    Path("other").mkdir()
    resume_flags = (trtexec_flag, "--continue", f"--tuningCacheFile={tmp_path / CACHE}")
    assert "repeat these flags" in run_command(*resume_flags[1:], exit_code=1).stderr
    run_command(*resume_flags, "--maxBuilds=9", cwd="other")
    assert "-d=on" in Path("best.plan").read_text()
    assert (read_winner()["stop_reason"], len(read_builds()), len(read_rows())) == (
        "finished",
        5,
        5,
    )
    before = read_winner()
    run_command(*resume_flags)
    assert (read_winner(), len(read_builds())) == (before, 5)


def test_a_finalist_whose_engine_is_missing_is_built_and_checked_again(use_fake_trtexec):
    trtexec_flag, model = use_fake_trtexec(make_cost_model(GAINS))
    run_command(trtexec_flag, model, make_sweep_flag("cd"))
    shutil.rmtree("best_config.state")
    use_fake_trtexec(make_cost_model(GAINS, wrong_settings=["-d=on"]))
    run_command(trtexec_flag, "--continue")
    assert sorted(row["status"] for row in read_rows()) == ["ok", "ok", "wrong_outputs"]
    assert not read_winner()["improved"]


def test_a_route_too_slow_for_the_final_benchmark_is_not_built_again(use_fake_trtexec):
    trtexec_flag, model = use_fake_trtexec(make_cost_model(GAINS))
    run_command(trtexec_flag, model, make_sweep_flag("bd"))
    shutil.rmtree("best_config.state")
    before = len(read_builds())
    run_command(trtexec_flag, "--continue")
    assert "-d=on" in read_winner()["build_route"]
    assert len(read_builds()) - before == 2  # The default and the winner.


def test_a_longer_timeout_retries_a_route_that_timed_out(use_fake_trtexec):
    trtexec_flag, model = use_fake_trtexec(make_cost_model(GAINS, hang_settings=["-d=on"]))
    run_command(trtexec_flag, model, make_sweep_flag("d"), "--routeTimeOut=3")
    use_fake_trtexec(make_cost_model(GAINS))
    run_command(trtexec_flag, "--continue")
    assert read_rows()[1]["status"] == "timeout"
    run_command(trtexec_flag, "--continue", "--routeTimeOut=60")
    assert [row["status"] for row in read_rows()] == ["ok", "ok"]
    assert read_winner()["improved"]


@pytest.mark.parametrize(
    "changed",
    ["model", "input data", "reference outputs", "plugin", "TensorRT version", "GPU model"],
)
def test_resuming_refuses_a_changed_job(use_fake_trtexec, monkeypatch, changed):
    trtexec_flag, model = use_fake_trtexec(make_cost_model())
    for name in ("x.bin", "y.bin", "p.so"):
        np.ones(16, np.float32).tofile(name)
    run_command(
        trtexec_flag,
        model,
        make_sweep_flag("a"),
        "--loadInputs=x:x.bin",
        "--loadRefOutputs=y:y.bin",
        "--plugins=p.so",
        "--maxBuilds=1",
    )
    if changed == "GPU model":
        CACHE.write_text(re.sub('"gpu":"[^"]*"', '"gpu":"another"', CACHE.read_text()))
    before = CACHE.read_bytes()
    if changed == "model":
        onnx.save(
            onnx.parser.parse_model(fake_trtexec.IDENTITY_MODEL.replace("Identity(", "Abs(")),
            "identity.onnx",
        )
    elif changed == "TensorRT version":
        monkeypatch.setenv("FAKE_TRTEXEC_VERSION", "120000")
    elif changed != "GPU model":
        np.zeros(16, np.float32).tofile({"i": "x.bin", "r": "y.bin", "p": "p.so"}[changed[0]])
    message = run_command(trtexec_flag, "--continue", "--plugins=p.so", exit_code=1).stderr
    assert changed in message and "It was" in message
    assert CACHE.read_bytes() == before


def test_trtexecs_cache_is_copied_and_its_rows_only_select_candidates(use_fake_trtexec):
    trtexec_flag, model = use_fake_trtexec(make_cost_model({"-a=on": 0.1, "-b=on": -0.1}))
    header = {
        "argv": ["trtexec", model, make_sweep_flag("cab")],
        "tuning_expr": "-c=[on|off] -a=[on|off] -b=[on|off]",
    }
    times = {"-c=off -a=off -b=off": 9, "-c=off -a=off -b=on": 8, "-c=off -a=on -b=off": 0.1}
    lines = [
        {
            "iter": 0,
            "build_route": route,
            "crash": False,
            "error_message": "",
            "accuracy_loss": None,
            "gpu_time": ms,
        }
        for route, ms in times.items()
    ]
    CACHE.write_text(
        trtexec_cache_text := "".join(f"{json.dumps(line)}\n" for line in (header, *lines))
    )
    run_command(trtexec_flag, "--continue")
    assert Path("best_config.trtexec-1.json").read_text() == trtexec_cache_text
    assert read_winner()["build_route"] == "-c=off -a=off -b=on"
    assert [row["iter"] for row in read_rows()] == [0, 1, 2, 3]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_running_sweep_refuses_a_second_and_stops_with_the_signals_code(
    use_fake_trtexec, signal_number
):
    arguments = (*use_fake_trtexec(make_cost_model(hang_settings=["-a=on"])), make_sweep_flag("a"))
    process = start_sweep(*arguments)
    assert "Another process" in run_command(*arguments, exit_code=1).stderr
    process.send_signal(signal_number)
    assert "--continue" in process.communicate()[1]
    assert process.returncode == 128 + signal_number


def test_a_lost_gpu_stops_the_sweep_and_marks_no_route_as_failed(use_fake_trtexec, tmp_path):
    arguments = use_fake_trtexec(make_cost_model(), build_s=1, gpu_lost_file=tmp_path / "gone")
    process = start_sweep(*arguments, make_sweep_flag())
    Path("gone").touch()
    assert "no CUDA-capable device" in process.communicate()[1]
    assert process.returncode == 1
    assert {row["status"] for row in read_rows()} == {"ok"}


def test_a_full_disk_loses_nothing(use_fake_trtexec, monkeypatch):
    trtexec_flag, model = use_fake_trtexec(make_cost_model(GAINS))
    monkeypatch.delenv("FAKE_TRTEXEC_CALL_LOG")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    arguments = [*COMMAND, trtexec_flag, model, make_sweep_flag(), "--tuningSearch=full"]
    process = subprocess.run(arguments, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert process.returncode == 1 and "Cannot write" in process.stderr
    assert CACHE.stat().st_size == 6000
    run_command(trtexec_flag, "--continue")
    assert [row["status"] for row in read_rows()] == ["ok"] * 16
