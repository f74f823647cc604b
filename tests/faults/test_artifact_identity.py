"""The delivered engine must belong to the current model, sweep and accuracy rule."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import autotune
from tests.faults import support
from tests.faults.support import make_random

CPU_SWEEP = {"backend": "cpu", "expression": "-cpu:optimization=[none|basic]"}


def test_caches_with_the_same_stem_are_independent():
    support.assert_caches_independent("cache.a", "cache.b")


def test_resuming_a_copied_directory_does_not_write_to_the_original():
    Path("original").mkdir()
    support.save_linear_model("original/model.onnx")
    process = support.run_on_cpu(support.SWEEP, "--saveEngine=model.plan", cwd="original")
    support.require_success(process)
    shutil.copytree("original", "copy")
    Path("copy/model.plan").unlink()
    Path("original/model.plan").write_bytes(b"newer engine")
    process = support.run_command("--continue", cwd="copy")
    is_preserved = Path("original/model.plan").read_bytes() == b"newer engine"
    assert is_preserved, "original/model.plan is overwritten"
    if not support.is_refusal(process):
        support.assert_engine_matches("copy/model.plan", "copy/model.onnx")


def test_baseline_engine_with_previous_weights_is_not_delivered():
    updated_weight = make_random(64, 64) + make_random(64, 64, scale=0.001, seed=1)
    flags = ["--accuracyAlgorithm=cos", "--accuracyThreshold=0.001"]
    support.assert_updated_weights_delivered(updated_weight, *flags)


def test_resuming_does_not_replace_a_newer_and_faster_baseline_engine():
    flags = support.create_fake_trtexec(effects={"-a=on": -0.5, "-b=on": -0.1})
    arguments = {"args": flags, "save_engine": "production.plan"}
    sweep = {"expression": "-b=[on|off]", "baseline_engine": "production.plan", "resume": True}
    autotune.run(route="", **arguments)
    autotune.tune(**sweep, **arguments)
    autotune.run(route="-a=on", **arguments)
    with contextlib.suppress(autotune.TuneError):
        autotune.tune(**sweep, **arguments)
    assert json.loads(Path("production.plan").read_text())["settings"] == ["-a=on"]


def test_resuming_applies_a_changed_accuracy_function():
    support.save_linear_model()
    arguments = CPU_SWEEP | {"accuracy_threshold": 1, "resume": True}
    autotune.tune("model.onnx", accuracy_function=lambda *_: 0.1, **arguments)
    with contextlib.suppress(autotune.TuneError):
        autotune.tune(
            "model.onnx", accuracy_function=lambda *_: 99, save_engine="a.plan", **arguments
        )
    assert not Path("a.plan").exists(), "an engine with loss 99 is delivered at threshold 1"


@pytest.mark.parametrize("cache", [None, "best_config.json"])
def test_result_engine_is_none_or_valid_after_another_sweep(cache):
    support.save_linear_model("first.onnx")
    support.save_linear_model("second.onnx", seed=1)
    result = autotune.tune("first.onnx", cache=cache, **CPU_SWEEP)
    assert cache is None or result.engine is not None
    autotune.tune("second.onnx", cache=cache, **CPU_SWEEP)
    if result.engine is not None:
        assert Path(result.engine).is_file(), f"Result.engine does not exist: {result.engine}"
        support.assert_engine_matches(result.engine, "first.onnx")


def test_restored_cache_does_not_take_the_winner_or_state_of_a_later_sweep():
    for index in range(2):
        support.save_linear_model(f"{index}.onnx", seed=index)
        autotune.tune(f"{index}.onnx", save_engine=f"{index}.plan", **CPU_SWEEP)
    shutil.copy("best_config.previous-1/best_config.json", "best_config.json")
    assert autotune.load().winner is None
    autotune.tune(resume=True)
    support.assert_engine_matches("0.plan", "0.onnx")


def test_copied_cache_does_not_write_an_output_outside_its_directory():
    Path("original").mkdir()
    support.save_linear_model()
    autotune.tune("model.onnx", cache="original/c.json", save_engine="model.plan", **CPU_SWEEP)
    shutil.copytree("original", "copy")
    with pytest.raises(autotune.TuneError, match="Give --saveEngine"):
        autotune.tune(cache="copy/c.json", resume=True)
    autotune.tune(cache="copy/c.json", resume=True, save_engine="copy/model.plan")
    support.assert_engine_matches("copy/model.plan", "model.onnx")


def test_moved_directory_resumes_with_its_own_files():
    Path("before/runs").mkdir(parents=True)
    support.save_linear_model("before/model.onnx")
    flags = [support.SWEEP, "--saveEngine=model.plan", "--tuningCacheFile=runs/c.json"]
    support.require_success(support.run_on_cpu(*flags, cwd="before"))
    Path("before/model.plan").unlink()
    Path("before").rename("after")
    support.assert_success(support.run_command("--continue", "--tuningCacheFile=after/runs/c.json"))
    support.assert_engine_matches("after/model.plan", "after/model.onnx")


def test_faster_baseline_engine_of_other_weights_is_timed_for_comparison_only():
    layers = " ".join(f"h{index + 1} = Neg(h{index})" for index in range(200))
    graph = f"(float[4,64] x) => (float[4,64] y) {{ h0 = MatMul(x, w) {layers} y = Relu(h200) }}"
    support.save_model(graph, w=make_random(64, 64))
    graph = "(float[4,64] x) => (float[4,64] y) { h = MatMul(x, w)  y = Relu(h) }"
    for factor, is_kept in ((1, True), (1.0002, False)):
        support.save_model(graph, "production.plan", w=make_random(64, 64) * np.float32(factor))
        winner = autotune.tune("model.onnx", baseline_engine="production.plan", **CPU_SWEEP).winner
        assert winner["baseline_engine_kept"] == is_kept
        assert ("relative error" in winner["baseline_engine_excluded"]) != is_kept
    assert winner["speedup_over_baseline_engine"] < 1


def test_baseline_engine_in_the_state_directory_survives_a_new_sweep():
    support.save_linear_model()
    engine = autotune.tune("model.onnx", **CPU_SWEEP).engine
    assert autotune.tune("model.onnx", baseline_engine=engine, **CPU_SWEEP).engine


def test_baseline_engine_replaced_during_the_sweep_is_not_overwritten():
    support.save_linear_model()
    support.save_linear_model("production.plan")

    def deploy_engine(event):
        if isinstance(event, autotune.Progress):
            Path("production.plan").write_text("newer engine")

    paths = dict.fromkeys(("baseline_engine", "save_engine"), "production.plan")
    with pytest.raises(autotune.TuneError, match="replaced during the sweep"):
        autotune.tune("model.onnx", progress=deploy_engine, **paths, **CPU_SWEEP)
    assert Path("production.plan").read_text() == "newer engine"


def test_verification_compares_with_a_control_engine_and_writes_json():
    trtexec_flag, model = support.create_fake_trtexec(effects={"-a=on": -0.2})
    autotune.tune(args=[trtexec_flag, model], expression="-a=[on|off]", save_engine="model.plan")
    shutil.rmtree("best_config.state")
    # The absolute times of another process may be anything.
    winner = json.loads(Path("best_config.winner.json").read_text())
    changed = winner | {"score": 0.1, "gpu_time_ms": 0.1, "speedup": winner["speedup"] * 1.06}
    Path("best_config.winner.json").write_text(json.dumps(changed))
    flags = [trtexec_flag, "--verifyEngine=model.plan", "--verifyResultFile=result.json"]
    support.assert_success(support.run_command(*flags))
    result = json.loads(Path("result.json").read_text())
    assert result["passed"] and result["checked_runs"] > 2
    assert result["speedup"] == pytest.approx(winner["speedup"], rel=0.02)

    for arguments in ([*flags, "--verifyThreshold=0.02"], [*flags, "--seed=1"], flags[1:]):
        process = support.run_command(*arguments)
        assert support.is_refusal(process)
        assert not re.search("resum|--continue", process.stdout, re.IGNORECASE)
        assert not json.loads(Path("result.json").read_text())["passed"]
