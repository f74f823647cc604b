"""The accuracy rule in whole jobs: intermittent faults, verdicts and resuming."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import autotune
from devtools import fake_trtexec, graphs
from devtools.commands import make_sweep_flag, read_rows, read_winner, run_command
from devtools.fake_trtexec.cost_model import make_cost_model

SIGNATURE = "(float[4,16] x) => (float[4,8] y)"
CPU_FLAGS = ("--onnx=model.onnx", "--backend=cpu", "--saveEngine=model.plan")


def save_intermittent_variant(path="variant.onnx"):
    """Saves a linear model, and at `path` a faster variant that is wrong in one run of 800."""
    layers = " ".join(f"h{index + 1} = Neg(h{index})" for index in range(200))
    graphs.save_model(SIGNATURE, f"h0 = MatMul(x, w) {layers} y = Identity(h200)", w=(16, 8))
    body = """h = MatMul(x, w) u = RandomUniform<shape=[1], seed=3.0>() is_wrong = Greater(u, rate)
        error = Cast<to=1>(is_wrong) y = Add(h, error)"""
    graphs.save_model(SIGNATURE, body, path=path, w=(16, 8), rate=1 - 1 / 800)


def test_a_single_run_rejects_an_intermittent_fault():
    save_intermittent_variant()
    log = run_command(*CPU_FLAGS, "--setBuildRoute=-model:source=variant.onnx", exit_code=1).stderr
    assert "of a loop" in log
    assert "--outputTolerance" not in log
    assert not Path("model.plan").exists()


def test_a_sweep_drops_an_intermittent_finalist_and_records_that():
    save_intermittent_variant()
    log = run_command(*CPU_FLAGS, "--tuneBuildRoutes=-model:source=[original|variant.onnx]").stderr
    assert "A finalist is dropped" in log
    assert [row["status"] for row in read_rows()] == ["ok", "wrong_outputs"]
    assert read_winner()["build_route"] == "-model:source=original"
    assert read_winner()["checked_on"]["runs"] > 2000
    assert "1 other route(s) rejected" in log
    assert "nothing to gain" not in log


def test_the_next_routes_are_benchmarked_when_every_finalist_is_intermittent():
    names = [f"variant{index}.onnx" for index in range(2)]
    for name in names:
        save_intermittent_variant(name)
    layers = " ".join(f"h{index + 1} = Neg(h{index})" for index in range(60))
    body = f"h0 = MatMul(x, w) {layers} y = Identity(h60)"
    graphs.save_model(SIGNATURE, body, path="sound.onnx", w=(16, 8))
    run_command(*CPU_FLAGS, f"--tuneBuildRoutes=-model:source=[{'|'.join(names)}|sound.onnx]")
    assert read_winner()["build_route"] == "-model:source=sound.onnx"


def test_outputs_are_checked_after_the_timed_runs():
    """With this seed, the variant is correct in its first run and wrong in nearly all others."""
    graphs.save_linear_model()
    body = """h = MatMul(x, w) u = RandomUniform<shape=[1], seed=3.0>() is_wrong = Greater(u, rate)
        error = Cast<to=1>(is_wrong) y = Add(h, error)"""
    graphs.save_model(SIGNATURE, body, path="variant.onnx", w=(16, 8), rate=1e-3)
    graphs.save_requests([(4, 16)])
    flags = ("--loadInputs=samples", "--tuneBuildRoutes=-model:source=[original|variant.onnx]")
    run_command(*CPU_FLAGS, *flags)
    assert read_rows()[1]["error_message"].endswith("after the timed runs")


@pytest.mark.parametrize("flags", [(), ("--setBuildRoute=",)])
def test_a_random_operator_is_named_before_any_build(use_fake_trtexec, flags):
    arguments = use_fake_trtexec(make_cost_model())
    body = "[sampler] noise = RandomNormalLike(x) y = Add(x, noise)"
    graphs.save_model("(float[1,16] x) => (float[1,16] y)", body, path="identity.onnx")
    assert "sampler (RandomNormalLike)" in run_command(*arguments, *flags, exit_code=1).stderr
    assert not fake_trtexec.read_builds(Path())


def test_negligible_randomness_is_accepted():
    body = "dither = RandomNormalLike<scale=1e-6>(x) h = Add(x, dither) y = MatMul(h, w)"
    graphs.save_model(SIGNATURE, body, w=(16, 8))
    run_command(*CPU_FLAGS, "--setBuildRoute=")


def test_a_sweep_continues_until_the_only_combination_that_passes(use_fake_trtexec):
    arguments = use_fake_trtexec(make_cost_model(wrong_settings=["-a=on"]))
    np.ones(16, np.float32).tofile("x.bin")
    np.full(16, 4 / 3, np.float32).tofile("y.bin")
    expression = "--tuneBuildRoutes=-a=[off|on] -b=[off|on] -c=[off|on] -d=[off|on]"
    files = ("--loadInputs=x:x.bin", "--loadRefOutputs=y:y.bin")
    run_command(*arguments, *files, expression, "--tuningSearch=full")
    assert [row["status"] for row in read_rows()[:8]] == ["wrong_outputs"] * 8
    assert "-a=on" in read_winner()["build_route"]


def test_a_faster_rejected_route_is_shown_and_its_flag_accepts_it_without_a_build(use_fake_trtexec):
    trtexec_flag, model = use_fake_trtexec(
        make_cost_model({"-a=on": -0.7, "-b=on": -0.1}, inaccurate_settings=["-a=on"])
    )
    log = run_command(trtexec_flag, model, make_sweep_flag("ab"), "--saveEngine=model.plan").stderr
    rejected = read_winner()["faster_rejected"]
    assert rejected["speedup_over_winner"] == pytest.approx(np.exp(0.6), rel=0.03)
    assert rejected["accuracy_loss"]["y"] == pytest.approx(0.005, rel=0.01)
    assert f"--continue {shlex.join(rejected['accepting_flags'])}" in log

    run_command(trtexec_flag, "--continue", *rejected["accepting_flags"])
    assert json.loads(Path("model.plan").read_text())["settings"] == ["-a=on"]
    assert (len(read_rows()), len(fake_trtexec.read_builds(Path()))) == (3, 3)

    run_command(trtexec_flag, "--continue", "--accuracyAlgorithm=lInf", "--accuracyThreshold=1e-4")
    assert json.loads(Path("model.plan").read_text())["settings"] == ["-b=on"]
    assert fake_trtexec.read_builds(Path()).count(["-a=on"]) == 1


def test_another_metric_replaces_the_recorded_one_with_its_parameters(use_fake_trtexec):
    trtexec_flag, model = use_fake_trtexec(make_cost_model())
    run_command(trtexec_flag, model, make_sweep_flag("a"), "--accuracyThreshold=0.5", "--atol=0.1")
    run_command(trtexec_flag, "--continue", "--accuracyAlgorithm=cos")
    header = autotune.load().cache.header
    assert header["accuracy_algorithm"] == "Cosine"
    assert header["accuracy_parameter"] == {"atol": 1e-5, "rtol": 1e-5, "epsilon": 0.5}


def test_an_edited_accuracy_function_is_applied_on_resuming():
    graphs.save_linear_model()
    flags = (*CPU_FLAGS, "--accuracyFunction=metric:compute", "--accuracyThreshold=1", "--continue")
    Path("metric.py").write_text("def compute(actual, expected): return 0.5")
    run_command(*flags, "--maxBuilds=1")
    Path("metric.py").write_text("def compute(actual, expected): return 20.0")
    assert "No route passed" in run_command(*flags, exit_code=1).stderr


def test_the_summary_says_when_nothing_else_was_tried():
    graphs.save_linear_model()
    log = run_command(*CPU_FLAGS, "--maxBuilds=1", "--report=report.html").stderr
    for text in (log, Path("report.html").read_text()):
        assert "routes were not tried" in text
        assert "nothing to gain" not in text.lower()
