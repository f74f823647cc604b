"""Whole sweeps through the command, against the fake trtexec."""

import json
import os
import pty
import subprocess
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from autotune.digest import compute_sha256
from devtools import fake_trtexec, graphs
from devtools.commands import COMMAND, ROOT, make_sweep_flag, read_rows, read_winner, run_command
from devtools.fake_trtexec.cost_model import make_cost_model

GAINS = {"-a=on": -0.2, "-b=on": -0.1, "-c=on": 0.1}
SAVE_FLAG = "--saveEngine=best.plan"


def read_engine_settings(path="best.plan"):
    return json.loads(Path(path).read_text())["settings"]


def test_a_sweep_delivers_the_measured_engine_and_trtexecs_records(use_fake_trtexec):
    # A knob with no effect would occasionally look like a gain, and change the count of builds.
    arguments = use_fake_trtexec(make_cost_model(GAINS | {"-d=on": 0.05}))
    process = run_command(
        *arguments,
        make_sweep_flag(),
        "--tuningSearch=mixed",
        SAVE_FLAG,
        "--saveAllEngines",
        "--jobs=2",
    )
    assert read_engine_settings() == ["-a=on", "-b=on"]
    winner = read_winner()
    assert winner["improved"]
    assert winner["engine_sha256"] == compute_sha256([Path("best.plan")])
    assert winner["speedup_interval"][0] <= winner["speedup"] == pytest.approx(1.35, abs=0.02)
    assert process.stdout.splitlines() == [
        f"Best iteration: -a=on -b=on -c=off -d=off (gpu_time_ms={winner['gpu_time_ms']:g})",
        "Tuning summary: 6 / 6 iterations succeeded.",
        "&&&& PASSED TensorRT.trtexec # trt-autotune",
    ]
    assert len(fake_trtexec.read_builds(Path())) == 6
    for row in read_rows():
        assert read_engine_settings(f"best.plan.iter{row['iter']}") == [
            s for s in row["build_route"].split() if "=on" in s
        ]
    schema = json.loads((ROOT / "cache/schema.json").read_text())
    header, *lines = map(json.loads, Path("best_config.json").read_text().splitlines())
    for kind, entry in [("header", header), ("winner", winner), *(("row", line) for line in lines)]:
        jsonschema.validate(entry, {**schema, "anyOf": [{"$ref": f"#/$defs/{kind}"}]})
    assert not list(Path().glob(".*"))


def test_rows_distinguish_failure_kinds_and_a_fast_wrong_engine_loses(use_fake_trtexec):
    cost_model = make_cost_model(
        {"-d=on": -0.5},
        crash_settings=["-a=on"],
        error_settings=["-b=on"],
        hang_settings=["-c=on"],
        wrong_settings=["-d=on"],
    )
    process = run_command(
        *use_fake_trtexec(cost_model), make_sweep_flag(), SAVE_FLAG, "--routeTimeOut=3"
    )
    by_status = {row["status"]: row for row in read_rows()}
    assert "signal 11" in by_status["crash"]["error_message"]
    assert "Conv_7" in by_status["build_error"]["error_message"]
    assert by_status["timeout"]["crash"]
    assert by_status["wrong_outputs"]["accuracy_failed"] and not by_status["wrong_outputs"]["crash"]
    assert (read_engine_settings(), read_winner()["improved"]) == ([], False)
    assert "1 other route(s) rejected; 3 other route(s) failed" in process.stderr


def test_the_default_is_measured_when_the_space_lacks_it(use_fake_trtexec):
    run_command(
        *use_fake_trtexec(make_cost_model(GAINS)),
        "--tuneBuildRoutes=-c=[on]",
        "--tuningSearch=exhaustive",
        SAVE_FLAG,
    )
    assert (len(read_rows()), read_engine_settings()) == (1, [])


def test_a_fixed_knob_applies_even_when_it_is_slower(use_fake_trtexec):
    run_command(
        *use_fake_trtexec(make_cost_model(GAINS)), "--tuneBuildRoutes=-c=on -d=[on|off]", SAVE_FLAG
    )
    assert read_engine_settings() == ["-c=on"]
    assert read_winner()["speedup"] < 0.95 and not read_winner()["improved"]


def test_runtime_knobs_share_a_build_and_flags_reach_trtexec(use_fake_trtexec):
    expression = "--tuneBuildRoutes=-runtime:cuda_graph=[on|off] -a=[on|off]"
    flags = ("--safe", "--maxAuxStreams=2", "--memPoolSize=workspace:1G,dlaSRAM:1", "--device=3")
    run_command(
        *use_fake_trtexec(make_cost_model(GAINS)), expression, "--tuningSearch=full", *flags
    )
    calls = {
        kind: [
            entry["argv"] for entry in fake_trtexec.read_call_log(Path()) if entry["event"] == kind
        ]
        for kind in ("build", "time")
    }
    assert (len(read_rows()), len(calls["build"])) == (4, 2)
    assert {*flags[:2], flags[3], "--memPoolSize=workspace:1073741824B,dlaSRAM:1"} <= set(
        calls["build"][0]
    )
    assert {"--noCudaGraph" in argv for argv in calls["time"]} == {True, False}


def test_the_engine_in_production_stays_unless_it_is_beaten(use_fake_trtexec):
    arguments = use_fake_trtexec(make_cost_model(GAINS))
    run_command(*arguments, "--setBuildRoute=-a=on", SAVE_FLAG, "--tuningResultFile=result.json")
    assert json.loads(Path("result.json").read_text()).keys() == {
        "accuracy_failed",
        "accuracy_loss",
        "gpu_time_ms",
    }
    run_command(*arguments, make_sweep_flag("b"), SAVE_FLAG, "--baselineEngine=best.plan")
    assert read_engine_settings() == ["-a=on"]
    assert read_winner()["baseline_engine_kept"] and not read_winner()["improved"]
    run_command(
        *arguments, "--tuneBuildRoutes=-a=on -b=[on]", SAVE_FLAG, "--baselineEngine=best.plan"
    )
    assert read_engine_settings() == ["-a=on", "-b=on"]
    assert read_winner("best_config.previous-1/best_config")["baseline_engine_kept"]


def test_when_the_default_is_wrong_the_fastest_correct_route_wins(use_fake_trtexec):
    arguments = use_fake_trtexec(make_cost_model({"-a=on": 0.2}, wrong_settings=["-a=on"]))
    np.ones(16, np.float32).tofile("x.bin")
    np.full(16, 4 / 3, np.float32).tofile("y.bin")
    arguments += ["--loadInputs=x:x.bin", "--loadRefOutputs=y:y.bin", SAVE_FLAG]
    process = run_command(*arguments, make_sweep_flag("ab"))
    assert "The default engine fails" in process.stderr
    assert read_engine_settings() == ["-a=on"]
    assert read_winner()["baseline_failed"] and not read_winner()["improved"]

    process = run_command(*arguments, make_sweep_flag("bcd"), "--tuningSearch=full", exit_code=1)
    assert "would pass with --continue --outputTolerance=y:0.28" in process.stderr
    assert "&&&& FAILED" in process.stdout
    assert "No route passed" in process.stderr
    assert read_engine_settings() == ["-a=on"]


def test_without_real_inputs_the_default_space_takes_no_less_accurate_route(use_fake_trtexec):
    arguments = use_fake_trtexec(
        make_cost_model({"-a=on": -0.3, "-b=on": -0.1}, "ab", inaccurate_settings=["-a=on"])
    )
    # Its rounding noise is large enough for the accuracy rule to accept an error of 0.5 %.
    body = "h = Add(x, offset) y = Sub(h, offset)"
    graphs.save_model("(float[1,16] x) => (float[1,16] y)", body, path="identity.onnx", offset=16.0)
    run_command(*arguments, SAVE_FLAG, "--tuningSearch=fast", "--jobs=2", "--maxBuilds=3")
    assert read_engine_settings() == ["-b=on"]
    run_command(*arguments, SAVE_FLAG, make_sweep_flag("ab"))
    assert read_engine_settings() == ["-a=on"]


def test_the_default_engine_is_the_reference_for_a_model_with_plugins(use_fake_trtexec):
    arguments = use_fake_trtexec(make_cost_model({"-a=on": -0.3}, wrong_settings=["-a=on"]))
    graphs.save_model(
        "(float[1,16] x) => (float[1,16] y)", "y = custom.Plugin(x)", path="identity.onnx"
    )
    run_command(*arguments, make_sweep_flag("a"))
    assert read_winner()["checked_on"]["reference"] == "the default engine"
    assert [row["status"] for row in read_rows()] == ["ok", "wrong_outputs"]


def test_a_reference_that_never_terminates_times_out(use_fake_trtexec):
    arguments = use_fake_trtexec(make_cost_model())
    body = """y = Loop(trip_count, go, x) <body = step (int64 i, bool c, float[1,16] a)
        => (bool d, float[1,16] b) { d = Identity(c) b = Sin(a) }>"""
    constants = {"trip_count": 2**60, "go": True}
    graphs.save_model("(float[1,16] x) => (float[1,16] y)", body, path="identity.onnx", **constants)
    process = run_command(*arguments, make_sweep_flag("a"), "--routeTimeOut=3", exit_code=1)
    assert "reference outputs: timed out" in process.stderr


def test_a_failure_from_contention_is_retried_exclusively(use_fake_trtexec):
    run_command(
        *use_fake_trtexec(make_cost_model(oom_settings=["-d=on"]), build_s=1),
        make_sweep_flag("bcd"),
        "--jobs=4",
    )
    assert {row["status"] for row in read_rows()} == {"ok"}
    assert fake_trtexec.read_builds(Path()).count(["-d=on"]) == 2


def test_a_deadline_stops_a_hung_route_and_leaves_time_for_the_final_benchmark(use_fake_trtexec):
    run_command(
        *use_fake_trtexec(make_cost_model(GAINS, hang_settings=["-c=on"])),
        make_sweep_flag("ca"),
        SAVE_FLAG,
        "--tuningTimeOut=15",
    )
    assert (read_winner()["stop_reason"], read_engine_settings()) == ("time_out", ["-a=on"])
    assert len(read_rows()) == 2


def test_disk_use_is_bounded(use_fake_trtexec):
    cost_model = make_cost_model({f"-{knob}=on": -0.01 * 2**knob for knob in range(5)}, range(5))
    max_engine_count = 0
    with subprocess.Popen(
        [*COMMAND, *use_fake_trtexec(cost_model), make_sweep_flag(range(5)), "--tuningSearch=full"],
        stderr=subprocess.PIPE,
    ) as process:
        for _ in process.stderr:
            max_engine_count = max(
                max_engine_count, len(list(Path().glob("best_config.state/engines/*")))
            )
    assert (process.returncode, len(read_rows())) == (0, 32)
    assert 2 < max_engine_count <= 10


def test_several_devices_share_the_routes_and_the_final_benchmark_uses_one(use_fake_trtexec):
    run_command(
        *use_fake_trtexec(make_cost_model(GAINS), build_s=0.5),
        make_sweep_flag(),
        "--devices=2,5",
        SAVE_FLAG,
    )
    call_log = fake_trtexec.read_call_log(Path())
    assert {entry["argv"][0] for entry in call_log if entry["event"] == "build"} == {
        "--device=2",
        "--device=5",
    }
    assert {entry["argv"][0] for entry in call_log[-30:]} == {"--device=2"}


def test_with_no_expression_the_adaptive_search_takes_every_knob(use_fake_trtexec):
    run_command(*use_fake_trtexec(make_cost_model(GAINS)), SAVE_FLAG, "--maxBuilds=30", "--jobs=2")
    assert read_engine_settings() == ["-a=on", "-b=on"]
    assert len(fake_trtexec.read_builds(Path())) == read_winner()["builds"] <= 30
    assert {"-a=on", "-b=on"} <= {effect["settings"][0] for effect in read_winner()["effects"]}


def test_the_reports_describe_the_winner(use_fake_trtexec):
    run_command(
        *use_fake_trtexec(make_cost_model(GAINS)),
        make_sweep_flag("ca"),
        "--exportTimes=t.json",
        "--exportOutput=o.json",
        "--tuningCacheFile=",
    )
    times = json.loads(Path("t.json").read_text())
    assert len(times[0]) == 12
    assert times[0]["computeMs"] == pytest.approx(1.64, rel=0.06)
    assert json.loads(Path("o.json").read_text())[0]["dimensions"] == "1x16"
    assert not list(Path().glob("best_config*"))


def test_a_dry_run_builds_and_writes_nothing(use_fake_trtexec):
    trtexec_flag, _ = use_fake_trtexec(make_cost_model())
    Path("knobs.json").write_text(run_command(trtexec_flag, "--helpBuildRoute").stdout)
    assert (
        len(json.loads(run_command(trtexec_flag, "--helpBuildRoute=a").stdout)["tuner_options"])
        == 1
    )
    for source in (trtexec_flag, "--knobDatabase=knobs.json"):
        process = run_command(
            source, "--tuneBuildRoutes=-a=[on|off] -b=on", "--dryRun", "--tuningSearch=mixed"
        )
        assert process.stdout == "[0]:-a=off -b=on\n[1]:-a=on -b=on\n"
    assert not fake_trtexec.read_call_log(Path()) and not list(Path().glob("best_config*"))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--tuneBuildRoutes=-aa=[on]", "Did you mean -a"),
        ("--tuneBuildRoutes=-a=[\x1b[2J]", r"\x1b"),
        ("--saveEngine=absent/e.plan", "Cannot write"),
        ("--loadInputs=absent.npz", "Cannot read"),
        ("--baselineEngine=absent", "not a file"),
        ("--tuneBuildRoutes=-model:source=[absent.onnx]", "not a file"),
        ("--tuneBuildRoutes=-model:keep_fp32=9", "nodes are 0 to 0"),
    ],
)
def test_bad_input_is_refused_before_any_build_and_moves_nothing(
    use_fake_trtexec, argument, message
):
    Path("best_config.json").write_text("previous cache")
    assert (
        message in run_command(*use_fake_trtexec(make_cost_model()), argument, exit_code=1).stderr
    )
    assert not fake_trtexec.read_builds(Path())
    assert Path("best_config.json").read_text() == "previous cache"


def test_credentials_stay_out_of_the_cache(use_fake_trtexec):
    run_command(
        *use_fake_trtexec(make_cost_model()),
        make_sweep_flag("a"),
        "--safe",
        "--remoteAutoTuningConfig=ssh://me:s3cret@target:22",
    )
    assert "s3cret" not in Path("best_config.json").read_text()
    assert "s3cret" in str(fake_trtexec.read_call_log(Path())[0])


def test_a_terminal_gets_a_live_display(use_fake_trtexec):
    master_fd, terminal_fd = pty.openpty()
    # The fixed knob puts the first route at 2.2 ms, where noise cannot change its leading digit.
    cost_model = make_cost_model(GAINS | {"-e=on": 0.1}, "abcde")
    arguments = [*COMMAND, *use_fake_trtexec(cost_model, build_s=0.3), f"{make_sweep_flag()} -e=on"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        arguments, stderr=terminal_fd, stdout=subprocess.DEVNULL, env=environment
    ) as process:
        os.close(terminal_fd)
        output = b""
        with pytest.raises(OSError):  # The terminal closes.
            while True:
                output += os.read(master_fd, 4096)
    assert process.returncode == 0
    assert all(
        text in output.decode() for text in ("of 5 done", "running", "best 2", "left", "interval")
    )
